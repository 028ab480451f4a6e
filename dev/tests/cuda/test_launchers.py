"""GPU ranks under each launcher, and ranks that are stale, late, missing, dead or only slow. All stay on loopback."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
from simulated import TINY, check_refused, error_messages, simulate, start_simulated, succeeded, train
from support import MPIRUN, TRAINER, finish, run, shared_library

JOB = f"{TRAINER} {TINY} --ep 2 --out run"
TORCHRUN = f"{sys.executable} -m torch.distributed.run --standalone --local-addr 127.0.0.1 --no-python"


def slurm_task(rank, ranks, folder, flags="", **env):
    slurm = {"STEP_NUM_TASKS": ranks, "STEP_TASKS_PER_NODE": ranks, "PROCID": rank, "LOCALID": rank, "JOB_ID": 7}
    return start_simulated(f"{JOB} {flags}", folder, **{f"SLURM_{key}": value for key, value in slurm.items()}, **env)


def weights(folder):
    return (folder / "run/latest/model.safetensors").read_bytes()


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("it never happened")


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("expected")
    succeeded(simulate(f"{JOB} --gpus 2", folder))
    return weights(folder)


@pytest.mark.parametrize(
    "launcher",
    [
        f"{MPIRUN} -np 2",
        f"{TORCHRUN} --nproc-per-node 2",
        f"{MPIRUN} -np 1 {TORCHRUN} --nproc-per-node 2",
        f"env SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 SLURM_LOCALID=0 WORLD_SIZE=3 RANK=2 {MPIRUN} -np 2",
        f"{MPIRUN} -np 1 env MASTER_PORT=29500 SLURM_JOB_ID=7 {JOB} : -np 1",
    ],
    ids=["mpirun", "torchrun", "mpirun torchrun", "mpirun in a job", "variables that reach only rank 0"],
)
def test_launcher(tmp_path, expected, launcher):
    assert "2 on 1 machine" in succeeded(simulate(f"{launcher} {JOB}", tmp_path))
    assert weights(tmp_path) == expected and not list(tmp_path.glob("run/.*"))


def test_one_visible_gpu_for_each_task_and_a_late_rank_0_after_a_stale_one(tmp_path, expected):
    stale = slurm_task(0, 2, tmp_path)
    wait_until(lambda: [p for p in tmp_path.glob("run/.rank-0-*") if p.suffix != ".partial"])
    stale.kill()
    finish(stale)
    second = slurm_task(1, 2, tmp_path, CUDA_VISIBLE_DEVICES=3)
    time.sleep(0.5)
    succeeded(finish(slurm_task(0, 2, tmp_path, CUDA_VISIBLE_DEVICES=2)))
    assert succeeded(finish(second)) == "" and weights(tmp_path) == expected


# This logs as NCCL does: to the stdout that it saw when it was loaded, or to NCCL_DEBUG_FILE if that is set.
LOGGING_NCCL = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
static FILE *stream;
__attribute__((constructor)) static void load(void) { stream = stdout; }
int ncclCommDestroy(void *comm) {
    const char *path = getenv("NCCL_DEBUG_FILE");
    FILE *log = path ? fopen(path, "a") : stream;
    fprintf(log, "NCCL WARN planted by %d\n", (int)getpid());
    fflush(log);
    return ((int (*)(void *))dlsym(RTLD_NEXT, "ncclCommDestroy"))(comm);
}
"""


@pytest.mark.parametrize("file", ["", "/dev/stdout", "nccl.log"])
def test_nccl_log_is_seen_from_every_rank(tmp_path, file):
    library = shared_library(tmp_path / "logging.so", LOGGING_NCCL)
    env = {"NCCL_DEBUG_FILE": file} if file else {}
    out = succeeded(simulate(f"{JOB} --gpus 2", tmp_path, LD_PRELOAD=library, NCCL_DEBUG="WARN", **env))
    log = (tmp_path / file).read_text() if file == "nccl.log" else out
    processes = {line for line in log.splitlines() if line.startswith("NCCL WARN planted by")}
    assert len(processes) == 2 and out.count("2 on 1 machine") == 1


def check_one_message(tasks, *phrases):
    results = [finish(task) for task in tasks]
    assert [result.returncode for result in results] == [1] * len(results)
    assert len(error_messages(*results)) == 1 and all(phrase in error_messages(*results)[0] for phrase in phrases), (
        results
    )


def test_launches_that_are_refused(tmp_path):
    check_one_message([slurm_task(r, 2, tmp_path, GPUSIM_GPUS=1) for r in range(2)], "ranks 0 and 1 have the same GPU")
    check_one_message([slurm_task(r, 4, tmp_path, f"--seed {r // 3}") for r in range(4)], "rank 3", "--seed")
    check_one_message([slurm_task(r, 2, tmp_path, GPUSIM_ARCH=80 - 5 * r) for r in range(2)], "rank 1", "sm_75")
    check_refused(finish(slurm_task(0, 2, tmp_path, "--gpus 4")), "--gpus is 4", "2 ranks")
    check_refused(train("", tmp_path, WORLD_SIZE=2, RANK=0), "--out")
    check_refused(train("", tmp_path, WORLD_SIZE=2, RANK=2), "RANK is 2")
    assert not list(tmp_path.glob("run/*"))


def test_missing_rank(tmp_path):
    check_one_message(
        [slurm_task(r, 4, tmp_path, TRAIN_MOE_TIMEOUT=2) for r in range(3)], "rank 3 of 4 has not joined in 2 s"
    )
    check_one_message([slurm_task(1, 2, tmp_path, TRAIN_MOE_TIMEOUT=1)], "rank 0 has not appeared")


# A victim is a rank and the NCCL call or peer copy at which it dies. The 120th is in training.
@pytest.mark.parametrize("victim", ["1:1", "3:120"])
def test_dead_rank(tmp_path, victim):
    result = simulate(f"{JOB} --gpus 4 --steps 100", tmp_path, GPUSIM_KILL=victim)
    check_refused(result, f"rank {victim[0]} is gone", "--resume")


def start_endless(folder, **env):
    """Starts two ranks, and waits for a step in the log. Returns rank 0's process, and rank 1's process id."""
    process = start_simulated(f"{JOB} --gpus 2 --steps 100000", folder, **env)
    wait_until(lambda: (folder / "run/log.jsonl").exists() and (folder / "run/log.jsonl").stat().st_size)
    found = run(f"ps -o pid= --ppid {process.pid}")
    return process, int(found.stdout)


def test_dead_rank_0_leaves_no_orphan(tmp_path):
    process, _ = start_endless(tmp_path)
    process.kill()
    assert "rank 0 is gone" in finish(process).stderr  # `finish` returns only once rank 1 has closed stderr too


def test_frozen_rank(tmp_path):
    process, rank = start_endless(tmp_path, TRAIN_MOE_TIMEOUT=4)
    os.kill(rank, signal.SIGSTOP)
    check_refused(finish(process), "TRAIN_MOE_TIMEOUT")
    assert not Path(f"/proc/{rank}").exists()


def test_signal_saves_all_ranks(tmp_path):
    process, rank = start_endless(tmp_path)
    os.kill(rank, signal.SIGTERM)
    result = finish(process)
    assert result.returncode == 75 and "--gpus 2 --ep 2 --out run --resume" in result.stdout and weights(tmp_path)


def test_slow_save_is_not_a_dead_rank(tmp_path, expected):
    slow = "#include <unistd.h>\nint fsync(int fd) { static int calls; return calls++ ? 0 : (int)sleep(8); }\n"
    shared_library(tmp_path / "slow.so", slow)
    tasks = [
        slurm_task(r, 2, tmp_path, "--save-every 1", TRAIN_MOE_TIMEOUT=4, LD_PRELOAD=r * f"{tmp_path}/slow.so")
        for r in range(2)
    ]
    assert [finish(task).returncode for task in tasks] == [0, 0] and weights(tmp_path) == expected


@pytest.mark.parametrize("call", ["cublasCreate_v2", "ncclCommInitRankConfig", "ncclAllGather", "ncclCommDestroy"])
def test_call_that_never_returns(tmp_path, call):
    stuck = f"#include <unistd.h>\nint {call}(void) {{ for (;;) pause(); }}\n"
    shared_library(tmp_path / "stuck.so", stuck)
    limit = 4 if call == "ncclCommDestroy" else 1  # the simulator needs that long for the steps before it
    result = simulate(f"{JOB} --gpus 2", tmp_path, TRAIN_MOE_TIMEOUT=limit, LD_PRELOAD=tmp_path / "stuck.so")
    check_refused(result, "has taken over", "though all ranks are alive")
