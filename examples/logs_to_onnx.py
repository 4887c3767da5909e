"""From a plant's CSV log to a policy that runs without torch. The plant is simulated, to write the log and to score.

It writes plant.csv and heater.onnx, and needs onnxruntime and the extras `offline` and `onnx`.
"""

import numpy as np
import onnxruntime
import pandas as pd
from gymnasium.spaces import Box

from sb3_ext import TD3
from sb3_ext.offline import estimate_return, read_table

rng = np.random.default_rng(0)


def run_batches(controller, n_batches):
    """A vat is heated with up to 100 kW. Straying from the setpoint spoils the product, and power costs money."""
    temperature, setpoint, rows = rng.uniform(20, 60, n_batches), rng.uniform(50, 80, n_batches), []
    for minute in range(40):
        power = np.clip(controller(np.stack([temperature, setpoint], axis=1).astype(np.float32)), 0, 100)
        after = temperature + 0.15 * power - 0.1 * (temperature - 20) + rng.normal(0, 0.3, n_batches)
        reward = -2 * abs(after - setpoint) - 0.05 * power
        columns = {"batch": range(n_batches), "minute": minute, "temperature": temperature, "setpoint": setpoint}
        rows.append(pd.DataFrame({**columns, "power": power, "reward": reward}))
        temperature = after
    return pd.concat(rows)


def operator(observations):
    """Proportional control by an unsteady hand. It always ends a few degrees short."""
    return 10 + 3 * (observations[:, 1] - observations[:, 0]) + rng.normal(0, 12, len(observations))


run_batches(operator, 200).to_csv("plant.csv", index=False)

columns = {"observations": ["temperature", "setpoint"], "actions": ["power"], "reward": "reward"}
logs = read_table("plant.csv", **columns, episode="batch", time="minute")
model = TD3.auto(None, action_space=Box(0, 100, (1,)), demonstrations=logs, seed=0).learn_offline(10_000)
print(estimate_return(model, logs))
print(model.decide(pd.DataFrame({"setpoint": [60, 70], "temperature": 65})))
model.export_onnx("heater.onnx")

session = onnxruntime.InferenceSession("heater.onnx")
controllers = {
    "operator": operator,
    "heater.onnx": lambda seen: session.run(["action"], {"observation": seen})[0][:, 0],
}
for name, controller in controllers.items():
    print(f"{name}: {run_batches(controller, 200).reward.sum() / 200:.0f} for a batch")
