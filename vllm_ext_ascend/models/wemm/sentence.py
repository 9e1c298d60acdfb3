"""WeMM as a module of Sentence Transformers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sentence_transformers.base.modules import InputModule

from vllm_ext_ascend.files import hub
from vllm_ext_ascend.models.wemm.standalone import WeMMEmbedding


class WeMMModule(InputModule):
    """The whole model: it needs no pooling or normalizing module after it."""

    def __init__(self, model: WeMMEmbedding) -> None:
        super().__init__()
        self.model, self.tokenizer = model, model.inputs.tokenizer
        self.max_seq_length = model.inputs.max_tokens

    @classmethod
    def load(  # type: ignore[override]
        cls,
        model_name_or_path: str,
        subfolder: str = "",
        revision: str | None = None,
        model_kwargs: dict[str, Any] | None = None,
        **_: Any,
    ) -> "WeMMModule":
        """`model_kwargs` go to `WeMMEmbedding.from_pretrained`."""
        source = str(model_name_or_path)
        if subfolder:
            source = str(hub.locate(source, revision, [f"{subfolder}/*"]) / subfolder)
        return cls(WeMMEmbedding.from_pretrained(source, revision=revision, **(model_kwargs or {})))

    @property
    def modalities(self) -> list[Any]:
        mixed = [("image", "text"), ("text", "video"), ("image", "video")]
        # Without the last, the library refuses a batch of several kinds.
        return ["text", "image", "video", *mixed, ("image", "text", "video"), "message"]

    def preprocess(
        self, inputs: Sequence[Any], prompt: str | None = None, **_: Any
    ) -> dict[str, Any]:
        """A prompt is the server's instruction. Long texts are cut, as is this library's way."""
        builder = self.model.inputs
        checked = [
            builder.check(given, f"{given!r:.60}", prompt, self.max_seq_length) for given in inputs
        ]
        return builder.collate(checked)

    def forward(self, features: dict[str, Any], **_: Any) -> dict[str, Any]:
        return {**features, "sentence_embedding": self.model.embedding(**features)}

    def get_embedding_dimension(self) -> int:
        return self.model.config.text_config.hidden_size

    def save(self, output_path: str, *_: Any, **__: Any) -> None:
        self.model.save_pretrained(output_path)
        self.model.inputs.save(Path(output_path))
