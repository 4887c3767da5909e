"""Double and dueling DQN with prioritized 3-step replay, on CartPole."""

from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext import DQN

model = DQN(
    "MlpPolicy",
    "CartPole-v1",
    learning_rate="lin_2e-3",
    batch_size=64,
    train_freq=2,
    target_update_interval=250,
    double_q=True,
    dueling="avg",
    prioritized=True,
    n_steps=3,
    seed=0,
).learn(50_000)
print("Mean return:", evaluate_policy(model, model.get_env(), n_eval_episodes=20)[0])
