"""What `quantize` was asked for. It needs no torch, so that a wrong option is refused at once."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_ext_ascend.constants import GROUP_SIZE, METHOD
from vllm_ext_ascend.corpora.corpus import Corpus
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.planning.chips import CHIPS
from vllm_ext_ascend.weights.scheme import GROUPS

SCHEMES = ("w8a16", "w8a8", "w4a16", "w4a8", METHOD)
TURN_OFF, GIVE_TEXT = "pass --no-calibrate", "give text with --calibrate CORPUS"
# How many tokens calibrate by default. Smoothing needs far fewer than GPTQ.
CORPUS_TOKENS, OWN_TOKENS, SMOOTHING_TOKENS = 32768, 16384, 2048
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) *(?:([kmgt])(i?))?b?")


@dataclass(frozen=True)
class Recipe:
    """With a `max_size` in bytes, `scheme` is the smallest that a layer may get."""

    scheme: str = METHOD
    group_size: int | None = None
    keep: Sequence[str] = ()
    max_size: int | None = None
    chip: str | None = None
    int8_embedding: bool = False

    def __post_init__(self) -> None:
        if self.scheme not in SCHEMES:
            raise InputError(f"--scheme {self.scheme} is unknown; use {', '.join(SCHEMES)}")
        if self.chip and self.scheme not in CHIPS[self.chip].fast:
            raise InputError(
                f"{self.scheme} is not fast on --chip {self.chip}; use --scheme "
                f"{' or '.join(CHIPS[self.chip].fast)}, or drop --chip"
            )
        if self.max_size and self.scheme in ("w8a8", METHOD):
            raise InputError(
                f"--max-size cannot mix {self.scheme}; use --scheme w4a16, w4a8 or w8a16"
            )
        if self.int8_embedding and (self.max_size or self.scheme == METHOD):
            chooser = "--max-size" if self.max_size else METHOD
            raise InputError(f"{chooser} chooses the embedding's form; drop --int8-embedding")
        if self.group_size is not None:
            self._check_group_size()

    def _check_group_size(self) -> None:
        if self.group_size not in GROUPS:
            sizes = ", ".join(map(str, GROUPS))
            raise InputError(f"--group-size {self.group_size} has no kernel; use {sizes}")
        if self.scheme in ("w8a8", "w4a8"):
            raise InputError(f"{self.scheme} has one scale a row; drop --group-size")
        if self.scheme == METHOD and self.group_size != GROUP_SIZE:
            raise InputError(
                f"{METHOD} has groups of {GROUP_SIZE}; drop --group-size or use --scheme w4a16"
            )
        slow = self.chip in ("A2", "A3", "310P") or (self.chip != "cpu" and self.group_size == 16)
        if self.chip and slow:
            raise InputError(
                f"groups of {self.group_size} are not fast on --chip {self.chip}; drop --group-size"
            )

    @property
    def groups(self) -> tuple[int, ...]:
        """Return the group sizes to try for a layer, in order."""
        if self.group_size:
            return (self.group_size,)
        return (128, 64, 32) if self.scheme == "w4a16" else ()


@dataclass(frozen=True)
class Calibration:
    """The text is `windows` of tokens, or else the `corpus`, or else the model's own.

    If it is `optional`, a model that writes no text is rounded plainly, and the report says so.
    """

    corpus: Corpus | None = None
    tokens: int | None = None
    device: str | None = None  # By default the accelerator, if there is one.
    optional: bool = False
    windows: Sequence[list[int]] = ()

    def tokens_for(self, scheme: str) -> int:
        usual = CORPUS_TOKENS if self.corpus else OWN_TOKENS
        return self.tokens or (SMOOTHING_TOKENS if scheme == "w8a8" else usual)


def token_count(text: str) -> int:
    digits = text.replace(",", "").replace("_", "")
    if not digits.isdecimal() or int(digits) < 2:
        raise argparse.ArgumentTypeError(f"give a whole number from 2, not {text}")
    return int(digits)


def byte_count(text: str) -> int:
    """Read a size. As on a disk's label, GB and G are powers of ten, and GiB is a power of two."""
    spelt = text.strip().lower()
    match = _SIZE.fullmatch(spelt)
    if not match or not spelt[-1].isalpha():
        raise argparse.ArgumentTypeError(
            f"give a size with its unit, such as 120MiB or 4.5GB, not {text!r}"
        )
    unit = (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    if (size := int(float(match[1]) * unit)) < 1:
        raise argparse.ArgumentTypeError(f"give a size above zero, not {text!r}")
    return size
