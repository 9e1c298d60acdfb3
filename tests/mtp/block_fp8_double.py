"""A worker with a test double for vLLM's block-FP8 kernel, which on a CPU needs AMX.

The quantization config, its method, its parameters and their loaders are the real ones.
"""

from vllm.model_executor.kernels.linear.scaled_mm.cpu import CPUFp8BlockScaledMMKernel as Kernel
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def load_model(self, **options):
        Kernel.is_supported = classmethod(lambda *_: (True, None))
        Kernel.process_weights_after_loading = lambda *_: None
        Kernel.apply_weights = _multiply
        super().load_model(**options)


def _multiply(_, layer, x, bias=None):
    assert bias is None
    rows, columns = layer.weight.shape
    scale = layer.weight_scale_inv.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return (x.float() @ (layer.weight.float() * scale[:rows, :columns]).T).to(x.dtype)
