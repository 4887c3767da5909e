"""The statistics of ``auto_scale`` follow their tensors' memory, and count all new demonstrations."""

import copy
import io

import numpy as np
import pytest

from sb3_ext import DQN, SAC, load
from sb3_ext.experts import record
from sb3_ext.policies.scale import Scale
from tests.helpers import Counter, Each, box, small, weights


@pytest.mark.parametrize("duplicate", [lambda scale: scale, copy.deepcopy], ids=["original", "copy"])
def test_the_statistics_follow_their_memory(duplicate):
    scale = Scale(box())
    scale.observations.add_observations(np.float32([[1]]))
    scale.returns.use(3, 4)
    scale = duplicate(scale)
    scale.observations.add_observations(np.float32([[2]]))
    for tensor in scale.state_dict().values():
        tensor.share_memory_()  # What `multiprocessing` does to each tensor that it sends.
    assert scale.returns.centre_and_unit() == [3, 4]

    scale.observations.add_observations(np.float32([[6]]))
    scale.returns.use(5, 6)
    assert scale.observations.moments[0, :3].tolist() == pytest.approx([3, 3, 14 / 3])  # Count, mean and variance.
    assert scale.returns.numbers.tolist() == [5, 6]


@pytest.mark.parametrize("algorithm", [DQN, SAC])
def test_sending_the_statistics_to_another_process_changes_no_training(algorithm):
    def send(callback):
        if callback.num_timesteps == 14:
            for tensor in callback.model.policy.auto_scale.buffers():
                tensor.share_memory_()

    sent = small(algorithm, auto_scale=True).learn(25, Each(send))
    kept = small(algorithm, auto_scale=True).learn(25, Each(lambda _: True))
    np.testing.assert_array_equal(weights(sent), weights(kept))


@pytest.mark.parametrize("way", ["assigned", "given to load"])
def test_new_demonstrations_count_although_their_rewards_are_the_same(way):
    first = record(lambda observations: observations[:, 0] > 2, Counter(length=5), 1)
    second = {**first, **{name: first[name] + 100 for name in ("observations", "next_observations")}}
    model = small(DQN, Counter(), auto_scale=True, demonstrations=first, pretrain_steps=0).learn(0)
    if way == "assigned":
        model.demonstrations = second
    else:
        model.save(file := io.BytesIO())
        model = load(file, Counter(), demonstrations=second)
    count, mean = model.learn(0).policy.auto_scale.observations.moments[0, :2].tolist()
    assert (count, mean) == pytest.approx((10, 52))  # 0 to 4, and 100 to 104.

    model.save(file := io.BytesIO())
    resumed = load(file, Counter(), demonstrations=second).learn(0)
    assert resumed.policy.auto_scale.observations.moments[0, 0] == 10
