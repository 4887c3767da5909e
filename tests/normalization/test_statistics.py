"""A model that was trained on normalised observations has its statistics applied once, or refuses."""

import copy
import io
import pickle

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TransformObservation
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_ext import A2C, C51, D4PG, DQN, NAF, evaluate, load
from sb3_ext.experts import record
from sb3_ext.normalization.statistics import normalization_of
from tests.helpers import Each, Noise, action_space_for, box, small, weights

pytestmark = pytest.mark.slow


class Gauge(gym.Env):
    """Shows ``centre + spread * x`` for five steps, and pays 100 times the action. ``wild`` makes one x in ten."""

    observation_space = box(2, -1e4, 1e4)

    def __init__(self, centre=300, spread=20, action_space=None, wild=None):
        self.centre, self.spread, self.wild, self.action_space = centre, spread, wild, action_space or box()

    def _observe(self):
        is_wild = self.wild is not None and self.np_random.random() < 0.1
        return np.float32(
            self.centre + self.spread * (np.full(2, self.wild) if is_wild else self.np_random.normal(size=2))
        )

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        self.steps += 1
        return self._observe(), 100 * float(np.sum(action)), self.steps == 5, False, {}


def wrapped():
    return NormalizeReward(NormalizeObservation(Gauge()))


def clipped():
    return TransformObservation(wrapped(), lambda observation: observation.clip(-10, 10), None)


def vector(kind, make):
    return kind([make] * 2, **({"context": "fork"} if kind is gym.vector.AsyncVectorEnv else {}))


ENVS = {
    "VecNormalize": lambda: VecNormalize(DummyVecEnv([Gauge])),
    "single": wrapped,
    "clipped": clipped,
    "both": lambda: VecNormalize(DummyVecEnv([wrapped])),
    "rewards outside": lambda: VecNormalize(DummyVecEnv([wrapped]), norm_obs=False),
    "dummy": lambda: DummyVecEnv([wrapped] * 2),
    "subproc": lambda: SubprocVecEnv([wrapped] * 2, "fork"),
    "sync": lambda: vector(gym.vector.SyncVectorEnv, wrapped),
    "async": lambda: vector(gym.vector.AsyncVectorEnv, wrapped),
    "vector": lambda: gym.wrappers.vector.NormalizeReward(
        gym.wrappers.vector.NormalizeObservation(vector(gym.vector.SyncVectorEnv, Gauge))
    ),
}
BOTH_KEYWORDS = "normalize=True.*normalize=False"
RAW = np.random.default_rng(0).normal(300, 20, (30, 2)).astype(np.float32)


def saved(model):
    model.save(file := io.BytesIO())
    return file


def by_hand(model, raw):
    seen = normalization_of(model).observation_state()["obs_rms"]
    return np.float32((raw - seen.mean) / np.sqrt(seen.var))


def score_by_hand(model, seed):
    env, total = Gauge(), 0.0
    observation = env.reset(seed=seed)[0]
    for _ in range(5):
        observation, reward, *_ = env.step(model.policy.predict(by_hand(model, observation), deterministic=True)[0])
        total += reward
    return pytest.approx(total, abs=1e-2)


@pytest.fixture
def opened(request):
    def make(name):
        request.addfinalizer((env := ENVS[name]()).close)
        return env

    return make


@pytest.mark.parametrize("name", ENVS)
def test_the_statistics_of_any_wrapper_travel_and_apply_once(name, opened):
    model = small(NAF, env := ENVS[name]()).learn(300)
    env.close()
    seen = normalization_of(loaded := load(file := saved(model))).observation_state()["obs_rms"]
    assert seen.mean == pytest.approx([300, 300], abs=5) and np.sqrt(seen.var) == pytest.approx([20, 20], rel=0.2)
    with pytest.raises(ValueError, match="normalize=True"):
        loaded.predict(RAW)
    raw_taking = NAF.load(saved(load(file, normalize=True)), normalize=True)
    expected = load(file, normalize=False).predict(by_hand(model, RAW))[0]
    np.testing.assert_allclose(raw_taking.predict(RAW)[0], expected, atol=1e-5)
    for each in (model, loaded, raw_taking):
        for env in (Gauge(), ENVS["VecNormalize"](), clipped(), opened(name)):
            n_envs = getattr(env, "num_envs", 1)  # The last of several plays a single episode.
            assert evaluate(each, env, 1, seed=4)[0] == score_by_hand(model, 4 + n_envs - 1)


@pytest.mark.parametrize("name", ["single", "subproc", "async", "vector"])
def test_evaluating_moves_none_of_gymnasiums_statistics(name, opened):
    model = small(NAF, env := opened(name)).learn(40)

    def state():
        return pickle.dumps([[vars(each) for each in model.env.get_attr(name)] for name in ("obs_rms", "return_rms")])

    before = state()
    for each in (model, small(NAF, Gauge())):
        evaluate(each, env, 3)
        assert state() == before
    assert model.learn(10) and state() != before


@pytest.mark.parametrize("name", [name for name in ENVS if name != "both"])
@pytest.mark.parametrize("is_bare", [False, True])
def test_training_goes_on_from_the_saved_statistics(name, is_bare, opened):
    model = small(NAF, opened(name)).learn(200)
    before = normalization_of(model).observation_state()["obs_rms"]
    loaded = load(saved(model), Gauge() if is_bare else opened(name), normalize=True)
    after = normalization_of(loaded.learn(8)).observation_state()["obs_rms"]
    assert before.count < after.count < before.count + 15 and after.mean == pytest.approx(before.mean, abs=2)
    assert np.abs(loaded._last_obs).max() < 5


def test_each_of_gymnasiums_wrappers_gets_its_own_statistics_back():
    model = small(NAF, DummyVecEnv([wrapped] * 2)).learn(100)
    loaded = load(saved(model), DummyVecEnv([wrapped] * 2))
    for name in ("obs_rms", "return_rms"):
        old, new = ([vars(each) for each in m.env.get_attr(name)] for m in (model, loaded))
        np.testing.assert_equal(new, old)


@pytest.mark.parametrize("name", ["VecNormalize", "single"])
def test_a_live_model_gives_its_statistics_to_its_next_environment(name):
    model = small(NAF, ENVS[name]()).learn(100)
    expected = score_by_hand(model, 1)
    model.set_env(Gauge())
    model.env.seed(1)
    assert evaluate_policy(model, model.env, 1)[0] == expected


@pytest.mark.parametrize("algorithm", [DQN, C51, D4PG, A2C])
@pytest.mark.parametrize("centre, spread", [(300, 20), (0, 0.1)])
def test_every_question_needs_to_know_what_it_is_given(algorithm, centre, spread):
    env = VecNormalize(DummyVecEnv([lambda: Gauge(centre, spread, action_space_for(algorithm))]))
    file = saved((A2C("MlpPolicy", env) if algorithm is A2C else small(algorithm, env, auto_scale=False)).learn(60))
    raw = centre + (RAW - 300) * spread / 20
    for name in {"predict", "q_values", "return_distribution"} - {"return_distribution" * (algorithm is DQN)}:
        if hasattr(algorithm, name):
            more = {"deterministic": True} if name == "predict" else {"actions": RAW * 0} if algorithm is D4PG else {}
            expected = getattr(load(file, normalize=False), name)(env.normalize_obs(raw), **more)
            np.testing.assert_equal(getattr(load(file, normalize=True), name)(raw, **more), expected)
            for given in (raw, raw[0], env.normalize_obs(raw)):
                with pytest.raises(ValueError, match=BOTH_KEYWORDS):
                    getattr(load(file), name)(given, **more)
    assert len(load(file, normalize=False).predict(raw)[0]) == len(raw)


def test_only_the_normalised_keys_of_a_dict_count():
    space = spaces.Dict(far=box(2, 200, 400), plain=box(1, 50, 60))
    env = VecNormalize(make_vec_env(lambda: Noise(space)), norm_obs_keys=["far"])
    file = saved(small(DQN, env, "MultiInputPolicy").learn(60))
    env.training = False
    expected = load(file, env).q_values(normalized := env.reset())
    for given in (env.get_original_obs(), normalized):
        np.testing.assert_array_equal(load(file, env, normalize=True).q_values(given), expected)
    with pytest.raises(ValueError, match="clipped at 10"):
        load(file, env).predict(env.get_original_obs())


@pytest.mark.parametrize("name", ["VecNormalize", "single"])
def test_a_loaded_model_predicts_once_the_user_has_the_wrapper_in_hand(name):
    model = small(NAF, ENVS[name]()).learn(60)
    file, normalized = saved(model), by_hand(model, RAW)
    expected = model.predict(normalized)[0]
    np.testing.assert_array_equal(load(file, ENVS[name]()).predict(normalized)[0], expected)

    given_later = load(file)
    given_later.set_env(Gauge())
    for each in (load(file), load(file, Gauge()), given_later):
        evaluate(each, Gauge(), 1)
        with pytest.raises(ValueError, match=BOTH_KEYWORDS):
            each.predict(normalized)
    assert given_later.get_env() is not None
    np.testing.assert_array_equal(given_later.predict(normalized)[0], expected)
    given_later.set_env(Gauge())
    with pytest.raises(ValueError, match=BOTH_KEYWORDS):
        given_later.predict(normalized)


def test_a_callback_that_asks_for_the_environment_settles_nothing():
    def peek(callback):
        assert callback.training_env is not None
        return callback.model.predict(callback.locals["new_obs"])[0].shape == (1, 1)

    model = load(saved(small(NAF, ENVS["VecNormalize"]()).learn(20)), Gauge())
    assert model.learn(5, Each(peek)).num_timesteps == 5
    with pytest.raises(ValueError, match=BOTH_KEYWORDS):
        model.predict(np.zeros(2))


def test_a_model_that_scaled_only_rewards_needs_no_keyword():
    model = small(NAF, VecNormalize(DummyVecEnv([Gauge]), norm_obs=False)).learn(20)
    for env in (None, Gauge()):
        np.testing.assert_array_equal(load(saved(model), env).predict(RAW)[0], model.predict(RAW)[0])


def test_a_shallow_copy_that_gets_another_environment_leaves_the_original_alone():
    model = small(NAF, env := ENVS["VecNormalize"]()).learn(20)
    copy.copy(model).set_env(Gauge())
    assert model.get_vec_normalize_env() is env


def test_stacked_frames_cannot_be_normalised_inside():
    model = A2C("MlpPolicy", env := VecFrameStack(ENVS["VecNormalize"](), 2)).learn(40)
    assert np.isfinite(evaluate_policy(model, env, 2, warn=False)[0])
    with pytest.raises(ValueError, match=BOTH_KEYWORDS):
        load(saved(model)).predict(np.full(4, 300))
    with pytest.raises(ValueError, match="`normalize=True` cannot be used"):
        load(saved(model), normalize=True)


def test_normalize_is_right_without_statistics_unless_the_file_cannot_tell():
    model = small(NAF, Gauge())
    np.testing.assert_array_equal(load(saved(model), normalize=True).predict(RAW)[0], model.predict(RAW)[0])
    with pytest.raises(ValueError, match="SB3 saves none"):
        load(saved(sb3.DQN("MlpPolicy", "CartPole-v1")), "CartPole-v1", normalize=True)


def test_a_model_that_takes_raw_observations_is_right_on_its_own_environment_too():
    class Own(NAF):
        def predict(self, observation, *args, **options):
            return super().predict(observation, *args, **options)

    file = saved(small(Own, ENVS["VecNormalize"]()).learn(100))
    scores, trained = [], []
    for normalize in (None, True):
        model = Own.load(file, Gauge(), normalize=normalize)
        env = model.get_env()
        env.seed(0)
        scores.append(evaluate_policy(model, env, 2)[0])
        model.set_random_seed(0)
        trained.append(weights(model.learn(30)).tolist())
    assert len(set(scores)) == 1 and trained[0] == trained[1]


@pytest.mark.filterwarnings("ignore:Training and eval env")
@pytest.mark.parametrize("name, judged_on", [("VecNormalize",) * 2, ("single", "clipped"), ("single", None)])
def test_the_evaluation_callback_applies_the_latest_statistics_once(name, judged_on):
    file = saved(small(NAF, ENVS[name](), auto_scale=False).learn(30))  # A scale would move after the last callback.
    model = load(file, ENVS[name](), normalize=True, gradient_steps=0)
    env = Monitor(clipped() if judged_on else Gauge())
    env = VecNormalize(make_vec_env(Gauge), training=False) if name == "VecNormalize" else env
    callback = EvalCallback(env, n_eval_episodes=1, eval_freq=40, verbose=0)
    callback.eval_env.seed(7)
    model.learn(40, callback)
    assert callback.last_mean_reward == score_by_hand(model, 7)


@pytest.mark.parametrize("name", ["VecNormalize", "single"])
@pytest.mark.parametrize("normalize", [None, True])
def test_an_expert_applies_its_statistics_once(name, normalize):
    teacher = load(saved(small(NAF, ENVS[name]()).learn(100)), normalize=normalize)
    shown = record(teacher, Gauge(), 2, seed=0)
    expected = teacher.policy.predict(by_hand(teacher, shown["observations"]))[0]
    np.testing.assert_allclose(shown["actions"], expected, atol=1e-5)
    np.testing.assert_allclose(record(teacher, wrapped(), 2, seed=0)["actions"], expected, atol=1e-3)
    pupil = small(NAF, wrapped(), expert=teacher, expert_prob=1, learning_starts=99).learn(10)
    np.testing.assert_allclose(pupil.replay_buffer.actions[:10, 0], expected, atol=1e-3)


def test_a_rule_sees_raw_observations_under_gymnasiums_wrapper_too():
    def rule(observations):
        return (observations[:, :1] - 300) / 200

    pupil = small(NAF, wrapped(), expert=rule, expert_prob=1, learning_starts=99).learn(10)
    np.testing.assert_allclose(
        pupil.replay_buffer.actions[:10, 0], record(rule, Gauge(), 2, seed=0)["actions"], atol=1e-4
    )


def test_a_wrapper_further_out_may_make_a_dict_of_normalised_observations():
    def make():
        return TransformObservation(env := wrapped(), lambda x: {"x": x}, spaces.Dict(x=env.observation_space))

    model = small(NAF, env := make(), "MultiInputPolicy").learn(60)
    assert model.action_space.contains(model.predict(env.observation_space.sample())[0])
    assert evaluate(load(saved(model)), make(), 1, seed=0) == evaluate(model, env, 1, seed=0)


@pytest.mark.parametrize("wrap", [lambda env: VecNormalize(DummyVecEnv([lambda: env])), NormalizeObservation])
def test_a_wrapper_of_the_users_gets_the_statistics_or_must_have_ones_that_fit(wrap):
    model = small(NAF, own := wrap(Gauge())).learn(100)
    file, mean = saved(model), own.obs_rms.mean
    (barely_used := wrap(Gauge())).reset()
    load(file, barely_used)
    assert (barely_used.obs_rms.mean == mean).all()
    own.obs_rms.update(np.full((300, 2), 400))  # The run went on after that checkpoint.
    assert normalization_of(load(file, own)).observation_state()["obs_rms"].mean.min() > 350
    for steps in (60, 200):
        small(NAF, foreign := wrap(Gauge(centre=0))).learn(steps)
        with pytest.raises(ValueError, match="other statistics"):
            load(file, foreign)
        assert foreign.obs_rms.mean.max() < 50


@pytest.mark.parametrize("trained, given", [("single", "VecNormalize"), ("VecNormalize", "single")])
def test_another_kind_of_wrapper_is_refused(trained, given):
    with pytest.raises(ValueError, match="without"):
        load(saved(small(NAF, ENVS[trained]()).learn(12)), ENVS[given]())
