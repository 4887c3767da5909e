"""Containing an epidemic with mobility quotas, after "Reinforced Epidemic Control" (Song et al., KDD 2020).

The city and its trips are synthetic: drawn from a gravity model, not measured anywhere. Each day the agent allows a
share of each origin-destination flow. It starts from a rule that closes infected regions, and looks for a better
balance of infections and trips.

    python examples/epidemic_control.py    # writes epidemic.png
"""

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np

from sb3_ext import D4PG
from sb3_ext.schedules import sigmoid
from sb3_ext.wrappers import DelayedStart

REGIONS, DAYS, MAX_DELAY = 6, 60, 10
# Daily rates. Travellers meet far more people than those who stay, and the epidemic grows only while people travel.
SPREAD_AT_HOME, SPREAD_ON_TRIPS, RECOVERY = 0.1, 1.2, 0.2
# One percent of the city newly infected costs as much as a day with no trips.
INFECTION_COST = 100


def synthetic_city():
    """Each region's share of the people, and the share of them who travel to each other region in a day."""
    rng = np.random.default_rng(0)
    people, places = rng.dirichlet(np.full(REGIONS, 5.0)), rng.random((REGIONS, 2))
    distances = np.linalg.norm(places[:, None] - places, axis=2)
    in_use = (distances > 0) & (distances < 0.7)
    pull = in_use * people / (0.2 + distances) ** 2
    return people, 0.3 * pull / pull.sum(axis=1, keepdims=True)


PEOPLE, TRIPS = synthetic_city()
ROUTES_IN_USE = TRIPS.ravel() > 0


def visible(infected):
    """The infected share on a logarithmic scale: 0 at one in a million, 1 when everyone is."""
    return 1 + np.log10(np.maximum(infected, 1e-6)) / 6


class Epidemic(gym.Env):
    """Susceptible, infected and recovered people in each region. An action is a quota in [0, 1] for each pair."""

    observation_space = gym.spaces.Box(0, 1, (2 * REGIONS,), np.float32)
    action_space = gym.spaces.Box(0, 1, (REGIONS * REGIONS,), np.float32)

    def _observe(self):
        return np.concatenate([visible(self.infected), self.susceptible]).astype(np.float32)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.infected = 0.005 * (np.arange(REGIONS) == self.np_random.integers(REGIONS))
        self.susceptible = 1 - self.infected
        return self._observe(), {}

    def step(self, action):
        trips = TRIPS * action.reshape(REGIONS, REGIONS)
        travellers = PEOPLE[:, None] * trips
        # Visitors mix with each other and with their hosts.
        among_visitors = self.infected @ travellers / np.maximum(travellers.sum(axis=0), 1e-12)
        exposure = SPREAD_AT_HOME * self.infected + SPREAD_ON_TRIPS * trips @ (among_visitors + self.infected) / 2
        new = self.susceptible * exposure
        self.susceptible, self.infected = self.susceptible - new, (1 - RECOVERY) * self.infected + new
        mobility = travellers.sum() / (PEOPLE @ TRIPS.sum(axis=1))
        reward = -INFECTION_COST * (PEOPLE @ new) - (1 - mobility)
        return self._observe(), reward, False, False, {"infected": PEOPLE @ self.infected, "mobility": mobility}


def no_control(observations):
    return np.ones((*observations.shape[:-1], REGIONS * REGIONS), np.float32)


def close_infected_regions(observations):
    """The expert: no trips from or to a region where more than one in a hundred is infected."""
    is_open = observations[:, :REGIONS] < visible(1e-2)
    return (is_open[:, :, None] & is_open[:, None, :]).reshape(len(observations), -1).astype(np.float32)


def distance_on_routes_in_use(observations, clean, perturbed):
    return np.sqrt(np.mean((clean - perturbed)[:, ROUTES_IN_USE] ** 2))


def make_env(max_delay=MAX_DELAY):
    """The outbreak spreads unnoticed for some days before anyone acts."""
    return gym.wrappers.TimeLimit(DelayedStart(Epidemic(), max_delay, policy=no_control), DAYS)


def play(policy, episodes=20):
    """The daily reward, infected share and mobility, averaged over episodes."""
    env, days = make_env(), []
    for episode in range(episodes):
        observation = env.reset(seed=1000 + episode)[0]
        for _ in range(DAYS):
            observation, reward, _, _, info = env.step(policy(observation[None])[0])
            days.append((reward, info["infected"], info["mobility"]))
    return np.reshape(days, (episodes, DAYS, 3)).mean(axis=0).T


def constant_quota(share):
    return lambda observations: share * no_control(observations)


def best_constant_quota():
    return max(np.arange(21) / 20, key=lambda share: play(constant_quota(share))[0].sum())


# The paper's method: the expert acts and bootstraps, and the weights carry noise. The schedules are the paper's too.
EXPERT = {
    "expert": close_infected_regions,
    "expert_prob": sigmoid(start=0.5, midpoint=0.25, steepness=20, until=0.5),
    "bc_weight": 0,
}
PARAMETER_NOISE = {
    "param_noise": True,
    "param_noise_distance": sigmoid(start=0.2, floor=0.1),
    "param_noise_metric": distance_on_routes_in_use,
}
SETTINGS = {
    "learning_rate": "lin_3e-4",
    "critic_learning_rate": "lin_1e-3",
    "n_steps": 5,
    "recency": 3,
    "tau": 0.02,
    "train_freq": 10,
    "gradient_steps": 10,
    "action_noise_std": 0.3,
    "policy_kwargs": {"net_arch": [64, 64]},
}
STEPS = 30_000


def main():
    model = D4PG("MlpPolicy", make_env(), seed=0, **SETTINGS, **EXPERT, **PARAMETER_NOISE).learn(STEPS)

    quota = best_constant_quota()
    policies = {
        "no control": no_control,
        f"quota {quota:.2f}": constant_quota(quota),
        "expert": close_infected_regions,
        "agent": lambda observations: model.predict(observations)[0],
    }
    figure, panels = plt.subplots(1, 3, figsize=(11, 3.2), layout="constrained")
    for name, policy in policies.items():
        rewards, infected, mobility = play(policy)
        print(f"{name:>10}: return {rewards.sum():6.1f}, peak {infected.max():5.1%}, mobility {mobility.mean():4.0%}")
        for axes, values in zip(panels, (100 * infected, 100 * mobility, rewards.cumsum()), strict=True):
            axes.plot(values, label=name)
    for axes, title in zip(panels, ("infected (%)", "trips allowed (%)", "reward so far"), strict=True):
        axes.set(title=title, xlabel="day")
    panels[0].set_yscale("log")
    panels[2].legend()
    figure.suptitle("A synthetic city")
    figure.savefig("epidemic.png", dpi=90)


if __name__ == "__main__":
    main()
