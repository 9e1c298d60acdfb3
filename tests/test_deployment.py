"""The images' entry point, the compose file, and the launch lines of the docs."""

import json
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from vllm_ext_ascend import cli
from vllm_ext_ascend.cli import _versions

ROOT = Path(__file__).parents[1]
COMPOSE = shutil.which("docker-compose")
BILLIONS_OF_PARAMETERS = {"Qwen3-Next-80B": 81, "Qwen3.8-Flash-Next": 177, "LongCat-Flash": 560}


def with_cann(root, **env):
    report = ["sh", "-c", 'echo "$LD_PRELOAD|$LD_LIBRARY_PATH|$STEPS"']
    env = {"PATH": os.defpath, "WITH_CANN_ROOT": str(root), **env}
    result = subprocess.run([ROOT / "docker/with-cann.sh", *report], env=env, capture_output=True)
    return result.stdout.decode().strip().split("|")


def put(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize("folder", [f"lib/{platform.machine()}-linux-gnu", "lib64"])
def test_entry_point_gives_the_environment_of_the_images_shell(tmp_path, folder):
    assert with_cann(tmp_path) == ["", "/usr/local/lib", ""]
    jemalloc = put(tmp_path / "usr" / folder / "libjemalloc.so.2")
    put(tmp_path / "usr/local/Ascend/ascend-toolkit/set_env.sh", "export LD_LIBRARY_PATH=/cann")
    put(tmp_path / "usr/local/Ascend/nnal/atb/set_env.sh", "export STEPS=atb$#")
    put(tmp_path / "usr/local/bin/entrypoint.sh", '#!/bin/sh\nSTEPS=$STEPS,daemons exec "$@"')
    expected = [jemalloc, "/cann:/usr/local/lib", "atb0"]
    assert with_cann(tmp_path, SOC_VERSION="ascend910b1") == expected
    _, libraries, steps = with_cann(tmp_path, SOC_VERSION="ascend310p1")
    assert re.fullmatch("/usr/local/Ascend/driver/lib64:.*sand_box:/cann:/usr/local/lib", libraries)
    assert steps == "atb0,daemons"


@pytest.mark.skipif(not COMPOSE, reason="docker-compose is not installed")
@pytest.mark.parametrize(
    ("chip", "cards", "npus"),
    [
        ("a2", "", 1),
        ("a2", "8", 8),
        ("a3", "", 2),
        ("a3", "8", 16),
        ("310p", "3", 3),
        ("950", "2", 2),
    ],
)
def test_compose_maps_every_card(chip, cards, npus):
    command = [COMPOSE, "-f", "docker/compose.yaml", "--profile", "npu", "config", "--format=json"]
    env = os.environ | {"CHIP": chip, "CARDS": cards}
    service = json.loads(subprocess.check_output(command, cwd=ROOT, env=env))["services"]["npu"]
    mapped = re.findall(r"/dev/davinci(\d+)", json.dumps(service["devices"]))
    assert set(map(int, mapped)) == set(range(npus))
    others = set(re.findall(r"/dev/(devmm_svm|ummu|uburma)", json.dumps(service["devices"])))
    assert others == ({"ummu", "uburma"} if chip == "950" else {"devmm_svm"})
    if chip == "950":
        assert (service["network_mode"], service["command"][-1]) == ("host", "127.0.0.1")
        assert '"/usr/local/Ascend/driver"' in json.dumps(service["volumes"])
    else:
        assert service["ports"][0]["host_ip"] == "127.0.0.1"


def test_compose_passes_on_the_choice_of_hub():
    server = yaml.safe_load((ROOT / "docker/hosts.yaml").read_text())["services"]["server"]
    assert {"HF_ENDPOINT", "HF_HUB_OFFLINE", "VLLM_USE_MODELSCOPE"} <= set(server["environment"])
    assert any(volume.endswith(":/root/.cache/modelscope") for volume in server["volumes"])


def test_the_manifests_probes_and_cards_suit_its_server():
    _, deployment, service = yaml.safe_load_all((ROOT / "docker/kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]
    (server,) = pod["spec"]["containers"]
    assert service["spec"]["selector"] == pod["metadata"]["labels"]
    assert server["ports"] == [{"name": "http", "containerPort": 8000}]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert server[probe]["httpGet"] == {"path": "/health", "port": "http"}
    (cards,) = server["resources"]["limits"].values()
    assert cli.parse(server["args"]).vllm_options == ["--tensor-parallel-size", str(cards)]


def test_the_npu_images_release_is_documented_and_accepted():
    (tag,) = re.findall(r"ARG TAG=v(\S+)", (ROOT / "docker/Dockerfile.npu").read_text())
    assert f"vllm-ascend:v{tag}`" in (ROOT / "docs/deployment.md").read_text()
    others = {"vllm": "0.30.0+empty", "torch": "2.10.0+cpu", "torch-npu": "2.10.0.post7"}
    assert not list(_versions.misfits(others | {"vllm-ascend": tag}, "npu"))


def test_launch_lines_leave_room_on_a_card_of_64_gb():
    pages = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    lines = re.findall(r" serve (\S+)(.*)", pages.replace("\\\n", ""))
    checked = set()
    for model, options in lines:
        for name, billions in BILLIONS_OF_PARAMETERS.items():
            if name in model:
                ranks = re.search(r"--tensor-parallel-size (\d+)", options)
                assert 2 * billions / int(ranks[1] if ranks else 1) < 0.75 * 64, model
                checked.add(name)
    assert checked == set(BILLIONS_OF_PARAMETERS)
