"""Our LoRA against PEFT's, on the tiny models of dev/fixtures. Needs `make all MPI=1`, transformers and peft."""

import json
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file
from support import MPIRUN, PROGRAMS, ROOT, TRAINER, log_records, run
from transformers import AutoModelForCausalLM

FIXTURES = sorted(path.parent.name for path in (ROOT / "dev/fixtures").glob("*/expected.json"))
BATCH, SEQ_LEN = 4, 7
# With beta1 = 0 and no clipping, the first moment after one step is the gradient.
ONE_STEP = (
    f"--device cpu --peak-tflops 1 --data ids.npy --val-data ids.npy --no-shuffle --batch {BATCH} --seq-len {SEQ_LEN}"
)
ONE_STEP += (
    " --steps 1 --beta1 0 --clip 0 --aux-loss 0 --z-loss 0 --lr 0.01 --schedule constant --warmup 0 --sample-tokens 0"
)
IDS = torch.randint(29, (BATCH * SEQ_LEN + 1,), generator=torch.Generator().manual_seed(1))


@pytest.fixture(autouse=True)
def in_a_folder_with_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("ids.npy", IDS.numpy())


def load(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, trust_remote_code=True, attn_implementation="eager", experts_implementation="eager"
    )


def loss_of(model):
    logits = model(input_ids=IDS[:-1].view(BATCH, SEQ_LEN)).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), IDS[1:])


def random_adapter(base, config):
    """Has PEFT make an adapter in which B is not zero, so that every term matters, and save it as theirs/."""
    torch.manual_seed(1)
    config.inference_mode = False
    config.base_model_name_or_path = None
    model = peft.get_peft_model(load(base), config)
    for weight in model.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.15)
    model.save_pretrained("theirs")
    return model


def our_config(base):
    run(f"{TRAINER} {ONE_STEP} --init {base} --lora 3 --lora-alpha 5 --steps 0 --out fresh")
    return peft.LoraConfig.from_pretrained("fresh/latest")


def check_gradients(model, out):
    loss = loss_of(model)
    loss.backward()
    assert log_records(out, "loss")[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    ours = load_file(f"{out}/latest/trainer/adam_m.bin")
    theirs = {name.replace(".default", ""): w.grad for name, w in model.named_parameters() if w.requires_grad}
    assert ours.keys() == theirs.keys()
    # DeepSeekMoE's own matrix is half of the one in the file, and so is its B.
    is_doubled = json.loads(Path(out, "settings.json").read_text())["family"] == "deepseek_moe"
    for name, gradient in theirs.items():
        factor = 2 if is_doubled and name.endswith("shared_expert.down_proj.lora_B.weight") else 1
        assert (ours[name] - factor * gradient).abs().max() <= 2e-5 * factor * gradient.abs().max(), name


@pytest.mark.parametrize("name", FIXTURES)
def test_adapters_go_both_ways_with_equal_gradients(name):
    base = Path("base/latest")  # a copy, which has its class if transformers lacks one
    run(f"{TRAINER} {ONE_STEP} --init {ROOT}/dev/fixtures/{name} --steps 0 --out base")
    model = random_adapter(base, our_config(base))
    assert (
        load_file("theirs/adapter_model.safetensors").keys()
        == load_file("fresh/latest/adapter_model.safetensors").keys()
    )
    run(f"{TRAINER} {ONE_STEP} --init theirs --out ours --export merged")
    check_gradients(model, "ours")

    tuned = peft.PeftModel.from_pretrained(load(base), "ours/latest")
    assert loss_of(tuned).item() == pytest.approx(log_records("ours", "val_loss")[0]["val_loss"], rel=1e-5)
    want = tuned.merge_and_unload().state_dict()
    for key, weight in load("merged").state_dict().items():
        assert torch.allclose(weight, want[key], rtol=2**-8, atol=1e-7), key


@pytest.mark.parametrize("flags", ["--ep 2", "--ep 2 --recompute --micro-batch 1", "--ep 1"])
def test_adapters_over_ranks(flags):
    """An expert's two matrices are square here, as Granite's gate_up_proj is, so no shape shows a wrong transpose."""
    shape = "--family granitemoe --layers 2 --dim 16 --heads 2 --experts 4 --expert-dim 8 --vocab 29"
    run(f"{TRAINER} {ONE_STEP} {shape} --no-save --export base")
    model = random_adapter("base", our_config("base"))
    run(f"{MPIRUN} -np 4 {TRAINER} {ONE_STEP} --init theirs --out ours --export merged {flags}")
    check_gradients(model, "ours")
    run(f"{TRAINER} {ONE_STEP} --init ours --steps 0 --export alone")
    assert Path("merged/model.safetensors").read_bytes() == Path("alone/model.safetensors").read_bytes()

    run(f"{MPIRUN} -np 4 {TRAINER} --device cpu --out ours --resume --steps 2")
    run(f"{MPIRUN} -np 4 {TRAINER} {ONE_STEP} --init theirs --out whole --steps 2 {flags}")
    adapters = [Path(out, "latest/adapter_model.safetensors").read_bytes() for out in ("ours", "whole")]
    assert adapters[0] == adapters[1]


def test_an_adapter_of_the_usual_kind_loads():
    base = ROOT / "dev/fixtures/qwen3_moe"
    usual = {"target_modules": ["q_proj", "v_proj"], "use_rslora": True, "init_lora_weights": "gaussian"}
    model = random_adapter(base, peft.LoraConfig(r=4, lora_alpha=6, **usual))
    run(f"{TRAINER} {ONE_STEP} --init theirs --out ours")
    assert log_records("ours", "loss")[0]["loss"] == pytest.approx(loss_of(model).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_dora", True),
        ("init_lora_weights", "pissa"),
        ("init_lora_weights", "olora"),
        ("target_parameters", ["mlp.experts.gate_up_proj"]),
    ],
)
def test_adapters_of_other_kinds_are_refused(key, value):
    random_adapter(ROOT / "dev/fixtures/qwen3_moe", peft.LoraConfig(r=4, target_modules=["q_proj"], **{key: value}))
    error = run(f"{TRAINER} {ONE_STEP} --init theirs", status=1).stderr
    assert f'"{key}"' in error and "merge_and_unload" in error


def test_bench_races_peft_and_generate():
    """This runs at toy sizes, and measures nothing."""
    flags = f"--programs {PROGRAMS} --toy --rounds 1 --only lora sampling"
    rows = run(f"{sys.executable} {ROOT}/dev/bench/bench.py {flags}").stdout
    assert all(f"{mode} " in rows for mode in ("grouped_mm", "eager", "float32", "bfloat16"))
