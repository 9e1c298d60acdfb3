"""Make "npu" mean the CPU, PrivateUse1 the CPU's dispatch key, and HCCL Gloo."""

import contextlib
import inspect

import torch
from torch import distributed

_ATEN = torch.library.Library("aten", "IMPL")


def _host(value):
    return "cpu:0" if type(value) is str and value.partition(":")[0] == "npu" else value


class OnHost(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, _, args=(), kwargs=None):
        if function is torch.device and args[:1] == ("npu",):
            args = args[:1]
        if function is torch.device or function is torch.Tensor.to:
            args = tuple(map(_host, args))
        if kwargs:
            kwargs = {name: _host(value) for name, value in kwargs.items() if name != "pin_memory"}
        return function(*args, **kwargs or {})


def install():
    impl = torch.library.Library.impl
    start, new_group = distributed.init_process_group, distributed.new_group

    def impl_on_host(library, name, function, dispatch_key="", **options):
        key = "CPU" if dispatch_key == "PrivateUse1" else dispatch_key
        return impl(library, name, function, key, **options)

    def gloo_group(ranks=None, backend=None, pg_options=None, **options):
        return new_group(ranks, backend="gloo", **options)

    torch.library.Library.impl = impl_on_host
    torch.histc = lambda ids, bins, **_: ids.flatten().bincount(minlength=bins)  # Of integers.
    copy_rows = torch.Tensor.index_copy_  # An NPU takes indices in int32 too.
    torch.Tensor.index_copy_ = lambda x, dim, index, source: copy_rows(x, dim, index.long(), source)
    _ATEN.impl("mm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")
    distributed.is_hccl_available = lambda: False
    distributed.is_backend_available = lambda name: name in ("hccl", "gloo")
    distributed.init_process_group = lambda backend=None, **options: start("gloo", **options)
    distributed.new_group = gloo_group
    distributed.all_gather = _uneven_all_gather
    distributed.ProcessGroupGloo.get_hccl_comm_name = lambda *_: "group"


def pass_for_npu(module):
    """Make a module's tests of `device.type == "npu"` hold for the double's tensors."""
    classes = (value for value in vars(module).values() if inspect.isclass(value))
    for owner in (module, *classes):
        for function in map(inspect.unwrap, filter(inspect.isfunction, vars(owner).values())):
            if function.__module__ == module.__name__:
                function.__code__ = _with_cpu_for_npu(function.__code__)


def _with_cpu_for_npu(code):
    def changed(value):
        if inspect.iscode(value):
            return _with_cpu_for_npu(value)
        return "cpu" if value == "npu" and "type" in code.co_names else value

    return code.replace(co_consts=tuple(map(changed, code.co_consts)))


def _uneven_all_gather(parts, tensor, group=None):
    """HCCL gathers parts of different lengths, which Gloo refuses."""
    parts[distributed.get_rank(group)].copy_(tensor)
    for rank, part in enumerate(parts):
        distributed.broadcast(part, group=group, group_src=rank)


def stage_on_host(dispatchers):
    """0.35 pins memory inside a custom operator, where torch has left `OnHost`."""
    all_to_all = dispatchers.TokenDispatcherWithAll2AllV
    if stage := getattr(all_to_all, "_get_split_copy_state", None):

        def on_host(*args):
            with OnHost():
                return stage(*args)

        all_to_all._get_split_copy_state = on_host


def hide_from_dynamo(wrapper):
    """Leave `OnHost` while one of vLLM's compiled modules runs."""
    compiled = wrapper.TorchCompileWithNoGuardsWrapper
    construct = compiled.__init__

    def construct_and_hide(model, *args, **kwargs):
        construct(model, *args, **kwargs)
        call = type(model).__call__

        def plain_call(*args, **kwargs):
            active = torch._C._len_torch_function_stack()
            with torch.overrides._pop_mode_temporarily() if active else contextlib.nullcontext():
                return call(*args, **kwargs)

        type(model).__call__ = plain_call

    compiled.__init__ = construct_and_hide
