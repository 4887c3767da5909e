"""Putting an off-policy model together from its settings.

The constructor stores the arguments, and ``_setup_model`` then builds the model from them. ``load`` calls the same
method after assigning a file's values. It works in this order:

1. ``_complete_settings`` fills in the defaults that depend on other settings, and makes the head.
2. ``_check_settings`` refuses settings that clash.
3. ``_build_policy`` builds the networks, and ``_create_aliases`` adds SB3's shortcuts to them, such as ``q_net``.

The replay buffer is built by the trainer at first use, so a model that is loaded only to predict never has one.
"""

from collections.abc import Collection
from typing import Any, ClassVar

from gymnasium import Space
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, TrainFrequencyUnit
from stable_baselines3.common.utils import get_parameters_by_name
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.her import HerReplayBuffer

from sb3_ext.algorithms.base import Algorithm
from sb3_ext.envs.action_structure import STRUCTURED_SPACES
from sb3_ext.envs.space_checks import UnsupportedSpaceError
from sb3_ext.exploration.explorer import Explorer
from sb3_ext.loading.experts import make_expert
from sb3_ext.policies.base import HasOptions, Policy
from sb3_ext.policies.heads import Head
from sb3_ext.policies.return_scale import V_MAX, V_MIN
from sb3_ext.policies.scale import Scale
from sb3_ext.policies.vision.base import scales_grids
from sb3_ext.registry import check_names, setting_names
from sb3_ext.replay import building
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.rules.base import Rule, Trained
from sb3_ext.schedules import Schedule
from sb3_ext.settings import cleaned, declared_in
from sb3_ext.training import offline
from sb3_ext.training.off_policy import OffPolicyTrainer
from sb3_ext.training.views import views
from sb3_ext.utils.checks import Keywords, keywords

# The arguments that go to the constructor of SB3's `OffPolicyAlgorithm`. All others are assigned as attributes.
_SB3_ARGUMENTS = {
    "learning_rate",
    "buffer_size",
    "learning_starts",
    "batch_size",
    "tau",
    "gamma",
    "train_freq",
    "gradient_steps",
    "action_noise",
    "replay_buffer_class",
    "replay_buffer_kwargs",
    "optimize_memory_usage",
    "n_steps",
    "policy_kwargs",
    "stats_window_size",
    "tensorboard_log",
    "verbose",
    "device",
    "seed",
}
# The settings that are copied onto the head.
_HEAD_SETTINGS = {"huber_delta", "kappa", "cvar_alpha"}
_SUPPORT_GIVEN_WITH_AUTO_SCALE = "`auto_scale=True` chooses the support itself: leave out `v_min` and `v_max`"


@views(replay_buffer="buffer", _is_space_inferred="is_space_inferred")
class OffPolicyAssembly(Algorithm, OffPolicyAlgorithm):
    """The construction of an off-policy model. An algorithm names its parts in the class attributes below."""

    rule_class: ClassVar[type[Rule]]
    """The update rule: a subclass of ``sb3_ext.rules.Rule``."""
    _trainer_class: ClassVar[type[OffPolicyTrainer]]
    # The kinds of action space that the algorithm takes, and what to tell a user who has another.
    _action_space_classes: ClassVar[tuple[type, ...]]
    _advice_for_other_spaces: ClassVar[str]
    # The scale of the Gaussian action noise, if the user sets no exploration.
    _default_noise_std: ClassVar[Schedule | None] = None
    # If one of these policy classes of SB3's is given, the built-in one of that name in `policy_aliases` replaces it.
    _sb3_policies: ClassVar[dict[type, str]] = {}

    _trainer: OffPolicyTrainer
    policy: Any
    replay_buffer: Any
    auto_scale: bool | None
    layer_norm: bool | None
    memory: int

    # Only some classes set these. The defaults let shared code read them on any model.
    exploration_rate = 0.0
    noisy = False
    use_masking = False
    max_grad_norm = None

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

        # `load` also passes `env=None`, but with `_init_setup_model=False`.
        has_only_logs = env is None and _init_setup_model
        if has_only_logs:
            env = self._placeholder_env(observation_space, action_space, options)
        elif observation_space is not None or action_space is not None:
            raise ValueError(
                "`observation_space` and `action_space` are for `env=None`: an environment has its own. Leave them out."
            )

        options = self._with_default_options(options)
        sb3_arguments = {name: options.pop(name) for name in _SB3_ARGUMENTS & options.keys()}
        try:
            super().__init__(policy, env, **sb3_arguments, sde_support=False, support_multi_env=True)
        finally:  # Also if SB3 raised. With the wrong kind of space, its complaint would only mislead.
            self._check_action_space_class()
        vars(self).update(options)

        # Compare by identity, since a support that the user gives may equal the default one.
        is_support_given = options.get("v_min", V_MIN) is not V_MIN or options.get("v_max", V_MAX) is not V_MAX
        if is_support_given:
            if cleaned("auto_scale", self.auto_scale):
                raise ValueError(_SUPPORT_GIVEN_WITH_AUTO_SCALE)
            self.auto_scale = False
        self._trainer.backend.device_was_chosen = sb3_arguments["device"] != "auto"

        if _init_setup_model:
            self._set_up_new_model()
            if has_only_logs:
                self.env = None
            self.replay_buffer  # noqa: B018  Reading it builds it, so that a new model reports its errors at once.

    def _placeholder_env(
        self, observation_space: Space | None, action_space: Space | None, options: Keywords
    ) -> offline.AbsentEnv:
        """Make an environment that has only spaces, since SB3 needs one to build a model that will learn from logs."""
        demonstrations = options.get("demonstrations")
        env, self._trainer.is_space_inferred = offline.absent_env(demonstrations, observation_space, action_space)
        is_replay_buffer = hasattr(demonstrations, "sample")
        if options.get("memory") and observation_space is None and is_replay_buffer:
            raise ValueError(
                "With `memory`, give `observation_space=`: a replay buffer's own space may include the memory traces"
            )
        return env

    def _with_default_options(self, options: Keywords) -> Keywords:
        """Add a default for each option that was not given."""
        defaults = {name: setting.default for name, setting in declared_in(*self.registration.options).items()}
        # Scale where possible. In raw units, a network cannot even copy the logged actions, and hardly sees the small
        # changes that the memory traces hold.
        if options.get("demonstrations") is not None or cleaned("memory", options.get("memory", False)):
            defaults["auto_scale"] = None
        return defaults | options

    def _check_action_space_class(self) -> None:
        """Raise if the model has an action space by now, and it is of a kind that this algorithm does not take."""
        if not hasattr(self, "action_space"):
            return
        space = self.action_space
        if isinstance(space, STRUCTURED_SPACES):
            space = self._trainer.actions.space
        if not isinstance(space, self._action_space_classes):
            kinds = " or ".join(kind.__name__ for kind in self._action_space_classes)
            raise UnsupportedSpaceError(
                f"{type(self).__name__} needs a {kinds} action space, not {self.action_space}. "
                f"{self._advice_for_other_spaces}"
            ) from None

    def _make_trainer(self) -> OffPolicyTrainer:
        trainer = self._trainer_class(self.rule_class)
        trainer.behaviour.default_noise_std = self._default_noise_std
        return trainer

    def _setup_model(self) -> None:
        """Build everything but the replay buffer from the model's attributes."""
        trainer = self._trainer
        if trainer.built_buffer is None:
            # SB3's constructor assigned `replay_buffer = None`. Remove that, so that the buffer is built at first use.
            vars(trainer).pop("buffer", None)
        with self._setting_up():
            trainer.memory.set_up(self.memory, self.observation_space, trainer.actions)
            self._apply_setting("expert")  # Before seeding, since building a saved expert draws random weights.
            self._setup_lr_schedule()
            self.set_random_seed(self.seed)
            self._build_policy()
            self._create_aliases()
        trainer.behaviour.actions = trainer.actions
        self._apply_setting("explorer")
        self._check_backend()

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed SB3's generators, and the model's own, which drive exploration and sampling."""
        super().set_random_seed(seed)
        if seed is not None or not self._trainer.generators.has_private:
            self._trainer.generators.seed(seed)

    # ---- Completing and checking the settings

    def _complete_settings(self) -> None:
        trainer = self._trainer
        alias = self._sb3_policies.get(self.policy_class)
        if alias is not None:
            self.policy_class = self.policy_aliases[alias]

        # Only the built-in policies and their subclasses can add layer normalisation and scaling.
        takes_options = issubclass(self.policy_class, Policy)
        if self.layer_norm is None:
            self.layer_norm = trainer.settings.param_noise and takes_options
        if self.auto_scale is None:
            self.auto_scale = self._vec_normalize_env is None and takes_options
        trainer.backend.use_head(self._configured_head())

        # Remember the column names of a table of demonstrations, for `decide` and for later tables.
        has_env = self.env is not None and trainer.is_space_inferred is None
        self.demonstrations = trainer.names.aligned(trainer.settings.demonstrations, self.action_space, has_env)
        trainer.names.adopt(self.demonstrations)

    def _check_settings(self) -> None:
        settings = self._trainer.settings
        self._check_scaling(self.env)

        buffer = self._trainer.built_buffer
        if buffer is None:
            building.check_buffer_class(settings.replay_buffer_class or ReplayBuffer, settings, type(self).__name__)
        else:
            building.check_buffer(buffer, settings, is_assigned=True)
        self._trainer.imitation.check_settings()

        if settings.explorer is not None and not isinstance(settings.explorer, Explorer):
            raise ValueError(f"`explorer` must be a sb3_ext.exploration.Explorer, not {settings.explorer!r:.200}")
        if settings.param_noise and settings.noisy:
            raise ValueError("`param_noise` and `noisy` exclude each other: use one")
        if settings.param_noise and settings.explorer is not None:
            raise ValueError("`param_noise` and `explorer` exclude each other: use one")
        if settings.memory and issubclass(settings.replay_buffer_class or ReplayBuffer, HerReplayBuffer):
            raise ValueError(
                "`memory` does not work with HerReplayBuffer, which replaces the goals that the memory traces were "
                "computed from. Use one of them."
            )
        if settings.train_freq.unit == TrainFrequencyUnit.EPISODE and self.n_envs > 1:
            raise ValueError("`train_freq` in episodes needs a single environment. Give it in steps.")

    def _check_scaling(self, env: GymEnv | None) -> None:
        """Also raise if ``auto_scale`` is on beside a support that the user gave."""
        super()._check_scaling(env)
        settings = self._trainer.settings
        # The support is (None, None) in the classes that have no such settings.
        if settings.auto_scale and (settings.v_min, settings.v_max) not in ((None, None), (V_MIN, V_MAX)):
            raise ValueError(_SUPPORT_GIVEN_WITH_AUTO_SCALE)

    def _reject_unused_arguments(self, names: Collection[str]) -> None:
        settings = self._trainer.settings
        for name in ("param_noise_distance", "param_noise_metric"):
            if name in names and getattr(settings, name) is not None and not settings.param_noise:
                raise ValueError(f"`{name}` has no effect without `param_noise=True`. Add that, or leave it out.")
        # 0 is off and 1 is the default, so neither shows that the user expects an effect.
        if "input_penalty" in names and settings.input_penalty not in (0, 1) and not settings.auto_scale:
            raise ValueError("`input_penalty` has no effect without `auto_scale=True`. Add that, or leave it out.")
        # A metric is not saved, so a resumed run asks for it. Any value answers that: None means the usual distance.
        if "param_noise_metric" in names:
            self._trainer.behaviour.had_noise_metric = False

    # ---- Applying a new value

    def _apply_setting(self, name: str) -> None:
        super()._apply_setting(name)
        trainer = self._trainer
        settings = trainer.settings
        buffer = trainer.built_buffer
        building.apply_setting(buffer, settings, name)

        if name == "demonstrations":
            self._replace_demonstrations()
        elif name == "expert":
            self._replace_expert()
        elif name in ("explorer", "param_noise") or (name == "param_noise_initial_std" and settings.param_noise):
            acting_network = self._trained_networks()[0].online
            trainer.behaviour.choose_explorer(acting_network)
        elif name == "action_noise":
            self.action_noise = self._action_noise_for_envs()
        elif name == "device" and buffer is not None:
            buffer.device = self.device

        if name in _HEAD_SETTINGS or name in ("backend", "device"):
            self._replace_head()

    def _replace_demonstrations(self) -> None:
        """Put the setting ``demonstrations`` into the replay buffer. One that is not built yet will read it then."""
        trainer = self._trainer
        buffer = trainer.built_buffer
        if isinstance(buffer, ReplayBuffer):
            trainer.add_demonstrations(buffer, trainer.settings.demonstrations)
            if trainer.settings.demonstrations is None:
                buffer.demonstrations = None
        trainer.names.adopt(self.demonstrations)

    def _replace_expert(self) -> None:
        """Make the trainer's expert from the setting ``expert``, which may be a function, a model or a path."""
        trainer = self._trainer
        if trainer.settings.expert is None:
            trainer.imitation.expert = None
            return
        expert = make_expert(trainer.settings.expert, self.observation_space, trainer.actions, self.device)
        expert.check_is_stateless()
        expert.unnormalize = trainer.normalization.undo_gymnasium
        trainer.imitation.expert = expert

    def _action_noise_for_envs(self) -> ActionNoise | None:
        """Return ``action_noise`` with a separate noise process for each of the model's environments."""
        noise = self.action_noise
        if isinstance(noise, VectorizedActionNoise):
            if noise.n_envs == self.n_envs:
                return noise
            noise = noise.base_noise
        if noise is None or self.n_envs == 1:
            return noise
        return VectorizedActionNoise(noise, self.n_envs)

    # ---- The head, which says what the value network's outputs mean

    def _head(self) -> Head | None:
        """Create this algorithm's kind of head, or return ``None`` if its update rule needs none."""
        return None

    def _configured_head(self) -> Head | None:
        """Create a head that has the current settings, on the model's device."""
        head = self._head()
        if head is None:
            return None
        settings = self._trainer.settings
        for name in _HEAD_SETTINGS.intersection(setting_names(type(self))):
            setattr(head, name, getattr(settings, name))
        head.uses_kernels = settings.backend != "torch"
        if settings.auto_scale:
            head.lowest_target = V_MIN
        return head.to(settings.device)

    def _replace_head(self) -> None:
        """Give the update rule, and each network that holds the old head, a new head with the current settings."""
        backend = self._trainer.backend
        head = self._configured_head()
        for module in self.policy.modules():
            if isinstance(module, HasOptions) and "head" in module.options and module.options["head"] is backend.head:
                module.options["head"] = head
        backend.use_head(head)

    # ---- The networks

    def _policy_options(self) -> Keywords:
        """Give the settings that shape the networks. Any that is on needs a built-in policy class, or its subclass."""
        return {"layer_norm": self.layer_norm}

    def _build_policy(self) -> None:
        """Create ``self.policy`` on the model's device."""
        options = self._policy_options()
        input_space = self._trainer.input_space
        if self.auto_scale:
            scale = Scale(input_space, skips_grids=scales_grids(keywords(self.policy_kwargs)))
            self._trainer.observation_scaling.scale = scale.observations
            self._trainer.return_scaling.scale = scale.returns
            options["auto_scale"] = scale

        policy_kwargs = keywords(self.policy_kwargs)
        misplaced = sorted(policy_kwargs.keys() & {*options, "auto_scale"})
        if misplaced:
            raise ValueError(f"Pass `{misplaced[0]}` to {type(self).__name__} itself, not in `policy_kwargs`")
        if issubclass(self.policy_class, Policy):
            policy_kwargs.update(options)

        policy = self.policy_class(input_space, self._trainer.actions.space, self.lr_schedule, **policy_kwargs)
        self.policy = policy.to(self.device)
        self._check_networks_have(options)

    def _check_networks_have(self, options: Keywords) -> None:
        """Raise if the user's policy class has built a network that ignores an option that is on."""
        for trained in self._trained_networks():
            built_with = getattr(trained.online, "options", {})
            for name, value in options.items():
                # Some heads also work on SB3's networks, which know nothing of them.
                needs_support = value and not getattr(value, "fits_sb3_networks", False)
                if needs_support and built_with.get(name) != value:
                    raise ValueError(
                        f"The policy {self.policy_class.__name__} cannot honour `{name}`. Derive it from "
                        f"`{type(self).__name__}.policy_aliases['MlpPolicy']`, and let that build its networks."
                    )

    def _trained_networks(self) -> list[Trained]:
        """List the trained networks, each with its target and its optimiser. The first one chooses the actions."""
        return self._trainer.rule().networks

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        """Name the attributes that are saved as state dicts, and those that are saved as single tensors."""
        return ["policy", "policy.optimizer"], []

    # ---- SB3's shortcuts into the policy

    @classmethod
    def _batch_norm_aliases(cls) -> dict[str, str]:
        """Map the name of each network that has a target to SB3's attribute for its batch-norm statistics."""
        network_names = cls.rule_class.network_names
        if len(network_names) == 1:
            return {network_names[0]: "batch_norm_stats"}
        return {name: f"{name}_batch_norm_stats" for name in network_names}

    @classmethod
    def _aliases(cls) -> list[str]:
        aliases = []
        for network, statistics in cls._batch_norm_aliases().items():
            aliases += [network, network + "_target", statistics, statistics + "_target"]
        return aliases

    def _create_aliases(self) -> None:
        """Set the attributes that ``_aliases`` lists."""
        for name, statistics in self._batch_norm_aliases().items():
            for suffix in ("", "_target"):
                network = getattr(self.policy, name + suffix)
                vars(self)[name + suffix] = network
                vars(self)[statistics + suffix] = get_parameters_by_name(network, ["running_"])

    # ---- The environment

    def get_env(self) -> VecEnv | None:
        """Return the environment. During ``learn_offline`` without one, callbacks get a placeholder with its spaces."""
        if self.env is None:
            return self._trainer.stand_in
        return super().get_env()

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Replace the environment, as in SB3, or give one to a model that has learnt from logs alone.

        A callback may do so during a run. If the model was trained on normalised observations, the new environment gets
        the same statistics.

        :param env: The new environment. Its spaces must be the model's.
        :param force_reset: Reset it before the next step. ``False`` if it stands where the old one stopped.
        """
        self._check_scaling(env)
        was_built_without_env = self._trainer.is_space_inferred is not None
        if was_built_without_env:
            env = offline.fit_to_env(self._trainer, self._wrap_env(env, self.verbose))
        super().set_env(env, force_reset)
        buffer = self._trainer.built_buffer
        if isinstance(buffer, HerReplayBuffer):
            buffer.env = self.env  # HER asks the environment for the rewards of new goals.
