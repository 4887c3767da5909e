"""Microseconds per environment step of a whole ``learn()``: sb3_ext beside SB3 and, when installed, SBX.

    python benchmarks/speed.py            # every case; writes results/speed.json and docs/images/speed.png
    python benchmarks/speed.py dqn ddpg   # some cases
    python benchmarks/speed.py --against ../older   # only this checkout beside another; writes nothing

Each library has a process of its own, and is timed on one torch thread and on two. Nothing else should be running.
"""

import argparse
import importlib.util
import json
import os
import platform
import resource
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

RESULTS = Path(__file__).parent / "results" / "speed.json"
CHART = Path(__file__).parents[1] / "docs" / "images" / "speed.png"
# After a warm-up, a figure is the median of this many calls to `learn`.
ROUNDS = 5

ACROBOT = {
    "learning_rate": 6.3e-4,
    "batch_size": 128,
    "buffer_size": 50_000,
    "learning_starts": 0,
    "target_update_interval": 250,
    "train_freq": 4,
    "gradient_steps": -1,
    "exploration_fraction": 0.12,
    "exploration_final_eps": 0.1,
    "policy_kwargs": {"net_arch": [256, 256]},
}
EXTRAS = {"double_q": True, "dueling": "avg", "prioritized": True, "n_steps": 3}


@dataclass
class Case:
    title: str
    algorithm: str
    env: str
    steps: int
    baseline: str
    shared: dict = field(default_factory=dict)
    ours: dict = field(default_factory=dict)
    sbx: bool = False
    fill: bool = False
    # Untimed steps first. With Adam, speed changes until about a thousand updates have passed.
    warm_up: int = 4000


CASES = {
    "dqn": Case("DQN CartPole, defaults", "DQN", "CartPole-v1", 1200, "sb3", sbx=True),
    "acrobot": Case("DQN Acrobot, zoo config", "DQN", "Acrobot-v1", 160, "sb3", ACROBOT, sbx=True, warm_up=1000),
    "qrdqn": Case(
        "QR-DQN Acrobot, 170 quantiles",
        "QRDQN",
        "Acrobot-v1",
        12,
        "sb3",
        {**ACROBOT, "policy_kwargs": {"net_arch": [256, 256], "n_quantiles": 170}},
        warm_up=100,
    ),
    "ddpg": Case("DDPG Pendulum, defaults", "DDPG", "Pendulum-v1", 50, "sb3", sbx=True, warm_up=1000),
    "c51": Case("C51 CartPole, defaults", "C51", "CartPole-v1", 600, "torch", {"v_min": 0, "v_max": 100}),
    "naf": Case("NAF Pendulum, defaults", "NAF", "Pendulum-v1", 300, "torch", warm_up=1000),
    "extras": Case("DQN with four extras, 10^6 stored", "DQN", "CartPole-v1", 1200, "sb3", ours=EXTRAS, fill=True),
    "extras-10x": Case(
        "DQN with four extras, 10^7 stored",
        "DQN",
        "CartPole-v1",
        1200,
        "sb3",
        {"buffer_size": 10**7},
        EXTRAS,
        fill=True,
    ),
}


def build(case: Case, library: str):
    if library in ("fused", "torch"):
        import sb3_ext

        return getattr(sb3_ext, case.algorithm)(
            "MlpPolicy", case.env, seed=0, backend=library, **case.shared, **case.ours
        )
    module = "sbx" if library == "sbx" else "sb3_contrib" if case.algorithm == "QRDQN" else "stable_baselines3"
    settings = dict(case.shared)
    if library == "sbx":  # Its default widths are not SB3's.
        settings.setdefault("policy_kwargs", {"net_arch": [400, 300] if case.algorithm == "DDPG" else [64, 64]})
    return getattr(importlib.import_module(module), case.algorithm)("MlpPolicy", case.env, seed=0, **settings)


def fill(buffer) -> None:
    """Repeat the stored rows until the buffer is full, so that sampling misses the cache as in a long run."""
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        array = getattr(buffer, name)
        for start in range(buffer.pos, len(array), buffer.pos):
            array[start : start + buffer.pos] = array[: min(buffer.pos, len(array) - start)]
    buffer.full = True
    if getattr(buffer, "prioritized", False):
        buffer._priorities.add(0, buffer.buffer_size)


def unavoidable_share(model, steps: int) -> float:
    """The share of time that ``steps`` spend in the environment and in matrix products, which no backend can save."""
    from sb3_ext.fused import matmul, mlp

    spent = 0.0

    def timed(function):
        def call(*arguments):
            nonlocal spent
            start = time.perf_counter()
            result = function(*arguments)
            spent += time.perf_counter() - start
            return result

        return call

    product = matmul.product
    mlp.product = matmul.product = lambda *arrays: timed(product(*arrays))
    model._parts.backend.learner = None  # Rebuilds the passes, now with timed products.
    model.env.step = timed(model.env.step)
    start = time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return spent / (time.perf_counter() - start)


def serve(case: Case, library: str) -> None:
    """Answer each request on standard input with one number."""
    import torch as th

    th.set_num_threads(1)
    model = build(case, library)
    model.learn(model.learning_starts + case.warm_up)
    if case.fill:
        fill(model.replay_buffer)
    steps = case.steps * (3 if library == "fused" else 1)
    for request, *threads in map(str.split, sys.stdin):
        if request == "memory":
            print(
                resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10),
                flush=True,
            )
            continue
        th.set_num_threads(int(threads[0]))
        if request == "floor":
            print(unavoidable_share(model, steps), flush=True)
            continue
        model.learn(4, reset_num_timesteps=False)
        start = time.perf_counter()
        model.learn(steps, reset_num_timesteps=False)
        print(1e6 * (time.perf_counter() - start) / steps, flush=True)


def compare(name: str, libraries: list[str], other_checkout: Path | None = None) -> dict:
    """The libraries take turns, so that a machine whose speed drifts slows all alike."""
    command = [sys.executable, __file__, name, "--serve"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    servers = {library: subprocess.Popen([*command, library], **pipes) for library in libraries}
    if other_checkout:
        variables = {**os.environ, "PYTHONPATH": str(other_checkout)}
        servers["other"] = subprocess.Popen([*command, "fused"], env=variables, **pipes)
        libraries = list(servers)

    def ask(library: str, request: str) -> float:
        print(request, file=servers[library].stdin, flush=True)
        return float(servers[library].stdout.readline())

    for library in libraries:
        ask(library, "memory")  # Answered once it has warmed up.
    turns = [(library, threads) for library in libraries for threads in ((2,) if library == "sbx" else (1, 2))]
    rounds = [{turn: ask(turn[0], f"time {turn[1]}") for turn in turns} for _ in range(ROUNDS)]
    medians = {turn: statistics.median(times[turn] for times in rounds) for turn in turns}
    results = {}
    for library in libraries:
        best = min((turn for turn in turns if turn[0] == library), key=medians.get)
        results[library] = {
            "us_per_step": round(medians[best], 1),
            "threads": best[1],
            "peak_mb": round(ask(library, "memory")),
        }
    results["fused"]["floor_share"] = round(ask("fused", f"floor {results['fused']['threads']}"), 2)
    for server in servers.values():
        server.communicate()
    return results


def table(results: dict) -> str:
    lines = [
        "| Case | sb3_ext | Baseline | Speed-up | SBX | Environment and products | Peak MB, ours / baseline |",
        "|---|---:|---:|---:|---:|---:|---:|",
    ]
    for name, runs in results.items():
        case, ours = CASES[name], runs["fused"]
        baseline, time_taken = runs[case.baseline], ours["us_per_step"]
        sbx = (
            f"{runs['sbx']['us_per_step']:,.0f} ({runs['sbx']['us_per_step'] / time_taken:.1f}x)"
            if "sbx" in runs
            else ""
        )
        lines.append(
            f"| {case.title} | {time_taken:,.0f} | {baseline['us_per_step']:,.0f} "
            f"({'SB3' if case.baseline == 'sb3' else 'torch path'}) | {baseline['us_per_step'] / time_taken:.1f}x | "
            f"{sbx} | {ours['floor_share']:.0%} | {ours['peak_mb']} / {baseline['peak_mb']} |"
        )
    return "\n".join(lines)


def chart(results: dict) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(7.5, 3.6), layout="constrained")
    for baseline, label in (("sb3", "over SB3 or sb3-contrib"), ("torch", "over our torch path")):
        rows = [(row, runs) for row, (name, runs) in enumerate(results.items()) if CASES[name].baseline == baseline]
        ratios = [runs[baseline]["us_per_step"] / runs["fused"]["us_per_step"] for _, runs in rows]
        axes.bar_label(axes.barh([row for row, _ in rows], ratios, label=label), fmt="%.1fx", padding=3)
    axes.set_yticks(range(len(results)), [CASES[name].title for name in results])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set_xlabel("Speed-up of a whole learn()")
    axes.legend(loc="lower right")
    CHART.parent.mkdir(exist_ok=True)
    figure.savefig(CHART, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--serve", choices=["fused", "torch", "sb3", "sbx"], help=argparse.SUPPRESS)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="time another checkout beside this one")
    arguments = parser.parse_args()
    if arguments.serve:
        serve(CASES[arguments.cases[0]], arguments.serve)
        return
    if arguments.against:
        if not (arguments.against / "sb3_ext").is_dir():
            parser.error(f"{arguments.against} is no checkout of sb3_ext")
        for name in arguments.cases:
            print(name, compare(name, ["fused"], arguments.against), flush=True)
        return
    results = json.loads(RESULTS.read_text())["cases"] if RESULTS.exists() else {}
    for name in arguments.cases:
        case = CASES[name]
        libraries = ["fused", case.baseline, *(["sbx"] if case.sbx and importlib.util.find_spec("sbx") else [])]
        results[name] = compare(name, libraries)
        print(name, results[name], flush=True)
        results = {name: results[name] for name in CASES if name in results}
        RESULTS.write_text(json.dumps({"python": platform.python_version(), "cases": results}, indent=1) + "\n")
    print(table(results))
    chart(results)


if __name__ == "__main__":
    main()
