"""The trial that ends ``learn_offline`` on broad logs, in which the logs choose the weight of the penalty.

No one weight suits all logs. With a few states and many rows in each, the usual one only copies the logged controller.
With few rows, it lets the policy follow the errors of its values. So the trained policy's return is estimated, the
model goes on learning under a looser or a tighter penalty, and the policy with the better estimate is kept.
The choice is between two finished policies, because the results of one weight vary from run to run.
"""

import math

from gymnasium import spaces

from sb3_ext.algorithms.hooks import OffPolicyHooks
from sb3_ext.datasets.transitions import Transitions, checked_transitions
from sb3_ext.evaluation.snapshots import Snapshot
from sb3_ext.offline.decisions import MAX_RAW_ENTRIES
from sb3_ext.offline.estimation import Estimate, estimate_on
from sb3_ext.training.off_policy import OffPolicyTrainer

# The factors on the penalty, found by trial. A model starts at 1, and each trial may move it to a neighbour.
_FACTORS = (0.3, 1.0, 3.0)
# The estimates sample a logged step for each update since the last trial, and at least this many if there are.
_MIN_SAMPLE_SIZE = 6000
# A trial waits for this many updates since the last one. On short logs, values can run away in a few hundred more.
_MIN_UPDATES = 300
# The trial repeats this last share of those updates, and of the schedules.
_REPEATED_SHARE = 0.5


def try_other_penalty(model: OffPolicyHooks) -> None:
    """Hold a trial if one is due. Unless the other penalty wins, the model keeps the policy that it has now."""
    trainer = model._trainer
    conservatism = trainer.conservatism
    if not _is_trial_due(trainer):
        return
    logs = _logged_transitions(trainer)
    n_updates = conservatism.updates_since_trial
    max_steps = max(n_updates, _MIN_SAMPLE_SIZE)
    try:
        before = estimate_on(model, logs, max_steps=max_steps)
    except ValueError:  # Some logs can be learnt from but give no estimate, such as endless ones with `gamma=1`.
        return

    old_factor = conservatism.trial_factor
    new_factor = factor_to_try(old_factor, before)
    if new_factor != old_factor:
        snapshot = Snapshot(model)
        has_won = False
        try:
            conservatism.trial_factor = new_factor
            _repeat_end_of_run(model, round(_REPEATED_SHARE * n_updates))
            after = estimate_on(model, logs, max_steps=max_steps, earlier=before)
            has_won = wins(after, before, is_looser=new_factor < old_factor)
        finally:  # Ctrl-C must not leave a policy that nothing has checked.
            if not has_won:
                snapshot.restore(model)
                conservatism.trial_factor = old_factor
    conservatism.updates_since_trial = 0
    model.logger.record("train/conservatism_factor", conservatism.trial_factor)


def factor_to_try(factor: float, estimate: Estimate) -> float:
    """Choose the factor to try after ``factor`` has given a policy with this estimate. The same one means no trial."""
    if estimate.reason is None and factor > min(_FACTORS):
        return max(other for other in _FACTORS if other < factor)
    if estimate.interval[0] > estimate.logged:  # False for NaN.
        return factor  # The policy is sure to beat the logs, and can be loosened no further.
    return min((other for other in _FACTORS if other > factor), default=factor)


def wins(new: Estimate, old: Estimate, is_looser: bool) -> bool:
    """Return whether a trial's policy replaces the old one. A looser one must also be sure to beat the logs."""
    if is_looser and (new.reason is not None or new.interval[0] <= new.logged):
        return False
    return _cautious_return(new) >= _cautious_return(old)  # If the logs can judge neither, the tighter one wins.


def _cautious_return(estimate: Estimate) -> float:
    """Return a figure twice as far below the interval's middle as its lower end, or minus infinity without one.

    The estimate comes from the logs that the policy has learnt from, so it flatters a policy that follows their luck.
    Such a policy rests on few rows, which shows in a wide interval.
    """
    lower_end, upper_end = estimate.interval
    return -math.inf if math.isnan(lower_end) else lower_end - (upper_end - lower_end) / 2


def _is_trial_due(trainer: OffPolicyTrainer) -> bool:
    """Return whether there is a penalty to choose, and the logs and the length of the run allow a trial."""
    conservatism = trainer.conservatism
    if not trainer.settings.conservatism or not conservatism.are_logs_broad:
        return False
    # The critic would see images through each policy's own features, so its two estimates would not compare.
    has_images = spaces.flatdim(trainer.observation_space) > MAX_RAW_ENTRIES
    return not has_images and conservatism.updates_since_trial >= _MIN_UPDATES


def _logged_transitions(trainer: OffPolicyTrainer) -> Transitions:
    """Read the demonstrations back from their buffer, without any memory traces."""
    logs = checked_transitions(
        trainer.demonstrations, trainer.input_space, trainer.actions, trainer.settings.use_masking
    )
    return logs._replace(
        observations=trainer.memory.plain(logs.observations),
        next_observations=trainer.memory.plain(logs.next_observations),
    )


def _repeat_end_of_run(model: OffPolicyHooks, n_updates: int) -> None:
    """Take updates that count as no steps, while the schedules run through their last part again."""
    trainer = model._trainer
    try:
        for n_left in reversed(range(n_updates)):
            trainer.driver.interrupt.check()
            trainer.settings.progress_remaining = _REPEATED_SHARE * n_left / n_updates
            model.train(gradient_steps=1, batch_size=model.batch_size)
    finally:
        trainer.settings.progress_remaining = 0.0
