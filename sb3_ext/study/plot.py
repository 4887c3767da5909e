"""Plot the learning curves of a study."""

import math
import textwrap
from collections.abc import Callable, Collection
from itertools import cycle, product

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from sb3_ext.study import curve, statistics
from sb3_ext.study.cases import Result, Study

_MAX_PANELS_PER_ROW = 3
_LINE_STYLES = ("-", "--", ":", "-.")
# Matplotlib's default colours. All of them are used before the next line style.
_COLORS = [f"C{index}" for index in range(10)]
# In characters. Longer labels are wrapped.
_LABEL_WIDTH = 40
_X_LABELS = {"step": "steps", "seconds": "seconds of training"}
# The axis is cut off if a curve starts more than this many margins below the lowest late score. A margin is the
# range of the late scores or the size of the lowest, whichever is larger.
_MARGINS_SHOWN_WHOLE = 3
# The room above the highest curve of an axis that is cut off, as a share of the room below the late scores.
_HEADROOM = 0.05


def curves(
    study: Study, label: str = curve.LABEL, make_figure: Callable[..., Figure] = Figure, x: str = "step"
) -> Figure:
    """Draw a panel for each environment: the interquartile mean over seeds, in its 95% confidence band.

    :param label: For the vertical axis, unless the runs have evaluations.
    :param make_figure: Pass ``pyplot.figure`` for a figure that ``pyplot.show`` displays.
    :param x: ``"step"`` or ``"seconds"``.
    """
    has_evaluations = any("evaluations" in run for case in study.cases for run in study.finished(case).values())
    if x not in _X_LABELS:
        raise ValueError(f"`x` must be 'step' or 'seconds', not {x!r:.200}")
    if x == "seconds" and not has_evaluations:
        raise ValueError("Only evaluations are timed. To plot against seconds, pass `n_evaluations=` to `compare`.")
    envs = list(dict.fromkeys(case.env for case in study.cases))
    n_rows = math.ceil(len(envs) / _MAX_PANELS_PER_ROW)
    n_columns = math.ceil(len(envs) / n_rows)
    figure = make_figure(figsize=(3 + 4 * n_columns, 4.5 * n_rows), layout="constrained")
    # An algorithm and variant has the same look in every panel.
    names = dict.fromkeys((case.algo, case.variant) for case in study.cases)
    styles = dict(zip(names, cycle(product(_LINE_STYLES, _COLORS)), strict=False))

    for position, env in enumerate(envs, 1):
        axes = figure.add_subplot(n_rows, n_columns, position, xlabel=_X_LABELS[x])
        axes.set_title(env, parse_math=False)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        for case in study.cases:
            if case.env == env and study.finished(case):
                name = f"{case.algo} {case.variant}".removesuffix(" default").strip()
                line_style, color = styles[case.algo, case.variant]
                _draw_case(axes, study.finished(case).values(), x, name, line_style, color)
        _cut_off_bad_start(axes)
        _add_legend(axes)
    figure.supylabel("score" if has_evaluations else label, fontsize="medium")
    return figure


def _draw_case(axes: Axes, runs: Collection[Result], x: str, name: str, line_style: str, color: str) -> None:
    label = textwrap.fill(name, _LABEL_WIDTH)
    if not any("curve" in run for run in runs):  # A baseline, which was not trained.
        score = float(statistics.interquartile_mean([run["score"] for run in runs]))
        axes.axhline(score, linestyle=line_style, color=color, label=label)
        return

    # A callback may have stopped a run early, so all curves are cut to the shortest.
    points_by_run = [curve.points_of(run) for run in runs]
    common_points = list(zip(*points_by_run, strict=False))
    points = np.array(common_points, float).reshape(-1, len(runs), 3)
    steps, seconds, scores = points.transpose(2, 0, 1)  # Each is (points, seeds).
    positions = np.median(seconds if x == "seconds" else steps, axis=1)
    marker = "o" if len(points) == 1 else ""
    axes.plot(positions, statistics.interquartile_mean(scores, axis=1), line_style + marker, color=color, label=label)
    if len(runs) > 1:
        axes.fill_between(positions, *statistics.band(scores), color=color, alpha=0.15, linewidth=0)


def _cut_off_bad_start(axes: Axes) -> None:
    """Raise the bottom of the axis if the first episodes are so bad that all later differences would look flat."""
    drawn_scores = [np.asarray(line.get_ydata(), float) for line in axes.lines]
    second_halves = [scores[len(scores) // 2 :] for scores in drawn_scores]
    late_scores = np.concatenate([[], *second_halves])
    late_scores = late_scores[np.isfinite(late_scores)]
    if len(late_scores) == 0:
        return
    lowest = late_scores.min()
    margin = max(np.ptp(late_scores), abs(lowest))
    if margin > 0 and axes.get_ylim()[0] < lowest - _MARGINS_SHOWN_WHOLE * margin:
        axes.set_ylim(lowest - margin, axes.dataLim.ymax + _HEADROOM * margin)


def _add_legend(axes: Axes) -> None:
    """Add a legend that shows each name as it was typed."""
    # Unless the labels are passed in, Matplotlib leaves out those that start with "_".
    labels = [str(line.get_label()) for line in axes.lines]
    if not labels:
        return
    legend = axes.legend(axes.lines, labels, fontsize="small")
    for text in legend.get_texts():
        text.set_parse_math(False)
