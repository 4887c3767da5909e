"""Copying a file's tensors into a model that is set up: its weights, its optimisers' state, and its variables.

*Variables* is SB3's word for the tensors that stand outside any network, such as SAC's temperature.
"""

import warnings
from typing import Any

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import recursive_getattr

from sb3_ext.envs.action_structure import STRUCTURED_SPACES, check_same_order
from sb3_ext.saving.archive import FileError, Source
from sb3_ext.saving.codec import Decoder
from sb3_ext.saving.model_files import VARIABLES, ModelFile, named_as_in, plain
from sb3_ext.utils.checks import Keywords
from sb3_ext.utils.type_aliases import State

# A saved state that lacks one of these options, where the optimiser has it, comes from another kind of optimiser.
_OPTIMIZER_OPTIONS = {"lr", "eps", "betas", "alpha", "momentum"}
# What Adam and RMSprop keep for each weight.
_MOMENTS = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "square_avg"}


def optimizer_class(policy_kwargs: object, default: type = th.optim.Adam) -> type:
    """Return the optimiser class that ``policy_kwargs`` asks for, or ``default``."""
    if isinstance(policy_kwargs, dict):
        return policy_kwargs.get("optimizer_class", default)
    return default


def restore(
    model: BaseAlgorithm,
    file: ModelFile,
    policy_weights: dict[str, th.Tensor],
    saved_optimizer: type,
    given: Keywords,
    lost: list[str],
) -> None:
    """Load all of a file's tensors into a model that has just been built from that file.

    :param policy_weights: The policy's saved state dict.
    :param saved_optimizer: The optimiser class that the file was trained with. Another class starts afresh.
    :param given: The values that the caller passed in place of the file's.
    :param lost: Gets a description of each state in a file of SB3's that could not be used.
    """
    try:
        model.policy.load_state_dict(named_as_in(model.policy, policy_weights))
    except Exception as error:
        raise FileError(
            f"The weights in {file.name} do not fit its settings, spaces or overrides: {error!s:.600}"
        ) from None

    state_dict_names, _ = model._get_torch_save_params()
    has_other_optimizer = optimizer_class(model.policy_kwargs, saved_optimizer) is not saved_optimizer
    for name in state_dict_names:
        if name == "policy" or ("optimizer" in name and has_other_optimizer):
            continue
        if name == "ent_coef_optimizer" and "ent_coef" in given and name not in file.state_dict_names():
            continue  # The caller has turned a fixed temperature into a learnt one.
        try:
            _load_state_dict(model, file, name)
        except FileError:
            if not file.is_from_sb3:
                raise
            lost.append(f"the state of `{name}` (it starts afresh)")

    _load_variables(model, file)
    if model.use_sde:
        with file.reading("use_sde"):
            model.policy.reset_noise()  # type: ignore[operator]

    # Loading an optimiser's state also put back its saved options, over those that the caller gave.
    given_options = (given.get("policy_kwargs") or {}).get("optimizer_kwargs") or {}
    for name in state_dict_names:
        for group in getattr(recursive_getattr(model, name), "param_groups", []):
            group.update(given_options)


def prepare_parameters(model: BaseAlgorithm, source: Source | dict[str, Any]) -> dict[str, Any]:
    """Return the state dicts in ``source`` by name, in the form in which SB3's ``set_parameters`` can load them.

    :param source: The result of ``get_parameters()``, or a saved model. The variables of a saved model are copied
        into ``model`` here, because SB3's method leaves them out.
    """
    if isinstance(source, dict):
        parameters = dict(source)
    else:
        with ModelFile(source) as file:
            if isinstance(model.action_space, STRUCTURED_SPACES) and "action_space" not in file.pickled_entries:
                with file.reading("action_space"):
                    saved_space = Decoder(file.array).decode(file.entries.get("action_space"), "action_space")
                check_same_order(model.action_space, saved_space, file.name)
            _warn_if_munchausen_differs(model, file)
            parameters = {name: file.state_dict(name) for name in file.state_dict_names()}
            _load_variables(model, file)

    for name, state in parameters.items():
        if "optim" in name:
            parameters[name] = plain(state, copy=True)  # Or two models would step the same moment tensors.
    if "policy" in parameters:
        parameters["policy"] = named_as_in(model.policy, parameters["policy"])
    return parameters


def _warn_if_munchausen_differs(model: BaseAlgorithm, file: ModelFile) -> None:
    """Warn if only one of the model and the file has Munchausen's bonus, which ``q_values`` subtracts."""
    in_file = file.entries.get("munchausen") is True
    if in_file != getattr(model, "munchausen", False):
        warnings.warn(
            f"{file.name} was trained with `munchausen={in_file}`, unlike this model. The actions are the same, but "
            "the gaps in the model's `q_values` are wrong until it trains further. "
            f"Build it with `munchausen={in_file}`.",
            stacklevel=4,
        )


def _load_variables(model: BaseAlgorithm, file: ModelFile) -> None:
    _, names = model._get_torch_save_params()
    if not names:
        return
    for name, saved in file.state_dict(VARIABLES).items():
        if name not in names or saved is None:
            continue
        with file.reading(f"{VARIABLES}.pth"):
            variable = recursive_getattr(model, name)
            if variable.requires_grad:
                # In place, so that the size cannot change: a compiled optimiser step does not check it.
                variable.data = variable.data.copy_(saved.data)
            else:
                variable.data = saved.data.to(model.device)


def _load_state_dict(model: BaseAlgorithm, file: ModelFile, name: str) -> None:
    """Load the module or optimiser at the dotted path ``name`` in the model."""
    with file.reading(f"{name}.pth"):
        holder = recursive_getattr(model, name)
        state = file.state_dict(name)
        if isinstance(holder, th.optim.Optimizer):
            parameters = [parameter for group in holder.param_groups for parameter in group["params"]]
            _drop_target_network(state, len(parameters), warns=not file.is_from_sb3)
            _check_optimizer_state(holder, state, parameters)
        holder.load_state_dict(state)


def _drop_target_network(state: State, n_parameters: int, warns: bool) -> None:
    """Cut an optimiser's state down to the online network. Older versions of SB3's DQN listed the target's too."""
    group = state["param_groups"][0]
    if len(group["params"]) != 2 * n_parameters:
        return
    if warns:
        warnings.warn("The saved optimiser also held the target network, which is left out.", stacklevel=6)
    group["params"] = group["params"][:n_parameters]


def _check_optimizer_state(optimizer: th.optim.Optimizer, state: State, parameters: list[th.Tensor]) -> None:
    """Raise unless a saved state fits the optimiser, and make its moments contiguous.

    Torch does not check this, and the compiled optimiser steps rely on the moments' sizes and layouts.
    """
    missing = (_OPTIMIZER_OPTIONS & optimizer.defaults.keys()) - state["param_groups"][0].keys()
    if missing:
        raise ValueError(f"it is the state of another optimiser, without {sorted(missing)}")

    keys = [key for group in state["param_groups"] for key in group["params"]]
    for key, parameter in zip(keys, parameters, strict=True):
        moments = state["state"].get(key, {})
        for name in moments.keys() & _MOMENTS:
            if moments[name].shape != parameter.shape:
                raise ValueError("its moments do not have the shapes of the weights")
            moments[name] = moments[name].contiguous()
