"""`estimate_return` is true or absent where its critic could miss something: among many entries, and with memory."""

import numpy as np
import pytest
from gymnasium import spaces

from sb3_ext import DQN
from sb3_ext.offline import estimate_return
from tests.helpers import box
from tests.offline.test_estimation import GAMMA, has_none, logs_in, playing

pytestmark = pytest.mark.slow

SEED = 0
TWO_ACTIONS = spaces.Discrete(2)


def episode_logs(states, actions, rewards):
    """Make logs of episodes that time limits end. `states` is `(episodes, steps + 1, entries)`."""
    n_entries = states.shape[2]
    return {
        "observations": states[:, :-1].reshape(-1, n_entries).astype(np.float32),
        "next_observations": states[:, 1:].reshape(-1, n_entries).astype(np.float32),
        "actions": actions.ravel(),
        "rewards": rewards.ravel().astype(float),
        "terminations": np.zeros(actions.size, bool),
    }


def is_true_or_absent(estimate, true):
    return has_none(estimate, "") or estimate.estimated == pytest.approx(true, rel=0.1)


def parity(states):
    return states[..., :3].prod(axis=-1) > 0


@pytest.mark.parametrize("space", [TWO_ACTIONS, box()], ids=["discrete", "continuous"])
def test_a_rule_that_hides_in_three_of_forty_entries(space):
    rng = np.random.default_rng(SEED)
    states = rng.normal(size=(4000, 40))
    actions = rng.integers(2, size=4000) if space is TWO_ACTIONS else rng.uniform(-0.3, 1, 4000)
    logs = logs_in(states, actions, 1 - (actions - 0.8 * parity(states)) ** 2)
    model = playing(lambda seen: parity(seen) * (1 if space is TWO_ACTIONS else 0.8), logs, space)
    assert is_true_or_absent(estimate_return(model, logs), 0.98 if space is TWO_ACTIONS else 1)


def test_a_reward_that_comes_a_step_late_and_hides_among_forty_entries():
    """The action sets the sign of entry 0, and a state pays 1 if the product of its first three entries is positive."""
    rng = np.random.default_rng(SEED)
    states = rng.normal(size=(200, 21, 40))
    actions = rng.integers(2, size=(200, 20))
    states[:, 1:, 0] = abs(states[:, 1:, 0]) * (2 * actions - 1)
    states[:, 1:, 1:3] = states[:, :-1, 3:5]
    logs = episode_logs(states, actions, parity(states[:, :-1]))
    model = playing(lambda seen: seen[:, 3] * seen[:, 4] > 0, logs, TWO_ACTIONS)
    assert is_true_or_absent(estimate_return(model, logs), 0.5 + GAMMA / (1 - GAMMA))


def test_a_policy_that_has_learnt_the_noise_is_not_believed():
    """Both actions pay 1 on average. The policy repeats the logged action where it was lucky."""
    rng = np.random.default_rng(SEED)
    actions = rng.integers(2, size=2000)
    noise = rng.normal(size=2000)
    logs = logs_in(rng.normal(size=(2000, 40)), actions, 1 + noise)
    by_heart = dict(zip(logs["observations"][:, :2].sum(axis=1, dtype=float), actions ^ (noise < 0), strict=True))
    model = playing(lambda seen: [by_heart[key] for key in seen[:, :2].sum(axis=1, dtype=float)], logs, TWO_ACTIONS)
    estimate = estimate_return(model, logs)
    assert has_none(estimate, "learnt the noise")


def test_a_plain_rule_among_forty_entries_has_its_estimate():
    rng = np.random.default_rng(SEED)
    states = rng.normal(size=(4000, 40))
    actions = rng.integers(2, size=4000)
    logs = logs_in(states, actions, 1 + actions * states[:, 0] + rng.normal(0, 0.3, 4000))
    estimate = estimate_return(playing(lambda seen: seen[:, 0] > 0, logs, TWO_ACTIONS), logs)
    assert estimate.estimated == pytest.approx(1 + 1 / np.sqrt(2 * np.pi), rel=0.05)


def remembering(act, logs, gamma=GAMMA):
    """Make a model with memory that plays `act(x, the change in x at the latest step)`."""
    model = DQN.auto(None, action_space=TWO_ACTIONS, demonstrations=logs, gamma=gamma, memory=True)
    predict = model.predict

    def predict_by_rule(observations, **options):
        _, state = predict(observations, **options)
        return act(state[0][:, 0], state[0][:, 1]).astype(int), state

    model.predict = predict_by_rule
    return model


def coin_flips(n_episodes=200, n_steps=24):
    rng = np.random.default_rng(SEED)
    return rng.normal(size=(n_episodes, n_steps + 1, 1)), rng.integers(2, size=(n_episodes, n_steps))


def test_a_memory_that_nothing_needs_does_not_spoil_short_episodes():
    states, actions = coin_flips()
    logs = episode_logs(states, actions, 1 + actions * states[:, :-1, 0])
    estimate = estimate_return(remembering(lambda x, change: x > 0, logs, gamma=0.99), logs)
    assert (estimate.estimated, estimate.logged) == pytest.approx((100 + 100 / np.sqrt(2 * np.pi), 100), rel=0.05)


def test_a_reward_that_goes_by_the_previous_observation():
    """Action 1 pays the change in x, which has a variance of 2, and is 0 at the first step."""
    states, actions = coin_flips()
    changes = np.diff(states[:, :-1, 0], prepend=states[:, :1, 0])
    logs = episode_logs(states, actions, 1 + actions * changes)
    estimate = estimate_return(remembering(lambda x, change: change > 0, logs), logs)
    assert estimate.estimated == pytest.approx((1 + GAMMA / np.sqrt(np.pi)) / (1 - GAMMA), rel=0.05)


def test_wear_that_builds_up_unseen_is_not_overlooked():
    """Action 1 pays 1, and each step costs three times a slow average of the actions."""
    states, actions = coin_flips(n_episodes=50, n_steps=100)
    wear = np.zeros(actions.shape)
    for step in range(1, 100):
        wear[:, step] = 0.95 * wear[:, step - 1] + 0.05 * actions[:, step - 1]
    logs = episode_logs(
        states, actions, 3 + actions - 3 * wear + np.random.default_rng(SEED + 1).normal(0, 0.5, wear.shape)
    )
    estimate = estimate_return(remembering(lambda x, change: np.ones(len(x)), logs, gamma=0.99), logs)
    assert is_true_or_absent(estimate, 1 / (1 - 0.99) + 3 / (1 - 0.99 * 0.95))
