"""Define a stand-in under the name and the schema of one of vLLM's compiled CPU operators."""

import torch

_LIBRARY = torch.library.Library("_C", "FRAGMENT")


def operator(schema):
    def register(function):
        name = function.__name__
        _LIBRARY.define(name + schema)
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        if schema.endswith("-> ()"):  # For torch.compile.
            torch.library.register_fake(f"_C::{name}", lambda *_: None, lib=_LIBRARY)

    return register
