"""Run benchmarks, and end with one table of the matmuls and served models among them."""

import argparse
import importlib
import subprocess
import sys

from benchmarks.checkpoints import FOLDER
from benchmarks.results import Result, table
from benchmarks.timing import default_device, describe

TABLED = ("linear", "served", "activations", "gpu")
USUAL = {"cpu": ["head", "linear", "served", "activations"], "cuda": ["head", "linear", "gpu"]}


def main() -> None:
    device = default_device()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="modules of benchmarks/")
    names = parser.parse_args().names or USUAL.get(device.type, ["head", "linear"])
    results: list[Result] = []
    for name in names:
        if name in TABLED:
            for result in importlib.import_module(f"benchmarks.{name}").results():
                print(*result.cells(), sep=" | ", file=sys.stderr)
                results.append(result)
        else:
            subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
    report = f"{describe(device)}\n\n{table(results)}\n" if results else ""
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / "results.md").write_text(report, encoding="utf-8")
    print(report, end="")


if __name__ == "__main__":
    main()
