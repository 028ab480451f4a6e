"""Times the CPU trainer and PyTorch in turn, on the same cores, and prints the tables of docs/speed.md.

`make bench` builds and runs it, and passes BENCH_FLAGS on. Run nothing else for the half hour that it takes.
"""

import argparse
import contextlib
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
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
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
DEFAULT_MODEL = flags("--layers 4 --dim 128 --vocab 257 --seq-len 128")
TOY = flags("--layers 1 --dim 16 --heads 2 --kv-heads 1 --head-dim 8 --vocab 257 --seq-len 8 --expert-dim 8")
SHARD_TOKENS = 100_000_000
TEXT = Path(__file__).resolve().parents[1] / "tests/text.txt"


@dataclass
class Run:
    ms: float  # of its median step
    megabytes: float
    start_s: float  # until the first step began
    mfu: float
    tflops: float

    @property
    def peak(self) -> float:
        return self.tflops / self.mfu


@dataclass
class Race:
    """Against one of the peer's modes."""

    ours: list[Run] = field(default_factory=list)
    ms: list[float] = field(default_factory=list)
    megabytes: float = 0

    @property
    def lead(self) -> float:
        return median(ms / run.ms for ms, run in zip(self.ms, self.ours, strict=True))


@dataclass
class Bench:
    programs: Path
    folder: Path
    rounds: int
    toy: bool
    about: dict[str, str] = field(default_factory=dict)
    rows: list[tuple[str, str, str]] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)
    raced: dict[str, dict[str, Race]] = field(default_factory=dict)  # by shape and mode
    best_peak: float = 0

    def sized(self, shape: Shape) -> Shape:
        return shape | {name: TOY[name] for name in TOY if name in shape} if self.toy else shape

    def steps(self, shape: Shape) -> int:
        """In a turn, which takes a few seconds."""
        return 15 if shape["dim"] < 512 and not self.toy else 1

    def mfu(self, runs: list[Run]) -> str:
        strict = median(run.tflops for run in runs) / self.best_peak
        return f"{median(run.mfu for run in runs):.1%} as logged, {strict:.1%} of the highest peak so far"

    def report(self, measure: str, target: str, measured: str) -> None:
        print(f"{measure}: {measured}", file=sys.stderr)
        self.rows.append((measure, target, measured))


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    names = list(header)
    return "\n".join("| " + " | ".join(row) + " |" for row in [names, ["---"] * len(names), *rows])


# ----------------------------------------------------------------------------------------------------------------------
# One run of either side


@dataclass
class Child:
    process: subprocess.Popen[str]
    megabytes: float = 0  # its peak resident size, once it has ended


@contextlib.contextmanager
def started(command: list[str], threads: int = 0, variables: dict[str, str] | None = None) -> Iterator[Child]:
    environment = os.environ | (variables or {}) | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    with tempfile.TemporaryFile("w+") as errors:
        pipe = subprocess.PIPE
        child = Child(subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, text=True, env=environment))
        assert child.process.stdin
        with contextlib.suppress(BrokenPipeError), child.process.stdin:
            yield child
        _, status, usage = os.wait4(child.process.pid, 0)
        errors.seek(0)
        if status:
            raise ChildProcessError(f"{' '.join(command)} failed:\n{errors.read()[-2000:]}")
    child.megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def arguments(shape: Shape) -> list[str]:
    return [f"--{name}={value}" for name, value in shape.items()]


def shards(b: Bench, vocab: int, size: int) -> Path:
    """Uniformly random tokens, as the peer has. After the first 10 MB they are holes, which take no disk."""
    folder = b.folder / f"{vocab}-{size}"
    if not folder.exists():
        folder.mkdir()
        for first in range(0, size // 2, SHARD_TOKENS):
            count, rng = min(SHARD_TOKENS, size // 2 - first), random.Random(size)
            with (folder / f"{first:012}.bin").open("wb") as shard:
                shard.write(struct.pack("<3i1012x", 20240520, 1, count))
                for _ in range(0 if first else min(count, 5_000_000) // 50_000):
                    shard.write(struct.pack("<50000H", *rng.choices(range(vocab), k=50_000)))
                shard.truncate(1024 + 2 * count)
    return folder


@dataclass
class Entry:
    shape: Shape
    threads: int = 0
    data: int = 10**6  # bytes
    variables: dict[str, str] = field(default_factory=dict)
    steps: int = 0  # in place of the usual number
    precision: str = "fp32"


def ours(b: Bench, entry: Entry) -> Run:
    out, shape = Path(tempfile.mkdtemp(dir=b.folder)), entry.shape
    command = [str(b.programs / "train_moe"), *arguments(shape), f"--data={shards(b, shape['vocab'], entry.data)}"]
    command += [
        f"--steps={entry.steps or b.steps(shape)}",
        f"--out={out}",
        "--device=cpu",
        f"--precision={entry.precision}",
        "--eval-every=0",
        "--no-save",
    ]
    start = time.perf_counter()
    with started([*command, "--sample-tokens=0"], entry.threads, entry.variables) as child:
        lines = [(time.perf_counter() - start, line) for line in child.process.stdout or []]
    log = [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]
    start_s = next(seconds for seconds, line in lines if line.startswith("step")) - log[0]["ms"] / 1e3
    if not entry.threads and entry.precision == "fp32":
        b.best_peak = max(b.best_peak, log[0]["tflops"] / log[0]["mfu"])
        device = next(line for _, line in lines if line.startswith("device")).split(": ", 1)[1].split(", peak")[0]
        b.about["ours"] = f"{device}, highest peak {1e3 * b.best_peak:.0f} GFLOP/s."
    ms, mfu, tflops = (median(record[key] for record in log) for key in ("ms", "mfu", "tflops"))
    return Run(ms, child.megabytes, start_s, mfu, tflops)


def race(b: Bench, entry: Entry, mode: str, dtype: str, closest: float) -> Race:
    """The peer and we take turns. A mode that is clearly slower than the `closest` so far gets only two."""
    command = [sys.executable, str(Path(__file__).with_name("torch_peer.py")), *arguments(entry.shape), "--device=cpu"]
    command += [f"--steps={1 + b.steps(entry.shape)}", f"--implementation={mode.removesuffix(', compiled')}"]
    command += [f"--dtype={dtype}", "--on-demand"]
    result = Race()
    with started(command + ["--compile"] * mode.endswith("compiled")) as peer:
        assert peer.process.stdin and peer.process.stdout
        while len(result.ms) < b.rounds and (len(result.ms) < 2 or result.lead < 1.15 * closest):
            print(file=peer.process.stdin, flush=True)
            line = next((line for line in peer.process.stdout if line.startswith("{")), None)
            if not line:
                break
            turn = json.loads(line)
            b.about["peer"] = f"{turn['versions']}, {turn['threads']} threads."
            result.ms.append(turn["ms"])
            result.ours.append(ours(b, entry))
    result.megabytes = peer.megabytes
    return result


def fastest(races: dict[str, Race]) -> str:
    return min(races, key=lambda mode: races[mode].lead)


def race_modes(b: Bench, entry: Entry, dtype: str = "float32") -> dict[str, Race]:
    """The peer is compiled with whichever way of running its experts was the faster."""
    races: dict[str, Race] = {}
    shape = entry.shape
    modes = ["grouped_mm", "eager"] if shape["experts"] > 4 * shape.get("top-k", 0) else ["eager", "grouped_mm"]
    for mode in modes[: 2 if shape["experts"] else 1] + ["compile"] * (not b.toy):
        name = f"{fastest(races)}, compiled" if mode == "compile" else mode
        races[name] = race(b, entry, name, dtype, races[fastest(races)].lead if races else float("inf"))
    return races


def in_turn(b: Bench, *entries: Entry, rounds: int = 0) -> list[list[Run]]:
    """Short runs of each, round after round, so that a change in the machine's speed reaches all."""
    results = [[ours(b, entry) for entry in entries] for _ in range(rounds or b.rounds)]
    return [list(runs) for runs in zip(*results, strict=True)]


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
        races = b.raced[name] = race_modes(b, Entry(b.sized(shape)))
        best, target = races[fastest(races)], {"dense": "1.6", "coarse": "1.9"}.get(name, "2.5")
        b.report(f"tokens/s over PyTorch: `{name}`", target, ratio(best.ms, times(best.ours)))
        modes = "; ".join(f"{mode} {each.lead:.2f}" for mode, each in races.items())
        memory = best.ours[0].megabytes, min(each.megabytes for each in races.values())
        details.append([f"`{name}`", f"{median(times(best.ours)):,.0f}", modes, *(f"{mb:,.0f}" for mb in memory)])
        if name == "fine":
            leanest = memory[0] / memory[1]
    b.report("peak memory over PyTorch's on `fine`", "0.5", f"{leanest:.2f}")
    b.tables.append(table(["Shape", "Our ms a step", "PyTorch's over ours", "Our MB", "PyTorch's least"], details))


def in_bf16(b: Bench) -> None:
    """On a CPU that cannot multiply bf16, nobody would ask PyTorch to, so there is no race."""
    coarse = b.sized(SHAPES["coarse"])
    wide, narrow = in_turn(b, Entry(coarse), Entry(coarse, precision="bf16"))
    gain = max(run.peak for run in narrow) / max(run.peak for run in wide)
    b.report("the peak in bf16 over that in fp32", "1.8, for the next targets to apply", f"{gain:.2f}")
    b.report("tokens/s in bf16 over fp32, on `coarse`", "1.6", ratio(times(wide), times(narrow)))
    if gain < 1.5 and not b.toy:
        return
    for name, shape in SHAPES.items():
        entry = Entry(b.sized(shape), precision="bf16")
        races = {
            f"{mode}, {dtype}": each
            for dtype in ("bfloat16", "float32")
            for mode, each in race_modes(b, entry, dtype).items()
        }
        target = "1.5" if name in ("dense", "coarse") else "2.2"
        report_race(b, f"tokens/s in bf16 over PyTorch in any precision: `{name}`", target, races)


def from_hub(name: str) -> str:
    """Returns the folder of a small model, which has the same files as scripts/data.sh gets."""
    hub = importlib.import_module("huggingface_hub")
    files = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    return os.path.commonpath([str(hub.hf_hub_download(name, file)) for file in files])


def race_tuning_peer(b: Bench, words: list[str], our_turn: Callable[[str], Run]) -> Race:
    """Takes turns with tuning_peer.py. `our_turn` is given the text that the peer has made."""
    result = Race()
    with started([sys.executable, str(Path(__file__).with_name("tuning_peer.py")), *words]) as peer:
        assert peer.process.stdin and peer.process.stdout
        for _ in range(b.rounds):
            print(file=peer.process.stdin, flush=True)
            line = next((line for line in peer.process.stdout if line.startswith("{")), None)
            if not line:
                break
            result.ms.append(json.loads(line)["ms"])
            result.ours.append(our_turn(json.loads(line)["text"]))
    result.megabytes = peer.megabytes
    return result


def timed(b: Bench, flags: list[str]) -> tuple[Run, str]:
    """Returns the time and memory of a whole command, and what it printed."""
    start = time.perf_counter()
    with started([str(b.programs / "train_moe"), "--device=cpu", "--peak-tflops=1", *flags]) as child:
        printed = "".join(child.process.stdout or [])
    return Run(1e3 * (time.perf_counter() - start), child.megabytes, 0, 0, 0), printed


def report_race(b: Bench, measure: str, target: str, races: dict[str, Race]) -> None:
    best = races[fastest(races)]
    modes = "; ".join(f"{mode} {each.lead:.2f} in {each.megabytes:,.0f} MB" for mode, each in races.items())
    b.report(
        measure, target, f"{ratio(best.ms, times(best.ours))}; ours takes {median(times(best.ours)):,.0f} ms; {modes}"
    )


def toy_granite(b: Bench) -> str:
    """Returns the folder of a model that has learnt enough to write ASCII."""
    folder = f"{tempfile.mkdtemp(dir=b.folder)}/granite"
    shape = arguments(b.sized(SHAPES["tiny"]))
    timed(
        b,
        [*shape, "--family=granitemoe", "--steps=30", "--sample-tokens=0", f"--out={folder}-run", f"--export={folder}"],
    )
    return folder


def lora_against_peft(b: Bench) -> None:
    model = toy_granite(b) if b.toy else from_hub("ibm-granite/granite-3.1-1b-a400m-instruct")
    tokens = 8 if b.toy else 512
    data = shards(b, json.loads(Path(model, "config.json").read_text())["vocab_size"], 10**6)

    def our_turn(_: str) -> Run:
        out = Path(tempfile.mkdtemp(dir=b.folder))
        flags = f"--lora=16 --seq-len={tokens} --batch=1 --steps=2 --eval-every=0 --sample-tokens=0 --no-save".split()
        run = timed(b, [*flags, f"--init={model}", f"--data={data}", f"--out={out}"])[0]
        run.ms = json.loads((out / "log.jsonl").read_text().splitlines()[-1])["ms"]
        return run

    races = {
        mode: race_tuning_peer(b, ["lora", model, str(tokens), mode], our_turn) for mode in ("grouped_mm", "eager")
    }
    report_race(b, "Granite with LoRA, tokens/s over PEFT's", "2", races)
    b.report("its peak memory, in MB", "5,000", f"{max(run.megabytes for run in races['eager'].ours):,.0f}")


def sampling_against_generate(b: Bench) -> None:
    """Our time is that of a command that samples, less that of one that does not."""
    model = toy_granite(b) if b.toy else from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    prompt_tokens, tokens = (3, 3) if b.toy else (500, 200)
    tokenizer = importlib.import_module("tokenizers").Tokenizer.from_file(f"{model}/tokenizer.json")
    prompt = b.folder / "prompt.txt"
    prompt.write_text(tokenizer.decode(tokenizer.encode(TEXT.read_text()).ids[:prompt_tokens]))
    flags = [f"--init={model}", "--steps=0", "--temperature=0", f"--prompt={prompt.read_text()}"]

    def our_turn(theirs: str, exact: bool) -> Run:
        run, printed = timed(b, [*flags, f"--sample-tokens={tokens}"])
        if exact and not b.toy and theirs not in printed:
            raise ChildProcessError(f"Our sample is not that of transformers in fp32:\n{theirs}\n{printed}")
        run.ms = max(run.ms - timed(b, [*flags, "--sample-tokens=0"])[0].ms, 1)
        return run

    races = {
        dtype: race_tuning_peer(
            b, ["generate", model, str(tokens), dtype, str(prompt)], partial(our_turn, exact=dtype == "float32")
        )
        for dtype in ("float32", "bfloat16")
    }
    report_race(b, "SmolLM2, 200 tokens after 500, speed over `generate`", "1.5", races)
    b.report("its peak memory, in MB", "less", f"{max(run.megabytes for run in races['float32'].ours):,.0f}")


def between_shapes(b: Bench) -> None:
    dense, coarse, fine = (b.sized(SHAPES[name]) for name in ("dense", "coarse", "fine"))
    d, c, f = in_turn(b, Entry(dense), Entry(coarse), Entry(fine), rounds=2 * b.rounds - 1)
    b.report("MFU on `coarse`", "78%", b.mfu(c))
    b.report("MFU on the default model", "68%", b.mfu(in_turn(b, Entry(b.sized(DEFAULT_MODEL)))[0]))
    b.report("tokens/s, `coarse` over `dense`", "0.95", ratio(times(d), times(c)))
    b.report("tokens/s, `fine` over `coarse`", "0.92", ratio(times(c), times(f)))
    one, two = in_turn(b, Entry(coarse, threads=1), Entry(coarse, threads=2))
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
            if rows > 10**6:
                sys.exit(f"{path}: a layer has {rows} rows; give those of one step, at most a million.")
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
    cases = {}
    for name in ("coarse", "fine", "sparse", "tiny"):
        cases[f"`{name}`"] = (shape := b.sized(SHAPES[name])), generated_pairs(shape, 6 * b.rounds)
    if files:
        cases["the files' loads"] = (b.sized(SHAPES["coarse"]) | {"top-k": top_k}, files * ((b.rounds + 2) // 3))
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
        more = (
            median(pair[1].count(0) - pair[0].count(0) for pair in pairs) * 12e-6 * shape["dim"] * shape["expert-dim"]
        )
        cells = [f"{sum(first) / len(first):.0f}", f"{more:.0f}", f"{median(totals[1::2]):.1f}"]
        details.append([name, *cells, *(f"{gap:+.1f}" for gap in gaps.values())])
    head = ["Loads", "Rows an expert", "More MB of weights in use", "Collapsed, ms"]
    b.tables.append(table([*head, *(f"Balanced adds: {op}" for op in gaps)], details))


def flags_for_input(b: Bench, kind: str, factor: int) -> list[str]:
    """Writes `factor` times the usual amount of one kind of input, and returns flags that spend their time on it."""
    folder, text = Path(tempfile.mkdtemp(dir=b.folder)), TEXT.read_text()
    shape = [*arguments(TOY | {"seq-len": 128}), "--batch=16", "--steps=1", "--sample-tokens=0", "--no-save"]
    shape.append(f"--out={folder}/run")
    count = factor * (2 if b.toy else {"examples": 100_000, "sources": 6, "trace": 400}[kind])
    if kind == "examples":
        lines = (json.dumps({"prompt": f"What follows {n}?", "completion": f" It is {n + 1}."}) for n in range(count))
        (folder / "examples.jsonl").write_text("\n".join(lines))
        return [*shape, f"--data={folder}/examples.jsonl", "--eval-every=0"]
    if kind == "sources":
        for n in range(count):
            (folder / f"{n}.txt").write_text(f"{n} {text}")
        return [*shape, *(f"--mix=1:{folder}/{n}.txt" for n in range(count)), f"--eval-tokens={4096 * count}"]
    tokens = shards(b, TOY["vocab"], 10**7)
    return [*shape, f"--data={tokens}", f"--val-data={tokens}", f"--eval-tokens={128 * count}", f"--trace={folder}/t"]


def ten_times_the_input(b: Bench) -> None:
    for kind in ("examples", "sources", "trace"):
        pairs = [[timed(b, flags_for_input(b, kind, factor))[0] for factor in (1, 10)] for _ in range(b.rounds)]
        base, grown = (list(runs) for runs in zip(*pairs, strict=True))
        growth = f"time {ratio(times(grown), times(base))}, memory {grown[0].megabytes / base[0].megabytes:.2f}"
        b.report(f"a whole command with ten times the {kind}", "10 at most", growth)


def ten_times(b: Bench) -> None:
    tiny, most = b.sized(SHAPES["tiny"]), 10**8 if b.toy else 10**10
    larger = [Entry(tiny | {size: 10 * tiny[size]}) for size in ("batch", "layers")] + [Entry(tiny, data=10**7)]
    base, *grown, huge = in_turn(b, Entry(tiny), *larger, Entry(tiny, data=most), rounds=(b.rounds + 1) // 2)
    for size, runs in zip(("batch", "layers", "data"), grown, strict=True):
        work = runs[0].tflops * runs[0].ms / (base[0].tflops * base[0].ms)
        growth = f"time {ratio(times(runs), times(base))}, memory {runs[0].megabytes / base[0].megabytes:.2f}"
        b.report(f"a step of `tiny` with ten times the {size}", f"{work:.1f}, as the FLOPs", growth)
    small, large = (median(run.start_s for run in runs) for runs in (base, huge))
    b.report(
        "until the first step of `tiny`", "1 s", f"{small:.2f} s on 1 MB of shards, {large:.2f} s on {most / 1e9:g} GB"
    )

    ten_times_the_input(b)

    one = b.sized(SHAPES["coarse"]) | {"batch": 1}
    short, middle = (ours(b, Entry(one | {"seq-len": factor * one["seq-len"]})) for factor in (1, 5))
    [long] = in_turn(b, Entry(one | {"seq-len": 10 * one["seq-len"]}))
    five, ten = (
        1e3 * (run.megabytes - short.megabytes) / (n * one["seq-len"]) for run, n in ((middle, 4), (long[0], 9))
    )
    b.report("MFU on one sequence of `coarse`, ten times as long", "70%", b.mfu(long))
    b.report("memory for each further token of it", "constant", f"{five:.0f} kB at five times, {ten:.0f} kB at ten")


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        yield


def on_a_busy_machine(b: Bench) -> None:
    """Our way of waiting at barriers, against the runtimes' defaults, which suit an idle machine, and against sleep."""
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME", "KMP_LIBRARY"):
        os.environ.pop(name, None)
    tiny = b.sized(SHAPES["tiny"])
    plain = Entry(tiny, steps=3)
    spinning = Entry(tiny, steps=3, variables={"GOMP_SPINCOUNT": "300000", "KMP_BLOCKTIME": "200"})
    passive = Entry(tiny, steps=3, variables={"OMP_WAIT_POLICY": "passive"})
    idle, spun = in_turn(b, plain, spinning, rounds=4 * b.rounds)
    b.report("a step of `tiny` over OpenMP's own spinning, idle", "1.04", ratio(times(idle), times(spun)))
    peaks = []
    for count in (1, 4):
        with busy_processes(count):
            busy, slept = in_turn(b, plain, passive)
        b.report(
            f"a step of `tiny` over the passive policy, beside {count} busy", "1.15", ratio(times(busy), times(slept))
        )
        peaks += [run.peak for run in busy + slept]
    idle_peak = median(run.peak for run in idle)
    spread = f"{min(peaks) / idle_peak:.2f} to {max(peaks) / idle_peak:.2f}"
    b.report("the peak beside busy processes, over the idle one", "1", spread)


def plot_experts(b: Bench, path: Path) -> None:
    """Our speeds are taken in turn, and the peer's are those over our lead in each race."""
    known = {SHAPES[name]["experts"]: b.raced[name] for name in ("dense", "coarse", "fine") if name in b.raced}
    shapes = {experts: b.sized(split(experts) if experts else SHAPES["dense"]) for experts in (0, 8, 28, 56, 112)}
    races = [known.get(experts) or race_modes(b, Entry(shape)) for experts, shape in shapes.items()]
    tokens = shapes[0]["batch"] * shapes[0]["seq-len"]
    speeds = [1e3 * tokens / median(times(runs)) for runs in in_turn(b, *map(Entry, shapes.values()))]

    import matplotlib.pyplot as plt  # not before now, since a child's peak memory starts from its parent's

    plt.switch_backend("agg")
    figure, axes = plt.subplots(figsize=(7, 3.8), layout="constrained")
    labels = [f"{e}\ntop-{s['top-k']}, {s['expert-dim']} wide" if e else "dense" for e, s in shapes.items()]
    theirs = [speed / each[fastest(each)].lead for speed, each in zip(speeds, races, strict=True)]
    axes.plot(labels, speeds, "o-", label="train_moe")
    axes.plot(labels, theirs, "s-", label="PyTorch, in its fastest mode")
    axes.set(title="Training on the CPU, at equal active size", xlabel="experts", ylabel="tokens/s")
    axes.set(xlim=(-0.4, len(labels) - 0.6), ylim=(0, 1.15 * max(speeds + theirs)))
    axes.tick_params(axis="x", labelsize=8)
    axes.legend(loc="lower left")
    figure.savefig(path, dpi=90)


def main() -> None:
    parts = ["pytorch", "bf16", "shapes", "loads", "growth", "busy", "plot", "lora", "sampling"]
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
    parser.add_argument("--top-k", type=int, metavar="K", default=2, help="of those files (2)")
    parser.add_argument("--rounds", type=int, metavar="N", default=5, help="more give steadier ratios (5)")
    parser.add_argument("--plot", type=Path, default=Path("experts.png"), help="a .png, .svg or .pdf (experts.png)")
    parser.add_argument("--toy", action="store_true", help="toy sizes, which test this program and measure nothing")
    a = parser.parse_args()
    if min(a.top_k, a.rounds) < 1 or (a.loads and "loads" not in a.only):
        parser.error("--top-k and --rounds are at least 1, and --loads needs `loads` among --only")
    files = read_load_pairs(a.loads, a.top_k) if a.loads else []
    needed = ["torch", "transformers"] * bool({"pytorch", "bf16", "plot", "lora", "sampling"} & set(a.only))
    needed += ["matplotlib"] * ("plot" in a.only) + ["peft"] * ("lora" in a.only)
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        sys.exit(f"Run `pip install {' '.join(missing)}`, or give BENCH_FLAGS='--only shapes loads growth busy'.")
    if "plot" in a.only and (not a.plot.parent.is_dir() or a.plot.suffix not in (".png", ".svg", ".pdf")):
        sys.exit(f"Cannot write {a.plot}; give --plot a .png, .svg or .pdf in a folder that exists.")

    with tempfile.TemporaryDirectory() as folder:
        b = Bench(a.programs.resolve(), Path(folder), a.rounds, a.toy)
        work: list[Callable[[Bench], None]] = [against_pytorch, in_bf16, between_shapes]
        work += [lambda b: under_loads(b, files, a.top_k), ten_times, on_a_busy_machine]
        work += [lambda b: plot_experts(b, a.plot), lora_against_peft, sampling_against_generate]
        try:
            ours(b, Entry(b.sized(SHAPES["tiny"])))
            for name, part in zip(parts, work, strict=True):
                if name in a.only:
                    part(b)
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(str(error))
        finally:  # what has been measured is worth having, even after a failure or Ctrl-C
            if b.rows:
                summary = table(["Measure", "Target", "Measured"], b.rows)
                print(" ".join(b.about.values()), summary, *b.tables, sep="\n\n")
    if "plot" in a.only:
        print(f"\nThe plot is {a.plot}.")


if __name__ == "__main__":
    main()
