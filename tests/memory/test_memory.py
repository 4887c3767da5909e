"""`memory`: every way into a model gives its networks the same inputs, which are those of the definition."""

import io

import gymnasium as gym
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import DQN, NAF, SAC, TD3, Rainbow, evaluate, experts, load, plots
from sb3_ext.envs.actions import actions_for, observation_vectors
from sb3_ext.envs.observations import select_rows
from sb3_ext.memory.traces import Filter
from sb3_ext.offline import estimate_return, read_table
from tests.envs.test_gymnasium_vector import drawn, stock, vector
from tests.helpers import BRANCHES, CONTINUOUS, DISCRETE, Each, Noise, box, reopened, small, stop_at, weights

pytestmark = pytest.mark.slow

MIXED = spaces.Dict(x=box(2, 200, 900), mode=spaces.Discrete(3, start=-1), z=spaces.MultiBinary(2))
SPACES = {
    "vector": (DQN, box(3), spaces.Discrete(3, start=5)),
    "dict": (Rainbow, MIXED, BRANCHES),
    "category": (DQN, spaces.Discrete(4, start=2), spaces.MultiBinary(2)),
    "matrix": (TD3, spaces.Box(-1, 1, (2, 2), np.float64), spaces.Box(-3, 80, (2, 1))),
}


def by_definition(seen, done, k):
    """The inputs at the last of an episode's observations. `done` has the actions between them."""
    steps = np.hstack([np.diff(seen, axis=0), done])[::-1]
    latest = np.vstack([steps, np.zeros((k, steps.shape[1]))])[:k]
    averages = [(1 - decay) * decay ** np.arange(len(steps)) @ steps for decay in (0.7, 0.9, 0.98)]
    return np.concatenate([seen[-1], *latest, *averages])


def remembering(name, **options):
    algorithm, seen, done = SPACES[name]
    policy = "MultiInputPolicy" if isinstance(seen, spaces.Dict) else "MlpPolicy"
    model = small(algorithm, Noise(seen, done), policy, memory=2, **options)
    th.manual_seed(0)
    for parameter in model.policy.parameters():  # So that the actions vary.
        parameter.data += th.randn_like(parameter) * 0.5 * (parameter.ndim > 1)
    return model


class Recall(gym.Env):
    """Shows a bit, then nothing. The fourth step pays 1 if its action is that bit."""

    observation_space, action_space = box(2, 0, 3), spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.bit, self.time = self.np_random.integers(2), 0
        return np.float32([self.bit, 0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([0, self.time % 4]), float(self.time == 4 and action == self.bit), self.time == 4, False, {}


@given(st.integers(1, 5), st.lists(st.booleans(), min_size=1, max_size=12))
def test_the_filter_is_its_definition(k, starts):
    rng, starts = np.random.default_rng(k), np.array([True, *starts])
    seen, done = rng.normal(size=(len(starts), 2)), rng.integers(3, size=(len(starts), 1))
    memory = Filter(spaces.Box(-9, 9, (2,), np.float64), actions_for(spaces.Discrete(3)), k)
    for row, inputs in enumerate(memory.inputs(seen, memory.along(seen, done, starts)[1:])):
        first = np.flatnonzero(starts[: row + 1])[-1]
        expected = by_definition(seen[first : row + 1], np.eye(3)[done[first:row, 0]], k)
        np.testing.assert_allclose(inputs, expected, atol=1e-12)


@pytest.mark.parametrize("algorithm", DISCRETE + CONTINUOUS)
def test_the_buffer_holds_the_definition(algorithm):
    model = small(algorithm, memory=True).learn(40)
    buffer, first = model.replay_buffer, 0
    before, after = (
        np.array([each[row, 0] for row in range(40)]) for each in (buffer.observations, buffer.next_observations)
    )
    done = buffer.actions[:40, 0] if algorithm in CONTINUOUS else np.eye(3)[buffer.actions[:40, 0, 0]]
    for row in range(40):
        seen = np.vstack([before[first : row + 1, :3], after[row, :3]])
        np.testing.assert_allclose(before[row], by_definition(seen[:-1], done[first:row], 3), atol=1e-5)
        np.testing.assert_allclose(after[row], by_definition(seen, done[first : row + 1], 3), atol=1e-5)
        first = row + 1 if buffer.dones[row] else first
    assert first > 20 and model.active_backend == "fused" and model.observation_space == box(3)


@pytest.mark.parametrize("name", SPACES)
def test_predict_demonstrations_and_onnx_agree_with_training(name, monkeypatch):
    greedy = {"action_noise_std": 0} if name == "matrix" else {"exploration_initial_eps": 0, "exploration_final_eps": 0}
    options = {"noisy": False} if name == "dict" else {}
    model = remembering(name, learning_rate=0, learning_starts=0, auto_scale=False, **greedy, **options).learn(30)
    monkeypatch.delattr(Noise, "action_masks")
    logs = experts.record(model, Noise(*SPACES[name][1:]), 30, seed=0)
    shown = remembering(name, demonstrations=logs).replay_buffer.demonstrations
    space, rows = model.policy.observation_space, np.arange(30)
    for is_next in (False, True):
        both = (
            observation_vectors(space, each._observations_at(rows, is_next)) for each in (model.replay_buffer, shown)
        )
        np.testing.assert_allclose(*both, rtol=1e-5, atol=1e-4)

    model.export_onnx(file := io.BytesIO())
    session, state, starts = onnxruntime.InferenceSession(file.getvalue()), None, np.ones(2, bool)
    carried = np.zeros((2, session.get_inputs()[-2].shape[1]), np.float64 if name == "matrix" else np.float32)
    for step in range(12):
        seen = select_rows(logs["observations"], [step, step + 12])
        actions, state = model.predict(seen, state, starts)
        given = seen if isinstance(seen, dict) else {"observation": seen}
        own, carried = session.run(["action", "next_state"], {**given, "state": carried, "episode_start": starts})
        np.testing.assert_allclose(own, actions, rtol=1e-4, atol=1e-3)
        np.testing.assert_allclose(carried, state[0], rtol=1e-4, atol=1e-3)
        starts = np.array([step == 4, step == 7])
    assert len(np.unique(logs["actions"], axis=0)) > 1


@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_environment_has_its_own(mode):
    def collected(env):
        def same(observations, action_masks):
            return action_masks.argmax(axis=1)

        options = {"expert": same, "expert_prob": 1, "learning_starts": 1000, "use_masking": True}
        return drawn(small(DQN, env, memory=True, n_steps=2, **options).learn(160))

    ours, theirs = collected(vector(mode)), collected(stock())
    early = [{key: rest for key, rest in each.items() if key[1] < 4} for each in (ours, theirs)]
    assert early[0] == early[1] and len(early[0]) == 45
    assert all(any(key[3:]) == (key[2] > 0) for key in ours)


@pytest.mark.parametrize("score", [lambda m: evaluate(m, vector(), 12), lambda m: evaluate_policy(m, m.get_env(), 12)])
def test_an_evaluation_forgets_where_a_vector_environment_starts_an_episode(score):
    class Watched(DQN):
        def predict(self, *arguments, **options):
            actions, state = super().predict(*arguments, **options)
            firsts.extend(state[0][state[0][:, 2] == 0, 3:39])
            return actions, state

    firsts = []
    score(small(Watched, vector(), memory=True))
    assert len(firsts) > 12 and not np.any(firsts)


@pytest.mark.parametrize("memory", [False, True])
def test_an_environment_with_its_keys_in_another_order_changes_no_value(memory):
    env = Noise(spaces.Dict([("z", box(1)), ("a", box(2))]))
    logs = experts.record(lambda _, action_masks: action_masks.argmax(axis=1), env, 5)
    model = DQN.auto(None, demonstrations=logs, action_space=env.action_space, memory=memory).learn_offline(2)
    state = model.predict(select_rows(logs["observations"], 0), None, True, action_masks=[True] * 3)[1]
    values = [model.q_values(seen := select_rows(logs["observations"], 1), state=state, episode_start=False)]
    model.set_env(env)
    values += [each.q_values(seen, state=state, episode_start=False) for each in (model, reopened(model))]
    np.testing.assert_allclose(values[1:], values[:-1], rtol=1e-5)


def test_an_expert_and_callbacks_see_the_plain_observation():
    shapes = set()

    def expert(observations):
        shapes.add(observations.shape[1:])
        return (observations[:, 0] > 0).astype(int)

    watch = Each(lambda callback: shapes.add(callback.locals["new_obs"].shape[1:]))
    small(DQN, memory=True, expert=expert, param_noise=True).learn(60, watch)
    assert shapes == {(3,)}


def test_an_override_of_predict_gets_the_state():
    class Own(DQN):
        def predict(self, observation, state=None, episode_start=None, deterministic=True):
            actions, state = super().predict(observation, state, episode_start, deterministic)
            inputs.append(state[0][0, :39])
            return actions, state

    inputs = []
    model = small(Own, memory=True, learning_starts=0).learn(25)
    np.testing.assert_array_equal(inputs, model.replay_buffer._observations_at(np.arange(25)))


@pytest.mark.parametrize("algorithm", [Rainbow, SAC])
def test_it_resumes_in_mid_episode(algorithm):
    whole, half = small(algorithm, memory=True).learn(70), small(algorithm, memory=True).learn(70, stop_at(37))
    assert not half.replay_buffer.dones[36]
    np.testing.assert_array_equal(weights(reopened(half).learn(33, reset_num_timesteps=False)), weights(whole))


def test_a_new_run_starts_with_a_blank_memory():
    model = small(DQN, Recall(), memory=True).learn(6).learn(2)
    assert [row[2:].any() for row in model.replay_buffer._observations_at(np.arange(8))] == [0, 1, 1, 1, 0, 1, 0, 1]


@pytest.fixture(scope="module")
def logs():
    rng = np.random.default_rng(0)
    return experts.record(lambda _: rng.integers(2, size=1), Recall(), 400, seed=0)


@pytest.fixture(scope="module")
def table(logs):
    frame = pd.DataFrame(logs["observations"], columns=["lamp", "step"])
    frame = frame.assign(press=np.array(["left", "right"])[logs["actions"]], gain=logs["rewards"])
    return frame.assign(run=frame.index // 4, at=frame.index * 60, end=logs["terminations"])


@pytest.fixture(scope="module")
def from_table(table):
    names = {"observations": ["lamp", "step"], "actions": "press", "reward": "gain", "terminated": "end"}
    logs = read_table(table, episode="run", time="at", **names)
    model = DQN.auto(None, demonstrations=logs, memory=True, gamma=0.9, seed=0).learn_offline(400)
    model.save(file := io.BytesIO())
    return load(file)


def test_it_learns_what_needs_a_memory():
    model = DQN.auto(Recall(), memory=True, seed=0, learning_starts=100).learn(2500)
    assert evaluate(model, Recall(), 30).mean() == evaluate_policy(model, make_vec_env(Recall, 3), 30)[0] == 1
    assert plots.advantage_surface(small(NAF, memory=True), np.zeros(3)).axes


def test_it_learns_and_is_judged_from_logs(from_table, logs):
    assert evaluate(from_table, Recall(), 30).mean() == 1
    estimate = estimate_return(from_table, logs)
    assert (estimate.estimated, estimate.logged) == pytest.approx((0.9**3, 0.9**3 / 2), abs=0.05)


@pytest.mark.parametrize("dropped", [[], ["press"], ["at"]])
def test_decide_reads_rows_as_a_history(from_table, table, dropped):
    rows = table[:40].drop(columns=dropped)
    rows = rows.sort_values("step", kind="stable") if "at" in dropped else rows.sample(frac=1, random_state=0)
    decided = from_table.decide(rows)["press"]
    assert decided.index.equals(rows.index)
    assert decided.sort_index()[3::4].tolist() == [["left", "right"][int(bit)] for bit in table.lamp[:40:4]]


def test_decide_divides_rows_as_training_did(from_table, table):
    def starts(rows):
        return from_table._trainer.names.read(rows, box(2), as_history=True).history.starts.tolist()

    assert starts(table[:6].drop(columns=["run", "at"])) == [1, 0, 0, 0, 1, 0]
    assert starts(table[:2]) == [1, 0] and starts(table[:2].assign(at=[0, 600])) == [1, 1]


def test_decide_takes_an_episode_so_far_whose_last_action_is_open(from_table):
    for lamp, press in enumerate(["left", "right"]):
        rows = pd.DataFrame({"lamp": [lamp, 0, 0, 0], "step": range(4), "press": ["left", "right", "left", None]})
        assert from_table.decide(rows)["press"][3] == press and len(from_table.decide(rows[:1])) == 1
    with pytest.raises(ValueError, match="press"):
        from_table.decide(rows.assign(press=["left", None, "left", None]))
    with pytest.raises(ValueError, match="rows so far"):
        from_table.decide(rows.iloc[0])


@pytest.mark.parametrize("algorithm", [DQN, TD3])
def test_a_loop_that_drops_the_state_is_shown_the_right_one(algorithm):
    model, seen = small(algorithm, memory=True), np.zeros(3)
    action, state = model.predict(seen, episode_start=True)
    assert action.shape == model.action_space.shape
    for wrong in ({}, {"state": state}, {"episode_start": False}, {"state": (np.zeros(2),), "episode_start": False}):
        with pytest.raises(ValueError, match="action, state = model"):
            model.predict(seen, **wrong)
    with pytest.raises(ValueError, match="episode_start"):
        model.q_values(seen, *[action][: algorithm is TD3])


def test_what_it_cannot_honour_is_refused_by_name(logs):
    shuffled = select_rows(logs, np.random.default_rng(0).permutation(1600))
    for name, build in {
        "images": lambda: DQN.auto(Noise(spaces.Box(0, 255, (36, 36, 3), np.uint8)), memory=True),
        "HerReplayBuffer": lambda: DQN.auto(BitFlippingEnv(), memory=True, replay_buffer_class=HerReplayBuffer),
        "VecNormalize": lambda: DQN.auto(VecNormalize(make_vec_env(Recall)), memory=True),
        "NormalizeObservation": lambda: DQN.auto(gym.wrappers.NormalizeObservation(Recall()), memory=True),
        "observation_space": lambda: DQN.auto(None, memory=True, demonstrations=small(DQN).learn(5).replay_buffer),
        "has a memory": lambda: DQN.auto(Recall(), expert=DQN.auto(Recall(), memory=True)),
        "episode order": lambda: DQN.auto(Recall(), memory=True, demonstrations=shuffled).learn(1),
        "`memory`": lambda: DQN.auto(Recall(), memory=-1),
        "built": lambda: setattr(DQN.auto(Recall()), "memory", True),
    }.items():
        with pytest.raises(ValueError, match=name):
            build()
