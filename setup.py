import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
(VERSION,) = re.findall(r'__version__ = "(.+)"', (ROOT / "vllm_ext_ascend/__init__.py").read_text())

setup(
    name="vllm-ext-ascend",
    version=VERSION,
    description="Compressed weights, decisions and cheap draft heads for vLLM on Ascend and CUDA",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=[*find_packages(include=["vllm_ext_ascend*"]), "vllm_ext_ascend.patches"],
    package_dir={"vllm_ext_ascend": "vllm_ext_ascend", "vllm_ext_ascend.patches": "patches"},
    package_data={
        "vllm_ext_ascend": ["py.typed"],
        "": ["csrc/*", "*.diff"],
    },
    # Unpinned: the engine decides these versions, and they differ between Ascend and CUDA.
    install_requires=[
        "backports.zstd; python_version < '3.14'",
        "chardet>=7.8",
        "huggingface-hub",
        "packaging",
        "pillow",
        "psutil",
        "pyarrow",
        "pydantic",
        "safetensors>=0.8",
        "torch",
        "tqdm",
        "transformers",
        "xopen>=2",
    ],
    extras_require={
        "cuda": ["vllm>=0.30.0"],
        "npu": ["vllm>=0.30.0", "vllm-ascend>=0.30.0rc2", "torch-npu"],
    },
    entry_points={
        "console_scripts": ["vllm-ext-ascend = vllm_ext_ascend.cli:main"],
        "vllm.general_plugins": [
            "ext_ascend = vllm_ext_ascend:register",
            "jev_linear = vllm_ext_ascend:register",
        ],
        "vllm.endpoint_plugins": [
            "ext_ascend = vllm_ext_ascend.decisions.route:ChoicePlugin",
            "jev_linear = vllm_ext_ascend.decisions.route:ChoicePlugin",
        ],
    },
)
