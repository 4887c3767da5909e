"""The table of the keys under which files hold the state of a trainer's parts."""

import io

import pytest

from sb3_ext import A2C, DQN, SAC, load
from sb3_ext.saving import state_keys
from sb3_ext.utils.stateful import Stateful
from tests.helpers import Noise, small


def saved_with(monkeypatch, model, change):
    """Save the model with its trainer's states changed, as another release might have written them."""
    states = model._trainer.get_state()
    change(states)
    monkeypatch.setattr(model._trainer, "get_state", lambda: states)
    file = io.BytesIO()
    model.save(file)
    return file


@pytest.mark.parametrize(
    ("change", "key"),
    [
        (lambda states: states.update(novelty={"count": 1}), "_state.novelty"),
        (lambda states: states["driver"].update(laps=1), "_state.driver.laps"),
        (lambda states: states["driver"].update(autoreset_steps=1), "_state.driver.autoreset_steps"),
    ],
)
def test_an_unknown_key_in_a_file_is_an_error(monkeypatch, change, key):
    file = saved_with(monkeypatch, small(DQN), change)
    with pytest.raises(ValueError, match=f"{key}.*does not know"):
        load(file)


def test_retired_and_absent_keys_open_and_renamed_ones_arrive(monkeypatch):
    def change(states):
        states["driver"] = {"gaps": 2, "refill_until": 100}
        del states["warm_up"]

    driver = load(saved_with(monkeypatch, small(DQN), change))._trainer.driver
    assert driver.get_state() == {"steps": 0, "episodes": 0, "autoreset_steps": 2}


def test_a_part_or_a_value_that_the_table_lacks_is_not_saved():
    trainer = small(DQN)._trainer
    trainer.renamed = vars(trainer).pop("warm_up")
    with pytest.raises(LookupError, match="`renamed` has no key"):
        trainer.get_state()

    trainer = small(DQN)._trainer
    trainer.driver.state_names = ("steps", "is_running")
    with pytest.raises(LookupError, match=r"`is_running` .* has no key"):
        trainer.get_state()


def test_each_key_in_the_table_has_an_owner():
    """A part or a value that is renamed and only added to the table would leave the old key to be dropped."""
    trainers = [small(SAC)._trainer, A2C("MlpPolicy", Noise())._trainer]
    owners = {name: part for each in trainers for name, part in vars(each).items() if isinstance(part, Stateful)}
    assert {part.attribute for part in state_keys.PARTS.values()} == set(owners)
    for part in state_keys.PARTS.values():
        owner = owners[part.attribute]
        if owner.state_names:  # The others read their keys one by one.
            names = {part.renamed.get(key, key) for key in part.keys}
            assert names == {*owner.state_names, *owner.get_state()}, part.attribute
