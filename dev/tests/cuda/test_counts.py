"""What a step costs, by the simulator's counts."""

import re
import sys
from collections import Counter
from pathlib import Path

import pytest
from simulated import ROOT, TRAINER, json_lines, run, succeeded, train


def counts_of(flags, folder):
    """By rank."""
    stats = folder / "stats.jsonl"
    stats.unlink(missing_ok=True)
    succeeded(train(f"--no-save {flags}", folder, GPUSIM_STATS=stats, GPUSIM_ARCH=90 if "wgmma" in flags else 80))
    return sorted(json_lines(stats), key=lambda counts: counts["rank"])


def one_step(flags, folder):
    """For each rank, what a third step adds."""
    steps = []
    for two, three in zip(
        counts_of(f"{flags} --steps 2", folder), counts_of(f"{flags} --steps 3", folder), strict=True
    ):
        step = {key: three[key] - two[key] for key in ("host_synchronizations", "allocations", "bytes_sent")}
        launches = [Counter({k["name"]: k["launches"] for k in counts["kernels"]}) for counts in (three, two)]
        steps.append({**step, "launches": launches[0] - launches[1]})
    return steps


# Two MoE layers and two micro-batches. glm4_moe moves its selection bias in every step too.
STEP = "--family glm4_moe --layers 3 --micro-batch 1"


@pytest.mark.parametrize(
    ("flags", "waits"),
    [
        ("--batch 2", 1),
        ("--batch 2 --gemm cublas", 1 + 2 * 2),
        ("--batch 2 --gemm wgmma", 1),
        ("--gpus 2", 1),
        ("--gpus 2 --ep 2 --recompute", 1 + 2 * 2),
    ],
)
def test_waits_and_allocations(tmp_path, flags, waits):
    for step in one_step(f"{STEP} {flags}", tmp_path):
        assert (step["host_synchronizations"], step["allocations"]) == (waits, 0)


def test_launches_do_not_grow_with_the_experts(tmp_path):
    few, many = (one_step(f"--experts {experts}", tmp_path)[0]["launches"] for experts in (8, 256))
    assert few == many and sum(n for name, n in few.items() if "mma_gemm" in name) == 2 * 6


def test_dry_run_gives_the_bytes_sent(tmp_path):
    flags = "--gpus 2 --experts 0 --dense-dim 64"
    plan = succeeded(train(f"{flags} --dry-run", tmp_path, GPUSIM_GPUS=0))
    planned = int(re.search(r'"exchanged_bytes_per_step": (\d+)', plan)[1])
    assert '"device": "cuda"' in plan
    for step in one_step(flags, tmp_path):  # the norms' gains go once more, in fp32
        assert planned <= step["bytes_sent"] <= planned + 4 * 9 * 32


def check_main_loops(kernels, name, expected):
    """A main loop's loads are those of the lines that copy into shared memory."""
    kernels = [k for k in kernels if name in k["name"]]
    assert len(kernels) == expected
    for kernel in kernels:
        copies = [line for line in kernel["lines"] if line["shared_bytes"] and line["global_bytes"]]
        assert kernel["tensor_flops"] and kernel["bank_conflicts"] == 0, kernel["name"]
        assert copies and all(line["global_bytes"] >= 0.95 * line["sector_bytes"] for line in copies), kernel["name"]


def test_gemm_main_loops(tmp_path):
    succeeded(run(f"{ROOT}/build/bench_experts mma 512 256 256 2 1 1", tmp_path, GPUSIM_STATS="stats"))
    check_main_loops(json_lines(tmp_path / "stats")[0]["kernels"], "mma_gemm_kernel", 5 * 3)


def test_wgmma_counts_by_hand(tmp_path):
    """Two experts have 300 rows each, which are padded to 384."""
    succeeded(run(f"{ROOT}/build/bench_experts once 300 256 128 2 2 1", tmp_path, GPUSIM_STATS="stats", GPUSIM_ARCH=90))
    kernels = [k for k in json_lines(tmp_path / "stats")[0]["kernels"] if "wgmma_gemm_kernel" in k["name"]]
    assert [k["tensor_flops"] for k in kernels] == [n * 2 * 384 * 256 * 128 for n in (4, 2, 2, 4, 2, 4)]
    assert all(k["bank_conflicts"] == 0 and k["global_bytes"] >= 0.95 * k["sector_bytes"] for k in kernels)
    down = 2 * 3 * 2 * 3 * 128 * 128 * 2  # each tile loads 128 x 128 of a and of b, and stores as much
    assert down <= kernels[1]["global_bytes"] <= 1.01 * down


def test_wgmma_leaves_sms_to_nccl(tmp_path):
    """256 experts have more tiles than the card has SMs. A step launches each product once a layer."""
    for flags, sms in (("", 132), ("--gpus 2 --comm-sms 16", 116)):
        steps = [counts_of(f"--gemm wgmma --layers 1 --experts 256 {flags} --steps {n}", tmp_path)[0] for n in (1, 2)]
        one, two = (sum(k["blocks"] for k in counts["kernels"] if "wgmma" in k["name"]) for counts in steps)
        assert two - one == 6 * sms


def test_roofline(tmp_path):
    out = succeeded(run(f"{sys.executable} {ROOT}/dev/roofline.py --toy", tmp_path))
    assert "| up | in turns | 0.0 | 0.00 | 6.2% | " in out  # an eighth of a tile's rows, and half its columns
    assert "| all six |" in out


def test_attention_main_loops(tmp_path):
    succeeded(run(f"{ROOT}/test_moe cuda_attention", tmp_path, GPUSIM_STATS=tmp_path / "stats"))
    check_main_loops([k for counts in json_lines(tmp_path / "stats") for k in counts["kernels"]], "attention_", 3 * 3)


def test_no_float_atomics():
    atomics = set(re.findall(rb"\b(?:atom|red)\.[\w.:]+", Path(TRAINER).read_bytes()))
    assert atomics and all(re.search(rb"\.[us]32$", atomic) for atomic in atomics), atomics
