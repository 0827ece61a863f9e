"""A canonical form of an MLP under the symmetries in `symmetries`, and a test of equivalence built on it."""

import torch
from torch import Tensor

from nnode.errors import ModelError
from nnode.nn import MLP
from nnode.theory.layers import Layer, assemble, layers_of
from nnode.theory.symmetries import DEGREES, reflection, select_units


def _tolerance(tolerance: float | None, *networks: MLP) -> float:
    """Return `tolerance`, or by default eps^¾ of the networks' least precise dtype."""
    coarsest = max(torch.finfo(layers_of(network)[0].weight.dtype).eps for network in networks)
    return coarsest**0.75 if tolerance is None else tolerance


def _rows(layer: Layer) -> Tensor:
    """Return each unit's incoming weights and bias as a row, [units, inputs + 1]."""
    return torch.column_stack([layer.weight, layer.bias])


def _column_scales(rows: Tensor) -> Tensor:
    """Return each column's largest magnitude. Inputs may differ in scale, so tolerances are by column."""
    scales = rows.abs().amax(0)
    return torch.where(scales > 0, scales, 1.0)


def _add_to_bias(layer: Layer, terms: Tensor, tolerance: float) -> None:
    """Add the row sums of `terms` to the bias in place, and zero what cancels to within `tolerance`."""
    size = layer.bias.abs() + terms.abs().sum(1)
    layer.bias.add_(terms.sum(1))
    layer.bias[layer.bias.abs() <= tolerance * size] = 0


def _drop_dead_units(layers: list[Layer], index: int, tolerance: float) -> None:
    """Remove units without outgoing weights, and move the output of constant units into the next bias."""
    (weight, bias, activation), after = layers[index], layers[index + 1]
    constant = ~weight.any(1)
    rectified = ("relu", "relu3")
    if index and activation.name in rectified and layers[index - 1].activation.name in rectified:
        # The inputs are not negative, so a unit with no positive weight or bias is always 0.
        constant |= (weight <= 0).all(1) & (bias <= 0)
    _add_to_bias(after, after.weight[:, constant] * activation(bias[constant]), tolerance)
    alive = ~constant & after.weight.any(0)
    if not alive.any():
        # A layer cannot be empty, so one unit of zeros stays.
        weight[0], bias[0], after.weight[:, 0], alive[0] = 0, 0, 0, True
    select_units(layers, index, alive.nonzero()[:, 0])


def _normalise_units(layers: list[Layer], index: int, tolerance: float) -> None:
    """Give each unit's incoming weights norm 1 and a positive leading entry, if the activation allows."""
    (weight, bias, activation), after = layers[index], layers[index + 1]
    if not weight.any():
        return
    if activation.name in DEGREES:
        norms = weight.norm(dim=1)
        weight /= norms[:, None]
        bias /= norms
        after.weight.mul_(norms ** DEGREES[activation.name])
    if mirror := reflection(activation):
        shift, sign, constant = mirror
        # The sign is that of the first entry above 1/π of the largest. The largest itself would be tied in a
        # row such as (1, −1), and the very first may be rounding noise. An irrational threshold avoids ties.
        large = weight.abs() > weight.abs().amax(1, keepdim=True) / torch.pi
        flipped = weight.gather(1, large.int().argmax(1, keepdim=True))[:, 0] < 0
        weight[flipped] *= -1
        bias[flipped] = shift - bias[flipped]
        _add_to_bias(after, constant * after.weight[:, flipped], tolerance)
        after.weight[:, flipped] *= sign


def _sort_and_merge_units(layers: list[Layer], index: int, tolerance: float) -> None:
    """Sort a hidden layer's units, and merge duplicates by adding their outgoing weights."""
    rows = _rows(layers[index])
    rows = rows / _column_scales(rows)
    # Sort by the projection on a generic direction: only equal units tie, so duplicates become neighbours.
    direction = torch.arange(1, rows.shape[1] + 1).to(rows).square().sin()
    order = (rows @ direction).argsort(stable=True)
    select_units(layers, index, order)
    first = torch.ones_like(order, dtype=torch.bool)
    first[1:] = rows[order].diff(dim=0).abs().amax(1) > tolerance
    outgoing, groups = layers[index + 1].weight, first.cumsum(0) - 1
    select_units(layers, index, first.nonzero()[:, 0])
    merged = layers[index + 1].weight.zero_().index_add_(1, groups, outgoing)
    sizes = torch.zeros_like(merged).index_add_(1, groups, outgoing.abs())
    merged[merged.abs() <= tolerance * sizes] = 0


def _canonical(network: MLP, tolerance: float) -> list[Layer]:
    """Return the layers of the canonical form, in float64 on the CPU."""
    layers = [Layer(w.cpu().double(), b.cpu().double(), a) for w, b, a in layers_of(network)]
    if not all(_rows(layer).isfinite().all() for layer in layers):
        raise ModelError("A network with infinite or NaN weights has no canonical form.")
    # Removing a unit can leave one in the layer before with no outgoing weights, so repeat until none goes.
    before = None
    while before != (counts := [(len(w), int(w.count_nonzero())) for w, _, _ in layers]):
        before = counts
        for index in range(len(layers) - 1):
            _drop_dead_units(layers, index, tolerance)
            _normalise_units(layers, index, tolerance)
            _sort_and_merge_units(layers, index, tolerance)
    return layers


def canonical_form(network: MLP, tolerance: float | None = None) -> MLP:
    """Return an MLP of the same function, without dead or duplicate units, and normalised and sorted.

    Networks that differ by `permute`, `rescale`, `negate`, `duplicate_unit` or `add_dead_unit` have the same
    form. Weights within the relative `tolerance` count as equal: by default 6e-6 in float32 and 2e-12 in
    float64.
    """
    return assemble(_canonical(network, _tolerance(tolerance, network))).to(network.weights[0])


def equivalent(first: MLP, second: MLP, tolerance: float | None = None) -> bool:
    """Return whether two MLPs have the same `canonical_form` within `tolerance`, and so the same function.

    False does not prove that the functions differ: a padded network, say, has another canonical form.
    """
    from scipy.spatial import KDTree

    tolerance = _tolerance(tolerance, first, second)
    ours, theirs = _canonical(first, tolerance), _canonical(second, tolerance)
    if [(w.shape, a.spec) for w, _, a in ours] != [(w.shape, a.spec) for w, _, a in theirs]:
        return False
    for index, layer in enumerate(ours):
        scales = _column_scales(torch.cat([_rows(layer), _rows(theirs[index])]))
        rows = _rows(layer) / scales
        if index < len(ours) - 1:
            # Rounding can swap two units whose places in the order nearly tie.
            _, nearest = KDTree((_rows(theirs[index]) / scales).numpy()).query(rows.numpy())
            if len(set(nearest)) < len(rows):
                return False
            select_units(theirs, index, torch.from_numpy(nearest))
        # Each layer inherits the rounding of those before it.
        if (rows - _rows(theirs[index]) / scales).abs().max() > 10 * tolerance:
            return False
    return True
