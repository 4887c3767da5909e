"""`DQN.auto` where a random policy is rewarded once in about 2,500 steps: MiniGrid's DoorKey-5x5.

pip install minigrid
python -m benchmarks.rare_rewards
"""

import gymnasium as gym

from benchmarks import runs
from sb3_ext import DQN, evaluate
from sb3_ext.study.cases import Case, Result, Study
from sb3_ext.study.zoo_cases import EVALUATION_SEED

ENV_ID = "MiniGrid-DoorKey-5x5-v0"
STEPS = 60_000
EPISODES = 100
SEEDS = range(713, 718)


def make_env() -> gym.Env:
    """Make the task with only the agent's view as its observation."""
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make(ENV_ID))


def train(seed: int) -> Result:
    """Train one model, and score its final greedy policy."""
    model = DQN.auto(make_env(), seed=seed).learn(STEPS)
    returns = evaluate(model, make_env(), EPISODES, seed=EVALUATION_SEED)
    return {"score": float(returns.mean()), "steps": STEPS}


def study() -> Study:
    """Return the one case, with its recorded runs."""
    by_grid = DQN.registration.auto_by_grid
    settings = {**DQN.registration.auto, **by_grid["board"], **by_grid["byte_board"]}
    return runs.study("rare_rewards", [Case(ENV_ID, "ext_dqn", "auto", SEEDS, settings, train)])


def table(study: Study) -> str:
    """Give each seed's score."""
    (case,) = study.cases
    scores = ", ".join(f"{score:.3f}" for score in study.scores(case))
    return runs.markdown([["Task", "Steps", "Each seed's score"], ["---", "---:", "---"], [ENV_ID, "60k", scores]])


if __name__ == "__main__":
    print(table(runs.train_missing(study(), __doc__)))
