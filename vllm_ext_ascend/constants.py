"""Facts of the `fp8_int4` format that code without torch needs too."""

METHOD = "fp8_int4"
GROUP_SIZE = 16
