"""An oracle for sparse attention, whose indexer may settle a near tie either way."""

import types

import torch
from torch.overrides import TorchFunctionMode

_NEAR = 0.03  # Of the score of the last block that is chosen.


class _RunnerUp(TorchFunctionMode):
    """`topk` puts the first loser in place of the last winner, if their scores are near."""

    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is not torch.Tensor.topk or args[1] == args[0].shape[kwargs["dim"]]:
            return function(*args, **kwargs)
        (scores, count), dim = args, kwargs["dim"]
        values, places = (part.movedim(dim, 0) for part in scores.topk(count + 1, dim))
        near = values[-2] - values[-1] < _NEAR * values[-2].abs()
        places[-2] = places[-1].where(near, places[-2])
        return torch.return_types.topk([part[:-1].movedim(0, dim) for part in (values, places)])


def either_way(model, indexer):
    """Return a model whose batch of logits has both outcomes. `indexer` is in its last layer."""

    def with_runner_up(*args, **kwargs):
        with _RunnerUp():
            return type(indexer).forward(indexer, *args, **kwargs)

    def both(*args, **kwargs):
        first = model(*args, **kwargs).logits
        indexer.forward = with_runner_up
        second = model(*args, **kwargs).logits
        del indexer.forward
        return types.SimpleNamespace(logits=torch.cat([first, second]))

    return both
