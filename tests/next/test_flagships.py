"""A share of the newest models' sweep. `make families` is all."""

import pytest

from tests.families.flagships import MODELS, serve

SHARE = [(name, run) for name, model in MODELS.items() for run in model.in_ci]


@pytest.mark.parametrize(("name", "run"), SHARE)
def test_a_model_is_served_as_published(tmp_path, name, run):
    MODELS[name].save(folder := tmp_path / "model")
    assert serve(MODELS[name], folder, run).faults == []
