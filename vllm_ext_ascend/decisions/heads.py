"""The fitted heads that an engine serves, which follow a folder's files while it runs.

Workers hold each version of a head under a key of its own, for as long as a decision can use it.
A request therefore sees one version whole, on every rank.
"""

import hashlib
import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from vllm.config import VllmConfig

from vllm_ext_ascend import settings
from vllm_ext_ascend.decisions import fingerprint, reloads
from vllm_ext_ascend.decisions.engine_requests import Steps, WorkerCall, hidden_states
from vllm_ext_ascend.decisions.labels import folded
from vllm_ext_ascend.decisions.methods import ByFittedHead
from vllm_ext_ascend.decisions.questions import Refusal
from vllm_ext_ascend.decisions.startup import read_fitted
from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.head import beside, spec
from vllm_ext_ascend.head.file import MAX_CLASSES, HeadFile
from vllm_ext_ascend.logs import logger

_SUFFIX = ".safetensors"
_METADATA_BYTES = 2**24
# By engine, the keys of heads that nothing refers to any more. They outlive a `Decider`.
_unused: defaultdict[str, list[str]] = defaultdict(list)


class FittedHeads:
    def __init__(self, config: VllmConfig, tokenizer: Any) -> None:
        self._config, self._tokenizer, model = config, tokenizer, config.model_config
        asked = settings.of(model.hf_config, model.model, model.revision).heads
        self.folder = Path(asked) if isinstance(asked, str) else None
        self._files = asked if isinstance(asked, dict) else {}
        self.report: Callable[[str], None] = lambda _: None  # Is told what became of each file.
        self.sizes: dict[str | None, int] = {}  # By key.
        # These two are replaced and never changed, since other threads read them.
        self.served: dict[str, ByFittedHead] = {}
        self.refused: dict[str, str] = {}  # Why the file that now has this name is not served.
        self._seen: dict[str, object] = {}
        self._folder_error = ""
        self._probed: dict[tuple[str, str], torch.Tensor] = {}  # By weights and probes.
        self.compact: ByFittedHead | None = None  # One that has taken the output layer's place.
        if (compact := spec.resolved(model)) and compact["classes"] and compact["file"]:
            self.compact, _ = self._read(None, Path(compact["file"]))
            self.sizes[None] = len(self.compact.classes)

    def find(self, name: str) -> ByFittedHead | None:
        """Refuse a name that was meant for a fitted head, rather than answer by another method."""
        served, refused = self.served, self.refused
        if name in served:
            return served[name]
        if name in refused:
            raise Refusal(f"the fitted head {name!r} is not served: {refused[name]}", "questions")
        wanted = folded(name)
        for known in (*served, *refused):
            if folded(known) == wanted:
                raise Refusal(
                    f"{name[:80]!r} differs from the fitted head {known!r} only in case or "
                    "spacing; spell it so, or choose another name",
                    "questions",
                )
        return None

    def start(self) -> Steps[None]:
        """A bad file stops the start only if a setting names it."""
        yield from self.check(filter(None, [self.compact]))
        for name, path in self._files.items():
            yield from self._serve(name, path)
        yield from self.refresh()

    def refresh(self) -> Steps[None]:
        """Take up the folder's new, changed and removed files."""
        if self.folder and (files := self._list(self.folder)) is not None:
            for name in self._seen.keys() - files.keys():
                self.served, self.refused = (_without(d, name) for d in (self.served, self.refused))
                del self._seen[name]
                logger.info("The fitted head %r is removed", name)
                self.report("removed")
            for name, path in files.items():
                # A file that did not fit the old weights may fit the new ones.
                if self._seen.get(name) != (stamp := (_stamp(path), reloads.last_reload())):
                    self._seen[name] = stamp
                    yield from self._try_to_serve(name, path)
        unused = _unused[self._config.instance_id]
        if keys := [unused.pop() for _ in range(len(unused))]:
            yield WorkerCall(beside.DROP, (keys,))
            for key in keys:
                self.sizes.pop(key, None)

    def check(self, heads: Iterable[ByFittedHead]) -> Steps[None]:
        """Refuse a head that was fitted on other weights than the engine now has."""
        version = reloads.weights_version(self._config)
        for head in heads:
            if (expected := head.fingerprint) is None or head.checked_on == version:
                continue
            longest = max(map(len, expected.probes))
            if longest >= self._config.model_config.max_model_len:
                raise InputError(
                    f"checking {head.path} needs --max-model-len {longest + 1} or more"
                )
            key = version, repr(expected.probes)
            if (states := self._probed.get(key)) is None:
                states = yield from hidden_states(expected.probes, expected.states.shape[1])
                kept = {old: each for old, each in self._probed.items() if old[0] == version}
                self._probed = kept | {key: states}
            fingerprint.check(head.path, expected, states)
            head.checked_on = version

    def _list(self, folder: Path) -> dict[str, Path] | None:
        try:
            paths = [path for path in sorted(folder.iterdir()) if path.suffix.lower() == _SUFFIX]
        except OSError as error:  # A volume that is away has not removed its files.
            if self._folder_error != str(error):
                logger.error("The fitted heads stay as they are: %s", error)
                self.report("refused")
            self._folder_error = str(error)
            return None
        self._folder_error = ""
        return {path.stem: path for path in paths if not path.name.startswith(".")}

    def _try_to_serve(self, name: str, path: Path) -> Steps[None]:
        try:
            yield from self._serve(name, path)
        except (InputError, OSError) as error:
            self.refused = self.refused | {name: str(error)}
            outcome = "stays as it was" if name in self.served else "is not served"
            logger.error("The fitted head %r %s: %s", name, outcome, error)
            self.report("refused")

    def _serve(self, name: str, path: Path) -> Steps[None]:
        head, file = self._read(name, path)
        yield from self.check([head])
        if name not in self.served or self.served[name].digest != head.digest:
            assert head.key is not None and file.bias is not None
            weakref.finalize(head, _unused[self._config.instance_id].append, head.key)
            rows = safetensors.torch.save({"weight": file.weight, "bias": file.bias})
            yield WorkerCall(beside.ADD, (head.key, rows))
            self.sizes[head.key] = len(head.classes)
            self.served = self.served | {name: head}
            logger.info("The fitted head %r is served, with the hash %s", name, head.digest)
            self.report("served")
        self.refused = _without(self.refused, name)

    def _read(self, name: str | None, path: Path) -> tuple[ByFittedHead, HeadFile]:
        """Read a private copy, so that the hash, rows and metadata are of one version."""
        model = self._config.model_config
        most = MAX_CLASSES * (spec.width_of(model) + 3) * 4 + _METADATA_BYTES
        if not path.is_file() or path.stat().st_size > most:
            raise InputError(f"{path} is not a file of a fitted head's size; move it elsewhere")
        with path.open("rb") as opened:
            before, content = os.fstat(opened.fileno()), opened.read()
            if os.fstat(opened.fileno()).st_mtime_ns != before.st_mtime_ns:
                raise InputError(f"{path} changed as it was read; write it apart, and rename it")
        with tempfile.NamedTemporaryFile(suffix=_SUFFIX) as copy:
            Path(copy.name).write_bytes(content)
            try:
                file = read_fitted(model, Path(copy.name))
            except InputError as error:
                raise InputError(str(error).replace(copy.name, str(path))) from error
        digest = hashlib.sha256(content).hexdigest()
        return ByFittedHead(self._tokenizer, str(path), file, digest, name), file


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _without(named: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in named.items() if key != name}
