"""Runs that use only the released interface, so that any version of the package can make them.

As a script, it makes them all with whichever version it imports, and leaves their files in a folder.
"""

import pickle
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import A2C, C51, DDPG, DQN, IQN, NAF, QRDQN, Rainbow
from sb3_ext.experts import record
from sb3_ext.exploration import Explorer
from sb3_ext.policies import Head, Learned
from sb3_ext.replay import ReplayBuffer
from tests.envs import CONTINUOUS, Noise, action_space_for, box, small, stop_at, weights

STEPS, STOP = 240, 134


def rule(observations, action_masks=None):
    return (observations[:, 0] > 0).astype(int) if action_masks is None else action_masks.argmax(axis=1)


def steer(observations):
    return observations[:, :2]


def users_classes():
    """Made here so that they are pickled whole, with the paths of their bases."""

    class Expectile(Head):
        def q_values(self, outputs):
            return outputs[..., 0]

        def learn(self, outputs, next_outputs, rewards, discounts):
            errors = rewards + discounts * next_outputs[:, 0] - outputs[:, 0]
            return Learned((0.3 - (errors < 0).float()).abs() * errors**2, errors.abs())

    class Cautious(DQN):
        def make_head(self):
            return Expectile(1)

    class Cooling(Explorer):
        acts = 0

        def act(self, step):
            self.acts += 1
            return np.argmax(self.acts * step.q_values() + step.rng.gumbel(size=(step.n_envs, 3)), axis=1)

    class Policy(DQN.policy_aliases["MlpPolicy"]):
        pass

    class Buffer(ReplayBuffer):
        pass

    return Cautious, {"policy": Policy, "explorer": Cooling, "replay_buffer_class": Buffer}


def _off_policy(algorithm, backend, n_envs=1, normalized=False, demonstrated=False, space=None, **options):
    def make():
        return Noise(space, action_space_for(algorithm))

    env = make_vec_env(make, n_envs)
    if demonstrated:
        options |= {"demonstrations": record(steer if algorithm in CONTINUOUS else rule, make(), 3, seed=0)}
        options |= {"pretrain_steps": 9}
    options = {"learning_rate": "lin_0.003", "train_freq": 4, "target_update_interval": 6, **options}
    return small(algorithm, VecNormalize(env) if normalized else env, backend=backend, buffer_size=100, **options)


def _cases():
    replay = {"prioritized": True, "n_steps": 3, "n_envs": 2}
    for algorithm in (DQN, C51, QRDQN, IQN, Rainbow, NAF, DDPG):
        variants = {"plain": {}, "demonstrations": {"demonstrated": True, "normalized": True, **replay}}
        if algorithm in CONTINUOUS:
            noise = OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2))
            variants["expert"] = {"expert": steer, "param_noise": True, "action_noise": noise, **replay}
            variants["own"] = {"covariance": "diag", "huber_delta": 0.5}
            if algorithm is DDPG:
                variants["own"] = {"critic_learning_rate": 0.01, "actor_learning_starts": 50, "action_noise_std": 0.2}
                variants["expert"]["q_filter"] = True
        else:
            variants["expert"] = {"expert": rule, "param_noise": True, "noisy": False, "use_masking": True, **replay}
            variants["own"] = {"dueling": "max", "noisy": True, **({} if algorithm is DQN else {"cvar_alpha": 0.4})}
            variants["own"]["double_q" if issubclass(algorithm, C51) else "munchausen"] = True
        for backend in ("torch", "auto"):
            for name, options in variants.items():
                yield f"{algorithm.__name__}-{backend}-{name}", (algorithm, backend, options)


OFF_POLICY = dict(_cases())
ACTOR_CRITIC = {
    "A2C-plain": ({}, None),
    "A2C-epsilon": ({"exploration_eps": 0.5, "exploration_eps_jitter": 0.1, "normalize_advantage": True}, None),
    "A2C-sde": ({"use_sde": True, "sde_sample_freq": 2}, box(2)),
}
NAMES = [*OFF_POLICY, *ACTOR_CRITIC, "images", "users-classes"]


def build(name):
    if name in ACTOR_CRITIC:
        options, action_space = ACTOR_CRITIC[name]
        return A2C("MlpPolicy", make_vec_env(lambda: Noise(action_space=action_space), 2), seed=0, **options)
    if name == "images":
        return _off_policy(DQN, "auto", space=spaces.Box(0, 255, (2, 36, 36), np.uint8), policy="CnnPolicy")
    if name == "users-classes":
        algorithm, options = users_classes()
        return _off_policy(algorithm, "auto", prioritized=True, **options)
    algorithm, backend, options = OFF_POLICY[name]
    return _off_policy(algorithm, backend, **pickle.loads(pickle.dumps(options)))


def interrupted(name, folder):
    """Save a run part of the way through."""
    model = build(name)
    model.learn(STOP) if isinstance(model, A2C) else model.learn(STEPS, stop_at(STOP))
    model.save(folder / "model")
    if name == "users-classes":
        (folder / "buffer.pkl").write_bytes(cloudpickle.dumps(model.replay_buffer))
    elif not isinstance(model, A2C):
        model.save_replay_buffer(folder / "buffer")
        model.policy.save(folder / "policy")
    (folder / "context").write_bytes(cloudpickle.dumps((type(model), model.get_env().unwrapped)))


def resumed(name, folder):
    algorithm, env = pickle.loads((folder / "context").read_bytes())
    again = {"expert": steer if algorithm in CONTINUOUS else rule} if name.endswith("expert") else {}
    model = algorithm.load(folder / "model", env, force_reset=False, **again)
    if algorithm is not A2C:
        model.load_replay_buffer(folder / "buffer")
    return model.learn(STEPS - model.num_timesteps, reset_num_timesteps=False)


if __name__ == "__main__":
    th.set_num_threads(1)
    for name in NAMES:
        folder = Path(sys.argv[1], name)
        interrupted(name, folder)
        np.savez(folder / "weights", whole=weights(build(name).learn(STEPS)), resumed=weights(resumed(name, folder)))
