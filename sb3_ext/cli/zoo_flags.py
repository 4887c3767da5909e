"""The flags of rl_zoo3's scripts: what is added to them, and the mistakes that the scripts would not explain."""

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

# The flags that a resumed run keeps, with their types. The others say how it began, or would import or upload.
_RESUMED = {
    **dict.fromkeys(["algo", "env", "vec_env", "device", "tensorboard_log"], str),
    **dict.fromkeys(["env_kwargs", "eval_env_kwargs"], dict),
    **dict.fromkeys(["save_replay_buffer", "progress", "truncate_last_trajectory"], bool),
    **dict.fromkeys(["eval_freq", "eval_episodes", "n_eval_envs", "save_freq", "seed"], int),
    **dict.fromkeys(["verbose", "num_threads", "log_interval"], int),
}
_FROM_THE_RUN = (
    *("--algo", "--env", "--env-kwargs", "--conf-file", "--trained-agent", "--trial-id"),
    *("--log-folder", "--uuid", "--seed"),
)
_ONLY_IN_A_SEARCH = (
    *("--n-trials", "--max-total-trials", "--n-jobs", "--sampler", "--pruner", "--n-startup-trials"),
    *("--n-evaluations", "--no-optim-plots", "--optimization-log-path"),
)
_NOT_IN_A_SEARCH = (
    *("--trained-agent", "--resume", "--save-freq", "--save-replay-buffer", "--tensorboard-log"),
    *("--progress", "--log-interval"),
)
_TRACKING = ("--wandb-project-name", "--wandb-entity", "--wandb-group", "--wandb-tags")
_COUNTS = ("n_envs", "n_eval_envs", "eval_episodes", "n_evaluations")


def parse(parser: argparse.ArgumentParser, verb: str, arguments: list[str]) -> argparse.Namespace:
    """For the verbs that train or play."""
    options = parsing.options(parser)
    if "--gym-packages" not in options:
        parsing.add_gym_packages(parser)
    parsing.add_allow_pickle(parser)
    early = argparse.ArgumentParser(add_help=False)
    early.add_argument("--algo", nargs="?")
    early.add_argument("--resume", nargs="?", type=Path)
    first = early.parse_known_args(arguments)[0]
    if verb == "train":
        options["--truncate-last-trajectory"].type = flag  # The zoo reads `False` as true.
        parser.add_argument("--resume", metavar="RUN_FOLDER", help="Go on with a run from its last checkpoint")
        if first.resume:
            parser.set_defaults(**_resumed_arguments(first.resume))
    ours = (first.algo or parser.get_default("algo")) in zoo._IDS
    if ours:
        types: dict[str, Callable[[str], str]] = {
            "--hyperparams": as_python,
            "--env-kwargs": _python,
            "--eval-env-kwargs": _python,
        }
        types.update({"--device": _device, "--storage": _storage})
        for name in types.keys() & options.keys():
            options[name].type = types[name]
        if verb != "train":
            parser.set_defaults(folder="logs")  # The zoo's default is its published agents, which it would download.

    args = parsing.parse(parser, verb, arguments)
    if verb == "train" and (args.hyperparams or not args.resume):
        imports.use_current_folder()  # For what the user's config names.
    parsing.env_spec(getattr(args.env, "gym_id", args.env), args.gym_packages)
    for name in _COUNTS if ours else ():
        if (count := getattr(args, name, None)) is not None and count < 1:
            raise UsageError(f"--{name.replace('_', '-')} must be at least 1, not {count}")
    (_check_training if verb == "train" else _check_playing)(parser, args)
    return args


def parse_for_plots(parser: argparse.ArgumentParser, verb: str, arguments: list[str]) -> argparse.Namespace:
    for name in ("-i",) if verb == "plot_from_file" else ("-a", "-e", "-f"):
        parsing.options(parser)[name].required = True
    if verb == "plot_from_file":
        parser.set_defaults(format=None)
        parsing.add_allow_pickle(parser)
    args = parsing.parse(parser, verb, arguments)
    if verb == "plot_train":
        _check_runs([args.exp_folder], [args.algo], args.env)
    elif verb == "all_plots":
        _check_runs(args.exp_folders, [algo.lower() for algo in args.algos], args.env)
    else:
        args.format = args.format or Path(args.output or "").suffix[1:] or "svg"  # The zoo writes SVG into a .png.
        if not args.rliable:
            parsing.refuse(parser, args, ("--versus", "--iqm", "--ci-size"), "does nothing without --rliable")
    return args


def _check_training(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """The zoo would ignore these flags, and train on something else than was asked for."""
    from rl_zoo3 import ALGOS

    refuse = partial(parsing.refuse, parser, args)
    if args.resume:
        refuse(_FROM_THE_RUN, "is taken from the run by --resume: leave it out")
    if args.optimize_hyperparameters:
        refuse(_NOT_IN_A_SEARCH, "cannot go with --optimize, whose trials start afresh and keep no logs or models")
        refuse(["--eval-freq"] * (args.eval_freq > 0), "does nothing with --optimize: pass --n-evaluations")
    else:
        refuse(_ONLY_IN_A_SEARCH, "does nothing without --optimize")
        if args.trial_id is None:
            refuse(("--storage", "--study-name"), "needs --optimize to search, or --trial-id to train on a trial")
    if args.trial_id is not None and not (args.storage and args.study_name):
        raise UsageError("--trial-id needs --storage and --study-name")
    if args.algo not in zoo._IDS and 0 in (args.trial_id, args.n_timesteps):
        raise UsageError(f"The zoo ignores a --trial-id or an -n of 0 for its own `{args.algo}`")
    if args.n_timesteps < -1:
        raise UsageError(f"-n must be a number of steps, not {args.n_timesteps}")
    if not args.track:
        refuse(_TRACKING, "does nothing without --track")
    if not hasattr(ALGOS[args.algo], "save_replay_buffer"):
        refuse(["--save-replay-buffer"], f"does nothing for `{args.algo}`, which has no replay buffer")
    for name in {"policy", "policy_kwargs"} & set(args.hyperparams or ()) if args.trained_agent else ():
        raise UsageError(f"With -i, the model keeps its own `{name}`: leave it out of --hyperparams")


def _check_playing(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    refuse = partial(parsing.refuse, parser, args)
    refuse(["--norm-reward"], "does nothing: the zoo always reports the environment's own rewards")
    if args.deterministic:
        refuse(["--stochastic"], "cannot go with --deterministic")
    if getattr(args, "load_best", False):
        refuse(["--load-checkpoint", "--load-last-checkpoint"], "cannot go with --load-best")
    if getattr(args, "load_checkpoint", None) is not None:
        refuse(["--load-last-checkpoint"], "cannot go with --load-checkpoint")
    if getattr(args, "reward_log", "") and any(Path(args.reward_log).glob("*.monitor.csv")):
        raise FileExistsError(f"{args.reward_log} holds monitor files, which would be lost. Give a new --reward-log.")


def _check_runs(folders: list[str], algos: list[str], envs: list[str]) -> None:
    """The zoo would draw nothing for a misspelt name, and give it a score of 0."""
    from rl_zoo3 import ALGOS

    if set(algos) <= ALGOS.keys() - zoo._IDS.keys():
        return
    found = [path for folder in folders for path in Path(folder).glob("*/*") if path.is_dir()]
    ids, where = {path.parent.name for path in found}, ", ".join(folders)
    for algo in algos:
        if algo not in ids:
            raise UsageError(f"There are no runs of `{algo}` in {where}.{nearest(algo, ids)}")
    names = [path.name for path in found if path.parent.name in algos]
    for env in envs:
        if not any(env in name for name in names):
            hint = nearest(env, (name.rpartition("_")[0] for name in names))
            raise UsageError(f"There are no runs of {', '.join(algos)} on `{env}` in {where}.{hint}")


def _resumed_arguments(folder: Path) -> dict[str, object]:
    from sb3_ext.zoo import run_files, runs

    saved = runs.Run(folder).arguments
    if (algo := str(saved.get("algo"))) not in zoo._IDS:
        raise UsageError(f"--resume is for sb3_ext's ids, and {folder} is a run of the zoo's `{algo}`")
    kept = {name: saved[name] for name in _RESUMED if saved.get(name) is not None}
    for name, value in kept.items():
        with run_files.blaming(name):
            if not isinstance(run_files.data(value), _RESUMED[name]):  # Text would be evaluated as if it were typed.
                raise ValueError(f"it must be of type {_RESUMED[name].__name__}")
    return kept


def _device(text: str) -> str:
    try:
        th.device("cpu" if text == "auto" else text)
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a device, such as auto, cpu, cuda or cuda:0") from None
    return text


def _storage(text: str) -> str:
    if not text.endswith(".log") and "://" not in text:
        raise argparse.ArgumentTypeError(f"{text!r} must end in .log, or be a URL such as sqlite:///study.db")
    return text


def _name_and_value(item: str) -> tuple[str, str]:
    name, _, value = item.partition(":")
    if not value:
        raise argparse.ArgumentTypeError(f"{item!r} must be NAME:VALUE")
    return name, value


def _python(item: str) -> str:
    """``name:value``, if the zoo can evaluate the value."""
    from rl_zoo3 import utils

    name, value = _name_and_value(item)
    try:
        eval(value, dict(vars(utils)))
    except Exception as error:
        raise argparse.ArgumentTypeError(
            f"{value!r} is not a Python value ({error}). Text needs inner quotes, as in \"{name}:'text'\""
        ) from None
    return item


def as_python(item: str) -> str:
    """The zoo evaluates the value of ``name:value``. Quote all but plain data, so it means what it would in YAML."""
    name, value = _name_and_value(item)
    plain = {"true": True, "false": False, "null": None, "dict": dict, "int": int, "float": float}
    try:
        result = eval(value, {"__builtins__": plain})
    except Exception:
        result = value
    return item if isinstance(result, float) else f"{name}:{result!r}"  # The `repr` of infinity is not Python.
