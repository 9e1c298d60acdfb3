"""A serving loop on a simulated clock, with seeded costs and acceptances. No model runs."""

import functools
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from vllm_ext_ascend.draft.policy import Step

PROMPT, LONGEST = 100, 5


@dataclass(frozen=True)
class Machine:
    """Seconds for a pass over some tokens."""

    model: Callable[[int], float]
    drafter: Callable[[int], float]
    overlapped: bool  # Whether a step is scheduled before the last has finished.


def roofline(read, token):
    return lambda tokens: max(read, token * tokens) + 0.1 * min(read, token * tokens)


GPU = Machine(roofline(10e-3, 0.1e-3), roofline(1e-3, 0.005e-3), overlapped=True)
CPU = Machine(roofline(80e-3, 15e-3), roofline(12e-3, 1e-3), overlapped=False)
# Any draft at all leaves the kernel for one token, so one draft loses where four win.
CLIFF = Machine(lambda n: 10e-3 if n == 1 else 19e-3 + 1e-4 * n, lambda _: 5e-4, overlapped=False)


def a2(form):
    """Llama-8B with a drafter of one layer and an int4 head, by the model of time."""
    from benchmarks import traffic

    head = (traffic.Linear("lm_head", 128256, 4096),)

    @functools.cache
    def seconds(layer, name, tokens):
        rest = traffic.rest(tokens) * (layer is not head)
        return 1e-6 * (
            traffic.microseconds(traffic.count(layer, traffic.FORMATS[name], tokens)) + rest
        )

    def passes(layers, head_form):
        def exact(n):
            return layers * seconds(traffic.LLAMA, form, n) + seconds(head, head_form, min(n, 64))

        def between_powers_of_two(n):
            low = 1 << n.bit_length() - 1
            return exact(low) + (exact(2 * low) - exact(low)) * (n - low) / low

        return between_powers_of_two

    return Machine(passes(32, "dense"), passes(1, "int4 g128"), overlapped=True)


class Fixed:
    def __init__(self, length):
        self.length = length

    def choose(self, *_):
        return self.length

    def begin(self, *_): ...

    finish = begin


@dataclass
class Request:
    left: int
    started: bool = False
    drafts: int = 0
    behind: int = 0


def serve(policy, machine, phases, seed=0, noise=0.03, answer=300):
    """Return tokens a second. A phase is (clients, chance of acceptance, tokens a client)."""
    # Apart, so that rivals meet the same answers and the same delays.
    chance, answers, delays = (random.Random(f"{seed} {use}") for use in range(3))
    clock, made = 0.0, 0
    running, unfinished, drafting = [], deque(), 0.0
    for clients, acceptance, tokens in phases:
        goal = made + clients * tokens
        while made < goal:
            running = [request for request in running if request.left > 0][:clients]
            while len(running) < clients:
                running.append(Request(answers.randint(answer // 2, 3 * answer // 2)))
            behind = sum(request.behind for request in running)
            length = policy.choose(clients, behind)
            sizes = [1 + r.drafts if r.started else PROMPT for r in running]
            paused = not length and not any(request.drafts for request in running)
            uniform = all(request.drafts == length for request in running)
            prefill = not all(request.started for request in running)
            policy.begin(Step(clients, length, uniform, prefill, 0 if paused else behind))
            verdicts = []
            for request, size in zip(running, sizes, strict=True):
                accepted = 0
                while accepted < request.drafts and chance.random() < acceptance * 0.95**accepted:
                    accepted += 1
                verdicts += [(request.drafts, accepted)] * bool(request.drafts)
                made += min(request.left, 1 + accepted)
                request.left -= 1 + accepted
                request.started, request.drafts = True, length
                request.behind = request.behind + size if paused else 0
            # An output leaves before its step's drafter runs. One step in a hundred stalls.
            seconds = (drafting + machine.model(sum(sizes))) * delays.lognormvariate(0, noise)
            clock += seconds + machine.model(clients) * (delays.random() < 0.01)
            passes = [] if paused else [behind, sum(sizes), *[clients] * (length - 1)]
            drafting = sum(map(machine.drafter, filter(None, passes)))
            unfinished.append((clock, verdicts))
            if len(unfinished) > machine.overlapped:
                policy.finish(*unfinished.popleft())
    return made / clock
