"""Where the state of a model's parts stands among the entries of a file. These keys are part of the format."""

from typing import Any

# An entry's name, with "/" for a key inside it -> the part, and the key in its state.
KEYS = {
    "_rollout_steps": ("driver", "steps"),
    "_rollout_episodes": ("driver", "episodes"),
    "_rollout_gaps": ("driver", "gaps"),
    "_refill_until": ("driver", "refill_until"),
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
_PLACES = {source: path for path, source in KEYS.items()}


def as_entries(states: dict[str, dict[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for part, state in states.items():
        for key, value in state.items():
            outer, _, name = _PLACES[part, key].rpartition("/")
            (entries.setdefault(outer, {}) if outer else entries)[name] = value
    return entries


def take_states(entries: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The inverse. It removes what it takes, which leaves the model's attributes."""
    taken = {name: entries.pop(name) for name in entries.keys() & {path.partition("/")[0] for path in KEYS}}
    states: dict[str, dict[str, Any]] = {}
    for path, (part, key) in KEYS.items():
        outer, _, name = path.rpartition("/")
        if name in (holder := (taken.get(outer) or {}) if outer else taken):
            states.setdefault(part, {})[key] = holder[name]
    return states
