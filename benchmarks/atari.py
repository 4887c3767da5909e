"""Pong for 50,000 steps through the zoo's ``atari`` entries: the speed and memory of our DQN beside SB3's. No score.

    pip install ale-py opencv-python-headless
    python -m benchmarks.atari

Both entries would wait longer than that before their first update, so ``learning_starts`` is lowered. Nothing else
should be running.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from stable_baselines3.common.callbacks import BaseCallback

from benchmarks.runs import RESULTS

STEPS, LEARNING_STARTS = 50_000, 40_000


class Stopwatch(BaseCallback):
    """Prints the milliseconds per step before and after the updates begin."""

    def _on_training_start(self) -> None:
        self.start = time.perf_counter()

    def _on_step(self) -> bool:
        if self.num_timesteps == LEARNING_STARTS:
            self.warm = time.perf_counter()
        return True

    def _on_training_end(self) -> None:
        collecting = 1000 * (self.warm - self.start) / LEARNING_STARTS
        training = 1000 * (time.perf_counter() - self.warm) / (STEPS - LEARNING_STARTS)
        print(
            "TIMES",
            json.dumps({"ms_per_step_collecting": round(collecting, 2), "ms_per_step_training": round(training, 2)}),
        )


def measure(algorithm: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "sb3_ext", "train", "--algo", algorithm, "--env", "PongNoFrameskip-v4"]
        command += [
            "-n",
            str(STEPS),
            "-f",
            folder,
            "--seed",
            "0",
            "--eval-freq",
            "-1",
            "--verbose",
            "0",
            "--hyperparams",
        ]
        command += [f"learning_starts:{LEARNING_STARTS}", "buffer_size:100000", "callback:'benchmarks.atari.Stopwatch'"]
        process = subprocess.Popen(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True)
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{algorithm} failed:\n{output}")
    peak = usage.ru_maxrss // (2**20 if sys.platform == "darwin" else 2**10)
    return {**json.loads(output.partition("TIMES")[2].splitlines()[0]), "peak_mb": peak}


if __name__ == "__main__":
    text = json.dumps({algorithm: measure(algorithm) for algorithm in ("ext_dqn", "dqn")}, indent=1)
    (RESULTS / "atari.json").write_text(text + "\n")
    print(text)
