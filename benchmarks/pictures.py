"""Draws the animation in the README.

python -m benchmarks.pictures
"""

from benchmarks.runs import IMAGES
from sb3_ext import C51, plots

if __name__ == "__main__":
    # Stopped early: a model that sometimes fails has distributions that move.
    model = C51("MlpPolicy", "CartPole-v1", v_min=0, v_max=100, seed=0).learn(12_000)
    plots.episode_gif(model, "CartPole-v1", IMAGES / "cartpole.gif", ["left", "right"], seed=0, every=4, fps=12)
