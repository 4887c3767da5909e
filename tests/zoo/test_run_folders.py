"""A run's folder is data, whichever verb opens it."""

import base64
import json
import pickle
import sys
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest

import sb3_ext
from tests.cli.test_verbs import LeavesAMark

yaml = pytest.importorskip("yaml")

RUN = Path("logs/c51/CartPole-v1_1")
ENJOY, EXPORT, RESUME = (
    "enjoy --algo c51 --no-render -n 2",
    f"export {RUN} --episodes 1 -o out",
    f"train --resume {RUN}",
)
VERBS = [ENJOY, "record_video --algo c51 --no-render -n 2", EXPORT, RESUME]
MARKS = "open('mark', 'w')"
OWN = """
import gymnasium as gym, numpy as np
from stable_baselines3.common.callbacks import BaseCallback

class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward

class Counts(BaseCallback):
    def _on_step(self):
        open("steps", "a").write(".")
        return True

def right(observations):
    return np.ones(len(observations), int)

gym.register("Own-v0", "own_parts_env:Pole", max_episode_steps=3)
"""


def interrupted(run):
    """As if it had been killed after its last checkpoint, of which the final model is a copy."""
    next(run.glob("*-v?.zip")).write_bytes((run / "rl_model_50_steps.zip").read_bytes())
    return run


@pytest.fixture
def run(train):
    pytest.importorskip("moviepy")
    yield interrupted(train(flags="--save-freq 50"))
    assert not Path("mark").exists()


def edit(name, **changes):
    path = RUN / "CartPole-v1" / name
    path.write_text(yaml.dump(OrderedDict({**yaml.unsafe_load(path.read_text()), **changes})))


@pytest.mark.parametrize("verb", VERBS)
def test_what_a_verb_does_not_need_is_never_run(cli, run, verb):
    for module in ("lying_here", "custom_envs"):
        Path(f"{module}.py").write_text(MARKS)
    edit("args.yml", note=LeavesAMark(), gym_packages=["lying_here"], conf_file="lying_here.py", track=True)
    edit("config.yml", note=LeavesAMark(), policy_kwargs=MARKS, replay_buffer_class=MARKS, explorer="lying_here.Own")
    cli(verb)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("env_wrapper", "builtins.exec", "not a subclass of Wrapper"),
        ("env_wrapper", [{"numpy.save": {"arr": 1}}], "not a subclass of Wrapper"),
        ("vec_env_wrapper", "gymnasium.Wrapper", "not a subclass of VecEnvWrapper"),
        ("env_wrapper", "lying_here.Wrapper", "--gym-packages lying_here"),
        ("env_wrapper", "logs.lying_here.Wrapper", "--gym-packages"),
        ("env_wrapper", [{"gymnasium.wrappers.TransformReward": {"func": exec}}], "Python code"),
        ("env_kwargs", {"sutton_barto_reward": LeavesAMark()}, "Python code"),
    ],
)
def test_an_environment_that_needs_code_is_refused(cli, run, key, value, message):
    for folder in (".", "logs"):
        Path(folder, "lying_here.py").write_text(MARKS)
    edit("args.yml" if key == "env_kwargs" else "config.yml", **{key: value})
    for verb in VERBS:
        assert message in cli(verb, fails=True)


@pytest.mark.parametrize(
    ("name", "key", "value", "verbs"),
    [
        ("config.yml", "normalize", MARKS, [ENJOY, RESUME]),
        ("config.yml", "normalize", repr(MARKS), [ENJOY, RESUME]),
        ("config.yml", "monitor_kwargs", f"dict(info_keywords={MARKS})", [RESUME]),
        ("config.yml", "callback", [{"builtins.open": {"file": "mark", "mode": "w"}}], [RESUME]),
        ("config.yml", "expert", "lying_here.rule", [RESUME]),
        ("config.yml", "param_noise_metric", exec, [RESUME]),
        ("config.yml", "ray_options", {"runtime_env": {"py_executable": "touch mark"}}, [RESUME]),
        ("args.yml", "eval_env_kwargs", f"a:{MARKS}", [RESUME]),
        ("args.yml", "env", "lying_here:CartPole-v1", [EXPORT, RESUME]),
    ],
)
def test_text_is_not_evaluated(cli, run, name, key, value, verbs):
    Path("lying_here.py").write_text(MARKS)
    edit(name, **{key: value})
    for verb in verbs:
        assert key in cli(verb, fails=True)


def test_what_the_zoo_writes_of_ordinary_values_is_read_back():
    from sb3_ext.zoo import run_files

    grid = np.arange(6, dtype=np.float32).reshape(2, 3).T
    values = {"pair": (1, ("1e5", None)), "rate": np.float64(0.5), "dtype": np.uint8, "map": Path("a/b"), "grid": grid}
    read = yaml.load(yaml.dump(OrderedDict(env_kwargs=values)), run_files.Loader)["env_kwargs"]
    np.testing.assert_equal(read, values)
    assert read["grid"].dtype == np.float32


def test_a_users_own_parts_work_once_their_module_is_named(cli, train):
    gym = pytest.importorskip("gymnasium")

    def forget():
        gym.registry.pop("Own-v0", None)
        for name in ("own_parts", "own_parts_env"):
            sys.modules.pop(name, None)

    Path("own_parts.py").write_text(OWN)
    Path("own_parts_env.py").write_text("from gymnasium.envs.classic_control import CartPoleEnv as Pole")
    entry = "env_wrapper: own_parts.Doubled\ncallback: own_parts.Counts\nexpert: own_parts.right\nexpert_prob: 1"
    run = interrupted(train(env="Own-v0", flags="--gym-packages own_parts --save-freq 50", entry=entry))
    expected = {
        "enjoy --algo c51 --env Own-v0 --no-render -n 3": "Mean reward: 6.00",
        f"export {run} --episodes 1 -o out": "Exported",
        f"train --resume {run} --save-replay-buffer": "Resuming at step 50 of 60",
    }
    for line, text in expected.items():
        forget()
        assert "--gym-packages" in cli(line, fails=True) and "own_parts" not in sys.modules
        assert text in cli(f"{line} --gym-packages own_parts")
    forget()
    model = sb3_ext.load(run / "Own-v0.zip")
    model.load_replay_buffer(run / "replay_buffer.pkl")
    assert model.replay_buffer.actions[:10].all() and set(model.replay_buffer.rewards[:10].flat) == {2}
    assert len(Path("steps").read_text()) == 60 + model.num_timesteps - 50


def put_in(model, **entries):
    with zipfile.ZipFile(model) as file:
        members = {name: file.read(name) for name in file.namelist()}
    members["data"] = json.dumps({**json.loads(members["data"]), **entries})
    with zipfile.ZipFile(model, "w") as file:
        for name, content in members.items():
            file.writestr(name, content)


@pytest.mark.parametrize("algo", ["c51", "dqn"])
@pytest.mark.parametrize("name", ["CartPole-v1.zip", "replay_buffer.pkl", "CartPole-v1/vecnormalize.pkl"])
def test_no_pickle_runs_without_the_flag(cli, train, algo, name):
    entry = "normalize: true"
    run = train(algo, "--save-replay-buffer", entry)
    further = f"train --algo {algo} -conf tiny.yml -n 2 -i {run}/CartPole-v1.zip"
    verbs = [further, *[f"enjoy --algo {algo} -f logs --no-render -n 1 --exp-id 1"] * ("buffer" not in name)]
    if name.endswith(".zip"):
        put_in(run / name, note={":serialized:": base64.b64encode(pickle.dumps(LeavesAMark())).decode()})
    else:
        (run / name).write_bytes(pickle.dumps(LeavesAMark()))
    is_needed = algo == "dqn" or "vecnormalize" not in name  # Our models hold their statistics.
    for verb in verbs:
        printed = cli(verb, fails=is_needed)
        assert not is_needed or "--allow-pickle" in printed
    assert not Path("mark").exists()
    if name.endswith(".zip"):
        cli(f"{verbs[-1]} --allow-pickle")
        assert Path("mark").exists()


def test_a_stock_model_cannot_name_a_module_as_its_environment(cli, train):
    put_in(train("dqn") / "CartPole-v1.zip", env="this:CartPole-v1")
    assert "Zen of Python" not in cli("enjoy --algo dqn -f logs --no-render -n 1")


@pytest.mark.slow
@pytest.mark.parametrize(
    "algo", ["a2c", "ars", "crossq", "ddpg", "ppo", "ppo_lstm", "qrdqn", "sac", "td3", "tqc", "trpo"]
)
def test_the_zoos_own_ids_need_no_flag(cli, algo):
    more = {"ars": "n_delta: 2, delta_std: lin_0.1", "a2c": "use_sde: true"}.get(algo, "buffer_size: 50")
    more = "n_steps: 8, batch_size: 8" if "po" in algo else more
    more += ", clip_range: lin_0.2" * ("ppo" in algo) + ", noise_type: normal, noise_std: 0.1" * (algo == "td3")
    policy, env = "MlpLstmPolicy" if "lstm" in algo else "MlpPolicy", "CartPole-v1" if "dqn" in algo else "Pendulum-v1"
    common = f"policy: {policy}, n_timesteps: 8, learning_rate: lin_1e-3, normalize: \"{{'norm_obs': True}}\""
    Path("stock.yml").write_text(f"default: {{{common}, {more}, env_kwargs: {{max_episode_steps: 4}}}}")
    train = f"train --algo {algo} --env {env} -conf stock.yml --eval-freq -1" + " --save-replay-buffer" * (
        "buffer" in more
    )
    cli(train)
    assert "Mean episode length: 4.00" in cli(f"enjoy --algo {algo} --env {env} -f logs --no-render -n 4")
    assert ("Loading replay buffer" in cli(f"{train} -i logs/{algo}/{env}_1/{env}.zip")) == ("buffer" in more)


def test_a_stock_run_is_exported_and_recorded_with_its_statistics(cli, train, monkeypatch):
    run = train("dqn", entry="normalize: true")
    cli(f"export {run} --episodes 1 -o out")
    saved = pickle.loads((run / "CartPole-v1/vecnormalize.pkl").read_bytes())
    assert json.loads(Path("out/vec_normalize.json").read_text())["obs_rms"]["mean"] == saved.obs_rms.mean.tolist()

    seen, predict = [], sb3_ext.DQN.predict
    monkeypatch.setattr(sb3_ext.DQN, "predict", lambda m, x, *a, **k: seen.append(x) or predict(m, x, *a, **k))
    cli(f"record --expert {run}/CartPole-v1.zip --env CartPole-v1 -n 1 -o demos")
    assert np.allclose(seen[-1][0], saved.normalize_obs(np.load("demos.npz")["observations"][-1]))


def test_saved_plots_are_data(cli):
    pytest.importorskip("seaborn")
    Path("results.pkl").write_bytes(pickle.dumps(LeavesAMark()))
    assert "--allow-pickle" in cli("plot_from_file -i results.pkl", fails=True) and not Path("mark").exists()
