"""The chips, and what is known of each before any device is opened."""

import re
from dataclasses import dataclass

from vllm_ext_ascend.constants import METHOD

FUSED_ROTATION = 512  # The widest block that Humming rotates on a GPU.
_GIB = 2**30


@dataclass(frozen=True)
class Chip:
    """`device` is torch's name for it, and `memory` the bytes of its usual model.

    `fast` are the schemes of `quantize` that are fast on it, of which a size budget takes the
    first. An Ascend chip has the `soc_versions` that its driver reports, and the `build` of
    vllm-ascend that runs on it.
    """

    name: str
    device: str
    memory: int | None = None
    fast: tuple[str, ...] = ("w4a16", "w4a8", "w8a16", "w8a8")
    per_node: int = 8
    soc_versions: range = range(0)
    build: str | None = None


_NO_FAST_GROUPS = ("w4a8", "w8a16", "w8a8")
CHIPS = {
    chip.name: chip
    for chip in (
        Chip("A2", "npu", 64 * _GIB, _NO_FAST_GROUPS, 8, range(220, 226), "A2"),
        Chip("A3", "npu", 64 * _GIB, _NO_FAST_GROUPS, 16, range(250, 257), "A3"),
        Chip("950", "npu", 96 * _GIB, soc_versions=range(260, 261), build="A5"),
        Chip("310P", "npu", 48 * _GIB, ("w8a16",), 8, range(200, 206), "_310P"),
        Chip("cuda", "cuda", 80 * _GIB),
        Chip("cpu", "cpu", fast=("w4a16", "w4a8", "w8a16", "w8a8", METHOD)),
    )
}
ASCEND = {name: chip for name, chip in CHIPS.items() if chip.device == "npu"}
_OTHER_NAMES = {"910b": "A2", "910c": "A3", "a5": "950"}
_OTHER_NAMES |= dict.fromkeys(("nvidia", "gpu", "h100"), "cuda")


def chip_name(text: str) -> str:
    """Return the table's spelling of a chip, or else the text as it is."""
    spelt = re.sub(r"^(ascend|atlas)[ _-]*", "", text.strip().lower())
    names = {name.lower(): name for name in CHIPS} | _OTHER_NAMES
    return names.get(re.sub(r"(?<=910b|310p)\d$", "", spelt), text)


@dataclass(frozen=True)
class Device:
    """`kind` is torch's name for it. The rest says what the host's kernels there can count on."""

    kind: str
    avx512: bool = False
    int8_experts: bool = False
    humming: bool = False
    exact_int8: bool = True
    avx512_bf16: bool = False
    capability: tuple[int, int] = (8, 0)
    exllama: bool = False
    ascend: str = "A2"
    w4a8_linears: bool = False

    @property
    def chip(self) -> str:
        """Its name in the table of chips, if it has one."""
        return {"npu": self.ascend, "rocm": "cuda"}.get(self.kind, self.kind)
