"""Muon against torch.optim.Muon, questions against lm-eval, and traces against transformers.

These need `make all MPI=1`, and the Hugging Face hub for SmolLM2.
"""

import json
import random
from pathlib import Path

import bench
import lm_eval
import numpy as np
import pytest
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.tasks.hellaswag.utils import process_docs
from safetensors.torch import load_file
from support import MPIRUN, ROOT, TEXT, TRAINER, json_lines, log_records, run
from transformers import AutoModelForCausalLM

QUIET = "--device cpu --peak-tflops 1 --sample-tokens 0"


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(flags, ranks=1):
    return run(f"{f'{MPIRUN} -np {ranks}' if ranks > 1 else ''} {TRAINER} {QUIET} {flags}").stdout


# ----------------------------------------------------------------------------------------------------------------------
# Muon


def torchs_updates(befores, gradients):
    weight = torch.nn.Parameter(befores[0].clone())
    muon = torch.optim.Muon([weight], lr=0.01, momentum=0.9, weight_decay=0.5, adjust_lr_fn="match_rms_adamw")
    updates = []
    for before, gradient in zip(befores, gradients, strict=True):
        weight.data.copy_(before)
        weight.grad = gradient.clone()
        muon.step()
        updates.append(weight.data - before)
    return torch.stack(updates)


@pytest.mark.parametrize(("ranks", "ep"), [(1, 1), (2, 1), (2, 2), (3, 1), (4, 2), (4, 4)])
def test_muon_equals_torchs(ranks, ep, monkeypatch):
    """Each step's gradient is read back from our moments, and given to torch with the weights from before the step.

    torch iterates in bf16, so it also runs without that cast. We may be as far from the first as the second is.
    """
    shape = "--family deepseek_v3 --layers 2 --dim 32 --heads 2 --experts 4 --expert-groups 1 --expert-dim 24"
    flags = f"{shape} --data {TEXT} --seq-len 64 --batch 12 --eval-every 0 --save-every 1 --keep 0 --clip 0"
    flags += " --optimizer muon --momentum 0.9 --lr 0.01 --weight-decay 0.5 --schedule constant --warmup 0"
    train(f"{flags} --steps 0 --out start")
    train(f"{flags} --steps 3 --ep {ep} --out run", ranks)
    folders = ["start/latest", *(f"run/step-00000{step}" for step in (1, 2, 3))]
    weights = [load_file(f"{folder}/model.safetensors") for folder in folders]
    moments = [load_file(f"{folder}/trainer/adam_m.bin") for folder in folders[1:]]
    names = moments[0].keys() - load_file("run/latest/trainer/adam_v.bin").keys()
    assert names == {name for name, w in weights[0].items() if "_proj" in name and w.ndim == 2}

    for name in names:
        gradients = [(moments[i][name] - (0.9 * moments[i - 1][name] if i else 0)) / 0.1 for i in range(3)]
        befores = [weights[step][name] for step in range(3)]
        as_it_is = torchs_updates(befores, gradients)
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
            in_fp32 = torchs_updates(befores, gradients)
        ours = torch.stack([weights[step + 1][name] - befores[step] for step in range(3)])
        assert (ours - in_fp32).norm() <= 1e-4 * in_fp32.norm(), name
        assert (ours - as_it_is).norm() <= 1.01 * (in_fp32 - as_it_is).norm(), name


# ----------------------------------------------------------------------------------------------------------------------
# Questions


def made_up_questions():
    """No ending is much likelier than another, so any token out of place would change some answers."""
    rng = random.Random(1)
    words = ["the", "cat", "opens", "slowly", "42", "naïve", "東京", "don't", ",", ".", "Blue", "[header]", "[title]"]

    def phrase(most):
        return " ".join(rng.choices(words, k=rng.randint(1, most)))

    for i in range(40):
        context = phrase(16) + rng.choice(["", "", " ", "\n", ":"])
        endings = [f"so {phrase(3)}" for _ in range(rng.randint(2, 4))]
        yield {"ctx": context if i else "", "endings": endings, "label": rng.randrange(len(endings))}


def as_hellaswag(question):
    first, _, last = question["ctx"].partition(" ")
    return question | {"activity_label": "Roof", "ctx_a": first, "ctx_b": last, "label": str(question["label"])}


@pytest.mark.parametrize(("hellaswag", "seq_len", "ranks"), [(False, 20, 1), (True, 128, 2)])
def test_accuracy_equals_lm_evals(hellaswag, seq_len, ranks):
    """A --seq-len of 20 cuts some contexts, as lm-eval's max_length does."""
    questions = [as_hellaswag(q) if hellaswag else q for q in made_up_questions()]
    Path("q.jsonl").write_text("".join(f"{json.dumps(q)}\n" for q in questions))
    smollm2 = bench.from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    train(f"--init {smollm2} --steps 0 --seq-len {seq_len} --eval-choices q.jsonl --no-save --out run", ranks)
    (ours,) = log_records("run", "choice_acc")

    task = {
        "task": "ours",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(Path("q.jsonl").resolve()), "cache_dir": "cache"},
        "test_split": "train",
        "output_type": "multiple_choice",
        "doc_to_text": "query" if hellaswag else "ctx",
        "doc_to_choice": "choices" if hellaswag else "endings",
        "doc_to_target": "gold" if hellaswag else "label",
        "process_docs": process_docs if hellaswag else None,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    model = HFLM(smollm2, dtype="float32", device="cpu", max_length=seq_len, batch_size=16)
    tasks = TaskManager(include_defaults=False).load([task])
    theirs = lm_eval.evaluate(model, tasks, bootstrap_iters=0)["results"]["ours"]
    assert ours["choice_acc"] == pytest.approx(theirs["acc,none"])
    assert ours["choice_acc_norm"] == pytest.approx(theirs["acc_norm,none"])


# ----------------------------------------------------------------------------------------------------------------------
# Traces


def test_trace_equals_transformers():
    folder = ROOT / "dev/fixtures/qwen3_moe"
    np.save("ids.npy", np.random.default_rng(1).integers(29, size=40))
    train(f"--init {folder} --steps 0 --val-data ids.npy --seq-len 7 --trace t.jsonl", ranks=2)
    lines = json_lines("t.jsonl")
    assert [token for line in lines for token in line["tokens"][1:]] == np.load("ids.npy")[1:].tolist()

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    routed = []
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(lambda module, inputs, outputs: routed.append(outputs))
    for line in lines:
        routed.clear()
        tokens = torch.tensor(line["tokens"])
        logprobs = model(tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])
        assert line["logprob"][0] is None
        assert line["logprob"][1:] == pytest.approx(logprobs.flatten().tolist(), rel=1e-5)
        assert line["experts"] == torch.stack([ids for _, _, ids in routed], 1).tolist()
        assert torch.allclose(torch.tensor(line["gates"]), torch.stack([gates for _, gates, _ in routed], 1), rtol=1e-3)
