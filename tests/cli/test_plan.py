"""`plan` and `serve --dry-run`, against engines and against sizes that are worked out by hand."""

import json
import shlex
import shutil
import subprocess
import sys

import pytest

from scripts import launch_lines
from tests.families import catalog, planned
from tests.families.planned import plan
from tests.support import float_layouts, layouts, models, mtp_models
from tests.support.engine import run_engine
from tests.support.layouts import Spec

GIB = 2**30
CT = "compressed-tensors"
LLAMA, NEXT = "meta-llama/Llama-3.3-70B-Instruct", "Qwen/Qwen3-Next-80B-A3B-Instruct"
DEEPSEEK, QWEN_FP8 = "deepseek-ai/DeepSeek-V3.1", "Qwen/Qwen3-235B-A22B-FP8"


def setting(weights):
    return "--hf-overrides", json.dumps({"ext_ascend": {"weights": weights}})


@pytest.fixture
def published(tmp_path):
    """Return a folder that holds only a popular model's config."""

    def folder(name):
        (path := tmp_path / name).mkdir(parents=True, exist_ok=True)
        (path / "config.json").write_text(json.dumps(launch_lines.MODELS[name][1]))
        return path

    return folder


@pytest.mark.parametrize("name", launch_lines.MODELS)
def test_a_config_alone_gives_the_published_count_of_parameters(name):
    billions, config = launch_lines.MODELS[name]
    dense = {key: value for key, value in config.items() if key != "quantization_config"}
    found = launch_lines.plan(dense, "--chip", "cuda", "--memory", "9TB", "--spec-method", "ngram")
    assert found["weight_bytes_per_device"] == pytest.approx(2e9 * billions, rel=0.01)


def test_the_manuals_launch_lines_are_what_plan_says():
    page = launch_lines.PAGE.read_text()
    assert all(f"| {name} |" in page for name in launch_lines.MODELS)
    assert "".join(launch_lines.rows(NEXT)) in page


def test_grouped_attention_shares_its_heads_down_to_one(published):
    for ranks, heads in ((4, 2), (8, 1), (16, 1)):
        found = plan(published(LLAMA), "--devices", ranks, chip="A2")
        token = 80 * 2 * heads * 128 * 2
        assert found["cache_bytes_per_token"] == token
        room = 0.92 * 64 * GIB - found["weight_bytes_per_device"]
        assert room - 4 * GIB < found["cache_tokens"] * token < room - 2 * GIB
    assert [*found["valid_tensor_parallel_sizes"]] == ["1", "2", "4", "8", "16", "32", "64"]
    halved = plan(published(LLAMA), "-tp", 8, "--kv-cache-dtype", "fp8", chip="cuda")
    assert halved["cache_bytes_per_token"] == token // 2


def test_an_int8_cache_is_counted_offered_and_refused(published, cli):
    folder, cache = published(LLAMA), ("--hf-overrides", '{"ext_ascend": {"cache": "int8"}}')
    assert plan(folder, "-tp", 8, *cache, chip="A2")["cache_bytes_per_token"] == 80 * 2 * 128
    assert plan(folder, "-tp", 8, *cache, chip="cuda")["cache_bytes_per_token"] == 80 * 2 * 132
    tight = plan(folder, "-tp", 4, "--memory", "48GiB", "--max-model-len", "128K", chip="A2")
    (remedy,) = (each for each in tight["remedies"] if each["setting"] == '"cache": "int8"')
    assert plan(*shlex.split(remedy["command"])[2:], "--memory", "48GiB", chip="A2")["fits"]
    assert "only an Ascend A2" in cli("plan", folder, "--chip", "950", *cache, fails=True)
    assert "latent" in cli("plan", published(DEEPSEEK), "--chip", "A2", *cache, fails=True)


def test_latent_attention_is_whole_on_each_rank_and_mtp_adds_a_layer(published):
    found = plan(published(DEEPSEEK), "--devices", 16, chip="A3")
    assert found["cache_bytes_per_token"] == (61 + 1) * (512 + 64) * 2
    assert '"method": "mtp"' in found["command"]
    assert found["loader"] == "vllm-ext-ascend"
    assert plan(published(DEEPSEEK), "--devices", 16, chip="cuda")["loader"] == "vLLM"


def test_what_does_not_fit_gets_the_fewest_devices_and_remedies_that_fit(published, cli):
    folder = published(NEXT)
    found = plan(folder, "--devices", 2, chip="A2")
    assert (found["fits"], found["command"], found["least_devices"]) == (False, None, 4)
    assert not plan(folder, "--devices", 3, chip="A2")["fits"]
    int8, int4, _ = found["remedies"]
    for remedy, share in ((int8, 0.5), (int4, 0.26)):
        again = plan(*shlex.split(remedy["command"])[2:], chip="A2")
        assert again["fits"]
        assert again["weight_bytes_per_device"] == pytest.approx(81.3e9 * share, rel=0.05)
    text = cli("plan", folder, "--chip", "910b", "--devices", 2)
    assert "needs at least 4 devices" in text
    assert f"({int4['cost']}):\n  {int4['command']}" in text


def test_a_context_is_shortened_only_if_the_user_gave_none(published, cli):
    folder, machine = published(LLAMA), ("--devices", 2, "--memory", "80GiB")
    found = plan(folder, *machine, chip="cuda")
    assert 4096 <= found["max_model_len"] < found["cache_tokens"] < 131072
    last = cli("plan", folder, "--chip", "cuda", *machine).splitlines()[-1]
    assert last == found["command"]
    assert last.endswith(f"--tensor-parallel-size 2 --max-model-len {found['max_model_len']}")
    asked = plan(folder, *machine, "--max-model-len", "128K", chip="cuda")
    assert not asked["fits"]
    assert plan(*shlex.split(asked["remedies"][0]["command"])[2:], chip="cuda")["fits"]


def test_experts_whose_blocks_the_ranks_would_split_are_kept_whole(published, cli):
    assert (
        "--enable-expert-parallel"
        in plan(published(QWEN_FP8), "--devices", 8, chip="cuda")["command"]
    )
    refusal = cli("plan", published(QWEN_FP8), "--chip", "cuda", "-tp", 8, fails=True)
    assert "192 columns on each rank" in refusal
    assert plan(published(QWEN_FP8), "-tp", 8, chip="A2")["fits"]  # The plugin cuts a block.


@pytest.mark.parametrize("kind", ["awq", "gptq", CT, "fp8-block", "ct-nvfp4", "modelopt"])
def test_a_config_alone_says_what_the_headers_do(tiny, tmp_path, kind):
    dense, folder = tiny("deepseek_v3"), tmp_path / "model"
    if kind in float_layouts.KINDS:
        float_layouts.save(dense, folder, kind)
    else:
        layouts.save(dense, folder, kind, Spec(symmetric=kind != "awq"))
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safet*"))
    whole, alone = (plan(each, "--spec-method", "ngram", chip="A2") for each in (folder, bare))
    assert (whole["read_from"], alone["read_from"]) == ("headers", "config")
    assert alone["weight_bytes_per_device"] == whole["weight_bytes_per_device"]


def test_a_format_that_only_stock_reads_counts_as_it_is_stored(cli, tiny, tmp_path):
    folder = layouts.save(tiny("untied_llama"), tmp_path / "model", "gptq", Spec())
    models.edit_config(folder, quantization_config={"quant_method": "gptq", "bits": 3})
    found, size = plan(folder, chip="cuda"), (folder / "model.safetensors").stat().st_size
    assert (found["loader"], found["cache_bytes_per_token"]) == ("vLLM", 2 * 2 * 2 * 32 * 2)
    assert found["weight_bytes_per_device"] == pytest.approx(size, rel=0.03)
    assert "has 3 bits" in cli("plan", folder, "--chip", "A2", fails=True)
    assert "has 3 bits" in cli("plan", folder, "--chip", "cuda", *setting("int8"), fails=True)


def test_a_draft_model_adds_its_weights_and_its_cache(tiny):
    drafter = json.dumps({"model": str(tiny("llama")), "num_speculative_tokens": 2})
    apart = [plan(tiny(name), chip="A2") for name in ("untied_llama", "llama")]
    both = plan(tiny("untied_llama"), "--speculative-config", drafter, chip="A2")
    for key in ("weight_bytes_per_device", "cache_bytes_per_token"):
        assert both[key] == sum(each[key] for each in apart)


def test_mtp_is_offered_only_if_the_checkpoint_has_its_tensors(tiny, tmp_path):
    mtp_models.qwen3_next(tmp_path / "model", 0.25)
    assert plan(tmp_path / "model", chip="A2")["mtp"]
    assert not plan(tiny("qwen3_next"), chip="A2")["mtp"]
    named = json.dumps({"method": "mtp", "model": str(tmp_path / "model")})
    sizes = (plan(tmp_path / "model", *more, chip="A2") for more in ([], ["-sc", named]))
    assert len({found["weight_bytes_per_device"] for found in sizes}) == 1


def test_a_context_that_yarn_extends_is_allowed(tiny):
    yarn = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}
    for key in ("rope_scaling", "rope_parameters"):
        found = plan(
            tiny("llama"), "--hf-overrides", json.dumps({key: yarn}), "--max-model-len", "4K"
        )
        assert (found["fits"], found["max_model_len"]) == (True, 4096)


def test_the_line_for_the_fewest_devices_replaces_the_users_sizes(published):
    found = plan(published(LLAMA), "-dp", 2, chip="A2")
    again = plan(*shlex.split(found["least_devices_command"])[2:], chip="A2")
    assert (again["fits"], again["devices_used"]) == (True, found["least_devices"])


def held_by_each_worker(llm):
    return llm.collective_rpc(held_by)


def held_by(worker):
    return planned.parameter_bytes(worker.get_model()), *planned.cache_bytes(worker.vllm_config)


@pytest.mark.parametrize(
    ("name", "spec", "weights"),
    [("llama", Spec(symmetric=False), None), ("deepseek_v3", None, "int4")],
    ids=["AWQ with one KV head", "int4 experts"],
)
def test_two_ranks_of_an_a2_hold_what_is_planned(tiny, tmp_path, capsys, name, spec, weights):
    folder = layouts.save(tiny(name), tmp_path / "model", "awq", spec) if spec else tiny(name)
    asked = {"ext_ascend": {"weights": weights}}
    flags = ["--devices", 2, "--dtype", "bfloat16", "--hf-overrides", json.dumps(asked)]
    found = plan(folder, *flags, "--spec-method", "ngram", chip="A2")
    options = {"tensor_parallel_size": 2, "dtype": "bfloat16", "hf_overrides": asked}
    held, token, _ = max(run_engine(held_by_each_worker, folder, on="A2", **options))
    assert found["weight_bytes_per_device"] == pytest.approx(held, rel=planned.TOLERANCE)
    assert found["cache_bytes_per_token"] == token
    log = capsys.readouterr().out
    for layer in found["layers"]:
        if layer["kernel"] == "a lookup of rows":
            assert f"embed_tokens: dense rounded to {layer['scheme']} on" in log
        elif layer["kernel"] != "vllm-ascend":
            assert f"{layer['scheme']} on {layer['kernel']}" in log.replace(" on the ", " on ")


@pytest.mark.parametrize("family", ["jamba", "gemma4_text with K as V"])
def test_a_family_holds_what_is_planned(family):
    for row in planned.rows(family).values():
        assert float(planned.verdict(row)) == pytest.approx(1, abs=planned.TOLERANCE)


@pytest.mark.parametrize(("bf16", "size"), [(False, 9728), (True, 17920)])
def test_a_cpu_with_bf16_widens_a_recurrent_state(tmp_path, monkeypatch, bf16, size):
    """The sizes are those of vLLM's own specs, on a Zen 3 and on a Zen 5."""
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: bf16)
    catalog.save("jamba", tmp_path)
    assert planned.plan(tmp_path, "--dtype", "bfloat16")["state_bytes_per_request"] == size


COMPACT = ["--hf-overrides", '{"ext_ascend": {"labels": true}}']


def test_keys_of_a_models_own_config_are_not_taken_for_settings(cli, tiny):
    own = '{"labels": ["a"], "heads": 4, "head_dtype": "float32", "text_config": {}}'
    assert own in cli("serve", tiny("llama"), "--dry-run", "--hf-overrides", own)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--tensor-parallel-size", 7], "7 does not divide the 4 attention heads; use one of 1, 2"),
        (["-tp", 0], "give a whole number from 1"),
        (["-pp", 3], "is more than the 2 layers"),
        (["--enable-expert-parallel"], "needs a model with routed experts"),
        (["--max-model-len", "2k"], "2000 is above the model's 1024"),
        (["--gpu-memory-utilization", 90], "give a share up to 1"),
        (["--tensor-paralel-size", 2], "unrecognized arguments: --tensor-paralel-size"),
        (["--kv-cache-dtype", "fp9"], "invalid choice: 'fp9'"),
        (["--quantization", "awq"], "does not match the checkpoint, which is dense"),
        (["--quantization", "ext_ascend"], "needs a quantized checkpoint"),
        (setting("int4"), "is for routed experts"),
        ([*setting("int8"), "--load-format", "sharded_state"], "restores a model"),
        (["--spec-method", "mtp", "--spec-tokens", 1], "has no MTP layers"),
        (["--hf-overrides", '{"weights": "int8"}'], """'{"ext_ascend": {"weights": "int8"}}'"""),
        (["--hf-overrides", '{"ext-ascend": {"weights": "int8"}}'], "spell it ext_ascend"),
        ([*COMPACT, "--spec-method", "ngram", "--spec-tokens", 1], "cannot verify the drafts"),
        ([*COMPACT, "--enable-lora"], "LoRA cannot adapt a compact head"),
    ],
    ids=str,
)
def test_plan_and_a_dry_run_refuse_what_start_up_would(cli, tiny, options, message):
    folder = tiny("untied_llama")
    assert message in cli("plan", folder, "--chip", "cpu", *options, fails=True)
    assert message in cli("serve", folder, "--dry-run", *options, fails=True)


def test_what_a_chip_cannot_serve_is_refused(cli, tiny, tmp_path):
    def refusal(folder, chip, *options):
        return cli("plan", folder, "--chip", chip, *options, fails=True)

    grouped = layouts.save(tiny("llama"), tmp_path / "grouped", CT, Spec(group=64))
    assert "splits an int4 group of 64" in refusal(grouped, "A2", "-tp", 2)
    assert plan(grouped, "--devices", 2, chip="A2")["devices_used"] == 1
    assert "take 4 devices, but --devices is 2" in refusal(grouped, "A2", "-tp", 4, "--devices", 2)
    assert "only in BF16" in refusal(tiny("qwen3_next"), "A2", "--dtype", "half")
    assert "no expert kernel" in refusal(tiny("qwen3_next"), "310P", *setting("int4"))
    assert plan(tiny("llama"), chip="310P")["command"].endswith("--dtype float16")
    models.edit_config(grouped, quantization_config={"quant_method": "bitsandbytes"})
    assert "neither vllm-ascend nor this plugin" in refusal(grouped, "A2")
    (tmp_path / "config.json").write_text('{"model_type": "unheard_of"}')
    assert "only its tensors' headers can say" in refusal(tmp_path, "A2")


def test_planning_imports_neither_torch_nor_vllm():
    code = "import sys; sys.modules.update(torch=None, vllm=None)\n"
    code += "import vllm_ext_ascend.planning.search"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_key_is_not_printed(tiny):
    assert plan(tiny("llama"), "--api-key", "secret")["command"].endswith("--api-key '***'")
