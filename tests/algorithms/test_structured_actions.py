"""`Dict` and `Tuple` action spaces, from the environment to `predict`, experts, demonstrations, tables and files."""

import io
import math

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from sb3_ext import A2C, C51, D4PG, DQN, PPO, SAC, TD3, TQC, MaskablePPO, evaluate, load
from sb3_ext.envs.action_structure import action_at, stack_actions
from sb3_ext.envs.actions import actions_for
from sb3_ext.experts import batched, record
from sb3_ext.offline import estimate_return, read_table
from sb3_ext.policies.mixed_distribution import MixedDistribution
from tests.helpers import Bandit, Each, box, reopened, small, weights

PUMP = spaces.Dict({"on": spaces.Discrete(2), "load": box(1, 30, 100)})
NESTED = spaces.Tuple(
    [
        spaces.Discrete(3, start=-1),
        spaces.Dict(valves=spaces.MultiBinary([2, 1]), flows=spaces.Box(-2, 5, (2, 2)), bias=spaces.Box(0, 1, ())),
        spaces.MultiDiscrete([2, 3], start=[4, 0]),
    ]
)
CHOICES = spaces.Dict(gear=spaces.Discrete(3, start=1), lamps=spaces.MultiBinary(2))
PAIR = spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)])


class Plant(gym.Env):
    """Takes only valid actions, and keeps them. Episodes have five steps."""

    observation_space = box(2)

    def __init__(self, action_space=PUMP):
        self.action_space = action_space
        self.actions = []

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.np_random.uniform(-1, 1, 2).astype(np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(action)
        self.steps += 1
        reward = float(spaces.flatten(self.action_space, action)[0])
        return self.np_random.uniform(-1, 1, 2).astype(np.float32), reward, False, self.steps == 5, {}


def tiny(algorithm, env, **options):
    if issubclass(algorithm, PPO | A2C):
        sizes = {"batch_size": 8, "n_epochs": 1} if issubclass(algorithm, PPO) else {}
        return algorithm("MlpPolicy", env, n_steps=8, seed=0, policy_kwargs={"net_arch": [8]}, **sizes, **options)
    return small(algorithm, env, **options)


def pump_rule(observations):
    return {"on": observations[:, 0] > 0, "load": 65 + 30 * observations[:, 1]}


def assert_same(space, first, second):
    np.testing.assert_allclose(spaces.flatten(space, first), spaces.flatten(space, second), atol=1e-4)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.sampled_from([PUMP, NESTED, CHOICES, PAIR]), st.booleans(), st.integers(0, 99), st.integers(1, 3))
def test_actions_come_back_from_their_stored_form(space, needs_box, seed, n):
    space.seed(seed)
    actions = [space.sample() for _ in range(n)]
    converter = actions_for(space, needs_box)
    batch = converter.to_env(converter.from_env(stack_actions(actions), n, "The test"))
    for index, action in enumerate(actions):
        assert_same(space, action_at(batch, index), action)


def test_a_choice_is_the_option_with_the_largest_entry():
    converter = actions_for(PUMP)  # The keys are sorted, so the load comes first.
    batch = converter.to_env(np.float32([[0, 0.2, 0.1], [1, -0.9, -0.8]]))
    assert (batch["on"].tolist(), batch["load"].tolist()) == ([0, 1], [[65], [100]])


@pytest.mark.parametrize(
    "algorithm, space",
    [
        *[(algorithm, NESTED) for algorithm in (PPO, A2C, SAC, TQC, TD3, D4PG)],
        *[(algorithm, CHOICES) for algorithm in (PPO, SAC, DQN)],
        (C51, PAIR),
    ],
)
def test_a_model_trains_predicts_and_resumes_in_the_spaces_own_structure(algorithm, space):
    model = tiny(algorithm, make_vec_env(lambda: Plant(space), 2), memory=True).learn(32)
    assert model.action_space == space
    observations = np.float32([[0.5, 1], [-1, 0], [0, 0]])
    batch, _ = model.predict(observations, episode_start=True, deterministic=True)
    single, _ = model.predict(observations[1], episode_start=True, deterministic=True)
    assert batch_space(space, 3).contains(batch) and space.contains(single)
    assert_same(space, single, action_at(batch, 1))
    assert space.contains(model.predict(observations[0], episode_start=True, deterministic=False)[0])

    model.save(file := io.BytesIO())
    loaded = load(file, Plant(space))
    assert loaded.action_space == space
    assert_same(space, loaded.predict(observations[1], episode_start=True, deterministic=True)[0], single)
    assert evaluate(loaded.learn(16), Plant(space), 2).shape == (2,)


def test_a_buffer_is_saved_and_serves_as_demonstrations():
    model = small(SAC, Plant()).learn(20)
    resumed = reopened(model)
    np.testing.assert_array_equal(resumed.replay_buffer.actions, model.replay_buffer.actions)
    pupil = small(SAC, Plant(), demonstrations=model.replay_buffer)
    np.testing.assert_allclose(pupil.replay_buffer.demonstrations.actions, model.replay_buffer.actions[:20], atol=1e-6)


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: SyncVectorEnv([Plant] * 2),
        lambda: SyncVectorEnv([Plant] * 2, autoreset_mode=AutoresetMode.SAME_STEP),
        lambda: VecNormalize(make_vec_env(Plant, 2)),
        pytest.param(lambda: SubprocVecEnv([Plant] * 2, "fork"), marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("algorithm", [PPO, TD3])
def test_every_kind_of_vector_environment_gets_its_actions(algorithm, make_env):
    eval_env = make_env()
    if not isinstance(eval_env, VecNormalize):
        eval_env.close()
        eval_env = Plant()
    model = tiny(algorithm, make_env()).learn(32, EvalCallback(eval_env, eval_freq=8, n_eval_episodes=1, warn=False))
    env = model.get_env()
    _, rewards, *_ = env.step(batch := model.predict(env.reset())[0])
    raw_rewards = env.get_original_reward() if isinstance(env, VecNormalize) else rewards
    np.testing.assert_allclose(raw_rewards, batch["load"][:, 0], rtol=1e-6)
    env.close()


def test_sb3s_own_evaluation_takes_dict_actions():
    mean, _ = evaluate_policy(tiny(PPO, Plant()), Plant(), 1, warn=False)
    assert mean == pytest.approx(5 * 30)  # An untrained actor gives about 0, which is clipped to the lowest load.


@pytest.mark.slow
@pytest.mark.parametrize("algorithm, steps", [(PPO, 8000), (SAC, 2500), (TD3, 2500)])
def test_the_best_choice_and_amount_are_learnt(algorithm, steps):
    env = Bandit(PUMP, lambda action, _: action["on"] - ((action["load"][0] - 80) / 30) ** 2)
    options = {"n_steps": 256} if algorithm is PPO else {"policy_kwargs": {"net_arch": [32, 32]}}
    action, _ = algorithm.auto(env, seed=0, **options).learn(steps).predict(np.ones(1), deterministic=True)
    assert action["on"] == 1 and action["load"] == pytest.approx([80], abs=6)


def test_the_mixed_distribution_on_worked_numbers():
    distribution = MixedDistribution(4, [(1, 3)])
    outputs = th.tensor([[0.5, 0.0, math.log(3), -1.0]])
    distribution.proba_distribution(outputs, th.tensor([0.0, math.log(2)]))
    gaussians = -math.log(2 * math.pi) - math.log(2) - 0.5  # One amount is at its mean, and one a deviation away.
    assert distribution.log_prob(th.tensor([[0.5, 1, -1, 1]])).item() == pytest.approx(math.log(1 / 4) + gaussians)
    choice_entropy = -0.25 * math.log(0.25) - 0.75 * math.log(0.75)
    assert distribution.entropy().item() == pytest.approx(choice_entropy + math.log(2 * math.pi * math.e) + math.log(2))
    assert distribution.mode().tolist() == [[0.5, -1, 1, -1]]

    th.manual_seed(0)
    drawn = distribution.proba_distribution(outputs.repeat(4000, 1), th.zeros(2)).sample()
    assert (drawn[:, 2] == 1).float().mean() == pytest.approx(0.75, abs=0.03)


@pytest.mark.slow
def test_ppos_fused_update_is_torchs():
    fused, plain = (tiny(PPO, Plant(NESTED), backend=backend).learn(24) for backend in ("fused", "torch"))
    np.testing.assert_allclose(weights(fused), weights(plain), atol=1e-5)


@pytest.mark.parametrize("algorithm", [DQN, MaskablePPO])
def test_masks_cover_the_options_of_each_part_in_order(algorithm):
    env = Plant(PAIR)
    env.action_masks = lambda: np.array([0, 1, 0, 0, 1], bool)
    tiny(algorithm, env, **({"use_masking": True} if algorithm is DQN else {})).learn(24)
    assert set(env.actions) == {(1, 2)}


def one_pump(observation):
    return action_at(pump_rule(observation[None]), 0)


@pytest.mark.parametrize("rule", [pump_rule, batched(one_pump)])
def test_a_rule_acts_is_recorded_and_teaches(rule, tmp_path):
    env = Plant()
    logs = record(rule, env, 2, tmp_path / "logs.npz", seed=0)
    expected = pump_rule(logs["observations"])
    assert logs["actions"]["on"].tolist() == expected["on"].tolist()
    assert evaluate(rule, Plant(), 2, seed=0).sum() == pytest.approx(expected["load"].sum())

    stored = np.c_[(expected["load"] - 65) / 35, 1 - 2 * expected["on"], 2 * expected["on"] - 1]
    for source in (logs, tmp_path / "logs.npz"):
        model = small(TD3, Plant(), demonstrations=source)
        np.testing.assert_allclose(model.replay_buffer.demonstrations.actions[:, 0], stored, atol=1e-5)

    model = small(SAC, env := Plant(), expert=rule, expert_prob=1.0).learn(12)
    expected = pump_rule(model.replay_buffer.observations[:12, 0])
    assert [action["on"] for action in env.actions] == expected["on"].tolist()


@pytest.mark.parametrize("rule", [lambda seen: (np.ones(len(seen)), [2] * len(seen)), batched(lambda _: (1, 2))])
def test_a_tuple_is_recorded_and_read_again(rule, tmp_path):
    record(rule, Plant(PAIR), 1, tmp_path / "logs.npz")
    model = small(DQN, Plant(PAIR), demonstrations=tmp_path / "logs.npz")
    assert model.replay_buffer.demonstrations.actions[:, 0].tolist() == [[1, 2]] * 5


def test_q_values_take_structured_actions():
    model = small(SAC, Plant())
    observations = np.float32([[0, 1], [1, 0]])
    values = model.q_values(observations, {"on": [0, 1], "load": [[40], [90]]})
    assert model.q_values(observations[1], {"on": 1, "load": [90]}) == pytest.approx(values[1], abs=1e-6)
    assert model.q_values(observations[1], {"on": 0, "load": [90]}) != pytest.approx(values[1], abs=1e-6)


def test_the_memory_holds_the_option_that_was_taken():
    model = small(SAC, Plant(), memory=1)
    action, (state,) = model.predict(np.zeros(2, np.float32), episode_start=True)
    assert state[0, -2:].tolist() == ([-1, 1] if action["on"] else [1, -1])


def pump_table(**changes):
    pandas = pytest.importorskip("pandas")
    observations = np.random.default_rng(0).uniform(-1, 1, (200, 2))
    actions = pump_rule(observations)
    columns = {"a": observations[:, 0], "b": observations[:, 1], "profit": observations[:, 0]}
    return pandas.DataFrame({**columns, "On": np.where(actions["on"], "ON", "OFF"), "load": actions["load"], **changes})


@pytest.mark.slow
@pytest.mark.parametrize("env, options", [(None, {"action_space": PUMP}), (Plant(), {"memory": 1})])
def test_a_table_with_an_on_off_column_beside_a_number(env, options):
    table = pump_table()
    logs = read_table(table, observations=["a", "b"], actions=["On", "load"], reward="profit")
    model = TD3.auto(env, demonstrations=logs, seed=0, batch_size=64, **options).learn_offline(800)
    decisions = model.decide(table)
    assert (decisions["On"] == table["On"]).mean() > 0.9
    assert abs(decisions["load"] - table["load"]).mean() < 2
    assert np.isfinite(estimate_return(model, logs).logged)


@pytest.mark.parametrize(
    "actions, message",
    [(["switch", "load"], "there is no column `on`"), (["On", "load", "b"], "do not have the entries")],
)
def test_a_table_must_have_the_parts_by_name(actions, message):
    logs = read_table(pump_table(switch=1), observations=["a"], actions=actions, reward="profit")
    with pytest.raises(ValueError, match=message):
        TD3.auto(None, action_space=PUMP, demonstrations=logs)


@pytest.mark.parametrize(
    "answer, message",
    [
        ({"on": [1]}, "does not have the structure"),
        (np.array([[1, 50]]), "does not have the structure"),
        ({"on": [2], "load": [50]}, "in the part `on`, gave the action"),
        ({"on": [1], "load": [np.nan]}, "in the part `load`, gave a NaN"),
        ({"on": [1, 1], "load": [50]}, "in the part `on`, gave actions of shape"),
    ],
)
def test_a_wrong_answer_of_a_rule_is_named(answer, message):
    with pytest.raises(ValueError, match=message):
        evaluate(lambda _: answer, Plant(), 1)


@pytest.mark.parametrize(
    "algorithm, space, message",
    [
        (DQN, PUMP, "Use SAC"),
        (MaskablePPO, PUMP, "only supports discrete actions"),
        (SAC, spaces.Dict(load=box(1, 0, np.inf)), "The part `load`"),
        (PPO, spaces.Tuple([spaces.Text(3)]), "The part `0`"),
        (SAC, spaces.Dict(), "at least one part"),
    ],
)
def test_a_space_that_cannot_work_is_named(algorithm, space, message):
    with pytest.raises(ValueError, match=message):
        tiny(algorithm, Plant(space))


def test_the_same_parts_in_another_order_are_refused():
    swapped = spaces.Dict([("on", PUMP["on"]), ("load", PUMP["load"])])
    assert swapped == PUMP
    model = small(SAC, Plant())
    model.save(file := io.BytesIO())
    model.save_replay_buffer(buffer_file := io.BytesIO())
    buffer_file.seek(0)
    for use in (
        lambda: small(SAC, Plant(swapped)).load_replay_buffer(buffer_file),
        lambda: load(file, Plant(swapped)),
        lambda: model.set_env(Plant(swapped)),
        lambda: evaluate(model, Plant(swapped)),
        lambda: small(SAC, Plant(swapped), expert=model),
        lambda: small(SAC, Plant(swapped)).set_parameters(file),
    ):
        with pytest.raises(ValueError, match="Give both spaces one order"):
            use()


def test_a_buffer_is_refused_if_two_parts_of_one_shape_have_changed_places():
    valve = spaces.Box(0, 1, (1,))
    space = spaces.Dict([("outflow", valve), ("inflow", valve)])
    small(SAC, Plant(space)).learn(5).save_replay_buffer(file := io.BytesIO())
    same = small(SAC, Plant(space))
    same.load_replay_buffer(io.BytesIO(file.getvalue()))
    assert same.replay_buffer.size() == 5
    swapped = small(SAC, Plant(spaces.Dict([("inflow", valve), ("outflow", valve)])))
    with pytest.raises(ValueError, match="Give both spaces one order"):
        swapped.load_replay_buffer(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("algorithm, name", [(SAC, "actions"), (PPO, "clipped_actions")])
def test_callbacks_see_what_the_environment_got(algorithm, name):
    seen = []
    tiny(algorithm, env := Plant(CHOICES)).learn(
        8, Each(lambda callback: seen.append(callback.locals[name]["gear"][0]))
    )
    assert seen == [action["gear"] for action in env.actions]
