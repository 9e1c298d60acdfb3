"""Kimi-K3 in plain torch, from its stored tensors. Transformers has only its forerunner.

The delta rule is Transformers' own. The rest follows vLLM's model for AMD.
"""

import json
from types import SimpleNamespace

import torch
from torch.nn import functional

from tests.support import oracle


class KimiK3:
    def __init__(self, folder):
        self.config = SimpleNamespace(
            **json.loads((folder / "config.json").read_text())["text_config"]
        )
        stored = oracle.stored_tensors(folder).items()
        self.tensors = {name.removeprefix("language_model."): each.float() for name, each in stored}

    def __call__(self, ids, **_):
        """A sublayer reads a mixture of the finished blocks' sums and of the open block's."""
        blocks, total = [], self.tensors["model.embed_tokens.weight"][ids[0]]
        for index in range(self.config.num_hidden_layers):
            at = f"model.layers.{index}."
            x = self.norm(f"{at}input_layernorm", self.mix(f"{at}self_attention", blocks, total))
            if index % self.config.attn_res_block_size == 0:
                blocks, total = [*blocks, total], 0
            recurrent = index + 1 in self.config.linear_attn_config["kda_layers"]
            total = total + (self.delta if recurrent else self.latent)(f"{at}self_attn.", x)
            x = self.norm(f"{at}post_attention_layernorm", self.mix(f"{at}mlp", blocks, total))
            dense = index < self.config.first_k_dense_replace
            total += self.mlp(f"{at}mlp.", x) if dense else self.moe(f"{at}block_sparse_moe.", x)
        x = self.norm("model.norm", self.mix("model.output_attn", blocks, total))
        return SimpleNamespace(logits=self.linear("lm_head", x)[None])

    def linear(self, name, x):
        return x @ self.tensors[f"{name}.weight"].T

    def norm(self, name, x):
        return torch.rms_norm(
            x, x.shape[-1:], self.tensors[f"{name}.weight"], self.config.rms_norm_eps
        )

    def mix(self, name, blocks, total):
        sums = torch.stack([*blocks, total])
        scores = self.linear(f"{name}_res_proj", self.norm(f"{name}_res_norm", sums))
        return (scores.softmax(0) * sums).sum(0)

    def mlp(self, at, x, names=("gate_proj", "up_proj", "down_proj")):
        gate, up = (self.linear(at + name, x) for name in names[:2])
        first, second = self.config.activation_situ_beta, self.config.activation_situ_linear_beta
        inner = first * (gate / first).tanh() * gate.sigmoid() * second * (up / second).tanh()
        return self.linear(at + names[2], inner)

    def moe(self, at, x):
        """Every token goes to every expert."""
        shares = functional.normalize(self.linear(f"{at}gate", x).sigmoid(), p=1)
        small = self.linear(f"{at}routed_expert_down_proj", x)
        routed = sum(
            share[:, None] * self.mlp(f"{at}experts.{index}.", small, ("w1", "w3", "w2"))
            for index, share in enumerate(shares.T)
        )
        routed = self.norm(f"{at}routed_expert_norm", routed)
        return self.linear(f"{at}routed_expert_up_proj", routed) + self.mlp(
            f"{at}shared_experts.", x
        )

    def delta(self, at, x):
        from transformers.models.kimi_linear import modeling_kimi_linear as forerunner

        sizes = self.config.linear_attn_config

        def heads(values):
            return values.view(1, len(x), sizes["num_heads"], -1)

        def convolved(part):
            taps, values = (
                self.tensors[f"{at}{part}_conv1d.weight"],
                self.linear(f"{at}{part}_proj", x),
            )
            values = functional.pad(values.T, (taps.shape[2] - 1, 0))
            return heads(
                functional.silu(functional.conv1d(values, taps, groups=len(taps))).T.contiguous()
            )

        forget = self.linear(f"{at}f_b_proj", self.linear(f"{at}f_a_proj", x))
        forget = self.tensors[f"{at}A_log"].exp()[:, None] * heads(
            forget + self.tensors[f"{at}dt_bias"]
        )
        out, _ = forerunner.recurrent_kimi_delta_attention(
            *map(convolved, "qkv"),
            g=sizes["gate_lower_bound"] * forget.sigmoid(),
            beta=self.linear(f"{at}b_proj", x).sigmoid()[None],
            initial_state=None,
            output_final_state=False,
            use_qk_l2norm_in_kernel=True,
        )
        out = self.norm(f"{at}o_norm", out).view(len(x), -1)
        return self.linear(f"{at}o_proj", out * self.linear(f"{at}g_proj", x).sigmoid())

    def latent(self, at, x):
        """No position is rotated in."""
        config, heads = self.config, self.config.num_attention_heads
        q = self.norm(f"{at}q_a_layernorm", self.linear(f"{at}q_a_proj", x))
        q = self.linear(f"{at}q_b_proj", q).view(len(x), heads, -1)
        small, shared = self.linear(f"{at}kv_a_proj_with_mqa", x).tensor_split(
            [config.kv_lora_rank], 1
        )
        both = self.linear(f"{at}kv_b_proj", self.norm(f"{at}kv_a_layernorm", small))
        k, v = both.view(len(x), heads, -1).tensor_split([config.qk_nope_head_dim], 2)
        k = torch.cat([k, shared[:, None].expand(-1, heads, -1)], 2)
        by_head = (each.transpose(0, 1) for each in (q, k, v))
        out = functional.scaled_dot_product_attention(*by_head, is_causal=True).transpose(0, 1)
        return self.linear(f"{at}o_proj", out.flatten(1) * self.linear(f"{at}g_proj", x).sigmoid())
