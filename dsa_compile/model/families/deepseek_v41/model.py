"""DeepSeek-V4.1, text only. A few layers make rows, and a few pick among them, for all the layers that follow.

Beside those picks each layer has a short window of its own, as in DeepSeek-V4. Two layers also recall n-grams.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....ops.batch import Batch, Selection
from ....ops.storage import PagedCache
from ...caches import Compressed, Paged, Rows, Windowed
from ...layers import Angles, Linear, MoE, RMSNorm, Rotary, frozen
from ...layers.hyper_connections import MixedStreams, SinkhornConnection
from ...layers.matrices import LookupTable
from ...picks import IndexPicks
from ...ranks import ALONE
from ..deepseek_v4.model import Places, SinkAttention, V4Router, all_slots, rotate, without_future
from .config import V41Config
from .ngrams import NgramHash
from .weight_names import ALIASES, IGNORED, published_names


class SharedCaches(NamedTuple):
    """A layer's own window, and the rows and keys of the last layer that made any."""

    window: Any
    rows: Any = None
    keys: Any = None
    recent: Any = None  # the compressor's inputs, until their group is complete


class Picked(NamedTuple):
    """What the last indexer hands to the layers after it."""

    slots: Any = None  # [tokens, topk], of the shared rows
    candidates: Any = None  # [tokens, count], numbers of blocks of rows


class Ngrams(NamedTuple):
    """What an engram reads, and the zeros and the identity with which attention then takes the streams as they are."""

    rows: Tensor
    no_result: Tensor
    no_mixing: Tensor


class Pooler(nn.Module):
    """One row for every `ratio` tokens: in each column, their values weighted by a softmax of their gates."""

    unquantized = ("wkv", "wgate")

    def __init__(self, config: V41Config, ratio: int) -> None:
        super().__init__()
        self.ratio, self.wkv = ratio, Linear(config.hidden_size, config.head_dim)
        self.wgate = Linear(config.hidden_size, config.head_dim) if ratio > 1 else None
        self.norm = RMSNorm(config.head_dim, config.rms_norm_eps)

    def forward(self, x: Tensor, batch: Batch, recent: PagedCache) -> Tensor:
        """A row for each token, of use where the token ends a group."""
        if self.wgate is None:
            return self.norm(self.wkv(x))
        recent.append(batch, torch.cat([self.wkv(x), self.wgate(x)], -1))
        group = batch.positions[:, None] + torch.arange(1 - self.ratio, 1, device=x.device)
        slots = recent.visible(batch, group.clamp_min(-1))
        values, gates = recent.read(slots, torch.float32).chunk(2, -1)
        return self.norm((values * gates.masked_fill(slots[..., None] < 0, -torch.inf).softmax(1)).sum(1).to(x.dtype))


def in_blocks(scores: Tensor, size: int) -> Tensor:
    """[tokens, blocks, size]."""
    missing = -scores.shape[1] % size
    return (F.pad(scores, (0, missing), value=-torch.inf) if missing else scores).unflatten(1, (-1, size))


def best_blocks(scores: Tensor, last_row: Tensor, size: int, count: int) -> Tensor:
    """The blocks of `size` rows that hold the highest scores. The newest block, which may be part empty, is one."""
    peaks = in_blocks(scores, size).amax(-1)
    is_newest = torch.arange(peaks.shape[1], device=scores.device) == last_row[:, None] // size
    return peaks.masked_fill(is_newest, torch.inf).topk(count, sorted=False).indices.int()


def within_blocks(scores: Tensor, blocks: Tensor, size: int) -> Tensor:
    """The scores, with -inf outside these blocks."""
    scores = in_blocks(scores, size)
    is_kept = scores.new_zeros((len(blocks), scores.shape[1]), dtype=torch.bool).scatter(1, blocks.long(), True)
    return scores.masked_fill(~is_kept[..., None], -torch.inf).flatten(1)


class SharedIndexer(nn.Module):
    unquantized = ("weights_proj", "wk")

    def __init__(self, config: V41Config, layer: int) -> None:
        super().__init__()
        self.heads, self.width, self.topk = config.index_n_heads, config.index_head_dim, config.index_topk
        self.wq_b = Linear(config.q_lora_rank, self.heads * self.width)
        self.weights_proj = Linear(config.hidden_size, self.heads)
        if layer in config.kv_source_layer_ids:
            self.wk, self.k_norm = Linear(config.head_dim, self.width), RMSNorm(self.width, config.rms_norm_eps)
        self.block_size = config.candidate_block_size
        self.blocks = config.candidate_topk_blocks if layer == config.candidate_source_layer_id else 0
        self.picks = IndexPicks(self.topk, config.compress_ratios[layer])

    def forward(
        self, x: Tensor, q_latent: Tensor, places: Places, batch: Batch, keys: PagedCache, candidates: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The rows [tokens, topk] that each token attends to, with -1 for unused entries, and any new candidates."""
        q = rotate(self.wq_b(q_latent).unflatten(1, (self.heads, self.width)), places.angles)
        weights = self.weights_proj(x).float() * (self.heads * self.width) ** -0.5
        by_head = torch.einsum("thd,tsd->ths", q, keys.read(all_slots(keys, batch), x.dtype)).relu()
        scores = without_future((by_head * weights[:, :, None]).sum(1), places, -torch.inf)
        chosen = best_blocks(scores, places.last_row, self.block_size, self.blocks) if self.blocks else None
        if candidates is not None:
            scores = within_blocks(scores, candidates, self.block_size)
        best = scores.topk(self.topk, sorted=False).indices
        return self.picks(best.masked_fill(best > places.last_row[:, None], -1).int()), chosen


def _shared_cache(width: int, ratio: int, **keywords: Any) -> Rows:
    return Paged(width, **keywords) if ratio == 1 else Compressed(width, ratio, **keywords)


class SharedRowAttention(SinkAttention):
    def __init__(self, config: V41Config, layer: int) -> None:
        super().__init__(config)
        width, ratio = config.head_dim, config.compress_ratios[layer]
        self.compressor = Pooler(config, ratio) if layer in config.kv_source_layer_ids else None
        self.indexer = SharedIndexer(config, layer) if layer in config.index_source_layer_ids else None
        self.reads_shared_rows = ratio > 0

        as_stored: dict[str, Any] = {"holds": "keys_as_values", "tail": config.qk_rope_head_dim}
        self.cache = SharedCaches(Windowed(width, config.sliding_window, **as_stored))
        if self.compressor:
            is_last_source = not any(layer < later < config.num_hidden_layers for later in config.kv_source_layer_ids)
            has_blocks = is_last_source and config.candidate_source_layer_id is not None
            least = max(config.index_topk, config.candidate_topk_blocks * config.candidate_block_size * has_blocks)
            self.cache = self.cache._replace(
                rows=_shared_cache(width, ratio, **as_stored),
                keys=_shared_cache(config.index_head_dim, ratio, holds="index_keys", min_rows=least),
                recent=Windowed(2 * width, max(config.sliding_window, ratio), holds="exact") if ratio > 1 else None,
            )

    def window_rows(self, x: Tensor, angles: Angles) -> Tensor:
        return rotate(self.kv_norm(self.wkv(x)), angles)

    def forward(
        self, x: Tensor, places: Places, batch: Batch, cache: SharedCaches, picked: Picked
    ) -> tuple[Tensor, Picked]:
        """The result, and what this layer has picked anew."""
        q_latent, new = self.wq_a(x), Picked()
        cache.window.append(batch, self.window_rows(x, places.angles))
        q_latent = self.q_norm(q_latent)
        q = rotate(self.wq_b(q_latent).unflatten(1, (self.heads, -1)), places.angles)
        if self.compressor and self.indexer:
            latent = self.compressor(x, batch, cache.recent)
            cache.keys.append(batch, rotate(self.indexer.k_norm(self.indexer.wk(latent)), places.group_angles))
            cache.rows.append(batch, rotate(latent, places.group_angles))
        if self.indexer:
            picks, candidates = self.indexer(x, q_latent, places, batch, cache.keys, picked.candidates)
            picked = new = Picked(cache.rows.visible(batch, picks), candidates)

        seen = [(cache.window, cache.window.visible(batch))]
        if self.reads_shared_rows:
            seen.append((cache.rows, picked.slots))
        return self.attend(q, seen, places), new


class Engram(nn.Module):
    """The rows of a token's n-grams make a value, and a key for each stream. A stream that matches gets the value."""

    tp_plan: ClassVar = {"embed": "embedding_rowwise"} | dict.fromkeys(("wkv", "q_weight", "k_weight"), "whole")

    def __init__(self, config: V41Config, layer: int) -> None:
        super().__init__()
        self.table, self.eps = config.engram_layer_ids.index(layer), config.rms_norm_eps
        self.embed = LookupTable(config.engram_num_embeddings[self.table], config.engram_head_dim)
        rows = (config.engram_max_ngram_size - 1) * config.engram_n_heads
        self.wkv = Linear(rows * config.engram_head_dim, (config.hc_mult + 1) * config.hidden_size)
        self.q_weight, self.k_weight = (frozen(config.hc_mult, config.hidden_size) for _ in range(2))

    def normed(self, x: Tensor, weight: Tensor) -> Tensor:
        wide = x.float()
        return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps) * weight

    def forward(self, streams: Tensor, rows: Tensor) -> Tensor:
        projected = self.wkv(rows).unflatten(1, (-1, streams.shape[-1]))
        keys, value = projected[:, :-1], projected[:, -1:]
        products = self.normed(streams, self.q_weight) * self.normed(keys, self.k_weight)
        match = products.sum(-1, keepdim=True) * streams.shape[-1] ** -0.5
        root = match.abs().clamp_min(1e-6).sqrt()
        return (streams + torch.where(match < 0, -root, root).sigmoid() * value).to(streams.dtype)


class EarlyConnection(SinkhornConnection):
    """A block reads the streams under the gates that the block before it made, so it need not wait for its own."""

    def forward(self, result: Tensor, streams: MixedStreams) -> tuple[Tensor, MixedStreams]:  # type: ignore[override]
        values = streams.joined_by(result)
        mixes = self.project(values)
        return self.read(values, streams.gates), MixedStreams(values, self.gates(mixes), self.mixing(mixes))


class V41Block(nn.Module):
    """A result that enters or leaves is one rank's term of a sum, which is taken next to the streams' update."""

    compiled_methods = ("recall", "attend", "feed_forward")
    tp_plan: ClassVar = {"": "manual", "hc_attn": "whole", "hc_ffn": "whole"}  # the other parts have their own

    def __init__(self, config: V41Config, layer: int) -> None:
        super().__init__()
        sizes = config.hc_mult, config.hidden_size, config.hc_eps, config.rms_norm_eps, config.hc_sinkhorn_iters
        self.hc_attn, self.hc_ffn = EarlyConnection(*sizes), EarlyConnection(*sizes)
        self.attn_norm, self.ffn_norm = (RMSNorm(config.hidden_size, config.rms_norm_eps) for _ in range(2))
        self.engram = Engram(config, layer) if layer in config.engram_layer_ids else None
        self.attn, self.ratio = SharedRowAttention(config, layer), config.compress_ratios[layer]
        self.ffn = MoE(config, V4Router(config, is_hashed=False), shared_limit=config.swiglu_limit)  # type: ignore[arg-type]
        self.ranks = ALONE

    def recall(self, result: Tensor, streams: MixedStreams, rows: Tensor) -> Tensor:
        assert self.engram is not None
        return self.engram(streams.joined_by(self.ranks.sum(result)), rows)

    def attend(self, result: Tensor, streams: MixedStreams, *for_attention: Any) -> tuple[Tensor, MixedStreams, Picked]:
        x, streams = self.hc_attn(self.ranks.sum(result), streams)
        result, picked = self.attn(self.attn_norm(x), *for_attention)
        return result, streams, picked

    def feed_forward(self, result: Tensor, streams: MixedStreams, slots: Tensor) -> tuple[Tensor, MixedStreams]:
        x, streams = self.hc_ffn(self.ranks.sum(result), streams)
        return self.ffn(self.ffn_norm(x), slots, None), streams

    def forward(
        self,
        result: Tensor,
        streams: MixedStreams,
        ngrams: Ngrams | None,
        places: Places,
        batch: Batch,
        cache: SharedCaches,
        picked: Picked,
        keep: Selection,
    ) -> tuple[Tensor, MixedStreams, Picked, Tensor]:
        """Only the tokens to `keep` go on after attention. The last result is the streams as attention found them."""
        if ngrams is not None:
            values = self.recall(result, streams, ngrams.rows)
            result, streams = ngrams.no_result, MixedStreams(values, streams.gates, ngrams.no_mixing)
        result, entered, new = self.attend(result, streams, places, batch, cache, picked)
        picked = Picked(*(old if own is None else own for old, own in zip(picked, new)))
        result, entered, picked, slots = keep(result, entered, picked, batch.slots)
        return *self.feed_forward(result, entered, slots), picked, entered.values


class DSpark(nn.Module):
    """The drafter. Its windows hold rows made from the model's own streams, and then those of a block of drafts."""

    compiled_on_gpu = ("store_context",)
    unquantized = ("markov_head",)

    def __init__(self, config: V41Config) -> None:
        super().__init__()
        width, eps, own = config.hidden_size, config.rms_norm_eps, config.of_drafter()
        self.main_proj = Linear(len(config.dspark_target_layer_ids) * width, width)
        self.main_norm, self.norm = RMSNorm(width, eps), RMSNorm(width, eps)
        self.layers: Any = nn.ModuleList(V41Block(own, layer) for layer in range(own.num_hidden_layers))
        self.markov_embed = nn.Embedding(config.vocab_size, config.dspark_markov_rank)
        self.markov_head = Linear(config.dspark_markov_rank, config.vocab_size)

    def store_context(self, tapped: list[Tensor], angles: Angles, batch: Batch, caches: list[SharedCaches]) -> None:
        x = self.main_norm(self.main_proj(torch.cat([streams.mean(1) for streams in tapped], 1)))
        for rows, cache in zip([layer.attn.window_rows(x, angles) for layer in self.layers], caches):
            cache.window.append(batch, rows)


class DeepseekV41(nn.Module):
    config_class = V41Config
    compiled_on_gpu = ("begin", "begin_block", "look_up", "end")
    tp_plan: ClassVar = {"embed": "embedding_rowwise", "head": "colwise_gather_output"}
    unquantized = ("head",)
    checkpoint_aliases = ALIASES
    config_defaults: ClassVar = {"expert_dtype": "fp4"}

    def __init__(self, config: V41Config, mtp: bool = False) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        self.embed = nn.Embedding(config.vocab_size, width)
        self.rotary = Rotary(config.qk_rope_head_dim, config.rope_theta)
        self.compress_rotary = Rotary(config.qk_rope_head_dim, config.compress_rope_theta, config.yarn)
        self.ngrams = NgramHash(config) if config.engram_layer_ids else None
        self.layers: Any = nn.ModuleList(V41Block(config, layer) for layer in range(config.num_hidden_layers))
        self.ratios = tuple(sorted({0, *config.compress_ratios[: config.num_hidden_layers]}))
        # Past the last layer that makes rows, a token reaches later ones only through one window in each layer.
        last_source = max((i for i in config.kv_source_layer_ids if i < len(self.layers)), default=0)
        self.max_reach = (len(self.layers) - 1 - last_source) * (config.sliding_window - 1)
        self.norm = RMSNorm(width, config.rms_norm_eps)
        self.head = Linear(width, config.vocab_size)
        self.mtp: Any = DSpark(config) if mtp else None
        self.checkpoint_names = published_names(config.num_nextn_predict_layers)
        self.ignored_weights = [*IGNORED, r"^mtp\.\d+\.confidence_head\." if mtp else r"^mtp\."]
        self.ranks = ALONE

    def preset_format(self, name: str, format: str) -> str:
        """The published checkpoints have 4 bits only in the routed experts."""
        return format if ".experts." in name or not format.endswith("4") else "fp8_block_32x32"

    def places(self, positions: Tensor, ratio: int) -> Places:
        return Places.of(positions, self.compress_rotary if ratio else self.rotary, max(ratio, 1))

    def start(self, embedded: Tensor) -> tuple[Tensor, MixedStreams]:
        """Every stream holds the embedding, and the first block reads the first stream alone."""
        count = self.config.hc_mult
        result, (values, gates, identity) = MixedStreams.start(embedded[:, None].repeat(1, count, 1))
        reading = identity[:, 0] - self.config.hc_eps
        return result, MixedStreams(values, torch.stack([reading, gates[:, 1]], 1), identity)

    def begin(self, embedded: Tensor, positions: Tensor) -> tuple[Tensor, MixedStreams, dict[int, Places]]:
        return *self.start(embedded), {ratio: self.places(positions, ratio) for ratio in self.ratios}

    def look_up(self, tokens: Tensor, batch: Batch, cache: PagedCache) -> dict[int, Tensor]:
        """Each engram's rows side by side, by its layer. Like the embedding, they depend on token ids alone."""
        assert self.ngrams is not None
        rows, dtype = self.ngrams(tokens, batch, cache), self.embed.weight.dtype
        engrams = {i: layer.engram for i, layer in enumerate(self.layers) if layer.engram}
        return {i: engram.embed(rows[:, engram.table], dtype).flatten(1) for i, engram in engrams.items()}

    def end(self, result: Tensor, streams: MixedStreams, norm: RMSNorm) -> Tensor:
        return norm(self.layers[0].hc_attn.read(streams.joined_by(self.ranks.sum(result)), streams.gates))

    def hidden_states(self, tokens: Tensor, batch: Batch, caches: Sequence[Any]) -> Tensor:
        own = list(caches)
        ngram_rows = self.look_up(tokens, batch, own.pop(0)) if self.ngrams else {}
        result, streams, places = self.begin(self.embed(tokens), batch.positions)
        ngrams = {i: Ngrams(rows, result, streams.mixing) for i, rows in ngram_rows.items()}
        depth, source, picked = len(self.layers), SharedCaches(None), Picked()
        tapped: dict[int, Tensor] = {}
        targets = [min(i, depth - 1) for i in sorted(self.config.dspark_target_layer_ids)]  # `--layers` may drop some
        for i, (layer, cache) in enumerate(zip(self.layers, own)):
            source = cache if cache.rows else source
            reach = (depth - 1 - i) * (self.config.sliding_window - 1)  # of the layers after this one
            keep = batch.within(reach) if reach else Selection()  # the drafter reads the last layer's whole window
            inputs = ngrams.pop(i, None), places[layer.ratio], batch, source._replace(window=cache.window), picked
            result, streams, picked, entered = layer(result, streams, *inputs, keep)
            batch, places, ngrams, tapped = keep(batch, places, ngrams, tapped)
            if self.mtp and i in targets:
                tapped[i] = entered
        if self.mtp and own[depth:]:
            self.mtp.store_context([tapped[i] for i in targets], places[0].angles, batch, own[depth:])
        return batch.restore(self.end(result, streams, self.norm))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)

    def forward(self, tokens: Tensor, batch: Batch, caches: Sequence[Any]) -> Tensor:
        return self.logits(self.hidden_states(tokens, batch, caches))

    def begin_block(self, tokens: Tensor, positions: Tensor, size: int) -> tuple[Tensor, MixedStreams, Places, Tensor]:
        """The last result is, for each token, the position at which its block ends."""
        is_unknown = torch.arange(len(tokens), device=tokens.device) % size > 0
        embedded = self.embed(tokens.masked_fill(is_unknown, self.config.dspark_noise_token_id))
        ends = positions.view(-1, size).amax(1).repeat_interleave(size)
        return *self.start(embedded), self.places(positions, 0), ends

    def draft_block(self, tokens: Tensor, size: int, batch: Batch, caches: Sequence[SharedCaches]) -> Tensor:
        """Each token of a block sees the whole block, and the window before it."""
        result, streams, places, ends = self.begin_block(tokens, batch.positions, size)
        batch = batch._replace(positions=ends)
        for layer, cache in zip(self.mtp.layers, caches):
            wider = SharedCaches(dataclasses.replace(cache.window, window=cache.window.window + size))
            result, streams, _, _ = layer(result, streams, None, places, batch, wider, Picked(), Selection())
        return self.end(result, streams, self.mtp.norm)

    def draft_bias(self, previous: Tensor) -> Tensor:
        return self.mtp.markov_head(self.mtp.markov_embed(previous))
