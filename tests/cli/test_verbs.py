"""The command itself, and the verbs `info`, `record` and `export`."""

import getpass
import json
import os
import platform
import re
import shlex
import subprocess
import sys
import zipfile
from collections import deque
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecNormalize

import sb3_ext
from sb3_ext import zoo
from sb3_ext.cli import main, outputs, privacy
from tests.helpers import CONTINUOUS, DISCRETE, Noise, action_space_for

pytestmark = pytest.mark.slow

SMALL = {"buffer_size": 100, "policy_kwargs": {"net_arch": [8]}, "device": "cpu", "seed": 0}


class LeavesAMark:
    def __reduce__(self):
        return open, ("mark", "w")


class OwnActivation(th.nn.ReLU):
    pass


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(line, *more, status=0):
        capsys.readouterr()
        result = main([*shlex.split(line), *more])
        out, err = capsys.readouterr()
        assert result == status, err
        return err if status else out

    return run


@pytest.fixture
def model(cli):
    model = sb3_ext.C51("MlpPolicy", "CartPole-v1", dueling="max", **SMALL).learn(12)
    model.save("c51")
    return model


def block(folder, language):
    return re.search(rf"^(`+){language}\n(.*?)\n\1$", Path(folder, "README.md").read_text(), re.S | re.M)[2]


def score_of_card(folder):
    """Runs the card's program as a reader would, and checks that it gives the published score."""
    program, variables = block(folder, "python"), {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(program, variables)
    assert variables["mean"] == json.loads(Path(folder, "results.json").read_text())["mean_reward"]
    return variables


def test_help_lists_verbs_and_ids_and_imports_no_extra():
    program = (
        "import runpy, sys\n"
        "sys.modules.update(dict.fromkeys(['rl_zoo3', 'optuna', 'huggingface_hub', 'yaml', 'ray']))\n"
        "import sb3_ext.cli.sharing, sb3_ext.cli.record\n"
        "assert sb3_ext.cli.main(['--help']) == 0\n"
        "assert sb3_ext.cli.main(['push', 'model.zip', 'me/repo']) == 1\n"
        "sys.argv[1:] = ['train', '--algo', 'c51']\n"
        "runpy.run_module('sb3_ext', run_name='__main__')"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert {"train", "enjoy", "export", "info", *zoo.ZOO_IDS} <= set(result.stdout.split())
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "pip install '.[zoo]'" in result.stderr and "pip install '.[hub]'" in result.stderr


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("trian", 2, "Did you mean `train`"),
        ("push_to_hub", 2, "Did you mean `push`"),
        ("info nothing", 1, "nothing.zip"),
        ("record --expert c51 --env Cartpole-v1 -o out", 2, "Did you mean `CartPole-v1`"),
        ("record --expert c51 --env CartPole-v1 -o out --epsodes 2", 2, "Did you mean `--episodes`"),
        ("record --expert c51 --env CartPole-v1 -o out --env-kwargs a=1", 2, "g:9.8"),
        ("record --expert math.nothing --env CartPole-v1 -o out", 1, "cannot be imported"),
        ("record --expert c51 --env CartPole-v1 -o c51.zip", 2, ".npz"),
        ("export c51 -o out", 2, "--env"),
        ("export c51 -o out --env Acrobot-v1", 1, "do not match"),
        ("export c51 -o out --env CartPole-v1 --episodes 0", 1, "--episodes"),
        ("export c51 -o . --env CartPole-v1", 1, "holds other files"),
        ("export c51 -o out.onnx --onnx --episodes 3", 2, "does nothing with --onnx"),
        ("export c51 -o out --env CartPole-v1 --install-from /home/me/sb3_ext", 2, "git URL"),
        ("export c51 -o out --env CartPole-v1 --publish level", 2, "no text has that name"),
        ("export c51 -o out.onnx --onnx --publish level", 2, "does nothing with --onnx"),
        ("push c51 no-owner --env CartPole-v1", 1, "owner/repo"),
    ],
)
def test_mistakes_get_a_short_error(cli, model, line, status, message):
    assert message in cli(line, status=status)
    assert [path.name for path in Path().iterdir()] == ["c51.zip"]


def test_the_traceback_can_be_asked_for(cli, monkeypatch):
    monkeypatch.setenv("SB3_EXT_TRACEBACK", "1")
    with pytest.raises(FileNotFoundError):
        main(["info", "nothing"])


def test_info(cli, model):
    out = " ".join(cli("info c51").split())
    for text in ("Algorithm: C51", "Steps trained: 12", "Actions: Discrete(2)", "Needs pickle: no", "dueling: max"):
        assert text in out


def test_info_names_what_needs_pickle_and_runs_none_of_it(cli, model):
    model.note = LeavesAMark()
    model.num_timesteps = "12\nNeeds pickle:  no\x1b[2J"
    model.save("c51")
    out = cli("info c51")
    assert re.findall(r"^Needs pickle: +(.*)", out, re.M) == ["yes, for note"]
    assert "\x1b" not in out and not Path("mark").exists()


@pytest.mark.parametrize(
    ("cls", "options", "verdict"),
    [
        (sb3.DQN, SMALL, "no with sb3_ext.load"),
        (sb3.DQN, {**SMALL, "policy_kwargs": {"activation_fn": OwnActivation}}, "no with sb3_ext.load"),
        (sb3.DQN, {**SMALL, "policy_kwargs": {"activation_fn": lambda: th.nn.ELU()}}, "yes, for policy_kwargs"),
        (sb3.PPO, {"device": "cpu"}, "no with sb3_ext.load"),
        (sb3_contrib.TRPO, {"device": "cpu"}, "yes: sb3_ext.load does not open TRPO"),
    ],
)
def test_info_on_stock_files(cli, cls, options, verdict):
    stock = cls("MlpPolicy", "CartPole-v1", gamma=0.75, **options)
    stock.note = LeavesAMark()
    stock.save("stock")
    out = " ".join(cli("info stock.zip").split())
    for text in (f"Algorithm: {cls.__name__}", f"Needs pickle: {verdict}", "Discrete(n=2)", "gamma: 0.75"):
        assert text in out
    assert not Path("mark").exists()


def test_record_from_a_dotted_name_and_learn_from_it(cli):
    Path("cli_rule.py").write_text("def lean(observations): return (observations[:, 2] > 0).astype(int)")
    out = cli("record --expert cli_rule.lean --env CartPole-v1 --env-kwargs max_episode_steps:7 -n 3 -o demos")
    assert "21 steps, mean return 7.00" in out
    demos = np.load("demos.npz")
    assert np.array_equal(demos["actions"], demos["observations"][:, 2] > 0)
    learner = sb3_ext.DQN("MlpPolicy", "CartPole-v1", demonstrations="demos.npz", **SMALL)
    assert learner.replay_buffer.demonstrations.size() == 21


def test_record_from_a_saved_model(cli, model):
    cli("record --expert c51.zip --env CartPole-v1 -n 1 --seed 0 -o demos.npz")
    demos = np.load("demos.npz")
    assert np.array_equal(demos["observations"][0], gym.make("CartPole-v1").reset(seed=0)[0])
    assert np.array_equal(demos["actions"], model.predict(demos["observations"], deterministic=True)[0])


def test_export_carries_the_statistics_and_the_card_repeats_the_score(cli, model, tmp_path):
    env = VecNormalize(make_vec_env("Pendulum-v1", 2))
    trained = sb3_ext.NAF("MlpPolicy", env, **SMALL).learn(20)
    trained.tensorboard_log = str(tmp_path)
    trained.save("naf")
    cli("export naf --env Pendulum-v1 --env-kwargs g:5 max_episode_steps:9 --episodes 2 -o out")
    assert json.loads(Path("out/vec_normalize.json").read_text())["obs_rms"]["mean"] == env.obs_rms.mean.tolist()
    assert json.loads(Path("out/config.json").read_text())["settings"]["covariance"] == "full"
    assert score_of_card("out")["env"].get_attr("g") == [5]
    assert block("out", "sh") == "pip install ."
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in Path("out").iterdir())

    cli("export c51 --env CartPole-v1 -o out")
    names = {path.name for path in Path("out").iterdir()}
    assert names == {"model.zip", "config.json", "results.json", "README.md", outputs.LEDGER}


def test_export_turns_a_stock_file_into_one_without_pickle(cli):
    sb3.DQN("MlpPolicy", "CartPole-v1", **SMALL).save("stock")
    cli("export stock.zip --env CartPole-v1 --episodes 1 -o out")
    assert type(sb3_ext.load("out/model.zip")) is sb3_ext.DQN


def test_export_asks_before_it_unpickles_and_the_card_warns(cli):
    model = sb3_ext.DQN("MlpPolicy", "CartPole-v1", **SMALL)
    model.share = Fraction(1, 3)
    model.save("own")
    assert "--allow-pickle" in cli("export own --env CartPole-v1 -o out", status=1)
    cli("export own --env CartPole-v1 --episodes 1 -o out --allow-pickle")
    assert "**Loading it runs pickle**" in Path("out/README.md").read_text()
    assert score_of_card("out")["model"].share == Fraction(1, 3)


def test_export_of_a_zoo_run_rebuilds_its_environment(cli):
    pytest.importorskip("rl_zoo3")
    Path("a2c.yml").write_text(
        "default:\n  policy: MlpPolicy\n  n_timesteps: 10\n  normalize: true\n  frame_stack: 2\n"
        "  env_kwargs: {max_episode_steps: 6}\n  env_wrapper: sb3_contrib.common.wrappers.TimeFeatureWrapper\n"
    )
    cli("train --algo ext_a2c --env Pendulum-v1 -conf a2c.yml --device cpu")
    cli("export logs/ext_a2c/Pendulum-v1_1 --episodes 1 -o out")
    env = score_of_card("out")["model"].get_env()
    saved = VecNormalize.load("logs/ext_a2c/Pendulum-v1_1/Pendulum-v1/vecnormalize.pkl", env.unwrapped)
    assert env.observation_space.shape == (8,) and np.array_equal(env.obs_rms.mean, saved.obs_rms.mean)
    assert env.env_method("get_episode_lengths") == [[6]]
    assert block("out", "sh") == "pip install '.[zoo]'"


def test_a_users_text_stays_text_in_the_card(cli, model, monkeypatch):
    markdown, yaml = pytest.importorskip("markdown_it"), pytest.importorskip("yaml")
    text = "# Café <b>x</b> &amp; [a](b) *c* `d`\n---\n```python\n'\"); 1/0 # \\"
    spec = gym.envs.registration.EnvSpec("my_lab/pole_2_-v0", lambda note, **_: gym.make("CartPole-v1"))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    options = ["--description", text, "--env-kwargs", f"note:{text!r}", "--install-from", "https://example.org/a b.git"]
    cli(f"export c51 --env {spec.id} --episodes 1 -o out --publish note", *options)

    _, metadata, body = Path("out/README.md").read_text(encoding="utf-8").split("---\n", 2)
    assert spec.id in yaml.safe_load(metadata)["tags"]
    title, description, *_ = (token.children for token in markdown.MarkdownIt().parse(body) if token.type == "inline")
    assert [token.content for token in title] == [f"C51 on {spec.id}"]
    assert [token.content for token in description] == [" ".join(text.split())]
    assert shlex.split(block("out", "sh")) == ["pip", "install", "sb3-ext @ git+https://example.org/a b.git"]
    assert score_of_card("out")["env"].envs[0].spec.kwargs["note"] == text


def test_export_replaces_only_what_it_wrote(cli, model):
    line, theirs = "export c51 --env CartPole-v1 --episodes 1 -o", Path("project")
    theirs.mkdir()
    for name in ("model.zip", "results.json", "config.json", "README.md"):
        (theirs / name).write_text("{}")
    assert "other files" in cli(f"{line} project", status=1)
    assert {path.read_text() for path in theirs.iterdir()} == {"{}"}

    cli(f"{line} out")
    for name in ("README.md", "vec_normalize.json", "config.json"):
        Path("out", name).write_text("mine")
        assert name in cli(f"{line} out", status=1) and Path("out", name).read_text() == "mine"
        Path("out", name).unlink()
    Path("out/notes.txt").write_text("mine")
    cli(f"{line} out")
    assert Path("out/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("line", "name"),
    [("export c51 --onnx", "policy.onnx"), ("record --expert c51 --env CartPole-v1 -n 1", "demos.npz")],
)
def test_a_file_is_replaced_only_by_the_command_that_wrote_it(cli, model, line, name):
    pytest.importorskip("onnxscript")
    Path(name).write_text("mine")
    assert "would be lost" in cli(f"{line} -o {name}", status=1) and Path(name).read_text() == "mine"
    Path(name).unlink()
    cli(f"{line} -o {name}"), cli(f"{line} -o {name}")
    assert not any(text.encode() in Path(name).read_bytes() for text in (os.getcwd(), sys.prefix, sb3_ext.__path__[0]))


def exported(folder):
    with zipfile.ZipFile(Path(folder, "model.zip")) as file:
        return b"".join([*map(file.read, file.namelist()), *map(Path.read_bytes, Path(folder).iterdir())])


@pytest.mark.parametrize("cls", [sb3_ext.DQN, sb3.DQN])
def test_an_export_holds_only_the_text_that_is_named_and_nothing_of_the_machine(cli, tmp_path, monkeypatch, cls):
    def make(n_token, db, sensors, level, salt, **unused):
        assert (n_token, db, level, salt) == (4821, {"at": ["hunter2", 80]}, {"name": "easy"}, b"pepper")
        assert sensors == f"{tmp_path}/a.csv"
        return gym.make("CartPole-v1")

    monkeypatch.setitem(gym.registry, "Plant-v0", gym.envs.registration.EnvSpec("Plant-v0", make))
    model = cls("MlpPolicy", "CartPole-v1", tensorboard_log=str(tmp_path), **SMALL)
    vars(model).update(word="hunter2", notes={1: (tmp_path,)}, version="second", pin=7)
    model.ep_info_buffer = deque([{"r": 1.0, "l": 1, "operator": "hunter2"}], maxlen=100)
    if cls is sb3.DQN:  # It would pickle this.
        del model.notes
    model.save("own")
    kwargs = ["n_token:4821", "db:{'at': ['hunter2', 80]}", f"sensors:'{tmp_path}/a.csv'", "level:{'name': 'easy'}"]
    line = "export own --env Plant-v0 --episodes 1 -o out --install-from https://me:hunter2@example.org/a.git@v1"
    line += " --publish level" if cls is sb3.DQN else " --publish level version"

    printed = cli(line, "--env-kwargs", *kwargs, "salt:b'pepper'")

    assert "ENV_AT, ENV_SENSORS, ENV_SALT" in printed and "--publish, out of: at sensors salt" in printed
    assert "ENV_AT" not in os.environ and "git+https://example.org/a.git@v1" in block("out", "sh")
    for text in ("hunter2", "pepper", str(tmp_path), platform.release(), f"/{getpass.getuser()}/"):
        assert text.encode() not in exported("out")
    for name, value in {"AT": "hunter2", "SENSORS": f"{tmp_path}/a.csv", "SALT": "pepper"}.items():
        monkeypatch.setenv(f"ENV_{name}", value)
    loaded = score_of_card("out")["model"]
    assert cls is sb3.DQN or (loaded.version, loaded.pin) == ("second", 7)


def test_a_pickled_attribute_is_published_only_if_it_holds_no_text_or_is_named(cli, model):
    model.numbers = SimpleNamespace(rate=np.ones(2), share=Fraction(1, 3))
    model.client = SimpleNamespace(login=["hunter2"])
    model.connect = lambda: "hunter2"
    model.title = SimpleNamespace(text="second")
    model.save("own")
    printed = cli("export own --env CartPole-v1 --episodes 1 -o out --allow-pickle --publish title")
    loaded = sb3_ext.load("out/model.zip", allow_pickle=True)
    assert vars(loaded).keys() & {"numbers", "client", "connect", "title"} == {"numbers", "title"}
    assert "out of: client connect\n" in printed


def test_a_wrappers_text_is_withheld_and_an_extractors_stops_the_export_until_it_is_named(cli):
    pytest.importorskip("rl_zoo3")
    Path("cli_secret.py").write_text(
        "import gymnasium as gym\nfrom stable_baselines3.common.torch_layers import FlattenExtractor\n"
        "class Logs(gym.Wrapper):\n    def __init__(self, env, to, side): super().__init__(env)\n"
        "class Reads(FlattenExtractor):\n    def __init__(self, space, source, d_token): super().__init__(space)\n"
    )
    Path("a.yml").write_text(
        "default: {policy: MlpPolicy, n_timesteps: 4, env_wrapper: [cli_secret.Logs: {to: hunter2, side: left}]}"
    )
    cli("train --algo c51 -conf a.yml")
    cli("export logs/c51/CartPole-v1_1 --episodes 1 -o out --gym-packages cli_secret --publish side")
    assert b"hunter2" not in exported("out")
    assert "{'side': 'left', 'to': os.environ['ENV_TO']}" in block("out", "python")

    extractor = {"features_extractor_class": sys.modules["cli_secret"].Reads}
    extractor["features_extractor_kwargs"] = {"source": "hunter2", "d_token": 32}
    sb3_ext.DQN("MlpPolicy", "CartPole-v1", buffer_size=10, policy_kwargs=extractor).save("own")
    line = "export own --env CartPole-v1 --episodes 1 -o other --gym-packages cli_secret"
    error = cli(line, status=1)
    assert "pass --publish source." in error and "hunter2" not in error and not Path("other").exists()
    cli(f"{line} --publish source")
    assert sb3_ext.load("other/model.zip").policy_kwargs["features_extractor_kwargs"]["source"] == "hunter2"
    del sys.modules["cli_secret"]


@pytest.mark.parametrize("algorithm", [*DISCRETE, *CONTINUOUS, sb3_ext.A2C])
def test_the_words_of_the_algorithms_themselves_need_no_naming(algorithm):
    env = Noise(action_space=action_space_for(algorithm))
    model = algorithm("MlpPolicy", env) if algorithm is sb3_ext.A2C else algorithm.auto(env, buffer_size=20)
    assert privacy.attributes_to_leave_out(model.learn(5), privacy.Permission([])) == set()


def test_nor_do_those_of_hindsight_replay_and_action_noise():
    options = {"replay_buffer_class": sb3.HerReplayBuffer, "replay_buffer_kwargs": {"goal_selection_strategy": "final"}}
    options["action_noise"] = OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2))
    model = sb3_ext.TD3("MultiInputPolicy", BitFlippingEnv(2, continuous=True), **options, **SMALL)
    assert privacy.attributes_to_leave_out(model.learn(5), privacy.Permission([])) == set()


def test_the_card_imports_the_models_own_classes(cli):
    Path("cli_layers.py").write_text("import torch\nclass Own(torch.nn.ReLU): pass")
    import cli_layers

    class Local(th.nn.ReLU):
        pass

    for name, cls in {"own": cli_layers.Own, "local": Local}.items():
        sb3_ext.DQN("MlpPolicy", "CartPole-v1", buffer_size=10, policy_kwargs={"activation_fn": cls}).save(name)
    cli("export own --env CartPole-v1 --episodes 1 -o out")
    assert "import cli_layers" in block("out", "python") and "Needs pickle:  no" in cli("info own")
    assert "could not import the model's class `Local`" in cli("export local --env CartPole-v1 -o other", status=1)
    del sys.modules["cli_layers"]


def test_export_imports_nothing_from_the_current_folder(cli):
    pytest.importorskip("rl_zoo3")
    cli("train --algo c51 -n 4 --eval-freq -1")
    for name in ("numpy", "yaml", "custom_envs", "minigrid", "rl_zoo3", "optuna"):
        Path(f"{name}.py").write_text("open('mark', 'w')")
    command = [sys.executable, "-m", "sb3_ext", "export", "logs/c51/CartPole-v1_1", "--episodes", "1", "-o", "out"]
    subprocess.run(command, check=True, env={**os.environ, "PYTHONPATH": str(Path(sb3_ext.__file__).parents[1])})
    assert not Path("mark").exists()
