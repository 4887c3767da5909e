"""Rainbow with the settings of `auto` on LunarLander, without each of its six parts in turn.

python -m benchmarks.ablation
"""

from benchmarks import runs
from sb3_ext import Rainbow
from sb3_ext.study import plot, tables, zoo_cases
from sb3_ext.study.cases import Case, Study

ENV = "LunarLander-v3"
SEEDS = range(401, 406)
EPISODES = 20
WHOLE = {
    **Rainbow.registration.auto,
    "auto_scale": True,
    "n_timesteps": 50_000,
    "gamma": 0.99,
    "noisy": True,
    "prioritized": True,
}
WHOLE["priority_alpha"] = 0.6
CHANGES = {"noisy": False, "prioritized": False, "double_q": False, "dueling": False, "n_steps": 1}


def case(algo: str, variant: str, changes: dict) -> Case:
    return zoo_cases.from_config(ENV, algo, variant, SEEDS, {**WHOLE, **changes}, EPISODES)


def study() -> Study:
    cases = [case("rainbow", f"{name}:{value}".lower(), {name: value}) for name, value in CHANGES.items()]
    # Without the distribution it is DQN.
    return runs.study(
        "ablation", [case("rainbow", "auto", {}), *cases, case("ext_dqn", "as rainbow", {"huber_delta": None})]
    )


if __name__ == "__main__":
    print(tables.summary(finished := runs.train_missing(study(), __doc__)))
    plot.curves(finished).savefig(runs.IMAGES / "ablation.png")
