"""Bind every hook, as a server would bit by bit, and say which features fit this vLLM."""

import contextlib
from importlib import import_module

from vllm_ext_ascend.plugin import features


def survey() -> dict[str, str | None]:
    """Return each feature's problem, or None. This imports most of vLLM."""
    import_module("vllm.platforms").current_platform.pre_register_and_update()
    features.install()
    found = {}
    for feature in features.FEATURES:
        if bindings := [binding for binding in feature.bindings if binding.applies()]:
            for binding in bindings:
                # One that is gone is reported below. One for another device is judged by source.
                with contextlib.suppress(ImportError):
                    import_module(binding.module)
            found[feature.name] = feature.problem()
    return found
