"""The model that train_moe trains, in plain PyTorch, with every one of its switches.

train_moe saves this file beside a model that no class of transformers can express, and
AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True) then loads it. It is written to be read, and not to
be fast. The config's keys are train_moe's flags, unless transformers has a common name for them.
"""

from __future__ import annotations

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding


class TrainMoeConfig(PretrainedConfig):  # type: ignore[no-untyped-call]
    model_type = "train_moe"

    # transformers 5 reads these two before it has set the keys that it does not know.
    max_position_embeddings: int = 2048
    rope_parameters: Any = None

    def __init__(self, tie_word_embeddings: bool = False, **keys: Any) -> None:
        """transformers 4 ties by default, and so would leave that key out when it saves a tied model."""
        super().__init__(**keys)
        self.tie_word_embeddings = tie_word_embeddings


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def rotary_embedding(c: Any) -> Any:
    """Returns Llama's table of cosines and sines, with any scaling, for only the channels of a head that turn."""
    narrowed = copy.copy(c)
    narrowed.head_dim = c.rope_dim or int(c.head_dim * c.rotary_fraction)
    return LlamaRotaryEmbedding(narrowed)


class Attention(nn.Module):
    def __init__(self, c: Any, layer: int) -> None:
        super().__init__()
        self.c = c
        self.layer = layer
        self.qk_dim = c.head_dim + c.rope_dim
        self.v_dim = c.v_dim or c.head_dim
        q_width = c.num_attention_heads * self.qk_dim
        k_width = c.num_key_value_heads * self.qk_dim
        v_width = c.num_key_value_heads * self.v_dim
        if c.q_rank:
            self.q_a_proj = linear(c.hidden_size, c.q_rank)
            self.q_a_layernorm = nn.RMSNorm(c.q_rank, 1e-6)
            self.q_b_proj = linear(c.q_rank, q_width)
        else:
            self.q_proj = linear(c.hidden_size, q_width)
        if c.kv_rank:
            self.kv_a_proj_with_mqa = linear(c.hidden_size, c.kv_rank + c.rope_dim)
            self.kv_a_layernorm = nn.RMSNorm(c.kv_rank, 1e-6)
            self.kv_b_proj = linear(c.kv_rank, c.num_key_value_heads * (c.head_dim + self.v_dim))
        else:
            self.k_proj = linear(c.hidden_size, k_width)
            self.v_proj = linear(c.hidden_size, v_width)
        if c.qkv_bias:
            self.q_bias, self.k_bias, self.v_bias = (nn.Parameter(torch.zeros(w)) for w in (q_width, k_width, v_width))
        if c.qk_norm != "none":
            self.q_norm = nn.RMSNorm(q_width if c.qk_norm == "whole" else self.qk_dim, c.rms_norm_eps)
            self.k_norm = nn.RMSNorm(k_width if c.qk_norm == "whole" else self.qk_dim, c.rms_norm_eps)
        self.o_proj = linear(c.num_attention_heads * self.v_dim, c.hidden_size)

    def latent_qkv(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """In latent attention, k and v come from one narrow vector, and all heads share the part of k that turns."""
        c = self.c
        q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))) if c.q_rank else self.q_proj(x)
        q_plain, q_rotary = q.unflatten(-1, (-1, self.qk_dim)).split([c.head_dim, c.rope_dim], -1)
        latent, k_rotary = self.kv_a_proj_with_mqa(x).split([c.kv_rank, c.rope_dim], -1)
        expanded = self.kv_b_proj(self.kv_a_layernorm(latent)).unflatten(-1, (c.num_key_value_heads, -1))
        k_plain, v = expanded.split([c.head_dim, self.v_dim], -1)
        k_rotary = k_rotary[:, :, None].expand(-1, -1, c.num_key_value_heads, -1)
        if c.rope_interleaved:  # the pairs come as neighbours
            q_rotary, k_rotary = (torch.cat([r[..., 0::2], r[..., 1::2]], -1) for r in (q_rotary, k_rotary))
        q = torch.cat([q_plain, q_rotary], -1)
        k = torch.cat([k_plain, k_rotary], -1)
        return q.flatten(2), k.flatten(2), v.flatten(2)

    def rotate(self, x: Tensor, rope: tuple[Tensor, Tensor]) -> Tensor:
        cos, sin = (table[:, None].chunk(2, -1)[0] for table in rope)  # the tables have each pair's angle twice
        pairs = cos.shape[-1]
        start = self.c.head_dim if self.c.kv_rank else 0
        before, a, b, after = x.tensor_split([start, start + pairs, start + 2 * pairs], -1)
        return torch.cat([before, a * cos - b * sin, b * cos + a * sin, after], -1)

    def forward(self, x: Tensor, rope: tuple[Tensor, Tensor], visible: Tensor, cache: Any) -> Tensor:
        c = self.c
        q, k, v = self.latent_qkv(x) if c.kv_rank else (self.q_proj(x), self.k_proj(x), self.v_proj(x))
        if c.qkv_bias:
            q, k, v = q + self.q_bias, k + self.k_bias, v + self.v_bias
        if c.qk_norm == "whole":
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = (t.unflatten(-1, (-1, self.qk_dim)).transpose(1, 2) for t in (q, k))  # (B, heads, T, D)
        v = v.unflatten(-1, (-1, self.v_dim)).transpose(1, 2)
        if c.qk_norm == "head":
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = self.rotate(q, rope), self.rotate(k, rope)
        if cache is not None:
            k, v = cache.update(k, v, self.layer)

        scale = c.attention_scale or self.qk_dim**-0.5
        scaling = getattr(c, "rope_scaling", None) or {}
        if c.kv_rank and "mscale_all_dim" in scaling:  # DeepSeek sharpens the scores under YaRN
            scale *= (1 + 0.1 * scaling["mscale_all_dim"] * math.log(max(scaling["factor"], 1))) ** 2
        attended = functional.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
        out: Tensor = self.o_proj(attended.transpose(1, 2).flatten(2))
        return out


class SwiGLU(nn.Module):
    def __init__(self, dim: int, width: int) -> None:
        super().__init__()
        self.gate_proj = linear(dim, width)
        self.up_proj = linear(dim, width)
        self.down_proj = linear(width, dim)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))
        return out


class Router(nn.Module):
    e_score_correction_bias: Tensor

    def __init__(self, c: Any) -> None:
        super().__init__()
        self.c = c
        self.weight = nn.Parameter(torch.zeros(c.experts, c.hidden_size))
        if c.selection_bias:
            self.register_buffer("e_score_correction_bias", torch.zeros(c.experts))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each token's experts and their gates, both (N, K)."""
        c = self.c
        logits = x.float() @ self.weight.float().T
        scores = logits.sigmoid() if c.router == "sigmoid" else logits.softmax(-1)
        values = scores + self.e_score_correction_bias if c.selection_bias else scores

        # A group is worth its best value, or under sigmoid scores its best two. Only the best groups offer experts.
        groups = values.view(len(x), c.expert_groups, -1)
        worth = groups.topk(min(2 if c.router == "sigmoid" else 1, groups.shape[-1])).values.sum(-1)
        kept = torch.zeros_like(worth, dtype=torch.bool).scatter(1, worth.topk(c.top_groups).indices, True)
        ids = groups.masked_fill(~kept[..., None], -math.inf).flatten(1).topk(c.num_experts_per_tok).indices

        gates = scores.gather(1, ids)
        if c.renormalize:
            gates = gates / (gates.sum(-1, keepdim=True) + 1e-20)
        return ids, (gates * c.routed_scale).to(x.dtype)


class Experts(nn.Module):
    """A layer's experts are SwiGLU MLPs whose matrices are stacked, as in transformers 5 and as PEFT expects."""

    def __init__(self, c: Any) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.zeros(c.experts, 2 * c.expert_dim, c.hidden_size))
        self.down_proj = nn.Parameter(torch.zeros(c.experts, c.hidden_size, c.expert_dim))

    def forward(self, x: Tensor, ids: Tensor, gates: Tensor) -> Tensor:
        out = torch.zeros_like(x)
        for e, (up, down) in enumerate(zip(self.gate_up_proj, self.down_proj)):
            token, slot = torch.where(ids == e)
            h1, h3 = (x[token] @ up.T).chunk(2, -1)
            out = out.index_add(0, token, gates[token, slot, None] * (functional.silu(h1) * h3) @ down.T)
        return out


class MixtureOfExperts(nn.Module):
    def __init__(self, c: Any) -> None:
        super().__init__()
        self.gate = Router(c)
        self.experts = Experts(c)
        shared_width = c.shared_dim or c.shared_experts * c.expert_dim
        self.shared_experts = SwiGLU(c.hidden_size, shared_width) if shared_width else None
        self.shared_expert_gate = linear(c.hidden_size, 1) if c.shared_gate else None

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        out = torch.zeros_like(tokens) if self.shared_experts is None else self.shared_experts(tokens)
        if self.shared_expert_gate is not None:
            out = out * self.shared_expert_gate(tokens).sigmoid()
        routed = self.experts(tokens, *self.gate(tokens))
        return torch.add(out, routed).view_as(x)


class Layer(nn.Module):
    def __init__(self, c: Any, layer: int) -> None:
        super().__init__()
        self.residual_scale: float = c.residual_scale
        self.input_layernorm = nn.RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.self_attn = Attention(c, layer)
        self.post_attention_layernorm = nn.RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.mlp = SwiGLU(c.hidden_size, c.intermediate_size) if layer < c.dense_layers else MixtureOfExperts(c)

    def forward(self, x: Tensor, rope: tuple[Tensor, Tensor], visible: Tensor, cache: Any) -> Tensor:
        x = x + self.residual_scale * self.self_attn(self.input_layernorm(x), rope, visible, cache)
        x = x + self.residual_scale * self.mlp(self.post_attention_layernorm(x))
        return x


class TrainMoeForCausalLM(PreTrainedModel, GenerationMixin):  # type: ignore[no-untyped-call]
    config_class = TrainMoeConfig
    base_model_prefix = "model"
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # if the config ties them

    def __init__(self, c: Any) -> None:
        super().__init__(c)
        self.model: Any = nn.Module()
        self.model.embed_tokens = nn.Embedding(c.vocab_size, c.hidden_size)
        self.model.rotary_emb = rotary_embedding(c)
        self.model.layers = nn.ModuleList(Layer(c, layer) for layer in range(c.num_hidden_layers))
        self.model.norm = nn.RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.lm_head = linear(c.hidden_size, c.vocab_size)
        self.post_init()  # type: ignore[no-untyped-call]

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        labels: Tensor | None = None,
        use_cache: bool = False,
        **_: Any,
    ) -> Any:
        c = self.config
        cache = DynamicCache() if use_cache and past_key_values is None else past_key_values
        past = 0 if cache is None else cache.get_seq_length()
        keys = torch.arange(past + input_ids.shape[1], device=input_ids.device)
        distance = keys[past:, None] - keys
        visible = (distance >= 0) & (distance < (c.window or math.inf))
        if attention_mask is not None:  # a padding token sees only itself
            visible = visible & attention_mask.bool()[:, None, None] | (distance == 0)

        x = self.model.embed_tokens(input_ids) * c.embedding_scale
        rope = self.model.rotary_emb(x, keys[None, past:] if position_ids is None else position_ids)
        for layer in self.model.layers:
            x = layer(x, rope, visible, cache)
        logits = self.lm_head(self.model.norm(x)) / c.logit_divisor

        loss: Any = None
        if labels is not None:
            loss = functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        return CausalLMOutputWithPast(loss=loss, logits=logits, past_key_values=cache)
