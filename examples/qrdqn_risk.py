"""QR-DQN learns the spread of returns, so one saved model can act boldly or cautiously."""

import gymnasium as gym

from sb3_ext import QRDQN, load


class Bet(gym.Env):
    """Action 0 pays 1. Action 1 pays 4, but one time in four it costs 4: it is worth 2 on average."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, 1.0 if action == 0 else -4.0 if self.np_random.random() < 0.25 else 4.0, True, False, {}


model = QRDQN("MlpPolicy", Bet(), learning_rate="lin_5e-3", n_quantiles=8, kappa=0, exploration_final_eps=0.5, seed=0)
model.learn(10_000).save("bet")
print("Quantiles of each action:\n", model.return_distribution(0)[0].round(1))
for share in (1.0, 0.25):
    print(f"Judging by the worst {share:.0%}: action", load("bet", cvar_alpha=share).predict(0, deterministic=True)[0])
