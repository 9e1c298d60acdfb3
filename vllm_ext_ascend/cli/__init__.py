"""The `vllm-ext-ascend` command: one module each, which imports torch only once it runs."""

import argparse
import contextlib
import importlib
import io
import pkgutil
import signal
import sys
from collections.abc import Iterator, Sequence

from vllm_ext_ascend import __version__
from vllm_ext_ascend.errors import InputError


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="vllm-ext-ascend", description="Compressed weights, decisions and MTP for vLLM."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            command = importlib.import_module(f"{__name__}.{module.name}")
            name, about = module.name.replace("_", "-"), command.__doc__ or ""
            own = commands.add_parser(name, help=about.partition("\n")[0], description=about)
            own.set_defaults(run=command.run)
            command.add_arguments(own)
            # One of vLLM's options may be the start of one of ours.
            own.allow_abbrev = own.get_default("vllm_options") is None
    arguments, others = parser.parse_known_args(argv)
    if "vllm_options" in arguments:
        # Before MODEL, the value of an option that is unknown here would be taken for it.
        if others and arguments.model and argv.index(others[0]) < argv.index(arguments.model):
            parser.error(f"put MODEL before {others[0]}")
        arguments.vllm_options = others
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Reports hold labels, in any locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _interruptible():
            return arguments.run(arguments) or 0
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("error: interrupted; nothing was written", file=sys.stderr)
        return 130


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Like Ctrl-C, `kill` and a closed terminal unwind the command, which removes its output."""
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
    # One that is ignored stays so, as `nohup` asks.
    before = {s: h for s in stops if (h := signal.getsignal(s)) is not signal.SIG_IGN}

    def interrupt(*_: object) -> None:
        for stop in before:  # A closed terminal signals twice, which would cut the clean-up short.
            signal.signal(stop, signal.SIG_IGN)
        raise KeyboardInterrupt

    for stop in before:
        signal.signal(stop, interrupt)
    try:
        yield
    finally:
        for stop, handler in before.items():
            signal.signal(stop, handler)
