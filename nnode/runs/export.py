"""`export`: a run's model, scalers included, as a file that runs without nnode."""

import copy
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from nnode.errors import RunError
from nnode.methods import METHODS
from nnode.nn import ODEBlock
from nnode.runs import storage
from nnode.runs.notes import silenced
from nnode.runs.run import Run, load

FIXED_STEPS = (1, 2, 4, 8, 16, 32)
"""The numbers of RK4 steps that are tried in place of an adaptive solve."""
DEVIATION = 1e-4
"""An adaptive solve becomes the fewest RK4 steps that stay this close, relative to each output's size."""
MAX_LISTED = 12
"""With more outputs than this, the summary gives only the largest deviation."""
PARITY = 1e-3
"""The largest difference between the file and the model, relative to an output's size, that is accepted."""


@dataclass(frozen=True)
class Exported:
    """The result of `nnode.export`. Differences are the largest on example rows, in the outputs' units.

    Attributes:
        path: The file.
        inputs: What each column of the input holds.
        outputs: What each column of the output holds.
        parity: The difference between the file, read back and run, and the module that was written.
        deviation: The difference between the file and the run's adaptive model. None for a fixed-step model.
        deviations: The same for each output, by name. Empty for a fixed-step model.
        steps: The number of RK4 steps that replaced an adaptive layer, or None.
    """

    path: Path
    inputs: list[str]
    outputs: list[str]
    parity: float
    deviation: float | None
    steps: int | None
    deviations: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [
            f"Wrote {self.path}",
            f"Inputs: {', '.join(self.inputs)}",
            f"Outputs: {', '.join(self.outputs)}",
            f"Parity: the file differs from the model by at most {self.parity:.2g}.",
        ]
        if self.deviation is not None:
            steps = f"{self.steps} fixed RK4 steps" if self.steps else "fixed steps"
            each = ", ".join(f"{size:.2g} in {name}" for name, size in self.deviations.items())
            sizes = each if 1 < len(self.deviations) <= MAX_LISTED else f"{self.deviation:.2g}"
            lines.append(f"The adaptive solve became {steps}, with a measured deviation of {sizes}.")
        return "\n".join(lines)


def export(run: str | Path | Run, out: str | Path, *, allow_code: bool = False) -> Exported:
    """Write a run's model, scalers included, to a file that runs without nnode.

    The file is read back and compared with the model first. An adaptive solve becomes fixed RK4 steps.

    Args:
        run: The run folder, or a `Run`.
        out: The file: `.onnx`, which needs the `onnx` extra, or `.pt2` for a `torch.export` program.
        allow_code: Allow importing the Python code that the config names. Default: False, which refuses such
            a config.
    """
    out = Path(out)
    if out.suffix not in (".onnx", ".pt2"):
        raise RunError(f"{out} must end in .onnx or .pt2.")
    if out.suffix == ".onnx" and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise RunError('ONNX export needs more packages: pip install "nnode[onnx]". A .pt2 file needs none.')
    run = load(run, allow_code=allow_code)
    with torch.no_grad():
        # `portable` is the task's model as one module in the user's units, with example rows.
        portable = run.model.eval().portable()
        original, example = copy.deepcopy(portable.module).cpu().eval(), portable.example.cpu()
        truth = (original(example) if portable.exact is None else portable.exact(portable.example)).cpu()
        module, steps = _with_fixed_steps(original, example, truth)
        names = {"inputs": json.dumps(portable.inputs), "outputs": json.dumps(portable.outputs)}
        with _silenced_exporter():
            program = _trace(module, example)
            content, call = (_as_onnx if out.suffix == ".onnx" else _as_pt2)(program, names)
        expected, found = module(example), call(example)
        # A second batch size shows that none was traced into the file.
        if (
            max(_relative_error(found, expected), _relative_error(call(example[:1]), expected[:1], expected))
            > PARITY
        ):
            raise RunError(f"The exported model does not give the run's results, so {out} was not written.")
    with storage.replacing(out) as file:
        file.write_bytes(content)
    deviation = _largest(found - truth) if steps or portable.exact else None
    sizes = [] if deviation is None else map(_largest, (found - truth).unbind(1))
    each, parity = dict(zip(portable.outputs, sizes, strict=False)), _largest(found - expected)
    return Exported(out, portable.inputs, portable.outputs, parity, deviation, steps, each)


def _largest(difference: Tensor) -> float:
    """Return the largest absolute entry."""
    return difference.abs().max().item()


def _relative_error(found: Tensor, expected: Tensor, sample: Tensor | None = None) -> float:
    """Return the largest |found − expected|, relative to each output's standard deviation in `sample`.

    `sample` is by default `expected`. A floor allows for rounding in outputs that hardly vary.
    """
    sample = expected if sample is None else sample
    size = sample.std(0) + 0.01 * sample.abs().amax(0) + 1e-4 * sample.abs().max() + 1e-30
    return _largest(((found - expected) / size).nan_to_num(float("inf")))


def _with_fixed_steps(module: nn.Module, example: Tensor, truth: Tensor) -> tuple[nn.Module, int | None]:
    """Return `module` with its ODE blocks as ResNets, and the RK4 steps that replace an adaptive solve."""
    # The holder lets `module` be replaced too, if it is itself an ODE block.
    holder = nn.Sequential(module)
    blocks = {name: block for name, block in holder.named_modules() if isinstance(block, ODEBlock)}
    adaptive = {name for name, block in blocks.items() if METHODS[block.method].adaptive}

    def deviation(steps: int) -> float:
        """Replace the blocks in `holder` by ResNets of this many steps, and return the relative error."""
        for name, block in blocks.items():
            scheme = (steps * len(block.fields), "rk4") if name in adaptive else ()
            holder.set_submodule(name, block.to_resnet(*scheme))
        return _relative_error(holder(example), truth)

    deviations = {steps: deviation(steps) for steps in (FIXED_STEPS if adaptive else [1])}
    # No number of steps comes closer than the adaptive solve's own error.
    enough = max(DEVIATION, 2 * min(deviations.values()))
    steps = min(steps for steps, found in deviations.items() if found <= enough)
    deviation(steps)
    return holder[0], steps if adaptive else None


@contextmanager
def _silenced_exporter() -> Iterator[None]:
    """Hide the exporters' warnings about torch's internals, and turn a failure into one message."""
    try:
        with (
            silenced(logging.CRITICAL),
            warnings.catch_warnings(action="ignore"),
            redirect_stderr(io.StringIO()),
        ):
            yield
    except Exception as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0][:200]
        raise RunError(f"This model cannot be exported: {cause} Use nnode.load to run it.") from error


def _trace(module: nn.Module, example: Tensor) -> ExportedProgram:
    """Return `module` as a `torch.export` program that takes any batch size."""
    program = torch.export.export(module, (example,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    for node in program.graph.nodes:
        # A stack trace would carry this machine's paths into the file.
        node.meta.pop("stack_trace", None)
    return program


def _as_pt2(program: ExportedProgram, names: dict[str, str]) -> tuple[bytes, Callable]:
    """Return the file's content, and a function that runs it. `names` is stored as its metadata."""
    # The example inputs would be stored as a pickle.
    program.example_inputs = None
    torch.export.save(program, file := io.BytesIO(), extra_files=names)
    return file.getvalue(), torch.export.load(io.BytesIO(file.getvalue())).module()


def _as_onnx(program: ExportedProgram, names: dict[str, str]) -> tuple[bytes, Callable]:
    """Return the file's content, and a function that runs it. `names` is stored as its metadata."""
    import onnxruntime

    converted: Any = torch.onnx.export(program, input_names=["input"], output_names=["output"], verbose=False)
    converted.model.metadata_props.update(names)
    content = converted.model_proto.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return content, lambda x: torch.from_numpy(session.run(None, {"input": x.numpy()})[0])
