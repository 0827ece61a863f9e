"""A training step of small programs in the styles of public code, on the original library and on nnode.

Each takes the library as its argument, and is otherwise the same on both. Weights change between steps.
"""

import itertools
import statistics
import sys
import time

import torch
import torchcde
import torchdiffeq
import torchsde
from measuring import ROOT
from torch import nn

sys.path.insert(0, str(ROOT))
import nnode
import nnode.cde
import nnode.sde


def network(*sizes, activation=nn.Tanh):
    layers = [x for a, b in itertools.pairwise(sizes) for x in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


class Field(nn.Module):
    """Calls `function(self, t, y)`, and counts the calls as most public fields do."""

    def __init__(self, function, net):
        super().__init__()
        self.function, self.net, self.nfe = function, net, 0

    def forward(self, t, y):
        self.nfe += 1
        return self.function(self, t, y)


def latent_samples(library):
    """The rows lie along two axes."""
    field, y0 = Field(lambda f, t, y: f.net(y), network(6, 48, 48, 6)), torch.randn(3, 40, 6)
    return field, lambda: library.odeint(field, y0, torch.linspace(0, 4, 60), rtol=1e-4, atol=1e-5)


def dosing(library):
    """It branches on t, and asserts that the state is finite."""

    def function(f, t, y):
        assert not y.isnan().any()
        return f.net(y) - y + (1.0 if t < 2 else 0.0)

    field, y0, t = Field(function, network(4, 24, 4)), torch.rand(30, 4), torch.linspace(0, 6, 13)
    return field, lambda: library.odeint_adjoint(field, y0, t, rtol=1e-5, atol=1e-6)


def flow(library):
    """A normalising flow with a learned end time, whose noise for the trace is drawn on the first call."""

    def function(f, t, state):
        with torch.enable_grad():
            x = state[0].requires_grad_()
            if f.noise is None:
                f.noise = torch.randn_like(x)
            slope = f.net(torch.cat([x, t.expand(len(x), 1)], 1))
            (product,) = torch.autograd.grad(slope, x, f.noise, create_graph=True)
        return slope, -(product * f.noise).sum(1, keepdim=True)

    field, x = Field(function, network(4, 48, 48, 3, activation=nn.Softplus)), torch.randn(200, 3)
    field.end = nn.Parameter(torch.ones(1))

    def run():
        field.noise, t = None, torch.cat([torch.zeros(1), field.end])
        ys = library.odeint_adjoint(field, (x, torch.zeros(200, 1)), t, rtol=1e-5, atol=1e-5)
        return torch.cat([y[-1] for y in ys], 1)

    return field, run


def spikes(library):
    """Chained events: a neuron is reset each time that it reaches its threshold."""
    field = Field(lambda f, t, y: 2 - y + 0.1 * f.net(y), network(2, 16, 2))

    def run():
        t, y, times = torch.zeros(()), torch.zeros(2), []
        for _ in range(6):
            t, ys = library.odeint_event(field, y, t, event_fn=lambda t, y: y[0] - 1, rtol=1e-6, atol=1e-6)
            y = ys[-1] * torch.tensor([0.0, 1.0])
            times.append(t)
        return torch.stack(times)

    return field, run


def graph(library):
    """Messages along the edges of a small graph."""
    source, target = torch.randint(60, (2, 240))

    def function(f, t, y):
        return torch.zeros_like(y).index_add(0, target, f.net(y)[source]) / 4 - y

    field, y0 = Field(function, network(8, 16, 8)), torch.randn(60, 8)
    return field, lambda: library.odeint(field, y0, torch.linspace(0, 3, 4), rtol=1e-4, atol=1e-5)


def images(library):
    """A convolutional block, which runs on torch."""
    layers = nn.Conv2d(24, 24, 3, padding=1), nn.GroupNorm(4, 24), nn.ReLU(), nn.Conv2d(24, 24, 3, padding=1)
    field, x = Field(lambda f, t, y: f.net(y), nn.Sequential(*layers)), torch.randn(32, 24, 8, 8)
    return field, lambda: library.odeint_adjoint(field, x, torch.tensor([0.0, 1.0]), rtol=1e-3, atol=1e-3)[-1]


class Diffusion(nn.Module):
    noise_type = "diagonal"

    def __init__(self, states, width, sde_type):
        super().__init__()
        self.sde_type = sde_type
        self.drift, self.scale = network(states, width, states), network(1, width, 1)

    def f(self, t, y):
        return self.drift(y) - y

    def g(self, t, y):
        return 0.5 * self.scale(y[..., None])[..., 0].sigmoid()


def neural_sde(library):
    """200 Euler steps of 128 paths."""
    sde, y0, t = Diffusion(3, 24, "ito"), torch.randn(128, 3), torch.linspace(0, 2, 21)
    return sde, lambda: library.sdeint(sde, y0, t, method="euler", dt=0.01)


def many_paths(library):
    """100 midpoint steps of 5,000 paths."""
    sde, y0, t = Diffusion(1, 16, "stratonovich"), torch.randn(5000, 1), torch.tensor([0.0, 1.0])
    return sde, lambda: library.sdeint(sde, y0, t, method="midpoint", dt=0.01)


def neural_cde(library):
    """RK4 along cubic paths through 80 observations."""
    field = Field(lambda f, t, z: f.net(z).tanh().view(-1, 12, 4), network(12, 48, 48))
    walks, z0 = 0.1 * torch.randn(48, 80, 4).cumsum(1), torch.randn(48, 12)
    path = library.CubicSpline(library.hermite_cubic_coefficients_with_backward_differences(walks))
    options = {"method": "rk4", "options": {"step_size": 1.0}, "adjoint": False}
    return field, lambda: library.cdeint(path, field, z0, path.interval, **options)


PROGRAMS = {
    (torchdiffeq, nnode): (latent_samples, dosing, flow, spikes, graph, images),
    (torchsde, nnode.sde): (neural_sde, many_paths),
    (torchcde, nnode.cde): (neural_cde,),
}


def milliseconds(program, library):
    """The median of the steps after the first."""
    torch.manual_seed(0)
    model, run = program(library)
    optimizer, samples = torch.optim.SGD(model.parameters(), 1e-4), []
    while len(samples) < 4 or sum(samples[1:]) < 1.5:
        optimizer.zero_grad()
        start = time.perf_counter()
        run().square().mean().backward()
        samples.append(time.perf_counter() - start)
        optimizer.step()
    return 1e3 * statistics.median(samples[1:])


def main():
    print("| Program | Original, ms | nnode, ms | Times as fast | Executor |\n|---|---|---|---|---|")
    for libraries, programs in PROGRAMS.items():
        for program in programs:
            with nnode.ode.tally() as counts:
                theirs, ours = (milliseconds(program, library) for library in libraries)
            figures = (f"{x:.1f}" for x in (theirs, ours, theirs / ours))
            print("|", " | ".join([program.__name__, *figures, *counts.executors]), "|", flush=True)


if __name__ == "__main__":
    main()
