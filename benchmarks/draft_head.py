"""How often a cheaper draft head picks the full head's token, on a real model's head."""

import pydoc_data.topics
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.timing import default_device, describe, print_table
from vllm_ext_ascend import ops
from vllm_ext_ascend.draft import token_counts
from vllm_ext_ascend.quantizer.rounding import to_int4

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, WINDOW = 10240, 512  # The share of its vocabulary that 32,768 rows are of Qwen3-Next's.
# Model-written.
CHINESE = (
    "推测解码先用一个很小的模型猜出接下来的几个词，再让大模型一次检查完毕。"
    "猜对的词可以直接保留，猜错的词会被丢掉，所以最后得到的文字和原来完全一样。"
    "如果词表只根据英文资料挑选，那么遇到中文的时候，小模型就很难猜中，速度也会随之下降。"
    "因此，挑选词表所用的语料，应该尽量接近模型平时给出的回答。"
    "今天早上下了一场小雨，街上的行人不多，我们在路边的小店里吃了两碗面，然后坐公交车去了图书馆。"
)


@torch.inference_mode()
def main() -> None:
    device = default_device()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    head = model.lm_head.weight
    packed = to_int4(head)
    manual = [text for _, text in sorted(pydoc_data.topics.topics.items())]
    counts = token_counts.count_tokens(manual, tokenizer)
    special = token_counts.special_tokens(tokenizer, {})
    kept = token_counts.choose_tokens(counts.ranked, special, ROWS, len(head))
    mask = torch.full((len(head),), -torch.inf, device=device)
    mask[kept] = 0
    texts = {
        "Python manual, held out": "".join(
            manual[token_counts.HELD_OUT - 1 :: token_counts.HELD_OUT]
        ),
        "Apache licence": (Path(__file__).parents[1] / "LICENSE").read_text(),
        "Chinese prose": CHINESE,
    }
    rows = []
    for name, text in texts.items():
        ids = torch.tensor(tokenizer.encode(text, verbose=False)[: 8 * WINDOW], device=device)
        hidden = torch.cat([model.model(part[None])[0][0] for part in ids.split(WINDOW)])
        full, int4 = hidden @ head.T, ops.linear(hidden, *packed, int4=True)
        picks = (logits.argmax(-1) for logits in (int4, full + mask, int4 + mask))
        rows.append(
            [name, len(ids), *(f"{(p == full.argmax(-1)).float().mean():.1%}" for p in picks)]
        )
    print(f"{MODEL}, with a vocabulary from Python's manual. {describe(device)}\n")
    print_table(["Text", "Tokens", "int4", f"{ROWS:,} rows", "Both"], rows)


if __name__ == "__main__":
    main()
