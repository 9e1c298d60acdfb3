"""Where `"cache": "int8"` works, and which of vLLM's cache dtypes it means there."""

from vllm_ext_ascend.constants import KEY
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.planning.stored import Stored

PER_TOKEN = "int8_per_token_head"
_DTYPES = {"A2": "int8", "A3": "int8", "cuda": PER_TOKEN}
_SPARSE = ("index_topk", "indexer_budget", "sparse_attention_config", "compress_ratios")
# Their attention is not causal, and they write the cache past it.
_PARALLEL_DRAFTERS = ("dflash", "dspark")


def refusal(cause: str) -> InputError:
    return InputError(f'{KEY}.cache is "int8", but {cause}; drop the setting')


def cache_dtype(stored: Stored, chip: str, flag: str, drafter: str | None) -> str:
    """`flag` is `--kv-cache-dtype`, and `drafter` the method of `--speculative-config`."""
    if (dtype := _DTYPES.get(chip)) is None:
        raise refusal("only an Ascend A2 or A3 and NVIDIA's GPUs have int8 attention")
    if flag not in ("auto", dtype):
        raise refusal(f"a flag or the checkpoint asks for {flag}, not --kv-cache-dtype {dtype}")
    if stored.value("kv_lora_rank", *_SPARSE):
        raise refusal("no int8 attention takes this model's latent or sparse attention")
    if chip != "cuda" and _has_windows(stored):
        raise refusal("vllm-ascend's int8 attention does not take a sliding window")
    if chip != "cuda" and drafter in _PARALLEL_DRAFTERS:
        raise refusal(f"vllm-ascend's int8 attention does not take a {drafter} drafter")
    return dtype


def _has_windows(stored: Stored) -> bool:
    if kinds := stored.value("layer_types"):
        return bool({"sliding_attention", "chunked_attention"} & {*kinds})
    return stored.text.get("use_sliding_window") is not False and bool(
        stored.value("sliding_window")
    )
