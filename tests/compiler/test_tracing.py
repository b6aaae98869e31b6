"""Each supported operation matches eager PyTorch, and any other is refused with its line."""

import inspect
import subprocess
import sys

import pytest
import torch
from compiled_step import assert_matches_eager, compile_step, run_compiled_step
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from user_modules import MODULES, OBJECTIVES

from adaptnet.compiler.cpu.workspace import CpuWorkspace
from adaptnet.compiler.executable import Executable
from adaptnet.compiler.graph import BATCH, LoweringError
from adaptnet.compiler.schedule import build_schedule
from adaptnet.compiler.tracing import builder
from adaptnet.compiler.tracing.tracer import trace_function

ACTIVATION_ARGUMENTS = {
    "Threshold": (0.1, -0.5),
    "Softmax": (1,),
    "Softmin": (1,),
    "LogSoftmax": (1,),
}
# `RReLU` is random in training, and `MultiheadAttention` is in `MODULES`.
ACTIVATION_NAMES = sorted(
    {*nn.modules.activation.__all__} - {"RReLU", "MultiheadAttention", "Softmax2d"}
)


def assign_through_views(z):
    z = z.clone()
    z[:, 1::2] *= 2
    z.T[0].copy_(z[:, 3].tanh())
    z[z > 1] = 0.5
    z.view(-1)[3:11].neg_()
    return z


def create_indices(z):
    return (z.detach().abs() * 100).long() % 6


def differentiate_softsign(z):
    return torch.autograd.grad(functional.softsign(z).sum(), z, create_graph=True)[0]


def apply_scalar_chain(z):
    scale = z.mean()
    for _ in range(1000):
        scale = scale * 0.999 + 0.001
    return z * scale


FUNCTIONS = {
    "powers": lambda z: z.abs() ** 1.5 + (1 + z * z) ** -2 + 2**z + (z / 7) ** 19 + z.abs() ** z,
    "hyperbolic": lambda z: (
        z.cosh().log() + z.asinh() + z.sinh() + (z / 9).atanh() + z.tan().tanh()
    ),
    "rounding": lambda z: z * (z.floor() + z.ceil() + z.round() + z.trunc() + z.long()),
    "remainders": lambda z: z % 0.3 + z.fmod(0.7) + z * ((5 * z).long() % 3 + (5 * z).long() // 2),
    "logaddexp": lambda z: torch.logaddexp(z, torch.zeros_like(z)),
    "float32": lambda z: z * (z.float() > 0.3).float().double(),
    "in place": assign_through_views,
    "batch reshaped": lambda z: z.T.reshape(z.shape) + z.reshape(-1).roll(5).view_as(z),
    "batch indexed": lambda z: z[torch.arange(len(z)), z.argmax(1)][:, None] * z[[0, -1]].sum(0),
    "sorted": lambda z: z.sort(1).values + z.sort(0, descending=True).values + z.cumsum(0),
    "extremes": lambda z: z.max(1, keepdim=True).values + z.amin(0) + z.min() + z.prod(1)[:, None],
    "pairwise": lambda z: (z @ z.T).tril().softmax(1) @ z + (z.T @ z).trace(),
    "windows": lambda z: z.unfold(1, 3, 1).square().sum((1, 2))[:, None] + z,
    "padded": lambda z: functional.pad(z, (2, -1), value=0.5).flip(1).repeat(1, 2)[:, 3:9],
    "maximum of a multiply-add": lambda z: ((z * 0.3 + 1).amax(1) + (z * 0.3).sum(1))[:, None],
    "erfc tail": lambda z: (z.abs() + 6).erfc().log(),
    "inexact divisor": lambda z: z * ((5 * z).round() % 0.1),
    "sorted NaN": lambda z: z * (z.detach().log().argsort(1) + z.detach().log().nan_to_num(1, 2)),
    "order statistics": lambda z: z.median(0).values + z.kthvalue(2, 0).values * z.median(),
    "inverse trigonometric": lambda z: (
        z.atan() + z.atan2(z.flip(1)) + (z / 9).asin() * (z / 9).acos() + (z * z + 2).acosh()
    ),
    "two arguments": lambda z: z.hypot(z.flip(1)) + z.fmax(z.flip(0)) + z.copysign(z.flip(1)),
    "logcumsumexp": lambda z: z.logcumsumexp(0),
    "diagonal": lambda z: z @ z[0, 1:].diag(1),
    "constant mask": lambda z: z[:, torch.arange(6) % 2 == 0].index_fill(1, torch.tensor([-1]), 2),
    "scatter_reduce": lambda z: z.scatter_reduce(1, create_indices(z), z * z, "mean"),
    "bucketize": lambda z: z * torch.bucketize(z.relu().detach(), torch.arange(3.0).double()),
    "embedding bag": lambda z: functional.embedding_bag(create_indices(z), z[:6]),
    "out argument": parametrizations.spectral_norm(nn.Linear(6, 6)),
    "zero gradient tensor": differentiate_softsign,
    "scalar chain": apply_scalar_chain,
}


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.function, self.last = nn.Linear(6, 6), function, nn.LazyLinear(2)

    def forward(self, x):
        return self.last(self.function(self.first(x)))


def create_batch(seed, row_count=37):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(row_count, 8, generator=generator, dtype=torch.float64).split([6, 2], 1)


def create_module(function):
    torch.manual_seed(0)
    module = Wrapped(function).double()
    module(create_batch(0)[0])
    return module


def compute_squared_error(network, x, y):
    return (network(x) - y).square().mean()


def assert_compiles(module, objective=compute_squared_error):
    return assert_matches_eager(module, objective, create_batch(0), create_batch(1))


@pytest.mark.parametrize("name", ACTIVATION_NAMES)
def test_activation_matches_eager(name):
    assert_compiles(create_module(getattr(nn, name)(*ACTIVATION_ARGUMENTS.get(name, ()))))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_matches_eager(name):
    assert_compiles(create_module(FUNCTIONS[name]))


@pytest.mark.parametrize("name", sorted(MODULES.keys() - {"DropoutResNet"}))
def test_module_matches_eager(name):
    torch.manual_seed(0)
    assert_compiles(MODULES[name](6, 2).double())


@pytest.mark.parametrize("name", OBJECTIVES)
def test_objective_matches_eager(name):
    assert_compiles(create_module(torch.tanh), OBJECTIVES[name])


def test_only_independent_rows_are_chunked():
    assert assert_compiles(create_module(nn.LayerNorm(6))).is_chunkable
    assert not assert_compiles(create_module(nn.BatchNorm1d(6))).is_chunkable


# Each maps a (1, 6) batch `x` and a (3, 3) input `w` to named outputs.
GRAPHS = {
    "state read by a later output": lambda x, w: {"w": w + 1, "old": w.T * w.sum()},
    "gather in an epilogue": lambda x, w: {"y": w @ w + w[0].gather(0, w[1].argmax())},
    "strided epilogue input": lambda x, w: {"y": (x.view(2, 3) @ w + x.view(2, 3)) @ w},
}


@pytest.mark.parametrize("name", GRAPHS)
def test_graph_matches_eager(name):
    inputs = {"x": torch.arange(6.0)[None], "w": torch.arange(9.0).view(3, 3)}
    graph = trace_function(lambda: GRAPHS[name](**inputs), inputs, torch.float32, batched=["x"])
    executable = Executable(
        CpuWorkspace("float32"), build_schedule(graph, {"x": 0}), {BATCH: 1}, 32
    )
    torch.testing.assert_close(executable(inputs), GRAPHS[name](**inputs))


def test_integer_overflow_is_reported():
    module = create_module(lambda z: z * ((create_indices(z) + 1000).prod(1, keepdim=True) > 0))
    with pytest.raises(LoweringError, match="64-bit integer"):
        assert_compiles(module)


UNSUPPORTED = {
    "value into Python": lambda z: z * z.tolist()[0][0],
    "over 4,096 elements": lambda z: z * z.repeat(20, 1).flatten().cumsum(0).mean(),
    "reads a tensor's value": lambda z: z if z.max() > 1 else -z,
    "aten.lgamma": lambda z: z.abs().lgamma(),
    "random numbers": lambda z: z * torch.rand_like(z),
    "boolean mask": lambda z: z * z[z > 0].mean(),
    "torch.float16": lambda z: z.half().double(),
    "more than 32 bits": lambda z: z * (z.long() * 2**40 % 7),
}


@pytest.mark.parametrize("reason", UNSUPPORTED)
def test_unsupported_operation_is_named_with_its_line(reason):
    line = inspect.getsourcelines(UNSUPPORTED[reason])[1]
    with pytest.raises(LoweringError, match=f"{reason}.* at test_tracing.py, line {line}$"):
        compile_step(create_module(UNSUPPORTED[reason]), compute_squared_error, create_batch(0))


def test_graph_size_is_bounded(monkeypatch):
    monkeypatch.setattr(builder, "MAX_NODE_COUNT", 100)
    module = create_module(nn.Sequential(*[nn.Tanh()] * 100))
    with pytest.raises(LoweringError, match="over 100 operations"):
        compile_step(module, compute_squared_error, create_batch(0))


@pytest.mark.parametrize("value", [-1, 5, 1e30, float("nan")])
def test_index_out_of_range_is_reported_and_not_accessed(value):
    class Embedded(nn.Embedding):
        def forward(self, x):
            return super().forward(x[:, 0].long())

    module, (x, y) = Embedded(5, 2).double(), create_batch(0)
    schedule = compile_step(module, compute_squared_error, (x.zero_(), y))
    x[7, 0] = value
    with pytest.raises(LoweringError, match="out of range"):
        run_compiled_step(schedule, module, (x, y))


TRAINING_SCRIPT = """
import sys, adaptnet, user_modules
from adaptnet.models.activations import ACTIVATIONS
sweep = {"model.activation": list(ACTIVATIONS), "data": ["curve", "moons"]}
settings = {"trainer.epochs": 1, "model.bins": 3, "optimizer.clip_norm": 1, "optimizer.ema": 0.5}
adaptnet.train(overrides=settings, sweep=sweep, folder=sys.argv[1] + "/a", verbose=False)
settings = {"trainer.epochs": 1, "optimizer._target_": "torch.optim.RAdam", "data": "moons"}
settings |= {"model": user_modules.DropoutResNet, "trainer.backend": "native"}
adaptnet.train(overrides=settings, folder=sys.argv[1] + "/b", verbose=False)
print({"torch._dynamo", "sympy"} & sys.modules.keys())
"""


def test_compiling_imports_neither_dynamo_nor_sympy(tmp_path, request):
    command, directory = [sys.executable, "-c", TRAINING_SCRIPT, tmp_path], request.path.parents[1]
    assert subprocess.check_output(command, text=True, cwd=directory).strip() == "set()"
