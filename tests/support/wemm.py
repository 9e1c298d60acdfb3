"""A small WeMM in the published layout, inputs for it, and the vectors that they must give."""

import numpy as np
import torch
import transformers
from PIL import ExifTags, Image
from tokenizers import processors

from tests.support import models, oracle
from tests.support.tokenizer import tiny_tokenizer

IMAGE_TAG = "<|vision_start|><|image_pad|><|vision_end|>"
VIDEO_TAG = "<|vision_start|><|video_pad|><|vision_end|>"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}"
    "{% set parts = [{'type': 'text', 'text': m.content}] if m.content is string else m.content %}"
    "{% if not (parts and parts[0].type == 'image') %}{{ '\\n' }}{% endif %}"
    "{% for part in m.content if m.content is not string %}"
    "{% if part.type == 'image' %}" + IMAGE_TAG + "{% elif part.type == 'video' %}" + VIDEO_TAG
    + "{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{{ m.content if m.content is string }}<|im_end|>{% endfor %}<embedding>"
)  # fmt: skip
_random = np.random.default_rng(0)
IMAGE = Image.fromarray(_random.integers(0, 256, (2, 3, 3), dtype=np.uint8)).resize((96, 64))
VIDEO = _random.integers(0, 256, (4, 2, 2, 3), dtype=np.uint8).repeat(32, 1).repeat(32, 2)
VIDEO_METADATA = {
    "total_num_frames": 4,
    "fps": 2.0,
    "duration": 2.0,
    "frames_indices": [0, 1, 2, 3],
}
# What follows "user" in the model's input, and the media that goes with it.
CASES = {
    "text": ("\nA red square on white.", {}),
    "long text": ("\n" + "Many words make a long text. " * 4, {}),
    "image": (IMAGE_TAG, {"image": IMAGE}),
    "image, text": (f"{IMAGE_TAG}What is this?", {"image": IMAGE}),
    "video": (f"\n{VIDEO_TAG}", {"video": VIDEO}),
    "all": (f"\nCompare {IMAGE_TAG} with {VIDEO_TAG}.", {"image": IMAGE, "video": VIDEO}),
}


def save_dense(folder, **options):
    models.qwen3_5(folder, **options)
    save_side_files(folder)


def save_side_files(folder):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<embedding>"]})
    appended = [("<embedding>", tokenizer.convert_tokens_to_ids("<embedding>"))]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="$A <embedding>", special_tokens=appended
    )
    models.save_processor(folder, tokenizer)
    (folder / "embedding_chat_template.jinja").write_text(TEMPLATE)
    (folder / "modeling_wemm_embedding.py").write_text("raise SystemExit('remote code ran')")
    models.edit_config(folder, auto_map={"AutoModel": "modeling_wemm_embedding.WeMMEmbedding"})


def save_published(dense, folder):
    from vllm_ext_ascend.quantizer.convert import quantize

    quantize(str(dense), folder)
    models.edit_config(folder, quantization_config=None)


def save_media(folder):
    """Return files that a careless reader gets wrong: rotated, transparent, or long."""
    import cv2

    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    IMAGE.save(folder / "rotated.jpeg", exif=exif)
    clear = IMAGE.convert("RGBA")
    clear.putalpha(Image.linear_gradient("L").resize(IMAGE.size))
    clear.save(folder / "clear.png")
    IMAGE.quantize(3).save(folder / "palette.png", transparency=0)
    writer = cv2.VideoWriter(
        str(folder / "clip.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 10, (64, 64)
    )
    for frame in range(33):
        writer.write(np.roll(VIDEO[frame % 4], frame, 1))
    writer.release()
    return [folder / name for name in ("rotated.jpeg", "clear.png", "palette.png", "clip.mp4")]


def process(folder, cases, system=None, **options):
    """Return the processor's batch. Its tokenizer appends `<embedding>`."""
    media = {kind: [m[kind] for _, m in cases if kind in m] for kind in ("image", "video")}
    if media["video"]:
        options |= {"video_metadata": [VIDEO_METADATA] * len(media["video"])}
    lead = f"<|im_start|>system\n{system}<|im_end|>" if system else ""
    return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)(
        text=[f"{lead}<|im_start|>user{text}<|im_end|>" for text, _ in cases],
        images=media["image"] or None,
        videos=media["video"] or None,
        do_sample_frames=False,
        return_tensors="pt",
        **options,
    )


@torch.no_grad()
def expected_vectors(folder, cases, system=None):
    """One case at a time, in float32, on the decoded weights."""
    backbone = oracle.transformers_model(folder).model
    last = torch.stack([backbone(**process(folder, [case], system))[0][0, -1] for case in cases])
    return last / last.norm(dim=1, keepdim=True)


def assert_close(vectors, expected, cosine=0.998):
    vectors = torch.as_tensor(vectors)
    assert vectors.shape == expected.shape
    torch.testing.assert_close(vectors.norm(dim=-1), torch.ones(len(vectors)), atol=1e-3, rtol=0)
    assert torch.cosine_similarity(vectors, expected).min() >= cosine
