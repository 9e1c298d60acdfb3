"""The start-up's checks of the draft settings, from files alone."""

import json

from vllm_ext_ascend.draft.drafters import IN_BLOCKS, Config, check_drafter, has_mtp, text_config
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.hub import locate
from vllm_ext_ascend.settings import Settings


def check_draft_settings(settings: Settings, speculative: Config | None, config: Config) -> None:
    """`speculative` is `--speculative-config`, and `config` the model's `config.json`."""
    if not settings.drafting:
        return
    asked, drafter = dict(speculative or {}), config
    method, model = str(asked.get("method") or ""), str(asked.get("model") or "")
    if "speculators_config" in config:  # Such a checkpoint is a drafter, and names its target.
        check_drafter(settings, {"method": config.get("speculators_model_type")}, config, config)
        return
    if method.endswith("mtp"):
        method = "mtp"
    if model in ("ngram", "[ngram]"):
        method = method or "ngram"
    elif model and method in ("", "mtp", "eagle", "draft_model", *IN_BLOCKS):
        drafter = _read_config(model, asked.get("revision"))
        method = (
            method
            if method in ("eagle", *IN_BLOCKS)
            else _detect(model, drafter, method or "draft_model")
        )
    elif method == "mtp" and not has_mtp(config):
        raise InputError(
            'the model has no MTP layers; in --speculative-config, replace "method" with the '
            '"model" of a smaller one that has the same tokenizer'
        )
    check_drafter(settings, asked | {"method": method or None}, config, drafter)
    if settings.draft_vocab and (size := text_config(config).get("vocab_size")):
        from vllm_ext_ascend.draft.vocab import read_draft_vocab

        read_draft_vocab(settings.draft_vocab, size, None)


def _detect(model: str, config: Config, default: str) -> str:
    """vLLM goes by the drafter's name, and then by its config."""
    names = f"{model} {config.get('architectures')}".lower()
    if "eagle-" in model.lower():
        return "eagle"
    found = [method for method in ("eagle3", *IN_BLOCKS) if method in names]
    found += [kind for kind in ("medusa", "mlp_speculator") if kind == config.get("model_type")]
    return found[0] if found else default


def _read_config(model: str, revision: str | None) -> Config:
    path = locate(model, revision) / "config.json"
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"cannot read {path}; give the drafter's folder or hub name") from error
