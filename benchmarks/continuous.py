"""The zoo configs of `d4pg`.

    python -m benchmarks.continuous             # everything that results/continuous.jsonl still lacks
    python -m benchmarks.continuous Hopper      # names that contain one of these
    python -m benchmarks.continuous --jobs 0    # only the table

It needs the `zoo` extra and `gymnasium[box2d,mujoco]`.
"""

import numpy as np

from benchmarks import runs
from benchmarks.untuned import number
from sb3_ext.study import zoo_cases
from sb3_ext.study.cases import Study

SEEDS, LOCOMOTION_SEEDS = range(811, 816), range(831, 836)
EPISODES = 20
LOCOMOTION = ["Hopper-v5", "HalfCheetah-v5", "Walker2d-v5"]
TASKS = [*LOCOMOTION, "BipedalWalker-v3", "Pendulum-v1", "LunarLanderContinuous-v3", "InvertedPendulum-v5"]


def study() -> Study:
    seeds = {env: LOCOMOTION_SEEDS if env in LOCOMOTION else SEEDS for env in TASKS}
    cases = [zoo_cases.from_config(env, "d4pg", "zoo", seeds[env], {}, EPISODES) for env in TASKS]
    return runs.study("continuous", cases)


def table(study: Study) -> str:
    lines = [["Task", "Steps", "Minutes", "Median", "Seeds"], ["---", "---:", "---:", "---:", "---"]]
    for case in study.cases:
        if scores := study.scores(case):
            steps = f"{case.settings['hyperparams']['n_timesteps'] // 1000}k"
            minutes = np.median([result["cpu_seconds"] for result in study.finished(case).values()]) / 60
            each = "; ".join(map(number, sorted(scores)))
            lines.append([case.env, steps, f"{minutes:.1f}", f"**{number(np.median(scores))}**", each])
    return runs.markdown(lines)


if __name__ == "__main__":
    print(table(runs.train_missing(study(), __doc__)))
