"""Writes what transformers computes for a tiny random model of each type, for test_moe to compare with.

    python dev/tools/make_fixtures.py dev/fixtures [NAME...]

Each folder is a model as transformers saves it, and beside that:
    gradients.safetensors   the raw gradients of the first step
    stepped.safetensors     the weights after three steps of AdamW
    expected.json           the flags, the tokens, and each step's losses and gradient norm
"""

import argparse
import contextlib
import copy
import importlib
import itertools
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

STEPS, BATCH, SEQ_LEN, VOCAB, EXPERTS = 3, 3, 11, 29, 5
AUX_LOSS, Z_LOSS, BIAS_RATE = 0.5, 0.1, 0.01
# Adam magnifies rounding in a near-zero gradient by LR / EPS, so EPS is large.
LR, BETAS, EPS, WEIGHT_DECAY, CLIP = 0.01, (0.8, 0.9), 2e-3, 0.3, 0.5
MARGIN = 1e-4  # between the last expert chosen and the next, so that rounding cannot change the choice

COMMON: dict[str, Any] = {
    "vocab_size": VOCAB,
    "hidden_size": 16,
    "intermediate_size": 10,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-3,
    "rope_theta": 300.0,
    "max_position_embeddings": SEQ_LEN,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
ROUTED: dict[str, Any] = {"num_experts_per_tok": 2, "moe_intermediate_size": 6}
GROUPED: dict[str, Any] = {**ROUTED, "n_routed_experts": 6, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
LATENT: dict[str, Any] = {
    "num_attention_heads": 2,
    "kv_lora_rank": 5,
    "q_lora_rank": 7,
    "qk_nope_head_dim": 3,
    "qk_rope_head_dim": 6,
    "v_head_dim": 4,
}
GRANITE: dict[str, Any] = {
    "embedding_multiplier": 1.7,
    "attention_multiplier": 0.3,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.3,
}

# At these sizes, each kind spares the fastest pair of channels, slows the next one partly, and slows the last fully.
SCALED: dict[str, Any] = {"factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3: dict[str, Any] = {**SCALED, "rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 3.0}
YARN: dict[str, Any] = {**SCALED, "rope_type": "yarn", "beta_fast": 4.0, "beta_slow": 0.5}

# Our own type has no defaults. These values turn every switch off.
OWN_TYPE: dict[str, Any] = {
    "model_type": "train_moe",
    "tie_word_embeddings": False,
    "head_dim": 6,
    "experts": 6,
    "num_experts_per_tok": 2,
    "expert_dim": 6,
    "router": "softmax",
    "qk_norm": "none",
    "attention_scale": 0,
    **dict.fromkeys(["renormalize", "selection_bias", "shared_gate", "qkv_bias", "rope_interleaved"], False),
    **dict.fromkeys(["shared_experts", "shared_dim", "dense_layers", "window"], 0),
    **dict.fromkeys(["kv_rank", "q_rank", "rope_dim", "v_dim"], 0),
    **dict.fromkeys(["expert_groups", "top_groups", "routed_scale", "rotary_fraction"], 1),
    **dict.fromkeys(["embedding_scale", "residual_scale", "logit_divisor"], 1),
}

# A fixture has the name of its model type, unless it gives one.
MODELS: dict[str, dict[str, Any]] = {
    "qwen3_moe": {**ROUTED, "num_experts": EXPERTS, "norm_topk_prob": True, "head_dim": 6},
    "mixtral": {"num_local_experts": EXPERTS, "num_experts_per_tok": 3, "intermediate_size": 6},
    "olmoe": {"num_experts": EXPERTS, "num_experts_per_tok": 1, "intermediate_size": 6, "tie_word_embeddings": True},
    "qwen2_moe": {
        **ROUTED,
        "num_experts": EXPERTS,
        "shared_expert_intermediate_size": 12,
        "num_hidden_layers": 3,
        "mlp_only_layers": [0],
    },
    "glm4_moe": {
        **ROUTED,
        "n_routed_experts": EXPERTS,
        "num_hidden_layers": 3,
        "head_dim": 4,
        "routed_scaling_factor": 2.5,
        "partial_rotary_factor": 1.0,
    },
    "qwen3": {"head_dim": 6, "tie_word_embeddings": True},
    "llama": {"num_key_value_heads": 1},
    "llama3": {"model_type": "llama", "head_dim": 6, "rope_scaling": LLAMA3, "max_position_embeddings": 128},
    "mistral": {"sliding_window": SEQ_LEN, "rope_scaling": {"rope_type": "linear", "factor": 2.5}},
    "granite": GRANITE,
    "granitemoe": {
        **GRANITE,
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "intermediate_size": 6,
        "tie_word_embeddings": True,
    },
    "qwen2": {"head_dim": 6, "rope_scaling": YARN, "max_position_embeddings": 128},
    "qwen2_moe_released": {
        **ROUTED,
        "model_type": "qwen2_moe",
        "num_experts": EXPERTS,
        "shared_expert_intermediate_size": 9,
    },
    "glm4_moe_released": {
        **ROUTED,
        "model_type": "glm4_moe",
        "n_routed_experts": EXPERTS,
        "head_dim": 8,
        "attention_bias": True,
        "use_qk_norm": True,
    },
    "deepseek_v2": {
        **GROUPED,
        **LATENT,
        "q_lora_rank": None,
        "kv_lora_rank": 8,  # this class needs both of these to be even
        "qk_nope_head_dim": 2,
        "topk_method": "group_limited_greedy",
        "routed_scaling_factor": 1.5,
        "rope_scaling": {**YARN, "mscale": 0.5, "mscale_all_dim": 0.8},
        "max_position_embeddings": 128,
    },
    "deepseek_v3": {**GROUPED, **LATENT, "first_k_dense_replace": 1, "routed_scaling_factor": 2.2},
    "glm4_moe_lite": {**ROUTED, **LATENT, "n_routed_experts": EXPERTS, "rope_interleave": False},
    "train_moe": {
        **OWN_TYPE,
        "selection_bias": True,
        "renormalize": True,
        "expert_groups": 2,
        "shared_experts": 1,
        "shared_gate": True,
        "qk_norm": "whole",
        "qkv_bias": True,
        "rotary_fraction": 0.7,
        "residual_scale": 0.6,
        "tie_word_embeddings": True,
    },
    "train_moe_latent": {
        **OWN_TYPE,
        "router": "sigmoid",
        "num_experts_per_tok": 1,
        "routed_scale": 1.5,
        "dense_layers": 1,
        "kv_rank": 5,
        "head_dim": 3,
        "rope_dim": 6,
        "v_dim": 4,
        "rope_interleaved": True,
        "qk_norm": "head",
        "qkv_bias": True,
        "embedding_scale": 1.7,
        "attention_scale": 0.3,
        "logit_divisor": 1.3,
        "rope_scaling": {**YARN, "truncate": False, "attention_factor": 1.2, "mscale_all_dim": 0.8},
        "max_position_embeddings": 128,
    },
}
DEEPSEEK_MOE = "qwen2_moe"  # this fixture has idle biases and an idle gate, as our DeepSeekMoE has when it is saved


def build_model(fixture: str) -> Any:
    settings = copy.deepcopy(COMMON | MODELS[fixture])
    model_type = settings.pop("model_type", fixture)
    if model_type == "train_moe":
        sys.path.append(str(Path(__file__).resolve().parents[2] / "moe/checkpoint"))
        ours = importlib.import_module("modeling_train_moe")
        return ours.TrainMoeForCausalLM(ours.TrainMoeConfig(**settings))
    config = transformers.AutoConfig.for_model(model_type, **settings)
    auto: Any = transformers.AutoModelForCausalLM
    return auto.from_config(config, attn_implementation="eager", experts_implementation="eager")


def random_model(fixture: str) -> Any:
    """Its weights are large enough that every term matters."""
    model = build_model(fixture)
    with torch.no_grad():
        for name, weight in model.state_dict(keep_vars=True).items():
            if fixture == DEEPSEEK_MOE and name.endswith("shared_expert_gate.weight"):
                weight.fill_(2**-40).requires_grad_(False)
            elif fixture == DEEPSEEK_MOE and name.endswith(".bias"):
                weight.zero_().requires_grad_(False)
            elif name.endswith("e_score_correction_bias"):
                weight.normal_(0, 0.1)
            else:
                weight.normal_(1 if name.endswith("norm.weight") else 0, 0.3)
    return model


class NearTieError(Exception):
    """A router's choice is so close that rounding could change it."""


def check_margin(values: Tensor, chosen: int) -> None:
    ranked = values.sort(descending=True).values
    if (ranked[..., chosen - 1] - ranked[..., chosen]).min() <= MARGIN:
        raise NearTieError


class Router:
    """Watches one router, for the losses and the bias update, which transformers leaves out or defines otherwise."""

    def __init__(self, gate: Any, config: Any) -> None:
        self.gate = gate
        self.experts: int = len(gate.weight)
        self.bias: Tensor | None = getattr(gate, "e_score_correction_bias", None)
        if config.model_type == "train_moe":
            self.sigmoid = config.router == "sigmoid"
            self.groups, self.top_groups = config.expert_groups, config.top_groups
        else:
            self.sigmoid = self.bias is not None
            self.groups, self.top_groups = getattr(config, "n_group", 1), getattr(config, "topk_group", 1)
        self.logits = self.chosen = torch.empty(0)
        gate.register_forward_hook(self.watch)

    def watch(self, _: nn.Module, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> None:
        ids = next(output for output in outputs if not output.is_floating_point())
        self.logits = (inputs[0].flatten(0, -2) @ self.gate.weight.T).view(BATCH, SEQ_LEN, self.experts)
        self.chosen = ids.view(BATCH, -1)

        values = self.logits if self.bias is None else self.scores() + self.bias
        if self.groups > 1:
            groups = values.view(BATCH, SEQ_LEN, self.groups, -1)
            worth = groups.topk(2 if self.sigmoid else 1).values.sum(-1)
            check_margin(worth, self.top_groups)
            values = groups.take_along_dim(worth.topk(self.top_groups).indices[..., None], -2).flatten(-2)
        check_margin(values, ids.shape[-1])

    def scores(self) -> Tensor:
        return self.logits.sigmoid() if self.sigmoid else self.logits.softmax(-1)

    def counts(self) -> Tensor:
        return nn.functional.one_hot(self.chosen, self.experts).sum(1).float()

    def aux_loss(self) -> Tensor:
        scores = self.scores()
        mean_score = (scores / scores.sum(-1, keepdim=True)).mean(1)
        return self.experts * (self.counts() / self.chosen.shape[1] * mean_score).sum(-1).mean()

    def z_loss(self) -> Tensor:
        return self.logits.logsumexp(-1).square().mean()

    def update_bias(self) -> None:
        if self.bias is not None:
            counts = self.counts().sum(0)
            self.bias += BIAS_RATE * (counts.mean() - counts).sign()


def save_weights(model: Any, path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        path.write_bytes((Path(folder) / "model.safetensors").read_bytes())


def stored_factor(fixture: str, name: str) -> float:
    """A qwen2_moe holds twice DeepSeekMoE's matrix, and it is DeepSeekMoE's that trains."""
    return 2 if fixture == DEEPSEEK_MOE and name.endswith("shared_expert.down_proj.weight") else 1


def write_fixture(fixture: str, folder: Path, seed: int) -> None:
    torch.manual_seed(seed)
    model = random_model(fixture)
    gradients = copy.deepcopy(model)
    folder.mkdir(parents=True, exist_ok=True)
    model.config.save_pretrained(folder)
    save_weights(model, folder / "model.safetensors")

    routers = [
        Router(gate, model.config) for name, gate in model.named_modules() if name.endswith((".gate", ".router"))
    ]
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    groups = [{"params": [w], "weight_decay": WEIGHT_DECAY if w.dim() > 1 else 0} for w in trained.values()]
    optimizer = torch.optim.AdamW(groups, lr=LR, betas=BETAS, eps=EPS)
    tokens = torch.randint(VOCAB, (STEPS * BATCH * SEQ_LEN + 1,))
    steps: list[dict[str, float]] = []
    for inputs, targets in zip(tokens[:-1].view(STEPS, BATCH, -1), tokens[1:].view(STEPS, -1), strict=True):
        loss = nn.functional.cross_entropy(model(inputs).logits.flatten(0, 1), targets)
        aux = sum((r.aux_loss() / len(routers) for r in routers), torch.zeros(()))
        z = sum((r.z_loss() / len(routers) for r in routers), torch.zeros(()))
        optimizer.zero_grad()
        torch.autograd.backward(loss + AUX_LOSS * aux + Z_LOSS * z)
        with torch.no_grad():
            for name, weight in trained.items():
                weight /= stored_factor(fixture, name)
                weight.grad *= stored_factor(fixture, name)
                if not steps:
                    gradients.get_parameter(name).copy_(weight.grad * stored_factor(fixture, name))
            norm = nn.utils.clip_grad_norm_(trained.values(), CLIP)
            assert norm > CLIP, "clipping should be active"
            optimizer.step()
            for name, weight in trained.items():
                weight *= stored_factor(fixture, name)
            for router in routers:
                router.update_bias()
        steps.append({"loss": loss.item(), "aux_loss": aux.item(), "z_loss": z.item(), "grad_norm": norm.item()})

    save_weights(gradients, folder / "gradients.safetensors")
    save_weights(model, folder / "stepped.safetensors")
    bias_rate = BIAS_RATE if any(router.bias is not None for router in routers) else 0
    flags = (
        f"--steps {STEPS} --batch {BATCH} --seq-len {SEQ_LEN} --no-shuffle --aux-loss {AUX_LOSS} --z-loss {Z_LOSS} "
        f"--bias-rate {bias_rate} --lr {LR} --schedule constant --warmup 0 "
        f"--beta1 {BETAS[0]} --beta2 {BETAS[1]} --adam-eps {EPS} --weight-decay {WEIGHT_DECAY} --clip {CLIP}"
    )
    expected = {"flags": flags, "tokens": tokens.tolist(), "steps": steps}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", choices=list(MODELS), help="the default is all")
    args = parser.parse_args()
    for fixture in args.names or MODELS:
        for seed in itertools.count(1):  # the first that gives no near tie
            with contextlib.suppress(NearTieError):
                write_fixture(fixture, args.folder / fixture, seed)
                break


if __name__ == "__main__":
    main()
