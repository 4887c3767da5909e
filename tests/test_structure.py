"""The rules that keep a model made of parts."""

import ast
import copy
import gc
import graphlib
import io
import re
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch as th

import sb3_ext
from sb3_ext import A2C, C51, DQN, IQN, QRDQN, load
from sb3_ext.policies import Learned
from sb3_ext.policies.heads import ScalarHead
from tests.helpers import CONTINUOUS, DISCRETE, Each, Noise, logged, small, weights

ROOT = Path(sb3_ext.__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_bytes())
    for path in (ROOT / "sb3_ext").rglob("*.py")
}


def imports_of(tree):
    """Those inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


@pytest.mark.parametrize("depth", [2, 9], ids=["folders", "modules"])
def test_imports_have_no_circle(depth):
    graph = {}
    for name, tree in MODULES.items():
        own, *others = (tuple(each.split(".")[:depth]) for each in (name, *imports_of(tree)))
        graph.setdefault(own, set()).update(set(others) - {own})
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 20
    assert not [name for others in graph.values() for name in others if name[0] == "unittest"]


def test_the_trainer_and_its_parts_know_no_algorithm_class():
    below = [tree for name, tree in MODULES.items() if re.match(r"sb3_ext\.(training|replay|exploration|rules)", name)]
    assert not [name for tree in below for name in imports_of(tree) if re.search("algorithm|base_class", name)]


def test_a_shallow_copy_has_attributes_of_its_own():
    twin = copy.copy(model := small(DQN).learn(5))
    twin.num_timesteps = 0
    del twin.env, twin.replay_buffer
    assert model.num_timesteps == model.replay_buffer.size() == 5 and model.env is not None and twin.env is None


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [*DISCRETE, *CONTINUOUS, A2C])
@pytest.mark.parametrize("stage", ["new", "trained", "trained with a callback", "loaded"])
def test_a_dropped_model_frees_its_buffer_at_once(algorithm, stage, request):
    exploring = {"param_noise": True, **({"noisy": False} if algorithm in DISCRETE else {})}
    model = A2C("MlpPolicy", Noise()) if algorithm is A2C else small(algorithm, prioritized=True, **exploring)
    model.learn(15)  # A first call may compile, and Numba's tracebacks keep the frames that called it.
    model = A2C("MlpPolicy", Noise()) if algorithm is A2C else small(algorithm, prioritized=True, **exploring)
    gc.disable()
    request.addfinalizer(gc.enable)
    if stage != "new":
        model.learn(15, [Each(lambda _: True)] if "callback" in stage else None)
    if stage == "loaded":
        model.save(file := io.BytesIO())
        model = load(file, model.get_env())
    buffer = weakref.ref(model.rollout_buffer if algorithm is A2C else model.replay_buffer)
    del model
    assert buffer() is None


@pytest.mark.parametrize("algorithm", [DQN, C51, QRDQN, IQN])
def test_a_head_keeps_nothing_between_calls(algorithm):
    model = small(algorithm, backend="torch")
    head = model._trained_networks()[0].online.head
    before = dict(vars(head)), dict(head.named_buffers())
    model.learn(15).predict(np.zeros(3))
    for old, new in zip(before, (vars(head), dict(head.named_buffers())), strict=True):
        assert old.keys() == new.keys() and all(old[name] is new[name] for name in old)


def test_a_head_may_log_other_names_at_each_call():
    values = iter([{"a": 1.0}, {"b": 5.0}, None, {"a": 3.0}])

    class Changing(ScalarHead):
        def learn(self, *tensors):
            return Learned(*super().learn(*tensors)[:2], {k: th.tensor([v]) for k, v in (next(values) or {}).items()})

    class Own(DQN):
        def make_head(self):
            return Changing()

    model = small(Own).learn(5)
    model.train(4, batch_size=2)
    assert (logged(model, "train/a"), logged(model, "train/b")) == (2, 5)


@pytest.mark.parametrize("algorithm", [*DISCRETE, *CONTINUOUS])
def test_train_needs_no_learn_before_it(algorithm):
    filled = small(algorithm, learning_starts=99).learn(20)
    model = algorithm("MlpPolicy", filled.get_env(), policy_kwargs={"net_arch": [4]})
    model.replay_buffer.set_state(filled.replay_buffer.get_state())
    before = weights(model)
    model.train(gradient_steps=3, batch_size=8)
    assert model._n_updates == 3 and (weights(model) != before).any()


def test_what_users_add_is_saved_and_include_and_exclude_work_as_in_sb3():
    class Own(DQN):
        visits = 0

        def _excluded_save_params(self):
            return [*super()._excluded_save_params(), "scratch"]

    model = small(Own).learn(12)
    model.visits, model._note, model.scratch, model.other = 3, "mine", 1, 2
    model.save(file := io.BytesIO(), exclude=["other"], include=["replay_buffer"])
    loaded = Own.load(file)
    assert (loaded.visits, loaded._note, loaded.replay_buffer.size()) == (3, "mine", 12)
    assert not {"scratch", "other"} & vars(loaded).keys()
