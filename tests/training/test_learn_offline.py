"""`env=None`, `learn_offline`, and fine-tuning after it."""

import io
import signal
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import C51, D4PG, DDPG, DQN, IQN, NAF, QRDQN, TD3, Rainbow, load, losses
from sb3_ext.experts import record
from sb3_ext.imitation.conservatism import spread_of
from tests.fused.test_matches_torch import options_for
from tests.helpers import BRANCHES, DISCRETE, Bandit, Each, Noise, action_space_for, box, small, stop_at, weights

pytestmark = pytest.mark.slow

ALL = [*DISCRETE, DDPG, TD3, D4PG]
STATE = np.ones(1, np.float32)


def noise_logs(env):
    """Random actions, within any masks."""
    rng = np.random.default_rng(0)

    def act(observations, action_masks=None):
        if isinstance(env.action_space, spaces.Box):
            return rng.uniform(-2, 3, (1, 2))
        sizes = np.ravel(getattr(env.action_space, "nvec", 3))
        parts = np.split(rng.random(sizes.sum()) + action_masks[0], sizes.cumsum()[:-1])
        return [np.array([part.argmax() for part in parts]) + env.action_space.start]

    return record(act, env, 8, seed=0)


def without_env(algorithm, logs=None, action_space=None, **options):
    space = action_space or action_space_for(algorithm)
    logs = logs or noise_logs(Noise(action_space=space))
    options = {"seed": 0, "batch_size": 16, "buffer_size": 500, "policy_kwargs": {"net_arch": [8]}, **options}
    return algorithm.auto(None, action_space=space, demonstrations=logs, **options)


def one_step_logs(actions, rewards):
    states = np.ones((len(actions), 1), np.float32)
    columns = {"observations": states, "next_observations": states, "terminations": np.ones(len(actions), bool)}
    return {**columns, "actions": np.asarray(actions), "rewards": np.asarray(rewards, float)}


def test_the_conservative_loss_on_worked_numbers():
    values, masks = th.tensor([[0.0, np.log(3), 9.0]]).float(), th.tensor([[True, True, False]])
    assert losses.conservative_loss(values, th.tensor([0]), masks).item() == pytest.approx(np.log(4))


@pytest.mark.parametrize("algorithm", [DQN, C51, QRDQN, IQN, Rainbow])
@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_it_takes_the_better_of_the_logged_actions_and_never_an_untried_one(algorithm, unit):
    actions = np.tile([0, 0, 0, 1], 1250)
    logs = one_step_logs(actions, unit * (actions - 2))  # An untrained value would be above both.
    model = without_env(algorithm, logs, spaces.Discrete(6), learning_rate=0.02).learn_offline(300)
    values = model.q_values(STATE) / unit
    assert model.predict(STATE, deterministic=True)[0] == 1
    assert values[:2] == pytest.approx([-2, -1], abs=0.15) and values[2:].max() < -1.2


def test_much_conservatism_clones_and_none_is_off():
    logs = one_step_logs(actions := np.tile([0, 0, 0, 1], 50), actions)
    model = without_env(DQN, logs, learning_rate=0.02)
    model.conservatism = 1e4
    assert model.learn_offline(200).predict(STATE, deterministic=True)[0] == 0
    assert "train/conservative_loss" in model.logger.name_to_value
    assert "train/conservative_loss" not in without_env(DQN, conservatism=0).learn_offline(2).logger.name_to_value


def test_without_auto_scale_the_hold_follows_the_size_of_the_returns():
    """With the squared error, the bias of a rare action's value is a share of the returns' range, whatever that is."""
    actions, biases = np.tile([0, 0, 0, 1], 50), []
    for unit in (0.1, 1):
        options = {"auto_scale": False, "conservatism": 50, "learning_rate": f"lin_{0.02 * unit}", "batch_size": 256}
        model = without_env(DQN, one_step_logs(actions, unit * actions), spaces.Discrete(2), **options)
        biases.append(model.learn_offline(600).q_values(STATE)[1] / unit - 1)
    assert biases[0] == pytest.approx(biases[1], rel=0.15) and biases[0] < -0.05


@pytest.mark.parametrize("algorithm", [DDPG, D4PG])
def test_an_actor_improves_on_the_logs_as_far_as_conservatism_lets_it(algorithm):
    """More is always better, and the logs stay between 20 and 40 of 100."""
    actions = np.random.default_rng(0).uniform(20, 40, 300)
    free, held, cloned = (
        without_env(algorithm, one_step_logs(actions, 1e3 * actions), box(1, 0, 100), conservatism=value)
        .learn_offline(800)
        .predict(STATE)[0][0]
        for value in (0, 30, 1e5)
    )
    assert cloned == pytest.approx(30, abs=1.5) and cloned + 1 < held < free - 1


@pytest.mark.parametrize("algorithm, branches", [(DQN, False), (C51, True), (QRDQN, False), (TD3, False)])
@settings(max_examples=10)
@given(st.data())
def test_the_backends_agree(algorithm, branches, data):
    options, space = data.draw(options_for(algorithm, branches)), BRANCHES if branches else action_space_for(algorithm)
    options |= {"demonstrations": noise_logs(Noise(action_space=space)), "conservatism": 30, "learning_rate": 1e-3}
    reference, fused = (
        small(algorithm, Noise(action_space=space), backend=backend, **options).learn_offline(9)
        for backend in ("torch", "fused")
    )
    np.testing.assert_allclose(weights(fused), weights(reference), atol=1e-5)
    assert fused.logger.name_to_value == pytest.approx(reference.logger.name_to_value, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("algorithm", ALL)
@pytest.mark.parametrize("options", [{}, {"prioritized": True, "auto_scale": False}])
def test_a_stopped_run_resumes_bit_for_bit(algorithm, options):
    whole = without_env(algorithm, **options).learn_offline(40)
    stopped = without_env(algorithm, **options).learn_offline(40, stop_at(17))
    stopped.save(file := io.BytesIO())
    stopped.save_replay_buffer(buffer := io.BytesIO())
    resumed = load(file)
    resumed.load_replay_buffer(io.BytesIO(buffer.getvalue()))
    resumed.learn_offline(23, reset_num_timesteps=False)
    assert resumed.num_timesteps == 40 and (weights(resumed) == weights(whole)).all()


def test_corrected_logs_of_the_same_length_are_measured_anew():
    model = without_env(DQN, one_step_logs([0, 1], [0, 1])).learn_offline(1)
    model.demonstrations = one_step_logs([0, 1], [0, 150])
    assert model.learn_offline(1).logger.name_to_value["train/value_unit"] == pytest.approx(10)


def tightness(space, act, size=3000, seed=1):
    states = np.random.default_rng(seed).normal(50, 1, (size, 6)).astype(np.float32)
    logs = one_step_logs(act(states - 50), np.zeros(size)) | {"observations": states, "next_observations": states}
    return spread_of(
        without_env(TD3 if isinstance(space, spaces.Box) else DQN, logs, space).replay_buffer.demonstrations
    ).tightness


def test_each_entry_is_held_by_the_inverse_of_its_own_noise():
    noise = np.random.default_rng(0).normal(size=(10_000, 4)) * [0, 0.02, 0.15, 0.35]
    found = tightness(
        box(4, -10, 10), lambda seen: 10 * (0.2 * np.tanh(seen[:, :1] - seen[:, 1:2]) + noise).clip(-1, 1), 10_000
    )
    assert found == pytest.approx([1e4, (0.1 / 0.02) ** 2, 1, (0.25 / 0.35) ** 2], rel=0.25)


def test_a_step_in_the_rule_is_no_noise():
    """How sharply the step is fitted varies tenfold with the draw of the features, so the median of five is judged."""
    found = [
        tightness(box(), lambda seen: np.sign(seen[:, 0]) / 2 + seen[:, 1] / 10, 10_000, seed) for seed in range(5)
    ]
    assert np.median(found) > 100


def test_the_hold_does_not_depend_on_the_signs_of_eigenvectors(monkeypatch):
    """LAPACK may return either sign, and rounding decides which. So the number of threads can change it."""

    def act(seen):
        return np.sign(seen[:, 0]) / 2 + seen[:, 1] / 10

    def eigh_with_other_signs(matrix, eigh=np.linalg.eigh):
        values, vectors = eigh(matrix)
        return values, vectors * (-1) ** np.arange(len(values))

    expected = tightness(box(), act)
    monkeypatch.setattr(np.linalg, "eigh", eigh_with_other_signs)
    assert tightness(box(), act) == pytest.approx(expected, rel=1e-4)


def test_choices_are_held_tighter_only_if_the_logs_make_no_exceptions():
    is_exception = np.random.default_rng(0).random(5000) < 0.1
    assert tightness(spaces.Discrete(2), lambda seen: seen[:, 0] > seen[:, 1], 5000) == [30]
    assert tightness(spaces.Discrete(2), lambda seen: (seen[:, 0] > seen[:, 1]) ^ is_exception, 5000) == [1]


@pytest.mark.parametrize("n_rows, expected", [(100, 3), (1250, 2), (8000, 1)])
def test_short_logs_are_held_tighter(n_rows, expected):
    coins = np.random.default_rng(0).random(n_rows) < 0.5
    assert tightness(spaces.Discrete(2), lambda seen: coins, n_rows) == [expected]


@pytest.mark.parametrize("algorithm, make", [(TD3, "auto"), (D4PG, "auto"), (DDPG, "plain")])
def test_a_rule_without_noise_is_copied_although_more_seems_better(algorithm, make):
    """The reward goes by the state alone, but the rule's action rises with it."""
    states = np.random.default_rng(0).uniform(990, 1010, (500, 1)).astype(np.float32)
    logs = one_step_logs(states - 950, states[:, 0]) | {"observations": states, "next_observations": states}
    options = {"demonstrations": logs, "seed": 0, "batch_size": 32, "policy_kwargs": {"net_arch": [32]}}
    build = algorithm.auto if make == "auto" else partial(algorithm, "MlpPolicy")
    model = build(None, action_space=box(1, 0, 100), **options).learn_offline(1500)
    assert abs(model.predict(states)[0] - logs["actions"]).mean() < 0.4


def test_a_tight_hold_is_saved_and_eases_sooner():
    without_env(TD3, one_step_logs(np.zeros(9), np.ones(9)), box()).learn_offline(1).save(file := io.BytesIO())
    load(file)._trainer.conservatism.mark(batch := SimpleNamespace(), 2000)
    assert batch.conservatism == pytest.approx([(3 * 1e4) ** 0.5 / 2])


def test_the_hold_fades_by_halves_once_steps_are_taken():
    part, held = without_env(DQN, conservatism=8).learn_offline(1)._trainer.conservatism, []
    for n_updates in (2000, 6000, 20_000):
        part.mark(batch := SimpleNamespace(conservatism=None), n_updates)
        held.append(batch.conservatism)
    assert held == [pytest.approx(4 * 3**0.5), pytest.approx(3**0.125), None]  # The logs are short, so they start at 3.


def test_imitation_settings_play_no_part():
    plain, other = (without_env(DQN, **o).learn_offline(20) for o in ({}, {"bc_weight": 9, "demo_ratio": 0}))
    assert (weights(plain) == weights(other)).all()


def test_callbacks_logs_and_the_progress_bar(tmp_path, capsys):
    evaluation = EvalCallback(Monitor(Noise()), eval_freq=10, n_eval_episodes=1, log_path=tmp_path)
    model = without_env(DQN, verbose=1)
    model.learn_offline(20, [evaluation, CheckpointCallback(15, tmp_path)], log_interval=5, progress_bar=True)
    assert evaluation.evaluations_timesteps == [10, 20] and model.get_env() is None
    assert load(tmp_path / "rl_model_15_steps.zip")._n_updates == 15
    assert capsys.readouterr().out.count("conservative_loss") == 4


def test_ctrl_c_stops_between_two_updates():

    model = without_env(DQN)
    with pytest.raises(KeyboardInterrupt):
        model.learn_offline(
            40, Each(lambda seen: (seen.num_timesteps == 7 and signal.raise_signal(signal.SIGINT)) or True)
        )
    assert model.num_timesteps == 7
    model.learn_offline(33, reset_num_timesteps=False)
    assert (weights(model) == weights(without_env(DQN).learn_offline(40))).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("resets", [True, False])
def test_fine_tuning_starts_from_the_policy_and_clones_no_poor_logs(resets):
    actions = np.tile([0, 0, 0, 1], 50)
    logs, chosen = one_step_logs(actions, actions), []
    without_env(DQN, logs, learning_rate=0.02, learning_starts=50).learn_offline(200).save(file := io.BytesIO())
    model = load(
        file, Bandit(spaces.Discrete(3), lambda action, _: chosen.append(action) or action == 1), demonstrations=logs
    )
    model.learn(400, reset_num_timesteps=resets)
    assert min(np.mean(np.equal(part, 1)) for part in np.split(np.array(chosen), 8)) > 0.8
    assert "train/cloning_loss" not in model.logger.name_to_value


@pytest.mark.parametrize("space", [box(3, -9, 9), spaces.Box(0, 1, (3,), np.float64), spaces.MultiDiscrete([2, 3, 4])])
def test_an_inferred_space_gives_way_to_any_of_its_shape(space):
    model = without_env(DQN, noise_logs(Noise(space))).learn_offline(5)
    before, size = model.q_values(np.ones(3)), model.replay_buffer.demonstrations.size()
    model.set_env(make_vec_env(lambda: Noise(space), 2))
    assert (model.q_values(np.ones(3)) == before).all() and model.replay_buffer.demonstrations.size() == size
    assert model.observation_space == space or not isinstance(space, spaces.Box)
    model.learning_starts = 4
    model.learn(20).save(file := io.BytesIO())
    assert model._n_updates > 5 and (load(file, Noise(space)).q_values(np.ones(3)) == model.q_values(np.ones(3))).all()


def test_dict_and_image_spaces_are_inferred_and_a_buffer_brings_its_own():
    space = spaces.Dict(picture=spaces.Box(0, 255, (36, 36, 1), np.uint8), level=box(2))
    model = without_env(DQN, noise_logs(Noise(space))).learn_offline(2)
    model.set_env(Noise(space))
    assert model.learn(3).observation_space["level"] == box(2) and model.use_masking
    buffer = small(TD3).learn(12).replay_buffer
    assert TD3("MlpPolicy", None, demonstrations=buffer).learn_offline(1).action_space == buffer.action_space


def test_under_vec_normalize_the_statistics_are_fitted_first():
    logs = noise_logs(Noise(box(3, 100, 101)))
    model = small(DQN, VecNormalize(make_vec_env(lambda: Noise(box(3, 100, 101)))), demonstrations=logs)
    assert model.learn_offline(3).get_env().obs_rms.mean == pytest.approx(logs["observations"].mean(axis=0), abs=0.01)


@pytest.mark.parametrize(
    "mistake, named",
    [
        (lambda: without_env(NAF).learn_offline(1), "TD3"),
        (lambda: small(DQN).learn_offline(1), "needs `demonstrations`"),
        (lambda: without_env(DQN).learn_offline(-1), "n_updates"),
        (lambda: small(DQN, demonstrations="plant.csv"), "read_table"),
        (lambda: without_env(DQN).learn(1), "set_env"),
        (lambda: without_env(DQN, conservatism=-1), "conservatism"),
        (lambda: without_env(DQN).set_env(Noise(box(4))), "Observation spaces do not match"),
        (lambda: without_env(DQN, observation_space=box(3, -5, 5)).set_env(Noise()), "Observation spaces do not match"),
        (lambda: DQN("MlpPolicy", None, demonstrations=noise_logs(Noise())), "action_space="),
        (lambda: DQN("MlpPolicy", None, demonstrations=noise_logs(Noise()), action_space=3), "Gymnasium space"),
        (lambda: DQN("MlpPolicy", gym.make("CartPole-v1"), action_space=spaces.Discrete(2)), "env=None"),
        (lambda: without_env(DQN, one_step_logs([0, 1, 7], [0, 0, 0])), r"7.*outside Discrete\(3\), in row 2"),
    ],
)
def test_mistakes_are_named(mistake, named):
    with pytest.raises(ValueError, match=named):
        mistake()
