"""The compilable updates of `torch.optim`'s optimizers, against those optimizers."""

import functools
import math
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from adaptnet.compiler.expression import hoist_invariants
from adaptnet.compiler.tracing.elementwise import lower_function
from adaptnet.config import OptimizerConfig
from adaptnet.optim.custom_optimizer import CustomOptimizer, PackedOptimizer, unpack_state
from adaptnet.optim.torch_optimizers import resolve_torch_optimizer

SIZE, STEP_COUNT = 12, 30
NAMES = ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adamax", "NAdam", "RAdam")
CASES = [
    *((name, {}) for name in NAMES),
    *((name, {"lr": 0.05, "weight_decay": 0.1, "maximize": True}) for name in NAMES),
    *((name, {"eps": 0.01, "foreach": True}) for name in NAMES[1:]),
    ("SGD", {"momentum": 0.9}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "fused": True}),
    ("SGD", {"dampening": 0.3}),
    ("Adam", {"betas": [0.0, 0.0]}),
    ("Adam", {"betas": [0.8, 0.6], "amsgrad": True, "fused": True}),
    ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("AdamW", {"betas": [0.8, 0.6], "amsgrad": True, "maximize": True, "capturable": False}),
    ("RMSprop", {"alpha": 0.9, "centered": True}),
    ("RMSprop", {"momentum": 0.8}),
    ("RMSprop", {"momentum": 0.8, "centered": True, "weight_decay": 0.1}),
    ("Adagrad", {"lr": 1, "lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    ("Adamax", {"betas": [0, 0.6]}),
    ("NAdam", {"betas": [0.8, 0.6], "momentum_decay": 0.5}),
    ("NAdam", {"betas": [0.01, 0.9], "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("RAdam", {"betas": [0.8, 0.9], "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("RAdam", {"betas": [0.8, 0.5]}),  # ρ = 3, so no step is rectified.
    ("RAdam", {"betas": [0, 0]}),
]
parametrize_cases = pytest.mark.parametrize(("name", "arguments"), CASES, ids=str)

SAMPLES = torch.randn(STEP_COUNT + 1, SIZE, generator=torch.Generator().manual_seed(0)).double()
INITIAL_WEIGHT, GRADS = SAMPLES[0], SAMPLES[1:]


def create_config(name, arguments):
    target = name if "." in name else f"torch.optim.{name}"
    return OptimizerConfig(name="own", _target_=target, arguments=arguments, schedule="cosine")


def get_lr_factor(step_index):
    return 1 + 0.5 * math.sin(step_index)


def assert_matches(name, actual, expected):
    tolerance = 1e-7 if name == "NAdam" else 1e-10  # torch's `mu_product` is float32.
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@functools.cache
def lower_update(optimizer):
    """Return the graphs for each step and for each weight, as the native backend splits them."""
    moment_count = len(optimizer.moment_names)
    graph = lower_function(optimizer.update, 4 + moment_count + len(optimizer.hyperparameters))
    return hoist_invariants(graph, [*graph.inputs[2:4], *graph.inputs[4 + moment_count :]])


def run_lowered(optimizer, weight, moments, step_indices):
    """Return the new (weight, moments). Hoisted values are float64, the rest in `weight.dtype`."""
    step_graph, weight_graph = lower_update(optimizer)
    for index in step_indices:
        scalars = [optimizer.lr * get_lr_factor(index), index + 1, *optimizer.hyperparameters]
        hoisted = step_graph(*torch.tensor(scalars, dtype=torch.float64))
        inputs = [weight, GRADS[index % STEP_COUNT], *moments, *hoisted]
        weight, *rows = weight_graph(*(value.to(weight.dtype) for value in inputs))
        moments = torch.stack(rows) if rows else moments
    return weight, moments


def run_from_start(optimizer, step_count, dtype=torch.float64):
    moments = optimizer.create_moments(SIZE, dtype)
    return run_lowered(optimizer, INITIAL_WEIGHT.to(dtype), moments, range(step_count))


def run_packed(config, weight, state, step_indices):
    """Return the new (weight, state) of the real optimizer."""
    weights, grads = weight[None].clone(), torch.zeros_like(weight[None])
    packed = PackedOptimizer(config, None, weights, grads, [state])
    for index in step_indices:
        grads[0] = GRADS[index]
        packed.step(get_lr_factor(index), None, None)
    return weights[0], packed.export_states()[0]


@parametrize_cases
def test_weights_and_state_match_torch(name, arguments):
    optimizer = resolve_torch_optimizer(config := create_config(name, arguments))
    expected, expected_state = run_packed(config, INITIAL_WEIGHT, None, range(STEP_COUNT))

    weight, moments = run_from_start(optimizer, STEP_COUNT)
    float32_weight, _ = run_from_start(optimizer, STEP_COUNT, torch.float32)

    assert_matches(name, weight, expected)
    torch.testing.assert_close(float32_weight, expected.float(), rtol=1e-5, atol=1e-5)
    entry = optimizer.export_state(moments, STEP_COUNT)["state"][0]
    if name == "NAdam":
        entry["mu_product"] = entry["mu_product"].float()
    assert_matches(name, entry, expected_state["state"][0])


@parametrize_cases
def test_each_weight_takes_at_most_one_division_and_square_root(name, arguments):
    _, graph = lower_update(resolve_torch_optimizer(create_config(name, arguments)))

    counts = Counter(operation.primitive for operation in graph.operations)

    assert max(counts["div"], counts["sqrt"]) <= 1
    assert counts.keys().isdisjoint({"exp", "expm1", "log", "log1p"})


@pytest.mark.parametrize("step_count", [0, 3])
@parametrize_cases
def test_state_resumes_in_either_implementation(name, arguments, step_count):
    optimizer = resolve_torch_optimizer(config := create_config(name, arguments))
    remaining = range(step_count, 10)
    expected, _ = run_packed(config, INITIAL_WEIGHT, None, range(10))

    weight, moments = run_from_start(optimizer, step_count)
    state = optimizer.export_state(moments, step_count)
    assert torch.equal(optimizer.load_moments(state, SIZE, torch.float64), moments)
    assert_matches(name, run_packed(config, weight, state, remaining)[0], expected)

    weight, packed_state = run_packed(config, INITIAL_WEIGHT, None, range(step_count))
    assert packed_state["state"][0].keys() == state["state"][0].keys()
    moments = optimizer.load_moments(packed_state, SIZE, torch.float64)
    assert_matches(name, run_lowered(optimizer, weight, moments, remaining)[0], expected)


@pytest.mark.parametrize("name", NAMES)
def test_unpacked_state_resumes_on_separate_parameters(name):
    config = create_config(name, {"momentum": 0.9} if name == "SGD" else {})
    optimizer = resolve_torch_optimizer(config)
    network = SimpleNamespace(
        trainable_size=SIZE, get_named_views=lambda vector: {"a": vector[:6], "b": vector[6:]}
    )
    weight, moments = run_from_start(optimizer, 7)
    parameters = [torch.nn.Parameter(part.clone()) for part in weight.chunk(2)]
    eager = CustomOptimizer(config, parameters)

    eager.load_state(unpack_state(config, optimizer.export_state(moments, 7), network, ["a", "b"]))
    for parameter, grad in zip(parameters, GRADS[7].chunk(2), strict=True):
        parameter.grad = grad.clone()
    eager.step(get_lr_factor(7), None, None)

    assert_matches(name, torch.cat(parameters).detach(), run_from_start(optimizer, 8)[0])


def test_nadam_flushes_mu_product_to_zero():
    optimizer = resolve_torch_optimizer(create_config("NAdam", {"momentum_decay": 1}))

    _, moments = run_from_start(optimizer, 700, torch.float32)

    assert optimizer.export_state(moments, 700)["state"][0]["mu_product"] == 0


@pytest.mark.parametrize("name", NAMES)
def test_only_structural_options_select_the_update(name):
    def get_update(target, **arguments):
        return resolve_torch_optimizer(create_config(target, arguments)).update

    assert get_update(name, weight_decay=0) is get_update(name, lr=0.3, weight_decay=0.2)
    assert get_update(name) is get_update(f"torch.optim.{name.lower()}.{name}")
    assert get_update(name) is not get_update(name, maximize=True)


@pytest.mark.parametrize("target", ["torch.optim.Adadelta", "torch.optim.LBFGS", "custom.Adam"])
def test_other_target_gives_reason(target):
    reason = resolve_torch_optimizer(create_config(target, {}))

    assert reason == f"it does not compile the optimizer {target}"


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *(("Adam", {"lr": lr}) for lr in (-1, math.nan, math.inf, "0.1", True, None)),
        *(("Adam", {"betas": x}) for x in (0.9, [0.9], [0.9, 1.0], [0, 0.9], [0.9, "a"])),
        ("Adam", {"lr": torch.tensor(0.1)}),
        ("Adam", {"lr": {"_target_": "torch.tensor", "data": 0.1}}),
        ("Adam", {"eps": 0.0}),
        ("Adam", {"amsgrad": "yes"}),
        ("Adam", {"momentum": 0.9}),
        ("Adam", {"params": []}),
        ("Adam", {"differentiable": True}),
        ("Adam", {"capturable": True}),
        ("Adam", {"fused": True, "foreach": True}),
        ("AdamW", {"decoupled_weight_decay": False}),
        ("RMSprop", {"fused": True}),
        ("RMSprop", {"alpha": 1.5}),
        ("SGD", {"dampening": -0.1}),
        ("SGD", {"nesterov": True}),
        ("SGD", {"nesterov": True, "momentum": 0.9, "dampening": 0.1}),
    ],
    ids=str,
)
def test_unsupported_argument_gives_reason(name, arguments):
    key, value = next(iter(arguments.items()))

    reason = resolve_torch_optimizer(create_config(name, arguments))

    assert reason == f"it does not compile {name}'s argument {key}={value!r}"


def test_resolving_and_lowering_do_not_import_dynamo():
    script = f"""
import sys
from adaptnet.compiler.tracing.elementwise import lower_function
from adaptnet.config import OptimizerConfig
from adaptnet.optim.torch_optimizers import resolve_torch_optimizer

for name in {NAMES}:
    optimizer = resolve_torch_optimizer(OptimizerConfig(name="own", _target_="torch.optim." + name))
    input_count = 4 + len(optimizer.moment_names) + len(optimizer.hyperparameters)
    lower_function(optimizer.update, input_count)
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
