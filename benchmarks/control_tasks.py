"""Twelve control tasks in their own units, each with the rule that an engineer would use.

    python -m benchmarks.control_tasks        # search for every rule's constants again
    python -m benchmarks.control_tasks Oven   # or for those of some tasks

Every reward is a cost with a minus sign. The tasks in `HELD_OUT` must have no say in any setting of the package.
"""

import math
import sys
from collections.abc import Sequence

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


def peak(hour: float, at: float, width: float) -> float:
    """A bump of height 1 around the hour ``at``."""
    return math.exp(-(((hour - at) / width) ** 2))


def tariff(hour: float) -> float:
    """The usual price of a megawatt hour: dear in the morning and the evening, and cheap at noon."""
    return 120 + 160 * peak(hour, 8, 2) + 220 * peak(hour, 18.5, 2.2) - 50 * peak(hour, 13, 2)


def hour_of(sine: float, cosine: float) -> float:
    """Read the hour back from the two entries that ``ControlTask.clock`` gives."""
    return math.atan2(sine, cosine) * 12 / math.pi % 24


def amount(low: float, high: float) -> spaces.Box:
    return spaces.Box(low, high, (1,), np.float32)


class ControlTask(gym.Env):
    """A plant that is computed in plain floats, with a rule whose constants come from ``search``."""

    steps: int  # In an episode.
    steps_per_hour = 1
    bounds: tuple[tuple[float, float], ...]  # Of the search, for each of the rule's constants.
    constants: tuple[float, ...]

    def __init__(self) -> None:
        size = len(self.reset(seed=0)[0])
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float32)

    def start(self) -> None:
        """Draw the first state."""
        raise NotImplementedError

    def observe(self) -> Sequence[float]:
        raise NotImplementedError

    def advance(self, action: float) -> float:
        """Take one step, and return its cost."""
        raise NotImplementedError

    @staticmethod
    def rule(observation: Sequence[float], constants: Sequence[float]) -> float:
        """Choose an action from what a model would see. It is clipped to the action space, and rounded if need be."""
        raise NotImplementedError

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.has_tripped = False
        self.start()
        return np.array(self.observe(), np.float32), {}

    def step(self, action):
        cost = self.advance(np.asarray(action).item())
        self.time += 1
        return np.array(self.observe(), np.float32), -cost, self.has_tripped, self.time == self.steps, {}

    def noise(self, deviation: float) -> float:
        return deviation * self.np_random.standard_normal()

    def hour(self) -> float:
        return self.time / self.steps_per_hour % 24

    def clock(self) -> tuple[float, float]:
        angle = self.hour() * math.pi / 12
        return math.sin(angle), math.cos(angle)

    def rule_cost(self, episodes: int, seed: int, constants: Sequence[float] | None = None) -> float:
        """The rule's mean cost, in the episodes that ``sb3_ext.evaluate`` plays with this seed."""
        space = self.action_space
        is_discrete = isinstance(space, spaces.Discrete)
        low, high = (0, int(space.n) - 1) if is_discrete else (space.low.item(), space.high.item())
        total = 0.0
        for episode in range(episodes):
            self.reset(seed=None if episode else seed)
            while self.time < self.steps and not self.has_tripped:
                action = clip(self.rule(self.observe(), constants or self.constants), low, high)
                total += self.advance(round(action) if is_discrete else action)
                self.time += 1
        return total / episodes


# ---- The tasks that settings may be tuned on


class Tank(ControlTask):
    """Keep a level at 50 with a valve of 0 to 10, against an outflow that drifts. A step costs the squared error."""

    action_space = amount(0, 10)
    steps = 100
    bounds = ((0, 2), (0, 2))
    constants = (1.023, 1.005)

    def start(self):
        self.level = self.np_random.uniform(47, 53)
        self.outflow = self.np_random.uniform(4, 6)

    def observe(self):
        return self.level, self.outflow

    def advance(self, action):
        self.level = clip(self.level + action - self.outflow + self.noise(0.2), 0, 100)
        self.outflow = 5 + 0.9 * (self.outflow - 5) + self.noise(0.3)
        return (self.level - 50) ** 2

    @staticmethod
    def rule(observation, constants):
        """Proportional control with feedforward, which is the best possible policy here."""
        level, outflow = observation
        gain, feedforward = constants
        return 5 + feedforward * (outflow - 5) + gain * (50 - level)


class Mixer(ControlTask):
    """Mix water to 40 degrees as the supply drifts. The pipe has a dead time of three steps. Errors are squared."""

    action_space = amount(0, 100)
    steps = 200
    bounds = ((0, 4), (0, 1))
    constants = (1.347, 0.397)

    def start(self):
        self.drift = self.noise(2)
        self.pipe = [50.0] * 4  # The valve's latest positions. The first has just arrived.
        self.temperature = 40 + self.drift
        self.previous = self.temperature

    def observe(self):
        return self.temperature, self.previous, *self.pipe

    def advance(self, action):
        self.pipe = [*self.pipe[1:], action]
        arriving = 15 + 0.5 * self.pipe[0] + self.drift
        self.previous = self.temperature
        self.temperature += 0.5 * (arriving - self.temperature)
        self.drift = 0.98 * self.drift + self.noise(0.4)
        return (self.temperature - 40) ** 2

    @staticmethod
    def rule(observation, constants):
        """A PI controller in velocity form."""
        temperature, previous, *_, valve = observation
        proportional, integral = constants
        return valve + proportional * (previous - temperature) + integral * (40 - temperature)


class PeakShaver(ControlTask):
    """A factory's battery of 600 kWh, for two weeks in hours. Prices change, and drawing over 330 kW is penalised."""

    action_space = amount(-150, 150)
    steps = 336
    bounds = ((60, 200), (120, 350), (20, 150), (0, 400), (280, 340))
    constants = (166.789, 210.955, 127.565, 0.021, 329.95)

    def start(self):
        self.charge = self.np_random.uniform(100, 300)
        self.load_noise = 0.0
        self.price_noise = 0.0

    def load(self):
        return 150 + 170 * peak(self.hour(), 10, 3) + 190 * peak(self.hour(), 17, 2) + self.load_noise

    def price(self):
        return tariff(self.hour()) + self.price_noise

    def observe(self):
        return self.charge, self.load(), self.price(), *self.clock()

    def advance(self, action):
        power = clip(action, -self.charge, 600 - self.charge)
        drawn = self.load() + power * (1.05 if power > 0 else 0.95)
        cost = self.price() * max(drawn, 0) / 1000 + 5 * max(drawn - 330, 0)
        self.charge += power
        self.load_noise = 0.8 * self.load_noise + self.noise(10)
        self.price_noise = 0.9 * self.price_noise + self.noise(10)
        return cost

    @staticmethod
    def rule(observation, constants):
        """Buy low, use the charge above a reserve when power is dear, and always stay under a cap."""
        charge, load, price, *_ = observation
        buy_below, use_above, power, reserve, cap = constants
        wanted = 0.0
        if price < buy_below:
            wanted = power
        elif price > use_above:
            wanted = -clip(charge - reserve, 0, 150)
        room = cap - load
        return min(wanted, room / (1.05 if room > 0 else 0.95))


class HeatPump(ControlTask):
    """A heat pump on a buffer tank, for three days in steps of ten minutes: off, or one of eight loads.

    Power has a changing price. A start costs 1.5 euros, and a step outside 45 to 65 degrees 5 or more.
    """

    action_space = spaces.Discrete(9)
    steps = 432
    steps_per_hour = 6
    bounds = ((52, 65), (45, 52), (58, 65), (0, 15), (-20, 30), (0, 4), (5, 8), (9, 14), (15, 18))
    constants = (58.169, 46.738, 61.549, 14.489, -18.418, 1.536, 5.536, 12.195, 16.179)

    def start(self):
        self.tank = self.np_random.uniform(50, 58)
        self.climate = self.np_random.uniform(0, 10)
        self.is_on = False
        self.heat = 0.0
        self.demand_noise = 0.0
        self.price_noise = 0.0

    def conditions(self):
        """The demand for heat, the temperature outside, and the price."""
        hour = self.hour()
        outside = self.climate - 4 * math.cos((hour - 3) * math.pi / 12)
        demand = 45 - 1.5 * outside + 55 * peak(hour, 7, 1.5) + 45 * peak(hour, 19, 2) + self.demand_noise
        return max(demand, 0), outside, tariff(hour) + self.price_noise

    def observe(self):
        return self.tank, *self.conditions(), *self.clock(), self.is_on

    def advance(self, action):
        demand, outside, price = self.conditions()
        load = 0.2 + 0.1 * action if action else 0.0
        starts = action > 0 and not self.is_on
        self.is_on = action > 0
        self.heat += 0.6 * (120 * load - self.heat)
        efficiency = max(1.2, 0.5 * (self.tank + 278) / max(self.tank + 5 - outside, 10) * (1.15 - 0.3 * load))
        drawn = demand * clip((self.tank - 25) / 15, 0, 1) + 0.15 * (self.tank - 15)
        self.tank = min(self.tank + (self.heat - drawn) / 84, 90)
        self.demand_noise = 0.9 * self.demand_noise + self.noise(4)
        self.price_noise = 0.95 * self.price_noise + self.noise(6)
        beyond = max(45 - self.tank, self.tank - 65, 0)
        return 20 * load / efficiency * price / 1000 + 1.5 * starts + (beyond > 0) * (5 + beyond)

    @staticmethod
    def rule(observation, constants):
        """Heat ahead of the two price peaks, and coast through them."""
        tank, demand, _, _, sine, cosine, is_on = observation
        high, low, stop_at, gain, offset, night, morning, noon, evening = constants
        hour = hour_of(sine, cosine)
        wanted = high if night < hour < morning or noon < hour < evening else low
        if tank >= (stop_at if is_on else wanted):
            return 0
        percent = demand / 1.2 + offset + gain * (wanted - tank)
        return max(percent / 10 - 2, 1)


class Warehouse(ControlTask):
    """Order 0 to 6 pallets of ten units, which take three days. Stock, orders and above all a backlog cost money."""

    action_space = spaces.Discrete(7)
    steps = 250
    bounds = ((40, 140), (60, 180))
    constants = (86.649, 129.439)

    def start(self):
        self.stock = self.np_random.uniform(20, 60)
        self.on_order = [20.0] * 3

    def observe(self):
        return self.stock, *self.on_order

    def advance(self, action):
        self.on_order.append(10.0 * action)
        demand = self.np_random.gamma(9, 20 / 9)
        self.stock = clip(self.stock + self.on_order.pop(0) - demand, -500, 1000)
        return 25 * (action > 0) + 0.5 * max(self.stock, 0) + 8 * max(-self.stock, 0)

    @staticmethod
    def rule(observation, constants):
        """An (s, S) policy on the stock plus what is on order."""
        reorder_at, up_to = constants
        position = sum(observation)
        return (up_to - position) / 10 if position <= reorder_at else 0


class Servo(ControlTask):
    """Hold a mass in place against gusts, with five levels of force. The squared error and squared force cost."""

    action_space = spaces.Discrete(5)
    steps = 200
    bounds = ((0, 8), (0, 8))
    constants = (4.247, 2.167)

    def start(self):
        self.position = self.np_random.uniform(-1, 1)
        self.speed = 0.0

    def observe(self):
        return self.position, self.speed

    def advance(self, action):
        force = action - 2
        self.speed = 0.98 * self.speed + 0.2 * force + self.noise(0.1)
        self.position = clip(self.position + 0.2 * self.speed, -50, 50)
        return self.position**2 + 0.05 * force**2

    @staticmethod
    def rule(observation, constants):
        """A PD controller, which is nearly the best possible policy here."""
        position, speed = observation
        proportional, derivative = constants
        return 2 - proportional * position - derivative * speed


# ---- The tasks that are held out


class Cruise(ControlTask):
    """Follow a car at 30 metres, in half seconds, with an engine that lags. The squared error and effort cost."""

    action_space = amount(-3, 3)
    steps = 300
    bounds = ((0, 4), (0, 5), (0, 3))
    constants = (2.332, 2.448, 0.997)

    def start(self):
        self.gap = self.np_random.uniform(27, 33)
        self.opening = 0.0  # How fast the gap grows.
        self.acceleration = 0.0
        self.leader = 0.0  # Its acceleration, which is not observed.

    def observe(self):
        return self.gap, self.opening, self.acceleration

    def advance(self, action):
        self.acceleration += 0.5 * (action - self.acceleration)
        self.leader = 0.8 * self.leader + self.noise(0.3)
        self.opening = clip(self.opening + 0.5 * (self.leader - self.acceleration), -15, 15)
        self.gap = clip(self.gap + 0.5 * self.opening, 0, 150)
        return (self.gap - 30) ** 2 + action**2

    @staticmethod
    def rule(observation, constants):
        """Linear state feedback, which is nearly the best possible policy here."""
        gap, opening, acceleration = observation
        on_gap, on_opening, on_acceleration = constants
        return on_gap * (gap - 30) + on_opening * opening - on_acceleration * acceleration


class Oven(ControlTask):
    """Follow a recipe's steps in temperature. The heater lags, after a dead time of two steps. Errors are squared."""

    action_space = amount(0, 100)
    steps = 300
    bounds = ((0, 30), (0, 60), (0.2, 0.5), (0, 2), (0, 2))
    constants = (15.671, 21.244, 0.333, 1.418, 1.22)

    def start(self):
        self.wanted = self.np_random.uniform(160, 200)
        self.temperature = self.wanted + self.noise(3)
        self.previous = self.temperature
        self.heat = (self.wanted - 20) / 3
        self.delayed = [self.heat] * 2

    def observe(self):
        return self.wanted - self.temperature, self.temperature - self.previous, self.wanted, *self.delayed

    def advance(self, action):
        self.delayed.append(action)
        self.heat += 0.3 * (self.delayed.pop(0) - self.heat)
        self.previous = self.temperature
        self.temperature += 0.04 * (20 + 3 * self.heat - self.temperature) + self.noise(0.3)
        cost = (self.temperature - self.wanted) ** 2
        if self.np_random.random() < 0.02:
            self.wanted = clip(self.wanted + self.np_random.uniform(-10, 10), 150, 210)
        return cost

    @staticmethod
    def rule(observation, constants):
        """A PD controller, with feedforward from the set point. It allows for the heat that is still on its way."""
        error, change, wanted, older, newer = observation
        proportional, derivative, feedforward, on_older, on_newer = constants
        steady = feedforward * (wanted - 20)
        on_its_way = on_older * (older - steady) + on_newer * (newer - steady)
        return steady + proportional * error - derivative * change - on_its_way


class ColdStore(ControlTask):
    """Cool a store with up to 200 kW, for six days in half hours. Prices change, and it must stay at -26 to -18."""

    action_space = amount(0, 200)
    steps = 288
    steps_per_hour = 2
    bounds = ((-26, -19), (-22, -18), (0, 150), (0, 120), (0, 4), (5, 8), (9, 14), (15, 18))
    constants = (-22.746, -18.861, 119.845, 0.999, 1.981, 5.344, 11.675, 16.106)

    def start(self):
        self.temperature = self.np_random.uniform(-23, -20)
        self.price_noise = 0.0

    def price(self):
        return tariff(self.hour()) + self.price_noise

    def observe(self):
        return self.temperature, self.price(), *self.clock()

    def advance(self, action):
        cost = self.price() * action * (1 + action / 400) / 2000
        leak = 1.5 * (15 - self.temperature) + 40 * peak(self.hour(), 13, 4)
        self.temperature += (leak - action) / 150 + self.noise(0.08)
        self.price_noise = 0.95 * self.price_noise + self.noise(8)
        beyond = max(-26 - self.temperature, self.temperature + 18, 0)
        return cost + (beyond > 0) * (50 + 50 * beyond)

    @staticmethod
    def rule(observation, constants):
        """Proportional control, with a lower set point ahead of the two price peaks."""
        temperature, _, sine, cosine = observation
        cold, warm, gain, offset, night, morning, noon, evening = constants
        hour = hour_of(sine, cosine)
        wanted = cold if night < hour < morning or noon < hour < evening else warm
        return offset + gain * (temperature - wanted)


class WaterTower(ControlTask):
    """Run 0 to 3 pumps, for a week in half hours. Prices change, starts cost, and the level must stay at 20 to 95."""

    action_space = spaces.Discrete(4)
    steps = 336
    steps_per_hour = 2
    bounds = ((50, 110), (20, 60), (0, 0.3), (0, 2), (-3, 4), (5, 8), (9, 14), (14, 18))
    constants = (72.404, 34.132, 0.147, 0.851, -0.351, 5.341, 11.133, 15.25)

    def start(self):
        self.level = self.np_random.uniform(40, 70)
        self.pumps = 0
        self.demand_noise = 0.0
        self.price_noise = 0.0

    def demand(self):
        return max(1.5 + 3 * peak(self.hour(), 7.5, 2) + 2.5 * peak(self.hour(), 19, 2.5) + self.demand_noise, 0)

    def price(self):
        return tariff(self.hour()) + self.price_noise

    def observe(self):
        return self.level, self.demand(), self.price(), self.pumps, *self.clock()

    def advance(self, action):
        cost = self.price() * action * (1 + 0.1 * action) / 50 + 2 * max(action - self.pumps, 0)
        self.pumps = action
        self.level = clip(self.level + 2.2 * action - self.demand(), 0, 100)
        self.demand_noise = 0.9 * self.demand_noise + self.noise(0.2)
        self.price_noise = 0.95 * self.price_noise + self.noise(8)
        beyond = max(20 - self.level, self.level - 95, 0)
        return cost + (beyond > 0) * (40 + 5 * beyond)

    @staticmethod
    def rule(observation, constants):
        """Fill ahead of the two price peaks, and drain through them. Small changes are not worth a start."""
        level, _, _, pumps, sine, cosine = observation
        high, low, gain, dead_band, night, morning, noon, evening = constants
        hour = hour_of(sine, cosine)
        is_cheap = (hour - night) % 24 < morning - night or noon < hour < evening
        wanted = gain * ((high if is_cheap else low) - level)
        return pumps if abs(wanted - pumps) < dead_band else wanted


class Dosing(ControlTask):
    """Dose chlorine at one of seven rates as the flow changes. It arrives after four steps, and must be 0.8 to 1.2."""

    action_space = spaces.Discrete(7)
    steps = 288
    bounds = ((0.8, 1.2), (0, 2), (0, 1))
    constants = (0.955, 0.807, 0.452)

    def start(self):
        self.flow = self.np_random.uniform(80, 120)
        self.consumed = 0.5  # By the water, which is not observed.
        self.residual = 1.0
        self.previous = self.residual
        self.pipe = [1.5] * 5  # The latest concentrations. The first has just arrived.

    def observe(self):
        return self.residual, self.previous, self.flow, *self.pipe

    def advance(self, action):
        self.pipe = [*self.pipe[1:], 25 * (action + 3) / self.flow]
        self.previous = self.residual
        self.residual += 0.3 * (max(self.pipe[0] - self.consumed, 0) - self.residual)
        self.flow = clip(100 + 0.97 * (self.flow - 100) + self.noise(3), 60, 140)
        self.consumed = 0.5 + 0.98 * (self.consumed - 0.5) + self.noise(0.02)
        beyond = max(0.8 - self.residual, self.residual - 1.2, 0)
        return 0.1 * (action + 3) + (beyond > 0) * (5 + 100 * beyond)

    @staticmethod
    def rule(observation, constants):
        """A dose in proportion to the flow, trimmed by the residual. Recent doses stand in for an integral term."""
        residual, _, flow, *pipe = observation
        wanted, gain, persistence = constants
        concentration = 1.5 + persistence * (sum(pipe) / len(pipe) - 1.5) + gain * (wanted - residual)
        return concentration * flow / 25 - 3


class Reactor(ControlTask):
    """Cool an unstable reactor at one of five rates. It yields most at 90 degrees, and trips for 2,000 at 95."""

    action_space = spaces.Discrete(5)
    steps = 400
    bounds = ((86, 92), (0, 4), (0, 3))
    constants = (90.022, 3.279, 0.91)

    def start(self):
        self.temperature = self.np_random.uniform(86, 90)
        self.cooling = 2.0

    def observe(self):
        return self.temperature, self.cooling

    def advance(self, action):
        self.cooling += 0.5 * (action - self.cooling)
        released = 2 * math.exp((self.temperature - 90) / 12) + 0.03 * (90 - self.temperature)
        self.temperature = max(self.temperature + 0.6 * (released - self.cooling) + self.noise(0.3), 60)
        self.has_tripped = self.temperature >= 95
        return (self.temperature - 90) ** 2 + 2000 * self.has_tripped

    @staticmethod
    def rule(observation, constants):
        """Linear state feedback, which is nearly the best possible policy here."""
        temperature, cooling = observation
        wanted, on_temperature, on_cooling = constants
        return 2 + on_temperature * (temperature - wanted) - on_cooling * (cooling - 2)


TUNED_ON = (Tank, Mixer, PeakShaver, HeatPump, Warehouse, Servo)
HELD_OUT = (Cruise, Oven, ColdStore, WaterTower, Dosing, Reactor)


def search(task: ControlTask, rounds: int = 15, n_best: int = 8) -> tuple[float, ...]:
    """Find the constants with which a task's rule costs least in 12 episodes, by the cross-entropy method."""
    rng = np.random.default_rng(0)
    low, high = np.transpose(task.bounds)
    candidates = rng.uniform(low, high, (30 * len(low), len(low)))
    costs: dict[tuple[float, ...], float] = {}
    for _ in range(rounds):
        for constants in map(tuple, candidates.round(3).tolist()):
            costs[constants] = task.rule_cost(12, 0, constants)
        best = sorted(costs, key=costs.__getitem__)[:n_best]
        spread = 1.3 * np.std(best, axis=0)  # Without the margin, the search settles too early.
        candidates = rng.normal(np.mean(best, axis=0), spread, (6 * len(low) + 8, len(low))).clip(low, high)
    return best[0]


if __name__ == "__main__":
    for task_class in (*TUNED_ON, *HELD_OUT):
        if task_class.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print(task_class.__name__, search(task_class()), flush=True)
