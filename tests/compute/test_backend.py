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

import sb3_ext
from sb3_ext import DDPG, DQN, IQN, _jit, load
from tests.algorithms.test_drop_in import Normalised
from tests.envs import FAMILIES, Each, small, stop_at, weights


@pytest.mark.parametrize("algorithm", FAMILIES)
def test_auto_is_fused_and_a_seed_repeats_exactly(algorithm):
    first, second, other = (small(algorithm, seed=seed, prioritized=True, param_noise=True) for seed in (1, 1, 2))
    assert first.active_backend == "fused"
    assert (weights(first.learn(60)) == weights(second.learn(60))).all()
    assert (weights(first) != weights(other.learn(60))).any()


@pytest.mark.parametrize(
    "algorithm, keywords, reason",
    [
        (DQN, {"optimizer_class": th.optim.RMSprop}, "RMSprop"),
        (DQN, {"optimizer_class": th.optim.AdamW}, "AdamW"),
        (DQN, {"optimizer_kwargs": {"amsgrad": True}}, "amsgrad"),
        (DDPG, {"activation_fn": th.nn.ELU}, "ELU"),
        (DDPG, {"features_extractor_class": Normalised}, "Normalised"),
        (IQN, {}, "ImplicitQuantileHead"),
    ],
)
def test_anything_else_takes_the_torch_path_and_says_why(algorithm, keywords, reason, capsys):
    model = small(algorithm, policy_kwargs={"net_arch": [4], **keywords}, verbose=1).learn(15)
    assert model.active_backend == "torch" and capsys.readouterr().out.count(reason) == 1
    with pytest.raises(ValueError, match=f"`backend='fused'`.*{reason}"):
        small(algorithm, policy_kwargs=keywords, backend="fused")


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
    "new forward": ("torch", lambda m: setattr(layers(m)[1], "forward", th.tanh)),
    "betas": ("fused", lambda m: m.policy.optimizer.param_groups[0].update(betas=(0.1, 0.5))),
    "new activation": ("fused", lambda m: layers(m).__setitem__(1, th.nn.Tanh())),
    "options": ("fused", lambda m: vars(m).update(gamma=0.1, huber_delta=0.01, double_q=True, max_grad_norm=0.01)),
    "maximize": ("torch", lambda m: m.policy.optimizer.param_groups[0].update(maximize=True)),
    "frozen": ("torch", lambda m: layers(m)[0].requires_grad_(False)),
    "module hook": ("torch", lambda m: layers(m)[0].register_forward_hook(lambda _, __, out: -out)),
    "gradient hook": ("torch", lambda m: layers(m)[0].weight.register_hook(lambda grad: -grad)),
    "optimiser hook": ("torch", lambda m: m.policy.optimizer.register_step_pre_hook(lambda o, *_: o.zero_grad())),
    "backend": ("torch", lambda m: setattr(m, "backend", "torch")),
}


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
    layer = th.nn.Linear(4, 4)
    adam = FlatAdam(th.optim.Adam(layer.parameters(), betas=(0.5, 0.5)), FlatParameters(layer))
    for step in range(160):
        adam.flat.grads[:] = step == 0
        adam.step(None)
        assert not any(
            ((moment > 0) & (moment < np.finfo(np.float32).tiny)).any() for moment in (adam.mean, adam.square)
        )


def test_training_leaves_the_process_as_it_was():
    before = th.get_num_threads(), np.geterr(), th.is_grad_enabled()
    small(DDPG, policy_kwargs={"net_arch": [128, 128]}, batch_size=64, param_noise=True).learn(20)
    assert (th.get_num_threads(), np.geterr(), th.is_grad_enabled()) == before
    assert np.float32(1e-38) / np.float32(10) > 0  # Denormals are not flushed.


def test_kernels_compile_where_nothing_can_be_cached():
    namespace = {}
    exec(compile("def twice(x): return 2 * x", "/nowhere/module.py", "exec"), namespace)
    with pytest.raises(RuntimeError, match="no locator"):
        numba.njit(cache=True)(namespace["twice"])
    assert _jit.kernel(namespace["twice"])(4) == 8


def test_a_second_process_compiles_nothing_even_from_a_read_only_install(tmp_path):
    package = shutil.copytree(
        Path(sb3_ext.__file__).parent, tmp_path / "sb3_ext", ignore=shutil.ignore_patterns("__pycache__")
    )
    for folder in [package, *(path for path in package.iterdir() if path.is_dir())]:
        (folder / "__pycache__").touch()  # A file in the folder's place stops root too.
    code = "import sb3_ext; sb3_ext.DQN('MlpPolicy', 'CartPole-v1').learn(120)"
    environment = {**os.environ, "NUMBA_DEBUG_CACHE": "1", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment) for _ in range(2)
    )
    assert b"data saved" in first
    assert b"data loaded" in second and b"data saved" not in second
