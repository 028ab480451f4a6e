"""Seeded random combinations of features. Each is refused at its start by name, or else it matches one process, resumes
to the same bits, and loads in transformers or PEFT. COMBINATIONS=500 tries more of them.

Needs `make all MPI=1`, transformers and peft.
"""

import json
import os
import random
import re
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file
from support import MPIRUN, TEXT, TRAINER, families, log_records, run
from transformers import AutoModelForCausalLM

SHAPE = "--layers 2 --dim 32 --heads 2 --experts 8 --expert-dim 8"
COMMON = "--device cpu --peak-tflops 1 --sample-tokens 0 --seq-len 24"
TRAINING = "--batch 8 --steps 3 --lr 0.003 --adam-eps 1e-3 --save-every 1 --keep 0 --eval-tokens 100"
SWITCHES = [
    ["--router softmax", "--router sigmoid"],
    ["--renormalize", "--renormalize=false"],
    ["--qk-norm none", "--qk-norm head", "--qk-norm whole"],
    ["--qkv-bias"],
    ["--rotary-fraction 0.5"],
    ["--shared-experts 1", "--shared-experts 2 --shared-gate", "--shared-gate"],
    ["--dense-layers 1"],
    ["--expert-groups 4"],
    ["--kv-rank 8", "--kv-rank 8 --q-rank 8"],
    ["--tie-embeddings"],
    ["--top-k 1", "--top-k 3"],
    ["--bias-rate 0.001"],
]
DATA = [
    "--data a.txt",
    "--data documents.jsonl --doc-mask",
    "--data examples.jsonl",
    "--mix 2:a.txt --mix 1:documents.jsonl",
    "--mix 1:documents.jsonl --mix 1:examples.jsonl --doc-mask",
]
TUNING = ["", "", "--lora 4", "--lora 2 --freeze attention", "--freeze embedding,experts", "--freeze router,norms"]
LAYOUTS = [(2, 1), (2, 2), (4, 2), (4, 4)]
IDS = torch.randint(256, (2 * 24 + 1,), generator=torch.Generator().manual_seed(1))


@pytest.fixture(autouse=True)
def in_a_folder_with_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    text = TEXT.read_text()[:4000]
    pieces = [text[at : at + 5 + at % 13] for at in range(0, len(text), 20)]
    Path("a.txt").write_text(text)
    Path("documents.jsonl").write_text("".join(json.dumps({"text": piece}) + "\n" for piece in pieces))
    examples = ({"prompt": piece[:3], "completion": piece[3:]} for piece in pieces)
    Path("examples.jsonl").write_text("".join(json.dumps(example) + "\n" for example in examples))
    np.save("ids.npy", IDS.numpy())


def is_refused(result):
    """A refusal is one message that names a flag, before anything has been written."""
    if result.returncode == 0:
        return False
    [message] = [line for line in result.stderr.splitlines() if line.startswith("train_moe: ")]
    assert result.returncode == 1 and re.search(r"--\w", message) and not Path("ranks").exists(), result.stderr
    return True


def check_matches_one_process(flags, tolerance):
    run(f"{TRAINER} {flags} --out alone")
    for key in ("loss", "grad_norm", "val_loss"):
        got, want = ([record[key] for record in log_records(out, key)] for out in ("ranks", "alone"))
        assert want and got == pytest.approx(want, rel=tolerance), key

    # After one step, the first moment is a multiple of the gradient.
    got, want = (load_file(f"{out}/step-000001/trainer/adam_m.bin") for out in ("ranks", "alone"))
    assert got.keys() == want.keys()
    largest = max(moment.abs().max() for moment in want.values())
    for name, moment in want.items():
        assert (got[name] - moment).abs().max() <= tolerance * largest, name


def check_resumes(launch):
    shutil.copytree("ranks", "resumed", symlinks=True, ignore=shutil.ignore_patterns("step-00000[23]"))
    run(f"{launch} --device cpu --peak-tflops 1 --out resumed --resume")
    files = [*Path("ranks/latest").glob("*.safetensors"), *Path("ranks/latest").glob("trainer/adam_*")]
    assert len(files) >= 2  # an adapter under Muon has no second moment
    for file in files:
        assert file.read_bytes() == Path("resumed", *file.parts[1:]).read_bytes(), file


def check_loads(is_adapter):
    model = AutoModelForCausalLM.from_pretrained(
        "base/latest" if is_adapter else "ranks/latest",
        dtype=torch.float32,
        trust_remote_code=True,
        attn_implementation="eager",
        experts_implementation="eager",
    )
    if is_adapter:
        model = peft.PeftModel.from_pretrained(model, "ranks/latest")
    logits = model(input_ids=IDS[:-1].view(2, 24)).logits
    theirs = torch.nn.functional.cross_entropy(logits.flatten(0, 1), IDS[1:]).item()
    run(f"{TRAINER} {COMMON} --init ranks --steps 0 --val-data ids.npy --out judged")
    assert log_records("judged", "val_loss")[0]["val_loss"] == pytest.approx(theirs, rel=1e-5)


@pytest.mark.parametrize("seed", range(int(os.environ.get("COMBINATIONS", "12"))))
def test_combination(seed):
    rng = random.Random(seed)
    switches = [rng.choice(choices) for choices in SWITCHES if rng.random() < 0.25]
    model = " ".join([SHAPE, "--family", rng.choice(families()), *switches])
    tuning, precision = rng.choice(TUNING), rng.choice(["fp32", "fp32", "bf16"])
    ranks, ep = rng.choice(LAYOUTS)
    flags = f"{COMMON} {TRAINING} {rng.choice(DATA)} {tuning} --optimizer {rng.choice(['adamw', 'muon'])}"
    flags += f" --precision {precision} --seed {seed}"
    # Balancing over the batch depends on the layout, unless a step is one micro-batch.
    scope, micro_batch = rng.choice([("", ""), ("", "--micro-batch 1"), ("--balance-scope batch --aux-loss 0.1", "")])
    print(model, flags, scope, micro_batch, ranks, ep)

    if tuning and is_refused(run(f"{TRAINER} {COMMON} {model} --steps 0 --out base", status=None)):
        return
    flags += f" {scope} {'--init base' if tuning else model}"
    launch = f"{MPIRUN} -np {ranks} {TRAINER} --ep {ep}"
    if is_refused(run(f"{launch} {flags} {micro_batch} {rng.choice(['', '--recompute'])} --out ranks", status=None)):
        return
    check_matches_one_process(flags, 2**-8 if precision == "bf16" else 1e-4)
    check_resumes(launch)
    check_loads("--lora" in tuning)
