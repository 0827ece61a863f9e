"""Inputs that are the columns of a table, and the default network and training for them.

A numeric column may be extended with its *rank*, a piecewise linear estimate of its distribution function
through the points called *knots*, and with *ramps*, the features of a piecewise linear encoding of that rank.
A `Member` gives the encoding and the lasso of one network of the ensemble.
"""

import logging
from collections import OrderedDict
from itertools import accumulate, cycle, islice, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nnode.config.model import CustomSettings, FlowSettings
from nnode.data import Encoder, Table, read_table, split
from nnode.data.encoding import CategoryFeature
from nnode.data.survey import is_named_as_id
from nnode.data.table import normalized
from nnode.errors import ConfigError, DataError
from nnode.nn.families import build_map
from nnode.tasks.extrapolation import note_outside
from nnode.tasks.supervised.ensemble import MEMBERS, Ensemble, Member, PeriodicEmbedding
from nnode.tasks.supervised.identifiers import is_id, keeping_ids, without_dropped
from nnode.tasks.supervised.inputs import Examples, Inputs, Prepared, TrainingDefaults, labelled_rows
from nnode.tasks.supervised.portable import Encoding, example_rows, input_description
from nnode.tasks.supervised.ranks import Ranks, fit_fine_knots, fit_knots

log = logging.getLogger(__name__)

SIZES: dict[str, dict[str, int]] = {
    "mlp": {"width": 128, "depth": 3},
    "resnet": {"width": 96, "depth": 2},
    "neural_ode": {"width": 64, "depth": 2},
}
LR_TIMES_WIDTH = {"mlp": 1.28, "resnet": 0.48, "neural_ode": 0.48}
"""The default learning rate is this over the width, so that a step changes a wider layer's output no more."""
LM_WIDTH = 16
"""The default width under Levenberg-Marquardt, whose step costs the cube of the number of weights."""
SOLVER = {"method": "rk4", "steps": 2, "rtol": 1e-3, "atol": 1e-4}
MAX_RANKED_COLUMNS = 200
"""Above this many columns of numbers, doubling them with ranks costs too much time."""
MAX_RAMPED_COLUMNS = 24
ROWS_PER_RAMPED_COLUMN = 50
"""A lone network gets ramps only with few columns and enough rows, as it cannot fall back on another."""
MAX_MEMBER_INPUTS = 400
"""Bounds the inputs of each member of an ensemble, with their ranks and ramps, and so the cost of a step.
A member that would exceed it gets fewer ramps, and no periodic embedding."""
MAX_ENSEMBLE_STEPS = 20_000
"""The default ensemble has as many networks as take this many steps together, but at least two."""
MIN_STEPS, MAX_STEPS = 2000, 20_000
"""The steps of each network. Fewer underfit even a small table, and early stopping prevents too many."""
ENSEMBLE_DECAY = 2
"""Multiplies the weight decay of an ensemble, whose finer encodings overfit sooner."""
MAX_WEIGHT_DECAY = 0.2
"""The decay grows as the table shrinks, but beyond this it underfits."""
UNRECORDED_MEMBERS = (Member(8), Member(8, frequency=12), Member(32), Member(8, frequency=5))
"""The members of a run whose `fitted` has "ramps" but no "members". A single network takes the first. An
ensemble that was saved before its members were recorded takes them in turn."""


class ColumnInputs(Inputs):
    """The columns of a table, encoded by `nnode.data.Encoder` and by default extended with their ranks."""

    def __init__(self, config: Any, fitted: dict[str, Any]) -> None:
        super().__init__(config, fitted)
        self.encoder = Encoder.model_validate(fitted["encoder"])
        unrecorded = UNRECORDED_MEMBERS if fitted.get("ramps") else [Member(0)]
        count = getattr(config.model, "members", None) or 1
        self.members = [Member(*one) for one in islice(cycle(fitted.get("members", unrecorded)), count)]
        self.first_layers: list[nn.Linear] = []
        """Each member's layer that reads the inputs, to which the lasso applies."""
        self.block_rows = int(np.clip(2**16 // self.encoder.width, 64, 2048))
        self.fixed_layers = int(bool(fitted["knots"]) and not _takes_raw_inputs(config.model))

    @classmethod
    def prepare(cls, config: Any, table: Table, *, stratified: bool) -> Prepared:
        """Split `table`, by class if `stratified`, and fit its encoding to the training rows.

        Returns the config with its defaults filled in, the `fitted` dict that `__init__` reads, and the
        encoded rows of each part that has any.
        """
        data = config.data
        names = feature_candidates(table, data)
        # An ID would tell apart rows that are otherwise the same, and so let them fall on both sides.
        compared = data.features or [name for name in names if not is_named_as_id(name)]
        stratify = data.target[0] if stratified else None
        parts = split(
            table, keeping_ids(data), time=data.time, group=data.group, stratify=stratify, features=compared
        )
        tables = {
            name: labelled_rows(part, data.target, name) for name, part in vars(parts).items() if len(part)
        }
        encoder = _fit_encoder(tables["train"], names, chosen=data.features is not None)
        # Another file may spell its labels differently.
        for part in tables.values():
            for feature in encoder.features if part.columns is not table.columns else []:
                if isinstance(feature, CategoryFeature):
                    _note_unseen(part, feature)
        dtype = config.train.dtype
        examples = {name: Examples(part, encoder.transform(part, dtype)) for name, part in tables.items()}
        if data.ranks is None:
            unranked = (
                _takes_raw_inputs(config.model)
                or _has_second_order(config)
                or sum(not isinstance(one, CategoryFeature) for one in encoder.features) > MAX_RANKED_COLUMNS
            )
            data = data.model_copy(update={"ranks": not unranked})
        model = _with_default_sizes(config, _default_members(config, tables))
        is_ensemble, x = getattr(model, "members", 1) > 1, examples["train"].x
        knots = (fit_fine_knots if is_ensemble else fit_knots)(x) if data.ranks else {}
        fitted: dict[str, Any] = {"encoder": encoder.model_dump(), "knots": knots}
        if is_ensemble:
            most = max((MAX_MEMBER_INPUTS - encoder.width) // max(len(knots), 1) - 1, 0)
            fitted["members"] = [
                list(one if one.ramps <= most else one._replace(ramps=most, frequency=0)) for one in MEMBERS
            ]
        elif len(knots) <= min(MAX_RAMPED_COLUMNS, len(x) / ROWS_PER_RAMPED_COLUMN):
            fitted["ramps"] = UNRECORDED_MEMBERS[0].ramps
        return Prepared(config.model_copy(update={"data": data, "model": model}), fitted, examples)

    def read(self, source: Any, *, labelled: bool) -> Examples:
        """Read and encode a table, and warn of values unlike the training rows'.

        With `labelled`, only the rows that have a target are kept.
        """
        targets = self.config.data.target
        table = read_table(source, keeping_ids(self.config.data), original=False).matching(
            [*self.encoder.names, *targets]
        )
        if labelled:
            table = labelled_rows(table, targets, "given")
        for feature in self.encoder.features:
            if isinstance(feature, CategoryFeature):
                _note_unseen(table, feature)
            else:
                note_outside(table, feature)
        with np.errstate(over="ignore"):
            return Examples(table, self.encoder.transform(table, self.config.train.dtype))

    def network(self, outputs: int) -> nn.Sequential | Ensemble:
        """Return the model, or an ensemble of them if `model.members` is above 1."""
        networks = [self._network(outputs, member) for member in self.members]
        return Ensemble(networks) if len(networks) > 1 else networks[0]

    def _network(self, outputs: int, member: Member) -> nn.Sequential:
        """Return one model, after the layers that add the inputs' ranks and embeddings, if there are any."""
        layers: dict[str, nn.Module] = {}
        width = self.encoder.width
        if knots := self.fitted["knots"]:
            layers["ranks"] = ranks = Ranks(knots, member.ramps, member.height, member.bound)
            if member.frequency:
                embedding = PeriodicEmbedding(slice(width, width + len(knots)), member.frequency)
                layers["embedding"], width = embedding, width + embedding.added
            width += ranks.added
        layers["model"] = model = build_map(self.config.model, width, outputs)
        if not _takes_raw_inputs(self.config.model):
            self.first_layers.append(next(layer for layer in model.modules() if isinstance(layer, nn.Linear)))
        return nn.Sequential(OrderedDict(layers))

    def columns(self) -> dict[str, slice]:
        """Return, for each feature column of the table, its positions among the encoded inputs."""
        edges = accumulate((len(feature.outputs) for feature in self.encoder.features), initial=0)
        return {name: slice(*ends) for name, ends in zip(self.encoder.names, pairwise(edges), strict=True)}

    def training_defaults(self, rows: int) -> TrainingDefaults:
        # Empirical laws: more rows get larger batches, and need less regularisation.
        batch_size = 128 if rows <= 1500 else 256 if rows <= 100_000 else 512
        factor = ENSEMBLE_DECAY if len(self.members) > 1 else 1
        weight_decay = min(factor * 0.85 * (batch_size / rows) ** 0.5, MAX_WEIGHT_DECAY)
        model = self.config.model
        lr = (
            3e-3 if isinstance(model, CustomSettings) else min(LR_TIMES_WIDTH[model.kind] / model.width, 1e-2)
        )
        return TrainingDefaults(_default_steps(rows), batch_size, lr, round(weight_decay, 3))

    def decay(self, rate: float) -> None:
        """Soft-threshold the weights of each first layer, which is the proximal step of its lasso.

        `rate` is the learning rate times `train.weight_decay`. The threshold is `rate * member.lasso`.
        """
        for layer, member in zip(self.first_layers, self.members, strict=False):
            threshold = rate * member.lasso
            layer.weight.sub_(layer.weight.clamp(-threshold, threshold))

    def portable(self, dtype: torch.dtype) -> tuple[nn.Module, Tensor, list[str]]:
        """Return for export the encoding as a module, example rows, and a description of each column."""
        names = [input_description(feature) for feature in self.encoder.features]
        return Encoding(self.encoder, dtype), example_rows(self.encoder, dtype), names


def feature_candidates(table: Table, data: Any) -> list[str]:
    """Return the columns that may be features, after checking that those named in `data` exist."""
    if data.target is None:
        names = ", ".join(table.names[:30]) + (", ..." if len(table.names) > 30 else "")
        raise ConfigError(
            f"data.target is missing. Name the column to predict, one of: {names}.", "data.target"
        )
    roles = [*data.target, *filter(None, [data.group, data.time])]
    for name in roles + (data.features or []):
        table.column(name)
    return data.features or [name for name in without_dropped(table, data) if name not in roles]


def _fit_encoder(train: Table, names: list[str], *, chosen: bool) -> Encoder:
    """Fit the encoder of the columns `names`. IDs are left out, unless the user has `chosen` the columns."""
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
        log.warning(f"Left out, being constant or labels that never repeat: {', '.join(unused[:30])}.")
    return encoder


def _takes_raw_inputs(model: Any) -> bool:
    """Return whether the user's own module or a zero-padded state receives the inputs as they are."""
    return isinstance(model, CustomSettings) or (
        isinstance(model, FlowSettings) and model.augment is not None
    )


def _has_second_order(config: Any) -> bool:
    """Return whether a second-order optimiser runs. It needs a smooth network: no ReLU and no ranks."""
    return any(optimizer.second_order for optimizer in config.train.chain)


def _default_members(config: Any, tables: dict[str, Table]) -> int:
    """Return the size of the ensemble. A user who sets the length of training means that of one network."""
    train = config.train
    has_length = train.given("steps") or train.given("epochs") or any(entry.steps for entry in train.chain)
    if (
        has_length
        or _has_second_order(config)
        or _takes_raw_inputs(config.model)
        or "validation" not in tables
    ):
        return 1
    affordable = min(max(MAX_ENSEMBLE_STEPS // _default_steps(len(tables["train"])), 2), len(MEMBERS))
    return 2 if config.model.kind == "neural_ode" else affordable


def _default_steps(rows: int) -> int:
    """Return the steps of each network for so many training `rows`, by an empirical power law."""
    return int(round(np.clip(2000 * (rows / 2000) ** 0.37, MIN_STEPS, MAX_STEPS), -2))


def _with_default_sizes(config: Any, members: int) -> Any:
    """Return `config.model` with defaults for its sizes, `members`, activation and solver."""
    sizes = SIZES.get(config.model.kind, {})
    if any(optimizer.name == "lm" for optimizer in config.train.chain):
        sizes = sizes | {"width": LM_WIDTH}
    return config.model.with_defaults(
        **sizes, members=members, activation="tanh" if _has_second_order(config) else "relu", solver=SOLVER
    )


def _note_unseen(table: Table, feature: CategoryFeature) -> None:
    """Warn of labels that are not among the feature's training categories."""
    known = set(feature.categories)
    codes, labels = table.codes(feature.name, missing=True)
    unseen = [code for code, label in enumerate(labels) if normalized(label) not in known]
    if unseen:
        rows = np.flatnonzero(np.isin(codes, unseen))
        others = ", ".join(repr(labels[code][:40]) for code in unseen[1:5]) + ", ..." * (len(unseen) > 5)
        log.warning(
            f"{table.where(rows[0], feature.name)}: the label {labels[unseen[0]][:40]!r} was absent or rare "
            f"in training{f', as were {others}' if others else ''}. "
            f"Such cells ({len(rows):,}) are read as missing."
        )
