"""Which transport moves the tokens of GPU ranks, and what a run does if that fails. test_counts.py has the overlap."""

import json

import pytest
from simulated import MMA, check_refused, simulate, succeeded, train
from support import ROOT, json_lines

TWO = f"--gpus 2 --ep 2 {MMA}"


def exchange_of(run):
    return json.loads((run / "settings.json").read_text())["exchange"]


def test_transports_give_the_same_bits_in_any_order_of_streams(tmp_path):
    """The shared expert's products are cuBLAS's, whose bits would follow any SMs that were left to NCCL."""
    flags = f"{TWO} --family glm4_moe --dense-layers 0 --micro-batch 1 --recompute"
    runs = [("nccl", 0), ("copy", 1), ("copy", 2)]
    for exchange, seed in runs:
        succeeded(train(f"{flags} --exchange {exchange} --out {seed}", tmp_path, GPUSIM_SEED=seed))
        assert exchange_of(tmp_path / str(seed)) == exchange
    assert len({(tmp_path / f"{seed}/latest/model.safetensors").read_bytes() for _, seed in runs}) == 1


def test_auto_takes_the_copy_engines_and_chooses_again_on_a_resume(tmp_path):
    out = succeeded(train(f"{TWO} --out run", tmp_path))
    assert "exchange    copy: the copy engines move the tokens, and take no SMs" in out
    assert exchange_of(tmp_path / "run") == "copy"

    out = succeeded(train(f"{TWO} --out run --resume --steps 3", tmp_path, GPUSIM_PEER_ACCESS=0))
    assert "exchange    nccl: at most 16 SMs move the tokens, while the experts run" in out
    assert "--exchange copy is not used, since the cards cannot all map each other's memory" in out
    assert exchange_of(tmp_path / "run") == "nccl" and len(json_lines(tmp_path / "run/log.jsonl")) == 3


@pytest.mark.parametrize(
    ("plant", "reason"),
    [
        ("peer copy=0.03", None),
        ("peer copy=0.04", "a trial exchange takes 1.12 ms, and by NCCL 1"),
        ("gpu 1: peer copy=skip", "a trial exchange delivered wrong bytes"),
        ("gpu 1: flag write=skip", "the cards' streams cannot signal to each other"),
    ],
)
def test_auto_leaves_copy_engines_that_are_slow_or_wrong(tmp_path, plant, reason):
    out = succeeded(train(f"{TWO} --steps 0 --out run", tmp_path, GPUSIM_PLANT=plant))
    assert exchange_of(tmp_path / "run") == ("nccl" if reason else "copy")
    assert f"--exchange copy is not used, since {reason}" in out if reason else "is not used" not in out


def test_a_flag_overrules_only_the_speed(tmp_path):
    flags = f"{TWO} --steps 0 --exchange copy"
    assert "exchange    copy" in succeeded(train(flags, tmp_path, GPUSIM_PLANT="peer copy=9"))
    check_refused(train(flags, tmp_path, GPUSIM_PEER_ACCESS=0), "--exchange copy cannot", "use --exchange nccl")
    check_refused(train(flags, tmp_path, GPUSIM_PLANT="peer copy=skip"), "wrong bytes", "use --exchange nccl")


def test_copies_that_fail_only_the_check_at_start_do_not_cost_a_kernel(tmp_path):
    """The trial's tokens have 32 channels, and those of the check's small model 200. Only the latter's x is lost."""
    plant = "peer copy of *00 bytes=skip"
    out = succeeded(train(f"{TWO} --steps 0", tmp_path, GPUSIM_PLANT=plant))
    assert "--exchange copy is not used, since it fails the check at start" in out and "experts by mma" in out


def test_a_peer_that_dies_between_two_flags(tmp_path):
    """Rank 1 is killed as it posts its first copy, so rank 0's stream awaits a flag that never comes."""
    result = train(f"{TWO} --exchange copy", tmp_path, GPUSIM_PLANT="gpu 1: peer copy=crash")
    check_refused(result, "rank 1 is gone")


def test_transport_alone_on_one_card(tmp_path):
    command = f"{ROOT}/build/bench_experts exchange 25 20"
    assert json.loads(succeeded(simulate(command, tmp_path, GPUSIM_GPUS=1, GPUSIM_PEER_ACCESS=0)))["bytes"] == 1000
    result = simulate(command, tmp_path, GPUSIM_GPUS=1, GPUSIM_PLANT="peer copy=skip")
    assert result.returncode == 1 and "wrong bytes" in result.stderr
