import random

import pytest
import torch
import transformers

from tests.quantizer import families
from tests.quantizer.families import decoded, load
from tests.support import models, mtp_models, oracle
from vllm_ext_ascend.chat import checkpoint_marks
from vllm_ext_ascend.corpora.corpus import Corpus
from vllm_ext_ascend.quantizer import gptq
from vllm_ext_ascend.quantizer.layerwise import Layerwise
from vllm_ext_ascend.quantizer.plan import Target
from vllm_ext_ascend.quantizer.skeleton import Skeleton
from vllm_ext_ascend.quantizer.source import Source
from vllm_ext_ascend.quantizer.windows import first_windows, spread_windows
from vllm_ext_ascend.weights.scheme import Scheme

DEVICES = ["cpu", *(pytest.param(d, marks=getattr(pytest.mark, d)) for d in ("cuda", "npu"))]


def words(seed, count):
    return " ".join(random.Random(seed).choices(["one", "two", "ten", "net"], k=count))


@pytest.fixture
def corpus(tmp_path):
    (path := tmp_path / "corpus.txt").write_text(words(0, 256))
    return path


@pytest.mark.parametrize("device", DEVICES)
def test_it_is_the_papers_algorithm(device):
    """The paper updates the remaining columns through the inverse Hessian, one at a time."""
    torch.manual_seed(0)
    inputs = torch.randn(4000, 192) @ torch.randn(192, 192) * torch.rand(192)
    inputs[:, 5] = 0
    matrix = torch.randn(24, 192)
    moments = gptq.Moments(192, torch.device(device)).add(inputs.to(device))
    target = Target(Scheme(4, 32), torch.bfloat16)
    (parts,) = gptq.round_calibrated([matrix.to(device).split([16, 8])], [moments], target)
    scales = torch.cat([part.scales for part in parts]).double().repeat_interleave(32, 1)
    hessian = inputs.double().T @ inputs.double()
    diagonal = hessian.diagonal()
    diagonal += diagonal * gptq._SHRINK * 192 / 4000 + gptq._DAMPING * diagonal.mean()
    inverse, expected = hessian.inverse(), matrix.double()
    for n in diagonal.argsort(descending=True):
        rounded = (expected[:, n] / scales[:, n]).round().clamp(-8, 7) * scales[:, n]
        expected -= ((expected[:, n] - rounded) / inverse[n, n]).outer(inverse[n])
        inverse = inverse - inverse[:, n].outer(inverse[n]) / inverse[n, n]
    ours = torch.cat([part.dequantize() for part in parts])
    assert ((ours - expected).abs() < 1e-4).float().mean() > 0.98


@pytest.mark.parametrize("rotation", [None, 64])
def test_it_makes_up_for_half_of_an_earlier_error(rotation):
    torch.manual_seed(0)
    originals, matrix = torch.randn(4000, 128) * (0.5 + torch.rand(128)), torch.randn(24, 128)
    inputs = originals @ (torch.eye(128) + 0.01 * torch.randn(128, 128))
    moments = gptq.Moments(128, torch.device("cpu")).add(inputs, originals)
    target = Target(Scheme(8, rotation=rotation), torch.float32)
    ((weight,),) = gptq.round_calibrated([[matrix]], [moments], target)
    after, before = (
        (inputs @ m.T - originals @ matrix.T).norm() for m in (weight.dequantize(), matrix)
    )
    assert after / before == pytest.approx(0.55, abs=0.05)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_next", "granite"])
@torch.no_grad()
def test_one_layer_at_a_time_gives_what_the_whole_model_gives(dense, name):
    models.edit_tensors(folder := dense(name), lambda t: t.update({n: t[n].float() for n in t}))
    models.edit_config(folder, dtype="float32")
    ids, expected, seen = list(range(10, 50)), [], []

    def watch(matrices, into):
        return matrices.register_forward_pre_hook(lambda _, given: into.append(given[0]))

    whole = load(folder)
    watch(whole.get_decoder().layers[-1].post_attention_layernorm, expected)
    whole(torch.tensor([ids]))
    source = Source(str(folder))
    model = Layerwise(Skeleton(source, torch.device("cpu")), [ids])
    watch(model.layers[-1].post_attention_layernorm, seen)
    for _ in model:
        assert sum(any(not p.is_meta for p in layer.parameters()) for layer in model.layers) == 1
        model.run()
    torch.testing.assert_close(seen, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("llama", "w4a16"),
        ("gemma3", "w4a16"),
        ("mixtral", "w4a16"),
        ("untied_llama", "fp8_int4"),
        ("mixtral", "w4a8"),
    ],
)
def test_it_lowers_the_error_and_keeps_the_format(cli, dense, corpus, out, name, scheme, device):
    source, plain = dense(name), out.with_name("plain")
    cli("quantize", source, "-o", plain, "--scheme", scheme, "--no-calibrate")
    cli(
        "quantize", source, "-o", out, "--scheme", scheme, "--calibrate", corpus, "--device", device
    )
    assert families.read_config(out) == families.read_config(plain)
    assert {path.name for path in out.iterdir()} == {path.name for path in plain.iterdir()}
    ours, theirs = (
        {n: (t.dtype, t.shape) for n, t in oracle.stored_tensors(f).items()} for f in (out, plain)
    )
    assert ours == theirs
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(source).encode(words(1, 40))])
    right = load(source)(ids).logits
    after, before = ((load(f, decoded(f))(ids).logits - right).norm() for f in (out, plain))
    assert after < 0.7 * before


def test_unreached_experts_are_rounded_plainly_and_counted(cli, dense, corpus, out):
    source, plain = dense("longcat"), out.with_name("plain")
    bias = "model.layers.1.mlp.router.e_score_correction_bias"
    models.edit_tensors(source, lambda t: t[bias].copy_(torch.tensor([9, 9, 9, 0, 0, 0, 0, 0, 0])))
    models.edit_tensors(source, lambda t: t[bias.replace(".1.", ".0.")].zero_())
    mtp_models.shuffle_shards(source)
    few = ["--calibrate", corpus, "--calibration-tokens", 64]
    cli("quantize", source, "-o", plain, "--scheme", "w4a16", "--no-calibrate")
    report = cli("quantize", source, "-o", out, "--scheme", "w4a16", *few)
    ours, theirs = decoded(out), decoded(plain)
    same = [n for n in ours if ".experts." in n and torch.equal(ours[n], theirs[n])]
    last = {int(name.split(".")[5]) for name in same if "layers.1." in name}
    assert last == {3, 4, 5}
    assert f"{len(same) // 3} of 12 experts were never reached" in report


def test_fused_experts_calibrate_as_single_ones_do(cli, dense, corpus, out):
    source, fused = dense("qwen3_next"), out.with_name("fused")
    options = ["--scheme", "w4a16", "--calibrate", corpus, "--calibration-tokens", 100]
    report = cli("quantize", source, "-o", out, *options)
    assert "Calibrated on 100 tokens" in report
    assert "4 of 12 experts were never reached" in report
    models.edit_tensors(source, families.fuse_experts)
    cli("quantize", source, "-o", fused, *options)
    torch.testing.assert_close(decoded(fused), decoded(out), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda _, corpus: corpus.write_text("\n"), [], "holds no text"),
        (lambda _, corpus: corpus.unlink(), [], "is not a file"),
        (lambda *_: None, ["--device", "tpu"], "--device tpu cannot be used"),
        (lambda f, _: (f / "tokenizer.json").unlink(), [], "has no tokenizer"),
        (lambda f, _: models.edit_config(f, architectures=["New"]), [], "pass --no-calibrate"),
    ],
)
def test_what_cannot_be_calibrated(cli, dense, corpus, out, change, options, message):
    change(source := dense("llama"), corpus)
    assert message in cli(
        "quantize", source, "-o", out, "--calibrate", corpus, *options, fails=True
    )
    assert not [path for path in out.parent.iterdir() if "out" in path.name]


def test_windows(dense, corpus):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder := dense("llama"))
    control = tokenizer.convert_tokens_to_ids("<|im_end|>")
    corpus.write_text(text := f"<|im_end|> {words(0, 900)}\n")
    windows = first_windows(Corpus([corpus]), tokenizer, 250, 100)
    assert list(map(len, windows)) == [100, 100, 50]
    assert text.startswith("".join(map(tokenizer.decode, windows)))
    assert control not in windows[0]
    marks = checkpoint_marks(folder, tokenizer, 3)
    spread = spread_windows(Corpus([corpus]), tokenizer, 800, 200, marks)
    assert list(map(len, spread)) == [200] * 4
    assert [window.count(control) for window in spread] == [0, 0, 0, 3]
    assert "<|im_start|>assistant\n<think></think>" in tokenizer.decode(spread[3])
    assert text.index(tokenizer.decode(spread[2])) > 1200
