"""A Llama checkpoint in llama.cpp's Q4_0, for `served` to time. It runs in an environment with
`llama-cpp-python` and `gguf`, and no torch: `python -m benchmarks.llama_cpp FOLDER GGUF THREADS`.

Each line of input is the JSON of `[prompts, new_tokens]`, and gets a line of the greedy tokens.
With a file's name in place of `new_tokens`, the logits after each token of one prompt go there.
"""

import ctypes
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np

SEQUENCES, CONTEXT = 16, 512


def write_bf16(folder: Path, path: Path) -> None:
    """It has no tokenizer, since prompts come as ids."""
    config = json.loads((folder / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in gguf.utility.SafetensorsLocal(folder / "model.safetensors").tensors.items():
        bits = stored.mmap_bytes().view(np.uint16).reshape(stored.shape)
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbouring pairs.
            bits = bits.reshape(count, 2, -1, bits.shape[1]).swapaxes(1, 2).reshape(bits.shape)
        theirs = names.get_name(name, try_suffixes=(".weight",))
        if bits.ndim == 1:
            writer.add_tensor(theirs, (bits.astype(np.uint32) << 16).view(np.float32))
        else:
            writer.add_tensor(theirs, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(folder: Path, path: Path) -> None:
    dense, partial = path.with_suffix(".bf16"), path.with_suffix(".partial")
    write_bf16(folder, dense)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    failed = llama_cpp.llama_model_quantize(bytes(dense), bytes(partial), ctypes.byref(options))
    dense.unlink()
    if failed:
        raise RuntimeError(f"llama.cpp could not quantize {folder}")
    partial.rename(path)


class Model:
    def __init__(self, path: Path, threads: int) -> None:
        defaults = llama_cpp.llama_model_default_params()
        model = llama_cpp.llama_model_load_from_file(bytes(path), defaults)
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_seq_max = SEQUENCES * CONTEXT, SEQUENCES
        options.n_threads = options.n_threads_batch = threads
        self.context: Any = llama_cpp.llama_init_from_model(model, options)
        self.vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self.batch = llama_cpp.llama_batch_init(CONTEXT, 0, 1)

    def generate(self, prompts: Sequence[Sequence[int]], new_tokens: int) -> list[list[int]]:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        steps, start, inputs = [], 0, prompts
        for _ in range(new_tokens):
            steps.append(self._step(inputs, start).argmax(1).tolist())
            start, inputs = start + len(inputs[0]), [[token] for token in steps[-1]]
        return [list(tokens) for tokens in zip(*steps, strict=True)]

    def save_logits(self, prompts: Sequence[Sequence[int]], path: str) -> str:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        np.save(path, self._step(prompts, 0, every=True))
        return path

    def _step(self, inputs: Sequence[Sequence[int]], start: int, every: bool = False) -> Any:
        batch, length = self.batch, len(inputs[0])
        batch.n_tokens = len(inputs) * length
        for i in range(batch.n_tokens):
            sequence, offset = divmod(i, length)
            batch.token[i], batch.pos[i] = inputs[sequence][offset], start + offset
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
            batch.logits[i] = every or offset == length - 1
        if status := llama_cpp.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        logits = llama_cpp.llama_get_logits(self.context)
        return np.ctypeslib.as_array(logits, (batch.n_tokens if every else len(inputs), self.vocab))


def main(folder: str, path: str, threads: str) -> None:
    llama_cpp.llama_backend_init()
    if not Path(path).exists():
        quantize(Path(folder), Path(path))
    model = Model(Path(path), int(threads))
    for line in sys.stdin:
        prompts, wanted = json.loads(line)
        work = model.save_logits if isinstance(wanted, str) else model.generate
        print(json.dumps(work(prompts, wanted)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
