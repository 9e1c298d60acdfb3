"""The right answers: targets from Transformers, and drafters in plain torch."""

import json

import torch
import transformers
from torch.nn.functional import linear, silu
from transformers.models.longcat_flash.modeling_longcat_flash import LongcatFlashExperts

from tests.support import oracle


class Reference:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.tensors = tensors = oracle.decoded_tensors(folder)
        for name in [name for name in tensors if name.endswith("_scale_inv")]:
            weight = tensors[name.removesuffix("_scale_inv")]
            blocks = torch.kron(tensors.pop(name), torch.ones(128, 128))
            weight *= blocks[: weight.shape[0], : weight.shape[1]]
        self.longcat = "kv_lora_rank" in self.config
        config = transformers.AutoConfig.from_pretrained(folder)
        vars(config).pop("quantization_config", None)
        self.target, report = getattr(transformers, config.architectures[0]).from_pretrained(
            None,
            config=config,
            state_dict=tensors | self._identity_experts(config),
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
        )
        assert not report["missing_keys"]

    def _identity_experts(self, config):
        """Older Transformers wants gate and up tensors for them, and never reads these."""
        if not self.longcat:
            return {}
        real, wanted = config.n_routed_experts, len(LongcatFlashExperts(config).gate_up_proj)
        return {
            name.replace(".experts.0.", f".experts.{real + index}."): tensor
            for name, tensor in self.tensors.items()
            if ".experts.0." in name and "down_proj" not in name
            for index in range(wanted - real)
        }

    @torch.no_grad()
    def logits(self, tokens):
        return self.target(torch.tensor([tokens]), use_cache=False).logits[0]

    @torch.no_grad()
    def draft_logits(self, tokens, drafts):
        """Return the logits of each draft step, where `tokens` ends with the target's choice."""
        hidden = self.target.model(torch.tensor([tokens[:-1]]), use_cache=False)[0][0]
        steps = []
        for count in range(len(drafts)):
            output = self.draft(torch.tensor(tokens[1:] + drafts[:count]), hidden)
            hidden = torch.cat([hidden, output[-1:]])
            steps.append(self.project("lm_head", output[-1]))
        return torch.stack(steps)

    def draft(self, tokens, hidden, layer=0):
        if self.longcat:
            return self._longcat_draft(tokens, hidden)
        return self._qwen_draft(tokens, hidden, f"mtp.layers.{layer}")

    def project(self, name, x):
        return linear(x, self.tensors[f"{name}.weight"])

    def norm(self, name, x):
        gain = self.tensors[f"{name}.weight"] + (0 if self.longcat else 1)
        return gain * x / (x.square().mean(-1, keepdim=True) + self.config["rms_norm_eps"]).sqrt()

    def mlp(self, name, x):
        inner = silu(self.project(f"{name}.gate_proj", x)) * self.project(f"{name}.up_proj", x)
        return self.project(f"{name}.down_proj", inner)

    def _qwen_draft(self, tokens, hidden, layer):
        embedded = self.tensors["model.embed_tokens.weight"][tokens]
        halves = (
            self.norm("mtp.pre_fc_norm_embedding", embedded),
            self.norm("mtp.pre_fc_norm_hidden", hidden),
        )
        x = self.project("mtp.fc", torch.cat(halves, -1))
        x = x + self._gated_attention(
            f"{layer}.self_attn", self.norm(f"{layer}.input_layernorm", x)
        )
        y = self.norm(f"{layer}.post_attention_layernorm", x)
        scores = self.project(f"{layer}.mlp.gate", y).softmax(-1)
        assert self.config["num_experts_per_tok"] == scores.shape[1]
        for expert, score in enumerate(scores.T):
            x = x + score[:, None] * self.mlp(f"{layer}.mlp.experts.{expert}", y)
        share = self.project(f"{layer}.mlp.shared_expert_gate", y).sigmoid()
        return self.norm("mtp.norm", x + share * self.mlp(f"{layer}.mlp.shared_expert", y))

    def _gated_attention(self, name, x):
        size, rope = self.config["head_dim"], self.config["rope_parameters"]
        q, gate = self.project(f"{name}.q_proj", x).view(len(x), -1, 2 * size).chunk(2, -1)
        k, v = (self.project(f"{name}.{p}_proj", x).view(len(x), -1, size) for p in "kv")
        half = int(size * rope["partial_rotary_factor"]) // 2

        def rotated(heads):
            a, b = _rotate(heads[..., :half], heads[..., half : 2 * half], rope["rope_theta"])
            return torch.cat([a, b, heads[..., 2 * half :]], -1)

        q, k = rotated(self.norm(f"{name}.q_norm", q)), rotated(self.norm(f"{name}.k_norm", k))
        return self.project(f"{name}.o_proj", (_attend(q, k, v) * gate.sigmoid()).flatten(1))

    def _longcat_draft(self, tokens, hidden):
        layer = "model.mtp.layers.0"
        embedded = self.tensors["model.mtp.embed_tokens.weight"][tokens]
        halves = self.norm(f"{layer}.enorm.m", embedded), self.norm(f"{layer}.hnorm.m", hidden)
        x = self.project(f"{layer}.eh_proj", torch.cat(halves, -1))
        x = x + self._latent_attention(
            f"{layer}.self_attn", self.norm(f"{layer}.input_layernorm", x)
        )
        y = self.norm(f"{layer}.post_attention_layernorm", x)
        return self.norm("model.mtp.norm", x + self.mlp(f"{layer}.transformer_layer.mlp", y))

    def _latent_attention(self, name, x):
        heads, nope = self.config["num_attention_heads"], self.config["qk_nope_head_dim"]
        rank = self.config["kv_lora_rank"]

        def expanded(kind, latent):
            latent = (
                self.norm(f"{name}.{kind}_a_layernorm", latent)
                * (x.shape[1] / latent.shape[1]) ** 0.5
            )
            return self.project(f"{name}.{kind}_b_proj", latent).view(len(x), heads, -1)

        def rotated(part):
            return _rotate(part[..., 0::2], part[..., 1::2], self.config["rope_theta"])

        q = expanded("q", self.project(f"{name}.q_a_proj", x))
        mixed = self.project(f"{name}.kv_a_proj_with_mqa", x)
        kv, position = expanded("kv", mixed[:, :rank]), mixed[:, None, rank:].expand(-1, heads, -1)
        q = torch.cat([q[..., :nope], *rotated(q[..., nope:])], -1)
        k = torch.cat([kv[..., :nope], *rotated(position)], -1)
        return self.project(f"{name}.o_proj", _attend(q, k, kv[..., nope:]).flatten(1))


def _rotate(real, imaginary, theta):
    count = real.shape[-1]
    angles = torch.arange(len(real))[:, None, None] * theta ** (-torch.arange(count) / count)
    turned = torch.complex(real, imaginary) * torch.exp(1j * angles)
    return turned.real, turned.imag


def _attend(q, k, v):
    """Causal attention on (token, head, feature)."""
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = torch.einsum("qhf,khf->hqk", q, k) / q.shape[-1] ** 0.5
    scores += torch.full(scores.shape[1:], -torch.inf).triu(1)
    return torch.einsum("hqk,khf->qhf", scores.softmax(-1), v)
