"""Runs the cases of the CUDA programs beside this file under the simulator. `make test-gpusim` builds them first."""

import re

import pytest
from support import ROOT, SIMULATOR, json_lines, run

HERE = ROOT / "dev/gpusim/tests"
BUILT = ROOT / "build/gpusim/tests"


def simulate(*command, **settings):
    return run([SIMULATOR, *command], status=None, seconds=120, **{"GPUSIM_GPUS": 4, **settings})


def list_cases(program):
    """A program lists its cases. One with a broken twin also has the phrases of the report that the twin must get."""
    listing = simulate(BUILT / program)
    assert listing.returncode == 0 and listing.stdout, listing.stderr
    return [(program, *line.split("\t")) for line in listing.stdout.splitlines()]


CASES = [case for source in sorted(HERE.glob("*.cu")) for case in list_cases(source.stem)]


@pytest.mark.parametrize(("program", "case"), [case[:2] for case in CASES])
def test_correct_program_passes_on_every_machine(program, case):
    for seed, arch in enumerate([90] * 4 if program.startswith("hopper") else [80, 86, 89, 90]):
        done = simulate(BUILT / program, case, GPUSIM_SEED=seed, GPUSIM_ARCH=arch)
        assert done.returncode == 0, f"seed {seed}: {done.stderr}"


@pytest.mark.parametrize(("program", "case", "report"), [case for case in CASES if case[2]])
def test_broken_twin_is_caught(program, case, report):
    """The simulator reports a fault under any seed. A race that only gives a wrong result needs the default seed."""
    for seed in [0] if report == "wrong" else [0, 1]:
        arch = 90 if program.startswith("hopper") else 80
        done = simulate(BUILT / program, case, "broken", GPUSIM_SEED=seed, GPUSIM_ARCH=arch)
        assert done.returncode != 0
        assert all(phrase in done.stderr for phrase in report.split("|")), done.stderr


def test_seeds_give_other_orders_and_repeat():
    def outcomes():
        return [simulate(BUILT / "host_faults", "missing_event", "broken", GPUSIM_SEED=s).returncode for s in range(12)]

    assert set(outcomes()) == {0, 1}
    assert outcomes() == outcomes()


@pytest.mark.parametrize("case", ["missing_event", "missing_event_behind_earlier_work", "buffer_reused_too_early"])
def test_seed_1_or_2_reverses_the_order_of_any_two_streams(case):
    assert {simulate(BUILT / "host_faults", case, "broken", GPUSIM_SEED=s).returncode for s in (1, 2)} == {0, 1}


def test_report_has_the_source_line():
    lines = (HERE / "kernel_faults.cu").read_text().splitlines()
    number = 1 + next(i for i, line in enumerate(lines) if line.endswith("// the line of the report"))
    done = simulate(BUILT / "kernel_faults", "global_bounds", "broken")
    assert done.returncode == 70 and f"kernel_faults.cu:{number}: ld.global" in done.stderr


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"GPUSIM_ARCH": 89}, "4 of sm_89, the last on bus 4; cudaSuccess, cudaSuccess"),
        ({"CUDA_VISIBLE_DEVICES": "3,1"}, "2 of sm_80, the last on bus 2; cudaSuccess, cudaSuccess"),
        ({"GPUSIM_MEMORY": "1e6"}, "4 of sm_80, the last on bus 4; cudaErrorMemoryAllocation, cudaSuccess"),
        ({"GPUSIM_ARCH": 75}, "4 of sm_75, the last on bus 4; cudaSuccess, cudaErrorNoKernelImageForDevice"),
        ({"GPUSIM_GPUS": 0}, "cudaErrorNoDevice"),
    ],
)
def test_machines_and_injected_failures(settings, told):
    assert simulate(BUILT / "host_faults", "describe", **settings).stdout == told + "\n"


@pytest.mark.parametrize(("name", "value"), [("GPUSIM_ARCH", "81"), ("GPUSIM_SEED", "x"), ("GPUSIM_GPUS", "-1")])
def test_bad_setting_is_named(name, value):
    done = simulate(BUILT / "host_faults", "describe", **{name: value})
    assert done.returncode == 70 and name in done.stderr


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--no-compress -arch=sm_80", "-cudart shared"),
        ("-cudart shared -arch=sm_80", "--no-compress"),
        ("-cudart shared -gencode arch=compute_80,code=sm_80", "no PTX"),
    ],
)
def test_program_built_otherwise_gets_the_remedy(flags, remedy, tmp_path):
    (tmp_path / "a.cu").write_text("__global__ void k() {}\nint main() { k<<<1, 1>>>(); }\n")
    run(f"nvcc {flags} a.cu", tmp_path)
    done = simulate(tmp_path / "a.out")
    assert done.returncode == 70 and remedy in done.stderr


def test_printf():
    assert simulate(BUILT / "instructions", "printing").stdout == "".join(
        f"thread {t}%  2.50 10000000000\n" for t in range(2)
    )


def counts(program, case, tmp_path):
    assert simulate(BUILT / program, case, GPUSIM_STATS=tmp_path / "stats").returncode == 0
    return json_lines(tmp_path / "stats")


def test_counts_by_hand(tmp_path):
    [totals] = counts("instructions", "counted", tmp_path)
    [kernel] = totals["kernels"]
    assert (totals["allocations"], totals["bytes_sent"], kernel["launches"]) == (2, 0, 3)
    assert (
        totals["host_synchronizations"] == 2 + 1 + 1 + 1
    )  # uploading, the polling loop, the pageable copy, and the end
    assert kernel["global_bytes"] == 3 * 2 * 128
    assert kernel["sector_bytes"] == (128 + 1024 + 1024) + 3 * 128
    assert kernel["bank_conflicts"] == 31  # of the strides, only 32 conflicts, and reading one address does not
    assert sorted(line["bank_conflicts"] for line in kernel["lines"]) == [0, 31]


def test_counts_of_a_tuned_gemm(tmp_path):
    """CUTLASS's main loop is known to be free of conflicts."""
    [kernel] = counts("cutlass", "large", tmp_path)[0]["kernels"]
    assert kernel["tensor_flops"] == 2 * 512**3
    operand, result = 16 * 128 * 512 * 2, 512 * 512 * 4  # each of 16 blocks reads 128 rows of a and of b
    assert kernel["global_bytes"] == 2 * operand + 2 * result
    # Every other row of a starts mid-sector, so its 64 bytes a stage take three sectors.
    assert kernel["sector_bytes"] == kernel["global_bytes"] + operand // 4
    assert kernel["bank_conflicts"] == 0


def hopper_forms(path):
    names = rb"(?:wgmma|mbarrier|cp\.async\.(?:bulk|mbarrier)|fence|setmaxnreg|elect|stmatrix|mapa)"
    return set(re.findall(rb"(?<=\s)(?:" + names + rb"\.[\w.:]+|prefetch\.tensormap)(?=[\s;])", path.read_bytes()))


def test_our_hopper_instructions_are_among_those_of_cutlass():
    ours = hopper_forms(ROOT / "build/train_moe.cu.o")
    theirs = hopper_forms(BUILT / "hopper_cutlass_tma") | hopper_forms(BUILT / "hopper_cutlass_cp_async")
    assert len(ours) > 10 and ours <= theirs, ours - theirs


def test_counts_of_ranks(tmp_path):
    sent = {totals["rank"]: totals["bytes_sent"] for totals in counts("libraries", "nccl_collectives", tmp_path)}
    shared = 2 * 36 * 3 // 4 + 3 * 4 + 3 * 8 + 3 * 8 + 2  # all-reduces, all-to-all, scatter, gather, and the pair's
    assert sent == {rank: shared + 4 * (6 - rank) + (3 * 32 if rank == 2 else 0) for rank in range(4)}


def test_work_that_is_free_to_run_beside_an_exchange(tmp_path):
    """Of three products, one comes before the copies, one is unordered with them, and one waits for them."""
    exchanges = [totals["exchanges"] for totals in counts("peer_faults", "overlap", tmp_path)]
    assert sorted(exchanges, key=len) == [[], [{"bytes": 2 * 64, "flops_beside": 2 * (2 * 16 * 8 * 16)}]]
