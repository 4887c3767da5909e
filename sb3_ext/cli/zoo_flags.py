"""Parse the flags of rl_zoo3's scripts.

Each script builds its own parser. This module adds flags such as ``--resume`` to it, and rejects the mistakes that
the script would ignore or would not explain.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch as th

from sb3_ext import zoo
from sb3_ext.cli import parsing
from sb3_ext.cli.parsing import UsageError
from sb3_ext.utils.checks import flag, nearest
from sb3_ext.zoo import imports

# The saved arguments that a resumed run keeps, with their types. The others say how the run began, or would import
# or upload something.
_RESUMED_ARGUMENTS = {
    **dict.fromkeys(["algo", "env", "vec_env", "device", "tensorboard_log"], str),
    **dict.fromkeys(["env_kwargs", "eval_env_kwargs"], dict),
    **dict.fromkeys(["save_replay_buffer", "progress", "truncate_last_trajectory"], bool),
    **dict.fromkeys(["eval_freq", "eval_episodes", "n_eval_envs", "save_freq", "seed"], int),
    **dict.fromkeys(["verbose", "num_threads", "log_interval"], int),
}
_NOT_WITH_RESUME = (
    "--algo",
    "--env",
    "--env-kwargs",
    "--conf-file",
    "--trained-agent",
    "--trial-id",
    "--log-folder",
    "--uuid",
    "--seed",
)
_ONLY_WITH_OPTIMIZE = (
    "--n-trials",
    "--max-total-trials",
    "--n-jobs",
    "--sampler",
    "--pruner",
    "--n-startup-trials",
    "--n-evaluations",
    "--no-optim-plots",
    "--optimization-log-path",
)
_NOT_WITH_OPTIMIZE = (
    "--trained-agent",
    "--resume",
    "--save-freq",
    "--save-replay-buffer",
    "--tensorboard-log",
    "--progress",
    "--log-interval",
)
_ONLY_WITH_TRACK = ("--wandb-project-name", "--wandb-entity", "--wandb-group", "--wandb-tags")
_POSITIVE_COUNTS = ("n_envs", "n_eval_envs", "eval_episodes", "n_evaluations")


# ---- Training and playing


def parse(parser: argparse.ArgumentParser, verb: str, arguments: list[str]) -> argparse.Namespace:
    """Extend the parser of a script that trains or plays, parse the arguments, and check them."""
    actions = parsing.actions_by_flag(parser)
    if "--gym-packages" not in actions:
        parsing.add_gym_packages(parser)
    parsing.add_allow_pickle(parser)
    early = _parse_algo_and_resume(arguments)
    if verb == "train":
        actions["--truncate-last-trajectory"].type = flag  # The zoo reads `False` as true.
        parser.add_argument("--resume", metavar="RUN_FOLDER", help="Go on with a run from its last checkpoint")
        if early.resume:
            parser.set_defaults(**_resumed_arguments(early.resume))
    is_our_id = (early.algo or parser.get_default("algo")) in zoo.ZOO_IDS
    if is_our_id:
        _adapt_to_our_ids(parser, verb)

    args = parsing.parse(parser, verb, arguments)
    if verb == "train" and (args.hyperparams or not args.resume):
        imports.use_current_folder()  # For the modules that the user's config or --hyperparams name.
    parsing.env_spec(getattr(args.env, "gym_id", args.env), args.gym_packages)
    if is_our_id:
        _check_counts(args)
    if verb == "train":
        _check_training(parser, args)
    else:
        _check_playing(parser, args)
    return args


def _parse_algo_and_resume(arguments: list[str]) -> argparse.Namespace:
    """Read the two flags that decide how the others are parsed."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--algo", nargs="?")
    parser.add_argument("--resume", nargs="?", type=Path)
    args, _ = parser.parse_known_args(arguments)
    return args


def _adapt_to_our_ids(parser: argparse.ArgumentParser, verb: str) -> None:
    """Check some values while they are parsed, and look for runs in ``logs``. The zoo's own ids get neither."""
    types: dict[str, Callable[[str], str]] = {
        "--hyperparams": quote_unless_plain,
        "--env-kwargs": _checked_python,
        "--eval-env-kwargs": _checked_python,
        "--device": _checked_device,
        "--storage": _checked_storage,
    }
    actions = parsing.actions_by_flag(parser)
    for name in types.keys() & actions.keys():
        actions[name].type = types[name]
    if verb != "train":
        parser.set_defaults(folder="logs")  # The zoo's default is its published agents, which it would download.


def _resumed_arguments(folder: Path) -> dict[str, object]:
    """Read the arguments that a run was started with, as far as resuming keeps them."""
    from sb3_ext.zoo import run_files, runs

    saved = runs.Run(folder).arguments
    algo = str(saved.get("algo"))
    if algo not in zoo.ZOO_IDS:
        raise UsageError(f"--resume is for sb3_ext's ids, and {folder} is a run of the zoo's `{algo}`. Use -i instead.")
    kept = {name: saved[name] for name in _RESUMED_ARGUMENTS if saved.get(name) is not None}
    for name, value in kept.items():
        expected_type = _RESUMED_ARGUMENTS[name]
        with run_files.naming_key_in_errors(name):
            # Text in place of another type would be evaluated, as if the user had typed it.
            if not isinstance(run_files.checked_data(value), expected_type):
                raise ValueError(f"it must be of type {expected_type.__name__}")
    return kept


def _check_counts(args: argparse.Namespace) -> None:
    for name in _POSITIVE_COUNTS:
        count = getattr(args, name, None)
        if count is not None and count < 1:
            raise UsageError(f"--{name.replace('_', '-')} must be at least 1, not {count}")


def _check_training(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Reject the flags that the zoo would ignore, and so train something else than was asked for."""
    from rl_zoo3 import ALGOS

    reject = partial(parsing.reject_flags, parser, args)
    if args.resume:
        reject(_NOT_WITH_RESUME, "is taken from the run by --resume: leave it out")
    if args.optimize_hyperparameters:
        reject(_NOT_WITH_OPTIMIZE, "cannot go with --optimize, whose trials start afresh and keep no logs or models")
        if args.eval_freq > 0:
            reject(["--eval-freq"], "does nothing with --optimize: pass --n-evaluations")
    else:
        reject(_ONLY_WITH_OPTIMIZE, "does nothing without --optimize")
        if args.trial_id is None:
            reject(["--storage", "--study-name"], "needs --optimize to search, or --trial-id to train on a trial")
    if args.trial_id is not None and not (args.storage and args.study_name):
        raise UsageError("--trial-id needs --storage and --study-name")
    if args.algo not in zoo.ZOO_IDS and (args.trial_id == 0 or args.n_timesteps == 0):
        raise UsageError(f"The zoo ignores a --trial-id or an -n of 0 for its own `{args.algo}`. Give another number.")
    if args.n_timesteps < -1:  # -1 is the zoo's default, and stands for the config's number.
        raise UsageError(f"-n must be a number of steps, not {args.n_timesteps}")
    if not args.track:
        reject(_ONLY_WITH_TRACK, "does nothing without --track")
    if not hasattr(ALGOS[args.algo], "save_replay_buffer"):
        reject(["--save-replay-buffer"], f"does nothing for `{args.algo}`, which has no replay buffer")
    if args.trained_agent and args.hyperparams:
        for name in ("policy", "policy_kwargs"):
            if name in args.hyperparams:
                raise UsageError(f"With -i, the model keeps its own `{name}`: leave it out of --hyperparams")


def _check_playing(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Reject the flags that contradict each other or do nothing, for the verbs that play a trained model."""
    reject = partial(parsing.reject_flags, parser, args)
    reject(["--norm-reward"], "does nothing: the zoo always reports the environment's own rewards")
    if args.deterministic:
        reject(["--stochastic"], "cannot go with --deterministic")
    if getattr(args, "load_best", False):
        reject(["--load-checkpoint", "--load-last-checkpoint"], "cannot go with --load-best")
    if getattr(args, "load_checkpoint", None) is not None:
        reject(["--load-last-checkpoint"], "cannot go with --load-checkpoint")
    if getattr(args, "reward_log", "") and any(Path(args.reward_log).glob("*.monitor.csv")):
        raise FileExistsError(f"{args.reward_log} holds monitor files, which would be lost. Give a new --reward-log.")


# ---- Plotting


def parse_for_plots(parser: argparse.ArgumentParser, verb: str, arguments: list[str]) -> argparse.Namespace:
    """Extend the parser of a script that plots, parse the arguments, and check them."""
    if verb == "plot_from_file":
        return _parse_for_plot_from_file(parser, verb, arguments)
    for name in ("-a", "-e", "-f"):
        parsing.actions_by_flag(parser)[name].required = True
    args = parsing.parse(parser, verb, arguments)
    if verb == "plot_train":
        _check_runs_exist([args.exp_folder], [args.algo], args.env)
    else:
        _check_runs_exist(args.exp_folders, [algo.lower() for algo in args.algos], args.env)
    return args


def _parse_for_plot_from_file(parser: argparse.ArgumentParser, verb: str, arguments: list[str]) -> argparse.Namespace:
    parsing.actions_by_flag(parser)["-i"].required = True
    parser.set_defaults(format=None)
    parsing.add_allow_pickle(parser)
    args = parsing.parse(parser, verb, arguments)
    if not args.format:  # Follow the suffix of -o. The zoo would write SVG into a .png.
        args.format = Path(args.output or "").suffix.removeprefix(".") or "svg"
    if not args.rliable:
        parsing.reject_flags(parser, args, ("--versus", "--iqm", "--ci-size"), "does nothing without --rliable")
    return args


def _check_runs_exist(folders: list[str], algos: list[str], envs: list[str]) -> None:
    """Raise for an id or an environment that has no runs. The zoo would draw nothing, and give it a score of 0."""
    from rl_zoo3 import ALGOS

    zoos_own_ids = ALGOS.keys() - zoo.ZOO_IDS.keys()
    if set(algos) <= zoos_own_ids:
        return
    run_folders = [path for folder in folders for path in Path(folder).glob("*/*") if path.is_dir()]
    ids_with_runs = {path.parent.name for path in run_folders}
    where = ", ".join(folders)
    for algo in algos:
        if algo not in ids_with_runs:
            raise UsageError(f"There are no runs of `{algo}` in {where}.{nearest(algo, ids_with_runs)}")
    run_names = [path.name for path in run_folders if path.parent.name in algos]
    for env in envs:
        if not any(env in name for name in run_names):
            hint = nearest(env, [name.rpartition("_")[0] for name in run_names])
            raise UsageError(f"There are no runs of {', '.join(algos)} on `{env}` in {where}.{hint}")


# ---- The values of single flags


def _checked_device(text: str) -> str:
    try:
        th.device("cpu" if text == "auto" else text)
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a device, such as auto, cpu, cuda or cuda:0") from None
    return text


def _checked_storage(text: str) -> str:
    if not text.endswith(".log") and "://" not in text:
        raise argparse.ArgumentTypeError(f"{text!r} must end in .log, or be a URL such as sqlite:///study.db")
    return text


def _name_and_value(item: str) -> tuple[str, str]:
    name, _, value = item.partition(":")
    if not value:
        raise argparse.ArgumentTypeError(f"{item!r} must be NAME:VALUE")
    return name, value


def _checked_python(item: str) -> str:
    """Return ``name:value`` as it is, if the zoo will be able to evaluate the value."""
    from rl_zoo3 import utils

    name, value = _name_and_value(item)
    try:
        eval(value, dict(vars(utils)))
    except Exception as error:
        raise argparse.ArgumentTypeError(
            f"{value!r} is not a Python value ({error}). Text needs inner quotes, as in \"{name}:'text'\""
        ) from None
    return item


def quote_unless_plain(item: str) -> str:
    """Rewrite ``name:value`` so that the zoo, which evaluates the value, gets what it would get from a YAML config.

    Plain data stays data, so ``noisy:true`` becomes ``noisy:True``. All else becomes text, as in ``dueling:'max'``.
    """
    name, value = _name_and_value(item)
    plain_names = {"true": True, "false": False, "null": None, "dict": dict, "int": int, "float": float}
    try:
        result = eval(value, {"__builtins__": plain_names})
    except Exception:
        result = value
    if isinstance(result, float):  # The `repr` of infinity is not Python.
        return item
    return f"{name}:{result!r}"
