"""`nnode.Trainer`: the same training loop for any module, without a config or a run folder."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from nnode.config.loading import plain, validated
from nnode.config.run import RunConfig
from nnode.contract import Draw, Loss, NetworkStage
from nnode.contract.task import device_named
from nnode.errors import ConfigError, DataError, ModelError
from nnode.nn.losses import DIVISORS, get_loss
from nnode.training.devices import automatic_device
from nnode.training.loop import Loop
from nnode.training.plan import plan, resolve
from nnode.training.processes import Processes, process_group
from nnode.training.progress_bar import ProgressBar
from nnode.training.record import Record

Batch = tuple[Tensor, ...]
Data = tuple[Any, ...] | list[Any] | TensorDataset | DataLoader
VALIDATION_ROWS = 4096
"""Rows that are validated at once."""


class Supervised(NetworkStage):
    """The stage of `Trainer.fit`: `loss(model(*inputs), target)` on tensors or a DataLoader's batches."""

    def __init__(self, model: nn.Module, data: Data, validation: Data | None, loss: Any) -> None:
        self.network, self.function = model, get_loss(loss)
        self.divisor_of = DIVISORS.get(self.function) if isinstance(loss, str) else None
        self.least_squares = self.divisor_of is not None
        self.like = next(model.parameters())  # The data gets its dtype and device.
        # The user's own loss may give NaN a meaning.
        self.refuses_nan = isinstance(loss, str)
        self.data = self._source(data)
        self.validation = None if validation is None else self._source(validation)
        self.stream: Iterator[Batch] = self._cycle()
        self.needs_residuals = self.has_had_gradient = False

    def _source(self, data: Data) -> Batch | DataLoader:
        """Return a DataLoader as it is, and other data as checked tensors."""
        if isinstance(data, DataLoader):
            return data
        tensors = self._tensors(data.tensors if isinstance(data, TensorDataset) else data)
        for tensor in tensors if self.refuses_nan else ():
            # The sum finds a NaN without a copy of the data.
            if not tensor.sum().isfinite() and len(places := (~tensor.isfinite()).nonzero()):
                part = "targets" if tensor is tensors[-1] else "inputs"
                raise DataError(f"Row {places[0, 0]} of the {part} holds NaN or infinity. Fill or drop it.")
        return tensors

    def _tensors(self, parts: Any) -> Batch:
        """Return (inputs, ..., targets) on the model's device, and in its dtype if they are floats."""
        if not isinstance(parts, tuple | list) or len(parts) < 2:
            raise DataError("The data must be a pair (inputs, targets), or a DataLoader of such pairs.")
        tensors = [
            part.detach() if isinstance(part, Tensor) else torch.tensor(np.asarray(part)) for part in parts
        ]
        lengths = [len(tensor) if tensor.ndim else 0 for tensor in tensors]
        if len(set(lengths)) > 1 or not lengths[0]:
            raise DataError(
                f"The inputs and targets need the same number of rows, at least one, but have {lengths}."
            )
        return tuple(t.to(self.like) if t.is_floating_point() else t.to(self.like.device) for t in tensors)

    def _cycle(self) -> Iterator[Batch]:
        """Yield a DataLoader's batches, epoch after epoch."""
        while True:
            batch = None
            for batch in self.data:
                yield self._tensors(batch)
            if batch is None:
                raise DataError("The DataLoader gives no batches.")

    def parameters(self) -> Iterable[Tensor]:
        return self.network.parameters()

    def batch(self, draw: Draw) -> Batch:
        """Return this step's (inputs, ..., targets). A second-order optimiser gets all the rows."""
        self.needs_residuals = draw.second_order and self.least_squares
        if isinstance(self.data, DataLoader) and not draw.second_order:
            return tuple(draw.shard(tensor) for tensor in next(self.stream))
        if draw.batch_size is None and draw.processes == 1:
            return self._all_rows
        rows = draw.rows(len(self._all_rows[0])).to(self.like.device)
        return tuple(tensor.index_select(0, rows) for tensor in self._all_rows)

    @cached_property
    def _all_rows(self) -> Batch:
        """The training data as tensors. Those of a DataLoader are one epoch of its batches."""
        if isinstance(self.data, DataLoader):
            return tuple(map(torch.cat, zip(*map(self._tensors, self.data), strict=True)))
        return self.data

    def table(self) -> Batch | None:
        """Return all training rows, from which compiled steps draw their batches. None for a DataLoader."""
        return None if isinstance(self.data, DataLoader) else self.data

    def loss(self, batch: Batch) -> Loss:
        return self.compare(self.network(*batch[:-1]), batch)

    def divisor(self, targets: Tensor) -> float | None:
        """Return c if the loss is ‖outputs − targets‖²/c, and otherwise None."""
        return self.divisor_of(targets) if self.divisor_of else None

    def compare(self, outputs: Tensor, batch: Batch) -> Loss:
        """Return the loss of `outputs` against the batch's last tensor, with residuals if they are needed."""
        target = batch[-1]
        loss = Loss(self.function(outputs, target))
        if not isinstance(loss.total, Tensor) or loss.total.numel() != 1:
            raise ModelError("The loss must return one number, as a tensor.")
        if torch.is_grad_enabled() and not self.has_had_gradient:
            # Once one batch has had a gradient, another may lack it, as when all its targets are masked.
            if not loss.total.requires_grad:
                raise ModelError(
                    "The loss has no gradient, so it cannot train the model. Compute it from the model's "
                    "output by torch operations, without detach, item, NumPy, argmax or no_grad."
                )
            self.has_had_gradient = True
        if self.needs_residuals and self.divisor_of:
            error = outputs - target.reshape(outputs.shape)
            loss.residuals = error / math.sqrt(self.divisor_of(error))
        return loss

    def validate(self) -> dict[str, float]:
        """Return the mean `loss` over the validation rows, or {} if there are none."""
        if self.validation is None:
            return {}
        if isinstance(self.validation, DataLoader):
            batches: Iterable[Batch] = map(self._tensors, self.validation)
        else:
            batches = zip(*(tensor.split(VALIDATION_ROWS) for tensor in self.validation), strict=True)
        scored = [(self.loss(batch).total.item(), len(batch[0])) for batch in batches]
        return {"loss": sum(loss * rows for loss, rows in scored) / sum(rows for _, rows in scored)}


class Trainer:
    """Trains any torch module in place, without a config or a run folder.

    Args:
        seed: Decides the batches, and dropout. Default: 0.
        log_dir: A folder to write TensorBoard events to. Default: None, for no log.
        progress: Whether to show progress on standard error. Default: True.
        **train: Any `train.*` keys of a config. The defaults are 1,000 steps of Adam on batches of 64 rows,
            at a learning rate of 0.003. The model keeps its device and dtype unless those keys are given.

    Example:
        >>> record = Trainer(steps=2000, lr=1e-3).fit(model, (x, y), "mae", validation=(x_val, y_val))
    """

    def __init__(
        self, *, seed: int = 0, log_dir: str | Path | None = None, progress: bool = True, **train: Any
    ):
        config = validated(RunConfig, plain({"task": "", "seed": seed, "train": train}))
        if config.train.checkpoint_every:
            raise ConfigError(
                "Checkpoints belong to a run folder. Use nnode.train with a model of kind custom."
            )
        self.settings, self.seed, self.log_dir, self.progress = config.train, config.seed, log_dir, progress

    def fit(
        self, model: nn.Module, data: Data, loss: str | Callable | None = None, validation: Data | None = None
    ) -> Record:
        """Minimise `loss(model(x), y)`.

        Args:
            model: The module to train. It is called with every tensor of a batch but the last.
            data: `(x, y)` as tensors or arrays with a row for each example, a `TensorDataset`, or a
                `DataLoader` of such batches.
            loss: The name of a loss, or a function of (prediction, target) that returns a scalar tensor.
                Default: the `loss` that the trainer was given, or else "mse".
            validation: Data in the same form. The model then ends on the weights that did best on it.
                With the default, None, it ends on its last weights.

        Returns:
            A `Record`: the `history` of logged scalars, the `steps` and `seconds` taken, and `solver` counts.
        """
        given = self.settings
        if next(model.parameters(), None) is None:
            raise ModelError("The model has no weights to train.")
        if given.patience and validation is None:
            raise ConfigError("Early stopping needs validation data: fit(model, data, validation=(x, y)).")
        with process_group(given.device) as processes:
            self._place(model, processes)
            return self._fit(model, data, loss, validation, processes)

    def _place(self, model: nn.Module, processes: Processes) -> None:
        """Move `model` to the dtype and the device that the settings name, if they do."""
        given = self.settings
        if given.given("dtype"):
            model.to(getattr(torch, given.dtype))
        if given.given("device"):
            name = automatic_device(model, processes) if given.device == "auto" else given.device
            needs_float64 = any(spec.second_order for spec in given.chain) or any(
                parameter.dtype == torch.float64 for parameter in model.parameters()
            )
            model.to(device_named(name, needs_float64))

    def _fit(
        self, model: nn.Module, data: Data, loss: Any, validation: Data | None, processes: Processes
    ) -> Record:
        """Do what `fit` does, for a model that is on its device."""
        given = self.settings
        stage = Supervised(model, data, validation, loss or given.loss or "mse")
        if not isinstance(stage.data, DataLoader):
            train = resolve(given, {}, len(stage.data[0]))
        elif given.given("batch_size") or given.given("sampling"):
            raise ConfigError("A DataLoader makes its own batches. Leave out batch_size and sampling.")
        else:
            train = resolve(given, {"batch_size": 1}, len(stage.data) if given.epochs else None)
        with ExitStack() as stack:
            loop = Loop(model, plan([stage], train), train, self.seed, processes)
            stack.enter_context(torch.random.fork_rng(devices=[]))
            torch.manual_seed(self.seed)
            # A model in training mode may hold parts that were put in eval mode on purpose.
            if not model.training:
                stack.callback(model.eval)
                model.train()
            bar = None
            if processes.leads:
                if self.progress:
                    bar = stack.enter_context(closing(ProgressBar(sum(loop.record.lengths))))
                loop.observers = [*filter(None, [bar, self._writer(stack)]), *train.callbacks]
            # Every process starts from the weights of process 0.
            for tensor in model.state_dict().values() if processes.count > 1 else ():
                processes.sum(tensor if processes.leads else tensor.zero_())
            loop.run()
            if bar:
                bar.finish(loop.record)
        return loop.record

    def _writer(self, stack: ExitStack) -> Callable | None:
        """Return the observer that writes to `log_dir`, if there is one, and have `stack` close it."""
        if self.log_dir is None:
            return None
        from nnode.training.tensorboard_writer import TensorBoardWriter

        return stack.enter_context(closing(TensorBoardWriter(Path(self.log_dir))))
