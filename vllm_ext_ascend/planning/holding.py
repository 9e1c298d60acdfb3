"""One device's share of each layer: its shape, the scheme in which it is held, and its bytes."""

import math
from dataclasses import dataclass, replace

from vllm_ext_ascend import settings
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.planning import roles
from vllm_ext_ascend.planning.anatomy import Kind, Layer
from vllm_ext_ascend.planning.cache import kv_share
from vllm_ext_ascend.planning.chips import ASCEND
from vllm_ext_ascend.planning.launch import Launch
from vllm_ext_ascend.planning.options import Options, takes_experts
from vllm_ext_ascend.planning.stored import Stored
from vllm_ext_ascend.weights.layout import Role, StoredModule
from vllm_ext_ascend.weights.ngram_tables import GROUP
from vllm_ext_ascend.weights.scheme import FP8, INT8, Inputs, Scheme

FEWER_RANKS = "a smaller --tensor-parallel-size"
WHOLE_EXPERTS = f"--enable-expert-parallel or {FEWER_RANKS}"
WHOLE_TOWER = "--mm-encoder-tp-mode data"
_VOCAB_MULTIPLE = 64
_COLUMN_PARALLEL = ("gate_up_proj", "fc1", "fc_in", "c_fc", "dense_h_to_4h", "input_linear")


@dataclass(frozen=True)
class Held:
    """`scheme` is None for a dense layer. The sizes are for one device."""

    layer: Layer
    rows: int
    columns: int
    scheme: Scheme | None
    bytes: int
    weights: int
    host_bytes: int = 0


@dataclass(frozen=True)
class Holder:
    """`options` are this plugin's, and None if another loader holds the weights as stored."""

    stored: Stored
    launch: Launch
    chip: str
    options: Options | None

    def hold(self, layer: Layer) -> Held:
        """It refuses a layer that the ranks cannot share, or that no kernel takes."""
        if layer.kind is Kind.NGRAMS:
            return self._hold_ngrams(layer)
        count, rows, columns = self._share(layer)
        scheme = self._scheme(layer, rows, columns)
        if scheme is None:
            size = rows * columns * (layer.item or self.launch.dtype.itemsize)
            if self.chip in ASCEND and "hyper_connection" in layer.name and rows > 1 < columns:
                size *= 2  # vllm-ascend keeps a tiled copy for decoding.
        else:
            scales = scheme.groups(columns) * self._scale_bytes(layer, scheme)
            size = rows * (columns * scheme.bits / 8 + scales)
        if layer.in_drafter and self.launch.uses_dspark and layer.leaf == "wkv":
            size *= 2  # A second copy fills the cache of all its layers at once.
        return Held(layer, rows, columns, scheme, math.ceil(count * size), count * rows * columns)

    def _hold_ngrams(self, layer: Layer) -> Held:
        """Unless vLLM is told otherwise, the table lies on the host, but for any int8 scales."""
        rows = -(-layer.rows // self.launch.tensor_parallel_size)
        weights = rows * layer.columns
        table = int(weights * (layer.item or self.launch.dtype.itemsize))
        int8 = layer.item and self.options and self.options.on_ascend
        scheme, scales = (Scheme(8, GROUP), 4 * weights // GROUP) if int8 else (None, 0)
        host = table if self.launch.engram_config.get("cpu_offload", True) else 0
        return Held(layer, rows, layer.columns, scheme, table + scales - host, weights, host)

    def _share(self, layer: Layer) -> tuple[int, int, int]:
        launch, count, rows, columns = self.launch, layer.count, layer.rows, layer.columns
        ranks, fix = launch.tensor_parallel_size, FEWER_RANKS
        if layer.kind in (Kind.TABLE, Kind.HEAD):
            if layer.in_tower or rows < (self.stored.value("vocab_size") or 0) // 2:
                return count, rows, columns  # Of positions, and the like.
            rows = -(-rows // _VOCAB_MULTIPLE) * _VOCAB_MULTIPLE
            return count, _divided(rows, ranks, "rows of the padded vocabulary", fix), columns
        if layer.kind is Kind.EXPERTS:
            ranks, fix = launch.expert_ranks, WHOLE_EXPERTS
            if layer.item and count == 1:  # Another loader's stack of them.
                return count, -(-rows // ranks), columns
            if launch.enable_expert_parallel:
                return -(-count // ranks), rows, columns
        elif layer.in_tower:
            ranks, fix = 1 if launch.mm_encoder_tp_mode == "data" else ranks, WHOLE_TOWER
        if layer.kind is Kind.OTHER and layer.item:  # Codes in another loader's layout.
            return count, -(-rows // ranks), columns
        if layer.kind is Kind.OTHER or roles.REPLICATED.search(layer.name):
            return count, rows, columns
        if layer.leaf in roles.ROW_PARALLEL:
            if layer.kind is Kind.EXPERTS and not layer.item:
                _divided(columns, ranks, f"columns of {layer.name}", fix)
            columns = -(-columns // ranks)
            if layer.module and not layer.mixed and ranks > 1:
                self._check_split(layer.module, columns, fix)
            return count, rows, columns
        if layer.leaf in _COLUMN_PARALLEL and not (layer.item or layer.in_tower):
            for part, size in layer.parts.items():
                _divided(size, ranks, f"rows of {layer.parent}.{part}", fix)
        whole, mine = (0, 0) if layer.in_tower else kv_share(layer, self.stored, ranks)
        return count, -(-(rows - whole) // ranks) + mine, columns

    def _check_split(self, module: StoredModule, columns: int, fix: str) -> None:
        if self.options is None and module.scheme.floating and module.stored_group:
            # Only this plugin's loader cuts a block in two.
            module = replace(module, scheme=replace(module.scheme, group=module.stored_group))
        else:
            module = module.sharded(columns)
        check_groups_are_whole(module, columns, fix)

    def _scheme(self, layer: Layer, rows: int, columns: int) -> Scheme | None:
        options, dtype = self.options, self.launch.dtype
        module = layer.module and layer.module.sharded(columns)
        if (
            layer.leaf == "kv_b_proj"
            or roles.is_read_raw(layer.name)
            or layer.item
            or layer.built_dense
        ):
            return None
        if options is None:
            rounds = (self.launch.quantization or "").startswith("fp8") and not self.stored.declared
            online = FP8 if rounds and layer.kind in (Kind.LINEAR, Kind.EXPERTS) else None
            return module.scheme if module else online
        if layer.in_drafter and self.launch.asked.draft_weights:
            options = replace(options, int8_weights=True)
        stored = module.scheme if module and not layer.mixed else None
        blocks = roles.drafts_blocks(self.stored.config.get("architectures"))
        blocks |= layer.in_drafter and self.launch.uses_dspark
        if blocks and not roles.is_rounded_in_a_block_drafter(layer.name):
            return None
        if (
            layer.kind is Kind.TABLE
            and module
            and stored in (FP8, INT8)
            and "weight" in module.leaves
        ):
            return options.table(module.scheme, dtype)
        if layer.kind is Kind.TABLE or (layer.kind is Kind.HEAD and not stored):
            sizes = self.stored.model_type, layer.rows, self.stored.value("vocab_size") or 0
            if not (options.int8_weights and roles.is_rounded_table(*sizes)):
                return None
            if layer.kind is Kind.TABLE:
                return options.rounded_table(rows, columns, dtype)
            return options.linear(None, rows, columns, dtype)
        if layer.kind is Kind.EXPERTS and (stored or options.int8_weights):
            return options.experts(stored, rows, columns, dtype, layer.leaf in roles.ROW_PARALLEL)
        rounded = layer.kind is Kind.LINEAR and roles.is_rounded(layer.name, layer.rows)
        expanded = layer.kind is Kind.OTHER and roles.READ_AS_DENSE.search(layer.name)
        if not expanded and (stored or (rounded and options.int8_weights)):
            return options.linear(stored, rows, columns, dtype)
        return None

    def _scale_bytes(self, layer: Layer, scheme: Scheme) -> float:
        """For one group of one row, with its zero point."""
        module, narrow = layer.module, self.launch.dtype.itemsize == 2
        if self.options is None:
            if module is None or not (scheme.floating and scheme.group):
                return 2 + scheme.zero_points * scheme.bits / 8 if scheme.group else 4
            shared = module.block_rows * (module.stored_group or 1) / scheme.group
            return 4 / shared if module.block_rows > 1 else 1
        if self.options.on_ascend:
            if scheme.inputs is Inputs.INT8 and scheme.bits == 4:
                return 12  # A scale of 64 bits, and a sum of the row.
            if scheme.inputs is Inputs.INT8 and self.chip != "310P":
                return 4
            return 4 if scheme.zero_points else 2
        if module and scheme.weights == module.scheme.weights:
            wide = module.scale_dtype == "F32" or Role.FACTOR in module.leaves.values()
            return (4 if wide else 2) + scheme.zero_points
        return 2 if narrow and "bfloat" in str(self.launch.dtype) else 4


def check_groups_are_whole(module: StoredModule, columns: int, fix: str) -> None:
    if (block := module.scheme.rotation) and columns % block:
        raise InputError(
            f"{module} would have {columns} columns on each rank, which splits a rotation's "
            f"block of {block}; pass {fix}"
        )
    unit = max(module.scheme.group or 1, 8 // module.scheme.bits)
    if columns % unit:
        codes = f"{'FP' if module.scheme.floating else 'int'}{module.scheme.bits}"
        raise InputError(
            f"{module} would have {columns} columns on each rank, which splits an {codes} group "
            f"of {unit}; pass {fix}"
        )


def check_expert_scheme(name: str, scheme: Scheme, chip: str) -> None:
    if not takes_experts(chip, scheme):
        raise InputError(
            f"the experts of {name} are {scheme.unrotated}, for which the {chip} has no expert "
            f"kernel; {settings.ASK_FOR_INT8}"
        )


def _divided(size: int, ranks: int, what: str, fix: str) -> int:
    if size % ranks:
        raise InputError(f"{ranks} ranks cannot share the {size} {what}; pass {fix}")
    return size // ranks
