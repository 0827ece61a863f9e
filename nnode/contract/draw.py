"""Where a step's batch comes from: a function of the seed and the step, and of nothing else."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

_STEP, _EPOCH = 0, 1


@lru_cache(maxsize=2)
def _shuffled(seed: int, stage: int, epoch: int, rows: int) -> np.ndarray:
    """Return the permutation of the row indices for one epoch of one stage."""
    return np.random.default_rng([seed, stage, _EPOCH, epoch]).permutation(rows)


@dataclass(slots=True)
class Draw:
    """One step's place in training, and its random numbers. `Stage.batch` receives it.

    Attributes:
        seed: The run's seed.
        stage: The stage's index.
        step: Counts from 0 within the stage, through all of its optimisers.
        steps: The stage's planned steps.
        batch_size: `train.batch_size`, or None for every row. Always None under a second-order optimiser.
        second_order: Whether the optimiser is `lbfgs` or `lm`. These need the same batch from step to step,
            apart from a rare redraw.
        replacement: Whether `rows` draws with replacement, and not from a shuffled epoch.
        rank: This process, from 0.
        processes: How many processes train together.
        weight: This process's rows as a fraction of the whole batch, such as 0.5 with two processes. `shard`
            and `rows` set it, and the trainer weights each process's loss by it. A stage need not read it.
    """

    seed: int = 0
    stage: int = 0
    step: int = 0
    steps: int = 1
    batch_size: int | None = None
    second_order: bool = False
    replacement: bool = False
    rank: int = 0
    processes: int = 1
    weight: float = 1.0

    def rng(self, step: int | None = None) -> np.random.Generator:
        """Return a generator for this step, or for `step`. Each call gives the same numbers again."""
        return np.random.default_rng([self.seed, self.stage, _STEP, self.step if step is None else step])

    def generator(self, step: int | None = None) -> torch.Generator:
        """Return the counterpart of `rng` for torch's sampling functions on the CPU."""
        return torch.Generator().manual_seed(int(self.rng(step).integers(2**63)))

    def rows(self, count: int, size: int | None = None, step: int | None = None) -> Tensor:
        """Return the indices of this process's rows of a mini-batch, as int64 on the CPU.

        Args:
            count: The rows to choose from.
            size: The most rows in a batch. Those of an epoch are of about equal size. Default: `batch_size`.
            step: The step whose batch it is. Default: this one.
        """
        rows = self.unsharded_rows(count, size or self.batch_size, self.step if step is None else step)
        return self.shard(torch.from_numpy(rows))

    def unsharded_rows(self, count: int, size: int | None, step: int) -> np.ndarray:
        """Return what `rows` chooses for all processes together, as an array. A `size` of None means all."""
        if size is not None and self.replacement:
            return self.rng(step).integers(count, size=size)
        if size is None or size >= count:
            return np.arange(count)
        # An epoch's batches differ by one row at most, so none is a noisy remainder.
        batches = -(-count // size)
        epoch, index = divmod(step, batches)
        order = _shuffled(self.seed, self.stage, epoch, count)
        return order[index * count // batches : (index + 1) * count // batches]

    def shard(self, batch: Tensor) -> Tensor:
        """Return this process's rows of `batch` [rows, ...]. Without it, every process does all the work."""
        if self.processes == 1 or len(batch) < self.processes:
            return batch
        part = batch[self.rank :: self.processes]
        self.weight = len(part) / len(batch)
        return part
