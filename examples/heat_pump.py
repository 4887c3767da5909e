"""From a plant's own actions and measures to a policy in C: python -m examples.heat_pump

It scores today's PID controller, trains a policy, compares the two by cost and violations, and exports the policy.
It takes a few minutes, and needs the extras `study` and `c`.
"""

import math

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ext import SAC, evaluate_episodes, load, study

STEPS = 30_000
SEEDS = 4
MEASURES = ["cost", "violation", "start"]


class HeatPump(gym.Env):
    """A heat pump on a buffer tank, for three days in steps of ten minutes. Rewards are in euros.

    The pump is on or off, and has a load of 30% to 100%. Power has a changing price, a start costs 1.5, and a step
    outside 45 to 65 degrees is penalised with 5 or more.
    """

    # The tank, the demand for heat, the weather, the price, the hour's sine and cosine, and whether the pump runs.
    observation_space = spaces.Box(np.float32([0, 0, -30, -100, -1, -1, 0]), np.float32([100, 200, 40, 1000, 1, 1, 1]))
    action_space = spaces.Dict({"on": spaces.Discrete(2), "load": spaces.Box(30, 100, (1,), np.float32)})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.tank = self.np_random.uniform(50, 58)
        self.climate = self.np_random.uniform(0, 10)
        self.steps = 0
        self.is_on = False
        self.heat = 0.0
        self.demand_noise = 0.0
        self.price_noise = 0.0
        return self._observe(), {}

    def step(self, action):
        starts = bool(action["on"]) and not self.is_on
        self.is_on = bool(action["on"])
        load = self.is_on * float(action["load"][0]) / 100

        # Pay for the power. A hotter tank and a higher load make the pump less efficient.
        lift = max(self.tank + 5 - self.outside, 10)
        efficiency = max(1.2, 0.5 * (self.tank + 278) / lift * (1.15 - 0.3 * load))
        cost = 20 * load / efficiency * self.price / 1000 + 1.5 * starts

        # Move on by ten minutes.
        self.heat += 0.6 * (120 * load - self.heat)
        drawn = self.demand * min(max((self.tank - 25) / 15, 0), 1) + 0.15 * (self.tank - 15)
        self.tank = min(self.tank + (self.heat - drawn) / 84, 90.0)
        self.demand_noise = 0.9 * self.demand_noise + 4 * self.np_random.normal()
        self.price_noise = 0.95 * self.price_noise + 6 * self.np_random.normal()
        self.steps += 1

        beyond_limits = max(45 - self.tank, self.tank - 65, 0)
        penalty = 5 + beyond_limits if beyond_limits else 0
        info = {"cost": cost, "violation": beyond_limits > 0, "start": starts}
        return self._observe(), -cost - penalty, False, self.steps == 432, info

    def _observe(self):
        hour = self.steps / 6 % 24
        angle = hour * math.pi / 12

        def peak(at, width):
            return math.exp(-(((hour - at) / width) ** 2))

        self.outside = self.climate - 4 * math.cos((hour - 3) * math.pi / 12)
        self.demand = max(0.0, 45 - 1.5 * self.outside + 55 * peak(7, 1.5) + 45 * peak(19, 2) + self.demand_noise)
        self.price = 120 + 160 * peak(8, 2) + 220 * peak(18.5, 2.2) - 50 * peak(13, 2) + self.price_noise
        readings = [max(self.tank, 0), self.demand, self.outside, self.price]
        return np.float32([*readings, math.sin(angle), math.cos(angle), self.is_on])


class PID:
    """Holds the tank at a set point, and switches the pump off while even its lowest load would overheat the tank."""

    def __init__(self, set_point=49.0, proportional=12.0, integral=0.5, derivative=10.0):
        self.set_point = set_point
        self.gains = np.array([proportional, integral, derivative])

    def reset(self):
        """Forget the last episode. `evaluate` calls this, and gives each environment a controller of its own."""
        self.error_sum = 100.0  # Start at half load.
        self.last_error = None

    def __call__(self, observations):
        tank, *_, is_on = observations[0]
        error = self.set_point - tank
        change = 0.0 if self.last_error is None else error - self.last_error
        self.last_error = error
        self.error_sum = np.clip(self.error_sum + error, 60, 200)  # The limits keep the integral from winding up.
        load = self.gains @ [error, self.error_sum, change]
        switch_off_above = 62 if is_on else self.set_point
        return {"on": [int(tank < switch_off_above)], "load": [[np.clip(load, 30, 100)]]}


def main(steps=STEPS, seeds=SEEDS, jobs=None):
    # 1. Score what runs today, by the plant's own measures.
    today = evaluate_episodes(PID(), HeatPump(), seed=0, info_keys=MEASURES)
    print("PID:", {name: round(float(today[name].mean()), 1) for name in MEASURES})

    # 2. Train on several seeds, and compare. Run again, this goes on where it stopped.
    result = study.compare(
        {"SAC": SAC.auto},
        HeatPump,
        steps,
        seeds=seeds,
        jobs=jobs,
        rules={"PID": PID()},
        info_keys=MEASURES,
        n_evaluations=6,
        folder="heat_pump_study",
    )
    print(result)
    result.plot().savefig("heat_pump.png")

    # 3. Export the run with the best score.
    best = result.runs.query("name == 'SAC'").sort_values("score").iloc[-1]
    load(best["model"]).export_c("heat_pump.c")
    print("Wrote heat_pump.png, heat_pump.c and heat_pump.h")


if __name__ == "__main__":
    main()
