"""Look for a name in another package's source, without importing any of it.

The front end must know whether a worker's hook will bind, and importing a worker's modules there
would take seconds and could open the device.
"""

import ast
import functools
import sys
from importlib import machinery, util
from pathlib import Path


def exists(module: str) -> bool:
    return _spec(module) is not None


def gone(target: str) -> str | None:
    """Say which part of `module:Class.name` is not defined there. An import does not count."""
    module, _, path = target.partition(":")
    if not (spec := _spec(module)):
        return f"the module {module} is gone"
    if not (path and spec.origin and spec.origin.endswith(".py")):
        return None
    body = _statements(spec.origin)
    for name in path.split("."):
        if not (found := [node for node in body if name in _defined(node)]):
            return f"{module} no longer has {path}"
        body = found[-1].body if isinstance(found[-1], ast.ClassDef) else []
    return None


@functools.cache
def lacks(target: str, name: str) -> str | None:
    """Say so if a `module` or a `module:Class` that is not gone binds `name` in no way."""
    module, _, owner = target.partition(":")
    spec = _spec(module)
    if not (spec and spec.origin and spec.origin.endswith(".py")) or exists(f"{module}.{name}"):
        return None
    scope = (node for node in _statements(spec.origin) if not owner or owner in _defined(node))
    for node in (each for statement in scope for each in ast.walk(statement)):
        match node:
            case ast.alias() if name == (node.asname or node.name):
                return None
            case ast.Attribute(ctx=ast.Store()) if name == node.attr:
                return None
            case ast.stmt() if name in _defined(node):
                return None
    return f"{target} no longer has {name}"


def _spec(module: str) -> machinery.ModuleSpec | None:
    if module in sys.modules:
        return sys.modules[module].__spec__
    parent, _, _ = module.rpartition(".")
    if not parent:
        return util.find_spec(module)
    package = _spec(parent)
    folders = package and package.submodule_search_locations
    # By its last name alone, or a folder with no __init__.py would look for its imported parent.
    return (
        machinery.PathFinder.find_spec(module.rpartition(".")[2], [*folders]) if folders else None
    )


@functools.lru_cache(8)
def _statements(file: str) -> list[ast.stmt]:
    return ast.parse(Path(file).read_bytes()).body


def _defined(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
        return [node.name]
    if isinstance(node, ast.Assign):
        return [ast.unparse(target) for target in node.targets]
    return [ast.unparse(node.target)] if isinstance(node, ast.AnnAssign) else []
