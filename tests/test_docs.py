"""Runs the code in the README, the docs and the examples, with every `learn` cut short."""

import re
import runpy
from pathlib import Path

import pytest

from sb3_ext import A2C, A3C
from sb3_ext.algorithms.rollouts import Rollouts

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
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
    for cls in (Rollouts, A2C, A3C):

        def learn(self, total_timesteps, *args, learn=cls.learn, **kwargs):
            limit = getattr(self, "learning_starts", 0) + 40
            return learn(
                self, total_timesteps if total_timesteps <= 1000 else min(total_timesteps, limit), *args, **kwargs
            )

        monkeypatch.setattr(cls, "learn", learn)


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_runs(name):
    exec(compile(BLOCKS[name], name, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_an_example_runs_and_reports(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert re.search(r"\d", capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
