"""The double's matmuls on quantized weights, with the contracts of CANN's documents and source.

Each notes in `templates` which template CANN would pick, and the bytes that it would pass through
a workspace. Results are the documented ones: the MSD templates' own rounding of x is left out.
"""

import sys

import torch

from tests.support.npu_double import HALF, ND, NZ, nz_of, operator, require

LONGEST = 65535
# The schemas turn dtypes into numbers.
_DTYPES = {1: torch.int8, 3: torch.int32, 5: torch.float16, 6: torch.float32, 15: torch.bfloat16}


def _note(template, workspace=0):
    sys.modules["torch_npu"].templates.append((template, workspace))


def _note_format(weight):
    sys.modules["torch_npu"].formats.append(NZ if nz_of(weight) else ND)


def _unpack(words):
    """Element i of an int32 lies in its bits 4i to 4i + 3."""
    require(not words.storage_offset(), "packed int4 would be read from an eighth of its offset")
    nibbles = (words.unsqueeze(-1) >> torch.arange(0, 32, 4, device=words.device).int()) & 15
    return ((nibbles + 8) % 16 - 8).flatten(-2)


def _transposed(matrix):
    return matrix.ndim == 2 and matrix.stride() == (1, matrix.shape[0]) and matrix.numel() > 1


def _dequantized(values, scale, offset, dtype):
    """Scales and offsets have a row for each group. The weight is rounded to the dtype."""
    depth, width = values.shape
    scale = scale.reshape(-1, width) if scale.numel() > 1 else scale.reshape(1, 1)
    groups = values.float().reshape(len(scale), -1, width)
    if offset is not None:
        groups = groups + offset.reshape(scale.shape)[:, None].float()
    return (groups * scale[:, None].float()).reshape(depth, width).to(dtype).float()


def _weight_quant_template(chip, tokens, depth, width, group, int4, transposed):
    if chip == "950":
        return "reg_base" if group else "adaptive_split", 0
    grouped = int4 and group in (64, 128) and not transposed
    if grouped and tokens <= group // 8 and depth % group == width % 64 == 0:
        # Three int32 sums for each token, group and column, written and read.
        return "msd_group", 2 * 12 * tokens * depth // group * width
    per_channel = not group and (not int4 or (transposed and width >= 2 * tokens))
    if per_channel and tokens <= 64 and depth % 32 == width % 32 == 0:
        return "msd", 2 * (12 if int4 else 8) * tokens * width
    return "custom", 2 * 2 * depth * width


@operator
def npu_weight_quant_batchmatmul(
    chip, x, weight, scale, offset, quant_scale, quant_offset, bias, group, precise, weight_dtype
):
    unused = (quant_scale, quant_offset, weight_dtype)
    require(all(value is None for value in unused) and not precise, "not in the double")
    require(x.dtype in HALF and x.ndim == weight.ndim == 2, "x must be a matrix of 16-bit floats")
    require(x.numel() and weight.numel(), "no empty tensors")
    require(x.is_contiguous() or (_transposed(x) and chip != "950"), "strided x")
    require(weight.is_contiguous() or _transposed(weight), "strided weight")
    require(scale.is_contiguous() or _transposed(scale), "strided scale")
    fp8, packed = weight.dtype == torch.float8_e4m3fn, weight.dtype == torch.int32
    require(weight.dtype == torch.int8 or fp8 or (packed and chip != "310P"), "dtype of weight")
    values, transposed = weight, _transposed(weight)
    if packed:
        values = _unpack(weight.T).T if transposed else _unpack(weight)
    depth, width = values.shape
    require(x.shape[1] == depth, "x and weight must have the same K")
    require(chip == "950" or max(depth, width) <= LONGEST, "K and N must be at most 65535")
    require(scale.dtype == x.dtype, "scale must have the dtype of x")
    if offset is not None:
        require(not fp8, "no offset with float8")
        alike = (offset.shape, offset.dtype) == (scale.shape, scale.dtype)
        require(alike and offset.stride() == scale.stride(), "offset must be like scale")
    if group:
        require(group % 32 == 0 and 32 <= group < depth, "group: a multiple of 32, below K")
        require(not fp8, "no groups with float8")
        require(chip != "310P" or not transposed, "the 310P documents groups for (K, N) alone")
        require(depth % group == 0, "the double takes whole groups only")
        require(scale.shape == (depth // group, width), "shape of scale")
        alike = _transposed(scale) == transposed
        require(chip != "950" or alike, "scale must be transposed like weight")
    else:
        whole = () if fp8 else ((1,), (1, 1))
        require(scale.shape in ((width,), (1, width), *whole), "shape of scale")
    result = x.float() @ _dequantized(values, scale, offset, x.dtype)
    if bias is not None:
        allowed = {torch.float32 if x.dtype == torch.bfloat16 else x.dtype}
        if chip == "950":
            allowed = {x.dtype} if fp8 else {x.dtype, *allowed}
        require(bias.dtype in allowed, "dtype of bias")
        require(bias.shape in ((width,), (1, width)) and bias.is_contiguous(), "shape of bias")
        result += bias
    _note(*_weight_quant_template(chip, len(x), depth, width, group, packed, transposed))
    return result.to(x.dtype)


@operator
def npu_dynamic_quant(chip, x, smooth, groups, dtype, mode, _):
    plain = smooth is None and groups is None and dtype in (None, 1) and mode == "pertoken"
    require(plain, "not in the double")
    require(x.dtype in HALF and x.ndim >= 2, "x must have rows of 16-bit floats")
    return round_rows(x.float())


def round_rows(x):
    steps = x.abs().amax(-1) / 127
    return (x / steps[..., None]).nan_to_num().round().to(torch.int8), steps


@operator
def npu_rotate_quant(chip, x, rotation, alpha, dtype, axis, mode, algorithm, most, transposed):
    require(chip in ("A2", "A3"), "int8 from npu_rotate_quant is for A2 and A3")
    plain = (alpha, dtype, axis, mode, algorithm, most, transposed)
    require(plain == (None, 1, -1, "rint", 0, 0, False), "not in the double")
    require(x.dtype in HALF and x.ndim == 2, "x must be a matrix of 16-bit floats")
    block, depth = len(rotation), x.shape[1]
    square = rotation.shape == (block, block) and 16 <= block <= 1024
    require(square and rotation.dtype == x.dtype, "rotation: 16 to 1024 square, in the dtype of x")
    require(128 <= depth <= 16000, "K must be 128 to 16000")
    require(depth % block == depth % 8 == 0, "K must be a multiple of the block and of 8")
    _note("rotate", 2 * 4 * x.numel())
    rotated = (x.float().reshape(-1, block) @ rotation.float()).to(x.dtype)
    return round_rows(rotated.float().view(x.shape))


def integer_product(x, weight, scale, steps):
    require(x.dtype == weight.dtype == torch.int8, "x and weight must be int8")
    require(scale.shape == weight.shape[1:], "shape of scale")
    require((steps.dtype, steps.shape) == (torch.float32, x.shape[:1]), "per-token scale")
    return x.float() @ weight.float() * scale.float() * steps[:, None]


@operator
def npu_quant_matmul(chip, x, weight, scale, offset, steps, bias, dtype, *unused):
    require(offset is None and all(value is None for value in unused), "not in the double")
    require(x.ndim == weight.ndim == 2 and x.shape[1] == len(weight), "x and weight: the same K")
    require(weight.is_contiguous() or _transposed(weight), "strided weight")
    last = len(weight) if _transposed(weight) else weight.shape[1]
    require(max(x.shape[1], last) <= LONGEST, "last dimensions must be at most 65535")
    dtype = _DTYPES.get(dtype, torch.int8)
    require(dtype in HALF and steps is not None, "a per-token scale needs a 16-bit output_dtype")
    require(
        scale.dtype == torch.float32 or scale.dtype == dtype == torch.bfloat16, "dtype of scale"
    )
    result = integer_product(x, weight, scale, steps)
    if bias is not None:
        require(bias.dtype in (dtype, torch.float32) and bias.shape == scale.shape, "bias")
        result += bias
    _note("quant")
    _note_format(weight)
    return result.to(dtype)


def spans(groups, counted, experts, tokens):
    require(groups.dtype == torch.int64 and groups.shape == (experts,), "an int64 for each expert")
    require(experts <= 1024, "at most 1024 groups")
    ends = (
        [tokens] * experts if groups.is_meta else (groups.cumsum(0) if counted else groups).tolist()
    )
    require(ends == sorted(ends) and ends[-1] <= tokens, "group_list exceeds the tokens")
    return map(slice, [0, *ends[:-1]], ends)


@operator
def npu_quant_grouped_matmul_dequant(chip, x, weight, scale, ends, *rest):
    require(chip == "310P", "npu_quant_grouped_matmul_dequant is for the 310P")
    require(rest == (None, None, None, None, "pertoken"), "not in the double")
    require(x.dtype == torch.float16 and x.ndim == 2, "x must be a matrix of float16")
    experts, width, depth = weight.shape
    require(depth == x.shape[1] and depth % 16 == width % 16 == 0, "K and N: multiples of 16")
    require((scale.dtype, scale.shape) == (torch.float32, (experts, width)), "weight_scale")
    out = x.new_zeros((len(x), width))
    for e, span in enumerate(spans(ends, False, experts, len(x))):
        rounded, steps = round_rows(x[span].float())
        out[span] = integer_product(rounded, weight[e].T, scale[e], steps)
    return out


def _check_antiquant(chip, x, values, scale, offset, int4):
    experts, depth, width = values.shape
    require(chip != "310P", "the 310P has no grouped matmul on 16-bit inputs")
    require(x.dtype in HALF and scale.dtype == x.dtype, "antiquant_scale must have the dtype of x")
    require(offset is not None or chip == "950", "antiquant_offset is required")
    alike = offset is None or (offset.shape, offset.dtype) == (scale.shape, scale.dtype)
    require(alike and scale.is_contiguous(), "antiquant_offset must be like a contiguous scale")
    require((scale.shape[0], scale.shape[-1]) == (experts, width), "shape of antiquant_scale")
    if scale.ndim == 3:
        require(int4, "int8 takes one scale a column")
        require(depth % scale.shape[1] == 0, "the group must divide K")
        group = depth // scale.shape[1]
        require(chip != "950" or group in (32, 64, 128, 256), "the 950 takes groups of 32 to 256")
    msd = depth % 128 == width % 128 == 0 and depth <= 12288 and width >= 1024
    if chip == "950" or (msd and not int4 and len(x) <= 64 * experts):
        return "grouped msd" if chip != "950" else "grouped", 0
    return "grouped antiquant", 2 * 2 * experts * depth * width


def _w4a8(chip, x, values, scale, bias, steps, counts, dtype):
    """CANN splits x, in place, into two int4 terms that sum to x - 8. The bias makes up for the 8.

    It reads `group_list` as counts, whatever its type says.
    """
    experts, depth, width = values.shape
    require(chip != "310P", "the 310P has no W4A8")
    require(x.dtype == torch.int8 and dtype in HALF, "x must be int8, and the output 16 bits")
    require(depth <= 18432 and depth % 64 == width % 8 == 0, "K: to 18432, by 64; N: by 8")
    require((scale.dtype, scale.shape) == (torch.int64, (experts, 1, width)), "scale: (E, 1, N)")
    require(bias is not None, "W4A8 needs its bias")
    require((bias.dtype, bias.shape) == (torch.float32, (experts, width)), "dtype or shape of bias")
    require(
        steps is not None and (steps.dtype, steps.shape) == (torch.float32, x.shape[:1]), "steps"
    )
    scales = scale.contiguous().view(torch.float32)[..., 0::2]
    out = x.new_zeros((len(x), width), dtype=dtype)
    for e, span in enumerate(spans(counts, True, experts, len(x))):
        if span.start != span.stop:
            shifted = (x[span].float() - 8) @ values[e].float()
            out[span] = (shifted * scales[e] + bias[e]) * steps[span, None]
    x.fill_(-1)
    if len(x) > experts * width // 4:  # Every weight passes through the workspace as int8.
        _note("grouped w4a8 as int8", 2 * values.numel())
    else:  # x is rewritten, and both terms' sums pass through it in 16 bits.
        _note("grouped w4a8", 2 * x.numel() + 2 * 2 * 2 * len(x) * width)
    return out


def stacked(tensors, each):
    """A list has one stack of experts, or else a tensor for `each` of them."""
    if not tensors:
        return None
    require(len(tensors) <= 128 if each else len(tensors) == 1, "one stack, or 128 experts at most")
    return torch.stack(list(tensors)) if each else tensors[0]


@operator
def npu_grouped_matmul(chip, *arguments):
    lists, groups, dtype = arguments[:8], arguments[8], arguments[17]
    split, kind, list_type = arguments[12:15]
    require(len(lists[0]) == 1 and len(lists[7] or [0]) == 1, "one x, and one per_token_scale")
    (x,), steps, each = lists[0], (lists[7] or [None])[0], lists[1][0].ndim == 2
    weight, bias, scale, offset, anti_scale, anti_offset = (stacked(t, each) for t in lists[1:7])
    if x.dtype == torch.int8:
        _note_format(lists[1][0])
    require(split in (2, 3) and kind == 0 and list_type in (0, 1), "split_item or group_type")
    require(x.ndim == 2 and x.is_contiguous() and weight.ndim == 3, "x must not be transposed")
    require(offset is None, "not in the double")
    int4 = weight.dtype == torch.int32
    require(not int4 or weight.is_contiguous(), "int4 must be packed along N")
    values = _unpack(weight) if int4 else weight
    experts, depth, width = values.shape
    require(x.shape[1] == depth, "x and weight must have the same K")
    require(chip == "950" or max(depth, width) <= LONGEST, "last dimensions must be at most 65535")
    dtype = _DTYPES.get(dtype, x.dtype)
    if scale is not None and int4:
        return [_w4a8(chip, x, values, scale, bias, steps, groups, dtype)]
    if scale is not None:
        wanted = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        require(dtype in HALF and scale.dtype == wanted, "dtype of scale")
        _note("grouped quant")
    elif x.dtype == torch.int8:
        require(weight.dtype == x.dtype and dtype == torch.int32, "with no scale, int8 gives int32")
    elif anti_scale is not None:
        _note(*_check_antiquant(chip, x, values, anti_scale, anti_offset, int4))
    else:
        require(weight.dtype == x.dtype, "a quantized weight needs scales")
    if bias is not None:
        wanted = torch.float32 if x.dtype == torch.bfloat16 else x.dtype
        require((bias.dtype, bias.shape) == (wanted, (experts, width)), "dtype or shape of bias")
    out = x.new_zeros((len(x), width), dtype=dtype)
    for e, span in enumerate(spans(groups, list_type, experts, len(x))):
        if span.start == span.stop:
            continue
        if scale is not None:
            result = integer_product(x[span], values[e], scale[e], steps[span])
        elif anti_scale is not None:
            shift = None if anti_offset is None else anti_offset[e]
            result = x[span].float() @ _dequantized(values[e], anti_scale[e], shift, x.dtype)
        else:
            result = x[span].float() @ values[e].float()
        out[span] = result if bias is None else result + bias[e]
    return [out]
