"""Tables with blank and unreadable cells: the error counts them, and `missing="cut"` ends an episode at each."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_ext.offline import read_table

pandas = pytest.importorskip("pandas")

ROLES = {"observations": ["level", "mode"], "actions": "valve", "reward": "profit"}


def table(n_rows=12, **holes):
    """Each row's level is its number. ``holes`` gives, for a column, the cells to replace by their rows."""
    rows = np.arange(n_rows)
    columns = {"level": rows + 0.5, "mode": np.where(rows % 2, "day", "night"), "valve": rows % 3, "profit": -rows}
    times = pandas.date_range("2026-01-01", periods=n_rows, freq="10min").astype(str)
    frame = pandas.DataFrame({**columns, "time": times, "unit": "A", "done": "no"}).astype(object)
    for name, cells in holes.items():
        for row, cell in cells.items():
            frame.loc[row, name] = cell
    return frame


def pairs(logs):
    return [
        (int(one[0]), int(other[0])) for one, other in zip(logs["observations"], logs["next_observations"], strict=True)
    ]


def test_the_error_counts_all_holes_and_names_the_cure(tmp_path):
    table(level={3: None, 8: "Bad"}, profit={3: None, 5: None}).to_csv(path := tmp_path / "log.csv", index=False)
    message = (
        r'row 5, column `level`.*4 cells are blank or unreadable, in 3 of 12 rows: 2 in `level`, 2 in `profit`.*"cut"'
    )
    with pytest.raises(ValueError, match=message):
        read_table(path, **ROLES)


HOLES = st.sampled_from(
    [
        *[("level", cell) for cell in (None, "", "Bad", "#N/A", "inf")],
        *[(name, None) for name in ("mode", "valve", "profit", "time", "unit", "done")],
        ("mode", "#N/A"),
        ("time", "Comm Fail"),
        ("done", "?"),
    ]
)


@pytest.mark.filterwarnings("error")
@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.dictionaries(st.integers(0, 10), HOLES, max_size=3), st.booleans())
def test_no_step_leads_into_out_of_or_across_a_hole(holes, is_reversed):
    frame = table()
    for row, (name, cell) in holes.items():
        frame.loc[row, name] = cell
    frame = frame[::-1] if is_reversed else frame
    logs = read_table(frame, **ROLES, time="time", max_gap="1h", episode="unit", terminated="done", missing="cut")
    rows = [row for row in range(11) if row not in holes and row + 1 not in holes]
    assert pairs(logs) == [(row, row + 1) for row in rows]
    assert logs["truncations"].tolist() == [row + 1 not in rows for row in rows]
    assert not logs["terminations"].any()
    assert logs["rewards"].tolist() == [-row for row in rows] and logs["observations"].shape[1] == 3


def test_a_hole_ends_only_its_own_episode_and_a_closing_row_is_none():
    frame = table(8, unit=dict.fromkeys([1, 3, 5, 7], "B"), level={2: None}, valve={6: None, 7: None})
    logs = read_table(frame, **ROLES, episode="unit", missing="cut")
    assert pairs(logs) == [(4, 6), (1, 3), (3, 5), (5, 7)]


def test_without_times_a_row_of_no_episode_cuts_those_around_it():
    logs = read_table(table(5, unit={2: None}), **ROLES, episode="unit", missing="cut")
    assert pairs(logs) == [(0, 1), (3, 4)]


def test_vectors_masks_and_listed_categories_have_holes_too():
    frame = table(9, mode={1: "dusk"}).assign(allowed="yes", flows=[[1.0, 2.0]] * 9)
    frame.at[4, "flows"] = [1.0]
    frame.loc[7, "allowed"] = ""
    roles = ROLES | {"observations": ["level", "mode", "flows"], "categories": {"mode": ["night", "day"]}}
    assert pairs(read_table(frame, **roles, action_masks="allowed", missing="cut")) == [(2, 3), (5, 6)]


def test_a_clean_table_is_read_alike_either_way():
    whole, cut = (read_table(table(), **ROLES, time="time", missing=missing) for missing in ("error", "cut"))
    assert all(np.array_equal(whole[name], cut[name]) for name in whole) and whole.layout == cut.layout


@pytest.mark.parametrize(
    "options, message",
    [({"missing": "drop"}, "'error' or 'cut'"), ({"missing": "cut"}, "no step is left.*12 in `level`")],
)
def test_what_cutting_cannot_cure_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        read_table(table().assign(level=None), **ROLES, **options)
