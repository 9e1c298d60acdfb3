"""Tell a test that starts vLLM from one that does not, by the functions that it can reach."""

import functools
import inspect

_STARTERS = {"tests.support.forks.forked", "examples.server.serving"}


def starts_vllm(item):
    fixtures = item._fixtureinfo.name2fixturedefs.values()
    functions = [item.function, *(each.func for overrides in fixtures for each in overrides)]
    return any(_STARTERS & _reached(function) for function in functions)


@functools.cache
def _reached(function):
    seen, waiting = set(), [inspect.unwrap(function)]
    while waiting:
        if (each := waiting.pop()) not in seen:
            seen.add(each)
            waiting += _named_by(each)
    return {f"{each.__module__}.{each.__name__}" for each in seen}


@functools.cache
def _named_by(function):
    """The tests' own functions that this one names, alone or as `module.name`."""
    if not inspect.isfunction(function) or not function.__module__.startswith("tests."):
        return []
    names = _names(function.__code__)
    values = [function.__globals__.get(name) for name in names]
    values += [vars(v).get(name) for v in values if inspect.ismodule(v) for name in names]
    return [inspect.unwrap(value) for value in values if inspect.isfunction(value)]


def _names(code):
    inner = (_names(each) for each in code.co_consts if inspect.iscode(each))
    return set(code.co_names).union(*inner)
