"""Convolutions and pooling against torch. The numbers are small integers, so every order of summing is exact."""

import numpy as np
import pytest
import torch as th
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fused.test_kernels import run_fused, with_gradients


def integers(rng, *shape, channels_last=False):
    values = th.from_numpy(rng.integers(-2, 3, shape)).float()
    return values.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else values


def assert_as_torch(function, inputs, rng, is_compiled=True):
    inputs = [integers(rng, function(*inputs).numel()), *inputs]
    both = with_gradients(function)
    results, was_compiled = run_fused(both, inputs)
    assert was_compiled or not is_compiled
    for result, expected in zip(results, both(*inputs), strict=True):
        th.testing.assert_close(result, expected, rtol=0, atol=1e-5)


@st.composite
def sides(draw):
    """The length of an image's side, and a filter's size, stride and padding along it."""
    size = draw(st.integers(1, 5))
    return size + draw(st.integers(0, 7)), size, draw(st.integers(1, size)), draw(st.integers(0, size + 1))


@settings(max_examples=150)
@given(
    st.lists(sides(), min_size=1, max_size=2),
    st.tuples(st.integers(1, 4), st.sampled_from([1, 3, 16, 19]), st.sampled_from([1, 5, 16, 35])),
    st.tuples(*[st.booleans()] * 3),
)
def test_a_convolution_and_its_three_gradients_are_torchs(geometry, counts, switches):
    lengths, window, stride, padding = zip(*geometry, strict=True)
    n_images, channels, filters = counts
    has_bias, rectifies, channels_last = switches
    rng = np.random.default_rng(counts)
    inputs = [integers(rng, n_images, channels, *lengths, channels_last=channels_last)]
    inputs += [integers(rng, filters, channels, *window), integers(rng, filters)][: 1 + has_bias]

    def convolve(*tensors):
        outputs = (F.conv1d, F.conv2d)[len(geometry) - 1](*tensors, stride=stride, padding=padding)
        return outputs.relu() if rectifies else outputs

    assert_as_torch(convolve, inputs, rng)


@pytest.mark.parametrize("options", [{"dilation": 2}, {"stride": 4}, {"groups": 2}, {"padding": "same"}])
def test_unusual_convolutions_are_right_whoever_computes_them(options):
    rng = np.random.default_rng(0)
    inputs = [integers(rng, 3, 4, 9, 11), integers(rng, 6, 4 // options.get("groups", 1), 3, 3)]
    assert_as_torch(lambda images, weights: F.conv2d(images, weights, **options), inputs, rng, is_compiled=False)


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_sum_over_more_patches_than_a_chunk_holds(channels_last):
    rng = np.random.default_rng(0)
    inputs = [integers(rng, 7, 3, 11, 12, channels_last=channels_last), integers(rng, 20, 3, 3, 3), integers(rng, 20)]
    assert_as_torch(F.conv2d, inputs, rng)


@pytest.mark.slow
@pytest.mark.parametrize("pool", [F.max_pool2d, F.avg_pool2d])
@pytest.mark.parametrize("window", [(2, 2), (3, 2)])
@given(st.tuples(sides(), sides()), st.sampled_from([1, 3, 16]), st.tuples(*[st.booleans()] * 3))
def test_pooling_and_its_gradient_are_torchs_even_with_ties(pool, window, geometry, channels, switches):
    lengths, _, stride, padding = zip(*geometry, strict=True)
    lengths = np.maximum(lengths, window).tolist()
    channels_last, has_stride, rounds_up = switches
    padding = [min(margin, size // 2) for margin, size in zip(padding, window, strict=True)]
    options = {"stride": stride if has_stride else None, "padding": padding, "ceil_mode": rounds_up}
    rng = np.random.default_rng(lengths)
    images = integers(rng, 2, channels, *lengths, channels_last=channels_last)
    assert_as_torch(lambda each: pool(each, window, **options), [images], rng, pool is F.max_pool2d or not rounds_up)


def test_dilated_max_pooling_is_right():
    rng = np.random.default_rng(0)
    assert_as_torch(lambda each: F.max_pool2d(each, 2, 2, dilation=2), [integers(rng, 2, 3, 8, 8)], rng, False)


def test_a_nan_survives_max_pooling():
    images = th.tensor([[[[1.0, th.nan, 5.0, 6.0], [3.0, 4.0, 8.0, 7.0]]]])
    (pooled,), _ = run_fused(lambda each: [F.max_pool2d(each, 2)], [images])
    assert pooled[0, 0, 0, 0].isnan() and pooled[0, 0, 0, 1] == 8
