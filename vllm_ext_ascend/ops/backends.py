"""Choose each device's routes once, and use none before it has matched the reference."""

import functools
import importlib
from collections.abc import Sequence

import torch

from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.ops import probe
from vllm_ext_ascend.ops.formats import Form
from vllm_ext_ascend.ops.routes import PORTABLE, Route

TUNED = {kind: f"vllm_ext_ascend.ops.{kind}" for kind in ("cpu", "cuda", "npu")}


class Backend:
    """Takes the first of `routes` that suits a call, or else the portable one.

    `problem` says why a device has none of its tuned routes.
    """

    def __init__(
        self, device: torch.device, routes: Sequence[Route] = (), problem: str | None = None
    ) -> None:
        self.device = device
        self.routes = routes
        self.problem = problem
        self._outcomes: dict[torch.dtype, dict[Route, probe.Outcome]] = {}

    def check(self, dtype: torch.dtype) -> dict[Route, probe.Outcome]:
        """Try each route for `dtype`, once. Call this at load: it cannot run in a graph capture."""
        if dtype not in self._outcomes:
            outcomes = {
                r: probe.check(r, self.device, dtype) for r in self.routes if dtype in r.dtypes
            }
            for route, outcome in outcomes.items():
                if outcome.problem:
                    logger.warning(
                        "The %s route failed its check on %s, so the slower portable route takes "
                        "its place: %s. Please report what `vllm-ext-ascend doctor --json` prints",
                        route,
                        self.device,
                        outcome.problem,
                    )
            passed = ", ".join(str(r) for r, outcome in outcomes.items() if not outcome.problem)
            logger.info(
                "fp8_int4 routes for %s on %s: %s", dtype, self.device, passed or "portable"
            )
            self._outcomes[dtype] = outcomes
        return self._outcomes[dtype]

    def route(self, form: Form, tokens: int, rows: int, columns: int, dtype: torch.dtype) -> Route:
        for route, outcome in self.check(dtype).items():
            if route.form is form and tokens in route.tokens and route.fits(rows, columns):
                return PORTABLE[form] if outcome.problem else route
        return PORTABLE[form]

    def linear(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        scale: torch.Tensor,
        bias: torch.Tensor | None,
        int4: bool,
    ) -> torch.Tensor:
        form, rows, columns = Form.of(weight, int4), weight.shape[0], x.shape[-1]
        if not (x.numel() and rows):
            return x.new_empty((*x.shape[:-1], rows))
        if form is not Form.INT8:
            weight, scale = weight.contiguous(), _contiguous(scale)
        if bias is not None:
            bias = bias.to(x.dtype).contiguous()
        inputs = (x if x.ndim == 2 else x.reshape(-1, columns)).contiguous()
        route = self.route(form, inputs.shape[0], rows, columns, x.dtype)
        out = route.multiply(inputs, weight, scale, bias)
        if out.dtype != x.dtype:
            out = out.to(x.dtype)
        return out if x.ndim == 2 else out.view(*x.shape[:-1], rows)

    def embedding(
        self, ids: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        rows, columns = weight.shape
        if not ids.numel():
            return weight.new_empty((*ids.shape, columns), dtype=dtype)
        route = self.route(Form.TABLE, ids.numel(), rows, columns, dtype)
        return route.run(ids.contiguous(), weight.contiguous(), _contiguous(scale), dtype)


def _contiguous(scale: torch.Tensor) -> torch.Tensor:
    """Copy BF16 under another name, since the Ascend 310P has no operation on it."""
    if scale.is_contiguous():
        return scale
    return scale.view(torch.float16).contiguous().view(scale.dtype)


@functools.cache
def backend_for(device: torch.device) -> Backend:
    try:
        if device.type not in TUNED:
            raise RuntimeError("the plugin has none for this kind of device")
        return Backend(device, importlib.import_module(TUNED[device.type]).routes(device))
    except (ImportError, OSError, RuntimeError) as error:
        logger.warning("No tuned kernels on %s, so the slower portable ones run: %s", device, error)
        return Backend(device, problem=str(error))
