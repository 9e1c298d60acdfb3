"""The double of the calls in `libascendcl.so` that let a device read the host's memory."""

import ctypes
from unittest import mock

import torch

_OK, _INVALID = 0, 107000
_PAGE = 4096


class Library:
    """Each method takes ctypes' values, and returns ACL's status."""

    def __init__(self):
        self._allocated, self._registered = {}, set()

    def aclrtMallocHost(self, result, size, _):
        memory = ctypes.create_string_buffer(b"\x47" * size, size)
        self._allocated[ctypes.addressof(memory)] = memory
        result._obj.value = ctypes.addressof(memory)
        return _OK

    def aclrtFreeHost(self, pointer):
        return _INVALID if self._allocated.pop(pointer.value, None) is None else _OK

    def aclrtHostRegisterV2(self, pointer, size, _):
        ranges = ((start, start + len(memory)) for start, memory in self._allocated.items())
        inside = any(start <= pointer.value <= end - size for start, end in ranges)
        if not inside or pointer.value % _PAGE:
            return _INVALID
        self._registered.add(pointer.value)
        return _OK

    def aclrtHostGetDevicePointer(self, pointer, result, _):
        result._obj.value = pointer.value
        return _OK if pointer.value in self._registered else _INVALID

    def aclrtHostUnregister(self, pointer):
        known = pointer.value in self._registered
        self._registered.discard(pointer.value)
        return _OK if known else _INVALID


def install(module):
    library = Library()
    module._host_library = lambda: library


def with_a_numbered_device(original, *args):
    """Elsewhere the double's current device is "cpu", which is no index."""
    with mock.patch.object(torch.npu, "current_device", lambda: 0):
        return original(*args)
