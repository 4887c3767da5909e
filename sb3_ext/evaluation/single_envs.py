"""Reaching the single environments inside a vector environment, whichever process they live in."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_ext.envs.gymnasium_vector import FromVectorEnv


class SingleEnv:
    """The attributes of one environment and of its wrappers.

    :param call: Calls a method of the outermost wrapper, given the method's name and arguments.
    :param local: That wrapper itself, if it lives in this process.
    """

    def __init__(self, call: Callable[..., Any], local: gym.Env | None = None):
        self.call = call
        self.local = local

    @classmethod
    def in_this_process(cls, env: gym.Env) -> "SingleEnv":
        """Give access to an environment that lives in this process."""
        return cls(lambda name, *arguments: env.get_wrapper_attr(name)(*arguments), env)

    def has(self, name: str) -> bool:
        """Tell whether the environment or any of its wrappers has this attribute."""
        return self.call("has_wrapper_attr", name)

    def get(self, name: str) -> Any:
        """Read an attribute from the outermost layer that has it."""
        return self.call("get_wrapper_attr", name)

    def set(self, name: str, value: object) -> None:
        """Set an attribute on the outermost layer that has it."""
        self.call("set_wrapper_attr", name, value)

    def starting_at(self, name: str) -> "SingleEnv":
        """Skip to the outermost layer that has the attribute ``name``, so that no wrapper hides its other attributes.

        That is possible only in this process. For an environment in another, nothing is skipped.
        """
        layer = self.local
        if layer is None:
            return self
        while isinstance(layer, gym.Wrapper) and not hasattr(layer, name):
            layer = layer.env
        return SingleEnv.in_this_process(layer)


def single_envs(env: VecEnv) -> list[SingleEnv] | None:
    """Return the environments inside ``env``, or None if it is not made of single ones that can be reached."""
    core = env.unwrapped
    vector = core.core if isinstance(core, FromVectorEnv) else core
    if vector.num_envs != env.num_envs:  # A wrapper has split or joined them.
        return None
    if isinstance(vector, DummyVecEnv | SyncVectorEnv):
        return [SingleEnv.in_this_process(single_env) for single_env in vector.envs]
    if isinstance(vector, SubprocVecEnv):
        return [SingleEnv(partial(_call_subprocess, vector, index)) for index in range(env.num_envs)]
    if isinstance(vector, AsyncVectorEnv):
        return [SingleEnv(partial(_call_async, vector, index)) for index in range(env.num_envs)]
    return None


def _call_subprocess(vector: SubprocVecEnv, index: int, name: str, *arguments: object) -> Any:
    return vector.env_method(name, *arguments, indices=index)[0]


def _call_async(vector: AsyncVectorEnv, index: int, name: str, *arguments: object) -> Any:
    # Every worker gets the call, and an error would end them all. So an attribute counts only if each has it.
    answers = vector.call(name, *arguments)
    return all(answers) if name == "has_wrapper_attr" else answers[index]
