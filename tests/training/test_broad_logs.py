"""`learn_offline` on broad logs: one-step targets, and the trial that chooses the penalty."""

import io
import math
import signal

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sb3_ext import DQN, TD3, evaluate, load
from sb3_ext.algorithms import conservatism_trial
from sb3_ext.algorithms.conservatism_trial import factor_to_try, wins
from sb3_ext.experts import record
from sb3_ext.offline import Estimate, estimate_return
from tests.helpers import Each, Noise, box, stop_at, weights
from tests.training.test_learn_offline import STATE, noise_logs, one_step_logs, without_env

RANDOM_CHOICES = np.random.default_rng(0).integers(2, size=40)


@pytest.fixture
def early_trials(monkeypatch):
    """Hold a trial after 40 updates."""
    monkeypatch.setattr(conservatism_trial, "_MIN_UPDATES", 40)


def estimate(low=math.nan, high=math.nan, reason=None):
    """An estimate beside logs that earn 100."""
    return Estimate((low + high) / 2, (low, high), 100.0, (99.0, 101.0), 0.0, reason)


def with_estimates(monkeypatch, *estimates):
    remaining = iter(estimates)
    monkeypatch.setattr(conservatism_trial, "estimate_on", lambda *args, **kwargs: next(remaining))


def coin_model(**options):
    return without_env(DQN, one_step_logs(RANDOM_CHOICES, RANDOM_CHOICES), spaces.Discrete(2), **options)


def reloaded(model, **options):
    model.save(file := io.BytesIO())
    return load(file, **options)


@pytest.mark.parametrize("options, value", [({}, 1.0), ({"n_steps": 3}, 0.5)])
def test_a_first_action_is_not_charged_for_random_later_ones_unless_the_user_sets_n_steps(options, value):
    """Episodes have two steps, and only the second pays: 1 for action 1, which the logs take half of the time."""
    actions = np.random.default_rng(0).integers(2, size=1000)
    is_second = np.arange(1000) % 2 == 1
    states = np.float32(is_second[:, None])
    logs = {"observations": states, "actions": actions, "rewards": actions * is_second, "terminations": is_second}
    model = without_env(DQN, logs, spaces.Discrete(2), gamma=1, learning_rate="lin_0.02", batch_size=64, **options)
    model = reloaded(model, demonstrations=logs).learn_offline(500)
    assert model.q_values(np.float32([0])) == pytest.approx([value, value], abs=0.15)


def test_narrow_logs_and_fine_tuning_keep_n_steps():
    narrow = without_env(DQN, one_step_logs(np.zeros(40, int), np.ones(40))).learn_offline(1)
    assert narrow.replay_buffer.demonstrations.n_steps == 3
    broad = without_env(DQN).learn_offline(1)
    assert broad.replay_buffer.demonstrations.n_steps == 1
    broad.train(1, 8)
    assert broad.replay_buffer.demonstrations.n_steps == 3


@pytest.mark.usefixtures("early_trials")
def test_a_trial_finds_a_gain_that_the_usual_penalty_hides():
    actions = (np.random.default_rng(0).random(600) < 0.2).astype(int)
    options = {"conservatism": 85, "learning_rate": "lin_0.02", "batch_size": 128}
    model = without_env(DQN, one_step_logs(actions, 1 + actions), spaces.Discrete(2), **options)
    choices = []

    def note_choice(_):
        choices.append(int(model.predict(STATE, deterministic=True)[0]))
        return True

    model.learn_offline(600, Each(note_choice))
    assert len(choices) == model.num_timesteps == 600
    assert choices[-1] == 0
    assert model.predict(STATE, deterministic=True)[0] == 1
    assert model.logger.name_to_value["train/conservatism_factor"] == 0.3


@pytest.mark.parametrize(
    "factor, found, expected",
    [
        (1.0, estimate(95, 105), 0.3),
        (3.0, estimate(95, 105), 1.0),
        (0.3, estimate(110, 120), 0.3),
        (1.0, estimate(80, 90), 0.3),
        (0.3, estimate(80, 90), 1.0),
        (1.0, estimate(reason="unsupported"), 3.0),
        (3.0, estimate(reason="unsupported"), 3.0),
        (1.0, estimate(50, 250, "wide"), 3.0),
        (1.0, estimate(110, 250, "wide"), 1.0),
    ],
)
def test_which_factor_is_tried(factor, found, expected):
    assert factor_to_try(factor, found) == expected


@pytest.mark.parametrize(
    "new, old, is_looser, expected",
    [
        (estimate(110, 120), estimate(100, 108), True, True),
        (estimate(105, 145), estimate(100, 108), True, False),  # Higher, but much less sure.
        (estimate(98, 106), estimate(90, 102), True, False),  # It may be worse than the logs.
        (estimate(110, 120, "learnt the noise"), estimate(100, 108), True, False),
        (estimate(95, 105), estimate(reason="unsupported"), False, True),
        (estimate(reason="unsupported"), estimate(reason="unsupported"), False, True),
        (estimate(70, 80), estimate(80, 90), False, False),
    ],
)
def test_which_policy_wins(new, old, is_looser, expected):
    assert wins(new, old, is_looser) == expected


@pytest.mark.usefixtures("early_trials")
def test_a_lost_or_interrupted_trial_leaves_the_policy_from_before_it(monkeypatch):
    expected = weights(coin_model().learn_offline(40, stop_at(40)))
    with_estimates(monkeypatch, estimate(110, 120), estimate(101, 111))
    lost = coin_model().learn_offline(40)
    assert lost._n_updates == 60
    assert (weights(lost) == expected).all()

    def press_ctrl_c(*args, **kwargs):
        signal.raise_signal(signal.SIGINT)
        return estimate(110, 120)

    monkeypatch.setattr(conservatism_trial, "estimate_on", press_ctrl_c)
    interrupted = coin_model()
    with pytest.raises(KeyboardInterrupt):
        interrupted.learn_offline(40)
    assert (weights(interrupted) == expected).all()
    assert interrupted._trainer.conservatism.trial_factor == 1


@pytest.mark.usefixtures("early_trials")
def test_a_resumed_run_holds_the_same_trial_and_its_choice_lasts_until_the_logs_change(monkeypatch):
    with_estimates(monkeypatch, *[estimate(100, 108), estimate(110, 120)] * 2)
    whole = coin_model().learn_offline(40)
    logs = one_step_logs(RANDOM_CHOICES, RANDOM_CHOICES)
    resumed = reloaded(coin_model().learn_offline(40, stop_at(33)), demonstrations=logs)
    resumed.learn_offline(7, reset_num_timesteps=False)
    assert (weights(resumed) == weights(whole)).all()

    later = reloaded(resumed, demonstrations=logs).learn_offline(5)
    assert later._n_updates == 65
    assert later._trainer.conservatism.trial_factor == 0.3
    later.demonstrations = one_step_logs(1 - RANDOM_CHOICES, RANDOM_CHOICES)
    assert later.learn_offline(1)._trainer.conservatism.trial_factor == 1


@pytest.mark.usefixtures("early_trials")
@pytest.mark.parametrize(
    "build",
    [
        lambda: without_env(DQN, memory=True),
        lambda: without_env(TD3, prioritized=True),
        lambda: without_env(DQN, noise_logs(Noise(spaces.Dict(a=box(1), b=box(2))))),
    ],
)
def test_the_trial_reads_the_logs_back_from_their_buffer(build):
    model = build()
    model.learn_offline(40)
    assert "train/conservatism_factor" in model.logger.name_to_value


@pytest.mark.usefixtures("early_trials")
def test_logs_that_give_no_estimate_have_no_trial():
    endless = one_step_logs(RANDOM_CHOICES, RANDOM_CHOICES) | {"terminations": np.zeros(40, bool)}
    assert without_env(DQN, endless, gamma=1).learn_offline(40)._n_updates == 40


class Shop(gym.Env):
    """Order 0 to 6 units a day. The rule fills the stock up to 6, so its logs seldom show a stock above 10."""

    observation_space = spaces.Box(0, 25, (1,), np.float32)
    action_space = spaces.Discrete(7)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock = self.np_random.integers(7)
        self.day = 0
        return np.float32([self.stock]), {}

    def step(self, action):
        sold = min(self.stock, self.np_random.poisson(2.5))
        self.stock = min(self.stock - sold + int(action), 25)
        self.day += 1
        profit = 48 * sold - 20 * action - 4 * self.stock - 18 * (action > 0)
        return np.float32([self.stock]), float(profit), False, self.day == 50, {}

    @staticmethod
    def rule(observations):
        return np.clip(6 - observations[:, 0], 0, None).astype(int)


def model_on_misleading_logs():
    """In these 2,000 rows, the few with a large stock were lucky, and values rise without bound towards it."""
    rng = np.random.default_rng(11)

    def act(observations):
        is_random = rng.random(len(observations)) < 0.3
        return np.where(is_random, rng.integers(7, size=len(observations)), Shop.rule(observations))

    logs = record(act, Shop(), n_episodes=40, seed=11)
    return DQN.auto(None, action_space=Shop.action_space, demonstrations=logs, seed=11), logs


@pytest.mark.slow
def test_a_policy_that_follows_the_luck_of_short_logs_gets_no_estimate_and_is_not_kept():
    rule_score = evaluate(Shop.rule, Shop(), 50, seed=0).mean()
    unchecked, logs = model_on_misleading_logs()
    unchecked.conservatism = 0.6
    unchecked.learn_offline(3000, stop_at(3000))
    assert evaluate(unchecked, Shop(), 50, seed=0).mean() < 0
    assert math.isnan(estimate_return(unchecked, logs).interval[0])

    checked, _ = model_on_misleading_logs()
    checked.learn_offline(3000)
    assert evaluate(checked, Shop(), 50, seed=0).mean() > 0.95 * rule_score
