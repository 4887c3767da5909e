"""Double and dueling DQN with prioritized 3-step replay, on CartPole."""

from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext import DQN

model = DQN(
    "MlpPolicy",
    "CartPole-v1",
    learning_rate="lin_2e-3",
    batch_size=128,
    target_update_interval=100,
    huber_delta=None,
    layer_norm=True,
    double_q=True,
    dueling="avg",
    prioritized=True,
    n_steps=3,
    seed=0,
).learn(50_000)
print("Mean return:", evaluate_policy(model, model.get_env(), n_eval_episodes=20)[0])
