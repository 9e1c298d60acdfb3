"""Unpack into FOLDER what the tests read of the packages in PINS. None is installed."""

import compileall
import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

SCHEMAS = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
COMPILER = "torch_npu/dynamo/npugraph_ex/"
# pip cannot download a source package without building it, and vllm-ascend's build needs CANN.
UNEARTH = "unearth==0.19.0"
# Every machine takes the same wheel, so that one hash holds. Only its Python is used.
WHEEL = ("--python-version", "3.11", "--abis", "cp311", "--platforms", "manylinux_2_28_x86_64")
PIP = (sys.executable, "-m", "pip")


def index_option() -> list[str]:
    """Use the mirror that pip is set to, if any."""
    setting = subprocess.run([*PIP, "config", "get", "global.index-url"], capture_output=True)
    index = os.environ.get("PIP_INDEX_URL") or setting.stdout.decode().strip()
    return ["--index-url", index] if index else []


def download(pin: str, tools: Path) -> Path:
    arguments, _, digest = pin.partition(" --hash=sha256:")
    folder = tools.parent / digest
    folder.mkdir()
    command = [sys.executable, "-m", "unearth", *index_option(), *WHEEL, "-d", str(folder)]
    environment = os.environ | {"PYTHONPATH": str(tools)}
    command += arguments.split()
    subprocess.run(command, check=True, env=environment, stdout=subprocess.DEVNULL)
    (archive,) = folder.iterdir()
    if hashlib.sha256(archive.read_bytes()).hexdigest() != digest:
        sys.exit(f"error: {archive.name} does not have its pinned hash; check the index")
    return archive


def unpack(archive: Path, folder: Path) -> None:
    if archive.suffix == ".whl":
        with zipfile.ZipFile(archive) as wheel:
            (folder / "torch_npu.yaml").write_bytes(wheel.read(SCHEMAS))
            for name in wheel.namelist():
                if name.startswith(COMPILER) and name.endswith(".py"):
                    path = folder / "compiler/npugraph_ex" / name.removeprefix(COMPILER)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(wheel.read(name))
        return
    package = archive.name.partition("-")[0]
    with tarfile.open(archive) as source:
        for member in source:
            name = member.name.partition("/")[2]
            wanted = name.startswith((f"{package}/", f"{package}.egg-info/"))
            if wanted and (content := source.extractfile(member)):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content.read())


def main() -> None:
    pins, folder = map(Path, sys.argv[1:])
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        tools = Path(scratch) / "tools"
        install = ("install", "--quiet", "--no-warn-conflicts", "--target", str(tools), UNEARTH)
        subprocess.run([*PIP, *install], check=True)
        for pin in pins.read_text().splitlines():
            if not pin.startswith("#"):
                unpack(download(pin, tools), folder)
    compileall.compile_dir(folder / "vllm_ascend", quiet=2)


if __name__ == "__main__":
    main()
