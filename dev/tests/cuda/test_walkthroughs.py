"""The README's commands, and the worked example of docs/code.md, as a reader would type them."""

import os
import re
import shutil
import subprocess

from simulated import ONLY_PTX, ROOT, SIMULATE, check_refused, copy_of_the_project, json_lines, make, succeeded, train

BRIEFLY = "--seq-len 8 --batch 8 --steps 2 --eval-tokens 8 --sample-tokens 2"
SHRUNK = f"--layers 1 --dim 32 --heads 1 --expert-dim 8 {BRIEFLY}"


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text())


def shell(command, folder, **env):
    env = {**os.environ, **env}
    return subprocess.run(command, shell=True, cwd=folder, env=env, capture_output=True, text=True, check=False)


def test_readme_commands(tmp_path):
    """The first block runs as it stands. After it, a new model is made smaller by flags at the end."""
    first, *others = blocks("README.md", "sh")
    folder = copy_of_the_project(tmp_path)
    printed = succeeded(shell(f"set -e\n{first}", folder))
    steps = [record for record in json_lines(next(folder.glob("runs/*/log.jsonl"))) if "loss" in record]
    assert len(steps) == 600 and steps[-1]["loss"] < steps[0]["loss"] / 4
    for line in blocks("README.md", "text")[0].splitlines():
        assert line in printed if line.startswith(("model", "param")) else line == "..." or line[:10] in printed, line

    shutil.copy(ROOT / "docs/model.md", folder / "book.txt")
    succeeded(shell(f"./train_moe {SHRUNK} --family mixtral --experts 0 --out SmolLM2-135M", folder))  # a stand-in
    env = {"HOME": str(folder), "DATA": "book.txt", "GPUSIM_GPUS": "8", "OMPI_MCA_rmaps_base_oversubscribe": "1"}
    env |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "OMP_NUM_THREADS": "1"}
    env |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader", "OMPI_MCA_oob_tcp_if_include": "lo"}
    for line in "".join(others).splitlines():
        command = line.split(" #")[0].strip()
        if command == "make test":
            assert "check make -j2 test " in (ROOT / ".ci/run").read_text()
            continue
        if not command.startswith("make") and "--steps" not in command:
            command += f" {BRIEFLY if '--init' in command else SHRUNK}"
        succeeded(shell(f"{SIMULATE} {command}" if "--gpus" in command else command, folder, **env))
    assert (folder / "runs/book/step-002000").is_dir() and (folder / ".local/bin/moe_tokenize").exists()


def test_router_example(tmp_path):
    folder, (for_cpu, for_gpu) = copy_of_the_project(tmp_path), blocks("docs/code.md", "diff")

    def apply(diff):
        subprocess.run(["patch", "-p1", "--fuzz=0"], input=diff, text=True, cwd=folder, check=True)

    def gradients():
        make(folder, "BIN=cpu", "CUDA=0", "MPI=0", "CFLAGS=-O0", "cpu/test_moe")
        return shell("cpu/test_moe gradients", folder)

    def on_gpu():
        make(folder, "train_moe", ONLY_PTX, "CFLAGS=-O0")
        return train("--device cuda", folder, folder / "train_moe")

    apply(for_cpu)
    succeeded(gradients())
    check_refused(on_gpu(), "change the other to match")
    apply(for_gpu)
    assert "checked" in succeeded(on_gpu())

    source = folder / "train_moe.c"
    source.write_text(source.read_text().replace("dz[e] *= 1 - z[e] * z[e] / 4;", "dz[e] *= 1;"))
    assert "FAIL gradients" in gradients().stdout
