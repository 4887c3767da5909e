"""Microseconds per environment step of a whole ``learn()``: beside SB3 and, if installed, rl-tools.

    python -m benchmarks.speed            # every case; writes results/speed.json and docs/images/speed.png
    python -m benchmarks.speed dqn ddpg   # some cases
    python -m benchmarks.speed dqn --beside ../old  # also the package in another checkout; nothing is written

Each library has a process of its own, and one thread. Nothing else should be running.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks import speed_cases
from benchmarks.speed_cases import CASES

ROOT = Path(__file__).parents[1]
RESULTS, CHART = ROOT / "benchmarks" / "results" / "speed.json", ROOT / "docs" / "images" / "speed.png"
ROUNDS = 21
PPO_ROUNDS = 7  # Each is a whole rollout, which takes SB3 seconds.


def compare(name: str, beside: Path | None = None) -> dict:
    """The libraries take short turns, and ratios are taken within a round, since a shared machine's speed drifts."""
    case, servers = CASES[name], {}

    def ask(library: str, request: str) -> float:
        print(request, file=servers[library].stdin, flush=True)
        return next(float(line.split()[1]) for line in servers[library].stdout if line.startswith("answer"))

    def start(library: str) -> subprocess.Popen:
        variables = {"PYTHONPATH": str(beside if library == "other" else ROOT), "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-W", "ignore", speed_cases.__file__, name, library]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, env=os.environ | variables, **pipes)

    for library in ("ours", *case.rivals, *["other"] * bool(beside)):
        if library != "rltools" or importlib.util.find_spec("rltools"):
            servers[library] = start(library)
    for library in servers:
        ask(library, "time")  # Answered once it has warmed up.
    n_rounds = PPO_ROUNDS if case.algorithm.endswith("PPO") else ROUNDS
    rounds = [{library: ask(library, "time") for library in servers} for _ in range(n_rounds)]
    results = {
        library: {
            "us_per_step": round(statistics.median(times[library] for times in rounds), 2),
            "ratio": round(statistics.median(times[library] / times["ours"] for times in rounds), 3),
            "peak_mb": round(ask(library, "memory")),
        }
        for library in servers
    }
    if case.kind != "predict":
        results["ours"]["limit_us"] = round(ask("ours", "limit"), 2)
    for server in servers.values():
        server.communicate()
    return results


def table(results: dict) -> str:
    def time(value: float | None) -> str:
        return "" if value is None else f"{value:,.{int(value < 20)}f}"

    def rival(run: dict | None) -> str:
        return "" if run is None else f"{time(run['us_per_step'])} ({run['ratio']:.1f}x)"

    lines = [["Case", "sb3_ext", "Limit", "SB3", "Peak MB: ours, SB3"], ["---", *["---:"] * 4]]
    for name, runs in results.items():
        times = [time(runs["ours"].get(key)) for key in ("us_per_step", "limit_us")]
        memory = ", ".join(str(runs[each]["peak_mb"]) if each in runs else "-" for each in ("ours", "sb3"))
        lines.append([CASES[name].title, *times, rival(runs.get("sb3")), memory])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(results: dict) -> None:
    import matplotlib.pyplot as plt

    ratios = {
        CASES[name].title.replace("`", ""): runs["sb3"]["ratio"] for name, runs in results.items() if "sb3" in runs
    }
    figure, axes = plt.subplots(figsize=(7.5, 6), layout="constrained")
    axes.bar_label(axes.barh(list(ratios), list(ratios.values())), fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set_xlabel("Times as fast as SB3 or sb3-contrib, on one thread")
    figure.savefig(CHART, dpi=100)


def keep_to_one_core() -> None:
    """Run this process and its children on the same core, since a shared machine's cores differ in speed."""
    if hasattr(os, "sched_setaffinity"):  # Only Linux has it.
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--beside", type=Path, help="another checkout")
    args = parser.parse_args()
    keep_to_one_core()
    if args.beside:
        for name in args.cases:
            print(name, compare(name, args.beside.resolve()), flush=True)
        return
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name in args.cases:
        results[name] = compare(name)
        print(name, results[name], flush=True)
        results = {name: results[name] for name in CASES if name in results}
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    print(table(results))
    chart(results)


if __name__ == "__main__":
    main()
