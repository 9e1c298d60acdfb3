"""What a module's name says of it: whether it is fused, split, or read as a dense matrix."""

import re

# vLLM multiplies these at once, so they share a scheme.
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj", "query", "key", "value"),
    "gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
FUSED_INTO = {part: whole for whole, parts in FUSED.items() for part in parts}
# Tensor parallelism divides the columns of these.
ROW_PARALLEL = (
    *("down_proj", "w2", "o_proj", "out_proj", "dense", "dense_4h_to_h", "fc2", "fc_out"),
    *("c_proj", "output_linear", "o_b_proj", "wo", "wo_b"),
)
# Models and devices read a router's weight, or its dtype, without calling the layer.
ROUTERS = ("gate", "router", "modality_router")
# The operators of DeepSeek-V4 and Qwen4Exp take these weights as they are.
_READ_RAW = r"\.wo_a$|\.compressor\.(wkv|wgate)$|hyper_connection(_mixer)?\."
# All the linear layers that some model of vLLM reads as dense.
READ_AS_DENSE = re.compile(
    r"""
      (^|\.) (router | experts | altup) (\.|$) | (^|\.) (gate | shared_expert_gate) (\.wg)? $
    | \.kv_b_proj $ | \.indexer\.(wk | .*weights_proj) $      # latent and sparse attention
    |"""
    + _READ_RAW,
    re.VERBOSE,
)
# Each rank holds the whole of these.
REPLICATED = re.compile(
    r"""
      \.(fused_qkv_a_proj | eh_proj | per_layer_input_gate | per_layer_projection) $
    | \.(index_k_proj | [fg]_a_proj | attn\.(wq_a | wkv)) $
    | \.routed_expert_(up|down)_proj $
    | \.(indexer | altup | compressor | ple | \w*hyper_connection\w*)\.
    """,
    re.VERBOSE,
)
TOWER = re.compile(r"(^|\.)\w*(vision|visual|audio|projector|patch_merge)\w*\.")
HEAD = re.compile(r"(^|\.)(lm_head|embed_out)$|^(output|head)$")
TABLE = re.compile(r"(^|\.)(\w*(embed|_emb)\w*|wte|wpe|shared|relative_attention_bias)$")
_EXPERT = re.compile(r"\.experts\.\d+\.")
_FEWEST_ROWS = 16
_READ_TABLES_RAW = ("diffusion_gemma", "gemma4_assistant", "gemma4_mtp", "inkling", "muse_spark")


def leaf_of(name: str) -> str:
    return name.rpartition(".")[2]


def fused_name(name: str) -> str:
    """Return the name of vLLM's layer that holds a module."""
    parent, dot, leaf = name.rpartition(".")
    return parent + dot + FUSED_INTO.get(leaf, leaf)


def is_expert(name: str) -> bool:
    return bool(_EXPERT.search(name))


def is_linear(name: str) -> bool:
    """Whether a matrix of this name is no table, output layer or router."""
    return not (TABLE.search(name) or HEAD.search(name) or _decides(name))


def is_rounded(name: str, rows: int) -> bool:
    """Whether the `weights` setting rounds a dense linear layer."""
    # Latent attention folds `kv_b_proj` into dense matrices of its own.
    needed_dense = _decides(name) or is_read_raw(name) or leaf_of(name) == "kv_b_proj"
    return rows >= _FEWEST_ROWS and not needed_dense


def is_rounded_table(model_type: str, rows: int, vocabulary: int) -> bool:
    """Whether the `weights` setting rounds a dense table. Those of positions or n-grams stay."""
    return vocabulary // 2 <= rows <= 2 * vocabulary and not model_type.startswith(_READ_TABLES_RAW)


def drafts_blocks(architectures: object) -> bool:
    return bool(re.search("dflash|dspark", str(architectures), re.IGNORECASE))


def is_rounded_in_a_block_drafter(name: str) -> bool:
    """DFlash and DSpark fill their cache from the model's states, by weights that they read raw."""
    attends = "attn." in name and leaf_of(name) not in ROW_PARALLEL
    return bool(re.search(r"\.\d+\.", name)) and not attends and leaf_of(name) != "main_proj"


def is_read_raw(name: str) -> bool:
    return bool(re.search(_READ_RAW, name))


def _decides(name: str) -> bool:
    """A router's or a gate's few outputs decide much, and weigh nothing."""
    *parents, leaf = name.split(".")
    return leaf in ROUTERS or leaf.endswith("_gate") or parents[-1:] == ["router"]
