"""AWQ's GEMM layout: unsigned codes and zero points, packed along the rows in an odd order."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from vllm_ext_ascend.errors import InputError
from vllm_ext_ascend.files.shards import FLOATS, Header
from vllm_ext_ascend.weights.layout import (
    REQUANTIZE,
    Headers,
    Layout,
    Role,
    StoredModule,
    check_scheme,
    expected_integers,
    fitted_scheme,
    is_listed,
    need,
)

if TYPE_CHECKING:
    import torch

_LEAVES = {"qweight": Role.CODES, "scales": Role.SCALES, "qzeros": Role.ZEROS}


def is_activation_scale(name: str) -> bool:
    """AutoAWQ divides the activation of an MLP with no gate by these, as in Falcon and BLOOM."""
    return name.endswith((".act.scales", ".gelu_impl.scales"))


class Awq(Layout):
    method = "awq"
    stock_names = ("awq", "auto_awq", "awq_marlin")
    output_dim = 1

    def __init__(self, config: Mapping[str, Any]) -> None:
        bits = config.get("bits", config.get("w_bit", 4))
        group = config.get("group_size", config.get("q_group_size", 128))
        self._group = None if group == -1 else group
        self._dense = config.get("modules_to_not_convert")
        check_scheme("quantization_config", bits, self._group)
        version = str(config.get("version") or config.get("format") or "gemm").lower()
        if (bits, version) != (4, "gemm"):
            raise InputError(
                f"quantization_config has {bits} bits in AWQ's {version} layout, but only 4 bits "
                f"in gemm are read; {REQUANTIZE}"
            )

    def marks_module(self, leaf: str, header: Header) -> bool:
        return leaf in ("qweight", "qzeros")

    def read_module(self, name: str, headers: Headers) -> StoredModule:
        columns, words = need(headers, f"{name}.qweight", ["I32"]).shape
        rows, groups = 8 * words, -(-columns // (self._group or columns))
        why = f"a matrix of {rows} × {columns} in groups of {self._group or columns}"
        scales = need(headers, f"{name}.scales", FLOATS, (groups, rows), why=why)
        scheme = fitted_scheme(name, 4, self._group, True, columns)
        need(headers, f"{name}.qzeros", ["I32"], (groups, words), why=why)
        bias = f"{name}.bias" in headers
        return StoredModule(name, scheme, rows, columns, scales.dtype, bias, _LEAVES, self._group)

    def expect(self, name: str, rows: int, columns: int) -> StoredModule | None:
        dense = is_listed(name, self._dense)
        return None if dense else expected_integers(name, rows, columns, 4, self._group, True)

    def decode(self, module: StoredModule, leaf: str, tensor: "torch.Tensor") -> "torch.Tensor":
        import torch

        from vllm_ext_ascend.weights.packing import codes_of_words, unpack_nibbles

        if leaf == "scales":
            return tensor.T
        # Nibbles 0 to 7 of a word hold rows 0, 2, 4, 6, 1, 3, 5 and 7.
        codes = codes_of_words(tensor, 4)
        if leaf == "qzeros":
            return unpack_nibbles(codes).unflatten(1, (-1, 2, 4)).mT.flatten(1).T
        even, odd = codes[0::2], codes[1::2]
        pairs = torch.stack(((even & 0x0F) | (odd << 4), (even >> 4) | (odd & 0xF0)), dim=-1)
        return pairs.view(len(pairs), -1, 2, 4).permute(1, 3, 2, 0).reshape(-1, len(pairs))
