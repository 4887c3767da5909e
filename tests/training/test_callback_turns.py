"""Leaving out the callbacks between their turns changes nothing that a user can see."""

import gymnasium as gym
import pytest
from stable_baselines3.common.callbacks import (
    CallbackList,
    CheckpointCallback,
    EvalCallback,
    EveryNTimesteps,
    ProgressBarCallback,
)
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor

from sb3_ext import DQN, PPO
from sb3_ext.callbacks import KeepBest
from sb3_ext.training.callback_turns import CallbackTurns
from tests.helpers import Counter, Each, small, weights

CART = "CartPole-v1"
PPO_SETTINGS = {"n_steps": 100, "batch_size": 50, "n_epochs": 1, "seed": 0}
MODELS = {
    "short rollouts": lambda: small(DQN, gym.make(CART), train_freq=4),
    "long rollouts": lambda: small(DQN, gym.make(CART), train_freq=50),
    "episodes": lambda: small(DQN, gym.make(CART), train_freq=(1, "episode")),
    "autoreset steps": lambda: small(DQN, gym.make_vec(CART, 3), train_freq=2),
    "memory": lambda: small(DQN, gym.make(CART), train_freq=4, memory=True),
    "ppo": lambda: PPO("MlpPolicy", make_vec_env(CART, 2), **PPO_SETTINGS),
}


def evaluation_env():
    env = Monitor(gym.make(CART))
    env.reset(seed=1)
    return env


def run(name, folder, has_unknown_callback):
    """Train with the usual callbacks. Return all that they and the model show, and how often the first was called."""
    model = MODELS[name]()
    turns = []

    def change_the_model(callback):
        turns.append((callback.num_timesteps, callback.locals["new_obs"].tolist()))
        model.learning_rate = 1e-3 / len(turns)
        model.gamma = 0.9 - 0.1 * len(turns)

    bar = ProgressBarCallback()
    evaluation = EvalCallback(evaluation_env(), eval_freq=97, n_eval_episodes=1, verbose=0)
    keep_best = KeepBest(CART, n_episodes=1, n_checks=3)
    callbacks = [bar, evaluation, CheckpointCallback(113, folder), EveryNTimesteps(190, Each(change_the_model))]
    extra = [Each(lambda _: True)] if has_unknown_callback else []
    outer = CallbackList([CallbackList(callbacks), keep_best, *extra])
    model.learn(600, outer)

    shown = {
        "weights": weights(model).tolist(),
        "history": model.history["return"].tolist(),
        "counters": [(each.n_calls, each.num_timesteps) for each in (outer, keep_best, *callbacks)],
        "bar": bar.pbar.n,
        "evaluations": (evaluation.best_mean_reward, evaluation.last_mean_reward, keep_best.scores),
        "checkpoints": {file.name: weights(type(model).load(file)).tolist() for file in folder.iterdir()},
        "turns": turns,
        "last step": outer.locals["new_obs"].tolist(),
    }
    return shown


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_usual_callbacks_see_the_same_run_as_when_they_are_called_at_every_step(name, tmp_path, monkeypatch):
    skipped = []
    count = CallbackTurns.count
    monkeypatch.setattr(CallbackTurns, "count", lambda self, n, *rest: (skipped.append(n), count(self, n, *rest)))

    called = run(name, tmp_path / "called", has_unknown_callback=True)
    assert not skipped and called["checkpoints"] and called["turns"]
    assert run(name, tmp_path / "skipped", has_unknown_callback=False) == called
    assert sum(skipped) > 100 or name == "episodes"


def test_a_subclass_or_a_replaced_method_is_called_at_every_step(tmp_path):
    seen = []

    class Own(CheckpointCallback):
        def _on_step(self):
            seen.append(self.n_calls)
            return True

    patched = CheckpointCallback(1000, tmp_path)
    patched._on_step = lambda: seen.append(patched.n_calls) is None
    for callback in (Own(1000, tmp_path), patched):
        small(DQN).learn(40, callback)
    assert seen == 2 * list(range(1, 41))


def test_a_callback_that_is_added_at_a_turn_sees_every_later_step():
    seen = []
    callbacks = CallbackList([])
    late = Each(lambda callback: seen.append(callback.num_timesteps))

    def add(callback):
        late.init_callback(callback.model)
        callbacks.callbacks.append(late)

    callbacks.callbacks.append(EveryNTimesteps(30, Each(add)))
    small(DQN).learn(50, callbacks)
    assert seen == list(range(30, 51))


def test_the_counters_are_right_after_an_error(tmp_path):
    env = Counter()
    step = env.step
    n_steps = iter(range(37))
    env.step = lambda action: (next(n_steps), step(action))[1]
    callback = CheckpointCallback(1000, tmp_path)
    with pytest.raises(StopIteration):
        small(DQN, env, train_freq=4).learn(100, callback)
    assert callback.n_calls == callback.num_timesteps == 37


def test_by_default_the_checks_of_a_short_run_cost_no_more_than_its_training():
    def steps_of_checks(learning_starts=10_000, **options):
        callback = KeepBest(Counter(length=20), **options)
        small(DQN, Counter(length=20), learning_starts=learning_starts).learn(500, callback)
        return list(callback.scores)

    assert steps_of_checks() == [0, 200, 400, 500]  # A check plays 10 episodes of 20 steps.
    assert steps_of_checks(n_checks=20) == list(range(0, 501, 25))
    assert steps_of_checks(learning_starts=0) == list(range(0, 501, 25))  # Updates make training dearer.
