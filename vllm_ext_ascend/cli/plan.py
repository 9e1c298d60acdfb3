"""Say whether a model fits, how it is held, and which line serves it. It needs no weights.

Other options are vLLM's, such as --max-model-len.
"""

import argparse
import json
import os

from vllm_ext_ascend.cli import _vllm_options as vllm_options
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.planning.chips import CHIPS, chip_name
from vllm_ext_ascend.quantizer.recipe import byte_count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a hub name")
    parser.add_argument("--chip", type=chip_name, choices=CHIPS, required=True)
    parser.add_argument(
        "--devices",
        metavar="N",
        type=int,
        help="how many there are; by default as many as the parallel sizes take, or else 1",
    )
    parser.add_argument(
        "--memory",
        metavar="SIZE",
        type=byte_count,
        help="of one device, such as 32GiB or 64GB; by default that of the chip's usual model",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(vllm_options=[])


def run(arguments: argparse.Namespace) -> None:
    from vllm_ext_ascend.cli import _plan_report
    from vllm_ext_ascend.cli._detect import assumed_device, stored_for
    from vllm_ext_ascend.cli._launch import search_for

    if arguments.devices is not None and arguments.devices < 1:
        raise InputError(f"--devices is {arguments.devices}; give 1 or more")
    vllm_options.require_vllm()  # Its parser reads the options.
    given = vllm_options.parse(arguments.vllm_options)
    vllm_options.check_the_rest(arguments.vllm_options)
    stored = stored_for(arguments.model, given.revision, **vllm_options.for_reading(given))
    device = assumed_device(arguments.chip)
    memory = arguments.memory or CHIPS[arguments.chip].memory or _memory_here()
    search, launch = search_for(arguments.model, stored, given, device, memory)
    if not search.model.layers:
        raise InputError(
            f"the model or the format of {arguments.model} is not known here, so only its tensors' "
            "headers can say what it holds; give a folder that has the weights, or its hub name"
        )
    devices = arguments.devices or launch.devices
    if launch.devices > devices:
        raise InputError(
            f"the parallel sizes take {launch.devices} devices, but --devices is {devices}; "
            "change one"
        )
    line = _plan_report.Line(arguments.model, arguments.vllm_options, launch, arguments.chip)
    plan = _plan_report.summary(search, launch, devices, line)
    print(json.dumps(plan, indent=2) if arguments.json else "\n".join(_plan_report.lines(plan)))


def _memory_here() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
