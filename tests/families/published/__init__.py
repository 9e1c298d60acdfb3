"""Small random models in the layouts in which they are published, for `families.flagships`.

Each module of this package has a `MODEL`, and is found by being here.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from tests.support import oracle
from tests.support.engine import PROMPTS

_EXPERT_RANKS = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
RUNS = {
    "A2": {"on": "A2"},
    "A3": {"on": "A3"},
    "A2, two ranks": {"on": "A2", **_EXPERT_RANKS},
    "A3, two ranks": {"on": "A3", **_EXPERT_RANKS},
}


@dataclass(frozen=True)
class Flagship:
    name: str
    layout: str
    # Writes the checkpoint to a folder, and its decoded twin to `layouts.decoded(folder)`.
    save: Callable
    # From the twin's folder to a model that is called as Transformers' are.
    oracle: Callable = oracle.transformers_model
    options: dict = field(default_factory=dict)  # For `run_engine`, `env` among them.
    releases: tuple = ("0.35",)  # Of vllm-ascend, that have the model.
    unloaded: str = r"visual|vision|^mtp\."  # Stored tensors that these runs leave out.
    not_run: str = ""  # The table's last column.
    prompts: tuple = tuple(PROMPTS)
    in_ci: tuple = ()  # Keys of `RUNS`, for tests/next/test_flagships.py.
