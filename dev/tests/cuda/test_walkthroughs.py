"""The README's commands, and the worked example of docs/code.md, as a reader would type them."""

import re
import shutil

from planted_faults import FORGOTTEN_SLOPE
from simulated import ONLY_PTX, check_refused, copy_of_the_project, make, succeeded, train
from support import SIMULATOR, TEXT, code_blocks, log_records, run

BRIEFLY = "--seq-len 8 --batch 8 --steps 2 --eval-tokens 8 --sample-tokens 2"
SHRUNK = f"--layers 1 --dim 32 --heads 1 --expert-dim 8 {BRIEFLY}"


def words_of(line):
    """Returns a line without its figures and their units, and without the description of the CPU."""
    return re.sub(r"cpu: .*(?=peak)|[\d.][\w.%+-]*( [kMG]B)?|\s", "", line)


def test_readme_commands(tmp_path):
    """The first block runs as it stands. After it, a new model is made smaller by flags at the end."""
    first, *others = code_blocks("README.md", "sh")
    folder = copy_of_the_project(tmp_path)
    printed = run(["sh", "-ec", first], folder).stdout
    steps = log_records(next(folder.glob("runs/*")), "loss")
    assert len(steps) == 600 and steps[-1]["loss"] < steps[0]["loss"] / 4
    # The lines on the model must be exact. The others depend on the machine, and must match but for their figures.
    shown = [line for line in code_blocks("README.md", "text")[0].splitlines() if line != "..."]
    assert {line for line in shown if line.startswith(("model", "parameters"))} <= set(printed.splitlines())
    assert {words_of(line) for line in shown} <= {words_of(line) for line in printed.splitlines()}

    shutil.copy(TEXT, folder / "book.txt")
    run(f"./train_moe {SHRUNK} --family mixtral --experts 0 --out SmolLM2-135M", folder)  # a stand-in for that model
    env = {"HOME": str(folder), "DATA": "book.txt", "GPUSIM_GPUS": "8", "OMPI_MCA_rmaps_base_oversubscribe": "1"}
    env |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "OMP_NUM_THREADS": "1"}
    env |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader", "OMPI_MCA_oob_tcp_if_include": "lo"}
    for line in "".join(others).replace("\\\n", "").splitlines():
        command = line.split(" #")[0].strip()
        if command == "scripts/finetune.sh":
            continue  # test_scripts.py runs it
        if not re.search("^make|moe_plot|--steps (0|2000)|--dry-run", command):
            command += f" {BRIEFLY if '--init' in command else SHRUNK}"
        run(["sh", "-c", f"{SIMULATOR} {command}" if "--gpus" in command else command], folder, **env)
    assert (folder / "runs/book/step-002000").is_dir() and (folder / ".local/bin/moe_tokenize").exists()


def test_router_example(tmp_path):
    folder = copy_of_the_project(tmp_path)
    for_cpu, for_gpu = code_blocks("docs/code.md", "diff")

    def apply(diff):
        run("patch -p1 --fuzz=0", folder, stdin=diff)

    def gradients():
        make(folder, "-j2", "BIN=cpu", "CUDA=0", "MPI=0", "CFLAGS=-O0", "cpu/test_moe")
        return run("cpu/test_moe gradients", folder, status=None)

    def on_gpu():
        make(folder, "train_moe", ONLY_PTX, "CFLAGS=-O0")
        return train("--device cuda", folder, folder / "train_moe")

    apply(for_cpu)
    succeeded(gradients())
    check_refused(on_gpu(), "change the other to match")
    apply(for_gpu)
    assert "checked" in succeeded(on_gpu())

    FORGOTTEN_SLOPE.apply(folder)
    assert "FAIL gradients" in gradients().stdout
