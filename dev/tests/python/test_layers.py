"""The source is in layers: each includes only those below it, and each header compiles alone. This builds nothing.

dev/tests/cuda/test_headers.py compiles the headers that need nvcc.
"""

import re

import pytest
from support import ROOT, run

BASE, MODEL, RANKS, DATA = "moe/base", "moe/model", "moe/ranks", "moe/data"
CPU, CUDA, CHECKPOINT, RUN = "moe/cpu", "moe/cuda", "moe/checkpoint", "moe/run"
TOKENIZER, LOADER = "tokenizer", "dataloader.h"

# A layer is a folder, or one file that has a row of its own. It may include itself, and the layers in its row.
MAY_INCLUDE = {
    BASE: set(),
    MODEL: {BASE},
    RANKS: {BASE},
    TOKENIZER: {BASE},
    DATA: {BASE, TOKENIZER},
    LOADER: {BASE, TOKENIZER, DATA},
    CPU: {BASE, MODEL, RANKS},
    CUDA: {BASE, MODEL},
    CHECKPOINT: {BASE, MODEL, RANKS, TOKENIZER},
    RUN: {BASE, MODEL, RANKS, TOKENIZER, DATA, LOADER, CPU, CHECKPOINT},
    "train_moe.c": {BASE, MODEL, RANKS, TOKENIZER, DATA, LOADER, CPU, CHECKPOINT, RUN},
    "train_moe.cu": {BASE, MODEL, CUDA},
    "tokenizer/moe_tokenize.c": {BASE, TOKENIZER, DATA},
}
GENERATED = ("own_source.inc", "modeling.inc")  # make writes these


def files(*patterns):
    return sorted(str(path.relative_to(ROOT)) for pattern in patterns for path in ROOT.glob(pattern))


def layer_of(path):
    return path if path in MAY_INCLUDE else path.rpartition("/")[0]


def test_each_layer_includes_only_those_below_it():
    sources = files("moe/**/*.*", "tokenizer/*.[ch]", "dataloader.h", "train_moe.c", "train_moe.cu")
    assert {layer_of(path) for path in sources} == set(MAY_INCLUDE)
    problems = []
    for path in sources:
        layer = layer_of(path)
        for included in re.findall(r'(?m)^\s*#\s*include "(.*?)"', (ROOT / path).read_text()):
            if included in GENERATED:
                continue
            if included not in sources:
                problems.append(f"{path} includes {included}, which is not a path from the top of the project")
            elif layer_of(included) not in {layer, *MAY_INCLUDE[layer]}:
                problems.append(f"{path} includes {included}, but {layer} may not include {layer_of(included)}")
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)


@pytest.fixture(scope="module")
def compile_command(tmp_path_factory):
    """The compiler and flags that make uses on this machine, with or without OpenMP and MPI."""
    folder = tmp_path_factory.mktemp("headers")
    run(["make", f"BIN={folder}", "CUDA=0", folder / "command"], ROOT)
    for name in GENERATED:
        (folder / name).write_text("0")  # the real lists of bytes are slow to parse
    return (folder / "command").read_text().strip()


@pytest.mark.parametrize("header", files("moe/*/*.h", "tokenizer/*.h", "dataloader.h", "dev/tests/c/*.h"))
def test_a_header_compiles_alone(header, compile_command):
    """To call a function without including its header is an error. To define one that is not called is not."""
    flags = "-DWITH_CUDA -fsyntax-only -Werror -Wno-unused-function -Wno-unused-variable -Wno-psabi"
    is_cpp = header.startswith(CUDA)  # cudnn_attention.h is shared by the CUDA and the C++ file
    command = "c++ -I. -fsyntax-only -Werror -x c++ -" if is_cpp else f"{compile_command} {flags} -x c -"
    result = run(command, ROOT, stdin=f'#include "{header}"\n', status=None)
    if result.returncode:
        pytest.fail(result.stderr[:2000], pytrace=False)
