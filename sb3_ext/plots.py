"""Plots of what a model has learnt, drawn with Matplotlib. They need the extra ``[plot]``."""

import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.algorithms.continuous import ContinuousAlgorithm
from sb3_ext.algorithms.discrete import DiscreteAlgorithm
from sb3_ext.envs.action_structure import DISCRETE_SPACES
from sb3_ext.envs.actions import branch_sizes
from sb3_ext.envs.observations import as_batch, select_rows
from sb3_ext.evaluation.episodes import episode_loop
from sb3_ext.evaluation.scoring import playing
from sb3_ext.normalization.statistics import already_normalized
from sb3_ext.policies.heads import CategoricalHead
from sb3_ext.saving.archive import atomic_writer
from sb3_ext.utils.checks import checked, integer, number
from sb3_ext.utils.type_aliases import MemoryState, Observations, Starts

try:
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter
    from PIL import Image
except ImportError as error:
    raise ImportError("sb3_ext.plots needs the extra [plot]: `pip install '.[plot]'` in a checkout") from error

__all__ = ["advantage_surface", "episode_gif", "learning_curve", "return_distribution"]

# These were chosen by eye.
# The most points on a learning curve.
_CURVE_POINTS = 500
# A learning curve's running mean covers one in this many of all the episodes.
_WINDOWS_PER_CURVE = 20
# The bins of a histogram of quantiles.
_QUANTILE_BINS = 30
# The points along each axis of an advantage surface. An odd number puts one at the centre.
_GRID_POINTS = 61
# The colours in a frame of a GIF. Fewer make a smaller file.
_GIF_COLOURS = 64

_NOT_A_BATCH = "`observation` must be a single observation, not a batch"


def _new_axes(width: float, height: float) -> Axes:
    """Make a figure of this size in inches, and return its only axes."""
    _, ax = plt.subplots(figsize=(width, height), layout="constrained")
    return ax


# ---- Learning curves


def learning_curve(model: BaseAlgorithm | Mapping[str, BaseAlgorithm], ax: Axes | None = None) -> Figure:
    """Plot the returns of the training episodes in ``model.history`` against the steps.

    The line is a running mean over 5% of the episodes, and the band is one standard deviation to each side. These
    episodes include exploration, so ``evaluate`` often gives more.

    :param model: A model of this package, or a dict of such models by the names to show in the legend.
    :param ax: The axes to draw on. By default a new figure is made.
    :return: The figure.
    """
    models = model if isinstance(model, Mapping) else {type(model).__name__: model}
    curves = [_running_statistics(name, named_model) for name, named_model in models.items()]
    ax = ax or _new_axes(6, 3.5)
    lines = []
    for steps, means, deviations in curves:
        marker = "o" if len(steps) == 1 else ""  # A line through a single point would not show.
        (line,) = ax.plot(steps, means, marker=marker)
        ax.fill_between(steps, means - deviations, means + deviations, color=line.get_color(), alpha=0.15, lw=0)
        lines.append(line)
    ax.set(xlabel="steps", ylabel="return of a training episode")
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    if isinstance(model, Mapping):
        legend = ax.legend(lines, [str(name) for name in models])
        for text in legend.get_texts():
            text.set_parse_math(False)  # A "$" in a name must not start a formula.
    return cast(Figure, ax.figure)


def _running_statistics(name: str, model: BaseAlgorithm) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the steps of a curve's points, and the mean and standard deviation of the returns just before each."""
    history = getattr(model, "history", None)
    if not isinstance(history, Mapping):
        raise TypeError(f"`learning_curve` needs models of sb3_ext, which have a `history`. `{name}` has none.")
    n_episodes = len(history["step"])
    if n_episodes == 0:
        raise ValueError(f"`{name}` has finished no episode in `learn`. If its episodes never end, give a time limit.")
    window_size = max(n_episodes // _WINDOWS_PER_CURVE, 1)
    window_ends = np.unique(np.linspace(1, n_episodes, _CURVE_POINTS).round().astype(int))
    windows = [history["return"][max(end - window_size, 0) : end] for end in window_ends]
    means = np.array([np.mean(window) for window in windows])
    deviations = np.array([np.std(window) for window in windows])
    return history["step"][window_ends - 1], means, deviations


# ---- Return distributions


class _Distributions(NamedTuple):
    """The return distribution of each action in one state. Both arrays are ``(n_actions, n_atoms_or_quantiles)``."""

    values: np.ndarray
    probabilities: np.ndarray

    def histograms(self, edges: np.ndarray) -> list[np.ndarray]:
        """Return each action's probability in each bin."""
        return [
            np.histogram(values, edges, weights=probabilities)[0]
            for values, probabilities in zip(self.values, self.probabilities, strict=True)
        ]


class _Frame(NamedTuple):
    """What one frame of a GIF shows."""

    screen: np.ndarray
    distributions: _Distributions


def return_distribution(
    model: DiscreteAlgorithm,
    observation: Observations,
    action_names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Plot the distribution of the return for each action in one state, with a dashed line at its mean.

    :param model: A C51, Rainbow, QRDQN or IQN model.
    :param observation: One observation, as for ``predict``. A model with ``memory`` takes it as an episode's first.
    :param action_names: A name for each action, to show in the legend.
    :param ax: The axes to draw on. By default a new figure is made.
    :return: The figure.
    """
    labels = _action_labels(model, action_names)
    distributions = _predict_distributions(model, observation)
    ax = ax or _new_axes(6, 3.5)
    _draw_distributions(ax, distributions, _bin_edges(model, distributions.values), labels)
    return cast(Figure, ax.figure)


def episode_gif(
    model: DiscreteAlgorithm,
    env: gym.Env | str,
    path: str | os.PathLike,
    action_names: Sequence[str] | None = None,
    *,
    seed: int | None = None,
    max_steps: int = 500,
    every: int = 1,
    fps: float = 20,
) -> None:
    """Play one greedy episode, and save a GIF that shows the environment beside each action's return distribution.

    :param model: A C51, Rainbow, QRDQN or IQN model. Its masks and normalisation statistics are applied.
    :param env: An environment with ``render_mode="rgb_array"``, or the id of an environment.
    :param path: The file to write.
    :param action_names: A name for each action, to show in the legend.
    :param seed: The seed of the reset.
    :param max_steps: The most steps to play.
    :param every: Draw a frame once in this many steps.
    :param fps: The frames per second of the GIF.
    """
    max_steps = checked("max_steps", max_steps, integer(1))
    every = checked("every", every, integer(1))
    milliseconds_per_frame = 1000 / checked("fps", fps, number(0, above=True))
    if isinstance(env, str):
        with gym.make(env, render_mode="rgb_array") as made:
            episode_gif(model, made, path, action_names, seed=seed, max_steps=max_steps, every=every, fps=fps)
        return
    if env.render_mode != "rgb_array":
        raise ValueError(f"`env` must have `render_mode='rgb_array'`, not {env.render_mode!r}")

    labels = _action_labels(model, action_names)
    frames = _play_episode(model, env, seed, max_steps, every)
    edges = _bin_edges(model, np.array([frame.distributions.values for frame in frames]))
    images = _draw_frames(frames, edges, labels)
    with atomic_writer(Path(path), ".gif") as file:
        images[0].save(file, "GIF", save_all=True, append_images=images[1:], duration=milliseconds_per_frame, loop=0)


def _play_episode(model: DiscreteAlgorithm, env: gym.Env, seed: int | None, max_steps: int, every: int) -> list[_Frame]:
    """Play one greedy episode, and collect a frame once in ``every`` steps."""
    frames: list[_Frame] = []
    step_numbers = itertools.count()

    def collect_and_predict(
        observations: Observations, state: MemoryState, episode_start: np.ndarray
    ) -> tuple[np.ndarray, MemoryState]:
        if next(step_numbers) % every == 0:
            distributions = _predict_distributions(model, player.normalized(observations), state, episode_start)
            frames.append(_Frame(np.array(env.render()), distributions))
        return player.predict(observations, state=state, episode_start=episode_start, deterministic=True)

    with playing(model, env) as player, already_normalized(model), episode_loop(player.venv, max_steps) as loop:
        loop.play(collect_and_predict, 1, seed)
    return frames


def _draw_frames(frames: list[_Frame], edges: np.ndarray, labels: list[str]) -> list[Image.Image]:
    """Draw each frame with the screen on the left, and the distributions on the right on axes that stay fixed."""
    canvas = FigureCanvasAgg(Figure(figsize=(8, 3), dpi=80))
    # Each is placed by (left, bottom, width, height), as shares of the figure.
    screen_ax = canvas.figure.add_axes((0, 0, 0.48, 1))
    plot_ax = canvas.figure.add_axes((0.57, 0.17, 0.41, 0.78))
    screen_image = screen_ax.imshow(frames[0].screen)
    screen_ax.set_axis_off()
    tallest_bar = max(np.max(frame.distributions.histograms(edges)) for frame in frames)

    images = []
    for frame in frames:
        screen_image.set_data(frame.screen)
        plot_ax.clear()
        _draw_distributions(plot_ax, frame.distributions, edges, labels)
        plot_ax.set_ylim(0, 1.05 * tallest_bar)
        canvas.draw()
        image = Image.fromarray(np.asarray(canvas.buffer_rgba()))
        images.append(image.convert("RGB").quantize(_GIF_COLOURS))
    return images


def _predict_distributions(
    model: DiscreteAlgorithm, observation: Observations, state: MemoryState = None, episode_start: Starts = True
) -> _Distributions:
    """Get the return distributions for one observation, which may come as a batch of one."""
    values, probabilities = model.return_distribution(observation, state=state, episode_start=episode_start)
    if values.ndim == 3 and len(values) > 1:
        raise ValueError(_NOT_A_BATCH)
    shape = values.shape[-2:]
    return _Distributions(values.reshape(shape), probabilities.reshape(shape))


def _action_labels(model: DiscreteAlgorithm, names: Sequence[str] | None) -> list[str]:
    """Return the legend's label for each action, or for each choice in each entry of a multi-discrete action."""
    space = model.policy.action_space  # Without any structure.
    if not isinstance(space, DISCRETE_SPACES):
        raise TypeError(f"Return distributions need a C51, Rainbow, QRDQN or IQN model, not {type(model).__name__}")
    sizes = branch_sizes(space)
    if names is None:
        names = []
        starts = np.broadcast_to(getattr(space, "start", 0), len(sizes))
        for entry, (start, size) in enumerate(zip(starts, sizes, strict=True)):
            prefix = f"action[{entry}] =" if space.shape else "action"
            names += [f"{prefix} {start + offset}" for offset in range(size)]
    elif len(names) != sum(sizes):
        raise ValueError(f"`action_names` must have {sum(sizes)} names, not {len(names)}")
    return [str(name).replace("$", r"\$") for name in names]  # A "$" in a name must not start a formula.


def _bin_edges(model: DiscreteAlgorithm, values: np.ndarray) -> np.ndarray:
    """Return the edges of a bin around each atom, or for quantiles those of equal bins over their range."""
    if not isinstance(model.make_head(), CategoricalHead):
        return np.histogram_bin_edges(values.astype(float), _QUANTILE_BINS)
    low = float(values.min())
    high = float(values.max())
    n_atoms = values.shape[-1]
    half_spacing = (high - low) / (n_atoms - 1) / 2
    return np.linspace(low - half_spacing, high + half_spacing, n_atoms + 1)


def _draw_distributions(ax: Axes, distributions: _Distributions, edges: np.ndarray, labels: list[str]) -> None:
    """Draw a histogram for each action, with its mean as a dashed line and in the legend."""
    means = (distributions.values * distributions.probabilities).sum(axis=1)
    bars = []
    for action, heights in enumerate(distributions.histograms(edges)):
        colour = f"C{action}"
        bars.append(ax.stairs(heights, edges, fill=True, alpha=0.5, color=colour))
        ax.axvline(means[action], color=colour, linestyle="--", linewidth=1)
    ax.set(xlabel="discounted return", ylabel="probability", xlim=(edges[0], edges[-1]))
    ax.legend(bars, [f"{label}: {mean:.3g}" for label, mean in zip(labels, means, strict=True)], loc="upper left")


# ---- Advantages of continuous actions


def advantage_surface(
    model: ContinuousAlgorithm, observation: Observations, entries: Sequence[int] | None = None, ax: Axes | None = None
) -> Figure:
    """Plot the advantage ``Q(s, a) - Q(s, policy(s))`` in one state, over one or two entries of the action.

    One entry gives a curve, and two give a contour plot. The other entries keep the policy's values. A star marks
    the policy's action.

    :param model: A model for a ``Box`` of actions, such as SAC, TD3, NAF or DDPG.
    :param observation: One observation, as for ``predict``. A model with ``memory`` takes it as an episode's first.
    :param entries: The indices of the entries to vary. By default the first two, or the only one.
    :param ax: The axes to draw on. By default a new figure is made.
    :return: The figure.
    """
    if not isinstance(model, ContinuousAlgorithm):
        raise TypeError(f"`advantage_surface` needs a model such as SAC, TD3, NAF or DDPG, not {type(model).__name__}")
    if not isinstance(model.action_space, spaces.Box):
        raise TypeError(f"`advantage_surface` needs a Box of actions, not {model.action_space}")
    action_size = model.action_space.low.size
    entries = _checked_entries(entries, action_size)
    policy_action = model.predict(observation, episode_start=True, deterministic=True)[0].ravel()
    if len(policy_action) != action_size:
        raise ValueError(_NOT_A_BATCH)
    grids, advantages = _advantages_on_grid(model, observation, policy_action, entries)

    ax = ax or _new_axes(5, 3.8)
    ax.set_xlabel(f"action[{entries[0]}]")
    if len(entries) == 1:
        ax.plot(grids[0], advantages)
        ax.set_ylabel("advantage")
        star_height = 0  # The advantage of the policy's own action.
    else:
        contours = ax.contourf(*grids, advantages, levels=20)
        ax.figure.colorbar(contours, ax=ax, label="advantage")
        ax.set_ylabel(f"action[{entries[1]}]")
        star_height = policy_action[entries[1]]
    ax.plot(policy_action[entries[0]], star_height, "r*", markersize=12, label="the policy's action", clip_on=False)
    ax.legend()
    return cast(Figure, ax.figure)


def _checked_entries(entries: Sequence[int] | None, action_size: int) -> list[int]:
    if entries is None:
        return list(range(min(action_size, 2)))
    entries = list(entries)
    distinct_valid = set(entries) & set(range(action_size))
    if len(entries) not in (1, 2) or len(distinct_valid) != len(entries):
        raise ValueError(f"`entries` must be one or two different numbers below {action_size}, not {entries}")
    return entries


def _advantages_on_grid(
    model: ContinuousAlgorithm, observation: Observations, policy_action: np.ndarray, entries: list[int]
) -> tuple[Sequence[np.ndarray], np.ndarray]:
    """Vary these entries of the action over their bounds. Return their ``meshgrid``, and the advantages on it."""
    low = model.policy.action_space.low.ravel()
    high = model.policy.action_space.high.ravel()
    grids = np.meshgrid(*(np.linspace(low[entry], high[entry], _GRID_POINTS) for entry in entries))
    actions = np.tile(policy_action, (grids[0].size, 1))
    actions[:, entries] = np.stack([grid.ravel() for grid in grids], axis=1)

    # One line of the grid at a time, so that an image is not repeated thousands of times.
    batch_of_one = as_batch(observation, model.observation_space)[0]
    repeated = select_rows(batch_of_one, [0] * _GRID_POINTS)
    lines = actions.reshape(-1, _GRID_POINTS, len(policy_action))
    q_values = [model.q_values(repeated, line, episode_start=True) for line in lines]
    policy_value = model.q_values(observation, policy_action, episode_start=True)
    return grids, np.reshape(q_values, grids[0].shape) - policy_value
