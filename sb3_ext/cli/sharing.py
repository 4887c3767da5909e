"""``sb3-ext export`` and ``sb3-ext push``: pass on a model with its settings, its score and a model card.

Both verbs first build the files in a scratch folder (``_build_export``). ``export`` then copies them to the user's
folder, and ``push`` uploads them. The score comes from running the very program that the card shows.
"""

import argparse
import importlib
import json
import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.cli import card, outputs, parsing, privacy
from sb3_ext.cli.info import Summary, as_json, summarize
from sb3_ext.cli.recipe import Recipe, WithheldText, scoring_code
from sb3_ext.export import c_export
from sb3_ext.loading import hub, separate_statistics
from sb3_ext.loading.load_model import load
from sb3_ext.normalization import states
from sb3_ext.saving import classes
from sb3_ext.saving.codec import Decoder
from sb3_ext.saving.model_files import ModelFile
from sb3_ext.utils.checks import checked, integer
from sb3_ext.utils.extras import require
from sb3_ext.utils.type_aliases import State
from sb3_ext.utils.user_code import is_user_class
from sb3_ext.zoo import imports

_CONFIG = "config.json"
_STATISTICS = "vec_normalize.json"  # Only for a model that was trained under normalisation.
_RESULTS = "results.json"
_CARD = "README.md"
_EXPORTED_FILES = (_CONFIG, hub.MODEL, _STATISTICS, _RESULTS, _CARD)
_ONLY_FOR_A_FOLDER = ("--episodes", "--seed", "--description", "--install-from", "--repo", "--overwrite", "--publish")
_ADVICE = "Choose another place, or pass --overwrite."


def run(verb: str, arguments: list[str]) -> None:
    """Run ``export`` or ``push``."""
    parser = _make_parser(verb)
    args = parsing.parse(parser, verb, arguments)
    checked("--episodes", args.episodes, integer(1))
    checked("--seed", args.seed, integer(0, 2**32 - 1))
    if args.repo is not None:
        args.repo = hub.repo_id(args.repo)
    if privacy.is_absolute_path(args.install_from):
        raise parsing.UsageError("--install-from must be a git URL: a path on this machine is of no use to a reader")
    with tempfile.TemporaryDirectory() as scratch:
        if verb == "push":
            _push(Path(scratch), args)
        elif args.onnx:
            parsing.reject_flags(parser, args, _ONLY_FOR_A_FOLDER, "does nothing with --onnx")
            _export_onnx(Path(scratch), args)
        elif args.c:
            parsing.reject_flags(parser, args, _ONLY_FOR_A_FOLDER, "does nothing with --c")
            _export_c(Path(scratch), args)
        else:
            _export(Path(scratch), args)


def _make_parser(verb: str) -> argparse.ArgumentParser:
    action = "Upload" if verb == "push" else "Write to a folder"
    parser = argparse.ArgumentParser(description=f"{action} a model with its settings, its score and a model card.")
    parser.add_argument("model", help="a saved model, or a zoo run's folder or a model in it, which gives --env")
    if verb == "push":
        parser.add_argument("repo", help="owner/repo, which is created if need be")
        visibility = parser.add_mutually_exclusive_group()
        visibility.add_argument(
            "--public", action="store_true", help="publish: create a public repository, or upload to one"
        )
        visibility.add_argument("--private", action="store_true", help="the default")
    else:
        parser.add_argument("-o", "--output", type=Path, required=True, help="the folder to write")
        formats = parser.add_mutually_exclusive_group()
        formats.add_argument(
            "--onnx",
            action="store_true",
            help="write only an ONNX file, which needs no environment: -o FILE.onnx, or model.onnx in a folder",
        )
        formats.add_argument(
            "--c",
            action="store_true",
            help="write only a C file and its header, which need no environment: -o FILE.c, or policy.c in a folder",
        )
        parser.add_argument("--repo", help="the owner/repo for the card to load from (default: the folder)")
    parsing.add_env_options(parser, required=False)
    parser.add_argument("--episodes", type=int, default=10, help="how many episodes to score (default: 10)")
    parser.add_argument("--seed", type=int, default=0, help="seeds the evaluation (default: 0)")
    parser.add_argument("--description", default="", help="a paragraph of plain text for the card")
    parser.add_argument("--install-from", default=".", metavar="GIT_URL", help="where the card installs sb3_ext from")
    parser.add_argument(
        "--publish",
        nargs="+",
        default=[],
        metavar="KEY",
        help="the arguments and attributes whose text may be published; numbers and booleans always are",
    )
    parser.add_argument("--overwrite", action="store_true", help="also replace files that no export wrote")
    parsing.add_allow_pickle(parser)
    return parser


# ---- Where an export goes


def _push(scratch: Path, args: argparse.Namespace) -> None:
    """Upload an export, with the ledger by which the next push knows its files."""
    existing = hub.files_in(args.repo, args.public, [*_EXPORTED_FILES, outputs.LEDGER])
    ledger = outputs.Ledger(existing.pop(outputs.LEDGER, None))
    if not args.overwrite:
        for name in sorted(existing):
            ledger.check_replaceable(name, existing[name], args.repo, _ADVICE)
    _build_export(scratch, args)
    upload = scratch / "upload"
    outputs.write(_exported_files(scratch, upload))
    address = hub.upload(upload, args.repo, args.public, replaces=[_STATISTICS])
    print(f"Uploaded to {address}")


def _export(scratch: Path, args: argparse.Namespace) -> None:
    """Write an export to the folder that ``-o`` names."""
    folder = args.output
    paths = [folder / name for name in sorted(_EXPORTED_FILES)]
    if not args.overwrite:
        _reject_folder_with_other_files(folder)
        outputs.check_replaceable(paths, _ADVICE)  # Now, so that no time is spent on scoring in vain.
    _build_export(scratch, args)
    files = _exported_files(scratch, folder)
    stale = [path for path in paths if path not in files]
    if not args.overwrite:
        outputs.check_replaceable(stale, _ADVICE)
    outputs.write(files, _ADVICE, args.overwrite)
    for path in stale:
        path.unlink(missing_ok=True)
    print(f"Exported to {folder}")


def _reject_folder_with_other_files(folder: Path) -> None:
    """Raise unless a folder is new, empty or an earlier export's. Other files would be passed on with the model."""
    if not folder.exists() or outputs.Ledger(folder / outputs.LEDGER).has_name(_CONFIG):
        return
    if any(path.name != outputs.LEDGER for path in folder.iterdir()):
        raise FileExistsError(f"{folder} holds other files. Give a new folder, or pass --overwrite to export into it.")


def _exported_files(scratch: Path, destination: Path) -> dict[Path, bytes]:
    """Give the content of each file that ``_build_export`` wrote, by its path in ``destination``."""
    return {destination / name: (scratch / name).read_bytes() for name in _EXPORTED_FILES if (scratch / name).exists()}


def _export_onnx(scratch: Path, args: argparse.Namespace) -> None:
    """Write only an ONNX file."""
    path = args.output
    if path.suffix != ".onnx":
        path = path / "model.onnx"
    outputs.check_replaceable([path])
    onnx_file = scratch / "model.onnx"
    _model_to_convert(scratch, args).export_onnx(onnx_file)
    outputs.write({path: onnx_file.read_bytes()})
    print(f"Exported to {path}")


def _export_c(scratch: Path, args: argparse.Namespace) -> None:
    """Write only a C file and its header."""
    path = args.output
    if path.suffix != ".c":
        path = path / "policy.c"
    source_path, header_path = c_export.paths_for(path)
    outputs.check_replaceable([source_path, header_path])
    outputs.write(c_export.generate(_model_to_convert(scratch, args), path))
    print(f"Exported to {source_path} and {header_path}")


def _model_to_convert(scratch: Path, args: argparse.Namespace) -> Any:
    """Load the model that is to be written in another format."""
    source, recipe = _find_model_and_recipe(scratch, args, for_scoring=False)
    with ModelFile(source) as file:
        if file.is_from_sb3 and recipe.env_id is not None:  # An SB3 file may need the environment for its spaces.
            parsing.env_spec(recipe.env_id, recipe.packages)
            program = recipe.loading_code(source, args.allow_pickle, summarize(file).normalization)
            return _execute(program)["model"]
    return load(source, allow_pickle=args.allow_pickle, device="cpu")


# ---- The files of an export


def _build_export(folder: Path, args: argparse.Namespace) -> None:
    """Write the model, its score, its statistics, its card and its config to an empty folder."""
    # Load the model into its environment. The text that is not published reaches that through environment variables.
    permission = privacy.Permission(args.publish)
    with tempfile.TemporaryDirectory() as scratch:
        source, recipe = _find_model_and_recipe(Path(scratch), args)
        spec = parsing.env_spec(recipe.env_id, recipe.packages)
        normalization = _summarize_path(source).normalization
        withheld = recipe.withhold(permission)
        private_variables = {variable: text.value for variable, text in withheld.items()}
        model = _execute(recipe.loading_code(source, args.allow_pickle, normalization), private_variables)["model"]

    # Save the copy to publish.
    saved = str(folder / hub.MODEL)
    _save_for_others(model, saved, permission)
    permission.check_all_used()
    recipe.packages = list(dict.fromkeys([*recipe.packages, *_modules_of_users_classes(saved, type(model))]))
    summary = _summarize_path(saved)

    def scoring_program(model_source: str) -> str:
        loading = recipe.loading_code(model_source, bool(summary.needs_pickle), summary.normalization)
        return f"{loading}\n{scoring_code(args.episodes, args.seed)}"

    # Score that copy, as a reader of the card would.
    score = _execute(scoring_program(saved), private_variables)
    results = {
        "env": recipe.env_id,
        "mean_reward": float(score["mean"]),
        "std_reward": float(score["std"]),
        "n_episodes": args.episodes,
        "seed": args.seed,
        "deterministic": True,
    }
    _write_json(folder / _RESULTS, results)
    _write_statistics(folder / _STATISTICS, summary.normalization)

    text = card.render(
        summary,
        results,
        args.description,
        install=_install_command(args, recipe, spec),
        code=scoring_program(f"hf://{args.repo}" if args.repo else hub.MODEL),
        is_local=args.repo is None,
        variables=recipe.variables,
    )
    (folder / _CARD).write_text(text, encoding="utf-8")
    config = {name: value for name, value in vars(summary).items() if name != "normalization"}
    _write_json(folder / _CONFIG, {**config, "env": vars(recipe)})
    _report_withheld(withheld)


def _save_for_others(model: BaseAlgorithm, path: str, permission: privacy.Permission) -> None:
    """Save a model without its log folder and without the attributes that hold private text.

    Saving again also turns an SB3 file into this package's format, and drops what an older file says of the machine.
    """
    model.tensorboard_log = None
    model.verbose = 0
    left_out = privacy.attributes_to_leave_out(model, permission)
    model.save(path, exclude=left_out)
    if left_out:
        print(
            "Attributes of the model that hold text were left out. "
            f"Name what is no secret with --publish, out of: {' '.join(sorted(left_out))}"
        )


def _report_withheld(withheld: dict[str, WithheldText]) -> None:
    if not withheld:
        return
    arguments = dict.fromkeys(text.argument for text in withheld.values())
    print(
        f"Text among the arguments was left out, and the card reads it from {', '.join(withheld)}. "
        f"Name what is no secret with --publish, out of: {' '.join(arguments)}"
    )


def _modules_of_users_classes(path: str, algorithm: type) -> list[str]:
    """List the modules that the card must import, because the model's file gives the user's classes only by name."""
    named_classes = [algorithm]

    def find_and_note(name: str, base: type) -> type:
        cls = classes.find(name, base)
        named_classes.append(cls)
        return cls

    with ModelFile(path) as file:
        for name in file.entries.keys() - file.pickled_entries:
            Decoder(file.array, find_and_note).decode(file.entries[name], name)
    users_classes = [cls for cls in named_classes if is_user_class(cls)]
    for cls in users_classes:
        if cls.__module__ == "__main__" or "#" in classes.name_of(cls):
            raise ValueError(
                f"A reader could not import the model's class `{cls.__name__}`. Define it in a module, and name that "
                "with --gym-packages. If the file holds a copy of the class, first load it with the module's, and "
                "save it."
            )
    return sorted({cls.__module__ for cls in users_classes})


def _install_command(args: argparse.Namespace, recipe: Recipe, spec: EnvSpec) -> str:
    """Give the pip command that installs all that the card's program needs."""
    extras = []
    if args.repo:
        extras.append("hub")
    if recipe.needs_zoo:
        extras.append("zoo")
    entry_point = str(spec.entry_point)
    simulators = [f"gymnasium[{name}]" for name in re.findall(r"^gymnasium\.envs\.(box2d|mujoco)", entry_point)]
    if entry_point.startswith("ale_py"):
        simulators += ["ale-py", "opencv-python-headless"]
    return card.install_command(args.install_from, extras, simulators)


def _write_statistics(path: Path, normalization: State | None) -> None:
    """Write the normalisation statistics, if there are any, for programs that cannot open the model."""
    state = states.for_observations(normalization) or normalization
    if state:
        internal = ("returns", "vec_normalize", states.GYMNASIUM)
        _write_json(path, {name: _moments_as_dicts(value) for name, value in state.items() if name not in internal})


def _moments_as_dicts(value: object) -> object:
    """Replace each ``RunningMeanStd`` in a value by a dict of its mean, variance and count."""
    if isinstance(value, dict):
        return {key: _moments_as_dicts(item) for key, item in value.items()}
    return vars(value) if hasattr(value, "var") else value


def _write_json(path: Path, content: Mapping[str, object]) -> None:
    path.write_text(json.dumps(as_json(content), indent=2) + "\n", encoding="utf-8")


# ---- The model to export, and its environment


def _find_model_and_recipe(scratch: Path, args: argparse.Namespace, for_scoring: bool = True) -> tuple[str, Recipe]:
    """Give the path of a model file that holds its own statistics, and the recipe for the model's environment.

    :param scratch: A folder for a copy of the model, if its statistics have to be added to it.
    :param for_scoring: Whether the environment is needed. If not, the recipe's ``env_id`` may be None.
    """
    source = Path(str(hub.local_path(args.model)))
    is_run = source.is_dir() or (not args.model.startswith("hf://") and _is_run_folder(source.parent))
    if is_run:
        require("zoo", "A run folder", "rl_zoo3")
        # This tries to import many optional packages, so it must come before the current folder is on the path.
        importlib.import_module("rl_zoo3.import_envs")
    for package in args.gym_packages:
        imports.import_users_module(package)
    if is_run:
        return _model_and_recipe_of_run(source, scratch, args, for_scoring)
    if args.env is None and for_scoring:
        raise parsing.UsageError("--env is needed to score the model")
    return str(source), Recipe(args.env, dict(args.env_kwargs), args.gym_packages)


def _is_run_folder(folder: Path) -> bool:
    """Whether a folder is laid out as the zoo's: ``CartPole-v1_1`` holds ``CartPole-v1/args.yml``."""
    return any(folder.absolute().name.startswith(f"{path.parent.name}_") for path in folder.glob("*/args.yml"))


def _model_and_recipe_of_run(
    source: Path, scratch: Path, args: argparse.Namespace, for_scoring: bool
) -> tuple[str, Recipe]:
    """Do the work of ``_find_model_and_recipe`` where ``source`` is the folder of a zoo run, or a model in it."""
    from sb3_ext.zoo import run_files, runs

    if source.is_dir():
        run = runs.Run(source)
        model_path = str(run.final_model)
    else:
        run = runs.Run(source.parent)
        model_path = str(source)
    if run.entry.get("normalize") and not runs.saved_normalization(model_path):  # SB3 keeps the statistics apart.
        model_path = separate_statistics.join(model_path, run.statistics, scratch / hub.MODEL)
    with ModelFile(model_path) as file:
        needs_env = for_scoring or file.is_from_sb3
    if not needs_env:
        return model_path, Recipe(args.env, dict(args.env_kwargs), args.gym_packages)

    saved_kwargs = run.arguments["env_kwargs"] or run.entry.get("env_kwargs") or {}
    env_kwargs = {**saved_kwargs, **dict(args.env_kwargs)}
    env_settings = run_files.env_settings(
        {**run.entry, "env_kwargs": env_kwargs, "monitor_kwargs": None, "normalize": None}
    )
    recipe = Recipe(args.env or str(run.arguments.get("env")), packages=args.gym_packages, **env_settings)
    spec = parsing.env_spec(recipe.env_id, [])
    if not recipe.packages and not str(spec.entry_point).startswith("gymnasium."):
        recipe.packages.append("rl_zoo3.import_envs")  # For environments that the zoo registers, such as Atari.
    return model_path, recipe


def _summarize_path(path: str) -> Summary:
    with ModelFile(path) as file:
        return summarize(file)


def _execute(program: str, environment_variables: dict[str, str] | None = None) -> dict[str, Any]:
    """Run a program that a ``Recipe`` wrote, close its environment, and return its global variables.

    Such a program holds the user's values only as literals, so none of them is run as code.

    :param environment_variables: Set while the program runs.
    """
    namespace: dict[str, Any] = {}
    with ExitStack() as undo:
        # The callbacks run in reverse: each variable is removed, and then gets back any value that it had.
        for name, value in (environment_variables or {}).items():
            if name in os.environ:
                undo.callback(os.environ.update, {name: os.environ[name]})
            os.environ[name] = value
            undo.callback(os.environ.pop, name, None)
        try:
            exec(program, namespace)
        finally:
            if "env" in namespace:
                namespace["env"].close()
    return namespace
