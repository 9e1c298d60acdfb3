"""The steps before anything is written: check the request, find text, plan and calibrate."""

import functools
from collections.abc import Sequence
from pathlib import Path

from vllm_ext_ascend.constants import METHOD
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files import hub
from vllm_ext_ascend.quantizer import sensitivity
from vllm_ext_ascend.quantizer.budget import Budget
from vllm_ext_ascend.quantizer.calibration import Calibrated, calibration_text
from vllm_ext_ascend.quantizer.layerwise import Layerwise
from vllm_ext_ascend.quantizer.own_text import why_it_cannot_write
from vllm_ext_ascend.quantizer.plan import Plan, plan
from vllm_ext_ascend.quantizer.recipe import GIVE_TEXT, TURN_OFF, Calibration, Recipe
from vllm_ext_ascend.quantizer.side_files import SideFiles
from vllm_ext_ascend.quantizer.skeleton import Skeleton, find_device
from vllm_ext_ascend.quantizer.source import Source
from vllm_ext_ascend.quantizer.writers import CompressedTensors, Fp8Int4
from vllm_ext_ascend.weights.compressed_tensors import INT8_ON, SMOOTHED

# As stored, int8 with 16-bit inputs is slower than dense on the first two from 65 tokens, and the
# 310P has no kernel for such experts.
_INT8_ON = ("A2", "A3", "310P")


class Job:
    """Its constructor refuses at once what cannot work. `notes` are for the report."""

    def __init__(self, source: Source, recipe: Recipe, calibration: Calibration | None) -> None:
        self.source, self.recipe = source, recipe
        self.notes: list[str] = []
        self._fixed = plan(source, recipe)
        self.side_files = SideFiles(source)
        self._budget = Budget(source, recipe, recipe.max_size) if recipe.max_size else None
        reason = why_it_cannot_write(source)
        if reason and self._budget:
            raise InputError(
                f"--max-size runs {source.model} to measure its layers, but {reason}; choose a "
                "--scheme instead"
            )
        if reason and calibration and not (calibration.corpus or calibration.windows):
            advice = GIVE_TEXT if source.family else TURN_OFF
            if not calibration.optional:
                raise InputError(f"{source.model} cannot write its own text: {reason}; {advice}")
            self.notes.append(f"Not calibrated, as the model cannot write its own text: {reason}.")
            calibration = None
        if self._budget and calibration is None:
            calibration = Calibration()
        self.calibration = calibration

    def plan(self, scratch: Path) -> Plan:
        if self._budget is None:
            return self._fixed
        windows, options = self._windows, self._budget.options
        return self._budget.spend(sensitivity.measure(self._skeleton(), windows, options, scratch))

    def calibrate(self, calibrated: Calibrated) -> str:
        """Return a sentence on what was done, if anything."""
        if self.calibration is None:
            return ""
        windows, smooths = self._windows, self.smooths
        (calibrated.smooth if smooths else calibrated.round)(Layerwise(self._skeleton(), windows))
        tokens, corpus = sum(map(len, windows)), self.calibration.corpus
        self.notes += [corpus.summary()] if corpus else []
        if tokens < 4096 and not smooths:
            self.notes.append("That is few tokens: give 10,000 or more.")
        text = "" if corpus or self.calibration.windows else " of its own text"
        return f"Calibrated on {tokens:,} tokens{text} ({'SmoothQuant' if smooths else 'GPTQ'})."

    def writer(self, targets: Plan) -> Fp8Int4 | CompressedTensors:
        if self.recipe.scheme == METHOD:
            return Fp8Int4(self.source, targets)
        by_rows = self.recipe.scheme == "w8a16" and not self.recipe.group_size
        notes = {INT8_ON: by_rows and _INT8_ON, SMOOTHED: self.smooths}
        return CompressedTensors(self.source, targets, {k: v for k, v in notes.items() if v})

    @property
    def smooths(self) -> bool:
        return self.recipe.scheme == "w8a8" and self.calibration is not None

    def caveat(self, targets: Plan) -> str:
        """Say where the result does not work as its original did."""
        writer, sentences = self.writer(targets), []
        if isinstance(writer, Fp8Int4):
            return ""
        if any(target.scheme.rotation for target in targets.values()):
            sentences.append("It needs the vllm-ext-ascend plugin, which rotates its inputs.")
        elif writer.needs_plugin:
            sentences.append(
                "It needs the vllm-ext-ascend plugin for its int8 embedding; "
                "`--keep embed_tokens` avoids that."
            )
        elif not writer.loads_in_transformers():
            sentences.append("vLLM serves it, but Transformers 5.14 cannot load all of its layers.")
        if hub.has_only_mistrals_tokenizer(self.source.folder):
            sentences.append("It has only Mistral's tokenizer; pass --tokenizer-mode mistral.")
        if self.smooths:
            sentences.append(
                "Smoothing rescales its layers' inputs, so a LoRA adapter for the original does "
                "not fit it; merge the adapter first, or use `w8a16`."
            )
        return " ".join(sentences)

    @functools.cached_property
    def _windows(self) -> Sequence[list[int]]:
        assert self.calibration
        return calibration_text(self.source, self.calibration, self.recipe.scheme)

    def _skeleton(self) -> Skeleton:
        device = self.calibration.device if self.calibration else None
        return Skeleton(self.source, find_device(device))
