"""This is `moe_data shards`, under the path that release 0.1.0 documented."""

import argparse
import runpy
from pathlib import Path

moe_data = runpy.run_path(str(Path(__file__).resolve().parents[1] / "moe/data/moe_data.py"))
parser = argparse.ArgumentParser()
moe_data["add_shards_arguments"](parser)
moe_data["main"](parser)
