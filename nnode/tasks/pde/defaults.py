"""The network, the points and the length of training that a problem gets unless its config sets them."""

from typing import Any

from nnode.config.train import Train
from nnode.methods import METHODS
from nnode.tasks.pde.jets import SOLVER_DEFAULTS
from nnode.tasks.pde.settings import MLP, Model, NeuralODE, Problem

MANY_AXES = 5
"""From this many coordinates on, the derivatives make a step so costly that it gets one layer fewer."""
PICARD_STEPS = 30
"""Steps for each iterate, which starts from the one before."""
TOLERANCE, TIGHT_TOLERANCE = 5e-7, 5e-8
"""Progress is slow below the first. The second is for a user who asks for more steps, and for a problem with
singular points: near those the residual has little weight, so it understates the error."""
MAX_LM_WEIGHTS = 5000
"""Beyond these a step of Levenberg-Marquardt takes many seconds, and Adam then L-BFGS is the default."""


def _axes(problem: Problem) -> int:
    """Return the number of the network's coordinates, those of `family` included."""
    return len(problem.domain) + len(problem.family)


def model(settings: Model, problem: Problem, is_singular: bool) -> Model:
    """Return the model's settings, with the sizes and activations that the user left unset filled in.

    The network has about a thousand weights, since a step's time grows with their square. In one dimension a
    narrower one takes as many steps and less time. Systems and more coordinates get more units.
    `is_singular` says whether the conditions jump or have a kink.
    """
    axes, larger = _axes(problem), len(problem.unknowns) > 1 or _axes(problem) > 2
    if not isinstance(settings, MLP):
        width = (14 if settings.kind == "resnet" else 20) + 4 * larger
        return settings.with_defaults(
            width=width, depth=2, activation="tanh", solver={"method": "rk4", "steps": 1}
        )
    chosen = settings.width or settings.depth or settings.activation
    may_be_steep = larger or is_singular or problem.time in problem.domain
    if axes >= MANY_AXES:
        width, depth = 28, 3
    elif axes == 2 and problem.energy is None and may_be_steep and not chosen:
        # For the same weights, six narrow layers resolve a front ten times as accurately as three wide ones.
        # One stationary equation with smooth conditions seldom has one, and takes three times as long so.
        # With the user's own width so many layers could be slow, and with relu3 they overflow.
        width, depth = 13 + 2 * larger, 7
    else:
        width, depth = (16 if axes == 1 else 20) + 4 * larger, 4
    depth = settings.depth or depth
    # A first layer of sines resolves waves in about half the steps, and tanh layers resolve steep fronts.
    # An energy comes out more accurate with tanh alone.
    mixed = ["sine", *["tanh"] * (depth - 2)] if depth > 1 and problem.energy is None else "tanh"
    return settings.with_defaults(width=width, depth=depth, activation=mixed)


def points(problem: Problem) -> int:
    """Return the default number of collocation points in the interior."""
    if (axes := _axes(problem)) == 1:
        return 512
    if problem.energy is not None:
        return 2048
    # Each equation of a system gives a row of the Jacobian, so fewer points determine the weights.
    return 4096 if axes > 2 else 1024 if len(problem.unknowns) > 1 else 2048


def completed(problem: Problem, settings: Model, train: Train, is_singular: bool) -> Problem:
    """Return the problem's settings, with the points and the tolerance filled in if they are unset.

    `settings` are the model's. If it makes an adaptive solve, no fit is more accurate than that solve.
    """
    tolerance = TIGHT_TOLERANCE if is_singular or train.given("steps") else TOLERANCE
    if isinstance(settings, NeuralODE) and METHODS[settings.solver.options()["method"]].adaptive:
        tolerance = max(tolerance, settings.solver.rtol or SOLVER_DEFAULTS["rtol"])
    unset = {"points": points(problem), "tolerance": tolerance}
    return problem.model_copy(update={key: x for key, x in unset.items() if getattr(problem, key) is None})


def training(problem: Problem, train: Train, takes_lm: bool, has_time: bool) -> dict[str, Any]:
    """Return the `train.*` defaults.

    The steps of Levenberg-Marquardt are a time budget: the cheaper a step is, the more there are. A residual
    problem stops sooner if it reaches `problem.tolerance`.

    Args:
        problem: the problem's settings.
        train: the user's settings. If they name an optimiser, the defaults are those for it.
        takes_lm: whether Levenberg-Marquardt can train this network. If not, Adam and L-BFGS do.
        has_time: whether a coordinate is time. Time marching then uses up part of the steps.
    """
    first_order = {"steps": 10_000, "batch_size": min(points(problem), 512), "lr": 5e-3}
    if train.given("optimizer") and any(spec.name != "lm" for spec in train.chain):
        only_lbfgs = [spec.name for spec in train.chain] == ["lbfgs"]
        return first_order | {"steps": 3000} if only_lbfgs else first_order
    if not takes_lm:
        chain = [{"name": "adam", "steps": 3000}, {"name": "lbfgs", "steps": 1000}]
        return (
            first_order if problem.energy is not None else first_order | {"optimizer": chain, "steps": 4000}
        )
    if problem.picard is not None:
        steps = PICARD_STEPS * problem.picard.iterations
    elif _axes(problem) == 1:
        steps = 400
    elif problem.energy is not None:
        steps = 150 if _axes(problem) >= MANY_AXES else 300
    elif len(problem.unknowns) > 1 or _axes(problem) > 2:
        steps = 100 if _axes(problem) >= MANY_AXES else 160
    else:
        steps = 240 if has_time else 120
    return {"optimizer": "lm", "steps": steps, "validate_every": 4 if problem.energy is None else 20}
