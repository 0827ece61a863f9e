"""What nnode relies on each private name of torch to do."""

import re

import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from nnode.compiler import internals
from tests.conftest import ROOT

aten = torch.ops.aten


def test_the_compiler_and_the_solver_use_private_names_of_torch_in_one_file_only():
    sources = [path for part in ("compiler", "ode") for path in (ROOT / "nnode" / part).rglob("*.py")]
    assert [x.name for x in sources if re.search(r"\btorch(\.\w+)*\._[A-Za-z]", x.read_text())] == [
        "internals.py"
    ]


def test_both_kinds_of_mode_see_an_op():
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args)

    class Ops(internals.DispatchMode):
        __torch_dispatch__ = Functions.__torch_function__

    x = torch.ones(1)
    internals.push_function_mode(Functions())
    torch.sin(x)
    with internals.function_modes_disabled(), Ops():
        torch.cos(x)
    internals.pop_function_mode()
    assert seen == [torch.sin, aten.cos.default]


def test_tensors_are_joined_and_split():
    tensors = [torch.randn(2, 3).T, torch.randn(())]
    flat = internals.concatenate_flat(tensors)
    assert flat.shape == (7,)
    assert all(map(torch.equal, internals.split_like(flat, tensors), tensors, strict=True))


def test_autograd_numbers_its_nodes_and_shows_what_they_keep():
    x, number = torch.ones(2, requires_grad=True), internals.next_sequence_number()
    y = x.sin()
    assert internals.sequence_number(y.grad_fn) == number < internals.next_sequence_number()
    assert internals.saved_tensors(y.grad_fn)[0] is x
    assert not internals.is_custom_function(y.grad_fn)
    assert torch.equal(internals.pull_back([y], [torch.ones(2)], [x])[0], x.cos())


def test_a_backward_pass_knows_whether_it_keeps_the_graph():
    x, kept = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: kept.append(internals.graph_is_retained()))
    for retain in (True, False):
        x.sin().backward(retain_graph=retain)
    assert kept == [True, False]


def test_gradient_hooks_are_found_and_suspended():
    x = torch.ones((), requires_grad=True)
    assert not internals.has_gradient_hooks(x)
    x.register_hook(lambda g: 5 * g)
    assert internals.has_gradient_hooks(x)
    with internals.gradient_hooks_suspended([x]):
        assert torch.autograd.grad(2 * x, x)[0] == 2
    assert torch.autograd.grad(2 * x, x)[0] == 10


def test_saved_tensor_hooks_are_suspended():
    x, packed = torch.ones((), requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(packed.append, lambda _: x):
        hooks = internals.suspend_saved_tensor_hooks()
        x.sin()
        internals.resume_saved_tensor_hooks(hooks)
        x.cos()
    assert len(packed) == 1


def test_views_and_writes_are_told():
    x = torch.zeros(3)
    view, before = x[1:], internals.version(x)
    view.add_(1)
    assert internals.version(x) > before
    assert internals.view_base(view) is x
    assert internals.storage_id(view) == internals.storage_id(x) != internals.storage_id(x.clone())
    assert internals.written_arguments(aten.add_.Tensor) == ((0, "self"),)
    assert internals.written_arguments(aten.add.Tensor) == ()


def test_transforms_are_told():
    def within(x):
        assert internals.func_transform_is_active() and internals.is_func_wrapper(x)
        with internals.func_transforms_suspended():
            assert internals.unwrapped(x).tolist() == 3
        return x

    assert torch.func.grad(within)(torch.tensor(3.0)) == 1
    assert not internals.func_transform_is_active() and not internals.forward_ad_is_active()
    with forward_ad.dual_level():
        assert internals.forward_ad_is_active()


def test_the_module_within_a_compiled_one_is_found():
    module = torch.nn.Tanh()
    assert internals.uncompiled(torch.compile(module, backend="eager")) is module
