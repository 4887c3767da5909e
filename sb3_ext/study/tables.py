"""The report of a study, which ``study.compare`` prints and ``sb3-ext compare`` writes, and ``results.csv``."""

import csv
import io
import re
from dataclasses import dataclass

import numpy as np

from sb3_ext.study import statistics
from sb3_ext.study.cases import Case, Study

COLUMNS = ("env", "algo", "variant", "seed", "score", "steps", "seconds")
# Every report has this text, by which a study knows the file that it may replace.
CHANCE_COLUMN = "Chance to beat it"
_NUMBER_COLUMNS = ("Seeds", "IQM", "95% interval", "Worst seed", CHANCE_COLUMN)
_METHOD = """\
IQM is the mean of the middle half of the seeds' scores. Its bootstrap interval is too narrow with fewer than about
ten seeds. The chance is that of one run beating one run of the other row. A verdict needs p < 0.05 in a two-sided
Mann-Whitney test, which three seeds each cannot reach. Of pairs that are in truth alike, up to one in twenty gets one.
The best row is picked by its scores, so the verdicts below a table are more often luck than those in it.
"""


@dataclass(frozen=True)
class _RankTest:
    """The Mann-Whitney test of one case's scores against a rival's. Every verdict comes from one."""

    chance: float
    p_value: float
    has_enough_seeds: bool
    has_crashed_runs: bool

    @classmethod
    def of(cls, study: Study, case: Case, rival: Case) -> "_RankTest":
        scores = study.scores(case)
        rival_scores = study.scores(rival)
        return cls(
            chance=statistics.chance_to_beat(scores, rival_scores),
            p_value=statistics.p_value(scores, rival_scores),
            has_enough_seeds=statistics.can_be_significant(len(scores), len(rival_scores)),
            has_crashed_runs=bool(_errors(study, case) or _errors(study, rival)),
        )

    @property
    def is_significant(self) -> bool:
        return self.p_value < statistics.SIGNIFICANCE

    @property
    def evidence(self) -> str:
        text = f"(p = {self.p_value:.2g})"
        return f"{text}, without the crashed runs" if self.has_crashed_runs else text

    def as_cell(self) -> str:
        if not self.is_significant:
            return f"cannot tell apart {self.evidence}"
        return f"{'better' if self.chance > 0.5 else 'worse'} {self.evidence}"

    def as_sentence(self, name: str, rival: str) -> str:
        if self.is_significant:
            winner, loser = (name, rival) if self.chance > 0.5 else (rival, name)
            return f"{winner} is better than {loser} {self.evidence}."
        if not self.has_enough_seeds:
            return f"Too few seeds to tell {name} and {rival} apart."
        return f"Cannot tell {name} and {rival} apart {self.evidence}."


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
    """Write the report, in Markdown that also reads well as plain text.

    Each environment gets a table, the verdicts on its best row, and a list of the runs that crashed.
    """
    paragraphs = []
    for env in dict.fromkeys(case.env for case in study.cases):
        cases = [case for case in study.cases if case.env == env]
        if env:
            paragraphs.append(f"## {_code(env)}")
        paragraphs.append(_table([_row(study, case, cases) for case in cases]))
        paragraphs.append("\n".join(f"- {sentence}" for sentence in verdicts(study, cases)))
        crashes = [
            f"- {_code(str(case))}, seed {seed}: {_code(error)}"
            for case in cases
            for seed, error in _errors(study, case).items()
        ]
        if crashes:
            paragraphs.append("These runs crashed, so the figures of their rows cover only the survivors:")
            paragraphs.append("\n".join(crashes))
    return "\n\n".join([*paragraphs, _METHOD])


def verdicts(study: Study, cases: list[Case]) -> list[str]:
    """Set the case with the highest interquartile mean against each of the others, in a sentence for each."""
    finished = [case for case in cases if study.scores(case)]
    if len(finished) < 2:
        return ["No verdict: that needs finished runs of two."]
    best, *rivals = sorted(finished, key=lambda case: -float(statistics.interquartile_mean(study.scores(case))))
    return [_RankTest.of(study, best, rival).as_sentence(_name(best), _name(rival)) for rival in rivals]


def figures(scores: list[float]) -> list[str]:
    """The interquartile mean, its interval and the worst score."""
    if not scores:
        return ["", "", ""]
    interval = " to ".join(map(number, statistics.interval(scores))) if len(scores) > 1 else ""
    return [number(float(statistics.interquartile_mean(scores))), interval, number(min(scores))]


def number(value: float) -> str:
    return f"{value:.1f}" if abs(value) >= 10 else np.format_float_positional(value, 3, fractional=False, trim="-")


def _errors(study: Study, case: Case) -> dict[int, str]:
    """The error of each run that crashed, by its seed."""
    return {seed: result["error"] for seed, result in study.results(case).items() if "error" in result}


def _row(study: Study, case: Case, cases: list[Case]) -> dict[str, str]:
    """The cells of a case's row, by column. Only the cases of the command line have variants."""
    scores = study.scores(case)
    n_crashed = len(_errors(study, case))
    row = {"Id": _code(case.algo), "Variant": _code(case.variant)} if case.variant else {"Name": _code(case.algo)}
    row["Seeds"] = str(len(scores))
    if len(scores) < len(case.seeds):
        row["Seeds"] += f" of {len(case.seeds)}"
    if n_crashed:
        row["Seeds"] += f", {n_crashed} crashed"
    row["IQM"], row["95% interval"], row["Worst seed"] = figures(scores)

    # One thing differs at a time: the variant within an id, or the id at the first variant.
    rival = next(other for other in cases if other.algo == case.algo)
    rival_name = rival.variant
    if rival is case:
        rival = cases[0]
        rival_name = rival.algo
    if rival is case or not scores or not study.scores(rival):
        return row | {"Against": "", CHANCE_COLUMN: "", "Verdict": ""}
    test = _RankTest.of(study, case, rival)
    return row | {"Against": _code(rival_name), CHANCE_COLUMN: f"{test.chance:.0%}", "Verdict": test.as_cell()}


def _table(rows: list[dict[str, str]]) -> str:
    """Lay out a Markdown table with its columns lined up, and its numbers to the right."""
    columns = []
    for title in rows[0]:
        cells = [row[title].replace("|", r"\|") for row in rows]
        width = max(map(len, [title, *cells]))
        if title in _NUMBER_COLUMNS:
            columns.append([text.rjust(width) for text in (title, ":".rjust(width, "-"), *cells)])
        else:
            columns.append([text.ljust(width) for text in (title, "-" * width, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def _name(case: Case) -> str:
    """A case's name in a sentence. It is in quotes, or in a code span if Markdown could read something into it."""
    name = f"{case.algo} {case.variant}".strip()
    is_plain = re.fullmatch(r"[^\W_]+([ _:.,-][^\W_]+)*", name)
    return f"'{name}'" if is_plain else _code(name)


def _code(text: str) -> str:
    """A code span on one line, in which nothing is markup."""
    text = " ".join(text.split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
