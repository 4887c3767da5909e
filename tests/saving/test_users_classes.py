"""A user's classes are saved as names and schedules as tables, so that their files open without pickle."""

import io
import json
import math
import random
import sys
import threading
from collections import Counter as Counts
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer as StockBuffer
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ext import A2C, DDPG, DQN, load
from sb3_ext.saving import schedule_tables
from sb3_ext.utils.user_code import Origin, origin_of
from tests.helpers import Noise, small, stop_at, weights
from tests.saving.own_classes import Cooling, Counting, Mine, Squashed
from tests.saving.test_model_files import altered, members, tagged


def saved(model, **options):
    model.save(file := io.BytesIO(), **options)
    return file


class Policy(DQN.policy_aliases["MlpPolicy"]):
    pass


class Cubic(th.nn.Module):
    def forward(self, values):
        return values + values**3


class Descent(th.optim.SGD):
    pass


class Visiting(Cooling):
    def __init__(self):
        self.rng, self.visits = np.random.default_rng(0), Counts()

    def act(self, step):
        self.visits[int(self.rng.integers(3))] += 1
        return np.array([self.visits.most_common(1)[0][0]])


class Drift(ActionNoise):
    def __init__(self):
        self.rng, self.place = np.random.RandomState(0), np.zeros(2)

    def __call__(self):
        self.place = self.place + self.rng.normal(0, 0.1, 2)
        return self.place


class Aged(StockBuffer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.ages = np.zeros(self.buffer_size)

    def add(self, *step):
        self.ages[: self.size()] += 1
        super().add(*step)
        self.rewards[self.pos - 1] += self.ages.max()


def with_body():
    th.manual_seed(0)
    body = th.nn.Sequential(th.nn.Linear(3, 4).requires_grad_(False), Cubic(), th.nn.Linear(4, 4))
    return small(DQN, policy_kwargs={"features_extractor_class": Squashed, "features_extractor_kwargs": {"body": body}})


OWN = {
    "subclass": lambda: small(Mine),
    "policy": lambda: small(DQN, policy=Policy),
    "extractor": lambda: small(DQN, policy_kwargs={"features_extractor_class": Squashed}),
    "module": with_body,
    "layers": lambda: small(DQN, policy_kwargs={"activation_fn": Cubic, "optimizer_class": Descent}),
    "partial": lambda: small(DQN, policy_kwargs={"activation_fn": partial(th.nn.LeakyReLU, 0.5)}),
    "explorer class": lambda: small(DQN, explorer=Cooling),
    "explorer": lambda: small(DQN, explorer=Visiting()),
    "noise": lambda: small(DDPG, action_noise=Drift()),
    "buffer": lambda: small(DQN, replay_buffer_class=Counting, prioritized=True, buffer_size=16),
    "sb3 buffer": lambda: small(DQN, replay_buffer_class=Aged, buffer_size=16),
    "schedules": lambda: small(
        DDPG,
        learning_rate=lambda left: 0.01 * math.exp(left),
        gamma=lambda left: 0.99 - left**2 / 2,
        action_noise_std=lambda left: 0.5 if left > 0.3 else 0.1,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OWN)
def test_it_resumes_bit_for_bit_without_pickle(name):
    whole, model = weights(OWN[name]().learn(47)), OWN[name]().learn(47, stop_at(23))
    model.save_replay_buffer(buffer := io.BytesIO())
    resumed = load(file := saved(model), model.get_env(), force_reset=False)
    assert type(resumed) is type(model) and b":serialized:" not in members(file)["data"]
    resumed.load_replay_buffer(io.BytesIO(buffer.getvalue()))
    assert type(resumed.replay_buffer) is type(model.replay_buffer)
    assert (weights(resumed.learn(24, reset_num_timesteps=False)) == whole).all()


def test_an_actor_critics_classes():
    policy, buffer = type("Policy", (ActorCriticPolicy,), {}), type("Buffer", (RolloutBuffer,), {})
    loaded = load(saved(A2C(policy, Noise(), rollout_buffer_class=buffer)))
    assert (type(loaded.policy), type(loaded.rollout_buffer)) == (policy, buffer)


def test_a_subclass_of_hers_buffer(tmp_path):
    own = type("Own", (sb3.HerReplayBuffer,), {})
    options = {"replay_buffer_class": own, "replay_buffer_kwargs": {"copy_info_dict": True}}
    model = small(DQN, BitFlippingEnv(4), "MultiInputPolicy", **options).learn(20)
    model.save_replay_buffer(tmp_path / "buffer")
    before = model.replay_buffer
    model.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=False)
    assert repr(model.replay_buffer.infos[3, 0]) == repr(before.infos[3, 0]) != "{}"
    assert model.learn(5, reset_num_timesteps=False).replay_buffer.size() == 25


def test_a_buffer_that_holds_code_is_still_saved_and_needs_the_flag(tmp_path):
    model = small(DQN, replay_buffer_class=Counting).learn(12)
    model.replay_buffer.rule = lambda: 7
    model.save_replay_buffer(tmp_path / "buffer")
    with pytest.raises(ValueError, match="allow_pickle=True"):
        model.load_replay_buffer(tmp_path / "buffer")
    (other := small(DQN)).load_replay_buffer(tmp_path / "buffer", allow_pickle=True)
    assert (other.replay_buffer.rule(), other.replay_buffer.adds) == (7, 12)


def test_tied_weights_are_not_untied():
    layer = th.nn.Linear(4, 4)
    keywords = {"body": th.nn.Sequential(th.nn.Linear(3, 4), layer, layer)}
    file = saved(
        small(DQN, policy_kwargs={"features_extractor_class": Squashed, "features_extractor_kwargs": keywords})
    )
    with pytest.raises(ValueError, match="needs pickle for `policy_kwargs`"):
        load(file)
    body = load(file, allow_pickle=True).q_net.features_extractor.layer
    assert body[1] is body[2]


def naming(name):
    """A file whose extractor has this name."""
    file = saved(OWN["extractor"]())
    return altered(file, {"policy_kwargs": {"features_extractor_class": tagged("own_class", name)}})


def defined(module, name, monkeypatch):
    cls = type(name, (Squashed,), {"__module__": module})
    monkeypatch.setattr(sys.modules[module], name, cls, raising=False)
    return cls


def test_a_class_that_the_program_lacks_is_named_and_not_imported(tmp_path, monkeypatch):
    (tmp_path / "elsewhere.py").write_text(f"import {Squashed.__module__} as own\nclass Absent(own.Squashed): pass")
    monkeypatch.syspath_prepend(tmp_path)
    file = naming("elsewhere.Absent")
    with pytest.raises(ValueError, match=r"`elsewhere\.Absent`.*BaseFeaturesExtractor. Import or define it first"):
        DQN.load(file)
    assert type(load(file, policy_kwargs={"features_extractor_class": Squashed}).q_net.features_extractor) is Squashed
    assert "elsewhere" not in sys.modules
    assert type(load(file, allow_pickle=True).q_net.features_extractor).__name__ == "Absent"
    del sys.modules["elsewhere"]


@pytest.mark.parametrize(
    "entry",
    [
        {"policy_kwargs": {"features_extractor_class": tagged("own_class", "subprocess.Popen")}},
        {"policy_kwargs": {"optimizer_class": tagged("own_class", "torch.nn.modules.linear.Linear")}},
        {"learning_rate": tagged("own_class", "torch.nn.modules.linear.Linear")},
        {"policy_kwargs": {"a": tagged("own_object", {}, type="torch.fx.graph_module.GraphModule")}},
        {"explorer": tagged("own_object", {"act": 1}, type=f"{Cooling.__module__}.Cooling")},
    ],
)
def test_a_name_stands_only_for_what_belongs_there(entry):
    with pytest.raises(ValueError, match=r"no such subclass|no class belongs|may not make|more than the attributes"):
        load(altered(saved(small(DQN)), entry))


def test_a_scripts_class_is_found_where_it_is_now(monkeypatch):
    def found():
        return load(naming("__main__.Moved")).policy_kwargs["features_extractor_class"]

    imported = defined(Squashed.__module__, "Moved", monkeypatch)
    assert found() is imported
    defined("tests.helpers", "Moved", monkeypatch)
    with pytest.raises(ValueError, match=r"has 2 subclasses.*tests\.helpers.*only one"):
        found()
    cells = [defined("__main__", "Moved", monkeypatch) for _ in range(2)]  # A notebook's cell, run twice.
    assert found() is cells[1]


def test_classes_from_one_function_are_told_apart():
    def make():
        class Local(Squashed):
            pass

        return Local

    made = [make(), make()]
    for cls in made:
        loaded = load(saved(small(DQN, policy_kwargs={"features_extractor_class": cls})))
        assert type(loaded.q_net.features_extractor) is cls
    with pytest.raises(ValueError, match="has 2 subclasses"):  # As in a later run of the program.
        load(naming(f"{cls.__module__}.{cls.__qualname__}#0"))


def test_an_absent_subclass_is_named():
    header = json.dumps({"format": 2, "content": "model", "algorithm": "DQN", "subclass": "Absent"})
    file = altered(saved(small(DQN)), _sb3_ext=header)
    with pytest.raises(ValueError, match=r"saved by Absent, a subclass of DQN.*define it first.*`DQN\.load`"):
        load(file)
    assert type(DQN.load(file)) is DQN


def test_an_expert_needs_no_class_that_only_trained_it(tmp_path):
    entries = {"explorer": tagged("own_object", {}, type="absent.Rule"), "_state.behaviour": {":serialized:": ""}}
    file = altered(saved(small(DQN)), entries)
    (tmp_path / "expert.zip").write_bytes(file.getvalue())
    assert small(DQN, expert=tmp_path / "expert.zip").learn(12).num_timesteps == 12


@pytest.mark.parametrize(
    "function, tolerance",
    [
        (lambda left: 10 ** (-2 - 4 * (1 - left)), 1e-4),
        (lambda left: 0.5 ** int(7 * (1 - left)), 0),
        (lambda left: 0.1 if left > 0.3 else 0.2 if left == 0.3 else 0.0, 0),
        (lambda left: 1e-3 / left, 1e-3),
    ],
)
def test_a_table_follows_its_function(function, tolerance):
    table = load(saved(load(saved(small(DQN, learning_rate=function))))).lr_schedule
    for left in [*np.random.default_rng(0).uniform(0.01, 1, 2000).tolist(), 0.3 - 1e-12, 0.3 + 1e-12, 1.0]:
        assert table(left) == pytest.approx(function(left), rel=tolerance, abs=0)


def test_every_setting_that_takes_a_schedule_gets_a_table():
    assert {"learning_rate", "gamma", "priority_beta", "expert_prob", "bc_weight"} < schedule_tables.SETTINGS


def test_a_function_of_more_than_the_progress_is_left_undisturbed_and_pickled():
    calls = []
    model = small(DQN, learning_rate=lambda _: calls.append(1) or random.random() / len(calls))
    before = len(calls), random.getstate()
    file = saved(model)
    assert (len(calls), random.getstate()) == before
    with pytest.raises(ValueError, match=r"needs pickle for `learning_rate`.*allow_pickle=True.*`learning_rate=\.\.\."):
        load(file)
    assert load(file, learning_rate=0.1).lr_schedule(1) == 0.1
    assert load(file, allow_pickle=True).lr_schedule(1) < 1 / len(calls)


def test_a_function_that_fails_and_cannot_be_pickled_does_not_lose_the_model():
    lock = threading.Lock()
    model = small(DQN, learning_rate=lambda left: lock and math.sqrt(left - 0.75))
    with pytest.warns(UserWarning, match="`learning_rate`.*cannot be pickled"):
        loaded = load(saved(model))
    assert (weights(loaded) == weights(model)).all() and loaded.lr_schedule(1) == 0.5


@pytest.mark.parametrize("buffer_class", [None, StockBuffer, Counting])
def test_what_is_included_comes_back(buffer_class):
    model = small(DQN, replay_buffer_class=buffer_class).learn(12)
    model.seen, model.best = {1, 2}, th.ones(2)
    loaded = DQN.load(saved(model, include=["replay_buffer"]), Noise())
    assert (loaded.replay_buffer.rewards == model.replay_buffer.rewards).all() and loaded.replay_buffer.size() == 12
    assert loaded.seen == {1, 2} and loaded.best.equal(model.best)
    assert loaded.learn(3, reset_num_timesteps=False)._n_updates == 5


def test_subclasses_of_one_name_are_told_apart():
    other = type("Mine", (DQN,), {})
    assert [type(load(saved(small(cls)))) for cls in (Mine, other)] == [Mine, other]


@pytest.mark.parametrize(
    "file, is_users", [("/home/me/my-packages/nets.py", True), ("/opt/lib/site-packages/nets.py", False)]
)
def test_only_a_librarys_folder_makes_a_class_a_librarys(file, is_users, monkeypatch):
    monkeypatch.setitem(sys.modules, "nets", SimpleNamespace(__file__=file))
    assert (origin_of("nets") is Origin.PROJECT) == is_users
