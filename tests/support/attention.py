"""Run an attention candidate on segments of given lengths, and the same in fp64."""

from itertools import accumulate, pairwise

import torch

from mm_encoder_graphs.kernels.segments import Segments


def offsets_of(lengths, device):
    return torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32, device=device)


def attend(bind, qkv, lengths):
    out = torch.full_like(qkv[:, 0], torch.nan, memory_format=torch.contiguous_format)
    segments = Segments(offsets_of(lengths, qkv.device), max(lengths))
    bind(segments, len(qkv), qkv.dtype)(qkv.clone(), out)
    return out


def in_fp64(qkv, lengths):
    out = torch.zeros_like(qkv[:, 0], dtype=torch.float64)
    for start, end in pairwise(accumulate(lengths, initial=0)):
        q, k, v = qkv[start:end].double().permute(1, 2, 0, 3)
        out[start:end] = ((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v).transpose(0, 1)
    return out
