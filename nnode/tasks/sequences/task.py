"""`task: sequences`: a network reads each record's rows in order, and predicts the record's target."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from nnode.config.train import Train
from nnode.contract import Draw, Loss, Portable, Results, Stage, Task, reported_part
from nnode.data import Encoder, read_table
from nnode.data.encoding import NumberFeature
from nnode.errors import ConfigError, DataError, RunError
from nnode.tasks.classification.classes import original_labels, with_one_spelling
from nnode.tasks.sequences.augmentation import augmented, default_augmentation
from nnode.tasks.sequences.baselines import standardised_summaries
from nnode.tasks.sequences.network import SequenceNetwork
from nnode.tasks.sequences.plots import record_plots
from nnode.tasks.sequences.portable import RecordEncoding, example_records
from nnode.tasks.sequences.reading import (
    checked_records,
    fit_encoder,
    is_dated,
    target_kind,
    warn_if_unlike_training,
)
from nnode.tasks.sequences.records import (
    Records,
    first_rows,
    split_records,
    with_record_targets,
)
from nnode.tasks.sequences.settings import SOLVER, RNNSettings
from nnode.tasks.sequences.targets import Label, Objective, fit_target, restore_target
from nnode.tasks.supervised.portable import input_description
from nnode.tasks.training import chosen_loss, default_weight_decay, optimizer_names
from nnode.tasks.verdict import verdict

MODEL_DEFAULTS = {"width": 32, "depth": 2, "activation": "silu", "solver": SOLVER}
BLOCK_ROWS = 16_384
"""How many rows, padding included, go through the network at once outside training."""
SECOND_ORDER_STEPS = 200
MIN_STEPS, MAX_STEPS = 800, 5000
STEPS_PER_ROOT_RECORD = 50
"""Between those limits, the default steps are this times the square root of the training records."""
UNAUGMENTED_SHARE = 0.25
"""The steps of the stage without augmentation, as a share of those with it. They are added to the default."""
LR_TIMES_WIDTH = 0.32
"""The default learning rate is this over the width, and at most 0.01."""


class Sequences(Task):
    """`task: sequences`. The baselines are a constant, and a linear model of each record's statistics."""

    score = "loss"

    def __init__(self, config: Any, fitted: dict[str, Any]) -> None:
        super().__init__(config, fitted)
        self.encoder = Encoder.model_validate(fitted["encoder"])
        self.target = restore_target(config.data.target, fitted)
        self.network = SequenceNetwork(
            config.model, self.encoder.width, len(self.target.outputs), fitted["duration"]
        ).to(self.dtype)
        self.parts: dict[str, Records] = {}
        self.truths: dict[str, np.ndarray] = {}

    @classmethod
    def from_data(cls, config: Any) -> Self:
        """Read the table, split it by record, and fit the encodings of the features and the target."""
        table = read_table(config.data.file, config.data)
        data = config.data.model_copy(update=table.reading)
        table = with_record_targets(with_one_spelling(table, data.target), data)
        data = data.model_copy(update={"target_kind": target_kind(first_rows(table, data.group), data)})
        tables = split_records(table, data)
        encoder, dated = fit_encoder(tables["train"], data), is_dated(table, data)
        parts = {name: checked_records(part, data, encoder, dated=dated) for name, part in tables.items()}
        train = parts["train"]
        if len(train) < 2:
            raise DataError(f"{table.source} leaves one record to train on. Hold out fewer, or add more.")
        if train.lengths.max() == 1:
            raise DataError(
                f"In {table.source}, every {data.group} has one row. Check data.group, or use "
                "task: classification or regression."
            )
        # Only labels are augmented by default. Noise would bias a predicted number towards its mean, and a
        # dropped row may be the one that the number depends on, such as a peak.
        defaults = default_augmentation(len(train), len(encoder.names))
        data = data.model_copy(
            update={
                key: value if data.target_kind == "label" else 0.0
                for key, value in defaults.items()
                if getattr(data, key) is None
            }
        )
        fitted = fit_target(train.record_rows, data.target, data.target_kind) | {
            "encoder": encoder.model_dump(),
            "dated": dated,
            "duration": train.typical_duration() or 1.0,
            "longest": int(train.lengths.max()),
        }
        model = config.model
        model = model if isinstance(model, RNNSettings) else model.with_defaults(**MODEL_DEFAULTS)
        task = cls(config.model_copy(update={"data": data, "model": model}), fitted)
        task.parts, task.rows = parts, len(train)
        task.truths = {name: task.target.truth(part.record_rows) for name, part in parts.items()}
        return task

    def defaults(self) -> dict[str, Any]:
        given, loss = self.config.train, self.target.default_loss
        if given.only_second_order:
            return {"loss": loss, "steps": SECOND_ORDER_STEPS}
        steps = STEPS_PER_ROOT_RECORD * len(self.parts["train"]) ** 0.5
        steps = round(min(max(steps, MIN_STEPS), MAX_STEPS), -2)
        if self._has_unaugmented_stage:
            steps *= 1 + UNAUGMENTED_SHARE
        is_plain_sgd = "sgd" in optimizer_names(given)
        return {
            "loss": loss,
            "optimizer": "adamw",
            "steps": int(steps),
            "batch_size": 32,
            "lr": min(LR_TIMES_WIDTH / self.config.model.width, 0.01),
            "weight_decay": default_weight_decay(given, 0.2),
            "warmup": 0.0 if is_plain_sgd else 0.05,
            "average": 0.0 if is_plain_sgd else 0.99,
            "clip": 1.0,
        }

    def stages(self, train: Train) -> list[Stage]:
        if any(optimizer.name == "lm" for optimizer in train.chain):
            raise ConfigError("task: sequences has no lm optimiser. Use adamw or lbfgs.", "train.optimizer")
        loss = chosen_loss(train, self.target.default_loss)
        objective = self.target.objective(loss, self.truths["train"])
        stages: list[Stage] = [SequenceStage(self, objective, augments=True)]
        return (
            [*stages, SequenceStage(self, objective, augments=False)]
            if self._has_unaugmented_stage
            else stages
        )

    @property
    def _has_unaugmented_stage(self) -> bool:
        """Whether a stage without augmentation follows the one with it.

        Noise hides a label that depends on differences that are small beside a feature's spread. The second
        stage can learn those. If it only overfits, validation keeps the weights that it began with.
        """
        data = self.config.data
        is_augmented = (data.noise or data.dropout) and not self.config.train.only_second_order
        return bool(is_augmented) and "validation" in self.parts

    def tensor(self, batch: np.ndarray) -> Tensor:
        """Return padded records in the network's dtype, on its device."""
        return torch.from_numpy(batch).to(self.dtype).to(self.device)

    def outputs_for(self, records: Records) -> Tensor:
        """Return the network's outputs [records, outputs], computed in blocks to bound the memory."""
        outputs = torch.empty(len(records), len(self.target.outputs), dtype=self.dtype, device=self.device)
        for block in records.blocks(BLOCK_ROWS):
            outputs[torch.from_numpy(block)] = self.network(self.tensor(records.padded(block)))
        return outputs

    def decode(self, outputs: Tensor) -> np.ndarray:
        """Return the network's `outputs` as probabilities, or in the user's units."""
        return self.target.decoder()(outputs.cpu().double()).numpy()

    def results(self) -> Results:
        """Score each part, and compare the model with the baselines on the part that is reported."""
        target = self.target
        predictions = {name: self.decode(self.outputs_for(part)) for name, part in self.parts.items()}
        metrics = {name: target.scores(self.truths[name], found) for name, found in predictions.items()}
        name = reported_part(self.parts)
        part, truth = self.parts[name], self.truths[name]
        train_x, x = standardised_summaries(self.parts["train"], part)
        baselines = target.baselines(train_x, self.truths["train"], x)
        metrics["baselines"] = {key: target.scores(truth, found) for key, found in baselines.items()}
        frame = self._frame(part, predictions[name])
        is_label = isinstance(target, Label)
        frame.insert(1, f"{target.name}_true", part.record_rows.labels(target.name) if is_label else truth)
        groups = (
            part.record_rows.labels(target.name)
            if is_label
            else np.where(truth > np.median(truth), f"high {target.name}", f"low {target.name}")
        )
        time_label = "seconds" if self.fitted["dated"] else self.config.data.time or "rows"
        plots = [
            *target.plots(truth, predictions[name], name),
            *record_plots(part, groups, self.encoder, f"{time_label} since the record's start"),
        ]
        summary = verdict(metrics[name], metrics["baselines"], target.verdict_metric, name)
        return Results(metrics, summary, frame if name == "test" else None, plots)

    def predict(self, source: Any) -> pd.DataFrame:
        """Return a row for each record of a file or DataFrame, in order: its group and its prediction."""
        records = self._read(source, labelled=False)
        return self._frame(records, self.decode(self.outputs_for(records)))

    def evaluate(self, source: Any) -> dict[str, Any]:
        """Return the scores on those records of a file or DataFrame that have a target."""
        records = self._read(source, labelled=True)
        return self.target.scores(
            self.target.truth(records.record_rows), self.decode(self.outputs_for(records))
        )

    def portable(self) -> Portable:
        """Return the model for records of as many rows as the longest in training, padded with NaN."""
        if getattr(self.network.layer, "is_adaptive", False):
            raise RunError(
                "A sequence model with an adaptive solver cannot be exported. Train it with a fixed-step "
                "method, or use nnode.load to run it."
            )
        rows, decoder = self.fitted["longest"], self.target.decoder().to(self.dtype)
        module = nn.Sequential(RecordEncoding(self.encoder, self.dtype), self.network, decoder)
        example = example_records(self.encoder, rows, self.fitted["duration"], self.dtype)
        time = (self.config.data.time or "row number") + " (seconds)" * self.fitted["dated"]
        inputs = [time, *map(input_description, self.encoder.features)]
        return Portable(module.to(self.device), example.to(self.device), inputs, self.target.outputs)

    def _read(self, source: Any, *, labelled: bool) -> Records:
        """Return the encoded records of a file or DataFrame. With `labelled`, only those with a target."""
        data = self.config.data
        names = [data.group, data.target, *filter(None, [data.time]), *self.encoder.names]
        table = read_table(source, data, original=False).matching(names)
        table = with_record_targets(with_one_spelling(table, data.target), data) if labelled else table
        records = checked_records(table, data, self.encoder, dated=self.fitted["dated"])
        warn_if_unlike_training(table, records, self.encoder, self.fitted["duration"])
        return records

    def _frame(self, records: Records, predictions: np.ndarray) -> pd.DataFrame:
        frame, group = self.target.frame(predictions), self.config.data.group
        frame.insert(0, group, original_labels(list(records.record_rows.labels(group))))
        return frame


class SequenceStage(Stage):
    """Trains on batches of (padded records, their truth), with noise and dropout if `augments`."""

    def __init__(self, task: Sequences, objective: Objective, augments: bool) -> None:
        self.task, self.objective, self.augments = task, objective, augments
        self.name, self.share = ("fit", 1.0) if augments else ("fit without augmentation", UNAUGMENTED_SHARE)
        self.truths = {name: torch.from_numpy(truth) for name, truth in task.truths.items() if name != "test"}
        numbers = {one.name for one in task.encoder.features if isinstance(one, NumberFeature)}
        self.is_number = np.array([False, *(output in numbers for output in task.encoder.outputs)])

    def parameters(self) -> Iterable[Tensor]:
        return self.task.parameters()

    def batch(self, draw: Draw) -> tuple[Tensor, Tensor]:
        records, data = self.task.parts["train"], self.task.config.data
        # Every process augments the whole batch and then takes its share, so that all see the same numbers.
        chosen = replace(draw, processes=1).rows(len(records))
        batch = records.padded(chosen.numpy())
        if self.augments and not draw.second_order:
            batch = augmented(batch, self.is_number, data.noise, data.dropout, draw.rng().spawn(1)[0])
        return draw.shard(self.task.tensor(batch)), draw.shard(self.truths["train"][chosen])

    def loss(self, batch: tuple[Tensor, Tensor]) -> Loss:
        return Loss(self._compare(self.task.network(batch[0]), batch[1]))

    def validate(self) -> dict[str, float]:
        task = self.task
        if "validation" not in task.parts:
            return {}
        outputs = task.outputs_for(task.parts["validation"])
        metric = task.target.verdict_metric
        score = task.target.scores(task.truths["validation"], task.decode(outputs))[metric]
        return {"loss": self._compare(outputs, self.truths["validation"]).item(), metric: score}

    def _compare(self, outputs: Tensor, truth: Tensor) -> Tensor:
        return self.objective(outputs, truth.to(outputs.device))


TASK = Sequences
