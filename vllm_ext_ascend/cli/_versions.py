"""The installed packages, and whether they fit together. Nothing here imports them."""

import platform
from collections.abc import Iterator, Mapping
from importlib import metadata

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from vllm_ext_ascend import __version__
from vllm_ext_ascend.plugin.versions import FLOOR, is_older, release_line

_NEEDED = {"torch": ">=2.10"}
_ON_CUDA = {"triton": ">=3.6"}
_PACKAGES = ("torch", "transformers", "vllm", "triton", "vllm-ascend", "torch-npu", "triton-ascend")
# Each Ascend package, the one that it extends, and how many parts of their versions must agree.
_PAIRS = (("vllm-ascend", "vllm", 2), ("torch-npu", "torch", 3))


def installed() -> dict[str, str]:
    versions = {"python": platform.python_version(), "vllm-ext-ascend": __version__}
    for name in _PACKAGES:
        if found := next(iter(metadata.distributions(name=name)), None):
            versions[name] = found.version
    return versions


def misfits(versions: Mapping[str, str], device_type: str) -> Iterator[str]:
    """The kernels need no vLLM, so its absence is no fault."""
    for name, wanted in (_NEEDED | (_ON_CUDA if device_type == "cuda" else {})).items():
        # Vendors' images carry builds such as 2.10.0a0.
        if name in versions and Version(versions[name]).base_version not in SpecifierSet(wanted):
            yield f"{name} {versions[name]} is not supported; install {name}{wanted}"
    if "vllm" in versions and is_older(release_line(versions["vllm"]), FLOOR):
        yield f"vllm {versions['vllm']} is not supported; install vllm>={FLOOR}"
    for extension, base, parts in _PAIRS:
        if extension in versions and base in versions:
            theirs, ours = (Version(versions[n]).release[:parts] for n in (extension, base))
            if theirs != ours:
                yield (
                    f"{extension} {versions[extension]} does not fit {base} {versions[base]}; "
                    f"install {extension} {'.'.join(map(str, ours))}"
                )
    if device_type == "npu" and "vllm" in versions and "vllm-ascend" not in versions:
        yield "vLLM cannot use the NPU without vllm-ascend; install it"
    if device_type == "cpu" and "torch-npu" in versions:
        yield "torch-npu is installed but finds no NPU; check `npu-smi info` and CANN's set_env.sh"
    elif device_type == "cpu" and "cpu" not in versions.get("vllm", "cpu"):
        yield "this vLLM is built for an accelerator, but torch finds none; check the driver"
