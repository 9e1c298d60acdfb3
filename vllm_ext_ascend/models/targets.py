"""Let a drafter find its target. vLLM hands it none, and proposers differ in what they share."""

from weakref import WeakValueDictionary

from torch import nn
from vllm.config import VllmConfig

_targets: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()


def remember(model: nn.Module, config: VllmConfig) -> None:
    _targets[_engine(config)] = model


def target_of(config: VllmConfig) -> nn.Module | None:
    """None if this process holds no target, or its loader went past `create_model`."""
    return _targets.get(_engine(config))


def _engine(config: VllmConfig) -> int:
    """A drafter may get a copy of the config, but always shares its table of attention layers."""
    return id(config.compilation_config.static_forward_context)
