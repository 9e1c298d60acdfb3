"""Operators with too many arguments to list."""

import functools

import torch

from tests.support import npu_double


def operator(function):
    """Like `npu_double.operator`, but with no chip, and with the schema's arguments by name."""

    @functools.cache
    def names():
        schema = torch._C.parse_schema(npu_double.schemas()[function.__name__])
        return [argument.name for argument in schema.arguments]

    @functools.wraps(function)
    def by_name(chip, *values):
        return function(**dict(zip(names(), values, strict=True)))

    npu_double.operator(by_name)
    return function
