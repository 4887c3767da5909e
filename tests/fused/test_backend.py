"""When the fused backend runs, and that a model on it still behaves as a torch model."""

import copy
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.torch_layers import FlattenExtractor

import sb3_ext
from sb3_ext import A2C, DDPG, DQN, TD3, load
from sb3_ext.fused.engine import Loss
from sb3_ext.fused.stepping import OptimizerStep
from sb3_ext.utils import jit
from tests.algorithms.test_drop_in import Normalised
from tests.helpers import FAMILIES, Each, small, stop_at, weights


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", FAMILIES)
def test_auto_is_fused_and_a_seed_repeats_exactly(algorithm):
    first, second, other = (small(algorithm, seed=seed, prioritized=True, param_noise=True) for seed in (1, 1, 2))
    assert first.active_backend == "fused"
    assert (weights(first.learn(60)) == weights(second.learn(60))).all()
    assert (weights(first) != weights(other.learn(60))).any()


class Branching(FlattenExtractor):
    def forward(self, observations):
        return observations if observations.sum() > 0 else -observations


@pytest.mark.parametrize("algorithm", [DQN, DDPG, A2C])
def test_what_cannot_be_recorded_takes_the_torch_path_and_says_why(algorithm, capsys):
    def build(**options):
        env, keywords = "Pendulum-v1" if algorithm is DDPG else "CartPole-v1", {"features_extractor_class": Branching}
        return algorithm("MlpPolicy", env, policy_kwargs={"net_arch": [4], **keywords}, **options)

    assert build().active_backend == "torch"
    model = build(verbose=1).learn(110)
    assert model.active_backend == "torch" and capsys.readouterr().out.count("reads a tensor's values") == 1
    with pytest.raises(ValueError, match=r"`backend='fused'`.*reads a tensor's values"):
        build(backend="fused")


def test_asking_for_the_backend_changes_nothing():
    def run(asks):
        model = small(TD3, policy_kwargs={"net_arch": [4], "features_extractor_class": Normalised})
        assert not asks or model.active_backend == "fused"
        return weights(model.learn(20))

    np.testing.assert_array_equal(run(True), run(False))


def layers(model):
    return model.q_net.q_net


EDITS = {
    "in place": ("fused", lambda m: layers(m)[0].weight.data.mul_(2)),
    "new data": ("fused", lambda m: setattr(layers(m)[0].weight, "data", 2 * layers(m)[0].weight.data)),
    "from a vector": ("fused", lambda m: m.policy.load_from_vector(2 * weights(m))),
    "set_parameters": (
        "fused",
        lambda m: m.set_parameters(small(DQN, seed=5, backend="torch").learn(15).get_parameters()),
    ),
    "to": ("fused", lambda m: m.policy.to(th.float64).to(th.float32)),
    "new optimiser": ("fused", lambda m: setattr(m.policy, "optimizer", th.optim.Adam(m.q_net.parameters(), eps=1e-2))),
    "cleared state": ("fused", lambda m: m.policy.optimizer.state.clear()),
    "emptied state": ("fused", lambda m: m.policy.optimizer.state.update({p: {} for p in m.q_net.parameters()})),
    "new forward": ("fused", lambda m: setattr(layers(m)[1], "forward", th.tanh)),
    "betas": ("fused", lambda m: m.policy.optimizer.param_groups[0].update(betas=(0.1, 0.5))),
    "new activation": ("fused", lambda m: layers(m).__setitem__(1, th.nn.Tanh())),
    "options": ("fused", lambda m: vars(m).update(gamma=0.1, huber_delta=0.01, double_q=True, max_grad_norm=0.01)),
    "maximize": ("fused", lambda m: m.policy.optimizer.param_groups[0].update(maximize=True)),
    "frozen": ("fused", lambda m: layers(m)[0].requires_grad_(False)),
    "thawed": ("fused", lambda m: (layers(m)[0].requires_grad_(False), m.train(1), layers(m)[0].requires_grad_())),
    "new weight": ("fused", lambda m: setattr(m.q_net_target.q_net[4], "bias", th.nn.Parameter(th.ones(3)))),
    "equal weight": ("fused", lambda m: setattr(layers(m)[0], "bias", th.nn.Parameter(layers(m)[0].bias.data.clone()))),
    "new network": ("fused", lambda m: setattr(m.policy, "q_net_target", small(DQN, seed=5).q_net)),
    "scheduler": ("fused", lambda m: th.optim.lr_scheduler.StepLR(m.policy.optimizer, 1)),
    "tau": ("fused", lambda m: vars(m).update(tau=0.5, target_update_interval=1)),
    "module hook": ("torch", lambda m: layers(m)[0].register_forward_hook(lambda _, __, out: -out)),
    "gradient hook": ("torch", lambda m: layers(m)[0].weight.register_hook(lambda grad: -grad)),
    "optimiser hook": ("fused", lambda m: m.policy.optimizer.register_step_pre_hook(lambda o, *_: o.zero_grad())),
    "backend": ("torch", lambda m: setattr(m, "backend", "torch")),
}


@pytest.mark.slow
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_from_a_callback_has_the_effect_that_it_has_in_torch(edit):
    ends_on, change = EDITS[edit]
    reference, model = (small(DQN, backend=backend, learning_rate="lin_0.01") for backend in ("torch", "auto"))
    for each in (reference, model):
        each.learn(30, Each(lambda callback: change(callback.model) if callback.num_timesteps == 20 else None))
    assert model.active_backend == ends_on
    np.testing.assert_allclose(weights(model), weights(reference), atol=1e-5)


def test_callbacks_see_current_weights_and_gradients():
    seen = {"torch": [], "fused": []}
    for backend, values in seen.items():

        def look(callback, values=values):
            weight = layers(callback.model)[0].weight
            if callback.num_timesteps > 11:
                values.append([weight.detach().numpy().copy(), weight.grad.numpy().copy()])

        small(DQN, backend=backend, learning_rate=0.01, max_grad_norm=0.1).learn(20, Each(look))
    np.testing.assert_allclose(seen["fused"], seen["torch"], atol=1e-5)


@pytest.mark.parametrize("algorithm", FAMILIES)
def test_a_deep_copy_trains_on_by_itself(algorithm):
    model = small(algorithm, param_noise=True).learn(20)
    before, twin = weights(model), copy.deepcopy(model)
    twin.learn(20, reset_num_timesteps=False)
    assert twin.active_backend == "fused" and (weights(model) == before).all()
    assert (weights(model.learn(20, reset_num_timesteps=False)) == weights(twin)).all()


@pytest.mark.parametrize("algorithm", FAMILIES)
@pytest.mark.parametrize("first, second", [("torch", "fused"), ("fused", "torch")])
def test_a_model_continues_on_the_other_backend(algorithm, first, second, tmp_path):
    model = small(algorithm, backend=first, learning_rate=1e-3).learn(35, stop_at(25))
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    other = load(tmp_path / "model", copy.deepcopy(model.get_env()), backend=second, force_reset=False)
    other.load_replay_buffer(tmp_path / "buffer")
    for each in (model, other):
        each.learn(10, reset_num_timesteps=False)
    assert other.active_backend == second
    np.testing.assert_allclose(weights(other), weights(model), atol=2e-5)


def test_adams_moments_never_turn_denormal():
    weight, grad = th.nn.Parameter(th.ones(9)), th.zeros(9)
    step = OptimizerStep(optimizer := th.optim.Adam([weight], betas=(0.5, 0.5)), {weight: grad})
    for count in range(160):
        grad.fill_(count == 0)
        step.take(None)
        moments = th.cat([optimizer.state[weight][name] for name in ("exp_avg", "exp_avg_sq")])
        assert not ((moments > 0) & (moments < np.finfo(np.float32).tiny)).any()


def test_training_leaves_the_process_as_it_was():
    before = th.get_num_threads(), np.geterr(), th.is_grad_enabled()
    small(DDPG, policy_kwargs={"net_arch": [128, 128]}, batch_size=64, param_noise=True).learn(20)
    assert (th.get_num_threads(), np.geterr(), th.is_grad_enabled()) == before
    assert np.float32(1e-38) / np.float32(10) > 0  # Denormals are not flushed.


def test_kernels_compile_where_nothing_can_be_cached_and_that_is_said_once(caplog):
    jit._warn_uncached.cache_clear()
    namespace = {}
    exec(compile("def twice(x): return 2 * x", "/nowhere/module.py", "exec"), namespace)
    with pytest.raises(RuntimeError, match="no locator"):
        numba.njit(cache=True)(namespace["twice"])
    assert jit.kernel(namespace["twice"])(4) == jit.kernel(namespace["twice"])(4) == 8
    assert caplog.text.count("NUMBA_CACHE_DIR") == 1


@pytest.mark.slow
def test_a_second_process_compiles_nothing_even_from_a_read_only_install(tmp_path):
    package = shutil.copytree(
        Path(sb3_ext.__file__).parent, tmp_path / "sb3_ext", ignore=shutil.ignore_patterns("__pycache__")
    )
    for folder in [package, *(path for path in package.rglob("*") if path.is_dir())]:
        (folder / "__pycache__").touch()  # A file in the folder's place stops root too.
    code = "import sb3_ext; sb3_ext.DQN('MlpPolicy', 'CartPole-v1').learn(120)"
    environment = {**os.environ, "NUMBA_DEBUG_CACHE": "1", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment) for _ in range(2)
    )
    assert b"data saved" in first
    assert b"data loaded" in second and b"data saved" not in second


@pytest.mark.parametrize("backend", ["fused", "torch"])
def test_a_step_is_skipped_on_the_strength_of_its_logged_values(backend):
    model = small(DQN, backend=backend)
    engine, optimizer = model._trainer.rule().engine, model.policy.optimizer

    def loss(scale):
        return Loss(scale.sum() * layers(model)[0].weight.sum(), {"scale": scale.sum()})

    for scale in (3.0, 1.0, 3.0, 1.0):
        before = model.policy.parameters_to_vector()
        logged, _ = engine.descend(loss, loss, [np.float32([scale])], optimizer, skips_step=lambda x: x["scale"] > 2)
        assert logged == {"scale": scale}
        assert np.array_equal(before, model.policy.parameters_to_vector()) == (scale > 2)
    assert [state["step"] for state in optimizer.state.values()] == [2]
