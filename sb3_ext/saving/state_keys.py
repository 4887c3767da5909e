"""Where the state of a model's parts stands among the entries of a file."""

from collections.abc import Mapping
from typing import Any

_PREFIX = "_state."  # And then the part's name.
# Format 1 had names of its own: an entry's, with "/" for a key inside it -> the part, and the key in its state.
FORMAT_1 = {
    "_rollout_steps": ("driver", "steps"),
    "_rollout_episodes": ("driver", "episodes"),
    "_rollout_gaps": ("driver", "gaps"),
    "_refill_until": ("driver", "refill_until"),  # No longer used.
    "_global_generators": ("generators", "global"),
    "_resumable/generators": ("generators", "private"),
    "_resumable/explorer": ("behaviour", "explorer_class"),
    "_resumable/explorer_state": ("behaviour", "explorer_state"),
    "_had_noise_metric": ("behaviour", "had_noise_metric"),
    "_had_expert": ("imitation", "had_expert"),
    "_had_demonstrations": ("imitation", "had_demonstrations"),
    "_pretrained_steps": ("imitation", "pretrained_steps"),
    "_expert_choices": ("imitation", "expert_choices"),
    "_all_choices": ("imitation", "all_choices"),
    "_clipped_mass": ("clipping", "average"),
    "_warned_of_clipping": ("clipping", "has_warned"),
    "_open_rollout": ("open_rollout", "steps"),
    **{f"_conservatism/{key}": ("conservatism", key) for key in ("last_update", "unit")},
    **{f"_scaling/{key}": ("scaling", key) for key in ("sums", "sizes", "demonstrations_seen", "has_warned")},
}


def entry_of(part: str) -> str:
    return _PREFIX + part


def as_entries(states: Mapping[str, object]) -> dict[str, object]:
    return {entry_of(part): state for part, state in states.items()}


def take_states(entries: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The inverse, for every format. It removes what it takes, which leaves the model's attributes."""
    states = {name.removeprefix(_PREFIX): entries.pop(name) or {} for name in [*entries] if name.startswith(_PREFIX)}
    taken = {name: entries.pop(name) for name in entries.keys() & {path.partition("/")[0] for path in FORMAT_1}}
    for path, (part, key) in FORMAT_1.items():
        outer, _, name = path.rpartition("/")
        if name in (holder := (taken.get(outer) or {}) if outer else taken):
            states.setdefault(part, {})[key] = holder[name]
    return states
