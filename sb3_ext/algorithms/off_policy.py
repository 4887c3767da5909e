"""The options that all off-policy algorithms share, and their one update loop."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv, TrainFrequencyUnit

from sb3_ext._checks import checked
from sb3_ext.algorithms.acting import Acting
from sb3_ext.algorithms.base import UnsupportedSpaceError
from sb3_ext.algorithms.replaying import Replaying
from sb3_ext.exploration.explorer import Explorer
from sb3_ext.policies.base import Policy
from sb3_ext.replay.batch import Batch
from sb3_ext.schedules import ScheduleLike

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


class OffPolicy(Acting, Replaying):
    """The base of every off-policy algorithm here. The arguments up to ``device`` are SB3's.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or a policy class.
    :param env: The environment, or its id.
    :param learning_rate: The optimiser's step size (schedule).
    :param buffer_size: How many transitions the replay buffer keeps.
    :param learning_starts: Random steps before the first update.
    :param batch_size: Transitions in each gradient step.
    :param tau: How far the target network moves at each of its updates; 1 is a hard copy.
    :param gamma: The discount factor.
    :param train_freq: Steps between two rounds of updates, or ``(n, "episode")``.
    :param gradient_steps: Gradient steps in each round; -1 takes as many as environment steps.
    :param n_steps: How many rewards a target sums before it bootstraps.
    :param replay_buffer_class: Another buffer than :class:`sb3_ext.replay.ReplayBuffer`, such as SB3's for HER.
    :param replay_buffer_kwargs: Keywords for the buffer's class.
    :param optimize_memory_usage: Store an observation once, and not again as the previous step's next one.
    :param stats_window_size: How many of the latest episodes the logged means cover.
    :param tensorboard_log: A folder for TensorBoard's files; ``None`` writes none.
    :param policy_kwargs: Keywords for the policy class, such as ``net_arch`` or ``optimizer_class``.
    :param verbose: 0 prints nothing, and 1 prints the logs.
    :param seed: Seeds the weights, the exploration, the sampling and the environment.
    :param device: A torch device; ``"auto"`` takes a GPU if there is one.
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

    _instead: ClassVar[str]
    # SB3's policy classes, and the names of ours that stand in for them.
    _stock_policies: ClassVar[dict[type, str]] = {}

    layer_norm: bool | None
    q_filter: bool
    expert_margin: float

    max_grad_norm = None
    # What `save` wrote of the generator and the explorer, until they exist again.
    _resumable: dict[str, Any] | None = None

    def __init__(
        self,
        policy: Any,
        env: GymEnv | str,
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
                support_multi_env=True,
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
            self.replay_buffer  # noqa: B018  A new model builds it now, so that its errors come at once.

    @classmethod
    def _option_names(cls) -> set[str]:
        return super()._option_names() | (_SB3_ARGUMENTS - {"action_noise"})

    # ---- Set-up

    def _setup_model(self) -> None:
        self._check_arguments()
        self._current_expert()
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        if vars(self).get("replay_buffer") is None:
            vars(self).pop("replay_buffer", None)
        self._build_policy()
        self._create_aliases()
        self._setup_acting()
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

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed SB3's generators and the model's own, which drive exploration and sampling."""
        super().set_random_seed(seed)
        if seed is not None or not hasattr(self, "_rng"):
            self._seed_own_generators(seed)

    def _seed_own_generators(self, seed: int | None) -> None:
        # Without a seed they follow the global generator, as SB3's algorithms do.
        entropy = np.random.randint(2**31, size=4) if seed is None else seed
        # Private twins of the two streams that SB3 draws from, so that a seed gives SB3's run: the action space's,
        # and the global one for epsilon's coins and the batches. New options use the first.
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
        keywords = checked("policy_kwargs", self.policy_kwargs)
        if issubclass(self.policy_class, Policy):
            keywords.update(options)
        policy = self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **keywords)
        self.policy = policy.to(self.device)
        for network, _, _ in self._networks():
            built = getattr(network, "options", {})
            for name, value in options.items():
                if value and built.get(name) != value and not self._suits_any_policy(value):
                    raise ValueError(
                        f"The policy {self.policy_class.__name__} cannot honour `{name}`. Derive it from "
                        f"`{type(self).__name__}.policy_aliases['MlpPolicy']`, and let that build its networks."
                    )

    def _suits_any_policy(self, option: Any) -> bool:
        return False

    @abstractmethod
    def _create_aliases(self) -> None: ...

    # ---- Learning

    @abstractmethod
    def _torch_update(self, batch: Batch) -> tuple[th.Tensor, dict[str, th.Tensor]]:
        """One gradient step on a batch of tensors. Returns the new priorities, and the scalars to log by name."""

    def _after_update(self) -> None:
        """Called after each gradient step."""

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Sample, take a gradient step and update the priorities, ``gradient_steps`` times."""
        fused = self._fused if self._undisturbed else self._check_backend()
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
        # Reading them from a GPU would wait for it, so during `learn` they wait for the log.
        if self.device.type == "cpu" or not self._in_learn:
            self._record_updates()

    def _prepare_updates(self) -> None:
        """Hand the current value of each option to the part that uses it."""
        self._update_learning_rate([optimizer for _, _, optimizer in self._networks()])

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

    def _after_last_step(self) -> None:
        self._record_updates()

    def dump_logs(self) -> None:
        self._record_updates()
        super().dump_logs()

    @staticmethod
    def _summary(loss: th.Tensor, values: th.Tensor, targets: th.Tensor) -> dict[str, th.Tensor]:
        values = values.detach()
        return {"loss": loss.detach(), "mean_q": values.mean(), "td_error": (targets - values).abs().mean()}

    # ---- Saving

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_rng", "_sb3_rng", "_logged", "_logged_steps"]

    def _saved_attributes(self) -> dict[str, Any]:
        attributes = super()._saved_attributes()
        attributes["_resumable"] = {
            "generators": [self._rng.bit_generator.state, self._sb3_rng.get_state()],
            "explorer": type(self._explorer).__name__,
            "explorer_state": self._explorer.get_state(),
        }
        return attributes
