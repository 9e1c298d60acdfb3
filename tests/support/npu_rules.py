"""The double's rules for torch's own operators: what stops an ACL graph, or leaves the AI cores.

The dtype lists are those of CANN's `op_api` folders. An operator on the AI CPU still gives the
right result, from a few scalar cores, so it is refused only for tensors of some size.
"""

import torch
from torch import bfloat16, float8_e4m3fn, float16, float32, int8, int16, int32, int64, uint8
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.npu_double import check_dtypes, nz_of, require

SMALL = 255  # Elements.
_FLOATS = {float16, bfloat16, float32}
_INTEGERS = {int8, uint8, int16, int32, int64}
# The dtypes that run on the AI cores, and those that the 950 adds.
_ON_AI_CORES = {
    "mul": (_FLOATS | _INTEGERS - {int16} | {torch.bool}, {int16}),
    "bitwise_and": ({int16, torch.uint16, int32, int64, torch.bool}, set()),
    "bitwise_xor": ({int16, torch.uint16, int32, int64}, set()),
    "floor": (_FLOATS, set()),
    "bitwise_right_shift": (set(), _INTEGERS),
    "bitwise_left_shift": (set(), set()),
    "embedding": (_FLOATS | _INTEGERS, {float8_e4m3fn}),
    "index_copy": (_FLOATS | {int32, int64}, {int8, uint8, float8_e4m3fn}),
}
_ALIASES = {
    "and": "bitwise_and",
    "iand": "bitwise_and",
    "xor": "bitwise_xor",
    "ixor": "bitwise_xor",
    "rshift": "bitwise_right_shift",
    "irshift": "bitwise_right_shift",
    "lshift": "bitwise_left_shift",
    "ilshift": "bitwise_left_shift",
    "index_select": "embedding",
    "gather": "embedding",
}
_NOT_ON_THE_310P = {("bitwise_and", int64), ("bitwise_xor", int64)}


def _both_ways(these, those):
    return {pair for a in these for b in those for pair in ((a, b), (b, a))}


_BYTES = {int8, uint8}
_OF_THE_310P = (
    _both_ways({float16, float32, int32}, {float16, float32, int32, *_BYTES}) - {(float32, uint8)}
) | _both_ways({int16}, {float32})
_OF_A2 = _both_ways(_FLOATS | _BYTES | {int32}, _FLOATS | _BYTES | {int32}) | _both_ways(
    {int16}, {float16, float32, int32, *_BYTES}
)
_OF_THE_950 = _OF_A2 | _both_ways({int16}, {bfloat16}) | _both_ways({float8_e4m3fn}, _FLOATS)
_CASTS = {"310P": _OF_THE_310P, "A2": _OF_A2, "A3": _OF_A2, "950": _OF_THE_950}
_JUDGED_CASTS = {dtype for pair in _OF_THE_950 for dtype in pair}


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
        if name in ("aten::clone", "aten::_to_copy"):
            require(nz_of(args[0]) in (None, args[0].dtype), f"{name}: NZ of another dtype")
        result = function(*args, **kwargs)
        if not function.is_view:
            check_dtypes(self.chip, name, (args, kwargs, result))
            if isinstance(result, torch.Tensor) and result.numel() > SMALL:
                self.judge_large(function._opname.strip("_"), args, result)
        return result

    def judge_large(self, name, args, result):
        new = self.chip == "950"
        name = _ALIASES.get(name, name)
        if rule := _ON_AI_CORES.get(name):
            allowed = result.dtype in rule[0] or (new and result.dtype in rule[1])
            allowed &= self.chip != "310P" or (name, result.dtype) not in _NOT_ON_THE_310P
            require(allowed, f"{name} of {result.dtype} runs on the AI CPU")
        if name == "index_copy":
            first = args[1] % result.ndim == 0
            require(first or new, "index_copy on a later dimension transposes its destination")
        if name in ("to_copy", "copy"):
            pair = args[name == "copy"].dtype, result.dtype
            judged = pair[0] != pair[1] and set(pair) <= _JUDGED_CASTS
            allowed = pair in _CASTS[self.chip]
            require(allowed or not judged, "a cast from {} to {} runs on the AI CPU".format(*pair))
