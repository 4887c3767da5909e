"""Gymnasium's vector environments give the transitions that SB3's do, in each autoreset mode."""

import copy
from collections import Counter as Tally
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import RecordEpisodeStatistics
from gymnasium.wrappers import vector as wrappers
from stable_baselines3.common.buffers import ReplayBuffer as StockBuffer
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ext import DQN, TD3, evaluate, load
from sb3_ext.envs.vec_envs import as_vec_env
from sb3_ext.wrappers import FinalActionMask
from tests.helpers import CONTINUOUS, DISCRETE, Each, Noise, action_space_for, box, small, stop_at, weights
from tests.sampling import sample

LENGTHS = (1, 3, 4, 7)
modes = pytest.mark.parametrize("mode", AutoresetMode)


class Numbered(gym.Env):
    """Observes its episodes' length, the episode and the step. Every second episode ends at a time limit."""

    observation_space, action_space = box(3, 0, 1000), gym.spaces.Discrete(3)

    def __init__(self, length):
        self.length, self.episode, self.taken = length, 0, 0

    def observe(self):
        return np.array([self.length, self.episode, self.steps], np.float32)

    def action_masks(self):
        """Nothing is allowed after a termination."""
        return (np.arange(3) != self.steps % 3) & (self.steps < self.length or self.episode % 2 == 0)

    def reset(self, seed=None, options=None):
        self.steps, self.episode = 0, self.episode + 1
        return self.observe(), {}

    def step(self, action):
        self.steps, self.taken = self.steps + 1, self.taken + 1
        ended, limited = self.steps == self.length, self.episode % 2 == 0
        return self.observe(), 10.0 + self.steps, ended and not limited, ended and limited, {"step": self.steps}


def vector(mode=AutoresetMode.NEXT_STEP, lengths=LENGTHS, kind=SyncVectorEnv, **options):
    return kind([partial(Numbered, length) for length in lengths], autoreset_mode=mode, **options)


def stock():
    return DummyVecEnv([partial(Numbered, length) for length in LENGTHS])


def drawn(model):
    """By observation: all else that a learner gets with it."""
    batch = sample(model, 5000)
    rest = [batch.next_observations, batch.rewards, batch.discounts]
    if batch.masks is not None:
        rest += [batch.masks, batch.next_masks * (batch.discounts > 0)[:, None]]
    return dict(zip(map(tuple, batch.observations.tolist()), np.column_stack(rest).tolist(), strict=True))


@pytest.mark.slow
@modes
@pytest.mark.parametrize(
    "options", [{}, {"n_steps": 3, "use_masking": True}, {"prioritized": True, "priority_alpha": 0}]
)
def test_the_transitions_are_those_of_a_dummy_vec_env(mode, options):
    env = vector(mode, copy=False)
    model, reference = small(DQN, env, **options).learn(150), small(DQN, stock(), **options).learn(400)
    ours, theirs = drawn(model), drawn(reference)
    assert len(ours) == model.num_timesteps == sum(env.get_attr("taken"))
    open_episodes = {(length, episode) for length, episode in zip(LENGTHS, env.get_attr("episode"), strict=True)}
    assert ours.keys() <= theirs.keys()
    assert all(ours[key] == theirs[key] for key in ours if key[:2] not in open_episodes)
    returns = {length: 10 * length + length * (length + 1) / 2 for length in LENGTHS}
    assert {(info["l"], info["r"]) for info in model.ep_info_buffer} == returns.items()


def test_each_transition_is_drawn_as_often_also_once_the_buffer_has_wrapped():
    model = small(DQN, vector(), buffer_size=40).learn(100)
    counts = Tally(map(tuple, sample(model, 30_000).observations.tolist()))
    assert len(counts) == np.count_nonzero(~model.replay_buffer.gaps) < 40
    assert max(counts.values()) < 1.25 * min(counts.values())


@pytest.mark.parametrize("lengths", [(3,), (3, 3)])
def test_environments_that_end_together_leave_no_gap(lengths):
    model = small(DQN, vector(lengths=lengths)).learn(24)
    assert model.replay_buffer.gaps is None and {info["l"] for info in model.ep_info_buffer} == {3}
    assert model.replay_buffer.observations[:6, 0, 2].tolist() == [0, 1, 2, 0, 1, 2]


@modes
def test_callbacks_get_sb3s_infos_and_an_update_follows_each_true_step(mode):
    ends, options = [], {"learning_starts": 0, "gradient_steps": -1}
    look = Each(lambda c: ends.extend(np.array(c.locals["infos"])[c.locals["dones"]]))
    model = small(DQN, vector(mode), **options).learn(60, look)
    assert model._n_updates == model.num_timesteps and len(ends) == model._episode_num > 10
    for info in ends:
        length, episode, step = info["terminal_observation"]
        assert info["step"] == info["episode"]["l"] == step == length
        assert info["TimeLimit.truncated"] == (episode % 2 == 0)


@modes
def test_evaluate_counts_whole_episodes(mode):
    model = small(DQN, vector(mode), use_masking=True)
    assert sorted(evaluate(model, vector(mode), 8)) == [11, 11, 36, 36, 50, 50, 98, 98]


def singly(wrapper, mode):
    return SyncVectorEnv([lambda n=length: wrapper(Numbered(n)) for length in LENGTHS], autoreset_mode=mode)


def clipped(env):
    return wrappers.ClipReward(env, 1, 1)


WRAPPED = {
    "statistics": lambda mode: wrappers.RecordEpisodeStatistics(vector(mode)),
    "under another key": lambda mode: wrappers.RecordEpisodeStatistics(vector(mode), stats_key="game"),
    "list": lambda mode: wrappers.DictInfoToList(vector(mode)),
    "both": lambda mode: wrappers.DictInfoToList(wrappers.RecordEpisodeStatistics(vector(mode))),
    "clipped outside": lambda mode: clipped(wrappers.RecordEpisodeStatistics(vector(mode))),
    "normalized rewards": lambda mode: wrappers.NormalizeReward(vector(mode)),
    "monitors": lambda mode: clipped(singly(Monitor, mode)),
    "single statistics": lambda mode: clipped(singly(partial(RecordEpisodeStatistics, stats_key="game"), mode)),
}


@pytest.mark.slow
@modes
@pytest.mark.parametrize("name", WRAPPED)
def test_returns_and_transitions_are_true_under_gymnasiums_wrappers(mode, name):
    model = small(DQN, WRAPPED[name](mode), use_masking=True, learning_starts=999).learn(100)
    assert {(info["l"], info["r"]) for info in model.ep_info_buffer} == {(1, 11), (3, 36), (4, 50), (7, 98)}
    assert sorted(evaluate(model, WRAPPED[name](mode), 8)) == [11, 11, 36, 36, 50, 50, 98, 98]
    for (length, episode, step), rest in drawn(model).items():
        assert rest[:3] == [length, episode, step + 1] and (rest[4] == 0) == (step + 1 == length and episode % 2)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED])
def test_an_observation_wrapper_changes_each_observation_once(mode):
    noise = np.random.default_rng(0)
    env = wrappers.TransformObservation(vector(mode), lambda rows: rows + noise.random(rows.shape, np.float32) / 2)
    buffer = small(DQN, env, learning_starts=999).learn(100).replay_buffer
    starts, ends = buffer.observations[:25], buffer.next_observations[:25]
    is_step = np.ones((25, 4), bool) if buffer.gaps is None else ~buffer.gaps[:25]
    assert (np.floor(ends) == np.floor(starts) + np.array([0, 0, 1]))[is_step].all()
    assert (ends[:-1] == starts[1:])[buffer.dones[:24] == 0].all()


class Batched(gym.vector.VectorEnv):
    """Counts to 3 and to 5 in one array. It follows one autoreset mode, and may state another."""

    num_envs, single_observation_space, single_action_space = 2, box(1, 0, 9), gym.spaces.Discrete(2)

    def __init__(self, follows, states, key="final_obs", keep=np.copy):
        self.follows, self.key, self.keep = follows, key, keep
        self.metadata = {} if states is None else {"autoreset_mode": states}
        self.counts, self.ended, self.rewards = np.zeros((2, 1), np.float32), np.zeros(2, bool), np.zeros(2)

    def reset(self, seed=None, options=None):
        rows = options["reset_mask"] if options and self.follows == "Disabled" else slice(None)
        self.counts[rows] = self.ended[rows] = 0
        return self.counts, {}

    def step(self, actions):
        self.rewards[:] = ~self.ended if self.follows == "NextStep" else 1
        self.counts[:, 0] = (self.counts[:, 0] + 1) * self.rewards
        self.ended[:], info = self.counts[:, 0] >= [3, 5], {}
        if self.follows == "SameStep":
            info = {self.key: self.keep(self.counts)} if self.key else {}
            self.counts[self.ended] = 0
        return self.counts, self.rewards, np.zeros(2, bool), self.ended, info


@pytest.mark.parametrize("follows", [mode.value for mode in AutoresetMode])
@pytest.mark.parametrize("states", [None, "sometimes", *AutoresetMode])
@pytest.mark.parametrize("key", ["final_obs", "final_observation", None])
def test_a_mode_that_is_not_stated_truly_is_refused(follows, states, key):
    env = Batched(follows, states, key)
    if states != AutoresetMode(follows) or (follows == "SameStep" and key is None):
        with pytest.raises(ValueError, match="autoreset"):
            small(DQN, env, learning_starts=999).learn(60)
    else:
        model = small(DQN, env, learning_starts=999).learn(60)
        assert {start: rest[:2] for start, rest in drawn(model).items()} == {(n,): [n + 1, 1] for n in range(5)}
        assert sorted(evaluate(model, env, 4)) == [3, 3, 5, 5]


def test_a_final_observation_that_the_reset_overwrote_is_refused():
    with pytest.raises(ValueError, match="`final_obs` lies in the array"):
        small(DQN, Batched("SameStep", "SameStep", keep=np.asarray)).learn(20)


def test_gymnasiums_own_mode_counts_whatever_the_shared_metadata_says():
    env = vector(AutoresetMode.SAME_STEP)
    env.metadata["autoreset_mode"] = AutoresetMode.NEXT_STEP  # As another instance leaves it in Gymnasium 1.1.
    assert sorted(evaluate(small(DQN, env), wrappers.RecordEpisodeStatistics(env), 8))[::2] == [11, 36, 50, 98]
    with pytest.raises(ValueError, match=r"autoreset.*observation wrapper"):
        small(DQN, wrappers.TransformObservation(env, np.negative))


def test_a_reset_leaves_no_hidden_gap_in_workers_without_shared_memory():
    with closing(vector(lengths=(3, 4), kind=AsyncVectorEnv, shared_memory=False)) as env:
        model = small(DQN, env, learning_starts=999).learn(6).learn(20)
    assert all(rest[:3] == [length, episode, step + 1] for (length, episode, step), rest in drawn(model).items())
    assert {(info["l"], info["r"]) for info in model.ep_info_buffer} == {(3, 36), (4, 50)}


def test_an_unknown_final_mask_is_refused():
    def make(wrap):
        return closing(AsyncVectorEnv([lambda: wrap(Numbered(2))] * 2, autoreset_mode=AutoresetMode.SAME_STEP))

    with make(gym.Wrapper) as env, pytest.raises(ValueError, match="FinalActionMask"):
        small(DQN, env, use_masking=True).learn(20)
    with make(FinalActionMask) as env:
        assert drawn(small(DQN, env, use_masking=True).learn(20))[2, 2, 1][-3:] == [1, 1, 0]


def test_an_evaluation_on_the_training_environment_is_noticed():
    env = vector()
    evaluating = Each(lambda c: c.n_calls != 5 or evaluate(c.model, env, 4) is not None)
    with pytest.warns(UserWarning, match="stepped or reset the training environment"):
        model = small(DQN, env).learn(60, evaluating)
    assert all(rest[:3] == [length, episode, step + 1] for (length, episode, step), rest in drawn(model).items())


def test_gaps_stay_out_of_statistics_files_and_demonstrations(tmp_path):
    model = DQN.auto(vector(), learning_starts=10, batch_size=8, prioritized=True, seed=0).learn(160, stop_at(80))
    assert model.use_masking and model._trainer.observation_scaling.n_steps == model.num_timesteps
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    resumed = load(tmp_path / "model", copy.deepcopy(model.get_env()), force_reset=False)
    resumed.load_replay_buffer(tmp_path / "buffer")
    pupil = small(DQN, Numbered(2), demonstrations=resumed.replay_buffer)
    assert pupil.replay_buffer.demonstrations.size() == model.num_timesteps
    for each in (model, resumed):
        each.learn(40, reset_num_timesteps=False)
    assert (weights(model) == weights(resumed)).all()
    resumed.priority_alpha = 0
    assert len(drawn(resumed)) == resumed.num_timesteps


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", DISCRETE + CONTINUOUS)
def test_every_off_policy_class_takes_one(algorithm):
    env = SyncVectorEnv([partial(Noise, action_space=action_space_for(algorithm))] * 3)
    model = small(algorithm, env).learn(60)
    assert (
        model._n_updates > 10 and model.num_timesteps == 3 * model.replay_buffer.size() - model.replay_buffer.gaps.sum()
    )


@pytest.mark.parametrize("space", [gym.spaces.Dict(a=box(2), b=gym.spaces.Discrete(3)), box(1, 0, 255)])
def test_dicts_and_images(space):
    is_dict = isinstance(space, gym.spaces.Dict)
    space = space if is_dict else gym.spaces.Box(0, 255, (16, 17, 1), np.uint8)
    buffers = [
        small(
            TD3,
            kind([partial(Noise, space, box())] * 2),
            "MultiInputPolicy" if is_dict else "MlpPolicy",
            learning_starts=99,
        )
        .learn(40)
        .replay_buffer
        for kind in (SyncVectorEnv, DummyVecEnv)
    ]
    ours, theirs = (b.next_observations["a"] if is_dict else b.next_observations for b in buffers)
    rows = np.flatnonzero(~buffers[0].gaps[:15, 0])
    assert len(rows) < 15 and (ours[rows, 0] == theirs[np.arange(len(rows)), 0]).all()


def test_other_processes_and_gymnasiums_own_cartpole():
    env = vector(kind=AsyncVectorEnv)
    model = small(DQN, env, use_masking=True).learn(40)
    assert not model.get_env().has_attr("absent") and model.num_timesteps == sum(model.get_env().get_attr("taken"))
    env.close()
    batch = sample(small(DQN, gym.make_vec("CartPole-v1", 8), buffer_size=2000).learn(1000), 3000)
    position, speed = batch.observations[:, :2].T
    np.testing.assert_allclose(batch.next_observations[:, 0], position + 0.02 * speed, atol=1e-6)


def test_what_cannot_leave_a_step_out_names_the_mode_that_it_needs():
    make = partial(small, DQN, replay_buffer_class=StockBuffer)
    with pytest.raises(ValueError, match="SAME_STEP"):
        make(vector()).learn(20)
    assert make(vector(AutoresetMode.SAME_STEP)).learn(20).num_timesteps == 20


@pytest.mark.parametrize("space", [box(2), gym.spaces.Discrete(4), gym.spaces.Dict(a=box(2))])
def test_a_single_environment_steps_as_in_a_dummy_vec_env(space):
    results = []
    for env in (as_vec_env(Noise(space), monitor_wrapper=False), DummyVecEnv([partial(Noise, space)])):
        env.seed(0)
        results.append([env.reset(), *(env.step(np.array([1])) for _ in range(30))])
    np.testing.assert_equal(*results)
