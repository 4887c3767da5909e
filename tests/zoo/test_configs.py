"""Config files as people write them."""

import sys
import time
from pathlib import Path

import pytest
import torch as th
from stable_baselines3.common.utils import FloatSchedule

import sb3_ext
from sb3_ext.registry import setting_names
from sb3_ext.zoo import ZOO_IDS, register
from tests.helpers import CONTINUOUS_IDS


@pytest.mark.slow
def test_quoted_values_and_class_names_in_a_yaml_mapping(train):
    entry = (
        "policy_kwargs: {net_arch: ['8'], activation_fn: nn.ELU, optimizer_class: th.optim.AdamW,"
        " optimizer_kwargs: {eps: '1e-5', amsgrad: 'false', foreach: None}}\n"
        "normalize: {norm_reward: 'False', clip_obs: '2.5'}"
    )
    model = sb3_ext.load(train(entry=entry) / "CartPole-v1.zip", env="CartPole-v1")
    assert model.policy_kwargs["net_arch"] == [8] and model.policy_kwargs["activation_fn"] is th.nn.ELU
    assert type(model.policy.optimizer) is th.optim.AdamW
    assert [model.policy.optimizer.defaults[name] for name in ("eps", "amsgrad", "foreach")] == [1e-5, False, None]
    saved = model._saved_entries()["_normalization"]
    assert (saved["norm_reward"], saved["clip_obs"]) == (False, 2.5)


def test_for_an_environment_a_quoted_number_stays_text_and_a_quoted_boolean_is_refused(train):
    with pytest.warns(UserWarning, match="`sutton_barto_reward` in `env_kwargs` is the text '1'"):
        run = train(flags="-n 2", entry="env_kwargs: {sutton_barto_reward: '1'}")
    assert "'1'" in (run / "CartPole-v1/config.yml").read_text()
    assert "Write false, without quotes" in train(entry="env_kwargs: {sutton_barto_reward: 'false'}", fails=True)


def repeated(first, template, times):
    lines = [f"a{n + 1}: &a{n + 1} {template.replace('@', f'*a{n}')}" for n in range(times)]
    return "\n".join([f"a0: &a0 {first}", *lines, f"default: {{gamma: *a{times}}}"])


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        pytest.param(repeated("[]", "[@, @, @, @]", 9), "200,000", id="aliases"),
        pytest.param(repeated("{x: 1}", "{<<: [@, @, @, @]}", 9), "200,000", id="merges"),
        pytest.param(repeated("x" * 9000, "[@, @, @, @]", 3), "200,000", id="long text"),
        pytest.param("#" * 200_001, "200,000", id="long file"),
        pytest.param("default: " + "[" * 900 + "]" * 900, "32 levels", id="brackets"),
        pytest.param(repeated("1", "[@]", 900), "32 levels", id="chain"),
        pytest.param("default: &a {gamma: *a}", "32 levels", id="cycle"),
    ],
)
def test_yaml_beyond_the_limits_is_refused_quickly(cli, tmp_path, text, limit):
    cli("train --algo c51 -conf missing.yml", fails=True)  # Leaves the imports out of the time.
    (tmp_path / "big.yml").write_text(text)
    start = time.process_time()
    assert limit in cli("train --algo c51 -conf big.yml", fails=True)
    assert time.process_time() - start < 3


def test_entries_can_share_settings_through_anchors(cli, tmp_path):
    text = "default: &base {policy: MlpPolicy, n_timesteps: 4, gamma: 0.5}\nCartPole-v1: {<<: *base, n_atoms: 7}"
    (tmp_path / "shared.yml").write_text(text)
    cli("train --algo c51 -conf shared.yml")
    model = sb3_ext.load("logs/c51/CartPole-v1_1/CartPole-v1.zip")
    assert (model.gamma, model.n_atoms) == (0.5, 7)


def test_a_run_from_a_python_config_with_its_own_function_can_be_played(cli, tmp_path):
    entry = "policy='MlpPolicy', n_timesteps=4, learning_rate=lambda left: left / 1000"
    (tmp_path / "own.py").write_text(f"hyperparams = {{'default': dict({entry})}}")
    cli("train --algo c51 -conf own.py")
    cli("enjoy --algo c51 --no-render -n 1")
    cli("export logs/c51/CartPole-v1_1 --episodes 1 -o out")


def test_a_wrapper_that_the_run_cannot_name_is_reported_at_once(cli, tmp_path):
    entry = "policy='MlpPolicy', n_timesteps=4, env_wrapper=Own"
    source = f"import gymnasium\nclass Own(gymnasium.Wrapper): pass\nhyperparams = {{'default': dict({entry})}}"
    (tmp_path / "own.py").write_text(source)
    with pytest.warns(UserWarning, match="`env_wrapper`.*--gym-packages own"):
        cli("train --algo c51 -conf own.py")
    lines = ("enjoy --algo c51 --no-render -n 1", "export logs/c51/CartPole-v1_1 --episodes 1 -o out")
    for line in lines:
        assert "--gym-packages own" in cli(line, fails=True)
    for line in lines:
        cli(f"{line} --gym-packages own")
    del sys.modules["own"]


@pytest.mark.parametrize("algo", [algo for algo, name in ZOO_IDS.items() if hasattr(getattr(sb3_ext, name), "auto")])
def test_a_default_entry_is_auto(cli, algo):
    env = "Thermostat-v0" if algo in CONTINUOUS_IDS else "Stock-v0"
    cli(f"train --algo {algo} --env {env} --gym-packages benchmarks.tasks -n 4 --eval-freq -1 --seed 0 --verbose 0")
    model = sb3_ext.load(f"logs/{algo}/{env}_1/{env}.zip")
    auto = type(model).auto(env, seed=0)
    for name in setting_names(type(model)):
        own, expected = vars(model).get(name), vars(auto).get(name)
        if isinstance(expected, FloatSchedule):  # It has no `==`.
            own, expected = repr(own), repr(expected)
        assert own == expected, name


@pytest.mark.parametrize(
    "given, support", [("v_min:0", (0, 100)), ("normalize:true", (-100, 100)), ("auto_scale:False", (-100, 100))]
)
def test_scaling_by_hand_turns_a_default_entrys_off_and_a_loaded_model_keeps_its_own(cli, given, support):
    command = "train --algo c51 --env Stock-v0 --gym-packages benchmarks.tasks -n 4 --eval-freq -1"
    cli(f"{command} --hyperparams n_atoms:7 {given}")
    cli(f"{command} -i logs/c51/Stock-v0_1/Stock-v0.zip" + " --hyperparams normalize:true" * ("normalize" in given))
    for run in (1, 2):
        model = sb3_ext.C51.load(f"logs/c51/Stock-v0_{run}/Stock-v0.zip")
        assert (model.auto_scale, model.n_atoms, (model.v_min, model.v_max)) == (False, 7, support)
    assert "`auto_scale=True`" in cli(f"{command} --hyperparams auto_scale:true v_min:0", fails=True)


@pytest.mark.slow
def test_every_entry_of_the_zoos_own_ppo_config_is_valid_for_ours_and_one_trains(cli):
    import rl_zoo3
    import yaml

    from sb3_ext.zoo import settings

    config = Path(rl_zoo3.__file__).parent / "hyperparams" / "ppo.yml"
    register()
    for name, entry in yaml.safe_load(config.read_text()).items():
        if "minigrid" not in str(entry).lower():  # Its wrappers need another package.
            tidied = settings.tidied(settings.entry_for(str(config), name, False), sb3_ext.PPO)
            assert settings.as_arguments(tidied)["n_timesteps"] > 0
    cli(f"train --algo ext_ppo --env CartPole-v1 -conf {config} -n 256 --eval-freq -1")
    model = sb3_ext.load("logs/ext_ppo/CartPole-v1_1/CartPole-v1.zip")
    assert (model.n_envs, model.n_steps, model.clip_range(0.5), model._n_updates) == (8, 32, pytest.approx(0.1), 20)
