"""Run one launch on some of its tokens, and compare their bits with those that they get among all."""

import torch
from torch.fx.node import map_aggregate

from dsa_compile.backends.checks.check import contracted
from dsa_compile.backends.launches import Partial, split_linear
from dsa_compile.formats.fp8 import Activations


def some_tokens(args, count, rows):
    """Every tensor that has `count` rows is taken to have one for each token."""

    def cut(x):
        if not isinstance(x, torch.Tensor) or count not in x.shape[:2]:
            return x
        return x[rows] if len(x) == count else x[:, rows]

    return map_aggregate(args, cut)


def by_token(result):
    if isinstance(result, Activations):
        return [result.codes.view(torch.uint8), result.scales.T[: len(result.codes)]]
    if isinstance(result, Partial):
        return [sum(result.parts)]
    return [result] if isinstance(result, torch.Tensor) else [part for item in result for part in by_token(item)]


def run(launch, args):
    """A split GEMM is scheduled as `split_k` does it, and its parts are added as their readers do."""
    if launch.op is split_linear and len(args[0]) > 256:
        args = *args[:3], 1, *args[3:] * launch.invariant
    result = launch.bind()(*contracted(launch.kernel, args))
    written = [cache.clone() for cache in launch.writes(*args)]
    return by_token(Partial(result, None) if launch.op is split_linear else result), written


def sizes_that_differ(choose, args, count, sizes):
    """`choose` gives the launch for some arguments. Each size takes the last of the `count` tokens."""
    whole, caches = run(choose(args), args)
    differing = []
    for size in sizes:
        few = some_tokens(args, count, slice(count - size, None))
        results, written = run(choose(few), few)
        wanted = [*some_tokens(whole, count, slice(count - size, None)), *caches]
        if not all(map(torch.equal, [*results, *written], wanted)):
            differing.append(size)
    return differing
