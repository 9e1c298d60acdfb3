"""One request queues only a part of an engine's step at a time."""

import asyncio
from types import SimpleNamespace
from unittest import mock

from vllm_ext_ascend.decisions.engine_requests import EngineRequest
from vllm_ext_ascend.decisions.serving import Decisions


class EngineDouble:
    """A test double that notes the prompts' lengths each time that another is queued."""

    def __init__(self):
        step = SimpleNamespace(max_num_seqs=8, max_num_batched_tokens=40)
        self.vllm_config, self.model_config = mock.Mock(scheduler_config=step), None
        self.vllm_config.model_config.served_model_name = "double"
        self.queue, self.seen = [], []

    async def generate(self, prompt, *_, **__):
        self.queue.append(length := len(prompt["prompt_token_ids"]))
        self.seen.append(list(self.queue))
        await asyncio.sleep(0)
        self.queue.remove(length)
        yield mock.Mock(num_cached_tokens=0, prompt_logprobs=[], outputs=[mock.Mock(logprobs=[])])


def test_the_queue_is_bounded_in_requests_and_in_tokens():
    def steps():
        long, cached = EngineRequest((0,) * 50), EngineRequest((0,) * 52, cached=(50,))
        return len((yield [long, *[cached] * 1000, *[EngineRequest((0,) * 6)] * 1000]))

    engine = EngineDouble()
    assert asyncio.run(Decisions(engine, mock.Mock(), None).run(steps())) == 2001
    assert {tuple(queue) for queue in engine.seen} == {
        (50,),
        (6,),
        *((52,) * n for n in (1, 2, 3, 4)),
    }
