"""The attention layer of an unmodified transformers model, decoding from a full static cache."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from ..backends.checks.check import row_error
from ..backends.targets import default_device
from ..compiler.backend import backend
from ..model.checkpoints.build import weight_bytes
from . import timing
from .blocks import Case
from .suites import Row, measured_row

WIDTHS = (
    *("hidden_size", "num_attention_heads", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim"),
    *("v_head_dim", "index_n_heads", "index_head_dim", "index_topk"),
)
# This layer does not return its top-k, and each pick that rounding swaps at the cut moves the result.
TOLERANCE = 0.3


def caches_latents() -> bool:
    """Earlier versions cache expanded keys and values, which leaves nothing to absorb."""
    return tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)


def decode_step(case: Case, device: torch.device) -> tuple[torch.nn.Module, Callable[[Any], Tensor]]:
    """The layer, and a function that runs any compiled form of it on the last position of the context."""
    sizes = {name: getattr(case.config, name) for name in WIDTHS} | {"num_hidden_layers": 1, "vocab_size": 8}
    sizes |= {"num_key_value_heads": sizes["num_attention_heads"], "intermediate_size": 128}
    config = transformers.AutoConfig.for_model(case.config.model_type, bos_token_id=0, eos_token_id=1, **sizes)
    with device:
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    layer, given = model.layers[0].self_attn, {}
    cache = transformers.StaticCache(config, max_cache_len=case.context)
    stored, token = cache.layers[0], torch.zeros(case.batch, 1, dtype=torch.int64, device=device)
    model(token, cache=cache)  # the cache is allocated on first use, and counts as empty until then
    stored.cumulative_length.fill_(case.context - 1)
    with layer.register_forward_pre_hook(lambda _, args, kwargs: given.update(kwargs), with_kwargs=True):
        model(token, cache=cache)
    assert int(given["position_ids"].min()) == case.context - 1
    for tensor in (stored.keys, stored.values, *stored.compressed_states.values()):
        tensor.normal_()

    def run(function: Any) -> Tensor:
        stored.cumulative_length.fill_(case.context - 1)
        return function(**given)[0]

    return layer, run


def stock_layer(case: Case) -> Row:
    config, (layer, run) = case.config, decode_step(case, default_device())
    ours, inductor = (torch.compile(layer, backend=chosen, dynamic=False) for chosen in (backend, "inductor"))
    want, latent = run(layer), config.kv_lora_rank + config.qk_rope_head_dim
    size = weight_bytes(layer) + 2 * case.batch * (case.context * config.index_head_dim + config.index_topk * latent)
    row = measured_row(case, [functools.partial(run, ours)] * 4, size, row_error(run(ours), want), TOLERANCE)
    row["errors"]["inductor"] = row_error(run(inductor), want)
    for name, function in (("inductor", inductor), ("eager", layer)):
        row["baselines"][name] = timing.microseconds([functools.partial(run, function)], replays=7)
    return row | {"block": f"transformers {transformers.__version__} attention"}
