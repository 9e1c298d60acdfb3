"""Fitted heads beside the output layer. A request that names one gets its scores as logits.

They are written over that request's row after the model has run, so no graph holds them, and no
other row changes.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from vllm.distributed import get_pp_group

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.head import spec
from vllm_ext_ascend.head.requests import HIDDEN_STATE, named_head
from vllm_ext_ascend.logs import logger
from vllm_ext_ascend.patching import wrap


def after_loading(original: Callable[..., None], worker: Any, *args: Any, **kwargs: Any) -> None:
    original(worker, *args, **kwargs)
    config = worker.vllm_config.model_config
    if (named := spec.beside(config)) is None or not get_pp_group().is_last_rank:
        return
    runner, layers = worker.model_runner, {}
    for name, head in named.items():
        file = spec.read_for(config, head["file"])
        assert file.bias is not None
        layers[name] = tuple(t.to(runner.device, torch.float32) for t in (file.weight, file.bias))
    Heads(layers).attach(runner)
    if named:
        logger.info("Fitted heads beside the output layer: %s", ", ".join(named))


class Heads:
    def __init__(self, layers: Mapping[str, tuple[torch.Tensor, ...]]) -> None:
        self._layers = layers
        self._asked: dict[str, str] = {}  # The head of each unfinished request that names one.
        self._hidden = torch.empty(0)

    def attach(self, runner: Any) -> None:
        self._runner, self._model = runner, runner.get_model()
        # Some models apply their last norm only on the way to the logits processor.
        processors = [m for n, m in self._model.named_modules() if n.endswith("logits_processor")]
        if not processors:
            raise InputError(
                f"{type(self._model).__name__} has no output layer to put a fitted head beside; "
                "serve it without one"
            )
        for processor in processors:
            processor.register_forward_pre_hook(self._note_hidden, with_kwargs=True)
        # A request that names a fitted head gets its scores. Only the V2 runner has `sample`.
        wrap(runner, "execute_model", self._note_requests)
        if hasattr(runner, "sample"):
            wrap(runner, "sample", self._sample_v2)
        else:
            wrap(runner, "sample_tokens", self._sample_v1)

    def _note_hidden(self, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if self._asked:
            self._hidden = args[1] if len(args) > 1 else kwargs["hidden_states"]

    def _note_requests(
        self, original: Callable[..., Any], scheduler_output: Any, *args: Any, **kwargs: Any
    ) -> Any:
        for finished in scheduler_output.finished_req_ids:
            self._asked.pop(finished, None)
        for request in scheduler_output.scheduled_new_reqs:
            if (name := named_head(request.sampling_params)) is not None:
                self._asked[request.req_id] = name
        return original(scheduler_output, *args, **kwargs)

    def _sample_v1(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        runner = self._runner
        state = runner.execute_model_state
        if self._asked and state is not None and state.logits is not None:
            requests, drafts = runner.input_batch.req_ids, state.spec_decode_metadata
            counts = drafts.num_draft_tokens if drafts else [0] * len(requests)
            starts = list(itertools.accumulate((count + 1 for count in counts), initial=0))
            logits = self._overwrite(state.logits, requests, starts)
            runner.execute_model_state = state._replace(logits=logits)
        return original(*args, **kwargs)

    def _sample_v2(
        self, original: Callable[..., Any], hidden: torch.Tensor, batch: Any, *args: Any
    ) -> Any:
        if not self._asked:
            return original(hidden, batch, *args)
        compute = self._model.compute_logits

        def compute_logits(*args: Any) -> torch.Tensor:
            return self._overwrite(compute(*args), batch.req_ids, batch.cu_num_logits_np.tolist())

        self._model.compute_logits = compute_logits
        try:
            return original(hidden, batch, *args)
        finally:
            self._model.compute_logits = compute

    @torch.inference_mode()
    def _overwrite(
        self, logits: torch.Tensor, requests: Sequence[str], starts: Sequence[int]
    ) -> torch.Tensor:
        """Request i has the rows from `starts[i]`: one, and one more for each of its drafts."""
        rows: defaultdict[str, list[int]] = defaultdict(list)
        for place, request in enumerate(requests):
            if request in self._asked:
                rows[self._asked[request]] += range(starts[place], starts[place + 1])
        if rows:  # A sampler would widen them anyway, and 16 bits would blur a head's scores.
            logits = logits.float()
        for name, places in rows.items():
            index = torch.tensor(places, device=logits.device)
            scores = self._score(name, self._hidden.index_select(0, index).float())
            wide = functional.pad(scores, (0, logits.shape[1] - scores.shape[1]), value=-torch.inf)
            logits.index_copy_(0, index, wide)
        return logits

    def _score(self, name: str, hidden: torch.Tensor) -> torch.Tensor:
        if name == HIDDEN_STATE:  # The zero shows by how much the log-softmax shifts the rest.
            return functional.pad(hidden, (1, 0))
        return functional.linear(hidden, *self._layers[name])
