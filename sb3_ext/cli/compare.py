"""``sb3-ext compare``: train every combination of environments, ids and variants on several seeds, and report.

The study's folder keeps each finished run in ``runs.jsonl``, so that the same command trains only what is missing.
The three reports beside that file are made from it anew each time.
"""

import argparse
import io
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
from sb3_ext.cli import outputs, parsing, zoo_flags
from sb3_ext.cli.parsing import UsageError
from sb3_ext.study import code, running, tables
from sb3_ext.study.cases import RUNS_FILE, Case, Study
from sb3_ext.utils.checks import checked, integer
from sb3_ext.utils.extras import require
from sb3_ext.zoo import imports

_RESULTS = "results.csv"
_SUMMARY = "summary.md"
_CURVES = "curves.png"
_ADVICE = "Move it, or give another folder."
# The shell's convention for a program that Ctrl-C has ended.
_INTERRUPTED_STATUS = 130
# A whole quoted string, or any one character.
_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|.""", re.DOTALL)


def run(verb: str, arguments: list[str]) -> None:
    """Run ``compare``."""
    require("zoo", "compare", *running.REQUIRED_MODULES)
    zoo.register()
    from sb3_ext.study import zoo_cases

    imports.use_current_folder()
    args = _parse(arguments)
    is_current = partial(code.is_unchanged, fingerprint_of=cache(code.fingerprint))
    study = Study(args.log_folder / RUNS_FILE, _cases(args), is_current)
    if args.jobs:
        for case in dict.fromkeys(case for case, _ in study.missing()):
            with _naming_case_in_errors(str(case)):
                zoo_cases.check(case)
    try:
        _train_and_report(study, args.log_folder, args.jobs, args.ray)
    except KeyboardInterrupt:
        print("Interrupted. The finished runs are kept: the same command trains the rest.", file=sys.stderr)
        raise SystemExit(_INTERRUPTED_STATUS) from None
    crashed = study.missing()
    if args.jobs and crashed:
        raise ChildProcessError(f"{len(crashed)} of the runs crashed. The same command tries them again.")


# ---- Training and reporting


def _train_and_report(study: Study, folder: Path, jobs: int, ray_address: str | None) -> None:
    """Train the missing runs, or none if ``jobs`` is 0, and write the reports, even after an error or Ctrl-C."""
    outdated = study.outdated()
    has_current_runs = any(study.results(case) for case in study.cases)
    if outdated and not has_current_runs and not jobs:
        raise ValueError(
            f"The code that all {len(outdated)} runs in {folder} used has changed, so a new report would be empty. "
            "The folder is left as it is. To train the runs again, leave out `--jobs 0`."
        )
    outputs.check_replaceable([folder / _RESULTS, folder / _SUMMARY, folder / _CURVES], _ADVICE)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / RUNS_FILE).touch()
    for name in (_SUMMARY, _CURVES):  # After a kill, they would describe other runs than results.csv does.
        (folder / name).unlink(missing_ok=True)

    runs = study.missing()
    if outdated:
        print(f"Runs left out, since the code that they used has changed: {len(outdated)}")
    print(f"Runs to train: {len(runs)}", flush=True)
    try:
        _write_text(folder / _RESULTS, tables.results(study))
        if jobs and runs:
            for progress in running.train(study, runs, jobs, ray_address):
                _write_text(folder / _RESULTS, tables.results(study))
                print(progress, flush=True)
    finally:
        _write_text(folder / _RESULTS, tables.results(study))
        summary = tables.summary(study)
        _write_text(folder / _SUMMARY, summary)
        _write_curves(folder / _CURVES, study)
    print(f"\n{summary}\nSaved {_RESULTS}, {_SUMMARY} and {_CURVES} in {folder}")


def _write_text(path: Path, text: str) -> None:
    outputs.write({path: text.encode(errors="backslashreplace")}, _ADVICE)


def _write_curves(path: Path, study: Study) -> None:
    from sb3_ext.study import plot

    image = io.BytesIO()
    plot.curves(study).savefig(image, format="png")
    outputs.write({path: image.getvalue()}, _ADVICE)


# ---- The command line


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
    add_exclusive = parser.add_mutually_exclusive_group().add_argument
    add_exclusive("--jobs", type=int, default=1, help="runs at a time on this machine; 0 only reports (default: 1)")
    add_exclusive("--ray", type=_ray_address, metavar="ADDRESS", help="train on this Ray cluster, a run per CPU")

    args = parsing.parse(parser, "compare", arguments)
    checked("--seeds", args.seeds, integer(1, 100_000))
    checked("--first-seed", args.first_seed, integer(0, 2**32 - args.seeds))
    checked("--eval-episodes", args.eval_episodes, integer(1))
    checked("--jobs", args.jobs, integer(0))
    return args


def _ray_address(text: str) -> str:
    """Check that something listens at the value of ``--ray``. Ray would keep trying a wrong one for many minutes."""
    if text == "auto":
        return text
    address = urlsplit(text if "://" in text else f"//{text}")
    try:
        if not (address.hostname and address.port):
            raise ValueError("give HOST:PORT, ray://HOST:PORT or auto")
        socket.create_connection((address.hostname, address.port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"there is no Ray cluster at {text}: {error}") from None
    return text


def _cases(args: argparse.Namespace) -> Iterator[Case]:
    """Make a case for each combination of an environment, an id, a value of each ``--vary`` and an ablation."""
    from sb3_ext.study import zoo_cases

    fixed = list(args.hyperparams)
    if args.n_timesteps is not None:
        n_timesteps = checked("-n", args.n_timesteps, integer(1))
        fixed.append(f"n_timesteps:{n_timesteps}")
    names = [item.partition(":")[0] for item in [*fixed, *args.vary]]
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"`{name}` is set twice among --vary, --hyperparams and -n. Set it in one of them.")
    for env in args.env:
        parsing.env_spec(env, args.gym_packages)

    seeds = range(args.first_seed, args.first_seed + args.seeds)
    ablations = ["", *args.ablate]  # The empty one changes nothing.
    axes: list[Sequence[str]] = [args.env, args.algo, *map(_split_values, args.vary), ablations]
    distinct_axes = [dict.fromkeys(axis) for axis in axes]
    for env, algo, *chosen in product(*distinct_axes):
        varied = [item for item in chosen if item]
        variant = " ".join(varied) or "default"
        changes = dict(_parse_setting(item) for item in [*fixed, *varied])
        with _naming_case_in_errors(f"{env} {algo} {variant}"):
            case = zoo_cases.from_config(
                env, algo, variant, seeds, changes, args.eval_episodes, args.conf_file, args.gym_packages
            )
        yield case


@contextmanager
def _naming_case_in_errors(case: str) -> Iterator[None]:
    """Turn any error into a ``ValueError`` that names the case. SB3 and the zoo raise all kinds for a wrong setting."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{case}: {error}") from error


def _split_values(text: str) -> list[str]:
    """Split ``a:1,[2,3]`` into ``a:1`` and ``a:[2,3]``. A comma inside brackets or quotes does not split."""
    name, _, listed = text.partition(":")
    values = [""]
    open_brackets = 0
    for token in _TOKEN.findall(listed):
        if token in ("(", "[", "{"):
            open_brackets += 1
        elif token in (")", "]", "}"):
            open_brackets -= 1
        if token == "," and open_brackets == 0:
            values.append("")
        else:
            values[-1] += token
    values = [value.strip() for value in values]
    if open_brackets or not all(values):
        raise UsageError(f"--vary takes a name and values with closed brackets, as n_steps:1,3, not {text!r}")
    return [f"{name}:{value}" for value in values]


def _parse_setting(item: str) -> tuple[str, object]:
    """Read ``name:value`` as ``train --hyperparams`` reads it for this package's ids."""
    try:
        name, _, value = zoo_flags.quote_unless_plain(item).partition(":")
    except argparse.ArgumentTypeError as error:
        raise UsageError(str(error)) from None
    return name, eval(value, {})
