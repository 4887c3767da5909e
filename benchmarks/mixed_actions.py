"""`SAC.auto` and `PPO.auto` against a rule, where the action is a choice beside an amount.

python -m benchmarks.mixed_actions           # everything that results/mixed_actions.jsonl still lacks
python -m benchmarks.mixed_actions --jobs 0  # only the table
"""

from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from benchmarks import control, runs
from examples.heat_pump import HeatPump
from sb3_ext import PPO, SAC
from sb3_ext.study.cases import Case, Study

SEEDS = range(1301, 1306)
STEPS = {SAC: 30_000, PPO: 500_000}


def heat_pump_rule(observations):
    """Heat ahead of the two price peaks, and coast through them."""
    tank, demand, _, _, sine, cosine, is_on = observations.T
    hour = np.arctan2(sine, cosine) * 12 / np.pi % 24
    is_ahead_of_a_peak = ((hour > 1) & (hour < 6.3)) | ((hour > 11) & (hour < 16.5))
    wanted = np.where(is_ahead_of_a_peak, 61, 47.5)
    load = np.clip(demand / 1.2 + 5 + 9 * (wanted - tank), 30, 100)
    return {"on": np.where(is_on, tank < 63.5, tank < wanted), "load": load}


class Pumps(gym.Env):
    """Meet a drifting demand with one of three pumps, at a speed from 0 to 1. A larger pump has higher fixed costs.

    The choice changes what the amount means: the same speed gives each pump another flow. So a policy that changes the
    pump must change the speed at the same moment.
    """

    CAPACITIES = np.array([30.0, 60.0, 100.0])
    FIXED_COSTS = np.array([1.0, 2.0, 3.0])
    observation_space = spaces.Box(0, 100, (1,), np.float32)
    action_space = spaces.Dict({"pump": spaces.Discrete(3), "speed": spaces.Box(0, 1, (1,), np.float32)})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.demand = self.np_random.uniform(5, 95)
        self.steps = 0
        return np.float32([self.demand]), {}

    def step(self, action):
        flow = self.CAPACITIES[action["pump"]] * action["speed"][0]
        cost = self.FIXED_COSTS[action["pump"]] + ((flow - self.demand) / 5) ** 2
        self.demand = min(max(self.demand + 8 * self.np_random.normal(), 5), 95)
        self.steps += 1
        return np.float32([self.demand]), -float(cost), False, self.steps == 100, {}

    @classmethod
    def rule(cls, observations):
        """The best possible policy: the pump that costs least at its best speed."""
        speeds = np.minimum(observations / cls.CAPACITIES, 1)
        costs = cls.FIXED_COSTS + ((speeds * cls.CAPACITIES - observations) / 5) ** 2
        pump = costs.argmin(axis=1)
        return {"pump": pump, "speed": np.take_along_axis(speeds, pump[:, None], axis=1)}


RULES = {HeatPump: heat_pump_rule, Pumps: Pumps.rule}
SEEDS_BY_TASK = {HeatPump: SEEDS, Pumps: SEEDS[:1]}


def study() -> Study:
    cases = []
    for task, seeds in SEEDS_BY_TASK.items():
        for algorithm, steps in STEPS.items():
            settings = {**algorithm.registration.auto, "steps": steps}
            run = partial(control.train, algorithm, task, steps)
            cases.append(Case(task.__name__, algorithm.registration.zoo_id, "auto", seeds, settings, run))
    return runs.study("mixed_actions", cases)


def table(study: Study) -> str:
    names = [f"`{algorithm.__name__}.auto`, {steps // 1000}k steps" for algorithm, steps in STEPS.items()]
    lines = [["Task", "Rule's cost", *names], ["---", *["---:"] * 3]]
    for task, rule in RULES.items():
        rule_cost = -control.score(rule, task)
        cells = [control.cell(study, case, rule_cost) for case in study.cases if case.env == task.__name__]
        lines.append([task.__name__, f"{rule_cost:,.0f}", *cells])
    return runs.markdown(lines)


if __name__ == "__main__":
    print(table(runs.train_missing(study(), __doc__)))
