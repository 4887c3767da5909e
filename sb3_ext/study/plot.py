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


def curves(study: Study, label: str = curve.LABEL, make_figure: Callable[..., Figure] = Figure) -> Figure:
    """Draw a panel for each environment: the interquartile mean over seeds, in a band from the worst to the best.

    :param label: For the vertical axis.
    :param make_figure: Pass ``pyplot.figure`` for a figure that ``pyplot.show`` displays.
    """
    envs = list(dict.fromkeys(case.env for case in study.cases))
    n_rows = math.ceil(len(envs) / _MAX_PANELS_PER_ROW)
    n_columns = math.ceil(len(envs) / n_rows)
    figure = make_figure(figsize=(3 + 4 * n_columns, 4.5 * n_rows), layout="constrained")
    # An algorithm and variant has the same look in every panel.
    names = dict.fromkeys((case.algo, case.variant) for case in study.cases)
    styles = dict(zip(names, cycle(product(_LINE_STYLES, _COLORS)), strict=False))

    for position, env in enumerate(envs, 1):
        axes = figure.add_subplot(n_rows, n_columns, position, xlabel="steps")
        axes.set_title(env, parse_math=False)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        for case in study.cases:
            if case.env == env and study.finished(case):
                name = f"{case.algo} {case.variant}".removesuffix(" default").strip()
                line_style, color = styles[case.algo, case.variant]
                _draw_case(axes, study.finished(case).values(), name, line_style, color)
        _add_legend(axes)
    figure.supylabel(label, fontsize="medium")
    return figure


def _draw_case(axes: Axes, runs: Collection[Result], name: str, line_style: str, color: str) -> None:
    # A callback may have stopped a run early, so all curves are cut to the shortest.
    points = zip(*(run["curve"] for run in runs), strict=False)
    values = np.array(list(points), float).reshape(-1, len(runs))  # (points, seeds), with NaN for None.
    steps = np.linspace(0, min(run["steps"] for run in runs), len(values) + 1)[1:]
    middle = statistics.interquartile_mean(values, axis=1)
    axes.plot(steps, middle, line_style, color=color, label=textwrap.fill(name, _LABEL_WIDTH))
    axes.fill_between(steps, values.min(axis=1), values.max(axis=1), color=color, alpha=0.12, linewidth=0)


def _add_legend(axes: Axes) -> None:
    """Add a legend that shows each name as it was typed."""
    # Unless the labels are passed in, Matplotlib leaves out those that start with "_".
    labels = [str(line.get_label()) for line in axes.lines]
    if not labels:
        return
    legend = axes.legend(axes.lines, labels, fontsize="small")
    for text in legend.get_texts():
        text.set_parse_math(False)
