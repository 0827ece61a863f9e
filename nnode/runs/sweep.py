"""`sweep`: one ordinary run for each setting and seed, and the choice among them on validation data.

Workers share the folder. Optuna's journal lists the trials, and a worker holds a lock on the one it trains,
so a trial that is unfinished and unlocked belongs to whoever comes next.
"""

import json
import logging
import math
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import optuna
from filelock import FileLock, Timeout
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from nnode.config import launch
from nnode.config.code import Code
from nnode.config.loading import ConfigSource, Draft, leaves, within
from nnode.errors import ConfigError, NnodeError, RunError
from nnode.runs import configs, hints, hparams, storage, sweep_results
from nnode.runs.folder import FORMAT, RunFolder, check_free, discard, new_folder
from nnode.runs.resuming import resume
from nnode.runs.run import Run, load
from nnode.runs.space import Space
from nnode.runs.training import Overrides, train_draft

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

NO_VALIDATION = "A sweep chooses on validation data, and this config has none. Set data.validation."


@dataclass(frozen=True)
class Sweep:
    """The result of `nnode.sweep`.

    Attributes:
        path: The sweep's folder.
        table: A row for each trial, the best first, as in trials.csv.
        best: The winning `Run`, in `path / "best"`. None while other workers have yet to finish the first
            trial.
    """

    path: Path
    table: pd.DataFrame
    best: Run | None


def sweep(
    config: ConfigSource,
    overrides: Overrides = None,
    *,
    out: str | Path | None = None,
    allow_code: bool = False,
) -> Sweep:
    """Train a run for each setting in the config's `sweep.space`, and choose the best on validation data.

    Args:
        config: The path of a YAML file, or a dict with the same keys.
        overrides: Values that replace the config's, by dotted key, such as `{"train.lr": 1e-3}`. An override
            of a searched key fixes it.
        out: The sweep's folder, by default a new one under `runs/`. If it holds the same sweep, that
            continues. Several processes may work on one folder at once.
        allow_code: Allow importing the Python code that the config names. Default: False, which refuses such
            a config.
    """
    if launch.world_size() > 1:
        raise ConfigError("A sweep does not use torchrun. Start nnode sweep several times with one --out.")
    draft = Draft(config).with_overrides(overrides)
    space = Space(draft, allow_code)
    if dict(leaves(space.example)).get("data.validation") == 0:
        raise ConfigError(f"{draft.where('data.validation')}{NO_VALIDATION}")
    made = out is None or not Path(out).exists()
    path = Path(out) if out else new_folder(f"{draft.name}-sweep")
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        worker = _Worker(space, path)
        while claim := worker.claim():
            worker.run(*claim)
        return worker.finish(made)
    finally:
        optuna.logging.set_verbosity(verbosity)


class _Worker:
    """One process's share of the sweep in `path`."""

    def __init__(self, space: Space, path: Path) -> None:
        self.space, self.path = space, path
        self.first_error: NnodeError | None = None
        task = configs.task_class(space.example.task)
        config = space.example
        if any(within("train.loss", key) or within(key, "train.loss") for key in space.axes):
            # Trials with different losses are compared by the score that goes with the default loss.
            config = config.model_copy(update={"train": config.train.model_copy(update={"loss": None})})
        self.score = task.sweep_score(config)
        self.as_text = hparams.text_columns(space.axes)
        if not (path / "optuna").is_dir():
            check_free(path)
        (path / "optuna").mkdir(parents=True, exist_ok=True)
        # Optuna's own lock would outlive a killed worker.
        self.lock = FileLock(path / "optuna" / "lock")
        with self.lock:
            self._check_same()

    @contextmanager
    def _study(self) -> Iterator[optuna.Study]:
        """Yield Optuna's record of the trials, which no other worker can change within the block."""
        file = self.path / "optuna" / "journal.log"
        with self.lock, storage.writing(file):
            # A kill or a full disk can leave half a record at the end, on which no worker has acted. Optuna
            # would append straight after it, and then fail to read that line. So cut off such a fragment,
            # and also any at the start of a line, which a journal written by nnode 0.1 may have.
            content = file.read_bytes() if file.exists() else b""
            whole = re.sub(rb'(?m)^.+(?=\{"op_code":)', b"", content[: content.rfind(b"}\n") + 1])
            if content != (whole := whole + b"\n" * bool(whole)):
                storage.write(file, whole)
            try:
                journal = JournalStorage(JournalFileBackend(str(file), self.lock))  # type: ignore[arg-type]
            except ValueError as error:
                raise RunError(f"{file} is damaged. Restore it, or choose another --out.") from error
            yield optuna.create_study(study_name="sweep", storage=journal, load_if_exists=True)

    def _check_same(self) -> None:
        """Record the sweep's settings and data in sweep.json, or refuse if it holds those of another."""
        from nnode.runs.job import data_hash

        example, file = self.space.example, self.path / "sweep.json"
        tables = configs.tables(example)
        about = {
            "format": FORMAT,
            "settings": {key: value for key, value in leaves(configs.as_data(example)) if key not in tables},
            "space": dict(leaves(self.space.axes)),
            "seeds": self.space.settings.seeds,
            "data": data_hash(example),
        }
        about = json.loads(
            json.dumps(about, default=lambda value: str(getattr(value, "__qualname__", value)))
        )
        if not file.exists():
            storage.write(file, storage.as_json(about))
        stored = storage.read_json(file)
        if changed := [key for key in about if stored.get(key) != about[key]]:
            raise RunError(
                f"{self.path} holds a sweep with other {changed[0]}, and only sweep.trials may change. "
                "Choose another --out."
            )

    def claim(self) -> tuple[FrozenTrial, FileLock] | None:
        """Return and lock an unfinished trial that no worker holds, or else a new one.

        None if all are taken.
        """
        with self._study() as study:
            trials = study.get_trials()
            for trial in trials:
                if trial.state == TrialState.RUNNING:
                    with suppress(Timeout):
                        return trial, self._lock_trial(trial.number)
            if len(trials) >= self.space.trials or (point := self.space.propose(trials)) is None:
                return None
            study.add_trial(
                optuna.create_trial(
                    state=TrialState.RUNNING, params=point, distributions=self.space.distributions
                )
            )
            return study.get_trials()[-1], self._lock_trial(len(trials))

    def _lock_trial(self, number: int) -> FileLock:
        """Return the acquired lock of a trial, or raise `Timeout` if another worker holds it."""
        lock = FileLock(self.path / "optuna" / f"{number}.lock")
        lock.acquire(blocking=False)
        return lock

    def run(self, trial: FrozenTrial, lock: FileLock) -> None:
        """Train a claimed trial on each seed, record its score or its error, and release `lock`."""
        values = ", ".join(
            f"{key}={sweep_results.shown(v)}" for key, v in self.space.values(trial.params).items()
        )
        log.info(f"Trial {trial.number + 1} of {self.space.trials}: {values}")
        outcome: dict[str, Any]
        try:
            try:
                scores = dict(self._train(trial, offset) for offset in range(self.space.settings.seeds))
                outcome, value = {"scores": scores}, fmean(scores.values())
                log.info(f"Validation {self.score}: {value:.4g}")
            except RunError:
                raise
            except NnodeError as error:
                self.first_error = self.first_error or error
                outcome, value = {"error": str(error)}, math.inf
                log.info(f"The trial failed: {error}")
            with self._study() as study:
                study.set_user_attr(str(trial.number), outcome)
                # As the worst of scores, a failure steers the search away from its region.
                study.tell(trial.number, value)
        except KeyboardInterrupt, SystemExit:
            log.info(f"To continue the sweep, run the same command with --out {hints.quoted(self.path)}")
            raise
        finally:
            lock.release()

    def _train(self, trial: FrozenTrial, offset: int) -> tuple[str, float]:
        """Train or resume one seed of a trial. Returns the run's name and its validation score."""
        draft, config, _ = self.space.at(trial.params)
        seed = config.seed + offset
        name = f"trial-{trial.number + 1:03}" + (f"-seed-{seed}" if self.space.settings.seeds > 1 else "")
        folder = RunFolder(self.path / name)
        if folder.about.exists():
            code = {key: value for key, value in leaves(config) if isinstance(value, Code)}
            run = resume(folder.path, configs.tables(config) | code)
        else:
            shutil.rmtree(folder.path, ignore_errors=True)
            draft = draft.with_overrides({"seed": seed})
            run = train_draft(draft, folder.path, self.space.allow_code, self.as_text)
        if self.score not in (run.metrics.get("validation") or {}):
            raise RunError(NO_VALIDATION)
        score = run.metrics["validation"][self.score]
        return name, math.inf if score is None else score

    def finish(self, made: bool) -> Sweep:
        """Write the table and best/, and return the result. Its `best` is None while no trial has a score.

        If every trial has ended without a score, raise `RunError`. If none even left a run folder, discard
        the sweep and raise this worker's first error instead. `made` says whether this process created the
        sweep's folder.
        """
        with self._study() as study:
            trials = study.get_trials()
            outcomes = [study.user_attrs.get(str(trial.number), {}) for trial in trials]
            values = [self.space.values(trial.params) for trial in trials]
            table, winner = sweep_results.write(self.path, self.score, values, outcomes)
        if winner:
            # Code in the config has been consented to, or was passed as an object.
            given = [value for _, value in leaves([self.space.example, self.space.axes])]
            trusted = self.space.allow_code or any(map(callable, given))
            return Sweep(self.path.absolute(), table, load(self.path / "best", allow_code=trusted))
        if not all(outcomes):
            return Sweep(self.path.absolute(), table, None)
        if self.first_error and not any(self.path.glob("trial-*")):
            discard(self.path, made)
            raise self.first_error
        raise RunError(f"No trial of {self.path} gave a score. The first: {outcomes[0].get('error', 'NaN')}")
