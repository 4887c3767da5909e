"""What `speed.py` times. Run as a script, it is one library's process: a number for each request on standard input."""

import importlib
import math
import resource
import statistics
import sys
import tempfile
import time
import timeit
from dataclasses import dataclass, field
from functools import cached_property, partial

import gymnasium as gym
import numpy as np

ACROBOT = {
    "learning_rate": 6.3e-4,
    "batch_size": 128,
    "buffer_size": 50_000,
    "learning_starts": 0,
    "target_update_interval": 250,
    "train_freq": 4,
    "gradient_steps": -1,
    "exploration_fraction": 0.12,
    "exploration_final_eps": 0.1,
    "policy_kwargs": {"net_arch": [256, 256]},
}
QUANTILES = {**ACROBOT, "policy_kwargs": {"net_arch": [256, 256], "n_quantiles": 170}}
SMALL = {"batch_size": 100, "policy_kwargs": {"net_arch": [64, 64]}}
EXTRAS = {"double_q": True, "dueling": "avg", "prioritized": True, "n_steps": 3}


@dataclass
class Case:
    title: str
    algorithm: str
    env: str
    steps: int  # For each timing. SB3 takes a quarter of them.
    rivals: tuple[str, ...] = ("sb3",)
    shared: dict = field(default_factory=dict)
    ours: dict = field(default_factory=dict)
    kind: str = "learn"  # Or "callback", "usual", "full buffer", "vector", "eight" or "predict".
    network: str = ""  # What `policy_kwargs` changes.
    # Untimed steps first. With Adam, speed changes until about a thousand updates have passed.
    warm_up: int = 4000


CART, ARM, PENDULUM = "CartPole-v1", "Acrobot-v1", "Pendulum-v1"
CASES = {
    "dqn": Case("DQN CartPole, defaults", "DQN", CART, 800),
    "callback": Case("The same with a callback of your own", "DQN", CART, 800, kind="callback"),
    "usual-callbacks": Case("The same with the usual callbacks", "DQN", CART, 8000, ("sb3", "plain"), kind="usual"),
    "scale": Case("The same with `auto_scale`", "DQN", CART, 800, ("sb3", "unscaled"), ours={"auto_scale": True}),
    "extras": Case("The same with four extras, 10^6 stored", "DQN", CART, 800, ours=EXTRAS, kind="full buffer"),
    "vector": Case("The same on 64 environments", "DQN", CART, 20_480, kind="vector", warm_up=50_000),
    "silu": Case("The same with SiLU", "DQN", CART, 800, network="SiLU"),
    "adamw": Case("The same with AdamW", "DQN", CART, 800, network="AdamW"),
    "extractor": Case("The same with a residual extractor", "DQN", CART, 800, network="extractor"),
    "a2c": Case("A2C CartPole, defaults", "A2C", CART, 400, warm_up=1000),
    "ppo": Case("PPO CartPole, defaults", "PPO", CART, 2048, warm_up=8192),
    "ppo-callback": Case("PPO with a callback of your own", "PPO", CART, 2048, kind="callback", warm_up=8192),
    "ppo-usual-callbacks": Case("PPO with the usual callbacks", "PPO", CART, 8192, ("sb3", "plain"), kind="usual"),
    "ppo-extractor": Case("PPO with a residual extractor", "PPO", CART, 2048, network="extractor", warm_up=8192),
    "ppo-8": Case("PPO on 8 environments", "PPO", CART, 16_384, kind="eight", warm_up=16_384),
    "ppo-pendulum": Case("PPO Pendulum, defaults", "PPO", PENDULUM, 2048, warm_up=8192),
    "maskable-ppo": Case("MaskablePPO, defaults, 10 actions", "MaskablePPO", "Masked", 2048, warm_up=8192),
    "acrobot": Case("DQN Acrobot, zoo config", "DQN", ARM, 128, shared=ACROBOT, warm_up=1000),
    "qrdqn": Case("QR-DQN Acrobot, zoo's 170 quantiles", "QRDQN", ARM, 16, shared=QUANTILES, warm_up=100),
    "c51": Case("C51 CartPole, defaults", "C51", CART, 400, ()),
    "rainbow": Case("Rainbow CartPole, defaults", "Rainbow", CART, 400, ()),
    "iqn": Case("IQN CartPole, defaults", "IQN", CART, 200, ()),
    "board": Case("DQN, 3x3 convolution on a 4x10x10 board", "DQN", "Board", 200, network="convolution"),
    "pooling": Case("DQN, two convolutions and pooling on it", "DQN", "Board", 200, network="pooling"),
    "frames": Case("DQN, NatureCNN on 4x84x84 frames", "DQN", "Frames", 32, shared={"buffer_size": 5000}, warm_up=400),
    "naf": Case("NAF Pendulum, defaults", "NAF", PENDULUM, 300, (), warm_up=1000),
    "small-ddpg": Case("DDPG Pendulum, 64x64, batch 100", "DDPG", PENDULUM, 200, shared=SMALL, warm_up=1000),
    "small-td3": Case("TD3 Pendulum, 64x64, batch 100", "TD3", PENDULUM, 200, ("sb3", "rltools"), SMALL, warm_up=1000),
    "ddpg": Case("DDPG Pendulum, defaults: 400x300", "DDPG", PENDULUM, 16, warm_up=500),
    "td3": Case("TD3 Pendulum, defaults: 400x300", "TD3", PENDULUM, 16, warm_up=500),
    "small-sac": Case("SAC Pendulum, 64x64, batch 100", "SAC", PENDULUM, 200, shared=SMALL, warm_up=1000),
    "small-tqc": Case("TQC Pendulum, 64x64, batch 100", "TQC", PENDULUM, 200, shared=SMALL, warm_up=1000),
    "sac": Case("SAC Pendulum, defaults: 256x256", "SAC", PENDULUM, 24, warm_up=500),
    "predict": Case("`predict`, DQN CartPole", "DQN", CART, 800, kind="predict", warm_up=100),
}


class Board(gym.Env):
    """Random boards, with a tenth of their cells set."""

    observation_space, action_space = gym.spaces.Box(0, 1, (4, 10, 10), bool), gym.spaces.Discrete(6)
    boards = np.random.default_rng(0).random((1000, 4, 10, 10)) < 0.1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = int(self.np_random.integers(900))
        return self.boards[self.at].copy(), {}

    def step(self, action):
        self.at += 1
        return (
            self.boards[self.at].copy(),
            float(self.boards[self.at - 1, 0, 0, action]),
            self.at % 100 == 99,
            False,
            {},
        )


class Frames(Board):
    """Random frames."""

    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)

    @cached_property
    def boards(self):
        return np.random.default_rng(0).integers(0, 256, (1000, 4, 84, 84), np.uint8)

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward / 255, terminated, truncated, info


class Masked(gym.Env):
    """Random observations, in each of which about half of ten actions are allowed."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (10,)), gym.spaces.Discrete(10)
    observations = np.random.default_rng(0).uniform(-1, 1, (1000, 10)).astype(np.float32)
    masks = (observations > 0) | (np.arange(10) == 0)

    def action_masks(self):
        return self.masks[self.at]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = int(self.np_random.integers(900))
        return self.observations[self.at], {}

    def step(self, action):
        reward = float(self.observations[self.at, action])
        self.at += 1
        return self.observations[self.at], reward, self.at % 100 == 99, False, {}


def policy_kwargs(network: str) -> dict:
    import torch as th
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    class Residual(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 32)
            self.first, self.second, self.norm = (
                th.nn.Linear(*space.shape, 32),
                th.nn.Linear(32, 32),
                th.nn.LayerNorm(32),
            )

        def forward(self, observations):
            features = th.tanh(self.first(observations))
            return self.norm(features + th.nn.functional.gelu(self.second(features)))

    class Convolution(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 16 * 8 * 8)
            self.layer = th.nn.Conv2d(4, 16, 3)

        def forward(self, observations):
            return self.layer(observations).relu().flatten(1)

    class Pooling(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 32 * 5 * 5)
            self.layers = th.nn.Sequential(
                *(th.nn.Conv2d(4, 16, 3, padding=1), th.nn.ReLU(), th.nn.MaxPool2d(2)),
                *(th.nn.Conv2d(16, 32, 3, padding=1), th.nn.ReLU(), th.nn.Flatten()),
            )

        def forward(self, observations):
            return self.layers(observations)

    return {
        "pooling": {"features_extractor_class": Pooling},
        "convolution": {"features_extractor_class": Convolution, "net_arch": [128]},
        "SiLU": {"activation_fn": th.nn.SiLU},
        "AdamW": {"optimizer_class": th.optim.AdamW},
        "extractor": {"features_extractor_class": Residual},
    }[network]


def build(case: Case, library: str):
    from stable_baselines3.common.env_util import make_vec_env

    own_envs = {"Board": Board, "Frames": Frames, "Masked": Masked}
    env = own_envs[case.env]() if case.env in own_envs else case.env
    if case.kind == "eight":
        env = make_vec_env(env, 8)
    if case.kind == "vector":
        env = gym.make_vec(env, 64) if library != "sb3" else make_vec_env(env, 64)
    stock = "sb3_contrib" if case.algorithm in ("QRDQN", "TQC", "MaskablePPO") else "stable_baselines3"
    module = stock if library == "sb3" else "sb3_ext"
    settings = case.shared | (case.ours if library in ("ours", "other") else {})
    if case.network:
        settings["policy_kwargs"] = policy_kwargs(case.network)
    policy = "CnnPolicy" if case.env == "Frames" else "MlpPolicy"
    return getattr(importlib.import_module(module), case.algorithm)(policy, env, seed=0, **settings)


def fill(buffer) -> None:
    """Repeat the stored rows until the buffer is full, so that sampling misses the cache as in a long run."""
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        array = getattr(buffer, name)
        for start in range(buffer.pos, len(array), buffer.pos):
            array[start : start + buffer.pos] = array[: min(buffer.pos, len(array) - start)]
    buffer.full = True
    if getattr(buffer, "prioritized", False):
        buffer._priorities.add(0, buffer.buffer_size)


def torch_runner(case: Case, library: str):
    """A call that takes about so many steps and returns how many it took, and the model."""
    import torch as th
    from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback

    class Idle(BaseCallback):
        def _on_step(self) -> bool:
            return True

    th.set_num_threads(1)
    model = build(case, library).learn(case.warm_up)
    callback, observation = Idle() if case.kind == "callback" else None, model.observation_space.sample()
    has_usual_callbacks = case.kind == "usual" and library != "plain"
    if has_usual_callbacks:  # Neither has a turn while it is timed.
        callback = [EvalCallback(model.env, eval_freq=10**9), CheckpointCallback(10**9, tempfile.gettempdir())]
    if case.kind == "full buffer":
        fill(model.replay_buffer)

    def learn(steps: int) -> int:
        before = model.num_timesteps
        model.learn(steps, callback, reset_num_timesteps=False, progress_bar=has_usual_callbacks)
        return model.num_timesteps - before

    def predict(steps: int) -> int:
        return len([model.predict(observation, deterministic=True) for _ in range(steps)])

    return predict if case.kind == "predict" else learn, model


def rltools_runner(case: Case):
    """Its defaults are this case's. It compiles itself, and must not share a process with torch's MKL."""
    import rltools

    def make_env():
        (env := gym.wrappers.RescaleAction(gym.make(case.env), -1, 1)).reset(seed=0)
        return env

    state = rltools.TD3(make_env, enable_evaluation=False, STEP_LIMIT=10**6).State(0)

    def learn(steps: int) -> int:
        return len([state.step() for _ in range(steps)])

    learn(case.warm_up)
    return learn, None


def multiplications(instruction) -> int:
    """Count those in one instruction of a recording."""
    name = getattr(instruction.function, "name", None) or instruction.function.__name__
    entries = instruction.arguments
    if name == "multiply_in_torch":
        return math.prod(entries[0].shape) * entries[2].shape[1]
    # For each kernel: how many products it computes, and where their three sizes start among its arguments.
    products = {
        "product": (1, 9),
        "indirect_product": (1, 9),
        "chosen_outputs": (1, 5),
        "chosen_outputs_backward": (2, 7),
    }
    times, first = products.get(name, (0, 0))
    return times and times * math.prod(entries[first : first + 3])


def seconds_per_multiplication(engine) -> float:
    """Time large, dense matrix products in torch or in our kernel, whichever is faster on this processor."""
    import torch as th

    side = 256
    n_products = 16  # So many that the call around them costs next to nothing.

    def power(square):
        result = square
        for _ in range(n_products):
            result = result @ square
        return result

    square = np.full((side, side), 1 / side, np.float32)  # Every power of it equals it, so nothing overflows.
    in_torch = partial(power, th.from_numpy(square))
    in_kernel = partial(engine.run, power, square)
    medians = []
    for call in (in_torch, in_kernel):
        times = timeit.repeat(call, number=1, repeat=21)
        medians.append(statistics.median(times))
    return min(medians) / (n_products * side**3)


def unavoidable_seconds(run, model, steps: int) -> float:
    """For each step: in the environment, and in matrix products at the rate of a large one."""
    seconds, work = 0.0, 0

    def timed(step):
        def call(action):
            nonlocal seconds
            start = time.perf_counter()
            result = step(action)
            seconds += time.perf_counter() - start
            return result

        return call

    def counting(size: int):
        def count() -> None:
            nonlocal work
            work += size

        return count

    engine = model._trainer.rule().engine
    for recordings in engine.recordings.values():
        for program in (recording.program for recording in recordings):
            program.steps.append(counting(sum(map(multiplications, program.instructions))))
    vector = getattr(model.env, "vector", None)
    for env in [vector] if vector else [monitor.env for monitor in model.env.envs]:
        env.step = timed(env.step)
    taken = run(steps)
    return (seconds + work * seconds_per_multiplication(engine)) / taken


def serve(case: Case, library: str) -> None:
    run, model = rltools_runner(case) if library == "rltools" else torch_runner(case, library)
    steps = case.steps // (4 if library == "sb3" else 1)
    for request in map(str.strip, sys.stdin):
        if request == "memory":
            answer = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        elif request == "limit":
            answer = 1e6 * unavoidable_seconds(run, model, steps)
        else:
            start = time.perf_counter()
            taken = run(steps)
            answer = 1e6 * (time.perf_counter() - start) / taken
        print("answer", answer, flush=True)


if __name__ == "__main__":
    serve(CASES[sys.argv[1]], sys.argv[2])
