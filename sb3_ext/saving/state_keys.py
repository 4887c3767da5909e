"""The keys under which a model's file holds the state of its trainer's parts.

Each part has one entry in the file, ``_state.<part's key>``, which is a dict. ``PARTS`` lists every key of both
levels. Files never change, so a key stays in this table for ever, whatever the code comes to call the thing:

- To save a new part or a new value, add its key. Older files lack the key, and the part keeps its initial value.
- After renaming a trainer's attribute, change ``attribute``. After renaming a value, add its key to ``renamed``.
- When a value is no longer needed, move its key from ``keys`` to ``retired``.

Whatever the table lacks is an error, both in saving and in loading. So no rename can lose state in silence.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sb3_ext.utils.stateful import Stateful
from sb3_ext.utils.type_aliases import State


@dataclass(frozen=True)
class Part:
    """How files hold the state of one part of a trainer.

    :param attribute: The trainer's attribute that holds the part.
    :param keys: The keys of the part's state in a file.
    :param renamed: For each of those keys that the part's ``get_state`` calls otherwise, the name that it uses.
    :param retired: Keys that earlier releases wrote, and that loading ignores.
    """

    attribute: str
    keys: tuple[str, ...]
    renamed: Mapping[str, str] = field(default_factory=dict)
    retired: tuple[str, ...] = ()


PARTS = {
    # Every trainer has these.
    "generators": Part("generators", ("global", "private")),
    "driver": Part(
        "driver", ("steps", "episodes", "gaps"), renamed={"gaps": "autoreset_steps"}, retired=("refill_until",)
    ),
    "collector": Part("collector", ("masks",)),
    "names": Part("names", ("observations", "actions", "action_masks", "order")),
    "history": Part("history", ("steps", "step", "return", "length", "keywords")),
    "open_episodes": Part(
        "open_episodes", ("totals", "starts", "count"), renamed={"totals": "returns", "count": "n_vector_steps"}
    ),
    "memory": Part("memory", ("states", "starts")),
    # On-policy trainers.
    "open_rollout": Part("open_rollout", ("steps",)),
    "rollout_scaling": Part("rollout_scaling", ("n_steps",)),
    # Off-policy trainers.
    "scaling": Part(
        "observation_scaling",
        ("n_steps", "demonstrations_seen", "next_check"),
        retired=("sums", "sizes", "has_warned", "coarse_until"),
    ),
    "return_scaling": Part("return_scaling", ("goal", "next_goal_at", "first_update", "has_warned")),
    "conservatism": Part(
        "conservatism",
        (
            "last_update",
            "unit",
            "tightness",
            "actions_seen",
            "are_logs_broad",
            "trial_factor",
            "updates_since_trial",
            "auto_n_steps",
        ),
        renamed={"last_update": "last_offline_update", "unit": "value_unit", "actions_seen": "actions_checksum"},
    ),
    "warm_up": Part("warm_up", ("head_start", "chosen_by_auto", "added")),
    "behaviour": Part("behaviour", ("had_noise_metric", "noise", "noise_uses", "explorer_class", "explorer_state")),
    "loop_breaker": Part("loop_breaker", ("is_on", "n_steps", "n_rewards", "seen")),
    "imitation": Part(
        "imitation", ("had_expert", "had_demonstrations", "pretrained_steps", "expert_choices", "all_choices")
    ),
    "input_penalty": Part("input_penalty", ("suspects", "next_screen")),
    "clipping": Part("clipping", ("average", "has_warned")),
    # The trainer of SAC and TQC.
    "held_noise": Part("held_noise", ("draws", "steps_left")),
    "held_actions": Part("held_actions", ("draws", "steps_left")),
    "sde": Part("sde", ("exploration_mat", "exploration_matrices")),
}

# Format 1 had no entry per part. This maps each of its entries, with "/" before a key inside the entry, to a part's
# key and a key of that part's state.
FORMAT_1 = {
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
    "_conservatism/last_update": ("conservatism", "last_update"),
    "_conservatism/unit": ("conservatism", "unit"),
    "_scaling/sums": ("scaling", "sums"),
    "_scaling/sizes": ("scaling", "sizes"),
    "_scaling/demonstrations_seen": ("scaling", "demonstrations_seen"),
    "_scaling/has_warned": ("scaling", "has_warned"),
}
_ENTRY_PREFIX = "_state."


# ---- Between a trainer's parts and the keys


def gather_states(trainer: object) -> dict[str, State]:
    """Return the state of each of a trainer's ``Stateful`` parts, with the keys that files use."""
    part_keys = {part.attribute: part_key for part_key, part in PARTS.items()}
    states = {}
    for attribute, owner in vars(trainer).items():
        if not isinstance(owner, Stateful):
            continue
        if attribute not in part_keys:
            raise _missing_from_table(f"The trainer's part `{attribute}`")
        part_key = part_keys[attribute]
        states[part_key] = _with_file_keys(owner.get_state(), PARTS[part_key])
    return states


def restore_states(trainer: object, states: Mapping[str, State]) -> None:
    """Give a trainer's parts their states from ``gather_states`` or from a file. Raise for a key that is unknown."""
    for part_key, state in states.items():
        if part_key not in PARTS:
            raise _unknown_in_file(entry_of(part_key))
        own_state = _with_own_names(state, part_key)
        owner = vars(trainer).get(PARTS[part_key].attribute)
        if owner is not None:  # Not every kind of trainer has every part.
            owner.set_state(own_state)


def _with_file_keys(state: State, part: Part) -> State:
    key_of = {part.renamed.get(key, key): key for key in part.keys}
    for name in state:
        if name not in key_of:
            raise _missing_from_table(f"`{name}` in the state of the trainer's part `{part.attribute}`")
    return {key_of[name]: value for name, value in state.items()}


def _with_own_names(state: State, part_key: str) -> State:
    part = PARTS[part_key]
    own_state = {}
    for key, value in state.items():
        if key in part.keys:
            own_state[part.renamed.get(key, key)] = value
        elif key not in part.retired:
            raise _unknown_in_file(f"{entry_of(part_key)}.{key}")
    return own_state


def _missing_from_table(subject: str) -> LookupError:
    return LookupError(
        f"{subject} has no key in saved files. Add one to `PARTS` in {__name__}, or if this is a new name for "
        "something that files already hold, give the new name to the old key there."
    )


def _unknown_in_file(key: str) -> ValueError:
    return ValueError(
        f"The file holds training state under the key {key!r:.100}, which this version of sb3_ext does not know. "
        "If a newer version wrote the file, upgrade sb3_ext."
    )


# ---- Between the keys and a file's entries


def entry_of(part: str) -> str:
    """Return the name of the file's entry for the part with this key."""
    return _ENTRY_PREFIX + part


def as_entries(states: Mapping[str, object]) -> dict[str, object]:
    """Turn the result of ``gather_states`` into entries of a file."""
    return {entry_of(part): state for part, state in states.items()}


def take_states(entries: State) -> dict[str, State]:
    """Remove the parts' states from a file's entries, in any format, and return them for ``restore_states``.

    What remains in ``entries`` are the model's attributes.
    """
    states = {}
    for name in list(entries):
        if name.startswith(_ENTRY_PREFIX):
            states[name.removeprefix(_ENTRY_PREFIX)] = entries.pop(name) or {}

    format_1_names = {path.partition("/")[0] for path in FORMAT_1}
    format_1_entries = {name: entries.pop(name) for name in entries.keys() & format_1_names}
    for path, (part, key) in FORMAT_1.items():
        outer_name, _, name = path.rpartition("/")
        holder = format_1_entries
        if outer_name:
            holder = format_1_entries.get(outer_name) or {}
        if name in holder:
            states.setdefault(part, {})[key] = holder[name]
    return states
