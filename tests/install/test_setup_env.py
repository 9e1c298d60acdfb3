"""`make setup` beside a device's vLLM. The CPU route is what runs these tests."""

import subprocess
import venv


def test_an_installed_engine_is_used_and_left_alone(tmp_path, clone):
    host = tmp_path / "host"
    venv.create(host, symlinks=True)
    (packages,) = host.glob("lib/python*/site-packages")
    engine = {"vllm": "0.30.0+empty", "torch": "2.10.0", "transformers": "5.14.1"}
    for name, version in engine.items():
        record = packages / f"{name}-{version}.dist-info"
        record.mkdir()
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        (record / "METADATA").write_text(metadata)
    (packages / "vllm.py").write_text('"""A test double of a device build."""')
    before = sorted(packages.iterdir())
    subprocess.run([host / "bin/python", "scripts/setup_env.py", ".venv"], cwd=clone, check=True)
    assert sorted(packages.iterdir()) == before
    code = "import importlib.util as u, vllm, xopen; print(vllm.__file__, u.find_spec('torch'))"
    found = subprocess.check_output([clone / ".venv/bin/python", "-c", code], text=True)
    assert found.split() == [str(packages / "vllm.py"), "None"]
    for tool in ("pytest", "vllm-ext-ascend"):
        assert (clone / ".venv/bin" / tool).exists()
