"""Stand-ins for the kernels that vllm-ascend itself calls. The plugin's are in `npu_double`."""
