"""The table in hooks.py names every change that the package makes to vLLM."""

import ast
import pkgutil
from pathlib import Path

from vllm_ext_ascend.plugin import hooks

PACKAGE = Path(hooks.__file__).parents[1]


def patched_names(tree):
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        function = ast.unparse(call.func).removeprefix("versions.")
        if function == "wrap":
            yield ast.unparse(call.args[1]).strip("'")
        elif function == "rebound":
            yield from (keyword.arg for keyword in call.keywords)


def test_every_wrap_and_rebound_name_is_listed():
    unseen = dict(hooks.LOCAL_PATCHES)
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "patching.py"}:
        module = ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
        source, listed = path.read_text(), unseen.pop(module, {})
        found = set(patched_names(ast.parse(source)))
        assert found <= set(listed), module
        assert all(f".{name} = " in source for name in set(listed) - found), module
    assert not unseen


def test_every_hook_names_a_function():
    for hook in hooks.HOOKS:
        assert callable(pkgutil.resolve_name(f"vllm_ext_ascend.{hook.wrapper}"))
