"""Qwen4Exp's table of n-grams, which is stored in shards of rows. In FP8 they share one scale."""

import re

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import FLOATS, Header
from vllm_ext_ascend.weights.layout import Headers, need

SHARD = re.compile(r"(.*\.ngram_embedding)\.shard_(\d+)\.weight")
GROUP = 32  # The columns that share a scale in vllm-ascend's int8 table.


def fp8_tables(headers: Headers) -> set[str]:
    """Return their names, having checked their tensors."""
    shards = [match for match in map(SHARD.fullmatch, headers) if match]
    tables = {shard[1] for shard in shards if headers[shard[0]].dtype not in FLOATS}
    for name, table in ((shard[0], shard[1]) for shard in shards if shard[1] in tables):
        if headers[name].dtype in ("U8", "I8") or f"{name}_scale" in headers:
            raise InputError(
                f"{name} is {headers[name]} with scales of its own, but an n-gram table is read "
                "only in 16 bits, or in FP8 with one scale; use a checkpoint that has such a table"
            )
        need(headers, name, ["F8_E4M3"], why="an FP8 table")
        need(headers, f"{table}.weight_scale", FLOATS, (1,), (), why="an FP8 table")
    return tables


def without_tables(headers: Headers) -> dict[str, Header]:
    """Return the tensors in which a layout looks for modules."""
    tables = tuple(f"{table}." for table in fp8_tables(headers))
    return {name: header for name, header in headers.items() if not name.startswith(tables)}
