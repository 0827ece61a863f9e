"""The choice of a device. GPUs are mocks: they record what was asked for, and compute on the CPU."""

import logging
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import nnode
from nnode.contract.task import device_named
from nnode.errors import ConfigError, NnodeError
from nnode.training import devices, processes
from nnode.training.fusing import MAX_WEIGHTS
from tests.toy import Curve

pytestmark = pytest.mark.usefixtures("no_figures")

GROUP = {"WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
WIDEST_SMALL = (MAX_WEIGHTS - 1) // 3
"""The toy network has 3·width + 1 weights."""


class TorchWithOneGpu:
    def __init__(self):
        self.current = []
        self.cuda = SimpleNamespace(
            is_available=lambda: True, device_count=lambda: 1, set_device=self.current.append
        )

    def __getattr__(self, name):
        return getattr(torch, name)


@pytest.fixture
def gpu(monkeypatch):
    """Gives the machine one GPU. `asked` lists the device of each task that is built."""
    mock = TorchWithOneGpu()
    mock.asked = []
    monkeypatch.setattr(devices, "torch", mock)
    monkeypatch.setattr(processes, "torch", mock)
    monkeypatch.setattr(
        "nnode.contract.task.device_named", lambda name: mock.asked.append(name) or torch.device("cpu")
    )
    return mock


@pytest.fixture
def group(monkeypatch):
    """Makes this process the second of two, without connecting. Returns the backends that it asks for."""
    backends = []
    for name, value in GROUP.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.distributed, "init_process_group", backends.append)
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: None)
    return backends


def test_auto_alone_never_means_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert device_named("auto") == torch.device("cpu")


@pytest.mark.parametrize(
    ("device", "width", "asked"),
    [
        ("auto", WIDEST_SMALL, ["auto"]),
        ("auto", WIDEST_SMALL + 1, ["auto", "cuda"]),
        ("cpu", WIDEST_SMALL + 1, ["cpu"]),
    ],
)
def test_only_a_large_model_goes_to_the_gpu_in_training_and_when_opened(toy, gpu, device, width, asked):
    overrides = {"model.width": width, "train.steps": 2, "train.device": device}
    run = nnode.train(toy, overrides, allow_code=True)
    assert gpu.asked == asked
    stored = nnode.load(run.path, allow_code=True)
    assert stored.config.train.device == stored.model.config.train.device == device
    assert gpu.asked == asked * 2
    on_cpu = nnode.train(toy, overrides | {"train.device": "cpu"}, allow_code=True)
    torch.testing.assert_close(run.model.state_dict(), on_cpu.model.state_dict(), rtol=0, atol=0)


def test_the_second_build_repeats_no_warning(toy, gpu, command, monkeypatch):
    build = Curve.from_data
    monkeypatch.setattr(
        Curve, "from_data", lambda config: logging.getLogger("nnode").warning("Odd.") or build(config)
    )
    assert command("check", toy, f"model.width={WIDEST_SMALL + 1}", "--allow-code").err == "Odd.\n"


def test_many_small_networks_are_not_a_large_one(gpu):
    process = {"kind": "gbm", "spot": 1, "volatility": 0.2}
    problem = {"process": process, "payoff": "max(1 - S, 0)", "maturity": 1, "dates": 50}
    job = nnode.check({"task": "stopping", "problem": problem, "train": {"steps": 100}})
    assert (job["weights"] > MAX_WEIGHTS, gpu.asked) == (True, ["auto"])


def test_convolutions_go_to_a_gpu_if_there_is_one_for_every_process(gpu, group, monkeypatch):
    model = nn.Sequential(nn.Conv2d(1, 1, 3))
    assert devices.automatic_device(model, processes.Processes()) == "cuda"
    # The first process has the one GPU, and adds its vote.
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda votes: votes.add_(1))
    assert devices.automatic_device(model, processes.Processes(1, 2)) == "cpu"
    gpu.cuda.device_count = lambda: 2
    assert devices.automatic_device(model, processes.Processes(1, 2)) == "cuda"
    gpu.cuda.is_available = lambda: False
    assert devices.automatic_device(model, processes.Processes()) == "cpu"


@pytest.mark.parametrize(
    ("device", "gpus", "current"), [("cpu", 1, []), ("cpu", 2, []), ("auto", 1, []), ("cuda", 2, [1])]
)
def test_a_process_selects_only_a_gpu_that_exists_and_may_be_used(gpu, group, device, gpus, current):
    gpu.cuda.device_count = lambda: gpus
    with processes.process_group(device):
        assert gpu.current == current
    assert device != "cpu" or group == ["gloo"]


@pytest.mark.parametrize("device", ["cuda", "cuda:0"])
def test_two_processes_on_one_gpu_are_refused(gpu, group, device):
    with pytest.raises(ConfigError, match="no GPU of its own"), processes.process_group(device):
        pass
    assert group == []


@pytest.mark.parametrize(
    ("name", "value"),
    [("MASTER_ADDR", ""), ("MASTER_PORT", "http"), ("RANK", ""), ("RANK", "2"), ("WORLD_SIZE", "two")],
)
def test_a_wrong_environment_gets_one_message(toy, group, command, monkeypatch, name, value):
    monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name)
    done = command("train", toy, "--allow-code")
    assert (done.code, done.err.count("\n"), name in done.err) == (2, 1, True)
    assert (group, Path("runs").exists()) == ([], False)


def test_a_failed_connection_gets_one_message(group, monkeypatch):
    def fail(_):
        raise torch.distributed.DistNetworkError("address already in use\nframe #0")

    monkeypatch.setattr(torch.distributed, "init_process_group", fail)
    with (
        pytest.raises(NnodeError, match=r"already in use\. Check MASTER_ADDR"),
        processes.process_group("cpu"),
    ):
        pass


def test_a_device_without_float64_is_refused_where_that_is_needed(toy, command, monkeypatch):
    class OnMps(torch.Tensor):
        def to(self, dtype):
            if dtype == torch.float64:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
            return self

    mock = TorchWithOneGpu()
    mock.zeros = lambda size, device: torch.zeros(size).as_subclass(OnMps)
    monkeypatch.setattr("nnode.contract.task.torch", mock)
    done = command("train", toy, "train.device=mps", "--allow-code")
    assert (done.code, "'mps' has no float64" in done.err, Path("runs").exists()) == (2, True, False)
    data = torch.ones(4, 1), torch.ones(4, 1)
    with pytest.raises(ConfigError, match="no float64"):
        nnode.Trainer(device="mps", optimizer="lm").fit(nn.Linear(1, 1), data)
    assert nnode.Trainer(device="mps", steps=1, executor="torch").fit(nn.Linear(1, 1), data).steps == 1
