"""Runs the code in the README, the docs and the examples, with every `learn` cut short."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

import sb3_ext
from sb3_ext import (
    A2C,
    A3C,
    PPO,
    callbacks,
    distributed,
    experts,
    exploration,
    offline,
    plots,
    policies,
    replay,
    rules,
    schedules,
    study,
    wrappers,
)
from sb3_ext.algorithms.discrete import DiscreteAlgorithm
from sb3_ext.algorithms.off_policy import OffPolicy
from tests.helpers import own_registrations

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = [sb3_ext, distributed, experts, exploration, offline, plots, policies, replay, rules, schedules, wrappers]
MODULES += [callbacks, study]
# tests/distributed runs the blocks that need a cluster.
BLOCKS = {
    f"{page.name}-{index}": block
    for page in PAGES
    if page.name != "distributed.md"
    for index, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.fixture(autouse=True)
def short_runs_in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for cls in (OffPolicy, A2C, A3C, PPO):

        def learn(self, total_timesteps, *args, learn=cls.learn, **kwargs):
            limit = getattr(self, "learning_starts", 0) + 40
            limit = min(limit, 1040) if getattr(self, "batch_norm", False) else limit  # `auto` shortens its warm-up.
            return learn(
                self, total_timesteps if total_timesteps <= 1000 else min(total_timesteps, limit), *args, **kwargs
            )

        monkeypatch.setattr(cls, "learn", learn)
    monkeypatch.setattr(OffPolicy, "learn_offline", lambda self, _, learn=OffPolicy.learn_offline: learn(self, 40))
    # Another process would train in full.
    monkeypatch.setattr(study.workers, "on_this_machine", lambda runs, _: study.workers.in_this_process(runs))
    monkeypatch.setattr(study.own_cases, "EPISODES", 1)
    monkeypatch.setattr(
        study.curve, "learn", lambda model, _, callback, learn=study.curve.learn: learn(model, 3, callback)
    )


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_runs(name):
    with own_registrations():
        exec(compile(BLOCKS[name], name, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_an_example_runs_and_reports(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert re.search(r"\d", capsys.readouterr().out)


@pytest.mark.parametrize("module", MODULES)
def test_every_public_argument_is_described(module):
    for public in (getattr(module, name) for name in module.__all__):
        if inspect.isclass(public) or inspect.isfunction(public):
            owners = [owner for owner in getattr(public, "__mro__", [public]) if owner.__module__.startswith("sb3_ext")]
            text = "".join(owner.__doc__ or "" for owner in owners)
            names = {
                name
                for owner in (public, *(base for base in (DiscreteAlgorithm, OffPolicy) if base in owners))
                for name, parameter in inspect.signature(owner).parameters.items()
                if not name.startswith("_") and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            }
            assert {name for name in names if not re.search(f":param {name}:|``{name}``", text)} == set(), public


def test_the_reference_has_every_public_name():
    entries = set(re.findall(r"^::: sb3_ext\.(\w+)", (ROOT / "docs" / "reference.md").read_text(), re.MULTILINE))
    assert entries >= {*sb3_ext.__all__, *(module.__name__.split(".")[-1] for module in MODULES)} - {
        "__version__",
        "sb3_ext",
    }


@pytest.mark.parametrize(
    "page",
    [*PAGES, *(ROOT / name for name in ("CONTRIBUTING.md", "zoo_configs/README.md", "benchmarks/README.md"))],
    ids=lambda page: page.name,
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
