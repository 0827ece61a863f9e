"""Compares a new translation with torch, on the call that it was traced from.

Every tensor that the call made is compared, not just the results, since a layer of zeros hides all that comes
before it. For the derivatives, each of those tensors gets a random cotangent of its own.
"""

from array import array
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from nnode.compiler import internals
from nnode.compiler.backend.batch import Batch
from nnode.compiler.backend.lowering import lower
from nnode.compiler.errors import Unsupported
from nnode.compiler.tracing.aten import Trace
from nnode.compiler.transfer import HOST, on_host
from nnode.compiler.translation.function import Rows, Translation


@lru_cache(256)
def _as_tensor(doubles: bytes, dtype: torch.dtype) -> Tensor:
    """The key is bytes, since as numbers 0 would equal -0."""
    with torch.inference_mode(False):
        return torch.tensor(array("d", doubles), dtype=dtype, device=HOST)


def flat_constants(captured: Sequence[Tensor], numbers: Sequence[float], dtype: torch.dtype) -> Tensor:
    """The vector that a program reads its constants from.

    `captured` is on the host, and `numbers` includes the program's literals.
    """
    tail = _as_tensor(array("d", numbers).tobytes(), dtype)
    if all(x.dtype == dtype for x in captured):
        with torch.no_grad():
            return internals.concatenate_flat([*captured, tail]) if captured else tail.clone()
    largest_whole = 2 / torch.finfo(dtype).eps
    if any(
        x.dtype in (torch.int64, torch.int32) and x.numel() and x.abs().max() > largest_whole
        for x in captured
    ):
        raise Unsupported(f"it uses integers that are too large for {dtype}")
    return torch.cat([*(x.reshape(-1).to(dtype) for x in captured), tail])


def _close(found: Tensor, expected: Tensor, precision: float, scale: float = 0.0) -> bool:
    """Where torch's value is not finite, the program's must not be either."""
    finite = expected.isfinite()
    scale = max(scale, float(expected.where(finite, 0).abs().max()) if expected.numel() else 0.0)
    return bool(torch.where(finite, (found - expected).abs() <= precision * scale, ~found.isfinite()).all())


def verify(translation: Translation, trace: Trace, rows: Rows) -> None:
    """Raise `Unsupported` unless the graph gives torch's values and derivatives.

    Args:
        translation: The graph of the branch that `trace` took, and of no other.
        trace: The call, whose tensors and autograd graph are the reference.
        rows: As given to `translate`.
    """
    builder, translator, values = translation.builder, translation.translators[0], []
    captured, numbers = trace.captured, trace.numbers
    for window, tensor in trace.values:
        try:
            ids, positions = builder.ids_by_row(translator.read(window).codes)
        except Unsupported:  # no result depends on it
            continue
        values.append((ids, torch.from_numpy(positions), tensor, window.has_gradient))
    outputs = np.concatenate([ids for ids, *_ in values])
    executable = lower(builder.graph, translation.inputs, [outputs], rows.count, rows.dtype, tangent=True)
    arguments = trace.call.arguments
    with torch.no_grad():
        constants = flat_constants(on_host(captured), [*numbers, *executable.literals], rows.dtype)
        batch = Batch(executable, constants)
        inputs = [
            (x.reshape(1, -1).expand(rows.count, -1) if shared else x).to(rows.dtype).contiguous()
            for x, shared in zip(on_host(arguments), rows.shared, strict=True)
        ]
        widths = [len(ids) for ids, *_ in values]
        coarsest = max(
            torch.finfo(x.dtype).eps for x in (batch.flat, *(v[2] for v in values)) if x.is_floating_point()
        )
        precision, cancellation = coarsest**0.4, coarsest**0.6 * 16
        # A difference of large numbers is only as accurate as they are.
        expected = [tensor.to(HOST, rows.dtype).reshape(-1)[positions] for _, positions, tensor, _ in values]
        largest = max(float(x.nan_to_num(0, 0, 0).abs().max()) for x in (*expected, *inputs, batch.flat))
        for found, wanted in zip(batch.forward(*inputs).split(widths, 1), expected, strict=True):
            if not _close(found, wanted, precision, cancellation * largest):
                raise Unsupported("its compiled form does not give the values that torch does")
    if any(has_gradient for *_, has_gradient in values):
        _verify_derivatives(batch, values, trace, rows, captured, precision)


def _verify_derivatives(
    batch: Batch, values: list[tuple], trace: Trace, rows: Rows, captured: Sequence[Tensor], precision: float
) -> None:
    generator, arguments = torch.Generator().manual_seed(0), trace.call.arguments
    sources = [x for x in (*arguments, *captured) if x.requires_grad]
    if not sources:  # the function has only a graph of its own, for a derivative that it takes itself
        return
    for count in (len(values), len(trace.call.results)):
        seeds = [
            torch.randn(tensor.shape, generator=generator, dtype=torch.float64) * (has_gradient and n < count)
            for n, (_, _, tensor, has_gradient) in enumerate(values)
        ]
        seeded = [(v[2], seed.to(v[2])) for v, seed in zip(values[:count], seeds, strict=False) if v[3]]
        try:
            with internals.gradient_hooks_suspended(sources):
                outputs, cotangents = [x for x, _ in seeded], [seed for _, seed in seeded]
                expected = internals.pull_back(outputs, cotangents, sources) if seeded else ()
            break
        except RuntimeError as error:
            # The call freed or overwrote what the gradient of one of its side results needs.
            if count < len(values):
                raise Unsupported(f"torch cannot differentiate it ({error})") from None
    # What is alike in all rows gets its cotangent in the first row alone.
    parts = [seed.reshape(-1)[v[1]] for v, seed in zip(values, seeds, strict=True)]
    cotangent = torch.cat([torch.nn.functional.pad(x, (0, 0, 0, rows.count - len(x))) for x in parts], 1).to(
        rows.dtype
    )
    by_input = [batch.flat.new_empty(rows.count, size) for size in batch.executable.input_sizes]
    batch.backward(cotangent, by_input)
    gradients = [
        (g.sum(0) if shared else g).view(x.shape)
        for g, x, shared in zip(by_input, arguments, rows.shared, strict=True)
    ]
    gradients += internals.split_like(batch.flat_gradient, list(captured)) if captured else []
    found = [g.to(x) for g, x in zip(gradients, (*arguments, *captured), strict=True) if x.requires_grad]
    with internals.gradient_hooks_suspended(sources):
        # One captured tensor may have been computed from another, and torch's gradient includes that path.
        totals = internals.pull_back(sources, found, sources)
    pairs = [
        (a.cpu(), torch.zeros_like(a).cpu() if b is None else b.cpu())
        for a, b in zip(totals, expected, strict=False)
        if a is not None
    ]
    floor = precision * max(
        (float(b.nan_to_num(0, 0, 0).abs().max()) for _, b in pairs if b.numel()), default=0.0
    )
    # Torch gives NaN for a zero cotangent times an infinite derivative, where the program gives zero.
    agree = all(_close(a.where(b.isfinite(), b), b, precision, floor) for a, b in pairs)

    # Forward mode is right if ⟨cotangent, J·v⟩ = ⟨Jᵀ·cotangent, v⟩.
    change = torch.randn(by_input[0].shape, generator=generator, dtype=rows.dtype)
    forward, backward = cotangent * batch.tangent(change), by_input[0] * change
    gap = (forward.sum() - backward.sum()).abs() > precision * (forward.norm() + backward.norm())
    if not agree or (gap and arguments[0].requires_grad):
        raise Unsupported("its compiled form does not give the derivatives that torch does")
