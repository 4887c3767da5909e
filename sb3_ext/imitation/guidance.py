"""Where an expert and demonstrations enter training: they replace some actions, and mark batches."""

import numpy as np

from sb3_ext.envs.observations import take
from sb3_ext.exploration.explorer import Step
from sb3_ext.imitation.conservatism import Conservatism
from sb3_ext.imitation.expert import Expert
from sb3_ext.memory.episode_memory import Memory
from sb3_ext.replay.batch import Batch
from sb3_ext.schedules import _value_at, linear
from sb3_ext.settings import Settings
from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import Observations, State

# The expert hands over during the first half of training, and the second half is the agent's own.
_ACTING = linear(0.5, 0.0, until=0.5)
_CLONING = linear(1.0, 0.0, until=0.5)
_POINTS_AHEAD = 21  # A schedule may rise again later in the run.
_NEEDS = {
    "expert_prob": ("expert",),
    "expert_target_prob": ("expert",),
    "bc_weight": ("expert", "demonstrations"),
    "q_filter": ("expert", "demonstrations"),
    "pretrain_steps": ("demonstrations",),
}


class Imitation(Stateful):
    state_names = ("had_expert", "had_demonstrations", "pretrained_steps", "expert_choices", "all_choices")

    def __init__(self, settings: Settings, conservatism: Conservatism, memory: Memory):
        self.settings, self.conservatism, self.memory = settings, conservatism, memory
        self.expert: Expert | None = None
        self.had_expert = self.had_demonstrations = False  # So that a resumed run can tell what it lacks.
        self.pretrained_steps, self.is_pretraining = 0, False
        self.expert_choices = self.all_choices = 0  # Since the last log.

    def get_state(self) -> State:
        return {
            **super().get_state(),
            "had_expert": self.had_expert or self.expert is not None or self.settings.expert is not None,
            "had_demonstrations": self.had_demonstrations or self.settings.demonstrations is not None,
        }

    def check_settings(self) -> None:
        state = self.get_state()
        for option, sources in _NEEDS.items():
            if getattr(self.settings, option) and not any(state[f"had_{source}"] for source in sources):
                raise ValueError(f"`{option}` has no effect without {' or '.join(f'`{name}=`' for name in sources)}")

    def _levels(self, progress: float) -> tuple[float, float, float]:
        """The probabilities that the expert acts and that a target follows it, and the weight of cloning."""
        settings = self.settings
        acting = _value_at(_ACTING if settings.expert_prob is None else settings.expert_prob, progress)
        targets = acting if settings.expert_target_prob is None else _value_at(settings.expert_target_prob, progress)
        # Logs that were learned from are no model to copy: the policy may be far better than they are.
        cloning = 0.0 if self.conservatism.has_learned and self.expert is None else _CLONING
        return acting, targets, _value_at(cloning if settings.bc_weight is None else settings.bc_weight, progress)

    def check_run(self, has_demonstrations: bool, num_timesteps: int, progress: float) -> None:
        """Refuse a run that has lost what it still needs, or has gained an expert in vain."""
        has_expert = self.expert is not None
        if has_expert != self.had_expert:
            ahead = [self._levels(point) for point in np.linspace(progress, 0, _POINTS_AHEAD).tolist()]
            acts, sets_targets, is_cloned = np.any(ahead, axis=0)
            if has_expert and num_timesteps and not (acts or sets_targets or is_cloned):
                raise ValueError(
                    "The new `expert` has no effect: its schedules are at zero this far into training. Set "
                    "`expert_prob` and `bc_weight`, or start them anew with `reset_num_timesteps=True`."
                )
            needs = {"expert_prob": acts, "bc_weight": is_cloned and not has_demonstrations}
            needs["expert_target_prob"] = sets_targets and self.settings.expert_target_prob is not None
            if not has_expert and (zeros := [f"{name}=0" for name, is_needed in needs.items() if is_needed]):
                raise ValueError(
                    "This model was trained with an expert, whose schedules are still above zero. Experts are not "
                    f"saved: pass `expert=` when loading, or `{', '.join(zeros)}` to go on without one."
                )
        if self.had_demonstrations and not has_demonstrations and self.settings.demo_ratio > 0:
            raise ValueError(
                "This model was trained with demonstrations, which are not saved with it. Call `load_replay_buffer` "
                "or pass `demonstrations=` when loading, or pass `demo_ratio=0` to go on without them."
            )

    def start_run(self, has_demonstrations: bool, num_timesteps: int, progress: float) -> None:
        self.check_run(has_demonstrations, num_timesteps, progress)
        self.had_expert = self.had_expert or self.expert is not None
        self.had_demonstrations = self.had_demonstrations or has_demonstrations

    def let_expert_act(self, actions: np.ndarray, raw_observations: Observations, step: Step) -> np.ndarray:
        assert self.expert is not None
        probability, masks = self._levels(step.progress_remaining)[0], step.action_masks
        rows = step.rng.random(len(actions)) < probability
        n_chosen = int(np.count_nonzero(rows))
        if n_chosen:
            actions = actions.copy()
            actions[rows] = self.expert(take(raw_observations, rows), None if masks is None else masks[rows])
        self.expert_choices += n_chosen
        self.all_choices += len(actions)
        step.log("expert_prob", probability)
        step.log("expert_share", self.expert_choices / self.all_choices)
        return actions

    def restart_counts(self) -> None:
        self.expert_choices = self.all_choices = 0

    def mark(self, batch: Batch, progress: float, rng: np.random.Generator) -> None:
        """Say which targets follow the expert's next action, and what to clone."""
        expert, size, (_, probability, weight) = self.expert, len(batch.rewards), self._levels(progress)
        if expert is not None and probability > 0:
            batch.follows_expert = (rng.random(size) < probability) & (batch.discounts * batch.weights > 0)
            batch.next_expert_actions = np.zeros_like(batch.actions)
            seen = self.memory.plain(batch.raw_next_observations)  # type: ignore[arg-type]
            expert.fill(batch.next_expert_actions, batch.follows_expert, seen, batch.next_masks)
        if weight > 0:  # A demonstration is cloned from its own action, any other sample from the expert's.
            demonstrated = np.zeros(size, bool) if batch.indices is None else np.asarray(batch.indices) < 0
            batch.expert_actions = batch.actions.copy()
            batch.cloning_weights = np.float32(weight) * (demonstrated | (expert is not None))
            if expert is not None:
                seen = self.memory.plain(batch.raw_observations)  # type: ignore[arg-type]
                expert.fill(batch.expert_actions, ~demonstrated, seen, batch.masks)
