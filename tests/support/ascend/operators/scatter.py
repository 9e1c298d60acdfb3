"""Writes of rows into a cache. The kernels skip a row whose index is negative."""

import torch

from tests.support.npu_double import HALF, operator, require

_OF_SK = (*HALF, torch.float32, torch.bool, torch.int8, torch.int16, torch.int32, torch.int64)


def _scatter(cache, indices, updates):
    require(indices.dtype in (torch.int32, torch.int64), "indices must be int32 or int64")
    require(updates.dtype == cache.dtype, "the updates must have the dtype of the cache")
    depth = indices.shape[-1]
    row = cache.shape[depth:]
    require(updates.numel() == indices.shape[:-1].numel() * row.numel(), "one row for each index")
    indices = indices.reshape(-1, depth).long()
    require(bool((indices < torch.tensor(cache.shape[:depth])).all()), "an index beyond the cache")
    kept = (indices >= 0).all(-1)
    cache[indices[kept].unbind(-1)] = updates.reshape(-1, *row)[kept]
    return cache


@operator
def npu_scatter_nd_update_(chip, cache, indices, updates):
    return _scatter(cache, indices, updates)


def npu_scatter_nd_update_sk(var, indices, update):
    """vllm-ascend's own kernel, with the dtypes of its build for A2 and A3."""
    require(var.dtype in _OF_SK, f"no kernel for {var.dtype}")
    _scatter(var, indices, update)


KERNELS = (npu_scatter_nd_update_sk,)
