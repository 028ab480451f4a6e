"""Times the CPU trainer and PyTorch in turn, on the same cores, and prints the tables of docs/speed.md.

`make bench` builds and runs it, and passes BENCH_FLAGS on. Run nothing else meanwhile. On two cores it takes half an hour.
"""

import argparse
import importlib.util
import json
import os
import random
import re
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

Shape = dict[str, int]
Load = list[int]


def flags(words: str) -> Shape:
    return {name: int(value) for name, value in re.findall(r"--(\S+) (\d+)", words)}


def split(experts: int) -> Shape:
    """The dense model's active size, and four times its MLP weights, in this many experts."""
    return BODY | {"experts": experts, "top-k": experts // 4, "expert-dim": 4 * 1792 // experts}


BODY = flags("--layers 4 --dim 512 --heads 8 --kv-heads 2 --head-dim 64 --vocab 8192 --seq-len 512 --batch 8")
SHAPES = {
    "dense": BODY | flags("--experts 0 --dense-dim 1792"),
    "coarse": split(8),
    "fine": split(56),
    "sparse": BODY | flags("--experts 64 --top-k 4 --expert-dim 256"),
    "tiny": flags(
        "--layers 4 --dim 128 --heads 4 --kv-heads 2 --head-dim 32 --vocab 257 --seq-len 128 --batch 16 "
        "--experts 16 --top-k 2 --expert-dim 128"
    ),
}
TOY = flags("--layers 1 --dim 16 --heads 2 --kv-heads 1 --head-dim 8 --vocab 257 --seq-len 8 --expert-dim 8")
SHARD_TOKENS = 100_000_000


@dataclass
class Run:
    steps_ms: list[float]
    megabytes: float
    start_s: float = 0  # until the first step began
    mfu: float = 0
    peak_tflops: float = 0
    flops: float = 0  # of a step

    @property
    def ms(self) -> float:
        return median(self.steps_ms)


@dataclass
class Bench:
    programs: Path
    folder: Path
    rounds: int
    toy: bool
    about: dict[str, str] = field(default_factory=dict)
    rows: list[tuple[str, str, str]] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)
    raced: dict[str, tuple[Run, dict[str, Run]]] = field(default_factory=dict)
    best_peak: float = 0

    def sized(self, shape: Shape) -> Shape:
        return shape | {name: TOY[name] for name in TOY if name in shape} if self.toy else shape

    def steps(self, shape: Shape) -> int:
        return 20 if shape["dim"] < 512 and not self.toy else 3

    def report(self, measure: str, target: str, measured: str) -> None:
        print(f"{measure}: {measured}", file=sys.stderr)
        self.rows.append((measure, target, measured))


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    names = list(header)
    return "\n".join("| " + " | ".join(row) + " |" for row in [names, ["---"] * len(names), *rows])


# ----------------------------------------------------------------------------------------------------------------------
# One run of either side


def execute(command: list[str], threads: int = 0) -> tuple[list[tuple[float, str]], float]:
    """Each line that it printed, with the seconds until then, and its peak resident megabytes."""
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    with tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, env=environment) as child:
            assert child.stdout
            lines = [(time.perf_counter() - start, line) for line in child.stdout]
            _, status, usage = os.wait4(child.pid, 0)
        errors.seek(0)
        if status:
            raise ChildProcessError(f"{' '.join(command)} failed:\n{errors.read()[-2000:]}")
    return lines, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def arguments(shape: Shape) -> list[str]:
    return [f"--{name}={value}" for name, value in shape.items()]


def shards(b: Bench, vocab: int, size: int) -> Path:
    """Uniformly random tokens, as the peer has. Past its first megabyte a shard is a hole, which takes no disk."""
    folder = b.folder / f"{vocab}-{size}"
    if not folder.exists():
        folder.mkdir()
        for first in range(0, size // 2, SHARD_TOKENS):
            count = min(SHARD_TOKENS, size // 2 - first)
            ids = random.Random(first).choices(range(vocab), k=min(count, 500_000))
            with (folder / f"{first:012}.bin").open("wb") as shard:
                shard.write(struct.pack(f"<3i1012x{len(ids)}H", 20240520, 1, count, *ids))
                shard.truncate(1024 + 2 * count)
    return folder


def ours(b: Bench, shape: Shape, threads: int = 0, steps: int = 0, data: int = 10**6) -> Run:
    out = Path(tempfile.mkdtemp(dir=b.folder))
    command = [str(b.programs / "train_moe"), *arguments(shape), f"--data={shards(b, shape['vocab'], data)}"]
    command += [f"--steps={steps or b.steps(shape)}", f"--out={out}", "--device=cpu", "--eval-every=0", "--no-save"]
    lines, megabytes = execute([*command, "--no-shuffle", "--sample-tokens=0"], threads)
    log = [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]
    start = next(seconds for seconds, line in lines if line.startswith("step")) - log[0]["ms"] / 1e3
    peak = log[0]["tflops"] / log[0]["mfu"]
    if not threads:
        b.best_peak = max(b.best_peak, peak)
        b.about["ours"] = next(line.split(maxsplit=1)[1].strip() for _, line in lines if line.startswith("device"))
    mfu = median(record["mfu"] for record in log)
    return Run([record["ms"] for record in log], megabytes, start, mfu, peak, log[0]["tflops"] * log[0]["ms"] * 1e9)


def peer(b: Bench, shape: Shape, mode: str) -> Run:
    command = [sys.executable, str(Path(__file__).with_name("torch_peer.py")), *arguments(shape), "--device=cpu"]
    command += [f"--steps={1 + b.steps(shape)}", f"--implementation={mode.removesuffix(', compiled')}"]
    lines, megabytes = execute(command + ["--compile"] * mode.endswith("compiled"))
    result = json.loads(lines[-1][1])
    b.about["peer"] = result["versions"]
    return Run(result["steps_ms"], megabytes)


def fastest(runs: dict[str, Run]) -> str:
    return min(runs, key=lambda mode: runs[mode].ms)


def race(b: Bench, shape: Shape, compiled: bool) -> tuple[Run, dict[str, Run]]:
    """We run before each of the peer's modes. It compiles whichever way of running its experts was the faster."""
    mine, theirs = [], dict[str, Run]()
    for mode in ["eager"] + ["grouped_mm"] * bool(shape["experts"]) + ["compile"] * compiled:
        mine.append(ours(b, shape))
        name = f"{fastest(theirs)}, compiled" if mode == "compile" else mode
        theirs[name] = peer(b, shape, name)
    return Run([ms for run in mine for ms in run.steps_ms], max(run.megabytes for run in mine)), theirs


def in_turn(b: Bench, *contestants: tuple[Shape, int]) -> list[list[Run]]:
    """Short runs of each (shape, threads), round after round, so that a change in the machine's mood reaches all."""
    rounds = [[ours(b, shape, threads, b.steps(shape) - 1) for shape, threads in contestants] for _ in range(b.rounds)]
    return [list(runs) for runs in zip(*rounds, strict=True)]


def ratio(above: Iterable[float], below: Iterable[float], digits: int = 2) -> str:
    ratios = sorted(x / y for x, y in zip(above, below, strict=True))
    low, high = ratios[len(ratios) // 4], ratios[-1 - len(ratios) // 4]
    return f"{median(ratios):.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def times(runs: list[Run]) -> list[float]:
    return [run.ms for run in runs]


# ----------------------------------------------------------------------------------------------------------------------
# The parts


def against_pytorch(b: Bench) -> None:
    details = []
    for name, shape in SHAPES.items():
        mine, theirs = b.raced[name] = race(b, b.sized(shape), compiled=not b.toy)
        best = theirs[fastest(theirs)]
        b.report(
            f"tokens/s over PyTorch: `{name}`",
            "1.3" if name in ("dense", "coarse") else "1.8",
            f"{best.ms / mine.ms:.2f}",
        )
        modes = "; ".join(f"{mode} {run.ms:,.0f}" for mode, run in theirs.items())
        details.append([f"`{name}`", f"{mine.ms:,.0f}", modes, f"{mine.megabytes:,.0f}", f"{best.megabytes:,.0f}"])
    mine, theirs = b.raced["fine"]
    b.report("peak memory over PyTorch's on `fine`", "0.5", f"{mine.megabytes / theirs[fastest(theirs)].megabytes:.2f}")
    b.tables.append(table(["Shape", "Our ms a step", "PyTorch's", "Our MB", "PyTorch's, at its fastest"], details))


def between_shapes(b: Bench) -> None:
    dense, coarse, fine = (b.sized(SHAPES[name]) for name in ("dense", "coarse", "fine"))
    d, c, f, two, one = in_turn(b, (dense, 0), (coarse, 0), (fine, 0), (coarse, 2), (coarse, 1))
    strict = median(run.mfu * run.peak_tflops for run in c) / b.best_peak
    b.report(
        "MFU on `coarse`", "75%", f"{median(run.mfu for run in c):.1%} as logged; {strict:.1%} of the highest peak seen"
    )
    b.report("tokens/s, `coarse` over `dense`", "0.95", ratio(times(d), times(c)))
    b.report("tokens/s, `fine` over `coarse`", "0.90", ratio(times(c), times(f)))
    b.report("two threads over one, on `coarse`", "1.85", ratio(times(one), times(two)))


def read_loads(path: Path) -> list[Load]:
    try:
        text = path.read_bytes()
        lines = text.decode("utf-16" if text[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").splitlines()
        loads = [[int(word) for word in words] for line in lines if (words := line.replace(",", " ").split())]
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read {path}: {error}; give a line for each layer, with the rows of each expert.")
    if not loads or min(min(load) for load in loads) < 0:
        sys.exit(f"{path} is empty or has a negative count; give a line for each layer, with the rows of each expert.")
    return loads


def read_load_pairs(paths: list[Path], top_k: int) -> list[tuple[Load, Load]]:
    balanced, collapsed = (read_loads(path) for path in paths)
    experts, rows = len(balanced[0]), sum(balanced[0])
    for path, loads in zip(paths, (balanced, collapsed), strict=True):
        for number, load in enumerate(loads, 1):
            if (len(load), sum(load), len(loads)) != (experts, rows, len(balanced)):
                sys.exit(
                    f"{path}: layer {number} of {len(loads)} has {sum(load)} rows in {len(load)} experts; every "
                    f"one of the {len(balanced)} in both files must have {rows} in {experts}."
                )
            if not rows or rows % top_k or max(load) > rows // top_k:
                sys.exit(f"{path}: layer {number} cannot come from {top_k} experts a token; give its --top-k.")
    return list(zip(balanced, collapsed, strict=True))


def generated_pairs(shape: Shape, count: int) -> list[tuple[Load, Load]]:
    """Every token chooses at random, or all choose the same experts."""
    tokens, experts, k, rng = shape["batch"] * shape["seq-len"], shape["experts"], shape["top-k"], random.Random(1)
    pairs = []
    for _ in range(count):
        slots = [expert for _ in range(tokens) for expert in rng.sample(range(experts), k)]
        pairs.append(([slots.count(e) for e in range(experts)], [tokens * (e in slots[:k]) for e in range(experts)]))
    return pairs


def under_loads(b: Bench, files: list[tuple[Load, Load]], top_k: int) -> None:
    cases = {f"`{name}`": (s := b.sized(SHAPES[name]), generated_pairs(s, 8 * b.rounds)) for name in ("coarse", "fine")}
    if files:
        cases["the files' loads"] = (b.sized(SHAPES["coarse"]) | {"top-k": top_k}, files * ((b.rounds + 1) // 2))
    details = []
    for name, (shape, pairs) in cases.items():
        first, k = pairs[0][0], shape["top-k"]
        sizes = [sum(first) // k, shape["dim"], shape["expert-dim"], len(first), k]
        text = "".join(" ".join(map(str, load)) + "\n" for pair in pairs for load in pair)
        command = [str(b.programs / "bench_loads"), *map(str, sizes)]
        printed = subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout
        laps = [json.loads(line) for line in printed.splitlines()]
        totals = [sum(lap.values()) for lap in laps]
        b.report(
            f"expert block's time, balanced over collapsed: {name}", "0.98 to 1.02", ratio(totals[::2], totals[1::2], 3)
        )
        gaps = {op: median(x[op] - y[op] for x, y in zip(laps[::2], laps[1::2], strict=True)) for op in laps[0]}
        details.append([name, f"{median(totals[1::2]):.1f}", *(f"{gap:+.1f}" for gap in gaps.values())])
    b.tables.append(table(["Loads", "Collapsed, ms", *(f"Balanced adds: {op}" for op in gaps)], details))


def ten_times(b: Bench) -> None:
    tiny = b.sized(SHAPES["tiny"])
    sizes = ("batch", "layers")
    base, *grown = in_turn(b, (tiny, 0), *((tiny | {size: 10 * tiny[size]}, 0) for size in sizes))
    for size, runs in zip(sizes, grown, strict=True):
        growth = f"time {ratio(times(runs), times(base), 1)}, memory {runs[0].megabytes / base[0].megabytes:.1f}"
        b.report(f"ten times the {size} of `tiny`", f"{runs[0].flops / base[0].flops:.1f}, as the FLOPs", growth)

    small, large, huge = (
        [ours(b, tiny, data=size) for _ in range(b.rounds)] for size in (10**6, 10**7, 10**8 if b.toy else 10**10)
    )
    growth = f"time {ratio(times(large), times(small))}, memory {large[0].megabytes / small[0].megabytes:.2f}"
    b.report("ten times the data, a step of `tiny`", "1", growth)
    starts = [f"{median(run.start_s for run in runs):.2f} s" for runs in (small, huge)]
    b.report("until the first step of `tiny`, on 1 MB and 10 GB of shards", "1 s", " and ".join(starts))

    one = b.sized(SHAPES["coarse"]) | {"batch": 1}
    short, middle, long = (ours(b, one | {"seq-len": factor * one["seq-len"]}) for factor in (1, 5, 10))
    slopes = [
        (run.megabytes - short.megabytes) / (more * one["seq-len"]) * 1e3 for run, more in ((middle, 4), (long, 9))
    ]
    measured = f"MFU {long.mfu:.1%}; a further token takes {slopes[0]:.0f} kB at five times, {slopes[1]:.0f} kB at ten"
    b.report("ten times the length of one sequence of `coarse`", "MFU 60%, linear memory", measured)


def plot_experts(b: Bench, path: Path) -> None:
    """The peer is compiled only if that has won a race."""
    compiled = any(fastest(theirs).endswith("compiled") for _, theirs in b.raced.values())
    known = {SHAPES[name]["experts"]: b.raced[name] for name in ("dense", "coarse", "fine") if name in b.raced}
    shapes = {experts: b.sized(split(experts) if experts else SHAPES["dense"]) for experts in (0, 8, 16, 28, 56, 112)}
    races = [known.get(experts) or race(b, shape, compiled) for experts, shape in shapes.items()]
    tokens = 1e3 * shapes[0]["batch"] * shapes[0]["seq-len"]

    import matplotlib.pyplot as plt  # not before now, since a child's peak memory starts from its parent's

    plt.switch_backend("agg")
    figure, axes = plt.subplots(figsize=(7, 3.8), layout="constrained")
    labels = [f"{e}\ntop-{s['top-k']}, {s['expert-dim']} wide" if e else "dense" for e, s in shapes.items()]
    axes.plot(labels, [tokens / mine.ms for mine, _ in races], "o-", label="train_moe")
    axes.plot(labels, [tokens / theirs[fastest(theirs)].ms for _, theirs in races], "s-", label="PyTorch, at its best")
    axes.set(title="Training on the CPU, at equal active size", xlabel="experts", ylabel="tokens/s")
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.tick_params(axis="x", labelsize=8)
    axes.legend(loc="lower left")
    figure.savefig(path, dpi=90)


def main() -> None:
    parts = ["pytorch", "shapes", "loads", "growth", "plot"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, required=True, help="the folder of train_moe and bench_loads")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--loads",
        nargs=2,
        type=Path,
        metavar=("BALANCED", "COLLAPSED"),
        help="files with a line for each layer: the rows of each expert",
    )
    parser.add_argument("--top-k", type=int, choices=range(1, 257), metavar="K", default=2, help="of those files (2)")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", default=5, help="for each ratio (5)")
    parser.add_argument("--plot", type=Path, default=Path("experts.png"), help="a .png, .svg or .pdf (experts.png)")
    parser.add_argument("--toy", action="store_true", help="toy sizes, which test this program and measure nothing")
    a = parser.parse_args()
    files = read_load_pairs(a.loads, a.top_k) if a.loads else []
    needed = ["torch", "transformers"] * bool({"pytorch", "plot"} & set(a.only)) + ["matplotlib"] * ("plot" in a.only)
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        sys.exit(f"Run `pip install {' '.join(missing)}`, or give BENCH_FLAGS='--only shapes loads growth'.")
    if "plot" in a.only and (not a.plot.parent.is_dir() or a.plot.suffix not in (".png", ".svg", ".pdf")):
        sys.exit(f"Cannot write {a.plot}; give --plot a .png, .svg or .pdf in a folder that exists.")

    with tempfile.TemporaryDirectory() as folder:
        b = Bench(a.programs.resolve(), Path(folder), a.rounds, a.toy)
        work = [against_pytorch, between_shapes, lambda b: under_loads(b, files, a.top_k), ten_times]
        try:
            ours(b, b.sized(SHAPES["tiny"]))
            for name, part in zip(parts, [*work, lambda b: plot_experts(b, a.plot)], strict=True):
                if name in a.only:
                    part(b)
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(str(error))
        finally:  # what has been measured is worth having, even after a failure or Ctrl-C
            summary = table(["Measure", "Target", "Measured"], b.rows)
            print("", ". ".join(b.about.values()) + ".", summary, *b.tables, sep="\n\n")
    if "plot" in a.only:
        print(f"\nThe plot is {a.plot}.")


if __name__ == "__main__":
    main()
