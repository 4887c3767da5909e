"""The published scores, the runs behind them and the shipped configs agree."""

import json
import re
from pathlib import Path

import pytest
import yaml

pytest.importorskip("rl_zoo3")

from benchmarks import (
    ablation,
    continuous,
    epidemic,
    exploration,
    games,
    imitation,
    learning,
    memory,
    mixed_actions,
    offline,
    ppo,
    rare_rewards,
    runs,
    sac,
    speed,
    untuned,
)
from sb3_ext.study import tables

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
CONFIGS = (ROOT / "zoo_configs" / "README.md").read_text(encoding="utf-8")


def test_the_docs_give_the_figures_of_every_seed_at_the_shipped_settings():
    study = learning.study()
    assert [f"{case}, seed {seed}" for case, seed in study.missing()] == []
    assert learning.table(study) in CONFIGS


def test_the_docs_give_the_untuned_figures_of_every_seed_at_the_settings_of_auto():
    study = untuned.study()
    assert [f"{case}, seed {seed}" for case, seed in study.missing() if "SB3" not in case.variant] == []
    assert untuned.needless_table(study) in PAGE
    assert untuned.table(study, untuned.DISCRETE) in PAGE and untuned.table(study, untuned.CONTINUOUS) in PAGE


def test_the_docs_give_the_ablation_and_the_figures_from_logs():
    page = (ROOT / "benchmarks" / "README.md").read_text(encoding="utf-8")
    assert ablation.study().missing() == [] and tables.summary(ablation.study()).split("\n\n")[1] in page
    assert offline.study().missing() == []
    assert offline.tables(offline.study())[0] in PAGE


@pytest.mark.slow
def test_the_docs_give_the_figures_of_continuous_control():
    assert continuous.study().missing() == []
    assert continuous.table(continuous.study()) in CONFIGS
    assert sac.study().missing() == [] and all(table in PAGE for table in sac.tables(sac.study()))
    assert epidemic.study().missing() == []
    assert epidemic.table(epidemic.study()) in (ROOT / "docs" / "imitation.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("benchmark", [memory, mixed_actions])
def test_the_docs_give_every_run_of(benchmark):
    study = benchmark.study()
    assert study.missing() == [] and benchmark.table(study) in PAGE


def test_the_docs_give_every_run_on_games():
    study = games.study()
    page = (ROOT / "docs" / "images-and-boards.md").read_text(encoding="utf-8")
    assert study.missing() == [] and all(table in page for table in games.tables(study))


def test_the_docs_give_every_run_with_rare_rewards():
    study = rare_rewards.study()
    assert study.missing() == []
    assert rare_rewards.table(study) in (ROOT / "docs" / "exploration.md").read_text(encoding="utf-8")


def test_the_docs_give_the_runs_of_ppo():
    assert ppo.study().missing() == []
    assert ppo.table(ppo.study()) in (ROOT / "docs" / "actor-critic.md").read_text(encoding="utf-8")


def test_the_docs_give_the_speed_of_every_case():
    results = json.loads(speed.RESULTS.read_text())
    assert list(results) == list(speed.CASES)
    assert speed.table(results) in (ROOT / "docs" / "speed.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name, benchmark", [("exploration", exploration), ("imitation", imitation)])
def test_a_benchmark_finds_its_runs(name, benchmark):
    assert runs.study(name, benchmark.CASES).missing() == []


@pytest.mark.parametrize("path", sorted((ROOT / "zoo_configs").glob("*.yml")), ids=lambda path: path.stem)
def test_an_entry_is_measured_or_marked_as_untuned(path):
    text = path.read_text(encoding="utf-8")
    untuned = re.findall(r"^# Untuned.*\n(?:#.*\n)*(\S+):", text, re.MULTILINE)
    measured = {env_id for env_id, algos in learning.IDS.items() if path.stem in algos}
    measured |= set(continuous.TASKS if path.stem == "d4pg" else ())
    # A3C runs on Ray, so it has a benchmark of its own.
    assert yaml.safe_load(text).keys() - untuned == ({"CartPole-v1"} if path.stem == "a3c" else measured)
