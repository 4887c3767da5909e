"""The zoo's experiment manager, as it runs for this package's ids."""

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
from sb3_ext.schedules import _value_at
from sb3_ext.settings import cleaned
from sb3_ext.training.backend import is_faster_on_the_cpu
from sb3_ext.utils import sb3_internals
from sb3_ext.zoo import run_files, runs, search, settings
from sb3_ext.zoo.names import resolve
from sb3_ext.zoo.patches import OpenManager, evaluating_whole_episodes, undone_on_failure
from sb3_ext.zoo.yaml_files import Entry


class Manager(OpenManager):
    def __init__(self, *args: Any, **kwargs: Any):
        super().__init__(*args, **kwargs)
        if not inspect.signature(super().__init__).bind(*args, **kwargs).arguments.get("config"):
            self.config = settings.shipped(self.algo)
        self._class: Any = ALGOS[self.algo]
        self._given = self.custom_hyperparams or {}
        self._allow_pickle = getattr(self.args, "allow_pickle", False)
        folder = getattr(self.args, "resume", None)
        self._resumed = runs.Run(folder) if folder else None
        if self._resumed is not None:
            self._resumed_step = self._resumed.last_checkpoint()
            self._check_resume()
            self.trained_agent = str(runs.model_path(self._resumed.folder, self._resumed_step))
            self.continue_training = True
            self.save_path = str(self._resumed.folder)
            self.params_path = os.path.join(self.save_path, self.env_name)
        if self.continue_training and self.optimize_hyperparameters:
            raise ValueError("--optimize starts each trial afresh, so it cannot go with -i or --resume")
        if self.algo == "a3c" and self.optimize_hyperparameters and self.n_jobs != 1:
            raise ValueError(
                "a3c starts and stops Ray for each trial, so its trials cannot share a process through --n-jobs. "
                "Run the command several times at once, with one --storage and --study-name."
            )

    def _check_resume(self) -> None:
        if 0 < self.n_timesteps < self._resumed_step:
            raise ValueError(f"With --resume, -n is the run's new total, and it is at step {self._resumed_step}")
        for name in self._given.keys() & {*settings.ZOO_KEYS, "policy"} - {"callback"}:
            advice = "pass the new total as -n" if name == "n_timesteps" else "start a new run with -i to change it"
            raise ValueError(f"--resume takes `{name}` from the run: {advice}")

    # ---- Hyperparameters

    def read_hyperparameters(self) -> tuple[Entry, Entry]:
        if self._resumed is not None:
            entry = self._resumed.resumed_entry(self._given, self.args.gym_packages)
            entry["policy"] = "MlpPolicy"  # The checkpoint has the real one.
            if state := runs.normalization_of(self.trained_agent):
                entry["gamma"] = state["gamma"]  # For the new VecNormalize.
        else:
            entry = settings.entry_for(self.config, self.env_name.gym_id, self.is_atari(self.env_name.gym_id))
            if settings.is_shipped(self.config, self.algo):
                entry = settings.yielding_to(self._given, entry, self._class, self.continue_training)
        entry.update(self._given)
        if self.trial_id is not None:
            entry.update(search.Baseline(entry, self._given).changes(self._trial_options()))
        if self.n_timesteps > 0 or getattr(self.args, "n_timesteps", None) == 0:
            entry["n_timesteps"] = self.n_timesteps
        if self.env_kwargs:
            entry["env_kwargs"] = self.env_kwargs
        self._entry = settings.tidied(entry, self._class)
        if "env_kwargs" in self._entry:  # The zoo's evaluation and its videos would miss those of a config.
            self.args.env_kwargs = dict(self._entry["env_kwargs"])
            self.eval_env_kwargs = self.given_eval_env_kwargs or self._entry["env_kwargs"]
        if self.continue_training:
            self._check_normalization()
        pprint(self._entry)
        return settings.as_arguments(self._entry, settings_of(self._class)), OrderedDict(sorted(self._entry.items()))

    def _check_normalization(self) -> None:
        """A model that trains further must observe as before, and the new run's config must say how."""
        with ModelFile(self.trained_agent) as file:
            if file.is_stock:
                return
        saved, norm_obs = runs.normalization_of(self.trained_agent), settings.normalizes_observations(self._entry)
        if saved is not None and not saved.get("vec_normalize", True):  # Only Gymnasium's, which are wrappers.
            saved = None
        if saved is None and norm_obs:
            value = "False"
        elif saved is not None and not (self._entry.get("normalize") and norm_obs == saved["norm_obs"]):
            value = f"dict(norm_obs={saved['norm_obs']}, norm_reward={saved['norm_reward']})"
        else:
            return
        raise ValueError(
            f"{self.trained_agent} was trained with another `normalize` than this config's. "
            f"To keep the model's, pass --hyperparams {shlex.quote(f'normalize:{value}')}"
        )

    def _trial_options(self) -> Entry:
        if not (self.storage and self.study_name):
            raise ValueError("--trial-id needs --storage and --study-name")
        if self.storage.endswith(".log") and not os.path.isfile(self.storage):  # Optuna would create it.
            raise FileNotFoundError(f"There is no file {self.storage}")
        try:
            return self.load_trial(self.storage, self.study_name, self.trial_id)
        except LookupError as error:
            raise ValueError(f"{self.storage} has no study `{self.study_name}` with a trial {self.trial_id}") from error

    @staticmethod
    def preprocess_schedules(hyperparams: Entry) -> Entry:
        return hyperparams  # The algorithms read every spelling themselves.

    def preprocess_hyperparams(
        self, hyperparams: Entry
    ) -> tuple[Entry, Callable | None, list[BaseCallback], Callable | None]:
        policy = hyperparams.pop("policy")  # The zoo cannot take a class.
        self.offline_updates = hyperparams.pop("offline_updates", 0)
        if self.offline_updates and self.optimize_hyperparameters:
            raise ValueError("--optimize cannot go with `offline_updates`. Try settings with `sb3-ext compare --vary`.")
        options, wrapper, callbacks, vec_wrapper = super().preprocess_hyperparams(hyperparams)
        if "gamma" in self.normalize_kwargs:  # The zoo hands it to VecNormalize, which takes no schedule.
            self.normalize_kwargs["gamma"] = _value_at(cleaned("gamma", self.normalize_kwargs["gamma"]), 0.0)
        options["policy"] = resolve("policy", policy) if isinstance(policy, str) and "." in policy else policy
        if self.algo == "a3c" and options.get("make_env") is None:
            options["make_env"] = self._worker_env_maker(wrapper)
        return options, wrapper, callbacks, vec_wrapper

    def _worker_env_maker(self, wrapper: Callable | None) -> Callable[[], gym.Env]:
        """Makes one environment as the zoo would. It is sent to the workers, so it must not refer to ``self``."""
        spec, env_kwargs, monitor_kwargs = gym.spec(self.env_name.gym_id), self.env_kwargs, self.monitor_kwargs
        folder = None if self.optimize_hyperparameters else os.path.abspath(self.save_path)

        def make_env() -> gym.Env:
            # Episodes are played only in the workers. On another machine there is no run folder to log them in.
            log = os.path.join(folder, f"worker_{uuid.uuid4().hex}") if folder and os.path.isdir(folder) else None
            env = Monitor(spec.make(**env_kwargs), log, **monitor_kwargs)
            return env if wrapper is None else wrapper(env)

        return make_env

    # ---- Set-up

    def setup_experiment(self) -> tuple[BaseAlgorithm, Entry] | None:
        if self._resumed is not None:
            self._resumed.set_monitor_files_aside()
        with undone_on_failure(self.save_path):
            return super().setup_experiment()

    def create_log_folder(self) -> None:
        if not self.optimize_hyperparameters:
            super().create_log_folder()

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        return super().create_envs(n_envs, eval_env, no_log or self.optimize_hyperparameters)

    def create_callbacks(self) -> None:
        configured = len(self.callbacks)
        super().create_callbacks()
        for index, callback in enumerate(self.callbacks[configured:], configured):
            if isinstance(callback, CheckpointCallback):
                self.callbacks[index] = runs.Checkpoints(self.save_freq, self.save_path)
            if self._resumed is not None:
                self.callbacks[index].n_calls = self._resumed_step // self.n_envs  # Keeps the same steps due.
                if isinstance(callback, EvalCallback):
                    self._restore_evaluations(self._resumed, callback)

    def _restore_evaluations(self, run: runs.Run, callback: EvalCallback) -> None:
        """Let a callback add to the evaluations so far, and replace the best model only with a better one."""
        if not run.restore_evaluations(callback, self._resumed_step) and (run.folder / "best_model.zip").is_file():
            best = self._load(run.folder / "best_model.zip", device=self.device)
            callback.best_mean_reward = evaluate(best, callback.eval_env, callback.n_eval_episodes).mean()

    def preprocess_action_noise(self, hyperparams: Entry, saved: Entry, env: VecEnv) -> Entry:
        """The zoo's last step before it builds a model, and so the place to choose its device."""
        hyperparams = super().preprocess_action_noise(hyperparams, saved, env)
        if self.device == "auto" and get_device().type != "cpu" and self._is_fused_on_cpu(hyperparams, env):
            print("Using the CPU, where the fused backend runs this model. For the GPU, pass --device cuda.")
            self.device = "cpu"
        return hyperparams

    def _is_fused_on_cpu(self, hyperparams: Entry, env: VecEnv) -> bool:
        if "backend" not in option_names(self._class) or hyperparams.get("backend") == "torch":
            return False
        if self.continue_training:
            model = self._load(self.trained_agent, device="cpu")
        else:
            model = self._class(env=env, device="cpu", **hyperparams)
        return is_faster_on_the_cpu(model.policy) and model.active_backend == "fused"

    def maybe_normalize(self, env: VecEnv, eval_env: bool) -> VecEnv:
        agent = self.trained_agent
        if self.continue_training and runs.normalization_of(agent):
            # The model brings the statistics of its own step. The run's file may be from any other.
            self.trained_agent = os.path.join(os.devnull, "none")
        try:
            return super().maybe_normalize(env, eval_env)
        finally:
            self.trained_agent = agent

    def _load(self, path: str | Path, **options: object) -> Any:
        return self._class.load(path, allow_pickle=self._allow_pickle, **options)

    def load_pretrained_agent(self, hyperparams: Entry, env: VecEnv) -> BaseAlgorithm:
        if self._resumed is None:
            options = {name: hyperparams[name] for name in hyperparams.keys() - {"policy", "policy_kwargs"}}
            options["seed"], buffer = self.seed, Path(self.trained_agent).with_name("replay_buffer.pkl")
        else:  # No seed, so the generators carry on from the checkpoint.
            unsaved = [name for name, setting in settings_of(self._class).items() if not setting.saved]
            options = {name: value for name, value in hyperparams.items() if name in (*unsaved, *self._given)}
            buffer = runs.buffer_path(self.save_path, self._resumed_step)
        options.update(tensorboard_log=self.tensorboard_log, verbose=self.verbose, device=self.device)
        model = self._load(self.trained_agent, env=env, **options)
        if buffer.is_file():
            model.load_replay_buffer(buffer, self.truncate_last_trajectory, allow_pickle=self._allow_pickle)
        if self._resumed is None:
            return model
        total = self.args.n_timesteps if self.args.n_timesteps > 0 else sb3_internals.last_step(model)
        if total == self.offline_updates:  # It stopped before its first step in the environment.
            total += self._entry["n_timesteps"]
        self.offline_updates = max(min(self.offline_updates, total) - model.num_timesteps, 0)
        self.n_timesteps = max(total - model.num_timesteps - self.offline_updates, 0)
        print(f"Resuming at step {model.num_timesteps} of {total}")
        return model

    def save_config(self, saved_hyperparams: Entry) -> None:
        if self._resumed is None:
            super().save_config(run_files.writable(saved_hyperparams))
            try:
                run_files.environment(run_files.read(self.params_path)["config.yml"])
            except ValueError as error:
                warnings.warn(f"enjoy, export and --resume will not open this run by themselves. {error}", stacklevel=1)

    # ---- Training

    def run_phases(self, model: Any, steps: int, **keywords: object) -> None:
        """Updates from logs, and then steps. They are counted together, so that checkpoints and evaluations line up."""
        resets, goal = not self.continue_training, model.num_timesteps + self.offline_updates
        with evaluating_whole_episodes():
            if self.offline_updates:
                model.learn_offline(self.offline_updates, keywords.get("callback"), reset_num_timesteps=resets)
            # A callback may have stopped the run.
            if not self.offline_updates or (steps and model.num_timesteps == goal):
                model.learn(steps, reset_num_timesteps=resets and not self.offline_updates, **keywords)

    def learn(self, model: BaseAlgorithm) -> None:
        def learn(steps: int, **keywords: object) -> None:
            try:
                self.run_phases(model, steps, **keywords)
            except KeyboardInterrupt:
                runs.save_checkpoint(model, self.save_path)
                print(f"Interrupted. To go on: sb3-ext train --resume {shlex.quote(self.save_path)}")

        # The zoo has no way to pass `reset_num_timesteps`, and hides an interrupt.
        super().learn(SimpleNamespace(learn=learn, env=model.env))  # type: ignore[arg-type]

    def save_trained_model(self, model: BaseAlgorithm) -> None:
        super().save_trained_model(model)
        if model.num_timesteps >= sb3_internals.last_step(model):
            runs.drop_buffers(self.save_path)

    def hyperparameters_optimization(self) -> None:
        with evaluating_whole_episodes():  # Around all trials, since they may run in several threads.
            super().hyperparameters_optimization()

    def objective(self, trial: optuna.Trial) -> float:
        token = search.BASELINE.set(search.Baseline(self._entry, self._given))
        try:
            return super().objective(trial)
        except FloatingPointError as error:  # One trial that diverges must not end the search.
            raise optuna.TrialPruned(str(error)) from error
        finally:
            search.BASELINE.reset(token)
