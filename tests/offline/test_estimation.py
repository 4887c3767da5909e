"""`estimate_return`, on problems whose values are known."""

import io

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import A2C, DQN, TD3, load
from sb3_ext.experts import record
from sb3_ext.offline import estimate_return, read_table
from tests.helpers import Noise, box, small
from tests.training.test_learn_offline import one_step_logs

pytestmark = pytest.mark.slow

GAMMA, LENGTH = 0.9, 5
# By state and action. State 3 is the end.
NEXT, PAY = np.array([[0, 1], [0, 2], [1, 3]]), np.array([[1.0, 0], [0, 2], [5, -4]])


def exact_value(chances):
    """Of the first state, for a policy that takes action 1 with these chances."""
    policy = np.stack([1 - np.asarray(chances), chances], axis=1)
    moves = (policy[:, :, None] * np.eye(4)[NEXT][:, :, :3]).sum(axis=1)
    return np.linalg.solve(np.eye(3) - GAMMA * moves, (policy * PAY).sum(axis=1))[0]


def chain_logs(chance, unit=1.0):
    """Episodes so short that a plain discounted sum would be far from the value."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(1200):
        state = 0
        for step in range(LENGTH):
            following = NEXT[state, action := int(rng.random() < chance)]
            rows.append((state, action, unit * PAY[state, action], following % 3, following == 3, step == LENGTH - 1))
            if (state := following) == 3:
                break
    names = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def model_playing(actions, logs):
    spaces_given = {"observation_space": spaces.Discrete(3), "action_space": spaces.Discrete(2)}
    model = DQN("MlpPolicy", None, gamma=GAMMA, demonstrations=logs, **spaces_given)
    model.predict = lambda observations, deterministic: (np.array(actions)[observations.ravel()], None)
    return model


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("actions, unit", [([1, 1, 0], 1e4), ([1, 1, 1], 1e-4), ([0, 0, 0], 1)])
def test_both_values_are_exact(actions, unit):
    logs = chain_logs(0.4, unit)
    estimate = estimate_return(model_playing(actions, logs), logs)
    assert estimate.estimated / unit == pytest.approx(exact_value(actions), rel=0.005)
    chances = [logs["actions"][logs["observations"] == state].mean() for state in range(3)]
    assert estimate.logged / unit == pytest.approx(exact_value(chances), rel=0.005)


def playing(act, logs, space, gamma=GAMMA, **options):
    algorithm = TD3 if isinstance(space, spaces.Box) else DQN
    model = algorithm.auto(None, action_space=space, demonstrations=logs, gamma=gamma, **options)
    model.predict = lambda observations, deterministic, **masks: (act(observations, **masks), None)
    return model


def has_none(estimate, why="next to nothing"):
    return np.isnan(estimate.estimated) and why in estimate.reason and estimate.reason in str(estimate)


def test_a_clone_equals_its_logs_and_a_stranger_gets_a_reason():
    logs = chain_logs(0)
    estimate = estimate_return(model_playing([0, 0, 0], logs), logs)
    assert [estimate.estimated, estimate.logged, *estimate.interval] == pytest.approx([1 / (1 - GAMMA)] * 4)
    assert str(estimate) == "estimated: 10 (95% interval: 10 to 10)\nlogged: 10 (95% interval: 10 to 10)"
    estimate = estimate_return(model_playing([1, 1, 1], logs), logs)
    assert has_none(estimate, "In 100% of the logs' states") and np.isnan(estimate.interval).all()
    assert estimate.logged == pytest.approx(1 / (1 - GAMMA))


def test_continuous_actions_inside_outside_and_between_the_logs():
    def estimate_at(action):
        return estimate_return(playing(lambda seen: np.full(len(seen), action), logs, box(1, 0, 100)), logs)

    actions = np.random.default_rng(0).uniform(20, 40, 1000) + 40 * (np.arange(1000) % 2)
    logs = one_step_logs(actions, actions**2)
    estimate = estimate_at(35)
    assert (estimate.estimated, estimate.logged) == pytest.approx((35**2, np.mean(actions**2)), rel=0.002)
    assert estimate.unsupported == 0 and has_none(estimate_at(90)) and has_none(estimate_at(50))


def logs_in(observations, actions, rewards=0):
    logs = one_step_logs(actions, rewards + np.zeros(len(actions)))
    return logs | dict.fromkeys(("observations", "next_observations"), observations.astype(np.float32))


@pytest.mark.parametrize("space", [spaces.Discrete(2), box()])
def test_support_is_judged_state_by_state_among_many_entries(space):
    observations = np.random.default_rng(0).normal(size=(3000, 17))
    logs = logs_in(observations, observations[:, 0] > 0)
    assert estimate_return(playing(lambda seen: seen[:, 0] > 0, logs, space), logs).unsupported < 0.02
    estimate = estimate_return(playing(lambda seen: (seen[:, 0] > 0) ^ (seen[:, 1] > 1), logs, space), logs)
    assert has_none(estimate) and estimate.unsupported == pytest.approx(np.mean(observations[:, 1] > 1), abs=0.04)


def test_the_gap_between_two_settings_stays_open_among_many_entries():
    rng = np.random.default_rng(0)
    logs = logs_in(rng.normal(size=(2000, 10)), rng.choice([-0.6, 0.6], 2000) + rng.normal(0, 0.05, 2000))
    assert estimate_return(playing(lambda seen: np.zeros(len(seen)), logs, box()), logs).unsupported > 0.9


def test_noise_in_some_states_is_no_support_in_others():
    """One draw in eight finds several percent of a supported policy unsupported, so the median of five is judged."""
    shares = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        observations = rng.normal(size=(2000, 3))
        logs = logs_in(observations, rng.uniform(-1, 1, 2000) * (observations[:, 2] > 0))
        # The policy keeps clear of the border, where no regression can say on which side a row lies.
        shares.append(estimate_return(playing(lambda seen: 0.4 * (seen[:, 2] > 0.5), logs, box()), logs).unsupported)
    assert np.median(shares) < 0.02
    assert has_none(estimate_return(playing(lambda seen: np.full(len(seen), 0.4), logs, box()), logs))


def test_branches_that_were_never_logged_together_are_unsupported():
    logs, space = one_step_logs(np.tile([[0, 0], [1, 1]], (100, 1)), np.tile([1, 3], 100)), spaces.MultiBinary(2)
    together, apart = (playing(lambda seen, both=each: [both] * len(seen), logs, space) for each in ([1, 1], [0, 1]))
    assert estimate_return(together, logs).estimated == pytest.approx(3, rel=1e-3)
    assert has_none(estimate_return(apart, logs))


def fork_logs(choices):
    """The first action leads to state 1 or 2 for good, where each step pays that number."""
    after, is_first = np.repeat(choices + 1, 40), np.tile(np.arange(40) == 0, len(choices))
    seen = {"observations": np.eye(3)[after * ~is_first], "next_observations": np.eye(3)[after]}
    ends = {"terminations": np.zeros(len(after), bool), "truncations": np.roll(is_first, -1)}
    return {**seen, **ends, "actions": np.where(is_first, after - 1, np.arange(len(after)) % 2), "rewards": after}


def test_a_choice_that_pays_for_ever_at_a_high_gamma():
    logs = fork_logs(np.tile([0, 0, 0, 1], 10))
    estimate = estimate_return(playing(lambda seen: [1] * len(seen), logs, spaces.Discrete(2), 0.9999), logs)
    assert (estimate.estimated, estimate.logged) == pytest.approx((20_000, 12_500), rel=0.01)


def test_one_step_off_the_logs_is_enough_if_every_episode_takes_it():
    logs = fork_logs(np.zeros(40, int))
    model = playing(lambda seen: [1] * len(seen), logs, spaces.Discrete(2))
    assert has_none(estimate_return(model, logs), "In 100% of the logs' first states")


def steering_logs(noise, n_others, n_runs=200):
    """``x`` moves by the action and by a noise of 0.1, and then costs its square. Other entries mean nothing."""
    rng = np.random.default_rng(0)
    states, actions = rng.normal(0, 0.2, (n_runs, 26, 1 + n_others)), rng.normal(0, noise, (n_runs, 25))
    for step in range(25):
        actions[:, step] -= 0.7 * states[:, step, 0]
        states[:, step + 1, 0] = states[:, step, 0] + actions[:, step] + rng.normal(0, 0.1, n_runs)
    seen = {"observations": states[:, :-1], "next_observations": states[:, 1:]}
    columns = {**seen, "actions": actions, "rewards": -(states[:, 1:, 0] ** 2)}
    logs = {name: values.reshape(-1, *values.shape[2:]) for name, values in columns.items()}
    return logs | {"terminations": np.zeros(25 * n_runs, bool)}


def steering_value(gain, offset=0.0, noise=0.0):
    mean, variance, total = 0.0, 0.2**2, 0.0
    for step in range(200):
        mean, variance = (1 - gain) * mean + offset, (1 - gain) ** 2 * variance + noise**2 + 0.1**2
        total -= GAMMA**step * (mean**2 + variance)
    return total


@pytest.mark.parametrize("gain, offset, n_others", [(1, 0, 0), (0.7, 0.2, 40)], ids=["better", "worse among many"])
def test_steering_is_valued_within_a_tenth_and_within_the_intervals(gain, offset, n_others):
    logs = steering_logs(0.15, n_others, n_runs=600)
    estimate = estimate_return(playing(lambda seen: offset - gain * seen[:, 0], logs, box(1, -2, 2)), logs)
    true, logged = steering_value(gain, offset), steering_value(0.7, noise=0.15)
    assert (estimate.estimated, estimate.logged) == pytest.approx((true, logged), rel=0.1)
    assert estimate.interval[0] < true < estimate.interval[1]
    assert estimate.logged_interval[0] < logged < estimate.logged_interval[1]


def test_logs_without_noise_value_only_a_copy():
    logs = steering_logs(0, 0, 100)
    copy, other = (
        estimate_return(playing(lambda seen, act=act: act(seen[:, 0]), logs, box(1, -2, 2)), logs)
        for act in (lambda x: -0.7 * x + 1e-3 * np.sin(40 * x), lambda x: -x)
    )
    assert copy.estimated == pytest.approx(copy.logged, rel=0.01) and has_none(other)
    assert copy.estimated == pytest.approx(steering_value(0.7), rel=0.1)


def test_the_interval_is_that_of_a_mean_and_too_wide_a_one_leaves_no_estimate():
    actions, rewards = np.arange(2000) % 200 < 100, np.random.default_rng(0).exponential(size=2000)
    logs = one_step_logs(actions, rewards)
    low, high = estimate_return(model := playing(lambda seen: [1] * len(seen), logs, spaces.Discrete(2)), logs).interval
    mean, error = rewards[actions].mean(), rewards[actions].std() / 1000**0.5
    assert (low, high) == pytest.approx((mean - 2 * error, mean + 2 * error), rel=1e-3)
    is_rare = np.arange(2000) % 10 == 0
    rewards[is_rare] = np.tile([0, 0, 0, 0, 5], 40)  # A mean of 1, and a standard deviation of 2.
    estimate = estimate_return(model, one_step_logs(is_rare, rewards))
    assert has_none(estimate, "so few steps")
    assert estimate.interval[0] < 1 < estimate.interval[1]
    estimate = estimate_return(model, one_step_logs(np.arange(2000) % 40 == 0, rewards))
    assert has_none(estimate, "rest on about 50 of them") and np.isnan(estimate.interval).all()


@pytest.mark.parametrize("form", ["arrays", "table", "table with a closing row"])
def test_runs_of_two_steps_do_not_make_terminations_look_frequent(form):
    """Each step pays 1, and is the last with a chance of a quarter."""
    runs = [[True]] * 40 + [[False, True]] * 30 + [[False, False, None]] * 90
    rows = [(run, 0.0, 0, np.nan if ends is None else 1, bool(ends)) for run, each in enumerate(runs) for ends in each]
    frame = pd.DataFrame(rows, columns=["run", "x", "a", "r", "end"])
    frame = frame if form == "table with a closing row" else frame.dropna()
    logs = read_table(frame, observations="x", actions="a", reward="r", episode="run", terminated="end")
    if form == "arrays":
        logs = {"observations": frame[["x"]], "actions": frame.a, "rewards": frame.r, "terminals": frame.end}
        logs = {name: values.to_numpy() for name, values in logs.items()} | {"timeouts": frame.run.diff(-1) != 0}
    estimate = estimate_return(playing(lambda seen: [0] * len(seen), logs, spaces.Discrete(2)), logs)
    assert (estimate.estimated, estimate.logged) == pytest.approx([1 / (1 - 0.75 * GAMMA)] * 2, rel=1e-3)


def test_masks_are_part_of_the_state_beside_a_dict_with_an_image():
    """Action 1 pays 5 where it is the only one, and otherwise 1."""
    actions, is_alone = np.tile([0, 1, 1], 20), np.tile([False, False, True], 20)
    seen = {"picture": np.zeros((60, 36, 36, 1), np.uint8), "level": np.ones((60, 2), np.float32)}
    logs = one_step_logs(actions, actions + 4 * is_alone) | {"observations": seen, "next_observations": seen}
    logs |= dict.fromkeys(("action_masks", "next_action_masks"), np.stack([~is_alone, np.ones(60, bool)], axis=1))
    logs["rewards"] = logs["rewards"] + 100
    model = playing(lambda seen, action_masks: action_masks.argmax(axis=1), logs, spaces.Discrete(2), buffer_size=9)
    assert estimate_return(model, logs).estimated == pytest.approx(100 + 5 / 3, abs=0.01)


def test_what_is_refused():
    logs = chain_logs(0.4)
    order = np.random.default_rng(0).permutation(len(logs["rewards"]))
    with pytest.raises(ValueError, match="not in episode order"):
        estimate_return(model_playing([0, 0, 0], logs), {name: values[order] for name, values in logs.items()})
    with pytest.raises(ValueError, match="gamma=1"):
        estimate_return(playing(None, logs := fork_logs(np.zeros(1, int)), spaces.Discrete(2), 1.0), logs)
    with pytest.raises(TypeError, match="off-policy"):
        estimate_return(A2C("MlpPolicy", "CartPole-v1"), logs)


def test_a_model_that_takes_raw_observations_is_not_normalised_twice():
    env = VecNormalize(make_vec_env(lambda: Noise(box(3, 90, 110), box(2))))
    small(TD3, env).learn(30).save(file := io.BytesIO())
    logs = record(lambda rows: np.zeros((len(rows), 2)), Noise(box(3, 90, 110), box(2)), 20, seed=0)
    logs["actions"] = load(file, normalize=True).predict(logs["observations"])[0]
    plain, raw = (estimate_return(load(file, normalize=normalize), logs) for normalize in (None, True))
    assert raw == plain and raw.unsupported == 0


@pytest.mark.parametrize("pay", [lambda places, steps: steps + 1 - (places / 40) ** 2, lambda places, steps: steps + 1])
def test_a_policy_that_walks_out_of_the_logs_on_logged_actions_gets_none(pay):
    steps = np.random.default_rng(0).choice([-1, 1], (100, 20))
    after = steps.cumsum(axis=1).reshape(-1, 1) + 0.5
    logs = {"observations": after - steps.reshape(-1, 1), "next_observations": after, "actions": steps.ravel() > 0}
    logs |= {"terminations": np.zeros(2000, bool), "truncations": np.arange(2000) % 20 == 19}
    logs["rewards"], logs["actions"] = pay(logs["observations"][:, 0], steps.ravel()), logs["actions"].astype(int)
    away = estimate_return(playing(lambda seen: [1] * len(seen), logs, spaces.Discrete(2), 0.99), logs)
    assert has_none(away, "drifts out") and away.unsupported < 0.05
    home = estimate_return(playing(lambda seen: seen[:, 0] < 0, logs, spaces.Discrete(2), 0.99), logs)
    assert home.estimated == pytest.approx(100 - 1 / 1.99, rel=0.02)  # To and fro, starting backwards.
