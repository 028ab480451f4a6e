"""A run that is killed, or whose disk fails, loses only the steps since its last save. `pytest -s` prints counts."""

import gzip
import os
import random
import shutil
import signal
import subprocess
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
from support import MPIRUN, ROOT, json_lines, run, shared_library

MODEL = "--family glm4_moe --layers 1 --dim 8 --heads 1 --experts 2 --expert-dim 4"
JOB = "--seq-len 8 --batch 4 --device cpu --peak-tflops 1 --sample-tokens 0 --eval-tokens 16 --eval-every 1"
JOB += " --save-every 1 --schedule constant --warmup 1 --resume"
RUN = f"{MODEL} --data text.txt {JOB}"
OTHER_RUNS = {  # these have the other kinds of checkpoint, and of token cache
    "adapter": f"--init base --lora 2 --data examples.jsonl {JOB}",
    "mixture": f"{MODEL} --qk-norm whole --optimizer muon --mix 2:text.txt --mix 1:more.txt.gz {JOB}",
}
TIMES = ("elapsed_s", "ms", "tokens_per_s", "tflops", "mfu", "comm_ms")


@pytest.fixture(autouse=True)
def in_a_folder_with_text(tmp_path, monkeypatch):
    """The text has CRLF line endings, so that the run has to write a token cache, which can fail too."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # a killed mpirun leaves its files
    monkeypatch.setenv("OMPI_MCA_btl_vader_backing_directory", str(tmp_path))
    monkeypatch.setenv("OMPI_MCA_odls_base_sigkill_timeout", "0")
    Path("text.txt").write_bytes(b"".join(b"%d\r\n" % (i * i) for i in range(200)))


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    """A library to preload, which logs each call that writes to a folder and makes one of them fail."""
    library = tmp_path_factory.mktemp("faults") / "faults.so"
    flags = ["-std=c11", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    run(["cc", *flags, ROOT / "dev/tests/c/faults.c", "-o", library, "-ldl"])
    return library


def run_to_the_end(command):
    printed = run(command, seconds=300).stdout
    assert "skipped" not in printed, printed  # which it would say of a damaged checkpoint


def contents(folder):
    """This leaves out the trainer's state and its checksum, which have times and paths, and what evaluations add."""
    left_out = ("state.json", "checksums.json", "first_experts.bin")
    files = [path for path in Path(folder).rglob("*.*") if path.name not in left_out]
    assert len(files) >= 6
    return {path.relative_to(folder): path.read_bytes() for path in files}


def log_without_times(out):
    records = json_lines(Path(out, "log.jsonl"))
    return [{key: value for key, value in record.items() if key not in TIMES} for record in records]


def whole_checkpoints():
    """Checks that each checkpoint in run/ equals that of the undisturbed run in whole/, and returns their steps."""
    folders = sorted(Path("run").glob("step-??????"))
    for folder in folders:
        assert contents(folder) == contents(Path("whole", folder.name)), folder
        assert (folder / "trainer/state.json").exists() and (folder / "trainer/checksums.json").exists()
    return [int(folder.name[5:]) for folder in folders]


def check_ends_as_the_whole_run(steps, lost_records=0):
    """`lost_records` is how many of the log's last records could not be written."""
    assert whole_checkpoints()[-1] == steps and os.readlink("run/latest") == f"step-{steps:06}"
    expected = [record for record in log_without_times("whole") if record["step"] <= steps]
    assert log_without_times("run") == expected[: len(expected) - lost_records]
    assert not [*Path("run").glob("step-*.*"), *Path("run").glob("*.partial")]


# ----------------------------------------------------------------------------------------------------------------------
# Each system call of a save fails in turn


def check_order(trace):
    """A power cut must be safe too. So a file is synced before it is renamed into place, and an old checkpoint is
    removed only after the new one is synced."""
    unsynced = set()
    for name, path in trace:
        if name == "rename" and "step-" in Path(path).name:
            assert not {p for p in unsynced if "step-" in p or p.endswith("log.jsonl")}
            assert path.endswith(".partial") or not unsynced
        if name == "rename":
            assert path not in unsynced
            unsynced.add(str(Path(path).parent))
        if name in ("pwrite", "fflush"):
            unsynced.add(path)
        if name == "fsync":
            unsynced.discard(path)
    assert not any("step-" in path for path in unsynced)


def fail_each_call(start, with_fault, kind, faults, stride=1, job=RUN):
    """Makes each call of a run fail in turn, and checks that resuming then gives the undisturbed run's result.

    That run resumes from step 1, takes step 2, saves it and removes step 1. With a `stride` of 1, a new run is
    tried too. `start` is the command that starts the trainer, and `with_fault` makes the command with
    `faults` preloaded.
    """
    flags = f"{job} --keep 1 --out {Path('run').resolve()}"

    def attempt(call, before):
        shutil.rmtree("run", ignore_errors=True)
        Path("calls").unlink(missing_ok=True)
        if before:
            shutil.copytree(before, "run", symlinks=True)
        setting = f"env LD_PRELOAD={faults} FAULT={kind}:{call} FAULT_IN={Path('run').resolve()} FAULT_LOG=calls"
        return run(with_fault(setting, f"{flags} --steps {2 if before else 1}"), status=None, seconds=300)

    run_to_the_end(f"{start} {job} --steps 2 --keep 0 --out whole")
    run_to_the_end(f"{start} {job} --steps 1 --out first")
    counts = Counter()
    for before in ("first", None) if stride == 1 else ("first",):
        assert attempt(10**6, before).returncode == 0
        trace = [line.split(" ", 1) for line in Path("calls").read_text().splitlines()]
        calls = [name for name, _ in trace]
        if before:
            check_order(trace)
        # A new run is followed only until its first save, and only every `stride`th write is tried.
        for call, name in enumerate(calls if before else calls[: calls.index("fflush")], 1):
            if name == "pwrite" and call % stride:
                continue
            done = attempt(call, before)
            # If only the log fails, the weights are still saved. The log then ends before the record that failed.
            saves = kind == "fail" and name in ("fflush", "fsync") and trace[call - 1][1].endswith("log.jsonl")
            lost_records = calls[call - 1 :].count("fflush") if saves else 0
            if kind == "kill":
                assert done.returncode == -signal.SIGKILL
            else:
                cause = "Input/output error" if kind == "fail" else "No space left"
                assert done.returncode == 1 and done.stderr.count("train_moe: ") == 1 and cause in done.stderr
                assert not before or ("run is saved" if saves else "Earlier checkpoints are whole") in done.stderr
                assert not saves or whole_checkpoints()[-1] == 2
                assert "saved  " not in done.stdout or whole_checkpoints()[-1] == 2
            assert whole_checkpoints() or not before
            assert not before or Path("run/latest/tokenizer.json").exists()
            run_to_the_end(f"{start} {flags} --steps 2")
            check_ends_as_the_whole_run(2, lost_records)
            counts[name] += 1
    print(f"{kind}: {counts.total()} calls, {dict(counts)}")
    return counts


@pytest.mark.parametrize("kind", ["fail", "full", "kill"])
def test_every_call_of_a_save(kind, trainer, faults):
    counts = fail_each_call(trainer, lambda setting, flags: f"{setting} {trainer} {flags}", kind, faults)
    assert {"open", "pwrite", "fflush", "fsync", "close", "rename", "symlink", "mkdir"} <= counts.keys()


@pytest.mark.parametrize("kind", ["fail", "kill"])
@pytest.mark.parametrize("name", OTHER_RUNS)
def test_every_call_of_other_saves(name, kind, trainer, faults):
    Path("examples.jsonl").write_text("".join(f'{{"prompt": "{i}", "completion": "{i * i}"}}\n' for i in range(99)))
    Path("more.txt.gz").write_bytes(gzip.compress(b"".join(b"%d " % (i**3) for i in range(200))))
    run(f"{trainer} {MODEL} --device cpu --steps 0 --sample-tokens 0 --out base")
    counts = fail_each_call(
        trainer, lambda setting, flags: f"{setting} {trainer} {flags}", kind, faults, job=OTHER_RUNS[name]
    )
    assert {"open", "pwrite", "fsync", "close", "rename", "mkdir"} <= counts.keys()


def test_every_call_of_the_second_rank(trainer, faults):
    def with_fault(setting, flags):
        return f"{MPIRUN} -np 1 {trainer} --ep 2 {flags} : -np 1 {setting} {trainer} --ep 2 {flags}"

    counts = fail_each_call(f"{MPIRUN} -np 2 {trainer} --ep 2", with_fault, "fail", faults, stride=8)
    assert counts.keys() == {"open", "pwrite", "fsync", "close"}


LOG_READS_OF_STATE = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
int open(const char *path, int flags, int mode) {
    if (strstr(path, "state.json") && flags == 0) fputs("read\n", stderr);
    return ((int (*)(const char *, int, int))dlsym(RTLD_NEXT, "open"))(path, flags, mode);
}
"""


@pytest.mark.parametrize("keep", [30, 100000])
def test_a_save_does_not_read_every_checkpoint(keep, trainer, tmp_path):
    """If it did, a run's time would grow as the square of its checkpoints, and these 60 would take over 1,000 reads."""
    library = shared_library(tmp_path / "reads.so", LOG_READS_OF_STATE)
    run_to_the_end(f"{trainer} {RUN} --steps 20 --keep {keep} --out run")
    reads = run(f"{trainer} {RUN} --steps 80 --out run", LD_PRELOAD=library).stderr.count("read\n")
    assert len(list(Path("run").glob("step-*"))) == min(keep, 80)
    assert 20 <= reads <= 2 * 80


# ----------------------------------------------------------------------------------------------------------------------
# The run is killed at random moments


def children_of(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def kill_all(processes):
    for pid in processes:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def ranks_of(launcher, ranks):
    """Waits until all ranks have started, and returns their process ids."""
    while ranks > 1 and len(children_of(launcher.pid)) < ranks:
        time.sleep(0.001)
        assert launcher.poll() is None
    return children_of(launcher.pid) if ranks > 1 else [launcher.pid]


def read_until(launcher, start):
    lines = [""]
    while not lines[-1].startswith(start):
        lines.append(launcher.stdout.readline())
        assert lines[-1], "".join(lines)
    return "".join(lines)


@pytest.mark.parametrize("ranks", [1, 2])
def test_killed_at_random_moments(ranks, trainer):
    """One run is killed again and again: mostly as it trains and saves, and otherwise as it starts. Of two ranks,
    either or both are killed."""
    start = f"{MPIRUN} -np 2 {trainer} --ep 2" if ranks == 2 else trainer
    kills = int(os.environ.get("KILLS_ON_RANKS", 200)) if ranks > 1 else 200
    chance = random.Random(ranks)
    seen = Counter()  # what the run was doing at each kill
    newest = 0  # the step of the newest checkpoint
    startup = 0.0  # the seconds that the last start took
    for kill in range(kills):
        command = f"{start} {RUN} --steps 1000000 --out run".split()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as launcher:
            processes = ranks_of(launcher, ranks)
            began, printed = time.monotonic(), ""
            if kill and chance.random() < 0.25:
                time.sleep(chance.uniform(0, startup))
            else:
                printed = read_until(launcher, "output")
                startup = time.monotonic() - began
                printed += read_until(launcher, "saved")
                time.sleep(chance.uniform(0, time.monotonic() - began - startup))  # as long as a step and a save
            kill_all(chance.sample(processes, chance.randint(1, ranks)))
            try:
                printed += launcher.communicate(timeout=3)[0]
            except subprocess.TimeoutExpired:  # Open MPI 4 can hang when a rank dies as it is connecting
                kill_all([*children_of(launcher.pid), launcher.pid])
        assert launcher.returncode and "skipped" not in printed and "train_moe: " not in printed, printed
        steps = [int(folder.name[5:]) for folder in Path("run").glob("step-??????")]
        assert max(steps, default=0) >= newest
        newest = max(steps, default=0)
        unfinished = {path.suffix for path in Path("run").glob("step-*.*")}
        seen[(*unfinished, "between saves")[0] if "output" in printed else "starting"] += 1

    run_to_the_end(f"{start} {RUN} --steps {newest + 3} --keep 1 --out run")
    run_to_the_end(f"{start} {RUN} --steps {newest + 3} --save-every 0 --out whole")
    check_ends_as_the_whole_run(newest + 3)
    print(f"{ranks} ranks: {kills} kills in {newest} steps, {dict(seen)}")
    assert newest and seen["starting"] and (seen[".partial"] or kills < 200) and whole_checkpoints() == [newest + 3]
