"""``sb3-ext record``."""

import argparse
import tempfile
from pathlib import Path

import gymnasium as gym

from sb3_ext import experts
from sb3_ext.cli import outputs, parsing
from sb3_ext.evaluation.scoring import returns_of
from sb3_ext.loading import separate_statistics
from sb3_ext.saving.model_files import ModelFile
from sb3_ext.zoo import imports
from sb3_ext.zoo.names import is_model, resolve


def run(verb: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description="Record an expert's episodes, for `demonstrations=`.")
    parser.add_argument("--expert", required=True, help="a saved model, hf://owner/repo, or module.name")
    parsing.add_env_options(parser, required=True)
    parser.add_argument("-o", "--output", type=Path, required=True, help="the .npz file to write")
    parser.add_argument("-n", "--episodes", type=int, default=10, help="how many episodes (default: 10)")
    parser.add_argument("--seed", type=int, help="seeds the first reset")
    args = parsing.parse(parser, verb, arguments)

    path = args.output if args.output.suffix else args.output.with_suffix(".npz")
    if path.suffix != ".npz":
        raise parsing.UsageError(f"-o must be an .npz file, not {path}")
    outputs.check([path])
    if not is_model(args.expert):
        imports.use_current_folder()
    spec = parsing.env_spec(args.env, args.gym_packages)
    with gym.make(spec, **dict(args.env_kwargs)) as env, tempfile.TemporaryDirectory() as folder:
        new, expert = Path(folder, path.name), _with_statistics(resolve("expert", args.expert), Path(folder))
        _, episodes = experts.record_episodes(expert, env, args.episodes, new, seed=args.seed)
        outputs.deliver({new: path})
    mean = returns_of(episodes).mean()
    n_steps = sum(episode.length for episode in episodes)
    print(f"Saved {args.episodes} episodes ({n_steps} steps, mean return {mean:.2f}) to {path}")


def _with_statistics(expert: object, scratch: Path) -> object:
    """In the folder of a zoo run, those of an SB3 model lie beside it."""
    if isinstance(expert, str):
        folder = Path(expert).absolute().parent
        if (statistics := folder / folder.name.rpartition("_")[0] / "vecnormalize.pkl").is_file():
            with ModelFile(expert) as file:
                if file.is_stock:
                    return separate_statistics.join(expert, statistics, scratch / "expert.zip")
    return expert
