"""Serve each model of `published/` over the double, and write its row in docs/families.md.

It runs those that this environment's vllm-ascend has, or those whose modules are named.
"""

import contextlib
import importlib
import io
import pkgutil
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.families import planned, published, sweep
from tests.families.published import RUNS
from tests.support import layouts, oracle
from tests.support.decoding import decode
from tests.support.engine import EngineError, run_engine

MODELS = {
    module.name: importlib.import_module(f"{published.__name__}.{module.name}").MODEL
    for module in pkgutil.iter_modules(published.__path__)
}
RELEASE = "0.35" if Path(sys.prefix, "vendor", "vllm").exists() else "0.30"
MOST_ERROR, MOST_BYTES = sweep.TOLERANCES[sweep.INT8], 1.1
_COLUMNS = ("Model", "Published as", "vllm-ascend", *RUNS, "Bytes", "Not run")
_HEADER = f"| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|\n"
_NOT_WEIGHTS = re.compile(r"cache|buffer|rotary|rope|mask|workspace")


@dataclass
class Outcome:
    error: float  # The worst step's, in prefill or decoding.
    held: float  # The first rank's bytes, over the model's 8-bit size.
    planned: float | None  # What `plan` says, over the bytes of the parameters. On one rank.

    @property
    def faults(self):
        checks = {
            f"off by {self.error:.3f}": self.error < MOST_ERROR,
            f"holds {self.held:.2f} of its 8-bit size": self.held <= MOST_BYTES,
            f"planned at {self.planned or 1:.3f}": abs((self.planned or 1) - 1) < planned.TOLERANCE,
        }
        return [fault for fault, passed in checks.items() if not passed]


def serve(model, folder, run, **options):
    """Serve what `model.save` wrote to the folder, as one of `RUNS`."""
    options = RUNS[run] | model.options | options
    decoded, (parameters, held) = run_engine(_decode_and_count, folder, model.prompts, **options)
    error = worst_error(decoded, model.oracle(layouts.decoded(folder)))
    share = None
    if "tensor_parallel_size" not in options:
        flags = ["--language-model-only"] * options.get("language_model_only", False)
        flags += ["--spec-method", "ngram"]  # Or it would add MTP.
        found = planned.plan(folder, "--devices", 1, *flags, chip=options["on"])
        # It adds MTP where it can, which these runs leave out.
        rows = (row for row in found["layers"] if row["name"] != "the drafter")
        size = sum(row["bytes_per_device"] for row in rows) + found["host_bytes_per_device"]
        share = size / parameters
    return Outcome(error, held / eight_bit_size(folder, model.unloaded), share)


def _decode_and_count(llm, prompts):
    return decode(llm, prompts), llm.apply_model(_bytes)[0]


def _bytes(model):
    """Those of the parameters, and with them those of whatever a layer has derived from them."""
    tensors, copies = list(model.parameters()), 0
    for prefix, module in model.named_modules():
        for name, value in (vars(module) | module._buffers).items():
            if not _NOT_WEIGHTS.search(f"{prefix}.{name}"):
                tensors += value if isinstance(value, list | tuple) else [value]
            if name.startswith("_textgr_nz_"):  # `plan` counts these too.
                copies += value.nbytes
        # Latent attention holds `kv_b_proj` as these two.
        folded = (getattr(getattr(module, "impl", None), n, None) for n in ("W_UK_T", "W_UV"))
        for matrix in (each for each in folded if isinstance(each, torch.Tensor)):
            tensors, copies = [*tensors, matrix], copies + matrix.nbytes
    storages = (each.untyped_storage() for each in tensors if isinstance(each, torch.Tensor))
    return planned.parameter_bytes(model) + copies, sum(
        {s.data_ptr(): s.nbytes() for s in storages}.values()
    )


@torch.no_grad()
def worst_error(decoded, twin):
    """Return the norm of the logits' error over that of the logits, each less its mean.

    If the twin gives a batch of logits, any of them is right.
    """
    errors = []
    for prompt, tokens, got in zip(decoded.prompts, decoded.tokens, decoded.logprobs, strict=True):
        logits = twin(torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits
        got, expected = (x - x.mean(-1, keepdim=True) for x in (got, logits[:, len(prompt) - 1 :]))
        errors.append(((got - expected).norm(dim=-1) / expected.norm(dim=-1)).amin(0))
    return torch.cat(errors).max().item()


def eight_bit_size(folder, unloaded):
    """A byte for each quantized weight and none for scales, with the other tensors as stored."""
    quantized = dense = 0
    for name, tensor in oracle.stored_tensors(folder).items():
        if re.search(unloaded, name) or re.search(r"(weight_|input_|proj_|\.)scale\w*$", name):
            continue
        if tensor.itemsize == 1:  # Integers hold two FP4 codes each.
            quantized += tensor.numel() * (1 if tensor.is_floating_point() else 2)
        else:
            dense += tensor.nbytes
    assert quantized > dense / 4, "so few weights are quantized that expanding them would not show"
    return quantized + dense


def row(model):
    cells, held = [], 0
    with tempfile.TemporaryDirectory() as root:
        model.save(folder := Path(root, "model"))
        for run in RUNS:
            try:
                outcome = serve(model, folder, run)
            except EngineError as error:
                faults = [str(error).splitlines()[0]]
            else:
                faults, held = outcome.faults, max(held, outcome.held)
            cells.append(
                f"{sweep.WRONG}: {'; '.join(faults)}" if faults else f"{outcome.error:.3f}"
            )
    cells = model.name, model.layout, RELEASE, *cells, f"{held:.2f}", model.not_run
    return f"| {' | '.join(cells)} |\n"


def with_row(page, new):
    """It replaces the row of the same model and release."""
    above, _, rest = page.partition(_HEADER)
    table, _, below = rest.partition("\n\n")
    lines = (*table.splitlines(), new.strip())
    rows = {(cells[0].lower(), cells[2]): " | ".join(cells) for cells in map(_cells, lines)}
    return above + _HEADER + "\n".join(rows[key] for key in sorted(rows)) + f"\n\n{below}"


def _cells(line):
    return line.split(" | ")


def main(names):
    wrong = False
    for model in (MODELS[name] for name in names or MODELS):
        if RELEASE in model.releases:
            with contextlib.redirect_stdout(io.StringIO()) as log:
                new = row(model)
            if sweep.WRONG in new:
                wrong = True
                print(log.getvalue(), file=sys.stderr)
            print(new, end="", flush=True)
            sweep.PAGE.write_text(with_row(sweep.PAGE.read_text(), new))
    return wrong


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
