"""What all the Python tests share: where things are, and how to run a command."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / os.environ.get("PROGRAMS", ".")  # make's BIN, when the programs were not built at the top
TRAINER = PROGRAMS / "train_moe"
TOKENIZER = PROGRAMS / "moe_tokenize"
MOE_DATA = PROGRAMS / "moe_data"
SIMULATOR = ROOT / "dev/gpusim/run"

# Tests train on this. A run without --data learns our own source instead, which every edit changes.
TEXT = ROOT / "dev/tests/text.txt"

# These options keep Open MPI on this machine's loopback, and turn a hang into a failure.
MPIRUN = (
    "mpirun --allow-run-as-root --oversubscribe --bind-to none --timeout 300 "
    "--mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo"
)


def start(command, cwd=None, **variables):
    """Starts a command, which is a list of words, or a string that is split as a shell would split it.

    The keyword arguments are added to its environment.
    """
    words = shlex.split(command) if isinstance(command, str) else [str(word) for word in command]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    pipe = subprocess.PIPE
    return subprocess.Popen(words, cwd=cwd, env=environment, stdin=pipe, stdout=pipe, stderr=pipe)


def finish(process, seconds=120, stdin=""):
    """Waits for a process from `start`, and returns its status and output. Line endings are left as they were."""
    try:
        output = process.communicate(stdin.encode(), timeout=seconds)
    finally:
        process.kill()
    stdout, stderr = (stream.decode(errors="replace") for stream in output)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run(command, cwd=None, *, status=0, seconds=900, stdin="", **variables):
    """Runs a command to its end, and checks that it exits with `status`. With `status=None`, the caller checks."""
    result = finish(start(command, cwd, **variables), seconds, stdin)
    assert status in (None, result.returncode), f"{shlex.join(result.args)}\n{result.stdout}{result.stderr}"
    return result


def json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def log_records(out, key):
    """Returns the records in a run's log that have `key`: "loss" for steps, or "val_loss" for evaluations."""
    return [record for record in json_lines(Path(out, "log.jsonl")) if key in record]


def families():
    """Returns the choices of --family, as the trainer's --help lists them."""
    return re.search(r"--family .*?(\w+(?:\|\w+)+)", run([TRAINER, "--help"]).stdout, re.DOTALL)[1].split("|")


def code_blocks(page, language):
    """Returns the text of each fenced block in a page of the docs that is marked with `language`."""
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text())


def write_executable(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def shared_library(path, source):
    """Compiles C source into a shared library, such as a test preloads or puts in a real library's place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], stdin=source)
    return path
