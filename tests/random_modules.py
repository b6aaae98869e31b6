"""Generate random, well-conditioned float64 modules and objectives for differential tests.

A block is a projection followed by a transform that preserves the width. Kinks and selections
receive the output of a projection, and activations with flat regions have a skip connection, so
exact ties have probability zero.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm


@dataclass(frozen=True)
class RandomCase:
    """A module in training mode, with its objective and its batch generator."""

    module: nn.Module
    objective: Callable[[nn.Module, Tensor, Tensor], Tensor]
    create_batch: Callable[[int], tuple[Tensor, Tensor]]
    description: str


class Sampler(random.Random):
    """A seeded generator that draws sizes and records the variants that it chooses."""

    def __init__(self, seed):
        super().__init__(seed)
        batch_sizes = [1, self.randint(2, 70), self.randint(300, 700)]
        self.batch_size = self.choices(batch_sizes, weights=[6, 86, 8])[0]
        self.sizes = [self.batch_size] if self.batch_size <= 40 else []
        self.variants = []

    def draw_size(self, minimum=1, maximum=40):
        """Draw a size in [minimum, maximum] that often equals an earlier size."""
        earlier = [size for size in self.sizes if minimum <= size <= maximum]
        if earlier and self.random() < 0.35:
            return self.choice(earlier)
        upper_bound = min(maximum, minimum + 3) if self.random() < 0.15 else maximum
        self.sizes.append(self.randint(minimum, upper_bound))
        return self.sizes[-1]

    def choose_variant(self, table):
        """Choose a value of `table` and record its key."""
        self.variants.append(self.choice(list(table)))
        return table[self.variants[-1]]


def create_parameter(*shape, fan_in=1):
    return nn.Parameter(torch.randn(shape) / fan_in**0.5)


class DirectWeight(nn.Module):
    def __init__(self, n_in, n_out, bias):
        super().__init__()
        self.weight = create_parameter(n_in, n_out, fan_in=n_in)
        self.bias = create_parameter(n_out, fan_in=4) if bias else None

    def forward(self, x):
        return x @ self.weight if self.bias is None else torch.addmm(self.bias, x, self.weight)


def create_projection(sampler, n_in, n_out, allows_bias):
    """Create a linear map from `n_in` to `n_out` columns."""
    kind = sampler.choice(["linear", "linear", "linear", "direct", "frozen", "weight_norm"])
    if kind == "weight_norm" and n_in == 1:  # The direction would have a zero gradient.
        kind = "linear"
    bias = allows_bias and (kind == "frozen" or sampler.random() < 0.8)
    if kind == "frozen" and not bias:
        kind = "linear"
    sampler.variants.append(kind if bias else f"{kind} without bias")
    if kind == "direct":
        return DirectWeight(n_in, n_out, bias)
    layer = nn.Linear(n_in, n_out, bias=bias)
    nn.init.normal_(layer.weight, std=n_in**-0.5)
    layer.weight.requires_grad_(kind != "frozen")
    return weight_norm(layer) if kind == "weight_norm" else layer


BLOCKS = []


class Block(nn.Module):
    """Map (batch, n_in) to (batch, width). Subclasses register themselves in `BLOCKS`."""

    frequency = 1
    min_width = 1
    min_batch_size = 1
    # A transform that subtracts the batch mean would cancel the gradient of a preceding bias.
    subtracts_batch_mean = False
    requires_projection = False

    def __init_subclass__(cls):
        BLOCKS.append(cls)

    def __init__(self, sampler, n_in, width, is_first):
        super().__init__()
        self.projection = nn.Identity()
        # The projection of the first block guarantees at least one trainable parameter.
        if is_first or n_in != width or self.requires_projection or sampler.random() < 0.4:
            self.projection = create_projection(sampler, n_in, width, not self.subtracts_batch_mean)
        self.create_layers(sampler, width)

    def create_layers(self, sampler, width):
        """Create the parameters, buffers and options of `transform`."""

    def forward(self, x):
        return self.transform(self.projection(x))


def get_activations(names):
    return {name: getattr(nn, name) for name in names.split()}


INPLACE_ACTIVATIONS = {
    **get_activations("CELU ELU Hardsigmoid Hardswish Hardtanh LeakyReLU Mish ReLU ReLU6"),
    **get_activations("SELU SiLU"),
    "CELU(0.7)": partial(nn.CELU, 0.7),
    "ELU(1.3)": partial(nn.ELU, 1.3),
    "Hardtanh(-0.5, 2)": partial(nn.Hardtanh, -0.5, 2.0),
    "LeakyReLU(0.2)": partial(nn.LeakyReLU, 0.2),
    "Threshold": partial(nn.Threshold, 0.1, -0.4),
}
ACTIVATIONS = {
    **INPLACE_ACTIVATIONS,
    **{f"{name} inplace": partial(f, inplace=True) for name, f in INPLACE_ACTIVATIONS.items()},
    **get_activations("GELU Hardshrink LogSigmoid PReLU Sigmoid Softplus Softshrink Softsign"),
    **get_activations("Tanh Tanhshrink"),
    "GELU(tanh)": partial(nn.GELU, "tanh"),
    "Softplus(2, 3)": partial(nn.Softplus, 2.0, 3.0),
}


class Activation(Block):
    frequency = 7
    requires_projection = True

    def create_layers(self, sampler, width):
        self.activation = sampler.choose_variant(ACTIVATIONS)()
        # The larger scale reaches the outer kinks of ReLU6, Hardswish and Hardsigmoid.
        self.scale = sampler.choice([1.0, 4.0])

    def transform(self, h):
        return self.activation(h * self.scale) / self.scale + 0.3 * h.sin()


class Perceptron(Block):
    """Apply Linear, an activation and Linear with no operation between them."""

    frequency = 4

    def create_layers(self, sampler, width):
        hidden = sampler.draw_size(2)
        table = {"channel PReLU": partial(nn.PReLU, hidden), "GLU": nn.GLU}
        activation = sampler.choose_variant(table if sampler.random() < 0.25 else ACTIVATIONS)()
        first = nn.Linear(width, 2 * hidden if isinstance(activation, nn.GLU) else hidden)
        self.layers = nn.Sequential(first, activation, nn.Linear(hidden, width))

    def transform(self, h):
        return h + self.layers(h)


class Softmax(Block):
    frequency = 2

    def create_layers(self, sampler, width):
        table = {
            **get_activations("Softmax Softmin LogSoftmax"),
            "logsumexp": lambda dim: partial(torch.logsumexp, dim=dim, keepdim=True),
        }
        dim = sampler.choice([0, 1, -1])
        self.function = sampler.choose_variant(table)(dim=dim)
        sampler.variants.append(f"dim={dim}")

    def transform(self, h):
        return h + 0.3 * h.tanh() * self.function(h)


class RowNorm(Block):
    frequency = 2
    min_width = 4
    requires_projection = True

    def create_layers(self, sampler, width):
        table = get_activations("LayerNorm RMSNorm")
        table["LayerNorm without bias"] = partial(nn.LayerNorm, bias=False)
        self.transform = sampler.choose_variant(table)(
            width, eps=1e-2, elementwise_affine=sampler.random() < 0.75
        )


class BatchNorm(Block):
    frequency = 2
    min_batch_size = 4
    subtracts_batch_mean = True
    requires_projection = True

    def create_layers(self, sampler, width):
        table = {"default": {}, "momentum": {"momentum": 0.3}, "no affine": {"affine": False}}
        table["no running statistics"] = {"track_running_stats": False}
        self.transform = nn.BatchNorm1d(width, eps=1e-2, **sampler.choose_variant(table))


class TiedWeight(Block):
    def create_layers(self, sampler, width):
        self.encoder = nn.Linear(width, sampler.draw_size())
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)
        self.second.weight = self.first.weight

    def transform(self, h):
        decoded = F.linear(self.encoder(h).tanh(), self.encoder.weight.t())
        return h + self.second(self.first(decoded).tanh())


class Einsum(Block):
    def create_layers(self, sampler, width):
        head_count, rank = sampler.draw_size(1, 6), sampler.draw_size(1, 9)
        self.down = create_parameter(head_count, width, rank, fan_in=width)
        self.up = create_parameter(head_count, rank, width, fan_in=head_count * rank)
        self.uses_bmm = sampler.choose_variant({"bmm": True, "einsum": False})

    def transform(self, h):
        if self.uses_bmm:
            hidden = torch.bmm(h.expand(len(self.down), -1, -1), self.down).tanh()
            return torch.bmm(hidden, self.up).sum(0)
        hidden = torch.einsum("bi,kir->bkr", h, self.down).tanh()
        return torch.einsum("bkr,kro->bo", hidden, self.up)


class TokenAttention(Block):
    def create_layers(self, sampler, width):
        self.token_shape = (sampler.draw_size(2, 6), sampler.draw_size(2, 7))
        size = self.token_shape[0] * self.token_shape[1]
        self.expand, self.contract = nn.Linear(width, size), nn.Linear(size, width)
        self.query = nn.Linear(self.token_shape[1], self.token_shape[1])

    def transform(self, h):
        tokens = self.expand(h).view(-1, *self.token_shape)
        weights = torch.bmm(self.query(tokens), tokens.transpose(1, 2)).softmax(-1)
        return h + self.contract((weights @ tokens).permute(0, 2, 1).flatten(1))


class Embedding(Block):
    requires_projection = True

    def create_layers(self, sampler, width):
        padding_index = sampler.choose_variant({"no padding": None, "padding_idx=0": 0})
        self.table = nn.Embedding(width + 2, width, padding_idx=padding_index)
        self.register_buffer("indices", torch.randint(width + 2, (sampler.batch_size, 3)))

    def transform(self, h):
        return h + 0.5 * self.table(h.argmax(1)) + h.tanh() * self.table(self.indices).mean(1)


class SplitConcatenate(Block):
    min_width = 3

    def create_layers(self, sampler, width):
        self.offset = sampler.randint(1, width - 1)

    def transform(self, h):
        left, right = h.split([self.offset, h.shape[1] - self.offset], dim=1)
        first, *others = torch.cat([right.tanh(), left], dim=-1).chunk(3, dim=1)
        h = torch.cat([*others, first.sin()], dim=1)
        even, odd = torch.stack([h, h.sigmoid()], dim=2).flatten(1).chunk(2, dim=1)
        value, gate = torch.stack([even, odd]).unbind(0)
        return value + 0.5 * gate * value.cos()


class StridedSlice(Block):
    frequency = 2
    min_width = 2
    min_batch_size = 2

    def create_layers(self, sampler, width):
        self.step = sampler.randint(2, 3)
        self.slices_batch = sampler.choose_variant({"rows": True, "columns": False})

    def transform(self, h):
        if self.slices_batch:
            rows = torch.cat([h[start :: self.step] for start in range(min(self.step, len(h)))])
            return rows + 0.3 * torch.cat([h[1:].tanh() * h[:-1], h[-1][None].sin()])
        columns = torch.cat([h[:, 1::2].tanh(), h[:, ::2]], dim=1)
        return columns + 0.3 * h[:, -1:].sin() * h[:, 1 :: self.step].mean(1, keepdim=True)


class Reshape(Block):
    def create_layers(self, sampler, width):
        self.scale = create_parameter(width, 1, fan_in=4)

    def transform(self, h):
        shuffled = h.t().reshape(h.shape)
        scaled = (h.reshape(-1).view(h.shape[1], -1).tanh() * self.scale).T
        return shuffled.unsqueeze(1).transpose(1, 2).contiguous().squeeze(2) + scaled


class InplaceView(Block):
    frequency = 2
    min_width = 3

    def create_layers(self, sampler, width):
        self.offset = sampler.randint(1, width - 1)
        self.shift = create_parameter(self.offset, fan_in=4)

    def transform(self, h):
        result = h.clone()
        alias = result.t()
        result[:, : self.offset] += self.shift
        result[::2].mul_(0.7)
        result[:, 1::2] = h[:, 1::2].sin() + 0.5 * result[:, 1::2]
        alias[-1].sub_(h[:, 0].tanh(), alpha=0.5)
        result.view(-1)[::3].neg_()
        return alias.t()


class Mask(Block):
    min_width = 2
    requires_projection = True

    def create_layers(self, sampler, width):
        self.register_buffer("mask", torch.randperm(width) < width // 2)

    def transform(self, h):
        weights = h.masked_fill(self.mask, float("-inf")).softmax(1)
        selected = torch.where((h > 0.1) & ~self.mask, h.tanh(), 0.5 * h)
        return selected + weights + 0.3 * h.masked_fill(h < -0.2, 0.25)


class GatherScatter(Block):
    frequency = 2

    def create_layers(self, sampler, width):
        self.dim = sampler.choose_variant({"dim=0": 0, "dim=1": 1})
        shape = (sampler.batch_size, width)
        count = sampler.randint(1, shape[self.dim])
        unique = torch.rand(shape).argsort(self.dim).narrow(self.dim, 0, count).contiguous()
        self.register_buffer("unique_indices", unique)
        self.register_buffer("repeated_indices", torch.randint(shape[self.dim], unique.shape))

    def transform(self, h):
        values = h.gather(self.dim, self.repeated_indices).tanh()
        scattered = h.scatter(self.dim, self.unique_indices, values)
        return 0.3 * h.sin() + scattered.scatter_add(self.dim, self.repeated_indices, values / 3)


class TopK(Block):
    min_width = 2
    requires_projection = True

    def create_layers(self, sampler, width):
        self.k = sampler.randint(1, min(width, 5))
        self.largest = sampler.choose_variant({"largest": True, "smallest": False})
        self.rank_weight = create_parameter(self.k)

    def transform(self, h):
        values, indices = h.topk(self.k, dim=1, largest=self.largest)
        return h + torch.zeros_like(h).scatter(1, indices, (values * self.rank_weight).tanh())


class UpdatedBuffer(Block):
    def create_layers(self, sampler, width):
        self.register_buffer("average", torch.randn(width) / 4)
        self.register_buffer("step_count", torch.tensor(0))
        self.scale = nn.Parameter(torch.rand(width) + 0.5, requires_grad=False)

    def transform(self, h):
        before_update = h - self.average
        with torch.no_grad():
            self.average.mul_(0.8).add_(h.mean(0), alpha=0.2)
            self.step_count += 1
        return before_update * self.scale + 0.3 * self.average / self.step_count.to(h.dtype)


class ScaledSine(torch.autograd.Function):
    """Compute x + scale * sin(x), with a backward that differs from the true derivative."""

    @staticmethod
    def forward(ctx, x, scale, gradient_factor):
        ctx.save_for_backward(x, scale)
        ctx.gradient_factor = gradient_factor
        return x + scale * x.sin()

    @staticmethod
    def backward(ctx, gradient):
        x, scale = ctx.saved_tensors
        x_gradient = ctx.gradient_factor * gradient * (1 + scale * x.cos())
        return x_gradient, (gradient * x.sin()).sum(0), None


class CustomFunction(Block):
    def create_layers(self, sampler, width):
        self.scale = create_parameter(width, fan_in=16)

    def transform(self, h):
        return ScaledSine.apply(h, self.scale, 0.75)


class EnergyGradient(Block):
    def create_layers(self, sampler, width):
        activation = sampler.choose_variant(get_activations("Tanh Softplus SiLU GELU Sigmoid"))
        self.energy = nn.Sequential(nn.Linear(width, sampler.draw_size()), activation())

    @torch.enable_grad()
    def transform(self, h):
        h = h if h.requires_grad else h.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(self.energy(h).sum(), h, create_graph=True)
        return h - 0.5 * gradient


class BlockGraph(nn.Module):
    """Run a chain or DAG of blocks. Value 0 is the input; value i is the output of block i."""

    def __init__(self, sampler, n_in):
        super().__init__()
        self.blocks, self.edges, self.descriptions = nn.ModuleList(), [], []
        self.widths = [n_in]
        candidates = [block for block in BLOCKS if block.min_batch_size <= sampler.batch_size]
        frequencies = [block.frequency for block in candidates]
        block_count, is_chain = sampler.randint(1, 6), sampler.random() < 0.5
        unused = {0}
        for index in range(block_count):
            block_class = sampler.choices(candidates, frequencies)[0]
            sources = {index} if is_chain else set(sampler.choices(range(index + 1), k=2))
            sources = sorted(sources | unused if index == block_count - 1 else sources)
            unused = unused.difference(sources) | {index + 1}
            source_widths = [self.widths[source] for source in sources]
            is_sum = len(set(source_widths)) == 1
            # At most two consecutive blocks run without tanh, which bounds the activations.
            is_bounded = index in (2, 4) or block_class.subtracts_batch_mean
            width, sampler.variants = sampler.draw_size(block_class.min_width), []
            input_width = source_widths[0] if is_sum else sum(source_widths)
            self.blocks.append(block_class(sampler, input_width, width, is_first=index == 0))
            self.edges.append((sources, is_sum, is_bounded))
            self.widths.append(width)
            self.descriptions.append(
                f"{index + 1}: {block_class.__name__}({', '.join(sampler.variants)}), "
                f"inputs={sources}, {input_width} -> {width}"
            )

    def forward(self, x):
        values = [x]
        for block, (sources, is_sum, is_bounded) in zip(self.blocks, self.edges, strict=True):
            first, *others = (values[source] for source in sources)
            h = sum(others, first) if is_sum else torch.cat([first, *others], dim=1)
            values.append(block(2 * (h / 2).tanh() if is_bounded else h))
        return values[-1]


REGRESSION_LOSSES = {
    "mse": F.mse_loss,
    "sum of squares": lambda output, y: (output - y).square().sum() / len(y),
    "smooth absolute": lambda output, y: ((output - y) ** 2 + 0.5).sqrt().mean(),
    "log cosh": lambda output, y: (output - y).cosh().log().mean(),
    "root mse": lambda output, y: (F.mse_loss(output, y) + 0.1).sqrt(),
}
CLASSIFICATION_LOSSES = {
    "cross_entropy": F.cross_entropy,
    "nll_loss": lambda output, y: F.nll_loss(output.log_softmax(1), y),
    "gathered logit": lambda output, y: (
        output.logsumexp(1) - output.gather(1, y[:, None]).squeeze(1)
    ).mean(),
}


def compute_covariance_penalty(residual):
    centered = residual - residual.mean(0, keepdim=True)
    return (centered.T @ centered / (len(residual) - 1)).square().mean()


def compute_pairwise_penalty(residual):
    squared_distances = (residual[:, None] - residual[None]).square().mean(-1)
    return (-squared_distances).exp().mean()


# Each penalty reduces a (batch, n_out) residual, with batch >= 2, to a scalar.
BATCH_PENALTIES = {
    "mean": lambda residual: residual.mean(0).square().mean(),
    "var": lambda residual: residual.var(0).mean(),
    "biased var": lambda residual: residual.var(unbiased=False),
    "std": lambda residual: residual.std(0).mean(),
    "amax": lambda residual: residual.amax(0).mean() - residual.amin(),
    "max": lambda residual: residual.abs().max(0).values.mean(),
    "norms": lambda residual: residual.norm(dim=0).mean() + residual.norm(p=1) / residual.numel(),
    "vector_norm": lambda residual: torch.linalg.vector_norm(residual, ord=3),
    "logsumexp": lambda residual: residual.logsumexp(0).mean(),
    "gram": lambda residual: -(residual @ residual.T / 40).log_softmax(1).diagonal().mean(),
    "pairwise": compute_pairwise_penalty,
    "covariance": compute_covariance_penalty,
}


def compute_objective(module, x, y, *, loss_function, penalties, penalizes_gradient):
    """Return the sum of the loss, the batch `penalties` and an optional input gradient penalty."""
    if penalizes_gradient:
        x = x.detach().requires_grad_()
    output = module(x)
    loss = loss_function(output, y)
    for penalty in penalties:
        loss = loss + 0.2 * penalty(output - y if y.is_floating_point() else output)
    if penalizes_gradient:
        (gradient,) = torch.autograd.grad(output.tanh().sum(), x, create_graph=True)
        loss = loss + 0.1 * (1 + gradient.square().sum(1)).log().mean()
    return loss


def create_batch(seed, *, batch_size, n_in, n_out, has_classes):
    """Draw standard normal inputs, and standard normal targets or uniform class indices."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(batch_size, n_in, generator=generator, dtype=torch.float64)
    if has_classes:
        return x, torch.randint(n_out, (batch_size,), generator=generator)
    return x, torch.randn(batch_size, n_out, generator=generator, dtype=torch.float64)


def create_random_case(seed: int) -> RandomCase:
    """Create the case for `seed`, leaving the global generators unchanged."""
    sampler = Sampler(seed)
    batch_size, n_in = sampler.batch_size, sampler.draw_size()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        module = BlockGraph(sampler, n_in).double()
        # Move parameters off their constant initial values and off the float32 grid.
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.03)
    n_out, sampler.variants = module.widths[-1], []
    has_classes = n_out > 1 and sampler.random() < 0.3
    losses = CLASSIFICATION_LOSSES if has_classes else REGRESSION_LOSSES
    loss_function = sampler.choose_variant(losses)
    penalty_count = sampler.randint(0, 2) if batch_size > 1 else 0
    penalties = [sampler.choose_variant(BATCH_PENALTIES) for _ in range(penalty_count)]
    # PyTorch does not implement the second derivative of Hardsigmoid in every supported version.
    has_hardsigmoid = any(isinstance(layer, nn.Hardsigmoid) for layer in module.modules())
    penalizes_gradient = sampler.random() < 0.15 and not has_hardsigmoid
    terms = sampler.variants + ["gradient penalty"] * penalizes_gradient
    header = f"seed={seed}, batch_size={batch_size}, n_in={n_in}, n_out={n_out}"
    return RandomCase(
        module=module,
        objective=partial(
            compute_objective,
            loss_function=loss_function,
            penalties=penalties,
            penalizes_gradient=penalizes_gradient,
        ),
        create_batch=partial(
            create_batch, batch_size=batch_size, n_in=n_in, n_out=n_out, has_classes=has_classes
        ),
        description="\n".join([header, *module.descriptions, f"objective: {' + '.join(terms)}"]),
    )
