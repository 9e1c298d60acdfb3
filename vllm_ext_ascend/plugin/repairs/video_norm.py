"""Normalize a video's pixels by the video processor's means and deviations.

Where vLLM normalizes pixels on the device, it uses the image processor's for videos too.
"""

from typing import Any

from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from vllm_ext_ascend.logs import logger

_KEYS = ("image_mean", "image_std", "rescale_factor", "do_normalize", "do_rescale")


def check_config(config: Any) -> None:
    model = config.model_config
    if not getattr(getattr(model, "multimodal_config", None), "mm_device_do_normalize", False):
        return
    image = _processor(model, "image_processor", "preprocessor_config.json")
    video = _processor(model, "video_processor", "video_preprocessor_config.json")
    if any(key in image and key in video and image[key] != video[key] for key in _KEYS):
        logger.info("Pixels are normalized on the host, since images and videos differ in how")
        model.multimodal_config.mm_device_do_normalize = False


def _processor(model: Any, name: str, file: str) -> dict[str, Any]:
    """Transformers saves it within the processor's config, and used to give it a file."""
    whole = get_hf_file_to_dict("processor_config.json", model.model, model.revision) or {}
    return whole.get(name) or get_hf_file_to_dict(file, model.model, model.revision) or {}
