"""What several files of tests share."""

import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def trainer():
    """Built without CUDA, whose libraries take memory and are slow to load."""
    subprocess.run(["make", "-s", "BIN=build/cpu", "CUDA=0", "MPI=1", "build/cpu/train_moe"], cwd=ROOT, check=True)
    return ROOT / "build/cpu/train_moe"


@pytest.fixture(scope="session")
def mpirun():
    """It stays on this machine, and a hang is a failure."""
    local = "--mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo"
    return f"mpirun --allow-run-as-root --oversubscribe --bind-to none --timeout 300 {local}"
