"""What the code on top of the algorithms may ask of a class or a model, beyond its public members."""

import inspect
from collections.abc import Callable, Collection, Iterable
from functools import cache
from typing import Any

from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext._checks import checked, flag, nearest, optional
from sb3_ext._spaces import Observations
from sb3_ext.saving import gym_statistics, normalization
from sb3_ext.saving.codec import Encoder, NotData
from sb3_ext.settings import DECLARED, declared_in

# The public classes, by the names that files give them.
ALGORITHMS: dict[str, Any] = {}


def register(cls: Any) -> Any:
    ALGORITHMS[cls.__name__] = cls
    return cls


def built_in_class(cls: type) -> Any:
    """This class, or for a user's subclass the one of ours that it extends."""
    return next(parent for parent in cls.__mro__ if parent.__module__.startswith("sb3_ext."))


def option_names(cls: Any) -> set[str]:
    """The keywords that the constructor takes, through all its ``**options``."""
    constructors = [vars(parent)["__init__"] for parent in cls.__mro__[:-1] if "__init__" in vars(parent)]
    own = [function for function in constructors if not function.__module__.startswith("stable_baselines3.")]
    parameters = (parameter for function in own for parameter in inspect.signature(function).parameters.values())
    named = {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)} - {"self"}
    return named | declared_in(*cls._option_groups).keys()


@cache
def setting_names(cls: Any) -> tuple[str, ...]:
    options = option_names(built_in_class(cls))
    return tuple(name for name in DECLARED if name in options)


def check_names(cls: type, names: Iterable[str], also: Iterable[str] = ()) -> None:
    known = option_names(cls) | set(also)
    for name in sorted(set(names) - known):
        raise TypeError(f"{cls.__name__} has no argument `{name}`.{nearest(name, known)}")


def has_built_in_networks(model: Any) -> bool:
    """Whether no class or object of the user's has a part in building the policy."""
    try:
        Encoder().encode([model.policy_class, model.policy_kwargs])
    except NotData:
        return False
    return True


def discount_of(model: Any) -> float:
    """The model's ``gamma``; of a schedule, the value that it has reached."""
    return model._parts.settings.discount


def normalization_of(model: Any) -> dict[str, Any] | None:
    """All the statistics of the wrappers that a model was trained under, as a file holds them."""
    if hasattr(model, "_parts"):
        return model._normalization or normalization.joined(model._vec_normalize_env, model._parts.gym_watch.state())
    if not hasattr(model, "get_vec_normalize_env"):
        return None
    return normalization.joined(model.get_vec_normalize_env(), gym_statistics.Statistics(model.get_env()).read())


def observation_statistics(model: Any) -> dict[str, Any] | None:
    """The state of a ``VecNormalize`` that turns raw observations into those that a model was trained on, whichever
    wrapper did that in training. None if they are the same.
    """
    return normalization.for_observations(normalization_of(model))


def normalizer_of(model: Any) -> Callable[[Observations], Observations] | None:
    """What applies a model's ``observation_statistics``. Give its results to ``predict`` inside ``as_trained``."""
    if type(wrapper := getattr(model, "_vec_normalize_env", None)) not in (VecNormalize, type(None)):
        return wrapper.normalize_obs  # type: ignore[union-attr]  # A subclass may have its own way.
    state = observation_statistics(model)
    return None if state is None else normalization.detached(state).normalize_obs


def finish_loading(model: Any, is_stock: bool, normalize: bool | None, overrides: Collection[str]) -> None:
    """What both ways of loading do last."""
    model._check_given(overrides)
    model._parts.intake.normalizes = normalize = checked("normalize", normalize, optional(flag))
    if normalize and (state := observation_statistics(model)) is not None:
        seen, space = state["obs_rms"], model.observation_space
        pairs = [(seen[key], space[key]) for key in seen] if isinstance(seen, dict) else [(seen, space)]
        if any(each.mean.shape != part.shape for each, part in pairs):
            raise ValueError(
                "`normalize=True` cannot be used: another wrapper reshaped the observations after they were "
                "normalised. Pass `env=` wrapped in that same order, and take them from `model.get_env()`."
            )
    elif normalize and is_stock:
        raise ValueError("`normalize=True` needs statistics, and SB3 saves none with a model: pass `env=` with them")
