"""Which chip this is."""

_SOC_VERSIONS = {
    "310P": range(200, 206),
    "A2": range(220, 226),
    "A3": range(250, 257),
    "950": range(260, 261),
}


def chip() -> str:
    import torch_npu

    version = torch_npu.npu.get_soc_version()
    for name, versions in _SOC_VERSIONS.items():
        if version in versions:
            return name
    raise RuntimeError(f"SoC version {version} is none of {', '.join(_SOC_VERSIONS)}")
