"""``sb3-ext record``: play an expert's episodes, and save them as demonstrations."""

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
from sb3_ext.zoo.names import is_model_source, resolve


def run(verb: str, arguments: list[str]) -> None:
    """Run ``record``."""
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
    outputs.check_replaceable([path])
    if not is_model_source(args.expert):
        imports.use_current_folder()  # The expert's module may lie there.
    spec = parsing.env_spec(args.env, args.gym_packages)
    with gym.make(spec, **dict(args.env_kwargs)) as env, tempfile.TemporaryDirectory() as scratch:
        expert = _with_statistics(resolve("expert", args.expert), Path(scratch))
        scratch_file = Path(scratch, path.name)
        _, episodes = experts.record_episodes(expert, env, args.episodes, scratch_file, seed=args.seed)
        outputs.write({path: scratch_file.read_bytes()})
    mean = returns_of(episodes).mean()
    n_steps = sum(episode.length for episode in episodes)
    print(f"Saved {args.episodes} episodes ({n_steps} steps, mean return {mean:.2f}) to {path}")


def _with_statistics(expert: object, scratch: Path) -> object:
    """For an SB3 model in a zoo run, give the path of a copy that holds the run's normalisation statistics.

    Any other expert is returned as it is.
    """
    if not isinstance(expert, str):
        return expert
    run_folder = Path(expert).absolute().parent
    env_name = run_folder.name.rpartition("_")[0]  # CartPole-v1_1 holds CartPole-v1/vecnormalize.pkl.
    statistics = run_folder / env_name / "vecnormalize.pkl"
    if statistics.is_file():
        with ModelFile(expert) as file:
            if file.is_from_sb3:
                return separate_statistics.join(expert, statistics, scratch / "expert.zip")
    return expert
