"""The text of ``results.csv`` and ``summary.md``."""

import csv
import io
import re

import numpy as np

from sb3_ext.study import statistics
from sb3_ext.study.cases import Case, Study

COLUMNS = ("env", "algo", "variant", "seed", "score", "steps", "seconds")
HEADER = """\
| Id | Variant | Seeds | IQM | 95% interval | Worst seed | Against | Chance to beat it | Verdict |
|---|---|---:|---:|---:|---:|---|---:|---|"""
_METHOD = """\
IQM is the mean of the middle half of the seeds' scores. Its bootstrap interval is too narrow with fewer than about
ten seeds. The chance is that of one run beating one run of the other row. A verdict needs p < 0.05 in a two-sided
Mann-Whitney test, which three seeds each cannot reach. Of rows that are in truth alike, up to one in twenty gets one.
"""


def results(study: Study) -> str:
    """A crashed run has a row with no score."""
    writer = csv.writer(text := io.StringIO())
    writer.writerow(COLUMNS)
    for case in study.cases:
        # A spreadsheet would run a cell that starts with one of these.
        names = [re.sub(r"^(?=[=+\-@\s])", "'", name) for name in (case.env, case.algo, case.variant)]
        for seed, result in study.results(case).items():
            writer.writerow([*names, seed, *map(result.get, ("score", "steps", "seconds"))])
    return text.getvalue()


def summary(study: Study) -> str:
    parts = []
    for env in dict.fromkeys(case.env for case in study.cases):
        cases = [case for case in study.cases if case.env == env]
        parts += [f"## {_code(env)}", "\n".join([HEADER, *(_row(study, case, cases) for case in cases)])]
        crashes = [
            f"- {_code(str(case))}, seed {seed}: {_code(result['error'])}"
            for case in cases
            for seed, result in study.results(case).items()
            if "error" in result
        ]
        if crashes:
            parts += ["These runs crashed, so the figures of their rows cover only the survivors:", "\n".join(crashes)]
    return "\n\n".join([*parts, _METHOD])


def figures(scores: list[float]) -> list[str]:
    """The interquartile mean, its interval and the worst score."""
    if not scores:
        return ["", "", ""]
    interval = " to ".join(map(number, statistics.interval(scores))) if len(scores) > 1 else ""
    return [number(float(statistics.interquartile_mean(scores))), interval, number(min(scores))]


def number(value: float) -> str:
    return f"{value:.1f}" if abs(value) >= 10 else np.format_float_positional(value, 3, fractional=False, trim="-")


def _row(study: Study, case: Case, cases: list[Case]) -> str:
    scores, wanted = study.scores(case), len(case.seeds)
    crashed = len(study.results(case)) - len(scores)
    seeds = f"{len(scores)}" + f" of {wanted}" * (len(scores) < wanted) + f", {crashed} crashed" * bool(crashed)
    cells = [_code(case.algo), _code(case.variant), seeds, *figures(scores), "", "", ""]
    # One thing differs at a time: the variant within an id, or the id at the first variant.
    first = next(other for other in cases if other.algo == case.algo)
    rival, name = (cases[0], cases[0].algo) if first is case else (first, first.variant)
    if rival is not case and scores and (rivals := study.scores(rival)):
        chance, p = statistics.chance_to_beat(scores, rivals), statistics.p_value(scores, rivals)
        verdict = "cannot tell apart" if p >= statistics.SIGNIFICANCE else "better" if chance > 0.5 else "worse"
        survivors = ", without the crashed" * (crashed > 0 or len(study.results(rival)) > len(rivals))
        cells[-3:] = _code(name), f"{chance:.0%}", f"{verdict} (p = {p:.2g}){survivors}"
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _code(text: str) -> str:
    """A code span on one line, in which nothing is markup."""
    text = " ".join(text.split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
