"""Adaptive collocation points: a quadrature rule that is stratified, and dense where an indicator is large.

The points are chosen from a large pool, which costs little since the network is not evaluated on all of it.
The pool is sorted along the leaves of a k-d tree, a space-filling order in which neighbours are close in
space. That makes the problem one-dimensional, for any domain. An indicator is measured at a few probes and
interpolated between them, and equal steps of the cumulative density give points that neither clump nor leave
gaps. A network of a thousand weights overfits such points far less than it does independent ones.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.random import Generator
from scipy.ndimage import uniform_filter1d
from scipy.spatial import KDTree
from torch import Tensor

from nnode.tasks.pde.geometry import Sample

POOL_FACTOR = 24
"""Points in the pool for each that is chosen. No place gets more than this many times the mean density."""
PASSES, PROBES = 2, 2
"""Each pass has this many probes for each chosen point, placed by the density from the pass before."""
SMOOTHING = 5
"""An indicator is averaged over this many neighbouring probes, since a residual has zeros everywhere."""


def adaptive_sample(
    pool: Sample, count: int, indicators: Callable[[Sample], Tensor], widths: Tensor, rng: Generator
) -> Sample:
    """Return about `count` points of `pool`, weighted so that sums over them estimate those over the pool.

    Args:
        pool: the points to choose from, with their quadrature weights.
        count: how many to choose.
        indicators: maps a sample to sizes [points, k]. Equal shares of the points follow each of the k
            columns, and one more share follows the pool's own distribution.
        widths: the extent of the domain, [coordinates].
        rng: for the offsets of the equal steps.
    """
    if len(pool) <= count:
        return pool
    tree = KDTree((pool.points / widths).numpy(), leafsize=4, balanced_tree=False, compact_nodes=False)
    pool, density = pool[torch.tensor(tree.indices)], np.ones(len(pool))
    for _ in range(PASSES):
        probes, _ = _systematic(density, PROBES * count, rng)
        density = np.ones(len(pool))
        for sizes in indicators(pool[torch.from_numpy(probes)]).nan_to_num(0, 0).numpy().T:
            smoothed = uniform_filter1d(sizes, SMOOTHING).clip(min=0)
            mass = np.interp(np.arange(len(pool)), probes, smoothed) * pool.weights.numpy()
            density += mass / (mass.mean() or 1.0)
    chosen, hits = _systematic(density, count, rng)
    return pool[torch.from_numpy(chosen)].reweighted(
        torch.from_numpy(hits / density[chosen] * density.sum() / count)
    )


def _systematic(density: np.ndarray, count: int, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices at `count` equal steps of the cumulative `density`, and how often each is hit."""
    cumulative = density.cumsum()
    steps = (np.arange(count) + rng.random()) / count * cumulative[-1]
    return np.unique(np.searchsorted(cumulative, steps), return_counts=True)
