"""Environments of other packages: their observations, their masks and their ids."""

import io
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from sb3_ext import A2C, DQN, evaluate, load
from sb3_ext.experts import batched, record
from sb3_ext.wrappers import DelayedStart
from tests.helpers import Counter, Noise, box, small

SOON = {"learning_starts": 20, "batch_size": 4, "buffer_size": 200, "seed": 0, "policy_kwargs": {"net_arch": [8]}}
VECTORS = {
    "single": lambda make: make(),
    "SB3's": lambda make: DummyVecEnv([make] * 3),
    **{mode.name: lambda make, mode=mode: SyncVectorEnv([make] * 3, autoreset_mode=mode) for mode in AutoresetMode},
}


def reloaded(model):
    model.save(file := io.BytesIO())
    return load(file)


@pytest.mark.parametrize("kind", VECTORS)
def test_blackjack(kind):
    model = DQN.auto(VECTORS[kind](partial(gym.make, "Blackjack-v1")), **SOON).learn(40)
    buffer = model.replay_buffer
    rows = np.arange(buffer.size())
    stuck = (buffer.actions[rows, :, 0] == 0) & (buffer.dones[rows] > 0)  # Sticking ends the game on the same cards.
    assert stuck.sum() > 5 and (buffer.observations[rows][stuck] == buffer.next_observations[rows][stuck]).all()
    hands, loaded = [(14, 10, 0), (20, 2, 1), (5, 7, 0)], reloaded(model)
    each = np.array([model.q_values(np.array(hand)) for hand in hands])
    np.testing.assert_allclose([loaded.q_values(hand) for hand in hands], each, atol=1e-6)
    np.testing.assert_allclose(
        loaded.q_values(tuple(np.array(hands).T)), each, atol=1e-6
    )  # As a vector env gives them.
    assert set(evaluate(loaded, "Blackjack-v1", 5, seed=0)) <= {-1, 0, 1}


def test_a_rule_for_blackjack_scores_what_it_does_by_hand():
    rule, env, expected = batched(lambda hand: int(hand[0] < 17)), gym.make("Blackjack-v1"), []
    for episode in range(20):
        hand, done = env.reset(seed=None if episode else 3)[0], False
        while not done:
            hand, reward, done, _, _ = env.step(int(hand[0] < 17))
        expected.append(reward)
    assert evaluate(rule, "Blackjack-v1", 20, seed=3).tolist() == expected
    logs = record(rule, "Blackjack-v1", 20, seed=3)
    assert logs["rewards"].sum() == sum(expected)
    small(DQN, "Blackjack-v1", "MultiInputPolicy", expert=rule, demonstrations=logs).learn(15)
    assert A2C("MlpPolicy", "Blackjack-v1").learn(5).predict((14, 10, 0))[0] in (0, 1)


class Words(spaces.Space):
    def __eq__(self, other):
        return isinstance(other, Words)


class Dial(spaces.Discrete):
    pass


class Nested(Counter):
    def __init__(self):
        super().__init__(length=3)
        level = spaces.Space((), np.float32)
        self.observation_space = spaces.Dict(arm=spaces.Tuple([box(1, 0, 9), Dial(4)]), level=level, mission=Words())

    def seen(self):
        return {"arm": (np.float32([self.steps]), self.steps), "level": 2.0 * self.steps, "mission": "go"}

    def reset(self, **options):
        super().reset(**options)
        return self.seen(), {}

    def step(self, action):
        _, *results = super().step(action)
        return self.seen(), *results


def test_a_dict_with_a_tuple_and_spaces_of_its_own(tmp_path):
    with pytest.warns(UserWarning, match="does not see `mission`"):
        model = DQN.auto(env := Nested(), **SOON).learn(24)
    stored = {key: rows[:3].ravel().tolist() for key, rows in model.replay_buffer.next_observations.items()}
    assert stored == {"arm/0": [1, 2, 3], "arm/1": [1, 2, 3], "level": [2, 4, 6]}
    flat = {"arm/0": np.float32([[1]]), "arm/1": np.array([1]), "level": np.float32([[2]])}
    env.reset()
    np.testing.assert_allclose(reloaded(model).q_values(env.step(0)[0]), model.q_values(flat)[0], atol=1e-6)
    assert evaluate(model, Nested(), 1).tolist() == [3]
    record(lambda seen: seen["arm/1"] % 2, Nested(), 1, tmp_path / "logs.npz")
    with pytest.warns(UserWarning, match="mission"):
        assert DQN.auto(Nested(), demonstrations=tmp_path / "logs.npz").replay_buffer.demonstrations.size() == 3
    env.observation_space = Words()
    with pytest.raises(ValueError, match="observation space has a Words"):
        DQN.auto(env)


def test_a_tiny_image_in_a_dict_is_read_as_a_vector():
    space = spaces.Dict(image=spaces.Box(0, 255, (4, 4, 3), np.uint8), direction=spaces.Discrete(4))
    model, seen = DQN.auto(Noise(space), **SOON).learn(24), space.sample()
    assert model.q_net.features_dim == 4 * 4 * 3 + 4
    np.testing.assert_array_equal(reloaded(model).q_values(seen), model.q_values(seen))


class Turns(gym.Env):
    """Only the action `position % 4` is allowed. Episodes start anywhere, and reach a time limit or allow nothing."""

    action_space = spaces.Discrete(4)

    def __init__(self, where):
        self.where, self.mask, self.info = where, np.zeros(4, np.int8), {}
        masks = {"action_mask": spaces.Box(0, 1, (4,), np.int8)} if where == "observation" else {}
        self.observation_space = spaces.Dict(position=box(1, 0, 99), **masks)

    def seen(self, is_over=False):
        self.mask[:] = (np.arange(4) == self.position % 4) & (not is_over)
        observation = {"position": np.float32([self.position])}
        (observation if self.where == "observation" else self.info)["action_mask"] = self.mask
        return observation

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position = int(self.np_random.integers(4))
        return self.seen(), self.info

    def step(self, action):
        assert self.mask[action]
        self.position += 1
        is_over = self.np_random.random() < 0.2
        return self.seen(is_over), 1.0, is_over, self.position == 6, self.info


MASKED = VECTORS | {
    "normalised": lambda make: VecNormalize(DummyVecEnv([make] * 2)),
    "processes": lambda make: SubprocVecEnv([make] * 2, "fork"),
}


@pytest.mark.slow
@pytest.mark.parametrize("where", ["observation", "info"])
@pytest.mark.parametrize("kind", MASKED)
def test_masks_in_the_observation_or_in_info(kind, where):
    env, options = MASKED[kind](partial(Turns, where)), {"use_masking": True} if where == "info" else {}
    model = DQN.auto(env, **options, **SOON).learn(60).learn(30, reset_num_timesteps=False)
    buffer = model.replay_buffer
    rows = np.arange(buffer.size())
    is_step = np.ones_like(buffer.dones[rows], bool) if buffer.gaps is None else ~buffer.gaps[rows]
    goes_on = is_step & (buffer.dones[rows] == buffer.timeouts[rows])
    assert buffer.timeouts[rows].sum() > 2
    for side, (seen, kept) in enumerate([(buffer.observations, is_step), (buffer.next_observations, goes_on)]):
        np.testing.assert_array_equal(
            buffer._masks[rows, :, side][kept], seen["position"][rows][kept] % 4 == np.arange(4)
        )
    assert evaluate(model, env, 6).min() >= 1 and evaluate(model, Turns(where), 2).min() >= 1
    env.close()


@pytest.mark.parametrize("where", ["observation", "info"])
def test_rules_recordings_and_delays_get_those_masks(where):
    def rule(observations, action_masks):
        return action_masks.argmax(axis=1)

    assert evaluate(rule, Turns(where), 3).min() >= 1
    logs = record(rule, Turns(where), 5, seed=0)
    assert (logs["action_masks"].argmax(axis=1) == logs["observations"]["position"].ravel() % 4).all()
    if where == "observation":
        del logs["action_masks"], logs["next_action_masks"]
    model = DQN.auto(Turns(where), use_masking=True, demonstrations=logs, **SOON).learn(22)
    for policy in (None, model):
        assert DelayedStart(Turns(where), 2, policy, 2).reset(seed=0)[1]["start_delay"] == 2


@pytest.mark.slow
def test_predict_and_onnx_take_the_mask_from_the_observation():
    model = reloaded(DQN.auto(Turns("observation"), **SOON))
    batch = {"position": np.zeros((4, 1), np.float32), "action_mask": np.eye(4, dtype=np.int8)}
    assert model.predict(batch)[0].tolist() == [0, 1, 2, 3]
    assert model.predict({key: rows[2] for key, rows in batch.items()})[0] == 2
    runtime = pytest.importorskip("onnxruntime")
    model.export_onnx(file := io.BytesIO())
    assert runtime.InferenceSession(file.getvalue()).run(["action"], batch)[0].tolist() == [0, 1, 2, 3]


def test_a_run_with_masks_in_info_resumes_in_mid_episode():
    model = DQN.auto(env := Turns("info"), use_masking=True, **SOON).learn(1)
    model.save(file := io.BytesIO())
    assert load(file, env, force_reset=False).learn(9, reset_num_timesteps=False).history["step"].size


def test_taxi_needs_to_be_asked():
    (taxi,) = (name for name in gym.registry if name.startswith("Taxi"))
    assert not DQN.auto(taxi).use_masking
    model = DQN.auto(make_vec_env(taxi, 2, env_kwargs={"max_episode_steps": 9}), use_masking=True, **SOON).learn(40)
    assert set(model.history["return"]) == {-9}  # A pick-up or drop-off that is barred would cost 10.


def test_an_id_is_made_without_a_render_mode():
    small(DQN, "CartPole-v1").save(file := io.BytesIO())
    for model in (DQN.auto("CartPole-v1"), A2C("MlpPolicy", "CartPole-v1"), load(file, "CartPole-v1")):
        assert model.get_env().get_attr("render_mode") == [None]
