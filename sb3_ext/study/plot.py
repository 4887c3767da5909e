"""The learning curves of a study."""

import math
import textwrap
from collections.abc import Callable
from itertools import cycle, product

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from sb3_ext.study import curve, statistics
from sb3_ext.study.cases import Study


def curves(study: Study, label: str = curve.LABEL, make_figure: Callable[..., Figure] = Figure) -> Figure:
    """A panel for each environment: the interquartile mean over seeds, in a band from the worst to the best."""
    envs = list(dict.fromkeys(case.env for case in study.cases))
    rows = math.ceil(len(envs) / 3)
    columns = math.ceil(len(envs) / rows)
    figure = make_figure(figsize=(3 + 4 * columns, 4.5 * rows), layout="constrained")
    # A row has the same look in every panel.
    names = dict.fromkeys((case.algo, case.variant) for case in study.cases)
    styles = dict(zip(names, cycle(product(["-", "--", ":", "-."], range(10))), strict=False))
    for index, env in enumerate(envs):
        axes = figure.add_subplot(rows, columns, index + 1, xlabel="steps")
        axes.set_title(env, parse_math=False)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        for case in study.cases:
            if case.env == env and (runs := study.finished(case).values()):
                # A callback may have stopped a run early.
                points = zip(*(run["curve"] for run in runs), strict=False)
                values = np.array(list(points), float).reshape(-1, len(runs))
                steps = np.linspace(0, min(run["steps"] for run in runs), len(values) + 1)[1:]
                dashes, color = styles[case.algo, case.variant]
                name = textwrap.fill(f"{case.algo} {case.variant}".removesuffix(" default").strip(), 40)
                axes.plot(steps, statistics.interquartile_mean(values, 1), dashes, color=f"C{color}", label=name)
                axes.fill_between(steps, values.min(1), values.max(1), color=f"C{color}", alpha=0.12, linewidth=0)
        labels = [str(line.get_label()) for line in axes.lines]  # Given, or one that starts with "_" is left out.
        for text in axes.legend(axes.lines, labels, fontsize="small").get_texts() if labels else ():
            text.set_parse_math(False)
    figure.supylabel(label, fontsize="medium")
    return figure
