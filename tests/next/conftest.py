"""The lane on vLLM 0.35's official wheel: `make test-next`.

That wheel has no CPU kernels, so no engine runs. Models are built and loaded by vLLM's own loader,
and their layers are called directly, on vLLM's classes and on vllm-ascend's.
"""

import functools

import pytest

from tests.mtp.conftest import checkpoint  # noqa: F401
from tests.next import stock
from tests.support.ascend import layers as ascend
from tests.wemm.conftest import dense, published  # noqa: F401


def _job_on_ascend(npu, job, *arguments):
    import vllm_ascend

    vllm_ascend.register_model()
    return job(ascend, *arguments)


@pytest.fixture(params=["stock", "ascend"])
def run(request):
    """Return `job(platform, *arguments)`, where `platform` has `configured` and `load_model`."""
    return stock.run if request.param == "stock" else functools.partial(ascend.run, _job_on_ascend)
