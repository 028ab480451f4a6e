"""The parts of the GPU report. Each is a method that measures something and yields Markdown."""

import json
import random
import re
import statistics
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from report_runner import Failure, OutOfTime, Runner, Unavailable, json_objects, quoted, table, unmet_need
from report_sizes import PRODUCTS, TARGET_CHECK_SECONDS, TARGET_MFU, TARGET_RATIO, Sizes

DEV = Path(__file__).resolve().parent
MICRO_BATCHES = 4  # in the usual step
CHOICES = {"gemm": ["mma", "wgmma", "cublas"], "attention": ["mma", "cudnn"]}
FAST_PATHS = {"wgmma": "CUDA_GEMM", "cudnn": "CUDA_ATTENTION"}  # not on every machine; test_moe's variable for each
SPEED = ["Experts by", "Attention by", "ms", "Tokens/s", "TFLOP/s", "Of the GEMM ceiling", "MFU", "`max_load`"]


@dataclass(frozen=True)
class Run:
    output: str
    settings: dict[str, Any]
    step: dict[str, Any]  # the log's record of the median step after the first


def banner(output: str) -> str:
    return quoted("\n".join(re.findall(r"(?m)^(?:device|tiles|checked|note|warning) .*", output)))


def mfu_target(model: str) -> str:
    return f"{TARGET_MFU[model]:.0%}" if model in TARGET_MFU else ""


class Report:
    def __init__(self, runner: Runner, sizes: Sizes, programs: Path, bench: Path, python: str, folder: Path) -> None:
        self.runner, self.sizes, self.folder = runner, sizes, folder
        self.trainer, self.test_moe = programs / "train_moe", programs / "test_moe"
        self.bench, self.python = bench, python
        self.models = sizes.moes | sizes.dense
        self.starts = 0

        # What the earlier parts have found, for the later ones.
        self.gpus = 0
        self.layers, self.micro_batch = sizes.fits[0]
        self.gemm_tflops = 0.0
        self.defaults: dict[str, Run | None] = {}  # by model; None if the run failed
        self.fast_paths: set[str] = set()  # those that this card and build have
        self.peers: dict[str, dict[str, dict[str, Any]]] = {}  # by model and mode

        tokens = random.Random(1).choices(range(sizes.common["vocab"]), k=1 << 20)
        header = struct.pack("<3i", 20240520, 1, len(tokens)).ljust(1024, b"\0")
        (folder / "tokens.bin").write_bytes(header + struct.pack(f"<{len(tokens)}H", *tokens))

    # ------------------------------------------------------------------------------------------------------------------
    # Starting the trainer

    def shape(self, model: str) -> list[str]:
        common = " ".join(f"--{name} {value}" for name, value in self.sizes.common.items())
        return f"--layers {self.layers} {common} {self.models[model]}".split()

    def batch(self, times: int = 1, micro_batch: int | None = None, steps: int | None = None) -> list[str]:
        """The flags for `times` the usual batch. A micro-batch of 0 is left to the trainer."""
        flags = f"--batch {times * MICRO_BATCHES * self.micro_batch} --steps {steps or self.sizes.steps}".split()
        return flags if micro_batch == 0 else [*flags, "--micro-batch", str(micro_batch or self.micro_batch)]

    def start_trainer(self, *flags: object, expected: float) -> str:
        """A kernel that failed its check fails the part, although the trainer goes on without it."""
        output = self.runner.run(self.trainer, "--device", "cuda", "--sample-tokens", 0, *flags, expected=expected)
        for warning in re.findall(r"(?mi)^warning .*please report.*", output):
            self.runner.record(Failure(warning))
        self.fast_paths |= FAST_PATHS.keys() & re.findall(r"(?:experts|attention) by (\w+)", output)
        return output

    def train(self, model: str, *flags: object, expected: float = 16) -> Run:
        self.starts += 1
        out = self.folder / f"run-{self.starts}"
        quiet = ["--no-save", "--eval-every", 0, "--lr", "1e-4", "--data", self.folder / "tokens.bin", "--out", out]
        output = self.start_trainer(*quiet, *self.shape(model), *flags, expected=expected)
        steps = [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()][1:]
        median = statistics.median_low(step["ms"] for step in steps)
        settings = json.loads((out / "settings.json").read_text())
        return Run(output, settings, next(step for step in steps if step["ms"] == median))

    def require_default(self, model: str) -> None:
        """A default run that hung would hang again, and take the time of the parts that can still be measured."""
        if model in self.defaults and self.defaults[model] is None:
            raise Failure(f"This was not tried for {model}, since its default run did not finish.")

    def of_ceiling(self, tflops: float) -> str:
        return f"{tflops / self.gemm_tflops:.0%}" if self.gemm_tflops else ""

    def speed(self, model: str, run: Run, ranks: int = 1) -> list[str]:
        """The cells under SPEED."""
        step = run.step
        return [
            run.settings["gemm"] if model in self.sizes.moes else "",
            run.settings["attention"],
            f"{step['ms']:.1f}",
            f"{step['tokens_per_s']:,.0f}",
            f"{step['tflops']:.1f}",
            self.of_ceiling(step["tflops"] / ranks),
            "unknown" if step["mfu"] is None else f"{step['mfu']:.1%}",
            f"{step['max_load']:.2f}",
        ]

    # ------------------------------------------------------------------------------------------------------------------
    # The machine

    def ask(self, command: str) -> str:
        """Returns what a tool says, or nothing if it is missing or cannot tell. One that hangs fails the part."""
        try:
            return self.runner.run(*command.split(), expected=1)
        except OutOfTime as failure:
            self.runner.record(failure)
            return ""
        except (Failure, OSError):
            return ""

    def choose_depth(self) -> None:
        free = self.ask("nvidia-smi --query-gpu=memory.free --format=csv,noheader,nounits").split()
        if not free or not all(megabytes.isdigit() for megabytes in free):
            return
        for fit in self.sizes.fits:
            self.layers, self.micro_batch = fit
            flags = [*self.shape("fine"), *self.batch(), "--device", "cuda", "--gemm", "cublas", "--dry-run"]
            plan = json.loads(self.runner.run(self.trainer, *flags, expected=1))
            if plan["memory_per_rank"]["total"] < 0.85 * (min(map(int, free)) << 20):
                return

    def machine(self) -> Iterator[str]:
        for command in (
            "nvidia-smi --query-gpu=name,memory.total,driver_version,power.limit --format=csv",
            "nvidia-smi topo -m",
            "nvcc --version",
            "git describe --always --dirty",
        ):
            if answer := self.ask(command):
                yield quoted(f"$ {command}\n{answer}")
        with self.runner.going_on():
            self.choose_depth()
        if (self.layers, self.micro_batch) != self.sizes.fits[0]:
            yield "The models are cut down to fit this card's memory, so the H100 targets are not for these shapes.\n"
        output = self.start_trainer("--steps", 0, expected=8)
        several = re.search(r"uses one GPU; --gpus (\d+)", output)  # this count heeds CUDA_VISIBLE_DEVICES
        self.gpus = int(several[1]) if several else 1
        yield banner(output)
        if "(simulated)" in output:
            yield "**This is the simulator, and none of the times below means anything.**\n"

    def ceilings(self) -> Iterator[str]:
        size = self.sizes.ceiling
        for line in self.runner.json_lines(self.bench, "ceilings", size, self.sizes.repeats, expected=2):
            self.gemm_tflops = line["gemm_tflops"]
            rows = [
                [f"cuBLAS's dense bf16 GEMM, {size} on each side", f"{self.gemm_tflops:.0f} TFLOP/s"],
                ["A copy within the card", f"{line['copy_gb_per_s']:.0f} GB/s"],
            ]
            yield from table(["Ceiling", "Rate"], rows)

    # ------------------------------------------------------------------------------------------------------------------
    # Whole steps

    def default_steps(self) -> Iterator[str]:
        def cells(model: str) -> list[str]:
            self.defaults[model] = None
            run = self.defaults[model] = self.train(model, *self.batch())
            return [*self.speed(model, run), mfu_target(model)]

        yield from (f"- {model}: `{' '.join(self.shape(model) + self.batch())}`" for model in self.models)
        yield "\nThe trainer chooses its kernels. A row is the median step after the first, on random tokens.\n"
        rows = (self.runner.row([model], cells, model) for model in self.models)
        yield from table(["Model", *SPEED, "H100 target"], rows)
        yield f"The time on each `checked` line should be under {TARGET_CHECK_SECONDS} s.\n"
        for model, run in self.defaults.items():
            if run:
                yield f"### The start of {model}\n\n{banner(run.output)}"

    def profiles(self) -> Iterator[str]:
        for model in self.sizes.moes:
            with self.runner.going_on():
                self.require_default(model)
                output = self.train(model, *self.batch(), "--profile").output
                operations = output[output.index("\noperation ") :]
                yield f"### Operations of {model}\n\n{quoted(operations)}"

    def larger_batch(self) -> Iterator[str]:
        def cells(model: str, automatic: bool) -> list[str]:
            self.require_default(model)
            run = self.train(model, *self.batch(5, 0 if automatic else None, self.sizes.long_steps), expected=20)
            sequences = f"auto: {run.settings['micro_batch']}" if automatic else str(self.micro_batch)
            return [sequences, *self.speed(model, run), mfu_target(model)]

        tokens = 5 * MICRO_BATCHES * self.micro_batch * self.sizes.common["seq-len"]
        yield f"A step has {tokens:,} tokens, so the optimizer's share of it is smaller.\n"
        rows = (self.runner.row([model], cells, model, auto) for auto in (False, True) for model in self.sizes.moes)
        yield from table(["Model", "Micro-batch", *SPEED, "H100 target"], rows)

    def pinned(self, model: str, flag: str, choice: str) -> list[str]:
        """The cells of a run with one choice pinned. If the default run made that choice, it stands in."""
        default = self.defaults.get(model)
        if default and default.settings[flag] == choice:
            return [*self.speed(model, default), "the default"]
        if choice in FAST_PATHS:
            self.fast_paths.add(choice)  # also if it fails, when its tests matter most
        try:
            run = self.train(model, *self.batch(), f"--{flag}", choice)
        except Unavailable as failure:
            if choice not in FAST_PATHS:
                raise
            self.fast_paths.remove(choice)
            return [f"Left out: {unmet_need(failure.output)}"]
        if run.settings[flag] != choice:
            raise Failure(f"With --{flag} {choice}, the trainer ran {run.settings[flag]}.")
        return [*self.speed(model, run), f"{default.step['ms'] / run.step['ms']:.2f}" if default else ""]

    def choices(self) -> Iterator[str]:
        yield "One flag is pinned at a time. Attention has the same shape in all models, so only fine varies it.\n"
        runs = [("fine", "attention"), *((model, "gemm") for model in self.sizes.moes)]
        rows = (
            self.runner.row([model, f"`--{flag} {choice}`"], self.pinned, model, flag, choice)
            for model, flag in runs
            for choice in CHOICES[flag]
        )
        yield from table(["Model", "Flag", *SPEED, "Speed over the default's"], rows)

    def several_gpus(self) -> Iterator[str]:
        if not self.gpus:
            raise Failure("The number of GPUs is unknown, since the trainer did not start.")
        ranks = 1 << (self.gpus.bit_length() - 1)
        if ranks == 1:
            yield "Left out, since there is one GPU.\n"
            return

        def cells(ep: int, exchange: str) -> list[str]:
            flags = ["--gpus", ranks, "--ep", ep, "--exchange", exchange]
            run = self.train("fine", *self.batch(ranks), *flags, expected=22)
            ran_by = run.settings["exchange"] if ep > 1 else "nothing"
            return [ran_by, *self.speed("fine", run, ranks), f"{run.step['comm_ms']:.1f}"]

        yield f"This is fine on {ranks} GPUs, each with the usual batch. `auto` takes the copy engines if they pass"
        yield "their trial. The target for `--ep` over all of eight H100s is 0.85 of the speed of `--ep 1`.\n"
        runs = [(ranks, "auto"), (1, "auto"), (ranks, "nccl")]
        rows = (self.runner.row([ep, exchange], cells, ep, exchange) for ep, exchange in runs)
        yield from table(["`--ep`", "`--exchange`", "It ran by", *SPEED, "`comm_ms`"], rows)

    def copy_transport(self) -> Iterator[str]:
        tokens, dim = self.sizes.layers[0][:2]
        for line in self.runner.json_lines(self.bench, "exchange", tokens, dim, expected=3):
            yield f"Two processes on one card sent each other {line['bytes']:,} bytes by CUDA IPC, ordered by stream"
            yield f"flags, and all arrived. It took {line['ms']:.3f} ms, which is not the speed of a link.\n"

    # ------------------------------------------------------------------------------------------------------------------
    # Kernels

    def attention_shape(self) -> list[int]:
        return [self.micro_batch, *(self.sizes.common[name] for name in ("seq-len", "heads", "kv-heads", "head-dim"))]

    def attention_table(self, lines: list[dict[str, Any]]) -> Iterator[str]:
        batch, length, heads, kv_heads, width = self.attention_shape()
        forward_gflop = 2 * batch * length**2 * heads * width / 1e9  # the causal half; backward has twice as many

        def cells(line: dict[str, Any]) -> list[str]:
            if "forward_ms" not in line:
                return ["Left out: this card or build lacks it"]
            forward, backward = line["forward_ms"], line["backward_ms"]
            both = 3 * forward_gflop / (forward + backward)
            rates = (f"{rate:.0f}" for rate in (forward_gflop / forward, 2 * forward_gflop / backward, both))
            return [f"{forward:.3f}", f"{backward:.3f}", *rates, self.of_ceiling(both)]

        yield f"Causal attention takes {batch} x {length} tokens, {heads} heads of {width} and {kv_heads} KV heads.\n"
        head = ["Kernel", "Forward ms", "Backward ms", "Forward TFLOP/s", "Backward", "Both", "Of the GEMM ceiling"]
        yield from table(head, ([line["attention"], *cells(line)] for line in lines))

    def attention(self) -> Iterator[str]:
        lines = self.runner.json_lines(self.bench, "attention", *self.attention_shape(), self.sizes.repeats, expected=5)
        yield from self.attention_table(lines)

    def products_table(
        self, layer: tuple[int, int, int, int, int], lines: list[dict[str, Any]], chosen: list[str]
    ) -> Iterator[str]:
        """`chosen` has the trainer's method for each product, or is empty."""
        tokens, dim, width, experts, k = layer
        unit, rows = tokens * k * dim * width / 1e9, []
        for line in lines:
            times = [product["ms"] for product in line["products"]]
            cells = [f"{unit * share / ms:.0f}" for share, ms in zip(PRODUCTS.values(), times, strict=True)]
            for index, method in enumerate(chosen):
                if method == line["method"]:
                    cells[index] = f"**{cells[index]}**"
            whole = unit * sum(PRODUCTS.values()) / sum(times)
            rows.append([line["load"], line["method"], *cells, f"{whole:.0f}", self.of_ceiling(whole)])
        yield f"{tokens} tokens of {dim} go to the top {k} of {experts} experts of {width}:\n"
        yield from table(["Load", "Method", *PRODUCTS, "all six", "Of the GEMM ceiling"], rows)

    def expert_products(self) -> Iterator[str]:
        yield "These are the TFLOP/s of each product with its epilogue, in its best launch. Bold marks the tile that"
        yield "the trainer takes, which is the fastest under the balanced load. Under the collapsed load, every token"
        yield "has the same experts. The even load has equal groups, no gather and no epilogue. The method `cublas`"
        yield "takes an expert at a time, and its time includes gathering the rows.\n"
        for kernel in ("mma", "wgmma"):
            yield f"### {kernel}\n"
            for layer in self.sizes.layers:
                command = (self.bench, kernel, *layer, self.sizes.repeats)
                try:
                    lines = self.runner.json_lines(*command, expected=3, optional=kernel in FAST_PATHS)
                except Unavailable as failure:
                    yield f"Left out: {unmet_need(failure.output)}\n"
                    break
                chosen = fastest_tiles(lines)
                yield from self.products_table(layer, lines, chosen)
                yield from chosen_totals(lines, chosen)

    def tests(self) -> Iterator[str]:
        fast = [f"{FAST_PATHS[path]}={path}" for path in sorted(self.fast_paths)]
        portable = [f"{variable}=mma" for variable in FAST_PATHS.values()]
        for variables in [fast, portable] if fast else [portable]:
            with self.runner.going_on():
                output = self.runner.run("env", *variables, self.test_moe, *self.sizes.tests, expected=14)
                yield quoted(f"$ {' '.join([*variables, 'test_moe', *self.sizes.tests])}\n{output}")
                if not re.search(r"(?m)^[1-9]\d* passed, 0 failed", output):
                    raise Failure(f"With {' '.join(variables)}, test_moe does not say that any test passed.")

    # ------------------------------------------------------------------------------------------------------------------
    # PyTorch

    def lacks(self, *modules: str) -> bool:
        script = f"import importlib.util; print(all(map(importlib.util.find_spec, {modules})))"
        return "True" not in self.runner.run(self.python, "-c", script, expected=0).split()

    def pytorch_kernels(self) -> Iterator[str]:
        if self.lacks("torch"):
            yield "Left out, since it needs PyTorch.\n"
            return

        def timings(script: str, *sizes: int) -> list[dict[str, Any]]:
            command = (self.python, DEV / script, "--device", self.sizes.peer, *sizes, self.sizes.repeats)
            return self.runner.json_lines(*command, expected=6)

        yield "These compare with ours above, but attention's backward passes here need not give the same bits twice.\n"
        yield from self.attention_table(timings("torch_attention.py", *self.attention_shape()))
        for layer in self.sizes.layers:
            if layer[1] == self.sizes.common["dim"]:
                yield from self.products_table(layer, timings("torch_grouped_mm.py", *layer), [])

    def time_peer(self, model: str, mode: str) -> list[str]:
        # The peer halves its micro-batch until it fits. Compiled, it starts where eager ended, so as to compile once.
        micro_batch = self.peers.get(model, {}).get("eager", {}).get("micro_batch")
        flags = [*self.shape(model), *self.batch(1, micro_batch, 4), "--device", self.sizes.peer, "--dtype", "bfloat16"]
        if mode == "compiled":
            flags += ["--compile", "modules"]
        output = self.runner.run(self.python, DEV / "torch_peer.py", *flags, expected=45 if mode == "compiled" else 18)
        peer = json_objects(output)[-1]
        experts = f"{peer['dtype']} by {peer['product']}"
        if experts == "bfloat16 by grouped_mm":
            self.peers.setdefault(model, {})[mode] = peer
        else:
            self.runner.record(
                Failure(f"The peer ran the experts of {model} in {experts}, so a ratio would be unfair.")
            )
        return [experts, peer["micro_batch"], f"{peer['ms']:.1f}", f"{peer['tokens_per_s']:,.0f}", peer["versions"]]

    def peer_steps(self, mode: str) -> Iterator[str]:
        if self.lacks("torch", "transformers"):
            yield "Left out, since it needs PyTorch and transformers.\n"
            return
        yield "These are the default steps in Qwen3-MoE, with fp32 gradients, master weights and moments.\n"
        rows = (self.runner.row([model], self.time_peer, model, mode) for model in self.sizes.moes)
        yield from table(["Model", "Experts, as observed", "Micro-batch", "ms", "Tokens/s", "Versions"], rows)

    # ------------------------------------------------------------------------------------------------------------------
    # The results beside the targets, from what the other parts have measured

    def targets(self) -> Iterator[str]:
        rows = []
        for model in self.sizes.moes:
            run, peers = self.defaults.get(model), self.peers.get(model, {})
            mfu = f"{run.step['mfu']:.1%}" if run and run.step["mfu"] is not None else "not measured"
            ratio = "not measured"
            if run and peers:
                speed, mode = max((peer["tokens_per_s"], mode) for mode, peer in peers.items())
                which = f"{mode}, the faster mode" if len(peers) > 1 else f"{mode}, the only mode measured"
                ratio = f"{run.step['tokens_per_s'] / speed:.2f} ({which})"
            rows.append([model, mfu, mfu_target(model), ratio, str(TARGET_RATIO)])
        yield "These are of the default steps. A missed target fails no part.\n"
        yield from table(["Model", "MFU", "H100 target", "Our speed over transformers'", "H100 target"], rows)


def fastest_tiles(lines: list[dict[str, Any]]) -> list[str]:
    """Names the method that the trainer takes for each product: the fastest of our own, under the balanced load."""
    ours = [line for line in lines if line["load"] == "balanced" and not line["method"].lower().startswith("cublas")]
    if not ours:
        return []
    return [min((line["products"][p]["ms"], line["method"]) for line in ours)[1] for p in range(len(PRODUCTS))]


def chosen_totals(lines: list[dict[str, Any]], chosen: list[str]) -> Iterator[str]:
    """Adds up the chosen tiles' times, for each load under which all of them were timed."""
    for load in ("balanced", "collapsed"):
        timed = {line["method"]: line["products"] for line in lines if line["load"] == load}
        if chosen and timed.keys() >= set(chosen):
            total = sum(timed[method][p]["ms"] for p, method in enumerate(chosen))
            yield f"As chosen, the six products take {total:.3f} ms under the {load} load.\n"
