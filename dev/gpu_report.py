"""Tests and times this machine's GPUs, and writes one Markdown file to send in. `make gpu-report` builds and runs it.

A part that fails or runs out of time is reported, and the rest go on. It needs only Python; with PyTorch and
transformers installed, it times them too.
"""

import argparse
import contextlib
import functools
import importlib.util
import json
import os
import random
import shlex
import signal
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PRODUCTS = {"up": 4, "down": 2, "down, backward": 2, "up, backward": 4, "down, weights": 2, "up, weights": 4}  # x R C H


PROBE = ("--device", "cuda", "--steps", 0, "--sample-tokens", 0)


@dataclass(frozen=True)
class Sizes:
    tests: str
    layers: list[tuple[int, int, int, int, int]]  # tokens, dim, expert width, experts, k
    repeats: int
    common: str
    models: dict[str, str]
    fits: list[tuple[int, int]]  # layers and micro-batch, to try in turn
    steps: int
    comm_sms: list[int]
    peer: str  # where PyTorch runs


FULL = Sizes(
    "cuda",
    [(40960, 768, 256, 128, 8), (40960, 768, 1024, 32, 2), (24576, 1536, 256, 128, 8), (24576, 1536, 1024, 32, 2)],
    9,
    "--dim 1536 --heads 12 --kv-heads 4 --head-dim 128 --vocab 50304 --seq-len 2048",
    {
        "dense": "--experts 0 --dense-dim 2048",
        "coarse": "--experts 32 --top-k 2 --expert-dim 1024",
        "fine": "--experts 128 --top-k 8 --expert-dim 256",
    },
    [(12, 12), (6, 12), (4, 6), (2, 4), (2, 2), (1, 1)],
    5,
    [4, 16, 32],
    "cuda",
)
TOY = Sizes(
    "cuda_short",
    [(32, 64, 32, 4, 2)],
    1,
    "--dim 64 --heads 2 --kv-heads 1 --head-dim 32 --vocab 64 --seq-len 8",
    {"dense": "--experts 0 --dense-dim 64", "fine": "--experts 8 --top-k 4 --expert-dim 16"},
    [(1, 1)],
    2,
    [2],
    "cpu",
)


class PartFailed(Exception):
    """Carries what a command printed."""


class OutOfTime(PartFailed):
    """So the command may have been doing well."""


def table(head: Iterable[str], rows: Iterable[Iterable[object]]) -> Iterator[str]:
    columns = list(head)
    yield "| " + " | ".join(columns) + " |\n|" + "---|" * len(columns)
    for row in rows:
        yield "| " + " | ".join(str(cell) for cell in row) + " |"
    yield ""


def quoted(output: str) -> str:
    return f"```text\n{output.strip()}\n```\n"


class Report:
    def __init__(self, programs: Path, bench: Path, sizes: Sizes, folder: Path) -> None:
        self.programs, self.bench, self.sizes, self.folder = programs, bench, sizes, folder
        self.deadline = 0.0
        self.notes: list[str] = []  # failures within a table, which are printed below it
        self.runs = 0
        self.layers, self.micro_batch = sizes.fits[0]
        self.speeds: dict[str, float] = {}
        tokens = random.Random(1).choices(range(int(sizes.common.split("--vocab")[1].split()[0])), k=1 << 20)
        header = struct.pack("<3i", 20240520, 1, len(tokens)).ljust(1024, b"\0")
        (folder / "tokens.bin").write_bytes(header + struct.pack(f"<{len(tokens)}H", *tokens))

    def run(self, *command: object) -> str:
        """What it printed. Past the deadline it is killed, with all that it started."""
        words = [str(word) for word in command]
        if time.monotonic() > self.deadline:
            raise OutOfTime("There was no time left for this.")
        with subprocess.Popen(
            words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace", start_new_session=True
        ) as process:
            try:
                output = process.communicate(timeout=self.deadline - time.monotonic())[0]
            except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
                os.killpg(process.pid, signal.SIGKILL)
                if isinstance(stop, KeyboardInterrupt):
                    raise
                raise OutOfTime(
                    f"$ {shlex.join(words)}\n{process.communicate()[0][-6000:]}\nIt ran out of time."
                ) from None
        if process.returncode:
            raise PartFailed(f"$ {shlex.join(words)}\n{output[-6000:]}")
        return output

    def row(self, head: list[object], cells: Callable[[], list[str]]) -> list[object]:
        try:
            return [*head, *cells()]
        except PartFailed as failure:
            if str(failure).startswith("There was no time"):
                return [*head, "no time left"]
            self.notes.append(quoted(str(failure)))
            return [*head, "FAILED"]

    def shape(self, model: str, ranks: int = 1) -> list[str]:
        batch = f"--micro-batch {self.micro_batch} --batch {4 * self.micro_batch * ranks} --steps {self.sizes.steps}"
        return f"--layers {self.layers} {self.sizes.common} {self.sizes.models[model]} {batch}".split()

    def train(self, *flags: object) -> tuple[str, dict[str, Any]]:
        """What the trainer printed, and the record of its median step after the first."""
        self.runs += 1
        out = self.folder / f"run-{self.runs}"
        quiet = ["--device", "cuda", "--no-save", "--eval-every", 0, "--sample-tokens", 0, "--lr", "1e-4"]
        output = self.run(
            self.programs / "train_moe", *quiet, "--data", self.folder / "tokens.bin", "--out", out, *flags
        )
        if "grouped GEMM is wrong" in output:
            raise PartFailed(output)
        steps = [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()][1:]
        median = statistics.median_low(step["ms"] for step in steps)
        return output, next(step for step in steps if step["ms"] == median)

    @staticmethod
    def speed(step: dict[str, Any]) -> list[str]:
        mfu = "unknown" if step["mfu"] is None else f"{step['mfu']:.1%}"
        return [
            f"{step['ms']:.1f}",
            f"{step['tokens_per_s']:,.0f}",
            f"{step['tflops']:.1f}",
            mfu,
            f"{step['max_load']:.2f}",
        ]

    # The parts. Each yields Markdown.

    def machine(self) -> Iterator[str]:
        for command in (
            "nvidia-smi --query-gpu=name,memory.total,driver_version,power.limit --format=csv",
            "nvidia-smi topo -m",
            "nvcc --version",
            "git describe --always --dirty",
        ):
            with contextlib.suppress(PartFailed, OSError):
                yield quoted(f"$ {command}\n{self.run(*command.split())}")
        banner = self.run(self.programs / "train_moe", *PROBE)
        yield quoted("\n".join(line for line in banner.splitlines() if line.startswith(("device", "checked"))))
        if "(simulated)" in banner:
            yield "**This is the simulator, and none of the times below means anything.**\n"

    def tests(self, *settings: str) -> Iterator[str]:
        try:
            yield quoted(self.run("env", *settings, self.programs / "test_moe", self.sizes.tests))
        except OutOfTime as stop:  # the ones with several GPUs are slow to start
            if "\nFAIL " in str(stop) or "\nok   cuda_short" not in str(stop):
                raise
            yield quoted(str(stop))

    def timings(self, *command: object) -> list[dict[str, Any]]:
        """The lines of JSON that it printed, also before a failure."""
        try:
            output = self.run(*command)
        except PartFailed as failure:
            self.notes.append(quoted(output := str(failure)))
        return [json.loads(line) for line in output.splitlines() if line.startswith('{"load"') and line.endswith("]}")]

    def expert_products(self, kernel: str = "mma") -> Iterator[str]:
        yield "TFLOP/s of each product with its epilogue, in its median launch. The trainer's choice is bold."
        yield "Collapsed means that every token has the same experts."
        if kernel == "mma":
            yield "cuBLAS takes an expert at a time, and its time includes gathering the rows.\n"
        else:
            yield "Even loads have equal FLOPs in equal groups, with no gather and no epilogue.\n"
        for layer in self.sizes.layers:
            tokens, dim, width, experts, k = layer
            yield f"### {tokens} tokens of {dim}, top-{k} of {experts} experts of {width}\n"
            lines = self.timings(self.bench, kernel, *layer, self.sizes.repeats)
            if kernel == "wgmma" and importlib.util.find_spec("torch"):
                peer = [sys.executable, Path(__file__).parent / "torch_grouped_mm.py", "--device", self.sizes.peer]
                lines += self.timings(*peer, *layer, self.sizes.repeats)
            unit, rows = tokens * k * dim * width / 1e9, []
            for line in lines:
                pairs = zip(PRODUCTS.values(), line["products"], strict=True)
                cells = [("**{:.0f}**" if p["chosen"] else "{:.0f}").format(unit * n / p["ms"]) for n, p in pairs]
                whole = unit * sum(PRODUCTS.values()) / sum(p["ms"] for p in line["products"])
                rows.append([line["load"], line["method"], *cells, f"{whole:.0f}"])
            yield from table(["Load", "Tiles", *PRODUCTS, "all six"], rows)
            ms = {
                load: sum(p["ms"] for line in lines if line["load"] == load for p in line["products"] if p["chosen"])
                for load in ("balanced", "collapsed")
            }
            yield f"As chosen: {ms['balanced']:.3f} ms balanced, and {ms['collapsed']:.3f} ms collapsed.\n"

    def choose_depth(self) -> None:
        with contextlib.suppress(PartFailed, OSError, ValueError):
            free = self.run("nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits")
            for fit in self.sizes.fits:
                self.layers, self.micro_batch = fit
                plan = self.run(self.programs / "train_moe", *self.shape("fine"), "--dry-run", "--gemm", "cublas")
                if json.loads(plan)["memory_per_rank"]["total"] < 0.85 * (min(map(int, free.split())) << 20):
                    return

    def whole_steps(self) -> Iterator[str]:
        self.choose_depth()

        def cells(model: str, gemm: str) -> list[str]:
            step = self.train(*self.shape(model), "--gemm", gemm)[1]
            if gemm == "mma":
                self.speeds[model] = step["tokens_per_s"]
            return self.speed(step)

        yield from (f"- {model}: `{' '.join(self.shape(model))}`" for model in self.sizes.models)
        yield "\nThe median step after the first, on random tokens. \n"
        runs = [
            (model, gemm)
            for gemm in ("mma", "cublas")
            for model in self.sizes.models
            if gemm == "mma" or model != "dense"
        ]
        rows = (self.row([*run], functools.partial(cells, *run)) for run in runs)
        yield from table(["Model", "`--gemm`", "ms", "Tokens/s", "TFLOP/s", "MFU", "`max_load`"], rows)
        for model in reversed(self.sizes.models):
            with contextlib.suppress(OutOfTime):
                output = self.train(*self.shape(model), "--profile")[0]
                yield f"### Operations of {model}\n\n{quoted(output[output.index('operation ') :])}"

    def on_hopper(self, part: Callable[..., Iterator[str]], *arguments: str) -> Iterator[str]:
        if ", sm_90," in self.run(self.programs / "train_moe", *PROBE):
            yield from part(*arguments)
        else:
            yield "Left out, since it needs a Hopper card.\n"

    def wgmma_steps(self) -> Iterator[str]:
        def cells(model: str) -> list[str]:
            return self.speed(self.train(*self.shape(model), "--gemm", "wgmma")[1])

        yield "The same models as above, with `--gemm wgmma`.\n"
        rows = (self.row([model], functools.partial(cells, model)) for model in self.sizes.models if model != "dense")
        yield from table(["Model", "ms", "Tokens/s", "TFLOP/s", "MFU", "`max_load`"], rows)

    def pytorch(self) -> Iterator[str]:
        if not all(importlib.util.find_spec(name) for name in ("torch", "transformers")):
            yield "Left out, since it needs PyTorch and transformers.\n"
            return

        def cells(model: str) -> list[str]:
            # Its logits are whole and in fp32, so it gets a smaller micro-batch.
            flags = [*self.shape(model), "--micro-batch", str(max(self.micro_batch // 3, 1))]
            flags += ["--device", self.sizes.peer, "--steps", "3"]
            peer = json.loads(
                self.run(sys.executable, Path(__file__).parent / "torch_peer.py", *flags).splitlines()[-1]
            )
            ratio = f"{self.speeds[model] / peer['tokens_per_s']:.2f}" if model in self.speeds else ""
            return [f"{peer['ms']:.1f}", f"{peer['tokens_per_s']:,.0f}", ratio, peer["versions"]]

        yield "The same steps in transformers' Qwen3-MoE, not compiled, with a third of our micro-batch.\n"
        rows = (self.row([model], functools.partial(cells, model)) for model in self.sizes.models)
        yield from table(["Model", "ms", "Tokens/s", "Ours over it", "Versions"], rows)

    def count_gpus(self) -> int:
        """As the trainer sees them, which heeds CUDA_VISIBLE_DEVICES."""
        banner = self.run(self.programs / "train_moe", *PROBE)
        return int(banner.split("uses one GPU; --gpus ")[1].split()[0]) if "uses one GPU" in banner else 1

    def several_gpus(self) -> Iterator[str]:
        ranks = 1 << (self.count_gpus().bit_length() - 1)
        if ranks == 1:
            yield "Left out, since there is one GPU.\n"
            return

        def cells(ep: int, sms: int) -> list[str]:
            step = self.train(*self.shape("fine", ranks), "--gpus", ranks, "--ep", ep, "--comm-sms", sms)[1]
            return [*self.speed(step), f"{step['comm_ms']:.1f}"]

        yield f"The fine model on {ranks} GPUs, each with the batch that one had above.\n"
        runs = [(ranks, 8), (1, 8), *((ranks, sms) for sms in self.sizes.comm_sms)]
        runs += [(1 << i, 8) for i in range(1, ranks.bit_length() - 1)]
        rows = (self.row([*run], functools.partial(cells, *run)) for run in runs)
        yield from table(
            ["`--ep`", "`--comm-sms`", "ms", "Tokens/s", "TFLOP/s", "MFU", "`max_load`", "`comm_ms`"], rows
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, default=Path(), help="the folder of train_moe and test_moe")
    parser.add_argument("--bench", type=Path, default=Path("build/bench_experts"))
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--seconds", type=float, default=480, help="for all parts together")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, for the simulator")
    a = parser.parse_args()

    failed, start = [], time.monotonic()
    with tempfile.TemporaryDirectory() as folder, a.out.open("w", buffering=1) as out:
        report = Report(a.programs.resolve(), a.bench.resolve(), TOY if a.toy else FULL, Path(folder))
        print("# train_moe's GPU report\n", file=out)
        # Each part must end by its share of the time, and leaves what it does not need to the next.
        for title, part, until in (
            ("Machine", report.machine, 0.06),
            ("Tests", report.tests, 0.22),
            ("The experts' products", report.expert_products, 0.3),
            ("Whole steps", report.whole_steps, 0.5),
            ("Several GPUs", report.several_gpus, 0.66),
            ("PyTorch", report.pytorch, 0.76),
            # Last, since a kernel that has never met a card is the likeliest to leave one in a bad state.
            ("wgmma: the experts' products", lambda: report.on_hopper(report.expert_products, "wgmma"), 0.87),
            ("wgmma: whole steps", lambda: report.on_hopper(report.wgmma_steps), 0.93),
            ("wgmma: tests", lambda: report.on_hopper(report.tests, "CUDA_GEMM=wgmma"), 1),
        ):
            print(f"{title}...", flush=True)
            print(f"## {title}\n", file=out)
            report.deadline, report.notes = start + until * a.seconds, []
            try:
                for line in part():
                    print(line, file=out)
            except (PartFailed, OSError, ValueError, KeyError) as failure:
                report.notes.append(quoted(str(failure)))
            if report.notes:
                failed.append(title)
                print("**Failed:**\n", *report.notes, sep="\n", file=out)
        summary = f"These parts failed: {', '.join(failed)}." if failed else "No part failed."
        print(f"{summary} It took {time.monotonic() - start:.0f} s.", file=out)
    print(f"{summary} The report is {a.out}.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
