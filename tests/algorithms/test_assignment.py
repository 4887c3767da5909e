"""Assigning a setting to a built model has the effect of giving it to the constructor, or raises with its name."""

import io
from functools import cache

import numpy as np
import pytest
import torch as th
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import A2C, A3C, C51, D4PG, DQN, IQN, NAF, PPO, QRDQN, SAC, TD3, TQC, Rainbow, load
from sb3_ext.experts import record
from sb3_ext.exploration import Explorer
from sb3_ext.registry import option_names, setting_names
from sb3_ext.settings import DECLARED
from tests.helpers import CONTINUOUS, DISCRETE, Counter, Each, Noise, action_space_for, box, logged, small, weights

pytestmark = pytest.mark.slow


class Wild(Explorer):
    def act(self, step):
        return step.random_actions()


def make_env(algorithm):
    """Wide observations, on which even an untrained network chooses different actions."""
    return Noise(box(3, -30, 30), action_space_for(algorithm))


def rule_for(algorithm):
    return (lambda o: o[:, :2] / 30) if algorithm in CONTINUOUS else (lambda o: o[:, 0] > 0)


def recorded_for(algorithm):
    return record(rule_for(algorithm), make_env(algorithm), 2, seed=0)


# Another value for every setting, and what else must be on for it to matter.
VALUES = {
    **dict.fromkeys(["learning_rate", "critic_learning_rate", "huber_delta", "max_grad_norm", "kappa"], 0.02),
    **dict.fromkeys(["gamma", "tau", "gae_lambda", "ent_coef", "vf_coef", "cvar_alpha", "action_noise_std"], 0.3),
    **dict.fromkeys(["exploration_fraction", "exploration_final_eps", "exploration_eps", "rms_prop_eps"], 0.9),
    **dict.fromkeys(["priority_alpha", "priority_beta", "priority_eps", "exploration_eps_jitter", "demo_ratio"], 0.9),
    **dict.fromkeys(["param_noise_distance", "param_noise_initial_std"], 0.6),
    **dict.fromkeys(["expert_prob", "expert_target_prob", "bc_weight", "expert_margin"], 1.0),
    **dict.fromkeys(["n_steps", "batch_size", "train_freq", "gradient_steps", "target_update_interval", "seed"], 2),
    **dict.fromkeys(["n_atoms", "n_quantiles", "pretrain_steps", "sde_sample_freq", "n_workers", "noise_repeat"], 3),
    "warm_up_repeat": 3,
    **dict.fromkeys(["top_quantiles_to_drop_per_net", "target_entropy", "recency"], 3),
    **dict.fromkeys(["batch_norm", "use_sde_at_warmup", "memory"], True),
    **dict.fromkeys(["buffer_size", "learning_starts", "actor_learning_starts"], 20),
    **dict.fromkeys(["prioritized", "param_noise", "double_q", "noisy", "munchausen", "use_masking", "q_filter"], True),
    "center_returns": False,
    **dict.fromkeys(["auto_scale", "layer_norm", "optimize_memory_usage", "normalize_advantage", "use_sde"], True),
    **{name: {"x": 1} for name in ("replay_buffer_kwargs", "rollout_buffer_kwargs", "policy_kwargs", "ray_options")},
    **dict.fromkeys(["saturation_penalty", "target_policy_noise", "target_noise_clip"], 0.05),
    **dict.fromkeys(["clip_range", "clip_range_vf", "target_kl"], 1e-4),
    "action_noise": NormalActionNoise(np.zeros(2), np.ones(2)),
    "backend": "torch",
    "conservatism": 5,
    "covariance": "diag",
    "demonstrations": recorded_for,
    "device": "meta",
    "dueling": "max",
    "expert": rule_for,
    "exploration_initial_eps": 0.0,
    "explorer": Wild,
    "input_penalty": 0.5,
    "make_env": Noise,
    "n_epochs": 2,
    "param_noise_factor": 30.0,
    "param_noise_metric": lambda *_: 1e9,
    "policy_delay": 3,
    "replay_buffer_class": buffers.ReplayBuffer,
    "rollout_buffer_class": buffers.DictRolloutBuffer,
    "stats_window_size": 1,
    "target_actor": False,
    "tensorboard_log": "board",
    "twin_objective": "mean",
    "use_rms_prop": False,
    "v_max": 7,
    "v_min": -7,
    "verbose": 1,
}
CONTEXT = {
    "priority_": lambda _: {"prioritized": True},
    "param_noise_": lambda algorithm: {"param_noise": True, "learning_starts": 0},
    **dict.fromkeys(["expert_", "bc_weight"], lambda algorithm: {"expert": rule_for(algorithm)}),
    "q_filter": lambda algorithm: {"expert": rule_for(algorithm), "bc_weight": 1},
    **dict.fromkeys(["demo_ratio", "pretrain_steps"], lambda algorithm: {"demonstrations": recorded_for(algorithm)}),
    "cvar_alpha": lambda algorithm: {"n_atoms": 11} if algorithm in CONTINUOUS and algorithm is not TQC else {},
    "huber_delta": lambda algorithm: {"n_atoms": None} if algorithm is D4PG else {},
    "exploration_eps_jitter": lambda _: {"exploration_eps": 0.5},
    "exploration_initial_eps": lambda _: {"learning_starts": 0},
    "sde_sample_freq": lambda algorithm: {"use_sde": True} | ({} if algorithm is A2C else {"train_freq": 6}),
    "use_sde_at_warmup": lambda _: {"use_sde": True},
}
# These change no weight in a short `learn`, and are tested one by one: below, or in files of their own.
WITHOUT_WEIGHT = {"backend", "stats_window_size", "tensorboard_log", "verbose", "conservatism", "input_penalty"}
INERT = {(algorithm, "expert_margin") for algorithm in CONTINUOUS}


def test_every_argument_is_declared_and_tried_here():
    classes = (*DISCRETE, *CONTINUOUS, A2C, A3C, PPO)
    arguments = set().union(*map(option_names, classes)) - {"policy", "env", "_init_setup_model"}
    arguments -= {"observation_space", "action_space"}  # They stand in for `env`.
    assert arguments == DECLARED.keys() == VALUES.keys()


def build(algorithm, backend, **options):
    if algorithm is A2C:
        return A2C("MlpPolicy", Noise(action_space=box() if options.get("use_sde") else None), **{"seed": 0, **options})
    if algorithm is PPO:
        return PPO("MlpPolicy", Noise(), **{"seed": 0, "n_steps": 8, "batch_size": 4, "backend": backend, **options})
    backend = "auto" if backend == "fused" else backend  # To insist would cost a trial update for each model.
    plain = {"backend": backend, "layer_norm": False, "learning_rate": 0.01, "target_update_interval": 5}
    plain["policy_kwargs"] = {"net_arch": [8], "optimizer_kwargs": {"eps": 1e-4}}  # QRDQN's follows the batch size.
    plain["auto_scale"] = False
    if algorithm in DISCRETE:
        plain |= {"exploration_fraction": 0.5, "exploration_initial_eps": 1, "noisy": False}
    if algorithm is D4PG:
        plain |= {"target_actor": True, "twin_objective": "first"}
    if algorithm is TQC:
        plain |= {"twin_objective": "first"}
    if algorithm is Rainbow:
        plain |= {"double_q": False, "prioritized": False}
    return small(algorithm, make_env(algorithm), **{**plain, **options})


# Only a recording can go stale, so torch is tried for one class of each trainer.
CASES = [
    (algorithm, backend, name)
    for algorithm in (*DISCRETE, *CONTINUOUS, A2C)
    for backend in ["torch"] * (algorithm in (A2C, IQN, TD3, SAC)) + ["fused"] * (algorithm not in (A2C, IQN))
    for name in setting_names(algorithm)
    if name not in {*WITHOUT_WEIGHT, "seed"}
]
CASES += [(PPO, "fused", name) for name in ("batch_size", "n_epochs", "clip_range", "clip_range_vf", "target_kl")]


def context_for(algorithm, start):
    return {} if start is None else CONTEXT[start](algorithm)


def outcome(model, steps, backend):
    model.learn(steps, log_interval=None)
    assert isinstance(model, A2C) or model.active_backend == backend
    return weights(model).tolist(), model.logger.name_to_value


@cache
def untouched_outcome(algorithm, backend, start, steps, seed):
    return outcome(build(algorithm, backend, seed=seed, **context_for(algorithm, start)), steps, backend)


@pytest.mark.parametrize("algorithm, backend, name", CASES)
def test_it_takes_effect_or_raises(algorithm, backend, name):
    value = VALUES[name](algorithm) if name in ("expert", "demonstrations") else VALUES[name]
    start, steps = next(filter(name.startswith, CONTEXT), None), 70 if name == "param_noise_factor" else 24

    for seed in range(5):  # Some settings only matter where they change which action is best, so try until one does.
        options = {"seed": seed, **context_for(algorithm, start)}
        untouched = untouched_outcome(algorithm, backend, start, steps, seed)
        model = build(algorithm, backend, **options)
        model._trainer.rule()  # So that it exists before the assignment.
        try:
            setattr(model, name, value)
        except ValueError as error:
            assert f"Cannot assign `{name}`" in str(error)
            is_idle = (algorithm, name) == (TQC, "huber_delta")
            assert DECLARED[name].fixed_once or name in ("q_filter", "munchausen", "device") or is_idle
            assert outcome(model, steps, backend) == untouched
            return
        assigned = outcome(model, steps, backend)
        assert assigned == outcome(build(algorithm, backend, **options, **{name: value}), steps, backend)
        if assigned != untouched or (algorithm, name) in INERT:
            return
    pytest.fail("the value changes nothing, so this shows nothing")


def test_the_settings_that_change_no_weight(tmp_path, capsys):
    model = DQN("MlpPolicy", Noise()).learn(60)
    model.backend, model.stats_window_size, model.tensorboard_log, model.verbose = "torch", 2, str(tmp_path), 1
    model.learn(60, reset_num_timesteps=False)
    assert (model.active_backend, len(model.ep_info_buffer)) == ("torch", 2)
    assert "ep_rew_mean" in capsys.readouterr().out and list(tmp_path.iterdir())


REFUSED = {"dueling": "avg", "v_max": 1, "munchausen": True, "gamma": 2, "buffer_size": 9, "device": "meta"}
REFUSED |= {"expert": 3, "demonstrations": {"rewards": [1]}, "param_noise_distance": 0.1, "policy_delay": 2}
REFUSED |= {"q_net_target": th.nn.Linear(3, 3), "batch_norm_stats": [], "policy_class": th.nn.Linear}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refused_assignment_changes_neither_the_model_nor_its_file(name):
    model, observations = small(C51).learn(20), np.eye(3)
    before, in_effect = dict(vars(model)), dict(vars(model._trainer.settings))
    with pytest.raises(ValueError, match=f"Cannot assign `{name}`"):
        setattr(model, name, REFUSED[name])
    for old, new in (before, vars(model)), (in_effect, vars(model._trainer.settings)):
        assert old.keys() == new.keys() and all(old[key] is new[key] for key in old)
    model.cvar_alpha = 0.5  # Makes a new head.
    model.save(file := io.BytesIO())
    loaded = load(file)
    assert name not in setting_names(C51) or getattr(loaded, name) == before[name]
    np.testing.assert_array_equal(loaded.q_values(observations), model.q_values(observations))


def test_a_setting_that_clashed_does_not_come_back():
    model = small(DQN, double_q=True)
    with pytest.raises(ValueError, match=r"`munchausen`.*`double_q`"):
        model.munchausen = True
    model.double_q = False
    assert (weights(model.learn(20)) == weights(small(DQN).learn(20))).all()


def test_refused_noise_and_a_refused_backend_leave_what_was_there():
    model = small(NAF, action_noise_std=0.3)
    model.q_net.register_forward_hook(lambda *_: None)  # A replay would not call it.
    for name, value in ("action_noise", 0.1), ("backend", "fused"):
        with pytest.raises(ValueError, match=f"`{name}`"):
            setattr(model, name, value)
    assert (model.action_noise_std, model.backend, model.learn(12).active_backend) == (0.3, "auto", "torch")


@pytest.mark.parametrize("algorithm", [DQN, A2C])
def test_an_assigned_seed_starts_the_generators_anew(algorithm):
    def run(seed):
        model = build(algorithm, "auto")
        model.seed = seed
        return weights(model.learn(24)).tolist()

    assert run(1) == run(1) != run(2)


def test_sb3s_idioms_that_change_nothing_or_take_effect_pass():
    class Own(DQN):
        pass

    model = small(Own)
    model.q_net, model.device, model.buffer_size, model.kappa = model.policy.q_net, "cpu", 500, "mine"
    assert model.learn(12).kappa == "mine"


@pytest.mark.parametrize("make", [Counter, lambda: VecNormalize(make_vec_env(Counter))])
def test_an_assigned_environment_is_the_one_that_is_learnt_from(make):
    model = small(DQN, Counter())
    model.env = make()
    assert model.learn(12).replay_buffer.observations[:12].ravel().tolist() == list(range(12))
    assert model.get_env().get_attr("steps") == [12]


def test_load_on_a_model_is_refused(tmp_path):
    (model := small(DQN)).save(tmp_path / "model")
    with pytest.raises(TypeError, match=r"model = DQN\.load"):
        model.load(tmp_path / "model")


@pytest.mark.filterwarnings("error")
def test_a_loaded_model_takes_buffer_settings_until_it_has_a_buffer():
    small(DQN).save(file := io.BytesIO())
    model = load(file, Noise())
    model.buffer_size, model.use_masking, model.seed = 7, True, 0
    assert (model.replay_buffer.buffer_size, model.replay_buffer.use_masking) == (7, True)


def test_priorities_can_be_switched_on_and_reshaped_in_a_run():
    model = small(DQN).learn(20)
    model.prioritized = True
    assert model.replay_buffer._priorities.leaves[:21].tolist() == [1] * 20 + [0]
    before = model.learn(10, reset_num_timesteps=False).replay_buffer._priorities.leaves[:30].copy()
    model.priority_alpha = 1.2
    np.testing.assert_allclose(model.replay_buffer._priorities.leaves[:30], before**2)
    assert len(set(before)) > 5


def test_a_rate_assigned_in_a_callback_holds_from_the_next_update():
    model, rates = small(DQN), []

    def note(callback):
        rates.append(model.policy.optimizer.param_groups[0]["lr"])
        model.learning_rate = callback.num_timesteps / 1000

    model.learn(15, Each(note))
    assert rates[11:] == [0.011, 0.012, 0.013, 0.014]


def test_action_noise_takes_the_place_of_the_std_and_serves_each_environment():
    model = small(NAF, make_vec_env(lambda: Counter(box()), 2), action_noise_std=0.3, gradient_steps=0)
    model.action_noise = NormalActionNoise(np.zeros(1), np.ones(1))
    assert model.action_noise.n_envs == 2 and model.action_noise_std is None


@pytest.mark.parametrize("algorithm", [C51, QRDQN, IQN])
def test_the_policy_acts_on_the_models_risk_at_once(algorithm):
    observations = np.random.default_rng(0).normal(0, 9, (300, 3))
    model, neutral = small(algorithm), small(algorithm).predict(observations, deterministic=True)[0]
    model.cvar_alpha = 0.2
    model.save(file := io.BytesIO())
    chosen = [m.policy.predict(observations, deterministic=True)[0] for m in (model, load(file))]
    cautious = small(algorithm, cvar_alpha=0.2).predict(observations, deterministic=True, action_masks=[1, 1, 1])[0]
    assert (chosen == cautious).all() and (cautious != neutral).any()


@pytest.mark.parametrize("option", [{"n_steps": 3}, {"prioritized": True}, {"use_masking": True}])
def test_an_assigned_buffer_that_cannot_honour_a_setting_is_refused(option):
    model = small(DQN, **option)
    model.replay_buffer = buffers.ReplayBuffer(50, model.observation_space, model.action_space)
    for call in (model.learn, model.train):
        with pytest.raises(ValueError, match=f"cannot honour `{next(iter(option))}`"):
            call(1)


def test_sb3s_n_step_buffer_follows_the_model():
    model = small(DQN, Counter(), n_steps=2, learning_rate=0.0)
    model.replay_buffer = buffers.NStepReplayBuffer(50, model.observation_space, model.action_space, n_steps=2)
    model.n_steps, model.gamma = 3, 0.5
    assert model.learn(20).replay_buffer._get_samples(np.array([0])).rewards == th.tensor(1.75)
    assert np.isfinite(logged(model, "train/loss"))
