"""No made-up value reaches code that could take it for an address."""

import cProfile
import ctypes
import shutil
import subprocess
import sys

import pydantic_core
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import inspector
from tests.support.models import Lambda

pytestmark = pytest.mark.filterwarnings("ignore:There may be more findings", "ignore:.*jit.*")

B, D = 32, 64
ROWS = torch.arange(B).flip(0).float()
given = []  # the values that reached code which trusts them


def trusting(gradient, rows):
    given.append(rows.tolist())
    return gradient.clone()


custom = torch.library.custom_op(
    "inspector_tests::custom", trusting, mutates_args=(), schema="(Tensor a, Tensor b) -> Tensor"
)
LIBRARY = torch.library.Library("inspector_tests", "FRAGMENT")
LIBRARY.define("composite(Tensor a, Tensor b) -> Tensor")
LIBRARY.impl("composite", trusting, "CompositeImplicitAutograd")


def through_a_pointer(gradient, rows):
    copy = rows.clone()
    ctypes.memmove(values := (ctypes.c_float * B)(), copy.data_ptr(), 4 * B)
    given.append(values[:])
    return gradient


def through_numpy(gradient, rows):
    given.append(rows.clone().numpy().tolist())
    return gradient


def through_an_extension(gradient, rows):
    pydantic_core.to_json(0)  # any native function might have been given the tensor
    return gradient


def scripted(gradient: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return gradient * 2


def audit_of(backward, spare=False):
    """A Function saves floats that are indices, and perhaps a tensor that it does not need."""

    class Rows(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, rows):
            ctx.save_for_backward(rows, *[x][:spare])
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, ctx.saved_tensors[0]), None

    given.clear()
    model = Lambda(lambda m, x: Rows.apply(m.a(x), ROWS.clone()).sum(), a=nn.Linear(D, D))
    return inspector.audit(model, torch.randn(B, D))


@pytest.mark.parametrize(
    ("backward", "named"),
    [
        (custom, "inspector_tests.custom"),
        (lambda g, rows: custom(g, (rows + 1).double().sub_(1)), "inspector_tests.custom"),
        (lambda g, rows: custom(g, torch.empty(B).copy_(rows)[:]), "inspector_tests.custom"),
        (torch.ops.inspector_tests.composite, "inspector_tests.composite"),
        (through_a_pointer, "data_ptr()"),
        (through_numpy, "numpy()"),
    ],
)
def test_foreign_code_gets_only_the_real_values(backward, named):
    findings = audit_of(backward, spare=True)
    assert given and all(values == ROWS.tolist() for values in given)
    assert named in findings.attrs["unchecked"][0]
    assert findings.iloc[:, :2].values.tolist() == [["unused", 4 * B * D]]


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: through_an_extension, "pydantic_core"),
        (lambda: torch.jit.script(scripted), "scripted or native code"),
        pytest.param(
            lambda: torch.compile(scripted, backend="eager"), "compiled", marks=pytest.mark.slow
        ),
    ],
)
def test_a_backward_that_cannot_be_watched_is_not_tried(make, named):
    findings = audit_of(make(), spare=True)
    assert findings.empty
    assert named in findings.attrs["unchecked"][0]


class Spy(TorchDispatchMode):
    """Notes one operand of each call of a kernel."""

    def __init__(self, name, position):
        super().__init__()
        self.name, self.position, self.seen = name, position, []

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.__name__.startswith(self.name):
            self.seen.append(args[self.position].clone())
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "backward",
    [
        lambda g, rows: torch.ops.aten._unsafe_index(g, [rows.long()]),
        lambda g, rows: g.index_select(0, rows.long()),
        lambda g, rows: g + torch.zeros(int(rows[0])).sum(),
    ],
)
def test_a_float_that_becomes_an_index_or_a_size_counts_as_used(backward):
    def noting(gradient, rows):
        given.append(rows.clone())  # reading it here would be a use
        return backward(gradient, rows)

    findings = audit_of(noting)
    assert given and all(torch.equal(values, ROWS) for values in given)
    assert (findings.empty, findings.attrs["unchecked"]) == (True, [])


def test_a_branch_on_a_saved_value_leaves_the_others_in_doubt():
    findings = audit_of(lambda g, rows: -g if rows.sum() < 0 else g, spare=True)
    assert findings.empty
    assert "cannot safely be changed" in findings.attrs["unchecked"][0]


@pytest.mark.parametrize(
    ("call", "kernel", "position"),
    [
        (
            lambda h, u: F.grid_sample(h, u.view(B, 1, 1, 2), align_corners=False),
            "grid_sampler_2d.",
            1,
        ),
        (
            lambda h, u: F.fractional_max_pool2d(h, 2, 4, _random_samples=u),
            "fractional_max_pool2d.",
            3,
        ),
        (lambda h, u: h * torch.bernoulli(u[..., :1, None].expand_as(h)), "bernoulli.", 0),
    ],
)
def test_floats_that_torchs_own_kernels_take_as_positions_stay_in_range(call, kernel, position):
    def forward(m, x):
        h, u = m.a(x).view(B, 1, 8, 8), torch.rand(B, 1, 2)
        return (call(h, u).sin() + call(h, u).cos()).sum()  # twice, to be probed as duplicates

    with Spy(kernel, position) as spy:
        inspector.audit(Lambda(forward, a=nn.Linear(D, D)), torch.randn(B, D))
    assert len(spy.seen) > 2 and all(((t >= 0) & (t < 1)).all() for t in spy.seen)


def test_a_kernel_that_is_not_known_is_named():
    def forward(m, x):
        return torch.special.legendre_polynomial_p(x, x.abs()) @ m.a.weight

    model = Lambda(lambda m, x: (forward(m, x) + forward(m, x)).sum(), a=nn.Linear(D, D))
    findings = inspector.audit(model, torch.randn(B, D))
    assert "aten.special_legendre_polynomial_p" in findings.attrs["unchecked"][0]


def test_a_python_profiler_keeps_running():
    with cProfile.Profile() as profiler:
        audit_of(lambda g, rows: g)
        scripted(1, 1)
    assert any(entry.code is scripted.__code__ for entry in profiler.getstats())


def command_on(tmp_path, source):
    (tmp_path / "model.py").write_text(source)
    arguments = [sys.executable, "-m", "inspector", "audit", f"{tmp_path}/model.py:build"]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return " ".join(done.stdout.split())


ROI_ALIGN = """
import torch
from torchvision.ops import roi_align
class Net(torch.nn.Conv2d):
    def forward(self, x, rois):
        return roi_align(super().forward(x), rois + 0, 7, sampling_ratio=2).sum()
def build():
    rois = torch.tensor([[0.0, 1, 1, 10, 10], [1.0, 2, 2, 20, 20]]).repeat(16, 1)
    return Net(3, 64, 1), (torch.randn(2, 3, 24, 24), rois)
"""


@pytest.mark.slow
def test_roi_align(tmp_path):
    assert "NOT CHECKED: roi_align" in command_on(tmp_path, ROI_ALIGN)


EXTENSION = """
import functools, torch, torch.utils.cpp_extension
SOURCE = '''
using namespace torch::autograd;
void scatter_rows(at::Tensor rows, at::Tensor out) {
  for (int i = 0; i < rows.numel(); i++) {
    float row = rows.data_ptr<float>()[i];
    if (row != i) abort();
    out.data_ptr<float>()[i] = row;
  }
}
at::Tensor made(at::Tensor rows) {
  auto out = at::empty_like(rows);
  scatter_rows(rows, out);
  return out;
}
struct Rows : Function<Rows> {
  static at::Tensor forward(AutogradContext* ctx, at::Tensor x, at::Tensor rows) {
    ctx->save_for_backward({rows});
    return x * 2;
  }
  static variable_list backward(AutogradContext* ctx, variable_list gradients) {
    scatter_rows(ctx->get_saved_variables()[0], gradients[0].clone());
    return {gradients[0] * 2, at::Tensor()};
  }
};
at::Tensor call(at::Tensor x, at::Tensor rows) { return Rows::apply(x, rows); }
TORCH_LIBRARY(mine, m) { m.def("rows", call); }
'''
def function(use):
    class Rows(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, rows):
            ctx.save_for_backward(rows)
            return x * 2
        @staticmethod
        def backward(ctx, gradient):
            use(*ctx.saved_tensors)
            return gradient * 2, None
    return Rows.apply
def build():
    folder = __file__.removesuffix("model.py")
    native = torch.utils.cpp_extension.load_inline(
        "mine", SOURCE, functions=["scatter_rows", "made"], build_directory=folder
    )
    plain = function(lambda rows: native.scatter_rows(rows, rows.clone()))
    partial = function(functools.partial(native.made))
    class Net(torch.nn.Linear):
        def forward(self, x):
            h = torch.ops.mine.rows(super().forward(x), torch.arange(64.0))
            h = plain(h, torch.arange(65.0))
            return partial(h, torch.arange(66.0)).sum()
    return Net(64, 64), torch.randn(64)
"""


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("c++") and shutil.which("ninja")), reason="needs c++, ninja")
def test_an_extension_in_cpp(tmp_path):
    output = command_on(tmp_path, EXTENSION)
    for words in ("is an extension's", "calls mine.scatter_rows", "scripted or native code"):
        assert words in output
