"""A checkpoint as its config and its tensors' headers describe it."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from vllm_ext_ascend.constants import METHOD, MODELSLIM_FILE
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files import mistral
from vllm_ext_ascend.files.disk import read_json
from vllm_ext_ascend.files.hub import locate
from vllm_ext_ascend.files.shards import FLOATS, Header, has_weights, model_headers
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.planning import roles
from vllm_ext_ascend.weights.fp8_int4 import is_compressed
from vllm_ext_ascend.weights.layout import Headers, Layout, StoredModule
from vllm_ext_ascend.weights.layouts import LAYOUTS, declared_in, layout_of, method_of
from vllm_ext_ascend.weights.ngram_tables import without_tables
from vllm_ext_ascend.weights.stacks import Stacks

Config = Mapping[str, Any]
_BESIDE = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|up_proj|down_proj)")


class Contents(NamedTuple):
    """The quantized modules by name, and the tensors that belong to none."""

    modules: Mapping[str, StoredModule]
    tensors: Headers


@dataclass(frozen=True)
class Stored:
    """`declared` is the `quantization_config`, and is empty for a dense checkpoint.

    `read_headers` gives none if there are no safetensors to read. `imagine` then gives those that
    the dense model would have, if anyone can tell. An `opaque` checkpoint is another loader's, in a
    form that no layout here reads.
    """

    config: Config
    declared: Config
    read_headers: Callable[[], Headers]
    modelslim: bool = False
    imagine: Callable[[], Headers] = dict
    opaque: bool = False

    @property
    def text(self) -> Config:
        return self.config.get("text_config") or self.config

    @property
    def method(self) -> str | None:
        return method_of(self.declared) if self.declared else None

    @property
    def model_type(self) -> str:
        return str(self.text.get("model_type") or self.config.get("model_type") or "")

    def value(self, *keys: str) -> Any:
        """Return the first of these keys that the language model's config sets."""
        return next(filter(None, map(self.text.get, keys)), None)

    @property
    def layers(self) -> int:
        return self.value("num_layers", "num_hidden_layers", "n_layer", "n_layers") or 0

    @property
    def heads(self) -> int:
        return self.value("num_attention_heads", "n_head", "n_heads") or 0

    @property
    def kv_heads(self) -> int:
        if self.value("multi_query") and not self.value("new_decoder_architecture"):
            return 1
        keys = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num")
        return self.value(*keys) or self.heads

    @property
    def experts(self) -> int:
        """The routed experts of one layer."""
        keys = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
        count = self.value(*keys) or 0
        return max(count) if isinstance(count, list) else count

    @property
    def has_own_fp8(self) -> bool:
        """DeepSeek's differs from the usual one, and vLLM and vllm-ascend have loaders for it."""
        return self.method == "fp8" and self.model_type.startswith(("deepseek_v4", "deepseek_v41"))

    @functools.cached_property
    def headers(self) -> Headers:
        return Stacks(self.read_headers()).headers

    @functools.cached_property
    def is_bare_fp8_int4(self) -> bool:
        """The published upload of that format has no `quantization_config`."""
        undeclared = not (self.declared or self.modelslim)
        return undeclared and any(is_compressed(name, h) for name, h in self.headers.items())

    @functools.cached_property
    def layout(self) -> Layout | None:
        """None for a dense checkpoint, and for a method that this plugin does not read."""
        if self.method in LAYOUTS and not self.opaque:
            return layout_of(self.declared)
        return layout_of({"quant_method": METHOD}) if self.is_bare_fp8_int4 else None

    @functools.cached_property
    def contents(self) -> Contents:
        if not self.headers:
            return self._expected(self.imagine())
        modules = self.layout.read(without_tables(self.headers)) if self.layout else {}
        owned = {f"{name}.{leaf}" for name, module in modules.items() for leaf in module.leaves}
        return Contents(modules, {n: h for n, h in self.headers.items() if n not in owned})

    def _expected(self, dense: Headers) -> Contents:
        """Without headers, take the config's word. Writers leave towers dense, as a rule."""
        if self.layout is None:
            return Contents({}, {} if self.method else dense)
        modules, tensors = {}, {}
        for name, header in _unstacked(dense).items():
            module = name.removesuffix(".weight")
            linear = len(header.shape) == 2 and module != name and roles.is_linear(module)
            if linear and not roles.TOWER.search(module):  # noqa: SIM102
                if expected := self.layout.expect(module, *header.shape):
                    modules[module] = expected
                    continue
            ngrams = module.endswith(".ngram_embedding") and self.layout.expect(module, 1, 32)
            tensors[name] = Header("F8_E4M3", header.shape) if _is_fp8(ngrams) else header
        return Contents(modules, tensors)

    def dense_linears(self) -> dict[str, Header]:
        """Return the linear layers that are not quantized, by their modules' names."""
        matrices = (
            (name.removesuffix(".weight"), header)
            for name, header in self.contents.tensors.items()
            if name.endswith(".weight") and len(header.shape) == 2 and header.dtype in FLOATS
        )
        return {name: header for name, header in matrices if roles.is_linear(name)}

    def in_drafter(self, name: str) -> bool:
        """DeepSeek and GLM store their MTP block as one more layer than the config counts."""
        index = re.match(r"(?:model\.)?(?:language_model\.)?layers\.(\d+)\.", name)
        layers = self.value("num_hidden_layers")
        return "mtp" in name or bool(index and layers and int(index[1]) >= layers)


def read_stored(
    model: str,
    revision: str | None = None,
    overrides: Config | None = None,
    load_format: str = "auto",
    config_format: str = "auto",
) -> Stored:
    """Read the files that vLLM would, given these options of it. No weights are downloaded."""
    folder = locate(model, revision)
    if mistral.reads_params(model, revision, folder, config_format):
        config = mistral.read_params(folder)
    elif (folder / "config.json").exists():
        config = read_json(folder / "config.json")
    else:
        raise NoConfigError(f"{model} has no config.json; give a model's folder or its hub name")
    config = _merged(config, overrides or {})
    read_headers = functools.cache(lambda: headers_if_any(model, revision, load_format))
    declared = declared_in(folder, config) or declared_beside(folder, read_headers)
    return Stored(config, declared, read_headers, (folder / MODELSLIM_FILE).exists())


def declared_beside(folder: Path, read_headers: Callable[[], Headers]) -> dict[str, Any]:
    """Early GPTQ and AWQ checkpoints have their `quantization_config` only as a file."""
    for name, method in _BESIDE.items():
        if (folder / name).exists() and any(each.endswith(".qweight") for each in read_headers()):
            return {"quant_method": method, **read_json(folder / name)}
    return {}


class NoConfigError(InputError):
    """vLLM may still read the model, in a format of its own."""


def headers_if_any(model: str, revision: str | None, load_format: str = "auto") -> Headers:
    """Return none if the weights are absent, or in another format. Damaged ones are an error."""
    if "://" in model or Path(model).is_file():
        return {}
    try:
        return model_headers(model, revision, load_format)
    except InputError as error:
        if not Path(model).is_dir():
            logger.warning("The tensors are not inspected: %s", error)
        elif has_weights(Path(model)):
            raise
        return {}


def _is_fp8(module: Any) -> bool:
    return bool(module and module.scheme.fp8)


def _merged(config: Config, overrides: Config) -> dict[str, Any]:
    """As in vLLM, an object updates a nested config, and replaces any other value."""
    nested = {
        key: _merged(config[key], value)
        for key, value in overrides.items()
        if key.endswith("_config") and key != "quantization_config"
        if isinstance(value, Mapping) and isinstance(config.get(key), Mapping)
    }
    return {**config, **overrides, **nested}


def _unstacked(headers: Headers) -> dict[str, Header]:
    """Transformers stacks a layer's experts, and writers of quantized ones store them apart."""
    found = {}
    for name, header in headers.items():
        if not (match := _STACKED.fullmatch(name)) or len(header.shape) != 3:
            found[name] = header
            continue
        count, rows, columns = header.shape
        if f"{name}_bias" in headers:  # gpt-oss has the inputs first.
            rows, columns = columns, rows
        parts = ("gate_proj", "up_proj") if match[2] == "gate_up_proj" else (match[2],)
        each = Header(header.dtype, (rows // len(parts), columns))
        found |= {f"{match[1]}.{n}.{part}.weight": each for n in range(count) for part in parts}
    return found
