"""A test double for a device's allocator: it follows what torch's operators allocate."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Allocations(TorchDispatchMode):
    """It counts the host's temporaries too, since the double keeps everything on the host."""

    def __init__(self):
        super().__init__()
        self.held = self.peak = 0
        self._storages = weakref.WeakSet()

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = _storages((args, kwargs))
        for storage in _storages(result) - given:
            if storage not in self._storages:
                self._storages.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)

    def discard(self):
        """As level-2 sleep does: the addresses stay, and what they held is lost."""
        for storage in self._storages:
            storage.fill_(0x47)


def _storages(values):
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))
    return {tensor.untyped_storage() for tensor in tensors if not tensor.is_meta}


def while_loading(start):
    """Return the peak and the final bytes of the model that `start` loads in this process."""
    from vllm.model_executor.model_loader import BaseModelLoader

    load, found = BaseModelLoader.load_model, []

    def watched(*arguments, **options):
        with Allocations() as allocations:
            model = load(*arguments, **options)
        found.append((allocations.peak, allocations.held))
        return model

    BaseModelLoader.load_model = watched
    start()
    return found[0]
