"""Inputs that are the columns of a table, and the default network and training for them."""

import logging
from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nnode.config.model import CustomSettings, FlowSettings
from nnode.data import Encoder, Table, read_table, split
from nnode.data.encoding import CategoryFeature, NumberFeature
from nnode.data.survey import is_named_as_id
from nnode.data.table import normalized
from nnode.errors import ConfigError, DataError
from nnode.nn.families import build_map
from nnode.tasks.supervised.inputs import Budget, Examples, Inputs, Prepared, labelled_rows
from nnode.tasks.supervised.portable import Encoding, described, example_rows
from nnode.tasks.supervised.ranks import Ranks, fit_knots

log = logging.getLogger(__name__)

SIZES: dict[str, dict[str, int]] = {
    "mlp": {"width": 128, "depth": 3},
    "resnet": {"width": 96, "depth": 2},
    "neural_ode": {"width": 64, "depth": 2},
}
RATE_TIMES_WIDTH = {"mlp": 1.28, "resnet": 0.48, "neural_ode": 0.48}
LM_WIDTH = 16
"""Levenberg-Marquardt solves a linear system with a row for each weight."""
SOLVER = {"method": "rk4", "steps": 2, "rtol": 1e-3, "atol": 1e-4}
MOST_RANKED_INPUTS = 200
RAMPS = 8
MOST_RAMPED_COLUMNS = 24
ROWS_PER_RAMPED_COLUMN = 50
SELECTION = 0.15
"""Under weight decay an input's weights also shrink as a group, as fast as a weight of this size does."""


class Columns(Inputs):
    entry: nn.Linear | None = None
    """The layer that reads the inputs."""

    def __init__(self, config: Any, fitted: dict[str, Any]) -> None:
        super().__init__(config, fitted)
        self.encoder = Encoder.model_validate(fitted["encoder"])
        self.block_rows = int(np.clip(2**16 // self.encoder.width, 64, 2048))
        self.fixed_layers = int(bool(fitted["knots"]) and not _has_own_inputs(config.model))

    @classmethod
    def prepare(cls, config: Any, table: Table, *, stratified: bool) -> Prepared:
        """Split the table, and learn its encoding from the training rows."""
        data = config.data
        names = candidates(table, data)
        # An ID would tell apart rows that are otherwise the same, and so let them fall on both sides.
        compared = data.features or [name for name in names if not is_named_as_id(name)]
        stratify = data.target[0] if stratified else None
        parts = split(table, data, time=data.time, group=data.group, stratify=stratify, features=compared)
        tables = {
            name: labelled_rows(part, data.target, name) for name, part in vars(parts).items() if len(part)
        }
        encoder = _fit_encoder(tables["train"], names, chosen=data.features is not None)
        dtype = config.train.dtype
        examples = {name: Examples(part, encoder.transform(part, dtype)) for name, part in tables.items()}
        if data.ranks is None:
            plain = _has_own_inputs(config.model) or _is_smooth(config) or encoder.width > MOST_RANKED_INPUTS
            data = data.model_copy(update={"ranks": not plain})
        knots = fit_knots(examples["train"].x) if data.ranks else {}
        ramped = len(knots) <= min(MOST_RAMPED_COLUMNS, len(tables["train"]) / ROWS_PER_RAMPED_COLUMN)
        fitted = {"encoder": encoder.model_dump(), "knots": knots, "ramps": RAMPS * ramped}
        return Prepared(config.model_copy(update={"data": data, "model": _sized(config)}), fitted, examples)

    def read(self, source: Any, *, labelled: bool) -> Examples:
        targets = self.config.data.target
        table = read_table(source, self.config.data, original=False).matching([*self.encoder.names, *targets])
        if labelled:
            table = labelled_rows(table, targets, "given")
        for feature in self.encoder.features:
            if isinstance(feature, CategoryFeature):
                _note_unseen(table, feature)
            else:
                _note_outside(table, feature)
        with np.errstate(over="ignore"):
            return Examples(table, self.encoder.transform(table, self.config.train.dtype))

    def network(self, outputs: int) -> nn.Sequential:
        layers: dict[str, nn.Module] = {}
        width = self.encoder.width
        if knots := self.fitted["knots"]:
            layers["ranks"] = ranks = Ranks(knots, self.fitted["ramps"])
            width += ranks.added
        layers["model"] = build_map(self.config.model, width, outputs)
        if not _has_own_inputs(self.config.model):
            self.entry = next(layer for layer in layers["model"].modules() if isinstance(layer, nn.Linear))
        return nn.Sequential(OrderedDict(layers))

    def budget(self, rows: int) -> Budget:
        batch_size = 128 if rows <= 1500 else 256 if rows <= 100_000 else 512
        steps = np.clip(2000 * (rows / 2000) ** 0.37, 2000, 20_000)
        # The more batches an epoch has, the less the weights need holding back.
        weight_decay = min(0.85 * (batch_size / rows) ** 0.5, 0.2)
        model = self.config.model
        lr = (
            3e-3
            if isinstance(model, CustomSettings)
            else min(RATE_TIMES_WIDTH[model.kind] / model.width, 1e-2)
        )
        return Budget(int(round(steps, -2)), batch_size, lr, round(weight_decay, 3))

    def decay(self, rate: float) -> None:
        """The proximal step of a group lasso, which silences columns that do not help."""
        if self.entry is not None:
            weight = self.entry.weight
            norms = weight.square().sum(0).sqrt_().clamp_(min=1e-30)
            weight *= (1 - rate * SELECTION * len(weight) ** 0.5 / norms).clamp_(min=0)

    def portable(self, dtype: torch.dtype) -> tuple[nn.Module, Tensor, list[str]]:
        names = [described(feature) for feature in self.encoder.features]
        return Encoding(self.encoder, dtype), example_rows(self.encoder, dtype), names


def candidates(table: Table, data: Any) -> list[str]:
    """The columns that may be features, once every column that the settings name is known to exist."""
    if data.target is None:
        names = ", ".join(table.names[:30]) + (", ..." if len(table.names) > 30 else "")
        raise ConfigError(
            f"data.target is missing. Name the column to predict, one of: {names}.", "data.target"
        )
    roles = [*data.target, *filter(None, [data.group, data.time])]
    for name in roles + (data.features or []):
        table.column(name)
    return data.features or [name for name in table.names if name not in roles]


def is_id(table: Table, name: str) -> bool:
    """In a file sorted by its target, a row's number gives the answer away."""
    if not is_named_as_id(name) or table.kind(name) != "number":
        return False
    values = table.values(name, missing=True)
    return bool(np.all(values == np.round(values))) and len(np.unique(values)) > len(values) / 2


def _fit_encoder(train: Table, names: list[str], *, chosen: bool) -> Encoder:
    ids = [] if chosen or len(names) == 1 else [name for name in names if is_id(train, name)]
    if ids:
        log.warning(f"Left out as IDs: {', '.join(ids)}. To use one, list it in data.features.")
    encoder = Encoder.fit(train, [name for name in names if name not in ids])
    if not encoder.width:
        raise DataError(
            f"{train.source} has nothing to predict from: "
            f"no feature varies over the {len(train):,} training rows."
        )
    kept = {*ids, *encoder.names}
    if unused := [name for name in names if name not in kept]:
        log.warning(f"Left out for being constant or never repeating a label: {', '.join(unused[:30])}.")
    return encoder


def _has_own_inputs(model: Any) -> bool:
    """With a module of their own or a padded state, users have said what becomes of the inputs."""
    return isinstance(model, CustomSettings) or (
        isinstance(model, FlowSettings) and model.augment is not None
    )


def _is_smooth(config: Any) -> bool:
    """A second-order optimiser is for fitting a smooth function closely, which kinks would prevent."""
    return any(link.second_order for link in config.train.chain)


def _sized(config: Any) -> Any:
    sizes = SIZES.get(config.model.kind, {})
    if any(link.name == "lm" for link in config.train.chain):
        sizes = sizes | {"width": LM_WIDTH}
    return config.model.with_defaults(
        **sizes, activation="tanh" if _is_smooth(config) else "relu", solver=SOLVER
    )


def _note_unseen(table: Table, feature: CategoryFeature) -> None:
    known = set(feature.categories)
    unseen = [label for label in table.codes(feature.name, missing=True)[1] if normalized(label) not in known]
    if unseen:
        shown = ", ".join(repr(label[:40]) for label in unseen[:5]) + (", ..." if len(unseen) > 5 else "")
        log.warning(f"Column {feature.name} has labels that were not learned, which count as empty: {shown}.")


def _note_outside(table: Table, feature: NumberFeature) -> None:
    """A tenth of the range beyond it is what any new sample brings."""
    if feature.span and feature.kind == "number":
        (low, high), values = feature.span, table.values(feature.name, missing=True)
        rows = np.flatnonzero(abs(values - (low + high) / 2) > 0.6 * (high - low))
        if len(rows):
            log.warning(
                f"{table.where(rows[0], feature.name)}: {values[rows[0]]:g} is far outside the training "
                f"range, {low:g} to {high:g}. Predictions for such rows ({len(rows):,}) are extrapolations."
            )
