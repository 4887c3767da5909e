"""Parse command lines, with errors that are short and name the nearest match.

The same code serves this package's parsers and those of the zoo's scripts. All use of argparse's private names is here.
"""

import argparse
import ast
import re
from collections.abc import Iterable
from typing import NoReturn

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from sb3_ext.utils.checks import integer, nearest
from sb3_ext.zoo import imports

# Up to this size, a float such as 1e5 stands for exactly one whole number.
_LARGEST_EXACT_INTEGER = 2**53


class UsageError(ValueError):
    """A mistake in the command line itself."""


def parse(parser: argparse.ArgumentParser, verb: str, arguments: list[str]) -> argparse.Namespace:
    """Parse as ``parser.parse_args`` does, with three differences.

    A mistake raises ``UsageError``, a whole number may be written as ``1e5``, and a flag that takes a list may be
    given more than once.
    """
    parser.prog = f"sb3-ext {verb}"
    parser.error = _raise_usage_error  # type: ignore[method-assign]
    parser.register("type", int, _whole_number)
    for action in set(actions_by_flag(parser).values()):
        if action.nargs == "+":
            action.__class__ = _accumulating(type(action))
    args, unknown = parser.parse_known_args(arguments)
    if unknown:
        hint = nearest(unknown[0].partition("=")[0], actions_by_flag(parser))
        raise UsageError(f"`{verb}` takes no `{unknown[0]}`.{hint}")
    return args


def actions_by_flag(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    """Give a parser's options under each of their flags, such as ``-n`` and ``--n-timesteps``."""
    return parser._option_string_actions


def _raise_usage_error(message: str) -> NoReturn:
    """Raise argparse's message, where argparse would print the whole usage and exit."""
    invalid_choice = re.search(r"invalid choice: '(.*)' \(choose from (.*)\)", message)
    if invalid_choice:
        given, choices = invalid_choice.groups()
        message += "." + nearest(given.lower(), re.findall(r"[\w-]+", choices))
    raise UsageError(message)


def _whole_number(text: str) -> int:
    return integer(-_LARGEST_EXACT_INTEGER, _LARGEST_EXACT_INTEGER)(text)


def _accumulating(action_class: type[argparse.Action]) -> type:
    """Make a subclass for one option that joins the lists of a repeated flag. argparse would keep only the last."""
    all_values: list[object] = []

    def call(
        action: argparse.Action,
        parser: argparse.ArgumentParser,
        args: argparse.Namespace,
        values: list[object],
        flag: str,
    ) -> None:
        all_values.extend(values)
        action_class.__call__(action, parser, args, list(all_values), flag)

    return type(action_class.__name__, (action_class,), {"__call__": call})


def reject_flags(parser: argparse.ArgumentParser, args: argparse.Namespace, flags: Iterable[str], reason: str) -> None:
    """Raise ``UsageError`` if any of these flags was given. Flags that the parser lacks are skipped.

    :param reason: The rest of the message, after the flag.
    """
    for flag in flags:
        action = actions_by_flag(parser).get(flag)
        if action is not None and getattr(args, action.dest) != action.default:
            raise UsageError(f"{flag} {reason}")


# ---- Options that several verbs share


def add_env_options(parser: argparse.ArgumentParser, required: bool) -> None:
    """Add ``--env``, ``--env-kwargs`` and ``--gym-packages``."""
    parser.add_argument("--env", required=required, help="the environment's id")
    parser.add_argument(
        "--env-kwargs", nargs="+", type=_name_and_literal, default=[], metavar="NAME:VALUE", help="for its constructor"
    )
    add_gym_packages(parser)


def add_gym_packages(parser: argparse.ArgumentParser) -> None:
    """Add ``--gym-packages``, which names the user's modules."""
    parser.add_argument(
        "--gym-packages",
        nargs="+",
        default=[],
        metavar="MODULE",
        help="modules to import, for your environments, wrappers and classes",
    )


def add_allow_pickle(parser: argparse.ArgumentParser) -> None:
    """Add ``--allow-pickle``."""
    parser.add_argument("--allow-pickle", action="store_true", help="trust files whose pickles can run any code")


def _name_and_literal(text: str) -> tuple[str, object]:
    name, _, value = text.partition(":")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        raise argparse.ArgumentTypeError(f"{text!r} must be a name and a Python value, as in g:9.8") from None


def env_spec(env_id: str, packages: list[str]) -> EnvSpec:
    """Import the user's modules, and then find an environment's registration or raise ``UsageError``."""
    for package in packages:
        imports.import_users_module(package)
    if env_id not in gym.registry:
        hint = nearest(env_id, gym.registry)
        raise UsageError(
            f"There is no environment `{env_id}`.{hint} If a module registers it, name that with --gym-packages."
        )
    return gym.registry[env_id]
