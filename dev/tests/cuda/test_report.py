"""The GPU report: against mock programs, whose timings and faults are planted, and whole under the simulator."""

import json
import re
import sys
import time
from dataclasses import dataclass

import pytest
from support import ROOT, SIMULATOR, run, write_executable

# One script stands in for each program, by the name that it is started under. FAULTS maps words of a command line to
# the Python that it runs first, CARD says what the machine has, and each command line is appended to the file LOG.
MOCK = r"""
import json, os, sys, time
from pathlib import Path

program, words = Path(sys.argv[0]).name, sys.argv[1:]
variables = [f"{name}={os.environ[name]}" for name in ("CUDA_GEMM", "CUDA_ATTENTION") if name in os.environ]
command = " ".join([*variables, program, *words])
hopper, gpus, free = json.loads(os.environ["CARD"])
dtype = "bfloat16"
with open(os.environ["LOG"], "a") as log:
    print(command, file=log)
for trigger, fault in json.loads(os.environ["FAULTS"]).items():
    if trigger in command:
        exec(fault)

def flag(name, default=None):
    return words[words.index(name) + 1] if name in words else default

def emit(**fields):
    print(json.dumps(fields), flush=True)

def emit_products(load, method, times):
    emit(load=load, method=method, products=[{"ms": ms} for ms in times])

if program == "nvidia-smi":
    print(free if "memory.free" in command else "Mock card")
elif program == "train_moe" and "--dry-run" in words:
    emit(memory_per_rank={"total": int(flag("--layers")) * 4e9})
elif program == "train_moe":
    gemm = flag("--gemm", "wgmma" if hopper else "mma")
    attention = flag("--attention", "cudnn" if hopper else "mma")
    if not hopper and gemm == "wgmma":
        sys.exit("train_moe: --gemm wgmma needs a Hopper card")
    if not hopper and attention == "cudnn":
        sys.exit("train_moe: --attention cudnn needs a build with cuDNN")
    print(f"device      cuda: Mock, sm_90, bf16, experts by {gemm}, attention by {attention}, peak 1000 TFLOP/s")
    print("tiles       up 128x256\nchecked     one small step against the CPU model, in 1.23 s")
    if gpus > 1 and "--gpus" not in words:
        print(f"note        this uses one GPU; --gpus {gpus} uses all")
    if "--out" in words:
        out = Path(flag("--out"))
        out.mkdir()
        settings = {"gemm": gemm, "attention": attention, "micro_batch": int(flag("--micro-batch", 24))}
        settings["exchange"] = flag("--exchange", "auto").replace("auto", "copy")
        (out / "settings.json").write_text(json.dumps(settings))
        ms = {"wgmma": 400, "mma": 500, "cublas": 800}[gemm]
        step = {"tokens_per_s": 1.2e8 / ms, "tflops": 1.6e5 / ms, "mfu": 160 / ms, "max_load": 1.5, "comm_ms": 7}
        times = [9999] + [ms] * (int(flag("--steps")) - 1)
        (out / "log.jsonl").write_text("".join(json.dumps(step | {"ms": ms}) + "\n" for ms in times))
    if "--profile" in words:
        print("\noperation      ms a step\nattention backward   50.00")
elif program == "test_moe":
    print("ok   cuda_short\nskip cuda_experts\n1 passed, 0 failed, 1 skipped")
elif words[0] == "ceilings":
    emit(gemm_tflops=800, copy_gb_per_s=3000)
elif words[0] == "exchange":
    emit(bytes=2 * int(words[1]) * int(words[2]), ms=0.25)
elif words[0] == "attention":
    emit(attention="mma", forward_ms=0.5, backward_ms=2)
elif words[0] == "wgmma" and not hopper:
    sys.exit("train_moe: wgmma needs a Hopper card, and a build for it")
elif program == "bench_experts":
    emit_products("balanced", "cublas", [0.1] * 6)
    emit_products("balanced", "64x128", [1, 2, 1, 2, 1, 2])
    emit_products("balanced", "128x256", [2, 1, 2, 1, 2, 1])
    emit_products("collapsed", "64x128", [3] * 6)
    emit_products("collapsed", "128x256", [0.5] * 6)
    emit_products("even", "cuBLAS, batched", [0.1] * 6)
elif words[0] == "-c":
    print(True)
elif words[0].endswith("torch_attention.py"):
    emit(attention="PyTorch's flash", forward_ms=1, backward_ms=2)
    emit(attention="PyTorch's cuDNN")
elif words[0].endswith("torch_grouped_mm.py"):
    emit_products("even", "PyTorch's grouped_mm", [1] * 6)
else:
    speed = {("128", False): 1e5, ("128", True): 2e5, ("32", False): 1.5e5, ("32", True): 1e5}
    tokens_per_s = speed[flag("--experts"), "--compile" in words]
    emit(ms=900, tokens_per_s=tokens_per_s, micro_batch=6, dtype=dtype, product="grouped_mm", versions="Mock 1")
"""
HANG = "sys.stdout.flush(); time.sleep(100)"


@dataclass
class Outcome:
    text: str
    commands: list[str]
    seconds: float

    @property
    def failed(self):
        found = re.search(r"These parts failed: (.*?)\.", self.text)
        return found[1].split(", ") if found else []

    def part(self, title):
        return self.text.split(f"\n## {title}\n")[1].split("\n## ")[0]

    def ran(self, *phrases):
        return [command for command in self.commands if all(phrase in command for phrase in phrases)]


@pytest.fixture
def report(tmp_path):
    for name in ("train_moe", "test_moe", "bench_experts", "nvidia-smi", "peer_python"):
        write_executable(tmp_path / name, f"#!{sys.executable} -S\n{MOCK}")

    def make_report(flags="", faults=None, hopper=True, gpus=1, free=80000):
        log = tmp_path / "commands"
        log.write_text("")
        env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "LOG": log, "FAULTS": json.dumps(faults or {})}
        env["CARD"] = json.dumps([hopper, gpus, free])
        command = [sys.executable, "-S", ROOT / "dev/bench/gpu_report.py", "--bench", "bench_experts"]
        command += ["--python", "peer_python", *flags.split()]
        start = time.monotonic()
        result = run(command, tmp_path, status=None, **env)
        outcome = Outcome(
            (tmp_path / "gpu-report.md").read_text(), log.read_text().splitlines(), time.monotonic() - start
        )
        assert result.returncode == bool(outcome.failed) and not result.stderr, result.stderr
        assert ("No part failed" in outcome.text) == (not outcome.failed)
        return outcome

    return make_report


def test_whole_steps_and_choices(report):
    out = report(gpus=6)
    assert not out.failed, out.text
    default = "| wgmma | cudnn | 400.0 | 300,000 | 400.0 | 50% | 40.0% | 1.50 |"
    assert f"| fine {default} 40% |\n| coarse {default} 43% |" in out.part("Default steps")
    assert "tiles       up 128x256\nchecked " in out.part("Default steps")
    assert out.part("Profiles").count("attention backward") == 2
    assert f"| fine | 12 {default}" in out.text and f"| coarse | auto: 24 {default}" in out.text
    assert len(out.ran("--batch 240")) == 4 and len(out.ran("--batch 240", "--micro-batch 12")) == 2

    choices = out.part("Choices of kernel")
    assert (
        "| coarse | `--gemm cublas` | cublas | cudnn | 800.0 | 150,000 | 200.0 | 25% | 20.0% | 1.50 | 0.50" in choices
    )
    assert "| fine | `--attention mma` | wgmma | mma |" in choices
    assert f"| fine | `--gemm wgmma` {default} the default |" in choices
    assert not out.ran("--gemm wgmma") and not out.ran("--attention cudnn"), "the default runs stand in for these"

    several = [command.split("--gpus 4 ")[1] for command in out.ran("--batch 192")]
    assert several == ["--ep 4 --exchange auto", "--ep 1 --exchange auto", "--ep 4 --exchange nccl"]
    assert "62,914,560 bytes by CUDA IPC" in out.part("The copy transport")
    assert "| 4 | auto | copy | wgmma | cudnn | 400.0 | 300,000 | 400.0 | 12% |" in out.part("Several GPUs")
    assert out.ran("CUDA_GEMM=wgmma CUDA_ATTENTION=cudnn test_moe") and out.ran("=mma test_moe")
    assert "skip cuda_experts" in out.part("Tests")


def test_kernels_beside_the_ceilings(report):
    out = report("--parts ceilings attention experts pytorch")
    assert not out.failed and "These were not asked for: Default steps, Profiles," in out.text
    assert "| 800 TFLOP/s |" in out.text and "| 3000 GB/s |" in out.text
    assert out.ran("bench_experts attention 12 2048 12 4 128 9")
    # Forward has 2 x 12 x 2048^2 x 12 x 128 = 154.6 GFLOP.
    assert "| mma | 0.500 | 2.000 | 309 | 155 | 186 | 23% |" in out.part("Attention")
    assert "| PyTorch's flash | 1.000 |" in out.text and "| PyTorch's cuDNN | Left out" in out.text
    assert out.text.count("| even | PyTorch's grouped_mm |") == 2

    # At fine, the product `down` has 2 x 24576 x 8 x 1536 x 256 = 154.6 GFLOP too.
    products = out.part("The experts' products")
    assert "| balanced | 64x128 | **309** | 77 | **155** | 155 | **155** | 155 | 155 | 19% |" in products
    assert "| collapsed | 128x256 | 618 | **309** | 309 | **618** | 309 | **618** |" in products
    assert not re.search(r"(?i)\| cublas.*\*\*", products)
    assert "6.000 ms under the balanced" in products and "10.500 ms under the collapsed" in products


def test_the_ratio_is_over_the_best_of_the_peer(report):
    out = report("--parts steps peer compiled")
    assert "| fine | 40.0% | 40% | 1.50 (compiled, the faster mode) | 1.5 |" in out.part("Targets")
    assert "| coarse | 40.0% | 43% | 2.00 (eager, the faster mode) | 1.5 |" in out.part("Targets")
    assert "| fine | bfloat16 by grouped_mm | 6 |" in out.part("Eager transformers")
    assert len(out.ran("torch_peer.py", "--micro-batch 6", "--dtype bfloat16 --compile modules")) == 2

    out = report("--parts steps peer compiled", {"--compile": "sys.exit('no compiler')"})
    assert out.failed == ["Compiled transformers"] and "3.00 (eager, the only mode measured)" in out.text


def test_a_peer_in_fp32_gives_no_ratio(report):
    out = report("--parts steps peer", {"torch_peer.py": "dtype = 'float32'"})
    assert out.failed == ["Eager transformers"] and "| fine | float32 by grouped_mm |" in out.text
    assert "| fine | 40.0% | 40% | not measured |" in out.text


def test_what_the_machine_lacks_is_left_out(report):
    out = report(faults={"peer_python -c": "print(False); sys.exit()"}, hopper=False, free=24000)
    assert not out.failed, out.text
    assert "| `--gemm wgmma` | Left out: --gemm wgmma needs a Hopper card |" in out.text
    assert "| `--attention cudnn` | Left out: --attention cudnn needs a build with cuDNN |" in out.text
    for title in ("The experts' products", "Eager transformers", "PyTorch's kernels", "Several GPUs"):
        assert "Left out" in out.part(title)
    assert len(out.ran("test_moe")) == 1 and not out.ran("torch_peer.py")
    assert "cut down" in out.part("Machine") and "- fine: `--layers 4 " in out.text


@pytest.mark.parametrize(
    ("trigger", "fault", "part", "shown"),
    [
        ("--profile", "print('warning     wgmma hung. Please Report this')", "Profiles", "wgmma hung"),
        ("--gemm wgmma", "sys.exit('train_moe: wgmma is wrong')", "Choices of kernel", "`--gemm wgmma` | FAILED"),
        ("--gemm cublas --", "sys.exit('train_moe: no plan')", "Machine", "no plan"),
        ("--attention cudnn", "words[-1] = 'mma'", "Choices of kernel", "the trainer ran mma"),
        ("bench_experts mma", "sys.exit('train_moe: it needs a card')", "The experts' products", "status 1"),
        ("ceilings", "sys.exit()", "Ceilings", "printed no result"),
        ("ceilings", "print('{}')", "Ceilings", "KeyError"),
        ("test_moe", "print('FAIL cuda_short'); sys.exit(1)", "Tests", "FAIL cuda_short"),
        ("test_moe", "print('0 passed, 0 failed, 3 skipped'); sys.exit()", "Tests", "that any test passed"),
    ],
)
def test_a_fault_fails_its_part_alone(report, trigger, fault, part, shown):
    out = report(faults={trigger: fault}, hopper=False)
    assert out.failed == [part] and shown in out.part(part), out.text


def test_a_slow_kernel_and_other_warnings_fail_nothing(report):
    lines = "note        wgmma was slower\nwarning     the launcher has bound a rank"
    out = report("--parts steps", {"--data": f"print({lines!r})"})
    assert not out.failed and lines in out.part("Default steps")


HALF_A_LINE = """print('{"load": "balanced", "products": [{"ms": 1}', end='')"""


@pytest.mark.parametrize(
    ("parts", "trigger", "fault", "part"),
    [
        ("tests gpus", "=cudnn test_moe", f"print('ok   cuda_short'); {HANG}", "Tests"),
        ("profiles gpus", "1024 --batch", HANG, "Profiles"),
        ("gpus", "nvidia-smi topo", HANG, "Machine"),
        ("experts gpus", "wgmma 24576 1536 256", f"{HALF_A_LINE}; {HANG}", "The experts' products"),
    ],
)
def test_a_hang_is_named_and_the_rest_go_on(report, parts, trigger, fault, part):
    out = report(f"--seconds 15 --parts {parts}", {trigger: fault}, gpus=2)
    assert out.failed == [f"{part} (unfinished)"] and "ran out of time" in out.part(part), out.text
    assert "Error" not in out.text and "| 2 | nccl | nccl | wgmma |" in out.part("Several GPUs")


def test_a_default_that_failed_is_not_tried_again(report):
    out = report("--parts steps profiles batch choices", {"--experts 32": "if '--gemm' not in words: sys.exit(3)"})
    assert out.failed == ["Default steps", "Profiles", "Five times the batch"]
    assert len(out.ran("--experts 32")) == 1 + len(out.ran("--experts 32", "--gemm"))
    assert "| coarse | `--gemm wgmma` | wgmma |" in out.text and "Operations of fine" in out.text


def test_the_build_counts_against_the_time(report):
    out = report(f"--started {time.time() - 560}", {"--profile": HANG}, gpus=2)
    assert out.seconds < 10 and re.search(r"after 56\d s of building", out.text)
    assert "| fine | 40.0% | 40% | not measured |" in out.part("Targets")
    assert "| fine | NO TIME LEFT |" in out.part("Five times the batch")
    assert len(out.failed) == 11 and all(name.endswith(" (unfinished)") for name in out.failed), out.failed


def test_without_a_card_every_part_that_trains_fails(report):
    out = report(faults={"train_moe --": "sys.exit('train_moe: no card')"})
    trains = ["Machine", "Default steps", "Profiles", "Five times the batch", "Choices of kernel", "Several GPUs"]
    assert out.failed == trains and "no card" in out.text and "| balanced | 64x128 |" in out.text


def test_gpu_report_under_the_simulator(tmp_path):
    """All parts but the last, for which torch.compile would take minutes on a CPU."""
    parts = "ceilings steps profiles batch choices attention experts tests exchange peer pytorch gpus"
    command = [SIMULATOR, "make", "gpu-report", f"REPORT_FLAGS=--toy --out {tmp_path}/report.md --parts {parts}"]
    result = run(command, ROOT, status=None, GPUSIM_GPUS=2, GPUSIM_ARCH=90)
    assert (tmp_path / "report.md").exists(), result.stdout + result.stderr
    text = (tmp_path / "report.md").read_text()
    assert result.returncode == 0 and "No part failed" in text, text
    expected = (
        "This is the simulator",
        "| A copy within the card |",
        "attention backward",
        "| fine | auto: ",
        *(f"| fine | `--gemm {gemm}` | {gemm} |" for gemm in ("mma", "wgmma", "cublas")),
        "| fine | `--attention mma` |",
        "\n| mma | ",
        "| collapsed | 128x256 |",
        "| collapsed | cooperative, 3 stages |",
        "| balanced | ping-pong, 6 stages |",
        "| even | cuBLAS, batched |",
        "1 passed",
        "| fine | bfloat16 by grouped_mm |",
        "| PyTorch's flash |",
        "| even | PyTorch's grouped_mm |",
        "4,096 bytes by CUDA IPC",
        "| 2 | auto | copy |",
        "| 1 | auto | nothing |",
        "| 2 | nccl | nccl |",
        "(eager, the only mode measured)",
    )
    assert not [phrase for phrase in expected if phrase not in text], text
    assert all("cudnn" in line.lower() for line in text.splitlines() if "Left out" in line), text
