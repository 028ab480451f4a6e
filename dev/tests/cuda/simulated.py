"""Runs programs under the CUDA simulator. `make test_moe build/bench_experts cudnn-tests gpusim` builds them."""

import shutil

from support import ROOT, SIMULATOR, TEXT, TRAINER, finish, run, start

HOPPER = {"GPUSIM_ARCH": 90}
MMA = "--gemm mma --attention mma"
TINY = "--layers 2 --dim 32 --heads 1 --expert-dim 16 --seq-len 8 --batch 4 --steps 2 --eval-every 0 --sample-tokens 0"
TINY += f" --data {TEXT}"
ONLY_PTX = "GENCODE=-gencode arch=compute_80,code=compute_80"  # the simulator reads only PTX, so make can skip ptxas


def start_simulated(command, folder, **variables):
    """The simulated machine has four GPUs, unless GPUSIM_GPUS says otherwise."""
    return start(f"{SIMULATOR} {command}", folder, **{"GPUSIM_GPUS": 4, "OMP_NUM_THREADS": 1, **variables})


def simulate(command, folder, **variables):
    """Returns the result unchecked. Pass it to `succeeded` or `check_refused`."""
    return finish(start_simulated(command, folder, **variables))


def train(flags, folder, trainer=TRAINER, **variables):
    return simulate(f"{trainer} {TINY} {flags}", folder, **variables)


def succeeded(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def error_messages(*results):
    return [line for result in results for line in result.stderr.splitlines() if line.startswith("train_moe: ")]


def check_refused(result, *phrases):
    """The trainer must have stopped with one error message, which has all these phrases."""
    assert result.returncode == 1 and len(error_messages(result)) == 1, result.stderr
    assert all(phrase in error_messages(result)[0] for phrase in phrases), result.stderr


def copy_of_the_project(folder):
    """The copy includes the object files and the simulator, so that make redoes only what a test changes."""
    for name in ("moe", "tokenizer", "dev", "docs", "scripts"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True)
    shutil.copytree(ROOT / "build/gpusim", folder / "build/gpusim", symlinks=True, ignore=lambda *_: ["tests"])
    for pattern in ("*.[ch]", "*.cu", "Makefile", "*.md", "LICENSE", "test_moe", "moe_tokenize", "build/*"):
        for path in ROOT.glob(pattern):
            if path.is_file():
                shutil.copy2(path, folder / path.relative_to(ROOT))
    return folder


def make(folder, *words, **variables):
    return run(["make", *words], folder, **variables).stdout
