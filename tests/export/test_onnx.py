"""`export_onnx`: onnxruntime's answers are those of `predict`."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch.nn import functional

import sb3_ext
from sb3_ext import A2C, D4PG, DQN, IQN, NAF, QRDQN, SAC, TQC, Rainbow, load
from sb3_ext.cli import main
from tests.algorithms.test_structured_actions import PUMP, Plant
from tests.helpers import BRANCHES, Noise, action_space_for, box, small

pytestmark = pytest.mark.slow

WIDE, IMAGE = box(3, 200, 900), spaces.Box(0, 255, (36, 40, 3), np.uint8)
MIXED = spaces.Dict(linear=WIDE, mode=spaces.Discrete(4, start=-1), dials=spaces.MultiDiscrete([2, 3]))
SCALED = {"auto_scale": True}
# The class, the spaces, the policy, options, and whether there is a VecNormalize.
CASES = {
    "branches": (Rainbow, MIXED, BRANCHES, "MultiInputPolicy", {**SCALED, "use_masking": True}, False),
    "risk": (QRDQN, WIDE, spaces.Discrete(3, start=5), "MlpPolicy", {"cvar_alpha": 0.3, "dueling": "max"}, True),
    "implicit": (IQN, spaces.Discrete(9), spaces.Discrete(3), "MlpPolicy", {"cvar_alpha": 0.5}, False),
    "images": (DQN, IMAGE, spaces.Discrete(3), "CnnPolicy", SCALED, False),
    "naf": (NAF, MIXED, spaces.Box(-3, 80, (2, 2)), "MultiInputPolicy", {}, True),
    "d4pg": (D4PG, WIDE, box(2, 0, 100), "MlpPolicy", {}, False),
    "sac": (SAC, WIDE, box(2, 0, 100), "MlpPolicy", {**SCALED, "batch_norm": True}, False),
    "tqc, gsde": (TQC, box(3), box(2), "MlpPolicy", {"use_sde": True}, False),
    "a2c": (A2C, box(3), BRANCHES, "MlpPolicy", {}, False),
    "a2c, clipped": (A2C, WIDE, box(2, -0.1, 0.3), "MlpPolicy", {}, True),
}


def assert_portable(content, opset=17):
    file = onnx.load_from_string(content)
    assert (file.ir_version, [(each.domain, each.version) for each in file.opset_import]) == (8, [("", opset)])
    for fact in (Path(sb3_ext.__file__).parents[1], sys.prefix, th.__version__, "pkg.torch"):
        assert str(fact).encode() not in content


@pytest.mark.filterwarnings("ignore:.*VecNormalize")
@pytest.mark.parametrize("name", CASES)
def test_the_file_answers_as_predict(name):
    algorithm, space, actions, policy, options, normalizes = CASES[name]
    env = make_vec_env(lambda: Noise(space, actions))
    env = VecNormalize(env, norm_obs_keys=["linear"] if space is MIXED else None, clip_obs=1.5) if normalizes else env
    model = A2C(policy, env, seed=0) if algorithm is A2C else small(algorithm, env, policy, **options)
    model.learn(15)
    for parameter in model.policy.parameters():  # So that the actions vary.
        parameter.data += th.randn_like(parameter) * (0.02 if space is IMAGE else 0.7) * (parameter.ndim > 1)
    model.save(saved := io.BytesIO())
    load(saved).export_onnx(file := io.BytesIO())
    onnx.checker.check_model(file.getvalue(), full_check=True)
    assert_portable(file.getvalue())
    session, seen = onnxruntime.InferenceSession(file.getvalue()), set()

    @settings(max_examples=12)
    @given(st.integers(0, 2**31), st.integers(1, 9))
    def check(seed, size):
        space.seed(seed)
        samples, masks = [space.sample() for _ in range(size)], {}
        raw = {key: np.stack([each[key] for each in samples]) for key in space} if space is MIXED else np.stack(samples)
        if options.get("use_masking"):
            masks["action_masks"] = (np.random.default_rng(seed).random((size, 9)) < 0.5) | np.isin(range(9), [0, 3, 5])
        observations = env.normalize_obs(raw) if normalizes else raw
        expected = model.predict(observations, deterministic=True, **masks)[0]
        seen.update(row.tobytes() for row in expected)
        for layout in [raw, raw.transpose(0, 3, 1, 2).copy()] if space is IMAGE else [raw]:
            inputs = {**(raw if space is MIXED else {"observation": layout}), **masks}
            action, valid = session.run(["action", "valid"], inputs)
            assert action.shape == expected.shape and valid.tolist() == [True] * size
            np.testing.assert_allclose(action, expected, atol=2e-3)
            if algorithm not in (A2C, NAF, D4PG, SAC, TQC):
                np.testing.assert_allclose(
                    session.run(["q_values"], inputs)[0], model.q_values(observations), atol=1e-3
                )

    check()
    assert len(seen) > 1 or space is IMAGE


def answers(model, observations):
    model.export_onnx(file := io.BytesIO())
    return onnxruntime.InferenceSession(file.getvalue()).run(None, {"observation": observations})


@pytest.mark.parametrize("algorithm, dtype", [(DQN, np.float64), (DQN, np.int64), (D4PG, np.float64)])
def test_wide_observations_keep_their_precision(algorithm, dtype):
    space = spaces.Box(10**10, 10**10 + 50, (2,), dtype, seed=0)
    model = small(algorithm, Noise(space, action_space_for(algorithm)), auto_scale=True).learn(40)
    raw = np.stack([space.sample() for _ in range(6)])
    expected = model.q_values(raw) if algorithm is DQN else model.predict(raw)[0]
    assert len(np.unique(expected, axis=0)) > 3  # In float32 they would all be one observation.
    np.testing.assert_allclose(answers(model, raw)[-2], expected, atol=1e-4)


def test_the_statistics_of_gymnasiums_wrapper_are_in_the_file():
    env = NormalizeObservation(Noise(WIDE))
    small(DQN, env).learn(40).save(saved := io.BytesIO())
    raw = np.random.default_rng(0).uniform(200, 900, (6, 3)).astype(np.float32)
    env.update_running_mean, model = False, load(saved, normalize=False)
    np.testing.assert_allclose(answers(model, raw)[1], model.q_values(env.observation(raw)), atol=1e-4)


def changed_in_opset_18(x):
    first, _, last = x.chunk(3, dim=1)
    grid = functional.interpolate(functional.pad(functional.mish(x), (1, 3)).reshape(-1, 1, 3, 4), scale_factor=2.0)
    return th.cat([first.logsumexp(1, keepdim=True), last.norm(dim=1, keepdim=True), grid.amax(2).mean(1)[:, 2:]], 1)


def new_in_opset_18(x):
    return functional.fold(x.reshape(-1, 4, 2), (2, 4), 2, stride=2).flatten(1)


def test_the_files_values_are_without_munchausens_bonus_as_the_models_are():
    model = small(DQN, Noise(box(8)), munchausen=True)
    observations = np.random.default_rng(0).random((5, 8), np.float32)
    np.testing.assert_allclose(answers(model, observations)[1], model.q_values(observations), atol=1e-4)


@pytest.mark.parametrize("function, opset", [(changed_in_opset_18, 17), (new_in_opset_18, 18)])
def test_a_network_of_the_users_gets_the_oldest_opset_that_has_its_operators(function, opset):
    class Own(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 8)

        def forward(self, observations):
            return function(observations)

    model = small(DQN, Noise(box(8)), policy_kwargs={"features_extractor_class": Own})
    model.export_onnx(file := io.BytesIO())
    assert_portable(file.getvalue(), opset)
    observations = np.random.default_rng(0).random((5, 8), np.float32)
    (values,) = onnxruntime.InferenceSession(file.getvalue()).run(["q_values"], {"observation": observations})
    np.testing.assert_allclose(values, model.q_values(observations), atol=1e-5)


def test_the_command_needs_no_environment_and_the_file_no_torch(tmp_path):
    model = small(DQN).learn(12)
    model.save(tmp_path / "model")
    assert not main(["export", str(tmp_path / "model.zip"), "--onnx", "-o", str(tmp_path / "policy.onnx")])
    program = """import sys, onnxruntime
print(onnxruntime.InferenceSession("policy.onnx").run(["q_values"], {"observation": [[1, 0, 1]]})[0][0, 2])
assert "torch" not in sys.modules"""
    printed = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, check=True).stdout
    assert float(printed) == pytest.approx(model.q_values(np.array([1, 0, 1]))[2], abs=1e-5)


def test_what_the_file_cannot_hold_is_refused(tmp_path):
    class Contrary(DQN):
        def predict(self, observation, **options):
            return (0, None) if observation[0] > 75 else super().predict(observation, **options)

    class Logarithmic(VecNormalize):
        def normalize_obs(self, observations):
            return np.arcsinh(observations)

    with pytest.raises(ValueError, match="predict` is code of your own"):
        small(Contrary).export_onnx(tmp_path / "model")
    with pytest.raises(ValueError, match="normalize_obs` is code of your own"):
        small(DQN, Logarithmic(make_vec_env(Noise))).export_onnx(tmp_path / "model")
    with pytest.raises(ValueError, match="'action'"):
        small(DQN, Noise(spaces.Dict(action=box())), "MultiInputPolicy").export_onnx(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_each_part_of_a_dict_action_is_an_output():
    model = small(SAC, Plant(PUMP)).learn(20)
    model.export_onnx(file := io.BytesIO())
    session = onnxruntime.InferenceSession(file.getvalue())
    assert [output.name for output in session.get_outputs()] == ["action/load", "action/on", "valid"]
    observations = np.random.default_rng(0).uniform(-1, 1, (9, 2)).astype(np.float32)
    loads, switches, _ = session.run(None, {"observation": observations})
    expected, _ = model.predict(observations)
    np.testing.assert_allclose(loads, expected["load"], rtol=1e-5)
    np.testing.assert_array_equal(switches, expected["on"], strict=True)


@pytest.mark.parametrize("options", [{"use_sde": True}, {"backend": "torch"}])
def test_a_policy_is_exported_straight_after_an_update_on_torch(options, tmp_path):
    model = sb3_ext.PPO("MlpPolicy", Noise(box(3), box(2)), n_steps=16, batch_size=16, seed=0, **options).learn(16)
    observations = np.ones((1, 3), np.float32)
    model.export_onnx(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    actions, *_ = session.run(None, {"observation": observations})
    np.testing.assert_allclose(actions, model.predict(observations, deterministic=True)[0], atol=1e-5)
