"""Each feature through vllm-ascend's engine on the double, and on a real device if there is one."""

import pytest
import transformers

from tests.mtp.conftest import checkpoint, copy_of  # noqa: F401
from tests.support import models
from tests.wemm.conftest import dense, expected, published  # noqa: F401
from vllm_ext_ascend.cli import main


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """Tied, with biases, in fp8_int4. Heads of 128 suit the attention kernels of every device."""
    root = tmp_path_factory.mktemp("llama")
    changes = {"head_dim": 128, "attention_bias": True, "mlp_bias": True}
    config = transformers.LlamaConfig(**models.SMALL | changes, tie_word_embeddings=True)
    models.save(transformers.LlamaForCausalLM, config, root / "dense")
    main(
        [
            "quantize",
            str(root / "dense"),
            "-o",
            str(root / "model"),
            "--scheme",
            "fp8_int4",
            "--no-calibrate",
        ]
    )
    return root / "model"
