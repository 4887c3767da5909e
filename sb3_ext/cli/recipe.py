"""Write the program that rebuilds a model's environment, loads the model and scores it.

An export runs this program to get its score, and the model card shows it. So a reader can repeat the score.
"""

import ast
import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from sb3_ext.cli import privacy
from sb3_ext.utils.type_aliases import State


class WithheldText(NamedTuple):
    """Text that is not published, and the name of the argument that held it."""

    argument: str
    value: str


@dataclass(frozen=True)
class _EnvironmentVariable:
    """A placeholder for withheld text. Its ``repr`` is the code that reads the text from an environment variable."""

    name: str
    is_bytes: bool

    def __repr__(self) -> str:
        code = f"os.environ[{self.name!r}]"
        return f"os.fsencode({code})" if self.is_bytes else code


@dataclass
class Recipe:
    """How to build a model's environment. The fields are published, under these names, in ``config.json``.

    :param packages: Modules to import first, for the user's environments, wrappers and classes.
    :param env_wrapper: As in a zoo config, like ``vec_env_wrapper`` and ``frame_stack``.
    :param variables: The environment variables that the program reads. ``withhold`` fills this in.
    """

    env_id: str
    env_kwargs: dict[str, object] = field(default_factory=dict)
    packages: list[str] = field(default_factory=list)
    env_wrapper: object = None
    vec_env_wrapper: object = None
    frame_stack: int | None = None
    variables: list[str] = field(default_factory=list)

    @property
    def needs_zoo(self) -> bool:
        """Whether the program imports rl_zoo3."""
        has_wrappers = bool(self.env_wrapper or self.vec_env_wrapper)
        return has_wrappers or any(name.startswith("rl_zoo3") for name in self.packages)

    def withhold(self, permission: privacy.Permission) -> dict[str, WithheldText]:
        """Put an environment variable in place of each text among the arguments, unless it may be published.

        :return: The text that each variable stands for, by the variable's name.
        """
        withheld: dict[str, WithheldText] = {}

        def replace(names: privacy.Names, text: str | bytes) -> object:
            if permission.covers(names):
                return text
            argument = names[-1]
            variable = re.sub(r"\W", "_", f"ENV_{argument}".upper(), flags=re.ASCII)
            while variable in withheld:
                variable += f"_{len(withheld) + 1}"
            withheld[variable] = WithheldText(argument, os.fsdecode(text))
            return _EnvironmentVariable(variable, isinstance(text, bytes))

        def replace_in_values(named: dict[str, object]) -> dict[str, object]:
            return {name: privacy.replace_text(value, replace, (name,)) for name, value in named.items()}

        def replace_in_wrappers(wrappers: object) -> object:
            # A zoo config gives a wrapper's name, a dict from that name to its arguments, or a list of either.
            if isinstance(wrappers, list):
                return [replace_in_wrappers(wrapper) for wrapper in wrappers]
            if isinstance(wrappers, dict):
                return replace_in_values(wrappers)
            return wrappers

        self.env_kwargs = replace_in_values(self.env_kwargs)
        self.env_wrapper = replace_in_wrappers(self.env_wrapper)
        self.vec_env_wrapper = replace_in_wrappers(self.vec_env_wrapper)
        self.variables = list(withheld)
        return withheld

    def loading_code(self, source: str, allow_pickle: bool, normalization: State | None) -> str:
        """Write a program that leaves the environment in ``env`` and the model in ``model``.

        :param source: What the program gives to ``sb3_ext.load``.
        :param normalization: The statistics in the model's file.
        """
        lines = [*self._import_lines(), "", *self._env_lines(normalization)]
        pickle_argument = ", allow_pickle=True" if allow_pickle else ""
        lines.append(f"model = sb3_ext.load({_literal(source)}, env=env{pickle_argument})")
        return "\n".join(lines)

    def _import_lines(self) -> list[str]:
        lines = []
        if self.variables:
            lines.append("import os")
        lines.append("import sb3_ext")
        for name in self.packages:
            if not all(part.isidentifier() for part in name.split(".")):
                raise ValueError(f"{name!r} is not the name of a module. Give one such as my_package.envs.")
            lines.append(f"import {name}")
        lines.append("from stable_baselines3.common.env_util import make_vec_env")
        if self.env_wrapper or self.vec_env_wrapper:
            lines.append("from rl_zoo3 import get_wrapper_class")
        if self.frame_stack:
            lines.append("from stable_baselines3.common import vec_env")
        return lines

    def _env_lines(self, normalization: State | None) -> list[str]:
        arguments = [_literal(self.env_id)]
        if self.env_kwargs:
            arguments.append(f"env_kwargs={_literal(self.env_kwargs)}")
        if self.env_wrapper:
            arguments.append(f"wrapper_class=get_wrapper_class({_literal({'env_wrapper': self.env_wrapper})})")
        lines = [f"env = make_vec_env({', '.join(arguments)})"]
        if self.vec_env_wrapper:
            lines.append(f"env = get_wrapper_class({_literal({'env_wrapper': self.vec_env_wrapper})})(env)")
        if self.frame_stack:
            # The zoo normalises before it stacks. `load` fills in the statistics of a `VecNormalize` that it finds,
            # but would put a new one outside the stack.
            if normalization and normalization.get("vec_normalize", True):
                kept = {name: normalization[name] for name in ("norm_obs", "norm_obs_keys", "clip_obs", "epsilon")}
                lines.append(f"env = vec_env.VecNormalize(env, training=False, norm_reward=False, **{_literal(kept)})")
            lines.append(f"env = vec_env.VecFrameStack(env, {_literal(self.frame_stack)})")
        return lines


def scoring_code(episodes: int, seed: int) -> str:
    """Write the lines that follow ``Recipe.loading_code``, and leave the score in ``mean`` and ``std``."""
    return (
        f"model.set_random_seed({seed})\n"
        f"returns = sb3_ext.evaluate(model, model.get_env(), n_episodes={episodes})\n"
        "mean, std = returns.mean(), returns.std()\n"
        'print(f"Mean return: {mean:.2f} +/- {std:.2f}")'
    )


def _literal(value: object) -> str:
    """Write a plain value as Python source. Anything whose ``repr`` is not a literal is an error."""
    _check_plain(value)
    return repr(value)


def _check_plain(value: object) -> None:
    # A subclass of a container may have any `repr`, so only the exact types are looked into.
    if type(value) is dict:
        for key_and_item in value.items():
            _check_plain(key_and_item)
    elif type(value) is list or type(value) is tuple or type(value) is set:
        for item in value:
            _check_plain(item)
    elif not isinstance(value, _EnvironmentVariable):
        try:
            ast.literal_eval(repr(value))
        except (ValueError, SyntaxError):
            raise ValueError(
                f"A model card can only build an environment from plain values, not {value!r:.200}. "
                "Register an environment that has this value built in, and give its id as --env."
            ) from None
