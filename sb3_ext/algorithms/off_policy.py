"""The options that all off-policy algorithms share, and their one update loop."""

import math
import warnings
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv, TrainFrequencyUnit
from stable_baselines3.her import HerReplayBuffer

from sb3_ext._checks import checked
from sb3_ext._spaces import Observations, actions_for
from sb3_ext.algorithms.backends import Backends
from sb3_ext.algorithms.base import UnsupportedSpaceError
from sb3_ext.algorithms.imitation import Imitation
from sb3_ext.exploration.explorer import Explorer, Step
from sb3_ext.exploration.param_noise import ParameterNoise
from sb3_ext.policies.base import Policy
from sb3_ext.replay import any_buffer
from sb3_ext.replay.batch import Batch
from sb3_ext.replay.buffer import OPTIONS as BUFFER_OPTIONS
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.replay.demonstrations import demonstration_buffer
from sb3_ext.saving import buffer_files
from sb3_ext.saving.archive import Source
from sb3_ext.schedules import ScheduleLike, _value_at

_SB3_ARGUMENTS = frozenset(
    {
        *("learning_rate", "buffer_size", "learning_starts", "batch_size", "tau", "gamma", "train_freq"),
        *("gradient_steps", "action_noise", "replay_buffer_class", "replay_buffer_kwargs", "optimize_memory_usage"),
        *("n_steps", "policy_kwargs", "stats_window_size", "tensorboard_log", "verbose", "device", "seed"),
    }
)
_NOT_ATTRIBUTES = {"policy", "env", "_init_setup_model"}


def arguments(local_names: dict[str, Any]) -> dict[str, Any]:
    """A constructor's ``locals()`` as keywords for its parent's, with ``**options`` spread out."""
    named = {name: value for name, value in local_names.items() if name not in ("self", "__class__", "args", "options")}
    return {**named, **local_names["options"]}


def _is_users(method: Callable) -> bool:
    return not method.__module__.startswith(("stable_baselines3.", "sb3_contrib.", "sb3_ext."))


class OffPolicy(Imitation, Backends):
    """The base of every off-policy algorithm here. Each takes SB3's off-policy arguments and these.

    :param prioritized: Replay transitions in proportion to their last error.
    :param priority_alpha: How much priorities count; 0 is uniform.
    :param priority_beta: The importance weights' exponent at the start; it rises to 1. A schedule is used as it is.
    :param priority_eps: Added to each priority.
    :param param_noise: Explore with noisy weights, drawn for each episode. Replaces epsilon-greedy.
    :param param_noise_distance: How far the noisy policy should be from the clean one (schedule). By default 0.2 for
        continuous actions, and for discrete ones the KL divergence of epsilon-greedy at the current epsilon.
    :param param_noise_initial_std: The noise's scale before it adapts.
    :param param_noise_factor: By how much the scale moves at each adaptation.
    :param param_noise_metric: ``metric(raw_observations, clean, perturbed) -> float`` in place of the usual distance.
        The last two are actions in [-1, 1], or Q-values.
    :param layer_norm: Normalise the hidden layers. By default, on with ``param_noise`` and off without.
    :param explorer: Your own rule: a subclass of :class:`sb3_ext.exploration.Explorer`, or an instance of one.
    :param expert: A function from a batch of raw observations to actions in the environment's units, an object with
        SB3's ``predict``, or the path of a saved model.
    :param expert_prob: The probability that the expert acts (schedule). By default 0.5, down to 0 at half time.
    :param expert_target_prob: The probability that a target follows the expert's next action (schedule).
        By default ``expert_prob``.
    :param bc_weight: The weight of the cloning loss (schedule). By default 1, down to 0 at half time.
    :param q_filter: Clone only where the critic rates the expert's action higher. DDPG only.
    :param expert_margin: By how much the expert's action should lead the others, for discrete actions.
    :param demonstrations: Recorded transitions: a dict of arrays, an ``.npz`` file, an SB3 replay buffer, or a
        local Minari dataset.
    :param demo_ratio: The share of each batch that comes from the demonstrations.
    :param pretrain_steps: Updates on the demonstrations alone, before the first step in the environment.
    :param backend: ``"auto"`` uses the fused CPU path where it computes the same as ``"torch"``.
        ``"fused"`` insists on it.
    """

    _space_kind: ClassVar[type[spaces.Space]]
    _instead: ClassVar[str]
    # SB3's policy classes, and the names of ours that stand in for them.
    _stock_policies: ClassVar[dict[type, str]] = {}

    prioritized: bool
    priority_alpha: float
    priority_beta: Any
    priority_eps: float
    param_noise: bool
    param_noise_distance: Any
    param_noise_initial_std: float
    param_noise_factor: float
    param_noise_metric: Any
    layer_norm: bool | None
    explorer: Any
    q_filter: bool
    expert_margin: float

    use_masking = False
    noisy = False
    exploration_rate = 0.0
    max_grad_norm = None
    _had_noise_metric = False
    _last_masks: np.ndarray | None = None
    # What `save` wrote of the generator and the explorer, until they exist again.
    _resumable: dict[str, Any] | None = None

    def __init__(
        self,
        policy: Any,
        env: GymEnv | str | None,
        *,
        prioritized: bool = False,
        priority_alpha: float = 0.6,
        priority_beta: ScheduleLike = 0.4,
        priority_eps: float = 1e-6,
        param_noise: bool = False,
        param_noise_distance: ScheduleLike | None = None,
        param_noise_initial_std: float = 0.1,
        param_noise_factor: float = 1.01,
        param_noise_metric: Callable[[Any, np.ndarray, np.ndarray], float] | None = None,
        layer_norm: bool | None = None,
        explorer: Explorer | type[Explorer] | None = None,
        expert: Any = None,
        expert_prob: ScheduleLike | None = None,
        expert_target_prob: ScheduleLike | None = None,
        bc_weight: ScheduleLike | None = None,
        q_filter: bool = False,
        expert_margin: float = 0.8,
        demonstrations: Any = None,
        demo_ratio: float = 0.25,
        pretrain_steps: int = 0,
        backend: str = "auto",
        _init_setup_model: bool = True,
        **options: Any,
    ):
        given = arguments(locals())
        self._check_names(options)
        stock = {name: value for name, value in options.items() if name in _SB3_ARGUMENTS}
        try:
            OffPolicyAlgorithm.__init__(
                self,
                policy,
                env,
                **stock,
                sde_support=False,
                support_multi_env=True,  # type: ignore[arg-type]
            )
        finally:  # Ahead of SB3's own complaints about a space that is wrong anyway.
            if hasattr(self, "action_space") and not isinstance(self.action_space, self._space_kind):
                raise UnsupportedSpaceError(
                    f"{type(self).__name__} needs a {self._space_kind.__name__} action space, not "
                    f"{self.action_space}. {self._instead}"
                ) from None
        vars(self).update({name: given[name] for name in given.keys() - stock.keys() - _NOT_ATTRIBUTES})
        if _init_setup_model:
            if env is None:
                raise ValueError("`env` must be an environment or the id of one, not None")
            self._setup_model()
            self._check_imitation()
            self.replay_buffer  # noqa: B018  A new model builds it now, so that its errors come at once.

    @classmethod
    def _option_names(cls) -> set[str]:
        return super()._option_names() | (_SB3_ARGUMENTS - {"action_noise"})

    # ---- Set-up

    def _setup_model(self) -> None:
        self._check_arguments()
        self._actions = actions_for(self.action_space)
        self._current_expert()
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        if vars(self).get("replay_buffer") is None:
            vars(self).pop("replay_buffer", None)
        self._build_policy()
        self._create_aliases()
        self._explorer = self._make_explorer()
        self._overrides_predict = _is_users(type(self).predict)  # SB3 collects through it.
        self._logged: dict[str, Any] = {}
        resumable, self._resumable = self._resumable, None
        if resumable is not None:
            if "generators" in resumable:
                self._rng.bit_generator.state, sb3_state = resumable["generators"]
                self._sb3_rng.set_state(sb3_state)
            if resumable["explorer"] == type(self._explorer).__name__:
                self._explorer.set_state(resumable["explorer_state"])
        if self.backend == "fused":
            self._check_backend()

    def _check_arguments(self) -> None:
        super()._check_arguments()
        if self.layer_norm is None:
            self.layer_norm = self.param_noise and issubclass(self._policy_class(), Policy)
        if self.train_freq.unit == TrainFrequencyUnit.EPISODE and self.n_envs > 1:
            raise ValueError("`train_freq` in episodes needs a single environment. Give it in steps.")
        if isinstance(self.explorer, type) and issubclass(self.explorer, Explorer):
            self.explorer = self.explorer()
        if self.explorer is not None and not isinstance(self.explorer, Explorer):
            raise ValueError(f"`explorer` must be a sb3_ext.exploration.Explorer, not {self.explorer!r:.200}")
        if self.param_noise and (self.explorer is not None or self.noisy):
            raise ValueError(f"`param_noise` and `{'noisy' if self.noisy else 'explorer'}` exclude each other: use one")
        self._check_buffer_options(self.replay_buffer_class or ReplayBuffer)

    def _check_buffer_options(self, buffer_class: type) -> None:
        if issubclass(buffer_class, ReplayBuffer):
            for name in self.replay_buffer_kwargs.keys() & set(BUFFER_OPTIONS):
                raise ValueError(f"Pass `{name}` to {type(self).__name__} itself, not in `replay_buffer_kwargs`")
            return
        asked = {
            "prioritized": self.prioritized,
            "n_steps": self.n_steps > 1 and self.replay_buffer_kwargs.get("n_steps") != self.n_steps,
            "use_masking": self.use_masking,
            "demonstrations": self.demonstrations is not None,
        }
        if names := [f"`{name}`" for name, is_set in asked.items() if is_set]:
            raise ValueError(
                f"`replay_buffer_class={buffer_class.__name__}` cannot honour {' or '.join(names)}. "
                "Drop the option, or leave `replay_buffer_class` unset to use sb3_ext's buffer."
            )

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed SB3's generators and the model's own, which drive exploration and sampling."""
        super().set_random_seed(seed)
        if seed is not None or not hasattr(self, "_rng"):
            # Without a seed it follows the global generator, as SB3's algorithms do.
            entropy = np.random.randint(2**31, size=4) if seed is None else seed
            # Private twins of the two streams that SB3 draws from, so that a seed gives SB3's run: the action
            # space's, and the global one for epsilon's coins and the batches. New options use the first.
            self._rng, self._sb3_rng = np.random.default_rng(entropy), np.random.RandomState(entropy)

    def _policy_class(self) -> Any:
        name = self._stock_policies.get(self.policy_class)
        return self.policy_class if name is None else self.policy_aliases[name]

    def _policy_options(self) -> dict[str, Any]:
        """The options that shape the networks. Any that is on needs one of our policies."""
        return {"layer_norm": self.layer_norm}

    def _build_policy(self) -> None:
        self.policy_class, options = self._policy_class(), self._policy_options()
        for name in self.policy_kwargs.keys() & options.keys():
            raise ValueError(f"Pass `{name}` to {type(self).__name__} itself, not in `policy_kwargs`")
        if not issubclass(self.policy_class, Policy):
            if names := [name for name, value in options.items() if value and not self._suits_any_policy(value)]:
                raise ValueError(
                    f"The policy {self.policy_class.__name__} cannot honour `{'`, `'.join(names)}`. "
                    f"Derive it from `{type(self).__name__}.policy_aliases['MlpPolicy']`."
                )
            options = {}
        spaces_and_rate = self.observation_space, self.action_space, self.lr_schedule
        self.policy = self.policy_class(*spaces_and_rate, **checked("policy_kwargs", self.policy_kwargs), **options).to(
            self.device
        )

    def _suits_any_policy(self, option: Any) -> bool:
        return False

    @abstractmethod
    def _create_aliases(self) -> None: ...

    def _make_explorer(self) -> Explorer:
        if self.param_noise:
            discrete = self._space_kind is spaces.Discrete
            return ParameterNoise(self, self._networks()[0][0], self.param_noise_initial_std, discrete)
        return self.explorer or Explorer()

    # ---- The replay buffer

    @cached_property
    def replay_buffer(self) -> Any:  # type: ignore[override]
        """Built at first use, so that a model loaded to predict needs neither the memory nor, for HER, an env."""
        buffer = self._empty_buffer()
        if self.demonstrations is not None:
            buffer.demonstrations = demonstration_buffer(self.demonstrations, buffer)
        return buffer

    def _empty_buffer(self) -> Any:
        keywords, buffer_class = dict(self.replay_buffer_kwargs), self.replay_buffer_class or ReplayBuffer
        if issubclass(buffer_class, ReplayBuffer):
            keywords.update({name: getattr(self, name) for name in BUFFER_OPTIONS})
        elif issubclass(buffer_class, HerReplayBuffer):
            if self.env is None:
                raise ValueError("HerReplayBuffer needs the environment: pass `env=` when loading the model")
            keywords["env"] = self.env
        keywords.update(device=self.device, n_envs=self.n_envs, optimize_memory_usage=self.optimize_memory_usage)
        return buffer_class(self.buffer_size, self.observation_space, self.action_space, **keywords)

    def save_replay_buffer(self, path: Source) -> None:
        """Save the filled rows, priorities and demonstrations. A failed save leaves an earlier file whole.

        :param path: A path (``.pkl`` is added if it has no suffix, as in SB3) or a binary file object.
        """
        self._finish_step()
        buffer_files.save(self.replay_buffer, path)

    def load_replay_buffer(self, path: Source, truncate_last_traj: bool = True, *, allow_pickle: bool = True) -> None:
        """Load a buffer saved by this package or by SB3. The model's own ``n_steps``, ``gamma`` and priorities apply.

        :param path: A path or a binary file object.
        :param truncate_last_traj: For HER, end the last episode. ``False`` if the environment is still in it.
        :param allow_pickle: ``False`` refuses pickled buffers: SB3's, and those of your own buffer class.
        """
        self._finish_step()
        buffer = buffer_files.load(path, self._empty_buffer(), allow_pickle)
        self._check_buffer_options(type(buffer))
        buffer.device = self.device
        if isinstance(buffer, HerReplayBuffer):
            buffer.env = self.env
            if truncate_last_traj:
                buffer.truncate_last_trajectory()
        if self.demonstrations is not None:
            # The file's copy of the same demonstrations has their priorities; other ones give way to the model's.
            own, saved = demonstration_buffer(self.demonstrations, buffer), buffer.demonstrations
            same = saved and all(np.array_equal(getattr(own, n), getattr(saved, n)) for n in ("actions", "rewards"))
            buffer.demonstrations = saved if same else own
        self.replay_buffer = buffer

    # ---- Acting

    @abstractmethod
    def _choose(self, outputs: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """:meth:`_policy_outputs` -> actions as stored."""

    @abstractmethod
    def _target_distance(self) -> float:
        """How far parameter noise should move the policy."""

    def _add_action_noise(self, actions: np.ndarray, action_noise: ActionNoise | None) -> np.ndarray:
        return actions

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Actions for the environments, and the same as the buffer stores them."""
        if self._has_callbacks or self._watch is None:  # Nothing else can have changed the policy since the update.
            self._check_backend()
        masks = self._last_masks
        if self.num_timesteps < learning_starts and not self._pretrained_steps:
            actions = self._actions.random(self._rng, n_envs, masks)  # type: ignore[arg-type]
        elif self._overrides_predict and self.explorer is None and not self.param_noise:
            keywords = {} if masks is None else {"action_masks": masks}
            chosen = self.predict(self._last_obs, deterministic=False, **keywords)[0]  # type: ignore[arg-type]
            actions = self._actions.from_env(chosen, n_envs, "`predict`")
        else:
            progress, epsilon = self._current_progress_remaining, self.exploration_rate
            step = Step(self._last_obs, masks, n_envs, self.num_timesteps, progress, epsilon, self._rng, self)
            actions = self._explorer.act(step)
            if self.explorer is not None:
                actions = self._checked_exploration(actions, n_envs, f"The explorer `{type(self.explorer).__name__}`")
        actions = self._add_action_noise(actions, action_noise)
        if (expert := self._current_expert()) is not None:
            actions = self._let_expert_act(expert, actions, masks)
        return self._actions.to_env(actions), actions

    @abstractmethod
    def _checked_exploration(self, actions: Any, n_envs: int, source: str) -> np.ndarray:
        """A user's explorer's actions, as stored, or an error that names it."""

    def _greedy_actions(self, observations: Observations, masks: np.ndarray | None) -> np.ndarray:
        if self._fused is None and masks is None and _is_users(type(self.policy)._predict):
            # As in SB3, the policy's own `_predict` decides.
            return self._actions.from_env(self._predicted(observations), self.n_envs, "The policy")
        return self._choose(self._policy_outputs(observations, rng=self._rng if self.noisy else None), masks)

    def _predicted(self, observations: Observations) -> np.ndarray:
        return self.policy.predict(observations, deterministic=False)[0]

    def _probe_observations(self) -> tuple[Observations, Observations]:
        """Observations to measure parameter noise on: as the policy sees them, and raw."""
        if not self.replay_buffer.size():
            return self._last_obs, self._raw_observations()
        raw = any_buffer.sample_observations(self.replay_buffer, self.batch_size, self._rng)
        return raw if self._vec_normalize_env is None else self._vec_normalize_env.normalize_obs(raw), raw

    def _start_episode(self, env_index: int) -> None:
        self._explorer.reset(env_index)

    # ---- Learning

    @abstractmethod
    def _torch_update(self, batch: Batch) -> tuple[th.Tensor, dict[str, th.Tensor]]:
        """One gradient step on a batch of tensors. Returns the new priorities, and the scalars to log by name."""

    def _after_update(self) -> None:
        """Called after each gradient step."""

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Sample, take a gradient step and update the priorities, ``gradient_steps`` times."""
        fused = self._check_backend()
        self._prepare_updates()
        if fused is None:
            self.policy.set_training_mode(True)
        totals: dict[str, Any] = {}
        for _ in range(gradient_steps):
            batch = self._sample_batch(batch_size)
            self._mark_imitation(batch)
            priorities: Any
            if fused is None:
                priorities, logged = self._torch_update(batch.to_torch(self.policy.device))
            else:
                priorities, logged = fused.update(batch)
            if self.prioritized:
                self._update_priorities(batch, priorities if fused else priorities.cpu().numpy())
            self._n_updates += 1
            self._after_update()
            totals = {name: totals[name] + value for name, value in logged.items()} if totals else logged
        self._logged, self._logged_steps = totals, gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if self.device.type == "cpu":  # Reading them from a GPU would wait for it, so there they wait for the log.
            self._record_updates()

    def _prepare_updates(self) -> None:
        """Hand the current value of each option to the part that uses it."""
        self._update_learning_rate([optimizer for _, _, optimizer in self._networks()])

    def _sample_batch(self, batch_size: int) -> Batch:
        buffer, normalizer, beta = self.replay_buffer, self._vec_normalize_env, 1.0
        if isinstance(buffer, ReplayBuffer):
            buffer.n_steps, buffer.gamma = self.n_steps, self.gamma
        if not any_buffer.samples_as_ours(buffer):
            return any_buffer.batch_from_samples(buffer, batch_size, normalizer, self.gamma, self.expert is not None)
        if self.prioritized:
            beta = _value_at(self.priority_beta, self._current_progress_remaining)
            if not callable(self.priority_beta):
                beta = 1 - (1 - beta) * self._current_progress_remaining
            self.logger.record("train/priority_beta", beta)
        return buffer._sample_batch(
            batch_size, normalizer, self._sb3_rng, beta, 1 if self._pretraining else self.demo_ratio
        )

    def _update_priorities(self, batch: Batch, priorities: np.ndarray) -> None:
        self._check_converging(float(priorities.sum()))
        if batch.indices is not None:
            self.replay_buffer.update_priorities(batch.indices, priorities)

    def _check_converging(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise FloatingPointError(
                f"Training diverged at step {self.num_timesteps}: the loss is {loss}. "
                "Lower `learning_rate`, or scale the rewards and observations."
            )

    def _record_updates(self) -> dict[str, float]:
        means = {name: float(total) / self._logged_steps for name, total in self._logged.items()}
        self._logged = {}
        record = self.logger.record
        for name, value in means.items():
            record("train/" + name, value)
        self._check_converging(means.get("loss", 0.0))
        return means

    def dump_logs(self) -> None:
        self._record_updates()
        super().dump_logs()

    @staticmethod
    def _summary(loss: th.Tensor, values: th.Tensor, targets: th.Tensor) -> dict[str, th.Tensor]:
        values = values.detach()
        return {"loss": loss.detach(), "mean_q": values.mean(), "td_error": (targets - values).abs().mean()}

    # ---- Saving

    def _excluded_save_params(self) -> list[str]:
        rebuilt = [
            "_actions",
            "_explorer",
            "_rng",
            "_sb3_rng",
            "_logged",
            "_logged_steps",
            "_last_masks",
            "_overrides_predict",
        ]
        return [*super()._excluded_save_params(), *rebuilt, "param_noise_metric"]

    def _saved_attributes(self) -> dict[str, Any]:
        attributes = super()._saved_attributes()
        attributes["_had_noise_metric"] = self._had_noise_metric or self.param_noise_metric is not None
        attributes["_resumable"] = {
            "generators": [self._rng.bit_generator.state, self._sb3_rng.get_state()],
            "explorer": type(self._explorer).__name__,
            "explorer_state": self._explorer.get_state(),
        }
        return attributes

    def _before_first_step(self) -> None:
        self._check_backend()
        if self.param_noise and self._had_noise_metric and self.param_noise_metric is None:
            warnings.warn(
                "This model was trained with a `param_noise_metric`, which is not saved, and now goes on with the "
                "default distance. Pass it again when loading.",
                stacklevel=2,
            )
        super()._before_first_step()
