import json
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support import models, wemm


@pytest.fixture
def planned(cli):
    """Return the plugin list and the options that `serve` would give to vLLM."""

    def plan(model, *options):
        variable, *command = shlex.split(cli("serve", model, "--dry-run", *options))
        assert command[:3] == ["vllm", "serve", str(model)]
        return variable.removeprefix("VLLM_PLUGINS=").split(","), command[3:]

    return plan


def test_choice_joins_the_users_overrides(planned, tiny):
    given = ["--port", "9", "--hf-overrides", '{"head_dtype": "float32"}', "-tp", "2", "--choice"]
    _, (*options, overrides) = planned(tiny("llama", quantized=True), *given)
    assert options == ["--port", "9", "-tp", "2", "--hf-overrides"]
    assert json.loads(overrides) == {"head_dtype": "float32", "ext_ascend": {"labels": True}}


def test_choice_keeps_the_models_own_labels(planned, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    models.edit_config(folder, ext_ascend={"labels": ["yes", "no"]})
    assert planned(folder, "--choice")[1] == []


def test_other_plugins_stay_in_the_list(planned, tiny, tmp_path, monkeypatch):
    record = tmp_path / "vendor_double-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: vendor-double\nVersion: 1\n")
    groups = {"platform": "ascend", "general": "ascend_model", "endpoint": "unasked_route"}
    (record / "entry_points.txt").write_text(
        "".join(f"[vllm.{group}_plugins]\n{name} = vendor:f\n" for group, name in groups.items())
    )
    monkeypatch.syspath_prepend(tmp_path)
    plugins, _ = planned(tiny("llama"))
    assert {"ascend", "ascend_model", "ext_ascend"} <= set(plugins)
    assert "unasked_route" not in plugins
    monkeypatch.setenv("VLLM_PLUGINS", "ascend")
    assert planned(tiny("llama"))[0] == ["ascend", "ext_ascend"]


def test_wemm_is_detected_and_stock_qwen3_5_left_alone(planned, tiny, tmp_path):
    wemm.save_dense(tmp_path / "dense")
    wemm.save_published(tmp_path / "dense", tmp_path / "published")
    pooling = ["--runner", "pooling"]
    assert planned(tmp_path / "published")[1] == ["--quantization", "fp8_int4", *pooling]
    asked = ["--hf-overrides", '{"architectures": ["WeMMEmbedding"]}']
    assert planned(tmp_path / "dense")[1] == [*pooling, *asked]
    assert planned(tiny("qwen3_5"))[1] == []


def test_keys_are_not_printed(planned, tiny):
    _, options = planned(tiny("llama"), "--api-key", "a", "b", "--port", "9", "--hf-token=c")
    assert options == ["--api-key", "***", "***", "--port", "9", "--hf-token=***"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ('{"ext_ascend": {"label": true}}', "unknown key 'label'"),
        ('{"ext_ascend": {"labels": "yes"}}', "ext_ascend.labels must be true or a list"),
        ('{"ext_ascend": {"labels": []}}', "ext_ascend.labels must be true or a list"),
        ('{"ext_ascend": {"head": "nowhere"}}', "names nowhere, which is not a file"),
        ('{"ext_ascend": {"head": "config.json", "labels": ["a"]}}', "drop one"),
        ('{"ext_ascend": true}', "ext_ascend must be an object"),
        ("{ext_ascend}", "not valid JSON"),
    ],
)
def test_bad_settings(cli, tiny, overrides, message):
    options = ["--dry-run", "--hf-overrides", overrides]
    assert message in cli("serve", tiny("llama"), *options, fails=True)


def test_a_truncated_checkpoint_stops_before_vllm(cli, tiny, tmp_path):
    folder = shutil.copytree(tiny("untied_llama", quantized=True), tmp_path / "model")
    shard = folder / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    assert f"{shard} is truncated" in cli("serve", folder, "--dry-run", fails=True)


def test_a_mistyped_folder(cli, tmp_path):
    assert "is not a folder" in cli("serve", tmp_path / "nowhere", "--dry-run", fails=True)


def test_vllm_options_before_the_model_are_refused(cli, tiny, capsys):
    with pytest.raises(SystemExit):
        cli("serve", "--dry-run", "--port", "9", tiny("llama"))
    assert "put MODEL before --port" in capsys.readouterr().err


def test_help_imports_no_torch():
    code = "import sys; sys.modules['torch'] = None; from vllm_ext_ascend.cli import main; main()"
    assert "quantize" in subprocess.check_output([sys.executable, "-c", code, "-h"], text=True)
