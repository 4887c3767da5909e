"""Write a study's results as text.

``summary`` is the report that ``study.compare`` prints and ``sb3-ext compare`` saves. ``results`` is ``results.csv``.
"""

import csv
import io
import re
from dataclasses import dataclass

import numpy as np

from sb3_ext.study import statistics
from sb3_ext.study.cases import Case, Study

_CSV_COLUMNS = ("env", "algo", "variant", "seed", "score", "steps", "seconds")
_CHANCE_COLUMN = "Chance to beat it"
_NUMBER_COLUMNS = ("Seeds", "IQM", "95% interval", "Worst seed", _CHANCE_COLUMN)
_METHOD = """\
IQM is the mean of the middle half of the seeds' scores. Its bootstrap interval is too narrow with fewer than about
ten seeds. The chance is that of one run beating one run of the other row. A verdict needs p < 0.05 in a two-sided
Mann-Whitney test, which three seeds each cannot reach. Of pairs that are in truth alike, up to one in twenty gets one.
The best row is picked by its scores, so the verdicts below a table are more often luck than those in it.
"""


@dataclass(frozen=True)
class _RankTest:
    """The Mann-Whitney test of one case's scores against a rival's. Every verdict comes from one."""

    chance: float  # That a run of the case beats a run of the rival.
    p_value: float
    has_enough_seeds: bool
    has_crashed_runs: bool

    @classmethod
    def of(cls, study: Study, case: Case, rival: Case) -> "_RankTest":
        """Test two cases, which must each have a finished run."""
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
        """The end of a verdict: its p-value, and a warning if runs are missing from it."""
        text = f"(p = {self.p_value:.2g})"
        return f"{text}, without the crashed runs" if self.has_crashed_runs else text

    def as_cell(self) -> str:
        """Word the verdict for the case's row in the table."""
        if not self.is_significant:
            return f"cannot tell apart {self.evidence}"
        return f"{'better' if self.chance > 0.5 else 'worse'} {self.evidence}"

    def as_sentence(self, name: str, rival: str) -> str:
        """Word the verdict as a sentence with the names of the case and its rival."""
        if self.is_significant and self.chance > 0.5:
            return f"{name} is better than {rival} {self.evidence}."
        if self.is_significant:
            return f"{rival} is better than {name} {self.evidence}."
        if not self.has_enough_seeds:
            return f"Too few seeds to tell {name} and {rival} apart."
        return f"Cannot tell {name} and {rival} apart {self.evidence}."


def results(study: Study) -> str:
    """Write a CSV table with a row for each run. A run that crashed has no score."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_CSV_COLUMNS)
    for case in study.cases:
        # A spreadsheet would run a cell that starts with one of these characters as a formula. A quote stops that.
        names = [re.sub(r"^(?=[=+\-@\s])", "'", name) for name in (case.env, case.algo, case.variant)]
        for seed, result in study.results(case).items():
            writer.writerow([*names, seed, result.get("score"), result.get("steps"), result.get("seconds")])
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
    """Format three cells: the interquartile mean, its interval and the worst score. Too few scores leave blanks."""
    if not scores:
        return ["", "", ""]
    interval = ""
    if len(scores) > 1:
        low, high = statistics.interval(scores)
        interval = f"{number(low)} to {number(high)}"
    return [number(float(statistics.interquartile_mean(scores))), interval, number(min(scores))]


def number(value: float) -> str:
    """Format a score: with one decimal from 10 upwards, and with three significant digits below that."""
    if abs(value) >= 10:
        return f"{value:.1f}"
    return np.format_float_positional(value, 3, fractional=False, trim="-")


def _errors(study: Study, case: Case) -> dict[int, str]:
    """Give the error of each run that crashed, by its seed."""
    return {seed: result["error"] for seed, result in study.results(case).items() if "error" in result}


def _info_keys(study: Study, cases: list[Case]) -> list[str]:
    """List the user's own measures that the runs have."""
    results = [result for case in cases for result in study.finished(case).values()]
    return list(results[0].get("measures", ())) if results else []


def _row(study: Study, case: Case, cases: list[Case]) -> dict[str, str]:
    """Give the cells of a case's row, by column.

    :param cases: All the cases in the table.
    """
    scores = study.scores(case)
    n_crashed = len(_errors(study, case))
    row = {}
    if case.variant:  # Only the cases of the command line have variants.
        row["Id"] = _code(case.algo)
        row["Variant"] = _code(case.variant)
    else:
        row["Name"] = _code(case.algo)
    row["Seeds"] = str(len(scores))
    if len(scores) < len(case.seeds):
        row["Seeds"] += f" of {len(case.seeds)}"
    if n_crashed:
        row["Seeds"] += f", {n_crashed} crashed"
    row["IQM"], row["95% interval"], row["Worst seed"] = figures(scores)
    for key in _info_keys(study, cases):
        values = [result["measures"][key] for result in study.finished(case).values()]
        row[_code(key)] = number(float(statistics.interquartile_mean(values))) if values else ""

    # Only one thing differs from the rival. A variant is tested against its id's first variant, and that one
    # against the first row.
    rival = next(other for other in cases if other.algo == case.algo)
    rival_name = rival.variant
    if rival is case:
        rival = cases[0]
        rival_name = rival.algo
    if rival is case or not scores or not study.scores(rival):
        return row | {"Against": "", _CHANCE_COLUMN: "", "Verdict": ""}
    test = _RankTest.of(study, case, rival)
    return row | {"Against": _code(rival_name), _CHANCE_COLUMN: f"{test.chance:.0%}", "Verdict": test.as_cell()}


def _table(rows: list[dict[str, str]]) -> str:
    """Lay out a Markdown table with its columns lined up, and its numbers to the right."""
    columns = []
    for name in rows[0]:
        title = name.replace("|", r"\|")
        cells = [row[name].replace("|", r"\|") for row in rows]
        width = max(map(len, [title, *cells]))
        if title in _NUMBER_COLUMNS or title.startswith("`"):  # Those in code spans are the user's measures.
            underline = ":".rjust(width, "-")  # The colon is Markdown's sign for "to the right".
            columns.append([text.rjust(width) for text in (title, underline, *cells)])
        else:
            columns.append([text.ljust(width) for text in (title, "-" * width, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def _name(case: Case) -> str:
    """Format a case's name for a sentence: in quotes, or in a code span if Markdown could read markup into it."""
    name = f"{case.algo} {case.variant}".strip()
    is_plain = re.fullmatch(r"[^\W_]+([ _:.,-][^\W_]+)*", name)  # Letters and digits, with single separators.
    return f"'{name}'" if is_plain else _code(name)


def _code(text: str) -> str:
    """Format text as a code span on one line, in which nothing is markup."""
    text = " ".join(text.split())
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * (longest_run + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
