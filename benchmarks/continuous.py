"""The zoo configs of `d4pg`, and SB3's TD3 and SAC for the same minutes.

    python -m benchmarks.continuous             # everything that results/continuous.jsonl still lacks
    python -m benchmarks.continuous Hopper sac  # names that contain one of these
    python -m benchmarks.continuous --jobs 0    # only the tables and the plot

It needs the `zoo` extra and `gymnasium[box2d,mujoco]`.
"""

from benchmarks import runs
from sb3_ext.compare import zoo_cases
from sb3_ext.compare.study import Study

SEEDS = range(801, 806)
EPISODES = 20
LOCOMOTION = ["Hopper-v5", "HalfCheetah-v5", "Walker2d-v5"]


def study() -> Study:
    return runs.study(
        "continuous", [zoo_cases.from_config(env, "d4pg", "zoo", SEEDS, {}, EPISODES) for env in LOCOMOTION]
    )


if __name__ == "__main__":
    runs.train_missing(study(), __doc__)
