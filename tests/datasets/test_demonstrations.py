"""Each form that `demonstrations=` takes, and what is refused."""

import json
import sys
from contextlib import nullcontext

import gymnasium as gym
import h5py
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_ext import DDPG, DQN, load
from sb3_ext.datasets.demonstrations import demonstration_buffer
from sb3_ext.datasets.transitions import checked_transitions
from sb3_ext.envs.actions import actions_for
from sb3_ext.experts import batched, record
from sb3_ext.utils import system_memory
from tests.helpers import Counter, Noise, box, small
from tests.sampling import sample


def push(observations):
    return np.full((len(observations), 1), 1.5)


def counted(episodes=2):
    return record(lambda observations: np.ones(len(observations)), Counter(length=3), episodes)


def test_arrays_and_file_give_the_same_scaled_transitions(tmp_path):
    arrays = record(push, "Pendulum-v1", 2, tmp_path / "shown", seed=0)
    for source in (arrays, tmp_path / "shown.npz", str(tmp_path / "shown")):
        shown = small(DDPG, "Pendulum-v1", demonstrations=source).replay_buffer.demonstrations
        np.testing.assert_array_equal(shown.observations[:, 0], arrays["observations"])
        assert shown.size() == 400 and (shown.actions == 0.75).all()
        assert shown.timeouts.nonzero()[0].tolist() == [199, 399]


def test_dict_and_image_observations_survive_a_file(tmp_path):
    space = spaces.Dict(image=spaces.Box(0, 255, (36, 36, 3), np.uint8), room=spaces.Discrete(4))
    arrays = record(batched(lambda observation: observation["room"] % 3), Noise(space), 2, tmp_path / "d.npz", seed=0)
    shown = small(DQN, Noise(space), "MultiInputPolicy", demonstrations=tmp_path / "d.npz").replay_buffer.demonstrations
    np.testing.assert_array_equal(shown.observations["image"][:, 0], arrays["observations"]["image"])
    np.testing.assert_array_equal(shown.actions.ravel(), arrays["observations"]["room"] % 3)


def test_an_sb3_buffer_that_wrapped_round_keeps_each_environments_order():
    source = sb3.DQN("MlpPolicy", make_vec_env(Counter, 2), buffer_size=8, learning_starts=99, train_freq=1).learn(14)
    model = small(DQN, Counter(), demonstrations=source.replay_buffer, n_steps=9, gamma=1.0)
    samples = model.replay_buffer.demonstrations._get_samples(np.arange(8))
    assert samples.observations.ravel().tolist() == [3, 4, 5, 6] * 2
    assert samples.rewards.ravel().tolist() == [4, 3, 2, 1] * 2


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes = [
        EpisodeBuffer(
            observations=np.arange(length + 1, dtype=np.float32)[:, None] * np.ones(4, np.float32),
            actions=np.arange(length) % 2,
            rewards=[2.0] * length,
            terminations=[False] * (length - 1) + [ends],
            truncations=[False] * (length - 1) + [not ends],
        )
        for length, ends in ((3, True), (2, False))
    ]
    dataset = minari.create_dataset_from_buffers("test/shown-v0", episodes, env=gym.make("CartPole-v1"))
    for source in (dataset, "test/shown-v0", tmp_path / "test" / "shown-v0"):
        model = small(DQN, "CartPole-v1", demonstrations=source, n_steps=5, gamma=1.0)
        samples = model.replay_buffer.demonstrations._get_samples(np.arange(5))
        assert samples.rewards.ravel().tolist() == [6, 4, 2, 4, 2]
        assert samples.dones.ravel().tolist() == [1, 1, 1, 0, 0]
        assert samples.next_observations[:, 0].tolist() == [3, 3, 3, 2, 2]
    with pytest.raises(FileNotFoundError, match=r"no local Minari dataset.*minari download test/absent-v0"):
        small(DQN, "CartPole-v1", demonstrations="test/absent-v0")

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "h5py", None)
        patch.delitem(sys.modules, "minari.dataset._storages.hdf5_storage")
        with pytest.raises(ImportError, match=r"minari\[hdf5\]"):
            small(DQN, "CartPole-v1", demonstrations="test/shown-v0")
    for name in ("main_data.hdf5", "metadata.json"):
        (tmp_path / "test/shown-v0/data" / name).write_bytes(b"")
        with pytest.raises(ValueError, match="test/shown-v0 cannot be used as a Minari dataset"):
            small(DQN, "CartPole-v1", demonstrations="test/shown-v0")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("missing", [None, "observation_space", "action_space"])
def test_a_minari_datasets_environment_is_never_made(tmp_path, monkeypatch, missing):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episode = minari.data_collector.EpisodeBuffer(
        observations=np.zeros((2, 4), np.float32), actions=[0], rewards=[1.0], terminations=[True], truncations=[False]
    )
    minari.create_dataset_from_buffers("test/made-v0", [episode], env=gym.make("CartPole-v1"))
    path = tmp_path / "test/made-v0/data/metadata.json"
    metadata = json.loads(path.read_text())
    spec = json.loads(metadata["env_spec"]) | {"entry_point": "os:makedirs", "kwargs": {"name": str(tmp_path / "ran")}}
    metadata |= dict.fromkeys(("env_spec", "eval_env_spec"), json.dumps(spec))
    path.write_text(json.dumps({name: value for name, value in metadata.items() if name != missing}))
    for source in ("test/made-v0", path.parent, path.parents[1]):
        with pytest.raises(ValueError, match="lacks the spaces") if missing else nullcontext():
            assert small(DQN, "CartPole-v1", demonstrations=source).replay_buffer.demonstrations.size() == 1
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["Dict", "Tuple"])
def test_minari_spaces_that_sb3_cannot_take_are_named(tmp_path, monkeypatch, kind):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    rows, space = np.zeros((2, 1), np.float32), gym.spaces.Tuple([box()])
    observations = (rows,)
    if kind == "Dict":
        observations, space = {"a": {"b": rows}}, gym.spaces.Dict(a=gym.spaces.Dict(b=box()))
    episode = minari.data_collector.EpisodeBuffer(
        observations=observations, actions=[0], rewards=[1.0], terminations=[True], truncations=[False]
    )
    spaces = {"observation_space": space, "action_space": gym.spaces.Discrete(2)}
    for source in (minari.create_dataset_from_buffers("test/odd-v0", [episode], **spaces), "test/odd-v0"):
        with pytest.raises(ValueError, match=f"holds a {kind} space"):
            small(DQN, "CartPole-v1", demonstrations=source)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_file_is_named_or_unharmed(tmp_path, save):
    save(path := tmp_path / "d.npz", **counted())
    like, content, refused = small(DQN, Counter()).replay_buffer, path.read_bytes(), 0
    for at in range(0, len(content), 5):
        for damaged in (content[:at], content[:at] + bytes([content[at] ^ 0x21]) + content[at + 1 :]):
            path.write_bytes(damaged)
            try:
                assert demonstration_buffer(
                    path, like, actions_for(like.action_space)
                ).rewards.ravel().tolist() == list(counted()["rewards"])
            except ValueError as error:
                assert str(path) in str(error)
                refused += 1
    assert refused > len(content) / 5


def test_a_file_is_judged_by_the_memory_and_not_by_how_well_it_packs(tmp_path, monkeypatch):
    np.savez_compressed(path := tmp_path / "d.npz", **counted(), screens=np.zeros(150 * 2**20, np.uint8))
    assert small(DQN, Counter(), demonstrations=path).replay_buffer.demonstrations.size() == 6
    monkeypatch.setattr(system_memory, "available_bytes", lambda: 100 * 2**20)
    with pytest.raises(ValueError, match=r"d\.npz.*would unpack to.*free memory"):
        small(DQN, Counter(), demonstrations=path)


def test_returns_stop_where_shuffled_rows_do_not_follow_each_other():
    shuffled = {name: values[[0, 1, 4, 3]] for name, values in counted().items()}
    shown = small(DQN, Counter(), demonstrations=shuffled, n_steps=3, gamma=1.0).replay_buffer.demonstrations
    assert shown._get_samples(np.arange(4)).rewards.ravel().tolist() == [2, 1, 1, 1]


@pytest.mark.parametrize(
    "change, message",
    [
        ({"actions": np.full(6, 2)}, "action 2.0, which is outside Discrete"),
        ({"actions": np.ones(5)}, r"shape \(5,\) where \(6,\)"),
        ({"observations": np.ones((6, 2))}, "`observations` has shape"),
        ({"rewards": np.full(6, np.nan)}, "`rewards` must hold finite"),
        ({"rewards": np.zeros(0)}, "no transitions"),
        ({"terminations": None}, "has no `terminations`"),
        ({"next_observations": None, "next_observation": np.ones(6)}, "has no `next_observations`"),
    ],
)
def test_bad_demonstrations_are_refused_at_construction(change, message):
    arrays = {name: values for name, values in {**counted(), **change}.items() if values is not None}
    with pytest.raises(ValueError, match=f"`demonstrations`.*{message}"):
        small(DQN, Counter(), demonstrations=arrays)


def test_a_file_with_pickled_arrays_is_refused(tmp_path):
    np.savez(tmp_path / "d.npz", **{**counted(), "rewards": np.array([{}] * 6)})
    with pytest.raises(ValueError, match="plain arrays"):
        small(DQN, Counter(), demonstrations=tmp_path / "d.npz")


@pytest.mark.parametrize("prioritized", [False, True])
def test_they_fill_their_share_are_never_overwritten_and_are_saved(prioritized, tmp_path):
    arrays = {**counted(), "rewards": np.full(6, 7.0)}
    model = small(DQN, Counter(), demonstrations=arrays, demo_ratio=0.25, buffer_size=16, prioritized=prioritized)
    model.learn(100).save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    resumed = load(tmp_path / "model", Counter())
    resumed.load_replay_buffer(tmp_path / "buffer", allow_pickle=False)
    for each in (model, resumed):
        batch = sample(each, 40)
        assert batch.rewards.tolist() == [7] * 10 + [1] * 30
    if prioritized:
        before, after = (m.replay_buffer.demonstrations._priorities.leaves[:6] for m in (model, resumed))
        assert (before == after).all() and len(set(before)) > 1


def test_actions_outside_a_box_are_refused():
    arrays = record(push, Counter(box(1, -2, 2), length=3), 1)
    with pytest.raises(ValueError, match="outside Box"):
        small(DDPG, Counter(box()), demonstrations=arrays)


def test_rows_without_next_observations_lead_to_the_row_below(tmp_path):
    row = np.arange(8)
    arrays = {"observations": row[:, None], "actions": row * 0, "rewards": row, "terminals": row == 2}
    arrays |= {"timeouts": row == 5, "action_masks": np.stack([row >= 0, row % 2], axis=1)}
    with h5py.File(tmp_path / "d.hdf5", "w") as file:
        file.update({**arrays, "infos/goal": row})
    for source in (arrays, tmp_path / "d.hdf5"):
        logs = checked_transitions(source, spaces.Box(0, 9, (1,)), actions_for(spaces.Discrete(2)), use_masking=True)
        assert logs.rewards.tolist() == logs.observations[:, 0].tolist() == [0, 1, 2, 3, 4, 6]
        assert logs.next_observations[:, 0].tolist() == [1, 2, 2, 4, 5, 7]
        assert (logs.terminated.nonzero()[0].tolist(), logs.truncated.nonzero()[0].tolist()) == ([2], [4, 5])
        assert logs.masks[:, 1, 1].tolist() == [1, 0, 0, 0, 1, 1]
