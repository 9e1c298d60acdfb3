"""Attention on a paged int8 cache with static scales, by the rules of CANN for A2 and A3."""

import sys

import torch

from tests.support.ascend.operators.named import operator
from tests.support.npu_double import HALF, require

FRAGMENT = 32
INT8, QINT8 = 1, 12  # As a schema passes dtypes.


@operator
def npu_quantize(self, scales, zero_points, dtype, axis, div_mode):
    require(dtype in (INT8, QINT8), "the double knows int8 only")
    require(scales.ndim == 1 and len(scales) in (1, self.shape[axis]), "one scale a slice")
    shape = -1, *[1] * (self.ndim - 1 - axis % self.ndim)
    scaled = (torch.div if div_mode else torch.mul)(self.float(), scales.view(shape))
    scaled = scaled if zero_points is None else scaled + zero_points.view(shape)
    return scaled.round().nan_to_num().clamp(-128, 127).to(torch.int8)


def store_nz(cache, rows, slots):
    """The cache is blocks x heads x fragments x tokens x 32."""
    require(rows.dtype == cache.dtype == torch.int8, "the double knows int8 only in PA_NZ")
    require(cache.ndim == 5 and cache.shape[4] == FRAGMENT, "PA_NZ ends in 32 bytes")
    require(rows.shape[1:] == (cache.shape[1], cache.shape[2] * FRAGMENT), "rows must fit a page")
    for row, slot in zip(rows, slots.tolist(), strict=True):
        if slot >= 0:
            block, place = divmod(slot, cache.shape[3])
            cache[block, :, :, place] = row.view(len(row), -1, FRAGMENT)


def attention_on_codes(query, key, value, table, rest):
    """Return its arguments as those of plain paged attention, with one token a row."""
    heads, width, size = rest["num_key_value_heads"], query.shape[-1], rest["block_size"]
    scales = rest["key_antiquant_scale"], rest["value_antiquant_scale"]
    lengths = rest["actual_seq_lengths_kv"]
    require(sys.modules["torch_npu"].chip in ("A2", "A3"), "the double knows A2's and A3's rules")
    require(rest["input_layout"] == "BNSD" and query.shape[2] == 1, "the double knows one query")
    require(query.dtype in HALF and value.dtype == torch.int8, "16-bit queries, int8 values")
    require(query.shape[1] == rest["num_heads"] and width <= 512, "at most 512 wide")
    require(rest["key_antiquant_mode"] == rest["value_antiquant_mode"] == 0, "per-channel scales")
    require(all(x.shape == (heads, 1, width) for x in scales), "scales are (KV_N, 1, D)")
    require(all(x.dtype == query.dtype for x in scales), "scales have the query's dtype")
    require(rest["sparse_mode"] == 0 and rest["atten_mask"] is None, "one query takes no mask")
    require(table.ndim == 2 and len(table) == len(query), "the block table has a row a query")
    require(len(lengths) >= len(query), "each row needs its length")
    require(max(lengths) <= table.shape[1] * size, "the block table is too narrow")
    require(key.shape == value.shape, "keys and values have one shape")
    if key.ndim == 5:
        require(query.dtype == torch.bfloat16 and width == 128, "NZ takes BF16 heads of 128 only")
        require(size in (128, 512) and rest["inner_precise"] == 1, "NZ takes blocks of 128 or 512")
        require(key.shape[1:] == (heads, width // FRAGMENT, size, FRAGMENT), "NZ's shape")
    else:
        require(size % 32 == 0 and size <= 512, "blocks of int8 are a multiple of 32")
        require(key.shape[1:] == (size, heads * width), "ND is (blocks, block size, H)")
    used, table = table[:, : -(-max(lengths) // size)].unique(return_inverse=True)
    pages = (x[used].permute(0, 3, 1, 2, 4) if x.ndim == 5 else x[used] for x in (key, value))
    key, value = (
        x.reshape(len(used), size, heads, width).to(query.dtype) * scale[:, 0]
        for x, scale in zip(pages, scales, strict=True)
    )
    return query[:, :, 0], key, value, list(range(1, len(query) + 1)), lengths, table
