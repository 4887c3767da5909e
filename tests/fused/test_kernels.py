"""Each kernel against torch: recorded on some numbers, and run on others."""

import math

import numpy as np
import pytest
import torch as th
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_ext.fused import operators
from sb3_ext.fused.kernels.base import Kernel
from sb3_ext.fused.lowering import products
from sb3_ext.fused.program import Program
from sb3_ext.fused.tracing import Tracer


def run_fused(function, inputs, recorded_on=None):
    """The results, and whether no instruction was left to torch."""
    own = [th.empty_strided(each.shape, each.stride(), dtype=each.dtype) for each in inputs]
    for tensor, values in zip(own, recorded_on or [th.zeros_like(each) for each in inputs], strict=True):
        tensor.copy_(values)
    with (tracer := Tracer()).tracing():
        results = function(*own)
    assert tracer.obstacle is None
    program = Program(tracer.calls, [tracer.view(result) for result in results])
    for _ in range(2):  # Nothing may be left over from the first.
        for tensor, values in zip(own, inputs, strict=True):
            tensor.copy_(values)
        for step in program.steps:
            step()
    return program.outputs, all(isinstance(each.function, Kernel) for each in program.instructions)


def with_gradients(function):
    def both(upstream, *inputs):
        inputs = [each.detach().requires_grad_() for each in inputs]
        result = function(*inputs)
        if not result.requires_grad:
            return [result]
        loss = (result * upstream.flatten()[: result.numel()].view(result.shape)).sum()
        return [
            result.detach(),
            *(grad for grad in th.autograd.grad(loss, inputs, allow_unused=True) if grad is not None),
        ]

    return both


def in_place(a, b):
    result = (2 * a).add_(b, alpha=3)
    result[..., :1] = 5
    return result.mul_(result.detach().clone())


FUNCTIONS = {
    "arithmetic": lambda a, b: (1 - a) * 3 - b / 2 + a * b[:1] - (-a).add(b, alpha=0.5),
    "division": lambda a, b: a / (b.square() + 1) + (a.abs() + 1).reciprocal(),
    "roots": lambda a, b: (a.abs() + 0.1).sqrt() + a.sign() + th.addcmul(a, a, b, value=2),
    "exp and log": lambda a, b: a.exp() + (b.abs() + 0.1).log() + th.xlogy(a.detach(), b.detach().abs()),
    "bounds": lambda a, b: a.clamp(-0.5, 1) + b.clamp(min=0) + th.maximum(a, b) - th.minimum(a, 2 * b),
    "choices": lambda a, b: th.where((a > b) & ~(b <= 0) | (a == 0), a, b).masked_fill(a >= 1, 7) + (a != b) * (b < 0),
    "tanh": lambda a, b: a.tanh() + b.sigmoid(),
    "rectifiers": lambda a, b: a.relu() + F.leaky_relu(b, 0.2) + F.elu(a, 0.7) + F.selu(b),
    "smooth rectifiers": lambda a, b: F.silu(a) + F.gelu(b),
    "losses": lambda a, b: F.huber_loss(a, b.detach(), "none", 0.4) + F.mse_loss(b, a.detach(), reduction="none"),
    "sums": lambda a, b: a.sum(0) + b.mean(0) + a.sum(-1, keepdim=True).mean() + b.sum((0, 1)).sum(),
    "extremes": lambda a, b: a.max(1).values + b.min(1).values + a.detach().amax(1),
    "places": lambda a, b: th.stack([a.argmax(1), b.argmin(1)]),
    "softmax": lambda a, b: a.softmax(-1) + b.log_softmax(-1),
    "logsumexp": lambda a, b: a.logsumexp(1),
    "variance": lambda a, b: a.detach().var(1, correction=0) + b.detach().std(correction=0.5),
    "layer norm": lambda a, b: F.layer_norm(a, a.shape[-1:], b[0, 0], b[-1, -1], 0.01),
    "gather": lambda a, b: a.gather(1, b.argmax(1, keepdim=True)) + a.gather(2, b.argmax(2, keepdim=True)).mean(),
    "joins": lambda a, b: th.cat([a[:, -1:], b[:, ::2]], 1).mean(1) + th.stack([a[:, 0], b[:, -1]], -1).sum(-1),
    "linear": lambda a, b: F.linear(a[0], b[0], b[0, :, 0]).relu() + (a[0] @ b[0, 0])[:, None],
    "in place": in_place,
    "conversions": lambda a, b: a.detach().long().float() + b.detach().bool() + (a.double() * b - 1).float(),
}
LEFT_TO_TORCH = {
    "other axes": lambda a, b: a.softmax(0) + a.sum((0, 2), keepdim=True) + b.var(unbiased=False),
    "others": lambda a, b: a.sin() * b.cumsum(1) + a.sort(1).values + F.gelu(a, approximate="tanh") + a.pow(3),
    "overloads": lambda a, b: th.max(a, b) + a.clamp(b, b + 1) + 2**a + th.div(a, 0.3, rounding_mode="floor"),
    "integers": lambda a, b: (a.detach().long() + 2**40 + 1) % 7 + ((b.long() & 3) > 1),
    "given results": lambda a, b: th.add(a.detach(), b.detach(), out=th.empty(a.shape)),
}


@st.composite
def operands(draw):
    shape = draw(st.tuples(st.integers(1, 4), st.integers(1, 5), st.sampled_from([1, 2, 9, 37])))
    generator = th.Generator().manual_seed(draw(st.integers(0, 999)))

    def one():
        order, step = draw(st.permutations(range(3))), draw(st.sampled_from([1, 1, 2]))
        values = 2 * th.randn([step * shape[axis] for axis in order], generator=generator)
        return values[::step, ::step, ::step].permute(*np.argsort(order))

    return th.randn(800, generator=generator), one(), one()


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FUNCTIONS, *LEFT_TO_TORCH])
@settings(max_examples=15)
@given(operands())
def test_values_and_gradients_in_any_layout(name, inputs):
    function = with_gradients((FUNCTIONS | LEFT_TO_TORCH)[name])
    th.testing.assert_close(run_fused(function, inputs)[0], function(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_nothing_of_it_is_left_to_torch(name):
    assert run_fused(with_gradients(FUNCTIONS[name]), [th.randn(800), th.randn(3, 4, 5), th.randn(3, 4, 5)])[1]


@pytest.mark.parametrize(
    "function", [th.exp, th.log, th.tanh, th.sigmoid, th.sqrt, th.relu, F.silu, F.elu, lambda x: x.clamp(-1, 1)]
)
def test_functions_over_the_whole_range_of_floats(function):
    sizes = th.cat([th.logspace(-37, 38, 3000), th.linspace(0, 86, 3000), th.tensor([1e-42, math.inf, math.nan])])
    values = th.cat([sizes, -sizes])
    expected = function(values.double()).float()
    got = run_fused(lambda x: [function(x)], [values])[0][0]
    th.testing.assert_close(
        got, expected, rtol=1e-5, atol=2e-7 if function in (F.elu, th.log) else 1e-35, equal_nan=True
    )


def test_infinities_and_nans_along_an_axis():
    def function(x):
        return [x.softmax(1), x.log_softmax(1), x.logsumexp(1), *x.max(1), x.argmin(1), x.sum(1)]

    values = th.tensor(
        [[1, -math.inf, 2], [0, math.nan, 5], [-1e4, -1e4 + 1, -9e3], [3, 3, 3], [math.nan, 1, math.nan]]
    )
    th.testing.assert_close(run_fused(function, [values])[0], function(values), equal_nan=True)


@settings(max_examples=150)
@given(st.tuples(*[st.integers(1, 90)] * 3), st.booleans(), st.booleans(), st.sampled_from([0, 0.5, 1]))
def test_products_are_exact_also_where_units_are_idle(sizes, turns_left, turns_right, share_idle):
    (height, depth, width), rng = sizes, np.random.default_rng(sizes)
    left = rng.integers(-9, 9, (depth, height) if turns_left else (height, depth))
    left *= rng.random(left.shape[1]) >= share_idle
    right, bias = rng.integers(-9, 9, (width, depth) if turns_right else (depth, width)), rng.integers(-9, 9, width)

    def function(left, right, bias):
        left, right = left.relu().T if turns_left else left.relu(), right.T if turns_right else right
        return [left @ right, th.addmm(bias, left, right).relu()]

    inputs = [th.tensor(each, dtype=th.float32) for each in (left, right, bias)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(products, "_MIN_WORK_TO_SKIP_ZEROS", 0)
        th.testing.assert_close(run_fused(function, inputs), (function(*inputs), True), rtol=0, atol=0)


@given(st.tuples(*[st.integers(1, 20)] * 3), st.integers(1, 4))
def test_the_last_layer_for_the_chosen_action(sizes, n_actions):
    count, width, size = sizes
    th.manual_seed(count)
    actions = th.randint(n_actions, (count,))
    inputs = [
        th.randn(800),
        th.randn(count, width).relu(),
        th.randn(size * n_actions, width),
        th.randn(size * n_actions),
    ]
    plain = with_gradients(lambda *layer: F.linear(*layer).view(count, size, -1)[range(count), :, actions])
    ours = with_gradients(lambda *layer: operators.chosen_outputs(*layer, actions, n_actions))
    th.testing.assert_close(run_fused(ours, inputs)[0], plain(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("index", [-1, 3])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x.gather(1, i[:, None]),
        lambda x, i: F.one_hot(i, 3),
        lambda x, i: operators.chosen_outputs(x, th.ones(6, 3), th.ones(6), i, 3),
    ],
)
def test_an_index_out_of_range_is_an_error(function, index):
    with pytest.raises(IndexError, match="outside its range"):
        run_fused(lambda *inputs: [function(*inputs)], [th.ones(2, 3), th.tensor([0, index])])


@given(st.integers(1, 40), st.integers(2, 40), st.booleans(), st.integers(0, 99))
def test_a_seed_draws_the_categories_that_torch_draws(n_rows, n_columns, replacement, seed):
    chances = th.rand(n_rows, n_columns, generator=th.Generator().manual_seed(seed))
    chances[:, seed % n_columns] = 0

    def draw(chances):
        return [th.multinomial(chances, 1, replacement), th.rand(1)]

    th.manual_seed(seed)
    expected = [draw(chances) for _ in range(3)][-1]  # One recording and two runs.
    th.manual_seed(seed)
    assert all(map(th.equal, run_fused(draw, [chances], [th.ones_like(chances)])[0], expected))


@pytest.mark.parametrize("chances", [[0.0, 0.0], [1, -0.5], [1, math.nan], [1, math.inf]])
def test_drawing_from_what_is_no_distribution_is_an_error(chances):
    with pytest.raises(RuntimeError, match="probabilit"):
        run_fused(lambda each: [th.multinomial(each, 1)], [th.tensor([[0.5, 0.5], chances])], [th.ones(2, 2)])


def test_results_that_are_equal_or_constant_can_each_be_written_to():
    outputs, _ = run_fused(lambda x: [x + 1, x + 1, th.ones(2), x], [th.ones(2)])
    for output in outputs:
        output *= 2
    assert [output[0] for output in outputs] == [4, 4, 2, 2]


def test_a_product_whose_scratch_memory_goes_back_to_the_system_when_freed(monkeypatch):
    monkeypatch.setattr(products, "torch_wins_large_work", lambda: False)
    inputs = [th.ones(600_000, 5), th.ones(600_000, 5)]
    th.testing.assert_close(run_fused(lambda a, b: [a.T @ b], inputs), ([th.full((5, 5), 6e5)], True))


def test_a_long_sum_for_a_weights_gradient_is_exact():
    left, right = th.randint(-3, 4, (2, 1100, 20)).float()
    assert th.equal(run_fused(lambda a, b: [a.T @ b], [left, right])[0][0], left.T @ right)
