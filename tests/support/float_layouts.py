"""Write models in the hub's FP8 and FP4 layouts, from their descriptions. Nothing of the plugin.

As in `layouts`, the decoded weights go to `layouts.decoded(folder)` for the oracle.
"""

import functools
import json
import re
import shutil

import torch

from tests.support import layouts, models

CT = "compressed-tensors"
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_ONE = torch.ones(1)


def _spread(scales, block, shape):
    wide = scales.float().repeat_interleave(block[1], 1)[:, : shape[1]]
    return wide.repeat_interleave(block[0], 0)[: shape[0]]


def _largest(matrix, block):
    short = [-size % step for size, step in zip(matrix.shape, block, strict=True)]
    whole = torch.nn.functional.pad(matrix.abs(), (0, short[1], 0, short[0]))
    return whole.unflatten(0, (-1, block[0])).amax(1).unflatten(1, (-1, block[1])).amax(2)


def fp8(matrix, block, dtype=torch.float32):
    """Return codes, scales and values. A side of `block` that is None is the whole matrix's."""
    block = [step or size for step, size in zip(block, matrix.shape, strict=True)]
    scales = (_largest(matrix, block).clamp(min=1e-8) / 448).to(dtype)
    steps = _spread(scales, block, matrix.shape)
    codes = (matrix / steps).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * steps


def _fp4(matrix, steps):
    index = ((matrix / steps).abs()[..., None] - _E2M1).abs().argmin(-1)
    nibbles = index + 8 * (matrix < 0)
    values = _E2M1[index] * torch.where(matrix < 0, -1, 1) * steps
    return (nibbles[:, 0::2] + 16 * nibbles[:, 1::2]).byte(), values


def _nvfp4(matrix):
    factor = matrix.abs().max() / (6 * 448)
    scales = (_largest(matrix, (1, 16)) / 6 / factor).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    codes, values = _fp4(matrix, _spread(scales, (1, 16), matrix.shape) * factor)
    return codes, scales, factor, values


def _block(matrix, block):
    codes, scales, values = fp8(matrix, block)
    return {"weight": codes, "weight_scale_inv": scales}, values


def _tensor(matrix, _):
    codes, scales, values = fp8(matrix, (None, None))
    return {"weight": codes, "weight_scale": scales[0, 0], "input_scale": _ONE[0].clone()}, values


def _ct_block(matrix, block):
    codes, scales, values = fp8(matrix, block, torch.bfloat16)
    return {"weight": codes, "weight_scale": scales}, values


def _ct_channel(matrix, _):
    return _ct_block(matrix, (1, None))


def _ct_tensor(matrix, _):
    codes, scales, values = fp8(matrix, (None, None), torch.bfloat16)
    return {"weight": codes, "weight_scale": scales[0], "input_scale": _ONE.bfloat16()}, values


def _ct_nvfp4(matrix, _):
    codes, scales, factor, values = _nvfp4(matrix)
    tensors = {"weight_packed": codes, "weight_scale": scales, "input_global_scale": _ONE.clone()}
    return tensors | {"weight_global_scale": 1 / factor[None]}, values


def mxfp4(matrix):
    """Return codes, exponents and values."""
    exponents = (_largest(matrix, (1, 32)) / 6).log2().ceil()
    codes, values = _fp4(matrix, _spread(exponents.exp2(), (1, 32), matrix.shape))
    return codes, (exponents + 127).byte(), values


def _ct_mxfp4(matrix, _):
    codes, exponents, values = mxfp4(matrix)
    return {"weight_packed": codes, "weight_scale": exponents}, values


def _modelopt(matrix, _):
    codes, scales, factor, values = _nvfp4(matrix)
    tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": factor}
    return tensors | {"input_scale": _ONE[0].clone()}, values


def _microscaled(matrix, _, leaf="weight_scale"):
    exponents = (_largest(matrix, (1, 32)) / 448).log2().ceil()
    steps = _spread(exponents.exp2(), (1, 32), matrix.shape)
    codes = (matrix / steps).to(torch.float8_e4m3fn)
    return {"weight": codes, leaf: (exponents + 127).byte()}, codes.float() * steps


def _modelopt_block(matrix, _):
    codes, scales, values = fp8(matrix, (128, 128))
    return {"weight": codes, "weight_scale": scales[:, None, :, None]}, values


def _modelopt_mixed(matrix, block):
    """The layers that have 192 rows or columns are those of the MLP."""
    return (_modelopt if 192 in matrix.shape else _microscaled)(matrix, block)


def _ct(stored_format, bits, weights, inputs):
    floats = {"num_bits": bits, "type": "float", "symmetric": True}
    group = {"weights": floats | weights, "input_activations": floats | inputs}
    groups = {"group_0": {"targets": ["Linear"], "format": stored_format, **group}}
    return {"quant_method": CT, "format": stored_format, "config_groups": groups}


def _kinds(block):
    by_token, static = {"strategy": "token", "dynamic": True}, {"strategy": "tensor"}
    blocks = {"strategy": "block", "block_structure": list(block)}
    by_128 = {"strategy": "group", "group_size": 128, "dynamic": True}
    nv, mx = {"strategy": "tensor_group", "group_size": 16}, {"strategy": "group", "group_size": 32}
    plain = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    modelopt = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16}
    return {
        "fp8-block": (_block, plain | {"weight_block_size": list(block)}),
        "fp8-tensor": (_tensor, plain | {"activation_scheme": "static"}),
        "ct-block": (_ct_block, _ct("float-quantized", 8, blocks, by_128)),
        "ct-channel": (_ct_channel, _ct("float-quantized", 8, {"strategy": "channel"}, by_token)),
        "ct-tensor": (_ct_tensor, _ct("float-quantized", 8, static, static)),
        "ct-nvfp4": (_ct_nvfp4, _ct("nvfp4-pack-quantized", 4, nv, nv | {"dynamic": "local"})),
        "ct-mxfp4": (_ct_mxfp4, _ct("mxfp4-pack-quantized", 4, mx, mx | {"dynamic": True})),
        "modelopt": (_modelopt, {"producer": {"name": "modelopt"}, "quantization": modelopt}),
    }


def _by_modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}


KINDS = list(_kinds((128, 128)))
OTHER_KINDS = {
    "mxfp8": (
        functools.partial(_microscaled, leaf="weight_scale_inv"),
        {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]},
    ),
    "modelopt-mxfp8": (_microscaled, _by_modelopt("MXFP8")),
    "modelopt-block": (_modelopt_block, _by_modelopt("FP8_PB_WO")),
    "modelopt-mixed": (_modelopt_mixed, _by_modelopt("MIXED_PRECISION")),
}


def save(dense, folder, kind="fp8-block", pattern=layouts.LINEARS, block=(128, 128)):
    """Quantize the modules that `pattern` matches."""
    (write, config), values = (_kinds(block) | OTHER_KINDS)[kind], {}

    def convert(tensors):
        for name in [n.removesuffix(".weight") for n in tensors if n.endswith(".weight")]:
            if re.match(pattern, name):
                stored, values[f"{name}.weight"] = write(
                    tensors.pop(f"{name}.weight").float(), block
                )
                if kind == "modelopt" and name.endswith(("k_proj", "v_proj")):
                    stored[f"{name[-6]}_scale"] = _ONE[0].clone()
                tensors |= {f"{name}.{leaf}": tensor for leaf, tensor in stored.items()}

    models.edit_tensors(shutil.copytree(dense, folder), convert)
    if kind == "modelopt":
        (folder / "hf_quant_config.json").write_text(json.dumps(config))
    else:
        models.edit_config(folder, quantization_config=config)
    twin = shutil.copytree(dense, layouts.decoded(folder))
    models.edit_tensors(twin, lambda tensors: tensors.update(values))
    return folder
