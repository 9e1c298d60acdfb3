"""Measure how far one model's predictions are from another's, as vLLM serves them."""

import math
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from vllm_ext_ascend import isolation
from vllm_ext_ascend.chat import Chat
from vllm_ext_ascend.corpora.corpus import Corpus
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files import hub
from vllm_ext_ascend.files.shards import Checkpoint
from vllm_ext_ascend.quantizer import scoring
from vllm_ext_ascend.quantizer.source import own_shards
from vllm_ext_ascend.quantizer.windows import WINDOW, drawn_windows
from vllm_ext_ascend.settings import HEAD_VARIABLE

_NO_THOUGHT = "<think>\n\n</think>\n\n"


@dataclass(frozen=True)
class Served:
    """A model, and the options of `vllm serve` for it."""

    model: str
    options: list[str]
    revision: str | None = None


@dataclass
class Distance:
    """Sums over positions. KL is of the other model from the original, in nats."""

    positions: int = 0
    kl: float = 0.0
    same_top1: int = 0
    original_loss: float = 0.0
    other_loss: float = 0.0

    def add(self, window: Sequence[int], original: torch.Tensor, other: torch.Tensor) -> None:
        """Take the logits that follow each token of the window; the last token's are not used."""
        width = min(original.shape[1], other.shape[1])  # One may be padded.
        following = torch.tensor(window[1:])[:, None]
        for start in range(0, len(following), 32):
            tokens = following[start : start + 32]
            p, q = (
                logits[start : start + len(tokens), :width].float().log_softmax(-1)
                for logits in (original, other)
            )
            self.kl += float(torch.where(p == -math.inf, 0, p.exp() * (p - q)).sum())
            self.same_top1 += int((p.argmax(-1) == q.argmax(-1)).sum())
            self.original_loss -= float(p.gather(1, tokens).sum())
            self.other_loss -= float(q.gather(1, tokens).sum())
        self.positions += len(following)


def compare(
    original: Served, other: Served, corpus: Corpus, tokens: int, questions: Sequence[str]
) -> dict[str, Any]:
    pair = (original, other)
    checkpoints = [Checkpoint(each.model, each.revision) for each in pair]
    tokenizer, theirs = (hub.load_tokenizer(checkpoint.folder) for checkpoint in checkpoints)
    if tokenizer.get_vocab() != theirs.get_vocab():
        raise InputError(
            f"{original.model} and {other.model} have different vocabularies, so their predictions "
            "cannot be compared; give a model and a compressed copy of it"
        )
    texts = [each.config.get("text_config") or each.config for each in checkpoints]
    context = min(2 * WINDOW, *(t.get("max_position_embeddings") or 2 * WINDOW for t in texts))
    windows = drawn_windows(corpus, tokenizer, tokens, min(WINDOW, context - 1))
    prompts = [_prompt(question, tokenizer, context) for question in questions]
    files = [_size(checkpoint) for checkpoint in checkpoints]
    thinks = "<think>" in tokenizer.get_vocab()
    no_thought = tokenizer.encode(_NO_THOUGHT, add_special_tokens=False) if thinks else []
    distance, answers, sizes = Distance(), [], []
    with tempfile.TemporaryDirectory(prefix="vllm-ext-ascend-compare-") as scratch:
        folders = [Path(scratch, name) for name in ("original", "other")]
        for each, folder in zip(pair, folders, strict=True):
            print(f"Running {each.model} through vLLM", file=sys.stderr, flush=True)
            job = scoring.Job(
                each.model, each.options, context, windows, prompts, folder, no_thought
            )
            answers.append(tokenizer.batch_decode(_run(job), skip_special_tokens=True))
            sizes.append(sum(int(path.read_text()) for path in folder.glob("*.held")))
        for number, window in enumerate(windows):
            distance.add(window, *(torch.load(folder / f"{number}.pt") for folder in folders))
    count = distance.positions
    losses = torch.tensor([distance.original_loss, distance.other_loss], dtype=torch.float64)
    perplexities = (losses / count).exp().tolist()
    sides = zip(("original", "other"), pair, sizes, files, perplexities, strict=True)
    return {
        **{
            side: {"model": served.model, "bytes": held, "file_bytes": file, "perplexity": score}
            for side, served, held, file, score in sides
        },
        "size_ratio": sizes[1] / max(sizes[0], 1),
        "positions": count,
        "kl": max(distance.kl / count, 0.0),
        "same_top1": distance.same_top1 / count,
        "answers": [
            {"prompt": question, "original": first, "other": second}
            for question, first, second in zip(questions, *answers, strict=True)
        ],
    }


def _prompt(question: str, tokenizer: Any, context: int) -> list[int]:
    if tokenizer.chat_template:
        before, after = Chat.of_template(tokenizer).pieces()  # They lead past any thinking.
        ids = tokenizer.encode(f"{before}{question}{after}", add_special_tokens=False)
    else:
        ids = tokenizer.encode(f"Question: {question}\nAnswer:")
    if len(ids) >= context:
        raise InputError(f"a --prompt has {len(ids)} tokens; give one of fewer than {context}")
    return ids


def _size(checkpoint: Checkpoint) -> int:
    checkpoint.shards = own_shards(checkpoint)
    checkpoint.headers()  # Which downloads each shard, and proves it whole.
    return sum((checkpoint.folder / shard).stat().st_size for shard in checkpoint.shards)


def _run(job: scoring.Job) -> list[list[int]]:
    """Only the end of its process makes vLLM give all of a device's memory back."""
    job.folder.mkdir()
    # Compiling the sampler's helpers would take longer than the comparison.
    usual = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "TORCH_COMPILE_DISABLE": "1"}
    variables: dict[str, Any] = usual | dict(os.environ) | {HEAD_VARIABLE: ""}
    try:
        return isolation.call(f"{scoring.__name__}:start_and_run", job, **variables)
    except isolation.CallError as cause:
        with tempfile.NamedTemporaryFile(prefix="vllm-", suffix=".log", delete=False) as log:
            log.write(cause.log.encode())
        raise InputError(f"vLLM cannot run {job.model} ({cause}); its log is {log.name}") from None
