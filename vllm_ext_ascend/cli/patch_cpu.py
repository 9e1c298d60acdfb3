"""Fix the faults of vLLM's CPU backend that MTP and LongCat meet. NPU and CUDA need none."""

import argparse

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.plugin.v0_30 import cpu_patches


def add_arguments(_: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(_: argparse.Namespace) -> None:
    root = cpu_patches.engine_root()
    if not any(root.glob("vllm[-_]*cpu*-info")):
        raise InputError(f"the vLLM in {root} is not a CPU build, and needs no patch")
    names = cpu_patches.pending(root)
    cpu_patches.apply(root)
    print(f"Patched vLLM in {root}: {', '.join(names)}" if names else "vLLM is already patched")
