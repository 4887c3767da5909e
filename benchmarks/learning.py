"""The final scores of the configs in ``zoo_configs/``, and of stock SB3 on the zoo's own.

    python -m benchmarks.learning                  # everything that results/learning.jsonl still lacks
    python -m benchmarks.learning CartPole naf     # names that contain one of these
    python -m benchmarks.learning --jobs 0         # only the table and the curves

It needs the `zoo` extra and `gymnasium[box2d,mujoco]`.
A score is the mean of 50 deterministic episodes of the final model.
"""

from benchmarks import runs
from sb3_ext.study import plot, tables, zoo_cases
from sb3_ext.study.cases import Study

SEEDS = range(201, 206)
EPISODES = 50
DISCRETE = ["ext_dqn", "c51", "ext_qrdqn", "rainbow"]
CONTINUOUS = ["naf", "ext_ddpg"]
# `dqn` and `ddpg` are stock SB3.
IDS = {
    "CartPole-v1": [*DISCRETE, "iqn", "ext_a2c", "dqn"],
    "Acrobot-v1": DISCRETE,
    "MountainCar-v0": DISCRETE,
    "LunarLander-v3": [*DISCRETE, "dqn"],
    "Pendulum-v1": [*CONTINUOUS, "ddpg"],
    "MountainCarContinuous-v0": CONTINUOUS,
    "LunarLanderContinuous-v3": CONTINUOUS,
    "InvertedPendulum-v5": CONTINUOUS,
    "Reacher-v5": CONTINUOUS,
}
# SEEDS had a say in the settings of these, so they run on others as well, or only on others.
RETUNED = {
    ("Acrobot-v1", "ext_qrdqn"): range(201, 211),
    ("MountainCarContinuous-v0", "ext_ddpg"): range(201, 211),
    ("CartPole-v1", "ext_dqn"): range(501, 521),
    ("LunarLander-v3", "rainbow"): range(521, 527),
}


def study() -> Study:
    seeds = {(env, algo): SEEDS for env, algos in IDS.items() for algo in algos} | RETUNED
    cases = [zoo_cases.from_config(*name, "default", seeds[name], {}, EPISODES) for name in seeds]
    return runs.study("learning", cases)


def table(study: Study) -> str:
    lines = [
        "| Environment | Id | Steps | Seeds | IQM | 95% interval | Worst seed |",
        "|---|---|---:|---:|---:|---:|---:|",
    ]
    for case in study.cases:
        scores, steps = study.scores(case), case.settings["hyperparams"]["n_timesteps"]
        cells = [case.env, f"`{case.algo}`", f"{steps // 1000}k", str(len(scores)), *tables.figures(scores)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table(finished := runs.train_missing(study(), __doc__)))
    plot.curves(finished).savefig(runs.IMAGES / "learning.png", dpi=90)
