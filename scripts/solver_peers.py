"""The gradient of the mean square of a case's solution, as a function of the tolerance, in each library."""

from functools import partial
from importlib import import_module
from types import SimpleNamespace

SHARED = ("tanh", "sin", "stack", "concatenate", "ones_like")
ACTIVATIONS = ("sigmoid", "silu", "softplus")


def methods(library, case):
    if case.stiff:
        return {"nnode": ["stiff"], "diffrax": ["kvaerno5"]}.get(library, [])
    return ["dopri5"] if library == "torchdiffeq" else ["dopri5", "tsit5"]


def absolute(case, tolerance):
    """Robertson's second state is of size 1e-5."""
    return tolerance * (1e-4 if case.stiff else 1)


def on_torchode(field, y0, times, *, method, rtol, atol):
    import torchode

    term = torchode.ODETerm(lambda t, y: field(t[:, None], y.view_as(y0)).flatten(1))
    stepper, control = (
        getattr(torchode, method.title())(term),
        torchode.IntegralController(atol, rtol, term=term),
    )
    solver = torchode.AutoDiffAdjoint(
        stepper, control, max_steps=10_000, backprop_through_step_size_control=False
    )
    return solver.solve(torchode.InitialValueProblem(y0.flatten(1), t_eval=times.expand(len(y0), -1))).ys


def in_torch(library, method, case, double=False, name="odeint", **keywords):
    import torch
    from torch.nn import functional

    xp = SimpleNamespace(linear=functional.linear, conv=partial(functional.conv2d, padding=1))
    vars(xp).update({name: getattr(torch, name) for name in SHARED})
    vars(xp).update({name: getattr(functional, name) for name in ACTIVATIONS})
    dtype = torch.float64 if double or case.stiff else torch.float32
    y0, times, *weights = (torch.tensor(x, dtype=dtype) for x in (case.y0, case.times, *case.weights))
    field = partial(case.field, xp, [x.requires_grad_() for x in weights])
    odeint = on_torchode if library == "torchode" else getattr(import_module(library), name)

    def gradient(tolerance):
        ys = odeint(
            field, y0, times, method=method, rtol=tolerance, atol=absolute(case, tolerance), **keywords
        )
        return torch.autograd.grad(ys.square().mean(), weights)

    return gradient


def in_jax(method, case):
    import diffrax
    import jax

    jax.config.update("jax_enable_x64", case.stiff)
    xp = SimpleNamespace(linear=lambda x, matrix, bias: x @ matrix.T + bias)
    xp.conv = lambda x, kernel, bias: jax.lax.conv(x, kernel, (1, 1), "SAME") + bias.reshape(-1, 1, 1)
    vars(xp).update({name: getattr(jax.numpy, name) for name in SHARED})
    vars(xp).update({name: getattr(jax.nn, name) for name in ACTIVATIONS})
    y0, times, *weights = map(jax.numpy.asarray, (case.y0, case.times, *case.weights))

    @jax.jit
    @jax.grad
    def gradient(weights, y0, tolerance):
        ys = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, weights: case.field(xp, weights, t, y)),
            getattr(diffrax, method.title())(),
            *(times[0], times[-1], None, y0, weights),
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(tolerance, absolute(case, tolerance)),
            # Enough checkpoints that no step is repeated.
            adjoint=diffrax.RecursiveCheckpointAdjoint(16 if case.times[-1] <= 2 else 128),
            throw=False,
        ).ys
        return (ys**2).mean()

    return lambda tolerance: jax.block_until_ready(gradient(weights, y0, tolerance))


def gradient_in(library, method, case):
    return in_jax(method, case) if library == "diffrax" else in_torch(library, method, case)
