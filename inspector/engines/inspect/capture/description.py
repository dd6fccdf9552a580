"""A call as the plain data that a profile stores."""

from __future__ import annotations

import torch

from inspector.engines.inspect.capture.attention import attention_kernel
from inspector.results.graph import Call, TensorLayout
from inspector.results.schema import CallRecord, TensorRecord
from inspector.runtime.attention import attention_backends
from inspector.runtime.interception.arguments import Arguments


def describe_call(call: Call, arguments: Arguments) -> CallRecord:
    """A call's record for the profile. The call's contexts must still be in force."""
    target = call.target
    positional, keywords = arguments.plain()
    devices = {output.layout.device.partition(":")[0] for output in call.outputs} & {"cpu", "cuda"}
    record = CallRecord(
        op=target.op,
        is_torch_function=target.form != "object" and not target.path.startswith("torch.ops."),
        arguments=positional,
        keywords=keywords,
        operands=[_tensor(each.layout, each.requires_grad) for each in call.operands],
        outputs=[_tensor(each.layout, each.differentiable) for each in call.outputs],
        written=[index for index, operand in enumerate(call.operands) if operand.written],
        autocast=any(map(torch.is_autocast_enabled, devices)),
        attention_backends=attention_backends() if "attention" in target.op else None,
        kernels=None,
    )
    if "cuda" in devices and (kernel := attention_kernel(target.op, *arguments._given)):
        record["attention_kernel"] = kernel
    return record


def _tensor(layout: TensorLayout, requires_grad: bool) -> TensorRecord:
    return TensorRecord(
        shape=layout.shape,
        stride=layout.stride if layout.kind == "dense" else None,
        dtype=layout.dtype,
        device=layout.device,
        requires_grad=requires_grad,
    )
