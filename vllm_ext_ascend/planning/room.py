"""Whether a model's weights can fit at all, for start-up to say before it loads any."""

from dataclasses import replace

from vllm_ext_ascend import settings
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.planning.anatomy import Kind, layers_of
from vllm_ext_ascend.planning.holding import Holder
from vllm_ext_ascend.planning.launch import Launch
from vllm_ext_ascend.planning.options import Options
from vllm_ext_ascend.planning.stored import Stored


def check_room(stored: Stored, launch: Launch, options: Options, room: int) -> None:
    """`room` is the bytes that one device has for weights.

    Only the language model's matrices count, each once, so a model that would start is not refused.
    """
    matrices = (layer for layer in layers_of(stored) if layer.kind in (Kind.LINEAR, Kind.EXPERTS))
    layers = [layer for layer in matrices if not (layer.in_drafter or layer.in_tower)]

    def least(held: Options) -> int:
        holder = Holder(stored, Launch(launch.dtype), held.chip, held)
        return sum(holder.hold(layer).bytes for layer in layers) // launch.devices

    if (size := least(options)) <= room:
        return
    ways = {"int8": replace(options, int8_weights=True)}
    if stored.experts:
        ways["int4"] = replace(options, int8_weights=True, int4_experts=True)
    sizes = {name: least(way) for name, way in ways.items()}
    smaller = [f'"weights": "{n}" ({readable(less)})' for n, less in sizes.items() if less <= room]
    fix = f"set {' or '.join(smaller)} under {settings.KEY} in --hf-overrides, or " * bool(smaller)
    raise InputError(
        f"the weights take at least {readable(size)} of each device, but it has {readable(room)} "
        f"for them; {fix}use more devices, as `vllm-ext-ascend plan` shows"
    )


def readable(size: int) -> str:
    power = min(max((size.bit_length() - 1) // 10, 1), 3)
    return f"{size / 1024**power:.1f} {' KMG'[power]}iB"
