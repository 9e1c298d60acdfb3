"""The compiled library and the timed choice are kept, and survive a damaged or read-only cache."""

import shlex
import subprocess
import tempfile

import pytest
import torch

from vllm_ext_ascend.kernels.base import Matmul
from vllm_ext_ascend.kernels.cpu import build, tuning
from vllm_ext_ascend.kernels.cpu.kernel import CpuKernel
from vllm_ext_ascend.kernels.cpu.library import NativeMatmul, Variant, load
from vllm_ext_ascend.weights.scheme import Inputs, Scheme

CPU = torch.device("cpu")
DAMAGE = {
    "half": lambda content: content[: len(content) // 2],
    "empty": lambda content: b"",
    "one byte": lambda content: bytes([content[0] ^ 1]) + content[1:],
}
DAMAGED = pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)


@pytest.fixture
def home(tmp_path, monkeypatch):
    load()  # From the real cache.
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield tmp_path / "cache"
    tuning._choose.cache_clear()


@pytest.fixture
def compiled(home, tmp_path, monkeypatch):
    """Build a source of one line. Returns a list that grows with each compilation."""
    (tmp_path / "csrc").mkdir()
    (tmp_path / "csrc/matmul.cpp").write_text(
        'extern "C" __attribute__((visibility("default"))) int answer() { return 42; }'
    )
    monkeypatch.setattr(build, "SOURCES", tmp_path / "csrc")
    commands, run = [], subprocess.run

    def spy(command, **options):
        commands.extend([command] * ("-o" in command))
        return run(command, **options)

    monkeypatch.setattr(subprocess, "run", spy)
    return commands


def assert_builds_twice():
    assert [build.build()[1].answer() for _ in range(2)] == [42, 42]


def spoil(folder, pattern, damage):
    (path,) = folder.rglob(pattern)
    content = path.read_bytes()
    path.unlink()  # This process has the library mapped.
    path.write_bytes(damage(content))


@DAMAGED
def test_a_damaged_library_is_rebuilt_once(home, compiled, damage):
    assert_builds_twice()
    assert len(compiled) == 1
    spoil(home, "*.so", damage)
    assert_builds_twice()
    assert len(compiled) == 2


def test_a_changed_source_is_rebuilt(compiled):
    build.build()
    source = build.SOURCES / "matmul.cpp"
    source.write_text(source.read_text().replace("42", "43"))
    assert build.build()[1].answer() == 43


def test_an_unwritable_cache_compiles_only_once(home, compiled):
    home.touch()  # Permissions would not stop root.
    assert_builds_twice()
    assert len(compiled) == 1


def test_a_spare_folder_that_others_can_write_is_not_used(home, compiled, tmp_path):
    home.touch()
    build.build()
    (spare,) = (tmp_path / "tmp").iterdir()
    spare.chmod(0o777)
    assert_builds_twice()
    assert len(compiled) == 3


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [("no-such-compiler", "install g"), (shlex.join(["c++", "-fno-such-flag"]), "no-such-flag")],
)
def test_a_missing_or_failing_compiler_is_named(monkeypatch, compiler, cause):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(RuntimeError, match=cause):
        build.build()


@pytest.fixture
def races(home, monkeypatch):
    """A double for the clock, on which int8 wins, then torch, then panels from 9 tokens."""
    counts = []

    def race(rivals):
        counts.append(tokens := len(next(iter(rivals.values()))()))
        costs = {Variant.DIRECT_INT8: 1, Variant.EXPANDED: 2, Variant.PANEL_FP32: 8.5}
        costs[Variant.DIRECT_FP32] = tokens
        return {variant: costs.get(variant, 1000) for variant in rivals}

    monkeypatch.setattr(tuning, "race", race)
    return counts


def start(rows=8, inputs=Inputs.FLOAT):
    tuning._choose.cache_clear()  # As in a new process.
    matmul = Matmul(Scheme(4, 32, inputs=inputs), rows, 64, torch.bfloat16, torch.float16)
    return CpuKernel(matmul, CPU)


def test_the_fastest_variant_is_chosen_once_for_all_shapes(races):
    threads = torch.get_num_threads()
    for kernel in (start(), start(rows=4000)):
        chosen = [kernel.variant(tokens) for tokens in (1, 8, 9, 16, 17, 10**6)]
        assert chosen == ["direct fp32"] * 2 + ["panel fp32"] * 2 + ["expanded"] * 2
        assert kernel.token_counts() == [1, 9, 17]
        assert Variant.EXPANDED not in kernel.choice.native
    assert races == list(tuning.COUNTS)
    assert torch.get_num_threads() == threads


def test_inputs_are_rounded_only_when_asked(races):
    assert not start().rounds_inputs(512)
    asked = start(inputs=Inputs.INT8_IF_FASTER)
    offered = NativeMatmul(load(), asked.matmul, True).variants
    assert asked.rounds_inputs(512) == (Variant.DIRECT_INT8 in offered)


@DAMAGED
def test_a_damaged_choice_is_timed_again(home, races, damage):
    choice = start().choice
    spoil(home, "*.choice", damage)
    assert start().choice == start().choice == choice
    assert len(races) == 2 * len(tuning.COUNTS)


def test_an_unwritable_cache_is_timed_only_once(home, races):
    home.touch()
    assert start().choice == start().choice
    assert len(races) == len(tuning.COUNTS)


def test_a_race_keeps_each_best_time_and_drops_the_hopeless(monkeypatch):
    now, calls = [0.0], []

    def taking(*seconds):
        left = iter(seconds)
        return lambda: (calls.append(seconds), now.append(now[-1] + next(left)))

    monkeypatch.setattr(tuning.time, "thread_time", lambda: now[-1])
    rivals = {Variant.STREAM_FP32: taking(50, 3, 2, 9, 3), Variant.PANEL_FP32: taking(20, 10)}
    assert tuning.race(rivals) == {Variant.STREAM_FP32: 2, Variant.PANEL_FP32: 10}
    assert len(calls) == 7
