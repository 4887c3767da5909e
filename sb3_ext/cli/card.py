"""Write the model card: a README in Markdown, with the metadata that the Hugging Face Hub reads at its top."""

import json
import re
import shlex
import string
from collections.abc import Mapping

from sb3_ext.cli import privacy
from sb3_ext.cli.info import Summary


def install_command(origin: str, extras: list[str], other_requirements: list[str]) -> str:
    """Write the pip command that installs this package.

    :param origin: A git URL or a path, since the package is not on PyPI.
    """
    origin = privacy.without_credentials(origin)
    extras_suffix = f"[{','.join(extras)}]" if extras else ""
    if "://" in origin:
        requirement = f"sb3-ext{extras_suffix} @ git+{origin.removeprefix('git+')}"
    else:
        requirement = origin + extras_suffix
    return shlex.join(["pip", "install", requirement, *other_requirements])


def render(
    summary: Summary,
    results: Mapping[str, object],
    description: str,
    install: str,
    code: str,
    is_local: bool,
    variables: list[str],
) -> str:
    """Write the text of a model card.

    :param results: The content of ``results.json``.
    :param description: The user's paragraph, as plain text.
    :param install: The result of ``install_command``.
    :param code: The program that repeats the evaluation.
    :param is_local: Whether that program loads the model from the card's folder, and not from the Hub.
    :param variables: The environment variables that the program reads.
    """
    env_id = str(results["env"])
    score = f"{results['mean_reward']:.2f} +/- {results['std_reward']:.2f}"
    if summary.needs_pickle:
        safety = f"**Loading it runs pickle**, for {_escape(', '.join(summary.needs_pickle))}, which can run any code."
    else:
        safety = "Loading it runs no pickle."
    from_where = ", from the folder that holds this card" if is_local else ""

    paragraphs = [
        _front_matter(summary.algorithm, env_id, score),
        f"# {_escape(summary.algorithm)} on {_escape(env_id)}",
        _escape(description),
        f"A model for sb3_ext, a Stable-Baselines3 plugin, trained for {summary.steps:,} steps. "
        f"Its mean return over {results['n_episodes']} deterministic episodes is **{score}**. {safety}",
        "## Use it",
        "Install sb3_ext:" if "://" in install else "Install sb3_ext from a checkout of its repository:",
        _code_block("sh", install),
        f"This repeats the evaluation{from_where}:",
        _code_block("python", code),
    ]
    if variables:
        paragraphs.append(f"First set `{'`, `'.join(variables)}` to your own values: the author's are not published.")
    paragraphs.append("## Settings")
    paragraphs.append(_code_block("json", json.dumps(summary.settings, indent=2)))
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph) + "\n"


def _front_matter(algorithm: str, env_id: str, score: str) -> str:
    """Write the Hub's metadata. It is YAML, with each value as JSON, so that no YAML library is needed."""
    result = {
        "task": {"type": "reinforcement-learning"},
        "dataset": {"name": env_id, "type": env_id},
        "metrics": [{"type": "mean_reward", "name": "mean_reward", "value": score}],
    }
    metadata = {
        "library_name": "sb3-ext",
        "pipeline_tag": "reinforcement-learning",
        "tags": [env_id, "reinforcement-learning", "stable-baselines3"],
        "model-index": [{"name": algorithm, "results": [result]}],
    }
    lines = [f"{name}: {json.dumps(value)}" for name, value in metadata.items()]
    return "\n".join(["---", *lines, "---"])


def _escape(text: str) -> str:
    """Turn text into one paragraph that neither Markdown nor HTML reads any markup into."""
    text = " ".join(text.split())
    # A hyphen, full stop or comma stays as it is after a letter or inside a word. Other punctuation becomes an entity.
    harmless = r"(?<=[a-zA-Z])[-.,]|(?<=\w)[-.,](?=\w)"
    return re.sub(rf"(?!{harmless})[{re.escape(string.punctuation)}]", lambda mark: f"&#{ord(mark[0])};", text)


def _code_block(language: str, content: str) -> str:
    """Write a code block whose fence is longer than any run of backticks in it."""
    longest_run = max(map(len, re.findall("`+", content)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}{language}\n{content}\n{fence}"
