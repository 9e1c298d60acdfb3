"""Build and load models on vllm-ascend's classes, over the double of an A2, with no worker."""

import contextlib
import sys

from tests.next.stock import load_model  # noqa: F401
from tests.support import engine


def run(job, *arguments):
    return engine.in_process(_as_a_worker, job, arguments, on="A2", env={"EXT_ASCEND_INT8": "none"})


def _as_a_worker(job, arguments):
    from vllm.plugins import load_general_plugins
    from vllm_ascend.ops.triton.triton_utils import init_device_properties_triton
    from vllm_ascend.utils import adapt_patch

    engine.never_compile()
    load_general_plugins()
    adapt_patch()
    init_device_properties_triton()
    return job(sys.modules[__name__], *arguments)


@contextlib.contextmanager
def configured(folder, **options):
    from vllm_ascend.ascend_config import init_ascend_config
    from vllm_ascend.distributed.parallel_state import init_ascend_model_parallel
    from vllm_ascend.utils import register_ascend_customop

    with engine.configured(folder, max_num_seqs=8, **options) as config:
        register_ascend_customop(config)
        init_ascend_config(config)
        init_ascend_model_parallel(config.parallel_config, config.engram_config)
        yield config
