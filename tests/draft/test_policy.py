"""The policy on a simulated clock, against every fixed length on the same load."""

import functools

import pytest

from tests.draft import simulation
from tests.draft.simulation import LONGEST, Fixed, serve
from vllm_ext_ascend.draft.policy import Policy, Step

LOADS = {
    "1 client": [(1, 0.8, 3000)],
    "4 clients": [(4, 0.7, 1500)],
    "16 clients": [(16, 0.7, 900)],
    "32 clients": [(32, 0.7, 600)],
    "random drafter": [(1, 0.0, 1500)],
    "random drafter, 16 clients": [(16, 0.0, 700)],
    "changing load": [(clients, 0.8, 250) for clients in (1, 32, 4, 16, 1, 32, 2)],
    "changing text": [(1, acceptance, 700) for acceptance in (0.85, 0.05, 0.85, 0.0)],
}


@functools.cache
def machine(name):
    return simulation.a2("rotated W8A8") if name == "A2" else getattr(simulation, name)


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("name", ["A2", "GPU", "CPU", "CLIFF"])
def test_near_the_best_fixed_length_and_never_far_below_none(name, load):
    fixed = [serve(Fixed(n), machine(name), LOADS[load]) for n in range(LONGEST + 1)]
    chosen = serve(Policy(LONGEST), machine(name), LOADS[load])
    assert chosen > 0.97 * fixed[0]
    assert chosen > 0.95 * max(fixed)


def test_it_beats_every_fixed_length_when_the_text_changes():
    load, gpu = LOADS["changing text"], machine("GPU")
    fixed = [serve(Fixed(n), gpu, load) for n in range(LONGEST + 1)]
    assert serve(Policy(LONGEST), gpu, load) > 1.03 * max(fixed)


@pytest.mark.parametrize("name", ["A2", "CPU"])
def test_what_it_reports_is_what_it_gains(name):
    policy, load = Policy(LONGEST), [(2, 0.8, 3000)]
    gained = serve(policy, machine(name), load) / serve(Fixed(0), machine(name), load)
    assert policy.gain == pytest.approx(gained, rel=0.15)
    assert policy.acceptance.chances()[0] == pytest.approx(0.8, abs=0.1)


class Recorded(Policy):
    def __init__(self):
        super().__init__(LONGEST)
        self.lengths = []

    def begin(self, step):
        self.lengths.append(step.length)
        super().begin(step)


def test_trials_that_lose_become_rarer():
    policy, free_drafter = Recorded(), simulation.Machine(lambda _: 0.01, lambda _: 1e-4, False)
    serve(policy, free_drafter, [(1, 0.0, 6000)])
    early, late = (sum(map(bool, part)) for part in (policy.lengths[:1000], policy.lengths[-1000:]))
    assert 0 < late < early / 2


def test_steps_with_prompts_are_not_timed():
    policy = Policy(LONGEST)
    for second in range(200):
        length = policy.choose(8)
        policy.begin(Step(8, length, uniform=True, prefill=second % 2 == 0))
        policy.finish(float(second), [])
        assert length == 0
    assert not policy.costs.measured
