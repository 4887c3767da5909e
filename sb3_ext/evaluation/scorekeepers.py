"""Telling when an environment's episode is really over, and what its return is.

``done`` does not say so. Atari's life wrapper reports it for each lost life, and then ignores the reset. Nor does
``info["episode"]``: it is rounded, and it is missing where a wrapper outside the ``Monitor`` ends the episode.
"""

from typing import NamedTuple

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.envs.any_env import NOT_IMPLEMENTED
from sb3_ext.envs.gymnasium_vector import FromVectorEnv
from sb3_ext.envs.step_results import Info
from sb3_ext.evaluation.single_envs import SingleEnv, single_envs

# Wrappers are recognised by an attribute and not by their class, because many projects have their own copies of them.
_MONITOR_ATTRIBUTE = "get_episode_rewards"  # SB3's `Monitor`.
_LIFE_WRAPPER_ATTRIBUTE = "was_real_done"  # SB3's `EpisodicLifeEnv`.
_STATISTICS_ATTRIBUTE = "_stats_key"  # Gymnasium's `RecordEpisodeStatistics`.


class Scorekeeper:
    """Follows one environment, and adds up the rewards of its steps.

    When the environment is done, ``before_reset`` is called before its automatic reset, if the vector environment has a
    hook for that moment. The loop then calls ``final_return``.

    :param env: None if the single environment cannot be reached.
    """

    def __init__(self, env: SingleEnv | None):
        self.env = env
        self._life_wrapper = None
        if env is not None and env.has(_LIFE_WRAPPER_ATTRIBUTE):
            self._life_wrapper = env.starting_at(_LIFE_WRAPPER_ATTRIBUTE)
        self._total = 0.0
        self._saw_the_end = False  # Whether `before_reset` has been called in this episode.
        self._lives_left: int | None = None  # None if the game was over when the environment was last done.
        #: Whether the automatic reset after the latest episode has started a new one.
        self.has_restarted = True

    def prepare_reset(self) -> None:
        """Make the next reset start a new game."""
        if self._life_wrapper is not None:
            self._life_wrapper.set(_LIFE_WRAPPER_ATTRIBUTE, True)

    def repair_reset(self, seed: int | None) -> bool:
        """Start a new game if a wrapper has ignored the reset, and say whether the wrappers need another reset."""
        return False

    def begin_episode(self) -> None:
        """Start counting a new episode."""
        self._total = 0.0
        self._saw_the_end = False

    def add(self, reward: float) -> None:
        """Count the reward of one step."""
        self._total += reward

    def return_so_far(self) -> float:
        """Return what the episode has earned up to now."""
        return self._total

    def before_reset(self) -> None:
        """Note how the environment stands when it is done, before the automatic reset erases that."""
        self._saw_the_end = True
        self._lives_left = None
        if self._life_wrapper is not None and not self._life_wrapper.get(_LIFE_WRAPPER_ATTRIBUTE):
            self._lives_left = self._lives()

    def needs_the_reset(self) -> bool:
        """Whether ``final_return`` must wait until the environment has reset, which Gymnasium's do a step later."""
        return self._lives_left is not None

    def final_return(self, info: Info) -> float | None:
        """The return of the episode, or None if the environment was done only because a life was lost."""
        if self._life_wrapper is not None and not self._saw_the_end:
            raise _unreadable_end("put a `Monitor` inside its life wrapper")
        self.has_restarted = not self._game_goes_on()
        return self._total if self.has_restarted or _is_truncated(info) else None

    def _game_goes_on(self) -> bool:
        """Tell whether the game that was being played when the environment was done has outlasted the reset."""
        # The life wrapper takes a step in its reset. If that loses the last life, a new game has all its lives again.
        return self._lives_left is not None and self._lives() <= self._lives_left

    def _lives(self) -> int:
        assert self._life_wrapper is not None
        return self._life_wrapper.get("lives") if self._life_wrapper.has("lives") else 0


class _Reading(NamedTuple):
    """What a monitor has recorded since its latest reset."""

    total: float
    n_steps: int
    episode_id: float  # Changes when a reset reaches the monitor.
    has_ended: bool


class _MonitorScorekeeper(Scorekeeper):
    """Reads the return from the environment's ``Monitor``, which has the rewards from before outer wrappers."""

    def __init__(self, env: SingleEnv, monitor: SingleEnv):
        super().__init__(env)
        self._monitor = monitor
        self._at_start = self._read()  # When the episode began.
        self._at_end = self._at_start  # Just before the latest reset.

    def _read(self) -> _Reading:
        rewards = self._monitor.get("rewards")
        first_step = self._monitor.get("total_steps") - len(rewards)
        return _Reading(sum(rewards), len(rewards), first_step, self._monitor.get("needs_reset"))

    def _latest_return(self) -> float:
        """Return the total reward of the last episode that the monitor saw end."""
        return self._monitor.call("get_episode_rewards")[-1]

    def prepare_reset(self) -> None:
        super().prepare_reset()
        self._at_end = self._read()

    def repair_reset(self, seed: int | None) -> bool:
        # There is nothing to repair if no episode was under way, or if the reset has reached the monitor.
        if self._at_end.n_steps == 0 or self._read().episode_id != self._at_end.episode_id:
            return False
        if self._monitor.local is None:
            raise ValueError(
                "A wrapper outside the `Monitor` ignores `reset` in the middle of an episode, so a new one cannot "
                "start. Leave that wrapper out of this environment, or use a `DummyVecEnv`."
            )
        self._monitor.local.reset(seed=seed)
        return True

    def begin_episode(self) -> None:
        super().begin_episode()
        self._at_start = self._read()

    def add(self, reward: float) -> None:
        """Do nothing, since the monitor counts. ``_total`` holds only earlier lives, if it restarts at each life."""

    def return_so_far(self) -> float:
        return self._total + self._read().total

    def before_reset(self) -> None:
        super().before_reset()
        self._at_end = self._read()
        if self._at_end.has_ended:
            self._at_end = self._at_end._replace(total=self._latest_return())

    def needs_the_reset(self) -> bool:
        return self._saw_the_end and (super().needs_the_reset() or not self._at_end.has_ended)

    def final_return(self, info: Info) -> float | None:
        if not self._saw_the_end:
            return self._final_return_after_reset(info)
        end = self._at_end
        self.has_restarted = end.has_ended or self._read().episode_id != end.episode_id
        # The monitor has recorded a whole game or a whole life.
        if end.has_ended or (self.has_restarted and self._game_goes_on()):
            self._total += end.total
            return super().final_return(info)
        # A wrapper outside the monitor was done. The episode is over if its reset went through to the monitor.
        if self.has_restarted and self._lives_left is not None:  # The life wrapper's own step ended the game.
            return self._total + self._latest_return()
        if self.has_restarted or _is_truncated(info):
            return self._total + end.total
        return None

    def _final_return_after_reset(self, info: Info) -> float | None:
        """Do the work of ``final_return`` where the vector environment resets before the monitor can be read."""
        if self._monitor.local is not None and self._monitor.has(_LIFE_WRAPPER_ATTRIBUTE):
            raise _unreadable_end("put a `Monitor` inside its life wrapper")
        self.has_restarted = self._read().episode_id != self._at_start.episode_id
        if self.has_restarted and "episode" in info:
            return self._latest_return()
        if self.has_restarted:
            raise _unreadable_end("put its `Monitor` outside the wrapper that ends its episodes, such as a `TimeLimit`")
        return self.return_so_far() if _is_truncated(info) else None


class _StatisticsScorekeeper(_MonitorScorekeeper):
    """Reads Gymnasium's ``RecordEpisodeStatistics``, which does a ``Monitor``'s work inside a Gymnasium vector."""

    def _read(self) -> _Reading:
        get = self._monitor.get
        return _Reading(float(get("episode_returns")), get("episode_lengths"), get("episode_start_time"), False)

    def _latest_return(self) -> float:
        return float(self._monitor.get("return_queue")[-1])


class _InfoScorekeeper(Scorekeeper):
    """Reads ``info["episode"]``, for a vector environment that has monitors and gives no way to reach them."""

    def final_return(self, info: Info) -> float | None:
        if "episode" in info:
            return float(info["episode"]["r"])
        return self._total if _is_truncated(info) else None


def scorekeepers_for(env: VecEnv, monitor: gym.Env | None = None) -> list[Scorekeeper]:
    """Make a scorekeeper for each environment inside ``env``.

    :param monitor: The ``Monitor`` to read, if ``env`` is one environment that has several. By default the outermost.
    """
    envs = single_envs(env)
    if envs is None:
        kind = _InfoScorekeeper if _claims_monitors(env) else Scorekeeper
        return [kind(None) for _ in range(env.num_envs)]
    if monitor is not None:
        return [_MonitorScorekeeper(envs[0], SingleEnv.in_this_process(monitor).starting_at(_MONITOR_ATTRIBUTE))]
    is_gymnasium_vector = isinstance(env.unwrapped, FromVectorEnv)
    return [_scorekeeper_for(single_env, is_gymnasium_vector) for single_env in envs]


def _scorekeeper_for(env: SingleEnv, is_in_gymnasium_vector: bool) -> Scorekeeper:
    if env.has(_MONITOR_ATTRIBUTE):
        return _MonitorScorekeeper(env, env.starting_at(_MONITOR_ATTRIBUTE))
    if is_in_gymnasium_vector and env.has(_STATISTICS_ATTRIBUTE):
        return _StatisticsScorekeeper(env, env.starting_at(_STATISTICS_ATTRIBUTE))
    return Scorekeeper(env)


def _claims_monitors(env: VecEnv) -> bool:
    """Tell whether a vector environment says that its environments are wrapped in a ``Monitor``."""
    if isinstance(env.unwrapped, FromVectorEnv):  # Its own record is the sum of its steps.
        return False
    try:
        return bool(env.env_is_wrapped(Monitor)[0])
    except (*NOT_IMPLEMENTED, TypeError):  # TypeError: a method that was left empty returns None.
        return False


def _is_truncated(info: Info) -> bool:
    return bool(info.get("TimeLimit.truncated"))


def _unreadable_end(advice: str) -> ValueError:
    """Make the error for an episode whose return was lost in an automatic reset."""
    return ValueError(
        "This vector environment resets an episode before its return can be read. Use SB3's `DummyVecEnv` or "
        f"`SubprocVecEnv`, or another autoreset mode than `SAME_STEP`, or {advice}."
    )
