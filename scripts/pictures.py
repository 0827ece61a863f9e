"""Draw the README's and the theory pages' pictures into docs/pictures. Name some to draw only those."""

import io
import sys
import tempfile
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import torch
from figures_theory import ENDS, ROOT, rates, reflected
from matplotlib.figure import Figure
from PIL import Image

import nnode
from nnode import theory
from nnode.config.activations import ACTIVATIONS
from nnode.nn import MLP, Activation, AntisymmetricField, ODEBlock, ResNet, ReversibleResNet


def panels(columns, rows=1, height=2.6, **options):
    figure = Figure(figsize=(8, height), layout="constrained")
    return figure, figure.subplots(rows, columns, **options).ravel()


def activations():
    figure, axes = panels(7, 2, 2.5, sharex=True, sharey=True)
    x = torch.linspace(-3, 3, 301)
    for panel, name in zip(axes, ACTIVATIONS, strict=True):
        panel.plot(x, Activation(name)(x))
        panel.set_title(name, fontsize=8)
        panel.set_ylim(-1.5, 2.5)
        panel.grid(color="0.92")
    return figure


def flows():
    figure, (paths, errors) = panels(2)
    turn = torch.tensor([[-0.6, -3.0], [3.0, -0.6]], dtype=torch.float64)
    field = MLP.from_weights([torch.eye(2).double() / 2, 2 * turn], [torch.zeros(2)] * 2, "tanh")
    flow, x = ODEBlock(field, rtol=1e-13, atol=1e-14), torch.tensor([[1.0, 0.0]], dtype=torch.float64)
    for depth in (4, 8, 32):
        paths.plot(*flow.to_resnet(depth).trajectory(x)[:, 0].T, ".-", label=f"{depth} blocks")
    paths.plot(*flow.trajectory(x, torch.linspace(0, 1, 60))[:, 0].T, "k", label="flow")
    paths.set(title="Euler blocks on one field", xlabel="x₁", ylabel="x₂")
    depths = [4, 8, 16, 32, 64, 128]
    for method in ("euler", "midpoint", "rk4"):
        gaps = [(flow.to_resnet(depth, method)(x) - flow(x)).norm() for depth in depths]
        errors.loglog(depths, gaps, ".-", label=method)
    errors.set(title="Distance from the flow", xlabel="depth")
    paths.legend(loc=(0.42, 0.02)), errors.legend()
    return figure


def augmentation():
    figure, axes = panels(2, height=2.3, sharey=True)
    times = torch.linspace(0, 1, 60)
    for augment, panel in enumerate(axes):
        with torch.enable_grad():
            block = reflected(augment)
        panel.plot(times, block.trajectory(ENDS, times)[..., 0])
        panel.scatter([1, 1], [1, -1], c=["C0", "C1"], marker="x", label="targets")
        panel.set(title=f"augment={augment}", xlabel="t")
    axes[0].set_ylabel("first coordinate")
    axes[0].legend(loc="upper center")
    return figure


def _saved_numbers(network):
    sizes = []
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: sizes.append(tensor.numel()), lambda _: None
    )
    with torch.enable_grad(), hooks:
        network(torch.randn(256, 16))
    return sum(sizes)


def variants():
    figure, (memory, spectrum) = panels(2)
    depths = [1, 2, 4, 8, 16, 32, 64]
    builders = {
        "plain": lambda depth: ResNet(MLP([16, 32, 16]), depth),
        "reversible": lambda depth: ReversibleResNet(MLP([8, 32, 8]), MLP([8, 32, 8]), depth),
    }
    for label, build in builders.items():
        memory.loglog(depths, [_saved_numbers(build(depth)) for depth in depths], ".-", label=label)
    memory.set(title="Numbers kept by the forward pass", xlabel="depth")
    fields = {
        "plain": MLP([24, 24], output_activation="tanh"),
        "antisymmetric, γ = 0": AntisymmetricField(24, 0),
    }
    for label, field in fields.items():
        values = torch.linalg.eigvals(torch.autograd.functional.jacobian(field, torch.randn(24) / 3))
        spectrum.plot(values.real, values.imag, ".", label=label)
    spectrum.set(title="Eigenvalues of a field's Jacobian", xlabel="real part", ylabel="imaginary part")
    memory.legend(), spectrum.legend()
    return figure


def convergence():
    return rates().plot()


def _diagram(panel, network, title):
    """Units as dots, and each nonzero weight as a line whose colour is its sign."""
    heights = [np.arange(size) - (size - 1) / 2 for size in network.sizes]
    for layer, weight in enumerate(network.weights):
        for row, column in weight.nonzero().tolist():
            value, ends = weight[row, column].item(), [heights[layer][column], heights[layer + 1][row]]
            panel.plot(
                [layer, layer + 1], ends, "C0" if value > 0 else "C1", linewidth=0.3 + 1.5 * abs(value)
            )
    for layer, units in enumerate(heights):
        panel.plot([layer] * len(units), units, "ko", markersize=4)
    panel.set_title(title)
    panel.axis("off")


def calculus():
    figure, axes = panels(2)
    f, g = MLP([1, 12, 1], "relu"), MLP([1, 12, 1], "relu")
    for panel, operation in zip(axes, (theory.compose, theory.sparse_compose), strict=True):
        both = operation(f, g)
        _diagram(panel, both, f"{operation.__name__}: depth {both.depth}, connectivity {both.connectivity}")
    return figure


def symmetries():
    figure, axes = panels(4, height=2, sharey=True)
    first = MLP([2, 3, 1], "tanh")
    second = theory.negate(theory.permute(first, 0, [2, 0, 1]), 0, 1)
    second = theory.add_dead_unit(theory.duplicate_unit(second, 0, 2), 0)
    networks = {"A": first, "B": second}
    networks |= {f"canonical form of {name}": theory.canonical_form(one) for name, one in networks.items()}
    for panel, (title, network) in zip(axes, networks.items(), strict=True):
        _diagram(panel, network, title)
    return figure


def approximation():
    figure, (shallow, deep, sizes) = panels(3)
    x = torch.linspace(0, 1, 1025, dtype=torch.float64)[:, None]

    def wave(x):
        return torch.sin(3 * x)

    for activation, error in (("relu", 0.1), ("sigmoid", 0.2)):
        network = theory.approximate(wave, error, activation=activation).network
        shallow.plot(x, network(x), label=f"{network.width} {activation} units")
    shallow.plot(x, wave(x), "k:")
    shallow.set(title="Shallow networks for sin 3x", xlabel="x")
    for levels in (1, 2, 3):
        deep.plot(x, theory.square(levels=levels).network(x) - x**2, label=f"m = {levels}")
    deep.set(title="Error of the deep square", xlabel="x", ylim=(0, 0.09))
    study = theory.error_against_size(wave, errors=np.logspace(-1, -9, 9))
    for label, results in (("shallow", study.shallow), ("deep", study.deep)):
        sizes.loglog(
            *zip(*((one.network.connectivity, one.error) for one in results), strict=True), ".-", label=label
        )
    sizes.set(title="Supremum error for sin 3x", xlabel="connectivity")
    shallow.legend(), deep.legend(ncols=2), sizes.legend()
    return figure


def density():
    figure, (data, learned, samples) = panels(3, height=2.8, sharex=True, sharey=True)
    with tempfile.TemporaryDirectory() as folder, torch.enable_grad():
        run = nnode.train(ROOT / "configs/density_neural_ode.yaml", out=Path(folder, "run"))
        test = pd.read_csv(run.path / "predictions.csv")
        x, y = np.meshgrid(*[np.linspace(-3, 3, 150)] * 2)
        values = np.exp(run.predict(pd.DataFrame({"x": x.ravel(), "y": y.ravel()})).to_numpy())
        drawn = run.sample(len(test))
    learned.pcolormesh(x, y, values.reshape(x.shape), cmap="Blues")
    learned.set_title("Learned density")
    for panel, points, title in ((data, test, "Test points"), (samples, drawn, "Samples")):
        panel.plot(points["x"], points["y"], ".", markersize=1.5)
        panel.set(title=title, xlim=(-3, 3), ylim=(-3, 3))
    return figure


def pendulum():
    with tempfile.TemporaryDirectory() as folder, torch.enable_grad():
        run = nnode.train(ROOT / "configs/pendulum.yaml", out=Path(folder) / "run")
        test = pd.read_csv(run.path / "predictions.csv")
    figure = Figure(figsize=(8, 2.2), layout="constrained")
    course, phases = figure.subplots(1, 2, width_ratios=(3, 1))
    course.plot(test["t"], test["angle_true"], ".", color="0.5", label="measured, and never seen in training")
    course.plot(test["t"], test["angle"], label="Neural ODE, running free")
    course.set(xlabel="time", ylabel="angle")
    figure.legend(loc="outside upper left", ncols=2)
    phases.plot(test["angle_true"], test["velocity_true"], ".", color="0.5")
    phases.plot(test["angle"], test["velocity"])
    phases.set(xlabel="angle", ylabel="velocity")
    return figure


PICTURES = (
    pendulum,
    activations,
    flows,
    augmentation,
    variants,
    convergence,
    calculus,
    symmetries,
    approximation,
    density,
)

if __name__ == "__main__":
    style = {"font.size": 8, "axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False}
    matplotlib.rcParams.update(style)
    for picture in PICTURES:
        if picture.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            torch.manual_seed(0)
            with torch.no_grad():
                picture().savefig(png := io.BytesIO(), dpi=100)
            # A palette makes the file a third of the size.
            Image.open(png).convert("RGB").quantize(96).save(
                ROOT / f"docs/pictures/{picture.__name__}.png", optimize=True
            )
