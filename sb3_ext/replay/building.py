"""The buffer that a model's settings describe, and whether another one can honour them."""

from typing import Any

from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.her import HerReplayBuffer

from sb3_ext.replay.buffer import OPTIONS, ReplayBuffer
from sb3_ext.settings import Settings


def empty_buffer(
    settings: Settings, observation_space: spaces.Space, action_space: spaces.Space, n_envs: int, env: VecEnv | None
) -> Any:
    keywords, kind = dict(settings.replay_buffer_kwargs), settings.replay_buffer_class or ReplayBuffer
    if issubclass(kind, ReplayBuffer):
        keywords.update({name: getattr(settings, name) for name in OPTIONS}, gamma=settings.discount)
    elif issubclass(kind, HerReplayBuffer):
        if env is None:
            raise ValueError("HerReplayBuffer needs the environment: pass `env=` when loading the model")
        keywords["env"] = env
    keywords.update(device=settings.device, n_envs=n_envs, optimize_memory_usage=settings.optimize_memory_usage)
    return kind(settings.buffer_size, observation_space, action_space, **keywords)


def apply_setting(buffer: Any, settings: Settings, name: str) -> None:
    """Bring a buffer in line with a setting that was assigned."""
    if name in ("n_steps", "gamma") and isinstance(buffer, NStepReplayBuffer):
        setattr(buffer, name, settings.discount if name == "gamma" else settings.n_steps)
    elif name in ("prioritized", "priority_alpha", "priority_eps") and isinstance(buffer, ReplayBuffer):
        buffer._prioritize(settings.prioritized, settings.priority_alpha, settings.priority_eps)


def check_class(kind: type, settings: Settings, algorithm: str) -> None:
    """For a buffer that is still to be built."""
    if issubclass(kind, ReplayBuffer):
        for name in settings.replay_buffer_kwargs.keys() & set(OPTIONS):
            raise ValueError(f"Pass `{name}` to {algorithm} itself, not in `replay_buffer_kwargs`")
    else:
        _refuse(kind, settings, settings.replay_buffer_kwargs.get("n_steps"), prioritized=False, has_masks=False)


def check_buffer(buffer: Any, settings: Settings, is_assigned: bool = False) -> None:
    """For one that exists. With ``is_assigned``, ``apply_setting`` is about to follow."""
    if isinstance(buffer, ReplayBuffer):
        if settings.prioritized > (buffer.prioritized or is_assigned) or settings.use_masking > buffer.use_masking:
            _refuse(type(buffer), settings, settings.n_steps, buffer.prioritized or is_assigned, buffer.use_masking)
    else:
        follows = is_assigned and isinstance(buffer, NStepReplayBuffer)
        n_steps = settings.n_steps if follows else getattr(buffer, "n_steps", 1)
        _refuse(type(buffer), settings, n_steps, hasattr(buffer, "update_priorities"), has_masks=False)


def _refuse(kind: type, settings: Settings, n_steps: int | None, prioritized: bool, has_masks: bool) -> None:
    lacks = {
        "prioritized": settings.prioritized and not prioritized,
        "n_steps": settings.n_steps not in (1, n_steps),
        "recency": settings.recency and not issubclass(kind, ReplayBuffer),
        "use_masking": settings.use_masking and not has_masks,
        "demonstrations": settings.demonstrations is not None and not issubclass(kind, ReplayBuffer),
    }
    if names := [f"`{name}`" for name, is_lacking in lacks.items() if is_lacking]:
        raise ValueError(
            f"The buffer of `replay_buffer_class={kind.__name__}` cannot honour {' or '.join(names)}. "
            "Drop the option, or let the model build sb3_ext's buffer."
        )
