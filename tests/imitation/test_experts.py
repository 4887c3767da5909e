"""Training with an expert or with demonstrations."""

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_ext import C51, DDPG, DQN, NAF, QRDQN, load
from sb3_ext.experts import batched, record
from tests.helpers import CONTINUOUS, DISCRETE, Bandit, Counter, Loop, Noise, action_space_for, box, logged, small
from tests.rules.test_closed_form import STATE, TWO, solve
from tests.sampling import sample

pytestmark = pytest.mark.slow


def always(action):
    def constant(observations):
        return np.array([action] * len(observations))

    return constant


def test_the_expert_acts_its_share_per_environment_warm_up_included():
    env = make_vec_env(lambda: Counter(box(1, 0, 4)), 4)
    model = small(DDPG, env, expert=always([3.0]), expert_prob=0.3, learning_starts=10**6).learn(2000)
    by_expert = np.array([np.ravel(single.unwrapped.actions) == 3 for single in env.envs])
    assert by_expert.mean() == pytest.approx(0.3, abs=0.03) == logged(model, "rollout/expert_share")
    assert by_expert.all(axis=0).mean() < 0.03
    assert (model.replay_buffer.actions == 0.5).sum() >= 100  # Stored scaled.


@pytest.mark.parametrize("algorithm", [DQN, QRDQN, NAF, DDPG])
def test_bootstrapping_learns_the_experts_value(algorithm):
    # The best action pays 1 and is worth 2. Followed by an expert who gets 0 for ever, it is worth 1.
    options = {"expert_prob": 0.2, "expert_target_prob": 1, "bc_weight": 0}
    if algorithm in CONTINUOUS:
        env = Loop(box(), lambda action, _: 1 - 4 * action[0] ** 2)
        value = solve(algorithm, env, 2000, expert=always([0.5]), **options).q_values(STATE, [0.0])
    else:
        value = solve(algorithm, Loop(TWO, lambda action, _: action), expert=always(0), **options).q_values(STATE)[1]
    assert value == pytest.approx(1, abs=0.12)


def test_cloning_trades_off_against_the_critic_unless_filtered():
    # -(a - 0.5)^2 - (a + 0.5)^2 peaks at 0. The critic never prefers this expert, so the filter leaves 0.5.
    env, options = (
        Bandit(box(), lambda action, _: -((action[0] - 0.5) ** 2)),
        {"expert": always([-0.5]), "bc_weight": 1},
    )
    assert solve(DDPG, env, **options).predict(STATE)[0] == pytest.approx(0, abs=0.15)
    assert solve(DDPG, env, q_filter=True, **options).predict(STATE)[0] == pytest.approx(0.5, abs=0.15)


@pytest.mark.parametrize("algorithm, options", [(DQN, {}), (C51, {"v_min": -2, "v_max": 2})])
def test_the_margin_separates_equal_actions(algorithm, options):
    env = Bandit(spaces.Discrete(3), lambda *_: 0)
    values = solve(algorithm, env, expert=always(1), bc_weight=10, expert_margin=0.5, **options).q_values(STATE)
    assert values[1] - max(values[0], values[2]) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("algorithm", DISCRETE + CONTINUOUS)
def test_pretraining_imitates_before_the_first_step_and_runs_once(algorithm):
    def rule(observation):
        return [2.0, -1.0] if algorithm in CONTINUOUS else 2 * (observation[0] > 0)

    def make():
        return Noise(action_space=action_space_for(algorithm))

    shown = {**record(batched(rule), make(), 15, seed=0)}
    shown["rewards"] *= 0
    options = {"pretrain_steps": 200, "learning_rate": 0.01, "batch_size": 32, "bc_weight": 5}
    model = small(algorithm, make(), demonstrations=shown, **options).learn(0)
    assert (model._n_updates, model.replay_buffer.size()) == (200, 0)
    chosen = model.predict(shown["observations"], deterministic=True)[0]
    assert np.abs(chosen - shown["actions"]).mean() < 0.3
    assert model.learn(0)._n_updates == 200


@pytest.mark.parametrize("options", [{}, {"replay_buffer_class": sb3.common.buffers.ReplayBuffer}])
def test_the_expert_sees_raw_observations_and_predict_never_asks_it(options):
    seen = []

    def expert(observations):
        seen.append(observations.copy())
        observations[...] = -1  # A careless expert must not corrupt anything.
        return np.zeros(len(observations))

    model = small(DQN, VecNormalize(make_vec_env(Counter)), expert=expert, expert_prob=0.5, **options).learn(40)
    assert set(np.concatenate(seen).ravel()) <= set(range(41)) and len(seen) > 40
    assert model.replay_buffer.observations.min() == 0
    seen.clear()
    model.predict(np.zeros(1))
    assert not seen


@pytest.mark.parametrize("form", ["model", "path"])
def test_a_model_as_expert_applies_its_own_statistics(form, tmp_path):
    teacher = small(DDPG, VecNormalize(make_vec_env("Pendulum-v1")), learning_rate=lambda _: 1e-3).learn(50)
    teacher.save(tmp_path / "teacher")
    pupil = small(NAF, "Pendulum-v1", expert=teacher if form == "model" else tmp_path / "teacher.zip", expert_prob=1)
    buffer = pupil.learn(8).replay_buffer
    expected = teacher.predict(teacher.get_env().normalize_obs(buffer.observations[:8, 0]))[0]
    np.testing.assert_allclose(2 * buffer.actions[:8, 0], expected, atol=1e-5)


def test_a_stock_file_as_expert(tmp_path):
    teacher = sb3.DQN("MlpPolicy", "CartPole-v1", seed=1)
    teacher.save(tmp_path / "teacher")
    shown = record(str(tmp_path / "teacher"), gym.make("CartPole-v1"), 2, seed=0)
    np.testing.assert_array_equal(shown["actions"], teacher.predict(shown["observations"], deterministic=True)[0])


@pytest.mark.parametrize(
    "algorithm, answer, message",
    [
        (DQN, 3, "outside Discrete"),
        (DQN, 0.5, "outside Discrete"),
        (DQN, [0, 1], "shape"),
        (DDPG, [0.0], "shape"),
        (DDPG, [0.0, np.nan], "NaN"),
        (DDPG, [0.0, 3.1], "outside Box"),
        (DDPG, "left", "not an array of actions"),
    ],
)
def test_a_wrong_answer_names_the_expert(algorithm, answer, message):
    with pytest.raises(ValueError, match=f"The expert `always.<locals>.constant`.*{message}"):
        small(algorithm, expert=always(answer), expert_prob=1).learn(5)


SHOWN = {"demonstrations": record(always(0), Counter(length=3))}


@pytest.mark.parametrize(
    "options, named, without",
    [
        ({"expert": always(0), "expert_prob": 0.1}, "expert", {"expert_prob": 0, "bc_weight": 0}),
        ({"expert": always(0), "expert_prob": "linear(start=0, end=1)", "bc_weight": 0}, "expert", {"expert_prob": 0}),
        (SHOWN, "demonstrations", {"demo_ratio": 0}),
        ({"param_noise": True, "param_noise_metric": lambda *_: 1}, "param_noise_metric", {"param_noise_metric": None}),
    ],
)
def test_a_run_does_not_go_on_without_what_it_still_needs(options, named, without, tmp_path):
    small(DQN, Counter(), **options).learn(20).save(tmp_path / "model")
    model = load(tmp_path / "model", env := Counter())
    way_out = ", ".join(f"{name}={value}" for name, value in without.items())
    for _ in range(2):
        with pytest.raises(ValueError, match=f"{named}.*`{way_out}`"):
            model.learn(5)
    assert model.num_timesteps == 20 and not hasattr(env, "steps")
    for overrides in (without, {named: options[named]}):
        assert load(tmp_path / "model", Counter(), **overrides).learn(5).num_timesteps == 5


def test_an_expert_is_needed_and_welcome_only_while_its_schedules_last(tmp_path):
    small(DQN, Counter(), learning_starts=0, expert=always(0)).learn(20).save(tmp_path / "taught")
    assert load(tmp_path / "taught", Counter()).learn(5, reset_num_timesteps=False).num_timesteps == 25
    model = small(DQN, Counter(), learning_starts=0).learn(20)
    model.expert = always(0)
    with pytest.raises(ValueError, match="schedules are at zero"):
        model.learn(5, reset_num_timesteps=False)


def test_a_saved_image_model_is_recorded_through_a_frame_stack(tmp_path):
    def make():
        return VecFrameStack(make_vec_env(lambda: Noise(spaces.Box(0, 255, (36, 36, 1), np.uint8))), 2)

    teacher = small(DQN, make(), "CnnPolicy")
    teacher.save(tmp_path / "teacher")
    shown = record(tmp_path / "teacher", make(), 2, seed=0, max_episode_steps=3)
    assert shown["observations"].shape[1:] == (2, 36, 36) and (shown["terminations"] | shown["truncations"]).sum() == 2
    chosen = teacher.predict(shown["observations"], deterministic=True, action_masks=shown["action_masks"])[0]
    np.testing.assert_array_equal(shown["actions"], chosen)


def test_a_small_share_still_gives_a_demonstration():
    model = small(DQN, Counter(), demonstrations=record(always(0), Counter(length=3)), demo_ratio=0.01).learn(5)
    assert (sample(model, 8).indices < 0).sum() == 1
