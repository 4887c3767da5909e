"""`export_c`: the files compile as strict C99, and answer as `predict` does."""

import ctypes
import re
import shutil
import subprocess

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import A2C, A3C, C51, D4PG, DDPG, DQN, IQN, NAF, PPO, QRDQN, SAC, TD3, TQC, MaskablePPO, Rainbow
from sb3_ext.cli import main
from sb3_ext.offline import read_table
from tests.algorithms.test_structured_actions import CHOICES, NESTED, PUMP, Plant, pump_table, tiny
from tests.helpers import BRANCHES, Noise, box, small

pytest.importorskip("emx_onnx_cgen")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")]

STRICT = ["cc", "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wno-unused", "-Werror", "-fPIC"]
C_TYPES = {"float": np.float32, "double": np.float64, "uint8_t": np.uint8, "int32_t": np.int32, "bool": bool}
WIDE = box(3, 200, 900)
PARTS = spaces.Dict({"*/ level": WIDE, "mode": spaces.Discrete(4, start=-1), "time": spaces.Box(0, 1e9, (1,), float)})
SCALED = {"auto_scale": True}


class Compiled:
    """Compiles an exported policy, and calls it with the types and sizes that its header declares."""

    def __init__(self, path):
        subprocess.run([*STRICT, "-shared", path, "-o", path.with_suffix(".so"), "-lm"], check=True)
        self.header = path.with_suffix(".h").read_text()
        self.function = getattr(ctypes.CDLL(str(path.with_suffix(".so"))), path.stem.replace("-", "_"))
        sizes = dict(re.findall(r"#define (\w+_SIZE) (\d+)", self.header))
        declared = re.findall(r"(\w+) (\w+)\[(\w+_SIZE)\]", self.header)
        self.arrays = {name: np.zeros(int(sizes[size]), C_TYPES[kind]) for kind, name, size in declared}

    def __call__(self, observation, masks=None, episode_start=False):
        self.arrays["observation"][:] = observation
        if masks is not None:
            self.arrays["action_masks"][:] = masks
        arguments = [ctypes.c_void_p(array.ctypes.data) for array in self.arrays.values()]
        status = self.function(*arguments, *[ctypes.c_bool(episode_start)] * ("state" in self.arrays))
        return status, self.arrays["action"].copy()


def entries(space, value):
    if isinstance(space, spaces.Dict):
        return np.concatenate([entries(part, value[key]) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return np.concatenate([entries(*pair) for pair in zip(space, value, strict=True)])
    return np.ravel(value).astype(float)


def normalized(algorithm):
    return small(algorithm, VecNormalize(make_vec_env(lambda: Noise(WIDE, box(2, 0, 100))), clip_obs=1.5))


MODELS = {
    "DQN, images": lambda: small(DQN, Noise(spaces.Box(0, 255, (3, 36, 40), np.uint8)), "CnnPolicy"),
    "C51, Tuple": lambda: small(C51, Plant(CHOICES), **SCALED),
    "QRDQN, risk": lambda: small(QRDQN, Noise(WIDE, spaces.Discrete(3, start=5)), cvar_alpha=0.3, **SCALED),
    "IQN": lambda: small(IQN, Noise(spaces.Discrete(9))),
    "Rainbow, masks": lambda: small(Rainbow, Noise(PARTS, BRANCHES), "MultiInputPolicy", use_masking=True, **SCALED),
    "NAF": lambda: small(NAF, Noise(WIDE, spaces.Box(-3, 80, (2, 2))), **SCALED),
    "DDPG, VecNormalize": lambda: normalized(DDPG),
    "TD3": lambda: small(TD3, Plant(NESTED)),
    "D4PG": lambda: small(D4PG),
    "SAC, memory": lambda: small(SAC, Plant(PUMP), memory=2, batch_norm=True),
    "TQC": lambda: small(TQC, use_sde=True),
    "PPO": lambda: tiny(PPO, Plant(NESTED), memory=1),
    "MaskablePPO, memory": lambda: tiny(MaskablePPO, Noise(), memory=1),
    "A2C": lambda: tiny(A2C, Noise(box(3), spaces.MultiBinary(3))),
}


@pytest.mark.parametrize("name", [*MODELS, "A3C"])
def test_the_function_answers_as_predict(name, tmp_path):
    model = A3C("MlpPolicy", "CartPole-v1", seed=0) if name == "A3C" else MODELS[name]().learn(24)
    for weight in model.policy.parameters():  # So that the actions vary.
        weight.data += 0.3 * weight.data.new(weight.shape).normal_() / weight.shape[-1] ** 0.5
    model.export_c(tmp_path / "policy.c")
    policy = Compiled(tmp_path / "policy.c")
    space = model.observation_space
    normalizer = model.get_vec_normalize_env()
    space.seed(0)
    state = None
    for step in range(20):
        observation = space.sample()
        masks = None
        if "action_masks" in policy.arrays:
            masks = np.arange(policy.arrays["action_masks"].size) != step % 3
        options = {} if masks is None else {"action_masks": masks}
        seen = normalizer.normalize_obs(observation) if normalizer else observation
        expected, state = model.predict(seen, state, step % 7 == 0, deterministic=True, **options)
        status, action = policy(entries(space, observation), masks, step % 7 == 0)
        assert status == 0
        np.testing.assert_allclose(action, entries(model.action_space, expected), rtol=1e-3, atol=1e-3)

    # Nothing is written for an input that `predict` would refuse.
    before = {name: array.copy() for name, array in policy.arrays.items() if name in ("action", "state")}
    if policy.arrays["observation"].dtype != np.uint8:
        for bad in (np.nan, np.inf):
            assert policy(np.r_[bad, entries(space, observation)[1:]])[0] == 1
    if masks is not None:
        assert policy(entries(space, observation), masks=False)[0] == 1
    assert all((policy.arrays[name] == array).all() for name, array in before.items())


def test_the_command_names_the_tables_columns_and_two_policies_link_without_libc(tmp_path):
    hostile = "*/ #error ??/\nnäme\\"
    table = pump_table().rename(columns={"a": hostile, "b": "size"})
    logs = read_table(table, observations=[hostile, "size"], actions=["On", "load"], reward="profit")
    TD3.auto(None, action_space=PUMP, demonstrations=logs, policy_kwargs={"net_arch": [4]}).save(tmp_path / "model")
    assert not main(["export", str(tmp_path / "model.zip"), "--c", "-o", str(tmp_path / "heat-pump.c")])
    header = Compiled(tmp_path / "heat-pump.c").header
    assert "#define HEAT_PUMP_ACTION_ON 1" in header and "0 for 'OFF', 1 for 'ON'" in header
    assert "#define HEAT_PUMP_OBSERVATION_SIZE 2" in header and "#define HEAT_PUMP_OBSERVATION_SIZE_1 1" in header

    if shutil.which("nm"):
        subprocess.run([*STRICT, "-fno-stack-protector", "-c", "heat-pump.c"], check=True, cwd=tmp_path)
        listed = subprocess.run(["nm", "-g", "heat-pump.o"], check=True, cwd=tmp_path, capture_output=True, text=True)
        symbols = {line.split()[-1].lstrip("_") for line in listed.stdout.splitlines()}
        assert symbols - {"tanhf", "sqrtf", "fmaxf", "fminf", "GLOBAL_OFFSET_TABLE_"} == {"heat_pump"}

    (tmp_path / "heat-pump.h").write_text("mine")
    assert main(["export", str(tmp_path / "model.zip"), "--c", "-o", str(tmp_path / "heat-pump.c")])
    assert (tmp_path / "heat-pump.h").read_text() == "mine"


@pytest.mark.parametrize("name", ["2nd.c", "int.c", "round.c", 'a"b.c', "policy.h", "größe.c"])
def test_a_name_that_c_cannot_have_is_refused(name, tmp_path):
    with pytest.raises(ValueError, match="C function"):
        small(DQN).export_c(tmp_path / name)
    assert not list(tmp_path.iterdir())
