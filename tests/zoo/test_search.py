"""--optimize and --trial-id."""

import gymnasium as gym
import pytest
import torch as th

import sb3_ext
from sb3_ext import zoo
from tests.helpers import CONTINUOUS_IDS

optuna = pytest.importorskip("optuna")
pytest.importorskip("rl_zoo3")

from sb3_ext.zoo import search  # noqa: E402

STUDY = "--storage study.log --study-name s"
SEARCH = f"--optimize --n-trials 2 --sampler random --eval-episodes 1 --no-optim-plots {STUDY}"


def trials():
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("study.log"))
    return optuna.load_study(study_name="s", storage=storage).trials


@pytest.mark.parametrize("algo", zoo.ZOO_IDS)
def test_every_sample_builds_a_model_and_is_recovered_from_its_trial(algo):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    env = gym.make("Pendulum-v1" if algo in CONTINUOUS_IDS else "CartPole-v1")
    small = {} if algo in ("ext_a2c", "ext_ppo", "a3c") else {"buffer_size": 100, "backend": "torch"}
    for _ in range(12):
        trial = study.ask()
        options = search.sample(getattr(sb3_ext, zoo.ZOO_IDS[algo]).registration.search, trial)
        assert options == search.convert(trial.params)
        model = getattr(sb3_ext, zoo.ZOO_IDS[algo])("MlpPolicy", env, device="cpu", **small, **options)
        assert model.gamma == trial.params["gamma"]


def test_a_study_keeps_the_choices_with_which_it_began():
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    search.sample({"recency": [0, 1, 3]}, study.ask())
    assert {search.sample({"recency": [0, 1, 5]}, study.ask())["recency"] for _ in range(30)} == {0, 1, 3}


def test_a_search_then_its_first_trial_as_a_run(train, monkeypatch):
    entry, seen = "policy_kwargs: dict(activation_fn=nn.ELU)", []
    learn = sb3_ext.C51.learn
    monkeypatch.setattr(sb3_ext.C51, "learn", lambda model, *a, **k: seen.append(model) or learn(model, *a, **k))
    assert train(flags=f"{SEARCH} --hyperparams train_freq:20 noisy:True", entry=entry) is None
    assert [trial.state.name for trial in trials()] == ["COMPLETE"] * 2
    assert not {"train_freq", "updates_per_step", "exploration"} & trials()[0].params.keys()
    assert all(model.noisy and model.policy_kwargs["activation_fn"] is th.nn.ELU for model in seen)

    run = train(flags=f"{STUDY} --trial-id 0 -n 2 --hyperparams n_atoms:7", entry=entry)
    model = sb3_ext.load(run / "CartPole-v1.zip")
    for name in ("learning_rate", "gamma", "dueling", "double_q", "batch_size", "policy_kwargs"):
        assert getattr(model, name) == getattr(seen[0], name)
    assert model.n_atoms == 7
    assert "with a trial 9" in train(flags=f"{STUDY} --trial-id 9", fails=True)


def test_a_configured_noise_is_kept_and_a_diverged_trial_is_pruned(train, monkeypatch):
    errors, learn = [FloatingPointError("diverged")], sb3_ext.NAF.learn

    def diverge_once(model, *args, **keywords):
        assert model.action_noise is not None
        if errors:
            raise errors.pop()
        return learn(model, *args, **keywords)

    monkeypatch.setattr(sb3_ext.NAF, "learn", diverge_once)
    train("naf", f"{SEARCH} -n 10", "noise_type: normal\nnoise_std: 0.1")
    assert [trial.state.name for trial in trials()] == ["PRUNED", "COMPLETE"]


def test_asking_for_a_trial_creates_no_storage(train, tmp_path):
    assert "study.log" in train(flags=f"{STUDY} --trial-id 0", fails=True)
    assert not (tmp_path / "study.log").exists()


def test_a_bad_value_stops_the_search_before_it_starts(train, tmp_path):
    assert "`buffer_size`" in train(flags=SEARCH, entry="buffer_size: 0", fails=True)
    assert not (tmp_path / "study.log").exists()
