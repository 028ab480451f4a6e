"""Trains the models that docs/learning.md compares, over several seeds, and tabulates and draws them. Needs matplotlib.

zcat /usr/share/dictd/gcide.dict.dz > gcide.txt    # from Debian's dict-gcide
python dev/tools/compare.py gcide.txt --out runs/compare

It goes on where it was stopped. Further flags go to every run. The parts `experts` and `muon` are timed, so leave the
machine idle.
"""

import argparse
import statistics
import subprocess
import sys
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from plot import Records, read_log, series

MODEL = "--layers 4 --dim 128 --heads 4 --seq-len 128 --batch 16 --experts 16 --top-k 2 --expert-dim 128"
COMMON = f"{MODEL} --eval-tokens 100000 --sample-tokens 0 --keep 1 --resume"
DENSE = "--experts 0 --dense-dim 256"
BALANCING = {
    "no balancing": "--aux-loss 0 --bias-rate 0",
    "auxiliary loss": "--aux-loss 0.01 --bias-rate 0",
    "selection bias": "--aux-loss 0 --bias-rate 0.001",
}
RATES = (0.002, 0.004, 0.008)  # the default is 0.0039
Arms = dict[str, list[Records]]  # for each kind of run, the log of each seed
Curve = tuple[list[float], list[float]]


def call(*words: object) -> None:
    if subprocess.run(list(map(str, words)), stdout=subprocess.DEVNULL, check=False).returncode:
        sys.exit(1)


def train(a: argparse.Namespace, arms: Arms, name: str, seed: int, flags: str, steps: int) -> Records:
    out = a.out / f"{name.replace(',', '').replace(' ', '-')}-{seed}"
    print(out, file=sys.stderr)
    call(
        *(a.programs / "train_moe", *f"{COMMON} {flags}".split(), "--data", a.out / "shards", "--out", out),
        *("--seed", seed, "--steps", steps, "--eval-every", -(-steps // 6), *a.flags),
    )
    arms.setdefault(name, []).append(read_log(out))
    return arms[name][-1]


def seconds(log: Records) -> list[float]:
    """Of training alone, after each step."""
    return list(accumulate(record["ms"] / 1000 for record in log if "loss" in record))


def by_tokens(log: Records) -> Curve:
    tokens, losses = series(log, "tokens", "val_loss")
    return [count / 1e6 for count in tokens], losses


def by_time(log: Records) -> Curve:
    steps, losses = series(log, "step", "val_loss")
    return [seconds(log)[int(step) - 1] for step in steps], losses


def load_by_step(log: Records) -> Curve:
    return series(log, "step", "max_load")


# ----------------------------------------------------------------------------------------------------------------------


def compare_experts(a: argparse.Namespace) -> Arms:
    """A model halfway through its schedule is not one that was trained for that long, so equal time is a run too."""
    arms: Arms = {}
    for seed in a.seeds:
        moe = seconds(train(a, arms, "MoE", seed, "", a.steps))[-1]
        dense = seconds(train(a, arms, "dense, same tokens", seed, DENSE, a.steps))[-1]
        train(a, arms, "dense, same time", seed, DENSE, max(round(a.steps * moe / dense), 1))
    return arms


def compare_balancing(a: argparse.Namespace) -> Arms:
    arms: Arms = {}
    for seed in a.seeds:
        for name, flags in BALANCING.items():
            train(a, arms, name, seed, f"--family glm4_moe {flags}", a.steps)
    return arms


def compare_optimizers(a: argparse.Namespace) -> Arms:
    """Each optimiser gets the rate that is best under the first seed. Each length is a run with its own schedule."""
    arms: Arms = {}
    tried: Arms = {}
    for optimizer, shares in (("adamw", [1.0]), ("muon", [0.7, 0.5])):
        for share in shares:
            steps = max(round(share * a.steps), 1)
            runs = {
                rate: (f"{optimizer}, {steps} steps, lr {rate}", f"--optimizer {optimizer} --lr {rate}")
                for rate in a.rates
            }
            if share == shares[0]:
                losses = {
                    rate: last_loss(train(a, tried, name, a.seeds[0], flags, steps))
                    for rate, (name, flags) in runs.items()
                }
            name, flags = runs[min(losses, key=losses.__getitem__)]
            for seed in a.seeds:
                train(a, arms, name, seed, flags, steps)
    print_table(tried, {"Validation loss": (last_loss, ".3f")})
    return arms


def print_table(arms: Arms, columns: dict[str, tuple[Callable[[Records], float], str]]) -> None:
    """A cell has the mean, and then each seed's."""
    print(f"\n| Model | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name, logs in arms.items():
        cells = []
        for measure, form in columns.values():
            values = [measure(log) for log in logs]
            each = f" ({', '.join(format(x, form) for x in values)})" if len(set(values)) > 1 else ""
            cells.append(f"{statistics.mean(values):{form}}{each}")
        print(f"| {name} | {' | '.join(cells)} |")


def last_loss(log: Records) -> float:
    return by_tokens(log)[1][-1]


def late_load(log: Records) -> float:
    loads = load_by_step(log)[1]
    return statistics.mean(loads[len(loads) * 9 // 10 :])


def starved(log: Records) -> float:
    load = np.array(log[-1]["load"])
    return float((load < load.mean() / 10).sum())


def draw(path: Path, arms: Arms, panels: list[tuple[Callable[[Records], Curve], str, str]]) -> None:
    figure, grid = plt.subplots(1, len(panels), figsize=(5.5 * len(panels), 4), layout="constrained")
    for axes, (curve, x_label, y_label) in zip(grid, panels, strict=True):
        style: dict[str, Any] = {"linewidth": 0.5} if curve is load_by_step else {"linewidth": 0.9, "marker": "."}
        for color, (name, logs) in enumerate(arms.items()):
            for i, log in enumerate(logs):
                axes.plot(*curve(log), color=f"C{color}", label=None if i else name, **style)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.grid(alpha=0.3)
    grid[0].legend(title="a line for each seed")
    figure.savefig(path, dpi=80)
    print(f"\n{path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="tens of MB, so that no run sees any of it twice")
    parser.add_argument("--out", type=Path, default=Path("runs/compare"))
    parser.add_argument("--only", choices=("experts", "balancing", "muon"))
    parser.add_argument("--rates", type=float, nargs="+", default=RATES, help="those that the part `muon` tries")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--programs", type=Path, default=Path(__file__).resolve().parents[2])
    a, flags = parser.parse_known_args()
    a.flags, a.programs = flags, a.programs.resolve()
    if not all((a.programs / name).exists() for name in ("train_moe", "moe_tokenize")):
        sys.exit(f"{a.programs} lacks train_moe or moe_tokenize; run `make`.")
    if not list(a.out.glob("shards/*.bin")):
        tokenizer = a.out / "tokenizer.json"
        call(a.programs / "moe_tokenize", "train", "--vocab", 1024, "--out", tokenizer, a.text)
        call(a.programs / "moe_tokenize", "encode", "--tokenizer", tokenizer, "--out", a.out / "shards", a.text)

    plt.switch_backend("agg")
    loss = {"Validation loss": (last_loss, ".3f")}
    loss_panel = (by_tokens, "millions of tokens", "validation loss")
    time_panel = (by_time, "seconds of training", "validation loss")
    cost = {"Steps": (lambda log: len(seconds(log)), ".0f"), "Seconds": (lambda log: seconds(log)[-1], ".0f")}
    if a.only in (None, "experts"):
        arms = compare_experts(a)
        print_table(arms, loss | cost)
        draw(a.out / "moe_and_dense.png", arms, [loss_panel, time_panel])
    if a.only in (None, "balancing"):
        arms = compare_balancing(a)
        print_table(arms, loss | {"`max_load`": (late_load, ".2f"), "Starved experts": (starved, ".0f")})
        draw(a.out / "balancing.png", arms, [loss_panel, (load_by_step, "step", "max_load")])
    if a.only in (None, "muon"):
        arms = compare_optimizers(a)
        print_table(arms, loss | cost)
        draw(a.out / "muon.png", arms, [loss_panel, time_panel])


if __name__ == "__main__":
    main()
