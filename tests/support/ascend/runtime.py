"""The double of `torch.npu`: devices whose streams are always idle."""

import itertools
import sys
import types
from unittest import mock

import torch

MEMORY = 2**30
_IGNORED = (
    "set_device synchronize empty_cache set_stream reset_peak_memory_stats "
    "graph_pool_handle manual_seed_all"
)


def nothing(*_, **__):
    pass


class Idle:
    """A stream or an event: all work is already done."""

    npu_stream = cuda_stream = stream_id = device_index = device_type = 0
    __init__ = __exit__ = record = wait = synchronize = wait_stream = wait_event = reset = nothing

    def __enter__(self):
        return self

    def query(self):
        return True

    def record_event(self, event=None):
        return event or Idle()

    def elapsed_time(self, _):
        return 1.0


def install(npu):
    stream = Idle()
    free = itertools.count(MEMORY, -1024)  # The worker asserts that profiling used some.
    properties = types.SimpleNamespace(
        cube_core_num=2, vector_core_num=2, multi_processor_count=2, total_memory=MEMORY
    )
    module = types.ModuleType("torch.npu")
    vars(module).update(
        dict.fromkeys(_IGNORED.split(), nothing)
        | dict.fromkeys(("memory_reserved", "memory_allocated"), lambda *_: 0)
        | dict.fromkeys(("Stream", "Event", "stream", "device"), Idle)
        | dict.fromkeys(("current_stream", "default_stream"), lambda *_, **__: stream)
        | dict.fromkeys(("is_available", "is_initialized"), lambda: True),
        get_soc_version=npu.npu.get_soc_version,
        set_compile_mode=npu.npu.set_compile_mode,
        current_device=lambda: "cpu",
        device_count=lambda: 2,
        get_device_name=lambda *_: f"Ascend {npu.chip} double",
        get_device_properties=lambda *_: properties,
        mem_get_info=lambda *_: (next(free), MEMORY),
        max_memory_allocated=lambda *_: 0,
        memory_stats=lambda *_: {},
        config=types.SimpleNamespace(),
        matmul=types.SimpleNamespace(cube_math_type=None, allow_hf32=False),
        CubeMathType=types.SimpleNamespace(KEEP_DTYPE=0),
        memory=mock.MagicMock(),
    )
    module.__path__ = []
    torch.npu = npu.npu = sys.modules["torch.npu"] = sys.modules["torch_npu.npu"] = module
    torch.Tensor.npu = lambda x, *_, **__: x.clone()
    torch.Tensor.pin_memory = lambda x, *_, **__: x
    torch.Tensor.is_pinned = lambda *_, **__: True
    torch.Tensor.record_stream = nothing
    _answer_for_the_accelerator(module)


def _answer_for_the_accelerator(npu):
    """vllm-ascend 0.35 asks `torch.accelerator`, where 0.30 asked `torch.npu`."""
    names = (
        "memory_stats memory_reserved memory_allocated max_memory_allocated current_stream "
        "synchronize empty_cache reset_peak_memory_stats set_stream"
    )
    renamed = {"get_memory_info": "mem_get_info", "set_device_index": "set_device"}
    for name in (*names.split(), *renamed):
        function = getattr(npu, renamed.get(name, name))
        # Dynamo needs a function of its own for each.
        setattr(torch.accelerator, name, lambda *_, function=function, **__: function())
    torch.Event = torch.Stream = Idle
