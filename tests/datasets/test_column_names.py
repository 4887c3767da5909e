"""A table's names, categories and labels, from `read_table` to whatever uses the model."""

import copy
import io
import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_ext import DQN, TD3, load
from sb3_ext.cli import main
from sb3_ext.offline import estimate_return, read_table
from tests.helpers import Noise, small

rng = np.random.default_rng(0)
SHOP = pd.DataFrame({"stock": rng.uniform(0, 100, 600), "order": rng.choice(["pallet", "none"], 600), "end": True})
SHOP["day"] = rng.choice(["work", "holiday", "fête"], 600, p=[0.6, 0.37, 0.03])
BEST = pd.Series(np.where(SHOP.day == "holiday", "none", "pallet"))
SHOP["gain"] = 1.0 * (SHOP.order == BEST)
NAMES = {"observations": ["stock", "day"], "actions": "order", "reward": "gain", "terminated": "end"}
TODAY = pd.DataFrame({"Day": ["Holiday", "fête"], "note": "", "stock": [80, 20]}, ["north", "south"])
ENCODED = np.float32([[80, 0, 1, 0], [20, 1, 0, 0]])
TINY = {"policy_kwargs": {"net_arch": [8]}, "seed": 0, "backend": "torch"}


def logs(frame=SHOP, **names):
    return read_table(frame, **NAMES | names)


@pytest.fixture(scope="module")
def model():
    return DQN.auto(None, demonstrations=logs(), learning_rate=0.02, **TINY).learn_offline(150)


def test_decide_gives_labels_under_the_rows_index(model, tmp_path):
    assert model.action_space == spaces.Discrete(2) and (model.decide(SHOP)["order"] == BEST).all()
    assert model.decide(TODAY).to_dict() == {"order": {"north": "none", "south": "pallet"}}
    assert model.decide(TODAY.loc["south"]).to_dict() == model.decide({"day": "work", "stock": 1}).to_dict()
    assert model.decide(TODAY.loc["south"])["order"] == "pallet" and model.decide(TODAY[:0]).shape == (0, 1)
    TODAY.to_csv(tmp_path / "today.csv", sep=";")
    assert model.decide(tmp_path / "today.csv")["order"].to_dict() == {2: "none", 3: "pallet"}


def test_a_first_row_with_a_category_of_its_own_is_a_row(tmp_path):
    (tmp_path / "days.csv").write_text("day\nholiday\nwork\nwork\n")
    by_day = DQN.auto(None, demonstrations=logs(observations="day"), **TINY)
    assert by_day.decide(tmp_path / "days.csv").index.tolist() == [2, 3, 4]


def test_an_estimate_reads_another_table_by_name(model):
    turned = logs(observations=["day", "stock"], categories={"order": ["pallet", "none"]})
    assert estimate_return(model, turned).estimated == pytest.approx(1, abs=0.02)  # Every choice is the best.


def test_predict_and_q_values_take_rows_by_name(model):
    np.testing.assert_array_equal(model.q_values(TODAY), model.q_values(ENCODED))
    assert model.predict(TODAY)[0].tolist() == [0, 1] and model.predict(TODAY.iloc[1])[0].tolist() == 1


@pytest.mark.parametrize(
    "frame, named",
    [
        (TODAY.drop(columns="stock"), "no column `stock`"),
        (TODAY.assign(Day=["work", "strike"]), r"row south, column `day` holds 'strike' where one of \['fête'"),
        (TODAY.assign(Day=["work", None]), "row south, column `day` is blank"),
        (TODAY.assign(stock=[np.nan, 1]), "row north, column `stock` is blank"),
    ],
)
def test_a_row_that_will_not_do_is_named(model, frame, named):
    for method in (model.decide, model.predict):
        with pytest.raises(ValueError, match=named):
            method(frame)


def test_names_survive_files_and_copies(model):
    model.save(file := io.BytesIO())
    load(file).save(again := io.BytesIO())
    for twin in (DQN.load(file), load(again), copy.copy(model), copy.deepcopy(model)):
        assert twin.decide(TODAY).equals(model.decide(TODAY))


@pytest.mark.slow
def test_info_and_onnx_list_the_columns(model, tmp_path, capsys):
    model.save(tmp_path / "model")
    main(["info", str(tmp_path / "model.zip")])
    listed = "  stock: number\n  day: one of 'fête', 'holiday', 'work'\nColumns of actions:\n  order: one of 'none', "
    assert listed in capsys.readouterr().out
    model.export_onnx(file := io.BytesIO())
    session = onnxruntime.InferenceSession(file.getvalue())
    columns = {role: json.loads(text) for role, text in session.get_modelmeta().custom_metadata_map.items()}
    day = {"name": "day", "kind": "category", "size": 3, "labels": ["fête", "holiday", "work"]}
    assert columns["observations"][1] == day
    chosen = session.run(["action"], {"observation": ENCODED})[0]
    assert [columns["actions"][0]["labels"][each] for each in chosen] == ["none", "pallet"]


def test_a_later_table_is_read_by_the_models_names(model):
    model.save(file := io.BytesIO())
    later = logs(TODAY.assign(order="pallet", gain=1, end=True), observations=["Day", "stock"])
    (assigned := load(file)).demonstrations = later
    for each in (assigned, load(file, demonstrations=later)):
        stored = each.replay_buffer.demonstrations
        assert stored.observations[:, 0].tolist() == ENCODED.tolist() and stored.actions.ravel().tolist() == [1, 1]
    with pytest.raises(ValueError, match="holds 'crate', and the model knows only order: one of 'none', 'pallet'"):
        load(file, demonstrations=logs(SHOP.assign(order="crate")))


def test_an_environment_needs_the_order_and_may_normalise():
    env = VecNormalize(DummyVecEnv([lambda: Noise(spaces.Box(0, 100, (4,)), spaces.Discrete(3))]))
    with pytest.raises(ValueError, match="how the environment numbers the values of `day`"):
        small(DQN, env, demonstrations=logs())
    orders = {"day": ["fête", "holiday", "work"], "order": ["pallet", "none"]}
    with pytest.raises(ValueError, match=r"does not fit Discrete\(3\)"):
        small(DQN, env, demonstrations=logs(categories=orders))
    orders["order"].append("crate")
    model = small(DQN, env, demonstrations=logs(categories=orders), backend="torch").learn(5)
    values = model.q_values(env.normalize_obs(ENCODED))
    model.save(file := io.BytesIO())
    for each in (model, load(file), load(file, normalize=True)):
        np.testing.assert_allclose(each.q_values(TODAY), values, atol=1e-6)
        assert each.decide(TODAY)["order"].tolist() == [orders["order"][best] for best in values.argmax(axis=1)]


def test_several_labels_and_masks():
    frame = SHOP.assign(size=np.where(SHOP.stock > 50, 10, 2), rush=SHOP.stock > 30, a=True, b=True, c=True, d=True)
    shown = logs(frame, actions=["size", "rush"], categories="size", action_masks=list("abcd"))
    model, today = DQN.auto(None, demonstrations=shown, **TINY), TODAY.assign(a=[1, 0], b=[0, 1], c=[0, 1], d=[1, 0])
    assert model.decide(today).to_dict("list") == {"size": [2, 10], "rush": [True, False]}
    assert model.predict(today)[0].tolist() == [[0, 1], [1, 0]]


def test_continuous_actions_keep_their_columns():
    shown = logs(SHOP.assign(flows=[[0.5, 0.5]] * len(SHOP)), actions=["flows", "gain"])
    model = TD3.auto(None, action_space=spaces.Box(0, 1, (3,)), demonstrations=shown, **TINY)
    decided, actions = model.decide(TODAY), model.predict(ENCODED)[0]
    assert np.column_stack([np.stack(decided["flows"]), decided["gain"]]).tolist() == actions.tolist()


def test_a_model_without_names_says_so():
    with pytest.raises(ValueError, match="no columns' names"):
        DQN.auto(None, action_space=spaces.Discrete(2), demonstrations=dict(logs()), **TINY).decide(TODAY)
