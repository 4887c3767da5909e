"""``sb3-ext export`` and ``sb3-ext push``."""

import argparse
import hashlib
import importlib
import json
import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.cli import card, outputs, parsing, privacy
from sb3_ext.cli.info import Summary, as_data, summarize
from sb3_ext.loading import hub, model_loader, separate_statistics
from sb3_ext.normalization import states
from sb3_ext.saving import classes
from sb3_ext.saving.archive import atomic_writer
from sb3_ext.saving.codec import Decoder
from sb3_ext.saving.model_files import ModelFile
from sb3_ext.utils.checks import checked, integer
from sb3_ext.utils.extras import require
from sb3_ext.utils.user_code import is_user_class
from sb3_ext.zoo import imports

_CONFIG, _STATISTICS, _RESULTS, _CARD = "config.json", "vec_normalize.json", "results.json", "README.md"
_FILES = (_CONFIG, hub.MODEL, _STATISTICS, _RESULTS, _CARD)
# In the config: a digest of each other file, by which the next export knows what this one wrote.
_DIGESTS = "sb3_ext_files"
_FOR_THE_CARD = ("--episodes", "--seed", "--description", "--install-from", "--repo", "--overwrite", "--publish")


def run(verb: str, arguments: list[str]) -> None:
    args = parsing.parse(parser := _parser(verb), verb, arguments)
    checked("--episodes", args.episodes, integer(1))
    checked("--seed", args.seed, integer(0, 2**32 - 1))
    repo = None if args.repo is None else hub.repo_id(args.repo)
    if privacy.is_absolute_path(args.install_from):
        raise parsing.UsageError("--install-from must be a git URL: a path on this machine is of no use to a reader")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if verb == "push":
            _check_replaceable(hub.files_in(str(repo), args.public, _FILES), str(repo), args.overwrite)
            _write(folder, args, repo)
            print(f"Uploaded to {hub.upload(folder, str(repo), args.public, replaces=[_STATISTICS])}")
        elif args.onnx:
            parsing.refuse(parser, args, _FOR_THE_CARD, "does nothing with --onnx")
            _export_onnx(folder, args)
        else:
            _export(folder, args, repo)


def _export(scratch: Path, args: argparse.Namespace, repo: str | None) -> None:
    there = {path.name: path for path in args.output.iterdir()} if args.output.exists() else {}
    if there and not args.overwrite and not _digests(there):  # They would be passed on with the model.
        raise FileExistsError(f"{args.output} holds other files. Give a new folder, or that of an earlier export.")
    _check_replaceable(there, str(args.output), args.overwrite)
    _write(scratch, args, repo)
    for name in _FILES:
        if (scratch / name).exists():
            with atomic_writer(args.output / name, Path(name).suffix) as file:
                file.write((scratch / name).read_bytes())
        else:
            (args.output / name).unlink(missing_ok=True)
    print(f"Exported to {args.output}")


def _check_replaceable(there: dict[str, Path], place: str, overwrite: bool) -> None:
    written = _digests(there)
    for name in () if overwrite else sorted(there.keys() & _FILES):
        if not (written and name == _CONFIG) and written.get(name) != _digest(there[name]):
            raise FileExistsError(
                f"{name} in {place} is not as an earlier export left it, and would be lost. "
                "Choose another place, or pass --overwrite."
            )


def _digests(there: dict[str, Path]) -> dict[str, str]:
    with suppress(LookupError, OSError, TypeError, ValueError):
        return dict(json.loads(there[_CONFIG].read_bytes())[_DIGESTS])
    return {}


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _export_onnx(scratch: Path, args: argparse.Namespace) -> None:
    outputs.check([path := args.output if args.output.suffix == ".onnx" else args.output / "model.onnx"])
    source, recipe = _model_and_recipe(scratch, args, scores=False)
    with ModelFile(source) as file:
        if not file.is_stock or recipe.env_id is None:
            model = model_loader.any_model_from(file, None, args.allow_pickle, {"device": "cpu"})
        else:
            parsing.env_spec(recipe.env_id, recipe.packages)
            model = _execute(recipe.loading_code(source, args.allow_pickle, summarize(file).normalization))["model"]
    model.export_onnx(new := scratch / "model.onnx")
    outputs.deliver({new: path})
    print(f"Exported to {path}")


def _parser(verb: str) -> argparse.ArgumentParser:
    what = "a model with its settings, its score and a model card."
    parser = argparse.ArgumentParser(description=f"{'Upload' if verb == 'push' else 'Write to a folder'} {what}")
    parser.add_argument("model", help="a saved model, or a zoo run's folder or a model in it, which gives --env")
    if verb == "push":
        parser.add_argument("repo", help="owner/repo, which is created if need be")
        visibility = parser.add_mutually_exclusive_group().add_argument
        visibility("--public", action="store_true", help="publish: create a public repository, or upload to one")
        visibility("--private", action="store_true", help="the default")
    else:
        parser.add_argument("-o", "--output", type=Path, required=True, help="the folder to write")
        only = "write only an ONNX file, which needs no environment: -o FILE.onnx, or model.onnx in a folder"
        parser.add_argument("--onnx", action="store_true", help=only)
        parser.add_argument("--repo", help="the owner/repo for the card to load from (default: the folder)")
    parsing.add_env_options(parser, required=False)
    parser.add_argument("--episodes", type=int, default=10, help="how many episodes to score (default: 10)")
    parser.add_argument("--seed", type=int, default=0, help="seeds the evaluation (default: 0)")
    parser.add_argument("--description", default="", help="a paragraph of plain text for the card")
    parser.add_argument("--install-from", default=".", metavar="GIT_URL", help="where the card installs sb3_ext from")
    published = "the arguments and attributes whose text may be published; numbers and booleans always are"
    parser.add_argument("--publish", nargs="+", default=[], metavar="KEY", help=published)
    parser.add_argument("--overwrite", action="store_true", help="also replace files that no export wrote")
    parsing.add_allow_pickle(parser)
    return parser


def _write(folder: Path, args: argparse.Namespace, repo: str | None) -> None:
    permission = privacy.Permission(args.publish)
    with tempfile.TemporaryDirectory() as scratch:
        source, recipe = _model_and_recipe(Path(scratch), args)
        spec = parsing.env_spec(recipe.env_id, recipe.packages)
        summary = _summary(source)
        withheld = recipe.withhold(permission)
        private = {variable: value for variable, (_, value) in withheld.items()}
        model = _execute(recipe.loading_code(source, args.allow_pickle, summary.normalization), private)["model"]
    saved = str(folder / hub.MODEL)
    _save_for_others(model, saved, permission)
    permission.check_all_used()
    recipe.packages = list(dict.fromkeys([*recipe.packages, *_modules_needed(saved, type(model))]))
    summary = _summary(saved)

    def program(source: str) -> str:
        loads = recipe.loading_code(source, bool(summary.needs_pickle), summary.normalization)
        return f"{loads}\n{card.scoring_code(args.episodes, args.seed)}"

    def write(name: str, content: Mapping[str, object]) -> None:
        (folder / name).write_text(json.dumps(as_data(content), indent=2) + "\n", encoding="utf-8")

    score = _execute(program(saved), private)
    results = {"env": recipe.env_id, "mean_reward": float(score["mean"]), "std_reward": float(score["std"])}
    results.update(n_episodes=args.episodes, seed=args.seed, deterministic=True)
    write(_RESULTS, results)
    if state := states.for_observations(summary.normalization) or summary.normalization:
        internal = ("returns", "vec_normalize", states.GYMNASIUM)
        write(_STATISTICS, {name: _statistics(value) for name, value in state.items() if name not in internal})

    extras = ["hub"] * bool(repo) + ["zoo"] * recipe.needs_zoo
    engines = [f"gymnasium[{name}]" for name in re.findall(r"^gymnasium\.envs\.(box2d|mujoco)", str(spec.entry_point))]
    engines += ["ale-py", "opencv-python-headless"] * str(spec.entry_point).startswith("ale_py")
    install = card.install_command(args.install_from, extras, engines)
    code = program(f"hf://{repo}" if repo else hub.MODEL)
    text = card.render(summary, results, args.description, install, code, repo is None, recipe.variables)
    (folder / _CARD).write_text(text, encoding="utf-8")
    config = {name: value for name, value in vars(summary).items() if name != "normalization"}
    write(_CONFIG, {**config, "env": vars(recipe), _DIGESTS: {p.name: _digest(p) for p in sorted(folder.iterdir())}})
    if withheld:
        keys = dict.fromkeys(key for key, _ in withheld.values())
        print(
            f"Text among the arguments was left out, and the card reads it from {', '.join(withheld)}. "
            f"Name what is no secret with --publish, out of: {' '.join(keys)}"
        )


def _save_for_others(model: BaseAlgorithm, path: str, permission: privacy.Permission) -> None:
    """Saving again turns an SB3 file into ours, and drops what an older file says of the machine."""
    model.tensorboard_log = None
    model.verbose = 0
    left_out = privacy.attributes_to_leave_out(model, permission)
    model.save(path, exclude=left_out)
    if left_out:
        print(
            "Attributes of the model that hold text were left out. "
            f"Name what is no secret with --publish, out of: {' '.join(sorted(left_out))}"
        )


def _modules_needed(path: str, algorithm: type) -> list[str]:
    """A file gives the user's classes by name, so the card has to import them."""
    found = [algorithm]

    def find(name: str, base: type) -> type:
        found.append(classes.find(name, base))
        return found[-1]

    with ModelFile(path) as file:
        for name in file.entries.keys() - file.pickled_entries:
            Decoder(file.array, find).decode(file.entries[name], name)
    own = [cls for cls in found if is_user_class(cls)]
    for cls in (cls for cls in own if cls.__module__ == "__main__" or "#" in classes.name_of(cls)):
        raise ValueError(
            f"A reader could not import the model's class `{cls.__name__}`. Define it in a module, and name that with "
            "--gym-packages. If the file holds a copy of the class, first load it with the module's, and save it."
        )
    return sorted({cls.__module__ for cls in own})


def _model_and_recipe(scratch: Path, args: argparse.Namespace, scores: bool = True) -> tuple[str, card.Recipe]:
    """The path of the model, with its statistics in it, and its environment."""
    source = str(model_loader.local(args.model))
    folder = Path(source) if Path(source).is_dir() else Path(source).parent
    in_run = not args.model.startswith("hf://") and any(
        folder.absolute().name.startswith(f"{path.parent.name}_") for path in folder.glob("*/args.yml")
    )
    is_run = in_run or Path(source).is_dir()
    if is_run:
        require("zoo", "A run folder", "rl_zoo3")
        importlib.import_module("rl_zoo3.import_envs")  # It tries many names, so before the current folder is in reach.
    for package in args.gym_packages:
        imports.named_by_user(package)
    recipe = card.Recipe(args.env, dict(args.env_kwargs), args.gym_packages)
    if not is_run:
        if args.env is None and scores:
            raise parsing.UsageError("--env is needed to score the model")
        return source, recipe

    from sb3_ext.zoo import run_files, runs

    run = runs.Run(folder)
    source = str(run.final_model) if Path(source).is_dir() else source
    if run.entry.get("normalize") and not runs.normalization_of(source):  # SB3 keeps the statistics apart.
        source = separate_statistics.join(source, run.statistics, scratch / hub.MODEL)
    with ModelFile(source) as file:
        if not (scores or file.is_stock):
            return source, recipe
    saved = run.arguments["env_kwargs"] or run.entry.get("env_kwargs") or {}
    entry = run_files.environment(
        {**run.entry, "env_kwargs": {**saved, **recipe.env_kwargs}, "monitor_kwargs": None, "normalize": None}
    )
    recipe = card.Recipe(args.env or str(run.arguments.get("env")), packages=args.gym_packages, **entry)
    spec = parsing.env_spec(recipe.env_id, [])
    if not recipe.packages and not str(spec.entry_point).startswith("gymnasium."):
        recipe.packages.append("rl_zoo3.import_envs")  # Such as Atari, which the zoo registers.
    return source, recipe


def _summary(path: str) -> Summary:
    with ModelFile(path) as file:
        return summarize(file)


def _execute(code: str, environment: dict[str, str] | None = None) -> dict[str, Any]:
    """Run a program of the card's, which holds the user's values only as literals, and return its variables."""
    variables: dict[str, Any] = {}
    with ExitStack() as undo:
        for name, value in (environment or {}).items():
            if name in os.environ:
                undo.callback(os.environ.update, {name: os.environ[name]})
            os.environ[name] = value
            undo.callback(os.environ.pop, name, None)
        undo.callback(lambda: "env" in variables and variables["env"].close())
        exec(code, variables)
    return variables


def _statistics(value: object) -> object:
    if isinstance(value, dict):
        return {key: _statistics(item) for key, item in value.items()}
    return vars(value) if hasattr(value, "var") else value
