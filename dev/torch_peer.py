"""Times training steps of transformers' Qwen3-MoE, in the shape that train_moe's flags give, and prints them as JSON.

A step is everything: forward, backward, clipping and fused AdamW, on fp32 weights. A GPU computes under bf16 autocast.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers

SIZES = "layers dim heads kv-heads head-dim vocab seq-len batch micro-batch experts top-k expert-dim dense-dim steps"


def build_model(a: argparse.Namespace) -> Any:
    shape: dict[str, Any] = {
        "num_hidden_layers": a.layers,
        "hidden_size": a.dim,
        "num_attention_heads": a.heads,
        "num_key_value_heads": a.kv_heads,
        "head_dim": a.head_dim,
        "vocab_size": a.vocab,
        "use_cache": False,
    }
    if a.experts:
        shape |= {"num_experts": a.experts, "num_experts_per_tok": a.top_k, "moe_intermediate_size": a.expert_dim}
        shape |= {"norm_topk_prob": True, "output_router_logits": True}
    else:
        shape |= {"intermediate_size": a.dense_dim}
    config = transformers.AutoConfig.for_model("qwen3_moe" if a.experts else "qwen3", **shape)
    choice = a.experts and int(transformers.__version__.split(".")[0]) >= 5
    factory: Any = transformers.AutoModelForCausalLM
    with torch.device(a.device):
        model = factory.from_config(config, **({"experts_implementation": a.implementation} if choice else {})).train()
    return torch.compile(model) if a.compile else model


def time_steps(a: argparse.Namespace) -> Iterator[float]:
    """Milliseconds, step after step."""
    model = build_model(a)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    while True:
        start = time.perf_counter()
        batch = torch.randint(a.vocab, (a.batch, a.seq_len), device=a.device)
        for tokens in torch.split(batch, a.micro_batch or a.batch):
            with torch.autocast(a.device, torch.bfloat16, enabled=a.device == "cuda"):
                loss = model(input_ids=tokens, labels=tokens).loss
            (loss * len(tokens) / a.batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        if a.device == "cuda":
            torch.cuda.synchronize()
        yield 1e3 * (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for size in SIZES.split():
        parser.add_argument(f"--{size}", type=int, default=0)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--implementation", choices=["eager", "grouped_mm"], default="grouped_mm", help="of experts")
    parser.add_argument("--compile", action="store_true", help="run the model under torch.compile")
    parser.add_argument(
        "--on-demand", action="store_true", help="take the steps after the first for each line of input"
    )
    a = parser.parse_args()
    torch.manual_seed(1)
    steps = time_steps(a)
    next(steps)
    versions = f"PyTorch {torch.__version__}, transformers {transformers.__version__}"
    for _ in sys.stdin if a.on_demand else [""]:
        ms = statistics.median(next(steps) for _ in range(a.steps - 1))
        result = {"ms": ms, "tokens_per_s": 1e3 * a.batch * a.seq_len / ms, "versions": versions}
        print(json.dumps(result | {"threads": torch.get_num_threads()}), flush=True)


if __name__ == "__main__":
    main()
