"""moe/cuda/cudnn_attention.cpp, run by the simulator's stand-in and planned by the real cuDNN.

`make cudnn-tests gpusim` builds the programs.
"""

import os
import re

import pytest
from simulated import simulate, succeeded
from support import ROOT, json_lines, run, shared_library

AGAINST_PLAIN = ROOT / "build/cudnn_against_plain"
DEVICELESS = ROOT / "build/cudnn_deviceless"

# ----------------------------------------------------------------------------------------------------------------------
# Under the simulator. A shape is B, T, heads, kv_heads, the sizes of q's heads and v's, and each row's gap.


@pytest.mark.parametrize(
    ("shape", "arch"),
    [
        ("2 131 2 1 32 32 0", 80),
        ("2 131 2 2 64 64 8", 90),
        ("2 131 2 1 128 128 24", 90),
        ("3 8 6 2 32 32 8", 86),
        ("1 5 1 1 64 64 0", 89),
        ("2 20 4 2 48 32 8", 80),
        ("2 36 2 2 192 128 8", 90),
    ],
)
def test_agrees_with_plain_attention(tmp_path, shape, arch):
    out = succeeded(simulate(f"{AGAINST_PLAIN} {shape}", tmp_path, GPUSIM_ARCH=arch, GPUSIM_STATS="stats.jsonl"))
    assert out.split()[::2] == ["out", "lse", "dq", "dk", "dv"]
    batch, length, heads, _, qk_dim, v_dim, _ = map(int, shape.split())
    (counts,) = json_lines(tmp_path / "stats.jsonl")[0]["kernels"]
    # The forward pass has a matmul of each size. Each of the two backward passes has three and two.
    assert (counts["name"], counts["launches"]) == ("cuDNN", 3)
    assert counts["tensor_flops"] == 2 * batch * heads * length**2 * (7 * qk_dim + 5 * v_dim)


@pytest.mark.parametrize(
    ("mistake", "status", "report"),
    [
        ("small-workspace", 70, "cuDNN, the workspace: .* out of bounds"),
        ("misaligned", 70, "cuDNN, tensor 1: .* not aligned to 16 bytes"),
        ("overlapping", 1, "dq is not finite"),
    ],
)
def test_the_stand_in_catches(tmp_path, mistake, status, report):
    result = simulate(f"{AGAINST_PLAIN} 2 8 2 1 32 32 8 {mistake}", tmp_path)
    assert result.returncode == status and re.search(report, result.stderr), result.stderr


@pytest.mark.parametrize(
    ("shape", "env", "cause"),
    [
        ("2 8 2 1 32 32 4", {}, "not a multiple of 8"),
        ("0 8 2 1 32 32 0", {}, "a size of 0"),
        ("2 8 2 1 32 32 0", {"GPUSIM_ARCH": 75}, "SM80"),
    ],
)
def test_a_failure_is_returned_as_one_line(tmp_path, shape, env, cause):
    result = simulate(f"{AGAINST_PLAIN} {shape}", tmp_path, **env)
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and cause in result.stderr, result.stderr


# ----------------------------------------------------------------------------------------------------------------------
# With the real cuDNN, which chooses its kernels and compiles them for a card that is only described to it


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """cuDNN hands its compiled kernels to the driver, so this makes a driver that accepts them and can do no more."""
    folder = tmp_path_factory.mktemp("driver")
    header = run(f"nvcc -E -x c++ -include cuda.h {os.devnull}").stdout
    versioned = set(re.findall(r"\b(cu[A-Z]\w+)\(", header))
    names = versioned | {re.sub(r"_v\d+$", "", name) for name in versioned}
    loading = {"cuLibraryLoadData", "cuLibraryGetKernel"}
    source = [f"int {name}(void **handle) {{ *handle = handle; return 0; }}" for name in loading]
    source += [f"int {name}(void) {{ return 34; /* CUDA_ERROR_STUB_LIBRARY */ }}" for name in names - loading]
    shared_library(folder / "libcuda.so.1", "\n".join(source))

    def plan(arch, shape):
        return run(f"{DEVICELESS} {arch} {shape}", status=None, seconds=300, LD_LIBRARY_PATH=folder)

    return plan


@pytest.mark.parametrize("arch", [80, 89, 90, 100, 120])
@pytest.mark.parametrize("shape", ["2 131 2 1 32 32", "2 131 2 2 64 64", "1 8 2 1 128 128"])
def test_cudnn_has_kernels(plan, arch, shape):
    batch, length, heads, *_ = map(int, shape.split())
    assert int(succeeded(plan(arch, shape))) >= 4 * batch * heads * length


@pytest.mark.parametrize(
    ("arch", "heads"), [(80, "48 32"), (90, "48 32"), (89, "96 64"), (90, "192 128"), (100, "192 128")]
)
def test_cudnn_has_kernels_for_latent_attention(plan, arch, heads):
    assert int(succeeded(plan(arch, f"2 131 2 2 {heads}"))) >= 4 * 2 * 2 * 131


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("kv_heads", [16, 4])
def test_workspace_is_as_the_docs_say(plan, arch, kv_heads):
    """Only the deterministic algorithm keeps the T x T gradients of the scores."""
    batch, length, heads, head_dim = 8, 2048, 16, 128
    found = int(succeeded(plan(arch, f"{batch} {length} {heads} {kv_heads} {head_dim} {head_dim}")))
    expected = batch * heads * length * (2 * length + 4 + (4 * head_dim if kv_heads < heads else 0))
    assert 0 <= found - expected <= 1024


@pytest.mark.parametrize(
    ("arch", "shape", "cause"),
    [
        (90, "2 16 3 2 64 64", "must be a factor"),
        (90, "2 16 2 1 512 512", "less than or equal to 256"),
        (80, "2 16 2 2 192 128", "less than or equal to 128"),
        (80, "2 1 2 1 64 64", "s_q = s_kv = 1"),
        (80, "2 16 4 2 36 36", "hidden_dim should be multiple of 8"),
    ],
)
def test_a_broken_shape_is_refused(plan, arch, shape, cause):
    result = plan(arch, shape)
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and cause in result.stderr, result.stderr
