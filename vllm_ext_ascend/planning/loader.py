"""Who loads a checkpoint. Start-up, `serve`, `plan`, `compare` and `quantize` all ask here."""

import contextlib
from dataclasses import dataclass

from vllm_ext_ascend import settings
from vllm_ext_ascend.constants import LOADER, METHOD
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.planning import stock
from vllm_ext_ascend.planning.chips import Device
from vllm_ext_ascend.planning.stored import Stored
from vllm_ext_ascend.planning.vendor import vendor_reads
from vllm_ext_ascend.weights.compressed_tensors import needs_plugin
from vllm_ext_ascend.weights.layouts import LAYOUTS


@dataclass(frozen=True)
class Loader:
    """`quantization` is vLLM's option in effect. None leaves it to the checkpoint's config.

    `reason` says why the plugin takes a checkpoint that nobody asked it to, and `lacking` what
    stock vLLM has no kernel for. With `needs_flag`, plain `vllm serve` would choose otherwise.
    """

    quantization: str | None
    reason: str | None = None
    lacking: str | None = None
    needs_flag: bool = False

    @property
    def is_plugin(self) -> bool:
        return self.quantization in (LOADER, METHOD)


def choose_loader(
    stored: Stored, device: Device, asked: settings.Settings, quantization: str | None = None
) -> Loader:
    """`quantization` is the user's flag. It refuses a flag or a setting that cannot work."""
    if asked.weights == "int4" and not stored.experts:
        raise InputError(
            f'{settings.KEY}.weights is "int4", which is for routed experts, but the model has '
            'none; pass "int8", or make an int4 checkpoint with `vllm-ext-ascend quantize`'
        )
    loader = _choose(stored, device, asked, quantization)
    if asked.weights and not loader.is_plugin:
        found = loader.quantization or _method(stored, device)
        raise InputError(
            f"{settings.KEY}.weights needs a dense checkpoint or one of {', '.join(LAYOUTS)}, but "
            f"the quantization is {found}; drop the setting"
        )
    if asked.activations and not loader.is_plugin:
        raise InputError(
            f"{settings.KEY}.activations needs a quantized checkpoint; drop it, or "
            f"{settings.ASK_FOR_INT8} instead"
        )
    if asked.activations and device.chip == "cuda":
        raise InputError(
            f"{settings.KEY}.activations is for Ascend and CPUs; on a GPU, "
            f"{settings.ASK_FOR_INT8} instead"
        )
    return loader


def _choose(stored: Stored, device: Device, asked: settings.Settings, flag: str | None) -> Loader:
    method = _method(stored, device)
    if method is None:
        if stored.modelslim:
            return Loader(flag or ("ascend" if asked.weights else None))
        if asked.weights and flag is None:
            return Loader(LOADER, f'"weights" is "{asked.weights}"')
        if flag == LOADER and not asked.weights:
            raise InputError(
                f"--quantization {LOADER} needs a quantized checkpoint, but config.json has no "
                f"quantization_config; drop it, or {settings.ASK_FOR_INT8}"
            )
        return Loader(flag)
    if method == METHOD:
        return Loader(METHOD if flag in (None, LOADER) else flag)
    if method not in LAYOUTS or flag not in (None, *LAYOUTS[method].stock_names):
        return Loader(flag)
    if asked.weights or asked.activations:
        return Loader(LOADER, "a setting changes how its layers are held")
    if needs_plugin(stored.declared) or not LAYOUTS[method].stock_names:
        return Loader(LOADER, "no other loader reads it")
    if device.kind == "npu":
        with contextlib.suppress(InputError):  # The plugin's loader then names the fault.
            if vendor_reads(stored, device):
                return Loader(flag)
        return Loader(LOADER, f"vllm-ascend cannot load it on the {device.chip}")
    with contextlib.suppress(InputError):  # The plugin cannot serve it, so stock decides.
        if flag is None and (gap := stock.gap(stored, device)):
            return Loader(LOADER, f"vLLM has no kernel here for {gap.what}", gap.what, gap.runs)
    return Loader(flag)


def _method(stored: Stored, device: Device) -> str | None:
    """On any other device, the host's model of DeepSeek-V4 needs its own loader."""
    hosts = stored.has_own_fp8 and device.chip not in ("A2", "A3")
    return "deepseek_v4_fp8" if hosts else stored.method
