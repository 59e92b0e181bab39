"""Which precision suits the device, and keeping a computation in the one that it is meant to have."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F


@contextmanager
def without_tf32() -> Iterator[None]:
    """Recent cards round the factors of a float32 product to 10 bits, which would make a score depend on the card."""
    cuda, cudnn, mkldnn = torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn
    kinds: list[Any] = [cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]  # type: ignore[attr-defined]
    before = [kind.fp32_precision for kind in kinds]
    # torch has older flags too, which must agree with these, and which raise on being read if they don't.
    for kind in kinds:
        kind.fp32_precision = "ieee"
    products = torch.get_float32_matmul_precision()
    try:
        convolutions = cudnn.allow_tf32
    except RuntimeError:
        convolutions = True
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = False
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(products)
        cudnn.allow_tf32 = convolutions
        for backend, precision in zip(kinds, before, strict=True):
            backend.fp32_precision = "none"  # where it followed a more general flag, it goes on doing so
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision


def group_norm(features: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """In the features' own precision. CUDA's autocast would keep float32 copies of them for the backward pass."""
    if features.dtype not in (torch.float16, torch.bfloat16):
        return F.group_norm(features, groups, weight, bias, eps)
    if features.is_cpu:  # where its backward pass on channels-last is several times slower
        return torch.empty_like(features).copy_(F.group_norm(features.contiguous(), groups, weight, bias, eps))
    weight, bias = (None if tensor is None else tensor.to(features.dtype) for tensor in (weight, bias))
    with torch.autocast(features.device.type, enabled=False):
        return F.group_norm(features, groups, weight, bias, eps)


def best_low_precision() -> Literal["bf16", "fp16"]:
    """fp16 on a card that only emulates bf16, such as a T4 or a V100."""
    is_emulated = torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)
    return "fp16" if is_emulated else "bf16"
