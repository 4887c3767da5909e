import copy
import inspect
import json
import signal
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import FakeImageEnv, SimpleMultiObsEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import sb3_ext
from sb3_ext import A2C, A3C
from sb3_ext.policies import A3CCNN

PUBLISHED = Path(__file__).parents[3] / "shared" / "published-agents" / "a2c-CartPole-v1.zip"


class TwoSteps(gym.Env):
    """Action 1 leads to a second state, and there earns 1. Action 0 ends the episode with nothing."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return 0, {}

    def step(self, action):
        second, self.state = self.state == 1, 1
        return 1, float(second and action == 1), bool(second or action == 0), False, {}


class Counter(gym.Env):
    """Shows how many steps it has taken, and notes the actions."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, action_space=None, spoil=None):
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.spoil, self.actions = spoil, []

    def reset(self, *, seed=None, options=None):
        return np.float32([np.nan if self.spoil == "reset" else len(self.actions)]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.actions.append(action)
        spoil = self.spoil if len(self.actions) == 7 else None
        observation = np.float32([np.inf if spoil == "observation" else len(self.actions)])
        return observation, np.nan if spoil == "reward" else 0.0, False, False, {}


class AtStep(BaseCallback):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_step(self):
        return self.function(self) is not False


def weights(model):
    return th.nn.utils.parameters_to_vector(model.policy.parameters()).detach()


def tabular(probabilities, values, n_envs, **options):
    """A model of TwoSteps with the given probability of action 1, and value, in each state. It never moves."""
    env = DummyVecEnv([TwoSteps] * n_envs)
    model = A2C("MlpPolicy", env, 0.0, max_grad_norm=None, policy_kwargs={"net_arch": []}, seed=0, **options)
    with th.no_grad():
        model.policy.action_net.weight.copy_(th.tensor([[1 - p for p in probabilities], probabilities]).log())
        model.policy.value_net.weight.copy_(th.tensor([values]))
    return model


@pytest.mark.slow
@pytest.mark.parametrize("gae_lambda", [1.0, 0.5])
def test_the_gradient_with_epsilon_is_that_of_the_policys_own_return(gae_lambda):
    (p, q), (v0, v1), gamma, eps = (0.3, 0.8), (0.1, 0.3), 0.9, 0.6
    options = {"n_steps": 2, "gamma": gamma, "gae_lambda": gae_lambda, "vf_coef": 0.5}
    model = tabular([p, q], [v0, v1], 20_000, exploration_eps=[eps] * 20_000, **options).learn(1)

    # Each environment starts in state 0. Its second step is in state 1, or else starts an episode that is cut short.
    goes_on = (1 - eps) * p + eps / 2
    whole, cut = gamma * (gae_lambda * q + (1 - gae_lambda) * v1), gamma * v1
    slope = [p * (1 - p) * (whole + (1 - goes_on) * cut), goes_on * q * (1 - q)]
    value_error = [(p * whole - v0) + (1 - goes_on) * (p * cut - v0), goes_on * (q - v1)]
    np.testing.assert_allclose(-2 * model.policy.action_net.weight.grad[1], slope, rtol=0.04)
    np.testing.assert_allclose(-2 * model.policy.value_net.weight.grad[0], value_error, rtol=0.06)


def test_normalised_advantages_keep_the_gradient_unbiased():
    # With one step and V(1) = 1, the advantage is the action. So its mean is 1/2 and its deviation 1/2 at epsilon 1.
    options = {"n_steps": 1, "gamma": 1.0, "normalize_advantage": True}
    model = tabular([0.9, 0.5], [0.0, 1.0], 10_000, exploration_eps=[1.0] * 10_000, **options).learn(1)
    assert -model.policy.action_net.weight.grad[1, 0] == pytest.approx(0.9 * 0.1 / 0.5, rel=0.03)
    assert model.normalize_advantage


@pytest.mark.parametrize(
    "eps, expected", [(0.8, [0, 0.4, 0.8]), ([1, 0, 0.5], [1, 0, 0.5]), ((0.2, 0.6), [0.2, 0.6]), (0.6, [0.6])]
)
def test_each_environment_explores_at_its_own_rate(eps, expected):
    model = tabular([1e-9, 1e-9], [0.0, 0.0], len(expected), n_steps=1000, exploration_eps=eps)
    taken = []
    model.learn(1, AtStep(lambda callback: taken.append(callback.locals["actions"].copy())))
    np.testing.assert_allclose(2 * np.mean(taken, axis=0), expected, atol=0.1)
    assert not model.predict(np.zeros(100, int))[0].any()


def test_jitter_is_drawn_for_each_rollout():
    model = tabular([0.5, 0.5], [0.0, 0.0], 2, n_steps=1, exploration_eps=[0, 0.5], exploration_eps_jitter=0.1)
    drawn = []
    model.learn(400, AtStep(lambda callback: drawn.append(model._trainer.open_rollout.epsilons)))
    assert np.min(drawn) == 0
    assert np.std(drawn, axis=0)[1] == pytest.approx(0.1, rel=0.2)


def test_it_has_the_arguments_of_sb3():
    ours, theirs = ([(p.name, p.default) for p in inspect.signature(c).parameters.values()] for c in (A2C, sb3.A2C))
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize(
    "env, options", [("CartPole-v1", {"normalize_advantage": True}), ("Pendulum-v1", {"use_sde": True})]
)
def test_it_trains_exactly_as_sb3_does(env, options):
    ours = A2C("MlpPolicy", make_vec_env(env, 2), seed=1, backend="torch", **options).learn(450)
    theirs = sb3.A2C("MlpPolicy", make_vec_env(env, 2), seed=1, **options).learn(450)
    assert th.equal(weights(ours), weights(theirs))


@pytest.mark.parametrize("cls", [A2C, A3C])
@pytest.mark.parametrize(
    "name, value",
    [
        *[("gamma", 2), ("n_steps", 0), ("gae_lambda", -1), ("vf_coef", -1), ("ent_coef", "much")],
        *[("learning_rate", -1), ("max_grad_norm", 0), ("exploration_eps", 2), ("exploration_eps", [0.1] * 3)],
        ("exploration_eps_jitter", 0.1),
    ],
)
def test_bad_arguments_are_named_at_construction_and_at_load(cls, name, value, tmp_path):
    with pytest.raises(ValueError, match=f"`{name}`"):
        cls("MlpPolicy", "CartPole-v1", **{name: value})
    cls("MlpPolicy", "CartPole-v1").save(tmp_path / "model")
    with pytest.raises(ValueError, match=f"`{name}`"):
        sb3_ext.load(tmp_path / "model", **{name: value})


def test_combinations_that_cannot_work_are_named():
    with pytest.raises(ValueError, match="`exploration_eps` needs a Discrete"):
        A2C("MlpPolicy", "Pendulum-v1", exploration_eps=0.1)
    with pytest.raises(ValueError, match="`normalize_advantage`"):
        A2C("MlpPolicy", "CartPole-v1", n_steps=1, normalize_advantage=True)


@pytest.mark.parametrize("cls", [A2C, A3C])
def test_values_as_yaml_gives_them_are_accepted_and_dicts_stay_untouched(cls):
    policy_kwargs = {"net_arch": {"pi": [8], "vf": [8]}}
    before = copy.deepcopy(policy_kwargs)
    model = cls("MlpPolicy", "CartPole-v1", "1e-3", 1e1, rms_prop_eps="1e-4", policy_kwargs=policy_kwargs)
    group = model.policy.optimizer.param_groups[0]
    assert (group["lr"], group["eps"], model.rollout_buffer.buffer_size) == (1e-3, 1e-4, 10)
    assert policy_kwargs == before


@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize(
    "spoil, words",
    [("reward", "reward at step 14"), ("observation", "observation at step 14"), ("reset", "observation at step 0")],
)
def test_what_is_not_finite_stops_training_before_it_spreads(spoil, words, normalizes, tmp_path):
    env = DummyVecEnv([Counter, lambda: Counter(spoil=spoil)])
    model = A2C("MlpPolicy", VecNormalize(env) if normalizes else env)
    with pytest.raises(ValueError, match=f"Environment 1 gave a NaN or infinite {words}"), np.errstate(all="ignore"):
        model.learn(100)
    model.save(tmp_path / "model")
    loaded = A2C.load(tmp_path / "model")
    assert weights(loaded).isfinite().all()
    if normalizes:
        assert all(np.isfinite(loaded._normalization[name].mean).all() for name in ("obs_rms", "ret_rms"))


@pytest.mark.parametrize(
    "space, options",
    [
        (spaces.Discrete(3, start=-1), {}),
        (spaces.Discrete(3, start=-1), {"exploration_eps": 0.5}),
        (spaces.MultiDiscrete([2, 3], start=[-1, 5]), {}),
        (spaces.MultiBinary(2), {}),
        (spaces.Box(np.float32([0, 1]), np.float32([2, 1])), {}),
    ],
)
def test_actions_stay_in_their_space(space, options):
    env = Counter(space)  # It checks each action.
    model = A2C("MlpPolicy", env, seed=0, **options).learn(50)
    assert weights(model).isfinite().all()
    assert all(space.contains(model.predict(np.float32([0]))[0]) for _ in range(20))
    if isinstance(space, spaces.Discrete):
        assert set(env.actions) == {-1, 0, 1}


@pytest.mark.parametrize(
    "stop", [lambda: False, lambda: signal.raise_signal(signal.SIGINT)], ids=["callback", "Ctrl-C"]
)
def test_training_goes_on_from_the_state_where_it_stopped(stop):
    model = A2C("MlpPolicy", Counter())
    try:
        model.learn(100, AtStep(lambda callback: stop() if callback.num_timesteps == 8 else True))
    except KeyboardInterrupt:
        assert model.num_timesteps == 8
    model.learn(5, reset_num_timesteps=False)
    assert sorted(model.rollout_buffer.observations.ravel()) == [10, 11, 12, 13, 14]
    assert (model.num_timesteps, model._n_updates) == (15, 3)  # The rollout that was stopped is finished first.


@pytest.mark.parametrize(
    "policy, make_env, options",
    [
        (
            "MlpPolicy",
            lambda: make_vec_env("CartPole-v1", 2),
            {"exploration_eps": [0, 0.5], "learning_rate": "lin_1e-3"},
        ),
        ("MlpPolicy", lambda: gym.make("Pendulum-v1"), {"use_sde": True, "use_rms_prop": False}),
        ("MultiInputPolicy", SimpleMultiObsEnv, {"exploration_eps": 0.3}),
        (
            "CnnPolicy",
            lambda: FakeImageEnv(screen_height=40, screen_width=40),
            {
                "policy_kwargs": {"features_extractor_class": A3CCNN, "optimizer_class": RMSpropTFLike},
                "exploration_eps": 0.3,
            },
        ),
    ],
)
def test_it_saves_without_pickle(policy, make_env, options, tmp_path):
    model = A2C(policy, make_env(), **options).learn(20)
    model.save(tmp_path / "model")
    entries = json.loads(zipfile.ZipFile(tmp_path / "model.zip").read("data"))
    assert not [name for name, entry in entries.items() if isinstance(entry, dict) and ":serialized:" in entry]
    loaded = sb3_ext.load(tmp_path / "model")
    assert type(loaded) is A2C and loaded.exploration_eps == model.exploration_eps
    assert th.equal(weights(loaded), weights(model))


def test_a_loaded_model_continues_the_same_run(tmp_path):
    model = A2C("MlpPolicy", make_vec_env("CartPole-v1", 2), seed=0, exploration_eps=0.5).learn(50)
    model.save(tmp_path / "model")
    env = copy.deepcopy(model.env.envs)
    model.learn(100, reset_num_timesteps=False)
    loaded = sb3_ext.load(tmp_path / "model", DummyVecEnv([lambda e=e: e for e in env]), force_reset=False)
    assert th.equal(weights(loaded.learn(100, reset_num_timesteps=False)), weights(model))


def test_a_list_of_epsilons_binds_only_training_to_the_number_of_environments(tmp_path):
    A2C("MlpPolicy", make_vec_env("CartPole-v1", 2), exploration_eps=[0, 0.5]).learn(10).save(tmp_path / "model")
    loaded = sb3_ext.load(tmp_path / "model", "CartPole-v1")
    with pytest.raises(ValueError, match="`exploration_eps` has 2 entries for 1"):
        loaded.learn(10)


def test_a_file_of_this_sb3_opens_without_pickle(tmp_path):
    stock = sb3.A2C("MlpPolicy", "Pendulum-v1", n_steps=7, policy_kwargs={"net_arch": [16]}).learn(14)
    stock.save(tmp_path / "model")
    loaded = sb3_ext.load(tmp_path / "model", "Pendulum-v1")
    assert th.equal(weights(loaded), weights(stock))
    assert loaded.learn(7, reset_num_timesteps=False)._n_updates == 3


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the published agents")
@pytest.mark.filterwarnings("ignore:Could not recover")
def test_the_published_agent_scores_500():
    model = sb3_ext.load(PUBLISHED, env="CartPole-v1")
    assert evaluate_policy(model, make_vec_env("CartPole-v1", 5, seed=0), 5)[0] == 500
