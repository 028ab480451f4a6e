"""Each outcome of choosing kernels on the card, with times and faults that GPUSIM_PLANT puts in the simulator.

Unless something is planted, all kernels take the same time.
"""

import json
import os
import signal
import time
from pathlib import Path

import pytest
from simulated import HOPPER, MMA, TINY, check_refused, simulate, start_simulated, succeeded, train
from support import TRAINER, finish, json_lines

WGMMA_GEMM, MMA_GEMM = "wgmma_gemm_kernel", " mma_gemm_kernel"
WEIGHTS = "<(GemmForm)2"  # the two products that give the weights' gradients


def choose(flags, folder, plant="", **env):
    """Trains on a Hopper card. Returns the output, and the kernels that both the banner and settings.json name."""
    out = succeeded(train(f"--out run {flags}", folder, **{**HOPPER, "GPUSIM_PLANT": plant, **env}))
    settings = json.loads((folder / "run/settings.json").read_text())
    assert f"experts by {settings['gemm']}, attention by {settings['attention']}" in out
    return out, (settings["gemm"], settings["attention"])


def remarks(out):
    return [line for line in out.splitlines() if line.startswith(("note        --", "warning"))]


def weights(folder):
    return (folder / "latest/model.safetensors").read_bytes()


@pytest.mark.parametrize(("arch", "gemm"), [(80, "mma"), (90, "wgmma")])
def test_no_flag_is_needed(tmp_path, arch, gemm):
    out, kernels = choose("", tmp_path, GPUSIM_ARCH=arch, GPUSIM_STATS=tmp_path / "stats")
    assert kernels == (gemm, "cudnn") and not remarks(out)
    ran = " ".join(kernel["name"] for kernel in json.loads((tmp_path / "stats").read_text())["kernels"])
    assert "cuDNN" in ran and (WGMMA_GEMM in ran, MMA_GEMM in ran) == (arch == 90, arch != 90)


def test_the_newer_kernels_win_unless_a_tenth_slower(tmp_path):
    """Each GEMM and each pass of attention takes 1 ms, plus what is planted."""
    out, kernels = choose("", tmp_path, f"{WGMMA_GEMM}=0.09;cuDNN=0.09")
    assert kernels == ("wgmma", "cudnn") and not remarks(out)
    (tmp_path / "slower").mkdir()
    out, kernels = choose("", tmp_path / "slower", f"{WGMMA_GEMM}=0.11;cuDNN=0.11")
    assert kernels == ("mma", "mma")
    assert remarks(out) == [
        "note        --gemm wgmma is not used, since it takes 6.66 ms a layer and mma 6",
        "note        --attention cudnn is not used, since it takes 2.22 ms a layer and mma 2",
    ]


def test_each_product_takes_its_fastest_tiling_and_no_bit_changes(tmp_path):
    three_stages, four_stages = 1024 + 3 * 49152, 1024 + 4 * 32768
    plant = f"WgmmaShape<256*SwigluForward*with {three_stages} =0;{WEIGHTS}*<128*with {four_stages} =0;gemm_kernel=1"
    out, _ = choose("--attention mma", tmp_path, plant)
    assert "up: cooperative, 3 stages; down: ping-pong, 6 stages;" in out
    assert "down weights: ping-pong, 4 stages; up weights: ping-pong, 4 stages\n" in out
    succeeded(train("--attention mma --out plain", tmp_path, **HOPPER))
    assert weights(tmp_path / "run") == weights(tmp_path / "plain")


@pytest.mark.parametrize(("arch", "tile"), [(80, "128x256"), (86, "64x128")])
def test_a_tile_that_does_not_fit_the_card_is_not_timed(tmp_path, arch, tile):
    out, _ = choose(MMA, tmp_path, "Shape<128, 256=0;Shape<64=1;Shape<128=2", GPUSIM_ARCH=arch)
    assert out.count(f": {tile}") == 6


@pytest.mark.parametrize(
    ("plant", "kernels", "flag", "cause"),
    [
        (f"{WGMMA_GEMM}{WEIGHTS}=skip", ("mma", "cudnn"), "--gemm wgmma", "gradient of expert_down"),
        ("(Gather)0, WgmmaShape<256=skip", ("mma", "cudnn"), "--gemm wgmma", "give different results"),
        (f"{WGMMA_GEMM}=fault", ("mma", "cudnn"), "--gemm wgmma", "illegal memory access"),
        (f"{WGMMA_GEMM}=hang", ("mma", "cudnn"), "--gemm wgmma", "hung for 20 s"),
        ("cuDNN=skip", ("wgmma", "mma"), "--attention cudnn", "its output differs"),
        ("cuDNN=fault", ("wgmma", "mma"), "--attention cudnn", "illegal memory access"),
        ("cuDNN=crash", ("wgmma", "mma"), "--attention cudnn", "crashed"),
    ],
)
def test_a_failure_costs_only_its_own_kernel(tmp_path, plant, kernels, flag, cause):
    out, chosen = choose("", tmp_path, plant)
    [line] = remarks(out)
    assert chosen == kernels and line.startswith(f"warning     {flag} failed") and cause in line


def test_a_shape_that_cudnn_cannot_take_is_no_failure(tmp_path):
    out, kernels = choose("--seq-len 7 --gemm mma", tmp_path)
    [line] = remarks(out)
    assert kernels == ("mma", "mma") and line.startswith("note") and "multiple of 4" in line


def test_masks_keep_our_attention(tmp_path):
    out, kernels = choose("--doc-mask --gemm mma", tmp_path)
    [line] = remarks(out)
    assert kernels == ("mma", "mma") and line.startswith("note") and "within each document" in line


@pytest.mark.parametrize(("effect", "cause"), [("skip", "gradient of expert_down"), ("fault", "illegal memory access")])
def test_mma_gives_way_to_cublas(tmp_path, effect, cause):
    flags = "--gpus 2 --ep 2 --attention mma"
    out, kernels = choose(f"{flags} --gemm mma", tmp_path, f"{MMA_GEMM}{WEIGHTS}={effect}", GPUSIM_ARCH=80)
    [line] = remarks(out)
    assert kernels == ("cublas", "mma") and "--gemm mma failed" in line and cause in line
    succeeded(train(f"{flags} --gemm cublas --out asked", tmp_path))
    assert weights(tmp_path / "run") == weights(tmp_path / "asked")
    assert choose(f"{flags} --resume --steps 3", tmp_path, GPUSIM_ARCH=80)[1] == ("mma", "mma")


def test_wgmma_runs_where_only_mma_fails(tmp_path):
    out, kernels = choose("--attention mma", tmp_path, f"{MMA_GEMM}=fault")
    assert kernels == ("wgmma", "mma") and not remarks(out)


def test_ranks_agree(tmp_path):
    """Rank 0 alone would take wgmma, cuDNN and small tiles."""
    plant = (
        f"gpu 1:*{WGMMA_GEMM}=fault;gpu 1:*cuDNN=1;gpu 0:*Shape<64=0;gpu 0:*{MMA_GEMM}=1;Shape<128, 256=0;{MMA_GEMM}=5"
    )
    out, kernels = choose("--gpus 2", tmp_path, plant, GPUSIM_STATS=tmp_path / "stats")
    assert kernels == ("mma", "mma") and "on rank 1, CUDA failed" in out and "takes 3 ms a layer and mma 2" in out
    ranks = [json.loads(line)["kernels"] for line in (tmp_path / "stats").read_text().splitlines()]
    gemms = [[kernel["name"] for kernel in rank if "gemm_kernel" in kernel["name"]] for rank in ranks]
    assert len(gemms) == 2 and gemms[0] == gemms[1] and all("Shape<128, 256" in name for name in gemms[0])


def test_a_flag_pins_a_slow_kernel(tmp_path):
    out, kernels = choose("--gemm wgmma --attention cudnn", tmp_path, f"{WGMMA_GEMM}=9;cuDNN=9")
    assert kernels == ("wgmma", "cudnn") and not remarks(out)


@pytest.mark.parametrize(
    ("flag", "plant"), [("--gemm wgmma", f"{WGMMA_GEMM}{WEIGHTS}=skip"), ("--attention cudnn", "cuDNN=fault")]
)
def test_a_pinned_kernel_that_fails_is_an_error(tmp_path, flag, plant):
    result = train(f"--gpus 2 {MMA} {flag} --out run", tmp_path, GPUSIM_PLANT=plant, **HOPPER)
    remedy = f"{flag.split()[0]} auto"
    check_refused(result, f"{flag} failed the check at start", f"use {remedy}")
    assert not (tmp_path / "run").exists()
    choose(f"{MMA} {flag} {remedy}", tmp_path, plant)


def test_wgmma_needs_hopper(tmp_path):
    check_refused(train("--gemm wgmma", tmp_path), "needs a Hopper card", "sm_80", "--gemm mma")


def test_a_resume_keeps_the_choice_on_the_same_kind_of_card(tmp_path):
    slow = f"{WGMMA_GEMM}=9;cuDNN=9"
    assert choose("--gemm auto", tmp_path, f"{WGMMA_GEMM}=9")[1] == ("mma", "cudnn")
    assert choose("--resume --steps 3 --gemm auto", tmp_path, "cuDNN=9")[1] == ("mma", "cudnn")
    assert choose("--resume --steps 4", tmp_path, slow, GPUSIM_ARCH=80)[1] == ("mma", "mma")
    assert choose("--resume --steps 5", tmp_path)[1] == ("wgmma", "cudnn")
    assert choose("--resume --steps 6 --attention mma", tmp_path, slow)[1] == ("wgmma", "mma")
    # A kernel that the run chose itself may be missing on the next card. One that a flag pinned stays pinned.
    assert choose("--resume --steps 7", tmp_path, GPUSIM_ARCH=80)[1] == ("mma", "mma")
    succeeded(train("--out run --resume --steps 8 --device cpu", tmp_path))
    settings = json.loads((tmp_path / "run/settings.json").read_text())
    assert (settings["gemm"], settings["attention"]) == ("auto", "mma") and "kernels_chosen_on" not in settings


def test_tight_memory_takes_the_leanest_kernels(tmp_path):
    """Padding 64 experts' rows for wgmma would take 100 MB."""
    flags = "--experts 64 --dim 8 --head-dim 32 --expert-dim 2048 --layers 1 --steps 0"
    out = succeeded(train(flags, tmp_path, GPUSIM_MEMORY=100e6, **HOPPER))
    assert "experts by mma" in out and "memory is nearly full" in out


def test_a_resume_on_a_card_with_more_or_less_memory(tmp_path):
    """cuBLAS's workspace takes 34 MB of the card's memory."""
    flags = f"{MMA} --layers 1 --experts 0 --dense-dim 8 --batch 600 --steps 1 --out run"

    def resume(steps, memory):
        succeeded(train(f"{flags} --resume --steps {steps} --device cuda", tmp_path, GPUSIM_MEMORY=memory))
        settings = json.loads((tmp_path / "run/settings.json").read_text())
        return settings["micro_batch"], "memory_was_tight" in settings

    assert resume(1, 200e6) == (600, False)
    fewer, tight = resume(2, 41e6)
    assert 1 < fewer < 600 and not tight
    flags += " --micro-batch 600"
    assert resume(3, 45e6) == (600, True)
    assert resume(4, 200e6) == (600, True)  # so that the head adds in the same order as before


def test_a_pinned_kernel_is_not_blamed_for_a_full_card(tmp_path):
    result = train("--gemm wgmma --device cuda", tmp_path, GPUSIM_MEMORY=34.3e6, **HOPPER)
    check_refused(result, "free, and needs")


def test_cudnn_has_one_shape_whatever_the_micro_batches(tmp_path):
    """The last micro-batch is shorter than the others, so cuDNN also computes rows beyond its end."""
    losses = []
    for attention in ("mma", "cudnn"):
        succeeded(train(f"--batch 5 --micro-batch 3 --steps 3 --attention {attention} --out {attention}", tmp_path))
        steps = json_lines(tmp_path / attention / "log.jsonl")
        losses.append([step[key] for step in steps for key in ("loss", "grad_norm")])
    assert losses[1] == pytest.approx(losses[0], rel=2**-7)


def test_the_child_has_no_launcher_variables_and_ends_with_its_parent(tmp_path):
    variables = {"RANK": 0, "WORLD_SIZE": 1, "SLURM_JOB_ID": 7, "PMIX_RANK": 0, "RANK_OF_MINE": "kept"}
    parent = start_simulated(f"{TRAINER} {TINY}", tmp_path, GPUSIM_PLANT="gemm_kernel=hang", **variables)
    children = Path(f"/proc/{parent.pid}/task/{parent.pid}/children")

    def eventually(condition):
        deadline = time.monotonic() + 15
        while not (result := condition()):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return result

    def child_on_trial():
        folders = [Path(f"/proc/{pid}") for pid in children.read_text().split()]
        return next((folder for folder in folders if b"--try-gpu-kernels" in read(folder / "cmdline")), None)

    def read(path):
        try:
            return path.read_bytes()
        except OSError:
            return b""

    child = eventually(child_on_trial)
    names = {entry.split(b"=")[0].decode() for entry in eventually(lambda: read(child / "environ")).split(b"\0")}
    assert names & set(variables) == {"RANK_OF_MINE"}
    time.sleep(1)
    os.kill(parent.pid, signal.SIGKILL)
    finish(parent, 15)
    eventually(lambda: not read(child / "cmdline"))


def test_a_bad_plant_is_named(tmp_path):
    result = simulate(f"{TRAINER} {TINY} --gemm cublas --attention mma", tmp_path, GPUSIM_PLANT="kernel=soon")
    assert result.returncode == 70 and "GPUSIM_PLANT" in result.stderr
