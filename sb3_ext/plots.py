"""Pictures of what a model has learnt. Needs the extra ``[plot]``."""

import os
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.algorithms.continuous import ContinuousAlgorithm
from sb3_ext.algorithms.discrete import DiscreteAlgorithm
from sb3_ext.envs.actions import DISCRETE_SPACES, branch_sizes
from sb3_ext.envs.observations import as_batch, take
from sb3_ext.evaluation.episodes import episode_loop
from sb3_ext.evaluation.scoring import playing
from sb3_ext.normalization.statistics import already_normalized
from sb3_ext.policies.heads import CategoricalHead
from sb3_ext.saving.archive import atomic_writer
from sb3_ext.utils.checks import checked, integer, number
from sb3_ext.utils.type_aliases import Observations, Recalled, Starts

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

_QUANTILE_BINS = 30
_GRID_POINTS = 61
_CURVE_POINTS = 500


def learning_curve(model: BaseAlgorithm | Mapping[str, BaseAlgorithm], ax: Axes | None = None) -> Figure:
    """Draw the returns in ``model.history``, exploration included: a running mean, in a band of one deviation.

    :param model: A model, or a dict of models by name.
    :param ax: Where to draw; by default a new figure.
    """
    models = model if isinstance(model, Mapping) else {type(model).__name__: model}
    curves = [_running_mean(name, each) for name, each in models.items()]
    ax, lines = ax or plt.subplots(figsize=(6, 3.5), layout="constrained")[1], []
    for steps, means, deviations in curves:
        lines += ax.plot(steps, means, marker="o" if len(steps) == 1 else "")
        ax.fill_between(steps, means - deviations, means + deviations, color=lines[-1].get_color(), alpha=0.15, lw=0)
    ax.set(xlabel="steps", ylabel="return of a training episode")
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    for text in ax.legend(lines, list(map(str, models))).get_texts() if models is model else ():
        text.set_parse_math(False)
    return ax.figure  # type: ignore[return-value]


def _running_mean(name: str, model: BaseAlgorithm) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Over the latest twentieth of all episodes."""
    if not isinstance(history := getattr(model, "history", None), Mapping):
        raise TypeError(f"`learning_curve` needs models of sb3_ext, which have a `history`. `{name}` has none.")
    if not (n := len(history["step"])):
        raise ValueError(f"`{name}` has finished no episode in `learn`. If its episodes never end, give a time limit.")
    ends = np.unique(np.linspace(1, n, _CURVE_POINTS).round().astype(int))
    windows = [history["return"][max(end - max(n // 20, 1), 0) : end] for end in ends]
    return history["step"][ends - 1], np.array(list(map(np.mean, windows))), np.array(list(map(np.std, windows)))


def return_distribution(
    model: DiscreteAlgorithm,
    observation: Observations,
    action_names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Draw each action's return distribution, with its mean as a dashed line.

    :param model: A C51, Rainbow, QRDQN or IQN model.
    :param observation: One observation, as for ``predict``. With ``memory``, it counts as an episode's first.
    :param action_names: A label for each action.
    :param ax: Where to draw; by default a new figure.
    """
    labels = _labels(model, action_names)
    values, probabilities = _distribution(model, observation)
    ax = ax or plt.subplots(figsize=(6, 3.5), layout="constrained")[1]
    _draw_distribution(ax, values, probabilities, _bin_edges(model, values), labels)
    return ax.figure  # type: ignore[return-value]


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
    """Play one greedy episode, and save it as a GIF beside the return distributions at each step.

    :param model: A C51, Rainbow, QRDQN or IQN model. Its masks and normalisation statistics are applied.
    :param env: An environment with ``render_mode="rgb_array"``, or the id of one.
    :param path: Where to save it.
    :param action_names: A label for each action.
    :param seed: Seeds the reset.
    :param max_steps: The most steps to play.
    :param every: Draw one step in this many.
    :param fps: Frames per second.
    """
    max_steps, every = checked("max_steps", max_steps, integer(1)), checked("every", every, integer(1))
    milliseconds = 1000 / checked("fps", fps, number(0, above=True))
    if isinstance(env, str):
        with gym.make(env, render_mode="rgb_array") as made:
            episode_gif(model, made, path, action_names, seed=seed, max_steps=max_steps, every=every, fps=fps)
        return
    if env.render_mode != "rgb_array":
        raise ValueError(f"`env` must have `render_mode='rgb_array'`, not {env.render_mode!r}")
    labels = _labels(model, action_names)
    screens, values, probabilities = zip(*_frames_of_episode(model, env, seed, max_steps, every), strict=True)
    edges = _bin_edges(model, np.array(values))
    canvas = FigureCanvasAgg(Figure(figsize=(8, 3), dpi=80))
    left, right = canvas.figure.add_axes((0, 0, 0.48, 1)), canvas.figure.add_axes((0.57, 0.17, 0.41, 0.78))
    picture = left.imshow(screens[0])
    left.set_axis_off()
    tallest = max(np.max(_histograms(*pair, edges)) for pair in zip(values, probabilities, strict=True))
    frames = []
    for screen, *distribution in zip(screens, values, probabilities, strict=True):
        picture.set_data(screen)
        right.clear()
        _draw_distribution(right, distribution[0], distribution[1], edges, labels)
        right.set_ylim(0, 1.05 * tallest)
        canvas.draw()
        frames.append(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB").quantize(64))
    with atomic_writer(Path(path), ".gif") as file:
        frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=milliseconds, loop=0)


def advantage_surface(
    model: ContinuousAlgorithm, observation: Observations, entries: Sequence[int] | None = None, ax: Axes | None = None
) -> Figure:
    """Draw ``Q(s, a) - Q(s, policy(s))`` over one or two entries of the action, with the others at the policy's.

    :param model: A model for a ``Box`` of actions.
    :param observation: One observation, as for ``predict``. With ``memory``, it counts as an episode's first.
    :param entries: Which entries to vary; by default the first two, or the only one.
    :param ax: Where to draw; by default a new figure.
    """
    if not isinstance(model, ContinuousAlgorithm):
        raise TypeError(f"`advantage_surface` needs a model such as SAC, TD3, NAF or DDPG, not {type(model).__name__}")
    low, high = model.action_space.low.ravel(), model.action_space.high.ravel()
    entries = list(range(min(len(low), 2)) if entries is None else entries)
    if len(entries) not in (1, 2) or len(set(entries) & set(range(len(low)))) != len(entries):
        raise ValueError(f"`entries` must be one or two different numbers below {len(low)}, not {entries}")
    best = model.predict(observation, episode_start=True, deterministic=True)[0].ravel()
    if len(best) != len(low):
        raise ValueError("`observation` must be a single observation, not a batch")
    grids = np.meshgrid(*(np.linspace(low[entry], high[entry], _GRID_POINTS) for entry in entries))
    actions = np.tile(best, (grids[0].size, 1))
    actions[:, entries] = np.stack([grid.ravel() for grid in grids], axis=1)
    repeated = take(as_batch(observation, model.observation_space)[0], [0] * _GRID_POINTS)
    rows = [model.q_values(repeated, row, episode_start=True) for row in actions.reshape(-1, _GRID_POINTS, len(low))]
    advantages = np.reshape(rows, grids[0].shape) - model.q_values(observation, best, episode_start=True)

    ax = ax or plt.subplots(figsize=(5, 3.8), layout="constrained")[1]
    ax.set_xlabel(f"action[{entries[0]}]")
    if len(entries) == 1:
        ax.plot(grids[0], advantages)
        ax.set_ylabel("advantage")
    else:
        ax.figure.colorbar(ax.contourf(*grids, advantages, levels=20), ax=ax, label="advantage")
        ax.set_ylabel(f"action[{entries[1]}]")
    height = best[entries[1]] if len(entries) == 2 else 0
    ax.plot(best[entries[0]], height, "r*", markersize=12, label="the policy's action", clip_on=False)
    ax.legend()
    return ax.figure  # type: ignore[return-value]


def _distribution(
    model: DiscreteAlgorithm, observation: Observations, state: Recalled = None, starts: Starts = True
) -> tuple[np.ndarray, np.ndarray]:
    values, probabilities = model.return_distribution(observation, state=state, episode_start=starts)
    if values.ndim == 3 and len(values) > 1:
        raise ValueError("`observation` must be a single observation, not a batch")
    return values.reshape(values.shape[-2:]), probabilities.reshape(values.shape[-2:])


def _frames_of_episode(
    model: DiscreteAlgorithm, env: gym.Env, seed: int | None, max_steps: int, every: int
) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The screen, and the values and probabilities of the returns, at each step that is drawn."""
    frames: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
    steps = count()

    def draw_and_predict(
        observations: Observations, state: Recalled, episode_start: np.ndarray
    ) -> tuple[np.ndarray, Recalled]:
        if next(steps) % every == 0:
            values, probabilities = _distribution(model, player.normalized(observations), state, episode_start)
            frames.append((np.array(env.render()), values, probabilities))
        return player.predict(observations, state=state, episode_start=episode_start, deterministic=True)

    with playing(model, env) as player, already_normalized(model), episode_loop(player.venv, max_steps) as loop:
        loop.play(draw_and_predict, 1, seed)
    return frames


def _labels(model: DiscreteAlgorithm, names: Sequence[str] | None) -> list[str]:
    space = model.action_space
    if not isinstance(space, DISCRETE_SPACES):
        raise TypeError(f"Return distributions need a C51, Rainbow, QRDQN or IQN model, not {type(model).__name__}")
    sizes = branch_sizes(space)
    if names is not None and len(names) != sum(sizes):
        raise ValueError(f"`action_names` must have {sum(sizes)} names, not {len(names)}")
    starts = np.broadcast_to(getattr(space, "start", 0), len(sizes))
    entries = [f"action[{entry}] =" for entry in range(len(sizes))] if space.shape else ["action"]
    if names is None:
        names = [f"{entries[i]} {starts[i] + j}" for i, size in enumerate(sizes) for j in range(size)]
    return [str(name).replace("$", r"\$") for name in names]  # A name is text, never Matplotlib's mathematics.


def _bin_edges(model: DiscreteAlgorithm, values: np.ndarray) -> np.ndarray:
    """A bin for each atom, or equal bins over the quantiles' range."""
    if isinstance(model.make_head(), CategoricalHead):
        low, high, n_atoms = float(values.min()), float(values.max()), values.shape[-1]
        half = (high - low) / (n_atoms - 1) / 2
        return np.linspace(low - half, high + half, n_atoms + 1)
    return np.histogram_bin_edges(values.astype(float), _QUANTILE_BINS)


def _histograms(values: np.ndarray, probabilities: np.ndarray, edges: np.ndarray) -> list[np.ndarray]:
    return [np.histogram(row, edges, weights=mass)[0] for row, mass in zip(values, probabilities, strict=True)]


def _draw_distribution(
    ax: Axes, values: np.ndarray, probabilities: np.ndarray, edges: np.ndarray, labels: list[str]
) -> None:
    means, bars = (values * probabilities).sum(axis=1), []
    for index, heights in enumerate(_histograms(values, probabilities, edges)):
        bars.append(ax.stairs(heights, edges, fill=True, alpha=0.5, color=f"C{index}"))
        ax.axvline(means[index], color=f"C{index}", linestyle="--", linewidth=1)
    ax.set(xlabel="discounted return", ylabel="probability", xlim=(edges[0], edges[-1]))
    ax.legend(bars, [f"{label}: {mean:.3g}" for label, mean in zip(labels, means, strict=True)], loc="upper left")
