"""Open images and videos as vLLM's server does, without vLLM."""

import io
import os
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from transformers.video_utils import VideoMetadata, load_video

from vllm_ext_ascend.errors import InputError, first_line

# How the server samples a video file.
_FPS, _MIN_FRAMES, _MAX_FRAMES = 2, 4, 768


def open_image(source: Any) -> Image.Image:
    """Turn it upright, and lay any transparent parts on white."""
    image: Image.Image
    try:
        if isinstance(source, str | os.PathLike | bytes | io.IOBase):
            image = Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)  # type: ignore[arg-type]
        else:
            image = source if isinstance(source, Image.Image) else _from_array(source)
        image = ImageOps.exif_transpose(image)
    except (OSError, TypeError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(
            f"cannot read the image ({first_line(error)}); give a file, a PIL image, or a uint8 "
            "array of (height, width, 3)"
        ) from error
    if image.mode == "RGB" or not image.has_transparency_data:
        return image.convert("RGB")
    image, white = image.convert("RGBA"), Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return white


def _from_array(source: Any) -> Image.Image:
    if (array := np.asarray(source)).dtype != np.uint8:
        raise TypeError(f"it holds {array.dtype}")
    channels_first = array.ndim == 3 and array.shape[0] in (3, 4) and array.shape[2] > 4
    return Image.fromarray(array.transpose(1, 2, 0) if channels_first else array)


def open_video(source: Any, fps: float | None) -> tuple[np.ndarray, VideoMetadata]:
    """Sample a file. Take frames as they are, `fps` to the second."""
    if isinstance(source, str | os.PathLike):
        try:
            return load_video(
                os.path.abspath(source),  # noqa: PTH100
                backend="opencv",
                sample_indices_fn=lambda metadata, **_: _sample(metadata, fps or _FPS),
            )
        except (OSError, ValueError, ZeroDivisionError) as error:
            raise InputError(f"cannot read {source} as a video; convert it to MP4") from error
    frames = [open_image(frame) for frame in source] if np.iterable(source) else []
    if len({frame.size for frame in frames}) != 1:
        raise InputError("a video must be a file, or a list of frames of one size")
    count, fps = len(frames), fps or 1
    metadata = VideoMetadata(count, fps, duration=count / fps, frames_indices=list(range(count)))
    return np.stack([np.asarray(frame) for frame in frames]), metadata


def _sample(video: VideoMetadata, fps: float) -> np.ndarray:
    total = video.total_num_frames
    count = min(max(int(total / video.fps * fps), _MIN_FRAMES), _MAX_FRAMES, total)
    return np.linspace(0, total - 1, count).round().astype(int)
