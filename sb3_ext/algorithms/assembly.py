"""Putting an off-policy model together from its settings: its trainer, its policy and its replay buffer."""

from collections.abc import Collection
from typing import Any, ClassVar

import numpy as np
from gymnasium import Space
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, TrainFrequencyUnit
from stable_baselines3.common.utils import get_parameters_by_name
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from stable_baselines3.her import HerReplayBuffer

from sb3_ext.algorithms.base import Algorithm
from sb3_ext.envs.actions import BoxActions, actions_for
from sb3_ext.envs.gymnasium_vector import FromVectorEnv
from sb3_ext.envs.observations import all_finite, as_batch, count, take
from sb3_ext.envs.space_checks import UnsupportedSpaceError
from sb3_ext.exploration.explorer import Explorer
from sb3_ext.loading.experts import make_expert
from sb3_ext.normalization.gymnasium_wrappers import GymnasiumWrappers
from sb3_ext.policies.base import HasOptions, Policy
from sb3_ext.policies.heads import Head
from sb3_ext.policies.scale import V_MAX, V_MIN, Scale
from sb3_ext.registry import check_names, setting_names
from sb3_ext.replay import any_buffer, building
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.rules.base import Rule, Trained
from sb3_ext.saving import buffer_files
from sb3_ext.saving.archive import Source
from sb3_ext.schedules import Schedule
from sb3_ext.settings import cleaned, declared_in
from sb3_ext.training import offline
from sb3_ext.training.off_policy import Trainer
from sb3_ext.training.views import views
from sb3_ext.utils.checks import Keywords, keywords
from sb3_ext.utils.type_aliases import Observations, Recalled, Starts, Tensors

_SB3_ARGUMENTS = {
    *("learning_rate", "buffer_size", "learning_starts", "batch_size", "tau", "gamma", "train_freq"),
    *("gradient_steps", "action_noise", "replay_buffer_class", "replay_buffer_kwargs", "optimize_memory_usage"),
    *("n_steps", "policy_kwargs", "stats_window_size", "tensorboard_log", "verbose", "device", "seed"),
}
_HEAD_SETTINGS = {"huber_delta", "kappa", "cvar_alpha"}
_SCALED_SUPPORT = "`auto_scale=True` chooses the support itself: leave out `v_min` and `v_max`"


@views(replay_buffer="buffer", _is_space_inferred="is_space_inferred")
class OffPolicyAssembly(Algorithm, OffPolicyAlgorithm):
    """An algorithm says what it is made of in the class attributes below."""

    rule_class: ClassVar[type[Rule]]
    """The update: a subclass of ``sb3_ext.rules.Rule``."""
    _trainer_class: ClassVar[type[Trainer]]
    _action_space_classes: ClassVar[tuple[type, ...]]
    _advice_for_other_spaces: ClassVar[str]
    _default_noise_std: ClassVar[Schedule | None] = None  # Action noise for when no other exploration is set.
    # SB3's policy classes, and the names of ours that stand in for them.
    _stock_policies: ClassVar[dict[type, str]] = {}

    _trainer: Trainer
    policy: Any
    replay_buffer: Any
    auto_scale: bool | None
    layer_norm: bool | None
    memory: int
    # What the classes without these settings read as.
    exploration_rate, noisy, use_masking, max_grad_norm = 0.0, False, False, None

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        _init_setup_model: bool = True,
        *,
        observation_space: Space | None = None,
        action_space: Space | None = None,
        **options: Any,
    ):
        check_names(type(self), options)
        if has_no_env := env is None and _init_setup_model:
            env, self._trainer.is_space_inferred = offline.absent_env(
                options.get("demonstrations"), observation_space, action_space
            )
            if options.get("memory") and observation_space is None and hasattr(options["demonstrations"], "sample"):
                raise ValueError("With `memory`, give `observation_space=`: a replay buffer's may include traces")
        elif observation_space is not None or action_space is not None:
            raise ValueError("`observation_space` and `action_space` are for `env=None`: an environment has its own")
        # In raw units, a network cannot even copy the logs, and hardly sees the changes that a memory holds.
        if options.get("demonstrations") is not None or cleaned("memory", options.get("memory", False)):
            options.setdefault("auto_scale", None)
        options = {name: setting.default for name, setting in declared_in(*self.registration.options).items()} | options
        stock: Keywords = {name: options.pop(name) for name in _SB3_ARGUMENTS & options.keys()}
        try:
            super().__init__(policy, env, **stock, sde_support=False, support_multi_env=True)
        finally:  # Ahead of SB3's own complaints about a space that is wrong anyway.
            if hasattr(self, "action_space") and not isinstance(self.action_space, self._action_space_classes):
                kinds = " or ".join(kind.__name__ for kind in self._action_space_classes)
                raise UnsupportedSpaceError(
                    f"{type(self).__name__} needs a {kinds} action space, not {self.action_space}. "
                    f"{self._advice_for_other_spaces}"
                ) from None
        vars(self).update(options)
        # By identity, since a support that is given may equal the default one.
        if options.get("v_min", V_MIN) is not V_MIN or options.get("v_max", V_MAX) is not V_MAX:
            if cleaned("auto_scale", self.auto_scale):
                raise ValueError(_SCALED_SUPPORT)
            self.auto_scale = False
        self._trainer.backend.device_was_chosen = stock["device"] != "auto"
        if _init_setup_model:
            self._set_up_new_model()
            if has_no_env:
                self.env = None
            self.replay_buffer  # noqa: B018  A new model builds it now, so that its errors come at once.

    def _make_trainer(self) -> Trainer:
        trainer = self._trainer_class(self.rule_class)
        trainer.behaviour.default_noise_std = self._default_noise_std
        return trainer

    def _setup_model(self) -> None:
        if self._trainer.built_buffer is None:
            vars(self._trainer).pop("buffer", None)  # SB3's None, so that it is built at first use.
        with self._setting_up():
            self._trainer.memory.set_up(self.memory, self.observation_space, self.action_space)
            self._apply_setting("expert")  # Before seeding, since building a saved expert draws random weights.
            self._setup_lr_schedule()
            self.set_random_seed(self.seed)
            self._build_policy()
            self._create_aliases()
        self._trainer.behaviour.actions = actions_for(self.action_space)
        self._apply_setting("explorer")
        self._check_backend()

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed SB3's generators and the model's own, which drive exploration and sampling."""
        super().set_random_seed(seed)
        if seed is not None or not self._trainer.generators.has_private:
            self._trainer.generators.seed(seed)

    # ---- Settings

    def _complete_settings(self) -> None:
        if name := self._stock_policies.get(self.policy_class):
            self.policy_class = self.policy_aliases[name]
        if self.layer_norm is None:
            self.layer_norm = self._trainer.settings.param_noise and issubclass(self.policy_class, Policy)
        if self.auto_scale is None:
            self.auto_scale = self._vec_normalize_env is None and issubclass(self.policy_class, Policy)
        self._trainer.backend.use_head(self._new_head())

    def _check_scaling(self, env: GymEnv | None) -> None:
        settings = self._trainer.settings
        is_normalized = isinstance(env, VecEnv) and unwrap_vec_normalize(env) is not None
        if settings.memory and (is_normalized or (isinstance(env, VecEnv) and GymnasiumWrappers(env))):
            raise ValueError("`memory` does not work under VecNormalize or NormalizeObservation. Use `auto_scale`.")
        if settings.auto_scale and is_normalized:
            raise ValueError("`auto_scale=True` does the work of VecNormalize: pass the environment without it")
        if settings.auto_scale and (settings.v_min, settings.v_max) not in ((None, None), (V_MIN, V_MAX)):
            raise ValueError(_SCALED_SUPPORT)

    def _check_settings(self) -> None:
        settings, buffer = self._trainer.settings, self._trainer.built_buffer
        self._check_scaling(self.env)
        if buffer is None:
            building.check_class(settings.replay_buffer_class or ReplayBuffer, settings, type(self).__name__)
        else:
            building.check_buffer(buffer, settings, is_assigned=True)
        self._trainer.imitation.check_settings()
        if settings.explorer is not None and not isinstance(settings.explorer, Explorer):
            raise ValueError(f"`explorer` must be a sb3_ext.exploration.Explorer, not {settings.explorer!r:.200}")
        if settings.param_noise and (settings.explorer is not None or settings.noisy):
            raise ValueError(
                f"`param_noise` and `{'noisy' if settings.noisy else 'explorer'}` exclude each other: use one"
            )
        if settings.memory and issubclass(settings.replay_buffer_class or object, HerReplayBuffer):
            raise ValueError("`memory` does not work with HerReplayBuffer, whose new goals its traces would not follow")
        if settings.recency and settings.prioritized:
            raise ValueError("`recency` and `prioritized` exclude each other: use one")
        if settings.train_freq.unit == TrainFrequencyUnit.EPISODE and self.n_envs > 1:
            raise ValueError("`train_freq` in episodes needs a single environment. Give it in steps.")

    def _check_given(self, names: Collection[str]) -> None:
        settings = self._trainer.settings
        for name in ("param_noise_distance", "param_noise_metric"):
            if name in names and getattr(settings, name) is not None and not settings.param_noise:
                raise ValueError(f"`{name}` has no effect without `param_noise=True`")
        if "input_penalty" in names and settings.input_penalty not in (0, 1) and not settings.auto_scale:
            raise ValueError("`input_penalty` has no effect without `auto_scale=True`")
        if "param_noise_metric" in names:  # Even None, which then asks for the usual distance.
            self._trainer.behaviour.had_noise_metric = False

    def _apply_setting(self, name: str) -> None:
        super()._apply_setting(name)
        trainer, settings, buffer = self._trainer, self._trainer.settings, self._trainer.built_buffer
        building.apply_setting(buffer, settings, name)
        if name == "demonstrations" and isinstance(buffer, ReplayBuffer):
            trainer.add_demonstrations(buffer, settings.demonstrations)
            if settings.demonstrations is None:
                buffer.demonstrations = None
        elif name == "expert":
            both_spaces, source = (self.observation_space, self.action_space), settings.expert
            expert = None if source is None else make_expert(source, *both_spaces, self.device)
            if expert is not None:
                expert.check_forgetful()
                expert.unnormalize = trainer.normalization.undo_gymnasium
            trainer.imitation.expert = expert
        elif name in ("explorer", "param_noise") or (name == "param_noise_initial_std" and settings.param_noise):
            trainer.behaviour.choose_explorer(self._networks()[0].online)
        elif name == "action_noise":
            self.action_noise = self._noise_for_envs()
        elif name == "device" and buffer is not None:
            buffer.device = self.device
        if name in _HEAD_SETTINGS or name in ("backend", "device"):
            self._replace_head()

    def _noise_for_envs(self) -> ActionNoise | None:
        noise = self.action_noise
        if isinstance(noise, VectorizedActionNoise):
            if noise.n_envs == self.n_envs:
                return noise
            noise = noise.base_noise
        return noise if noise is None or self.n_envs == 1 else VectorizedActionNoise(noise, self.n_envs)

    # ---- Networks

    def _head(self) -> Head | None:
        """What the outputs of the value network mean."""
        return None

    def _new_head(self) -> Head | None:
        head, settings = self._head(), self._trainer.settings
        if head is None:
            return None
        for name in _HEAD_SETTINGS.intersection(setting_names(type(self))):
            setattr(head, name, getattr(settings, name))
        head.uses_kernels = settings.backend != "torch"
        return head.to(settings.device)

    def _replace_head(self) -> None:
        backend, head = self._trainer.backend, self._new_head()
        for module in self.policy.modules():
            if isinstance(module, HasOptions) and module.options.get("head", ...) is backend.head:
                module.options["head"] = head
        backend.use_head(head)

    def _policy_options(self) -> Keywords:
        """The options that shape the networks. Any that is on needs one of our policies."""
        return {"layer_norm": self.layer_norm}

    def _build_policy(self) -> None:
        options, arguments = self._policy_options(), keywords(self.policy_kwargs)
        space = self._trainer.input_space
        if self.auto_scale:
            options["auto_scale"] = self._trainer.scaling.scale = Scale(space)
        for name in arguments.keys() & {*options, "auto_scale"}:
            raise ValueError(f"Pass `{name}` to {type(self).__name__} itself, not in `policy_kwargs`")
        if issubclass(self.policy_class, Policy):
            arguments.update(options)
        policy = self.policy_class(space, self.action_space, self.lr_schedule, **arguments)
        self.policy = policy.to(self.device)
        for network, _, _ in self._networks():
            for name, value in options.items():
                is_built_in = getattr(network, "options", {}).get(name) == value
                if value and not is_built_in and not getattr(value, "fits_sb3_networks", False):
                    raise ValueError(
                        f"The policy {self.policy_class.__name__} cannot honour `{name}`. Derive it from "
                        f"`{type(self).__name__}.policy_aliases['MlpPolicy']`, and let that build its networks."
                    )

    @classmethod
    def _statistics_names(cls) -> dict[str, str]:
        """The policy's trained networks, each with SB3's name for its batch-norm statistics."""
        names = cls.rule_class.network_names
        return {name: f"{name}_" * (len(names) > 1) + "batch_norm_stats" for name in names}

    @classmethod
    def _aliases(cls) -> list[str]:
        return [name + end for pair in cls._statistics_names().items() for name in pair for end in ("", "_target")]

    def _create_aliases(self) -> None:
        for name, statistics in self._statistics_names().items():
            for end in ("", "_target"):
                vars(self)[name + end] = network = getattr(self.policy, name + end)
                vars(self)[statistics + end] = get_parameters_by_name(network, ["running_"])

    def _networks(self) -> list[Trained]:
        return self._trainer.rule().networks

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []

    def _recalled(
        self, observation: Observations, state: Recalled, episode_start: Starts
    ) -> tuple[Observations, np.ndarray | None]:
        """A caller's observations as the networks take them, and with ``memory`` the states that they lead to."""
        observation, memory = self._observed(observation), self._trainer.memory.filter
        if memory is None:
            return observation, None
        batch, is_batch = as_batch(observation, self.observation_space)
        earlier, starts = memory.checked(state, episode_start, count(batch))
        if not all_finite(earlier):
            raise ValueError("`state` has a NaN or infinite value. Pass what `predict` last gave, or None at a start.")
        own = self.env and self.env.unwrapped
        if isinstance(own, FromVectorEnv) and observation is own.latest and own.gaps is not None:
            starts |= own.gaps  # A loop over `get_env()` takes an episode's end for the next one's start.
        states = memory.advanced(earlier, starts, batch)
        return take(memory.inputs(batch, states), slice(None) if is_batch else 0), states

    def _next_state(self, states: np.ndarray, actions: np.ndarray) -> Recalled:
        """What ``predict`` returns beside these actions."""
        memory = self._trainer.memory.filter
        assert memory is not None
        stored = memory.actions.scale(actions) if isinstance(memory.actions, BoxActions) else np.asarray(actions)
        return (memory.with_actions(states, stored.reshape(len(states), -1)),)

    def _inspect(self, observation: Observations, state: Recalled, episode_start: Starts) -> tuple[Rule, Tensors, bool]:
        """The rule, its inputs as a batch of tensors, and whether they were a batch."""
        tensors, is_batch = self.policy.obs_to_tensor(self._recalled(observation, state, episode_start)[0])
        return self._trainer.rule(), tensors, is_batch

    # ---- The replay buffer

    def get_env(self) -> VecEnv | None:
        return self._trainer.stand_in if self.env is None else super().get_env()

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        self._check_scaling(env)
        if self._trainer.is_space_inferred is not None:
            env = offline.fit_to_env(self._trainer, self._wrap_env(env, self.verbose))
        super().set_env(env, force_reset)
        if isinstance(buffer := self._trainer.built_buffer, HerReplayBuffer):
            buffer.env = self.env  # It computes rewards there.

    def save_replay_buffer(self, path: Source) -> None:
        """Save the filled rows, priorities and demonstrations. A failed save leaves an earlier file whole.

        :param path: A path (``.pkl`` is added if it has no suffix, as in SB3) or a binary file object.
        """
        self._trainer.driver.finish_step()
        buffer_files.save(self.replay_buffer, path)

    def load_replay_buffer(self, path: Source, truncate_last_traj: bool = True, *, allow_pickle: bool = False) -> None:
        """Load a buffer saved by this package or by SB3. The model's own ``n_steps``, ``gamma`` and priorities apply.

        It must have the model's spaces and number of environments. It keeps all its rows, also past ``buffer_size``.

        :param path: A path or a binary file object.
        :param truncate_last_traj: For HER, end the last episode. ``False`` if the environment is still in it.
        :param allow_pickle: Unpickle what is not plain data. That can run any code, so only for files that you trust.
        """
        trainer = self._trainer
        trainer.driver.finish_step()
        buffer = buffer_files.load(path, trainer.empty_buffer(), allow_pickle)
        building.check_buffer(buffer, trainer.settings)
        buffer.device = self.device
        if isinstance(buffer, HerReplayBuffer):
            buffer.env = self.env
            if truncate_last_traj:
                buffer.truncate_last_trajectory()
        if trainer.driver.is_running:  # Its open episodes are not the ones that go on.
            any_buffer.cut_episodes(buffer)
        trainer.add_demonstrations(buffer, trainer.settings.demonstrations)
        self.replay_buffer = buffer
