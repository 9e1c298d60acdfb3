"""Train a head's rows on labelled examples, with a model that Transformers runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from vllm_ext_ascend.chat import checkpoint_marks
from vllm_ext_ascend.errors import InputError, first_line
from vllm_ext_ascend.files.hub import for_transformers, load_tokenizer, locate
from vllm_ext_ascend.head import wording
from vllm_ext_ascend.head.examples import Example
from vllm_ext_ascend.head.file import write_fitted_head
from vllm_ext_ascend.head.fingerprint import Fingerprint, probes
from vllm_ext_ascend.head.hidden_states import last_hidden_states
from vllm_ext_ascend.head.selection import Fitted, encode_examples, fit_best
from vllm_ext_ascend.kernels.ascend.chips import turn_jit_off


def fit_head(
    model: str,
    revision: str | None,
    examples: Sequence[Example],
    output: Path,
    question: str | None = None,
    prompt: str | None = None,
) -> Fitted:
    if prompt is None and question is None:
        prompt = wording.TOPICS
    wordings = [] if prompt is None else [wording.Wording(prompt, question)]
    folder = locate(model, revision)
    tokenizer, config = load_tokenizer(folder), _load(AutoConfig, str(folder), None)
    text = config.get_text_config()
    # Without a template, vLLM is asked for the chat. The probes alone are not worth that wait.
    marks = checkpoint_marks(folder, tokenizer) if tokenizer.chat_template or not wordings else None
    wordings = wordings or wording.candidates(tokenizer, question or "", marks)
    context = getattr(text, "max_position_embeddings", None)
    prompts = encode_examples(tokenizer, wordings, examples, context)
    network = _load_model(model, revision)
    fitted = fit_best(prompts, examples, lambda some: last_hidden_states(network, some))
    probed = probes(tokenizer, marks)
    states = last_hidden_states(network, probed)[:, : Fingerprint.WIDTH]
    fingerprint = Fingerprint(probed, states, hasattr(config, "quantization_config"))
    rows = fitted.classifier.weight, fitted.classifier.bias
    write_fitted_head(output, *rows, fitted.classes, fitted.wording, fingerprint, text.vocab_size)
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
