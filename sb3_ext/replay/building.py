"""Keeping a model's replay buffer in line with the model's settings.

The built-in buffer supports every setting. Another ``replay_buffer_class`` may not, and a setting that it would
silently ignore is an error. That is checked when the class is named, and again on the buffer itself, since the user
can load or assign a buffer and change settings later.
"""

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
    """Build the buffer that ``settings`` describe. Only HER's buffer needs ``env``."""
    buffer_class = settings.replay_buffer_class or ReplayBuffer
    keywords = dict(settings.replay_buffer_kwargs)
    if issubclass(buffer_class, ReplayBuffer):
        keywords.update({name: getattr(settings, name) for name in OPTIONS})
        keywords["gamma"] = settings.discount  # The present value, since `settings.gamma` may be a schedule.
    elif issubclass(buffer_class, HerReplayBuffer):
        if env is None:
            raise ValueError("HerReplayBuffer needs the environment: pass `env=` when loading the model")
        keywords["env"] = env
    keywords.update(device=settings.device, n_envs=n_envs, optimize_memory_usage=settings.optimize_memory_usage)
    return buffer_class(settings.buffer_size, observation_space, action_space, **keywords)


def apply_setting(buffer: Any, settings: Settings, name: str) -> None:
    """Pass the new value of the setting ``name`` on to ``buffer``, if the buffer depends on it."""
    if isinstance(buffer, NStepReplayBuffer):  # The built-in buffer is one too.
        if name == "n_steps":
            buffer.n_steps = settings.n_steps
        elif name == "gamma":
            buffer.gamma = settings.discount
    if name in ("prioritized", "priority_alpha", "priority_eps") and isinstance(buffer, ReplayBuffer):
        buffer._set_prioritization(settings.prioritized, settings.priority_alpha, settings.priority_eps)


def check_buffer_class(buffer_class: type, settings: Settings, algorithm: str) -> None:
    """Raise a ``ValueError`` if a buffer of this class, once built, would not follow ``settings``.

    :param algorithm: The name of the model's class, for the message.
    """
    if issubclass(buffer_class, ReplayBuffer):
        for name in OPTIONS:
            if name in settings.replay_buffer_kwargs:
                raise ValueError(f"Pass `{name}` to {algorithm} itself, not in `replay_buffer_kwargs`")
    else:
        n_steps = settings.replay_buffer_kwargs.get("n_steps")
        _reject_unsupported(buffer_class, settings, n_steps, has_priorities=False, has_masks=False)


def check_buffer(buffer: Any, settings: Settings, is_assigned: bool = False) -> None:
    """Raise a ``ValueError`` if an existing buffer does not follow ``settings``.

    :param is_assigned: A setting is being assigned and ``apply_setting`` comes next, so accept what that can change.
    """
    if isinstance(buffer, ReplayBuffer):
        has_priorities = buffer.prioritized or is_assigned
        if (settings.prioritized and not has_priorities) or (settings.use_masking and not buffer.use_masking):
            _reject_unsupported(type(buffer), settings, settings.n_steps, has_priorities, buffer.use_masking)
        return

    will_follow_n_steps = is_assigned and isinstance(buffer, NStepReplayBuffer)
    n_steps = settings.n_steps if will_follow_n_steps else getattr(buffer, "n_steps", 1)
    has_priorities = hasattr(buffer, "update_priorities")
    _reject_unsupported(type(buffer), settings, n_steps, has_priorities, has_masks=False)


def _reject_unsupported(
    buffer_class: type, settings: Settings, n_steps: int | None, has_priorities: bool, has_masks: bool
) -> None:
    """Raise an error that names each setting which the buffer lacks. The last three arguments describe the buffer."""
    is_built_in = issubclass(buffer_class, ReplayBuffer)
    is_unsupported = {
        "prioritized": settings.prioritized and not has_priorities,
        "n_steps": settings.n_steps not in (1, n_steps),
        "recency": settings.recency and not is_built_in,
        "use_masking": settings.use_masking and not has_masks,
        "demonstrations": settings.demonstrations is not None and not is_built_in,
    }
    names = [f"`{name}`" for name in is_unsupported if is_unsupported[name]]
    if names:
        raise ValueError(
            f"The buffer of `replay_buffer_class={buffer_class.__name__}` cannot honour {' or '.join(names)}. "
            "Drop the option, or let the model build sb3_ext's buffer."
        )
