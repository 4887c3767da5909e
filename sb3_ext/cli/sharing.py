"""``sb3-ext export`` and ``sb3-ext push``."""

import argparse
import json
import re
import shutil
import tempfile
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sb3_ext import zoo
from sb3_ext._checks import checked, integer
from sb3_ext.algorithms import rebuild
from sb3_ext.algorithms.inspection import ALGORITHMS
from sb3_ext.cli import card, parsing
from sb3_ext.cli.info import Summary, as_data, summarize
from sb3_ext.evaluation import MAX_EPISODE_STEPS
from sb3_ext.saving import hub, normalization
from sb3_ext.saving.model_files import ModelFile

_STATISTICS, _RESULTS = "vec_normalize.json", "results.json"


def run(verb: str, arguments: list[str]) -> None:
    args = parsing.parse(_parser(verb), verb, arguments)
    checked("--episodes", args.episodes, integer(1))
    checked("--seed", args.seed, integer(0, 2**32 - 1))
    repo = None if args.repo is None else hub.repo_id(args.repo)
    if verb == "export" and args.onnx:
        return _export_onnx(args)
    if verb == "push":
        hub.client()  # A missing extra shows before the evaluation.
    elif args.output.exists() and any(args.output.iterdir()) and not _is_export(args.output):
        raise FileExistsError(f"{args.output} holds other files. Give a new folder, or that of an earlier export.")
    with tempfile.TemporaryDirectory() as folder:
        _write(Path(folder), args, repo)
        if verb == "push":
            print(f"Uploaded to {hub.upload(folder, str(repo), args.private, replaces=[_STATISTICS])}")
        else:
            args.output.mkdir(parents=True, exist_ok=True)
            (args.output / _STATISTICS).unlink(missing_ok=True)
            for path in Path(folder).iterdir():
                shutil.copyfile(path, args.output / path.name)
            print(f"Exported to {args.output}")


def _export_onnx(args: argparse.Namespace) -> None:
    source, recipe, normalized = _model_and_recipe(args, needs_env=False)
    summary = _checked_summary(source, normalized, args.allow_pickle)
    with ModelFile(source) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", normalization.RAW_OBSERVATIONS_WARNING)  # The ONNX file applies them.
        if not file.is_stock:
            model = rebuild.any_model_from(file, None, args.allow_pickle, {"device": "cpu"})
        elif recipe.env_id is None:
            raise parsing.UsageError("--env is needed for a file of SB3's, which holds its spaces only as pickles")
        else:
            parsing.env_spec(recipe.env_id, recipe.packages)
            model = _execute(recipe.loading_code(source, args.allow_pickle, summary.normalization))["model"]
    model.export_onnx(path := args.output if args.output.suffix == ".onnx" else args.output / "model.onnx")
    print(f"Exported to {path}")


def _is_export(folder: Path) -> bool:
    return (folder / hub.MODEL).is_file() and (folder / _RESULTS).is_file()


def _parser(verb: str) -> argparse.ArgumentParser:
    what = "a model with its settings, its score and a model card."
    parser = argparse.ArgumentParser(description=f"{'Upload' if verb == 'push' else 'Write to a folder'} {what}")
    parser.add_argument("model", help="a saved model, or a zoo run's folder or a model in it, which gives --env")
    if verb == "push":
        parser.add_argument("repo", help="owner/repo, which is created if need be")
        parser.add_argument("--private", action="store_true", help="create the repository as a private one")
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
    parser.add_argument("--allow-pickle", action="store_true", help="trust a model that needs pickle")
    return parser


def _write(folder: Path, args: argparse.Namespace, repo: str | None) -> None:
    source, recipe, normalized = _model_and_recipe(args)
    spec = parsing.env_spec(recipe.env_id, recipe.packages)
    if spec.max_episode_steps is None:
        recipe.env_kwargs.setdefault("max_episode_steps", MAX_EPISODE_STEPS)
    summary = _checked_summary(source, normalized, args.allow_pickle)
    # Saving it again turns an SB3 file into ours, and drops the author's paths.
    model = _execute(recipe.loading_code(source, args.allow_pickle, summary.normalization))["model"]
    model.tensorboard_log, model.verbose = None, 0
    model.save(saved := str(folder / hub.MODEL))
    summary = _summary(saved)

    def program(source: str) -> str:
        loads = recipe.loading_code(source, bool(summary.needs_pickle), summary.normalization)
        return f"{loads}\n{card.scoring_code(args.episodes, args.seed)}"

    score = _execute(program(saved))
    results = {"env": recipe.env_id, "mean_reward": float(score["mean"]), "std_reward": float(score["std"])}
    results.update(n_episodes=args.episodes, seed=args.seed, deterministic=True)
    config = {name: value for name, value in vars(summary).items() if name != "normalization"}
    files = {"config.json": {**config, "env": asdict(recipe)}, _RESULTS: results}
    if summary.normalization:
        files[_STATISTICS] = {name: _statistics(v) for name, v in summary.normalization.items() if name != "returns"}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(as_data(content), indent=2) + "\n", encoding="utf-8")

    extras = ["hub"] * bool(repo) + ["zoo"] * recipe.needs_zoo
    engines = [f"gymnasium[{name}]" for name in re.findall(r"^gymnasium\.envs\.(box2d|mujoco)", str(spec.entry_point))]
    engines += ["ale-py", "opencv-python-headless"] * str(spec.entry_point).startswith("ale_py")
    install = card.install_command(args.install_from, extras, engines)
    code = program(f"hf://{repo}" if repo else hub.MODEL)
    text = card.render(summary, results, args.description, install, code, local=repo is None)
    (folder / "README.md").write_text(text, encoding="utf-8")


def _checked_summary(source: str, normalized: bool, allow_pickle: bool) -> Summary:
    summary = _summary(source)
    if summary.needs_pickle and summary.algorithm in ALGORITHMS and not allow_pickle:
        raise ValueError(
            f"{source} needs pickle for {', '.join(summary.needs_pickle)}, which can run any code. "
            "Pass --allow-pickle if you trust it; a model card will then warn its readers."
        )
    if normalized and not summary.normalization:
        raise ValueError(
            f"{source} was trained under VecNormalize, but does not hold the statistics. "
            "Load it with sb3_ext.load in an env that has them, save it, and export that file."
        )
    return summary


def _model_and_recipe(args: argparse.Namespace, needs_env: bool = True) -> tuple[str, card.Recipe, bool]:
    """The model's path, its environment, and whether a zoo run says that it was normalised."""
    source = str(rebuild.local(args.model))
    folder = Path(source) if Path(source).is_dir() else Path(source).parent
    # A run's YAML is trusted as code, so it is read only from a folder that was named or that is plainly a run's.
    in_run = not args.model.startswith("hf://") and any(
        folder.absolute().name.startswith(f"{path.parent.name}_") for path in folder.glob("*/args.yml")
    )
    if not (in_run or Path(source).is_dir()):
        if args.env is None and needs_env:
            raise parsing.UsageError("--env is needed to score the model")
        return source, card.Recipe(args.env, dict(args.env_kwargs), args.gym_packages), False

    zoo._require("rl_zoo3")
    from sb3_ext.zoo.runs import Run

    run = Run(folder)
    recipe = card.Recipe(
        args.env or run.arguments["env"],
        {**(run.arguments["env_kwargs"] or run.entry.get("env_kwargs", {})), **dict(args.env_kwargs)},
        list(dict.fromkeys([*run.arguments["gym_packages"], *args.gym_packages])),
        **{name: run.entry.get(name) for name in ("env_wrapper", "vec_env_wrapper", "frame_stack")},
    )
    if needs_env:
        spec = parsing.env_spec(recipe.env_id, [*recipe.packages, "rl_zoo3.import_envs"])
        if not recipe.packages and not str(spec.entry_point).startswith("gymnasium."):
            recipe.packages.append("rl_zoo3.import_envs")  # Such as Atari, which the zoo registers.
    return str(run.final_model) if Path(source).is_dir() else source, recipe, bool(run.entry.get("normalize"))


def _summary(path: str) -> Summary:
    with ModelFile(path) as file:
        return summarize(file)


def _execute(code: str) -> dict[str, Any]:
    """Run a program of the card's, which holds the user's values only as literals, and return its variables."""
    variables: dict[str, Any] = {}
    try:
        exec(code, variables)
    finally:
        if "env" in variables:
            variables["env"].close()
    return variables


def _statistics(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _statistics(item) for key, item in value.items()}
    return vars(value) if hasattr(value, "var") else value
