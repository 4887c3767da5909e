"""`MultiDiscrete` and `MultiBinary` actions."""

import io
from contextlib import closing
from functools import partial
from itertools import product

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from sb3_contrib.common.envs import InvalidActionEnvMultiBinary, InvalidActionEnvMultiDiscrete
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_ext import C51, DQN, IQN, QRDQN, Rainbow, evaluate, load, plots
from sb3_ext.experts import record
from sb3_ext.policies.heads import ScalarHead
from sb3_ext.wrappers import DelayedStart, FinalActionMask
from tests.helpers import BRANCHES, DISCRETE, Bandit, Counter, Noise, logged, small
from tests.rules.test_closed_form import STATE, solve
from tests.sampling import sample

PAY = np.array([[[0, 1, 0], [1, 0, 0.5]], [[2, 0, 0], [0, 3, 0]]])  # By state, entry and choice.


class Switch(gym.Env):
    """Each entry pays by a table, and the first also chooses the next state."""

    observation_space, action_space = spaces.Discrete(2), spaces.MultiDiscrete([2, 3], start=[5, -1])

    def reset(self, seed=None, options=None):
        self.state = 0
        return self.state, {}

    def step(self, action):
        first, second = action - self.action_space.start
        reward, self.state = PAY[self.state, 0, first] + PAY[self.state, 1, second], first
        return self.state, reward, False, False, {}


def exact_values(gamma):
    """By value iteration over the six joint actions."""
    values = np.zeros((2, 2, 3))
    for _ in range(60):
        values = PAY[:, 0, :2, None] + PAY[:, 1, None, :] + gamma * values.max(axis=(1, 2))[None, :, None]
    return values


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm, options",
    [
        (DQN, {}),
        (DQN, {"dueling": "max", "double_q": True, "auto_scale": True, "backend": "torch"}),
        (QRDQN, {"dueling": "avg"}),
        (C51, {"v_min": 0, "v_max": 10}),
        (Rainbow, {"auto_scale": True}),
    ],
)
def test_a_problem_solved_exactly(algorithm, options):
    model, exact = solve(algorithm, Switch(), **options), exact_values(0.5)
    best = [np.unravel_index(values.argmax(), values.shape) for values in exact] + Switch.action_space.start
    np.testing.assert_array_equal(model.predict(np.arange(2), deterministic=True)[0], best)
    if not issubclass(algorithm, C51):  # A mixture of distributions cannot be as sharp as their sum.
        values = model.q_values(np.arange(2))
        np.testing.assert_allclose((values[:, :2, None] + values[:, None, 2:]) / 2, exact, atol=0.1)


def test_c51_mixes_the_branches_probabilities():
    model = small(C51, Bandit(spaces.MultiBinary(2), lambda *_: 20), learning_starts=9).learn(1)
    first, second = model.replay_buffer.actions[0, 0]
    values, probabilities = model.return_distribution(STATE)
    model.train(1, batch_size=1)
    mixed = (probabilities[first] + probabilities[2 + second]) / 2
    assert logged(model, "train/loss") == pytest.approx(-np.log(mixed[np.isclose(values[0], 20)][0]), rel=1e-5)


def test_twenty_branches_of_five_need_a_hundred_outputs_and_learn():
    wanted = np.arange(20) % 5
    env = Bandit(spaces.MultiDiscrete([5] * 20), lambda action, _: (action == wanted).sum())
    model = solve(DQN, env, auto_scale=True)
    assert model.q_values(STATE).shape == (100,) and (model.predict(STATE, deterministic=True)[0] == wanted).all()


@pytest.mark.parametrize("mode, reduce", [("avg", np.mean), ("max", np.max)])
def test_dueling_is_per_branch(mode, reduce):
    model, observation = small(DQN, Noise(action_space=BRANCHES), dueling=mode), np.ones(3, np.float32)
    value = model.q_net.q_net(th.from_numpy(observation))[-1].item()
    for branch in np.split(model.q_values(observation), BRANCHES.nvec.cumsum()[:-1]):
        assert reduce(branch) == pytest.approx(value, abs=1e-6)


def test_epsilon_has_a_coin_for_each_branch():
    env = Bandit(spaces.MultiDiscrete([50] * 4), lambda *_: 0)
    settings = {"exploration_initial_eps": 0.5, "exploration_final_eps": 0.5, "learning_starts": 0, "gradient_steps": 0}
    model = small(DQN, env, **settings).learn(500)
    greedy = model.predict(STATE, deterministic=True)[0]
    for actions in (model.replay_buffer.actions[:, 0], model.predict(np.ones((500, 1)), deterministic=False)[0]):
        counts = np.bincount((actions != greedy).sum(axis=1))
        np.testing.assert_allclose(counts / 500, np.array([1, 4, 6, 4, 1]) / 16, atol=0.07)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", DISCRETE)
@pytest.mark.parametrize(
    "space",
    [BRANCHES, spaces.MultiBinary(3), spaces.MultiDiscrete([4]), spaces.MultiDiscrete([1, 2], np.int8)],
    ids=str,
)
def test_actions_lie_in_the_space_before_and_after_a_save(algorithm, space):
    model = small(algorithm, Counter(space)).learn(20)
    model.save(file := io.BytesIO())
    masks = np.ones(model.q_values(STATE).size)
    for each, deterministic, mask in product((model, load(file)), (False, True), (None, masks)):
        assert space.contains(each.predict(STATE, deterministic=deterministic, action_masks=mask)[0])
        assert each.predict(np.ones((7, 1)), deterministic=deterministic, action_masks=mask)[0].shape[0] == 7


@pytest.mark.parametrize("options", [{}, {"param_noise": True}, {"noisy": True, "dueling": "avg"}])
def test_masks_bind_every_choice(options):
    env = Noise(action_space=BRANCHES, strict=True)
    model = small(DQN, DelayedStart(env, 2), use_masking=True, **options).learn(100)
    assert len(evaluate(model, env, 3)) == 3
    assert len({tuple(action) for action in model.replay_buffer.actions[:100, 0]}) > 5


@pytest.mark.parametrize("env", [InvalidActionEnvMultiDiscrete([3, 4], 2), InvalidActionEnvMultiBinary(3, 1)], ids=str)
def test_sb3_contribs_layout_of_masks(env):
    model, sizes = small(DQN, env, use_masking=True, learning_starts=0), getattr(env.action_space, "nvec", [2, 2, 2])
    for chosen in product(*map(range, sizes)):
        masks = np.concatenate([np.arange(size) == choice for size, choice in zip(sizes, chosen, strict=True)])
        assert tuple(model.predict(env.reset()[0], action_masks=masks)[0]) == chosen


class Rows(gym.Env):
    """Allows one choice in each branch, and gives the mask as ``form`` makes it from a row for each."""

    observation_space = spaces.Box(0, 9, (1,))

    def __init__(self, sizes, form):
        self.action_space, self.sizes, self.form = spaces.MultiDiscrete(sizes), sizes, form

    def action_masks(self):
        return self.form([[choice == self.steps % size for choice in range(size)] for size in self.sizes])

    def reset(self, seed=None, options=None):
        self.steps = 0
        return np.float32([0]), {}

    def step(self, action):
        assert list(action) == [self.steps % size for size in self.sizes]
        self.steps += 1
        return np.float32([self.steps]), 1.0, False, self.steps == 5, {}


class OwnMasks(gym.vector.VectorWrapper):
    def action_masks(self):
        return self.env.call("action_masks")


ROWS = {
    "ragged lists": partial(Rows, [2, 3], list),
    "as Gymnasium samples": partial(Rows, [2, 3], lambda rows: tuple(map(np.int8, rows))),
    "objects": partial(Rows, [2, 3], partial(np.array, dtype=object)),
    "square": partial(Rows, [2, 2], np.array),
}
HOLDERS = {
    "bare": lambda make: make(),
    "delayed": lambda make: FinalActionMask(DelayedStart(make(), 2)),
    "processes": lambda make: SubprocVecEnv([make] * 2, "fork"),
    "same step": lambda make: gym.vector.SyncVectorEnv([make] * 2, autoreset_mode="SameStep"),
    "gaps": lambda make: OwnMasks(gym.vector.SyncVectorEnv([make, lambda: DelayedStart(make(), 1, min_steps=1)])),
}


@pytest.mark.parametrize("form", ROWS)
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_mask_may_have_a_row_for_each_branch(form, holder):
    with closing(HOLDERS[holder](ROWS[form])) as env:
        batch = sample(model := small(DQN, env, use_masking=True).learn(24), 200)
        assert len(evaluate(model, env, 2)) == 2
    steps, size = batch.next_observations.astype(int), ROWS[form]().sizes[1]
    assert 5 in steps and (batch.next_masks == np.hstack([np.arange(n) == steps % n for n in (2, size)])).all()


@pytest.mark.parametrize("form", ROWS)
def test_predict_and_record_take_such_rows(form):
    model, env, masks = small(DQN, ROWS[form](), use_masking=True), ROWS[form](), []
    for env.steps in range(2):
        masks.append(env.action_masks())
    assert model.predict(STATE, action_masks=masks[1])[0].tolist() == [1, 1]
    assert model.predict(np.ones((2, 1)), action_masks=masks[1])[0].tolist() == [[1, 1], [1, 1]]
    assert model.predict(np.ones((2, 1)), action_masks=masks)[0].tolist() == [[0, 0], [1, 1]]
    assert record(model, env, 1)["next_action_masks"][:, :2].argmax(axis=1).tolist() == [1, 0, 1, 0, 1]


def test_rows_of_the_wrong_lengths_are_refused():
    with pytest.raises(ValueError, match=r"rows of shapes \[\(3,\), \(2,\)\].*\[2, 3\] choices"):
        small(DQN, Rows([2, 3], lambda rows: rows[::-1]), use_masking=True).learn(5)


def test_a_branch_with_nothing_allowed_is_named():
    model = small(DQN, Noise(action_space=BRANCHES))
    with pytest.raises(ValueError, match="no action at all for entry 1 "):
        model.predict(np.zeros(3), action_masks=[1, 1, 1, 0, 0, 1, 1, 1, 1])


def test_the_target_keeps_to_the_mask_of_each_branch():
    env = Bandit(spaces.MultiBinary(2), lambda action, _: action.sum())
    env = gym.wrappers.TimeLimit(gym.Wrapper(env), 5)
    env.env.step = lambda action: (STATE, float(action.sum()), False, False, {})
    env.action_masks = lambda: [True, True, True, False]
    model = solve(DQN, env, use_masking=True)
    with th.no_grad():
        for network in (model.q_net, model.q_net_target):
            network.q_net[-1].bias[3] += 100
    model.train(50, batch_size=32)
    values = model.q_values(STATE)
    np.testing.assert_allclose((values[:2] + values[2]) / 2, [1, 2], atol=0.05)


@pytest.mark.parametrize("source", ["expert", "demonstrations"])
@pytest.mark.parametrize("algorithm", [DQN, C51, IQN])
def test_cloning(algorithm, source):
    def rule(observations):
        return np.tile([-1, 6, 3], (len(observations), 1))

    env = Bandit(BRANCHES, lambda *_: 0)
    teacher = {"expert": rule} if source == "expert" else {"demonstrations": record(rule, env, 5)}
    model = small(algorithm, env, learning_rate=0.02, bc_weight=1, **teacher).learn(100)
    assert model.predict(STATE, deterministic=True)[0].tolist() == [-1, 6, 3]
    with pytest.raises(ValueError, match=r"action \[-1\.  7\.  3\.\], which is outside"):
        small(algorithm, env, expert=lambda o: rule(o) + np.array([0, 1, 0]), expert_prob=1).learn(5)


class Own(DQN):
    def make_head(self):
        return type("OwnHead", (ScalarHead,), {})()


@pytest.mark.parametrize(
    "algorithm, options, named",
    [
        (DQN, {"munchausen": True}, "`munchausen`"),
        (QRDQN, {"cvar_alpha": 0.5}, "`cvar_alpha`"),
        (Own, {}, "head of your own"),
        (DQN, {"policy": type("OwnPolicy", (sb3.dqn.MlpPolicy,), {})}, "policy class"),
    ],
)
def test_what_needs_one_branch_is_refused(algorithm, options, named):
    with pytest.raises(ValueError, match=f"{named}.* needs a Discrete"):
        small(algorithm, Noise(action_space=BRANCHES), **options)


def test_the_plot_names_each_choice():
    figure = plots.return_distribution(small(C51, Switch()), np.array(0))
    labels = [text.get_text().partition(":")[0] for text in figure.axes[0].get_legend().get_texts()]
    assert labels == ["action[0] = 5", "action[0] = 6", "action[1] = -1", "action[1] = 0", "action[1] = 1"]
