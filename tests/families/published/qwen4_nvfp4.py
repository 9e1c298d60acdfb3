"""Qwen3.8-Flash-Next as NVIDIA publishes it."""

import functools
from dataclasses import replace

from tests.families.published import qwen4_fp8
from tests.support import qwen4exp

MODEL = replace(
    qwen4_fp8.MODEL,
    name="Qwen3.8-Flash-Next, NVIDIA's",
    layout="NVFP4, with an FP8 n-gram table",
    save=functools.partial(qwen4exp.publish, kind="nvfp4"),
    in_ci=(),
)
