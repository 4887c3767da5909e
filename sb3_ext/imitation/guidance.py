"""Where an expert and demonstrations enter off-policy training.

They do so in three ways, each with its own schedule:

- The expert acts in place of the agent, with the probability ``expert_prob``.
- A target uses the expert's next action in place of the best one, with the probability ``expert_target_prob``.
- A cloning loss, with the weight ``bc_weight``, pulls the policy towards the expert's or the demonstrated action.

For the last two, ``Imitation.mark`` adds fields to a batch, and the update rule reads them.
"""

import numpy as np

from sb3_ext.envs.observations import select_rows
from sb3_ext.exploration.explorer import Step
from sb3_ext.imitation.conservatism import Conservatism
from sb3_ext.imitation.expert import Expert
from sb3_ext.memory.episode_memory import Memory
from sb3_ext.replay.batch import Batch
from sb3_ext.schedules import Schedule, linear, schedule_value
from sb3_ext.settings import Settings
from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import Observations, State

# By default the expert hands over during the first half of training, and the second half is the agent's own.
_DEFAULT_EXPERT_PROB = linear(0.5, 0.0, until=0.5)
_DEFAULT_BC_WEIGHT = linear(1.0, 0.0, until=0.5)
# A schedule at zero may rise again, so it is checked at this many points over the rest of the run.
_POINTS_AHEAD = 21
# For each option, the sources of which it needs at least one.
_SOURCES_NEEDED = {
    "expert_prob": ("expert",),
    "expert_target_prob": ("expert",),
    "bc_weight": ("expert", "demonstrations"),
    "q_filter": ("expert", "demonstrations"),
    "pretrain_steps": ("demonstrations",),
}


class Imitation(Stateful):
    """Lets the expert act, and marks batches for the cloning loss and for targets that follow the expert."""

    state_names = ("had_expert", "had_demonstrations", "pretrained_steps", "expert_choices", "all_choices")

    def __init__(self, settings: Settings, conservatism: Conservatism, memory: Memory):
        self.settings = settings
        self.conservatism = conservatism
        self.memory = memory
        self.expert: Expert | None = None
        # Files hold neither the expert nor the demonstrations, so these tell a resumed run what it lacks.
        self.had_expert = False
        self.had_demonstrations = False
        self.pretrained_steps = 0  # How many of the `pretrain_steps` have been taken.
        self.is_pretraining = False
        # The number of actions since the last log: the expert's, and all.
        self.expert_choices = 0
        self.all_choices = 0

    def get_state(self) -> State:
        """Return the state, in which a source counts as soon as it is given, even before the first run."""
        return {
            **super().get_state(),
            "had_expert": self.had_expert or self.expert is not None or self.settings.expert is not None,
            "had_demonstrations": self.had_demonstrations or self.settings.demonstrations is not None,
        }

    def _schedule_values(self, progress: float) -> tuple[float, float, float]:
        """Return ``expert_prob``, ``expert_target_prob`` and ``bc_weight`` at this remaining progress."""
        settings = self.settings
        expert_prob_schedule = _DEFAULT_EXPERT_PROB if settings.expert_prob is None else settings.expert_prob
        expert_prob = schedule_value(expert_prob_schedule, progress)

        target_prob = expert_prob
        if settings.expert_target_prob is not None:
            target_prob = schedule_value(settings.expert_target_prob, progress)

        bc_weight_schedule: Schedule
        if settings.bc_weight is not None:
            bc_weight_schedule = settings.bc_weight
        elif self.conservatism.has_learned and self.expert is None:
            bc_weight_schedule = 0.0  # After `learn_offline`, the policy may be far better than its logs.
        else:
            bc_weight_schedule = _DEFAULT_BC_WEIGHT
        return expert_prob, target_prob, schedule_value(bc_weight_schedule, progress)

    # ---- Checks

    def check_settings(self) -> None:
        """Raise if an option is set without the expert or the demonstrations that it needs."""
        state = self.get_state()
        for option, sources in _SOURCES_NEEDED.items():
            if getattr(self.settings, option) and not any(state[f"had_{source}"] for source in sources):
                keywords = " or ".join(f"`{source}=`" for source in sources)
                raise ValueError(f"`{option}` has no effect without {keywords}")

    def check_run(self, has_demonstrations: bool, num_timesteps: int, progress: float) -> None:
        """Raise if a run has lost a source that it still needs, or has gained an expert that would have no effect."""
        has_expert = self.expert is not None
        if has_expert and not self.had_expert:
            self._check_new_expert(num_timesteps, progress)
        if self.had_expert and not has_expert:
            self._check_lost_expert(has_demonstrations, progress)
        if self.had_demonstrations and not has_demonstrations and self.settings.demo_ratio > 0:
            raise ValueError(
                "This model was trained with demonstrations, which are not saved with it. Call `load_replay_buffer` "
                "or pass `demonstrations=` when loading, or pass `demo_ratio=0` to go on without them."
            )

    def _are_schedules_active(self, progress: float) -> np.ndarray:
        """Return for each of the three ``_schedule_values`` whether it is above zero anywhere from here to the end."""
        points = np.linspace(progress, 0, _POINTS_AHEAD).tolist()
        return np.any([self._schedule_values(point) for point in points], axis=0)

    def _check_new_expert(self, num_timesteps: int, progress: float) -> None:
        has_effect = self._are_schedules_active(progress).any()
        if num_timesteps and not has_effect:
            raise ValueError(
                "The new `expert` has no effect: its schedules are at zero this far into training. Set "
                "`expert_prob` and `bc_weight`, or start them anew with `reset_num_timesteps=True`."
            )

    def _check_lost_expert(self, has_demonstrations: bool, progress: float) -> None:
        expert_acts, expert_sets_targets, clones = self._are_schedules_active(progress)
        needs_expert = {
            "expert_prob": expert_acts,
            "bc_weight": clones and not has_demonstrations,
            # If this is not set, it follows `expert_prob`.
            "expert_target_prob": expert_sets_targets and self.settings.expert_target_prob is not None,
        }
        remedies = [f"{option}=0" for option, is_needed in needs_expert.items() if is_needed]
        if remedies:
            raise ValueError(
                "This model was trained with an expert, whose schedules are still above zero. Experts are not "
                f"saved: pass `expert=` when loading, or `{', '.join(remedies)}` to go on without one."
            )

    def start_run(self, has_demonstrations: bool, num_timesteps: int, progress: float) -> None:
        """Check the run, and note which sources it has."""
        self.check_run(has_demonstrations, num_timesteps, progress)
        self.had_expert = self.had_expert or self.expert is not None
        self.had_demonstrations = self.had_demonstrations or has_demonstrations

    # ---- Acting

    def let_expert_act(self, actions: np.ndarray, raw_observations: Observations, step: Step) -> np.ndarray:
        """Return ``actions`` with each environment's replaced by the expert's, with probability ``expert_prob``."""
        assert self.expert is not None
        expert_prob, _, _ = self._schedule_values(step.progress_remaining)
        is_experts_turn = step.rng.random(len(actions)) < expert_prob
        n_expert_turns = int(np.count_nonzero(is_experts_turn))
        if n_expert_turns:
            masks = None if step.action_masks is None else step.action_masks[is_experts_turn]
            actions = actions.copy()
            actions[is_experts_turn] = self.expert(select_rows(raw_observations, is_experts_turn), masks)
        self.expert_choices += n_expert_turns
        self.all_choices += len(actions)
        step.log("expert_prob", expert_prob)
        step.log("expert_share", self.expert_choices / self.all_choices)
        return actions

    def restart_counts(self) -> None:
        """Start counting anew for ``rollout/expert_share``, after the log was written."""
        self.expert_choices = 0
        self.all_choices = 0

    # ---- Updating

    def mark(self, batch: Batch, progress: float, rng: np.random.Generator) -> None:
        """Add to ``batch`` which targets follow the expert's next action, and which actions to clone."""
        expert = self.expert
        batch_size = len(batch.rewards)
        _, target_prob, bc_weight = self._schedule_values(progress)

        if expert is not None and target_prob > 0:
            is_drawn = rng.random(batch_size) < target_prob
            needs_next_action = batch.discounts * batch.weights > 0
            batch.follows_expert = is_drawn & needs_next_action
            batch.next_expert_actions = np.zeros_like(batch.actions)
            next_observations = self.memory.plain(batch.raw_next_observations)  # type: ignore[arg-type]
            expert.fill(batch.next_expert_actions, batch.follows_expert, next_observations, batch.next_masks)

        if bc_weight > 0:
            # A demonstration is cloned from its own action, and any other sample from the expert's, if there is one.
            indices = batch.indices  # Those of demonstrations are negative.
            is_demonstration = np.zeros(batch_size, bool) if indices is None else np.asarray(indices) < 0
            batch.expert_actions = batch.actions.copy()
            batch.cloning_weights = np.float32(bc_weight) * (is_demonstration | (expert is not None))
            if expert is not None:
                observations = self.memory.plain(batch.raw_observations)  # type: ignore[arg-type]
                expert.fill(batch.expert_actions, ~is_demonstration, observations, batch.masks)
