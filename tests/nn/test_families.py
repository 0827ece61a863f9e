from typing import get_args

import pytest
import torch
from torch import nn

from nnode.config.model import CustomSettings, MLPSettings, NeuralODESettings, ResNetSettings, Variant
from nnode.errors import ConfigError
from nnode.nn import build_block, build_field, build_map


@pytest.mark.parametrize("variant", get_args(Variant))
def test_every_variant_beats_the_best_affine_map_on_new_points(variant):
    torch.manual_seed(0)
    model = build_map(ResNetSettings(variant=variant, width=8, depth=2), 2, 1)
    x = torch.randn(512, 2)
    y = torch.tanh(2 * x[:, :1]) - x[:, 1:].abs() / 2
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(80):
        optimizer.zero_grad()
        (model(x[:256]) - y[:256]).square().mean().backward()
        optimizer.step()
    # The lift and the read-out alone are affine, so only the block can do better than this.
    design = torch.column_stack([x[256:], torch.ones(256)])
    affine = design @ torch.linalg.lstsq(design, y[256:]).solution
    assert (model(x[256:]) - y[256:]).square().mean() < 0.5 * (affine - y[256:]).square().mean()


@pytest.mark.parametrize("variant", get_args(Variant))
def test_every_variant_takes_images(variant):
    settings = ResNetSettings(variant=variant, width=4, depth=2)
    block = build_block(settings, 4, lambda inputs, outputs: nn.Conv2d(inputs, outputs, 3, padding=1), (3, 3))
    y = block(torch.randn(2, 4, 5, 6))
    y.square().sum().backward()
    assert y.shape == (2, 4, 5, 6)
    assert all(weight.grad.abs().max() > 0 for weight in block.parameters())


def test_depth_counts_affine_maps_or_blocks():
    assert build_map(MLPSettings(width=5, depth=4), 2, 3).sizes == [2, 5, 5, 5, 3]
    assert build_field(NeuralODESettings(width=5, depth=3), 2, 2).sizes == [2, 5, 5, 2]
    assert len(build_map(ResNetSettings(depth=7), 2, 3).flow.fields) == 7
    tied = build_map(ResNetSettings(depth=7, tied=True), 2, 3).flow
    assert (tied.depth, len(tied.fields)) == (7, 1)


def test_activations_by_layer_and_at_the_output():
    settings = MLPSettings(
        activation=["relu", {"name": "sine", "frequency": 3}], output_activation="softplus"
    )
    model = build_map(settings.with_defaults(depth=5), 2, 1)
    assert [activation.name for activation in model.activations] == ["relu", "sine", "softplus"]
    assert build_map(ResNetSettings(output_activation="relu"), 2, 9)(torch.randn(9, 2)).min() == 0


def test_augmenting_replaces_the_lift():
    model = build_map(ResNetSettings(augment=2, width=7, time_dependent=True), 3, 1)
    assert model.flow.fields[0].network.sizes == [6, 7, 5]
    assert model(torch.randn(4, 3)).shape == (4, 1)


def test_a_custom_module_gets_the_sizes_and_its_arguments():
    model = build_map(CustomSettings(module="torch.nn:Linear", arguments={"bias": False}), 3, 2)
    assert model.weight.shape == (2, 3) and model.bias is None


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: build_map(ResNetSettings(variant="hamiltonian", width=5), 2, 1), "Add 1 to model.width"),
        (lambda: build_map(ResNetSettings(variant="reversible", augment=0), 1, 1), "Add 1 to model.augment"),
        (lambda: build_field(ResNetSettings(variant="momentum"), 2, 2), "no residual variant"),
        (lambda: build_map(ResNetSettings(width=60_000, depth=9000), 2, 1), "the limit is 1,000,000,000"),
        (lambda: build_map(CustomSettings(module="torch.nn:Linear", arguments={"bais": 0}), 2, 1), "bais"),
        (lambda: build_map(CustomSettings(module="operator:add"), 2, 1), "torch module"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ConfigError, match=message):
        build()
