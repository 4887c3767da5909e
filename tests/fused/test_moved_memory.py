"""Torch may move or replace a tensor's memory at any time. Kernels follow it, and never touch what was freed."""

import multiprocessing

import numpy as np
import pytest
import torch as th

from sb3_ext import DQN
from sb3_ext.fused.kernels import pointwise
from sb3_ext.fused.kernels.sequence import KernelSequence, can_follow_storages
from tests.helpers import Each, Noise, small, weights


def doubling(tensor):
    """A table that doubles the tensor in place."""
    kernel = pointwise.formula_kernel("affine", th.float32, True)
    return KernelSequence([(kernel, [tensor, tensor, tensor, tensor, tensor.numel(), 2.0, 0.0])])


def test_the_installed_torch_is_supported():
    assert can_follow_storages()


@pytest.mark.parametrize("move", [th.Tensor.share_memory_, lambda tensor: tensor.untyped_storage().resize_(10**6)])
def test_a_table_follows_a_storage_that_moves(move):
    tensor = th.ones(300)
    table = doubling(tensor[100:])
    table.run()
    move(tensor)
    bystanders = [th.ones(300) for _ in range(50)]  # One is likely to get the freed memory.
    table.run()
    assert tensor.tolist() == [1] * 100 + [4] * 200
    assert all((each == 1).all() for each in bystanders)


def test_a_table_keeps_the_storage_that_a_tensor_lets_go():
    tensor = th.ones(300)
    table = doubling(tensor)
    tensor.set_(th.ones(300))
    bystanders = [th.ones(300) for _ in range(50)]
    table.run()
    assert all((each == 1).all() for each in (tensor, *bystanders))


def test_a_table_refuses_a_storage_that_has_shrunk():
    tensor = th.ones(300)
    table = doubling(tensor)
    tensor.untyped_storage().resize_(8)
    with pytest.raises(RuntimeError, match="resized from 1200 to 8 bytes"):
        table.run()


def send_parameters(model):
    sender, receiver = multiprocessing.Pipe()
    with sender, receiver:
        sender.send(model.get_parameters())
        receiver.recv()


def replace_moments(model):
    for state in model.policy.optimizer.state.values():
        state["exp_avg"].data = th.zeros_like(state["exp_avg"])
        state["step"].set_(state["step"].clone())


def reload_optimizer(model):
    state = model.policy.optimizer.state_dict()
    state["state"] = {index: {name: 2 * value for name, value in own.items()} for index, own in state["state"].items()}
    model.policy.optimizer.load_state_dict(state)


def share_policy(model):
    model.policy.share_memory()  # This moves the gradients too.


def convert_there_and_back(model):
    model.policy.double().float()


def assert_same_training(model, reference):
    assert model.active_backend == "fused"
    np.testing.assert_allclose(weights(model), weights(reference), atol=1e-5)
    steps = [[int(state["step"]) for state in each.policy.optimizer.state.values()] for each in (model, reference)]
    assert steps[0] == steps[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "move", [send_parameters, share_policy, replace_moments, reload_optimizer, convert_there_and_back]
)
def test_memory_that_a_callback_moves(move):
    def train(backend):
        model = small(DQN, backend=backend, learning_rate=0.01)
        return model.learn(30, Each(lambda callback: move(model) if callback.num_timesteps == 20 else None))

    assert_same_training(train("auto"), train("torch"))


@pytest.mark.parametrize("move", [send_parameters, share_policy, reload_optimizer])
def test_memory_that_moves_in_a_run_without_callbacks(move):
    """No guard is checked in such a run. The environment stands in for another thread."""

    def train(backend):
        class Moving(Noise):
            def step(self, action):
                if model.num_timesteps == 20:
                    move(model)
                return super().step(action)

        model = small(DQN, Moving(), backend=backend, learning_rate=0.01)
        return model.learn(30)

    assert_same_training(train("auto"), train("torch"))


def test_an_optimizer_state_of_other_shapes_is_not_stepped_by_a_kernel():
    model = small(DQN, policy_kwargs={"net_arch": [16], "optimizer_kwargs": {"foreach": False}}).learn(15)
    narrow = small(DQN, policy_kwargs={"net_arch": [4], "optimizer_kwargs": {"foreach": False}}).learn(15)
    model.policy.optimizer.load_state_dict(narrow.policy.optimizer.state_dict())
    with pytest.raises(RuntimeError, match="size"):
        model.learn(15)
