"""The lane on vLLM 0.35's official wheel: `make test-next`.

That wheel has no CPU kernels, so no engine runs. Models are built and loaded by vLLM's own loader,
and their layers are called directly, on vLLM's classes and on vllm-ascend's.
"""

import pytest

from tests.mtp.conftest import checkpoint  # noqa: F401
from tests.next import ascend, stock
from tests.wemm.conftest import dense, published  # noqa: F401


@pytest.fixture(params=["stock", "ascend"])
def run(request):
    """Return `job(platform, *arguments)`, where `platform` has `configured` and `load_model`."""
    return stock.run if request.param == "stock" else ascend.run
