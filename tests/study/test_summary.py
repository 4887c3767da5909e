"""The statistics on worked numbers, and the reports of studies with made-up scores."""

import csv
import io
import math
from html import escape

import numpy as np
import pytest

pytest.importorskip("scipy")
pytest.importorskip("matplotlib")

from sb3_ext.study import plot, statistics, tables
from sb3_ext.study.cases import Case, Study


@pytest.fixture
def study_of(tmp_path):
    """From `{(id, variant): scores}`. A text stands for a crash, and None for a run still to do."""

    def make(rows, env="Env-v0"):
        cases = [Case(env, *name, range(len(scores)), {"is": name[1]}, print) for name, scores in rows.items()]
        study = Study(tmp_path / "runs.jsonl", cases)
        for case, scores in zip(cases, rows.values(), strict=True):
            for seed, score in enumerate(scores):
                if isinstance(score, str):
                    study.add(case, seed, {"error": score})
                elif score is not None:
                    study.add(case, seed, {"score": score, "steps": 30, "seconds": 1.5, "curve": [None, 0, score]})
        return study

    return make


def rows_of(study):
    lines = [line for line in tables.summary(study).splitlines() if line.startswith("| `")]
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines]


def test_the_interquartile_mean_ignores_the_outer_quarters():
    assert statistics.interquartile_mean([1000, 3, 4, -50, 5, 2, 7, 8]) == (3 + 4 + 5 + 7) / 4


def test_the_interval_is_that_of_the_exact_bootstrap():
    # Twelve draws from these hold k ones, with k ~ Binomial(12, 1/3). The middle six then average (k - 3) / 6.
    # P(k <= 3) = 0.39, P(k <= 6) = 0.934 and P(k <= 7) = 0.981.
    assert tuple(statistics.interval([0] * 8 + [1] * 4)) == pytest.approx((0, (7 - 3) / 6))


def test_the_chance_counts_pairs_and_a_tie_as_half():
    assert statistics.chance_to_beat([1, 3, 5], [3, 4]) == (0 + 0.5 + 2) / 6


@pytest.mark.parametrize("n", [2, 3, 4, 5])
def test_a_clean_sweep_is_as_likely_as_counting_says_also_with_ties(n):
    assert statistics.p_value([500] * n, [9] * n) == pytest.approx(2 / math.comb(2 * n, n))


def test_each_row_is_set_against_one_that_differs_in_one_thing(study_of):
    rows = {
        ("a", "x:1"): [10, 20, 30, 40],
        ("a", "x:2"): [50, 60, 80, 900],
        ("b", "x:1"): [1, 2, 3, 4],
        ("b", "x:2"): [0, 2.5, 3.5, 5],
    }
    first, better, worse, close = rows_of(study_of(rows))
    assert first[-3:] == ["", "", ""]
    assert (better[3], better[5:]) == ("70.0", ["50.0", "x:1", "100%", "better (p = 0.029)"])
    assert worse[-3:] == ["a", "0%", "worse (p = 0.029)"]
    assert close[-3:-1] == ["x:1", "56%"] and close[-1].startswith("cannot tell apart")


@pytest.mark.parametrize("first, second", [([1], [900]), ([1, 1, 1], [900] * 3), ([500] * 5, [500] * 5)])
def test_few_or_equal_seeds_give_no_verdict(study_of, first, second):
    assert rows_of(study_of({("a", "1"): first, ("a", "2"): second}))[1][-1].startswith("cannot tell apart")


def test_crashed_and_unfinished_runs_show(study_of):
    study = study_of({("a", "1"): [1, 2, None], ("a", "2"): [5, "ValueError: NaN", 7], ("a", "3"): ["Boom"] * 3})
    rows = rows_of(study)
    assert [row[2] for row in rows] == ["2 of 3", "2 of 3, 1 crashed", "0 of 3, 3 crashed"]
    assert "without the crashed" in rows[1][-1] and "seed 1: `ValueError: NaN`" in tables.summary(study)
    assert "Env-v0,a,2,1,,," in tables.results(study).splitlines()
    assert len(plot.curves(study).axes[0].lines) == 2


def test_the_curve_is_the_interquartile_mean(study_of):
    (line,) = plot.curves(study_of({("a", "1"): [1, 2, 4, 100]})).axes[0].lines
    np.testing.assert_array_equal(line.get_xydata(), [[10, np.nan], [20, 0], [30, 3]])


@pytest.mark.parametrize("text", ["=1+1", "-2", "a|b \\| c", "`x`` <b>y</b> ![z](z) *w*", '$\\nope{$ "q", r\n# s'])
def test_text_stays_text(study_of, text):
    markdown = pytest.importorskip("markdown_it").MarkdownIt().enable("table")
    study = study_of({("a", text): [1, text], ("a", "other"): [1, 2]}, env=text)
    row = next(csv.DictReader(io.StringIO(tables.results(study))))
    assert row["env"] == row["variant"] == "'" * (text[0] in "=-") + text
    page = markdown.render(tables.summary(study))
    # The heading, the row's name, its name as a rival, and the error.
    assert page.count(f"<code>{escape(' '.join(text.split()))}</code>") == 4
    assert "<b>" not in page and "<img" not in page and "<em>" not in page
    assert page.count("<td") == 2 * 9
    plot.curves(study).savefig(io.BytesIO(), dpi=20)  # Raises if the text is read as a formula.


def test_a_line_cut_short_costs_no_other_run(study_of):
    study = study_of({("a", "1"): [1, 2, None]})
    study.path.write_bytes(study.path.read_bytes()[:-9])
    (case,) = study.cases
    study = Study(study.path, [case])
    assert study.missing() == [(case, 1), (case, 2)]
    study.add(case, 2, {"score": 3})
    assert Study(study.path, [case]).scores(case) == [1, 3]
