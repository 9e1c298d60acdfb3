"""Choose each device's backend, once."""

import functools
import importlib

import torch

from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.ops.reference import ReferenceBackend

_TUNED = {"cpu": "vllm_ext_ascend.ops.cpu"}


@functools.cache
def backend_for(device: torch.device) -> ReferenceBackend:
    backend = ReferenceBackend()
    try:
        if device.type in _TUNED:
            backend = importlib.import_module(_TUNED[device.type]).load()
    except (OSError, RuntimeError) as error:
        logger.warning("The tuned %s kernels are unavailable: %s", device.type, error)
    logger.info("fp8_int4 layers on %s use the %s backend", device, backend.name)
    return backend
