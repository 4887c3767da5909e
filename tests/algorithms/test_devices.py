"""What a model does off the CPU, with stand-ins for an accelerator. Nothing here shows that one works."""

import subprocess
import sys
import warnings

import pytest
import torch as th
from gymnasium import spaces

from sb3_ext import C51, DQN
from tests.helpers import Counter, Noise, small

pytestmark = pytest.mark.slow


@pytest.mark.skipif(th.__version__ < "2.13", reason="The stand-in device uses private API of torch 2.13")
def test_every_class_on_the_stand_in_device(pytestconfig):
    """In a process of its own, since the device cannot be removed again."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/on_device.py"]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def auto_is_elsewhere(monkeypatch):
    def get_device(device):
        return th.device("meta" if device == "auto" else device)

    monkeypatch.setattr("stable_baselines3.common.base_class.get_device", get_device)


@pytest.mark.filterwarnings("error")
def test_auto_says_once_when_its_device_loses_the_fused_backend(auto_is_elsewhere):
    def backend_of(model):
        # Moving to this device replaces the parameters, as moving to a real one does not.
        model.policy.optimizer = th.optim.Adam(model._trained_networks()[0].online.parameters())
        return model.active_backend

    model = small(DQN)
    with pytest.warns(UserWarning, match='`device="cpu"`'):
        assert backend_of(model) == "torch"
    with_convolutions = small(DQN, Noise(spaces.Box(0, 255, (36, 36, 3), "uint8")), "CnnPolicy")
    for quiet in (model, small(DQN, device="meta"), small(DQN, backend="torch"), with_convolutions):
        assert backend_of(quiet) == "torch"


def test_a_saved_expert_runs_where_the_learner_does(auto_is_elsewhere, tmp_path):
    small(DQN, device="cpu").save(tmp_path / "expert")
    assert small(DQN, device="cpu", expert=tmp_path / "expert")._trainer.imitation.expert.source.device.type == "cpu"


def test_clipping_leaves_the_choice_of_kernel_to_torch(monkeypatch):
    monkeypatch.setattr("torch.nn.utils.clip_grad._device_has_foreach_support", lambda device: False)
    monkeypatch.setattr("torch.nn.utils.clip_grad._has_foreach_support", lambda *_: False)
    assert small(DQN, backend="torch").learn(12)._n_updates == 2


def as_if_on_a_gpu(model):
    model._trainer.settings.device = th.device("cuda")
    return model


def test_off_the_cpu_checks_do_not_wait_for_a_log():
    model = as_if_on_a_gpu(small(DQN, Counter(), learning_rate=1e30, huber_delta=None, backend="torch"))
    with pytest.raises(FloatingPointError, match="diverged at step 110"):
        model.learn(900)
    model = as_if_on_a_gpu(small(C51, Counter(), v_min=-9, v_max=-8))
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="too narrow"):
        warnings.simplefilter("error")
        model.learn(900)
    assert model.num_timesteps == 110


@pytest.mark.parametrize("backend", ["torch", "fused"])
def test_the_clipping_warning_gives_the_share_that_is_clipped(backend):
    with pytest.warns(UserWarning, match="too narrow: 100% of"):
        small(C51, Counter(), v_min=-9, v_max=-8, backend=backend).learn(60)


@pytest.mark.parametrize("caught", [ValueError, FloatingPointError])
def test_divergence_is_caught_as_sb3s_users_catch_it(caught):
    with pytest.raises(caught, match="diverged"):
        small(DQN, Counter(), learning_rate=1e30, huber_delta=None, backend="torch").learn(900)
