"""What `quantize` was asked for. It needs no torch, so that a wrong option is refused at once."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_ext_ascend.constants import GROUP_SIZE, METHOD
from vllm_ext_ascend.corpora.corpus import Corpus
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.weights.scheme import GROUPS

SCHEMES = (METHOD, "w4a16", "w8a16", "w8a8")


@dataclass(frozen=True)
class Recipe:
    scheme: str = METHOD
    group_size: int | None = None
    keep: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.scheme not in SCHEMES:
            raise InputError(f"--scheme {self.scheme} is unknown; use {', '.join(SCHEMES)}")
        if self.group_size is None:
            return
        if self.group_size not in GROUPS:
            sizes = ", ".join(map(str, GROUPS))
            raise InputError(f"--group-size {self.group_size} has no kernel; use {sizes}")
        if self.scheme == "w8a8":
            raise InputError("w8a8 has one scale a row; drop --group-size")
        if self.scheme == METHOD and self.group_size != GROUP_SIZE:
            raise InputError(
                f"{METHOD} has groups of {GROUP_SIZE}; drop --group-size or add --scheme w4a16"
            )

    @property
    def groups(self) -> tuple[int, ...]:
        """Return the group sizes to try for a layer, in order."""
        if self.group_size:
            return (self.group_size,)
        return (128, 64, 32) if self.scheme == "w4a16" else ()


@dataclass(frozen=True)
class Calibration:
    corpus: Corpus
    tokens: int = 64 * 512
    device: str | None = None  # By default the accelerator, if there is one.


def token_count(text: str) -> int:
    digits = text.replace(",", "").replace("_", "")
    if not digits.isdecimal() or int(digits) < 2:
        raise argparse.ArgumentTypeError(f"give a whole number from 2, not {text}")
    return int(digits)
