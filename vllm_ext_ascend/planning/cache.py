"""What each layer keeps of a request: keys and values, a latent vector, or a recurrent state."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vllm_ext_ascend.planning import roles
from vllm_ext_ascend.planning.anatomy import Layer
from vllm_ext_ascend.planning.chips import Device
from vllm_ext_ascend.planning.launch import Launch
from vllm_ext_ascend.planning.stored import Stored

_QKV = ("qkv_proj", "query_key_value", "c_attn", "W_pack", "wqkv", "Wqkv", "qkv")
_QUERIES = {"q_proj", "query"}
_LATENT = "kv_a_proj_with_mqa"
_STATE_SIZES = ("linear_key_head_dim", "mamba_d_state", "ssm_state_size", "state_size")
_WINDOWS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}


@dataclass(frozen=True)
class Cached:
    """One layer's bytes on one device. With a `window`, it keeps only that many tokens."""

    layer: Layer
    kind: str
    per_token: int = 0
    window: int | None = None
    per_request: int = 0
    in_flight: int = 0  # For each token of a step, until the step ends.

    def of_request(self, tokens: int, batched: int) -> int:
        """A window is freed only after the step that passes it."""
        kept = min(tokens, self.window - 1 + batched) if self.window else tokens
        return self.per_token * kept + self.per_request + self.in_flight * min(tokens, batched)


def caches_of(
    layers: Sequence[Layer], stored: Stored, launch: Launch, device: Device
) -> Iterator[Cached]:
    """The tensors tell each layer's kind and sizes, which configs spell in many ways."""
    chip, item = device.chip, 1 if "8" in launch.kv_cache_dtype else launch.dtype.itemsize
    ranks, shared = launch.tensor_parallel_size, stored.value("num_kv_shared_layers") or 0
    families: dict[str, list[Layer]] = defaultdict(list)
    for layer in layers:
        if not layer.in_tower:
            families[layer.parent.rpartition(".")[0] if _convolves(layer) else layer.parent] += [
                layer
            ]
    for family in families.values():
        if convolutions := [*filter(_convolves, family)]:
            yield _recurrent(convolutions, family, stored, launch, device)
            continue
        for layer in family:
            if shared and (layer.number or 0) >= stored.layers - shared:
                continue
            if layer.name.endswith((".attn.wkv", ".compressor.wkv")):
                yield _compressed(layer, stored, chip, item)
                continue
            if _LATENT in layer.parts:
                kind, size = "latent", layer.parts[_LATENT] * item
            elif layer.name.endswith(".indexer.wk"):  # A GPU keeps FP8 and a scale.
                kind, size = "latent", layer.rows + 4 if chip == "cuda" else layer.rows * item
                size //= stored.value("index_kpool") or 1
            elif layer.leaf in ("index_qk_proj", "index_k_proj"):  # One key for some tokens.
                width = stored.value("indexer_head_dim") or layer.rows
                tokens = stored.value("indexer_compress_ratio") or 1
                kind, size = "latent", width * launch.dtype.itemsize // tokens
            elif layer.leaf in _QKV:
                kind, size = "grouped", kv_share(layer, stored, ranks)[1] * item
                if launch.kv_cache_dtype.endswith("per_token_head"):  # Two scales a head.
                    size += 8 * max(stored.kv_heads // ranks, 1)
            else:
                continue
            size = -(-size // launch.decode_context_parallel_size)
            yield Cached(layer, kind, size, _window(layer, stored))


def kv_share(layer: Layer, stored: Stored, ranks: int) -> tuple[int, int]:
    """Return the rows of keys and values in a layer, and in one rank's share of it.

    With fewer heads of them than ranks, each rank has a whole one.
    """
    if layer.leaf not in _QKV or not (heads := stored.heads):
        return 0, 0
    kv_heads = stored.kv_heads
    if layer.parts.keys() & _QUERIES:
        rows = sum(size for part, size in layer.parts.items() if part not in _QUERIES)
        if stored.value("attention_k_eq_v"):  # Gemma 4's global layers have fewer heads.
            kv_heads = max(rows // 2 * heads // (layer.rows - rows), 1)
    else:
        rows = layer.rows * 2 * kv_heads // (heads + 2 * kv_heads)
    return rows, rows // kv_heads * max(kv_heads // ranks, 1)


def _compressed(layer: Layer, stored: Stored, chip: str, item: int) -> Cached:
    """DeepSeek-V4 keeps a window of tokens, and beyond it one vector for every 4 or 128."""
    if layer.name.endswith(".attn.wkv"):
        size, window = layer.rows * item, stored.value("sliding_window")
        return Cached(layer, "compressed", per_request=size * window, in_flight=size)
    indexes = ".indexer." in layer.name
    width = stored.value("index_head_dim" if indexes else "head_dim")
    # A group of 4 takes in the group before it too. Their values and gates wait in float32.
    group, window = (4, 8) if layer.rows == 2 * width else (128, 128)
    vector = width + (2 if chip in ("A2", "A3") else 4) if indexes else width * item
    size = 2 * layer.rows * 4
    return Cached(layer, "compressed", -(-vector // group), None, size * window, size)


def _convolves(layer: Layer) -> bool:
    return layer.name.endswith(("conv1d.weight", ".conv.conv.weight"))


def _recurrent(
    convolutions: Sequence[Layer],
    family: Sequence[Layer],
    stored: Stored,
    launch: Launch,
    device: Device,
) -> Cached:
    """A state of each output, and the last few inputs of each convolution. Each draft has one."""
    drafts, item = launch.draft_tokens, launch.dtype.itemsize
    if ".ple." in (first := convolutions[0]).name:  # It is dilated, and no rank's share.
        steps = (first.columns - 1) * stored.value("ngram_size") + drafts
        return Cached(first, "recurrent", per_request=first.rows * steps * item * (1 + drafts))
    recent = sum(layer.rows * (layer.columns - 1 + drafts) for layer in convolutions) * item
    outputs = sum(layer.columns for layer in family if layer.leaf in roles.ROW_PARALLEL)
    kimis = (stored.value("linear_attn_config") or {}).get("head_dim")
    kimis = kimis or stored.value("linear_head_dim")
    width = stored.value(*_STATE_SIZES) or kimis
    stated = stored.value("mamba_ssm_dtype", "mamba_ssm_cache_dtype")
    wide = stored.model_type == "nemotron_h" or stated == "float32" or kimis
    asked = launch.mamba_ssm_cache_dtype
    # On such a CPU, vLLM allows 16 bits only to a gated delta net, and only when asked.
    if device.avx512_bf16 and (asked == "auto" or not stored.value("linear_key_head_dim")):
        asked = "float32"
    item = (4 if wide else item) if asked == "auto" else 4 if asked == "float32" else 2
    size = (recent + outputs * (width or 0) * item) // launch.tensor_parallel_size
    return Cached(convolutions[0], "recurrent", per_request=size * (1 + drafts))


def _window(layer: Layer, stored: Stored) -> int | None:
    kinds, number = stored.value("layer_types"), layer.number
    if layer.in_drafter or number is None or stored.text.get("use_sliding_window") is False:
        return None
    if not kinds:
        window = stored.value("sliding_window")
        return window if isinstance(window, int) else None
    key = _WINDOWS.get(kinds[number]) if number < len(kinds) else None
    return stored.value(key) if key else None
