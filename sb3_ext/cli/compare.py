"""``sb3-ext compare``."""

import argparse
import re
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import product
from pathlib import Path
from urllib.parse import urlsplit

from sb3_ext import zoo
from sb3_ext.cli import parsing, zoo_flags
from sb3_ext.cli.parsing import UsageError
from sb3_ext.study import code, running
from sb3_ext.study.cases import Case, Result, Study
from sb3_ext.utils.checks import checked, integer
from sb3_ext.utils.extras import require
from sb3_ext.zoo import imports


def run(verb: str, arguments: list[str]) -> None:
    require("zoo", "compare", *running.MODULES)
    zoo.register()
    from sb3_ext.study import zoo_cases

    imports.use_current_folder()
    args, now = _parse(arguments), cache(code.fingerprint)

    def still_holds(run: Result) -> bool:
        return "error" in run or ("code" in run and all(now(name) == then for name, then in run["code"].items()))

    study = Study(args.log_folder / running.RUNS, _cases(args), still_holds)
    for case in dict.fromkeys(case for case, _ in study.missing() if args.jobs):
        with _naming(str(case)):
            zoo_cases.check(case)
    try:
        running.complete(study, args.jobs, args.ray)
    except KeyboardInterrupt:
        print("Interrupted. The finished runs are kept: the same command trains the rest.", file=sys.stderr)
        raise SystemExit(130) from None
    if args.jobs and (crashed := study.missing()):
        raise ChildProcessError(f"{len(crashed)} of the runs crashed. The same command tries them again.")


def _parse(arguments: list[str]) -> argparse.Namespace:
    from rl_zoo3 import ALGOS

    parser = argparse.ArgumentParser(description="Train environments x ids x variants x seeds, and compare the scores.")
    add = parser.add_argument
    add_list = partial(add, nargs="+", default=[])
    add_list("--env", required=True, help="the environments' ids")
    add_list("--algo", required=True, choices=list(ALGOS), metavar="ID", help="ours or the zoo's")
    add_list("--vary", metavar="NAME:A,B", help="a setting and its values, the baseline first; can be repeated")
    add_list("--ablate", metavar="NAME:VALUE", help="changes to try one at a time, beside no change")
    add_list("-params", "--hyperparams", metavar="NAME:VALUE", help="settings for every run")
    add("-conf", "--conf-file", help="a config in place of each id's own")
    parsing.add_gym_packages(parser)
    add("-n", "--n-timesteps", type=int, help="steps per run (default: the config's)")
    add("--seeds", type=int, default=5, help="how many seeds (default: 5)")
    add("--first-seed", type=int, default=0, help="where the seeds start (default: 0)")
    add("--eval-episodes", type=int, default=20, help="episodes in a score (default: 20)")
    add("-f", "--log-folder", type=Path, default=Path("study"), help="the study's folder (default: study)")
    where = parser.add_mutually_exclusive_group().add_argument
    where("--jobs", type=int, default=1, help="runs at a time on this machine; 0 only reports (default: 1)")
    where("--ray", type=_ray_address, metavar="ADDRESS", help="train on this Ray cluster, a run per CPU")
    args = parsing.parse(parser, "compare", arguments)
    checked("--seeds", args.seeds, integer(1, 100_000))
    checked("--first-seed", args.first_seed, integer(0, 2**32 - args.seeds))
    checked("--eval-episodes", args.eval_episodes, integer(1))
    checked("--jobs", args.jobs, integer(0))
    return args


def _ray_address(text: str) -> str:
    """Ray would keep trying a wrong address for many minutes."""
    if text != "auto":
        address = urlsplit(text if "://" in text else f"//{text}")
        try:
            if not (address.hostname and address.port):
                raise ValueError("give HOST:PORT, ray://HOST:PORT or auto")
            socket.create_connection((address.hostname, address.port), timeout=10).close()
        except (OSError, ValueError) as error:
            raise argparse.ArgumentTypeError(f"there is no Ray cluster at {text}: {error}") from None
    return text


def _cases(args: argparse.Namespace) -> Iterator[Case]:
    from sb3_ext.study import zoo_cases

    fixed = args.hyperparams
    if args.n_timesteps is not None:
        fixed = [*fixed, f"n_timesteps:{checked('-n', args.n_timesteps, integer(1))}"]
    names = [item.partition(":")[0] for item in [*fixed, *args.vary]]
    for name in (name for name in names if names.count(name) > 1):
        raise UsageError(f"`{name}` is set twice among --vary, --hyperparams and -n")
    for env in args.env:
        parsing.env_spec(env, args.gym_packages)
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    axes: list[Sequence[str]] = [args.env, args.algo, *map(_choices, args.vary), ["", *args.ablate]]
    for env, algo, *chosen in product(*map(dict.fromkeys, axes)):
        items = [item for item in chosen if item]
        variant, changes = " ".join(items) or "default", dict(map(_setting, [*fixed, *items]))
        with _naming(f"{env} {algo} {variant}"):
            case = zoo_cases.from_config(
                env, algo, variant, seeds, changes, args.eval_episodes, args.conf_file, args.gym_packages
            )
        yield case


@contextmanager
def _naming(case: str) -> Iterator[None]:
    """Stock SB3 and the zoo report a wrong setting as any kind of error."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{case}: {error}") from error


def _choices(text: str) -> list[str]:
    """``a:1,[2,3]`` -> ``a:1`` and ``a:[2,3]``. A comma inside brackets or quotes does not split."""
    name, _, rest = text.partition(":")
    values, depth = [""], 0
    for token in re.findall(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|.""", rest, re.DOTALL):
        depth += (token in "([{") - (token in ")]}")
        if token == "," and depth == 0:
            values.append("")
        else:
            values[-1] += token
    values = [value.strip() for value in values]
    if depth or not all(values):
        raise UsageError(f"--vary takes a name and values with closed brackets, as n_steps:1,3, not {text!r}")
    return [f"{name}:{value}" for value in values]


def _setting(item: str) -> tuple[str, object]:
    """Read as `train` reads it for this package's ids."""
    try:
        name, _, value = zoo_flags.as_python(item).partition(":")
    except argparse.ArgumentTypeError as error:
        raise UsageError(str(error)) from None
    return name, eval(value, {})
