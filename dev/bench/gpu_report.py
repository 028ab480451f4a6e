"""Tests and times this machine's GPUs, and writes one Markdown file to send in. `make gpu-report` builds and runs it.

A part that fails or does not finish is named and makes the exit status 1, and the other parts go on. It needs only
Python; with PyTorch and transformers installed, it times them too. docs/gpu-report.md is its manual.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from report_parts import Report
from report_runner import WHOLE_SECONDS, OutOfTime, Runner, quoted
from report_sizes import FULL, TOY

Part = Callable[[Report], Iterator[str]]

# The most valuable parts come first, since a slow build or card takes its time from the last ones.
PARTS: dict[str, tuple[str, Part]] = {
    "ceilings": ("Ceilings", Report.ceilings),
    "steps": ("Default steps", Report.default_steps),
    "profiles": ("Profiles", Report.profiles),
    "batch": ("Five times the batch", Report.larger_batch),
    "choices": ("Choices of kernel", Report.choices),
    "attention": ("Attention", Report.attention),
    "experts": ("The experts' products", Report.expert_products),
    "tests": ("Tests", Report.tests),
    "exchange": ("The copy transport", Report.copy_transport),
    "peer": ("Eager transformers", lambda report: report.peer_steps("eager")),
    "pytorch": ("PyTorch's kernels", Report.pytorch_kernels),
    "gpus": ("Several GPUs", Report.several_gpus),
    "compiled": ("Compiled transformers", lambda report: report.peer_steps("compiled")),
}


def write_part(out: TextIO, report: Report, title: str, part: Part) -> str | None:
    """Returns the part's name for the summary, if it failed."""
    print(f"{title}...", flush=True)
    print(f"## {title}\n", file=out)
    start, failures = time.monotonic(), report.runner.failures
    failures.clear()
    with report.runner.going_on():
        for line in part(report):
            print(line, file=out)
    if failures:
        print("\n**Failed:**\n", *(quoted(str(failure)) for failure in failures), sep="\n", file=out)
    print(f"This part took {time.monotonic() - start:.0f} s.\n", file=out)
    if any(isinstance(failure, OutOfTime) for failure in failures):
        return f"{title} (unfinished)"
    return title if failures else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, default=Path(), help="the folder of train_moe and test_moe")
    parser.add_argument("--bench", type=Path, default=Path("build/bench_experts"))
    parser.add_argument("--python", default=sys.executable, help="the Python that has PyTorch and transformers")
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--seconds", type=float, default=WHOLE_SECONDS, help="for all parts together")
    parser.add_argument(
        "--started",
        type=float,
        metavar="EPOCH_SECONDS",
        help=f"when the build began; the report ends within {WHOLE_SECONDS} s of that",
    )
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS), help="run only these")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, for the simulator")
    a = parser.parse_args()

    start, runner = time.time(), Runner(a.seconds, a.started)
    asked = [part for name, part in PARTS.items() if name in a.parts]
    parts = [("Machine", Report.machine), *asked, ("Targets", Report.targets)]
    with tempfile.TemporaryDirectory() as folder, a.out.open("w", buffering=1) as out:
        report = Report(runner, TOY if a.toy else FULL, a.programs.resolve(), a.bench.resolve(), a.python, Path(folder))
        print("# train_moe's GPU report\n", file=out)
        failed = [name for title, part in parts if (name := write_part(out, report, title, part))]
        summary = f"These parts failed: {', '.join(failed)}." if failed else "No part failed."
        if others := [title for name, (title, _) in PARTS.items() if name not in a.parts]:
            summary += f" These were not asked for: {', '.join(others)}."
        build = "" if a.started is None else f", after {start - a.started:.0f} s of building"
        print(f"{summary} It took {time.time() - start:.0f} s{build}.", file=out)
    print(f"{summary} The report is {a.out}.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
