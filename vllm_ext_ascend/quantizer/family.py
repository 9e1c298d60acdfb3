"""What Transformers knows of a checkpoint: its model, built on the meta device with no weights."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from vllm_ext_ascend.errors import InputError, first_line
from vllm_ext_ascend.files.shards import Header


class Family:
    """A name is the checkpoint's for a tensor; a path is the model's for a parameter or module."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.modules: dict[str, Any] = dict(model.named_modules())
        self.state: dict[str, torch.Tensor] = model.state_dict()
        transforms = get_model_conversion_mapping(model)
        self._renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
        self._converters = [t for t in transforms if isinstance(t, WeightConverter)]
        # Patterns of the tensors that it merges or rearranges as it loads them.
        self.merged = [pattern for each in self._converters for pattern in each.source_patterns]
        self._paths: dict[str, tuple[str | None, bool]] = {}
        self.text = model.config.get_text_config()
        self._parts = {
            path: module
            for path, module in self.modules.items()
            if isinstance(module, transformers.PreTrainedModel)
        }

    @staticmethod
    def of(config: Mapping[str, Any], tensors: Iterable[str]) -> "Family | None":
        """Return None for a model that Transformers does not have. Remote code is never run."""
        config_class, model_class = _classes(config)
        if model_class is None:
            return None
        # A model with code of its own may share no more than its name with Transformers' class.
        own_code = "auto_map" in config
        try:
            settled = config_class.from_dict(_with_floats(config))
            with torch.device("meta"):
                family = Family(model_class._from_config(settled, experts_implementation="eager"))
        except Exception as error:  # Each family has checks and errors of its own.
            if own_code or isinstance(error, ImportError):
                return None
            raise InputError(
                f"config.json does not describe a {model_class.__name__} ({first_line(error)}); "
                "correct it"
            ) from error
        first = (name for name in tensors if re.fullmatch(r"(?!.*mtp)\D+\.0\.\D+\.weight", name))
        return None if own_code and not all(family.locate(name)[0] for name in first) else family

    def locate(self, name: str) -> tuple[str | None, bool]:
        """Return the path that a tensor fills, if any, and whether it fills it as it is stored."""
        if name not in self._paths:
            prefix = self.model.base_model_prefix
            path, converted = rename_source_key(
                name, self._renamings, self._converters, prefix, self.state
            )
            if path not in self.state:
                path, converted = name, None
            self._paths[name] = (path if path in self.state else None, converted is None)
        return self._paths[name]

    def part_of(self, path: str) -> tuple[str, Any]:
        """Return the innermost whole model that holds a path, such as a vision tower."""
        while path not in self._parts:
            path = path.rpartition(".")[0]
        return path, self._parts[path]

    def in_language_model(self, path: str) -> bool:
        return type(self.part_of(path)[1].config) is type(self.text)

    def in_a_layer(self, path: str) -> bool:
        lists = (path[: index.start()] for index in re.finditer(r"\.\d+\.", path))
        return any(isinstance(self.modules.get(each), torch.nn.ModuleList) for each in lists)

    def tied_tables(self) -> dict[str, str]:
        """Return the path of the parameter that each tied one shares."""
        return self.model.get_expanded_tied_weights_keys(all_submodels=True)

    def check(self, headers: Mapping[str, Header], needs_head: bool) -> None:
        """Refuse a checkpoint that lacks a parameter, or has one of another shape."""
        filled = set(self.tied_tables())
        splits = [converter.target_patterns for converter in self._converters]
        for name, header in headers.items():
            path, as_stored = self.locate(name)
            if path is None:
                continue
            filled.add(path)
            for first, *others in () if as_stored else splits:
                filled.update(path.replace(first, other) for other in others if first in path)
            shape = tuple(self.state[path].shape)
            if as_stored and len(shape) > 1 and header.shape != shape:
                raise InputError(
                    f"{name} is {header.shape}, but config.json calls for {shape}; "
                    "use the config that came with these weights"
                )
        optional = [r"(^|\.)pooler\.", *(self.model._keys_to_ignore_on_load_missing or ())]
        optional += [] if needs_head else [r"^lm_head\."]
        missing = [
            path
            for path, _ in self.model.named_parameters()
            if path not in filled and not any(re.search(pattern, path) for pattern in optional)
        ]
        if missing:
            more = f", with {len(missing) - 1} more" * (len(missing) > 1)
            raise InputError(
                f"{missing[0]} is missing{more}, which this {type(self.model).__name__} needs; "
                "copy or download the model again"
            )


def settled_config(config: Mapping[str, Any]) -> Any:
    """Return Transformers' object for a config, or None if it has no class that takes it."""
    try:
        return _classes(config)[0].from_dict(_with_floats(config))
    except Exception:  # Each family has checks and errors of its own.
        return None


def _classes(config: Mapping[str, Any]) -> tuple[Any, Any]:
    """Return the classes of a config and of its model. Either may be None."""
    known = transformers.CONFIG_MAPPING
    config_class = known[kind] if (kind := config.get("model_type")) in known else None
    if names := config.get("architectures"):
        model_class = getattr(transformers, names[0], None)
    else:
        causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        model_class = config_class and causal.get(config_class, None)
    return config_class or (model_class and model_class.config_class), model_class


def _with_floats(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy. Transformers saves infinity, which JSON lacks, as an object of one key."""

    def decode(value: dict[str, Any]) -> Any:
        return float(value["__float__"]) if value.keys() == {"__float__"} else value

    return json.loads(json.dumps(config), object_hook=decode)
