"""transformers' side of `make bench`'s part on fine-tuning. For each line of input it works once, and prints JSON.

tuning_peer.py lora MODEL TOKENS EXPERTS_IMPLEMENTATION    a step of LoRA with PEFT, in fp32, on one sequence
tuning_peer.py generate MODEL TOKENS DTYPE PROMPT_FILE     greedy sampling
"""

import importlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

transformers: Any = importlib.import_module("transformers")


def lora_step(folder: str, tokens: int, implementation: str) -> Callable[[], str]:
    """The adapters are those of train_moe --lora 16: on attention and on the experts."""
    peft = importlib.import_module("peft")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation=implementation
    )
    config = peft.LoraConfig(
        r=16,
        lora_alpha=16,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    model = peft.get_peft_model(model, config)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)

    def step() -> str:
        ids = torch.randint(model.config.vocab_size, (1, tokens))
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return ""

    return step


def generation(folder: str, tokens: int, dtype: str, prompt_file: str) -> Callable[[], str]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer(Path(prompt_file).read_text(), return_tensors="pt")

    def generate() -> str:
        ids = model.generate(**prompt, max_new_tokens=tokens, do_sample=False)
        return str(tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :]))

    return generate


def main() -> None:
    task, folder, tokens, mode, *rest = sys.argv[1:]
    work = lora_step(folder, int(tokens), mode) if task == "lora" else generation(folder, int(tokens), mode, *rest)
    work()  # the first time also allocates memory and chooses kernels
    for _ in sys.stdin:
        start = time.perf_counter()
        text = work()
        print(json.dumps({"ms": 1e3 * (time.perf_counter() - start), "text": text}), flush=True)


if __name__ == "__main__":
    main()
