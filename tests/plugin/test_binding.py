"""Hooks on a small package that stands in for vLLM."""

import importlib
import sys
import types
import uuid

import pytest

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.plugin.binding import After, Feature, Hook, Registration, private

PLAIN = "class Engine:\n    def step(self, batch, size=1):\n        return batch * size\n"


def add_one(original, engine, batch, *args, **kwargs):
    return original(engine, batch, *args, **kwargs) + 1


def exact(original, engine, batch, size=1):
    return original(engine, batch, size) + 1


def count(engine):
    engine.steps = engine.last + 1


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Write `source` as a module, and return its name and a feature that hooks it."""
    wrappers = types.SimpleNamespace(add_one=add_one, exact=exact, count=count, __spec__=None)
    monkeypatch.setitem(sys.modules, "vllm_ext_ascend.wrappers", wrappers)

    def make(source, wrapper="add_one", file="core", kind=Hook, **options):
        package = tmp_path / f"host_{uuid.uuid4().hex}"
        package.mkdir()
        (package / "__init__.py").touch()
        (package / f"{file}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        hook = kind(f"{package.name}.core:Engine.step", f"wrappers:{wrapper}", "For the test.")
        hook.install()
        return f"{package.name}.{file}", Feature("Counting", [hook], **options)

    return make


@pytest.mark.parametrize("wrapper", ["add_one", "exact"])
def test_a_hook_binds_at_import_and_imports_nothing_before(host, wrapper):
    name, feature = host(PLAIN, wrapper)
    feature.require()
    assert name.partition(".")[0] not in sys.modules
    assert importlib.import_module(name).Engine().step(3, size=2) == 7
    assert feature.problem() is None


def test_a_step_after_a_method_sees_its_work_and_keeps_its_result(host):
    source = PLAIN.replace("return", "self.last = batch\n        return")
    engine = importlib.import_module(host(source, "count", kind=After)[0]).Engine()
    assert (engine.step(3, size=2), engine.steps) == (6, 4)


@pytest.mark.parametrize(
    ("source", "file", "cause"),
    [
        (PLAIN, "moved", r"the module \S+core is gone"),
        (PLAIN.replace("step", "advance"), "core", "no longer has Engine.step"),
        (PLAIN.replace("Engine", "Motor"), "core", "no longer has Engine.step"),
    ],
)
@pytest.mark.parametrize("imported", [False, True])
def test_a_missing_target_refuses_the_feature_but_not_the_import(
    host, source, file, cause, imported
):
    name, feature = host(source, file=file)
    if imported:
        importlib.import_module(name)
    with pytest.raises(InputError, match=f"^Counting cannot work on vLLM .*{cause}; upgrade"):
        feature.require()


@pytest.mark.parametrize(
    ("parameters", "wrapper"),
    [("size, batch", "add_one"), ("batch, size=1, extra=0", "exact")],
)
def test_changed_parameters_leave_stock_alone_and_refuse_the_feature(host, parameters, wrapper):
    name, feature = host(PLAIN.replace("batch, size=1", parameters), wrapper)
    assert importlib.import_module(name).Engine().step(3, 2) == 6
    with pytest.raises(InputError, match=r"Engine\.step changed \(it takes"):
        feature.require()


def test_a_feature_in_use_stops_when_its_hook_fails_later(host):
    name, feature = host(PLAIN.replace("batch, size=1", "size, batch"))
    feature.require()
    with pytest.raises(InputError, match="Counting cannot work"):
        importlib.import_module(name).Engine().step(3, 2)


def test_an_optional_feature_only_warns(host):
    name, feature = host(PLAIN.replace("step", "advance"), optional=True)
    feature.require()
    assert importlib.import_module(name).Engine().advance(3) == 3
    assert "no longer has" in feature.problem()


def test_nothing_is_registered_if_what_it_extends_is_gone(host):
    name, _ = host("TABLE = {}\n" + PLAIN)
    for key, base in (("kept", "Engine"), ("dropped", "Motor")):
        add = Registration(f"{name}:TABLE", lambda t, k=key: t.update({k: 1}), [f"{name}:{base}"])
        add.install()
    assert importlib.import_module(name).TABLE == {"kept": 1}
    assert "no longer has Motor" in add.problem()


HIDDEN = """
from os import sep as _separator

class Engine:
    _limit: int = 3

    def __init__(self):
        self._queue = []

    def _drain(self):
        return self._read_only
"""


@pytest.mark.parametrize(
    ("owner", "name", "there"),
    [
        *((":Engine", name, True) for name in ("_limit", "_queue", "_drain")),
        *((":Engine", name, False) for name in ("_separator", "_read_only", "_gone")),
        ("", "_separator", True),
        (":Motor", "_queue", False),
    ],
)
def test_a_private_name_is_looked_for_in_the_source(host, owner, name, there):
    module, _ = host(HIDDEN)
    feature = Feature("Counting", private("wrappers", module + owner, name))
    assert (feature.problem() is None) == there
    assert module not in sys.modules
