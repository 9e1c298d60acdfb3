"""The rows of an output layer that one rank scores for a drafter."""

import bisect
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from vllm.distributed import GroupCoordinator, get_tp_group
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import method_has_implemented_embedding

Reader = Callable[[torch.Tensor], torch.Tensor]


class Share(nn.Module):
    """`count` rows: the layer's shard on this rank, or this rank's part of a draft vocabulary.

    They are read in the layer where possible, and are otherwise copied into `rows`. With a
    vocabulary, `span` of the scores, gathered over `group` if there is one, belongs at the shard's
    `columns`.
    """

    rows: torch.Tensor | None
    bias: torch.Tensor | None
    columns: torch.Tensor | None
    _in_shard: torch.Tensor | None

    def __init__(
        self, layer: Any, token_ids: Sequence[int] | None, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__()
        for name in ("rows", "bias", "columns", "_in_shard"):
            self.register_buffer(name, None, persistent=False)
        self.dtype, self.device, self.width = dtype, device, layer.embedding_dim
        self.shard_size = layer.num_embeddings_per_partition
        self.group: GroupCoordinator | None = None
        self._read = _reader(layer)
        read = self._read or functools.partial(look_up, _multiplied_out(layer, dtype, device))
        # With AMX, vLLM widens a small layer's bias to float32.
        bias = None if getattr(layer, "bias", None) is None else layer.bias.data.to(dtype)
        shard = layer.shard_indices
        start, end = shard.org_vocab_start_index, shard.org_vocab_end_index
        # A shard may hold none of the tokens. It then scores one row in vain.
        ids = torch.arange(max(end - start, 1), device=device)
        if token_ids is not None:
            self.span = slice(*(bisect.bisect_left(token_ids, edge) for edge in (start, end)))
            self.columns = torch.tensor(token_ids[self.span], dtype=torch.long, device=device)
            self.columns -= start
            if _splits_over_tensor_ranks(layer):
                self._share_out(len(token_ids), read, bias)
                return
            self.span = slice(len(self.columns))
            self._in_shard = ids = self.columns if len(self.columns) else ids[:1]
        self.count = len(ids)
        self.bias = None if bias is None else bias[ids]
        if self._read is None:
            self.rows = read(ids)

    def read(self, rows: torch.Tensor) -> torch.Tensor:
        if self.rows is not None:
            return look_up(self.rows, rows)
        assert self._read is not None
        return self._read(rows if self._in_shard is None else look_up(self._in_shard, rows))

    def copy_rows(self) -> None:
        self.rows = self.read(torch.arange(self.count, device=self.device))

    def _share_out(self, tokens: int, read: Reader, bias: torch.Tensor | None) -> None:
        """Common tokens have low ids, so by shards the first rank would score nearly all."""
        assert self.columns is not None
        self.group = group = get_tp_group()
        self.count = -(-tokens // group.world_size)

        def own_part(held: torch.Tensor) -> torch.Tensor:
            whole = held.new_zeros((self.count * group.world_size, *held.shape[1:]))
            whole[self.span] = held
            return group.all_reduce(whole).split(self.count)[group.rank_in_group].clone()

        self.rows = own_part(read(self.columns))
        self.bias = None if bias is None else own_part(bias[self.columns])


def _splits_over_tensor_ranks(layer: Any) -> bool:
    """Ascend can split a head over other groups, and can give a drafter a group of one rank."""
    mode = getattr(getattr(layer, "parallel_mode", None), "name", "STANDARD")
    return mode == "STANDARD" and 1 < layer.tp_size == get_tp_group().world_size


def _reader(layer: Any) -> Reader | None:
    """A table can be read by rows. A linear's weight may be packed, or in Ascend's NZ form."""
    method = layer.quant_method
    if method_has_implemented_embedding(type(method)):
        return functools.partial(method.embedding, layer)
    if type(method) is UnquantizedLinearMethod and layer.weight.numel():  # A CPU may drop it.
        return functools.partial(look_up, layer.weight)
    return None


def look_up(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return table.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _multiplied_out(layer: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    identity = torch.eye(layer.embedding_dim, dtype=dtype, device=device)
    return torch.cat([layer.quant_method.apply(layer, x).T for x in identity.split(256)], dim=1)
