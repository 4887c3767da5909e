"""PPO and MaskablePPO against the classes that they stand in for, and with everything that goes around a model."""

import io
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import LinearSchedule

from sb3_ext import DQN, PPO, MaskablePPO, evaluate, load, losses
from sb3_ext.callbacks import KeepBest
from tests.helpers import Each, Noise, box, small, stop_at, weights

PUBLISHED = Path(__file__).parents[3] / "shared" / "published-agents" / "ppo-Pendulum-v1.zip"
SMALL = {"n_steps": 32, "batch_size": 8, "n_epochs": 3, "seed": 0, "policy_kwargs": {"net_arch": [8]}}
TWINS = {PPO: sb3.PPO, MaskablePPO: sb3_contrib.MaskablePPO}


class Bits(Noise):
    """Binary actions, of which the first entry must be 0."""

    def __init__(self):
        super().__init__(action_space=spaces.MultiBinary(2))

    def action_masks(self):
        return np.array([True, False, True, True])

    def step(self, action):
        return super().step(action.astype(np.int8))


def choices():
    return Noise()


def amounts():
    return Noise(action_space=box(2, -0.5, 1))


def branches():
    return Noise(action_space=spaces.MultiDiscrete([3, 2]))


def keyed():
    return Noise(spaces.Dict(a=box(2), b=spaces.Discrete(3)))


def saved(model):
    model.save(file := io.BytesIO())
    file.seek(0)
    return file


def training_logs(model):
    return {name: float(value) for name, value in model.logger.name_to_value.items() if name.startswith("train/")}


def test_the_clipped_surrogate_on_worked_numbers():
    ratios = th.tensor([1.5, 1.5, 0.5, 0.5, 1.1], requires_grad=True)
    advantages = th.tensor([2.0, -2.0, 2.0, -2.0, 2.0])
    objective = losses.clipped_surrogate(ratios, advantages, th.tensor(0.2))
    objective.sum().backward()
    assert objective.tolist() == pytest.approx([2.4, -3.0, 1.0, -1.6, 2.2])
    assert ratios.grad.tolist() == [0, -2, 2, 0, 2]


CASES = {
    "choices": (PPO, choices, {}),
    "amounts": (PPO, amounts, {"ent_coef": 0.1}),
    "branches": (PPO, branches, {"normalize_advantage": False}),
    "bits": (PPO, Bits, {}),
    "dict": (PPO, keyed, {}),
    "gsde": (PPO, amounts, {"use_sde": True, "sde_sample_freq": 4}),
    "clipped values": (PPO, choices, {"clip_range_vf": 0.02, "learning_rate": 0.01}),
    "schedules": (PPO, choices, {"clip_range": LinearSchedule(0.05, 0.01, 1), "learning_rate": lambda left: left / 50}),
    "target_kl": (PPO, choices, {"target_kl": 0.002, "learning_rate": 0.02}),
    "a last batch of one": (PPO, choices, {"n_steps": 33}),
    "masked": (MaskablePPO, choices, {"ent_coef": 0.1}),
    "masked branches": (MaskablePPO, branches, {"batch_size": None}),
    "masked bits": (MaskablePPO, Bits, {}),
    "masked dict": (MaskablePPO, keyed, {}),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:You have specified a mini-batch")
@pytest.mark.parametrize("name", CASES)
def test_a_seed_gives_the_twins_run_and_logs(name):
    algorithm, make_env, options = CASES[name]
    policy = "MultiInputPolicy" if make_env is keyed else "MlpPolicy"
    theirs = TWINS[algorithm](policy, make_env(), **SMALL | options).learn(96)
    ours = algorithm(policy, make_env(), **SMALL | options, backend="fused").learn(96)
    assert isinstance(ours, TWINS[algorithm]) and ours._n_updates == theirs._n_updates
    assert (ours._n_updates < 9) == (name == "target_kl")
    np.testing.assert_allclose(weights(ours), weights(theirs), atol=2e-5)
    assert training_logs(ours) == pytest.approx(training_logs(theirs), rel=1e-3, abs=2e-5)


def test_several_environments_and_the_torch_backend_give_sb3s_run_too():
    theirs = sb3.PPO("MlpPolicy", make_vec_env(Noise, 3), **SMALL).learn(192)
    for backend in ("fused", "torch"):
        ours = PPO("MlpPolicy", make_vec_env(Noise, 3), **SMALL, backend=backend).learn(192)
        np.testing.assert_allclose(weights(ours), weights(theirs), atol=2e-5)


@pytest.mark.parametrize("algorithm", TWINS)
def test_callbacks_see_the_twins_locals(algorithm):
    def locals_at_the_first_step(cls):
        seen = {}
        cls("MlpPolicy", Noise(), **SMALL).learn(1, Each(lambda callback: bool(seen.update(callback.locals))))
        return seen

    theirs, ours = locals_at_the_first_step(TWINS[algorithm]), locals_at_the_first_step(algorithm)
    assert theirs.keys() - ours.keys() <= {"iteration"}
    for name in theirs.keys() & {"obs_tensor", "actions", "values", "log_probs", "new_obs", "rewards", "action_masks"}:
        assert type(ours[name]) is type(theirs[name])
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-6)


def test_a_policy_and_a_buffer_of_the_users_are_obeyed():
    class Doubling(ActorCriticPolicy):
        def evaluate_actions(self, obs, actions):
            values, log_probs, entropies = super().evaluate_actions(obs, actions)
            return 2 * values, log_probs, entropies

    class Bonus(RolloutBuffer):
        def add(self, obs, action, reward, *rest):
            super().add(obs, action, reward + 1, *rest)

        def compute_returns_and_advantage(self, last_values, dones):
            super().compute_returns_and_advantage(last_values, dones)
            self.advantages = self.advantages**3

        def get(self, batch_size=None):
            yield next(super().get(batch_size))

    theirs, ours = (cls(Doubling, Noise(), **SMALL, rollout_buffer_class=Bonus).learn(64) for cls in (sb3.PPO, PPO))
    np.testing.assert_allclose(weights(ours), weights(theirs), atol=2e-5)


@pytest.mark.parametrize("name", ["choices", "gsde", "schedules", "masked", "masked branches", "masked dict"])
def test_the_twins_files_open_without_pickle(name, recwarn):
    algorithm, make_env, options = CASES[name]
    options = {key: value for key, value in options.items() if key != "learning_rate"}  # A lambda would be lost.
    theirs = TWINS[algorithm]("MultiInputPolicy" if make_env is keyed else "MlpPolicy", make_env(), **SMALL | options)
    ours = load(saved(theirs.learn(32)), make_env())
    assert type(ours) is algorithm and not [each for each in recwarn if "recover" in str(each.message)]
    assert (weights(ours) == weights(theirs)).all() and ours.clip_range(0.5) == pytest.approx(theirs.clip_range(0.5))
    assert (weights(ours.learn(32)) != weights(theirs)).any()


def test_a_recurrent_ppo_file_is_not_taken_for_ppos():
    with pytest.raises(ValueError, match="saved by RecurrentPPO"):
        load(saved(sb3_contrib.RecurrentPPO("MlpLstmPolicy", Noise(), policy_kwargs={"lstm_hidden_size": 2})))


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the published agents")
@pytest.mark.filterwarnings("ignore:Could not recover")
def test_a_published_agent_swings_the_pendulum_up():
    assert evaluate(load(PUBLISHED), "Pendulum-v1", 5, seed=0).mean() > -500  # A random policy scores about -1,200.


@pytest.mark.parametrize("name", ["amounts", "gsde", "schedules", "masked"])
def test_a_run_that_is_saved_in_mid_rollout_goes_on_exactly(name):
    algorithm, make_env, options = CASES[name]
    whole = algorithm("MlpPolicy", make_env(), **SMALL | options).learn(96)
    stopped = algorithm("MlpPolicy", make_env(), **SMALL | options).learn(96, stop_at(45))
    resumed = load(saved(stopped), stopped.get_env(), force_reset=False).learn(51, reset_num_timesteps=False)
    np.testing.assert_array_equal(weights(resumed), weights(whole))
    np.testing.assert_equal(resumed.history, whole.history)


@pytest.mark.parametrize(
    "options", [{"clip_range": -1}, {"clip_range_vf": 0}, {"n_epochs": 0}, {"batch_size": 0}, {"target_kl": -1}]
)
def test_a_bad_setting_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        PPO("MlpPolicy", Noise(), **options)


def test_settings_may_be_assigned_and_come_as_yaml_gives_them():
    model = PPO("MlpPolicy", Noise(), n_steps="3.2e1", batch_size=8.0, clip_range="lin_0.2")
    assert (model.n_steps, model.clip_range(0.5)) == (32, pytest.approx(0.1))
    model.clip_range, model.n_epochs = 0.3, 1
    assert training_logs(model.learn(32))["train/clip_range"] == 0.3 and model._n_updates == 1
    with pytest.raises(TypeError, match="Did you mean `use_masking`"):
        PPO("MlpPolicy", Noise(), use_maskin=True)


def test_divergence_is_an_error():
    options = {"net_arch": [8], "optimizer_class": th.optim.SGD}
    model = PPO("MlpPolicy", amounts(), **SMALL | {"policy_kwargs": options}, learning_rate=1e6, max_grad_norm=None)
    with pytest.raises(ValueError):
        model.learn(320)


def test_masking_can_be_left_out_of_a_run_as_in_sb3_contrib():
    env = gym.make("CartPole-v1")
    with pytest.raises(ValueError, match="action_masks"):
        MaskablePPO("MlpPolicy", env, **SMALL).learn(32)
    theirs, ours = (
        cls("MlpPolicy", env, **SMALL).learn(64, use_masking=False) for cls in (sb3_contrib.MaskablePPO, MaskablePPO)
    )
    np.testing.assert_allclose(weights(ours), weights(theirs), atol=2e-5)
    assert len(evaluate(load(saved(ours)), env, 2)) == 2


def test_keep_best_restores_a_checked_policy_and_ppo_serves_as_an_expert(tmp_path):
    keeper = KeepBest("CartPole-v1", n_episodes=2, n_checks=3)
    teacher = PPO("MlpPolicy", "CartPole-v1", **SMALL).learn(96, keeper)
    assert keeper.best_step in keeper.scores and len(keeper.scores) == 4
    teacher.save(tmp_path / "teacher")
    pupil = small(DQN, "CartPole-v1", expert=tmp_path / "teacher.zip", expert_prob=1, learning_starts=99).learn(20)
    expected = teacher.predict(pupil.replay_buffer.observations[:20, 0], deterministic=True)[0]
    assert pupil.replay_buffer.actions[:20].ravel().tolist() == expected.tolist()
