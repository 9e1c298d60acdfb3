import argparse

from benchmarks import gpu
from benchmarks.results import table
from benchmarks.timing import default_device, describe

parser = argparse.ArgumentParser(description=gpu.__doc__)
parser.add_argument("--sittings", nargs="+", choices=gpu.SITTINGS, default=list(gpu.SITTINGS))
print(describe(default_device()), table(gpu.results(parser.parse_args().sittings)), sep="\n\n")
