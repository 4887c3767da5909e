"""What ``distributed.learn`` computes. test_ray.py has what needs real processes."""

import contextlib
import signal
import sys
import threading
from collections import defaultdict

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv, FakeImageEnv, SimpleMultiObsEnv
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import sb3_ext
from sb3_ext import A3C, C51, D4PG, DDPG, DQN, IQN, NAF, QRDQN, SAC, TD3, TQC, Rainbow, distributed
from sb3_ext.callbacks import KeepBest
from sb3_ext.exploration import Explorer
from sb3_ext.normalization.statistics import normalization_of
from tests.distributed.envs import AtStep, Tagged, assert_returns_stay_in_their_episodes
from tests.helpers import Counter

SMALL = {"buffer_size": 5000, "batch_size": 8, "seed": 0}


def continuous():
    return Tagged(spaces.Box(2, 4, (1,)))


def actions_by_worker(model, make_env, steps, n_workers):
    taken = defaultdict(list)
    note = AtStep(lambda callback: taken[callback.locals["worker"]].append(callback.locals["actions"].item()))
    distributed.learn(model, make_env, steps, n_workers, callback=note)
    return np.array([taken[worker] for worker in range(n_workers)])


@pytest.mark.parametrize("algorithm", [DQN, A3C])
def test_the_learner_keeps_the_statistics_of_gymnasiums_wrapper_in_the_workers(algorithm, in_process, tmp_path):
    def make_env():
        return gym.wrappers.NormalizeObservation(Counter(length=4))

    def train(model, steps):
        return model.learn(steps) if algorithm is A3C else distributed.learn(model, make_env, steps)

    train(algorithm("MlpPolicy", make_env()), 200).save(tmp_path / "model")
    seen = normalization_of(sb3_ext.load(tmp_path / "model")).observation_state()["obs_rms"]
    assert (seen.mean.item(), seen.var.item()) == pytest.approx((2, 2), abs=0.1)
    assert (
        normalization_of(train(sb3_ext.load(tmp_path / "model", make_env()), 64)).observation_state()["obs_rms"].count
        > seen.count
    )


def test_the_learner_keeps_the_statistics_of_auto_scale_and_the_actors_act_on_them(in_process):
    def make_env():
        return Counter(length=4)

    model = DQN("MlpPolicy", make_env(), auto_scale=True, gamma=0.5, learning_starts=60, **SMALL)
    scale = distributed.learn(model, make_env, 72, 2, chunk_size=3).policy.auto_scale
    assert 1 <= scale.returns.centre_and_unit()[0] < 2  # Every return lies in that range.
    assert scale.observations.moments[0, :3].tolist() == pytest.approx([72, 1.5, 1.25])
    assert all(worker.model.policy.auto_scale.observations.moments[0, 0] > 60 for worker in in_process)


@pytest.mark.slow
@pytest.mark.parametrize("cls", [DQN, C51, QRDQN, IQN, Rainbow, NAF, DDPG, TD3, D4PG, SAC, TQC])
def test_every_algorithm_ends_as_an_ordinary_model(cls, in_process, tmp_path):
    make_env = continuous if cls in (NAF, DDPG, TD3, D4PG, SAC, TQC) else lambda: Tagged(spaces.Discrete(3, start=-1))
    model = cls("MlpPolicy", make_env(), learning_starts=150, gamma=1.0, n_steps=3, prioritized=True, **SMALL)
    assert distributed.learn(model, make_env, 200, 3, chunk_size=12) is model
    assert model.num_timesteps == model.replay_buffer.size() == 200 and model._n_updates > 0
    model.learn(20, reset_num_timesteps=False)
    distributed.learn(model, make_env, 20, reset_num_timesteps=False)
    assert_returns_stay_in_their_episodes(model)
    model.save(tmp_path / "model")
    assert sb3_ext.load(tmp_path / "model").num_timesteps == 240


@pytest.mark.parametrize(
    "train_freq, gradient_steps, expected", [(4, 1, 45), (50, 3, 12), (5, -1, 180), ((1, "episode"), 2, 36)]
)
def test_the_ratio_of_updates_is_the_configured_one(train_freq, gradient_steps, expected, in_process):
    options = {"train_freq": train_freq, "gradient_steps": gradient_steps, "learning_starts": 20, **SMALL}
    alone, shared = (DQN("MlpPolicy", Tagged(length=10), **options) for _ in range(2))
    distributed.learn(shared, lambda: Tagged(length=10), 200, 3, chunk_size=20)
    assert shared._n_updates == alone.learn(200)._n_updates == expected
    assert (shared._n_calls, shared._episode_num) == (alone._n_calls, alone._episode_num)


@pytest.mark.parametrize("backend", ["torch", "fused"])
def test_actors_follow_the_learners_weights(backend, in_process):
    greedy = {"exploration_initial_eps": 0, "exploration_final_eps": 0, "learning_starts": 0, "gradient_steps": 0}
    model, taken = DQN("MlpPolicy", Tagged(), backend=backend, **greedy, **SMALL), []

    def prefer(action):
        model.q_net.q_net[-1].bias.data.copy_(100 * th.eye(2)[action])

    def note(callback):
        taken.append(callback.locals["actions"].item())
        prefer(1)

    prefer(0)
    distributed.learn(model, Tagged, 60, 2, callback=AtStep(note), chunk_size=10)
    assert taken == [0] * 30 + [1] * 30  # Three requests were out when the learner saw its first step.


@pytest.mark.slow
def test_each_actor_has_its_own_epsilon(in_process):
    fixed = {"exploration_initial_eps": 0.36, "exploration_final_eps": 0.36, "learning_starts": 0, "gradient_steps": 0}
    model = DQN("MlpPolicy", Tagged(), **fixed, **SMALL)
    model.q_net.q_net[-1].bias.data[0] = 100
    taken = actions_by_worker(model, Tagged, 3 * 6400, 3)
    np.testing.assert_allclose(2 * taken.mean(axis=1), [0.6, 0.36, 0.1296], atol=0.05)
    assert np.abs(np.corrcoef(taken) - np.eye(3)).max() < 0.1


def test_a_setting_assigned_in_a_callback_reaches_the_actors(in_process):
    greedy = {"exploration_initial_eps": 0, "exploration_final_eps": 0, "learning_starts": 0, "gradient_steps": 0}
    model, taken = DQN("MlpPolicy", Tagged(), expert=lambda o: np.ones(len(o)), expert_prob=0, **greedy, **SMALL), []
    model.q_net.q_net[-1].bias.data[0] = 100

    def note(callback):
        taken.append(callback.locals["actions"].item())
        model.expert_prob = float(callback.num_timesteps < 20)

    distributed.learn(model, Tagged, 50, 1, callback=AtStep(note), chunk_size=10)
    assert taken == [0] * 20 + [1] * 10 + [0] * 20  # A request is one chunk ahead of the learner.


def test_actors_warm_up_with_different_random_actions(in_process):
    first, second = actions_by_worker(DQN("MlpPolicy", Tagged(), learning_starts=2000, **SMALL), Tagged, 1280, 2)
    assert np.mean(first == second) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    "noise",
    [{"action_noise_std": 0.2}, {"action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))}],
    ids=["gaussian", "object"],
)
def test_each_actor_has_its_own_action_noise(noise, in_process):
    model = DDPG("MlpPolicy", continuous(), learning_starts=0, gradient_steps=0, **noise, **SMALL)
    changes = np.diff(actions_by_worker(model, continuous, 640, 2))
    assert (changes.std(axis=1) > 0.05).all() and abs(np.corrcoef(changes)[0, 1]) < 0.3


def test_each_actor_adapts_its_own_parameter_noise_by_the_users_metric(in_process):
    options = {"param_noise": True, "param_noise_metric": lambda *_: 0.15, "learning_starts": 0, "gradient_steps": 0}
    distributed.learn(NAF("MlpPolicy", continuous(), **options, **SMALL), continuous, 320)
    first, second = (worker.model._trainer.behaviour.explorer for worker in in_process)
    assert first.distance == second.distance == 0.15
    assert first.std > 0.1 and first.draws != second.draws


@pytest.mark.parametrize("kind", ["function", "model", "path"])
def test_an_expert_acts_in_the_actors(kind, in_process, tmp_path):
    teacher = DQN("MlpPolicy", Tagged(), **SMALL).learn(4)
    teacher.q_net.q_net[-1].bias.data[1] = 100
    teacher.env.lock = threading.Lock()  # Its environment stays behind.
    teacher.save(tmp_path / "teacher")
    expert = {"function": lambda obs: np.ones(len(obs)), "model": teacher, "path": tmp_path / "teacher.zip"}[kind]
    model = DQN("MlpPolicy", Tagged(), expert=expert, expert_prob=1.0, **SMALL)
    assert actions_by_worker(model, Tagged, 64, 2).all()


@pytest.mark.filterwarnings("error")
def test_the_learner_pretrains_before_the_actors_start(in_process):
    recorded = DQN("MlpPolicy", Tagged(), **SMALL).learn(40).replay_buffer
    model = DQN("MlpPolicy", Tagged(), demonstrations=recorded, pretrain_steps=5, **SMALL)
    distributed.learn(model, Tagged, 10, 1)
    assert model._n_updates == in_process[0].model._n_updates == 5


class Masked(Tagged):
    def action_masks(self):
        return np.arange(2) == self.t % 2

    def step(self, action):
        assert self.action_masks()[action]
        return super().step(action)


def test_masks_hold_in_the_actors_and_reach_the_buffer(in_process):
    model = distributed.learn(DQN("MlpPolicy", Masked(), use_masking=True, learning_starts=50, **SMALL), Masked, 200)
    batch = model.replay_buffer._sample_batch(1000, None, np.random)
    np.testing.assert_array_equal(batch.next_masks[:, 1], np.round(100 * batch.next_observations[:, 1]) % 2 == 1)


@pytest.mark.parametrize("policy", ["CnnPolicy", "MultiInputPolicy"])
def test_stacked_images_and_dicts_are_stored_as_they_were_seen(policy, in_process):
    make_env = SimpleMultiObsEnv if policy != "CnnPolicy" else lambda: FakeImageEnv(screen_height=40, screen_width=40)
    model, seen = DQN(policy, VecFrameStack(make_vec_env(make_env), 3), learning_starts=50, **SMALL), []
    note = AtStep(lambda callback: seen.append(callback.locals["new_obs"]))
    distributed.learn(model, make_env, 60, callback=note, chunk_size=7)
    stored = model.replay_buffer.next_observations
    if policy != "CnnPolicy":
        stored, seen = stored["img"], [observation["img"] for observation in seen]
    np.testing.assert_array_equal(stored[:60], seen)


@pytest.mark.parametrize(
    "stop", [lambda: False, lambda: signal.raise_signal(signal.SIGINT)], ids=["callback", "Ctrl-C"]
)
def test_a_stop_within_a_chunk_leaves_a_true_buffer(stop, in_process):
    model = DQN("MlpPolicy", Tagged(), gamma=1.0, n_steps=3, **SMALL)
    with contextlib.suppress(KeyboardInterrupt):
        distributed.learn(model, Tagged, 500, callback=AtStep(lambda c: stop() if c.num_timesteps == 45 else True))
    assert model.num_timesteps == model.replay_buffer.size() == 45
    assert_returns_stay_in_their_episodes(model.learn(20, reset_num_timesteps=False))


def test_a_nan_reward_is_never_stored(in_process):
    model = DQN("MlpPolicy", Tagged(), **SMALL)
    with pytest.raises(ValueError, match="NaN or infinite reward"):
        distributed.learn(model, lambda: Tagged(fail=lambda: np.nan), 100)
    assert not model.replay_buffer.size()


def test_a_worker_that_always_dies_is_an_error(in_process, monkeypatch):
    def die(*_):
        raise sys.modules["ray"].exceptions.RayActorError

    monkeypatch.setattr(distributed.workers.Worker, "serve", die)
    with pytest.raises(RuntimeError, match="Worker 0 died 3 times"), pytest.warns(UserWarning, match="is replaced"):
        distributed.learn(DQN("MlpPolicy", Tagged()), Tagged, 100, 1)
    assert len({worker.seed for worker in in_process}) == 3


def her():
    env = BitFlippingEnv(3)
    return DQN("MultiInputPolicy", env, replay_buffer_class=sb3.HerReplayBuffer, **SMALL)


@pytest.mark.parametrize(
    "make_model, options, words",
    [
        (her, {}, "`replay_buffer_class=HerReplayBuffer`"),
        (
            lambda: DQN("MlpPolicy", Tagged(), replay_buffer_class=ReplayBuffer),
            {},
            "`replay_buffer_class=ReplayBuffer`",
        ),
        (lambda: DQN("MlpPolicy", VecNormalize(make_vec_env(Tagged))), {}, "`VecNormalize`"),
        (lambda: DQN("MlpPolicy", make_vec_env(Tagged, 2)), {}, "`n_envs`"),
        (lambda: DQN("MlpPolicy", Tagged(), n_steps=5), {"chunk_size": 4}, "`chunk_size`"),
        (lambda: DQN("MlpPolicy", Tagged(), expert=threading.Lock().acquire), {}, "`expert`"),
        (lambda: DQN("MlpPolicy", Tagged()), {"n_workers": 0}, "`n_workers`"),
        (lambda: DQN("MlpPolicy", Tagged()), {"make_env": gym.make("CartPole-v1")}, "`make_env`"),
        (lambda: DQN("MlpPolicy", Tagged()), {"make_env": threading.Lock().acquire}, "`make_env`"),
        (lambda: sb3.DQN("MlpPolicy", Tagged()), {}, "off-policy model of sb3_ext"),
    ],
)
def test_what_cannot_work_is_refused_by_name_before_any_actor_starts(make_model, options, words, in_process):
    model = make_model()
    with pytest.raises((ValueError, TypeError), match=words):
        distributed.learn(model, **{"make_env": Tagged, "total_timesteps": 100, **options})
    assert not in_process


def test_without_ray_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"pip install '\.\[ray\]'"):
        distributed.learn(DQN("MlpPolicy", Tagged()), Tagged, 100)
    with pytest.raises(ImportError, match=r"pip install '\.\[ray\]'"):
        A3C("MlpPolicy", Tagged()).learn(100)


def test_a_worker_need_not_find_the_users_classes_by_name(in_process, monkeypatch):
    own = type("Own", (th.nn.Tanh,), {})
    model = DQN("MlpPolicy", "CartPole-v1", policy_kwargs={"activation_fn": own})
    monkeypatch.setattr("sb3_ext.saving.classes._candidates", lambda *_: [])  # As in another process.
    assert distributed.learn(model, lambda: gym.make("CartPole-v1"), 20, 1).num_timesteps >= 20


def test_actors_take_no_second_warm_up(in_process):
    class First(Explorer):
        def act(self, step):
            return np.zeros(1, int)

    model = DQN("MlpPolicy", Counter(), explorer=First, **{**SMALL, "learning_starts": 30})
    for _ in range(2):
        distributed.learn(model, Counter, 40, 1, chunk_size=2)
    assert model.replay_buffer.actions[:30].any() and not model.replay_buffer.actions[40:80].any()


@pytest.mark.parametrize("algorithm", [DQN, A3C])
def test_the_learner_has_the_history_of_all_workers_and_keeps_the_best(algorithm, in_process):
    def make_env():
        return gym.wrappers.NormalizeReward(Counter(length=3))

    keeper = KeepBest(make_env(), 1, 2)
    if algorithm is A3C:
        model = A3C("MlpPolicy", make_env=make_env, n_steps=4).learn(16, keeper)
    else:
        model = distributed.learn(
            DQN("MlpPolicy", make_env(), buffer_size=20), make_env, 16, chunk_size=4, callback=keeper
        )
    assert model.history["step"].tolist() == [3, 7, 10, 14]  # The two workers take turns of four steps.
    assert model.history["return"] == pytest.approx([3] * 4) and keeper.scores == {0: 3, 8: 3, 16: 3}


def test_each_actor_keeps_its_own_memory_across_chunks(in_process):
    model, shapes = DQN("MlpPolicy", Counter(length=9), memory=1, **SMALL), set()
    watch = AtStep(lambda callback: shapes.add(callback.locals["new_obs"].shape))
    distributed.learn(model, lambda: Counter(length=9), 60, callback=watch, chunk_size=4)
    inputs = model.replay_buffer._observations_at(np.arange(60))
    np.testing.assert_allclose(inputs[:, 4], 1 - 0.7 ** inputs[:, 0], atol=1e-6)  # The first average of its changes.
    assert inputs[:, 0].max() == 8 and shapes == {(1, 1)}
