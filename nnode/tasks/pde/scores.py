"""The metrics of a solution, and the sentences that sum them up."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from nnode.tasks.metrics import regression_metrics
from nnode.tasks.pde.geometry import Subdomain
from nnode.tasks.pde.solution import Solution
from nnode.tasks.pde.stage import Batch

UNSOLVED = 3e-3
"""The scaled residual above which the verdict says that the problem is not solved.

The relative error is usually a few times the scaled residual. A trivial solution of an equation with waves or
growth can have a residual as small as 0.015.
"""
NOISE_SHARE, UNSOLVED_WITH_NOISE = 0.1, 0.01
"""Noisy measurements pull the solution off its equation by up to about this part of their relative scatter,
however long it trains. The limit rises to that, but stays below the residual of a trivial solution."""
UNMET_CONDITIONS = 0.02
"""The same for an energy, whose scaled residual is that of the conditions, which a penalty meets loosely."""
RESOLVED = 1e-4
"""Changes between iterates below this part of the largest may be fitting error, and give no ratio."""


def errors(truth: np.ndarray, prediction: np.ndarray, names: list[str]) -> dict[str, Any]:
    """Return the regression metrics with `relative_l2` and `max_error`, overall and for each unknown.

    `truth` and `prediction` are [points, unknowns], and `names` the unknowns. NaN in `truth` is not scored.
    """

    def extra(columns: slice) -> dict[str, float]:
        seen = ~np.isnan(truth[:, columns])
        true, error = truth[:, columns][seen], (prediction - truth)[:, columns][seen]
        relative = {"relative_l2": float(np.linalg.norm(error) / np.linalg.norm(true))} if true.any() else {}
        return relative | ({"max_error": float(np.abs(error).max())} if len(true) else {})

    scores: dict[str, Any] = extra(slice(None)) | regression_metrics(truth, prediction, names)
    for column, output in enumerate(scores.get("per_output", {}).values()):
        output |= extra(slice(column, column + 1))
    return scores


def residual_scores(solution: Solution, batch: Batch) -> dict[str, float]:
    """Return how well `solution` meets its terms on `batch`.

    `residual` and `conditions` are root mean squares, and `energy` an integral, all in the user's units.
    `loss` is the scaled objective. `scaled_residual` is the root of the summed mean squares of the scaled
    equations and conditions, without their weights.
    """
    scores: dict[str, float] = {"loss": 0.0}
    conditions, scaled = [], 0.0
    interior = next(iter(batch)).subdomain
    assert isinstance(interior, Subdomain)
    for term, sample in batch.items():
        columns, scales = solution.scaled_values(term, sample), sample.weights.new_tensor(term.scales)
        loss = (sample.weights @ (columns[:, 0] if term.is_energy else columns.square().sum(1))).item()
        scores["loss"] += loss
        if term.is_energy:
            scores["energy"] = scores.get("energy", 0.0) + loss * term.scales[0] * interior.volume
        elif term.role != "data":
            scaled += loss / term.weight
            square = (sample.weights @ (columns * scales).square().mean(1)).item() / term.weight
            if term.role == "equation":
                scores["residual"] = math.sqrt(square)
            else:
                conditions.append(square)
    if conditions:
        scores["conditions"] = math.sqrt(sum(conditions) / len(conditions))
    return scores | {"scaled_residual": math.sqrt(scaled)}


def contraction(changes: torch.Tensor) -> dict[str, Any]:
    """Summarise a Picard iteration from the largest change of each iterate, [iterations].

    `contraction` is the median ratio q of successive changes. If the iteration converges, `error_bound` is
    Banach's bound, q/(1 − q) times the last change.
    """
    # An iterate that starts within the tolerance takes no step, which says nothing of the error.
    sizes = changes[changes != 0].tolist()
    ratios = [after / before for before, after in pairwise(sizes) if before > RESOLVED * max(sizes)]
    summary: dict[str, Any] = {"iterations": len(sizes), "changes": sizes}
    if ratios:
        # The first change is from an arbitrary start, so later ratios say more.
        summary["contraction"] = q = float(np.median(ratios[1:] or ratios))
        if q < 1 and sizes[-1] < sizes[0]:
            summary["error_bound"] = q / (1 - q) * sizes[-1]
    return summary


def verdict(metrics: dict[str, Any], has_exact: bool, is_singular: bool) -> str:
    """Return the report's summary of `metrics`.

    `has_exact` says whether there was an exact solution, and `is_singular` whether there are singular points.
    """
    test, sentences = metrics["test"], []
    if has_exact:
        kind, key = ("relative L²", "relative_l2") if "relative_l2" in test else ("largest", "max_error")
        sentences.append(f"The {kind} error against the exact solution is {test[key]:.2g}.")
    if "energy" in test:
        met = f", and the conditions are met to {test['conditions']:.2g}" if "conditions" in test else ""
        sentences.append(f"The energy is {test['energy']:.6g}{met}.")
    else:
        sentences.append(f"On fresh points, the scaled residual is {test['scaled_residual']:.2g}.")
    scatter = metrics["train"].get("nrmse", 0.0)
    limit = max(UNSOLVED, min(NOISE_SHARE * scatter, UNSOLVED_WITH_NOISE))
    if not test["scaled_residual"] < (UNMET_CONDITIONS if "energy" in test else limit):
        sentences.append(
            "That is too large to trust: check that the conditions agree with each other and with "
            "the equation, or raise train.steps or model.width."
        )
        sentences += ["If the measurements are very noisy, lower data.weight."] * (scatter > 0)
    if is_singular:
        sentences.append(
            "The conditions jump or have a kink. Close to there the residual has less weight, "
            "and the solution is less accurate."
        )
    if "contraction" in (picard := metrics.get("picard", {})):
        does = "contracts by" if "error_bound" in picard else "does not contract: its changes have a ratio of"
        ratio, last = picard["contraction"], picard["changes"][-1]
        sentences.append(f"The iteration {does} {ratio:.2g}, and last moved by {last:.2g}.")
    if fitted := metrics.get("parameters"):
        shown = [
            f"{name} = {one['value']:.5g}" + f" ± {one['std_error']:.2g}" * math.isfinite(one["std_error"])
            for name, one in fitted.items()
        ]
        sentences.append(f"The fit gives {', '.join(shown)}.")
    return " ".join(sentences)
