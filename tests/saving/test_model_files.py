import base64
import io
import json
import os
import pickle
import platform
import random
import signal
import subprocess
import sys
import zipfile
from collections import OrderedDict, deque

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.utils import LinearSchedule, set_random_seed
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import A2C, C51, DDPG, DQN, IQN, NAF, QRDQN, Rainbow, load
from sb3_ext.policies import ImpalaCNN
from sb3_ext.saving import archive as archive_module
from sb3_ext.saving import codec, state_keys
from tests.helpers import CONTINUOUS, DISCRETE, Counter, Noise, box, small, weights

pytestmark = pytest.mark.slow


def members(source):
    with zipfile.ZipFile(source) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def altered(source, data=None, compression=zipfile.ZIP_STORED, **replaced):
    """A copy of an archive, with entries of `data` updated and members replaced or, for None, removed."""
    contents = members(source)
    contents["data"] = json.dumps({**json.loads(contents["data"]), **(data or {})})
    result = io.BytesIO()
    with zipfile.ZipFile(result, "w", compression) as archive:
        for name, content in {**contents, **replaced}.items():
            if content is not None:
                archive.writestr(name, content)
    return result


class Mark:
    """Unpickling this makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)

    def entry(self):
        return {":type:": "mark", ":serialized:": base64.b64encode(pickle.dumps(self)).decode()}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.zip"
    small(DQN, prioritized=True, param_noise=True).learn(30).save(path)
    return path


IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
BUILT_IN = {
    **{algorithm.__name__: lambda algorithm=algorithm: small(algorithm) for algorithm in DISCRETE + CONTINUOUS},
    "noise": lambda: small(
        DDPG, make_vec_env("Pendulum-v1", 2), action_noise=NormalActionNoise(np.zeros(1), np.ones(1))
    ),
    "schedules": lambda: small(NAF, learning_rate=LinearSchedule(1e-3, 0, 1), action_noise_std="sigmoid(start=0.2)"),
    "classes": lambda: small(C51, policy_kwargs={"activation_fn": th.nn.ELU, "optimizer_class": th.optim.RMSprop}),
    "image": lambda: small(QRDQN, Noise(IMAGE), "CnnPolicy", policy_kwargs={"features_extractor_class": ImpalaCNN}),
    "her": lambda: small(DQN, BitFlippingEnv(4), "MultiInputPolicy", replay_buffer_class=HerReplayBuffer),
    "left out": lambda: small(DDPG, expert=lambda o: o[:, :2], param_noise=True, param_noise_metric=lambda *_: 0.2),
}


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_options_need_no_pickle_and_load_finds_the_class(name, tmp_path, monkeypatch):
    model = BUILT_IN[name]().learn(14)
    model.save(tmp_path / "model")
    assert b":serialized:" not in members(tmp_path / "model.zip")["data"]
    for function in ("load", "loads"):
        monkeypatch.setattr(pickle, function, None)
    loaded = load(tmp_path / "model")
    assert type(loaded) is type(model) and (weights(loaded) == weights(model)).all()
    assert (loaded.observation_space, loaded.policy_kwargs) == (model.observation_space, model.policy_kwargs)
    observation = model.observation_space.sample()
    np.testing.assert_array_equal(*(m.predict(observation, deterministic=True)[0] for m in (loaded, model)))


def test_sb3_reads_the_parameters(saved):
    _, parameters, _ = load_from_zip_file(saved)
    assert parameters.keys() == {"policy", "policy.optimizer"}


LEAVES = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.text()),
    st.floats(width=32).map(np.float32),
    st.integers(-9, 9).map(np.int16),
    st.lists(st.floats(), max_size=3).map(np.array),
    st.sampled_from(
        [":kind:", ":serialized:", th.nn.Tanh, np.dtype("uint8"), spaces.MultiBinary([2, 3]), spaces.MultiBinary(2)]
    ),
    st.sampled_from(
        [spaces.Dict([("z", box()), ("a", spaces.Discrete(2, start=-1))]), spaces.MultiDiscrete([2, 3], start=[1, 1])]
    ),
    st.sampled_from(
        [spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(np.arange(3), 9, dtype=np.int8), spaces.Box(0, 1, (2,), bool)]
    ),
)
KEYS = st.one_of(st.integers(), st.text(), st.sampled_from([":kind:", ":serialized:", (1, 2)]))
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        *(st.lists(inner, max_size=3).map(kind) for kind in (list, tuple, lambda items: deque(items, 5))),
        *(st.dictionaries(KEYS, inner, max_size=3).map(kind) for kind in (dict, OrderedDict)),
    ),
)


@given(st.lists(VALUES, min_size=5, max_size=5))
def test_values_come_back_with_their_types(value):
    encoder = codec.Encoder()
    text = json.dumps(encoder.encode(value), allow_nan=False)
    assert repr(codec.Decoder(encoder.arrays.get).decode(json.loads(text))) == repr(value)


def test_numpy_numbers_tuples_and_integer_keys_in_a_model(tmp_path):
    keywords = {"net_arch": (4, 4), "optimizer_kwargs": {"eps": np.float64(1e-5), "betas": (np.float64(0.8), 0.9)}}
    model = small(DQN, policy_kwargs=keywords, learning_rate=np.float64(1e-3), gamma=np.float32(0.5)).learn(15)
    model.notes = {1: (2, 3)}
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert repr(loaded.policy_kwargs) == repr(keywords) and loaded.notes == {1: (2, 3)}
    assert loaded.policy.optimizer.param_groups[0]["betas"] == (0.8, 0.9)


def test_five_rounds_change_nothing():
    model, texts = small(QRDQN, make_vec_env(Noise, 4), target_update_interval=100, param_noise=True).learn(60), []
    for _ in range(5):
        model.save(file := io.BytesIO())
        model = load(file, model.get_env(), force_reset=False)
        texts.append(json.loads(members(file)["data"]))
    assert model.target_update_interval == 100 and texts[1] == texts[4]


def test_a_pickled_entry_does_not_run(saved, tmp_path):
    mark = Mark(tmp_path / "mark")
    file = altered(saved, {"gamma": mark.entry()})
    with pytest.raises(ValueError, match="needs pickle for `gamma`"):
        load(file)
    with pytest.raises(ValueError, match="needs pickle"):
        DQN.load(file)
    load(file, gamma=0.5)
    for legacy in (False, True):
        th.save({"weight": mark}, tensors := io.BytesIO(), _use_new_zipfile_serialization=not legacy)
        with pytest.raises(ValueError, match="more than tensors"):
            load(altered(saved, **{"policy.pth": tensors.getvalue()}), allow_pickle=True)
    assert not os.path.exists(mark.path)
    load(altered(saved, {"extra": mark.entry()}), allow_pickle=True)
    assert os.path.exists(mark.path)  # So it would have.


def test_a_file_cannot_choose_what_is_opened_or_written(saved, tmp_path):
    names = {
        "tensorboard_log": str(tmp_path / "logs"),
        "expert": "absent.zip",
        "demonstrations": "a.npz",
        "env": "os:x",
    }
    with pytest.warns(UserWarning, match="`tensorboard_log`.*not kept"):
        load(altered(saved, names), Noise()).learn(12)
    assert not (tmp_path / "logs").exists()


def tagged(kind, value, **more):
    return {":kind:": kind, "value": value, **more}


SOFTMAX = "torch.nn.modules.activation.Softmax"


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    "change, message",
    [
        ({"data": {"policy_class": tagged("class", "os.system")}}, "not on the list"),
        ({"data": {"action_noise": tagged("object", {}, type="Popen")}}, "not on the list"),
        ({"data": {"predict": 1}}, "not an attribute that a file may set"),
        ({"data": {"_sb3_policies": {"optimizer": "x"}}}, "not an attribute that a file may set"),
        ({"data": {"notes": nested(40)}}, "nesting is past the limit"),
        ({"data": {"policy_kwargs": {"net_arch": [10**5, 10**5]}}}, "too large for its weights"),
        ({"data": {"policy_kwargs": {"net_arch": [1] * 10**5}}}, "too large for its weights"),
        (
            {"data": {"policy_kwargs": {"net_arch": [10**5] * 2, "activation_fn": tagged("own_class", SOFTMAX)}}},
            "too large for its weights",
        ),
        ({"data": {"policy_kwargs": {"net_arch": [8, 9]}}}, "do not fit"),
        ({"data": {"n_envs": 10**9}}, "`n_envs`"),
        (
            {"data": {"observation_space": tagged("space", {"low": 0, "high": 1, "shape": [10**6] * 2}, type="Box")}},
            "limit",
        ),
        ({"data": {"notes": tagged("array", "arrays/0.npy")}}, "referred to twice"),
        ({"_sb3_ext": '{"format": 4}'}, "format version 4.*Upgrade"),
        ({"_sb3_ext": "[" * 10**5}, "nesting"),
        ({"_sb3_ext": None}, "lacks its header"),
        ({"policy.pth": None}, "lacks `data` or `policy.pth`"),
        ({"policy.optimizer.pth": None}, "policy.optimizer.pth"),
        ({"padding": bytes(150 * 2**20), "compression": zipfile.ZIP_DEFLATED}, "would unpack to"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(saved, change, message):
    with pytest.raises(ValueError, match=message):
        load(altered(saved, **change))


def test_an_array_cannot_declare_more_than_it_holds(saved):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (10**12,)}
    )
    with pytest.raises(ValueError, match="not the array"):
        load(altered(saved, **{"arrays/0.npy": header.getvalue()}))


def test_moments_of_another_shape_are_refused(saved):
    state = th.load(io.BytesIO(members(saved)["policy.optimizer.pth"]))
    state["state"][0]["exp_avg"] = th.zeros(1)
    th.save(state, file := io.BytesIO())
    with pytest.raises(ValueError, match="shapes of the weights"):
        load(altered(saved, **{"policy.optimizer.pth": file.getvalue()}))


def test_a_truncated_or_corrupted_file_is_refused_or_unharmed(saved, tmp_path):
    rng, content, path, expected = (
        np.random.default_rng(0),
        saved.read_bytes(),
        tmp_path / "bad.zip",
        weights(load(saved)),
    )
    refused = 0
    for attempt in range(150):
        damaged, at = bytearray(content), rng.integers(len(content))
        damaged[at] ^= 1 << rng.integers(8)
        path.write_bytes(content[:at] if attempt % 5 == 0 else damaged)
        try:
            assert (weights(load(path)) == expected).all() and attempt % 5
        except ValueError as error:
            assert str(path) in str(error)
            refused += 1
    assert refused > 120


@pytest.mark.filterwarnings("ignore")
def test_any_altered_entry_gives_a_value_error_or_a_model(saved):
    rng, names = np.random.default_rng(0), list(json.loads(members(saved)["data"]))
    junk = [None, -1, 10**30, "x", [], {}, [[1]], {"a": 1}, tagged("class", "Tanh"), tagged("tuple", 1)]
    outcomes = set()
    for name in names * 2:
        try:
            outcomes.add(type(load(altered(saved, {name: junk[rng.integers(len(junk))]}), Noise())))
        except ValueError:
            outcomes.add(ValueError)
    assert outcomes == {DQN, ValueError}


def test_missing_files_and_wrong_classes_say_so(saved, tmp_path):
    with pytest.raises(FileNotFoundError, match=f"no file {tmp_path}/nope.zip$"):
        DQN.load(tmp_path / "nope.zip")
    with pytest.raises(ValueError, match="was saved by DQN, not by C51"):
        C51.load(saved)
    small(Rainbow).save(tmp_path / "rainbow")
    with pytest.raises(ValueError, match="was saved by Rainbow"):
        C51.load(tmp_path / "rainbow")
    with pytest.raises(ValueError, match="Observation spaces do not match"):
        load(saved, Counter())


def test_an_image_model_takes_no_buffer_memory_to_predict(tmp_path):
    small(DQN, Noise(IMAGE), "CnnPolicy").save(tmp_path / "model")
    model = load(tmp_path / "model", buffer_size=10**15)
    assert model.action_space.contains(model.predict(IMAGE.sample())[0])


@pytest.mark.parametrize("method", ["save", "save_replay_buffer"])
def test_a_failed_write_leaves_the_old_file(method, tmp_path, monkeypatch):
    def disk_full(*_, **__):
        raise OSError("No space left on device")

    model = small(DQN).learn(12)
    getattr(model, method)(tmp_path / "file.bin")
    before = (tmp_path / "file.bin").read_bytes()
    monkeypatch.setattr(np.lib.format, "write_array", disk_full)
    with pytest.raises(OSError, match="No space"):
        getattr(model.learn(12), method)(tmp_path / "file.bin")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_a_killed_save_leaves_the_old_file(saved, tmp_path):
    (tmp_path / "model.zip").write_bytes(saved.read_bytes())
    code = """
import os, signal, torch, sb3_ext
model = sb3_ext.load("model")
torch.save = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
model.save("model")
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=False).returncode == -signal.SIGKILL
    assert (tmp_path / "model.zip").read_bytes() == saved.read_bytes()


def test_saving_follows_links_keeps_permissions_and_makes_folders(tmp_path):
    model, target = small(DQN), tmp_path / "new" / "model.zip"
    model.save(target)
    target.chmod(0o600)
    (tmp_path / "link.zip").symlink_to(target)
    model.learn(12).save(tmp_path / "link.zip")
    assert load(target).num_timesteps == 12 and target.stat().st_mode & 0o777 == 0o600


def test_vec_normalize_statistics_travel_with_the_model(tmp_path):
    def score(model, env):
        env.seed(0)
        return evaluate_policy(model, env, 1)[0]

    env = VecNormalize(make_vec_env("Pendulum-v1", 2), clip_obs=3)
    model = small(NAF, env).learn(100)
    model.save(tmp_path / "model")
    env.training = False
    late = load(tmp_path / "model")
    late.set_env(make_vec_env("Pendulum-v1", 2))
    for loaded in (load(tmp_path / "model", make_vec_env("Pendulum-v1", 2)), late):
        assert score(loaded, loaded.get_env()) == score(model, env)
        assert loaded.get_env().obs_rms.count == env.obs_rms.count
        assert loaded.learn(10).get_env().obs_rms.count > env.obs_rms.count


def test_cvar_can_be_changed_at_load(tmp_path):
    small(QRDQN).save(tmp_path / "model")
    model, observations = load(tmp_path / "model", cvar_alpha=0.2), np.random.default_rng(0).normal(0, 9, (99, 3))
    worst = model.return_distribution(observations)[0].min(axis=2).argmax(axis=1)
    assert (model.predict(observations, deterministic=True)[0] == worst).all()
    assert (model.q_values(observations).argmax(axis=1) != worst).any()


def test_optimiser_overrides_win(saved):
    optimizer = load(saved, policy_kwargs={"optimizer_kwargs": {"eps": 0.5}}).policy.optimizer
    assert optimizer.param_groups[0]["eps"] == 0.5 and optimizer.state
    optimizer = load(saved, policy_kwargs={"optimizer_class": th.optim.AdamW}).policy.optimizer
    assert optimizer.param_groups[0]["weight_decay"] == 0.01 and not optimizer.state


def test_iqn_takes_another_number_of_quantiles(tmp_path):
    small(IQN).save(tmp_path / "model")
    assert load(tmp_path / "model", n_quantiles=64).return_distribution(np.zeros(3))[0].shape == (3, 64)


def test_a_users_own_vec_normalize(tmp_path):
    trained = VecNormalize(make_vec_env(Noise), clip_obs=1)
    small(DQN, trained).learn(30).save(tmp_path / "model")
    fresh, used = (VecNormalize(make_vec_env(Noise)) for _ in range(2))
    load(tmp_path / "model", fresh)
    assert fresh.clip_obs == 1 and (fresh.obs_rms.var == trained.obs_rms.var).all()
    used.obs_rms.update(np.random.default_rng(0).normal(50, 1, (25, 3)))
    with pytest.raises(ValueError, match="other statistics"):
        load(tmp_path / "model", used)


def test_new_runs_from_one_unseeded_file_differ(tmp_path):
    small(DQN, Counter(), seed=None, learning_starts=99).save(tmp_path / "model")
    first, second = (load(tmp_path / "model", Counter()).learn(60).replay_buffer.actions for _ in range(2))
    assert (first != second).any()


def test_what_could_not_be_loaded_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(archive_module, "MAX_JSON_BYTES", 100_000)
    model = small(DQN)
    model.notes = "x" * 100_000
    with pytest.raises(ValueError, match="`notes` is too large"):
        model.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_any_part_and_key_can_be_saved():
    states = {"driver": {"steps": 3, "new": 1}, "new": {"key": (1, 2)}}
    entries = {"gamma": 0.5, **state_keys.as_entries(states)}
    assert state_keys.take_states(entries) == states and entries == {"gamma": 0.5}


@pytest.mark.parametrize("loader", [load, DQN.load])
def test_a_misspelt_override_raises(loader, saved):
    with pytest.raises(TypeError, match=r"no argument `learning_rte`\. Did you mean `learning_rate`"):
        loader(saved, learning_rte=0.5)
    with pytest.raises(TypeError, match="Did you mean `learning_rate`"):
        loader(saved, custom_objects={"learning_rte": 0.5})
    assert loader(saved, custom_objects={"learning_rate": 0.5, "clip_range": 0, "lr_schedule": 0}).lr_schedule(1) == 0.5


def draws():
    return random.random(), np.random.random(), th.rand(1).item(), th.initial_seed()


@pytest.mark.parametrize("how", ["seeded", "unseeded", "override", "expert", "refused"])
def test_load_leaves_the_global_generators_alone(how, saved):
    model = small(DQN)
    set_random_seed(5)
    expected = draws()
    set_random_seed(5)
    if how == "expert":
        model.expert = saved
    elif how == "refused":
        with pytest.raises(ValueError, match="do not fit"):
            load(saved, policy_kwargs={"net_arch": [3]})
    else:
        load(saved, Noise(), **{"seeded": {}, "unseeded": {"seed": None}, "override": {"seed": 1}}[how])
    assert draws() == expected


@pytest.mark.parametrize("algorithm", [A2C, DDPG])
def test_a_seeded_model_trains_on_repeatably_whatever_was_drawn_since(algorithm):
    noise = NormalActionNoise(np.zeros(2), np.ones(2))  # Like A2C, it draws from a global generator.
    model = A2C("MlpPolicy", Noise(), seed=0) if algorithm is A2C else small(DDPG, action_noise=noise)
    model.learn(15).save(file := io.BytesIO())
    models = [load(file, Noise(action_space=model.action_space), **given) for given in ({}, {}, {"seed": 1})]
    first, second, other = (weights(each.learn(15)) for each in models)
    assert (first == second).all() and (first != other).any()


def test_a_file_tells_nothing_of_the_machine(tmp_path):
    small(DQN, tensorboard_log=str(tmp_path / "logs")).save(file := io.BytesIO())
    assert not [text for text in (tmp_path.name, platform.release(), "GPU") if text.encode() in file.getvalue()]
    (model := small(DQN)).rule = lambda: 1
    model.save(pickled := io.BytesIO())
    code = base64.b64decode(json.loads(members(pickled)["data"])["rule"][":serialized:"])
    assert os.path.dirname(__file__).encode() not in code and load(pickled, allow_pickle=True).rule() == 1
    assert np.__version__.encode() in members(file)["system_info.txt"]
    with pytest.warns(UserWarning, match="Pass `tensorboard_log=`"):
        assert load(file, Noise()).tensorboard_log is None


def test_a_log_folder_inside_the_current_one_is_kept(tmp_path, monkeypatch):
    pytest.importorskip("tensorboard")
    monkeypatch.chdir(tmp_path)
    for folder, kept in [("./logs/", "./logs/"), (tmp_path / "logs", "logs"), ("../logs", None), (".git/x", None)]:
        small(DQN, tensorboard_log=folder).save(file := io.BytesIO())
        assert DQN.load(file).tensorboard_log == kept
        assert DQN.load(altered(file, {"tensorboard_log": str(folder)})).tensorboard_log == kept


def test_a_seed_given_after_load_wins():
    A2C("MlpPolicy", Counter(), seed=0).save(file := io.BytesIO())
    models = [load(file, Counter()) for _ in range(2)]
    first, second = (model.set_random_seed(seed) or weights(model.learn(15)) for seed, model in enumerate(models))
    assert (first != second).any()


def test_a_loaded_models_seed_comes_before_the_first_reset(saved):
    class Global(Noise):
        def reset(self, **options):
            starts.append(np.random.random())
            return super().reset(**options)

    starts = []
    for _ in range(2):
        np.random.random()
        load(saved, Global()).learn(0)
        np.random.seed()
    assert starts[0] == starts[1]
