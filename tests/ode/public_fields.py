"""Twenty small vector fields for torchdiffeq's odeint, in the styles common in public Neural ODE code."""

import math

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F


class Spiral(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))
        for m in self.net.modules():
            if isinstance(m, nn.Linear):
                nn.init.normal_(m.weight, mean=0, std=0.1)
                nn.init.zeros_(m.bias)

    def forward(self, t, y):
        return self.net(y**3)


class LatentODE(nn.Module):
    def __init__(self, latent_dim=4, hidden=20):
        super().__init__()
        self.fc1 = nn.Linear(latent_dim, hidden)
        self.fc2 = nn.Linear(hidden, hidden)
        self.fc3 = nn.Linear(hidden, latent_dim)
        self.act = nn.ELU(inplace=True)
        self.nfe = 0

    def forward(self, t, z):
        self.nfe += 1
        out = self.act(self.fc1(z))
        out = self.act(self.fc2(out))
        return self.fc3(out)


class ConcatSquash(nn.Module):
    def __init__(self, dim_in, dim_out):
        super().__init__()
        self.linear = nn.Linear(dim_in, dim_out)
        self.gate = nn.Linear(1, dim_out)
        self.shift = nn.Linear(1, dim_out, bias=False)

    def forward(self, t, x):
        t = t.view(1, 1)
        return self.linear(x) * torch.sigmoid(self.gate(t)) + self.shift(t)


class ConcatSquashNet(nn.Module):
    def __init__(self, dims=(2, 16, 16, 2)):
        super().__init__()
        self.layers = nn.ModuleList(ConcatSquash(dims[i], dims[i + 1]) for i in range(len(dims) - 1))

    def forward(self, t, x):
        for i, layer in enumerate(self.layers):
            x = layer(t, x)
            if i < len(self.layers) - 1:
                x = F.softplus(x)
        return x


class TimeConcatCNF(nn.Module):
    """The state is (z, log p); the divergence is exact and comes from autograd."""

    def __init__(self, dim=2, hidden=16):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(dim + 1, hidden), nn.Softplus(), nn.Linear(hidden, dim))

    def forward(self, t, states):
        z = states[0]
        with torch.set_grad_enabled(True):
            z.requires_grad_(True)
            tt = torch.ones_like(z[:, :1]) * t
            dz = self.net(torch.cat([tt, z], 1))
            div = 0.0
            for i in range(z.shape[1]):
                div += torch.autograd.grad(dz[:, i].sum(), z, create_graph=True)[0][:, i]
        return dz, -div.view(-1, 1)


class HyperPlanar(nn.Module):
    """A sum of planar flows whose weights are a function of time."""

    def __init__(self, dim=2, hidden=12, width=6):
        super().__init__()
        self.dim, self.width = dim, width
        self.hyper = nn.Sequential(nn.Linear(1, hidden), nn.Tanh(), nn.Linear(hidden, (2 * dim + 1) * width))

    def forward(self, t, z):
        n = self.width * self.dim
        params = self.hyper(t.reshape(1, 1)).reshape(-1)
        W = params[:n].reshape(self.width, self.dim, 1)
        U = params[n : 2 * n].reshape(self.width, 1, self.dim)
        B = params[2 * n :].reshape(self.width, 1, 1)
        Z = z.unsqueeze(0).repeat(self.width, 1, 1)
        h = torch.tanh(torch.matmul(Z, W) + B)
        return torch.matmul(h, U).mean(0)


class Augmented(nn.Module):
    def __init__(self, data_dim=2, augment_dim=3, hidden=16):
        super().__init__()
        dim = data_dim + augment_dim
        self.fc1 = nn.Linear(dim + 1, hidden)
        self.fc2 = nn.Linear(hidden, hidden)
        self.fc3 = nn.Linear(hidden, dim)

    def forward(self, t, x):
        t_vec = torch.ones(x.shape[0], 1).to(x) * t
        out = F.relu(self.fc1(torch.cat([t_vec, x], dim=1)))
        out = F.relu(self.fc2(out))
        return self.fc3(out)


class SecondOrder(nn.Module):
    def __init__(self, dim=3, hidden=16):
        super().__init__()
        self.accel = nn.Sequential(nn.Linear(2 * dim, hidden), nn.SiLU(), nn.Linear(hidden, dim))
        self.damping = nn.Parameter(torch.tensor(-1.0))

    def forward(self, t, state):
        x, v = state
        return v, self.accel(torch.cat((x, v), dim=-1)) - self.damping.sigmoid() * v


class GRUODE(nn.Module):
    def __init__(self, hidden=8):
        super().__init__()
        self.gates = nn.Linear(hidden, 2 * hidden)
        self.candidate = nn.Linear(hidden, hidden, bias=False)

    def forward(self, t, h):
        r, z = torch.sigmoid(self.gates(h)).chunk(2, dim=-1)
        u = torch.tanh(self.candidate(r * h))
        return (1 - z) * (u - h)


class NeuralCDE(nn.Module):
    """A matrix field times the derivative of a piecewise quadratic control path."""

    def __init__(self, batch=5, channels=3, hidden=6, pieces=4):
        super().__init__()
        self.channels, self.hidden = channels, hidden
        self.linear1 = nn.Linear(hidden, 16)
        self.linear2 = nn.Linear(16, hidden * channels)
        self.register_buffer("knots", torch.linspace(0, 1, pieces + 1))
        self.register_buffer("slopes", torch.randn(batch, pieces + 1, channels))

    def derivative(self, t):
        i = (torch.bucketize(t.detach(), self.knots) - 1).clamp(0, len(self.knots) - 2)
        w = (t - self.knots[i]) / (self.knots[i + 1] - self.knots[i])
        return (1 - w) * self.slopes[:, i] + w * self.slopes[:, i + 1]

    def forward(self, t, z):
        m = self.linear2(self.linear1(z).relu()).tanh()
        m = m.view(z.size(0), self.hidden, self.channels)
        return (m @ self.derivative(t).unsqueeze(-1)).squeeze(-1)


class Hamiltonian(nn.Module):
    def __init__(self, n=1, hidden=16):
        super().__init__()
        self.n = n
        self.H = nn.Sequential(nn.Linear(2 * n, hidden), nn.Tanh(), nn.Linear(hidden, 1, bias=False))

    def forward(self, t, x):
        with torch.enable_grad():
            x = x.requires_grad_(True)
            dH = torch.autograd.grad(self.H(x).sum(), x, create_graph=True)[0]
        return torch.cat([dH[:, self.n :], -dH[:, : self.n]], dim=1)


class LotkaVolterra(nn.Module):
    def __init__(self):
        super().__init__()
        self.rates = nn.Parameter(torch.tensor([1.3, 0.9, 0.8, 1.8]))
        self.correction = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2))

    def forward(self, t, y):
        alpha, beta, delta, gamma = self.rates
        prey, predator = y[..., 0], y[..., 1]
        dprey = alpha * prey - beta * prey * predator
        dpredator = delta * prey * predator - gamma * predator
        return torch.stack([dprey, dpredator], dim=-1) + 0.1 * self.correction(y)


class SIR(nn.Module):
    def __init__(self):
        super().__init__()
        self.contact = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1), nn.Sigmoid())
        self.log_gamma = nn.Parameter(torch.tensor(math.log(0.4)))

    def forward(self, t, y):
        s, i, r = torch.split(y, 1, dim=-1)
        infections = 3.0 * self.contact(y) * s * i / (s + i + r)
        recoveries = torch.exp(self.log_gamma) * i
        return torch.cat([-infections, infections - recoveries, recoveries], dim=-1)


class Lorenz(nn.Module):
    def __init__(self):
        super().__init__()
        self.sigma = nn.Parameter(torch.tensor(10.0))
        self.rho = nn.Parameter(torch.tensor(28.0))
        self.beta = nn.Parameter(torch.tensor(8 / 3))

    def forward(self, t, u):
        x, y, z = u
        return torch.stack([self.sigma * (y - x), x * (self.rho - z) - y, x * y - self.beta * z])


class ControlledPendulum(nn.Module):
    def __init__(self, mass=1.0, length=1.0, friction=0.1, max_torque=2.0):
        super().__init__()
        self.m, self.length, self.b, self.max_torque = mass, length, friction, max_torque
        self.policy = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, t, x):
        theta, omega = x[:, 0:1], x[:, 1:2]
        obs = torch.cat([torch.cos(theta), torch.sin(theta), omega], dim=1)
        u = torch.clamp(self.policy(obs), -self.max_torque, self.max_torque)
        accel = -9.81 / self.length * torch.sin(theta) + (u - self.b * omega) / (self.m * self.length**2)
        return torch.cat([omega, accel], dim=1)


class Pharmacokinetics(nn.Module):
    """Gut, central and peripheral amounts, with saturable elimination and a timed infusion."""

    def __init__(self):
        super().__init__()
        self.log_k = nn.Parameter(torch.log(torch.tensor([1.5, 0.6, 0.3])))
        self.vmax = nn.Parameter(torch.tensor(1.0))
        self.km = nn.Parameter(torch.tensor(0.8))
        self.volume = 2.0

    def forward(self, t, y):
        ka, k12, k21 = self.log_k.exp().unbind()
        infusion = 0.5 if t < 0.4 else 0.0
        conc = y[:, 1] / self.volume
        exchange = k12 * y[:, 1] - k21 * y[:, 2]
        dydt = torch.zeros_like(y)
        dydt[:, 0] = -ka * y[:, 0]
        dydt[:, 1] = infusion + ka * y[:, 0] - exchange - self.vmax * conc / (self.km + conc)
        dydt[:, 2] = exchange
        return dydt


class Kuramoto(nn.Module):
    def __init__(self, n=6):
        super().__init__()
        self.omega = nn.Parameter(torch.randn(n))
        self.K = nn.Parameter(torch.tensor(1.5))
        ring = torch.roll(torch.eye(n), 1, 0)
        self.register_buffer("adj", ring + ring.T)

    def forward(self, t, theta):
        diff = theta[:, None, :] - theta[:, :, None]
        return self.omega + self.K / theta.shape[-1] * (self.adj * torch.sin(diff)).sum(dim=-1)


class GraphDiffusion(nn.Module):
    def __init__(self, nodes=7, features=4):
        super().__init__()
        adj = (torch.rand(nodes, nodes) < 0.3).to(torch.get_default_dtype())
        adj = (adj + adj.t() + torch.eye(nodes)).clamp(max=1)
        self.adj = adj / adj.sum(1, keepdim=True)
        self.weight = nn.Parameter(0.5 * torch.randn(features, features))
        self.alpha = nn.Parameter(torch.zeros(nodes))

    def forward(self, t, x):
        ax = torch.einsum("ij,jf->if", self.adj, x)
        return torch.sigmoid(self.alpha).unsqueeze(1) * (ax - x) + torch.tanh(torch.mm(ax, self.weight))


class ReactionDiffusion(nn.Module):
    """Fisher-KPP on a periodic grid."""

    def __init__(self, n=16):
        super().__init__()
        self.dx = 1.0 / n
        self.log_d = nn.Parameter(torch.tensor(math.log(0.01)))
        self.r = nn.Parameter(torch.tensor(1.0))

    def forward(self, t, u):
        lap = (torch.roll(u, 1, dims=-1) - 2 * u + torch.roll(u, -1, dims=-1)) / self.dx**2
        return self.log_d.exp() * lap + self.r * u * (1 - u)


class ResidualMLP(nn.Module):
    def __init__(self, dim=4, hidden=16, depth=2, n_freqs=3):
        super().__init__()
        self.register_buffer("freqs", torch.arange(1, n_freqs + 1) * math.pi)
        self.inp = nn.Linear(dim + 2 * n_freqs, hidden)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, hidden), nn.GELU()) for _ in range(depth)
        )
        self.out = nn.Linear(hidden, dim)

    def forward(self, t, x):
        phase = self.freqs * t
        emb = torch.cat([phase.sin(), phase.cos()], dim=-1).expand(*x.shape[:-1], -1)
        h = self.inp(torch.cat([x, emb], dim=-1))
        for block in self.blocks:
            h = h + block(h)
        return self.out(h)


class DrivenQubit(nn.Module):
    def __init__(self):
        super().__init__()
        self.detuning = nn.Parameter(torch.tensor(0.7))
        self.amplitude = nn.Parameter(torch.tensor(1.2))
        self.register_buffer("sx", torch.tensor([[0, 1], [1, 0j]]))
        self.register_buffer("sz", torch.tensor([[1, 0j], [0, -1]]))

    def forward(self, t, psi):
        H = 0.5 * self.detuning * self.sz + self.amplitude * torch.cos(2 * np.pi * t) * self.sx
        return -1j * (H @ psi)


def _sir():
    infected = 0.01 + 0.1 * torch.rand(4, 1)
    return SIR(), torch.cat([1 - infected, infected, torch.zeros(4, 1)], dim=1)


FIELDS = {
    "spiral": lambda: (Spiral(), 2 * torch.rand(6, 1, 2) - 1),
    "latent_ode": lambda: (LatentODE(), torch.randn(6, 4)),
    "concat_squash": lambda: (ConcatSquashNet(), torch.randn(8, 2)),
    "time_concat_cnf": lambda: (TimeConcatCNF(), (torch.randn(8, 2), torch.zeros(8, 1))),
    "hypernetwork": lambda: (HyperPlanar(), torch.randn(8, 2)),
    "augmented": lambda: (Augmented(), torch.cat([torch.randn(6, 2), torch.zeros(6, 3)], dim=1)),
    "second_order": lambda: (SecondOrder(), (torch.randn(5, 3), torch.randn(5, 3))),
    "gru_ode": lambda: (GRUODE(), torch.randn(5, 8).tanh()),
    "neural_cde": lambda: (NeuralCDE(), torch.randn(5, 6)),
    "hamiltonian": lambda: (Hamiltonian(), torch.randn(6, 2)),
    "lotka_volterra": lambda: (LotkaVolterra(), 0.5 + torch.rand(4, 2)),
    "sir": _sir,
    "lorenz": lambda: (Lorenz(), torch.tensor([1.0, 1.0, 1.0])),
    "pendulum": lambda: (ControlledPendulum(), 2 * torch.rand(5, 2) - 1),
    "pharmacokinetics": lambda: (Pharmacokinetics(), torch.tensor([[1.0, 0, 0], [2.5, 0, 0], [5.0, 0, 0]])),
    "kuramoto": lambda: (Kuramoto(), 2 * math.pi * torch.rand(3, 6)),
    "graph_diffusion": lambda: (GraphDiffusion(), torch.randn(7, 4)),
    "reaction_diffusion": lambda: (ReactionDiffusion(), torch.rand(3, 16)),
    "residual_mlp": lambda: (ResidualMLP(), torch.randn(6, 4)),
    "qubit": lambda: (DrivenQubit(), torch.tensor([1 + 0j, 0j])),
}
