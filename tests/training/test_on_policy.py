"""What every on-policy class takes: any autoreset mode, masks from any source, Tuple observations, and memory."""

import io

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ext import A2C, PPO, evaluate, load
from sb3_ext.replay import rollouts
from tests.envs.test_gymnasium_vector import vector
from tests.helpers import Each, Noise, box, stop_at, weights

algorithms = pytest.mark.parametrize("algorithm", [A2C, PPO])


def tiny(algorithm, env, policy="MlpPolicy", **options):
    own = {"batch_size": 8, "n_epochs": 2} if algorithm is PPO else {}
    return algorithm(policy, env, **{"n_steps": 16, "seed": 0, "policy_kwargs": {"net_arch": [8]}, **own, **options})


@given(st.integers(0, 1000), st.integers(1, 6), st.integers(1, 3))
def test_the_advantages_are_sb3s(seed, n_steps, n_envs):
    rng = np.random.default_rng(seed)
    buffer = RolloutBuffer(n_steps, box(), box(), "cpu", gae_lambda=rng.random(), gamma=rng.random(), n_envs=n_envs)
    buffer.rewards[:], buffer.values[:] = rng.normal(size=(2, n_steps, n_envs))
    buffer.episode_starts[:] = rng.random((n_steps, n_envs)) < 0.3
    last_values, dones = rng.normal(size=(n_envs, 1)).astype(np.float32), rng.random(n_envs) < 0.3
    rollouts.compute_advantages(buffer, last_values, dones)
    ours = buffer.advantages.copy(), buffer.returns.copy()
    buffer.compute_returns_and_advantage(th.from_numpy(last_values), dones)
    np.testing.assert_allclose(ours, (buffer.advantages, buffer.returns), atol=1e-5)


def test_minibatches_are_sb3s_however_many_are_gathered_at_once(monkeypatch):
    buffer = tiny(A2C, Noise(), n_steps=23).learn(23).rollout_buffer
    np.random.seed(0)
    expected = [samples.returns.tolist() for samples in buffer.get(4)]
    for n_bytes in (1, 100, 10**6):
        monkeypatch.setattr(rollouts, "_BYTES_AT_ONCE", n_bytes)
        np.random.seed(0)
        assert [batch.returns.tolist() for batch in rollouts.minibatches(buffer, 4, False)] == expected


@algorithms
@pytest.mark.parametrize("mode", AutoresetMode)
def test_an_update_sees_only_true_steps_with_their_true_returns(algorithm, mode):
    """The critic gives 7 everywhere, so with a discount of 1 a return is the rewards to come, and 7 after a cut."""
    model = tiny(algorithm, vector(mode, lengths=(2, 3, 5)), gamma=1, gae_lambda=1, learning_rate=0, n_steps=40)
    th.nn.init.zeros_(model.policy.value_net.weight)
    th.nn.init.constant_(model.policy.value_net.bias, 7)
    buffer = model.learn(1).rollout_buffer
    length, episode, step = buffer.observations.T
    assert (step < length).all() and model.num_timesteps == sum(each.taken for each in model.env.vector.envs)
    rewards_to_come = np.array(
        [sum(range(10 + int(s) + 1, 10 + int(n) + 1)) for s, n in zip(step, length, strict=True)]
    )
    is_whole = np.array([number < episode[length == n].max() for number, n in zip(episode, length, strict=True)])
    np.testing.assert_allclose(buffer.returns.ravel()[is_whole], (rewards_to_come + 7 * (episode % 2 == 0))[is_whole])
    assert is_whole.sum() > 80


class Barred(gym.Env):
    """One action in four is allowed, and the observation does not say which."""

    action_space = spaces.Discrete(4)

    def __init__(self, source):
        self.source = source
        self.observation_space = spaces.Dict(x=box(), action_mask=spaces.MultiBinary(4)) if source == "key" else box()
        if source == "method":
            self.action_masks = lambda: self.mask

    def _observe(self):
        self.mask, x = np.arange(4) == self.np_random.integers(4), np.zeros(1, np.float32)
        observation = {"x": x, "action_mask": self.mask.astype(np.int8)} if self.source == "key" else x
        return observation, {"action_mask": self.mask} if self.source == "info" else {}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe()

    def step(self, action):
        assert self.mask[action]
        self.steps += 1
        observation, info = self._observe()
        return observation, 1.0, False, self.steps == 5, info


@algorithms
@pytest.mark.parametrize("source", ["method", "key", "info"])
def test_masks_hold_in_training_and_in_play(algorithm, source):
    policy = "MultiInputPolicy" if source == "key" else "MlpPolicy"
    model = tiny(algorithm, Barred(source), policy, use_masking=True).learn(32)
    model.save(file := io.BytesIO())
    assert evaluate(load(file), Barred(source), 3).tolist() == [5, 5, 5] and model.active_backend == "fused"
    if source != "key":
        with pytest.raises(ValueError, match="action_masks="):
            model.predict(np.zeros(1))
        assert model.predict(np.zeros((2, 1)), action_masks=np.eye(4)[[3, 1]])[0].tolist() == [3, 1]


def test_masks_are_refused_where_they_cannot_work():
    with pytest.raises(ValueError, match="discrete actions"):
        PPO("MlpPolicy", "Pendulum-v1", use_masking=True)
    with pytest.raises(ValueError, match="use_masking=True"):
        tiny(PPO, Noise()).predict(np.zeros(3), action_masks=np.ones(3))
    with pytest.raises(ValueError, match="policy that takes masks"):
        tiny(PPO, Noise()).use_masking = True


@algorithms
def test_tuple_observations_work(algorithm):
    model = tiny(algorithm, "Blackjack-v1").learn(32)
    assert model.predict((14, 3, 0))[0] in (0, 1)


MEMORY_ENVS = {"choices": Noise, "amounts": lambda: Noise(action_space=box(2, -0.3, 0.5))}


@algorithms
@pytest.mark.parametrize("kind", MEMORY_ENVS)
def test_with_memory_training_gives_the_networks_the_traces_of_the_definition(algorithm, kind):
    steps = []

    def note(callback):
        steps.append((callback.model._last_obs[0], callback.locals["clipped_actions"][0], callback.locals["dones"][0]))
        return True

    model = tiny(algorithm, MEMORY_ENVS[kind](), memory=True, n_steps=32, auto_scale=False).learn(32, Each(note))
    observations, actions, dones = map(np.array, zip(*steps, strict=True))
    memory = model._trainer.memory.filter
    stored = memory.actions.scale(actions) if kind == "amounts" else actions
    expected = memory.inputs(
        observations, memory.along(observations, stored, np.roll(dones, 1) | (np.arange(32) == 0))[1:]
    )
    assert dones.any()
    np.testing.assert_allclose(model.rollout_buffer.observations, expected, atol=1e-6)


@pytest.mark.slow
def test_with_masks_and_memory_a_run_resumes_exactly_and_exports():
    options = {"memory": True, "use_masking": True}
    whole = tiny(PPO, DummyVecEnv([Noise] * 2), **options).learn(96)
    stopped = tiny(PPO, DummyVecEnv([Noise] * 2), **options).learn(96, stop_at(42))
    stopped.save(file := io.BytesIO())
    model = load(file, stopped.get_env(), force_reset=False).learn(54, reset_num_timesteps=False)
    np.testing.assert_array_equal(weights(model), weights(whole))

    model.export_onnx(file := io.BytesIO())
    session, rng = onnxruntime.InferenceSession(file.getvalue()), np.random.default_rng(0)
    own_state, state = None, np.zeros((20, session.get_inputs()[1].shape[1]), np.float32)
    for is_first in (True, False, False):
        seen, masks = rng.normal(size=(20, 3)).astype(np.float32), np.arange(3) != rng.integers(3, size=(20, 1))
        expected, own_state = model.predict(seen, own_state, is_first, deterministic=True, action_masks=masks)
        inputs = {"observation": seen, "state": state, "episode_start": np.full(20, is_first), "action_masks": masks}
        actions, state = session.run(["action", "next_state"], inputs)
        assert actions.tolist() == expected.tolist()


class InUnits(gym.Wrapper):
    """Pendulum with its observations, actions and rewards in other units."""

    def __init__(self, factor):
        super().__init__(gym.make("Pendulum-v1", max_episode_steps=20))
        self.factor = factor
        self.observation_space = box(3, -np.inf, np.inf)
        self.action_space = box(1, 2 * factor, 6 * factor)

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return self.factor * (observation + 4), info

    def step(self, action):
        assert self.action_space.contains(action)
        observation, reward, *rest = self.env.step(action / self.factor - 4)
        return self.factor * (observation + 4), reward / self.factor, *rest


@algorithms
def test_with_auto_scale_units_do_not_matter(algorithm):
    """The factors are powers of two, so that the runs differ only by rounding in a few places."""
    models = [tiny(algorithm, InUnits(factor), auto_scale=True).learn(160) for factor in (1, 1024, 1 / 1024)]
    for model in models[1:]:
        np.testing.assert_allclose(weights(model), weights(models[0]), atol=1e-4)
    assert (weights(models[0]) != weights(tiny(algorithm, InUnits(1), auto_scale=True))).all()


def test_with_auto_scale_the_critic_learns_the_true_value_and_a_moving_scale_keeps_it():
    class Steady(gym.Env):
        """Pays 1,000 for ever, so with a discount of 0.5 each state is worth 2,000."""

        observation_space, action_space = box(), spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            return np.zeros(1, np.float32), {}

        def step(self, action):
            return np.zeros(1, np.float32), 1000.0, False, False, {}

    model = tiny(PPO, Steady(), auto_scale=True, gamma=0.5, learning_rate=0.01).learn(1600)
    assert model.rollout_buffer.values == pytest.approx(2000, rel=0.01)
    trainer = model._trainer
    before = trainer._current_values()
    trainer.rollout_scaling.follow_returns(np.random.default_rng(0).normal(-5e4, 1e4, 5000), model.policy.value_net)
    assert trainer.rollout_scaling.unit() > 1e4 and trainer._current_values() == pytest.approx(before, rel=1e-4)


@pytest.mark.slow
def test_an_auto_model_acts_alike_after_loading_as_a_policy_alone_and_in_onnx(tmp_path):
    model = PPO.auto(InUnits(100), n_steps=32, batch_size=16, learning_rate=0.05, seed=0).learn(96)
    seen = np.random.default_rng(0).normal(400, 300, (50, 3)).astype(np.float32)
    expected = model.predict(seen, deterministic=True)[0]
    assert model.auto_scale and np.ptp(expected) > 10
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    model.export_onnx(tmp_path / "model.onnx")
    for twin in (load(tmp_path / "model"), type(model.policy).load(tmp_path / "policy")):
        np.testing.assert_allclose(twin.predict(seen, deterministic=True)[0], expected, rtol=1e-5)
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["action"], {"observation": seen})[0]
    np.testing.assert_allclose(exported, expected, rtol=1e-4)


def test_auto_shares_a_rollout_among_the_environments_and_finds_masks():
    model = PPO.auto(DummyVecEnv([Noise] * 8))
    assert (model.n_steps, model.use_masking) == (256, True) and not PPO.auto("CartPole-v1").use_masking
    assert not PPO.auto(Noise(action_space=box(2))).use_masking
