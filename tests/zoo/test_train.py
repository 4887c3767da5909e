"""Training and playing through the real rl_zoo3."""

import argparse
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.monitor import load_results

import sb3_ext
from sb3_ext import schedules, zoo
from sb3_ext.policies import GridCNN

LOCAL_IDS = [algo for algo in zoo.ZOO_IDS if algo != "a3c"]


def model_in(run, **options):
    return sb3_ext.load(next(run.glob("*-v?.zip")), **options)


def same_weights(first, second):
    return all(map(th.equal, first.policy.state_dict().values(), second.policy.state_dict().values()))


@pytest.fixture
def trained(cli, monkeypatch):
    """The models that runs ended with."""
    from sb3_ext.zoo.manager import Manager

    models, save = [], Manager.save_trained_model
    monkeypatch.setattr(Manager, "save_trained_model", lambda self, model: models.append(model) or save(self, model))
    return models


@pytest.mark.slow
@pytest.mark.parametrize("algo", LOCAL_IDS)
def test_train_then_enjoy(cli, train, algo, trained):
    run = train(algo)
    assert trained[0].active_backend == "fused"
    model = model_in(run)
    assert type(model) is getattr(sb3_ext, zoo.ZOO_IDS[algo])
    assert model.num_timesteps >= 60 and model._n_updates > 0
    assert "Mean reward" in cli(f"enjoy --algo {algo} --env {run.name[:-2]} --no-render -n 200")


AS_GRID = """'env_wrapper:[{"gymnasium.wrappers.ReshapeObservation": {"shape": (1, 2, 2)}}]'"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "flags", "device"),
    [
        ("c51", "", "cpu"),
        ("naf", "", "cpu"),
        ("c51", "-i logs/c51/CartPole-v1_1/CartPole-v1.zip", "cpu"),
        ("c51", "--device cuda", "cuda"),
        ("c51", "--hyperparams backend:torch", "auto"),
        ("c51", "--hyperparams 'policy_kwargs:dict(activation_fn=nn.ELU)'", "cpu"),
        ("iqn", "", "cpu"),
        ("ext_a2c", "", "cpu"),
        ("c51", f"--hyperparams 'policy_kwargs:dict(features_extractor_class=ImpalaCNN)' {AS_GRID}", "auto"),
    ],
)
def test_beside_a_gpu_the_cpu_is_picked_for_fused_networks_without_convolutions(
    train, monkeypatch, algo, flags, device
):
    """The GPU is a stand-in: the manager is told of one, and the device that it then asks for is recorded."""
    from sb3_ext.zoo import manager

    train(algo, "-n 2")
    asked, create = [], manager.Manager.preprocess_action_noise

    def record(self, *args):
        hyperparams = create(self, *args)
        asked.append(self.device)
        self.device = "cpu"
        return hyperparams

    monkeypatch.setattr(manager, "get_device", lambda: th.device("cuda"))
    monkeypatch.setattr(manager.Manager, "preprocess_action_noise", record)
    train(algo, f"-n 2 --device auto {flags}")
    assert asked == [device]


def test_a_log_folder_is_not_read_as_a_pattern(cli, train, tmp_path):
    for _ in range(2):
        train(flags="-f 'logs[1]' -n 4 --save-freq 2")
    assert {path.name for path in (tmp_path / "logs[1]/c51").iterdir()} == {"CartPole-v1_1", "CartPole-v1_2"}
    assert "v1_2/rl_model_4" in cli("enjoy --algo c51 -f 'logs[1]' --load-last-checkpoint --no-render -n 1")


@pytest.mark.slow
def test_a3c_workers_get_the_environment_its_arguments_and_its_wrappers(cli, train):
    pytest.importorskip("ray")
    entry = "n_workers: 1\nenv_wrapper: sb3_contrib.common.wrappers.TimeFeatureWrapper\nframe_stack: 2"
    run = train("a3c", "--env-kwargs max_episode_steps:5", entry)
    assert model_in(run).observation_space.shape == (10,)
    assert set(load_results(run)["l"]) == {5}
    assert "Mean episode length: 5.00" in cli("enjoy --algo a3c --no-render -n 20")


@pytest.mark.slow
@pytest.mark.parametrize("algo", zoo.ZOO_IDS)
def test_the_shipped_config_is_found_and_every_entry_is_valid(cli, algo):
    import yaml
    from rl_zoo3.exp_manager import ExperimentManager

    from sb3_ext.zoo import settings

    zoo.register()
    config = ExperimentManager(argparse.Namespace(), algo, "CartPole-v1", "logs").config
    assert Path(config).name == f"{algo}.yml"
    names = yaml.safe_load(Path(config).read_text())
    assert "default" in names
    for name in names:
        entry = settings.tidied(settings.entry_for(config, name, False), getattr(sb3_ext, zoo.ZOO_IDS[algo]))
        assert settings.as_arguments(entry)["n_timesteps"] > 0


def test_stock_ids_keep_their_class_config_and_manager(cli):
    import stable_baselines3 as sb3
    from rl_zoo3 import ALGOS
    from rl_zoo3.exp_manager import ExperimentManager

    out = cli("train --algo dqn --env CartPole-v1 -n 10 --hyperparams train_freq:1 buffer_size:10")
    assert str(Path("rl_zoo3", "hyperparams", "dqn.yml")) in out
    assert ALGOS["dqn"] is sb3.DQN
    assert type(ExperimentManager(argparse.Namespace(), "dqn", "CartPole-v1", "logs")) is ExperimentManager
    assert sb3.DQN.load("logs/dqn/CartPole-v1_1/CartPole-v1.zip").num_timesteps == 10


def test_register_serves_a_users_own_script_and_subclass(cli, monkeypatch):
    from rl_zoo3.exp_manager import ExperimentManager
    from rl_zoo3.train import train

    class Mine(ExperimentManager):
        pass

    zoo.register()
    zoo.register()
    manager = Mine(argparse.Namespace(), algo="naf", env_id="Pendulum-v1", log_folder="logs")
    assert isinstance(manager, Mine) and Path(manager.config).is_file()
    monkeypatch.setattr(sys, "argv", ["train.py", "--algo", "c51", "-n", "4", "-params", "train_freq:1", "n_envs:1"])
    train()
    assert model_in(Path("logs/c51/CartPole-v1_1")).num_timesteps == 4


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1e-3", 1e-3),
        ("'1e-3'", 1e-3),
        ("lin_0.01", schedules.linear(0.01)),
        ("sigmoid(start=0.01, end=0.001)", schedules.sigmoid(0.01, 0.001)),
    ],
)
def test_learning_rate_spellings(train, text, expected):
    assert model_in(train(flags="-n 2", entry=f"learning_rate: {text}")).learning_rate == expected


def test_hyperparams_mean_what_they_would_in_yaml(train):
    given = "dueling:max double_q:true gamma:1-0.25 priority_beta:lin_0.5 'policy_kwargs:dict(activation_fn=nn.ELU)'"
    model = model_in(train(flags=f"-n 2e0 --hyperparams {given}"))
    assert (model.dueling, model.double_q, model.gamma) == ("max", True, 0.75)
    assert model.priority_beta == schedules.linear(0.5)
    assert model.policy_kwargs["activation_fn"] is th.nn.ELU


def test_a_list_that_is_given_twice_adds_up(train):
    model = model_in(train(flags="-n 2 --hyperparams gamma:0.5 n_atoms:5 -params n_atoms:7"))
    assert (model.gamma, model.n_atoms) == (0.5, 7)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--norm-reward", "does nothing"),
        ("--deterministic --stochastic", "cannot go with"),
        ("--load-best --load-checkpoint 2", "cannot go with"),
        ("--load-checkpoint 2 --load-last-checkpoint", "cannot go with"),
        ("--reward-log logs/c51/CartPole-v1_1", "would be lost"),
    ],
)
def test_enjoy_refuses_what_it_would_ignore_or_overwrite(cli, train, flags, message):
    train(flags="-n 2 --save-freq 2")
    assert message in cli(f"enjoy --algo c51 --no-render -n 1 {flags}", fails=True)


def test_our_names_are_in_scope_for_evaluated_text(cli):
    from sb3_ext.zoo import settings

    zoo.register()
    entry = settings.as_arguments({"policy_kwargs": "dict(a=GridCNN, b=linear(1), c=sb3_ext.policies.A3CCNN)"})
    assert entry["policy_kwargs"] == {"a": GridCNN, "b": schedules.linear(1), "c": sb3_ext.policies.A3CCNN}


def test_yaml_as_people_type_it_gives_the_same_run(cli, tmp_path):
    template = (
        "CartPole-v1:\n  policy: MlpPolicy\n  n_timesteps: {}\n  n_envs: {}\n  double_q: {}\n  normalize: {}\n"
        "  learning_starts: 20\n  backend: torch\n  policy_kwargs: {{net_arch: [8], optimizer_kwargs: {{eps: {}}}}}\n"
    )
    (tmp_path / "clean.yml").write_text(template.format(50, 2, "true", "false", "0.001"))
    typed = "# Café\n" + template.format("5e1", "2e0", "True", "'False'", "1e-3")
    (tmp_path / "typed.yml").write_text(typed, encoding="utf-8-sig", newline="\r\n")
    for name in ("clean", "typed"):
        cli(f"train --algo c51 -conf {name}.yml --seed 1 -f {name}")
    clean, typed = (model_in(tmp_path / name / "c51/CartPole-v1_1") for name in ("clean", "typed"))
    assert typed._n_updates > 0 and same_weights(clean, typed)


def test_a_python_config_is_left_as_it_was(cli, tmp_path):
    entry = {"policy": "MlpPolicy", "n_timesteps": 2, "n_envs": 1, "normalize": {"clip_obs": 3}, "gamma": 0.9}
    (tmp_path / "my_zoo_config.py").write_text(f"hyperparams = {{'default': {entry}}}")
    cli("train --algo c51 -conf my_zoo_config")
    assert sys.modules["my_zoo_config"].hyperparams == {"default": entry}
    cli("train --algo c51 -conf my_zoo_config.py")
    assert model_in(tmp_path / "logs/c51/CartPole-v1_2", env="CartPole-v1").get_env().clip_obs == 3


@pytest.mark.parametrize(
    ("kind", "param_noise", "action_noise"),
    [
        ("adaptive-param", True, "NoneType"),
        ("adaptive-param-normal", True, "NormalActionNoise"),
        ("ornstein-uhlenbeck", False, "OrnsteinUhlenbeckActionNoise"),
    ],
)
def test_noise_types(train, kind, param_noise, action_noise):
    model = model_in(train("ext_ddpg", "-n 2", f"noise_type: {kind}\nnoise_std: 3e-1"))
    assert (model.param_noise, type(model.action_noise).__name__) == (param_noise, action_noise)
    assert model.param_noise_distance == (0.3 if param_noise else None)


@pytest.mark.slow
def test_dotted_names(train, tmp_path):
    (tmp_path / "my_zoo_parts.py").write_text(
        "import numpy as np\nfrom sb3_ext.exploration import Explorer\n"
        "def right(observations): return np.ones(len(observations), int)\n"
        "def metric(*arrays): metric.calls = 1; return 0.1\n"
        "class Rule(Explorer): pass\n"
    )
    run = train(flags="--save-replay-buffer", entry="expert: my_zoo_parts.right\nexpert_prob: 1")
    model = model_in(run)
    model.load_replay_buffer(run / "replay_buffer.pkl")
    assert model.replay_buffer.actions[:60].all()
    assert model_in(train(entry=f"expert: {run / 'CartPole-v1.zip'}"))._trainer.imitation.had_expert
    assert type(model_in(train(entry="explorer: my_zoo_parts.Rule")).explorer).__name__ == "Rule"
    train(flags="-n 200 --hyperparams param_noise:True param_noise_metric:my_zoo_parts.metric train_freq:50")
    assert sys.modules["my_zoo_parts"].metric.calls


def test_a_configs_env_kwargs_reach_the_evaluation(train):
    run = train(flags="--eval-freq 30 --eval-episodes 1", entry="env_kwargs: {max_episode_steps: 3}")
    assert np.load(run / "evaluations.npz")["ep_lengths"].tolist() == [[3], [3]]


@pytest.mark.parametrize("algo", ["ext_dqn", "naf"])
def test_frame_skip_repeats_each_action_and_sums_its_rewards(train, algo):
    run = train(algo, "--save-replay-buffer", "env_wrapper:\n  - rl_zoo3.wrappers.FrameSkip: {skip: 3}")
    model = model_in(run)
    model.load_replay_buffer(run / "replay_buffer.pkl")
    buffer, env = model.replay_buffer, gym.make(run.name[:-2])
    env.reset(seed=1)
    action = model._trainer.behaviour.actions.to_env(buffer.actions[0] if algo == "naf" else buffer.actions[0].ravel())[
        0
    ]
    steps = [env.step(action) for _ in range(3)]
    assert buffer.rewards[0, 0] == pytest.approx(sum(step[1] for step in steps))
    np.testing.assert_allclose(buffer.observations[1, 0], steps[-1][0], atol=1e-6)
    assert model._n_updates > 0


@pytest.mark.parametrize(
    ("flags", "entry", "message"),
    [
        ("--algo rainbw", "", "Did you mean `rainbow`"),
        ("--env CartPol-v1", "", "Did you mean `CartPole-v1`"),
        ("--save-frq 5", "", "Did you mean `--save-freq`"),
        ("--hyperparams duelling:avg", "", "Did you mean `dueling`"),
        ("--hyperparams gamma=0.9", "", "NAME:VALUE"),
        ("-conf missing.yml", "", "missing.yml"),
        ("--trial-id 0", "", "--storage"),
        ("", "normalise: true", "Did you mean `normalize`"),
        ("", "policy: MLPPolicy", "Did you mean `MlpPolicy`"),
        ("", "policy:", "lacks `policy`"),
        ("", "learning_rate: cos_0.1", "not a schedule"),
        ("", "n_timesteps: 100,000", "`n_timesteps` must be a whole number"),
        ("", "seed: 3", "pass --seed"),
        ("", "policy_kwargs: dict(features_extractor_class=ImpalaCnn)", "Did you mean `ImpalaCNN`"),
        ("", "noise_type: adaptive_param", "Did you mean `adaptive-param`"),
        ("", "noise_type: normal", "`noise_std`"),
        ("", "expert: no_such_module.rule", "cannot be imported"),
        ("", "v_min: 5\nv_max: 1", "v_min"),
        ("", "gamma: [", "not valid YAML"),
        ("", "double_q: !!bool maybe", "not valid YAML"),
        ("", "env_wrapper: rl_zoo3.wrappers.FrameSkp", "Did you mean `FrameSkip`"),
        ("", "env_wrapper: FrameSkip", "module.name"),
        ("", "callback: [stable_baselines3.common.callbacks.EvalCalback: {}]", "Did you mean `EvalCallback`"),
        ("", "policy_kwargs: dict(activation_fn=nn.Tahn)", "Did you mean `Tanh`"),
        ("", "normalize: {norm_ob: true}", "Did you mean `norm_obs`"),
        ("", "normalize: [norm_obs]", "`normalize` must be"),
        ("-conf ./tiny", "", ".yml"),
        ("--device gpu", "", "--device"),
        ("--algo a3c --optimize --n-jobs 2", "", "--n-jobs"),
        ("--n-eval-envs 0", "", "at least 1"),
        ("--optimize --n-evaluations 0", "", "at least 1"),
        ("--optimize --storage study.db --study-name s", "", "sqlite:///"),
        ("--env-kwargs g=1", "", "NAME:VALUE"),
        ("--env-kwargs render_mode:rgb_array", "", "quotes"),
        ("--hyperparams gamma:1/0", "", "`gamma`"),
        ("--storage s.log --study-name s", "", "--optimize to search, or --trial-id"),
        ("--study-name s", "", "--optimize to search, or --trial-id"),
        ("--algo dqn --storage s.log --study-name s", "", "--optimize to search, or --trial-id"),
        ("--algo dqn --trial-id 1", "", "--storage"),
        ("--algo dqn --storage s.log --study-name s --trial-id 0", "", "ignores"),
        ("--n-trials 3", "", "without --optimize"),
        ("--sampler random", "", "without --optimize"),
        ("--optimize --n-trials 1 --save-freq 5", "", "--save-freq cannot go with --optimize"),
        ("--optimize --n-trials 1 --eval-freq 5", "", "--n-evaluations"),
        ("--wandb-entity me", "", "without --track"),
        ("--algo ext_a2c --save-replay-buffer", "", "no replay buffer"),
        ("-i model.zip --hyperparams policy_kwargs:{}", "", "keeps its own `policy_kwargs`"),
        ("-n 0", "", "`n_timesteps`"),
        ("-n -5", "", "-n must be"),
        ("", "noise_std: 0.1", "without `noise_type`"),
        ("--resume ''", "", "not the folder of a zoo run"),
    ],
)
def test_mistakes_get_a_short_error_and_leave_no_run(train, tmp_path, flags, entry, message):
    error = train(flags=flags, entry=entry, fails=True)
    assert message in error and len(error) < 500
    assert not list(tmp_path.glob("logs/*/*"))


@pytest.mark.slow
def test_a_model_with_memory_is_evaluated_and_enjoyed(cli, train):
    run = train("ext_dqn", "--eval-freq 50 --eval-episodes 1", "memory: true")
    assert model_in(run).memory is True and (run / "best_model.zip").exists()
    assert "Mean reward" in cli("enjoy --algo ext_dqn --env CartPole-v1 --no-render -n 200")
