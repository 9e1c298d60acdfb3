import shutil

import pytest

from tests.cli.conftest import cli
from tests.quantizer import families

__all__ = ["cli"]


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    return tmp_path_factory.mktemp("families")


@pytest.fixture
def dense(built, tmp_path):
    """Return a copy of one of `families`, which a test may damage."""

    def copy(name):
        if not (built / name).exists():
            getattr(families, name)(built / name)
        return shutil.copytree(built / name, tmp_path / name)

    return copy


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
