"""Installing, the tarball, rebuilding, and building for macOS."""

import os
import shutil
import sys

import pytest
from support import ROOT, TEXT, run, write_executable

QUICKLY = ("CFLAGS=-O0", "CUDA=0", "MPI=0")


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def unpack(source, into):
    """Makes the tarball of `source`, unpacks it, and returns the one folder that it holds."""
    into.mkdir()
    run(["make", "dist", f"BIN={into}", *QUICKLY], source)
    (tarball,) = into.glob("*.tar.gz")
    run(["tar", "xzf", tarball], into)
    return into / tarball.name.removesuffix(".tar.gz")


@pytest.mark.parametrize("origin", ["tarball", "clone"])
def test_installed_programs_need_no_source(origin, tmp_path):
    source = unpack(ROOT, tmp_path / "dist")
    prefix = tmp_path / "my tools"
    version = source.name.removeprefix("train_moe-")
    if origin == "clone":
        run(["sh", "-c", "git init -q && git add -A && git -c user.name=a -c user.email=a@b commit -qm a"], source)
        run(["git", "clone", "-q", source, tmp_path / "dist/clone"])
        source = tmp_path / "dist/clone"
    run(["make", "-j2", "install", f"PREFIX={prefix}", *QUICKLY], source)
    run(["make", "install", f"DESTDIR={tmp_path}/stage", *QUICKLY], source)
    assert (
        files_in(tmp_path / "stage/usr/local")
        == files_in(prefix)
        > {"bin/train_moe", "bin/moe_tokenize", "bin/moe_data", "bin/moe_plot"}
    )
    assert "share/doc/train_moe/docs/model.md" in files_in(prefix)
    run(["make", "uninstall", f"DESTDIR={tmp_path}/stage", *QUICKLY], source)
    assert not files_in(tmp_path / "stage")
    shutil.rmtree(tmp_path / "dist")

    trainer, tokenizer = prefix / "bin/train_moe", prefix / "bin/moe_tokenize"
    small = "--layers 1 --dim 16 --seq-len 8 --batch 2 --steps 2 --eval-tokens 8 --sample-tokens 2"
    assert run([trainer, "--version"], tmp_path).stdout == f"train_moe {version}\n"
    assert "our own source" in run([trainer, *small.split()], tmp_path).stdout  # which is built into the program
    run([tokenizer, "train", "--vocab", 300, "--out", "t.json", TEXT], tmp_path)
    run([tokenizer, "encode", "--tokenizer", "t.json", "--out", "shards", TEXT], tmp_path)
    assert "300 ids" in run([trainer, *small.split(), "--data", "shards"], tmp_path).stdout
    (tmp_path / "array.json").write_text('[{"text": "moe_data reads this, and is found beside the trainer."}]')
    (tmp_path / "link").symlink_to(trainer)
    assert "1 JSON file" in run(["./link", *small.split(), "--data", "array.json"], tmp_path).stdout
    run([prefix / "bin/moe_plot", *(tmp_path / "runs").iterdir()], tmp_path)
    assert "Validation loss" in (tmp_path / "plot.html").read_text()


def test_tarball_has_the_project_and_no_more(tmp_path):
    first = unpack(ROOT, tmp_path / "first")
    names = files_in(first)
    assert {"LICENSE", "train_moe.cu", ".ci/run", "dev/fixtures/format-1/text.txt"} < names
    assert os.access(first / "scripts/shakespeare.sh", os.X_OK)
    for junk in ("build/a.o", "runs/a/log.jsonl", "train_moe", "dev/__pycache__/a.pyc"):
        (first / junk).parent.mkdir(parents=True, exist_ok=True)
        (first / junk).touch()
    assert files_in(unpack(first, tmp_path / "second")) == names


def test_paths_that_release_0_1_0_documented_still_work(tmp_path):
    """These files have since moved into folders, and links or short scripts stand in their old places."""
    source = unpack(ROOT, tmp_path / "dist")
    for script in ("plot", "hf_to_shards", "make_fixtures", "compare", "roofline", "bench_tokenizer"):
        assert run([sys.executable, f"dev/{script}.py", "--help"], source).stdout.startswith(f"usage: {script}.py")
    listed = run("pytest --collect-only -q dev/tests/test_faults.py dev/tests/test_memory.py", source).stdout
    assert "::test_killed_at_random_moments" in listed and "::test_peak_memory" in listed


# This stands in for cc and nvcc. It makes an empty output file, and appends its name to the file `made`.
COMPILER = """#!/bin/sh
while [ $# -gt 0 ] && [ "$1" != -o ]; do shift; done
case $2 in /* | "") ;; *) touch "$2" && basename "$2" >> made ;; esac
"""
HOST = {"train_moe.o", "train_moe", "moe_tokenize", "libgpusim.so"}
DEVICE = {"train_moe.cu.o", "train_moe"}


@pytest.fixture
def rebuilt(tmp_path):
    """Returns a function that runs make in a copy of the project, in tmp_path/source, and returns what was compiled."""
    source = unpack(ROOT, tmp_path / "dist").rename(tmp_path / "source")
    for name in ("cc", "cc2", "nvcc"):
        write_executable(tmp_path / name, COMPILER)
    (source / "dev/gpusim/stubs.sh").write_text("#!/bin/sh\n")

    def make(*words, edited=None):
        (source / "made").write_text("")
        for path in (source, *source.rglob("*")):  # file times are too coarse to tell such quick builds apart
            if not path.is_symlink():
                os.utime(path, (path.stat().st_mtime - 10,) * 2)
        if edited:
            (source / edited).touch()
        run(["make", f"CC={tmp_path}/cc", f"NVCC={tmp_path}/nvcc", *words], source)
        return set((source / "made").read_text().split())

    return make


def test_changed_variable_rebuilds_what_it_affects(rebuilt, tmp_path):
    settings = []
    for setting, expected in [
        ("", HOST | DEVICE | {"stubs.o"}),
        ("", set()),
        ("PREFIX=/opt", set()),
        ("CFLAGS=-O1", HOST),
        ("ARCH=-mavx2", HOST),
        ("CPPFLAGS=-DA='b c'", HOST - {"libgpusim.so"}),
        ("CPPFLAGS=-DA='b  c'", HOST - {"libgpusim.so"}),
        ("LDFLAGS=-s", {"train_moe", "moe_tokenize"}),
        ("OPENMP=0", HOST - {"libgpusim.so"}),
        ("MPI=0", HOST - {"libgpusim.so"}),
        ("CUDA_ARCHS=86", DEVICE),
        ("NVCCFLAGS=-G", DEVICE),
        ("NCCL=0", DEVICE | {"libgpusim.so", "stubs.o"}),
        (f"CC={tmp_path}/cc2", HOST | {"stubs.o"}),
    ]:
        settings += [setting] if setting else []
        assert rebuilt("all", "gpusim", *settings) == expected, setting


def test_making_the_tests_rebuilds_the_programs_that_they_run(rebuilt):
    programs = {"test_moe", "train_moe", "moe_tokenize"}
    assert rebuilt("test_moe") > programs
    assert rebuilt("test_moe") == set()
    assert rebuilt("test_moe", edited="tokenizer/bpe.h") == programs | {"test_moe.o", "train_moe.o"}
    assert rebuilt("test_moe", edited="tokenizer/moe_tokenize.c") == {"moe_tokenize"}


def test_builds_for_macos(tmp_path):
    """Zig has macOS's headers and the symbols of its C library, so a call that only Linux has is an error here."""
    compiler = f"{sys.executable} -m ziglang cc -target aarch64-macos"
    # It has only the header of macOS's libiconv, so a library with the same three symbols takes that one's place.
    (tmp_path / "iconv.c").write_text("int iconv_open, iconv, iconv_close;\n")
    run(f"{compiler} -shared iconv.c -o libiconv.dylib", tmp_path)
    settings = ["ARCH=", "OPENMP=0", "CUDA=0", "MPI=0", "CFLAGS=-O0 -Werror -fno-sanitize=all", f"LDFLAGS=-L{tmp_path}"]
    run(["make", tmp_path / "test_moe", f"BIN={tmp_path}", f"CC={compiler}", *settings], ROOT)
    assert (tmp_path / "train_moe").read_bytes()[:4] == b"\xcf\xfa\xed\xfe"  # the magic number of Mach-O
