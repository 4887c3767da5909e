"""The networks and the settings that `auto` gives to frames and boards."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import DtypeObservation
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

import sb3_ext
from sb3_ext import C51, DQN, IQN, PPO, QRDQN, SAC, TD3, Rainbow, evaluate, experts
from sb3_ext.algorithms import grid_presets
from sb3_ext.fused import operators
from sb3_ext.policies import BoardCNN, FrameCNN, GridsInDict, ImpalaCNN
from sb3_ext.policies.heads import CategoricalHead
from sb3_ext.policies.vision.frames import BackgroundRemoval
from tests.envs.test_grids import flags, pixels
from tests.helpers import Counter, Noise, action_space_for, box, reopened, weights

SOON = {"learning_starts": 20, "batch_size": 4, "buffer_size": 100, "train_freq": 2, "seed": 0}
SHORT_ROLLOUTS = {"n_steps": 16, "batch_size": 8, "n_epochs": 1, "seed": 0}


def quick(algorithm, space, action_space=None, **options):
    env = Noise(space, action_space or action_space_for(algorithm))
    if isinstance(env.action_space, spaces.Discrete):
        options["use_masking"] = False
    return algorithm.auto(env, **(SHORT_ROLLOUTS if algorithm is PPO else SOON), **options)


class FindTheMark(gym.Env):
    """One cell of a board is marked. The action that names its place pays 1, and ends the episode."""

    def __init__(self, shape, places, columns=None):
        self.observation_space = flags(1, *shape)
        self.places = places
        self.columns = columns or range(shape[1])
        self.action_space = spaces.Discrete({"rows": shape[0], "columns": shape[1], "cells": np.prod(shape)}[places])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        board = np.zeros(self.observation_space.shape, np.float32)
        _, height, width = board.shape
        row, column = self.np_random.integers(height), self.np_random.choice(self.columns)
        board[0, row, column] = 1
        self.answer = {"rows": row, "columns": column, "cells": row * width + column}[self.places]
        return board, {}

    def step(self, action):
        return np.zeros(self.observation_space.shape, np.float32), float(action == self.answer), True, False, {}


class FaintDot(gym.Env):
    """A faint dot on a fixed, busy background. Saying on which side it is pays 1."""

    def __init__(self, action_space):
        self.observation_space = pixels(40, 40)
        self.action_space = action_space
        self.background = np.random.default_rng(0).integers(0, 240, (40, 40), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.is_right = self.np_random.integers(2)
        row, column = self.np_random.integers(16, 20), self.np_random.integers(8, 12) + 18 * self.is_right
        frame = self.background.copy()
        frame[row : row + 3, column : column + 3] += 8
        return frame, {}

    def step(self, action):
        return self.background, float((np.asarray(action).item() > 0) == self.is_right), True, False, {}


@given(st.integers(1, 4), st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(4, 40), st.integers(4, 40)))
@pytest.mark.slow
def test_shrinking_bytes_takes_the_mean_of_each_block(factor, shape):
    images = np.random.default_rng(shape).integers(0, 256, shape, np.uint8)
    n_images, channels, height, width = shape
    rows, columns = height // factor, width // factor
    blocks = images[:, :, : rows * factor, : columns * factor].reshape(
        n_images, channels, rows, factor, columns, factor
    )
    expected = np.moveaxis(blocks.mean(axis=(3, 5)) / 255, 1, -1)
    for dtype in (th.uint8, th.float32, th.float64):
        np.testing.assert_allclose(
            operators.shrink(th.tensor(images, dtype=dtype), factor, 1 / 255), expected, atol=1e-6
        )


@pytest.mark.slow
@pytest.mark.parametrize("space", [pixels(40, 40), pixels(2, 40, 40)])
@pytest.mark.parametrize("normalize_images", [True, False])
def test_a_frame_means_the_same_in_any_dtype(space, normalize_images):
    model = quick(DQN, space, policy_kwargs={"normalize_images": normalize_images}).learn(24)
    frame = space.sample()
    np.testing.assert_allclose(model.q_values(frame.astype(np.float32)), model.q_values(frame), atol=1e-4)


def test_the_background_is_the_mean_of_the_training_frames_and_acting_leaves_it_alone():
    frames = 100 * th.rand(6, 5, 1) + 3 * th.randn(50, 4, 6, 5, 1, generator=th.Generator().manual_seed(0))
    layer = BackgroundRemoval((6, 5, 1))
    for batch in frames:
        layer(batch)
    with th.no_grad():
        layer(th.zeros(4, 6, 5, 1))
    result = layer.eval()(frames.flatten(0, 1))
    assert result.mean(dim=0).abs().max() < 1e-4
    assert result.std().item() == pytest.approx(0.5, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [DQN, SAC, PPO])
@pytest.mark.parametrize(
    "space, extractor",
    [
        (pixels(40, 48, 3), FrameCNN),
        (pixels(2, 84, 84, 1), FrameCNN),
        (flags(40, 40), FrameCNN),
        (spaces.Box(-1, 1, (6, 7), np.int8), BoardCNN),
        (spaces.Box(0, 2048, (5, 3, 1), np.int64), BoardCNN),
        (spaces.Dict(speed=box(2), map=flags(2, 5, 9), view=pixels(36, 36, 1), gear=spaces.Discrete(3)), GridsInDict),
    ],
)
def test_a_grid_is_learnt_on_the_fast_path_and_saved_whole(algorithm, space, extractor):
    model = quick(algorithm, space)
    before = weights(model)
    model.learn(32)
    assert model.policy.features_extractor_class is extractor and model.active_backend == "fused"
    assert (weights(model) != before).any()

    model.save(file := io.BytesIO())
    loaded = sb3_ext.load(file)
    observation = space.sample()
    assert np.array_equal(*(each.predict(observation, deterministic=True)[0] for each in (model, loaded)))
    th.testing.assert_close(loaded.policy.state_dict(), model.policy.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("space", [pixels(2, 84, 84), flags(2, 5, 3)])
def test_both_backends_learn_the_same_and_a_run_resumes_exactly(space):
    fused, plain = (quick(DQN, space, backend=backend, learning_rate=1e-4).learn(30) for backend in ("fused", "torch"))
    observation = space.sample()
    np.testing.assert_allclose(fused.q_values(observation), plain.q_values(observation), atol=2e-3)

    whole = quick(DQN, space).learn(30).learn(10, reset_num_timesteps=False)
    resumed = reopened(quick(DQN, space).learn(30)).learn(10, reset_num_timesteps=False)
    assert np.array_equal(weights(whole), weights(resumed))


@pytest.mark.slow
@pytest.mark.parametrize("space", [pixels(2, 84, 84), flags(2, 5, 3), spaces.Dict(a=flags(2, 5, 3), b=box(2))])
def test_a_network_is_exported_and_saved_alone(space, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = quick(DQN, space).learn(30)
    observation = space.sample()
    model.export_onnx(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    parts = observation if isinstance(observation, dict) else {"observation": observation}
    inputs = {each.name: parts[each.name][None] for each in session.get_inputs()}
    np.testing.assert_allclose(session.run(["q_values"], inputs)[0][0], model.q_values(observation), atol=1e-4)

    model.q_net.save(tmp_path / "network.pth")
    network = type(model.q_net).load(tmp_path / "network.pth")
    tensors = network.obs_to_tensor(observation)[0]
    with th.no_grad():
        assert th.equal(network(tensors), model.q_net(tensors))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [DQN, TD3, SAC, PPO])
def test_a_faint_dot_on_a_busy_background_is_found(algorithm):
    action_space = box() if algorithm in (TD3, SAC) else spaces.Discrete(2)
    options = {"n_steps": 128, "batch_size": 32} if algorithm is PPO else {}
    model = algorithm.auto(FaintDot(action_space), seed=0, **options).learn(1500)
    assert evaluate(model, FaintDot(action_space), 50, seed=0).mean() > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [DQN, C51, QRDQN, PPO])
def test_what_is_learnt_about_some_columns_holds_for_the_others(algorithm):
    options = {"n_steps": 128, "batch_size": 32} if algorithm is PPO else {}
    model = algorithm.auto(FindTheMark((3, 12), "columns", [2, 3, 5, 6, 8, 9]), seed=0, **options).learn(2000)
    assert evaluate(model, FindTheMark((3, 12), "columns", [4, 7]), 30, seed=0).mean() > 0.5  # Unshared weights give 0.


@pytest.mark.slow
@pytest.mark.parametrize("places", ["rows", "cells"])
def test_actions_may_name_rows_or_cells(places):
    model = DQN.auto(FindTheMark((5, 3), places), seed=0).learn(2000)
    assert evaluate(model, FindTheMark((5, 3), places), 30, seed=0).mean() > 0.9


def test_an_ambiguous_board_is_refused_until_the_user_settles_it():
    with pytest.raises(ValueError, match="channels_last"):
        quick(DQN, flags(6, 7, 8))
    model = quick(
        DQN, flags(6, 7, 8), spaces.Discrete(7), policy_kwargs={"features_extractor_kwargs": {"channels_last": True}}
    )
    extractor = model.q_net.features_extractor
    assert (extractor.channels, extractor.places) == (8, "columns")


def test_what_would_hide_a_grid_or_mislead_the_network_is_named():
    with pytest.raises(ValueError, match="side by side"):
        DQN.auto(VecFrameStack(DummyVecEnv([lambda: Noise(pixels(40, 40))]), 4))
    with pytest.raises(ValueError, match="has 6 rows, so 7 actions"):
        quick(DQN, flags(2, 6, 7), spaces.Discrete(7), policy_kwargs={"features_extractor_kwargs": {"places": "rows"}})
    with pytest.raises(ValueError, match="gets no convolution"):
        quick(DQN, flags(2, 3, 3), policy_kwargs={"features_extractor_kwargs": {"places": "cells"}})


def test_logs_of_a_board_of_flags_need_its_space():
    env = FindTheMark((5, 3), "rows")
    logs = experts.record(lambda boards: np.zeros(len(boards), int), DtypeObservation(env, np.uint8), 4)
    logs["observations"], logs["next_observations"] = logs["observations"] > 0, logs["next_observations"] > 0
    arguments = {"demonstrations": logs, "action_space": env.action_space}
    with pytest.raises(ValueError, match="Pass the environment's `observation_space`"):
        DQN.auto(None, **arguments)
    model = DQN.auto(None, observation_space=env.observation_space, **arguments)
    assert isinstance(model.q_net.features_extractor, BoardCNN)


@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_a_mask_may_have_the_shape_of_the_board(algorithm):
    space = spaces.Dict(board=flags(2, 5, 5), action_mask=spaces.Box(0, 1, (5, 5), np.int8))
    model = algorithm.auto(Noise(space, spaces.Discrete(25)))
    observation = {**space.sample(), "action_mask": np.zeros((5, 5), np.int8)}
    observation["action_mask"][3, 1] = 1
    assert model.predict(observation)[0] == 16
    assert sum(isinstance(module, BoardCNN) for module in model.policy.modules()) == (2 if algorithm is DQN else 1)


def test_the_users_choice_of_a_network_wins():
    def extractor(space, **options):
        return type(quick(DQN, space, **options).q_net.features_extractor)

    assert extractor(pixels(3, 40, 40), policy="CnnPolicy") is NatureCNN
    assert extractor(flags(2, 6, 7), policy_kwargs={"features_extractor_class": ImpalaCNN}) is ImpalaCNN
    assert extractor(flags(6, 7, 8), policy="MlpPolicy").__name__ == "FlattenExtractor"


def test_a_board_of_bytes_gets_twice_the_updates_of_a_board_of_flags():
    frequencies = [DQN.auto(Noise(space)).train_freq.frequency for space in (pixels(7, 7, 3), flags(7, 7, 3))]
    assert frequencies == [4, 8]


class WithOwnHead(DQN):
    def make_head(self):
        return CategoricalHead(5, -10, 10)


@pytest.mark.parametrize(
    "algorithm, action_space, options, expected",
    [
        (DQN, spaces.Discrete(3), {}, True),
        (DQN, spaces.Discrete(3), {"double_q": True}, False),
        (DQN, spaces.Discrete(3), {"expert": lambda boards: np.zeros(len(boards), int)}, False),
        (DQN, spaces.MultiDiscrete([2, 3]), {}, False),
        (WithOwnHead, spaces.Discrete(3), {}, False),
    ],
)
def test_auto_takes_munchausens_target_on_a_grid_only_where_it_fits(algorithm, action_space, options, expected):
    assert quick(algorithm, flags(2, 6, 7), action_space, **options).learn(30).munchausen is expected


def test_auto_leaves_out_munchausens_target_with_masks():
    space = spaces.Dict({"board": flags(2, 6, 7), "action_mask": spaces.MultiBinary(7)})
    model = DQN.auto(Noise(space, spaces.Discrete(7)))
    assert model.use_masking and not model.munchausen


def test_the_text_false_displaces_none_of_autos_settings():
    assert DQN.auto(Noise(flags(2, 6, 7)), double_q="false", use_masking="false").munchausen
    assert DQN.auto(Noise(box(3)), munchausen="false").double_q


def test_a_subclass_that_sets_double_q_does_not_inherit_munchausens_target_on_grids():
    class Double(DQN):
        registration = DQN.registration.extended({"double_q": True}, {})

    model = Double.auto(Noise(flags(2, 6, 7)), use_masking=False)
    assert model.double_q and not model.munchausen


def test_a_subclasss_presets_hold_on_grids_too():
    assert Rainbow.auto(Noise(flags(2, 6, 7))).double_q and not C51.auto(Noise(flags(2, 6, 7))).double_q


def test_what_a_subclass_sets_for_boards_holds_on_a_board_of_bytes_even_if_it_is_its_parents_value():
    by_grid = DQN.registration.extended({}, {}, auto_by_grid={"board": {"train_freq": 8}}).auto_by_grid
    settings = grid_presets.settings_for(by_grid, pixels(7, 7, 3))
    assert (settings["train_freq"], settings["target_update_interval"]) == (8, 500)


@pytest.mark.parametrize("algorithm", [DQN, SAC])
def test_the_buffer_for_large_frames_takes_at_most_two_gibibytes(algorithm):
    model = algorithm.auto(Noise(pixels(3, 210, 160), action_space_for(algorithm)))
    assert 1000 < model.buffer_size <= 2**31 // (3 * 210 * 160)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [DQN, QRDQN, IQN])
def test_values_stay_as_they_are_when_a_games_returns_grow(algorithm):
    env = Counter(length=1, spoil=lambda step, observation, _: (observation, 1.0 if step < 60 else 5.0))
    settings = {"center_returns": False, "learning_rate": 0.0, "learning_starts": 10, "train_freq": 1}
    model = algorithm.auto(env, **settings).learn(40)
    observation = np.zeros(1, np.float32)
    values, scale = model.q_values(observation), model.policy.auto_scale.returns.centre_and_unit()
    model.learn(200, reset_num_timesteps=False)
    assert model.policy.auto_scale.returns.centre_and_unit() == pytest.approx([0, 5 * scale[1]])
    np.testing.assert_allclose(model.q_values(observation), values, rtol=1e-4)
