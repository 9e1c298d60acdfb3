"""A contract for `lint-imports`: each use of a private name of vLLM or vllm-ascend is declared.

A name is private if it starts with an underscore, or if `wrap` or `rebound` replaces it. Types are
unknown here, so any such name that this package does not define is taken to be one of theirs.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from importlinter import Contract, ContractCheck, output

PACKAGE = Path(__file__).parents[1] / "vllm_ext_ascend"
# These bind what is declared, run before anything is, or deal only with Transformers.
_EXEMPT = re.compile(
    r"patching|plugin\.(binding|too_old)|(quantizer|transformers)\..*|.*standalone"
)
_OTHER_LIBRARIES = re.compile(r"(argparse|os|sys|torch|torch_npu|transformers|triton)\b")
_OF_TORCH_OR_PYTHON = {"_asdict", "_buffers", "_fields", "_modules", "_parameters", "_replace"}
_HOW = """\
Declare it in the feature that needs it, in vllm_ext_ascend/plugin/features.py:
    *private("the.module.above", "vllm.its.module:TheClassThatDefinesIt", "the_name"),
Leave out `:TheClass` for a module's own name, and add `when=` if only some releases have it.
tests/plugin/test_features.py then looks for it in the installed vLLM and vllm-ascend."""


class Boundary(Contract):
    def check(self, graph: Any, verbose: bool, **_: Any) -> ContractCheck:
        from vllm_ext_ascend.plugin.binding import Private
        from vllm_ext_ascend.plugin.features import FEATURES

        declared = defaultdict(set)
        for binding in (binding for feature in FEATURES for binding in feature.bindings):
            if isinstance(binding, Private):
                declared[binding.user].add(binding.name)
        sources = {
            ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path.read_text("utf-8")
            for path in sorted(PACKAGE.rglob("*.py"))
        }
        found = list(faults(sources, declared))
        return ContractCheck(kept=not found, metadata={"faults": found})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for fault in check.metadata["faults"]:
            output.print_error(fault)
        output.print(_HOW)


def faults(sources: Mapping[str, str], declared: Mapping[str, set[str]]) -> Iterator[str]:
    """Both are by module, named as within the package."""
    trees = {module: ast.parse(source) for module, source in sources.items()}
    own = {name for tree in trees.values() for name in _defined(tree)} | _OF_TORCH_OR_PYTHON
    for module, tree in trees.items():
        allowed, local = declared.get(module, set()), set(_defined(tree))
        for node in () if _EXEMPT.fullmatch(module) else ast.walk(tree):
            for name in sorted(_used(node, own, local) - allowed):
                yield f"{module}, line {node.lineno}, uses {name}, which no feature declares"  # type: ignore[attr-defined]
    for module, names in declared.items():
        for name in sorted(names):
            if not re.search(rf"\b{name}\b", sources.get(module, "")):
                yield f"{module} no longer uses {name}; remove or move its declaration"


def _defined(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                yield name
            case ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name


def _used(node: ast.AST, own: set[str], local: set[str]) -> set[str]:
    match node:
        case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name):
            return _underscored(name) - own
        case ast.Attribute(value=owner, attr=name):
            if not _OTHER_LIBRARIES.match(ast.unparse(owner)):
                return _underscored(name) - local - _OF_TORCH_OR_PYTHON
        case ast.ImportFrom(module=str(module), names=names) if re.match(
            r"vllm(_ascend)?\b", module
        ):
            return _underscored(*module.split("."), *(alias.name for alias in names))
        case ast.Import(names=names):
            theirs = (a.name for a in names if re.match(r"vllm(_ascend)?\b", a.name))
            return _underscored(*(part for name in theirs for part in name.split(".")))
        case ast.Call(func=ast.Name(id="getattr" | "hasattr" | "setattr"), args=[_, text, *_]):
            return _underscored(*_strings(text)) - local - _OF_TORCH_OR_PYTHON
        case ast.Call(func=ast.Name(id="wrap"), args=[_, text, *_]):
            return _strings(text) or {ast.unparse(text)}
        case ast.Call(func=ast.Name(id="rebound"), keywords=keywords):
            return {keyword.arg or ast.unparse(keyword.value) for keyword in keywords}
    return set()


def _strings(node: ast.AST) -> set[str]:
    constants = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
    return {value for value in constants if isinstance(value, str)}


def _underscored(*names: str) -> set[str]:
    return {name for name in names if re.match(r"_[^_]", name)}
