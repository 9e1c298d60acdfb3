import json
import shlex
import shutil
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch

from tests.support import float_layouts, layouts, models, wemm
from tests.support.layouts import Spec
from vllm_ext_ascend.cli import _detect
from vllm_ext_ascend.files.shards import Checkpoint
from vllm_ext_ascend.planning.chips import Device

CT = "compressed-tensors"
OURS = ["--quantization", "ext_ascend"]
DEVICES = {
    "avx2": Device("cpu", exact_int8=False),
    "avx512": Device("cpu", avx512=True),
    "amx": Device("cpu", avx512=True, int8_experts=True),
    "cuda": Device("cuda"),
    "humming": Device("cuda", humming=True),
    "npu": Device("npu"),
}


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


@pytest.mark.parametrize("form", ["dots", "file", "abbreviation"])
def test_vllm_reads_the_users_overrides_and_ours_in_any_spelling(planned, tiny, tmp_path, form):
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    theirs = {"head_dtype": "float32", "ext_ascend": {"weights": "int8"}}
    (tmp_path / "serve.yaml").write_text(f"hf_overrides: {json.dumps(theirs)}\n")
    given = {
        "dots": ["--hf_overrides.head_dtype=float32", "--hf-overrides.ext_ascend.weights", "int8"],
        "file": ["--config", str(tmp_path / "serve.yaml")],
        "abbreviation": ["--hf-over", json.dumps(theirs)],
    }[form]
    _, options = planned(tiny("llama"), "--choice", *given)
    parser = FlexibleArgumentParser()
    parser.add_argument("--hf-overrides", type=json.loads)
    expected = theirs | {"ext_ascend": {"weights": "int8", "labels": True}}
    assert parser.parse_args(options).hf_overrides == expected


@pytest.mark.parametrize(
    ("text", "cause"), [("- port", "one YAML file"), ("a: [", "one YAML file"), (None, "No such")]
)
def test_a_bad_config_file(cli, tiny, tmp_path, text, cause):
    if text:
        (tmp_path / "serve.yaml").write_text(text)
    options = ["--dry-run", "--config", tmp_path / "serve.yaml"]
    assert cause in cli("serve", tiny("llama"), *options, fails=True)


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
    assert not {"unasked_route", "lora_hf_hub_resolver"} & set(plugins)
    assert "lora_filesystem_resolver" in plugins
    monkeypatch.setenv("VLLM_PLUGINS", "ascend,lora_hf_hub_resolver")
    assert planned(tiny("llama"))[0] == ["ascend", "lora_hf_hub_resolver", "ext_ascend"]


def test_wemm_is_detected_and_stock_qwen3_5_left_alone(planned, tiny, tmp_path):
    wemm.save_dense(tmp_path / "dense")
    wemm.save_published(tmp_path / "dense", tmp_path / "published")
    pooling = ["--runner", "pooling"]
    assert planned(tmp_path / "published")[1] == ["--quantization", "fp8_int4", *pooling]
    asked = ["--hf-overrides", '{"architectures": ["WeMMEmbedding"]}']
    assert planned(tmp_path / "dense")[1] == [*pooling, *asked]
    assert planned(tiny("qwen3_5"))[1] == []


@pytest.mark.parametrize(
    ("model", "method", "spec", "needed_on"),
    [
        ("untied_llama", "awq", Spec(symmetric=False), "avx2"),
        ("untied_llama", "gptq", Spec(), "avx2"),
        ("untied_llama", "gptq", Spec(symmetric=False), "avx2 avx512 amx cuda humming"),
        ("untied_llama", "gptq", Spec(desc_act=True), "avx2 avx512 amx cuda humming"),
        ("untied_llama", "gptq", Spec(bits=8), "avx2 avx512 amx"),
        ("untied_llama", CT, Spec(group=16), "avx2 cuda"),
        ("untied_llama", CT, Spec(desc_act=True), "avx2 avx512 amx cuda humming"),
        ("untied_llama", CT, Spec(bits=8, symmetric=False), "avx2 avx512 amx cuda"),
        ("untied_llama", CT, Spec(bits=8, group=None, w8a8=True), "avx2"),
        ("qwen3_next", CT, Spec(), "avx2 avx512 amx"),
        ("qwen3_next", CT, Spec(bits=8, group=None, w8a8=True), "avx2 avx512"),
    ],
    ids=str,
)
def test_our_kernels_where_stock_has_none(
    planned, tiny, tmp_path, monkeypatch, model, method, spec, needed_on
):
    folder = layouts.save(tiny(model), tmp_path / "model", method, spec)
    for name, device in DEVICES.items():
        monkeypatch.setattr(_detect, "this_device", lambda device=device: device)
        assert planned(folder)[1] == OURS * (name in needed_on.split()), name
        assert planned(folder, "-q", method)[1] == ["-q", method]


@pytest.mark.parametrize("kind", ["fp8-block", "ct-channel", "ct-mxfp4", "modelopt"])
def test_floating_point_weights_get_our_kernels_on_a_cpu(
    planned, tiny, tmp_path, monkeypatch, kind
):
    folder = float_layouts.save(tiny("untied_llama"), tmp_path / "model", kind)
    for name, device in DEVICES.items():
        monkeypatch.setattr(_detect, "this_device", lambda device=device: device)
        assert planned(folder)[1] == OURS * (device.kind == "cpu"), name


@pytest.mark.skipif(torch.accelerator.is_available(), reason="this machine has a device")
def test_a_cuda_build_of_torch_with_no_gpu_counts_as_a_cpu(planned, tiny, tmp_path):
    folder = layouts.save(tiny("untied_llama"), tmp_path / "model", CT, Spec(bits=8, group=None))
    assert planned(folder)[1] == OURS


def test_a_format_that_only_stock_reads_is_left_to_it(planned, tiny, tmp_path):
    folder = layouts.save(tiny("untied_llama"), tmp_path / "model", "gptq", Spec(desc_act=True))
    models.edit_config(folder, quantization_config={"quant_method": "gptq", "bits": 3})
    assert planned(folder)[1] == []


def test_a_drafter_gets_its_own_quantization(planned, tiny, tmp_path):
    drafter = layouts.save(tiny("untied_llama"), tmp_path / "model", "gptq", Spec(desc_act=True))
    asked = {"model": str(drafter), "num_speculative_tokens": 2}
    _, (option,) = planned(tiny("llama"), f"--speculative_config={json.dumps(asked)}")
    assert json.loads(option.partition("=")[2]) == asked | {"quantization": "ext_ascend"}
    _, options = planned(tiny("llama"), "-sc.model", drafter, "--spec-tokens", 2)
    assert options[4:] == ["--speculative-config.quantization", '"ext_ascend"']


def test_a_hub_name_is_detected_as_its_folder_is(planned, tiny, tmp_path, monkeypatch):
    """On a test double of the hub, from which no weights can be downloaded."""
    bare = shutil.copytree(tiny("untied_llama", quantized=True), tmp_path / "bare")
    models.edit_config(bare, quantization_config=None)
    gptq = layouts.save(tiny("untied_llama"), tmp_path / "gptq", "gptq", Spec(desc_act=True))
    for folder, expected in ((bare, ["--quantization", "fp8_int4"]), (gptq, OURS)):
        snapshot = tmp_path / f"{folder.name}-snapshot"
        shutil.copytree(folder, snapshot, ignore=shutil.ignore_patterns("*.safetensors"))
        files = {"file": SimpleNamespace(tensors=Checkpoint(str(folder)).headers())}
        answers = {
            "snapshot_download": snapshot,
            "hf_hub_download": snapshot / "config.json",
            "get_safetensors_metadata": SimpleNamespace(files_metadata=files),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(huggingface_hub, name, lambda *_, answer=answer, **__: answer)
        assert planned("owner/model")[1] == planned(folder)[1] == expected


def test_a_folder_with_only_mistrals_tokenizer_names_its_mode(planned, tiny, tmp_path):
    folder = shutil.copytree(tiny("untied_llama"), tmp_path / "model")
    (folder / "tekken.json").write_text("{}")
    assert planned(folder)[1] == []
    (folder / "tokenizer.json").unlink()
    assert planned(folder)[1] == ["--tokenizer-mode", "mistral"]


def test_a_saved_state_is_not_read_as_a_checkpoint(planned, tiny, tmp_path):
    folder = shutil.copytree(tiny("untied_llama"), tmp_path / "model")
    (folder / "model.safetensors").rename(first := folder / "model-rank-0-part-0.safetensors")
    shutil.copy(first, folder / "model-rank-1-part-0.safetensors")
    options = ["--load-format", "sharded_state"]
    assert planned(folder, *options)[1] == options


def test_keys_are_not_printed(planned, tiny, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "")  # So that the one which `serve` sets is undone.
    _, options = planned(tiny("llama"), "--api-key", "a", "b", "--port", "9", "--hf-token=c")
    assert options == ["--api-key", "***", "***", "--port", "9", "--hf-token=***"]
    assert planned(tiny("llama"), "--api_k", "x=y")[1] == ["--api_k", "***"]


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
