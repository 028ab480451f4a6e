#!/usr/bin/env python3
"""Compares runs of train_moe, in a picture and in an HTML page that needs no network.

    moe_plot runs/baseline runs/muon --out compare.png    # also writes compare.html

The first run is the baseline, from which differences are taken. Runs may still be going.
"""

from __future__ import annotations

import argparse
import importlib
import itertools
import json
import math
import os
import re
import sys
import textwrap
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

INSTALL = f"moe_plot needs matplotlib and plotly; install them with `{sys.executable} -m pip install matplotlib plotly`"
try:
    import matplotlib.pyplot as plt
    import numpy as np
    from matplotlib.lines import Line2D
    from matplotlib.ticker import EngFormatter
    from numpy.typing import NDArray
except ModuleNotFoundError:
    sys.exit(INSTALL)

Json = dict[str, Any]

# The log's fields that can be the x axis, each with its label.
X_AXES = {"step": "step", "tokens": "tokens", "elapsed_s": "seconds"}
# A smoothed value is the mean over a window that reaches this fraction of the run to each side.
SMOOTHING = {"none": 0.0, "light": 0.01, "medium": 0.05, "strong": 0.12}
# Once the colours are used up, they repeat with another dash. The dashes have these names in matplotlib and in plotly.
COLORS = ["#222222", "#0072b2", "#e69f00", "#009e73", "#d62728", "#9467bd", "#56b4e9", "#f781bf", "#8c564b", "#a6b727"]
DASHES = {"-": "solid", "--": "dash", ":": "dot", "-.": "dashdot"}

# These limits keep the page small, however long the run and however large the model.
CURVE_POINTS = 600
TRACE_BYTES = 32_000_000
TRACE_LAYERS = 8
PASSAGE_TOKENS = 256
TEXT_TOKENS = 1536
COMMONEST_TOKENS = 10


class BadInput(Exception):
    """The message names the file, the cause and the remedy."""


# ----------------------------------------------------------------------------------------------------------------------
# Reading runs


@dataclass
class Run:
    label: str
    path: Path  # of its log
    settings: Json = field(default_factory=dict)
    # A row of a series is a step, its tokens, its seconds, and the value, which is NaN where the log has null.
    series: dict[str, NDArray[Any]] = field(default_factory=dict)
    # These are from the last evaluation, by layer and expert. The source "" is all of the validation data.
    loads: dict[str, NDArray[Any]] = field(default_factory=dict)
    load_step: int = 0


def json_lines(path: Path, remedy: str, stride: int = 1) -> Iterator[tuple[int, Json]]:
    """Yields every stride-th line's number and object. A file that is still being written may end in half a line."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for number, line in itertools.islice(enumerate(file, 1), 0, None, stride):
                try:
                    yield number, {**json.loads(line)}
                except (ValueError, TypeError):
                    if line.strip() and line.endswith("\n"):
                        raise BadInput(f"{path}: line {number} is not a JSON object; {remedy}") from None
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}; {remedy}") from None


def log_path(given: Path) -> Path:
    return given / "log.jsonl" if given.is_dir() else given


def shares(load: Any) -> NDArray[Any]:
    """Turns counts by layer and expert into each expert's share of its layer."""
    counts = np.array(load, float)
    return np.asarray(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))


def specialisation(loads: list[Any]) -> float:
    """Returns the total variation distance between two sources' loads, as a mean over layers and pairs of sources."""
    pairs = itertools.combinations(map(shares, loads), 2)
    return float(np.mean([abs(a - b).sum(axis=1) / 2 for a, b in pairs]))


def measures(record: Json) -> Json:
    """Returns the numbers of a record that we draw or tabulate. A source's validation loss is `val_loss:PATH`."""
    found = {key: record[key] for key in (*STEP_PANELS, *EVALUATION_PANELS) if key in record}
    for source, loss in record.get("val_losses", {}).items():
        found[f"val_loss:{os.path.normpath(source)}"] = loss
    if churn := found.pop("churn", None):
        found["churn"] = np.array(churn, float).mean()
    if record.get("load") and len(record.get("loads", {})) > 1:
        found["specialisation"] = specialisation(list(record["loads"].values()))
    return found


def read_settings(path: Path) -> Json:
    """A log that was copied out of its folder has no settings."""
    try:
        return {**json.loads(path.read_bytes())} if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise BadInput(f"{path}: cannot read the run's settings: {error}; mend the file or remove it") from None


def read_run(label: str, path: Path) -> Run:
    """Only numbers and the last loads are kept, since a long run's records would not fit in memory."""
    remedy = "give a run's folder or its log.jsonl"
    run = Run(label, path, read_settings(path.with_name("settings.json")))
    rows: dict[str, array[float]] = defaultdict(lambda: array("d"))
    last_step = 0
    for number, record in json_lines(path, remedy):
        try:
            position = [float(record[x]) for x in X_AXES]
            if record["step"] < last_step:
                raise BadInput(f"{path}: line {number} goes back to step {record['step']}; give each run its own log")
            last_step = record["step"]
            for key, value in measures(record).items():
                rows[key].extend([*position, math.nan if value is None else value])
            if record.get("load"):
                loads = {"": record["load"]}
                loads |= {os.path.normpath(source): load for source, load in record.get("loads", {}).items()}
                run.loads = {source: shares(load) for source, load in loads.items()}
                run.load_step = last_step
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise BadInput(f"{path}: line {number} is not a step or an evaluation ({error!r}); {remedy}") from None
    run.series = {key: np.array(values).reshape(-1, 4) for key, values in rows.items()}
    return run


def without_shared_ends(names: list[list[str]]) -> list[list[str]]:
    """Drops the words that all names start with, and then those that they all end with, but leaves each name one."""
    while all(len(name) > 1 and name[0] == names[0][0] for name in names):
        names = [name[1:] for name in names]
    while all(len(name) > 1 and name[-1] == names[0][-1] for name in names):
        names = [name[:-1] for name in names]
    return names


def readable(path: Path) -> str:
    return os.fsencode(path).decode(errors="replace")


def short_labels(paths: list[Path]) -> list[str]:
    """Labels are the folders in which the paths differ or, if those are long, the words in which they differ."""
    folders = [readable(path).removesuffix("/log.jsonl").split("/") for path in paths]
    labels = ["/".join(name) for name in without_shared_ends(folders)]
    if len(labels) > 1 and max(map(len, labels)) > 24:
        words = [re.split(r"([-_/ ])", label) for label in labels]
        shorter = ["".join(name) for name in without_shared_ends(words)]
        return shorter if all(shorter) and len(set(shorter)) == len(labels) else labels
    return labels


# ----------------------------------------------------------------------------------------------------------------------
# Curves. The picture and the page draw the same panels.

EVALUATION_PANELS = {
    "val_loss": "Validation loss",
    "choice_acc": "Multiple choice: accuracy",
    "choice_acc_norm": "Multiple choice: accuracy, normalised by length",
    "specialisation": "Specialisation: distance between the sources' loads",
    "churn": "Churn: share of tokens whose first expert changed",
}
STEP_PANELS = {
    "loss": "Training loss",
    "max_load": "Load: the busiest expert's over the mean",
    "router_entropy": "Router entropy, nats",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "mfu": "MFU, %",
    "tokens_per_s": "Tokens a second",
}


def rounded(values: NDArray[Any]) -> list[float]:
    return [float(f"{value:.5g}") for value in values]


def smoothed(steps: NDArray[Any], values: NDArray[Any], kept: NDArray[Any], fraction: float) -> NDArray[Any]:
    """The window is centred, so that the curve does not lag, and is narrow early on, where the curve is steep."""
    reach = np.minimum(fraction * (steps[-1] - steps[0]), (steps[kept] - steps[0]) / 2)
    firsts = np.searchsorted(steps, steps[kept] - reach, "left")
    ends = np.searchsorted(steps, steps[kept] + reach, "right")
    return np.array([values[first:end].mean() for first, end in zip(firsts, ends)])


def thinned(values: NDArray[Any]) -> NDArray[Any]:
    """Returns the indices to draw: both ends, and the most extreme point of each stretch, so that spikes are kept."""
    stretches = np.array_split(np.arange(len(values)), min(len(values), CURVE_POINTS))
    extremes = [stretch[abs(values[stretch] - values[stretch].mean()).argmax()] for stretch in stretches]
    return np.unique([0, *extremes, len(values) - 1])


def curve(index: int, rows: NDArray[Any], noisy: bool) -> Json:
    """`span` has the lowest and highest value after the run's first third, to which the y axis zooms."""
    steps = rows[:, 0]
    values = rows[:, -1]
    kept = thinned(values)
    late = steps[kept] >= steps[0] + (steps[-1] - steps[0]) / 3
    y = {name: smoothed(steps, values, kept, fraction * noisy) for name, fraction in SMOOTHING.items()}
    return {
        "run": index,
        "x": {name: rows[kept, column].tolist() for column, name in enumerate(X_AXES)},
        "y": {name: rounded(line) for name, line in y.items()},
        "span": {name: [line[late].min(), line[late].max()] for name, line in y.items()},
    }


def difference(rows: NDArray[Any], baseline: NDArray[Any]) -> NDArray[Any]:
    """Subtracts the baseline where both have seen as many tokens. On the same batches, most noise then cancels."""
    _, ours, theirs = np.intersect1d(rows[:, 1], baseline[:, 1], return_indices=True)
    return np.column_stack([rows[ours, :-1], rows[ours, -1] - baseline[theirs, -1]])


def diverged_runs(runs: list[Run]) -> set[int]:
    """A run whose late loss is half as large again as the median run's would squash the others, if zoomed to."""
    losses = {index: run.series["loss"][:, -1] for index, run in enumerate(runs) if "loss" in run.series}
    late = {index: np.nan_to_num(loss[len(loss) // 2 :], nan=1e9).mean() for index, loss in losses.items()}
    median = sorted(late.values())[(len(late) - 1) // 2] if late else 0
    return {index for index, loss in late.items() if loss > 1.5 * median}


def sources_of(runs: list[Run]) -> dict[str, str]:
    """Returns a short label for each source of the runs' mixtures."""
    keys = dict.fromkeys(key for run in runs for key in run.series)
    sources = [key.removeprefix("val_loss:") for key in keys if key.startswith("val_loss:")]
    if not sources:
        return {}
    names = without_shared_ends([source.split("/") for source in sources])
    return {source: "/".join(name) for source, name in zip(sources, names)}


def make_panels(runs: list[Run]) -> list[Json]:
    titles = {"val_loss": "", "loss": ""}  # these two come first
    titles |= {f"val_loss:{source}": f"Validation loss on {name}" for source, name in sources_of(runs).items()}
    titles |= EVALUATION_PANELS | STEP_PANELS
    panels = []

    def add(key: str, title: str, series: dict[int, NDArray[Any]]) -> None:
        finite = {index: rows[np.isfinite(rows).all(axis=1)] for index, rows in series.items()}
        noisy = key in STEP_PANELS and key != "lr"
        curves = [curve(index, rows, noisy) for index, rows in finite.items() if len(rows)]
        if curves:
            panels.append({"key": key, "title": title, "dots": key not in STEP_PANELS, "curves": curves})

    for key, title in titles.items():
        series = {index: run.series[key] for index, run in enumerate(runs) if key in run.series}
        if key == "max_load":
            series = {index: rows for index, rows in series.items() if runs[index].settings.get("experts") != 0}
        if key == "mfu":
            series = {index: rows * [1, 1, 1, 100] for index, rows in series.items()}
        add(key, title, series)
        if key in ("val_loss", "loss") and 0 in series:
            differences = {index: difference(rows, series[0]) for index, rows in series.items()}
            if sum(len(rows) > 0 for rows in differences.values()) > 1:
                add(key, f"{title} minus {runs[0].label}, at equal tokens", differences)
    return panels


def make_heatmaps(run: Run, sources: dict[str, str]) -> list[Json]:
    """A cell is an expert's load over its layer's mean."""
    return [
        {
            "source": sources.get(source, source),
            "step": run.load_step,
            "cells": (load * load.shape[1]).round(2).tolist(),
        }
        for source, load in run.loads.items()
    ]


# ----------------------------------------------------------------------------------------------------------------------
# The table of runs

# These keys of settings.json do not say how a model was trained, or are among the final figures.
NOT_COMPARED = {"run_ids", "given", "found_at", "found_id", "out", "export", "trace", "resume", "peak_tflops"}
NOT_COMPARED |= {"params", "active_params", "flops_per_token"}


def setting_text(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(map(setting_text, value))
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return f"{value:.12g}"
    return "none" if value is None else str(value)


def differing_settings(runs: list[Run]) -> dict[str, list[str]]:
    """A key that an older release did not write counts as a difference only if someone gave its flag."""
    columns = {}
    for key in dict.fromkeys(key for run in runs for key in run.settings if key not in NOT_COMPARED):
        cells = [setting_text(run.settings[key]) if key in run.settings else "?" for run in runs]
        given = any(key in run.settings.get("given", []) for run in runs)
        if len({cell for cell, run in zip(cells, runs) if key in run.settings or (given and run.settings)}) > 1:
            columns[key] = cells
    return columns


def count_text(count: float) -> str:
    return EngFormatter(places=1 if count >= 1000 else 0, sep="")(count).replace("G", "B")


def final_figures(run: Run, sources: dict[str, str]) -> dict[str, str]:
    """An evaluation's figure is the last one. A step's is the median over the last twentieth of the run."""
    figures = {}
    forms = {"val_loss": ("validation loss", "{:.4f}".format)}
    forms |= {f"val_loss:{source}": (f"on {name}", "{:.4f}".format) for source, name in sources.items()}
    forms |= {
        "loss": ("training loss", "{:.4f}".format),
        "choice_acc": ("accuracy", "{:.1%}".format),
        "choice_acc_norm": ("normalised accuracy", "{:.1%}".format),
        "specialisation": ("specialisation", "{:.3f}".format),
        "max_load": ("max load", "{:.2f}".format),
        "tokens_per_s": ("tokens/s", "{:,.0f}".format),
        "mfu": ("MFU", "{:.1%}".format),
    }
    for key, (heading, form) in forms.items():
        figures[heading] = ""
        if key in run.series:
            values = run.series[key][:, -1]
            value = np.median(values[len(values) * 19 // 20 :]) if key in STEP_PANELS else values[-1]
            figures[heading] = form(value) if np.isfinite(value) else "not finite" if "loss" in key else ""
    step, tokens, seconds = max((rows[-1, :-1].tolist() for rows in run.series.values()), default=(0, 0, 0))
    planned = run.settings.get("steps", step)
    figures["steps"] = f"{step:.0f}" if step == planned else f"{step:.0f} of {planned}"
    figures["tokens"] = count_text(tokens)
    figures["time"] = f"{seconds // 3600:.0f}:{seconds // 60 % 60:02.0f}:{seconds % 60 // 1:02.0f}"
    for key, heading in (("params", "parameters"), ("active_params", "active")):
        figures[heading] = count_text(run.settings[key]) if key in run.settings else ""
    return figures


def make_table(runs: list[Run]) -> Json:
    """Returns the columns of settings and of figures, each with a cell for each run."""
    sources = sources_of(runs)
    rows = [final_figures(run, sources) for run in runs]
    figures = {heading: [row[heading] for row in rows] for heading in rows[0] if any(row[heading] for row in rows)}
    return {"settings": list(differing_settings(runs).items()), "figures": list(figures.items())}


# ----------------------------------------------------------------------------------------------------------------------
# Traces


def read_trace(label: str, path: Path, wanted_layers: list[int] | None) -> Json:
    """Returns passages from each source, and each expert's commonest tokens. A large file is sampled evenly."""
    remedy = "give a file that train_moe --trace wrote"
    stride = 1 + path.stat().st_size // TRACE_BYTES if path.exists() else 1
    layers: list[int] = []
    counts: dict[tuple[int, int], Counter[str]] = defaultdict(Counter)
    passages: dict[str, list[Json]] = defaultdict(list)
    total = 0
    for number, record in json_lines(path, remedy, stride):
        try:
            pieces = record.get("pieces") or [f"{token} " for token in record["tokens"]]
            experts = np.array(record["experts"], int)  # (tokens, layers, K)
            if not experts.size:
                raise BadInput(f"{path} has no experts to show, since its model is dense")
            spread = np.linspace(0, experts.shape[1] - 1, TRACE_LAYERS).round().astype(int).tolist()
            layers = layers or sorted(set(wanted_layers or spread))
            if not 0 <= layers[0] <= layers[-1] < experts.shape[1]:
                raise BadInput(f"{path} has the MoE layers 0 to {experts.shape[1] - 1}; give --layers some of those")
            for layer in layers:
                for piece, chosen in zip(pieces, experts[:, layer].tolist()):
                    for expert in chosen:
                        counts[layer, expert][str(piece)] += 1
            total += len(experts)
            shown = passages[os.path.normpath(record["source"]) if record.get("source") else ""]
            if sum(len(passage["pieces"]) for passage in shown) < TEXT_TOKENS:
                shown.append(make_passage(record, pieces, layers))
        except (KeyError, TypeError, ValueError, IndexError) as error:
            raise BadInput(f"{path}: line {number} is not a traced sequence ({error!r}); {remedy}") from None
    if not total:
        raise BadInput(f"{path} has no sequence yet; {remedy}")
    commonest: dict[int, list[Json]] = {layer: [] for layer in layers}
    for (layer, expert), counter in sorted(counts.items()):
        share = round(sum(counter.values()) / total, 4)
        commonest[layer].append({"expert": expert, "share": share, "tokens": counter.most_common(COMMONEST_TOKENS)})
    texts = [[source, shown[: math.ceil(len(shown) / len(passages))]] for source, shown in passages.items()]
    return {"label": label, "tokens": total, "layers": layers, "texts": texts, "commonest": commonest}


def make_passage(record: Json, pieces: list[str], layers: list[int]) -> Json:
    """A sequence's last token is only predicted and has no experts, so it is left out."""
    n = min(len(record["experts"]), PASSAGE_TOKENS)
    return {
        "pieces": pieces[:n],
        "logprob": [None if logprob is None else round(logprob, 2) for logprob in record["logprob"][:n]],
        "experts": {layer: [token[layer] for token in record["experts"][:n]] for layer in layers},
        "gates": {layer: [np.round(token[layer], 2).tolist() for token in record["gates"][:n]] for layer in layers},
    }


def find_traces(runs: list[Run], given: list[Path], layers: list[int] | None, notes: list[str]) -> list[Json]:
    """A run writes its trace only at its end, so one that cannot be read gets a note, unless it was asked for."""
    unread = {path.resolve(): path for path in given}
    traces = []
    for run in runs:
        if not run.settings.get("trace"):
            continue
        written = Path(run.settings["trace"])
        moved = run.path.with_name(written.name)  # the run's folder may have been copied from another machine
        path = moved if moved.exists() and str(written.parent) == run.settings.get("out") else written
        try:
            traces.append(read_trace(run.label, path, layers))
            unread.pop(path.resolve(), None)
        except BadInput as error:
            notes.append(f"The trace of {run.label} is left out: {error}.")
    return [read_trace(readable(path), path, layers) for path in unread.values()] + traces


# ----------------------------------------------------------------------------------------------------------------------
# The picture


def zoomed_range(panel: Json, runs: list[Json], smooth: str) -> tuple[float, float] | None:
    """The page's script has the same rule, which it applies to the runs that are switched on."""
    sound = [line for line in panel["curves"] if not runs[line["run"]]["diverged"]] or panel["curves"]
    low = min(line["span"][smooth][0] for line in sound)
    high = max(line["span"][smooth][1] for line in sound)
    return (low - 0.08 * (high - low), high + 0.08 * (high - low)) if high > low else None


def draw_panel(axes: Any, panel: Json, report: Json) -> None:
    for line in panel["curves"]:
        run = report["runs"][line["run"]]
        x = line["x"][report["x"]]
        marker = "o" if len(x) == 1 or (panel["dots"] and len(x) < 40) else ""
        y = line["y"][report["smooth"]]
        axes.plot(x, y, color=run["color"], linestyle=run["linestyle"], linewidth=1.3, marker=marker, markersize=3)
    if report["zoom"]:
        axes.set_ylim(zoomed_range(panel, report["runs"], report["smooth"]))
    axes.set(title=textwrap.fill(panel["title"], 54), xlabel=X_AXES[report["x"]])
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if axes.get_xlim()[1] > 1000 else "{x:g}")
    axes.grid(alpha=0.25)


def draw_loads(figure: Any, runs: list[Json], columns: int) -> None:
    grid = figure.subplots(math.ceil(len(runs) / columns), columns, squeeze=False)
    for axes, run in zip(grid.flat, runs):
        load = run["loads"][0]
        image = axes.imshow(load["cells"], aspect="auto", cmap="RdBu_r", vmin=0, vmax=2, interpolation="nearest")
        axes.set(title=textwrap.fill(f"Load at step {load['step']}: {run['label']}", 36))
        axes.set(xlabel="expert", ylabel="MoE layer")
        axes.locator_params(integer=True, min_n_ticks=1)
    figure.colorbar(image, ax=grid, label="tokens over the mean", extend="max", fraction=0.03, pad=0.01)
    for axes in grid.flat[len(runs) :]:
        axes.remove()


def write_picture(path: Path, report: Json) -> None:
    plt.switch_backend("agg")
    plt.rcParams.update({"text.parse_math": False, "axes.titlesize": 10, "font.size": 9})  # a $ in a name is a $
    panels = [panel for panel in report["panels"] if panel["key"] not in ("lr", "tokens_per_s")]
    with_loads = [run for run in report["runs"] if run["loads"]]
    columns = 4 if len(panels) > 9 else min(len(panels), 3)
    load_columns = min(len(with_loads), 4) or 1
    rows = math.ceil(len(panels) / columns)
    legend_columns = max(1, 52 * columns // (10 + max(len(run["label"]) for run in report["runs"])))
    heights = [0.15 + 0.25 * math.ceil(len(report["runs"]) / legend_columns), 3.1 * rows]
    heights.append(2.4 * math.ceil(len(with_loads) / load_columns) or 0.01)
    figure = plt.figure(figsize=(4.4 * columns, sum(heights)), layout="constrained")
    legend, curves, loads = figure.subfigures(3, 1, squeeze=False, height_ratios=heights).flat

    handles = [Line2D([], [], color=run["color"], linestyle=run["linestyle"], linewidth=3) for run in report["runs"]]
    labels = [f" {run['label']}" for run in report["runs"]]  # matplotlib hides a label that starts with an underscore
    legend.legend(handles, labels, loc="center", ncols=legend_columns, frameon=False, fontsize=10)
    for index, panel in enumerate(panels):
        draw_panel(curves.add_subplot(rows, columns, index + 1), panel, report)
    if with_loads:
        draw_loads(loads, with_loads, load_columns)
    figure.savefig(path, dpi=90)


# ----------------------------------------------------------------------------------------------------------------------
# The page. Users' text reaches it only as JSON, and from there only as text nodes or escaped for plotly.

PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:">
<title>train_moe runs</title>
<style>
  body { font: 14px/1.45 system-ui, sans-serif; color: #222; background: white; margin: 0 24px 48px; }
  h2 { font-size: 18px; margin: 28px 0 6px; }
  h3 { font-size: 13px; margin: 10px 0 2px; overflow-wrap: anywhere; }
  p { color: #555; margin: 4px 0 8px; }
  label { margin-right: 16px; display: inline-block; cursor: pointer; }
  table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin-bottom: 12px; }
  th, td { padding: 3px 8px; border-bottom: 1px solid #e4e4e4; text-align: right; white-space: pre; }
  th:first-child, td:first-child, #commonest :is(th, td):last-child { text-align: left; }
  th { white-space: normal; vertical-align: bottom; }
  #table :is(th, td):first-child { position: sticky; left: 0; background: white; }
  td.same { color: #888; }
  td.changed { background: #fff3cd; font-weight: 600; }
  .swatch { display: inline-block; width: 24px; margin-right: 6px; vertical-align: middle; }
  .scroll { overflow: auto; }
  .grid { display: grid; gap: 4px 16px; grid-template-columns: repeat(auto-fill, minmax(min(400px, 100%), 1fr)); }
  .grid > div { display: flex; flex-direction: column; justify-content: space-between; min-width: 0; }
  #loads, #source-loads { grid-template-columns: repeat(auto-fill, minmax(min(320px, 100%), 1fr)); }
  #controls { position: sticky; top: 0; z-index: 2000; background: white; padding: 8px 0; line-height: 1.9; }
  #notes { color: #9a3412; white-space: pre-line; }
  #text, #commonest { max-height: 80vh; display: block; }
  #text pre { white-space: pre-wrap; overflow-wrap: anywhere; margin: 0; padding: 6px 0; border-top: 1px solid #ccc; }
  #text span, #commonest tr { cursor: pointer; }
  #commonest code { display: inline-block; background: #f0f0f0; padding: 0 3px; margin: 1px 6px 1px 0; }
  #commonest td:last-child { white-space: normal; }
  .faded { opacity: 0.12; }
</style>
<h2>Runs</h2>
<div id="table" class="scroll"></div>
<p id="notes"></p>
<section>
  <div id="controls">
    <div id="legend"></div>
    <label>Against <select id="x"></select></label>
    <label>Smoothing <select id="smooth"></select></label>
    <label><input type="checkbox" id="zoom"> Zoom to where the runs differ</label>
  </div>
  <p>Point at a run's name to pick out its lines. Drag in a plot to zoom, and double-click to go back.</p>
  <div id="curves" class="grid"></div>
</section>
<section id="load-section">
  <h2>Load by layer and expert</h2>
  <p>An expert's tokens over its layer's mean, at the last evaluation. Blue is idle, white is even, and red is twice
  the mean or more.</p>
  <div id="loads" class="grid"></div>
</section>
<section id="source-section">
  <h2>Load by source</h2>
  <label>Run <select id="source-run"></select></label>
  <div id="source-loads" class="grid"></div>
</section>
<section id="trace-section">
  <h2>Text, coloured by each token's first expert</h2>
  <label>Trace <select id="trace"></select></label>
  <label>MoE layer <select id="layer"></select></label>
  <p>Point at a token for its experts and gates. Click a token or a row to see one expert alone, and again for all.</p>
  <div style="display: grid; grid-template-columns: 1fr 1fr; gap: 24px">
    <div id="text" class="scroll"></div>
    <table id="commonest" class="scroll"></table>
  </div>
</section>
"""

SCRIPT = r"""
const byId = id => document.getElementById(id);
const report = JSON.parse(byId("report").textContent);

// Strings among the children become text nodes.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function fillSelect(id, options, onchange, chosen) {
  byId(id).replaceChildren(...options.map(([value, text]) => new Option(text, value, false, value == chosen)));
  byId(id).onchange = onchange;
}

// plotly reads tags in a name.
const escaped = text => element("span", {}, text).innerHTML;

function addPlot(parent, title) {
  const plot = element("div", {className: "plot"});
  parent.append(element("div", {}, element("h3", {}, title), plot));
  return plot;
}

function draw(plot, data, layout) {
  const modeBarButtons = [["zoom2d", "pan2d", "resetScale2d", "toImage"]];
  const frame = {margin: {l: 52, r: 8, t: 24, b: 40}, font: {size: 11}, showlegend: false};
  Plotly.react(plot, data, {...frame, ...layout}, {responsive: true, displaylogo: false, modeBarButtons});
}

// ---- The table and the legend

function runName(run) {
  const border = {solid: "solid", dash: "dashed", dot: "dotted", dashdot: "double"}[run.dash];
  const swatch = element("span", {className: "swatch", style: `border-top: 4px ${border} ${run.color}`});
  return element("span", {title: run.path}, swatch, run.label);
}

function showTable(columns, compared) {
  const heading = element("tr", {}, element("th", {}, "run"), ...columns.map(([name]) => element("th", {}, name)));
  const rows = report.runs.map((run, index) => {
    const cells = columns.map(([, cells]) => {
      const className = !compared || index == 0 ? "" : cells[index] == cells[0] ? "same" : "changed";
      return element("td", {className}, cells[index]);
    });
    return element("tr", {}, element("td", {}, runName(run)), ...cells);
  });
  if (columns.length) byId("table").append(element("table", {}, heading, ...rows));
}

function pickOut(index) {
  for (const line of document.querySelectorAll("#curves .scatterlayer .trace")) {
    line.style.opacity = index === null || line.classList.contains(`tracerun${index}`) ? 1 : 0.12;
  }
}

const switches = report.runs.map((run, index) => {
  const box = element("input", {type: "checkbox", checked: true, onchange: showCurves});
  const pointing = {onmouseenter: () => pickOut(index), onmouseleave: () => pickOut(null)};
  byId("legend").append(element("label", pointing, box, runName(run)));
  return box;
});

// ---- Curves

const plots = report.panels.map(panel => addPlot(byId("curves"), panel.title));

function zoomedRange(curves, smooth) {
  const sound = curves.filter(curve => !report.runs[curve.run].diverged);
  const ends = (sound.length ? sound : curves).flatMap(curve => curve.span[smooth]);
  const low = Math.min(...ends);
  const high = Math.max(...ends);
  return high > low ? [low - 0.08 * (high - low), high + 0.08 * (high - low)] : undefined;
}

function showCurves() {
  const x = byId("x").value;
  const smooth = byId("smooth").value;
  report.panels.forEach((panel, index) => {
    const curves = panel.curves.filter(curve => switches[curve.run].checked);
    const data = curves.map(curve => {
      const {label, color, dash} = report.runs[curve.run];
      const points = curve.x[x].length;
      const mode = points == 1 || (panel.dots && points < 40) ? "lines+markers" : "lines";
      const style = {mode, line: {color, dash, width: 1.6}, marker: {size: 5}};
      return {uid: `run${curve.run}`, name: escaped(label), x: curve.x[x], y: curve.y[smooth], ...style};
    });
    const range = byId("zoom").checked ? zoomedRange(curves, smooth) : undefined;
    const axes = {xaxis: {title: {text: report.axes[x]}, zeroline: false}, yaxis: {range, hoverformat: ".5~g"}};
    draw(plots[index], data, {height: 300, hovermode: "x unified", hoverlabel: {namelength: -1}, ...axes});
  });
}

// ---- Loads

function addHeatmap(parent, title, cells) {
  const colorscale = [[0, "#2166ac"], [0.5, "#f7f7f7"], [1, "#b2182b"]];
  const hovertemplate = "layer %{y}, expert %{x}: %{z} of the mean<extra></extra>";
  const data = [{type: "heatmap", z: cells, zmin: 0, zmax: 2, colorscale, showscale: false, hovertemplate}];
  const xaxis = {title: {text: "expert"}, dtick: Math.ceil(cells[0].length / 8)};
  const yaxis = {title: {text: "MoE layer"}, dtick: Math.ceil(cells.length / 6), autorange: "reversed"};
  draw(addPlot(parent, title), data, {height: Math.min(150 + 10 * cells.length, 340), xaxis, yaxis});
}

function showSourceLoads() {
  byId("source-loads").querySelectorAll(".plot").forEach(plot => Plotly.purge(plot));
  byId("source-loads").replaceChildren();
  for (const load of report.runs[byId("source-run").value].loads.slice(1)) {
    addHeatmap(byId("source-loads"), load.source, load.cells);
  }
}

// ---- Traces

let onlyExpert = null;

// Steps of the golden angle keep the hues of consecutive experts far apart.
const expertStyle = expert => `background: oklch(${[0.9, 0.78][expert % 2]} 0.12 ${(expert * 137.5) % 360})`;

function toggleExpert(expert) {
  onlyExpert = onlyExpert === expert ? null : expert;
  for (const token of byId("text").querySelectorAll("span")) {
    token.classList.toggle("faded", onlyExpert !== null && token.expert !== onlyExpert);
  }
}

function tokenSpan(passage, layer, index) {
  const piece = passage.pieces[index];
  const experts = passage.experts[layer][index];
  const logprob = passage.logprob[index];
  const lines = experts.map((expert, k) => `expert ${expert}, gate ${passage.gates[layer][index][k]}`);
  const title = [JSON.stringify(piece), ...lines, ...(logprob === null ? [] : [`log-probability ${logprob}`])];
  const expert = experts[0];
  const properties = {expert, title: title.join("\n"), style: expertStyle(expert), onclick: () => toggleExpert(expert)};
  return element("span", properties, String(piece).replaceAll("\n", "\u21b5\n"));
}

function expertRow({expert, share, tokens}) {
  const codes = tokens.map(([piece, count]) => {
    const visible = JSON.stringify(piece).slice(1, -1).replaceAll(" ", "\u2423").replaceAll('\\"', '"');
    return element("code", {title: `${count} times`}, visible);
  });
  const percent = `${(100 * share).toFixed(1)}%`;
  const cells = [element("td", {style: expertStyle(expert)}, expert), element("td", {}, percent)];
  return element("tr", {onclick: () => toggleExpert(expert)}, ...cells, element("td", {}, ...codes));
}

function showLayer() {
  const trace = report.traces[byId("trace").value];
  const layer = byId("layer").value;
  onlyExpert = null;
  byId("text").replaceChildren();
  for (const [source, passages] of trace.texts) {
    byId("text").append(element("h3", {}, source));
    for (const passage of passages) {
      byId("text").append(element("pre", {}, ...passage.pieces.map((_, index) => tokenSpan(passage, layer, index))));
    }
  }
  const headings = ["expert", `share of ${trace.tokens.toLocaleString("en")} tokens`, "commonest tokens"];
  const heading = element("tr", {}, ...headings.map(text => element("th", {}, text)));
  byId("commonest").replaceChildren(heading, ...trace.commonest[layer].map(expertRow));
}

function showTrace() {
  const layers = report.traces[byId("trace").value].layers;
  fillSelect("layer", layers.map(layer => [layer, layer]), showLayer, byId("layer").value);
  showLayer();
}

// ---- The page, from top to bottom

showTable(report.table.figures, false);
showTable(report.table.settings, true);
byId("notes").textContent = report.notes.join("\n");

fillSelect("x", Object.entries(report.axes), showCurves, report.x);
fillSelect("smooth", report.smoothings.map(name => [name, name]), showCurves, report.smooth);
Object.assign(byId("zoom"), {checked: report.zoom, onchange: showCurves});
showCurves();

const withLoads = report.runs.filter(run => run.loads.length);
byId("load-section").hidden = !withLoads.length;
for (const {label, loads} of withLoads) addHeatmap(byId("loads"), `${label}, step ${loads[0].step}`, loads[0].cells);

const mixtures = report.runs.flatMap((run, index) => (run.loads.length > 1 ? [[index, run.label]] : []));
byId("source-section").hidden = !mixtures.length;
fillSelect("source-run", mixtures, showSourceLoads);
if (mixtures.length) showSourceLoads();

byId("trace-section").hidden = !report.traces.length;
fillSelect("trace", report.traces.map((trace, index) => [index, trace.label]), showTrace);
if (report.traces.length) showTrace();
"""


def write_page(path: Path, report: Json) -> None:
    plotly = importlib.import_module("plotly.offline").get_plotlyjs()
    data = json.dumps(report, separators=(",", ":")).replace("<", "\\u003c")  # so that no text can end the script
    scripts = f'<script id="report" type="application/json">{data}</script>\n<script>{plotly}</script>\n'
    path.write_text(f"{PAGE}{scripts}<script>{SCRIPT}</script>\n</html>\n", encoding="utf-8")


# ----------------------------------------------------------------------------------------------------------------------


def make_report(a: argparse.Namespace) -> Json:
    """Returns all that the picture and the page show."""
    paths = list(dict.fromkeys(Path(os.path.abspath(log_path(given))) for given in a.runs))
    found = [read_run(label, path) for label, path in zip(short_labels(paths), paths)]
    runs = [run for run in found if run.series]
    notes = [f"{readable(run.path)} has no step or evaluation yet." for run in found if not run.series]
    panels = make_panels(runs)
    if not panels:
        raise BadInput(" ".join(notes) or f"{paths[0]} has no finite number to draw")
    diverged = diverged_runs(runs)
    notes += [f"The zoom leaves out {runs[index].label}, whose loss is far higher." for index in sorted(diverged)]
    sources = sources_of(runs)
    styles = itertools.cycle(itertools.product(DASHES, COLORS))
    return {
        "runs": [
            {
                "label": run.label,
                "path": readable(run.path.parent),
                "color": color,
                "linestyle": linestyle,
                "dash": DASHES[linestyle],
                "diverged": index in diverged,
                "loads": make_heatmaps(run, sources),
            }
            for index, (run, (linestyle, color)) in enumerate(zip(runs, styles))
        ],
        "table": make_table(runs),
        "panels": panels,
        "traces": find_traces(runs, a.trace, a.layers, notes),
        "notes": notes,
        "axes": X_AXES,
        "smoothings": list(SMOOTHING),
        "x": a.x,
        "smooth": a.smooth,
        "zoom": len(runs) > 1 and not a.no_zoom,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder, or its log")
    add("--out", type=Path, default=Path("plot.png"), help="a .png, .svg, .pdf or .html; the other goes beside it")
    add("--x", choices=X_AXES, default="step", help="the x axis [step]")
    add("--smooth", choices=SMOOTHING, default="medium", help="how much to smooth the steps' curves [medium]")
    add("--no-zoom", action="store_true", help="show all of each curve, and not only where the runs differ")
    add("--trace", type=Path, action="append", default=[], metavar="FILE", help="a trace, besides the runs' own")
    add("--layers", type=int, nargs="+", metavar="N", help=f"the traces' MoE layers to show [{TRACE_LAYERS} of them]")
    a = parser.parse_args()
    if a.out.is_dir():
        parser.error(f"{a.out} is a folder; give --out a file, such as {a.out / 'plot.png'}")
    picture = a.out.with_suffix(".png") if a.out.suffix.lower() in ("", ".html") else a.out
    page = a.out.with_suffix(".html")
    try:
        report = make_report(a)
    except BadInput as error:
        sys.exit(str(error))
    for note in report["notes"]:
        print(note, file=sys.stderr)
    for path, write in ((picture, write_picture), (page, write_page)):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write(path, report)
        except ModuleNotFoundError:  # the picture needs no plotly, and may be all that was asked for
            print(f"{readable(path)} is not written, since {INSTALL}", file=sys.stderr)
            sys.exit(a.out == page)
        except (OSError, ValueError) as error:
            sys.exit(f"Cannot write {path}: {error}")
        print(readable(path))


if __name__ == "__main__":
    main()
