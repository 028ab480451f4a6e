"""Choosing a device, building for one, and the check at start."""

import json
import os

import pytest
from planted_faults import CUDA_FAULTS
from simulated import HOPPER, MMA, ONLY_PTX, TINY, check_refused, copy_of_the_project, make, simulate, succeeded, train
from support import ROOT, TRAINER, json_lines, run, shared_library, write_executable

# Each row has flags, the simulated machine, and phrases from the reason why its GPU cannot be used.
UNUSABLE = [
    ("", {"GPUSIM_GPUS": 0}, ["no GPU is visible", "CUDA_VISIBLE_DEVICES"]),
    ("", {"GPUSIM_ARCH": 75}, ["sm_75", "sm_80 or later"]),
    ("--head-dim 48", {}, ["heads of 48", "--head-dim 32, 64 or 128"]),
    ("--head-dim 256", {}, ["heads of 256", "--head-dim 32, 64 or 128"]),
    ("--expert-dim 20", {}, ["--expert-dim from 20 to 24"]),
    ("--kv-rank 12", {}, ["--kv-rank from 12 to 16"]),
    ("--experts 520", {}, ["512 experts"]),
    ("--experts 32 --top-k 17", {}, ["at most 16"]),
    ("", {"GPUSIM_MEMORY": 1000}, ["out of memory", "nvidia-smi"]),
    ("--experts 512 --expert-dim 64", {"GPUSIM_MEMORY": 60e6}, ["MB free, and needs", "--ep"]),
]


@pytest.mark.parametrize(("flags", "env", "phrases"), UNUSABLE)
def test_unusable_gpu(tmp_path, flags, env, phrases):
    for asked in ("--device cuda", "--gpus 1"):
        check_refused(train(f"{flags} {asked}", tmp_path, **env), *phrases, "--device cpu")
    assert not list(tmp_path.iterdir())
    out = succeeded(train(f"{flags} --no-save --peak-tflops 1", tmp_path, **env))
    assert "device      cpu" in out and all(phrase in out.split("not on a GPU because")[1] for phrase in phrases)


@pytest.mark.parametrize(
    ("flags", "cause", "remedy"),
    [
        (
            "--kv-rank 8 --head-dim 192 --rope-dim 64 --v-dim 256",
            "heads of 256 for q and k, with 256 for v",
            "--head-dim 128 --rope-dim 64 --v-dim 128",
        ),
        ("--kv-rank 8 --head-dim 24 --rope-dim 8 --v-dim 32", "not 8", "--head-dim 32 --rope-dim 16 --v-dim 32"),
        ("--rotary-fraction 0.25", "not 8", "--rotary-fraction 0.5"),
    ],
)
def test_the_remedy_for_a_head_works(tmp_path, flags, cause, remedy):
    check_refused(train(f"{flags} --device cuda", tmp_path), cause, f"use {remedy}")
    assert json.loads(succeeded(train(f"{flags} {remedy} --device cuda --dry-run", tmp_path)))["device"] == "cuda"


def test_with_the_real_libraries_and_no_card(tmp_path):
    result = run(f"{TRAINER} {TINY}", tmp_path, CUDA_VISIBLE_DEVICES="")
    assert "because there is no NVIDIA driver" in result.stdout or "because no GPU is visible" in result.stdout


def test_gpus_never_fall_back(tmp_path):
    check_refused(train("--gpus 2", tmp_path, GPUSIM_GPUS=0), "no GPU is visible", "without --gpus")
    check_refused(train("--gpus 4", tmp_path, GPUSIM_GPUS=3), "--gpus is 4", "shows 3")
    check_refused(train("--gpus 4 --head-dim 6", tmp_path), "--head-dim")
    check_refused(train("--gpus 4 --ep 3", tmp_path), "--ep 3")
    check_refused(train("--gpus 100", tmp_path), "more than one machine")
    check_refused(train("--gpus 2", tmp_path, TRAIN_MOE_TIMEOUT="soon"), "TRAIN_MOE_TIMEOUT")


def test_banner_log_and_profile(tmp_path):
    out = succeeded(train("--out one", tmp_path))
    assert "experts by mma, attention by cudnn; for MFU, give --peak-tflops" in out
    assert "MFU unknown" in out and "--gpus 4 uses all" in out
    step = json_lines(tmp_path / "one/log.jsonl")[0]
    assert step["mfu"] is None and step["comm_ms"] == 0
    assert json.loads((tmp_path / "one/settings.json").read_text())["device"] == "cuda"

    out = succeeded(train("--gpus 2 --ep 2 --comm-sms 13 --peak-tflops 3 --profile --out two", tmp_path))
    assert "at most 8 of 108 for NCCL, in a step's first" in out and "--gpus 2 --ep 2 --out two --resume" in out
    assert all(f"\n{name} " in out for name in ("attention backward", "experts", "all-to-all", "all-gather", "adamw"))
    step = json_lines(tmp_path / "two/log.jsonl")[1]
    assert step["mfu"] == pytest.approx(step["tflops"] / 6) and step["comm_ms"] > 0


def test_automatic_micro_batch_follows_the_device(tmp_path):
    flags = "--seq-len 512 --batch 64 --dry-run --device cuda"
    assert json.loads(succeeded(train(flags, tmp_path)))["micro_batch"] == 64
    small = json.loads(succeeded(train(flags, tmp_path, GPUSIM_MEMORY=20e6)))
    assert small["micro_batch"] < 64 and small["memory_per_rank"]["total"] < 20e6


def test_automatic_micro_batch_uses_the_card(tmp_path):
    """OLMoE-1B-7B on eight H100s, where four sequences at a time fit and five do not."""
    model = "--family olmoe --layers 16 --dim 2048 --heads 16 --kv-heads 16 --experts 64 --top-k 8 --expert-dim 1024"
    flags = f"{model} --vocab 50304 --seq-len 4096 --gpus 8 --dry-run"
    plans = [json.loads(succeeded(train(f"{flags} --batch {8 * n}", tmp_path, **HOPPER))) for n in (128, 5)]
    assert [plan["micro_batch"] for plan in plans] == [4, 3]  # five are taken as three and two
    assert 70e9 < plans[0]["memory_per_rank"]["total"] < 81e9


def test_automatic_micro_batch_on_a_card_that_is_partly_taken(tmp_path):
    """cuBLAS's workspace of 34 MB stands for another program."""
    flags = "--vocab 20000 --seq-len 64 --batch 16 --steps 0 --device cuda"
    planned = json.loads(succeeded(train(f"{flags} --dry-run", tmp_path, GPUSIM_MEMORY=60e6)))["micro_batch"]
    succeeded(train(f"{flags} --out run", tmp_path, GPUSIM_MEMORY=60e6))
    assert 1 < json.loads((tmp_path / "run/settings.json").read_text())["micro_batch"] < planned


# ----------------------------------------------------------------------------------------------------------------------
# Builds


def test_build_without_nccl_cudnn_or_hopper(tmp_path):
    commands = make(copy_of_the_project(tmp_path), "train_moe", "NCCL=0", "CUDNN=0", ONLY_PTX)
    assert "nccl" not in commands and "cudnn" not in commands
    bare = tmp_path / "train_moe"
    check_refused(train("--gpus 2", tmp_path, bare), "need NCCL", "NCCL_HOME")
    check_refused(train("--gemm wgmma", tmp_path, bare, **HOPPER), "CUDA_ARCHS=90", "--gemm mma")
    check_refused(train("--attention cudnn", tmp_path, bare), "needs a build with cuDNN", "--attention mma")

    assert "experts by wgmma, attention by cudnn" in succeeded(train("--out run", tmp_path, **HOPPER))
    out = succeeded(train("--out run --resume --steps 3", tmp_path, bare, **HOPPER))
    assert "experts by mma, attention by mma" in out and "no code for sm_90a" in out and "build has no cuDNN" in out

    tests = "cuda_evaluation_and_sampling cuda_repeats_and_resumes_on_ranks cuda_adamw"
    out = succeeded(simulate(f"./test_moe {tests}", tmp_path, CUDA_VISIBLE_DEVICES=0))
    assert "skip cuda_evaluation_and_sampling" in out and out.endswith("1 passed, 0 failed, 2 skipped\n")


@pytest.mark.parametrize(
    ("cards", "targets"),
    [
        ("8.6\n8.6", ["86"]),
        ("9.0", ["90a"]),
        ("7.5", ["80", "90a"]),
        ("19.0", ["80", "90a"]),
        ("failed", ["80", "90a"]),
    ],
)
def test_build_targets_the_visible_card(tmp_path, cards, targets):
    write_executable(tmp_path / "nvidia-smi", f"#!/bin/sh\necho '{cards}'\n")
    commands = make(ROOT, "-n", f"BIN={tmp_path}", "MPI=0", PATH=f"{tmp_path}:{os.environ['PATH']}")
    built = {word.split("code=")[1] for word in commands.split() if word.startswith("arch=compute_")}
    assert built == {f"[sm_{target},compute_{target}]" for target in targets}


def test_build_finds_nccl_elsewhere(tmp_path):
    """The system's NCCL is hidden behind a header that does not compile, and a stand-in is laid out as in the wheel."""
    wheel = tmp_path / "nvidia/nccl"
    (wheel / "include").mkdir(parents=True)
    (tmp_path / "nccl.h").write_text("#error\n")
    (wheel / "include/nccl.h").write_text("int ncclCommSplit();\n")
    shared_library(wheel / "lib/libnccl.so.2", "int ncclCommSplit() { return 0; }")
    words = ("-n", f"BIN={tmp_path}", "MPI=0")
    commands = make(ROOT, *words, CPATH=tmp_path, NCCL_HOME="/nowhere")
    assert "WITH_NCCL" not in commands and "NCCL_HOME=/nowhere has no" in commands
    for env in ({"NCCL_HOME": wheel}, {"PYTHONPATH": tmp_path, "CPATH": tmp_path}):
        commands = make(ROOT, *words, **env)
        assert f"-DWITH_NCCL -I{wheel}/include" in commands and f"-rpath,{wheel}/lib," in commands


# ----------------------------------------------------------------------------------------------------------------------
# Our checks catch the bugs of dev/tests/planted_faults.py


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    folder = copy_of_the_project(tmp_path_factory.mktemp("faulty"))
    for edit in CUDA_FAULTS.values():
        edit.apply(folder)
    make(folder, "train_moe", ONLY_PTX)
    succeeded(simulate("./test_moe cuda_short", folder))  # with no FAULT, the build is correct
    return folder


@pytest.mark.parametrize(
    ("fault", "test", "tensor"),
    [
        ("balancing", "cuda_short", "the gradient of"),
        ("gate", "cuda_short", "the gradient of"),
        ("replica", "cuda_layouts", "expert_"),
    ],
)
def test_the_tests_catch(faulty, tmp_path, fault, test, tensor):
    result = simulate(f"./test_moe {test}", faulty, FAULT=fault, LATE=1, TMPDIR=tmp_path)
    assert result.returncode == 1 and "exited with" not in result.stdout, result.stdout
    assert tensor in result.stdout or "grad_norm is" in result.stdout, result.stdout


@pytest.mark.parametrize(
    ("fault", "gpus"),
    [("balancing", 1), ("gate", 1), ("edit", 1), ("kept", 1), ("lost", 1), ("replica", 2), ("stale", 2)],
)
def test_the_check_at_start_catches(faulty, tmp_path, fault, gpus):
    result = train(f"--gpus {gpus} {MMA}", tmp_path, faulty / "train_moe", FAULT=fault)
    check_refused(result, "disagrees with the CPU's", "train_moe.cu")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("fault", "flags"), [("documents", "--doc-mask"), ("adapter", "--lora 8")])
def test_the_check_at_start_has_the_masks_and_adapters(faulty, tmp_path, fault, flags):
    succeeded(train("--steps 0 --device cpu --export base", tmp_path))
    result = train(f"--init base {flags} {MMA}", tmp_path, faulty / "train_moe", FAULT=fault)
    check_refused(result, "disagrees with the CPU's")
