"""The user's own equations, with bounded parameters and networks in them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nnode.formula import Formula, Function
from nnode.nn import build_field
from nnode.tasks.dynamics.records import ColumnEncoding, Records
from nnode.tasks.dynamics.scales import Scales
from nnode.tasks.dynamics.settings import Data, Equations, Guess
from nnode.tasks.dynamics.systems.base import Field, System, Weights, network, shared, zero_initialise
from nnode.tasks.dynamics.systems.formulas import FUNCTIONS, Formulas, has_jumps
from nnode.tasks.dynamics.windows import Windows
from nnode.tasks.parameters import Bounded

Scope = dict[str, Any]
CALIBRATION_ROWS = 2000
"""The points, spread over the records, at which sizes are measured."""


class NetworkTerm(nn.Module):
    """A network in a formula: gain·mlp((arguments − mean)/spread), with scales that `calibrate` sets."""

    mean: Tensor
    spread: Tensor
    gain: Tensor

    def __init__(self, mlp: nn.Module, arguments: int) -> None:
        super().__init__()
        self.mlp: Any = mlp
        self.register_buffer("mean", torch.zeros(arguments))
        self.register_buffer("spread", torch.ones(arguments))
        self.register_buffer("gain", torch.ones(()))

    def function(self, w: Weights) -> Function:
        """Return the network as a function that formulas can call."""
        apply, mean, spread, gain = network(self.mlp, w), self.mean, self.spread, self.gain
        return Function(lambda *values: gain * apply((_columns(values) - mean) / spread), len(mean))


def _columns(values: Any, like: Tensor | None = None) -> Tensor:
    """Join numbers and tensors [rows, 1] into [rows, values]. `like` is one such tensor."""
    if like is None:
        like = next(value for value in values if isinstance(value, Tensor) and value.ndim == 2)
    whole = [v if isinstance(v, Tensor) and v.shape == like.shape else 0 * like + v for v in values]
    return torch.cat(whole, 1) if len(whole) > 1 else whole[0]


class EquationSystem(System):
    """The equations of `model`. Its parameters are in `unknowns`, and its networks in `terms`."""

    steps_per_time_scale = 500
    scale: Tensor
    """Each state's typical size, by which the solver's tolerances are measured."""

    def __init__(self, data: Data, scales: Scales, encoding: ColumnEncoding, model: Equations) -> None:
        super().__init__(data, scales, list(model.equations), model.solver.options())
        self.model, self.formulas = model, Formulas(model, data, encoding)
        self.time_dependent, self.has_jumps = self.formulas.time_dependent, has_jumps(model)
        self.measured, self.stochastic = self.formulas.measured, bool(model.diffusion)
        self.unknowns = Bounded(model.parameters)
        self.terms = nn.ModuleList(
            NetworkTerm(build_field(model.networks[name], count, 1), count)
            for name, count in self.formulas.arities.items()
        )
        self.register_buffer("scale", torch.ones(self.size))

    @property
    def time_feature_rate(self) -> float:
        """How much the time feature, which is in the user's units, grows in a unit of scaled time."""
        return self.scales.time

    def features(self, given: Tensor, time: Tensor, gap: Tensor) -> Tensor:
        """Return [..., features]: the unscaled inputs and covariates, and the time if a formula reads it."""
        return torch.cat([given, time.to(given)[..., None]], -1) if self.time_dependent else given

    def features_of(self, records: Records) -> Tensor:
        """Return the features [points, features] at every point."""
        time = torch.from_numpy(records.time).to(self.centre.device)
        return self.features(self.constant(records.given), time, time)

    @property
    def start_is_known(self) -> bool:
        """Whether `model.initial` has a formula for every state."""
        return len(self.formulas.initialised) == self.size

    def units(self) -> tuple[Tensor, Tensor]:
        """Return the offset (zero) and the factor, each [states], from a scaled state to the user's units."""
        return torch.zeros_like(self.scale), self.scale

    def penalised(self) -> list[Tensor]:
        """Return the parameters that `model.penalty` draws towards zero: the networks' weights."""
        return list(self.terms.parameters())

    def _evaluator(
        self, w: Weights, formulas: list[Formula], networks: Mapping[str, Function] | None = None
    ) -> Callable[[Tensor], Tensor]:
        """The map from states and features, side by side, to the values of these formulas."""
        known: Scope = self.model.constants | self.unknowns(w(self.unknowns.raw))
        terms: Any = self.terms
        networks = networks or {
            name: term.function(w) for name, term in zip(self.formulas.arities, terms, strict=True)
        }
        steps, read = self.formulas.needed_by(formulas)
        functions = {name: one for name, one in (FUNCTIONS | dict(networks)).items() if name in read}
        places = [(name, place) for name, place in self.formulas.places.items() if name in read]
        scale = self.scale.tolist()

        def evaluate(z: Tensor) -> Tensor:
            values = dict(known)
            for name, place in places:
                column = z[:, place : place + 1]
                values[name] = column * scale[place] if place < len(scale) else column
            for name, formula in steps:
                values[name] = formula.evaluate(values, functions)
            return _columns([formula.evaluate(values, functions) for formula in formulas], z[:, :1])

        return evaluate

    def field(self, w: Weights) -> Field:
        """Return the vector field in scaled state and time, with each parameter p replaced by `w(p)`."""
        rates, factor = self._evaluator(w, self.formulas.rates), self.scales.time / self.scale
        return lambda z: rates(z) * factor

    def diffusion(self, w: Weights) -> Field:
        """Return the factor on each state's Brownian motion, in the scaled state and time of `field`."""
        sizes, factor = self._evaluator(w, self.formulas.diffusions), self.scales.time**0.5 / self.scale
        return lambda z: sizes(z) * factor

    def network_values(self, z: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        """Return each network's arguments [rows, arguments] and values [rows] at states and features `z`."""
        found = {}

        def recorded(name: str, term: NetworkTerm) -> Function:
            def apply(*arguments: Any) -> Tensor:
                value = term.function(shared).apply(*arguments)
                found[name] = _columns(arguments, value), value[:, 0]
                return value

            return Function(apply, len(term.mean))

        names, formulas = list(self.formulas.arities), self.formulas
        networks = dict(zip(names, map(recorded, names, list[Any](self.terms), strict=True), strict=True))
        self._evaluator(
            shared, [*formulas.starts, *formulas.diffusions, *formulas.outputs, *formulas.rates], networks
        )(z)
        return found

    def observe(self, w: Weights, x: Tensor, features: Tensor) -> Tensor:
        """Return the output formulas' values [rows, outputs] at the scaled states `x` [rows, states]."""
        return self._evaluator(w, self.formulas.outputs)(torch.cat([x, features], 1))

    def jump(self, w: Weights, doses: Tensor) -> Tensor:
        """Return [..., states]: what `doses` [..., impulses] add to the scaled state."""
        targets = self.constant([[name == state for name in self.names] for state in self.data.impulses])
        return doses @ targets / self.scale

    def start(self, w: Weights, nodes: Tensor, features: Tensor, at_origin: Tensor) -> Tensor:
        """Return the windows' first states: `nodes`, but the `model.initial` formulas where `at_origin`."""
        if not self.formulas.initialised:
            return nodes
        values = self._evaluator(w, self.formulas.starts)(torch.cat([nodes, features], 1))
        return torch.where(at_origin & self._has_formula, values / self.scale, nodes)

    @property
    def _has_formula(self) -> Tensor:
        return self.constant([name in self.formulas.initialised for name in self.names]) > 0

    def fitted_entries(self, windows: Windows) -> Tensor:
        """Return a mask [windows, states] of the entries of the nodes that no initial formula replaces."""
        return ~(windows.at_origin[0] & self._has_formula)

    def calibrate(self, records: Records) -> None:
        """Set the scales of the states, the networks and the parameters guessed as 0, from `records`.

        This also draws new weights for the networks, and sets `centre` to a first guess of each state.
        """
        spread = np.unique(np.linspace(0, len(records.time) - 1, CALIBRATION_ROWS).astype(int))
        scaler, features = self.scales.outputs, self.features_of(records)[spread]
        self.initialise_networks()

        # A measured state has its output's size. A hidden one has that of its first guess, of its dose, or
        # else the geometric mean of the outputs' sizes.
        sizes = [size or 1.0 for size in np.hypot(scaler.mean, scaler.scale).tolist()]
        doses = dict(zip(self.data.impulses, self.scales.doses, strict=True))
        zeros = features.new_zeros(len(features), self.size)
        starts = self.start(shared, zeros, features, torch.tensor(True)).nan_to_num(0.0, 0.0, 0.0).mean(0)
        for state, name in enumerate(self.names):
            initial = self.model.initial.get(name)
            guess = initial.init if isinstance(initial, Guess) else float(starts[state])
            if state in self.measured:
                size, guess = sizes[self.measured[state]], scaler.mean[self.measured[state]]
            else:
                size = abs(guess) or doses.get(name) or float(np.exp(np.log(sizes).mean()))
                guess = guess if initial is not None else float(np.mean(scaler.mean))
            self.scale[state], self.centre[state] = size, guess / size
        z = torch.cat([self.observed_states(records)[spread], features], 1)
        if len(self.terms):
            self._calibrate_terms(z)
        if any(self.unknowns.sizeless):
            self._calibrate_parameters(z)

    def _unit_effects(self, evaluate: Callable[[list[Formula]], Tensor], probe: Tensor) -> Tensor:
        """Return, for each column of `probe` [rows, k], the change that moves a scaled rate or output by 1.

        `evaluate` gives the values of formulas as a function of `probe`.
        """
        factor = torch.cat([self.scales.time / self.scale, 1 / self.constant(self.scales.outputs.scale)])
        sizes = probe.new_zeros(probe.shape[1])
        with torch.enable_grad():
            effects = (evaluate([*self.formulas.rates, *self.formulas.outputs]) * factor).sum(0)
            for effect in effects if effects.requires_grad else []:
                (gradients,) = torch.autograd.grad(effect, probe, retain_graph=True, materialize_grads=True)
                sizes = sizes.maximum(gradients.nan_to_num(0.0, 0.0, 0.0).square().mean(0))
        return torch.where(sizes > 0, sizes**-0.5, 1.0)

    def _calibrate_parameters(self, z: Tensor) -> None:
        """Give each parameter whose guess is zero a unit, from its effect at the states and features `z`.

        Damping is relative to the largest curvature, so one unit that is far too large would freeze the rest.
        """
        unknowns = self.unknowns
        unknowns.units.fill_(1)
        probe = z.new_zeros(len(z), len(unknowns.raw)).requires_grad_()

        def weights(tensor: Tensor) -> Tensor:
            return probe if tensor is unknowns.raw else tensor

        gains = self._unit_effects(lambda formulas: self._evaluator(weights, formulas)(z), probe)
        unknowns.units.copy_(gains.where(self.constant(unknowns.sizeless) > 0, 1.0))

    def _calibrate_terms(self, z: Tensor) -> None:
        """Standardise each network's arguments at `z`, and give its value a unit from its effect there."""
        names, terms = list(self.formulas.arities), list[Any](self.terms)
        probes = z.new_zeros(len(z), len(names)).requires_grad_()

        def probe(term: NetworkTerm, value: Tensor) -> Function:
            def apply(*arguments: Any) -> Tensor:
                seen = _columns(arguments, value.detach()).detach().nan_to_num(0.0, 0.0, 0.0)
                mean, spread = seen.mean(0), seen.std(0)
                term.mean.copy_(mean)
                term.spread.copy_(spread.where(spread > 1e-9 * mean.abs(), mean.abs().where(mean != 0, 1.0)))
                return value

            return Function(apply, len(term.mean))

        def evaluate(formulas: list[Formula]) -> Tensor:
            networks = dict(zip(names, map(probe, terms, probes.split(1, 1), strict=True), strict=True))
            return self._evaluator(shared, formulas, networks)(z)

        for term, gain in zip(terms, self._unit_effects(evaluate, probes), strict=True):
            term.gain.copy_(gain)

    def initialise_networks(self) -> None:
        """Draw new weights for the networks, with which their values are close to zero."""
        for term in list[Any](self.terms):
            zero_initialise(term.mlp)
            # Not quite zero, or a network that multiplies another would never get a gradient.
            nn.init.normal_(term.mlp.layers[-1].weight, std=0.01)
