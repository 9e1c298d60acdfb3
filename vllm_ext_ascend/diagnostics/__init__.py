"""Time kernels on the device, for `doctor` and benchmarks."""
