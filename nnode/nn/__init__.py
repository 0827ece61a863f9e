"""Networks as plain torch modules."""

from nnode.nn.activations import Activation, inverse_softplus
from nnode.nn.families import build_block, build_field, build_map
from nnode.nn.flows import ODEBlock, ResNet, TimeInput
from nnode.nn.losses import LOSSES, get_loss
from nnode.nn.mlp import MLP
from nnode.nn.recurrent import Recurrent

__all__ = [
    "LOSSES",
    "MLP",
    "Activation",
    "ODEBlock",
    "Recurrent",
    "ResNet",
    "TimeInput",
    "build_block",
    "build_field",
    "build_map",
    "get_loss",
    "inverse_softplus",
]
