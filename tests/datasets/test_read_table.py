"""`read_table`."""

import gzip
import io

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from sb3_ext import DQN
from sb3_ext.datasets.tables import files
from sb3_ext.offline import read_table

CLEAN = """\
run,at,water level,valve,profit,done
a,1,0.5,0,1.25,false
b,1,7.5,2,-3,false
a,2,1.5,1,2.5,true
b,2,8.5,1,4,false
b,3,9.5,0,5,false
"""
NAMES = {"observations": ["water level"], "actions": ["valve"], "reward": "profit", "episode": "run"}
NAMES |= {"terminated": "done", "time": "at"}
EXPECTED = {
    "observations": [[0.5], [1.5], [7.5], [8.5]],
    "actions": [[0], [1], [2], [1]],
    "rewards": [1.25, 2.5, -3, 4],
    "next_observations": [[1.5], [1.5], [8.5], [9.5]],
    "terminations": [False, True, False, False],
    "truncations": [False, False, False, True],
}


@pytest.fixture
def read(tmp_path):
    def run(text, encoding="utf-8", **names):
        (tmp_path / "log.csv").write_bytes(text.encode(encoding))
        return read_table(tmp_path / "log.csv", **{**NAMES, **names})

    return run


def plain(transitions):
    return {name: values.tolist() for name, values in transitions.items()}


def dated(*times):
    header, *rows = (line.split(",") for line in CLEAN.splitlines())
    return "\n".join(",".join(row) for row in [header, *([run, times[int(at) - 1], *rest] for run, at, *rest in rows)])


SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
SAVED_AS = {
    "clean": CLEAN,
    "excel": "\ufeff" + CLEAN.replace("\n", "\r\n").replace("false", "FALSE").replace("true", "TRUE"),
    "old mac": CLEAN.replace("\n", "\r"),
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "quoted": "".join('"' + line.replace(";", '","') + '"\n' for line in SEMICOLONS.splitlines()),
    "padded": CLEAN.replace(",", " , "),
    "header": CLEAN.replace("run,at,water level", "Run, AT ,Water_Level"),
    "title": "Plant 3, valve log\n\nsep=,\n" + CLEAN,
    "a title of two lines": '"Plant 3\nvalve log",,\n' + CLEAN,
    "a name of two lines": CLEAN.replace("water level", '"water\nlevel"'),
    "a name in two rows": CLEAN.replace("water level", "water").replace("done\n", "done\n,,level,,,\n"),
    "units": CLEAN.replace("done\n", "done\n,s,m³,-,€,\n"),
    "units with digits": CLEAN.replace("done\n", "done\n,s,m³,1/min,€,\n"),
    "a note of two lines": CLEAN.replace("done", "done,note").replace("true", 'true,"off,\nand on"'),
    "a loss in brackets": CLEAN.replace("-3", "(3.0)"),
    "a minus behind": CLEAN.replace("-3", "3-"),
    "a typeset minus": CLEAN.replace("-3", "\N{MINUS SIGN}3"),
    "empty rows": CLEAN.replace("\nb,2", "\n\n,,,,,\n  \nb,2") + "\n\n",
    "trailing commas": CLEAN.replace("e\n", "e,\n").replace("done,", "done"),
    "yes": CLEAN.replace("false", "no").replace("true", "Yes"),
    "ones": CLEAN.replace("false", "0").replace("true", "1"),
    "exponents": CLEAN.replace("1.25", "125e-2"),
    "a bare last row": CLEAN.replace("9.5,0,5,false", "9.5,,,"),
    "reversed": "\n".join([CLEAN.splitlines()[0], *CLEAN.splitlines()[:0:-1]]),
    "ISO dates": dated("2024-01-31 23:00", "2024-02-01T00:00:00", "2024-02-01 01:00:00.5"),
    "day first": dated("12.01.2024", "31.01.2024", "01.02.2024"),
    "month first": dated("1/12/2024", "1/31/2024", "2/1/2024"),
    "twelve hours": dated("1/31/24 11:00:00 PM", "2/1/24 12:00:00 AM", "2/1/24 1:00:00 AM"),
    "noon": dated("1/31/2024 11:30 am", "1/31/2024 12:30 pm", "1/31/2024 1:30 pm"),
    "summer time": dated("2024-10-27T02:00+02:00", "2024-10-27T02:00+01:00", "2024-10-27T02:00Z"),
    "midnight settles the day": dated("01/02/2024 23:58", "01/02/2024 23:59", "02/02/2024 00:00"),
    "short years": dated("31.01.24 23:00", "01.02.24", '"01.02.24 0:00:00,5"'),
    "months by name": dated("31 Jan 2024", "1 Feb 2024", "2 Feb 2024"),
    "digits alone": dated("202401312345", "202402010000", "202402010015"),
    "days in digits": dated("20231231", "20240101", "20240102"),
    "a clock": dated("9:59", "10:00", "10:00:30"),
    "the end of a day": dated("2024-01-31 23:00:00", "2024-01-31T24:00:00", "2024-02-01 01:00:00"),
    "the end of a day in a zone": dated("2024-01-31T23:00+01:00", "2024-01-31T24:00+01:00", "2024-02-01T00:00Z"),
    "the end of a day, day first": dated("31.01.2024 23:00", "31.01.2024 24:00", "01.02.2024 01:00"),
    "the end of a day in digits": dated("202401312300", "202401312400", "202402010100"),
    "the end of a day on a clock": dated("22:00", "23:00", "24:00"),
    "24 minutes past": dated("2024-01-31 10:23:00", "2024-01-31 10:24:00", "2024-01-31 10:25:00"),
    "no year": dated(" 07/31  23:00:00", " 07/31  24:00:00", " 08/01  01:00:00"),
    "no year, day first": dated("31.07. 23:00", "01.08. 00:00", "01.08. 01:00"),
    "no year and no time": dated("12/31", "01/01", "01/02"),
    "nanoseconds": dated(*(str(1_700_000_000_000_000_000 + step) for step in range(3))),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_however_it_was_saved(read, name):
    assert plain(read(SAVED_AS[name])) == EXPECTED


def test_a_row_of_units_is_named(read):
    with pytest.warns(UserWarning, match="Row 2 is taken as the header's units"):
        read(SAVED_AS["units"])


def test_a_dataframe_and_parquet(read, tmp_path):
    read(CLEAN)
    frame = pd.read_csv(tmp_path / "log.csv")
    frame["at"] = pd.to_datetime(frame["at"], unit="D")
    frame.to_parquet(tmp_path / "log.parquet")
    for source in (frame, frame.set_index("at"), frame.convert_dtypes(), tmp_path / "log.parquet"):
        assert plain(read_table(source, **NAMES)) == EXPECTED


@pytest.mark.parametrize(
    "text, named",
    [
        (CLEAN.replace("profit", "profits"), r"no column `profit`, only \['run', 'at', 'water level'.*`profits`"),
        (CLEAN.replace("done", "valve"), "2 columns named `valve`"),
        ("Title\n" + CLEAN.replace("7.5", ""), "row 4, column `water level` is blank"),
        (CLEAN.replace("\nb,2,8.5", "\n\nb,2,NaN"), "row 6, column `water level` holds 'NaN'"),
        (CLEAN.replace("2.5", "inf"), "row 4, column `profit` holds 'inf'"),
        (CLEAN.replace("-3", "n/a"), "row 3, column `profit` holds 'n/a'"),
        (CLEAN.replace("-3", '"1,234"'), "row 3, column `profit` holds '1,234'.*thousands"),
        (SEMICOLONS.replace("-3", "1.234"), "row 3, column `profit` holds '1.234'.*decimal comma"),
        (CLEAN.replace(".", ","), "more cells than its header"),
        (CLEAN.replace("true", "2"), "row 4, column `done` holds '2'"),
        (CLEAN.replace("b,1", ",1"), "row 3, column `run` is blank"),
        (CLEAN.replace("b,2", "B,2"), "row 5, column `run` holds 'B' where the spelling"),
        (CLEAN.replace("b,3", "b,2"), "row 5, column `at`.*no other row"),
        (dated("01/02/2024", "02/01/2024", "03/01/2024"), "read two ways"),
        (dated("2024-01-01", "soon", "2024-01-03"), "row 4, column `at` holds 'soon'"),
        (dated("24-01-30", "24-01-31", "24-02-01"), "read two ways"),
        (dated("23:59", "00:00", "00:01"), "past midnight"),
        (CLEAN.replace("7.5", "F"), "row 3, column `water level` holds 'F'"),
        ("run;at;water level;valve;profit;done\na;1;980;0;0;no\na;2;1.050;0;0;no", "row 3.*'1.050'.*two ways"),
        ("run\tat\twater level\tvalve\tprofit\tdone\na\t1\t980\t0\t0\tno\na\t2\t1.050\t0\t0\tno", "'1.050'.*two ways"),
        (CLEAN.replace("done\n", "done\nc,n/a,n/a,,,\n"), "row 2, column `at` holds 'n/a'"),
        (CLEAN.replace("done", "done,note").replace("e\nb", 'e,"\nb'), "stray quote.*row 2"),
        (CLEAN.replace("7.5", '"7.5'), "stray quote.*row 3"),
        pytest.param(CLEAN + "1" * 10**6, "row 7.*too long a cell", id="a long cell"),
        pytest.param("," * 10**6, "limit of 100,000 cells", id="a long row"),
        (CLEAN.replace(".5,", " cm,"), "row 2, column `water level` holds '0 cm'.*`categories="),
        (CLEAN.splitlines()[0], "no step"),
        ("", "no column"),
    ],
)
def test_a_fault_is_named(read, text, named):
    with pytest.raises(ValueError, match=f"log.csv: .*{named}"):
        read(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_an_encoding_needs_no_name(read, encoding):
    assert plain(read(CLEAN.replace("water level", "Öl °C"), encoding, observations="Öl °C")) == EXPECTED


def test_utf_16_without_a_byte_order_mark_is_named(read, tmp_path):
    with pytest.raises(ValueError, match="pass `encoding='utf-16-le'`"):
        read(CLEAN, "utf-16-le")
    assert plain(read_table(tmp_path / "log.csv", **NAMES, encoding="utf-16-le")) == EXPECTED


def test_another_code_page(tmp_path):
    (path := tmp_path / "log.csv").write_text(CLEAN.replace("profit", "доход"), "cp1251")
    assert plain(read_table(path, **NAMES | {"reward": "доход"}, encoding="cp1251")) == EXPECTED


def test_gzip_and_its_limits(tmp_path, monkeypatch):
    (path := tmp_path / "log.csv.gz").write_bytes(packed := gzip.compress(CLEAN.encode()))
    assert plain(read_table(path, **NAMES)) == EXPECTED
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="past the limit of 99 bytes"):
        patch.setattr(files, "MAX_BYTES", 99)
        read_table(path, **NAMES)
    path.write_bytes(packed[:-10])
    with pytest.raises(ValueError, match="damaged"):
        read_table(path, **NAMES)


def test_a_workbook_is_read_from_the_sheet_with_the_columns(tmp_path):
    frame, path = pd.read_csv(io.StringIO(CLEAN)), tmp_path / "log.xlsx"
    frame["at"] = pd.to_datetime(frame["at"], unit="h")
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"run": ["see the next sheet"]}).to_excel(book, sheet_name="Notes")
        frame.to_excel(book, sheet_name="May", startrow=2)
    assert plain(logs := read_table(path, **NAMES)) == EXPECTED and list(logs.rows) == [4, 6, 5, 7]
    with pd.ExcelWriter(path, mode="a") as book:
        frame.assign(profit=9).to_excel(book, sheet_name="June")
    with pytest.raises(ValueError, match=r"'May', 'June'.*`sheet=`"):
        read_table(path, **NAMES)
    assert read_table(path, **NAMES, sheet="June")["rewards"].tolist() == [9] * 4


@pytest.mark.parametrize("cells", [["980", '"1,050"', '"2,000.5"'], ["980", '"1.050"', '"2.000,5"']])
def test_thousands_that_one_cell_makes_clear(tmp_path, cells):
    (tmp_path / "log.csv").write_text("x,end\n" + "".join(f"{cell},1\n" for cell in cells))
    logs = read_table(tmp_path / "log.csv", observations="x", actions="x", reward="x", terminated="end")
    assert logs["rewards"].tolist() == [980, 1050, 2000.5]


def joined(times, **options):
    """The pairs of rows that are steps."""
    frame = pd.DataFrame({"at": times, "row": range(len(times))})
    logs = read_table(frame, observations="row", actions="row", reward="row", time="at", **options)
    return {(int(a), int(b)) for a, b in zip(logs["rewards"], logs["next_observations"][:, 0], strict=True)}


def chain(size, *cuts):
    return {(row, row + 1) for row in range(size - 1) if row not in cuts}


def test_a_gap_ends_an_episode():
    days = [pd.Timestamp(2026, 3, day, hour) for day in (2, 3, 4) for hour in (8, 9)]
    assert joined(days, max_gap=3600) == chain(6, 1, 3)
    assert joined(days, max_gap="1D") == chain(6)
    assert joined([0, 1.02, 1.98, 3, 5.01, *range(6, 21)]) == chain(20, 3)  # One sample is missing.
    assert joined(pd.date_range("2025-01", periods=14, freq="MS")) == chain(14)


@pytest.mark.parametrize(
    "times, joins, cuts",
    [
        (pd.bdate_range("2026-03-02", periods=20), "3D", "1D"),
        (
            pd.Timestamp("2026-03-02") + pd.to_timedelta([n // 5 * 1440 + n % 5 * 15 for n in range(20)], "min"),
            "23h",
            "15min",
        ),
        ([row // 5 * 3.5 + row % 5 / 2 for row in range(20)], 1.5, 0.5),
    ],
    ids=["working days", "shifts", "numbers"],
)
def test_gaps_that_drop_many_decisions_need_max_gap(times, joins, cuts):
    with pytest.raises(
        ValueError, match=f"3 of its 20 .*row 4.*`max_gap={joins!r}` to join.*`max_gap={cuts!r}` to cut"
    ):
        joined(times)
    assert joined(times, max_gap=joins) == chain(20)
    assert joined(times, max_gap=cuts) == chain(20, 4, 9, 14)


def test_a_long_outage_does_not_hide_the_value_that_joins_weekends():
    days = pd.bdate_range("2026-03-02", periods=40).delete(range(15, 25))
    with pytest.raises(ValueError, match=r"'17D'` to join the rows across all.*'3D'` to join 4 of them.*'1D'` to cut"):
        joined(days)
    assert joined(days, max_gap="3D") == chain(30, 14)


def test_gaps_that_drop_no_decision_need_no_max_gap():
    days = pd.bdate_range("2026-03-02", periods=20)
    frame = pd.DataFrame({"at": days, "x": 1, "r": 1.0, "friday": days.day_of_week == 4, "week": np.arange(20) // 5})
    names = {"observations": "x", "actions": "x", "reward": "r", "time": "at"}
    assert len(read_table(frame, terminated="friday", **names)["rewards"]) == 20
    assert len(read_table(frame, episode="week", **names)["rewards"]) == 16
    assert len(read_table(frame.assign(r=frame.r.mask(frame.friday)), **names)["rewards"]) == 16


def energyplus_times(first, last):
    return [f" {day:%m/%d}  {hour:02}:00:00" for day in pd.date_range(first, last) for hour in range(1, 25)]


@pytest.mark.parametrize(
    "first, last",
    [
        ("2023-01-01", "2023-01-03"),
        ("2023-02-27", "2023-03-02"),
        ("2024-02-27", "2024-03-02"),
        ("2023-01-01", "2023-12-31"),
        ("2023-10-01", "2024-03-31"),
    ],
    ids=["day or month first", "February", "a leap year", "a whole year", "a winter"],
)
def test_times_without_a_year_are_one_run(first, last):
    times = energyplus_times(first, last)
    assert joined(times) == chain(len(times))


def test_design_days_and_repeated_years_are_runs_of_their_own():
    times = [*energyplus_times("2023-12-21", "2023-12-21"), *energyplus_times("2023-07-21", "2023-07-21")]
    year = energyplus_times("2023-01-01", "2023-12-31")
    assert joined(times + year) == chain(48 + 8760, 23, 47)
    assert joined(year + year) == chain(2 * 8760, 8759)


def test_a_folder_of_parquet_parts_is_read_in_the_order_of_their_numbers(tmp_path):
    frame = pd.DataFrame({"row": range(24), "part": np.arange(24) // 2, "r": [1, 2] + [0.5] * 22})
    frame.to_parquet(tmp_path / "hive", partition_cols=["part"])
    (tmp_path / "flat.parquet").mkdir()
    (tmp_path / "flat.parquet" / "_SUCCESS").touch()
    for part, rows in frame.groupby("part"):  # The first part's rewards are saved as integers.
        rows.convert_dtypes().to_parquet(tmp_path / "flat.parquet" / f"part-{part}.parquet")
    for folder in ("hive", "flat.parquet"):
        logs = read_table(tmp_path / folder, observations=["row", "part"], actions="row", reward="r")
        assert logs["observations"].tolist() == [[row, row // 2] for row in range(23)]
        assert logs["rewards"].tolist() == [1, 2] + [0.5] * 21


def test_a_folder_of_anything_else_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no Parquet files"):
        read_table(tmp_path, **NAMES)
    (tmp_path / "log.csv").write_text(CLEAN)
    with pytest.raises(ValueError, match=r"only Parquet files.*log\.csv"):
        read_table(tmp_path, **NAMES)


def test_uneven_steps_are_no_gaps():
    steps = np.random.default_rng(0).uniform(1, 10, 100)
    steps[50] = 500
    assert joined(steps.cumsum()) == chain(100, 49)


def test_rows_that_gaps_leave_out_are_counted():
    with pytest.warns(UserWarning, match="2 of 8 rows.*row 6.*`max_gap`"):
        assert joined([0, 1, 2, 3, 4, 5, 10, 15], max_gap=1) == chain(6)


@pytest.mark.parametrize("step", ["7min", "15min", "40min", "1h"])
def test_a_clock_that_goes_back_ends_an_episode(step):
    times = pd.date_range("2026-10-24 22:00", periods=40, freq=step, tz="UTC").tz_convert("Europe/Berlin")
    local = times.tz_localize(None)
    cut = np.diff(local).argmin()
    assert joined(times) == joined(times.astype(str)) == chain(40)
    assert joined(local) == joined(local.strftime("%d.%m.%Y %H:%M")) == chain(40, cut)
    assert joined(local[::-1]) == {(39 - a, 39 - b) for a, b in chain(40, cut)}


def test_passes_over_the_same_times():
    assert joined([*range(10)] * 3) == chain(30, 9, 19)
    kinds = np.random.default_rng(0).integers(3, size=60)
    times = np.argsort(kinds, kind="stable")  # The table was sorted by another column.
    assert {(times[a], times[b]) for a, b in joined(times)} == chain(60)
    with pytest.raises(ValueError, match="order is unclear"):
        joined(np.random.default_rng(0).uniform(1, 10, (2, 30)).cumsum(axis=1).ravel())


@pytest.mark.parametrize(
    "options, named",
    [
        ({"max_gap": "soon"}, "`max_gap` must be"),
        ({"max_gap": 0}, "`max_gap` must be"),
        ({"max_gap": "5min"}, "holds numbers"),
        ({"max_gap": 5, "time": None}, "needs `time`"),
        ({"categories": "profit"}, "`categories` must be among"),
        ({"categories": {"valve": [0, 0]}}, "each once"),
        ({"categories": {"valve": [0, 1]}}, r"row 3, column `valve` holds '2' where one of \[0, 1\]"),
    ],
)
def test_a_wrong_option_is_named(read, options, named):
    with pytest.raises(ValueError, match=named):
        read(CLEAN, **options)


@pytest.mark.parametrize("form", [list, np.array, str, lambda cell: str(np.float32(cell))])
def test_a_cell_may_hold_a_vector(form):
    frame = pd.DataFrame({"x": [form([row, -row]) for row in range(3)], "y": 7, "a": [form([1, 2])] * 2 + [None]})
    logs = read_table(frame, observations=["x", "y"], actions="a", reward="y")
    assert logs["next_observations"].tolist() == [[1, -1, 7], [2, -2, 7]] and logs["actions"].tolist() == [[1, 2]] * 2
    frame.at[1, "x"] = form([1, 2, 3])
    with pytest.raises(ValueError, match=r"row 1, column `x`.*a vector of 2 numbers"):
        read_table(frame, observations="x", actions="a", reward="y")


def test_text_is_categories_and_labels():
    frame = pd.DataFrame({"day": ["work", "Holiday", "Work ", "work"], "open": ["yes", "no", "no", "yes"], "r": 0})
    frame = frame.assign(order=["some", "none", "some", "-"], gear=["R", "1", "2", "1"])
    logs = read_table(frame, observations=["day", "open"], actions="order", reward="r")
    assert logs["observations"].tolist() == [[0, 1, 1], [1, 0, 0], [0, 1, 0]]
    assert logs["actions"].tolist() == [[1], [0], [1]]
    logs = read_table(frame, observations="gear", actions="open", reward="r", categories={"gear": ["R", 1, 2]})
    assert logs["observations"].tolist() == np.eye(3).tolist() and logs["actions"].tolist() == [[1], [0], [0]]
    many = pd.DataFrame({"id": [f"unit {row}" for row in range(1001)], "r": 0})
    with pytest.raises(ValueError, match="`id` has 1,001 categories"):
        read_table(many, observations="id", actions="r", reward="r")


def test_a_full_stop_makes_no_new_category_unless_they_are_declared():
    frame = pd.DataFrame({"day": ["work", "Work.", "holiday", "work"], "r": 0})
    names = {"observations": "day", "actions": "r", "reward": "r"}
    assert read_table(frame, **names)["observations"].tolist() == [[0, 1], [0, 1], [1, 0]]
    assert read_table(frame, categories="day", **names)["observations"].shape == (3, 3)


def test_the_model_names_the_files_row_of_an_action_outside_its_space(read):
    with pytest.raises(ValueError, match=r"outside Discrete\(2\), in row 3"):
        DQN.auto(None, action_space=spaces.Discrete(2), demonstrations=read(CLEAN))


def test_masks():
    frame = pd.DataFrame({"x": [1, 2, 3], "a": [0, 1, 0], "r": 0, "left": ["yes", "no", "yes"], "right": [0, 1, 1]})
    logs = read_table(frame, observations="x", actions="a", reward="r", action_masks=["left", "right"])
    assert logs["action_masks"].tolist() == [[1, 0], [0, 1]] and logs["next_action_masks"].tolist() == [[0, 1], [1, 1]]
    assert DQN.auto(None, action_space=spaces.Discrete(2), demonstrations=logs).use_masking


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(0, 11), st.booleans()), min_size=13, max_size=60), st.randoms())
def test_a_step_never_joins_two_episodes(rows, random):
    expected = set()
    for row, (episode, ends) in enumerate(rows):
        later = [other for other in range(row + 1, len(rows)) if rows[other][0] == episode]
        expected |= {(row, row, True)} if ends else {(row, later[0], False)} if later else set()
    frame = pd.DataFrame(rows, columns=["episode", "ends"]).assign(row=range(len(rows)))
    frame["step"] = frame.groupby("episode").cumcount()
    frame = frame.iloc[random.sample(range(len(rows)), len(rows))]
    names = {"observations": "row", "actions": "row", "reward": "row", "time": "step"}
    logs = read_table(frame, episode="episode", terminated="ends", **names)
    found = list(zip(logs["rewards"], logs["next_observations"][:, 0], logs["terminations"], strict=True))
    assert len(found) == len(expected) and set(found) == expected
    goes_on = ~(logs["terminations"] | logs["truncations"])
    assert not goes_on[-1] and (logs["next_observations"][:-1] == logs["observations"][1:])[goes_on[:-1]].all()


@pytest.mark.parametrize("offset, dtype", [(0, np.float32), (1.7e9, np.float64)])
def test_a_column_with_a_large_offset_keeps_its_differences(offset, dtype):
    frame = pd.DataFrame({"time": offset + np.arange(20.0), "constant": 0.1, "valve": 0, "profit": 1.0})
    logs = read_table(frame, observations=["time", "constant"], actions=["valve"], reward="profit")
    model = DQN.auto(None, action_space=spaces.Discrete(2), demonstrations=logs)
    stored = model.replay_buffer.demonstrations.observations[:, 0, 0]
    assert model.observation_space.dtype == dtype and (stored - offset).tolist() == list(range(19))
