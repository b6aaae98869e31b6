"""Modules and objectives in the idioms of research code, as inputs for the tracing compiler.

Each class in `MODULES` takes (n_in, n_out) and maps (batch, n_in) to (batch, n_out). In eval mode,
an output row depends only on its input row. Each function in `OBJECTIVES` takes (network, x, y),
where y is a regression target of shape (batch, n_out), and returns a scalar.

Eager PyTorch lacks the higher derivatives for these combinations:
- `pinn_loss` and `gradient_penalty_loss` with `ScaledDotProductAttention`, and in torch 2.11 with
  `RadialBasisNetwork` (cdist);
- `pinn_loss` with `Maxout` (piecewise linear), and in torch 2.16 with `DropoutResNet` (BatchNorm).
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import distributions, nn

MODULES: dict[str, type] = {}
OBJECTIVES: dict[str, Callable] = {}


def register_module(module_class):
    MODULES[module_class.__name__] = module_class
    return module_class


def register_objective(function):
    OBJECTIVES[function.__name__.removeprefix("compute_")] = function
    return function


def create_mlp(n_in, n_out, width=16):
    return nn.Sequential(nn.Linear(n_in, width), nn.SiLU(), nn.Linear(width, n_out))


class BatchEnsembleLinear(nn.Module):
    def __init__(self, n_in, n_out, member_count):
        super().__init__()
        self.linear = nn.Linear(n_in, n_out, bias=False)
        self.r = nn.Parameter(torch.randn(member_count, n_in).sign())
        self.s = nn.Parameter(torch.ones(member_count, n_out))
        self.bias = nn.Parameter(torch.zeros(member_count, n_out))

    def forward(self, x):
        return torch.addcmul(self.bias, self.linear(x * self.r), self.s)


@register_module
class TabM(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.k = 4
        self.first = BatchEnsembleLinear(n_in, 16, self.k)
        self.second = BatchEnsembleLinear(16, n_out, self.k)

    def forward(self, x):
        x = x[:, None].expand(-1, self.k, -1)
        return self.second(F.relu(self.first(x))).mean(dim=1)


@register_module
class MixtureOfExperts(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.router = nn.Linear(n_in, 4)
        self.experts = nn.ModuleList(create_mlp(n_in, n_out, 8) for _ in range(4))

    def forward(self, x):
        weights, indices = torch.topk(F.softmax(self.router(x), dim=-1), k=2)
        weights = weights / weights.sum(dim=-1, keepdim=True)
        outputs = torch.stack([expert(x) for expert in self.experts], dim=1)
        rows = torch.arange(x.size(0), device=x.device).unsqueeze(1)
        return (outputs[rows, indices] * weights.unsqueeze(-1)).sum(dim=1)


@register_module
class FiLM(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.trunk = nn.Linear(n_in - 2, 12)
        self.conditioner = create_mlp(2, 24)
        self.head = nn.Linear(12, n_out)

    def forward(self, x):
        gamma, beta = self.conditioner(x[..., -2:]).chunk(2, dim=-1)
        return self.head(F.gelu((1 + gamma) * self.trunk(x[..., :-2]) + beta))


@register_module
class Highway(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.transforms = nn.ModuleList(nn.Linear(n_in, n_in) for _ in range(2))
        self.gates = nn.ModuleList(nn.Linear(n_in, n_in) for _ in range(2))
        self.head = nn.Linear(n_in, n_out)

    def forward(self, x):
        for transform, gate in zip(self.transforms, self.gates, strict=True):
            x = torch.lerp(x, torch.relu(transform(x)), torch.sigmoid(gate(x) - 1))
        return self.head(x)


@register_module
class RadialBasisKAN(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.grid = nn.Parameter(torch.linspace(-2, 2, 5), requires_grad=False)
        self.spline = nn.Linear(n_in * 5, n_out, bias=False)
        self.base = nn.Linear(n_in, n_out)

    def forward(self, x):
        basis = torch.exp(-(((x[..., None] - self.grid) / 0.8) ** 2))
        return self.spline(basis.view(x.size(0), -1)) + self.base(F.silu(x))


@register_module
class BSplineKAN(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.register_buffer("knots", torch.linspace(-4, 4, 9).repeat(n_in, 1))
        self.coefficients = nn.Parameter(0.3 * torch.randn(n_out, n_in, 6))

    def forward(self, x):
        x, knots = x.unsqueeze(-1), self.knots
        basis = ((x >= knots[:, :-1]) & (x < knots[:, 1:])).to(x.dtype)
        for k in (1, 2):
            left = (x - knots[:, : -k - 1]) / (knots[:, k:-1] - knots[:, : -k - 1])
            right = (knots[:, k + 1 :] - x) / (knots[:, k + 1 :] - knots[:, 1:-k])
            basis = left * basis[..., :-1] + right * basis[..., 1:]
        return torch.einsum("bik,oik->bo", basis, self.coefficients)


@register_module
class FourierFeatures(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.register_buffer("frequencies", 0.2 * torch.randn(n_in, 7))
        self.mlp = create_mlp(14, n_out)

    def forward(self, x):
        phase = 2 * math.pi * x @ self.frequencies
        return self.mlp(torch.hstack([torch.sin(phase), torch.cos(phase)]))


class FeatureTokenizer(nn.Module):
    def __init__(self, n_in, width):
        super().__init__()
        self.weight = nn.Parameter(0.5 * torch.randn(n_in, width))
        self.bias = nn.Parameter(0.5 * torch.randn(n_in, width))

    def forward(self, x):
        return x.unsqueeze(-1) * self.weight + self.bias


@register_module
class ManualAttention(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.tokenizer = FeatureTokenizer(n_in, 8)
        self.qkv = nn.Linear(8, 24, bias=False)
        self.head = nn.Linear(8, n_out)
        self.register_buffer("mask", torch.tril(torch.ones(n_in, n_in)), persistent=False)

    def forward(self, x):
        tokens = self.tokenizer(x)
        q, k, v = self.qkv(tokens).split(8, dim=2)
        scores = q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))
        scores = scores.masked_fill(self.mask == 0, -math.inf)
        return self.head((tokens + scores.softmax(dim=-1) @ v).mean(1))


@register_module
class ScaledDotProductAttention(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.tokenizer = FeatureTokenizer(n_in, 8)
        self.qkv = nn.Linear(8, 24, bias=False)
        self.head = nn.Linear(n_in * 8, n_out)

    def forward(self, x):
        batch_size, token_count = x.shape
        qkv = self.qkv(self.tokenizer(x)).reshape(batch_size, token_count, 3, 2, 4)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v)
        return self.head(attended.transpose(1, 2).reshape(batch_size, -1))


@register_module
class FeatureTransformer(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.tokenizer = FeatureTokenizer(n_in, 8)
        self.class_token = nn.Parameter(torch.randn(1, 1, 8))
        self.norm = nn.LayerNorm(8)
        self.attention = nn.MultiheadAttention(8, num_heads=2, batch_first=True)
        self.head = nn.Linear(8, n_out)

    def forward(self, x):
        tokens = torch.cat([self.class_token.repeat(len(x), 1, 1), self.tokenizer(x)], dim=1)
        normalized = self.norm(tokens)
        attended, _ = self.attention(normalized, normalized, normalized)
        return self.head((tokens + attended)[:, 0])


@register_module
class BilinearInteraction(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.encoder = nn.Linear(n_in, 5)
        self.bilinear = nn.Bilinear(n_in, 5, n_out)

    def forward(self, x):
        return self.bilinear(x, torch.tanh(self.encoder(x)))


@register_module
class GroupNormMLP(nn.Sequential):
    def __init__(self, n_in, n_out):
        super().__init__(nn.Linear(n_in, 15), nn.GroupNorm(3, 15), nn.ELU(), nn.Linear(15, n_out))


@register_module
class CosineHead(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.encoder = create_mlp(n_in, 10)
        self.weight = nn.Parameter(torch.randn(n_out, 10))
        self.log_scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        cosine = F.linear(F.normalize(self.encoder(x)), F.normalize(self.weight))
        return self.log_scale.exp().clamp(max=100) * cosine


@register_module
class PrototypeMemory(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.keys = nn.Parameter(torch.randn(9, n_in))
        self.values = nn.Parameter(torch.randn(9, n_out))

    def forward(self, x):
        similarity = F.cosine_similarity(x.unsqueeze(1), self.keys.unsqueeze(0), dim=-1)
        return torch.softmax(similarity / 0.5, dim=1).mm(self.values)


@register_module
class RadialBasisNetwork(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.centers = nn.Parameter(torch.randn(11, n_in))
        self.log_bandwidth = nn.Parameter(torch.ones(11))
        self.head = nn.Linear(11, n_out)

    def forward(self, x):
        distances = torch.cdist(x, self.centers) / self.log_bandwidth.exp()
        return self.head(torch.exp(-0.5 * distances.pow(2)))


@register_module
class Maxout(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.linear = nn.Linear(n_in, 7 * 3)
        self.head = nn.Linear(7, n_out)

    def forward(self, x):
        hidden, _ = self.linear(x).unflatten(-1, (7, 3)).max(dim=-1)
        return self.head(hidden)


@register_module
class MonotoneOutputs(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.offset = nn.Linear(n_in, 1)
        self.increments = create_mlp(n_in, n_out)

    def forward(self, x):
        return self.offset(x) + torch.cumsum(F.softplus(self.increments(x)), dim=1)


@register_module
class FiniteDifferenceStencil(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.encoder = nn.Linear(n_in, 10)
        self.diffusivity = nn.Parameter(torch.tensor(0.2))
        self.head = nn.Linear(10, n_out)

    def forward(self, x):
        u = self.encoder(x).tanh()
        padded = F.pad(u, (1, 1))
        laplacian = padded[:, 2:] - 2 * u + padded[:, :-2]
        advection = u * (torch.roll(u, 1, dims=1) - u.roll(-1, 1))
        return self.head(u + self.diffusivity * laplacian + 0.5 * advection)


@register_module
class ReflectionSymmetric(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.mlp = create_mlp(2 * n_in, n_out)
        self.scale = nn.Parameter(torch.rand(n_in) + 0.5)

    def forward(self, x):
        features = x.repeat(1, 2) * self.scale.repeat_interleave(2)
        return (self.mlp(features) + self.mlp(torch.flip(features, dims=[1]))) / 2


@register_module
class BinnedFeatures(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.mlp = create_mlp(5 * n_in, n_out)

    def forward(self, x):
        bins = (x + 2).floor().clamp(0, 3).long()
        encoded = F.one_hot(bins, num_classes=4).type_as(x)
        return self.mlp(torch.cat((x, encoded.flatten(start_dim=1)), dim=1))


@register_module
class FeatureCrosses(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(n_in))
        self.register_buffer("pairs", torch.triu_indices(n_in, n_in, offset=1))
        self.head = nn.Linear(self.pairs.shape[1] + 3, n_out)

    def forward(self, x):
        x = x * self.scale
        crosses = x[:, self.pairs[0]] * x.index_select(1, self.pairs[1])
        return self.head(torch.cat([x[:, [0, 2, -1]], crosses], dim=1))


@register_module
class StraightThroughQuantizer(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.encoder = nn.Linear(n_in, 12)
        self.head = nn.Linear(12, n_out)

    def forward(self, x):
        z = torch.tanh(self.encoder(x))
        return self.head(z + (torch.round(z * 4) / 4 - z).detach())


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, alpha):
        ctx.alpha = alpha
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad_output):
        return grad_output.neg() * ctx.alpha, None


@register_module
class GradientReversal(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.encoder = create_mlp(n_in, 8)
        self.head = nn.Linear(8, n_out)
        self.adversary = nn.Linear(8, 1)

    def forward(self, x):
        features = self.encoder(x)
        return self.head(features) + 0.1 * self.adversary(ReverseGradient.apply(features, 0.5))


@register_module
class LoRA(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.base = nn.Linear(n_in, 16).requires_grad_(False)
        self.lora_a = nn.Parameter(torch.randn(2, n_in) / math.sqrt(n_in))
        self.lora_b = nn.Parameter(torch.zeros(16, 2))
        self.head = nn.Linear(16, n_out)

    def forward(self, x):
        hidden = self.base(x)
        hidden += (x @ self.lora_a.T @ self.lora_b.T) * 2.0
        return self.head(F.gelu(hidden, approximate="tanh"))


@register_module
class RecurrentOverFeatures(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.cell = nn.GRUCell(1, 7)
        self.head = nn.Linear(7, n_out)

    def forward(self, x):
        state = x.new_zeros(x.size(0), self.cell.hidden_size)
        for step in range(x.size(1)):
            state = self.cell(x[:, step].unsqueeze(1), state)
        return self.head(state)


@register_module
class DenseNet(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(n_in + 5 * index, 5) for index in range(3))
        self.head = nn.Linear(n_in + 15, n_out)

    def forward(self, x):
        features = [x]
        for layer in self.layers:
            features.append(F.leaky_relu(layer(torch.cat(features, 1)), 0.1))
        return self.head(torch.cat(features, 1))


@register_module
class DropoutResNet(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.stem = nn.Linear(n_in, 12)
        self.block = nn.Sequential(
            nn.BatchNorm1d(12),
            nn.Linear(12, 20),
            nn.ReLU(inplace=True),
            nn.Dropout(0.2),
            nn.Linear(20, 12),
        )
        self.head = nn.Linear(12, n_out)

    def forward(self, x):
        x = self.stem(x)
        return self.head(x + F.dropout(self.block(x), p=0.1, training=self.training))


@register_module
class MovingAverageNormalizer(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.register_buffer("mean", torch.zeros(n_in))
        self.register_buffer("variance", torch.ones(n_in))
        self.mlp = create_mlp(n_in, n_out)

    def forward(self, x):
        if self.training:
            self.mean.lerp_(x.detach().mean(0), 0.05)
            # Assignment rebinds the buffer, whereas lerp_ updates it in place.
            self.variance = 0.95 * self.variance + 0.05 * x.detach().var(0)
        return self.mlp((x - self.mean) * torch.rsqrt(self.variance + 1e-5))


@register_module
class GaussianMixtureFeatures(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(n_in, 3))
        self.means = nn.Parameter(torch.randn(n_in, 3))
        self.log_scales = nn.Parameter(torch.zeros(n_in, 3))
        self.head = nn.Linear(n_in, n_out)

    def forward(self, x):
        mixture = distributions.MixtureSameFamily(
            distributions.Categorical(logits=self.logits),
            distributions.Normal(self.means, self.log_scales.exp()),
        )
        return self.head(mixture.log_prob(x))


@register_module
class NeuralODE(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.vector_field = create_mlp(n_in + 1, n_in)
        self.head = nn.Linear(n_in, n_out)

    def forward(self, x):
        for step in range(3):
            time = torch.full_like(x[:, :1], step / 3)
            x = x + self.vector_field(torch.column_stack([x, time])) / 3
        return self.head(x)


@register_objective
def compute_normal_nll(network, x, y):
    mean = network(x)
    return -distributions.Normal(mean, 0.5 + F.softplus(mean)).log_prob(y).sum(-1).mean()


@register_objective
def compute_mixture_nll(network, x, y):
    """Treat the output columns as the means of a mixture for the first target column."""
    means = network(x)
    mixture = distributions.MixtureSameFamily(
        distributions.Categorical(logits=-0.5 * means), distributions.Normal(means, 1.0)
    )
    return -mixture.log_prob(y[:, 0]).mean()


@register_objective
def compute_pinn_loss(network, x, y):
    """Add the residual of Burgers' equation, with time in column 0 and position in column 1."""
    x = x.clone().requires_grad_(True)
    output = network(x)
    u = output[:, 0]
    du = torch.autograd.grad(u, x, torch.ones_like(u), create_graph=True)[0]
    u_t, u_x = du[:, 0], du[:, 1]
    u_xx = torch.autograd.grad(u_x.sum(), x, create_graph=True)[0][:, 1]
    return F.mse_loss(output, y) + torch.mean((u_t + u * u_x - 0.01 * u_xx) ** 2)


@register_objective
def compute_gradient_penalty_loss(network, x, y):
    x = x.detach().requires_grad_(True)
    output = network(x)
    (gradients,) = torch.autograd.grad(
        outputs=output, inputs=x, grad_outputs=torch.ones_like(output), create_graph=True
    )
    return F.mse_loss(output, y) + 0.1 * ((gradients.norm(2, dim=1) - 1) ** 2).mean()


@register_objective
def compute_l1_regularized_loss(network, x, y):
    penalty = sum(parameter.abs().sum() for parameter in network.parameters())
    return F.l1_loss(network(x), y) + 1e-3 * penalty


@register_objective
def compute_robust_loss(network, x, y):
    output = network(x)
    row_losses = F.huber_loss(output, y, delta=0.7, reduction="none").sum(1)
    return F.smooth_l1_loss(output, y, beta=0.5) + row_losses.mean()


@register_objective
def compute_gaussian_nll(network, x, y):
    output = network(x)
    return F.gaussian_nll_loss(output, y, 0.1 + F.softplus(output.flip(1)), full=True)


@register_objective
def compute_distillation_loss(network, x, y):
    student = F.log_softmax(network(x) / 2, dim=1)
    return 4 * F.kl_div(student, F.softmax(y / 2, dim=1), reduction="batchmean")


@register_objective
def compute_smoothed_cross_entropy(network, x, y):
    return F.cross_entropy(network(x), y.argmax(dim=1), label_smoothing=0.1)


@register_objective
def compute_binary_cross_entropy(network, x, y):
    logits, labels = network(x), (y > 0).to(y.dtype)
    soft_loss = F.binary_cross_entropy(torch.sigmoid(logits), torch.sigmoid(y))
    return F.binary_cross_entropy_with_logits(logits, labels) + soft_loss


@register_objective
def compute_correlation_loss(network, x, y):
    output = network(x)
    covariance = ((output - output.mean(0)) * (y - y.mean(0))).mean(0)
    scale = output.std(0, correction=0) * y.std(0, correction=0)
    return 1 - (covariance / (scale + 1e-6)).mean()


@register_objective
def compute_pinball_loss(network, x, y):
    quantiles = torch.linspace(0.1, 0.9, y.shape[1], dtype=y.dtype, device=y.device)
    errors = y - network(x)
    return torch.max(quantiles * errors, (quantiles - 1) * errors).mean()
