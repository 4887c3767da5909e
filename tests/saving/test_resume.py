"""Buffer files, and carrying on from them. tests/algorithms/test_combinations.py resumes across the options."""

import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer as StockBuffer
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise

from sb3_ext import A2C, DDPG, DQN, load
from sb3_ext.replay import ReplayBuffer
from tests.helpers import CONTINUOUS, FAMILIES, Counter, Noise, action_space_for, box, small, stop_at, weights
from tests.saving.test_model_files import Mark

pytestmark = pytest.mark.slow

RESUME = """
import pathlib, pickle, sys, numpy, torch, sb3_ext
torch.set_num_threads(1)
for folder in pathlib.Path(sys.argv[1]).iterdir():
    model = sb3_ext.load(folder / "model", pickle.loads((folder / "env").read_bytes()), force_reset=False)
    model.load_replay_buffer(folder / "buffer")
    model.learn(110 - model.num_timesteps, reset_num_timesteps=False)
    numpy.save(folder / "weights", model.policy.parameters_to_vector())
"""


def test_every_family_and_backend_resumes_bit_for_bit_in_a_new_process(tmp_path):
    def build(algorithm, backend):
        options = (
            {"action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2))} if algorithm in CONTINUOUS else {}
        )
        options |= {
            "prioritized": True,
            "n_steps": 3,
            "param_noise": True,
            "learning_rate": "lin_0.01",
            "train_freq": 4,
        }
        return small(algorithm, backend=backend, buffer_size=50, target_update_interval=7, **options)

    expected, stops = {}, iter([3, 12, 13, 49, 50, 57, 64, 101, 109, 110])
    for algorithm in FAMILIES:
        for backend in ("torch", "fused"):
            folder = tmp_path / f"{algorithm.__name__}-{backend}"
            expected[folder] = weights(build(algorithm, backend).learn(110))
            model = build(algorithm, backend).learn(110, stop_at(next(stops)))
            model.save(folder / "model")
            model.save_replay_buffer(folder / "buffer")
            (folder / "env").write_bytes(pickle.dumps(model.get_env()))
    subprocess.run([sys.executable, "-c", RESUME, tmp_path], cwd=Path(__file__).parents[2], check=True)
    for folder, whole in expected.items():
        np.testing.assert_array_equal(np.load(folder / "weights.npy"), whole, err_msg=folder.name)


@pytest.mark.parametrize("train_freq", [4, (1, "episode")])
def test_a_checkpoint_holds_its_last_step_and_does_not_disturb_the_run(train_freq, tmp_path):
    def build():
        return small(DQN, Counter(length=9), prioritized=True, train_freq=train_freq, gradient_steps=-1)

    whole = weights(build().learn(60))
    assert (weights(build().learn(60, CheckpointCallback(22, tmp_path, save_replay_buffer=True))) == whole).all()
    env = make_vec_env(lambda: Counter(length=9))
    env.reset()
    for _ in range(22):
        env.step([0])
    model = DQN.load(tmp_path / "rl_model_22_steps", env, force_reset=False)
    model.load_replay_buffer(tmp_path / "rl_model_replay_buffer_22_steps.pkl")
    assert model.replay_buffer.size() == 22
    assert (weights(model.learn(38, reset_num_timesteps=False)) == whole).all()


def test_her_resumes_bit_for_bit(tmp_path):
    def build():
        keywords = {"copy_info_dict": True, "goal_selection_strategy": sb3.her.GoalSelectionStrategy.EPISODE}
        options = {"replay_buffer_class": sb3.HerReplayBuffer, "replay_buffer_kwargs": keywords, "buffer_size": 30}
        env = BitFlippingEnv(4, continuous=True)
        return small(DDPG, env, "MultiInputPolicy", **options)

    whole, model = weights(build().learn(60)), build().learn(60, stop_at(41))
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    resumed = load(tmp_path / "model", model.get_env(), force_reset=False)
    resumed.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=False)
    assert (weights(resumed.learn(19, reset_num_timesteps=False)) == whole).all()


def test_without_its_buffer_a_model_warms_up_again(tmp_path):
    small(DQN).learn(30).save(tmp_path / "model")
    model = load(tmp_path / "model", Noise())
    model.learn(6, reset_num_timesteps=False)
    assert model.learn(4, reset_num_timesteps=False)._n_updates == 20
    assert model.learn(3, reset_num_timesteps=False)._n_updates == 23


def test_only_filled_rows_are_saved():
    small(DQN, buffer_size=10**6, prioritized=True).learn(20).save_replay_buffer(file := io.BytesIO())
    assert len(file.getvalue()) < 10_000


@pytest.mark.parametrize("library", ["sb3_ext", "sb3"])
@pytest.mark.parametrize("env, name", [(make_vec_env(Noise, 2), "n_envs"), (Counter(), "observation_space")])
def test_a_buffer_from_elsewhere_is_refused_and_the_old_one_kept(library, env, name, tmp_path):
    (DQN if library == "sb3_ext" else sb3.DQN)("MlpPolicy", env, buffer_size=20).learn(8).save_replay_buffer(
        tmp_path / "b"
    )
    model = small(DQN).learn(5)
    with pytest.raises(ValueError, match=f"was filled with `{name}`"):
        model.load_replay_buffer(tmp_path / "b")
    assert model.replay_buffer.size() == 5


@pytest.mark.parametrize("lean, first", [(False, 4), (True, 5)])
def test_sb3s_own_files_load_with_our_options(lean, first, tmp_path):
    options = {"optimize_memory_usage": lean, "replay_buffer_kwargs": {"handle_timeout_termination": False}}
    sb3.DQN("MlpPolicy", Counter(), buffer_size=8, **options).learn(12).save_replay_buffer(tmp_path / "buffer")
    model = small(DQN, Counter(), prioritized=True, n_steps=2, gamma=1.0)
    model.load_replay_buffer(tmp_path / "buffer")
    samples = model.replay_buffer.sample(64)
    pairs = set(zip(samples.observations.ravel().tolist(), samples.next_observations.ravel().tolist(), strict=True))
    assert pairs == {(start, min(start + 2, 12)) for start in range(first, 12)}


class Mine(ReplayBuffer):
    pass


@pytest.mark.parametrize("buffer_class", [StockBuffer, Mine])
def test_other_buffer_classes(buffer_class, tmp_path):
    model, other = (small(DQN, replay_buffer_class=buffer_class, buffer_size=16) for _ in range(2))
    model.learn(20).save_replay_buffer(tmp_path / "buffer")
    other.load_replay_buffer(tmp_path / "buffer")
    assert type(other.replay_buffer) is buffer_class
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts", "pos", "full"):
        np.testing.assert_array_equal(getattr(other.replay_buffer, name), getattr(model.replay_buffer, name))


@pytest.mark.parametrize("algorithm", [DQN, sb3.DQN], ids=["ours", "SB3's"])
@pytest.mark.parametrize(
    "column, value, message",
    [
        ("rewards", np.nan, "NaN"),
        ("observations", np.inf, "NaN"),
        ("actions", 3, "outside"),
        ("actions", -1, "outside"),
    ],
)
def test_a_buffer_with_impossible_values_is_refused(algorithm, column, value, message, tmp_path):
    filled = algorithm("MlpPolicy", Noise(), buffer_size=20).learn(8)
    getattr(filled.replay_buffer, column)[3] = value
    filled.save_replay_buffer(tmp_path / "buffer")
    model = small(DQN).learn(5)
    with pytest.raises(ValueError, match=rf"buffer\.pkl .*{message}"):
        model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer.size() == 5


@pytest.mark.parametrize("changed", [None, "observations", "terminations"])
def test_only_the_same_demonstrations_give_way_to_those_in_a_loaded_buffer(changed):
    states = np.arange(15, dtype=np.float32).reshape(5, 3) / 15
    logs = {"observations": states[:-1], "next_observations": states[1:], "actions": np.arange(4) % 3}
    logs.update(rewards=np.ones(4), terminations=np.zeros(4))
    small(DQN, demonstrations=logs, prioritized=True).learn(20).save_replay_buffer(file := io.BytesIO())
    given = logs if changed is None else {**logs, changed: 1 - logs[changed]}
    model = small(DQN, demonstrations=given, prioritized=True)
    file.seek(0)
    model.load_replay_buffer(file)
    held = model.replay_buffer.demonstrations
    np.testing.assert_array_equal(held.observations[:, 0], given["observations"])
    np.testing.assert_array_equal((held.dones - held.timeouts).ravel(), given["terminations"])
    assert (np.ptp(held.get_state()["priorities"]["leaves"]) > 0) == (changed is None)


def test_bad_buffer_files(tmp_path):
    model, path = small(DQN).learn(12), tmp_path / "buffer.pkl"
    path.write_bytes(pickle.dumps(Mark(tmp_path / "mark")))
    with pytest.raises(ValueError, match="allow_pickle=True"):
        model.load_replay_buffer(path)
    assert not (tmp_path / "mark").exists()
    model.save_replay_buffer(path)
    with pytest.raises(ValueError, match="is not a model"):
        load(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ValueError, match=r"buffer\.pkl is truncated"):
        model.load_replay_buffer(path)
    model.save(path)
    with pytest.raises(ValueError, match="is not a replay buffer"):
        model.load_replay_buffer(path)


def test_a_plain_environment_resumes_mid_episode(tmp_path):
    env = Counter()
    model = small(DQN, env).learn(40, stop_at(17))
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    resumed = load(tmp_path / "model", env, force_reset=False)
    resumed.load_replay_buffer(tmp_path / "buffer")
    assert (weights(resumed.learn(23, reset_num_timesteps=False)) == weights(small(DQN, Counter()).learn(40))).all()


def test_hers_infos_are_not_held_to_the_limit_of_data(tmp_path, monkeypatch):
    monkeypatch.setattr("sb3_ext.saving.archive.MAX_JSON_BYTES", 10_000)
    options = {"replay_buffer_class": sb3.HerReplayBuffer, "replay_buffer_kwargs": {"copy_info_dict": True}}
    model = small(DQN, BitFlippingEnv(4), "MultiInputPolicy", learning_starts=999, **options).learn(300)
    before = [info["is_success"] for info in model.replay_buffer.infos[:300, 0]]
    model.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=False)
    assert [info["is_success"] for info in model.replay_buffer.infos[:300, 0]] == before and any(before)


def test_sb3s_images_share_their_frames_once_loaded(tmp_path):
    env = Noise(sb3.common.envs.FakeImageEnv(20, 20, channel_first=True).observation_space)
    stock = sb3.DQN("MlpPolicy", env, buffer_size=8).learn(8)
    stock.save_replay_buffer(tmp_path / "buffer")
    model = small(DQN, env, buffer_size=8)
    model.load_replay_buffer(tmp_path / "buffer")
    assert "pool" in model.replay_buffer.get_state()["observations"]
    np.testing.assert_array_equal(model.replay_buffer.next_observations, stock.replay_buffer.next_observations)


@pytest.mark.parametrize("stop", [2, 14, 20, 58])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"exploration_eps": 0.5, "exploration_eps_jitter": 0.2},
        {"use_sde": True},
        {"use_sde": True, "sde_sample_freq": 3},
    ],
)
@pytest.mark.parametrize("through_file", [False, True])
def test_a2c_resumes_within_a_rollout(stop, options, through_file):
    def build():
        env = make_vec_env(lambda: Noise(action_space=box(2) if "use_sde" in options else None), 2)
        return A2C("MlpPolicy", env, "lin_0.01", seed=0, **options)

    whole, model = weights(build().learn(60)), build().learn(60, stop_at(stop))
    if through_file:
        model.save(file := io.BytesIO())
        model = load(file, model.get_env(), force_reset=False)
    assert (weights(model.learn(60 - stop, reset_num_timesteps=False)) == whole).all()


@pytest.mark.parametrize("algorithm", [A2C, DDPG])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("in_dict", [False, True])
def test_a_cnn_resumes_bit_for_bit(algorithm, channels, in_dict):
    def build():
        image, policy = spaces.Box(0, 255, (48, 48, channels), np.uint8), "MultiInputPolicy" if in_dict else "CnnPolicy"
        space = spaces.Dict(image=image, x=box(2)) if in_dict else image
        env = make_vec_env(lambda: Noise(space, action_space_for(algorithm)), 2)
        return A2C(policy, env, seed=0) if algorithm is A2C else small(algorithm, env, policy)

    whole, model = weights(build().learn(30)), build().learn(30, stop_at(20))
    model.save(file := io.BytesIO())
    resumed = load(file, model.get_env(), force_reset=False)
    if algorithm is not A2C:
        resumed.replay_buffer = model.replay_buffer
    assert (weights(resumed.learn(10, reset_num_timesteps=False)) == whole).all()


@pytest.mark.parametrize("algorithm", [DQN, A2C])
@pytest.mark.parametrize("counts_on", [False, True])
def test_a_seeded_run_meets_new_episodes_after_each_load_and_still_repeats(algorithm, counts_on):
    def first_observations():
        model, seen = A2C("MlpPolicy", Noise(), seed=0) if algorithm is A2C else small(DQN), []
        for _ in range(3):
            seen.append([])
            model.learn(
                20, lambda names, _: seen[-1].append(names["new_obs"][0, 0]) or True, reset_num_timesteps=not counts_on
            )
            model.save(file := io.BytesIO())
            model = load(file, Noise())
        return [part[0] for part in seen]

    assert len(set(first := first_observations())) == 3 and first == first_observations()


def test_a_buffer_keeps_its_class_in_a_model_of_another(tmp_path, monkeypatch):
    own = type("FromScript", (ReplayBuffer,), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "FromScript", own, raising=False)
    small(DQN, replay_buffer_class=own).learn(12).save_replay_buffer(tmp_path / "buffer")
    (model := small(DQN)).load_replay_buffer(tmp_path / "buffer")
    assert (type(model.replay_buffer).__name__, model.replay_buffer.size()) == ("FromScript", 12)
