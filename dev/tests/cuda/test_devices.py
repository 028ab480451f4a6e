"""Choosing a device, building for one, and the check at start."""

import json
import os
import subprocess
import sys

import pytest
from simulated import (
    ONLY_PTX,
    ROOT,
    SIMULATE,
    TINY,
    TRAINER,
    check_refused,
    copy_of_the_project,
    json_lines,
    make,
    run,
    succeeded,
    train,
)

HOPPER = {"GPUSIM_ARCH": 90}
UNUSABLE = [
    ("", {"GPUSIM_GPUS": 0}, ["no GPU is visible", "CUDA_VISIBLE_DEVICES"]),
    ("", {"GPUSIM_ARCH": 75}, ["sm_75", "sm_80 or later"]),
    ("--head-dim 48", {}, ["heads of 48", "--head-dim 32, 64 or 128"]),
    ("--expert-dim 20", {}, ["--expert-dim from 20 to 24"]),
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


def test_with_the_real_libraries_and_no_card(tmp_path):
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([TRAINER, *TINY.split()], cwd=tmp_path, env=env, capture_output=True, text=True, check=True)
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
    assert "experts by mma; for MFU, give --peak-tflops" in out and "MFU unknown" in out and "--gpus 4 uses all" in out
    step = json_lines(tmp_path / "one/log.jsonl")[0]
    assert step["mfu"] is None and step["comm_ms"] == 0
    assert json.loads((tmp_path / "one/settings.json").read_text())["device"] == "cuda"

    out = succeeded(train("--gpus 2 --ep 2 --comm-sms 13 --peak-tflops 3 --profile --out two", tmp_path))
    assert "8 of 108 for NCCL at most, and 100 to compute" in out and "--gpus 2 --ep 2 --out two --resume" in out
    assert all(f"\n{name} " in out for name in ("attention backward", "experts", "all-to-all", "all-gather", "adamw"))
    step = json_lines(tmp_path / "two/log.jsonl")[1]
    assert step["mfu"] == pytest.approx(step["tflops"] / 6) and step["comm_ms"] > 0


def test_wgmma_is_offered_on_hopper_alone(tmp_path):
    out = succeeded(train("--no-save", tmp_path, **HOPPER))
    assert "experts by mma" in out and "--gemm wgmma" in out
    out = succeeded(train("--no-save --gemm wgmma", tmp_path, **HOPPER))
    assert "experts by wgmma" in out and "--gemm wgmma" not in out
    assert "wgmma" not in succeeded(train("--no-save", tmp_path))
    check_refused(train("--gemm wgmma", tmp_path), "needs a Hopper card", "sm_80", "--gemm mma")


def test_automatic_micro_batch_follows_the_device(tmp_path):
    flags = "--seq-len 512 --batch 64 --dry-run --device cuda"
    assert json.loads(succeeded(train(flags, tmp_path)))["micro_batch"] == 64
    small = json.loads(succeeded(train(flags, tmp_path, GPUSIM_MEMORY=20e6)))
    assert small["micro_batch"] < 64 and small["memory_per_rank"]["total"] < 20e6


# ----------------------------------------------------------------------------------------------------------------------
# Builds


def test_build_without_nccl(tmp_path):
    assert "nccl" not in make(copy_of_the_project(tmp_path), "train_moe", "NCCL=0", ONLY_PTX)
    assert "device      cuda" in succeeded(train("", tmp_path, tmp_path / "train_moe"))
    check_refused(train("--gpus 2", tmp_path, tmp_path / "train_moe"), "need NCCL", "NCCL_HOME")
    check_refused(train("--gemm wgmma", tmp_path, tmp_path / "train_moe", **HOPPER), "CUDA_ARCHS=90", "--gemm mma")
    assert "left out" in succeeded(run("./test_moe cuda_evaluation_and_sampling", tmp_path, CUDA_VISIBLE_DEVICES=0))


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
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{cards}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    commands = make(ROOT, "-n", f"BIN={tmp_path}", "MPI=0", PATH=f"{tmp_path}:{os.environ['PATH']}")
    built = {word.split("code=")[1] for word in commands.split() if word.startswith("arch=compute_")}
    assert built == {f"[sm_{target},compute_{target}]" for target in targets}


def test_build_finds_nccl_elsewhere(tmp_path):
    """The system's is hidden behind a header that does not compile, and a stand-in is laid out as the wheel is."""
    wheel = tmp_path / "nvidia/nccl"
    for part in ("include", "lib"):
        (wheel / part).mkdir(parents=True)
    (tmp_path / "nccl.h").write_text("#error\n")
    (wheel / "include/nccl.h").write_text("int ncclCommSplit();\n")
    source = b"int ncclCommSplit() { return 0; }"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", wheel / "lib/libnccl.so.2"], input=source, check=True)
    words = ("-n", f"BIN={tmp_path}", "MPI=0")
    commands = make(ROOT, *words, CPATH=tmp_path, NCCL_HOME="/nowhere")
    assert "WITH_NCCL" not in commands and "NCCL_HOME=/nowhere has no" in commands
    for env in ({"NCCL_HOME": wheel}, {"PYTHONPATH": tmp_path, "CPATH": tmp_path}):
        commands = make(ROOT, *words, **env)
        assert f"-DWITH_NCCL -I{wheel}/include" in commands and f"-rpath,{wheel}/lib," in commands


# ----------------------------------------------------------------------------------------------------------------------
# Faults that must not go unnoticed. One build has them all, and FAULT picks one. LATE spares the check at start.

FAULTS = [
    (
        "moe/cuda/card.cuh",
        "static struct {\n    Card card;",
        """static bool checking;
        static bool fault(const char *name) {
            return equal(environment("FAULT", ""), name) && !(checking && getenv("LATE"));
        }
        static struct { Card card;""",
    ),
    ("moe/cuda/memory.cuh", "const Plan *real =", "checking = plan->stands_for; const Plan *real ="),
    ("train_moe.cu", "m->plan->aux_loss * weight", 'm->plan->aux_loss * weight * !fault("balancing")'),
    ("train_moe.cu", "e.h, e.rows.gate, e.H}", 'e.h, fault("gate") ? ones(e) : e.rows.gate, e.H}'),
    (
        "train_moe.cu",
        "// The epilogue of g =",
        """static const float *ones(const Experts &e) {
            static float *at;
            if (!at) CUDA(cudaMalloc(&at, 4 << 16)), copy(at, std::vector<float>(1 << 16, 1).data(), 1 << 16);
            return e.rows.gate ? at : nullptr;
        }
        // The epilogue of g =""",
    ),
    (
        "train_moe.cu",
        "reduce_scatter(m->buckets",
        'if (!fault("replica") || bucket != expert_bucket(1)) reduce_scatter(m->buckets',
    ),
    (
        "train_moe.cu",
        "all_gather(m->buckets[bucket]",
        'if (!fault("stale") || bucket != expert_bucket(1)) all_gather(m->buckets[bucket]',
    ),
    (
        "train_moe.cu",
        "    Attention a = attention_of(l->",
        '    if (fault("edit")) zero(m->s.dattended, 512);\n    Attention a = attention_of(l->',
    ),
    (
        "moe/cuda/gemm_choice.cuh",
        "    if (method < TOGETHER)",
        """if (FORM == AT_B && (fault("gemm") || fault(method < TOGETHER ? "mma" : "wgmma"))) return;
        if (method >= TOGETHER && fault("crash")) CUDA(cudaErrorUnknown);
        while (method >= TOGETHER && fault("stall")) sched_yield();
        if (method < TOGETHER)""",
    ),
]


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    folder = copy_of_the_project(tmp_path_factory.mktemp("faulty"))
    for name, old, new in FAULTS:
        source = (folder / name).read_text()
        assert source.count(old) == 1, old
        (folder / name).write_text(source.replace(old, new))
    make(folder, "train_moe", ONLY_PTX.replace("_80", "_90a"))
    succeeded(run("./test_moe cuda_short", folder, **HOPPER))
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
    result = run(f"./test_moe {test}", faulty, FAULT=fault, LATE=1, **HOPPER, TMPDIR=tmp_path)
    assert result.returncode == 1 and "exited with" not in result.stdout, result.stdout
    assert tensor in result.stdout or "grad_norm is" in result.stdout, result.stdout


@pytest.mark.parametrize(("fault", "gpus"), [("balancing", 1), ("gate", 1), ("edit", 1), ("replica", 2), ("stale", 2)])
def test_the_check_at_start_catches(faulty, tmp_path, fault, gpus):
    result = train(f"--gpus {gpus}", tmp_path, faulty / "train_moe", FAULT=fault, **HOPPER)
    check_refused(result, "disagrees with the CPU's", "train_moe.cu")
    assert not list(tmp_path.iterdir())


def test_a_wrong_gemm_gives_way_to_cublas(faulty, tmp_path):
    out = succeeded(train("--gpus 2 --ep 2 --out fallen", tmp_path, faulty / "train_moe", FAULT="gemm", **HOPPER))
    assert "experts by cublas" in out and "grouped GEMM is wrong" in out and "gradient of expert_down" in out
    succeeded(train("--gpus 2 --ep 2 --gemm cublas --out asked", tmp_path, **HOPPER))
    fallen, asked = ((tmp_path / name / "latest/model.safetensors").read_bytes() for name in ("fallen", "asked"))
    assert fallen == asked


@pytest.mark.parametrize(
    ("fault", "gpus", "cause", "instead"),
    [
        ("wgmma", 2, "gradient of expert_down", "mma"),
        ("gemm", 1, "gradient of expert_down", "cublas"),
        ("crash", 1, "unknown error", "mma"),
        ("stall", 1, "stalled for ten seconds", "mma"),
    ],
)
def test_wgmma_that_fails_its_check_names_another_gemm(faulty, tmp_path, fault, gpus, cause, instead):
    (tmp_path / "a.jsonl").write_text('{"text": "which has to be tokenized, into the run\'s folder"}\n' * 20)
    result = train(
        f"--gpus {gpus} --gemm wgmma --data a.jsonl --out run", tmp_path, faulty / "train_moe", FAULT=fault, **HOPPER
    )
    check_refused(result, "the wgmma kernel failed", cause, f"use --gemm {instead}")
    assert result.stderr.count("--gemm") == 1 and not (tmp_path / "run").exists()


def test_wgmma_runs_where_only_mma_is_wrong(faulty, tmp_path):
    out = succeeded(train("--gemm wgmma", tmp_path, faulty / "train_moe", FAULT="mma", **HOPPER))
    assert "experts by wgmma" in out and "cuBLAS" not in out


# ----------------------------------------------------------------------------------------------------------------------
# The report


def test_gpu_report(tmp_path):
    command = [SIMULATE, "make", "gpu-report", f"REPORT_FLAGS=--toy --out {tmp_path}/report.md"]
    subprocess.run(command, cwd=ROOT, env={**os.environ, "GPUSIM_GPUS": "2", "GPUSIM_ARCH": "90"}, check=True)
    report = (tmp_path / "report.md").read_text()
    rows = (
        "| collapsed | large |",
        "| fine | cublas |",
        "attention backward",
        "| 2 | 2 |",
        "| 1 | 8 |",
        "transformers 5",
        "| collapsed | together, 3 stages |",
        "| balanced | in turns, 7 stages |",
        "| even | cuBLAS, batched |",
        "| even | PyTorch's grouped_mm |",
    )
    assert all(row in report for row in (*rows, "This is the simulator", "1 passed", "No part failed")), report
    assert "Left out" not in report


def test_gpu_report_goes_on_past_failures(tmp_path):
    (tmp_path / "train_moe").write_text("#!/bin/sh\necho no card\nexit 1\n")
    (tmp_path / "test_moe").write_text("#!/bin/sh\nsleep 100\n")
    for name in ("train_moe", "test_moe"):
        (tmp_path / name).chmod(0o755)
    result = run(
        f"{sys.executable} -S {ROOT}/dev/gpu_report.py --toy --seconds 40 --bench {ROOT}/build/bench_experts", tmp_path
    )
    report = (tmp_path / "gpu-report.md").read_text()
    assert result.returncode == 1 and "These parts failed: Machine, Tests, Whole steps, Several GPUs, wgmma:" in report
    assert all(
        part in report for part in ("no card", "ran out of time", "| balanced | small |", "| fine | mma | FAILED")
    )
