"""Networks as plain torch modules: MLPs, ResNets, ODE and SDE blocks, sequence layers and flows."""

from nnode.nn.activations import Activation, inverse_softplus
from nnode.nn.equilibrium import ContractiveEquilibrium, Equilibrium
from nnode.nn.families import build_block, build_field, build_map
from nnode.nn.fields import TimeInput
from nnode.nn.flows import ODEBlock, ResNet
from nnode.nn.losses import LOSSES, get_loss
from nnode.nn.mlp import MLP
from nnode.nn.normalizing import NormalizingFlow
from nnode.nn.recurrent import Recurrent
from nnode.nn.reversible import HamiltonianResNet, ReversibleResNet
from nnode.nn.sequences import ODERNN, NeuralCDE
from nnode.nn.stochastic import SDEBlock
from nnode.nn.variants import AntisymmetricField, Highway, MomentumResNet

__all__ = [
    "LOSSES",
    "MLP",
    "ODERNN",
    "Activation",
    "AntisymmetricField",
    "ContractiveEquilibrium",
    "Equilibrium",
    "HamiltonianResNet",
    "Highway",
    "MomentumResNet",
    "NeuralCDE",
    "NormalizingFlow",
    "ODEBlock",
    "Recurrent",
    "ResNet",
    "ReversibleResNet",
    "SDEBlock",
    "TimeInput",
    "build_block",
    "build_field",
    "build_map",
    "get_loss",
    "inverse_softplus",
]
