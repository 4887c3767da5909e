"""SAC and TQC: against their twins under each option, and against problems that are solved in closed form."""

import io
import math
from copy import deepcopy

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch as th
from scipy import integrate, stats
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import A2C, SAC, TQC, load
from sb3_ext.policies.layers import BatchNorm, UnitLinear
from sb3_ext.training.sac import HeldEntry, HeldNoise
from tests.helpers import Bandit, Counter, Loop, Noise, box, logged, reopened, small, stop_at, weights

TWINS = [(SAC, sb3.SAC), (TQC, sb3_contrib.TQC)]
STATE = np.ones(1, np.float32)


class Learnt(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.layer = th.nn.Linear(3, 4)

    def forward(self, observations):
        return self.layer(observations).tanh()


OPTIONS = {
    "fixed": {"ent_coef": 0.3, "policy_kwargs": {"n_critics": 3}},
    "learnt": {"ent_coef": "auto_0.2", "target_entropy": 1.5, "policy_kwargs": {"n_critics": 1}},
    "sde": {"use_sde": True, "policy_kwargs": {"log_std_init": -1}},
    "expln": {"use_sde": True, "policy_kwargs": {"log_std_init": 0.1, "use_expln": True, "clip_mean": 0.1}},
    "shared": {"policy_kwargs": {"features_extractor_class": Learnt, "share_features_extractor": True}},
    "interval": {"target_update_interval": 2, "policy_kwargs": {"features_extractor_class": Learnt}},
}


@pytest.mark.slow
@pytest.mark.parametrize("case", OPTIONS)
@pytest.mark.parametrize("ours, theirs, backend", [(*TWINS[0], "torch"), (*TWINS[0], "fused"), (*TWINS[1], "fused")])
def test_updates_equal_theirs(ours, theirs, backend, case):
    options = {"seed": 0, "learning_starts": 99, "learning_rate": 1e-2, "tau": 0.3, **deepcopy(OPTIONS[case])}
    # Plain steps show a gradient's size, which Adam's hide.
    options["policy_kwargs"] |= {"net_arch": [8], "optimizer_class": th.optim.SGD}
    stock = theirs("MlpPolicy", Noise(action_space=box(2, -2, 3)), **deepcopy(options)).learn(40)
    own = ours("MlpPolicy", Noise(action_space=box(2, -2, 3)), backend=backend, **options)
    own.set_logger(Logger(None, []))
    before, batch = weights(own), stock.replay_buffer.sample(16)
    for model in (own, stock):
        model.replay_buffer.sample = lambda *_, **__: batch
        for seed in range(2):
            th.manual_seed(seed)
            model.train(gradient_steps=2 if case == "interval" else 1, batch_size=16)
    assert abs(weights(own) - before).max() > 1e-3
    np.testing.assert_allclose(weights(own), weights(stock), atol=2e-6)
    assert (own.log_ent_coef is None) == (stock.log_ent_coef is None) == (case == "fixed")
    if case != "fixed":
        assert own.log_ent_coef.item() == pytest.approx(stock.log_ent_coef.item(), abs=1e-6)
    for name in ("critic_loss", "actor_loss", "ent_coef", *["ent_coef_loss"] * (case != "fixed")):
        assert logged(own, f"train/{name}") == pytest.approx(logged(stock, f"train/{name}"), rel=1e-4, abs=1e-6)


def solved(algorithm, env, steps=1500, **options):
    settings = {"learning_rate": "linear(start=1e-2, end=1e-4)", "batch_size": 64, "buffer_size": 2000, "tau": 0.05}
    return small(algorithm, env, **{**settings, "policy_kwargs": {"net_arch": [32, 32]}, **options}).learn(steps)


def drawn(model, count=4000):
    return model.predict(np.tile(STATE, (count, 1)), deterministic=False)[0][:, 0]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"batch_norm": True}, {"n_atoms": 41, "v_min": -12, "v_max": 2}])
def test_the_policy_and_its_value_are_the_soft_optimum(options):
    """The best policy is in proportion to exp(reward / temperature), and its value is that of the normaliser."""

    def pay(action, _=None):
        return -4 * (np.sum(action) - 0.2) ** 2

    model = solved(SAC, Loop(box(), pay), gamma=0.5, ent_coef=0.2, **options)
    actions, soft_value = drawn(model), 0.2 * math.log(integrate.quad(lambda a: math.exp(pay(a) / 0.2), -1, 1)[0]) / 0.5
    assert (actions.mean(), actions.std()) == pytest.approx((0.2, math.sqrt(0.2 / 8)), abs=0.03)
    assert model.q_values(STATE, [0.2]) == pytest.approx(0.5 * soft_value, abs=0.06)
    assert model.predict(STATE)[0] == pytest.approx(0.2, abs=0.03)


def test_a_learnt_temperature_brings_the_entropy_to_its_target():
    model = solved(SAC, Bandit(box(), lambda action, _: -4 * action[0] ** 2), target_entropy="auto_0.5")
    assert model.target_entropy == -0.5
    assert stats.differential_entropy(drawn(model)) == pytest.approx(-0.5, abs=0.12)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm, options", [(TQC, {}), (SAC, {"n_atoms": 31, "v_min": -15, "v_max": 15})])
def test_cvar_turns_down_a_gamble_that_the_mean_takes(algorithm, options):
    env = Bandit(box(1, 0, 1), lambda action, rng: action[0] * (12 if rng.random() < 0.85 else -12))
    bold, wary = (solved(algorithm, env, 5000, ent_coef=0.5, cvar_alpha=alpha, **options) for alpha in (1, 0.12))
    assert bold.predict(STATE)[0] > 0.8 and wary.predict(STATE)[0] < 0.2  # Both start at 0.5.


def test_an_experts_next_action_earns_no_bonus():
    options = {"expert": lambda o: 0 * o, "expert_target_prob": 1, "bc_weight": 0, "expert_prob": 0}
    model = solved(SAC, Loop(box(), lambda *_: 1), 600, gamma=0.5, ent_coef=1.0, **options)
    assert model.q_values(STATE, [0]) == pytest.approx(2, abs=0.05)  # With the bonus it would be 2 + log 2.


@pytest.mark.parametrize("algorithm", [SAC, TQC])
def test_batch_norm_is_replayed_as_torch_computes_it_and_keeps_rows_at_unit_length(algorithm):
    keywords = {"net_arch": [8, 8], "optimizer_kwargs": {"eps": 1e-3}}
    options = {"batch_norm": True, "learning_rate": 0.01, "policy_delay": 2, "policy_kwargs": keywords}
    plain, fused = (small(algorithm, backend=name, **options).learn(24) for name in ("torch", "fused"))
    for name, tensor in plain.policy.state_dict().items():
        np.testing.assert_allclose(fused.policy.state_dict()[name], tensor, atol=1e-4, err_msg=name)
    rows = [layer.weight for layer in fused.critic.modules() if type(layer) is UnitLinear]
    assert len(rows) == 4 and all(th.allclose(weight.norm(dim=1), th.ones(8)) for weight in rows)


def test_with_batch_norm_the_critics_see_a_step_and_the_next_as_one_batch():
    model, seen = small(SAC, Counter(box()), batch_norm=True, backend="torch").learn(12), []
    for name in ("critic", "critic_target"):
        layer = next(each for each in getattr(model, name).modules() if isinstance(each, BatchNorm))
        layer.register_forward_pre_hook(lambda layer, x, name=name: seen.append((name, layer.training, x[0][:, 0])))
    model.train(1, 8)
    assert [(name, trains, len(x)) for name, trains, x in seen] == [
        ("critic_target", True, 16),
        ("critic", True, 16),
        ("critic", False, 8),
    ]
    assert th.equal(seen[0][2], seen[1][2]) and th.equal(seen[1][2][8:], seen[1][2][:8] + 1)


def test_draws_are_held_for_k_steps_with_a_chance_in_proportion_to_one_over_k_squared():
    held, rng = HeldNoise(), np.random.default_rng(0)
    draws = np.array([held(np.full((3, 1), step), 5, rng)[:, 0] for step in range(4000)])
    lengths = np.concatenate([np.unique(column, return_counts=True)[1][:-1] for column in draws.T])
    chances = np.arange(1.0, 6) ** -2
    assert stats.chisquare(np.bincount(lengths)[1:], len(lengths) * chances / chances.sum()).pvalue > 1e-4
    assert (draws[:, 0] != draws[:, 1]).any()


def test_the_warm_up_holds_one_entry_at_a_time():
    held, rng = HeldEntry(), np.random.default_rng(0)
    is_held = np.diff([held(np.full((1, 3), step), 9, rng)[0] for step in range(3000)], axis=0) == 0
    assert is_held.sum(axis=1).max() == 1
    assert is_held.mean(axis=0) == pytest.approx([4 / 5 / 3] * 3, abs=0.04)  # All steps but the first of five.


@pytest.mark.parametrize("learning_starts", [0, 999])
def test_noise_repeat_holds_actions_in_the_warm_up_and_after(learning_starts):
    env = Bandit(box(), lambda *_: 0)
    options = {"learning_starts": learning_starts, "gradient_steps": 0}
    held, free = (small(SAC, env, noise_repeat=k, **options).learn(200).replay_buffer.actions[:200] for k in (16, 1))
    assert len(np.unique(free)) == 200 and len(np.unique(held)) < 130


def test_auto_holds_actions_in_the_warm_up_but_never_the_actors_noise():
    env = Bandit(box(), lambda *_: 0)
    model = SAC.auto(env, learning_starts=200, gradient_steps=0, seed=0).learn(400)
    warm_up, later = np.split(model.replay_buffer.actions[:400], 2)
    assert len(np.unique(warm_up)) < 50
    assert len(np.unique(later)) == 200


@pytest.mark.parametrize("every, at_warm_up, runs", [(-1, True, [6] * 3), (4, True, [4, 2] * 3), (4, False, [1] * 18)])
def test_gsde_is_drawn_as_a_rollout_starts_and_at_its_frequency(every, at_warm_up, runs):
    options = {"sde_sample_freq": every, "use_sde_at_warmup": at_warm_up, "learning_starts": 99, "train_freq": 6}
    env = make_vec_env(lambda: Bandit(box(), lambda *_: 0), 2)
    actions = small(SAC, env, use_sde=True, **options).learn(36).replay_buffer.actions[:18, :, 0]
    assert np.diff([-1, *np.diff(actions[:, 0]).nonzero()[0], 17]).tolist() == runs
    assert (actions[:, 0] != actions[:, 1]).all()


@pytest.mark.parametrize(
    "algorithm, options",
    [(SAC, {"use_sde": True}), (TQC, {"ent_coef": 0.1}), (SAC, {"batch_norm": True, "noise_repeat": 9, "n_atoms": 5})],
)
def test_a_run_resumes_exactly_in_mid_rollout(algorithm, options):
    whole = small(algorithm, train_freq=5, **options).learn(40)
    resumed = reopened(small(algorithm, train_freq=5, **options).learn(40, stop_at(23)))
    resumed.learn(17, reset_num_timesteps=False)
    np.testing.assert_array_equal(weights(resumed), weights(whole))
    assert whole.log_ent_coef is None or resumed.log_ent_coef == whole.log_ent_coef != 0


def test_the_temperature_follows_what_is_assigned_or_overridden():
    small(SAC, ent_coef=0.25).learn(12).save(fixed := io.BytesIO())
    (learnt := small(SAC).learn(20)).save(file := io.BytesIO())
    assert load(file, ent_coef="auto").log_ent_coef == learnt.log_ent_coef != 0
    assert load(file, ent_coef=0.5).ent_coef_tensor == load(fixed, ent_coef=0.5).ent_coef_tensor == 0.5
    assert load(fixed, ent_coef="auto_0.5").log_ent_coef.exp().item() == pytest.approx(0.5)
    (other := small(SAC)).set_parameters(file)
    assert other.log_ent_coef == learnt.log_ent_coef
    learnt.ent_coef_tensor = th.tensor(0.125)
    assert logged(learnt.learn(12), "train/ent_coef") == learnt.ent_coef == 0.125 and learnt.ent_coef_optimizer is None


def test_a_file_whose_temperature_has_another_size_is_refused():
    (model := small(SAC)).log_ent_coef.data = th.zeros(1000)
    model.save(file := io.BytesIO())
    with pytest.raises(ValueError, match="pytorch_variables"):
        load(file)


def test_in_scaled_units_a_learnt_temperature_starts_low():
    assert small(SAC, n_atoms=11).log_ent_coef.exp().item() == pytest.approx(0.01)
    assert small(SAC).log_ent_coef == small(SAC, auto_scale=True, ent_coef="auto_1").log_ent_coef == 0


def test_auto_has_a_categorical_critic_only_where_something_sets_its_support():
    def n_atoms(wrap=lambda env: env, **options):
        return SAC.auto(wrap(make_vec_env("Pendulum-v1")), buffer_size=9, **options).n_atoms

    assert n_atoms() == n_atoms(VecNormalize, v_min=-50) == 51
    assert n_atoms(VecNormalize) is n_atoms(auto_scale=False) is None


def test_an_actor_with_its_own_way_to_draw_is_asked():
    class Halved(sb3.sac.policies.Actor):
        def forward(self, obs, deterministic=False):
            return super().forward(obs, deterministic) / 4

        def action_log_prob(self, obs):
            actions, log_densities = super().action_log_prob(obs)
            return actions / 4, log_densities + math.log(4)

    class Own(sb3.sac.policies.SACPolicy):
        def make_actor(self, features_extractor=None):
            return Halved(**self._update_features_extractor(self.actor_kwargs, features_extractor))

    model = solved(SAC, Loop(box(), lambda *_: 0), 800, policy=Own, gamma=0.5, ent_coef=1.0, learning_starts=0)
    assert 0.2 < abs(model.replay_buffer.actions).max() <= 0.25
    assert model.q_values(STATE, [0]) == pytest.approx(math.log(0.5), abs=0.05)  # The entropy of its whole range.


@pytest.mark.parametrize(
    "algorithm, options, message",
    [
        *((SAC, {"ent_coef": value}, "`ent_coef`") for value in ("auto_0", "auto_", "automatic", -1, None)),
        (SAC, {"target_entropy": "high"}, "`target_entropy`"),
        (SAC, {"batch_norm": True, "layer_norm": True}, "exclude each other"),
        (SAC, {"batch_norm": True, "batch_size": 1}, "`batch_size` of at least 2"),
        (SAC, {"use_sde": True, "noise_repeat": 4}, "`noise_repeat` exclude"),
        (SAC, {"use_sde": True, "param_noise": True}, "`param_noise` exclude"),
        (SAC, {"cvar_alpha": 0.5}, "give `n_atoms`"),
        (TQC, {"n_atoms": 11}, "learn quantiles"),
        (TQC, {"huber_delta": 1}, "`huber_delta`"),
        (TQC, {"top_quantiles_to_drop_per_net": 25}, "below the 25 quantiles"),
        (TQC, {"policy_kwargs": {"n_quantiles": 0}}, "`n_quantiles`"),
    ],
)
def test_settings_that_cannot_work_are_refused_by_name(algorithm, options, message):
    with pytest.raises(ValueError, match=message):
        small(algorithm, **options)


def test_a2c_does_not_learn_its_entropy_weight():
    with pytest.raises(ValueError, match="`ent_coef` must be a number"):
        A2C("MlpPolicy", Noise(), ent_coef="auto")
