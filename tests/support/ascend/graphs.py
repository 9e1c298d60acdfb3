"""The double of ACL graphs: Python runs only at capture, and a replay repeats its operators."""

import contextlib
import sys
import traceback
from typing import ClassVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.ascend.runtime import Idle
from tests.support.npu_double import require

_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# As vLLM names the tensors that are on the host, and the lengths that MLA's builder keeps there.
_ON_HOST = ("_cpu", "self.seq_lens[: self.num_decodes]")


class Graph:
    steps = None  # The list that is being recorded into.
    updating = False
    replays = 0
    waits: ClassVar = set()

    def capture_begin(self, **_):
        require(not sys.modules["torch_npu"].jit, "a graph cannot capture operators under JIT")
        self.program = Graph.steps = []

    def capture_end(self):
        Graph.steps = None

    def replay(self):
        Graph.replays += 1
        _resume(iter(self.program))


class ExternalEvent(Idle):
    """A replay stops at `wait` until `record`, so that attention can get its new lengths."""

    ready, waiting = False, None

    def wait(self, *_):
        Graph.steps.append(self)

    def record(self, *_):
        waiting, self.waiting, self.ready = self.waiting, None, self.waiting is None
        if waiting:
            _resume(waiting)


def _resume(steps):
    for step in steps:
        if isinstance(step, ExternalEvent):
            ready, step.ready = step.ready, False
            if not ready:
                step.waiting = steps
                return
        elif isinstance(step, list):
            _resume(iter(step))
        else:
            _repeat(*step)


@torch.inference_mode()
def _repeat(function, args, kwargs, result):
    """Write into the tensors that the capture returned, which later steps read."""
    fresh = function(*args, **kwargs)
    for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=False):
        if isinstance(new, torch.ScriptObject):  # A collective, which Gloo runs in a thread.
            torch.distributed.Work.unbox(new).wait()
        elif isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
            old.copy_(new)


def launch(function, /, *args, **kwargs):
    """Call a stand-in for one kernel, which a graph records as one step."""
    steps = Graph.steps
    if steps is None:
        return function(*args, **kwargs)
    with _disable_current_modes():
        Graph.steps = None
        result = None if Graph.updating else function(*args, **kwargs)
        Graph.steps = steps
        # A graph holds addresses, so it does not follow a tensor that is later pointed elsewhere.
        steps.append((function, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs, result))))
    return result


def _waits(function, args):
    if function is torch.ops.aten.index.Tensor:  # Only a mask makes its shape depend on data.
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool(_WAITS & set(function.tags))


class _Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        kwargs, keys = kwargs or {}, torch.DispatchKey
        if isinstance(function, torch._ops.HigherOrderOperator):
            with self:
                return function.py_kernels[keys.CompositeExplicitAutograd](*args, **kwargs)
        if function.namespace == "profiler" or torch.Tag.inplace_view in function.tags:
            return function(*args, **kwargs)
        if function.namespace in ("vllm", "ext_ascend"):  # Python, so record what it launches.
            with self:
                return function.redispatch(torch._C.DispatchKeySet(keys.CPU), *args, **kwargs)
        if _waits(function, args):
            frames = reversed(traceback.extract_stack())
            frame = next(frame for frame in frames if "/vllm" in frame.filename)
            if not any(name in frame.line for name in _ON_HOST):
                Graph.waits.add(f"{function.name()} at {frame.filename}:{frame.lineno}")
        return launch(function, *args, **kwargs)


@contextlib.contextmanager
def _capture(graph, *_, **__):
    graph.capture_begin()
    with _Recorder():
        yield
    graph.capture_end()


def install():
    outer = []

    def group_begin(_):
        outer.append(Graph.steps)
        Graph.steps = []

    def group_end(_):
        group, Graph.steps = Graph.steps, outer.pop()
        Graph.steps.append(group)
        return group

    def update_begin(_, group):
        group.clear()
        Graph.steps, Graph.updating = group, True

    def update_end(_):
        Graph.steps, Graph.updating = None, False

    vars(torch.npu).update(
        NPUGraph=Graph,
        ExternalEvent=ExternalEvent,
        graph=_capture,
        is_current_stream_capturing=lambda: Graph.steps is not None and not Graph.updating,
        graph_task_group_begin=group_begin,
        graph_task_group_end=group_end,
        graph_task_update_begin=update_begin,
        graph_task_update_end=update_end,
    )
