"""Stand-ins for vendor libraries on hardware that we lack.

Each takes the library's own parameters, refuses the dtypes, shapes and strides that its source refuses or misreads,
and computes the true result from the bytes as the library lays them out. tests/vendor_api holds every public name
and signature here against the library's source, so what a double needs for itself starts with an underscore.
"""

import torch

from dsa_compile.formats import fp4

F32, BF16, I32, U8, FP8 = torch.float32, torch.bfloat16, torch.int32, torch.uint8, torch.float8_e4m3fn


def expect(tensor, dtype, *shape, contiguous=True):
    assert (tensor.dtype, tuple(tensor.shape)) == (dtype, shape), (tensor.dtype, tensor.shape, dtype, shape)
    assert tensor.is_contiguous() or not contiguous
    return tensor


def scaled(values, scales, rows, columns):
    """Float32 values, with one scale for each block."""
    scales = scales.float().repeat_interleave(rows, -2)[..., : values.shape[-2], :]
    return values.float() * scales.repeat_interleave(columns, -1)[..., : values.shape[-1]]


def from_mx(data, exponents):
    return scaled(fp4.unpack(data.view(U8)), 2.0 ** (exponents.view(U8).float() - 127), 1, 32)


def from_nvfp4(data, scales):
    return scaled(fp4.unpack(data.view(U8)), scales.view(FP8), 1, 16)


def in_nvfp4(x):
    """Rounded as by a kernel that has already applied the global scale."""
    scales = (x.unflatten(-1, (-1, 16)).abs().amax(-1) / 6).clamp_max(448).to(FP8)
    return from_nvfp4(fp4.pack((x / scales.float().repeat_interleave(16, -1)).nan_to_num(0, 0, 0)), scales)


def gathered(matrices, place):
    """Matrices whose element (row, column) lies at byte place(row, column, columns)."""
    rows, columns = matrices.shape[-2:]
    index = place(torch.arange(rows)[:, None], torch.arange(columns), columns)
    return matrices.view(U8).flatten(-2)[..., index].view(matrices.dtype)


def experts_sum(x, ids, weights, gate, up, down, rounded=lambda hidden, expert: hidden):
    """Picks of an expert that is not here are skipped."""
    out = torch.zeros(len(x), down.shape[1])
    for e in range(len(down)):
        assert (ids == e).sum(1).max() <= 1, "a token's second pick of an expert would be lost"
        hidden = torch.nn.functional.silu(x.float() @ gate[e].T) * (x.float() @ up[e].T)
        out += rounded(hidden, e) @ down[e].T * (weights * (ids == e)).sum(1, keepdim=True)
    return out


def logits(q, keys, weights):
    return weights.float() @ (q.float() @ keys.T).relu()
