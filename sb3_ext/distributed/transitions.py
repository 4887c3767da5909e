"""Off-policy training after Ape-X (Horgan et al. 2018): actors send transitions, and one learner replays them."""

from functools import partial
from typing import Any, TypeVar

from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_ext._checks import checked, integer
from sb3_ext.algorithms import remote
from sb3_ext.algorithms.off_policy import OffPolicy
from sb3_ext.distributed import cluster, environments, workers
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.settings import cleaned

Model = TypeVar("Model", bound=OffPolicy)


def learn(
    model: Model,
    make_env: environments.EnvFactory,
    total_timesteps: int,
    n_workers: int = 2,
    *,
    callback: MaybeCallback = None,
    log_interval: int | None = 4,
    tb_log_name: str | None = None,
    reset_num_timesteps: bool = True,
    progress_bar: bool = False,
    chunk_size: int = 32,
    ray_options: dict[str, Any] | None = None,
) -> Model:
    """Train an off-policy model on the steps of many actors. It takes as many updates as ``model.learn`` would.

    :param model: Any off-policy model of sb3_ext, with one environment or none. It is trained in place and returned.
    :param make_env: Called without arguments in each actor, and returns one environment.
    :param total_timesteps: How many environment steps to learn from, over all actors.
    :param n_workers: How many actors explore.
    :param callback: Called in this process for every step of every actor, as the learner stores it.
    :param log_interval: Episodes between two logs.
    :param tb_log_name: The run's name in TensorBoard; by default the algorithm's.
    :param reset_num_timesteps: ``False`` carries on the step count and the schedules.
    :param progress_bar: Show a progress bar (needs ``tqdm`` and ``rich``).
    :param chunk_size: The steps that an actor takes with the same weights, and sends at once; at least ``n_steps``.
        An n-step return bootstraps at the end of its chunk, so it never mixes two actors.
    :param ray_options: Ray's options for each actor, such as ``{"num_cpus": 1}``.
    """
    if not isinstance(model, OffPolicy):
        raise TypeError(
            f"`model` must be an off-policy model of sb3_ext, not {type(model).__module__}.{type(model).__name__}. "
            "For an actor-critic, use A3C."
        )
    total_timesteps = checked("total_timesteps", total_timesteps, integer(0))
    n_workers = cleaned("n_workers", n_workers)
    chunk_size = checked("chunk_size", chunk_size, integer(1))
    ray_options = cleaned("ray_options", ray_options)
    environments.checked_factory(make_env)
    cluster.import_ray()
    if model.env is None and model.n_envs == 1:
        model.set_env(make_env())
    _check_options(model, chunk_size)
    overrides, actor = remote.TransitionActor.overrides_for(model), partial(remote.TransitionActor, chunk_size)
    for name, value in {**overrides, "explorer": model.explorer, "action_noise": model.action_noise}.items():
        environments.pickled(name, value)
    pool = partial(
        workers.running, actor, model, environments.vectorized(make_env, model), n_workers, ray_options, overrides
    )
    run = (
        total_timesteps,
        callback,
        log_interval,
        tb_log_name or type(model).__name__,
        reset_num_timesteps,
        progress_bar,
    )
    remote.learn_from_transitions(model, pool, log_interval, run)
    return model


def _check_options(model: OffPolicy, chunk_size: int) -> None:
    environments.check_reproducible(model)
    if not isinstance(model.replay_buffer, ReplayBuffer):
        raise ValueError(
            f"`replay_buffer_class={type(model.replay_buffer).__name__}` does not work across actors, whose episodes "
            "arrive in pieces. Use sb3_ext's buffer, or `model.learn`."
        )
    if chunk_size < model.n_steps:
        raise ValueError(f"`chunk_size` must be at least `n_steps` ({model.n_steps}): no return spans two chunks")
