"""Arguments, with errors that are short and name the nearest match. All use of argparse's private names is here."""

import argparse
import ast
import re
from collections.abc import Iterable
from typing import NoReturn

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from sb3_ext.utils.checks import integer, nearest
from sb3_ext.zoo import imports


class UsageError(ValueError):
    """A mistake in the command line itself."""


def parse(parser: argparse.ArgumentParser, verb: str, arguments: list[str]) -> argparse.Namespace:
    """``parser.parse_args``, for our parsers and the zoo's alike."""

    def error(message: str) -> NoReturn:
        if choice := re.search(r"invalid choice: '(.*)' \(choose from (.*)\)", message):
            message += "." + nearest(choice[1].lower(), re.findall(r"[\w-]+", choice[2]))
        raise UsageError(message)

    parser.prog = f"sb3-ext {verb}"
    parser.error = error  # type: ignore[method-assign]
    parser.register("type", int, _whole_number)
    for action in {action for action in options(parser).values() if action.nargs == "+"}:
        action.__class__ = _adding_up(type(action))
    args, unknown = parser.parse_known_args(arguments)
    if unknown:
        hint = nearest(unknown[0].partition("=")[0], options(parser))
        raise UsageError(f"`{verb}` takes no `{unknown[0]}`.{hint}")
    return args


def options(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    """By flag."""
    return parser._option_string_actions


def _adding_up(cls: type[argparse.Action]) -> type:
    """Of a list that is given twice, such as ``--hyperparams``, argparse would keep only the second."""
    given: list[object] = []

    def call(
        action: argparse.Action,
        parser: argparse.ArgumentParser,
        args: argparse.Namespace,
        values: list[object],
        flag: str,
    ) -> None:
        given.extend(values)
        cls.__call__(action, parser, args, list(given), flag)

    return type(cls.__name__, (cls,), {"__call__": call})


def refuse(parser: argparse.ArgumentParser, args: argparse.Namespace, flags: Iterable[str], reason: str) -> None:
    """Flags that would be ignored. Those that the parser lacks are passed over."""
    for flag in flags:
        action = options(parser).get(flag)
        if action is not None and getattr(args, action.dest) != action.default:
            raise UsageError(f"{flag} {reason}")


def _whole_number(text: str) -> int:
    return integer(-(2**53), 2**53)(text)  # Also written as 1e5.


def add_env_options(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument("--env", required=required, help="the environment's id")
    what = "for its constructor"
    parser.add_argument("--env-kwargs", nargs="+", type=_keyword, default=[], metavar="NAME:VALUE", help=what)
    add_gym_packages(parser)


def add_gym_packages(parser: argparse.ArgumentParser) -> None:
    what = "modules to import, for your environments, wrappers and classes"
    parser.add_argument("--gym-packages", nargs="+", default=[], metavar="MODULE", help=what)


def add_allow_pickle(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--allow-pickle", action="store_true", help="trust files whose pickles can run any code")


def _keyword(text: str) -> tuple[str, object]:
    name, _, value = text.partition(":")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        raise argparse.ArgumentTypeError(f"{text!r} must be a name and a Python value, as in g:9.8") from None


def env_spec(env_id: str, packages: list[str]) -> EnvSpec:
    """An environment's registration, once the modules that may hold it are imported."""
    for package in packages:
        imports.named_by_user(package)
    if env_id not in gym.registry:
        hint = nearest(env_id, gym.registry) + " If a module registers it, name that with --gym-packages."
        raise UsageError(f"There is no environment `{env_id}`.{hint}")
    return gym.registry[env_id]
