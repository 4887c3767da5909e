"""Rainbow on LunarLander, without each of its six parts in turn.

python -m benchmarks.ablation
"""

from benchmarks import runs
from sb3_ext.compare import plot, tables, zoo_cases
from sb3_ext.compare.study import Case, Study

ENV = "LunarLander-v3"
SEEDS = range(401, 406)
STEPS = 50_000
EPISODES = 20
CHANGES = {"double_q": False, "dueling": False, "noisy": False, "prioritized": False, "n_steps": 1}
HEAD = ("v_min", "v_max", "n_atoms")


def case(algo: str, variant: str, changes: dict) -> Case:
    return zoo_cases.from_config(ENV, algo, variant, SEEDS, {**changes, "n_timesteps": STEPS}, EPISODES)


def study() -> Study:
    whole = case("rainbow", "default", {})
    cases = [case("rainbow", f"{name}:{value}".lower(), {name: value}) for name, value in CHANGES.items()]
    # Without the distribution it is DQN, which keeps only its own loss and takes every other setting from Rainbow.
    shared = {name: value for name, value in whole.settings["hyperparams"].items() if name not in HEAD}
    scalar = case("ext_dqn", "as rainbow", {**shared, "noisy": True, "prioritized": True})
    return runs.study("ablation", [whole, *cases, scalar])


if __name__ == "__main__":
    print(tables.summary(finished := runs.train_missing(study(), __doc__)))
    plot.curves(finished).savefig(runs.IMAGES / "ablation.png")
