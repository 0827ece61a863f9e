"""Random fields that do all that Python and torch allow, and their comparison with plain backpropagation."""

import math
import random
from collections import namedtuple
from functools import cache

import numpy as np
import scipy.linalg
import torch
import torchdiffeq
from torch import nn
from torch.autograd import grad
from torch.nn import functional as F

import nnode

UNARY = [
    *(
        getattr(torch, name)
        for name in "tanh sigmoid sin cos atan asinh erf abs neg relu square sinh cosh".split()
    ),
    *(getattr(torch, name) for name in "exp expm1 sign floor ceil trunc round exp2 selu".split()),
    *(
        getattr(F, name)
        for name in "silu gelu softplus elu celu mish logsigmoid hardtanh relu6 leaky_relu".split()
    ),
    *(getattr(F, name) for name in "hardswish softsign tanhshrink normalize".split()),
    *(lambda x, f=f: f(x * x + 0.5) for f in (torch.log, torch.log1p, torch.sqrt, torch.rsqrt, torch.log10)),
    *(lambda x, f=f: f(0.9 * x.tanh()) for f in (torch.asin, torch.acos, torch.atanh, torch.tan)),
    *(lambda x, p=p: (x.abs() + 0.3) ** p for p in (3, -2, 0.5, 1.5, -0.7, 0, 1)),
    *(
        lambda x, f=f: x * f(x, -1, keepdim=True)
        for f in (torch.sum, torch.mean, torch.amax, torch.amin, torch.prod)
    ),
    *(
        lambda x, f=f: x * f(x, dim=-1, keepdim=True)
        for f in (torch.norm, torch.var, torch.std, torch.logsumexp)
    ),
    lambda x: x * x.max(1, keepdim=True).values - x.min(-1)[0][:, None],
    lambda x: x * x.norm(p=1, dim=1, keepdim=True) + x.norm(p=math.inf, dim=1, keepdim=True),
    lambda x: x.tanh().cumprod(1),
    lambda x: F.glu(x.repeat(1, 2)),
    lambda x: F.prelu(x, x.new_tensor([0.2])),
    lambda x: torch.logit(0.1 + 0.8 * x.sigmoid()) + torch.log2(2 + x.sin()),
    lambda x: x.div(0.37, rounding_mode="floor") * x + x.fmod(0.41),
    lambda x: torch.diag_embed(x).flip(2).sum(1) + (x[:, :, None] * x[:, None]).tril().sum(2),
    lambda x: x.index_add(1, torch.tensor([0, 0, 2]), x[:, :3].sin()),
    lambda x: x.scatter_add(1, torch.tensor([[1, 1]]).expand(len(x), 2), x[:, :2].square()),
    lambda x: x.gather(1, (1.4 * x.tanh() + 1.5).long()),
    lambda x: torch.cat([torch.linalg.cross(x[:, :3], x[:, -3:].flip(1).cos()), x[:, 3:]], 1),
    lambda x: (
        x
        + torch.linalg.solve(
            x[:, :2, None].sin() * x[:, None, 1:3].cos() + 3 * torch.eye(2).flip(0).to(x), x[:, :2]
        )[:, :1]
    ),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: F.softplus(x, 2.0, 1.0),
    lambda x: F.layer_norm(x, x.shape[-1:]),
    lambda x: F.rms_norm(x, x.shape[-1:]),
    lambda x: F.group_norm(x, 1),
    lambda x: F.threshold(x, 0.1, -1.0),
    lambda x: F.pad(x[:, 1:], (0, 1), value=0.5),
    lambda x: F.pad(x.diff(), (1, 0)),
    lambda x: x.softmax(-1) + x.log_softmax(1),
    lambda x: x.clamp(-0.5, 0.7),
    lambda x: x.roll(1, 1).flip(1).cumsum(1),
    lambda x: torch.stack(x.unbind(1)[::-1]).T,
    lambda x: x.reshape(-1, 1).tanh().view(x.shape),
    lambda x: 2**x % 0.7 - 1 / (2 + x.cos()),
    lambda x: x.masked_fill((x > 0.3) | ~(x >= -0.4), 0.2) * ((x < 1) & (x != 0)).to(x.dtype),
]
BINARY = [
    *(torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum, torch.atan2, torch.hypot),
    lambda a, b: torch.logaddexp(a, b),
    lambda a, b: a / (1 + b * b),
    lambda a, b: (a * a + 0.2) ** b.tanh(),
    lambda a, b: torch.where(a > b, a.sin(), b),
    lambda a, b: a.where(b > 0, -b),
    lambda a, b: torch.lerp(a, b.expand_as(a), 0.3).addcmul(a, b, value=0.5),
    lambda a, b: a.clamp(min=b),
    lambda a, b: torch.einsum("bi,bj->bi", a, b.expand_as(a)),
    lambda a, b: (a[:, :, None] * b.expand_as(a)[:, None]).bmm(a[..., None])[..., 0],
]


# Each block below takes the field under construction, and returns a function of the hidden layer x and of t.
# It may add to `field.changes` what is to happen between two solves.
BLOCKS = []


def block(make):
    BLOCKS.append(make)
    return make


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, copies):
        return x.tanh() if copies else x

    @staticmethod
    def backward(ctx, g):
        return -0.5 * g, None


@cache
def scripted_ramp():
    return torch.jit.CompilationUnit("def ramp(t):\n    return torch.relu(t - 0.45)\n").ramp


@block
def unary(field):
    op = field.rng.choice(UNARY)
    return lambda x, t: op(x).tanh() + 0.5 * x.sin()


@block
def binary(field):
    op = field.rng.choice(BINARY)
    other = field.weight(*field.rng.choice([(), (field.width,), (field.rows, 1), (field.rows, field.width)]))
    return lambda x, t: op(x, other + 0.3 * x.flip(1)).tanh()


@block
def write_through_views(field):
    how, start = field.rng.randrange(6), field.weight(field.width)

    def run(x, t):
        out = [x.clone, lambda: torch.zeros(x.shape, dtype=x.dtype), lambda: start.repeat(len(x), 1)][
            how % 3
        ]()
        alias = out.T if how < 3 else out.view(-1, 1, field.width).squeeze(1).transpose(0, 1)
        alias[1:].add_(x.T[:-1].sin())
        out[:, 0] = 2.0 * x[:, -1]
        alias[2] *= 0.5
        out[:, torch.tensor([False, True] + [False] * (field.width - 2))] = 0.25
        return out + alias.T

    return run


@block
def write_to_a_cast(field):
    def run(x, t):
        on = (x + t).expand(x.shape) > 0.2
        gain = on.to(x.dtype)
        gain[:, 0] = 0
        return torch.where(on, -x, x.cos()) + gain

    return run


@block
def write_unseen_by_autograd(field):
    how = field.rng.randrange(3)

    def run(x, t):
        out = x + 0.1
        with torch.set_grad_enabled(torch.is_grad_enabled() and how > 0):
            [out, out.data, out.detach()][how].mul_(0.5)
        return out

    return run


@block
def cast(field):
    dtype = field.rng.choice(
        [torch.bool, torch.int64, torch.int32, torch.uint8, torch.float32, torch.float64]
    )
    return lambda x, t: x.sin() * (2.3 * x.abs().tanh()).to(dtype).to(x.dtype) + x


@block
def integer_argument(field):
    count, how = torch.tensor(1), field.rng.randrange(4)
    field.changes.append(lambda: count.add_(1))
    uses = [
        lambda x: x.roll(count, 1),
        lambda x: x * x[:, count, None],
        lambda x: x[:, :count].sum(1, keepdim=True) + x,
        lambda x: x**count * 0.3 + x.index_select(1, count[None]),
    ]
    return lambda x, t: uses[how](x).tanh()


@block
def zero_layer(field):
    weight, pair = field.weight(field.width, field.width), namedtuple("pair", "low high")
    values = weight.detach().clone()
    weight.data.zero_()
    field.changes.append(lambda: weight.data.copy_(values))
    return lambda x, t: x + F.linear(torch.cat(pair(x[:, :1].sin(), x[:, 1:] * t.cos()), 1), weight)


@block
def hook(field):
    layer, how = nn.Linear(field.width, field.width, dtype=field.dtype), field.rng.randrange(5)
    field.weights += layer.parameters()
    install = [
        lambda: layer.register_forward_hook(lambda module, inputs, output: output.sin()),
        lambda: layer.register_forward_pre_hook(lambda module, inputs: -inputs[0]),
        lambda: layer.register_full_backward_hook(
            lambda module, g, _: tuple(x if x is None else 0.5 * x for x in g)
        ),
        lambda: layer.weight.register_hook(lambda g: 3 * g.triu()),
        lambda: None,
    ][how]
    install() if field.rng.random() < 0.5 else field.changes.append(install)

    def run(x, t):
        out = layer(x)
        if how == 4 and out.requires_grad:
            out.register_hook(lambda g: g if g is None else 2 * g)
        return out

    return run


@block
def custom_backward(field):
    copies, on_weight, gain = field.rng.random() < 0.5, field.rng.random() < 0.3, field.weight(field.width)
    return lambda x, t: x * Reversal.apply(gain, copies) if on_weight else Reversal.apply(x, copies)


@block
def cut_gradient(field):
    how, gain = field.rng.randrange(4), field.weight(field.width)

    def run(x, t):
        with torch.no_grad():
            quiet = (x * gain).sigmoid()
        return x.cos() * [quiet, x.detach() * gain, x.data, gain.detach() * x + gain][how]

    return run


@block
def inner_gradient(field):
    weight, from_copy = field.weight(field.width, field.width), field.rng.random() < 0.3

    def run(x, t):
        with torch.enable_grad():
            z = x.detach().requires_grad_() if from_copy or not x.requires_grad else x
            return grad((z @ weight).tanh().norm(dim=1).square().sum(), z, create_graph=True)[0].tanh() + x

    return run


@block
def derived_weight(field):
    base, state = field.weight(field.width), {}
    field.before_each.append(lambda: state.update(derived=base.exp()))
    return lambda x, t: (x * state["derived"] + base).sin()


@block
def state_between_solves(field):
    state = {"gain": 0.7, "power": 2, "op": torch.sin, "table": np.ones(field.width)}
    change = field.rng.choice([{"gain": -1.3}, {"gain": 2}, {"power": 3}, {"op": torch.cos}, {}])
    field.changes.append(lambda: state.update(change) if change else state["table"].fill(0.5))
    return lambda x, t: (
        state["op"](state["gain"] * x ** state["power"]) * torch.from_numpy(state["table"]).to(x.dtype)
    )


@block
def state_within_a_solve(field):
    how, count, log, calls = field.rng.randrange(6), torch.zeros(()), [], 0
    field.counts.append(lambda: (calls, len(log), float(count)))

    def run(x, t):
        nonlocal calls
        if how < 3:
            calls += 1
            return (
                x * [1, 0.5 if how == 1 and calls % 7 == 5 else 1, 0.5 if how == 2 and calls > 5 else 1][how]
            )
        if how < 5:
            count.add_(1)
            return x * count.cos() if how == 3 else x
        log.append(0)
        return x / len(log)

    return run


@block
def branch(field):
    how, gain = field.rng.randrange(5), field.weight(field.width)

    def run(x, t):
        if how == 0:
            assert not x.isnan().any()
            return x
        if how == 1:
            return x * math.cos(t.detach())
        taken = [t < 0.4, 0.3 < t < 0.4, x.sum() > 0][how - 2]
        return (x * gain).sin() if taken else -x

    return run


@block
def state_in_a_branch(field):
    how, state, log = field.rng.randrange(4), {"on": False, "calls": 0}, []
    note = log.append
    field.counts.append(lambda: (dict(state), len(log)))

    def run(x, t):
        if 0.3 < t < 0.6:
            if how == 0:
                state["on"] = True
            elif how == 1:
                state["calls"] += 1
            elif how == 2:
                note(t)
        state["calls"] += how == 3
        return -x if state["on"] or (t > 0.7 and state["calls"] > 5) else x

    return run


@block
def script(field):
    return lambda x, t: x + scripted_ramp()(t)


@block
def mix_rows(field):
    how = field.rng.randrange(3)
    return lambda x, t: x - 0.5 * [x.mean(0), x.flip(0), x[:1].sin()][how]


class RandomField:
    """A layer, some blocks and another layer. The same seed gives a twin with a state of its own."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        torch.manual_seed(seed)
        self.dtype = rng.choice([torch.float64, torch.float64, torch.float32])
        self.rows, self.size, self.width = (
            rng.choice([1, 2, 3, 5, 19]),
            rng.choice([1, 2, 5]),
            rng.choice([3, 4, 9, 17]),
        )
        self.weights, self.changes, self.before_each, self.counts = [], [], [], []
        self.y0 = self.weight(self.rows, self.size)
        self.first, self.last = self.weight(self.width, self.size), self.weight(self.size, self.width)
        # Each kind of block comes first for some of any run of seeds, and ops are drawn more often than the
        # rest.
        self.kinds = [
            BLOCKS[seed % len(BLOCKS)],
            *rng.choices([*BLOCKS, *[unary, binary] * 9], k=rng.randrange(4)),
        ]
        rng.shuffle(self.kinds)
        self.blocks = [make(self) for make in self.kinds]
        self.method = rng.choice(["euler", "midpoint", "rk4"])

    def weight(self, *shape):
        values = torch.randn(shape, dtype=self.dtype) / math.sqrt(shape[-1] if shape else 1)
        self.weights.append(values.requires_grad_())
        return values

    def __call__(self, t, y):
        x = F.linear(y, self.first) + t
        for run in self.blocks:
            x = run(x, t)
        return F.linear(x.tanh(), self.last)

    def outcomes(self, odeint):
        """The solution, its gradients and the counts of calls, before and after the changes."""
        for changes in ([], self.changes):
            for action in (*changes, *self.before_each):
                action()
            ys = odeint(self, self.y0, torch.linspace(0, 1, 5, dtype=self.dtype), method=self.method)
            counts = [count() for count in self.counts]
            yield ys, grad(ys.sin().sum(), self.weights, materialize_grads=True), counts


def assert_as_torchdiffeq(seed, found, twin=None):
    """Assert that the outcomes of a seed's field are those of backpropagation through torchdiffeq."""
    twin = twin or RandomField(seed)
    tolerance = 2e-4 if found[0][0].dtype == torch.float32 or cast in twin.kinds else 1e-9
    for (*tensors, calls), (ys, gradients, expected_calls) in zip(
        found, twin.outcomes(torchdiffeq.odeint), strict=True
    ):
        scale = max(1.0, *(float(g.abs().max()) for g in gradients))
        expected = [ys.to(tensors[0].dtype), [g.to(tensors[0].dtype) for g in gradients]]
        torch.testing.assert_close(tensors, expected, rtol=tolerance, atol=tolerance * scale)
        assert calls == expected_calls


def compare_with_torch(seed):
    """Assert that nnode gives what torchdiffeq does, and return the executors that ran."""
    with nnode.ode.tally() as counts:
        found = list(RandomField(seed).outcomes(nnode.odeint if seed % 2 else nnode.odeint_adjoint))
    assert_as_torchdiffeq(seed, found)
    return counts.executors


class CorrectlyRounded(torch.overrides.TorchFunctionMode):
    """Torch's sine and cosine may be off in the last bit of a float32. Within this block they are not."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in ("sin", "cos") and args[0].dtype == torch.float32:
            return func(args[0].double()).float()
        return func(*args, **(kwargs or {}))


def is_chaotic(seed):
    """Whether torchdiffeq fails the comparison with itself, once y0 or a sine changes in its last bit."""
    nudged = RandomField(seed)
    nudged.y0.data.mul_(1 + torch.finfo(nudged.dtype).eps)
    with CorrectlyRounded():
        rounded = list(RandomField(seed).outcomes(torchdiffeq.odeint))
    try:
        assert_as_torchdiffeq(seed, rounded)
        assert_as_torchdiffeq(seed, list(nudged.outcomes(torchdiffeq.odeint)))
    except AssertionError:
        return True
    return False


def agrees_in_float64(seed):
    """Whether nnode in float32 gives what torchdiffeq does in float64.

    Rounding can make two numbers tie in a maximum, which changes the gradient, and not only in its last
    digits.
    """
    wide = RandomField(seed)
    wide.dtype = torch.float64
    for weight in wide.weights:
        weight.data = weight.data.double()
    try:
        assert_as_torchdiffeq(seed, list(RandomField(seed).outcomes(nnode.odeint)), wide)
    except AssertionError, RuntimeError:  # a block may hold a float32 tensor of its own
        return False
    return True


def linear_system_errors(seed, method, executor):
    """The relative errors of the derivatives of y' = Ay + b by y0, A and b, in reverse and in forward mode.

    A has blocks of slow, fast and oscillating modes, and each block rests or moves by chance. The truth is
    the Fréchet derivative of the matrix exponential.
    """
    rng, blocks, starts, offsets = np.random.default_rng(seed), [], [], []
    for _ in range(rng.integers(1, 4)):
        rate = 10 ** rng.uniform(-1, 4 if method == "stiff" else 2)
        frequency = 10 ** rng.uniform(-0.5, 1.2)
        damping = 0.1 * frequency * rng.random()
        blocks.append(
            np.array([[-rate]] if rng.random() < 0.6 else [[-damping, frequency], [-frequency, -damping]])
        )
        starts.append(rng.normal(size=len(blocks[-1])) * rng.choice([0, 1]))
        offsets.append(-blocks[-1] @ starts[-1] if rng.random() < 0.6 else rng.normal(size=len(blocks[-1])))
    a, b, y0 = scipy.linalg.block_diag(*blocks), np.concatenate(offsets), np.concatenate(starts)
    size, times = len(a), np.array([0, *np.sort(rng.uniform(0.1, 3, rng.integers(1, 4)))])
    if rng.random() < 0.3:  # modes that are no coordinates
        basis = np.linalg.qr(rng.normal(size=(size, size)))[0]
        a, b, y0 = basis @ a @ basis.T, basis @ b, basis @ y0
    changes, cotangent = [rng.normal(size=x.shape) for x in (y0, a, b)], rng.normal(size=(len(times), size))

    def augmented(matrix, vector):
        return np.block([[matrix, vector[:, None]], [np.zeros((1, size + 1))]])

    tangent, by_start, by_matrix = [], 0, 0
    for time, weights in zip(times, cotangent, strict=True):
        exponential, derivative = scipy.linalg.expm_frechet(
            time * augmented(a, b), time * augmented(*changes[1:])
        )
        tangent.append((derivative @ [*y0, 1] + exponential @ [*changes[0], 0])[:size])
        by_start += weights @ exponential[:size, :size]
        by_matrix += (
            time * scipy.linalg.expm_frechet(time * augmented(a, b).T, np.outer([*weights, 0], [*y0, 1]))[1]
        )

    def solve(y0, a, b):
        settings = {"method": method, "executor": executor, "rtol": 1e-6, "atol": 1e-8}
        return nnode.solve(lambda t, y: y @ a.T + b, y0[None], times.tolist(), **settings).ys[:, 0]

    leaves = [torch.tensor(x, requires_grad=True) for x in (y0, a, b)]
    reverse = torch.cat([g.flatten() for g in grad(solve(*leaves), leaves, torch.tensor(cotangent))]).numpy()
    _, forward = torch.func.jvp(solve, tuple(x.detach() for x in leaves), tuple(map(torch.tensor, changes)))
    truths = (
        np.concatenate([by_start, by_matrix[:size, :size].ravel(), by_matrix[:size, size]]),
        np.array(tangent),
    )
    return [
        abs(found - truth).max() / abs(truth).max()
        for found, truth in zip((reverse, forward.numpy()), truths, strict=True)
    ]
