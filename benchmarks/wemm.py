"""WeMM-2B's widths at a third of its depth, with random weights: vLLM, then Transformers."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import requests
import torch
import transformers

from benchmarks.checkpoints import FOLDER
from benchmarks.servers import REST_SECONDS, server_options, stock_command
from benchmarks.timing import default_device, describe, print_table, race, verdict
from examples.probe import PROBE_ENV, weight_bytes
from examples.server import COMMAND, serving
from tests.support import models, wemm
from vllm_ext_ascend import WeMMEmbedding, ops
from vllm_ext_ascend.files.disk import staged

TEXT = {
    "vocab_size": 248_078,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
VISION = {"hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2048}
QUERY = "A red car"  # With the turn around it, about 16 tokens of the byte tokenizer.


def save_dense(folder: Path, depth: int) -> None:
    config = transformers.Qwen3_5Config(
        text_config=TEXT | {"num_hidden_layers": depth},
        vision_config=VISION | {"depth": depth},
        tie_word_embeddings=True,
        **models.VISION_TOKENS,
    )
    config.text_config.rope_parameters |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
    with default_device():
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype="bfloat16")
    model.save_pretrained(folder, save_original_format=False)
    wemm.save_side_files(folder)


def checkpoints(depth: int = 8) -> tuple[Path, Path]:
    """Return the dense model and the published layout, which are made once. It has 24 layers."""
    if not (folder := FOLDER / f"wemm-{depth}").exists():
        torch.manual_seed(0)
        with staged(folder) as stage:
            save_dense(stage / "dense", depth)
            wemm.save_published(stage / "dense", stage / "published")
    return folder / "dense", folder / "published"


def through_vllm(dense: Path, published: Path, device: torch.device) -> Iterator[list[object]]:
    def embed(url: str, texts: list[str]) -> None:
        body = {"messages": [[{"role": "user", "content": text}] for text in texts]}
        requests.post(f"{url}/v1/embeddings", json=body, timeout=1800).raise_for_status()

    template = dense / "embedding_chat_template.jinja"
    stock, env = stock_command(str(dense))
    stock += ["--runner", "pooling", "--chat-template", str(template)]
    options = [*server_options(), "--max-num-batched-tokens", "512"]
    with contextlib.ExitStack() as servers:
        log = dense.with_name("log")
        urls = [
            servers.enter_context(serving([*command, *options], log, variables))
            for command, variables in ((stock, env), ([COMMAND, "serve", published], PROBE_ENV))
        ]
        theirs, ours = (weight_bytes(url) / 2**20 for url in urls)
        yield ["vLLM: weights, MiB", f"{ours:.0f}", f"{theirs:.0f}", *at_most(ours / theirs, 0.45)]
        times = []
        for batch in (2, 20):
            calls = {url: functools.partial(embed, url, [QUERY] * batch) for url in urls}
            theirs, ours = race(calls, device, rounds=3, rest_seconds=REST_SECONDS).values()
            times.append(ours)
            rates = [f"{batch / ours:.2f}", f"{batch / theirs:.2f}"]
            yield [f"vLLM: texts/s, batch of {batch}", *rates, *at_least(theirs / ours, 2.5)]
        yield growth("vLLM: seconds", times[1], times[0])


def expand_and_multiply(
    x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor, int4: bool
) -> torch.Tensor:
    """Stands for the published class, which decodes each matrix for each call."""
    if int4:
        signed = codes.view(torch.int8)
        values = torch.stack([signed << 4 >> 4, signed >> 4], dim=-1).view(len(codes), -1, 16)
    else:
        values = codes.view(torch.float8_e4m3fn).unsqueeze(1)
    matrix = values.to(x.dtype) * scales.to(x.dtype).unsqueeze(-1)
    return torch.nn.functional.linear(x, matrix.flatten(1), bias)


def through_transformers(published: Path, device: torch.device) -> Iterator[list[object]]:
    model = WeMMEmbedding.from_pretrained(published, device_map=device)
    one, ten = (torch.randint(10, 250, (batch, 16)) for batch in (1, 10))

    def expanding() -> None:
        with mock.patch.object(ops, "linear", expand_and_multiply):
            model.embedding(one)

    calls = {"one": lambda: model.embedding(one), "ten": lambda: model.embedding(ten)}
    seconds = race({**calls, "expanding": expanding}, device, rounds=3)
    times = [f"{seconds[name]:.3f}" for name in ("one", "expanding")]
    yield ["Class: seconds, 16 tokens", *times, *at_least(seconds["expanding"] / seconds["one"], 3)]
    yield growth("Class: seconds", seconds["ten"], seconds["one"])
    yield growth("Class: working MiB", peak_mib(calls["ten"]), peak_mib(calls["one"]))


def peak_mib(call: Callable[[], object]) -> float:
    """Return the most memory that the call's own tensors held at once."""
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events)) / 2**20


def at_least(ratio: float, target: float) -> list[str]:
    return [f"{ratio:.2f}×", f"at least {verdict(ratio, target)}"]


def at_most(ratio: float, target: float) -> list[str]:
    return [f"{ratio:.3g}×", f"at most {target}×, {'met' if ratio <= target else 'MISSED'}"]


def growth(name: str, large: float, small: float) -> list[object]:
    label = f"{name}, ten times the batch"
    return [label, f"{large:.3g}", f"{small:.3g}", *at_most(large / small, 10)]


def main() -> None:
    device, (dense, published) = default_device(), checkpoints()
    print(f"\nWeMM-2B's widths, 8 text and 8 vision layers, BF16. {describe(device)}\n")
    rows = through_vllm(dense, published, device), through_transformers(published, device)
    print_table(["Measure", "Ours", "Against", "Ratio", "Target"], itertools.chain(*rows))


if __name__ == "__main__":
    main()
