"""Files that the first release (9fb4a0a) wrote, and the answers that it gave.

| File | Made by |
|---|---|
| `dense/` | Transformers: a random tied Llama |
| `quantized/` | `quantize dense` |
| `head.safetensors` | `head quantized --labels A B C` |
| `draft_vocab.safetensors` | `draft-vocab dense LICENSE --size 100` |
| `answers.json` | Its engine and its server, in float32 on a CPU |

The second release (bcd0362) wrote `fitted.safetensors`, a head file of version 2, with
`head dense --fit`. `fitted.json` has its `Decider`'s answers. It also wrote `compressed/`, with
`quantize --scheme` from a random Qwen3-MoE, and its engine gave `compressed/logits.json`.
"""

from pathlib import Path

RELEASED = Path(__file__).parent
