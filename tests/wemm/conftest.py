import pytest

from tests.support import wemm


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wemm") / "dense"
    wemm.save_dense(folder)
    return folder


@pytest.fixture(scope="session")
def published(dense):
    wemm.save_published(dense, dense.with_name("published"))
    return dense.with_name("published")


@pytest.fixture(scope="session")
def expected(published):
    return wemm.expected_vectors(published, wemm.CASES.values())
