"""Keep a few of a layer's inputs out of its kernel, and multiply those in 16 bits."""

import torch

from vllm_ext_ascend.kernels.base import Kernel, Matmul, Operands


class Split(Kernel):
    """It belongs to one layer, and reads the operands that `inner` has prepared."""

    name = "split"

    def __init__(self, inner: Kernel, channels: torch.Tensor, columns: torch.Tensor) -> None:
        super().__init__(inner.matmul, inner.device)
        self._inner = inner
        self._tensors = [
            tensor.to(self.device, copy=True) for tensor in self._made(channels, columns)
        ]

    @classmethod
    def takes(cls, matmul: Matmul, device: torch.device) -> bool:
        return False

    def rewrite(self, channels: torch.Tensor | None, columns: torch.Tensor | None) -> None:
        """Write them in place, where a graph reads them. With none, `inner` gets every input."""
        with torch.inference_mode():
            if channels is None or columns is None:
                for tensor, value in zip(self._tensors, (0, 1, 0), strict=True):
                    tensor.fill_(value)
                return
            for tensor, fresh in zip(self._tensors, self._made(channels, columns), strict=True):
                tensor.copy_(fresh)

    def _made(self, channels: torch.Tensor, columns: torch.Tensor) -> list[torch.Tensor]:
        others = torch.ones(self.matmul.columns, dtype=self.matmul.dtype, device="cpu")
        others[channels] = 0
        return [channels, others, columns.T.to(self.matmul.dtype).contiguous()]

    def apply(self, x: torch.Tensor, operands: Operands, bias: torch.Tensor | None) -> torch.Tensor:
        channels, others, columns = self._tensors
        out = self._inner.apply(x * others, operands, bias)
        return out.addmm_(x.index_select(1, channels), columns)
