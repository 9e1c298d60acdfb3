"""The double's rules for torch's own operators: what stops an ACL graph, or leaves the AI cores.

The dtype lists are those of CANN's `op_api` folders. An operator on the AI CPU still gives the
right result, from a few scalar cores, so it is refused only for tensors of some size.
"""

import torch
from torch import bfloat16, float8_e4m3fn, float16, float32, int8, int16, int32, int64, uint8
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.npu_double import check_dtypes, require

SMALL = 255  # Elements.
_FLOATS = {float16, bfloat16, float32}
_INTEGERS = {int8, uint8, int16, int32, int64}
# The dtypes that run on the AI cores, and those that the 950 adds.
_ON_AI_CORES = {
    "mul": (_FLOATS | _INTEGERS - {int16} | {torch.bool}, {int16}),
    "bitwise_and": ({int16, torch.uint16, int32, int64, torch.bool}, set()),
    "bitwise_right_shift": (set(), _INTEGERS),
    "bitwise_left_shift": (set(), set()),
    "embedding": (_FLOATS | _INTEGERS, {float8_e4m3fn}),
    "index_copy": (_FLOATS | {int32, int64}, {int8, uint8, float8_e4m3fn}),
}
_ALIASES = {
    "and": "bitwise_and",
    "iand": "bitwise_and",
    "rshift": "bitwise_right_shift",
    "irshift": "bitwise_right_shift",
    "lshift": "bitwise_left_shift",
    "ilshift": "bitwise_left_shift",
    "index_select": "embedding",
    "gather": "embedding",
}
_WIDE = _FLOATS | {int32}
_CASTS = {
    *((a, b) for a in _WIDE for b in _WIDE),
    *((a, b) for a in (int8, uint8) for b in (*_WIDE, int16)),
    *(pair for b in (float16, float32, int32) for pair in ((int16, b), (b, int16))),
}
_CASTS_OF_THE_950 = {(int16, bfloat16), *((float8_e4m3fn, b) for b in _FLOATS)}
_JUDGED_CASTS = {dtype for pair in _CASTS | _CASTS_OF_THE_950 for dtype in pair}


class GraphRules(TorchDispatchMode):
    def __init__(self, chip):
        super().__init__()
        self.chip = chip

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = function.name()
        if function.namespace == "ext_ascend" or function._can_decompose():
            with self:  # Judge the operators inside it.
                if function._can_decompose():
                    return function.decompose(*args, **kwargs)
                return function._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        require(not waits & set(function.tags), f"{name}: the host would wait for the device")
        require(name != "aten::lift_fresh", f"{name}: a copy from the host")
        require(self.chip != "310P" or "rshift" not in name, f"{name}: no right shift")
        result = function(*args, **kwargs)
        if not function.is_view:
            check_dtypes(self.chip, name, (args, kwargs, result))
            if isinstance(result, torch.Tensor) and result.numel() > SMALL:
                self.judge_large(function._opname.strip("_"), args, result)
        return result

    def judge_large(self, name, args, result):
        new = self.chip == "950"
        if rule := _ON_AI_CORES.get(_ALIASES.get(name, name)):
            allowed = result.dtype in rule[0] or (new and result.dtype in rule[1])
            require(allowed, f"{name} of {result.dtype} runs on the AI CPU")
        if name == "index_copy":
            first = args[1] % result.ndim == 0
            require(first or new, "index_copy on a later dimension transposes its destination")
        if name in ("to_copy", "copy"):
            pair = args[name == "copy"].dtype, result.dtype
            judged = pair[0] != pair[1] and set(pair) <= _JUDGED_CASTS
            allowed = pair in _CASTS or (new and pair in _CASTS_OF_THE_950)
            require(allowed or not judged, "a cast from {} to {} runs on the AI CPU".format(*pair))
