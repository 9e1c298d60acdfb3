"""Refuse what cannot work with a varying length, and turn on vLLM's support for one."""

from collections.abc import Callable
from typing import Any

from vllm_ext_ascend.constants import KEY
from vllm_ext_ascend.draft.drafters import check_parallelism
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.plugin import versions
from vllm_ext_ascend.plugin.drafting import ANY_BATCH


def prepare(config: Any) -> None:
    """The drafter has passed `check_drafter`."""
    check_parallelism(vars(config.parallel_config))
    if versions.before("0.34") and config.use_v2_model_runner:
        raise InputError(
            f"{KEY}.draft_length cannot work with the V2 model runner of vLLM "
            f"{versions.vllm_line()}, which always makes all its drafts; unset "
            "VLLM_USE_V2_MODEL_RUNNER, or upgrade vLLM"
        )
    speculative = config.speculative_config
    longest = speculative.num_speculative_tokens
    speculative.num_speculative_tokens_per_batch_size = [(*ANY_BATCH, longest)]


def every_length(
    original: Callable[..., list[int]],
    num_speculative_tokens_per_batch_size: Any,
    *args: Any,
    **kwargs: Any,
) -> list[int]:
    """Each length also goes past the largest batch, where vLLM takes it to serve them all."""
    table = num_speculative_tokens_per_batch_size
    lengths = original(table, *args, **kwargs)
    ours = tuple(table[0][:2]) == ANY_BATCH
    return [*lengths, *range(lengths[-1] + 1)] if ours else lengths
