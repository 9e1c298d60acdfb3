import functools
import shutil

import pytest

from tests.mtp import checks
from tests.support import mtp_models


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Return a model's folder, built once. By default its drafter is often right, often wrong."""
    built = {}

    def folder(name, mixing=0.25, **options):
        key = repr((name, mixing, options))
        if key not in built:
            built[key] = tmp_path_factory.mktemp(name)
            getattr(mtp_models, name)(built[key], mixing, **options)
        return built[key]

    return folder


@pytest.fixture
def copy_of(checkpoint, tmp_path):
    return lambda name, **options: shutil.copytree(checkpoint(name, **options), tmp_path / "model")


@pytest.fixture(scope="session")
def plain(checkpoint):
    """Return what a model decodes without speculation."""
    return functools.cache(lambda name, **o: checks.run(checks.generate, checkpoint(name, **o)))
