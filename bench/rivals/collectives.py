"""The peers' exchanges, in which each worker sends straight to every other."""

import torch
import torch.distributed as dist
from torch.nn.functional import pad

_BLOCK = 64  # Values of 4 bits that share a bf16 scale.


def gather(message: torch.Tensor, group: dist.ProcessGroup | None = None) -> torch.Tensor:
    """Every worker's message, one to a row. They have the same length."""
    return _swap(message.expand(dist.get_world_size(), -1), group)


def mean(values: torch.Tensor, bits: int, group: dist.ProcessGroup) -> torch.Tensor:
    """Each worker averages a part in fp32, and sends it back. They travel in 32 bits or 4."""
    workers = dist.get_world_size()
    parts = pad(values, (0, -len(values) % (workers * _BLOCK))).view(workers, -1)
    if bits == 32:
        whole = gather(_swap(parts, group).mean(0), group)
    else:
        whole = widen(gather(narrow(widen(_swap(narrow(parts), group)).mean(0)), group))
    return whole.flatten()[: len(values)]


def bits_with_scales(bits: int) -> float:
    return bits if bits == 32 else bits + 16 / _BLOCK


def narrow(values: torch.Tensor) -> torch.Tensor:
    """To 15 even levels up to each block's largest, as bytes along the last axis."""
    blocks = values.unflatten(-1, (-1, _BLOCK))
    unit = (blocks.abs().amax(-1, keepdim=True) / 7).bfloat16()
    codes = ((blocks / unit).nan_to_num().round().clamp(-7, 7) + 8).byte()
    return torch.cat([unit.view(torch.uint8), codes[..., ::2] | codes[..., 1::2] << 4], -1).flatten(
        -2
    )


def widen(message: torch.Tensor) -> torch.Tensor:
    unit, pairs = message.unflatten(-1, (-1, 2 + _BLOCK // 2)).tensor_split([2], -1)
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    return torch.flatten((codes.float() - 8) * unit.contiguous().view(torch.bfloat16), -2)


def _swap(rows: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
    """Row r goes to worker r."""
    sent = rows.contiguous().cpu()
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return received.to(rows.device)
