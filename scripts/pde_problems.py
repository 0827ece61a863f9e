"""Ten standard problems, each stated as a user would, with a reference solution that owes nothing to nnode.

`PROBLEMS` maps a name to the `problem` section of a config, and to a function that returns the reference as a
table of coordinates and unknowns. `figures_pde.py` trains and scores them.
"""

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import spsolve
from scipy.special import erf

PROBLEMS = {}


def problem(**settings):
    """Register the decorated reference solution under its name, with the problem that it solves."""

    def register(reference):
        PROBLEMS[reference.__name__] = settings, reference
        return reference

    return register


def table(**columns):
    """Return a table of arrays that broadcast against each other."""
    arrays = np.broadcast_arrays(*columns.values())
    return pd.DataFrame({name: array.ravel() for name, array in zip(columns, arrays, strict=True)})


def centres(low, high, cells):
    return low + (high - low) * (np.arange(cells) + 0.5) / cells


def split_step(u, rates, flow, duration, steps):
    """Return a periodic solution at 101 equally spaced times, [101, points], by Strang splitting.

    `u` holds the initial values, `rates` the linear part's growth rate for each Fourier mode, and
    `flow(u, dt)` advances the nonlinear part. `steps` are taken between each two of the times.
    """
    dt, states = duration / 100 / steps, [u]
    linear = np.exp(rates * dt)
    for _ in range(100):
        for _ in range(steps):
            u = flow(np.fft.ifft(linear * np.fft.fft(flow(u, dt / 2))), dt / 2)
        states.append(u)
    return np.array(states)


def wave_numbers(points, period):
    return 2 * np.pi * np.fft.fftfreq(points, period / points)


def differences(cells):
    """Return central differences ∂x, ∂y and Δ on the inner nodes of a unit square whose boundary is zero."""
    shape, identity = (cells - 1, cells - 1), sparse.eye_array(cells - 1)
    first = sparse.diags_array([-0.5, 0.5], offsets=[-1, 1], shape=shape) * cells
    second = sparse.diags_array([1.0, -2.0, 1.0], offsets=[-1, 0, 1], shape=shape) * cells**2
    return sparse.kron(first, identity), sparse.kron(identity, first), sparse.kronsum(second, second)


@problem(
    domain={"x": [0, 1], "y": [0, 1]},
    unknowns=["u", "v", "p"],
    residual=[
        "u*d(u, x) + v*d(u, y) + d(p, x) - laplace(u)/100",
        "u*d(v, x) + v*d(v, y) + d(p, y) - laplace(v)/100",
        "d(u, x) + d(v, y)",
    ],
    conditions=[
        {"where": {"y": 1}, "u": 1, "v": 0},
        {"where": {"y": 0}, "u": 0, "v": 0},
        {"where": {"x": [0, 1]}, "u": 0, "v": 0},
        {"where": {"x": 0, "y": 0}, "p": 0},
    ],
)
def cavity(cells=256):
    """The lid-driven cavity at Re 100: the stream function ψ by finite differences and Newton's method."""
    dx, dy, laplacian = differences(cells)
    nodes = np.arange(1, cells) / cells
    x, y = (axis.ravel() for axis in np.meshgrid(nodes, nodes, indexing="ij"))
    left, right, bottom, top = (1.0 * (axis == end) for axis in (x, y) for end in nodes[[0, -1]])
    # Thom's formula gives Δψ on a wall from ψ at the next node, and from the speed of the lid.
    wall, lid, diagonal = 2 * cells**2, 2 * cells * top, sparse.diags_array
    along_x = dx @ laplacian + diagonal((right - left) * wall * cells / 2)
    along_y = dy @ laplacian + diagonal((top - bottom) * wall * cells / 2)
    biharmonic = laplacian @ laplacian + diagonal((left + right + bottom + top) * wall * cells**2)
    psi = np.zeros_like(x)
    for _ in range(5):
        u, v = dy @ psi, -dx @ psi
        slope_x, slope_y = along_x @ psi, along_y @ psi + lid * cells / 2
        residual = u * slope_x + v * slope_y - (biharmonic @ psi + lid * cells**2) / 100
        transport = diagonal(u) @ along_x + diagonal(v) @ along_y
        jacobian = transport + diagonal(slope_x) @ dy - diagonal(slope_y) @ dx - biharmonic / 100
        psi -= spsolve(jacobian.tocsc(), residual)
    # Every other node is the centre of a cell of twice the size, so these weigh the whole square evenly.
    return table(x=x, y=y, u=dy @ psi, v=-dx @ psi)[(x * cells % 2 == 1) & (y * cells % 2 == 1)]


@problem(
    domain={"x": [-1, 1], "t": [0, 1]},
    residual="d(u, t) - 1e-4*d(u, x, x) - 5*u + 5*u^3",
    conditions=[{"periodic": "x"}, {"where": {"t": 0}, "u": "x^2*cos(pi*x)"}],
)
def allen_cahn(points=8192, steps=40):
    """A stiff reaction, whose initial values have a kink at x = ±1: Fourier modes and the exact reaction."""

    def react(u, dt):
        return u.real / np.sqrt(u.real**2 + (1 - u.real**2) * np.exp(-10 * dt))

    x = np.linspace(-1, 1, points, endpoint=False)
    u = split_step(x**2 * np.cos(np.pi * x), -1e-4 * wave_numbers(points, 2) ** 2, react, 1, steps)
    return table(x=x[:: points // 512], t=np.linspace(0, 1, 101)[:, None], u=u[:, :: points // 512])


@problem(
    domain={"x": [-1, 1], "t": [0, 1]},
    residual="d(u, t) + u*d(u, x) - 0.01/pi*d(u, x, x)",
    conditions=[{"where": {"t": 0}, "u": "-sin(pi*x)"}, {"where": {"x": [-1, 1]}, "u": 0}],
)
def burgers():
    """A steep front: the Cole-Hopf integral by Gauss-Hermite quadrature."""
    x, t, viscosity = np.linspace(-1, 1, 256), np.linspace(0, 1, 100)[:, None], 0.01 / np.pi
    nodes, weights = np.polynomial.hermite.hermgauss(150)
    origins = x[:, None] - np.sqrt(4 * viscosity * t[..., None]) * nodes
    heat = weights * np.exp(-np.cos(np.pi * origins) / (2 * np.pi * viscosity))
    return table(x=x, t=t, u=-(heat * np.sin(np.pi * origins)).sum(2) / heat.sum(2))


@problem(
    domain={"x": [0, 1], "t": [0, 1]},
    residual="d(u, t, t) - 4*d(u, x, x)",
    conditions=[
        {"where": {"t": 0}, "u": "sin(pi*x) + sin(4*pi*x)/2", "d(u, t)": 0},
        {"where": "boundary", "u": 0},
    ],
)
def wave():
    """A string with a slow and a fast mode: closed form."""
    x, t = centres(0, 1, 128), centres(0, 1, 128)[:, None]
    modes = (np.sin(k * np.pi * x) * np.cos(2 * k * np.pi * t) * size for k, size in [(1, 1), (4, 0.5)])
    return table(x=x, t=t, u=sum(modes))


@problem(
    domain={"x": [0, 1], "t": [0, 1]},
    residual="d(u, t) - 0.1*d(u, x, x)",
    conditions=[{"where": {"t": 0}, "u": "where(x > 0.5, 1, 0)"}, {"where": "boundary", "u": 0}],
)
def heat_step():
    """Initial values that jump, and that disagree with the boundary at x = 1: the method of images."""
    x, t = centres(0, 1, 128), centres(0, 1, 128)[:, None]
    jumps = [(2 * k + place, size) for k in range(-3, 4) for place, size in [(0.5, 1), (1, -2), (1.5, 1)]]
    return table(x=x, t=t, u=sum(size / 2 * erf((x - place) / np.sqrt(0.4 * t)) for place, size in jumps))


@problem(
    domain={"x": [-1, 1], "y": [-1, 1]},
    region="(x < 0) + (y < 0)",
    residual="laplace(u) + 1",
    conditions=[{"where": "boundary", "u": 0}],
)
def l_shape(cells=512):
    """A re-entrant corner, at which the gradient is infinite: finite differences."""
    nodes = 2 * np.arange(1, cells) / cells - 1
    grid = table(x=nodes[:, None], y=nodes)
    inside = np.flatnonzero((grid.x < 0) | (grid.y < 0))
    laplacian = differences(cells)[2].tocsr()[inside][:, inside] / 4
    grid = grid.iloc[inside].assign(u=spsolve(laplacian, -np.ones(len(inside))))
    return grid[(grid.x * 128 % 2 == 1) & (grid.y * 128 % 2 == 1)]


@problem(
    domain={"x": [0, 4], "y": [0, 4]},
    region={"hole": "x^2 + y^2 > 1"},
    unknowns=["u", "v"],
    constants={"nu": 0.3},
    define={
        "sxx": "(d(u, x) + nu*d(v, y))/(1 - nu^2)",
        "syy": "(d(v, y) + nu*d(u, x))/(1 - nu^2)",
        "sxy": "(d(u, y) + d(v, x))/(2 + 2*nu)",
        "a": "atan2(y, x)",
        "q": "1/(x^2 + y^2)",
        "far_xx": "1 - q*(1.5*cos(2*a) + cos(4*a)) + 1.5*q^2*cos(4*a)",
        "far_yy": "-q*(0.5*cos(2*a) - cos(4*a)) - 1.5*q^2*cos(4*a)",
        "far_xy": "-q*(0.5*sin(2*a) + sin(4*a)) + 1.5*q^2*sin(4*a)",
    },
    residual=["d(sxx, x) + d(sxy, y)", "d(sxy, x) + d(syy, y)"],
    conditions=[
        {"where": "hole", "residual": ["x*sxx + y*sxy", "x*sxy + y*syy"]},
        {"where": {"x": 0}, "u": 0, "sxy": 0},
        {"where": {"y": 0}, "v": 0, "sxy": 0},
        {"where": {"x": 4}, "sxx": "far_xx", "sxy": "far_xy"},
        {"where": {"y": 4}, "syy": "far_yy", "sxy": "far_xy"},
    ],
)
def plate_with_hole():
    """A quarter of an elastic plate with a hole, under tension in plane stress: Kirsch's closed form."""
    grid = table(x=centres(0, 4, 128), y=centres(0, 4, 128)[:, None]).query("x**2 + y**2 > 1")
    r, a, kappa, shear = np.hypot(grid.x, grid.y), np.arctan2(grid.y, grid.x), 2.7 / 1.3, 1 / 2.6
    u = (kappa + 1) * (r + 2 / r) * np.cos(a) + 2 * (1 / r - 1 / r**3) * np.cos(3 * a)
    v = ((kappa - 3) * r + 2 * (1 - kappa) / r) * np.sin(a) + 2 * (1 / r - 1 / r**3) * np.sin(3 * a)
    return grid.assign(u=u / (8 * shear), v=v / (8 * shear))


@problem(
    domain={"x": [-5, 5], "t": [0, "pi/2"]},
    unknowns=["u", "v"],
    residual=["d(u, t) + d(v, x, x)/2 + (u^2 + v^2)*v", "d(v, t) - d(u, x, x)/2 - (u^2 + v^2)*u"],
    conditions=[{"periodic": "x"}, {"where": {"t": 0}, "u": "2/cosh(x)", "v": 0}],
)
def schrodinger(points=1024, steps=100):
    """A breather of the nonlinear Schrödinger equation, as real and imaginary parts: Fourier modes."""

    def rotate(h, dt):
        return h * np.exp(1j * abs(h) ** 2 * dt)

    x = np.linspace(-5, 5, points, endpoint=False)
    h = split_step(2 / np.cosh(x), -0.5j * wave_numbers(points, 10) ** 2, rotate, np.pi / 2, steps)
    every, t = points // 256, np.linspace(0, np.pi / 2, 101)[:, None]
    return table(x=x[::every], t=t, u=h.real[:, ::every], v=h.imag[:, ::every])


@problem(
    domain={"x": [-1, 1], "t": [0, 1]},
    residual="d(u, t) + u*d(u, x) + 0.0025*d(u, x, x, x)",
    conditions=[{"periodic": "x"}, {"where": {"t": 0}, "u": "cos(pi*x)"}],
)
def kdv(points=256, steps=200):
    """A wave that breaks into solitons under the Korteweg-de Vries equation: Fourier modes."""
    x, k = np.linspace(-1, 1, points, endpoint=False), wave_numbers(points, 2)

    def steepen(u, dt):
        def rate(u):
            return np.fft.ifft(-0.5j * k * np.fft.fft(u.real**2)).real

        return u.real + dt * rate(u.real + dt / 2 * rate(u))

    u = split_step(np.cos(np.pi * x), 0.0025j * k**3, steepen, 1, steps)
    return table(x=x, t=np.linspace(0, 1, 101)[:, None], u=u)


@problem(
    domain={"x": [0, "2*pi"], "t": [0, 1]},
    residual="d(u, t) + 30*d(u, x)",
    conditions=[{"periodic": "x"}, {"where": {"t": 0}, "u": "sin(x)"}],
)
def convection():
    """A wave that crosses the domain almost five times: closed form."""
    x, t = centres(0, 2 * np.pi, 128), centres(0, 1, 128)[:, None]
    return table(x=x, t=t, u=np.sin(x - 30 * t))
