"""Mocks for the modules that need CANN."""

import importlib
import importlib.machinery
import sys
import types
from unittest import mock

from vllm_ext_ascend.patching import after_import

_BUILDS = {"A2": "A2", "A3": "A3", "950": "A5", "310P": "_310P"}
# SciPy is imported for a kind of attention that no test reaches.
_MOCKED = ("torch_npu.", "acl.", "fla_npu.", "mooncake.", "scipy.")


class _Importer:
    def find_spec(self, name, *_):
        if f"{name}.".startswith(_MOCKED):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(name=spec.name, __spec__=spec, __path__=[])

    def exec_module(self, module):
        pass


def install(npu):
    importlib.import_module("numba")  # Before it can find a mock of SciPy.
    sys.meta_path.append(_Importer())
    build = types.SimpleNamespace(__device_type__=_BUILDS[npu.chip])
    sys.modules["vllm_ascend._build_info"] = build
    after_import("vllm_ascend", lambda package: setattr(package, "_build_info", build))
    for name in ("vllm_ascend_C", "meta_registration"):
        sys.modules[f"vllm_ascend.{name}"] = mock.MagicMock(name=name)
    npu.__version__ = "2.10.0.post4"
    npu.float4_e2m1fn_x2, npu.float8_e8m0fnu, npu.hifloat8 = 296, 293, 290
    npu._C = importlib.import_module("torch_npu._C")
