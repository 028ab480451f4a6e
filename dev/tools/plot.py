"""This is moe_plot, under the paths that it had before it was installed. It also reads logs for compare.py."""

import runpy
from pathlib import Path
from typing import Any

Records = list[dict[str, Any]]
moe_plot = runpy.run_path(str(Path(__file__).resolve().parents[2] / "moe/run/moe_plot.py"))


def read_log(run: Path) -> Records:
    return [record for _, record in moe_plot["json_lines"](run / "log.jsonl", "train that run again")]


def series(records: Records, x: str, y: str) -> tuple[list[float], list[float]]:
    found = [record for record in records if record.get(y) is not None]
    return [record[x] for record in found], [record[y] for record in found]


if __name__ == "__main__":
    moe_plot["main"]()
