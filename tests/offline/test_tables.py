"""`read_table`."""

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from sb3_ext import DQN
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
    "twelve hours": dated("1/31/24 11:00:00 PM", "2/1/24 12:00:00 AM", "2/1/24 1:00:00 PM"),
    "short years": dated("31.01.24 23:00", "01.02.24", '"01.02.24 0:00:00,5"'),
    "months by name": dated("31 Jan 2024", "1 Feb 2024", "2 Feb 2024"),
    "a clock": dated("9:59", "10:00", "10:00:30"),
    "nanoseconds": dated(*(str(1_700_000_000_000_000_000 + step) for step in range(3))),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_however_it_was_saved(read, name):
    assert plain(read(SAVED_AS[name])) == EXPECTED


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
        (CLEAN.replace("b,3", "b,2"), "row 5, column `at`.*no other row"),
        (dated("01/02/2024", "02/01/2024", "03/01/2024"), "read two ways"),
        (dated("2024-01-01", "soon", "2024-01-03"), "row 4, column `at` holds 'soon'"),
        (dated("24-01-30", "24-01-31", "24-02-01"), "read two ways"),
        (dated("23:59", "00:00", "00:01"), "past midnight"),
        (CLEAN.replace("7.5", "F"), "row 3, column `water level` holds 'F'"),
        ("run;at;water level;valve;profit;done\na;1;980;0;0;no\na;2;1.050;0;0;no", "row 3.*'1.050'.*two ways"),
        (CLEAN.splitlines()[0], "no step"),
        ("", "no column"),
    ],
)
def test_a_fault_is_named(read, text, named):
    with pytest.raises(ValueError, match=f"log.csv: .*{named}"):
        read(text)


def test_another_encoding_is_named(read):
    with pytest.raises(ValueError, match="not UTF-8"):
        read(CLEAN, "utf-16")


def test_the_model_names_the_files_row_of_an_action_outside_its_space(read):
    with pytest.raises(ValueError, match=r"outside Discrete\(2\), in row 3"):
        DQN.auto(None, action_space=spaces.Discrete(2), demonstrations=read(CLEAN))


def test_masks():
    frame = pd.DataFrame({"x": [1, 2, 3], "a": [0, 1, 0], "r": 0, "left": ["yes", "no", "yes"], "right": [0, 1, 1]})
    logs = read_table(frame, observations="x", actions="a", reward="r", action_masks=["left", "right"])
    assert logs["action_masks"].tolist() == [[1, 0], [0, 1]] and logs["next_action_masks"].tolist() == [[0, 1], [1, 1]]
    assert DQN.auto(None, action_space=spaces.Discrete(2), demonstrations=logs).use_masking


@given(st.lists(st.tuples(st.integers(0, 11), st.booleans()), min_size=13, max_size=60), st.randoms())
def test_a_step_never_joins_two_episodes(rows, random):
    expected = set()
    for row, (episode, ends) in enumerate(rows):
        later = [other for other in range(row + 1, len(rows)) if rows[other][0] == episode]
        expected |= {(row, row, True)} if ends else {(row, later[0], False)} if later else set()
    frame = pd.DataFrame(rows, columns=["episode", "ends"]).assign(row=range(len(rows)))
    frame = frame.iloc[random.sample(range(len(rows)), len(rows))]
    names = {"observations": "row", "actions": "row", "reward": "row", "time": "row"}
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
