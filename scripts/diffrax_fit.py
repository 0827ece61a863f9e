"""The trajectory fit that `benchmark_fit.py` sets beside nnode's, as a Diffrax expert would write it.

It reads a CSV of a time and the states, trains on the first 75% of the rows, and prints the RMSE of a
free run over the rest. Short windows are masked parts of long ones, so the whole training is one
`lax.scan` that compiles once.
"""

import argparse

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax


def field(t, y, weights):
    for matrix, bias in weights[:-1]:
        y = jnp.tanh(y @ matrix + bias)
    return y @ weights[-1][0] + weights[-1][1]


def flow(weights, times, start):
    """One third-order step from each sample to the next, which is cheaper here than adaptive steps."""
    return diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Bosh3(),
        times[0],
        times[-1],
        None,
        start,
        weights,
        saveat=diffrax.SaveAt(t0=True, steps=True),
        stepsize_controller=diffrax.StepTo(times),
        adjoint=diffrax.RecursiveCheckpointAdjoint(len(times)),
        max_steps=len(times) - 1,
        throw=False,
    ).ys


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    for name, default in {"steps": 1200, "horizon": 32, "windows": 64, "width": 32, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    settings = parser.parse_args()
    table, rng = np.loadtxt(settings.file, delimiter=",", skiprows=1), np.random.default_rng(settings.seed)
    cut, size = len(table) * 3 // 4, table.shape[1] - 1
    mean, scale = table[:cut, 1:].mean(0), table[:cut, 1:].std(0)
    states = ((table[:, 1:] - mean) / scale).astype(np.float32)
    rate = (np.diff(states[:cut], axis=0) / np.diff(table[:cut, :1], axis=0)).std()
    times = ((table[:, 0] - table[0, 0]) * rate).astype(np.float32)
    shapes = (size, settings.width), (settings.width, size)
    weights = [(np.float32(rng.uniform(-1, 1, s) / s[0] ** 0.5), np.zeros(s[1], np.float32)) for s in shapes]
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, settings.steps))

    def loss(weights, starts, length):
        rows = starts[:, None] + jnp.arange(settings.horizon)
        truth, seen = jnp.asarray(states)[rows], jnp.arange(settings.horizon)[:, None] < length
        found = jax.vmap(flow, (None, 0, 0))(weights, jnp.asarray(times)[rows], truth[:, 0])
        return jnp.where(seen, (found - truth) ** 2, 0).mean() * settings.horizon / length

    def step(state, batch):
        updates, moments = optimizer.update(jax.grad(loss)(state[0], *batch), state[1])
        return (optax.apply_updates(state[0], updates), moments), None

    @jax.jit
    def fit(weights, *batches):
        (weights, _), _ = jax.lax.scan(step, (weights, optimizer.init(weights)), batches)
        return flow(weights, times[cut:], states[cut])

    starts = rng.integers(cut - settings.horizon + 1, size=(settings.steps, settings.windows))
    lengths = np.geomspace(2, 4 * settings.horizon, settings.steps).clip(max=settings.horizon)
    errors = (np.asarray(fit(weights, starts, lengths)) - states[cut:])[1:] * scale
    print(np.sqrt(np.mean(errors**2)))


if __name__ == "__main__":
    main()
