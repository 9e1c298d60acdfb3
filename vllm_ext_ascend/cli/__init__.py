"""The `vllm-ext-ascend` command: one module each, which imports torch only once it runs."""

import argparse
import importlib
import io
import pkgutil
import signal
import sys
from collections.abc import Sequence

from vllm_ext_ascend import __version__
from vllm_ext_ascend.errors import InputError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-ext-ascend", description="Compact heads and FP8/int4 layers for vLLM."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            importlib.import_module(f"{__name__}.{module.name}").add_to(commands)
    argv = list(sys.argv[1:] if argv is None else argv)
    arguments, others = parser.parse_known_args(argv)
    if "vllm_options" in arguments:
        # Before MODEL, the value of an option that is unknown here would be taken for it.
        if others and argv.index(others[0]) < argv.index(arguments.model):
            parser.error(f"put MODEL before {others[0]}")
        arguments.vllm_options = others
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    # Like Ctrl-C, `kill` unwinds the command, so that it removes its partial output.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Reports hold labels, in any locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return arguments.run(arguments) or 0
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("error: interrupted; nothing was written", file=sys.stderr)
        return 130
