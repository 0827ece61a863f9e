"""The verdict of a dynamics run: its scores in each output's units, and which parameters not to trust."""

import math
from typing import Any

from nnode.tasks.verdict import MARGIN, verdict


def dynamics_verdict(metrics: dict[str, Any], part: str, mechanistic: bool, stochastic: bool) -> str:
    """Return a few sentences on `metrics`, whose baselines were scored on the rows of `part`.

    Args:
        metrics: All of metrics.json.
        part: The most held-out split.
        mechanistic: Whether the model is the user's equations. On its training rows, a baseline with more
            weights may well fit closer, which says nothing against them.
        stochastic: Whether it has process noise, so that no free run can follow a record for long.
    """
    scores, sentences = metrics[part], []
    if (likelihood := metrics["train"].get("minus_2_log_likelihood")) is not None:
        sentences.append(f"The fit by maximum likelihood has −2 ln L = {likelihood:.2f}.")
    each = scores.get("per_output")
    listed = ", ".join(f"{one['rmse']:.4g} for {name}" for name, one in (each or {}).items() if one)
    if stochastic:
        sentences += (
            [f"The 90% interval holds {scores['coverage']:.0%} of the test values."] if part == "test" else []
        )
    elif not math.isfinite(scores.get("rmse", math.nan)):
        sentences.append(verdict(scores, {}, part=part))
    elif mechanistic and part == "train":
        share = min((one["r2"] for one in (each or {"": scores}).values() if "r2" in one), default=None)
        explained = (
            ""
            if share is None
            else f", which explains {'at least ' * bool(each)}{max(share, 0):.1%} of the variance"
        )
        rmse = listed or f"{scores['rmse']:.4g}"
        sentences.append(f"The train RMSE is {rmse}{explained}. No rows were held out to test the equations.")
    elif each:
        sentences += [f"The {part} RMSE is {listed}.", _comparison(each, metrics["baselines"])]
        sentences += ["These rows trained the model, so new data may score worse."] * (part == "train")
    else:
        sentences.append(verdict(scores, metrics["baselines"], part=part))
    return " ".join([*sentences, *parameter_warnings(metrics.get("parameters", {}))])


def _comparison(each: dict[str, Any], baselines: dict[str, Any]) -> str:
    """Return a sentence that names the outputs for which a baseline does as well as the model."""
    matched = []
    for name, scores in each.items():
        rivals = {rival: one["per_output"][name].get("rmse", math.nan) for rival, one in baselines.items()}
        rmse, rival = min(
            (rmse if math.isfinite(rmse) else math.inf, rival) for rival, rmse in rivals.items()
        )
        if scores and scores["rmse"] >= (1 - MARGIN) * rmse:
            matched.append(f"the {rival.replace('_', ' ')} baseline for {name} ({rmse:.4g})")
    return (
        f"The model is no better than {' and '.join(matched)}."
        if matched
        else "The model is better than every baseline."
    )


def parameter_warnings(parameters: dict[str, Any]) -> list[str]:
    """Return sentences that name the parameters whose values should not be trusted."""
    groups = {
        "The data cannot determine {}: other values fit as well.": lambda one: not one["determined"],
        "The standard error exceeds the value of {}.": lambda one: (
            (one["std_error"] or 0) > abs(one["value"])
        ),
        "The fit ended on a bound of {}.": lambda one: one.get("at_bound"),
    }
    named = {text: [name for name, one in parameters.items() if holds(one)] for text, holds in groups.items()}
    return [text.format(", ".join(names)) for text, names in named.items() if names]
