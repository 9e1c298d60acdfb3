"""A model that reads a quantized layer's `weight` past its method stops, and names the layer."""

import pytest
import torch
from torch.nn import functional

from tests.layers.test_int8_setting import INT8
from tests.support.engine import configured, in_process
from vllm_ext_ascend.errors import InputError

X = torch.ones(2, 128, dtype=torch.float16)
READS = {
    "a product": lambda weight: functional.linear(X, weight),
    "a cast first": lambda weight: X @ weight.data.to(X.dtype).T,
    "a view": lambda weight: weight.view(4, 32, 128),
    "a join": lambda weight: X @ torch.cat([weight, weight]).float(),
    "an operator's argument": lambda weight: torch.ops.aten.mm(X, weight.detach()),
    "a copy": lambda weight: torch.empty(128, 128).copy_(weight),
    "a row": lambda weight: weight[3],
}


def refused_reads(folder):
    from vllm.model_executor.model_loader import get_model

    with configured(folder, dtype="float16", **INT8) as config:
        layer = get_model(vllm_config=config).model.layers[1].self_attn.o_proj
        for read in READS.values():
            with pytest.raises(InputError, match=r"weight of model.layers.1.self_attn.o_proj past"):
                read(layer.weight)
        result = layer.quant_method.apply(layer, X)
        return result.shape, layer.weight.device.type, hasattr(layer, "weight_scale")


@pytest.mark.parametrize("on", ["cpu", "A2"])
def test_no_read_gets_the_codes(tiny, on):
    assert in_process(refused_reads, tiny("llama"), on=on) == ((2, 128), "cpu", False)
