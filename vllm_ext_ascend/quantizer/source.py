"""A checkpoint that has been found whole, and its tensors one at a time, as if it were dense."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from safetensors import safe_open

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import INDEX, Checkpoint, Header
from vllm_ext_ascend.files.values import check_values
from vllm_ext_ascend.quantizer.experts import Matrix, check_experts, find_matrices
from vllm_ext_ascend.quantizer.family import Family
from vllm_ext_ascend.weights.conversion import decoded
from vllm_ext_ascend.weights.fp8_int4 import is_compressed
from vllm_ext_ascend.weights.layout import Role, StoredModule
from vllm_ext_ascend.weights.layouts import declared_in, layout_of, method_of
from vllm_ext_ascend.weights.ngram_tables import fp8_tables

_TRANSPOSED_MODELS = ("gpt2", "openai-gpt", "imagegpt")
_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")
_ORIGINAL = "start from its original, in BF16, fp16, fp32, FP8 or FP4"
_CACHE_SCALE = re.compile(r"\.(q|k|v|kv|prob)_(scale|zero_point)$")
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Source:
    def __init__(self, model: str, revision: str | None = None) -> None:
        self.model = model
        self.checkpoint = checkpoint = Checkpoint(model, revision)
        self.folder, self.config = checkpoint.folder, checkpoint.config
        self.text = self.config.get("text_config") or self.config
        if self.config.get("model_type") in _TRANSPOSED_MODELS:
            raise InputError(f"{model} stores its matrices transposed, which no scheme can hold")
        checkpoint.shards = own_shards(checkpoint)
        self.headers = checkpoint.headers()
        self.shard_of = dict(checkpoint.shard_of)
        self.encoded: dict[str, StoredModule] = {}  # In FP8 or FP4, by the name of its weight.
        if declared := declared_in(self.folder, self.config):
            self._present_as_dense(declared)
        for name, header in self.headers.items():
            if is_compressed(name, header) or name.endswith((".qweight", ".weight_packed", ".SCB")):
                raise InputError(f"{model} is already quantized ({name} is {header}); {_ORIGINAL}")
        self._files: dict[str, Any] = {}
        self.family = Family.of(self.config, self.headers)
        if self.family:
            # Sentence Transformers saves the backbone alone, under any architecture's name.
            self.family.check(self.headers, not (self.folder / "modules.json").exists())
        if copy := self._tied_copy():
            del self.headers[copy]
        self.matrices = find_matrices(self.headers, self.family)
        # Loose tensors whose config names no model have no whole to be measured against.
        if self.config.keys() & {"model_type", "architectures"}:
            counts = (self.text.get(key) for key in _EXPERT_COUNTS)
            experts = next((count for count in counts if isinstance(count, int)), 0)
            check_experts(self.matrices, self.family, experts)
            if self.family is None:
                self._check_layers()
        self.matrices_in: dict[str, list[Matrix]] = defaultdict(list)
        for matrix in self.matrices:
            self.matrices_in[matrix.tensor].append(matrix)

    def dtype(self, name: str) -> torch.dtype:
        return _DTYPES[self.headers[name].dtype]

    def read(self, name: str) -> torch.Tensor:
        if (module := self.encoded.get(name)) is None:
            return self._read_stored(name)
        leaves = {}
        for leaf in (leaf for leaf, role in module.leaves.items() if role is not Role.NONE):
            tensor = self._read_stored(f"{module.name}.{leaf}")
            self._layout.check(module, leaf, tensor)
            leaves[leaf] = self._layout.convert(module, leaf, tensor)
        return decoded(module, leaves).to(self.dtype(name))

    def _present_as_dense(self, declared: Mapping[str, Any]) -> None:
        """Many models are released only in FP8 or FP4. One in integers has a better original."""
        refusal = f"{self.model} is already quantized (it has a quantization_config); {_ORIGINAL}"
        if method_of(declared) not in ("fp8", "mxfp8", "modelopt", "compressed-tensors"):
            raise InputError(refusal)
        if fp8_tables(self.headers):
            raise InputError(
                f"{self.model} has its n-gram table in FP8, which `quantize` does not decode; "
                'serve it as it is or with "weights": "int4", or start from the BF16 release'
            )
        self._layout = layout_of(declared)
        modules = self._layout.read(self.headers)
        if not all(module.scheme.floating for module in modules.values()):
            raise InputError(refusal)
        stated = (c.get(k) for c in (self.text, self.config) for k in ("dtype", "torch_dtype"))
        dtype = "F16" if next(filter(None, stated), None) == "float16" else "BF16"
        for name, module in modules.items():
            self.shard_of[f"{name}.weight"] = self.shard_of[str(module)]
            for leaf in module.leaves:
                del self.headers[f"{name}.{leaf}"]
            self.headers[f"{name}.weight"] = Header(dtype, (module.rows, module.columns))
            self.encoded[f"{name}.weight"] = module
        self.headers = {n: h for n, h in self.headers.items() if not _CACHE_SCALE.search(n)}
        for config in (self.config, self.text):
            config.pop("quantization_config", None)

    def _read_stored(self, name: str) -> torch.Tensor:
        shard = self.checkpoint.shard_of[name]
        if shard not in self._files:
            # Opening parses the whole header. Mapped pages would stay in memory while it is open.
            self._files[shard] = safe_open(self.folder / shard, "pt", backend="pread")
        tensor = self._files[shard].get_tensor(name)
        check_values(name, tensor)
        return tensor

    def _check_layers(self) -> None:
        """Without a model class, only a whole layer can be missed."""
        found = (
            re.match(r"(model\.(?:language_model\.)?layers)\.(\d+)\.", n) for n in self.headers
        )
        layers = {int(match[2]): match[1] for match in found if match}
        for number in range(self.text.get("num_hidden_layers") or max(layers, default=0)):
            if layers and number not in layers:
                raise InputError(
                    f"{layers[min(layers)]}.{number} is missing; copy or download the model again"
                )

    def _tied_copy(self) -> str | None:
        """Name the head of a tied model if it only repeats the embedding: vLLM would load both."""
        if self.family:
            names = {self.family.locate(name)[0]: name for name in self.headers}
            pairs = [(names.get(a), names.get(b)) for a, b in self.family.tied_tables().items()]
        elif self.config.get("tie_word_embeddings") or self.text.get("tie_word_embeddings"):
            tables = [name for name in self.headers if name.endswith("embed_tokens.weight")]
            pairs = [(head, table) for table in tables for head in self.headers]
        else:
            return None
        for head, table in pairs:
            if head and table and head.endswith("lm_head.weight"):
                return head if torch.equal(self.read(head), self.read(table)) else None
        return None


def own_shards(checkpoint: Checkpoint) -> list[str]:
    """Of a folder with no index, leave out second copies such as `consolidated.safetensors`."""
    shards = checkpoint.shards
    if (checkpoint.folder / INDEX).exists():
        return shards
    for shard in shards:
        if match := re.fullmatch(r"model-(\d+)-of-(\d+)\.safetensors", shard):
            numbers = range(1, int(match[2]) + 1)
            if f"model-{0:0{len(match[1])}}-of-{match[2]}.safetensors" in shards:
                return [name for name in shards if name.endswith(f"-of-{match[2]}.safetensors")]
            return [f"model-{n:0{len(match[1])}}-of-{match[2]}.safetensors" for n in numbers]
    return [shard for shard in shards if not shard.startswith("consolidated")] or shards
