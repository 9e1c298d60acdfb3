"""Qwen3.8-Flash-Next as Qwen publishes it."""

import functools

from tests.families.published import Flagship
from tests.support import qwen4exp

MODEL = Flagship(
    "Qwen3.8-Flash-Next",
    "Block FP8, with an FP8 n-gram table",
    functools.partial(qwen4exp.publish, kind="fp8"),
    qwen4exp.reference,
    qwen4exp.OPTIONS,
    not_run="Images. The double's indexer follows no reference of the vendor's",
    in_ci=("A2",),
)
