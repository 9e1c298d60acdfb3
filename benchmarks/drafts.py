"""Whole answers of SmolLM2-1.7B with the 135M drafting: no drafts, fixed lengths, and "auto".

Both engines hold the model in int8, on the same kernels. The fixed lengths run in the drafting
engine, with the policy's choice replaced. The rivals take turns, a few answers at a time.
"""

import argparse
import itertools
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from benchmarks import offline  # isort: skip

import torch
from vllm import SamplingParams

from benchmarks.draft_head import DRAFTER, QUESTIONS, TARGETS
from benchmarks.timing import default_device, describe, print_table, verdict
from vllm_ext_ascend.draft.policy import Policy

NONE, AUTO, LONGEST = "No drafts", "auto", 5
UNPAUSED = "auto, with a drafter that never pauses"
# A chat question, a code question, a Chinese one, and so on.
MIXED = [question for three in zip(*QUESTIONS.values(), strict=True) for question in three]
CHANGING = (1, 16, 1, 4)


class Turn(NamedTuple):
    """Each client asks the next of the questions as soon as it has its answer."""

    clients: int
    questions: Sequence[str]


class Fixed(Policy):
    def __init__(self, length: int) -> None:
        super().__init__(LONGEST)
        self.length = length

    def choose(self, requests: int, behind: int = 0) -> int:
        return self.length


class Rivals:
    def __init__(self, target: str, eager: bool = False) -> None:
        torch._dynamo.config.disable = eager
        os.environ["TORCH_COMPILE_DISABLE"] = str(int(eager))
        options: dict[str, Any] = {"enforce_eager": eager}
        options |= {"max_num_seqs": 32, "max_num_batched_tokens": 1024, "block_size": 32}
        options["kv_cache_memory_bytes"] = 2**30
        settings = {"weights": "int8"}
        self.plain = offline.start(target, hf_overrides={"ext_ascend": settings}, **options)
        self.drafting = offline.start(
            target,
            hf_overrides={"ext_ascend": settings | {"draft_head": "int4", "draft_length": AUTO}},
            speculative_config={"model": DRAFTER, "num_speculative_tokens": LONGEST},
            **options,
        )
        self.drafts = self.drafting.llm_engine.engine_core.engine_core.ext_ascend_drafts
        self.skipped = self.drafts.skipped
        self.policies: dict[str | int, Policy] = defaultdict(lambda: Policy(LONGEST))
        for rival in (NONE, *range(LONGEST + 1)):  # Kernels tune themselves at their first use.
            self.seconds(rival, Turn(1, MIXED[:1]), 4)

    def seconds(self, rival: str | int, turn: Turn, tokens: int) -> float:
        self.drafts.policy = Fixed(rival) if isinstance(rival, int) else self.policies[rival]
        self.drafts.skipped = None if rival == UNPAUSED else self.skipped
        llm = self.plain if rival == NONE else self.drafting
        llm.llm_engine.engine_core.engine_core.scheduler.max_num_running_reqs = turn.clients
        system = {"role": "system", "content": "Be helpful."}
        chats = [[system, {"role": "user", "content": question}] for question in turn.questions]
        params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
        start = time.perf_counter()
        llm.chat(chats, params, use_tqdm=False)
        return time.perf_counter() - start

    def race(
        self, rivals: Sequence[str | int], turns: Iterable[Turn], tokens: int
    ) -> dict[str | int, float]:
        """Return each rival's tokens a second in whole answers, prompts included."""
        seconds, made = Counter[Any](), 0
        for turn in turns:
            made += len(turn.questions) * tokens
            seconds.update({rival: self.seconds(rival, turn, tokens) for rival in rivals})
        return {rival: made / seconds[rival] for rival in rivals}

    @torch.inference_mode()
    def scramble_the_drafter(self) -> None:
        """Its layers get random int8 weights, and the policy starts afresh."""
        (drafter,) = self.drafting.collective_rpc(lambda worker: worker.model_runner.drafter.model)
        seeded = torch.Generator().manual_seed(0)
        for tensor in (*drafter.model.layers.parameters(), *drafter.model.layers.buffers()):
            if tensor.element_size() == 1:
                tensor.view(torch.int8).random_(-127, 128, generator=seeded)
        self.policies.clear()


def turns_of(*clients: int, each: int = 1) -> list[Turn]:
    questions = itertools.cycle(MIXED)
    return [Turn(count, list(itertools.islice(questions, each * count))) for count in clients]


def loads() -> dict[str, tuple[list[Turn], Sequence[int]]]:
    """Each has its turns, and the fixed lengths that could be the best for it.

    A batch size's first burst pays for its first trials, so it stands apart.
    """
    alone = {f"1 client, {topic}": [Turn(1, [q]) for q in qs] for topic, qs in QUESTIONS.items()}
    return {
        **{name: (turns, (3, 5)) for name, turns in alone.items()},
        "The first burst of 4": (turns_of(4), (2,)),
        "4 clients": (turns_of(4, 4, each=3), (2, 3)),
        "The first burst of 16": (turns_of(16), ()),
        "16 clients": (turns_of(16, 16, each=2), (1,)),
        "32 clients": (turns_of(32, each=2), (1,)),
        f"{', '.join(map(str, CHANGING))} clients in turn": (turns_of(*CHANGING), (1, 2)),
    }


def row(name: str, speeds: dict[Any, float], least: float) -> list[str]:
    best = max((rival for rival in speeds if rival != AUTO), key=speeds.__getitem__)
    gain, nearness = speeds[AUTO] / speeds[NONE], speeds[AUTO] / speeds[best]
    figures = (f"{speeds[rival]:.1f}" for rival in (NONE, best, AUTO))
    return [
        *(name, str(0 if best == NONE else best), *figures),
        *(f"{gain:.2f}×", verdict(gain, least), f"{nearness:.2f}×", verdict(nearness, 0.95)),
    ]


def measure(rivals: Rivals, tokens: int) -> Iterable[list[str]]:
    for name, (turns, lengths) in loads().items():
        speeds = rivals.race([NONE, AUTO, *lengths], turns, tokens)
        yield row(name, speeds, 1.5 if name.startswith("1 client") else 0.97)
    rivals.scramble_the_drafter()
    speeds = rivals.race([NONE, AUTO], turns_of(1, 1, 1, 1, 1, 1), tokens)
    yield row("1 client, random drafter", speeds, 0.95)


def measure_pausing(rivals: Rivals, tokens: int) -> Iterable[list[str]]:
    for name, turns in {"16 clients": turns_of(16, 16), "1 client": turns_of(1, 1, 1)}.items():
        rivals.race([AUTO, UNPAUSED], turns[:1], tokens)  # The first trials.
        without, paused = rivals.race([UNPAUSED, AUTO], turns, tokens).values()
        gain = paused / without
        yield [name, f"{without:.1f}", f"{paused:.1f}", f"{gain:.2f}×", verdict(gain, 1.03)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=TARGETS, default="1.7B")
    parser.add_argument("--tokens", type=int, default=48, help="in each answer")
    parser.add_argument("--eager", action="store_true", help="compile neither engine")
    parser.add_argument("--pausing", action="store_true", help="time only what pausing gains")
    arguments = parser.parse_args()
    rivals = Rivals(TARGETS[arguments.target], arguments.eager)
    print(f"Tokens a second. {describe(default_device())}\n")
    if arguments.pausing:
        header = ["Load", "Never pausing", "Pausing", "Gain", "Target"]
        print_table(header, measure_pausing(rivals, arguments.tokens))
        return
    header = ["Load", "Best fixed length", NONE, "At that length", AUTO]
    header += ["Against no drafts", "Target", "Against the best", "Target"]
    print_table(header, measure(rivals, arguments.tokens))


if __name__ == "__main__":
    main()
