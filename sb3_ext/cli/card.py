"""The model card, and the program in it that plays the model."""

import ast
import json
import os
import re
import shlex
import string
from collections.abc import Mapping
from dataclasses import dataclass, field

from sb3_ext.cli import privacy
from sb3_ext.cli.info import Summary
from sb3_ext.utils.type_aliases import State


@dataclass(frozen=True)
class _Variable:
    """Text that is not published, which the card's program reads from the reader's environment."""

    name: str
    is_bytes: bool

    def __repr__(self) -> str:
        code = f"os.environ[{self.name!r}]"
        return f"os.fsencode({code})" if self.is_bytes else code


@dataclass
class Recipe:
    """How to build a model's environment. It becomes source code, so that what is scored is what the card shows."""

    env_id: str
    env_kwargs: dict[str, object] = field(default_factory=dict)
    packages: list[str] = field(default_factory=list)
    # As in a zoo config.
    env_wrapper: object = None
    vec_env_wrapper: object = None
    frame_stack: int | None = None
    variables: list[str] = field(default_factory=list)

    @property
    def needs_zoo(self) -> bool:
        return bool(self.env_wrapper or self.vec_env_wrapper) or any(n.startswith("rl_zoo3") for n in self.packages)

    def withhold(self, permission: privacy.Permission) -> dict[str, tuple[str, str]]:
        """Put an environment variable in place of each text among the arguments, unless it may be published.

        :return: For each variable, the name of its argument and its value.
        """
        withheld: dict[str, tuple[str, str]] = {}

        def replace(names: privacy.Names, text: str | bytes) -> object:
            if permission.covers(names):
                return text
            variable = re.sub(r"\W", "_", f"ENV_{names[-1]}".upper(), flags=re.ASCII)
            while variable in withheld:
                variable += f"_{len(withheld) + 1}"
            withheld[variable] = (names[-1], os.fsdecode(text))
            return _Variable(variable, isinstance(text, bytes))

        def in_values(named: dict[str, object]) -> dict[str, object]:
            return {name: privacy.replace_text(value, replace, (name,)) for name, value in named.items()}

        def in_wrappers(wrappers: object) -> object:
            """A zoo config gives a wrapper's name, a dict from that to its arguments, or a list of those."""
            if isinstance(wrappers, list):
                return [in_wrappers(wrapper) for wrapper in wrappers]
            if isinstance(wrappers, dict):
                return in_values(wrappers)
            return wrappers

        self.env_kwargs = in_values(self.env_kwargs)
        self.env_wrapper = in_wrappers(self.env_wrapper)
        self.vec_env_wrapper = in_wrappers(self.vec_env_wrapper)
        self.variables = list(withheld)
        return withheld

    def loading_code(self, source: str, allow_pickle: bool, normalization: State | None) -> str:
        """A program that leaves the model in ``model``."""
        for name in self.packages:
            if not all(part.isidentifier() for part in name.split(".")):
                raise ValueError(f"{name!r} is not the name of a module")
        imports = [
            *(f"import {name}" for name in (*["os"] * bool(self.variables), "sb3_ext", *self.packages)),
            "from stable_baselines3.common.env_util import make_vec_env",
        ]
        arguments = [_literal(self.env_id), *([f"env_kwargs={_literal(self.env_kwargs)}"] if self.env_kwargs else [])]
        if self.env_wrapper or self.vec_env_wrapper:
            imports.append("from rl_zoo3 import get_wrapper_class")
        if self.env_wrapper:
            arguments.append(f"wrapper_class=get_wrapper_class({_literal({'env_wrapper': self.env_wrapper})})")
        lines = [f"env = make_vec_env({', '.join(arguments)})"]
        if self.vec_env_wrapper:
            lines.append(f"env = get_wrapper_class({_literal({'env_wrapper': self.vec_env_wrapper})})(env)")
        if self.frame_stack:
            imports.append("from stable_baselines3.common import vec_env")
            # `load` fills in the statistics, but would put its own wrapper outside the stack.
            if normalization and normalization.get("vec_normalize", True):
                kept = {name: normalization[name] for name in ("norm_obs", "norm_obs_keys", "clip_obs", "epsilon")}
                lines.append(f"env = vec_env.VecNormalize(env, training=False, norm_reward=False, **{_literal(kept)})")
            lines.append(f"env = vec_env.VecFrameStack(env, {_literal(self.frame_stack)})")
        lines.append(f"model = sb3_ext.load({_literal(source)}, env=env{', allow_pickle=True' * allow_pickle})")
        return "\n".join([*imports, "", *lines])


def scoring_code(episodes: int, seed: int) -> str:
    """Follows ``Recipe.loading_code``, and leaves the score in ``mean`` and ``std``."""
    return (
        f"model.set_random_seed({seed})\n"
        f"returns = sb3_ext.evaluate(model, model.get_env(), n_episodes={episodes})\n"
        "mean, std = returns.mean(), returns.std()\n"
        'print(f"Mean return: {mean:.2f} +/- {std:.2f}")'
    )


def install_command(origin: str, extras: list[str], also: list[str]) -> str:
    """:param origin: A git URL or a path, since the package is not on PyPI."""
    origin, suffix = privacy.without_credentials(origin), f"[{','.join(extras)}]" if extras else ""
    requirement = f"sb3-ext{suffix} @ git+{origin.removeprefix('git+')}" if "://" in origin else origin + suffix
    return shlex.join(["pip", "install", requirement, *also])


def render(
    summary: Summary,
    results: Mapping[str, object],
    description: str,
    install: str,
    code: str,
    local: bool,
    variables: list[str],
) -> str:
    env_id, score = str(results["env"]), f"{results['mean_reward']:.2f} +/- {results['std_reward']:.2f}"
    result = {
        "task": {"type": "reinforcement-learning"},
        "dataset": {"name": env_id, "type": env_id},
        "metrics": [{"type": "mean_reward", "name": "mean_reward", "value": score}],
    }
    metadata = {
        "library_name": "sb3-ext",
        "pipeline_tag": "reinforcement-learning",
        "tags": [env_id, "reinforcement-learning", "stable-baselines3"],
        "model-index": [{"name": summary.algorithm, "results": [result]}],
    }
    safety = "Loading it runs no pickle."
    if summary.needs_pickle:
        safety = f"**Loading it runs pickle**, for {_text(', '.join(summary.needs_pickle))}, which can run any code."
    paragraphs = [
        "\n".join(["---", *(f"{name}: {json.dumps(value)}" for name, value in metadata.items()), "---"]),
        f"# {_text(summary.algorithm)} on {_text(env_id)}",
        _text(description),
        f"A model for sb3_ext, a Stable-Baselines3 plugin, trained for {summary.steps:,} steps. "
        f"Its mean return over {results['n_episodes']} deterministic episodes is **{score}**. {safety}",
        "## Use it",
        "Install sb3_ext:" if "://" in install else "Install sb3_ext from a checkout of its repository:",
        _block("sh", install),
        f"This repeats the evaluation{', from the folder that holds this card' * local}:",
        _block("python", code),
        f"First set `{'`, `'.join(variables)}` to your own values: the author's are not published." * bool(variables),
        "## Settings",
        _block("json", json.dumps(summary.settings, indent=2)),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _literal(value: object) -> str:
    def check(part: object) -> None:
        if isinstance(part, dict | list | tuple | set) and type(part) in (dict, list, tuple, set):
            for item in part.items() if isinstance(part, dict) else part:
                check(item)
        elif not isinstance(part, _Variable):
            try:
                ast.literal_eval(repr(part))
            except (ValueError, SyntaxError):
                problem = f"A model card can only build an environment from plain values, not {part!r:.200}"
                raise ValueError(problem) from None

    check(value)
    return repr(value)


def _text(text: str) -> str:
    """One paragraph that neither Markdown nor HTML reads anything into."""
    text = " ".join(text.split())
    harmless = r"(?<=[a-zA-Z])[-.,]|(?<=\w)[-.,](?=\w)"
    return re.sub(rf"(?!{harmless})[{re.escape(string.punctuation)}]", lambda mark: f"&#{ord(mark[0])};", text)


def _block(language: str, content: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", content))])
    return f"{fence}{language}\n{content}\n{fence}"
