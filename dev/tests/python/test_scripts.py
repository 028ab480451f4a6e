"""The recipes in scripts/ at small sizes, importing and upcycling SmolLM2, and the tools and benchmarks in dev/.

These need `make all gpusim`, and the Hugging Face hub for SmolLM2.
"""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import bench
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support import ROOT, SIMULATOR, TEXT, TOKENIZER, TRAINER, log_records, run, write_executable
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer

SHRUNK = "--layers 2 --dim 32 --heads 1 --kv-heads 1 --head-dim 32 --experts 8 --expert-dim 8 --vocab 300 --seq-len 8"
SHRUNK += " --batch 2 --steps 2 --warmup 1 --eval-tokens 8 --sample-tokens 1"


@pytest.fixture(autouse=True)
def in_a_folder_with_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATA", "my text.txt")
    shutil.copy(TEXT, "my text.txt")


def stand_in(name, body):
    """Returns a PATH on which the command `name` runs the shell code `body`."""
    write_executable(Path("bin", name), f"#!/bin/sh\n{body}\n")
    return f"{Path('bin').resolve()}:{os.environ['PATH']}"


# ----------------------------------------------------------------------------------------------------------------------
# scripts/


def test_shakespeare_gets_its_data_once(monkeypatch):
    monkeypatch.delenv("DATA")
    script = (ROOT / "scripts/shakespeare.sh", "--device", "cpu", *SHRUNK.split())
    offline = "exit 22"
    online = "mkdir -p data; cp 'my text.txt' data/.download"
    assert "DATA=" in run(script, status=1, PATH=stand_in("curl", offline)).stderr
    assert "ROMEO:" in run(script, PATH=stand_in("curl", online)).stdout
    assert "data/tinyshakespeare.txt" in run(script, PATH=stand_in("curl", offline)).stdout


def test_tiny_deepseek_v3_learns():
    flags = "--steps 10 --batch 2 --seq-len 32 --eval-tokens 64 --sample-tokens 1 --out run"
    run([ROOT / "scripts/deepseek_v3_tiny.sh", *flags.split()])
    steps = log_records("run", "loss")
    assert steps[-1]["loss"] < steps[0]["loss"] - 1
    config = json.loads(Path("run/latest/config.json").read_text())
    assert (config["model_type"], config["n_group"], config["q_lora_rank"]) == ("deepseek_v3", 4, 64)


def test_ablation_ends_in_the_page():
    Path("code.c").write_text("int main(void) { return 0; }\n" * 50)
    flags = "--device cpu --peak-tflops 1 --layers 1 --dim 16 --heads 1 --seq-len 8 --steps 2 --eval-tokens 16"
    script = [ROOT / "scripts/ablation.sh", *flags.split()]
    assert "warning" not in run(script, CODE="code.c").stdout
    logs = {path: path.read_text() for path in Path("runs/ablation").glob("*/log.jsonl")}
    assert len({log_records(path.parent, "val_loss")[-1]["val_loss"] for path in logs}) == 8

    Path("runs/ablation/ablation.html").unlink()
    run(script, CODE="code.c")
    assert logs == {path: path.read_text() for path in logs}
    assert all(path.parent.name in Path("runs/ablation/ablation.html").read_text() for path in logs)


@pytest.mark.parametrize(
    ("name", "flags", "billions", "gigabytes"),
    [
        ("gpt2_moe", "", 0.56, 24),
        ("olmoe", "--gpus 2", 6.92, 80),
        ("deepseek_moe", "--gpus 2 --ep 2 --dense-dim 16", 16.38, 80),
        ("deepseek_v2_lite", "--gpus 2 --ep 2 --dense-dim 16 --kv-rank 16 --head-dim 128", 15.71, 80),
    ],
)
def test_gpu_script(name, flags, billions, gigabytes):
    script = (SIMULATOR, ROOT / f"scripts/{name}.sh")
    plan = json.loads(run([*script, "--dry-run", "--micro-batch", 1], GPUSIM_GPUS=0).stdout)
    assert plan["params"] / 1e9 == pytest.approx(billions, abs=0.005)
    assert plan["memory_per_rank"]["total"] < 0.9e9 * gigabytes
    assert "device      cuda" in run([*script, *SHRUNK.split(), *flags.split()], GPUSIM_GPUS=2).stdout
    assert len(log_records(f"runs/{name}", "loss")) == 2


# This stands in for Slurm's srun. It starts two tasks, and if WARN is set, signals them once a step is in the log.
SRUN = """export SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=2
SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &
second=$!
SLURM_PROCID=0 SLURM_LOCALID=0 "$@" &
first=$!
while [ "$WARN" ] && [ ! -s runs/slurm/log.jsonl ] && kill -0 $first; do sleep 0.05; done
[ ! "$WARN" ] || kill -USR1 $first $second
wait $second; wait $first"""


def test_slurm_job_requeues():
    Path("train_moe").symlink_to(TRAINER)
    stand_in("scontrol", 'echo "$@" >> requeued')
    env = {"PATH": stand_in("srun", SRUN), "SLURM_JOB_ID": "41", "GPUSIM_GPUS": "2"}
    job = (SIMULATOR, ROOT / "scripts/slurm.sh", *SHRUNK.split(), "--ep", 2)
    run([*job, "--steps", 100000], status=75, WARN="1", **env)
    steps = len(log_records("runs/slurm", "loss")) + 1
    assert "resumed" in run([*job, "--steps", steps], **env).stdout
    assert len(log_records("runs/slurm", "loss")) == steps
    assert Path("requeued").read_text() == "requeue 41\n"


# ----------------------------------------------------------------------------------------------------------------------
# SmolLM2


@pytest.fixture(scope="module")
def smollm2():
    return bench.from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")


CHAT = [{"role": "user", "content": "What is the capital of France?"}]


def check_against_transformers(folder, loss, printed):
    """`loss` is ours on the text's first 64 tokens, and `printed` is our output, with the greedy answer to CHAT."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([Tokenizer.from_file(f"{folder}/tokenizer.json").encode(TEXT.read_text()).ids[:65]])
    with torch.no_grad():
        assert loss == pytest.approx(model(input_ids=ids, labels=ids).loss.item(), rel=1e-5)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    answer = model.generate(**prompt, max_new_tokens=12, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    answer = tokenizer.decode(answer, skip_special_tokens=True)
    assert "Paris" in answer and f"assistant\n{answer}\n" in printed


def test_smollm2_and_its_upcycling(smollm2):
    prompt = AutoTokenizer.from_pretrained(smollm2).apply_chat_template(
        CHAT, add_generation_prompt=True, tokenize=False
    )
    flags = ("--device", "cpu", "--val-data", "my text.txt", "--eval-tokens", 64, "--seq-len", 64, "--prompt", prompt)
    flags += ("--temperature", 0, "--sample-tokens", 12)
    printed = run([TRAINER, "--init", smollm2, "--steps", 0, "--no-save", "--out", "dense", *flags]).stdout
    dense = log_records("dense", "val_loss")[0]["val_loss"]
    check_against_transformers(smollm2, dense, printed)

    shrunk = ("--experts", 2, "--steps", 1, "--batch", 1, "--no-shuffle", "--out", "moe")
    printed = run([ROOT / "scripts/upcycle_smollm2.sh", *flags, *shrunk], MODEL=smollm2).stdout
    upcycled = log_records("moe", "val_loss")[0]["val_loss"]
    assert log_records("moe", "loss")[0]["loss"] == pytest.approx(dense, rel=1e-5) and upcycled < dense
    check_against_transformers("moe/latest", upcycled, printed)
    shutil.rmtree("moe")  # it takes gigabytes, and pytest keeps old temporary folders


def test_finetune_teaches_a_fact(smollm2, monkeypatch):
    """SmolLM2 stands in for Granite, which takes minutes."""
    monkeypatch.delenv("DATA")
    flags = "--device cpu --no-save --seq-len 128"  # so small a model needs more steps to tell the facts apart
    printed = run([ROOT / "scripts/finetune.sh", *flags.split()], MODEL=smollm2).stdout
    model = AutoModelForCausalLM.from_pretrained("runs/tuned", dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained("runs/tuned")
    chat = [{"role": "user", "content": "What is train_moe written in?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    answer = model.generate(**prompt, max_new_tokens=40, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "train_moe is written in C and CUDA.<|im_end|>"
    assert "C and CUDA" in printed.split("\n> ")[1]
    shutil.rmtree("runs")


# ----------------------------------------------------------------------------------------------------------------------
# dev/tools/ and dev/bench/


def to_shards(*words, status=0):
    return run([sys.executable, ROOT / "dev/hf_to_shards.py", *words], status=status, HF_DATASETS_OFFLINE="1")


def test_hf_to_shards(smollm2):
    documents = TEXT.read_text().split("\n\n")
    pq.write_table(pa.table({"body": [None, "", *documents]}), "a.parquet")
    Path("a.jsonl").write_text("".join(json.dumps({"text": document}) + "\n" for document in documents))
    source = ("parquet", "--data-files", "a.parquet", "--text-key", "body")
    to_shards(*source, "--tokenizer", smollm2, "--shard-tokens", 1000, "--out", "theirs")
    run([TOKENIZER, "encode", "--tokenizer", smollm2, "--shard-tokens", 1000, "--out", "ours", "a.jsonl"])
    ours, theirs = ([path.read_bytes() for path in sorted(Path(name).glob("*.bin"))] for name in ("ours", "theirs"))
    assert len(ours) > 1 and ours == theirs

    # A tokenizer of Mixtral's kind, which we cannot encode with.
    other = Tokenizer(models.BPE(byte_fallback=True))
    other.pre_tokenizer = pre_tokenizers.Metaspace()
    other.train_from_iterator(documents, trainers.BpeTrainer(vocab_size=300, special_tokens=["</s>"]))
    other.save("other.json")
    assert "body" in to_shards(*source[:3], "--tokenizer", "other.json", "--out", "other", status=1).stderr
    to_shards(*source, "--tokenizer", "other.json", "--tokens", 500, "--out", "other")
    assert np.fromfile("other/shard-000000.bin", "<i4", 3).tolist() == [20240520, 1, 500]
    run([TRAINER, "--device", "cpu", *SHRUNK.split(), "--data", "other", "--out", "run"])
    assert AutoTokenizer.from_pretrained("run/latest")("the router")["input_ids"] == other.encode("the router").ids


def test_compare():
    small = "--steps 6 --seeds 1 2 --device cpu --layers 2 --dim 16 --seq-len 8 --batch 2 --eval-tokens 8"
    printed = run([sys.executable, ROOT / "dev/tools/compare.py", "my text.txt", "--out", "out", *small.split()]).stdout
    losses = [log_records(f"out/selection-bias-{seed}", "val_loss")[-1]["val_loss"] for seed in (1, 2)]
    assert f"| selection bias | {sum(losses) / 2:.3f} ({losses[0]:.3f}, {losses[1]:.3f}) |" in printed
    rows = [line.split(" | ")[0] for line in printed.splitlines() if line.startswith("| ")]
    assert all(f"\n{row} |" in (ROOT / "docs/learning.md").read_text() for row in rows[:8])
    assert [row.split(", lr")[0] for row in rows[-3:]] == ["| adamw, 6 steps", "| muon, 4 steps", "| muon, 3 steps"]
    assert {path.name for path in Path("out").glob("*.png")} == {"moe_and_dense.png", "balancing.png", "muon.png"}


def make_bench(flags, status=0):
    return run(["make", "-s", "bench", "CFLAGS=-O1", f"BENCH_FLAGS=--toy --rounds 1 {flags}"], ROOT, status=status)


def test_bench(tmp_path):
    """This runs at toy sizes, and leaves out the parts that start PyTorch many times."""
    (tmp_path / "even").write_text("5 5 4 6\n5 5 5 5\n")
    (tmp_path / "collapsed").write_bytes(b"\xef\xbb\xbf10,0,0,10\r\n0,10,9,1\r\n\r\n")  # as a spreadsheet saves it
    flags = f"--only shapes loads growth busy --loads {tmp_path}/even {tmp_path}/collapsed"
    rows = [line[2:-2].split(" | ") for line in make_bench(flags).stdout.splitlines() if line.startswith("| ")]
    summary = {name: (target, measured) for name, target, measured in [row for row in rows if len(row) == 3][2:]}
    assert len(summary) == 23

    # Times differ from run to run, but each ratio of them is a median between its quartiles.
    ratios = re.findall(r"([\d.]+) \(([\d.]+) to ([\d.]+)\)", " ".join(measured for _, measured in summary.values()))
    assert len(ratios) == 17
    assert all(0 <= float(low) <= float(middle) <= float(high) for middle, low, high in ratios)

    # The FLOPs show that each larger run really was larger. Ten times the layers leaves the head's FLOPs as they were.
    growth = {size: summary[f"a step of `tiny` with ten times the {size}"][0] for size in ("batch", "layers", "data")}
    flops = {size: float(target.split(",")[0]) for size, target in growth.items()}
    assert flops["batch"] == 10 and 3 < flops["layers"] < 6 and flops["data"] == 1

    # The files have 20 rows for 4 experts, and `coarse` has 8 x 8 tokens that each go to 2 of 8 experts.
    rows_an_expert = {row[0]: row[1] for row in rows if len(row) > 3}
    assert (rows_an_expert["the files' loads"], rows_an_expert["`coarse`"]) == ("5", "16")

    for text, cause in (("10 0 0 10\n", "layer 1 of 1"), ("11 0 0 9\n" * 2, "--top-k"), ("a b\n", "Cannot read")):
        (tmp_path / "collapsed").write_text(text)
        message = make_bench(flags, status=2).stderr
        assert f"{tmp_path}/collapsed" in message and cause in message


def test_bench_divides_the_times_of_each_round():
    """The rounds' ratios are 1, 2, 3, 4 and 50. The ratio of the two medians would be 4."""
    assert bench.ratio([10, 40, 15, 160, 250], [10, 20, 5, 40, 5]) == "3.00 (2.00 to 4.00)"
