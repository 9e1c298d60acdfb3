"""Let AutoRound write the checkpoints beside this file. Its values before packing are the oracle.

`make test-writers` runs it in an environment of its own.
"""

import contextlib
import copy
import tempfile
from pathlib import Path
from typing import Any

from auto_round import AutoRound

from tests.data import writing

DOWN = "model.layers.0.mlp.down_proj"
# A key may be the end of a name, any other part of one, a pattern or a whole name.
MIXED = {
    "o_proj": {"bits": 16},
    "mlp.gate": {"bits": 4, "group_size": 64},
    ".*up_proj$": {"bits": 4, "group_size": 64},
    DOWN: {"bits": 8},
}
FOUR_BITS = MIXED | {DOWN: {"bits": 4, "group_size": -1}}  # AWQ's packing has no 8 bits.
# Each folder's format and options. The last takes a second writer, which loads no model.
RECIPES: dict[str, tuple[str, dict[str, Any]]] = {
    "gptq": ("auto_round:auto_gptq", {"sym": True, "layer_config": MIXED}),
    "plain": ("auto_round", {"sym": False, "layer_config": MIXED}),
    "awq": ("auto_round:auto_awq", {"sym": False, "layer_config": FOUR_BITS}),
    "model_free": ("auto_round", {"sym": True, "layer_config": MIXED, "disable_model_free": False}),
}
USUAL = {"bits": 4, "group_size": 32, "iters": 0, "disable_opt_rtn": True, "device_map": "cpu"}


def write(dense: str, name: str) -> None:
    packing, options = RECIPES[name]
    # With `amp`, a CPU that has BF16 would round the oracle to it.
    options = USUAL | {"disable_model_free": True, "amp": False} | options
    folder = Path(__file__).with_name(name)
    with tempfile.TemporaryDirectory() as written:
        AutoRound(dense, **copy.deepcopy(options)).quantize_and_save(written, format=packing)
        writing.keep(next(Path(written).rglob("config.json")).parent, folder)
    model, _ = AutoRound(dense, **copy.deepcopy(options) | {"disable_model_free": True}).quantize()
    writing.record(folder, model)


if __name__ == "__main__":
    # AutoRound leaves files in the working directory.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        writing.save_llama(dense := f"{scratch}/dense")
        for name in RECIPES:
            write(dense, name)
