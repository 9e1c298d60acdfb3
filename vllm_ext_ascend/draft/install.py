"""Put the cheaper head behind a drafter's logits processor, once its heads are shared."""

from collections.abc import Callable
from typing import Any

from vllm_ext_ascend.draft import spec
from vllm_ext_ascend.draft.head import DraftHead, Int4DraftHead


def after_loading(original: Callable[..., None], proposer: Any, *args: Any, **kwargs: Any) -> None:
    original(proposer, *args, **kwargs)
    target, drafter = proposer.vllm_config.model_config, proposer.model
    if not (asked := spec.resolved(target)):
        return
    size, kind = target.get_vocab_size(), Int4DraftHead if asked["int4"] else DraftHead
    head = kind(asked["token_ids"] or range(size), size, target.get_hidden_size(), target.dtype)
    rows = drafter.logits_processor._gather_logits(drafter.lm_head.weight.T.contiguous()).T
    head.load_weights([("weight", rows[:size])])
    drafter.draft_head = head
    drafter.logits_processor._get_logits = lambda hidden, *_: head.logits(hidden)
    drafter.logits_processor.get_top_tokens = lambda _, hidden: head.top_tokens(hidden)
