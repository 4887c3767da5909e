"""`study.compare` and `study.tune`."""

import io
import json
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecFrameStack

pytest.importorskip("loky")
pytest.importorskip("optuna")

import matplotlib.pyplot as plt

from sb3_ext import A2C, DQN, SAC, study
from sb3_ext.study import own_cases, tables, tuning
from sb3_ext.study.cases import Case, Study
from tests.helpers import CONTINUOUS, DISCRETE, Bandit, Noise, action_space_for, small

# The reward is all luck, so whatever plays the same episodes has the same score.
LOTTERY = partial(Bandit, gym.spaces.Discrete(2), lambda action, rng: rng.random(1 + action)[0])


def tiny(env, seed):
    return small(DQN, env, seed=seed)


def first_action(observations):
    return np.zeros(len(observations))


def test_models_rules_and_wrapped_environments_play_the_same_episodes(monkeypatch):
    def wrapped(env, seed):
        return tiny(gym.wrappers.TransformReward(gym.wrappers.FrameStackObservation(env, 2), lambda r: 9 * r), seed)

    def stacked(env, seed):
        return tiny(VecFrameStack(DummyVecEnv([lambda: env]), 2), seed)

    def recurrent(env, seed):
        shape = {"lstm_hidden_size": 2, "net_arch": []}
        return RecurrentPPO("MlpLstmPolicy", env, n_steps=4, batch_size=4, n_epochs=1, policy_kwargs=shape, seed=seed)

    monkeypatch.setattr(own_cases, "EPISODES", 3)
    np.random.seed(0)
    candidates = {"_ours": tiny, "$\\bad{$": wrapped, "stacked": stacked, "recurrent": recurrent}
    result = study.compare(candidates, LOTTERY, 4, seeds=2, jobs=1, rules={"rule": first_action})
    assert np.random.random() == np.random.RandomState(0).random()
    scores = result.runs.pivot(index="seed", columns="name", values="score")
    for seed in range(2):
        first_seed = own_cases._FIRST_SCORING_SEED + own_cases._SCORING_SEEDS_PER_RUN * seed
        luck = np.mean([np.random.default_rng(first_seed + k).random() for k in range(3)])
        np.testing.assert_allclose(scores.loc[seed], [luck] * 5, atol=1e-5)
    assert str(result).count("Too few seeds") == 4
    (figure := result.plot()).savefig(io.BytesIO(), dpi=20)
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == ["rule", *candidates]
    plt.close(figure)


def test_max_episode_steps_ends_the_episodes_of_an_endless_task():
    class Endless(Bandit):
        def step(self, action):
            return super().step(action)[0], 1.0, False, False, {}

    make_env = partial(Endless, gym.spaces.Discrete(2), lambda *_: 1)
    result = study.compare({"model": tiny}, make_env, 2, seeds=1, jobs=1, max_episode_steps=3)
    assert result.runs["score"].tolist() == [3]


def comparison_of(**rows):
    made = Study(None, [Case("", name, "", range(len(scores)), {}, print) for name, scores in rows.items()])
    for case, scores in zip(made.cases, rows.values(), strict=True):
        for seed, score in enumerate(scores):
            made.add(case, seed, {"error": "Boom"} if score is None else {"score": score})
    return study.Comparison(made)


def test_the_verdict_goes_by_ranks_however_wide_the_scores_spread():
    # Of the 252 ways to split ten scores in two, 2 put all of one side above the other.
    rule, awful = [-210, -211, -209, -212, -208], [-2530, -5731, -2921, -6200, -16000]
    result = comparison_of(rule=rule, awful=awful, mixed=[-100, -150, -300, -400, -500])
    # `rule` wins 15 of the 25 pairs with `mixed`, and 174 of the splits are at least as uneven.
    assert result.verdict.splitlines() == [
        "Cannot tell 'rule' and 'mixed' apart (p = 0.69).",
        "'rule' is better than 'awful' (p = 0.0079).",
    ]
    assert "| worse (p = 0.0079)" in str(result)
    assert comparison_of(rule=rule[:3], awful=awful[:3]).verdict == "Too few seeds to tell 'rule' and 'awful' apart."

    text = str(comparison_of(awful=awful, rule=[*rule[:4], None], none=[None] * 5))
    assert "4 of 5" in text and "0 of 5" in text and "`rule`, seed 4: `Boom`" in text
    assert "'rule' is better than 'awful' (p = 0.016), without the crashed runs." in text  # 2 of 126 splits.


def test_it_prints_the_report_of_the_command():
    result = comparison_of(old=[1, 2, 3, 4], new=[5, 6, 7, 8])
    assert str(result).endswith(tables.summary(result._study))
    assert str(result).splitlines()[2:8] == [
        "| Name  | Seeds | IQM | 95% interval | Worst seed | Against | Chance to beat it | Verdict            |",
        "| ----- | ----: | --: | -----------: | ---------: | ------- | ----------------: | ------------------ |",
        "| `old` |     4 | 2.5 |       1 to 4 |          1 |         |                   |                    |",
        "| `new` |     4 | 6.5 |       5 to 8 |          5 | `old`   |              100% | better (p = 0.029) |",
        "",
        "- 'new' is better than 'old' (p = 0.029).",
    ]


def test_failures_and_ctrl_c_keep_the_finished_runs(capsys):
    def troubled(env, seed):
        if seed:
            raise KeyboardInterrupt if seed == 2 else OSError("out of order")
        return tiny(env, seed)

    result = study.compare({"fine": tiny, "troubled": troubled}, LOTTERY, 2, jobs=1)
    assert result.runs[["name", "seed"]].to_numpy().tolist() == [["fine", 0], ["fine", 1], ["fine", 2], ["troubled", 0]]
    assert result.failures.to_numpy().tolist() == [["troubled", 1, "OSError: out of order"]]
    assert "[4/10] troubled, seed 1: crashed" in capsys.readouterr().out


SCRIPT = """
import functools, os, gymnasium as gym, numpy as np
from sb3_ext import DQN, study
print("started", flush=True)
os.environ["LOKY_MAX_CPU_COUNT"] = "1"  # A process takes seconds to start.

class Shop(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}
    def step(self, action):
        return np.zeros(1, np.float32), self.np_random.random(), True, False, {}

@functools.cache
def size(depth):
    return 1 + size(depth - 1) if depth else 7

def make(env, seed):
    return os._exit(7) if seed == 1 else DQN("MlpPolicy", env, buffer_size=size(2), seed=seed, backend="torch")

gym.register("Shop-v0", "__main__:Shop")
result = study.compare({"model": make}, lambda: gym.make("Shop-v0"), 2, seeds=2)
alone = study.compare({"model": make}, Shop, 2, seeds=1, jobs=1)
assert result.runs["score"].tolist() == alone.runs["score"].tolist()
assert result.failures["error"].tolist() == ["Its process died with exit code 7"]
"""


@pytest.mark.slow
def test_a_script_with_no_main_guard_whose_run_kills_its_process(tmp_path):
    (script := tmp_path / "script.py").write_text(
        f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r}){SCRIPT}"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0 and done.stdout.count("started") == 1, done.stderr


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"candidates": [tiny]}, "`candidates` must be a dict"),
        ({"candidates": {"a": 1}}, "'a' must be a function"),
        ({"candidates": {"a": lambda env, seed: DQN.auto(env, gama=1)}}, "Every run failed.*`gama`"),
        ({"candidates": {"a": lambda env, seed: None}}, "must return a model"),
        ({"rules": {"a": first_action}}, "candidate and of a rule"),
        ({"rules": {"b": partial(print, threading.Lock())}, "jobs": 2}, "'b' or `make_env` cannot be sent"),
        ({"make_env": LOTTERY()}, "`make_env` must be"),
        ({"steps": 0}, "`steps`"),
        ({"jobs": 0}, "`jobs`"),
    ],
)
def test_mistakes_are_named(changes, words):
    with pytest.raises((ValueError, RuntimeError), match=words):
        study.compare(**{"candidates": {"a": tiny}, "make_env": LOTTERY, "steps": 2, "seeds": 1, "jobs": 1, **changes})


@pytest.fixture
def scored_by(monkeypatch):
    """Puts a formula of the settings and the seed in the place of training. Gives the list of runs."""

    def use(formula):
        def train(self, make_model, steps, model_folder, seed):
            runs.append((make_model.keywords, seed))
            return {"score": formula(make_model.keywords, seed), "steps": 1, "curve": []}

        runs = []
        monkeypatch.setattr(own_cases.Task, "_train", train)
        return runs

    return use


def test_tuning_finds_a_better_setting_and_reports_seeds_that_did_not_choose_it(scored_by):
    def formula(settings, seed):
        if len(runs) > 1 and settings == runs[1][0]:  # Good on one seed only.
            return 100 * (seed == 0)
        if settings.get("gamma") == 0.999:
            raise FloatingPointError
        return seed + 10 * (settings.get("gamma", 0.99) <= 0.95)

    runs = scored_by(formula)
    result = study.tune(DQN, LOTTERY, 10, trials=20, jobs=1, batch_size=16)
    assert runs[0][0] == {"batch_size": 16} and {settings["batch_size"] for settings, _ in runs} == {16}
    assert result.settings["gamma"] <= 0.95 and result.trials["score"].max() == 100
    assert result.score == 10 + np.mean(range(4, 9)) and "'tuned' is better than 'auto' (p = 0.0079)" in str(result)
    model = DQN.auto(LOTTERY(), **json.loads(json.dumps(result.settings)))
    assert (model.gamma, model.batch_size) == (result.settings["gamma"], 16)


def test_tuning_keeps_auto_unless_something_beats_it_and_survives_ctrl_c(scored_by):
    def interrupted(settings, seed):
        if len(runs) == 3:
            raise KeyboardInterrupt
        return len(runs)

    scored_by(lambda settings, seed: bool(settings) == (seed == 0))
    result = study.tune(DQN, LOTTERY, 10, trials=3, jobs=1)
    assert result.settings == {} and result.trials["gamma"][0] == 0.99 and "Nothing beat" in str(result)
    runs = scored_by(interrupted)
    result = study.tune(DQN, LOTTERY, 10, jobs=1)
    assert (result.settings, result.score, len(result.trials)) == (runs[1][0], None, 2) and "luck" in str(result)


@pytest.mark.parametrize("algorithm", [*DISCRETE, *CONTINUOUS])
def test_both_ends_of_the_search_go_into_auto(algorithm):
    env = Noise(action_space=action_space_for(algorithm))
    space = tuning._search_space(model := algorithm.auto(env, buffer_size=9), {})
    assert {"learning_rate", "gamma", "batch_size"} <= space.keys() and space["gamma"][0] == model.gamma
    for end in (min, max):
        settings = {name: values[end(values)] for name, values in space.items()}
        assert algorithm.auto(env, buffer_size=9, **settings).gamma == settings["gamma"] != model.gamma


def test_tuning_trains_and_names_mistakes(monkeypatch):
    monkeypatch.setattr(own_cases, "EPISODES", 1)
    pays_two = partial(Bandit, gym.spaces.Discrete(2), lambda *_: 2)
    assert study.tune(DQN, pays_two, 2, trials=2, jobs=1, buffer_size=9, backend="torch").score == 2
    for algorithm, fixed, words in [(A2C, {}, "`auto`"), (sb3.DQN, {}, "`auto`"), (DQN, {"gama": 1}, "`gamma`")]:
        with pytest.raises(TypeError, match=words):
            study.tune(algorithm, LOTTERY, 2, **fixed)


def test_a_candidate_is_scored_under_its_vector_wrapper_or_fails():
    class Shifted(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_async(self, actions):
            self.venv.step_async(0 * actions + 7)

        def step_wait(self):
            return self.venv.step_wait()

    def make():
        return Bandit(gym.spaces.Discrete(9), lambda action, _: action)

    def on(n_envs):
        def make_model(env, seed):
            return tiny(Shifted(DummyVecEnv([lambda: env, make][:n_envs])), seed)

        return make_model

    result = study.compare({"one": on(1), "two": on(2)}, make, 4, seeds=2, jobs=1)
    assert result.runs.dropna(subset="score").groupby("name").score.agg(list).to_dict() == {"one": [7, 7]}


def test_tuning_leaves_out_what_a_fixed_setting_rules_out():
    fixed = {"replay_buffer_class": ReplayBuffer, "buffer_size": 9}
    assert {"n_steps", "recency", "gamma"} & tuning._search_space(SAC.auto("Pendulum-v1", **fixed), fixed).keys() == {
        "gamma"
    }
