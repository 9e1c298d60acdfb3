"""Round each decoder layer for the inputs that it gets from the rounded layers before it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from tqdm import tqdm

from vllm_ext_ascend.chat import checkpoint_marks
from vllm_ext_ascend.errors import InputError, first_line
from vllm_ext_ascend.files import hub
from vllm_ext_ascend.kernels.ascend.chips import turn_jit_off
from vllm_ext_ascend.quantizer.experts import DOWN, Matrix
from vllm_ext_ascend.quantizer.gptq import Moments, round_calibrated
from vllm_ext_ascend.quantizer.layerwise import Layerwise
from vllm_ext_ascend.quantizer.plan import Target
from vllm_ext_ascend.quantizer.recipe import Calibration
from vllm_ext_ascend.quantizer.source import Source
from vllm_ext_ascend.quantizer.windows import CHAT_MESSAGES, WINDOW, spread_windows
from vllm_ext_ascend.weights.weight import QuantizedWeight

# The Hessian entries of the experts that are rounded together, in one loop over their columns.
_CPU_BATCH, _DEVICE_BATCH = 2**23, 2**27

Rounded = Iterator[tuple[Matrix, QuantizedWeight]]


class Calibrated:
    """Rounded weights, which wait in `folder` for their shard to be written."""

    def __init__(self, targets: Mapping[Matrix, Target], folder: Path) -> None:
        self._targets, self._folder = targets, folder
        self._files: dict[Matrix, Any] = {}

    @torch.no_grad()
    def run(self, source: Source, calibration: Calibration) -> int:
        """Return the number of tokens that were used."""
        if source.family is None:
            raise InputError(
                f"Transformers does not have the model of {source.model}, and its own code is "
                "never run; drop --calibrate"
            )
        device = _device(calibration.device)
        turn_jit_off(device)
        tokenizer = hub.load_tokenizer(source.folder)
        length = min(WINDOW, getattr(source.family.text, "max_position_embeddings", WINDOW))
        marks = checkpoint_marks(source.folder, tokenizer, CHAT_MESSAGES)
        windows = spread_windows(calibration.corpus, tokenizer, calibration.tokens, length, marks)
        model = Layerwise(source, source.family, windows, device)
        progress = tqdm(model, f"Calibrating on {device}", len(model.layers), unit="layer")
        for number, matrices in enumerate(progress):
            self._save(_Layer(matrices, self._targets).round(model), f"{number}.safetensors")
        return sum(map(len, windows))

    def _save(self, rounded: Rounded, name: str) -> None:
        tensors: dict[str, torch.Tensor] = {}
        matrices = []
        for matrix, weight in rounded:
            tensors |= {matrix.module: weight.codes.clone(), f"{matrix.module}/": weight.scales}
            matrices.append(matrix)
        save_file(tensors, self._folder / name)
        file = safe_open(self._folder / name, "pt", backend="pread")
        self._files |= dict.fromkeys(matrices, file)

    def get(self, matrix: Matrix) -> QuantizedWeight | None:
        if (file := self._files.get(matrix)) is None:
            return None
        codes, scales = file.get_tensor(matrix.module), file.get_tensor(f"{matrix.module}/")
        return QuantizedWeight(self._targets[matrix].scheme, codes, scales)

    def remarks(self, tokens: int) -> Iterator[str]:
        advice = " That is few: give 10,000 or more." * (tokens < 4096)
        yield f"Calibrated on {tokens:,} tokens.{advice}"
        plain = [matrix for matrix in self._targets if matrix not in self._files]
        experts = [m for m in self._targets if m.expert and m.expert[2] in DOWN]
        if experts:
            missed = sum(matrix not in self._files for matrix in experts)
            yield (
                f"{missed} of {len(experts)} experts were never reached by the corpus"
                + (", and were rounded plainly (an MTP layer's always are)." if missed else ".")
            )
        if others := [m for m in plain if not m.expert and not m.module.endswith("embed_tokens")]:
            yield (
                f"{len(others)} linear layers see no text, and were rounded plainly "
                f"(such as {others[0].module})."
            )


class _Layer:
    def __init__(
        self, matrices: Mapping[Matrix, tuple[Any, torch.Tensor]], targets: Mapping[Matrix, Target]
    ) -> None:
        self._targets = targets
        self._weights = {m: weight for m, (_, weight) in matrices.items() if m in targets}
        self._held: dict[Any, list[Matrix]] = defaultdict(list)
        for matrix in self._weights:
            self._held[matrices[matrix][0]].append(matrix)
        self._moments: dict[Matrix, Moments] = {}
        self._last: tuple[torch.Tensor, Moments] | None = None
        self._routed: dict[Any, list[list[torch.Tensor]]] = defaultdict(list)

    def round(self, model: Layerwise) -> Rounded:
        hooks = [
            module.register_forward_pre_hook(self._observe, with_kwargs=True)
            for module in self._held
        ]
        model.run()
        for hook in hooks:
            hook.remove()
        sharing: dict[tuple[Moments, Target], list[Matrix]] = defaultdict(list)
        for matrix, moments in self._moments.items():
            sharing[moments, self._targets[matrix]].append(matrix)
        for (moments, _), matrices in sharing.items():
            yield from self._round([matrices], [moments])
        for module, calls in self._routed.items():
            if len(calls[0]) != 3:
                raise InputError(
                    f"{type(module).__name__} does not show which expert gets a token; "
                    "add --keep experts, or drop --calibrate"
                )
            yield from self._round_experts(module, *map(torch.cat, zip(*calls, strict=True)))

    def _observe(self, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        given = [*arguments, *keywords.values()]
        if not isinstance(module, torch.nn.Linear):
            self._routed[module].append([tensor.flatten(0, -2) for tensor in given])
            return
        (matrix,), inputs = self._held[module], given[0]
        if self._last and self._last[0] is inputs:  # As for query, key and value.
            self._moments[matrix] = self._last[1]
        elif inputs.numel():
            moments = self._moments.get(matrix) or Moments(matrix.columns, inputs.device)
            self._moments[matrix] = moments.add(inputs)
            self._last = inputs, moments

    def _round_experts(
        self, module: Any, inputs: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor
    ) -> Rounded:
        """Each token counts by its share of the router's weight, as its error will."""
        first: dict[int, list[Matrix]] = defaultdict(list)
        last: dict[int, Matrix] = {}
        for matrix in sorted(self._held[module], key=lambda matrix: matrix.module):
            _, number, projection = matrix.expert or ("", 0, "")
            if projection in DOWN:
                last[number] = matrix
            else:
                first[number].append(matrix)
        reached = sorted(last.keys() & set(chosen.unique().tolist()))
        widest = max(matrix.columns for matrix in self._held[module])
        step = max((_CPU_BATCH if inputs.is_cpu else _DEVICE_BATCH) // widest**2, 1)

        def moments(number: int, activated: bool) -> Moments:
            tokens, slots = torch.where(chosen == number)
            x = inputs[tokens]
            if activated:
                parts = [x @ self._weights[matrix].T for matrix in first[number]]
                x = _activate(module, parts)
            return Moments(x.shape[1], x.device).add(x.float() * shares[tokens, slots, None])

        for start in range(0, len(reached), step):
            batch = reached[start : start + step]
            yield from self._round([first[n] for n in batch], [moments(n, False) for n in batch])
            yield from self._round([[last[n]] for n in batch], [moments(n, True) for n in batch])

    def _round(self, batch: Sequence[Sequence[Matrix]], moments: Sequence[Moments]) -> Rounded:
        if not all(each.hessian.diagonal().isfinite().all() for each in moments):
            raise InputError(
                f"the inputs of {batch[0][0].module} overflow; calibrate with --device cpu, "
                "or from a BF16 original"
            )
        weights = [[self._weights[matrix] for matrix in entry] for entry in batch]
        results = round_calibrated(weights, moments, self._targets[batch[0][0]])
        for entry, rounded in zip(batch, results, strict=True):
            for matrix, weight in zip(entry, rounded, strict=True):
                self._weights[matrix].copy_(weight.dequantize())
                yield matrix, weight


def _activate(experts: Any, parts: Sequence[torch.Tensor]) -> torch.Tensor:
    if len(parts) == 1:
        return experts.act_fn(parts[0])
    if hasattr(experts, "_apply_gate"):
        return experts._apply_gate(torch.cat(list(parts), dim=-1))
    return experts.act_fn(parts[0]) * parts[1]


def _device(name: str | None) -> torch.device:
    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.ones(1, device=name.lower()).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"--device {name} cannot be used ({first_line(error)[:100]}); give cpu, cuda or npu"
        ) from error
