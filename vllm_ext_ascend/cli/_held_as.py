"""The settings of a command that starts an engine of its own, in order to measure a model."""

from collections.abc import Mapping
from typing import Any

from vllm_ext_ascend import settings

# A compact head would hide all but its labels, so of a model's settings only these stay.
CHOICES = {"weights": ["int8", "int4"], "activations": ["int8"], "cache": ["int8"]}


def held_as(overrides: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, str]:
    """Check the settings that `vllm serve` would take, and return those that change the layers."""
    asked = settings.checked(overrides.get(settings.KEY, config.get(settings.KEY)))
    return {key: value for key in CHOICES if (value := getattr(asked, key))}
