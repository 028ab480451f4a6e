"""Measures how much of the all-to-all two CPU ranks hide, when a slow link joins them.

Each rank gets a network namespace and a host name of its own, so Open MPI takes them for two machines. The link is
slowed until the tokens would take a third of a step if nothing overlapped. This needs root, iproute2 and two cores:

    make train_moe && sudo python3 dev/bench/bench_overlap.py
"""

import argparse
import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from bench import SHAPES, Bench, arguments, shards, table

ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # they exist only inside the namespaces


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{shlex.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout


@contextlib.contextmanager
def two_hosts() -> Iterator[list[str]]:
    """Makes two network namespaces, joined by a link and to nothing else, and gives their names."""
    names = [f"train-moe-{os.getpid()}-{i}" for i in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            run("ip", "netns", "add", name)
            stack.callback(run, "ip", "netns", "delete", name)
        run("ip", "-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            run("ip", "-n", name, "address", "add", f"{address}/24", "dev", "wire")
            run("ip", "-n", name, "link", "set", "wire", "mtu", 9000, "up")
            run("ip", "-n", name, "link", "set", "lo", "up")
        yield names


def limit_link(hosts: list[str], bytes_per_s: float | None) -> None:
    rule = (
        ["tbf", "rate", f"{8 * bytes_per_s:.0f}bit", "burst", "128kb", "latency", "200ms"] if bytes_per_s else ["pfifo"]
    )
    for name in hosts:
        run("tc", "-n", name, "qdisc", "replace", "dev", "wire", "root", *rule)


def bytes_each_way(hosts: list[str]) -> float:
    [link] = json.loads(run("ip", "-n", hosts[0], "-json", "-statistics", "link", "show", "wire"))
    return float(link["stats64"]["tx"]["bytes"] + link["stats64"]["rx"]["bytes"]) / 2


@dataclass
class Job:
    program: Path
    flags: list[str]
    hosts: list[str]
    folder: Path

    def seconds(self) -> float:
        """Returns a step's time without ZeRO-1's collectives, which cross the link too, and overlap with nothing."""
        agent = self.folder / "agent"  # Open MPI calls this in place of ssh
        agent.write_text(f'#!/bin/sh\nshift\nexec ip netns exec {self.hosts[1]} unshare -u sh -c "hostname far; $*"\n')
        agent.chmod(0o755)
        mpirun = ["mpirun", "--allow-run-as-root", "--host", ",".join(ADDRESSES), "--bind-to", "none"]
        mpirun += ["--mca", "plm_rsh_agent", str(agent), "--mca", "pml", "ob1", "--mca", "btl", "self,tcp"]
        mpirun += ["-x", "OMP_NUM_THREADS=1"]
        out = tempfile.mkdtemp(dir=self.folder)
        printed = run(
            "ip", "netns", "exec", self.hosts[0], *mpirun, self.program, *self.flags, "--profile", "--out", out
        )
        if "2 on 2 machines" not in printed:
            sys.exit(f"The ranks were not on two hosts:\n{printed}")
        steps = [json.loads(line)["ms"] for line in Path(out, "log.jsonl").read_text().splitlines()]
        zero_1 = re.findall(r"(?m)^(?:reduce-scatter|all-gather) +([\d.]+)", printed)
        return float(sum(steps) / len(steps) - sum(map(float, zero_1))) / 1e3


def measure(job: Job, rounds: int) -> list[str]:
    plan = json.loads(run(job.program, *job.flags, "--gpus=2", "--dry-run"))
    zero_1_bytes = plan["exchanged_bytes_per_step"] - plan["all_to_all_bytes_per_step"]
    limit_link(job.hosts, None)
    before = bytes_each_way(job.hosts)
    exchange = job.seconds() / 2
    token_bytes = (bytes_each_way(job.hosts) - before) / plan["steps"] - zero_1_bytes
    fast: list[float] = []
    slow: list[float] = []
    for _ in range(rounds):
        for times, rate in ((slow, token_bytes / exchange), (fast, None)):
            limit_link(job.hosts, rate)
            times.append(job.seconds())
    hidden = sorted(1 - (s - f) / exchange for s, f in zip(slow, fast, strict=True))
    seconds = (f"{x:.2f}" for x in (exchange, median(fast), median(slow)))
    return [
        f"{token_bytes / exchange / 1e6:.0f}",
        *seconds,
        f"{median(hidden):.0%} ({hidden[0]:.0%} to {hidden[-1]:.0%})",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--program", type=Path, default=Path("train_moe"), help="a build with Open MPI")
    parser.add_argument("--models", nargs="+", choices=[name for name in SHAPES if name != "dense"], default=["coarse"])
    parser.add_argument("--rounds", type=int, default=3)
    a = parser.parse_args()
    if a.rounds < 1:
        parser.error("--rounds is at least 1")
    rows = []
    with tempfile.TemporaryDirectory() as name, two_hosts() as hosts:
        folder = Path(name)
        for model in a.models:
            shape = SHAPES[model]
            data = shards(Bench(folder, folder, a.rounds, toy=False), shape["vocab"], 10**6)
            flags = [*arguments(shape), f"--data={data}", f"--steps={20 if model == 'tiny' else 2}", "--ep=2"]
            flags += ["--device=cpu", "--eval-every=0", "--no-save", "--sample-tokens=0", "--peak-tflops=1"]
            rows.append([f"`{model}`", *measure(Job(a.program.resolve(), flags, hosts, folder), a.rounds)])
    print(
        table(
            ["Model", "Link, MB/s", "The tokens on it, s", "Step on a fast link, s", "On this one, s", "Hidden"], rows
        )
    )


if __name__ == "__main__":
    main()
