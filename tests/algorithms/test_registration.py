"""What follows from one registration, for the algorithm that the manual shows."""

import re
from pathlib import Path

import optuna
import pytest
from rl_zoo3 import hyperparams_opt, utils

import sb3_ext
from sb3_ext import DQN, register, zoo
from sb3_ext.cli.info import summarize
from sb3_ext.saving.model_files import ModelFile
from tests.helpers import Noise, own_registrations, small, weights

PAGE = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
SOURCE = re.search(r"```python\n(import torch as th\nimport sb3_ext\n.*?)\nmodel = ", PAGE, re.DOTALL)[1]


@pytest.fixture
def algorithm():
    with own_registrations():
        exec(SOURCE, names := {"__name__": "advantage"})
        yield names["AdvantageLearning"]


def test_its_setting_reaches_the_rule_however_it_is_given(algorithm):
    given, assigned, other = (small(algorithm, gap_weight=weight).learn(10) for weight in ("0.9", 0.1, 0.1))
    assigned.gap_weight = 0.9
    for model in (given, assigned, other):
        model.learn(20, reset_num_timesteps=False)
    assert given.gap_weight == 0.9 and (weights(given) == weights(assigned)).all()
    assert (weights(given) != weights(other)).any()
    with pytest.raises(ValueError, match="Cannot assign `gap_weight`"):
        given.gap_weight = "much"


def test_its_files_carry_its_name_and_settings(algorithm, tmp_path):
    algorithm.auto(Noise()).save(path := tmp_path / "model.zip")
    with ModelFile(path) as file:
        summary = summarize(file)
    assert (summary.algorithm, summary.settings["gap_weight"]) == ("AdvantageLearning", 0.3)
    assert summary.settings["dueling"] == DQN.registration.auto["dueling"] and not summary.settings["double_q"]
    with pytest.raises(ValueError, match="saved by AdvantageLearning, not by DQN"):
        DQN.load(path)
    del sb3_ext.registry.ALGORITHMS["AdvantageLearning"]
    with pytest.raises(ValueError, match="once the module that registers it is imported"):
        sb3_ext.load(path)


def test_the_zoo_finds_and_tunes_it(algorithm, monkeypatch):
    for table in (zoo.ZOO_IDS, utils.ALGOS, hyperparams_opt.HYPERPARAMS_SAMPLER, hyperparams_opt.HYPERPARAMS_CONVERTER):
        monkeypatch.setitem(table, "advantage", None)  # So that it is removed afterwards.
    zoo.register()
    options = hyperparams_opt.HYPERPARAMS_SAMPLER["advantage"](optuna.create_study().ask())
    assert "double_q" not in options and 0.1 <= options["gap_weight"] <= 0.9
    assert utils.ALGOS["advantage"]("MlpPolicy", Noise(), **options).gap_weight == options["gap_weight"]


@pytest.mark.parametrize(
    "name, arguments, message",
    [
        ("DQN", {}, "has the name or the `zoo_id`"),
        ("Own", {"zoo_id": "c51"}, "has the name or the `zoo_id`"),
        ("Own", {"zoo_id": "Own"}, "lower case"),
        ("Own", {"settings": {"absent": float}}, "names `absent`"),
    ],
)
def test_a_bad_registration_is_refused(name, arguments, message):
    with own_registrations(), pytest.raises(ValueError, match=message):
        register(**arguments)(type(name, (DQN,), {"__module__": "mine"}))


def with_setting(class_name, name, check, parent=DQN):
    """A registered subclass whose constructor takes ``alpha``, ``kappa`` and ``noisy``, of which it declares one."""

    def constructor(self, *args, alpha=1, kappa=1, noisy=False, **options):
        parent.__init__(self, *args, **{name: {"alpha": alpha, "kappa": kappa, "noisy": noisy}[name]}, **options)

    cls = type(class_name, (parent,), {"__module__": "mine", "__init__": constructor})
    return register(settings={name: check})(cls)


def test_each_algorithm_cleans_its_setting_by_its_own_check(tmp_path):
    with own_registrations():
        whole = with_setting("Whole", "alpha", int)
        real = with_setting("Real", "alpha", float)
        assert small(whole, alpha=2.5).alpha == 2
        model = small(real, alpha=2.5)
        assert model.alpha == 2.5
        model.alpha = "0.5"
        assert model.alpha == 0.5
        model.save(tmp_path / "model")
        assert sb3_ext.load(tmp_path / "model", alpha="1.5").alpha == 1.5

        other = small(DQN)
        other.alpha = "a plain attribute"
        assert other.alpha == "a plain attribute"


def test_a_setting_may_have_the_name_of_a_built_in_one():
    with own_registrations():
        # Only the quantile classes have our `kappa`, which must not be negative.
        assert small(with_setting("Signed", "kappa", float), kappa=-1).kappa == -1
        # DQN itself has `noisy`, so its rules still hold.
        model = small(with_setting("Worded", "noisy", lambda value: value in ("on", True)), noisy="on")
        assert model.noisy is True
        with pytest.raises(ValueError, match="fixed once the networks are built"):
            model.noisy = "off"
