"""Learn Pong from its pixels in about six minutes of one core, and save a game as `pong.gif`.

It needs the extras `atari` and `progress`: `pip install '.[atari,progress]'`.
"""

import gymnasium as gym
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation
from PIL import Image

from sb3_ext import DQN

GAME = "ale_py:ALE/Pong-v5"
STEPS_IN_GIF = 600

# ALE's vector environment gives a stack of four grey frames of 84x84 pixels.
envs = gym.make_vec(GAME, 8, repeat_action_probability=0.0)
model = DQN.auto(envs, seed=0).learn(250_000, progress_bar=True)
model.save("pong")

# A single environment can show its screen in colour. These wrappers give it the same observations.
env = gym.make(GAME, frameskip=1, repeat_action_probability=0.0, render_mode="rgb_array")
env = FrameStackObservation(AtariPreprocessing(env), 4)
observation, _ = env.reset(seed=0)
screens = []
score = 0.0
is_over = False
while not is_over:
    action, _ = model.predict(observation, deterministic=True)
    observation, reward, terminated, truncated, _ = env.step(action)
    score += reward
    is_over = terminated or truncated
    if len(screens) < STEPS_IN_GIF:
        screens.append(Image.fromarray(env.render()))

screens[0].save("pong.gif", save_all=True, append_images=screens[1:], duration=40, loop=0)
print(f"The game ended with a score of {score:.0f}, where 21 is the best. Its start is in pong.gif.")
