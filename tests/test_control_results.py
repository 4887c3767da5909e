"""The control tasks are valid, their rules are scored as a model is, and the manual gives the recorded figures."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

pytest.importorskip("rl_zoo3")

from benchmarks import control
from benchmarks.control_tasks import HELD_OUT, TUNED_ON
from sb3_ext import evaluate


@pytest.mark.parametrize("task", [*TUNED_ON, *HELD_OUT])
def test_a_rule_costs_the_same_when_it_is_evaluated_as_a_model_is(task):
    def controller(observations):
        action = task.rule(observations[0].tolist(), task.constants)
        space = task.action_space
        if isinstance(space, spaces.Discrete):
            return np.array([np.clip(round(action), 0, space.n - 1)])
        return np.clip([[action]], space.low, space.high)

    assert -evaluate(controller, task(), 2, seed=3).mean() == pytest.approx(task().rule_cost(2, 3), rel=0.01)


def test_the_docs_give_every_recorded_run():
    page = (Path(__file__).parents[1] / "docs" / "results.md").read_text(encoding="utf-8")
    for table in control.tables(control.study()):
        assert table in page
