"""What Liger-Kernel's benchmarks run with plain torch, as of the commit that added each figure.

Each function sets one up, under the names of the source's settings, and gives the pass to measure.
The source also builds its own kernel's module, whose weights are on the GPU too: `idle` has those.
Gradients are not cleared between passes, unless a function says so.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama

from experiments.measured.figures import PEAK, Case

PASSES = 3  # of the source's ten, the first has no gradients yet and the others are alike
Settings = SimpleNamespace


class Pass(NamedTuple):
    run: Callable[[], object]
    idle: Sequence[object] = ()


def measure(case: Case) -> dict[str, int]:
    settings = Settings(**case.settings)
    settings.dtype = getattr(torch, case.settings.get("dtype", "float32").removeprefix("torch."))
    with torch.device("cuda"):
        prepared = globals()[case.workload](settings)
    peaks = []
    for _ in range(PASSES):
        torch.cuda.reset_peak_memory_stats()
        prepared.run()
        peaks.append(torch.cuda.max_memory_allocated())
    return {PEAK: int(statistics.median(peaks))}


def _leaf(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def _with_gradient(layer: Callable[[Tensor], Tensor], x: Tensor, *idle: object) -> Pass:
    """Backward from a gradient that is made once. The graph is kept until the pass ends."""
    gradient = torch.randn_like(x)
    return Pass(lambda: layer(x).backward(gradient, retain_graph=True), idle)


def _with_new_gradient(output: Tensor, retain_graph: bool) -> None:
    output.backward(torch.randn_like(output), retain_graph=retain_graph)


def cross_entropy(s: Settings) -> Pass:
    logits, labels = _leaf(s.B * s.T, s.V), torch.randint(s.V, (s.B * s.T,))
    return Pass(lambda: functional.cross_entropy(logits, labels).backward())


def fused_linear_cross_entropy(s: Settings) -> Pass:
    head, idle = (nn.Linear(s.H, s.V, bias=False, dtype=s.dtype) for _ in range(2))
    hidden, labels = _leaf(s.BT, s.H, dtype=s.dtype), torch.randint(s.V, (s.BT,))
    return Pass(lambda: functional.cross_entropy(head(hidden), labels).backward(), [idle])


def embedding(s: Settings) -> Pass:
    table, idle = (nn.Embedding(s.V, s.D, dtype=s.dtype) for _ in range(2))
    tokens = torch.randint(s.V, (s.B, s.T))
    return Pass(lambda: _with_new_gradient(table(tokens), retain_graph=False), [idle])


def _gated_mlp(s: Settings, batch: int) -> Pass:
    x = _leaf(batch, s.T, s.hidden_size, dtype=s.dtype)
    sizes = {"hidden_size": s.hidden_size, "intermediate_size": s.intermediate_size}
    mlp = modeling_llama.LlamaMLP(LlamaConfig(**sizes, hidden_act=s.hidden_act)).to(s.dtype)
    if s.mode == "forward":
        return Pass(lambda: mlp(x))
    if s.mode == "backward":
        gradient, output = torch.randn_like(x), mlp(x)
        return Pass(lambda: output.backward(gradient, retain_graph=True))
    return Pass(lambda: _with_new_gradient(mlp(x), retain_graph=True))


def geglu(s: Settings) -> Pass:
    return _gated_mlp(s, s.bsz)


def swiglu(s: Settings) -> Pass:
    return _gated_mlp(s, s.B)


def megatron_swiglu(s: Settings) -> Pass:
    both = _leaf(s.S, s.B, 2 * s.ffn_local, dtype=torch.bfloat16)

    def run() -> None:
        both.grad = None
        gate, value = both.chunk(2, -1)
        output = functional.silu(gate) * value
        output.sum().backward()

    return Pass(run)


def layer_norm(s: Settings) -> Pass:
    idle, norm = nn.LayerNorm(s.N), nn.LayerNorm(s.N)
    return _with_gradient(norm, _leaf(s.M, s.N, dtype=s.dtype), idle)


def group_norm(s: Settings) -> Pass:
    idle, norm = (nn.GroupNorm(s.C // s.channels_per_group, s.C) for _ in range(2))
    return _with_gradient(norm, _leaf(s.M, s.C, s.H, dtype=s.dtype), idle)


def rms_norm(s: Settings) -> Pass:
    """The weight is in float32, whatever the input is in."""
    idle, norm = torch.ones(s.H), modeling_llama.LlamaRMSNorm(s.H)
    return _with_gradient(norm, _leaf(s.M, s.H, dtype=s.dtype), idle)


def fused_add_rms_norm(s: Settings) -> Pass:
    idle, norm = [torch.ones(s.H) for _ in range(3)], modeling_llama.LlamaRMSNorm(s.H)
    branch, stream = (_leaf(s.M, s.H, dtype=s.dtype) for _ in range(2))
    gradients = [torch.randn_like(branch) for _ in range(2)]

    def run() -> None:
        total = branch + stream
        torch.autograd.backward([norm(total), total], gradients)

    return Pass(run, idle)


def megatron_rms_norm(s: Settings) -> Pass:
    norm = nn.RMSNorm(s.H, eps=1e-6, dtype=torch.bfloat16)
    x = _leaf(s.S, s.B, s.H, dtype=torch.bfloat16)

    def run() -> None:
        output = norm(x)
        output.sum().backward()

    return Pass(run)


def rope(s: Settings) -> Pass:
    width, length = (s.H, s.seq_len) if hasattr(s, "H") else (s.hidden_size, s.T)
    config = LlamaConfig(hidden_size=width, num_attention_heads=s.num_q_heads)
    rotary = modeling_llama.LlamaRotaryEmbedding(config)
    inputs = [
        _leaf(1, length, heads, width // s.num_q_heads, dtype=s.dtype).transpose(1, 2)
        for heads in (s.num_q_heads, s.num_kv_heads)
    ]
    gradients, positions = [torch.randn_like(each) for each in inputs], torch.arange(length)[None]
    angles = rotary(inputs[1], positions)

    def run() -> None:
        outputs = modeling_llama.apply_rotary_pos_emb(*inputs, *angles)
        torch.autograd.grad(outputs, inputs, gradients, retain_graph=True)

    return Pass(run, [rotary, positions])


def _between_distributions(s: Settings, loss: Callable[..., Tensor], own: Any, other: Any) -> Pass:
    """`own` and `other` normalize the two sides, once, before any pass."""
    predicted, target = own(_leaf(s.B * s.T, s.V), -1), other(torch.randn(s.B * s.T, s.V), -1)
    return Pass(lambda: loss(predicted, target).backward(retain_graph=True))


def kl_div(s: Settings) -> Pass:
    loss = nn.KLDivLoss(reduction="batchmean")
    return _between_distributions(s, loss, torch.log_softmax, torch.softmax)


def _jensen_shannon(student: Tensor, teacher: Tensor) -> Tensor:
    """From logarithms. The mixture's is taken once for each side, as in the source."""
    sides = teacher.float(), student.float()
    mixture = torch.lerp(sides[0].exp(), sides[1].exp(), 0.5)
    halves = [
        0.5 * functional.kl_div(mixture.log(), side, reduction="batchmean", log_target=True)
        for side in sides
    ]
    return (halves[0] + halves[1]).to(student.dtype)


def jsd(s: Settings) -> Pass:
    return _between_distributions(s, _jensen_shannon, torch.log_softmax, torch.log_softmax)


def tvd(s: Settings) -> Pass:
    def total_variation(own: Tensor, other: Tensor) -> Tensor:
        return ((own - other).abs() / 2).sum() / len(own)

    return _between_distributions(s, total_variation, torch.softmax, torch.softmax)


def fused_linear_jsd(s: Settings) -> Pass:
    """The teacher's head gets a gradient too. The idle module shares both heads' weights."""
    heads = [nn.Linear(s.H, s.V, bias=False, dtype=s.dtype) for _ in range(2)]
    inputs = _leaf(s.BT, s.H, dtype=s.dtype), torch.rand(s.BT, s.H, dtype=s.dtype)
    temperature = 1.0

    def loss() -> Tensor:
        logits = [head(x) for head, x in zip(heads, inputs, strict=True)]
        return _jensen_shannon(*[(each / temperature).log_softmax(-1) for each in logits])

    return Pass(lambda: loss().backward())


def sparsemax(s: Settings) -> Pass:
    def project(x: Tensor) -> Tensor:
        """Martins and Astudillo's algorithm, with each step's result alive to the end."""
        ordered = x.sort(descending=True)
        sums = ordered.values.cumsum(-1)
        bounds = 1 + torch.arange(1, s.V + 1, device=x.device, dtype=x.dtype) * ordered.values
        is_kept = bounds > sums
        count = is_kept.sum(-1, keepdim=True).clamp(min=1)
        threshold = ((ordered.values * is_kept).sum(-1, keepdim=True) - 1) / count
        return (x - threshold).clamp(min=0)

    return _with_gradient(project, _leaf(s.B * s.T, s.V, dtype=s.dtype))


def multi_token_attention(s: Settings) -> Pass:
    idle, convolution = (
        nn.Conv2d(s.C_in, s.C_out, s.K, padding=s.K // 2, groups=s.groups, dtype=s.dtype)
        for _ in range(2)
    )

    def attend(scores: Tensor) -> Tensor:
        is_past = torch.ones(s.L, s.L, dtype=torch.bool, device=scores.device).tril()
        low, zero = (scores.new_tensor(value) for value in (-1e9, 0.0))
        masked = scores.masked_fill(~is_past, low)
        return convolution(masked.softmax(-1)).masked_fill(~is_past, zero)

    return _with_gradient(attend, _leaf(s.B, s.C_in, s.L, s.L, dtype=s.dtype), idle)
