"""The published scores, the runs behind them and the shipped configs agree."""

import re
from pathlib import Path

import pytest
import yaml

from benchmarks import learning, runs

ROOT = Path(__file__).parents[1]
RESULTS = runs.load("learning")


@pytest.mark.parametrize("name", learning.NAMES)
def test_the_docs_give_the_figures_of_every_seed(name):
    seeds = [*learning.SEEDS, *(learning.FRESH_SEEDS if name in learning.RETUNED else [])]
    assert [row["seed"] for row in RESULTS[name]] == seeds
    assert learning.table_row(name, RESULTS[name]) in (ROOT / "docs" / "results.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("path", sorted((ROOT / "zoo_configs").glob("*.yml")), ids=lambda path: path.stem)
def test_an_entry_is_measured_at_its_budget_or_marked_as_untuned(path):
    text = path.read_text(encoding="utf-8")
    untuned = re.findall(r"^# Untuned.*\n(?:#.*\n)*(\S+):", text, re.MULTILINE)
    budgets = {env_id: entry["n_timesteps"] for env_id, entry in yaml.safe_load(text).items() if env_id not in untuned}
    if path.stem == "a3c":  # It runs on Ray, so it has a benchmark of its own.
        assert list(budgets) == ["CartPole-v1"]
    else:
        measured = [env_id for env_id, algos in learning.IDS.items() if path.stem in algos]
        assert budgets == {env_id: RESULTS[f"{env_id} {path.stem}"][0]["steps"] for env_id in measured}
