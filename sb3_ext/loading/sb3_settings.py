"""Converting the settings in a file of SB3's, of any version, to the form that this package's algorithms take.

Settings have been renamed and defaults have changed between SB3's versions, and some settings are pickled code. What
the entries do not give is worked out from the weights, the optimiser's state and the counters.
"""

import re
from typing import Any, TypeAlias

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.policies.actor_critic import is_maskable
from sb3_ext.replay.any_buffer import PLAIN_BUFFERS
from sb3_ext.saving.archive import FileError
from sb3_ext.saving.model_files import ModelFile
from sb3_ext.schedules import Schedule
from sb3_ext.utils.checks import Keywords
from sb3_ext.utils.type_aliases import State

Weights: TypeAlias = dict[str, th.Tensor]

# The module that defines the policies of each of SB3's and sb3-contrib's algorithms.
_POLICY_MODULES = {
    "DQN": "stable_baselines3.dqn.policies",
    "QRDQN": "sb3_contrib.qrdqn.policies",
    "DDPG": "stable_baselines3.td3.policies",
    "TD3": "stable_baselines3.td3.policies",
    "SAC": "stable_baselines3.sac.policies",
    "TQC": "sb3_contrib.tqc.policies",
    "A2C": "stable_baselines3.common.policies",
    "PPO": "stable_baselines3.common.policies",
    "MaskablePPO": "sb3_contrib.common.maskable.policies",
}
ON_POLICY = ("A2C", "PPO", "MaskablePPO")
_WITH_CRITICS = ("DDPG", "TD3", "SAC", "TQC")
# A last learning rate below this is not reused: a decaying schedule ends near 0, or even below it.
_SMALLEST_USEFUL_RATE = 1e-6


def has_sb3_policy(file: ModelFile) -> bool:
    """Whether the file's policy class is one of SB3's or sb3-contrib's own, and not the user's."""
    return file.entries["policy_class"].get("__module__") == _POLICY_MODULES[file.algorithm]


def convert(
    attributes: State, weights: Weights, file: ModelFile, defaults: BaseAlgorithm, given: Keywords, lost: list[str]
) -> None:
    """Complete and convert, in place, the attributes and the policy's weights that were read from a file.

    :param defaults: A blank model of the class to build.
    :param given: The values that the caller passed in place of the file's.
    :param lost: Gets a description of each setting that had to be guessed.
    """
    _convert_policy(attributes.setdefault("policy_kwargs", {}), weights, file)
    if "learning_rate" not in given and not attributes.get("learning_rate"):
        attributes["learning_rate"] = _last_learning_rate(file, defaults.learning_rate)
        lost.append(f"`learning_rate` ({attributes['learning_rate']} is used)")
    if file.algorithm in ON_POLICY:
        if attributes.get("batch_size", 0) is None:  # MaskablePPO's way to say the whole rollout.
            attributes["batch_size"] = file.entries["n_steps"] * file.entries["n_envs"]
        if "policy_class" in attributes:
            attributes["use_masking"] = is_maskable(attributes["policy_class"])
        return

    _convert_rollout_length(attributes, given, lost)
    if "train_freq" not in attributes and "train_freq" not in given:
        train_freq = _estimate_train_freq(file.entries, defaults)
        attributes["train_freq"] = train_freq
        lost.append(f"`train_freq` ({train_freq} is used, which gives its ratio of updates to steps)")
    _convert_buffer_settings(attributes, file, given)


def _convert_policy(policy_kwargs: Keywords, weights: Weights, file: ModelFile) -> None:
    """Set the networks' sizes from the weights, since SB3's default sizes have changed between versions."""
    for obsolete in ("device", "sde_net_arch"):
        policy_kwargs.pop(obsolete, None)

    if file.algorithm in ON_POLICY:
        actor = _layer_widths(weights, "mlp_extractor.policy_net")
        critic = _layer_widths(weights, "mlp_extractor.value_net")
        net_arch = actor if actor == critic else {"pi": actor, "vf": critic}
        # SB3 1.7 gave the features extractor two more names.
        for name in [name for name in weights if name.startswith("features_extractor.")]:
            weights.setdefault(f"pi_{name}", weights[name])
            weights.setdefault(f"vf_{name}", weights[name])
    elif file.algorithm in _WITH_CRITICS:
        critic_names = {name.split(".")[1] for name in weights if name.startswith("critic.qf")}
        policy_kwargs["n_critics"] = len(critic_names)
        # `[:-1]` drops an output layer. SAC's actor keeps its hidden layers apart, and TD3's does not.
        actor = _layer_widths(weights, "actor.latent_pi") or _layer_widths(weights, "actor.mu")[:-1]
        critic = _layer_widths(weights, "critic.qf0")[:-1]
        net_arch = actor if actor == critic else {"pi": actor, "qf": critic}
    else:
        net_arch = _layer_widths(weights, "(q_net.q_net|quantile_net.quantile_net)")[:-1]

    if has_sb3_policy(file):  # The user's policy may not take the argument, or may read it differently.
        policy_kwargs["net_arch"] = net_arch


def _layer_widths(weights: Weights, prefix: str) -> list[int]:
    """List the output sizes of the linear layers in the ``Sequential`` whose name matches the pattern ``prefix``."""
    pattern = rf"{prefix}\.\d+\.weight"
    return [len(weight) for name, weight in weights.items() if re.fullmatch(pattern, name) and weight.ndim == 2]


def _last_learning_rate(file: ModelFile, default: Schedule) -> Schedule:
    """Return the rate that the saved optimiser last used, if it is large enough to train on with."""
    optimizer = "actor.optimizer" if file.algorithm in _WITH_CRITICS else "policy.optimizer"
    try:
        rate = float(file.state_dict(optimizer)["param_groups"][0]["lr"])
    except FileError:
        return default
    return rate if rate >= _SMALLEST_USEFUL_RATE else default


def _convert_rollout_length(attributes: State, given: Keywords, lost: list[str]) -> None:
    """Merge ``n_episodes_rollout`` into ``train_freq``. Until SB3 0.11 there were both, and an unused one was -1."""
    n_episodes = attributes.pop("n_episodes_rollout", -1)
    if "train_freq" in given or n_episodes <= 0:
        return
    n_steps = attributes.get("train_freq", -1)
    if n_steps <= 0:
        attributes["train_freq"] = (n_episodes, "episode")
    else:
        lost.append(f"`n_episodes_rollout` (rollouts have the {n_steps} steps of `train_freq`)")


def _estimate_train_freq(entries: dict[str, Any], defaults: BaseAlgorithm) -> object:
    """Estimate the steps between two rounds of updates from the file's counts of steps and of updates."""
    if entries["gradient_steps"] <= 0:  # One update for each step, whatever the frequency.
        return 1
    n_rounds = entries.get("_n_updates", 0) / entries["gradient_steps"]
    n_steps = (entries["num_timesteps"] - entries["learning_starts"]) / entries["n_envs"]
    if n_rounds == 0:
        return vars(defaults)["train_freq"]
    return max(round(n_steps / n_rounds), 1)


def _convert_buffer_settings(attributes: State, file: ModelFile, given: Keywords) -> None:
    """Replace SB3's plain buffers by the built-in one, and drop the buffer's arguments that no longer apply."""
    # SB3 ignores its own `n_steps` unless the value also went to the buffer.
    attributes["n_steps"] = (file.entries.get("replay_buffer_kwargs") or {}).get("n_steps", 1)

    buffer_kwargs = attributes.get("replay_buffer_kwargs", {})
    has_plain_buffer = attributes.get("replay_buffer_class") in (None, *PLAIN_BUFFERS)
    if has_plain_buffer and "replay_buffer_class" not in given:
        attributes["replay_buffer_class"] = None
        kept = {"handle_timeout_termination"}
    else:
        kept = buffer_kwargs.keys() - {"online_sampling", "max_episode_length"}  # HER had these until SB3 1.8.
    attributes["replay_buffer_kwargs"] = {name: value for name, value in buffer_kwargs.items() if name in kept}
