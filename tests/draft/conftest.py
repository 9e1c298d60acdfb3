import functools

import pytest
import torch
from safetensors.torch import save_file

from tests.draft import drafters


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """Return a target's folder and the `speculative_config` of its drafter, built once."""
    return functools.cache(lambda name: getattr(drafters, name)(tmp_path_factory.mktemp(name)))


@pytest.fixture
def vocabulary(tmp_path):
    def write(token_ids):
        """In the published form: no metadata, and any order."""
        path = tmp_path / f"{len(token_ids)}.safetensors"
        save_file({"token_ids": torch.tensor(sorted(token_ids, reverse=True)).int()}, path)
        return str(path)

    return write
