"""``sb3-ext record``."""

import argparse
from pathlib import Path

import gymnasium as gym

from sb3_ext import experts
from sb3_ext.cli import parsing
from sb3_ext.zoo.names import resolve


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
    with gym.make(parsing.env_spec(args.env, args.gym_packages), **dict(args.env_kwargs)) as env:
        rewards = experts.record(resolve("expert", args.expert), env, args.episodes, path, seed=args.seed)["rewards"]
    mean = rewards.sum() / args.episodes
    print(f"Saved {args.episodes} episodes ({len(rewards)} steps, mean return {mean:.2f}) to {path}")
