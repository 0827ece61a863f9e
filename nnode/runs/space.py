"""A sweep's search space: which settings are valid, and which one to try next."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial

from nnode.config.loading import Draft, leaves, validated, within
from nnode.config.messages import UnknownSetting
from nnode.config.run import RunConfig
from nnode.config.sweep import Range
from nnode.errors import ConfigError
from nnode.runs import configs

DEFAULT_TRIALS = 20
MAX_GRID = 2000
"""The most combinations of choices that are listed and validated before the first trial."""
MAX_ATTEMPTS = 100
"""How many points are tried in the search for one whose config is valid."""

Point = dict[str, Any]
"""A trial's settings by dotted key: a number for an interval, or the index of a choice in its list.

Optuna stores only scalars, and a choice may be a list or a mapping.
"""


def _extremes(axis: list[Any] | Range) -> Sequence[float]:
    """Return every position in a list of choices, or the two ends of an interval."""
    return range(len(axis)) if isinstance(axis, list) else axis.bounds


class Space:
    """The `sweep.space` of a config. Building it refuses a key or a value that no trial could use.

    Attributes:
        axes: Each searched key's list of choices or interval.
        distributions: The same, as Optuna's distributions over a `Point`.
        grid: Every distinct valid point, or None if they cannot be listed.
        trials: How many settings to try.
        example: The validated config at one valid point.
    """

    def __init__(self, draft: Draft, allow_code: bool) -> None:
        self.draft, self.allow_code = draft, allow_code
        with draft.locating():
            top = validated(
                RunConfig, {"task": ""} | {k: draft.data[k] for k in {"sweep", "seed"} & {*draft.data}}
            )
            if top.sweep is None or not (top.sweep.space or top.sweep.seeds > 1):
                example = "sweep: {space: {model.width: [16, 64], train.lr: {log: [1e-4, 1e-2]}}}"
                raise ConfigError(f"There is nothing to search. Add a line such as {example}", "sweep")
            self.settings, self.seed = top.sweep, top.seed
            # An override of a searched key fixes it.
            self.axes = {key: axis for key, axis in top.sweep.space.items() if key not in draft.overridden}
            self._check()
            self.distributions = {key: self._distribution(key) for key in self.axes}
            self.grid = self._grid()
        self.trials = self.settings.trials or (DEFAULT_TRIALS if self.grid is None else len(self.grid))
        self.trials = min(self.trials, len(self.grid or ()) or self.trials)

    def values(self, point: Point) -> dict[str, Any]:
        """Return the config's values at `point`, by dotted key."""
        return {
            key: axis[point[key]] if isinstance(axis, list) else point[key] for key, axis in self.axes.items()
        }

    def at(self, point: Point) -> tuple[Draft, RunConfig, dict[str, ConfigError]]:
        """Return the config at `point`, before and after validation, and the keys that it leaves out.

        Where `model.kind` is searched, each family leaves out the keys that only others have.
        """
        draft = self.draft.with_overrides(self.values(point), searched=True)
        left_out: dict[str, ConfigError] = {}
        while True:
            try:
                return draft, configs.validate(draft, self.allow_code), left_out
            except ConfigError as error:
                model, key = draft.data.get("model"), error.key or ""
                if "model.kind" not in self.axes or not within(key, "model") or not isinstance(model, dict):
                    raise
                if not isinstance(error, UnknownSetting):
                    # A ResNet has a `solver` too, but refuses the settings that are meant for a Neural ODE.
                    if model["kind"] != "resnet" or "solver" not in model:
                        raise
                    key = "model.solver"
                parent, name = draft.place(key)
                del parent[name]
                left_out[key] = error

    def _corners(self, **fixed: Any) -> Iterator[Point]:
        """Yield every combination of choices and interval ends, with some keys `fixed`.

        `model.kind` varies fastest.
        """
        ends = {
            key: _extremes(axis)
            for key, axis in sorted(self.axes.items(), key=lambda item: item[0] == "model.kind")
        } | {key: [value] for key, value in fixed.items()}
        return (dict(zip(ends, values, strict=True)) for values in itertools.product(*ends.values()))

    def _check(self) -> None:
        """Raise `ConfigError` unless each searched key and extreme gives a valid config. Set `example`."""
        for key, axis in self.axes.items():
            if within(key, "sweep") or key == "task":
                raise ConfigError(f"{key} cannot be searched.", f"sweep.space.{key}")
            for value in _extremes(axis):
                self._first_valid(key, self._corners(**{key: value}))
        point = self._first_valid("", self._corners())
        _, self.example, left_out = self.at(point)
        for key in left_out:
            self._first_valid(key, self._corners())

    def _first_valid(self, key: str, points: Iterator[Point]) -> Point:
        """Return the first of `points` whose config is valid, and from which `at` does not leave out `key`.

        With an empty `key`, any valid config will do. If none of the first `MAX_ATTEMPTS` points does, raise
        the error of the last invalid config or, if all were valid, the first error that left out `key`.
        """
        errors: list[ConfigError] = []
        for point in itertools.islice(points, MAX_ATTEMPTS):
            try:
                left_out = [error for other, error in self.at(point)[2].items() if within(key, other)]
            except ConfigError as error:
                errors.insert(0, error)
                continue
            if not left_out:
                return point
            errors += left_out
        raise errors[0]

    def _distribution(self, key: str) -> BaseDistribution:
        """Return Optuna's distribution for `key`. An interval gives integers if the setting is one."""
        axis = self.axes[key]
        if isinstance(axis, list):
            return CategoricalDistribution(range(len(axis)))
        low, high = axis.bounds
        _, config, _ = self.at(self._first_valid(key, self._corners(**{key: low})))
        if axis.integers or isinstance(dict(leaves(config)).get(key), int):
            return IntDistribution(int(low), int(high), log=bool(axis.log))
        return FloatDistribution(low, high, log=bool(axis.log))

    def _config_key(self, point: Point) -> str | None:
        """Return a text that points with the same effective config share, or None if it is invalid."""
        try:
            return repr(configs.as_data(self.at(point)[1]))
        except ConfigError:
            return None

    def _grid(self) -> list[Point] | None:
        """Return every distinct valid point, or None if there is an interval or are too many to list."""
        lists = [axis for axis in self.axes.values() if isinstance(axis, list)]
        if len(lists) < len(self.axes):
            return None
        if (size := math.prod(map(len, lists))) > MAX_GRID:
            if self.settings.trials:
                return None
            raise ConfigError(f"sweep.space has {size:,} combinations. Set sweep.trials.", "sweep.space")
        distinct: dict[str | None, Point] = {}
        for point in self._corners():
            distinct.setdefault(self._config_key(point), point)
        return [point for config_key, point in distinct.items() if config_key]

    def propose(self, earlier: list[FrozenTrial]) -> Point | None:
        """Return a valid point that is not among the `earlier` trials, or None.

        The result depends only on those trials and the seed.
        """
        seen = {None, *(self._config_key(trial.params) for trial in earlier)}
        suggestions = () if self.grid and self.trials == len(self.grid) else self._suggestions(earlier)
        points = itertools.chain(suggestions, self.grid or ())
        point = next((point for point in points if self._config_key(point) not in seen), None)
        return point if point is not None or earlier else self._first_valid("", self._corners())

    def _suggestions(self, earlier: list[FrozenTrial]) -> Iterator[Point]:
        """Yield the TPE sampler's proposal, then random points in case it is invalid or a repeat."""
        seed = (self.seed * 1_000_003 + len(earlier)) % 2**32
        kinds = self.axes.get("model.kind")
        families = len(kinds) if isinstance(kinds, list) else 0
        startup_trials = max(min(max(self.trials // 3, 3), 10), families)
        # Left to chance, a short sweep may never try one of the families that it is to compare.
        forced_kind = (
            {"model.kind": len(earlier) % families} if families and len(earlier) < startup_trials else {}
        )
        study = optuna.create_study(
            sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=startup_trials)
        )
        study.add_trials(earlier)
        yield study.ask(self.distributions).params | forced_kind
        study.sampler = optuna.samplers.RandomSampler(seed)
        for attempt in range(2 * MAX_ATTEMPTS):
            yield study.ask(self.distributions).params | (forced_kind if attempt < MAX_ATTEMPTS else {})
