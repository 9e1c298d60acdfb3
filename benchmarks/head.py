"""An 86-row head, with its scatter to the vocabulary, against the full one."""

import torch
from torch.nn import functional

from benchmarks.timing import default_device, describe, print_table, race, verdict
from vllm_ext_ascend.diagnostics.timing import usual_dtype
from vllm_ext_ascend.head.rows import CompactHead

VOCAB, WIDTH, ROWS = 248_320, 2560, 86
TARGET = 500


@torch.inference_mode()
def main() -> None:
    torch.manual_seed(0)
    device = default_device()
    dtype = usual_dtype(device)
    print(f"Output layer of {VOCAB} × {WIDTH}, {dtype}, one token. {describe(device)}\n")
    full = torch.empty(VOCAB, WIDTH, dtype=dtype, device=device).uniform_(-0.05, 0.05)
    hidden = torch.randn(1, WIDTH, device=device).to(dtype)
    head = CompactHead(torch.randperm(VOCAB)[:ROWS].tolist(), VOCAB, WIDTH, dtype).to(device)
    head.load_weights([("weight", full)])
    seconds = race(
        {
            "full": lambda: functional.linear(hidden, full),
            "compact": lambda: head.scatter(head(hidden)),
        },
        device,
    )
    speed = seconds["full"] / seconds["compact"]
    times = [f"{1e3 * time:.3g}" for time in seconds.values()]
    print_table(
        ["Full, ms", f"{ROWS} rows, ms", "Speed", "Target"],
        [[*times, f"{speed:.0f}×", verdict(speed, TARGET)]],
    )


if __name__ == "__main__":
    main()
