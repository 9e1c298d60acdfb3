"""Train a compact head's rows on labelled examples."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from vllm_ext_ascend.errors import InputError, first_line
from vllm_ext_ascend.files.hub import for_transformers, load_tokenizer, locate
from vllm_ext_ascend.head import classifier
from vllm_ext_ascend.head.examples import Example
from vllm_ext_ascend.head.file import write_fitted_head
from vllm_ext_ascend.head.frame import FittedPrompt
from vllm_ext_ascend.head.hidden_states import last_hidden_states
from vllm_ext_ascend.kernels.ascend.chips import turn_jit_off


def fit_head(
    model: str, revision: str | None, examples: Sequence[Example], prompt: str, output: Path
) -> classifier.Classifier:
    folder = locate(model, revision)
    frame = FittedPrompt(load_tokenizer(folder), prompt)
    config = _load(AutoConfig, str(folder), None).get_text_config()
    prompts = [frame.encode(example.text) for example in examples]
    room = getattr(config, "max_position_embeddings", None)
    for example, ids in zip(examples, prompts, strict=True):
        if room and len(ids) >= room:
            raise InputError(
                f"{example.place}, gives a prompt of {len(ids)} tokens, but the model has room "
                f"for {room - 1}; shorten it"
            )
    features = last_hidden_states(_load_model(model, revision), prompts)
    if not features.isfinite().all():
        raise InputError(f"{model} gives hidden states that are not finite; restore the checkpoint")
    numbers = {name: number for number, name in enumerate(sorted({e.label for e in examples}))}
    fitted = classifier.fit(features, torch.tensor([numbers[e.label] for e in examples]))
    write_fitted_head(output, fitted.weight, fitted.bias, list(numbers), prompt, config.vocab_size)
    return fitted


def _load_model(model: str, revision: str | None) -> Any:
    source = for_transformers(model, revision)
    network, report = _load(AutoModelForCausalLM, source, revision, output_loading_info=True)
    # Transformers would fill the gap with random values.
    if missing := [name for name in report["missing_keys"] if "lm_head" not in name]:
        raise InputError(
            f"Transformers finds no {min(missing)} in {model}; fit on the unquantized model"
        )
    if device := torch.accelerator.current_accelerator(check_available=True):
        turn_jit_off(device)
        return network.to(device)
    # A CPU emulates any other 16-bit arithmetic, several times slower than float32.
    native = network.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    return network if native or getattr(network, "is_quantized", False) else network.float()


def _load(kind: Any, model: str, revision: str | None, **options: Any) -> Any:
    try:
        return kind.from_pretrained(model, revision=revision, trust_remote_code=False, **options)
    except InputError:
        raise
    except (ValueError, ImportError, RuntimeError, OSError) as error:
        raise InputError(f"Transformers cannot load {model}: {first_line(error)}") from error
