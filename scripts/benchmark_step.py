"""One Adam step of a feedforward network: nnode.Trainer beside a tuned PyTorch loop, scikit-learn and JAX.

Each contender trains for the same epochs, in turns, and its fastest turn counts. JAX is in the `peers` extra.
"""

import argparse
import itertools
import sys
import time
import warnings

import numpy as np
import torch
from measuring import ROOT
from torch import nn

CASES = {"small": ([16, 64, 64, 1], 64, 64, 50), "large": ([256, 1024, 1024, 1024, 1], 256, 16, 4)}
"""Layer sizes, batch size, batches in an epoch, and epochs."""


def network(sizes):
    layers = [part for shape in itertools.pairwise(sizes) for part in (nn.Linear(*shape), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def with_nnode(sizes, batch, epochs, x, y):
    import nnode

    trainer = nnode.Trainer(epochs=epochs, batch_size=batch, lr=1e-3, schedule="constant", progress=False)
    return lambda: trainer.fit(network(sizes), (x, y))


def with_pytorch(sizes, batch, epochs, x, y):
    def train():
        model = network(sizes)
        optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
        for _ in range(epochs):
            order = torch.randperm(len(x))
            for inputs, targets in zip(x[order].split(batch), y[order].split(batch), strict=True):
                optimizer.zero_grad()
                nn.functional.mse_loss(model(inputs), targets).backward()
                optimizer.step()

    return train


def with_sklearn(sizes, batch, epochs, x, y):
    from sklearn.neural_network import MLPRegressor

    warnings.filterwarnings("ignore", module="sklearn")
    model = MLPRegressor(
        hidden_layer_sizes=sizes[1:-1], batch_size=batch, max_iter=epochs, n_iter_no_change=epochs
    )
    return lambda: model.fit(x.numpy(), y[:, 0].numpy())


def with_jax(sizes, batch, epochs, x, y):
    import jax
    import optax

    optimizer, x, y = optax.adam(1e-3), jax.numpy.asarray(x.numpy()), jax.numpy.asarray(y.numpy())

    def loss(weights, rows):
        values = x[rows]
        for matrix, bias in weights[:-1]:
            values = jax.nn.relu(values @ matrix + bias)
        return ((values @ weights[-1][0] + weights[-1][1] - y[rows]) ** 2).mean()

    def step(state, rows):
        updates, moments = optimizer.update(jax.grad(loss)(state[0], rows), state[1])
        return (optax.apply_updates(state[0], updates), moments), None

    epoch = jax.jit(lambda state, order: jax.lax.scan(step, state, order)[0])

    def train():
        layers = network(sizes)[::2]
        weights = [(layer.weight.detach().T.numpy(), layer.bias.detach().numpy()) for layer in layers]
        state, rng = (weights, optimizer.init(weights)), np.random.default_rng(0)
        for _ in range(epochs):
            state = epoch(state, rng.permutation(len(x)).reshape(-1, batch))
        jax.block_until_ready(state)

    return train


CONTENDERS = {"pytorch": with_pytorch, "nnode": with_nnode, "sklearn": with_sklearn, "jax": with_jax}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--peers", nargs="*", choices=["sklearn", "jax"], default=["sklearn", "jax"])
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with one thread")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    print("| Network | Trainer | µs a step | Speed against PyTorch |\n|---|---|---|---|")
    for sizes, batch, batches, epochs in map(CASES.get, arguments.cases):
        x = torch.randn(batch * batches, sizes[0], generator=torch.Generator().manual_seed(0))
        y = x[:, :4].prod(1, keepdim=True).tanh()
        trainers = {
            n: CONTENDERS[n](sizes, batch, epochs, x, y) for n in ("pytorch", "nnode", *arguments.peers)
        }
        best = dict.fromkeys(trainers, np.inf)
        for _, (name, train) in itertools.product(range(arguments.turns), trainers.items()):
            start = clock()
            train()
            best[name] = min(best[name], (clock() - start) / (batches * epochs))
        for name, seconds in best.items():
            label = f"{'-'.join(map(str, sizes))}, batch {batch}"
            print(
                f"| {label} | {name} | {1e6 * seconds:,.0f} | {best['pytorch'] / seconds:.2f} |", flush=True
            )


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    main()
