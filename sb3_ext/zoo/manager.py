"""The zoo's experiment manager, as it runs for this package's ids.

The zoo's ``train`` script calls ``setup_experiment``, and then either ``learn`` and ``save_trained_model``, or
``hyperparameters_optimization``. The public methods here override those and the steps inside them. They add checked
configs, ``--resume``, updates from logs (``offline_updates``), and the choice of the faster device.
"""

import inspect
import os
import shlex
import uuid
import warnings
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from pprint import pprint
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import optuna
from rl_zoo3 import ALGOS
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.evaluation import evaluate
from sb3_ext.registry import option_names, settings_of
from sb3_ext.saving.model_files import ModelFile
from sb3_ext.schedules import schedule_value
from sb3_ext.settings import cleaned
from sb3_ext.training.backend import is_faster_on_the_cpu
from sb3_ext.utils import sb3_internals
from sb3_ext.zoo import run_files, runs, search, settings
from sb3_ext.zoo.names import resolve
from sb3_ext.zoo.patches import OpenManager, evaluating_whole_episodes, undone_on_failure
from sb3_ext.zoo.yaml_files import Entry


class Manager(OpenManager):
    """What ``ExperimentManager(...)`` gives for one of this package's ids. It takes the same arguments."""

    def __init__(self, *args: Any, **kwargs: Any):
        super().__init__(*args, **kwargs)
        arguments = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        if not arguments.get("config"):
            self.config = settings.shipped(self.algo)
        self._algorithm: Any = ALGOS[self.algo]
        self._given = self.custom_hyperparams or {}  # The settings of --hyperparams.
        self._allow_pickle = getattr(self.args, "allow_pickle", False)
        self._resumed: runs.Run | None = None
        resumed_folder = getattr(self.args, "resume", None)
        if resumed_folder:
            self._prepare_resume(runs.Run(resumed_folder))

        if self.continue_training and self.optimize_hyperparameters:
            raise ValueError("--optimize starts each trial afresh, so it cannot go with -i or --resume")
        if self.algo == "a3c" and self.optimize_hyperparameters and self.n_jobs != 1:
            raise ValueError(
                "a3c starts and stops Ray for each trial, so its trials cannot share a process through --n-jobs. "
                "Run the command several times at once, with one --storage and --study-name."
            )

    def _prepare_resume(self, run: runs.Run) -> None:
        """Have the zoo train a run's last checkpoint further, as with ``-i``, but in the run's own folder."""
        self._resumed = run
        self._resumed_step = run.last_checkpoint()
        if 0 < self.n_timesteps < self._resumed_step:
            raise ValueError(f"With --resume, -n is the run's new total, and it is at step {self._resumed_step}")
        taken_from_the_run = {*settings.ZOO_KEYS, "policy"} - {"callback"}
        for name in self._given:
            if name == "n_timesteps":
                raise ValueError(f"--resume takes `{name}` from the run: pass the new total as -n")
            if name in taken_from_the_run:
                raise ValueError(f"--resume takes `{name}` from the run: start a new run with -i to change it")
        self.trained_agent = str(runs.model_path(run.folder, self._resumed_step))
        self.continue_training = True
        self.save_path = str(run.folder)
        self.params_path = os.path.join(self.save_path, self.env_name)

    # ---- Hyperparameters

    def read_hyperparameters(self) -> tuple[Entry, Entry]:
        """Join the config and the command line. Return the hyperparameters to use, and the entry to save."""
        entry = self._starting_entry()
        entry.update(self._given)
        if self.trial_id is not None:
            entry.update(search.Baseline(entry, self._given).changes(self._trial_options()))
        if self.n_timesteps > 0 or getattr(self.args, "n_timesteps", None) == 0:
            entry["n_timesteps"] = self.n_timesteps
        if self.env_kwargs:
            entry["env_kwargs"] = self.env_kwargs
        self._entry = settings.tidied(entry, self._algorithm)

        if "env_kwargs" in self._entry:  # The zoo's evaluations and videos would miss those that a config gives.
            self.args.env_kwargs = dict(self._entry["env_kwargs"])
            self.eval_env_kwargs = self.given_eval_env_kwargs or self._entry["env_kwargs"]
        if self.continue_training:
            self._check_same_normalization()
        pprint(self._entry)
        hyperparams = settings.as_arguments(self._entry, settings_of(self._algorithm))
        return hyperparams, OrderedDict(sorted(self._entry.items()))

    def _starting_entry(self) -> Entry:
        """Give the entry of the resumed run or of the config, before the command line changes it."""
        if self._resumed is not None:
            entry = self._resumed.resumed_entry(self._given, self.args.gym_packages)
            entry["policy"] = "MlpPolicy"  # A placeholder: the checkpoint has the real one.
            normalization = runs.saved_normalization(self.trained_agent)
            if normalization:
                entry["gamma"] = normalization["gamma"]  # For the new VecNormalize.
            return entry
        env_id = self.env_name.gym_id
        entry = settings.entry_for(self.config, env_id, self.is_atari(env_id))
        if settings.is_shipped(self.config, self.algo):
            entry = settings.without_conflicts(entry, self._given, self._algorithm, self.continue_training)
        return entry

    def _check_same_normalization(self) -> None:
        """Raise unless the config normalises observations as the model that is trained further is used to."""
        with ModelFile(self.trained_agent) as file:
            if file.is_from_sb3:  # SB3's files do not record it.
                return
        saved = runs.saved_normalization(self.trained_agent)
        norm_obs = settings.normalizes_observations(self._entry)
        # The statistics of Gymnasium's wrappers do not count: a config has those under `env_wrapper`.
        if saved is not None and saved.get("vec_normalize", True):
            is_same = bool(self._entry.get("normalize")) and norm_obs == saved["norm_obs"]
            models_value = f"dict(norm_obs={saved['norm_obs']}, norm_reward={saved['norm_reward']})"
        else:
            is_same = not norm_obs
            models_value = "False"
        if not is_same:
            raise ValueError(
                f"{self.trained_agent} was trained with another `normalize` than this config's. "
                f"To keep the model's, pass --hyperparams {shlex.quote(f'normalize:{models_value}')}"
            )

    def _trial_options(self) -> Entry:
        """Read the options of the trial that ``--trial-id`` names."""
        if not (self.storage and self.study_name):
            raise ValueError("--trial-id needs --storage and --study-name")
        if self.storage.endswith(".log") and not os.path.isfile(self.storage):  # Optuna would create it.
            raise FileNotFoundError(f"There is no file {self.storage}. Give the --storage that the search used.")
        try:
            return self.load_trial(self.storage, self.study_name, self.trial_id)
        except LookupError as error:
            raise ValueError(f"{self.storage} has no study `{self.study_name}` with a trial {self.trial_id}") from error

    @staticmethod
    def preprocess_schedules(hyperparams: Entry) -> Entry:
        """Leave schedules as they are, since the algorithms read every spelling themselves."""
        return hyperparams

    def preprocess_hyperparams(
        self, hyperparams: Entry
    ) -> tuple[Entry, Callable | None, list[BaseCallback], Callable | None]:
        """Split the hyperparameters into the constructor's options, a wrapper, callbacks and a vector wrapper."""
        policy = hyperparams.pop("policy")  # The zoo cannot take a class.
        self.offline_updates = hyperparams.pop("offline_updates", 0)
        if self.offline_updates and self.optimize_hyperparameters:
            raise ValueError("--optimize cannot go with `offline_updates`. Try settings with `sb3-ext compare --vary`.")
        options, wrapper, callbacks, vec_wrapper = super().preprocess_hyperparams(hyperparams)
        if "gamma" in self.normalize_kwargs:  # VecNormalize takes no schedule, so it gets the first value.
            gamma = cleaned("gamma", self.normalize_kwargs["gamma"])
            self.normalize_kwargs["gamma"] = schedule_value(gamma, 0.0)
        if isinstance(policy, str) and "." in policy:
            policy = resolve("policy", policy)
        options["policy"] = policy
        if self.algo == "a3c" and options.get("make_env") is None:
            options["make_env"] = self._worker_env_maker(wrapper)
        return options, wrapper, callbacks, vec_wrapper

    def _worker_env_maker(self, wrapper: Callable | None) -> Callable[[], gym.Env]:
        """Give the function with which an A3C worker makes one environment, as the zoo would make it."""
        # The function is sent to the workers, so it must not refer to `self`.
        spec = gym.spec(self.env_name.gym_id)
        env_kwargs = self.env_kwargs
        monitor_kwargs = self.monitor_kwargs
        run_folder = None if self.optimize_hyperparameters else os.path.abspath(self.save_path)

        def make_env() -> gym.Env:
            # Only the workers play episodes, so they log them. A worker on another machine has no run folder.
            log_path = None
            if run_folder and os.path.isdir(run_folder):
                log_path = os.path.join(run_folder, f"worker_{uuid.uuid4().hex}")
            env = Monitor(spec.make(**env_kwargs), log_path, **monitor_kwargs)
            return env if wrapper is None else wrapper(env)

        return make_env

    # ---- Set-up

    def setup_experiment(self) -> tuple[BaseAlgorithm, Entry] | None:
        """Build the environments and the model. If that fails, leave no new folder behind."""
        if self._resumed is not None:
            self._resumed.set_monitor_files_aside()
        with undone_on_failure(self.save_path):
            return super().setup_experiment()

    def create_log_folder(self) -> None:
        """Create the run's folder, except for a search, whose folder ``enjoy`` would take for the latest run."""
        if not self.optimize_hyperparameters:
            super().create_log_folder()

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        """Create a vector environment. In a search it writes no monitor files, since there is no folder for them."""
        return super().create_envs(n_envs, eval_env, no_log or self.optimize_hyperparameters)

    def create_callbacks(self) -> None:
        """Add the zoo's callbacks, with checkpoints that can be resumed. In a resumed run they go on counting."""
        n_from_config = len(self.callbacks)
        super().create_callbacks()
        for index in range(n_from_config, len(self.callbacks)):
            if isinstance(self.callbacks[index], CheckpointCallback):
                self.callbacks[index] = runs.Checkpoints(self.save_freq, self.save_path)
            if self._resumed is not None:
                callback = self.callbacks[index]
                callback.n_calls = self._resumed_step // self.n_envs  # So it acts at the same steps as it would have.
                if isinstance(callback, EvalCallback):
                    self._restore_evaluations(self._resumed, callback)

    def _restore_evaluations(self, run: runs.Run, callback: EvalCallback) -> None:
        """Let a callback add to the evaluations so far, and replace the best model only with a better one."""
        is_restored = run.restore_evaluations(callback, self._resumed_step)
        best_path = run.folder / "best_model.zip"
        if not is_restored and best_path.is_file():  # Its score is lost, so measure it again.
            best_model = self._load(best_path, device=self.device)
            callback.best_mean_reward = evaluate(best_model, callback.eval_env, callback.n_eval_episodes).mean()

    def preprocess_action_noise(self, hyperparams: Entry, saved: Entry, env: VecEnv) -> Entry:
        """Build the action noise, and choose the device, because this is the zoo's last step before the model."""
        hyperparams = super().preprocess_action_noise(hyperparams, saved, env)
        if self.device == "auto" and get_device().type != "cpu" and self._is_fused_on_cpu(hyperparams, env):
            print("Using the CPU, where the fused backend runs this model. For the GPU, pass --device cuda.")
            self.device = "cpu"
        return hyperparams

    def _is_fused_on_cpu(self, hyperparams: Entry, env: VecEnv) -> bool:
        """Build a trial model, to see whether the fused backend runs it faster on the CPU than a GPU would."""
        if "backend" not in option_names(self._algorithm) or hyperparams.get("backend") == "torch":
            return False
        if self.continue_training:
            model = self._load(self.trained_agent, device="cpu")
        else:
            model = self._algorithm(env=env, device="cpu", **hyperparams)
        return is_faster_on_the_cpu(model.policy) and model.active_backend == "fused"

    def maybe_normalize(self, env: VecEnv, eval_env: bool) -> VecEnv:
        """Add ``VecNormalize`` if the config asks for it, without the zoo's saved statistics if the model has its own.

        A model's statistics are those of its own step. The zoo's file, beside the model, may be from any other step.
        """
        trained_agent = self.trained_agent
        if self.continue_training and runs.saved_normalization(trained_agent):
            self.trained_agent = os.path.join(os.devnull, "none")  # The zoo finds no file beside this path.
        try:
            return super().maybe_normalize(env, eval_env)
        finally:
            self.trained_agent = trained_agent

    def _load(self, path: str | Path, **options: object) -> Any:
        return self._algorithm.load(path, allow_pickle=self._allow_pickle, **options)

    def load_pretrained_agent(self, hyperparams: Entry, env: VecEnv) -> BaseAlgorithm:
        """Load the model of ``-i`` or ``--resume``, with its replay buffer if that was saved."""
        if self._resumed is None:
            options = {name: value for name, value in hyperparams.items() if name not in ("policy", "policy_kwargs")}
            options["seed"] = self.seed
            buffer = Path(self.trained_agent).with_name("replay_buffer.pkl")
        else:  # No seed is given, so the random generators carry on from the checkpoint.
            unsaved = [name for name, setting in settings_of(self._algorithm).items() if not setting.saved]
            options = {name: value for name, value in hyperparams.items() if name in unsaved or name in self._given}
            buffer = runs.buffer_path(self.save_path, self._resumed_step)
        options.update(tensorboard_log=self.tensorboard_log, verbose=self.verbose, device=self.device)
        model = self._load(self.trained_agent, env=env, **options)
        if buffer.is_file():
            model.load_replay_buffer(buffer, self.truncate_last_trajectory, allow_pickle=self._allow_pickle)
        if self._resumed is not None:
            self._keep_only_remaining_steps(model)
        return model

    def _keep_only_remaining_steps(self, model: BaseAlgorithm) -> None:
        """Reduce ``offline_updates`` and ``n_timesteps`` to what a resumed model has still to do."""
        total = self.args.n_timesteps
        if total <= 0:  # No -n was given.
            total = sb3_internals.last_step(model)
        if total == self.offline_updates:  # The run stopped before its first step in the environment.
            total += self._entry["n_timesteps"]
        self.offline_updates = max(min(self.offline_updates, total) - model.num_timesteps, 0)
        self.n_timesteps = max(total - model.num_timesteps - self.offline_updates, 0)
        print(f"Resuming at step {model.num_timesteps} of {total}")

    def save_config(self, saved_hyperparams: Entry) -> None:
        """Save a new run's config and arguments, and warn now if the other verbs will not be able to read them."""
        if self._resumed is not None:
            return
        super().save_config(run_files.writable(saved_hyperparams))
        try:
            run_files.env_settings(run_files.read(self.params_path)["config.yml"])
        except ValueError as error:
            warnings.warn(f"enjoy, export and --resume will not open this run by themselves. {error}", stacklevel=1)

    # ---- Training

    def run_phases(self, model: Any, steps: int, **keywords: object) -> None:
        """Make the updates from logs, if the config has any, and then take ``steps`` steps in the environment.

        Both count in ``num_timesteps``, so that checkpoints and evaluations line up.

        :param keywords: For ``model.learn``.
        """
        is_new_model = not self.continue_training
        with evaluating_whole_episodes():
            if not self.offline_updates:
                model.learn(steps, reset_num_timesteps=is_new_model, **keywords)
                return
            end_of_updates = model.num_timesteps + self.offline_updates
            model.learn_offline(self.offline_updates, keywords.get("callback"), reset_num_timesteps=is_new_model)
            was_stopped_by_callback = model.num_timesteps != end_of_updates
            if steps and not was_stopped_by_callback:
                model.learn(steps, reset_num_timesteps=False, **keywords)

    def learn(self, model: BaseAlgorithm) -> None:
        """Train the model, and save a checkpoint at Ctrl-C."""

        def learn(steps: int, **keywords: object) -> None:
            try:
                self.run_phases(model, steps, **keywords)
            except KeyboardInterrupt:
                runs.save_checkpoint(model, self.save_path)
                print(f"Interrupted. To go on: sb3-ext train --resume {shlex.quote(self.save_path)}")

        # The zoo gets a stand-in for the model, since it cannot pass `reset_num_timesteps` and hides an interrupt.
        super().learn(SimpleNamespace(learn=learn, env=model.env))  # type: ignore[arg-type]

    def save_trained_model(self, model: BaseAlgorithm) -> None:
        """Save the final model. A run that has finished no longer needs the buffers of its checkpoints."""
        super().save_trained_model(model)
        if model.num_timesteps >= sb3_internals.last_step(model):
            runs.delete_buffers(self.save_path)

    def hyperparameters_optimization(self) -> None:
        """Run the search of ``--optimize``."""
        with evaluating_whole_episodes():  # Around all trials, since they may run in several threads.
            super().hyperparameters_optimization()

    def objective(self, trial: optuna.Trial) -> float:
        """Run one trial and give its score. A trial that diverges is pruned, so that the search goes on."""
        token = search.BASELINE.set(search.Baseline(self._entry, self._given))
        try:
            return super().objective(trial)
        except FloatingPointError as error:
            raise optuna.TrialPruned(str(error)) from error
        finally:
            search.BASELINE.reset(token)
