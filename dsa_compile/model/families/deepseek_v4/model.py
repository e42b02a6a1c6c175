"""DeepSeek-V4. Each token attends to a short window, and to compressed rows that stand for all that came before."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....ops.batch import Batch
from ....ops.storage import PagedCache
from ...caches import Compressed, Windowed
from ...layers import Angles, FixedDtypes, Linear, MoE, RMSNorm, Rotary, frozen, hadamard, rope
from ...layers.hyper_connections import MixedStreams, SinkhornConnection, StreamReader
from ...picks import ExpertPicks, IndexPicks
from ...ranks import ALONE
from .config import SPARSE, WINDOW, V4Config
from .weight_names import ALIASES, PUBLISHED


class Places(NamedTuple):
    """What follows from each token's position, for all the layers that compress by one ratio."""

    angles: Angles
    angles_back: Angles
    group_angles: Angles  # of the first token of its group
    last_row: Tensor  # the newest compressed row, or -1

    @staticmethod
    def of(positions: Tensor, rotary: Rotary, ratio: int) -> "Places":
        cos, sin = rotary(positions)
        return Places((cos, sin), (cos, -sin), rotary(positions // ratio * ratio), (positions + 1) // ratio - 1)


class AttentionCaches(NamedTuple):
    """A compressor keeps `recent` tokens' projections until their group is complete."""

    window: Any
    compressed: Any = None
    recent: Any = None
    keys: Any = None
    recent_keys: Any = None


def rotate(x: Tensor, angles: Angles) -> Tensor:
    """RoPE on a head's last columns."""
    start = x.shape[-1] - 2 * angles[0].shape[-1]
    return torch.cat([x[..., :start], rope(x[..., start:], angles, interleaved=True)], -1)


def all_slots(cache: PagedCache, batch: Batch) -> Tensor:
    """For each token, those of all the pages of its request."""
    return cache.locate(batch.of(cache).block_table, batch.requests)


def without_future(by_row: Tensor, places: Places, fill: float) -> Tensor:
    return by_row.masked_fill(torch.arange(by_row.shape[1], device=by_row.device) > places.last_row[:, None], fill)


class Compressor(FixedDtypes):
    """One row for every `ratio` tokens: in each column, their values weighted by a softmax of their gates.

    It looks back over one or two `groups`, and a token has a value and a gate for each turn that it takes.
    """

    unquantized = ("wkv", "wgate")

    def __init__(self, config: V4Config, width: int, ratio: int, groups: int) -> None:
        super().__init__()
        self.width, self.ratio, self.groups = width, ratio, groups
        self.wkv, self.wgate = (Linear(config.hidden_size, groups * width) for _ in range(2))
        self.ape = frozen(ratio, groups * width, dtype=torch.float32)  # added to the gates, by place in the group
        self.norm = RMSNorm(width, config.rms_norm_eps)

    def recent(self) -> Windowed:
        return Windowed(2 * self.groups * self.width, self.groups * self.ratio, holds="exact")

    def remember(self, x: Tensor, batch: Batch, recent: PagedCache) -> None:
        recent.append(batch, torch.cat([self.wkv(x), self.wgate(x)], -1))

    def forward(self, places: Places, batch: Batch, recent: PagedCache, dtype: torch.dtype) -> Tensor:
        """A row for each token that it remembers, of use where the token ends a group."""
        slots = recent.visible(batch)
        rows = recent.read(slots, torch.float32).view(-1, self.groups, self.ratio, 2, self.groups, self.width)
        values, gates = (torch.cat([rows[:, i, :, half, i] for i in range(self.groups)], 1) for half in (0, 1))
        gates = gates + torch.cat(self.ape.chunk(self.groups, 1))
        pooled = (values * gates.masked_fill(slots[..., None] < 0, -torch.inf).softmax(1)).sum(1)
        return rotate(self.norm(pooled.to(dtype)), places.group_angles)


class CompressedIndexer(nn.Module):
    hadamard: Tensor
    unquantized = ("weights_proj",)

    def __init__(self, config: V4Config, ratio: int) -> None:
        super().__init__()
        self.heads, self.width, self.topk = config.index_n_heads, config.index_head_dim, config.index_topk
        self.wq_b = Linear(config.q_lora_rank, self.heads * self.width)
        self.weights_proj = Linear(config.hidden_size, self.heads)
        self.compressor = Compressor(config, self.width, ratio, groups=2)
        self.picks = IndexPicks(self.topk, ratio)
        self.register_buffer("hadamard", hadamard(self.width).bfloat16(), persistent=False)

    def spread(self, x: Tensor, keys: PagedCache) -> Tensor:
        """In FP4 a large channel would drown its neighbours, so queries and keys are mixed. Their products stay."""
        return x @ self.hadamard.to(x.dtype) if keys.layout.kind == "fp4_keys" else x

    def forward(self, x: Tensor, q_latent: Tensor, places: Places, batch: Batch, cache: AttentionCaches) -> Tensor:
        """The compressed rows [tokens, topk] that each token attends to, with -1 for unused entries."""
        new_keys = self.compressor(places, batch, cache.recent_keys, x.dtype)
        cache.keys.append(batch, self.spread(new_keys, cache.keys))
        q = self.spread(rotate(self.wq_b(q_latent).unflatten(1, (self.heads, self.width)), places.angles), cache.keys)
        keys = cache.keys.read(all_slots(cache.keys, batch), x.dtype)  # [tokens, rows, width]
        weights = self.weights_proj(x).float() * (self.heads * self.width) ** -0.5
        scores = (torch.einsum("thd,tsd->ths", q, keys).relu() * weights[:, :, None]).sum(1)
        best = without_future(scores, places, -torch.inf).topk(self.topk, sorted=False).indices
        return self.picks(best.masked_fill(best > places.last_row[:, None], -1).int())


class SinkAttention(FixedDtypes):
    """All heads share each row, which is both key and value. So a result's last columns are rotated back."""

    tp_plan: ClassVar = dict.fromkeys(("heads", "groups", "attn_sink", "wq_b", "wo_a"), "colwise") | {"wo_b": "rowwise"}
    tp_plan |= dict.fromkeys(("wq_a", "wkv", "compressor", "indexer"), "whole")

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.heads, self.groups, self.eps = config.num_attention_heads, config.o_groups, config.rms_norm_eps
        width = config.head_dim
        self.wq_a, self.wkv = Linear(config.hidden_size, config.q_lora_rank), Linear(config.hidden_size, width)
        self.q_norm, self.kv_norm = RMSNorm(config.q_lora_rank, self.eps), RMSNorm(width, self.eps)
        self.wq_b = Linear(config.q_lora_rank, self.heads * width)
        self.attn_sink = frozen(self.heads, dtype=torch.float32)
        self.wo_a = Linear(self.heads // self.groups * width, self.groups * config.o_lora_rank)
        self.wo_b = Linear(self.groups * config.o_lora_rank, config.hidden_size)

    def attend(self, q: Tensor, seen: list[tuple[PagedCache, Tensor]], places: Places) -> Tensor:
        """One softmax over these slots of these caches, and the output projection."""
        rows = torch.cat([source.read(slots, q.dtype) for source, slots in seen], 1)  # [tokens, rows, width]
        unused = torch.cat([slots for _, slots in seen], 1)[:, None] < 0
        scores = (torch.einsum("thc,tkc->thk", q, rows).float() * q.shape[-1] ** -0.5).masked_fill(unused, -torch.inf)
        sinks = self.attn_sink[:, None].expand(len(q), -1, 1)  # one more logit, which brings no value
        shares = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
        mixed = rotate(torch.einsum("thk,tkc->thc", shares.to(q.dtype), rows), places.angles_back)

        by_group = self.wo_a.matrix("weight", q.dtype).unflatten(0, (self.groups, -1))
        return self.wo_b(torch.einsum("tgc,grc->tgr", mixed.view(len(q), self.groups, -1), by_group).flatten(1))


class WindowAttention(SinkAttention):
    def __init__(self, config: V4Config, kind: str) -> None:
        super().__init__(config)
        width, ratio = config.head_dim, config.ratio(kind)
        self.compressor = Compressor(config, width, ratio, groups=2 if kind == SPARSE else 1) if ratio else None
        self.indexer = CompressedIndexer(config, ratio) if kind == SPARSE else None

        rows: dict[str, Any] = {"holds": "keys_as_values", "tail": config.qk_rope_head_dim}
        caches: list[Any] = [Windowed(width, config.sliding_window, **rows)]
        if self.compressor:
            caches += Compressed(width, ratio, **rows), self.compressor.recent()
        if self.indexer:
            keys = Compressed(config.index_head_dim, ratio, holds="index_keys", min_rows=config.index_topk)
            caches += keys, self.indexer.compressor.recent()
        self.cache = AttentionCaches(*caches)

    def forward(self, x: Tensor, places: Places, batch: Batch, cache: AttentionCaches) -> Tensor:
        q_latent, row = self.wq_a(x), self.wkv(x)
        if self.compressor:
            self.compressor.remember(x, batch, cache.recent)
        if self.indexer:
            self.indexer.compressor.remember(x, batch, cache.recent_keys)
        cache.window.append(batch, rotate(self.kv_norm(row), places.angles))
        q_latent = self.q_norm(q_latent)
        q = self.wq_b(q_latent).unflatten(1, (self.heads, -1)).float()
        q = rotate((q * torch.rsqrt(q.square().mean(-1, keepdim=True) + self.eps)).to(x.dtype), places.angles)

        seen = [(cache.window, cache.window.visible(batch))]
        if self.compressor:
            new_rows = self.compressor(places, batch, cache.recent, x.dtype)
            if self.indexer:
                slots = cache.compressed.visible(batch, self.indexer(x, q_latent, places, batch, cache))
            else:
                slots = without_future(all_slots(cache.compressed, batch), places, -1)
            cache.compressed.append(batch, new_rows)
            seen.append((cache.compressed, slots))
        return self.attend(q, seen, places)


class V4Router(FixedDtypes):
    """The router. In the first layers a table gives each token id its experts, and the scores only weigh them."""

    tid2eid: Tensor
    float32_if_stored_so = ("weight",)

    def __init__(self, config: V4Config, is_hashed: bool) -> None:
        super().__init__()
        self.k, self.scale, count = config.num_experts_per_tok, config.routed_scaling_factor, config.n_routed_experts
        self.weight = frozen(count, config.hidden_size)
        self.bias = None if is_hashed else frozen(count, dtype=torch.float32)
        if is_hashed:  # the experts take turns, until a checkpoint's table is loaded
            self.register_buffer("tid2eid", torch.arange(config.vocab_size * self.k).view(-1, self.k) % count)
        self.picks = ExpertPicks(self.k, count)

    def has_model_dtype(self, name: str) -> bool:
        return name == "weight" and self.weight.dtype != torch.float32

    def forward(self, x: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        scores = F.softplus(F.linear(x.float(), self.weight.float())).sqrt()
        experts = self.picks(self.tid2eid[tokens] if self.bias is None else (scores + self.bias).topk(self.k).indices)
        weights = scores.gather(1, experts)
        return weights / (weights.sum(-1, keepdim=True) + 1e-20) * self.scale, experts


class V4Block(nn.Module):
    """A result that enters or leaves is one rank's term of a sum, which is taken next to the streams' update."""

    compiled_methods: tuple[str, ...] = ("attend", "feed_forward")
    tp_plan: ClassVar = {"": "manual", "hc_attn": "whole", "hc_ffn": "whole"}  # the other parts have their own

    def __init__(self, config: V4Config, kind: str, is_hashed: bool) -> None:
        super().__init__()
        sizes = config.hc_mult, config.hidden_size, config.hc_eps, config.rms_norm_eps, config.hc_sinkhorn_iters
        self.hc_attn, self.hc_ffn = SinkhornConnection(*sizes), SinkhornConnection(*sizes)
        self.attn_norm, self.ffn_norm = (RMSNorm(config.hidden_size, config.rms_norm_eps) for _ in range(2))
        self.attn, self.ratio = WindowAttention(config, kind), config.ratio(kind)
        self.ffn = MoE(config, V4Router(config, is_hashed), shared_limit=config.swiglu_limit)
        self.ranks = ALONE

    def attend(
        self, result: Tensor, streams: MixedStreams, places: Places, batch: Batch, cache: AttentionCaches
    ) -> tuple[Tensor, MixedStreams]:
        x, streams = self.hc_attn(self.ranks.sum(result), streams)
        return self.attn(self.attn_norm(x), places, batch, cache), streams

    def feed_forward(
        self, result: Tensor, streams: MixedStreams, tokens: Tensor, slots: Tensor
    ) -> tuple[Tensor, MixedStreams]:
        x, streams = self.hc_ffn(self.ranks.sum(result), streams)
        return self.ffn(self.ffn_norm(x), slots, tokens), streams

    def forward(
        self,
        result: Tensor,
        streams: MixedStreams,
        tokens: Tensor,
        places: Places,
        batch: Batch,
        cache: AttentionCaches,
    ) -> tuple[Tensor, MixedStreams]:
        return self.feed_forward(*self.attend(result, streams, places, batch, cache), tokens, batch.slots)


class V4Drafter(V4Block):
    """The checkpoint's extra layer: from a token's last streams and the token after it, the next streams."""

    compiled_on_gpu = ("join",)
    tp_plan: ClassVar = V4Block.tp_plan | dict.fromkeys(("e_proj", "h_proj", "hc_head"), "whole")

    def __init__(self, config: V4Config) -> None:
        super().__init__(config, WINDOW, is_hashed=False)
        width, eps = config.hidden_size, config.rms_norm_eps
        self.enorm, self.hnorm, self.norm = (RMSNorm(width, eps) for _ in range(3))
        self.e_proj, self.h_proj = Linear(width, width), Linear(width, width)
        self.hc_head = StreamReader(config.hc_mult, width, config.hc_eps, eps)

    def join(self, embedded: Tensor, previous: Tensor, positions: Tensor) -> tuple[Tensor, MixedStreams]:
        embedded = self.e_proj(self.enorm(embedded.masked_fill(positions[:, None] == 0, 0)))
        previous = self.h_proj(self.hnorm(previous.reshape(-1, embedded.shape[1])))
        return MixedStreams.start(previous.unflatten(0, (len(embedded), -1)) + embedded[:, None])


class DeepseekV4(nn.Module):
    """With a drafter, a hidden state is all of a token's streams side by side, since that is what it reads."""

    config_class = V4Config
    compiled_on_gpu = ("begin", "end", "places", "collapse", "draft_collapse")
    tp_plan: ClassVar = {"embed": "embedding_rowwise", "head": "colwise_gather_output"}
    unquantized = ("head",)
    checkpoint_names, checkpoint_aliases = PUBLISHED, ALIASES
    config_defaults: ClassVar = {"expert_dtype": "fp4"}  # the first published configs leave it unsaid

    def __init__(self, config: V4Config, mtp: bool = False) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        self.embed = nn.Embedding(config.vocab_size, width)
        self.rotary = Rotary(config.qk_rope_head_dim, config.rope_theta)
        self.compress_rotary = Rotary(config.qk_rope_head_dim, config.compress_rope_theta, config.yarn)
        kinds = config.layer_types[: config.num_hidden_layers]
        self.layers = nn.ModuleList(V4Block(config, kind, i < config.num_hash_layers) for i, kind in enumerate(kinds))
        self.ratios = tuple(sorted(set(map(config.ratio, kinds))))
        self.hc_head = StreamReader(config.hc_mult, width, config.hc_eps, config.rms_norm_eps)
        self.norm = RMSNorm(width, config.rms_norm_eps)
        self.head = Linear(width, config.vocab_size)
        self.mtp = V4Drafter(config) if mtp else None
        self.ignored_weights = [r"^mtp\.(?!0\.)|^mtp\.0\.(emb|head)\." if mtp else r"^mtp\."]
        self.ranks = ALONE

    def preset_format(self, name: str, format: str) -> str:
        """The published checkpoints have 4 bits only in the routed experts."""
        return format if ".experts." in name or not format.endswith("4") else "fp8_block"

    def places(self, positions: Tensor, ratio: int) -> Places:
        return Places.of(positions, self.compress_rotary if ratio else self.rotary, max(ratio, 1))

    def begin(self, embedded: Tensor, positions: Tensor) -> tuple[Tensor, MixedStreams, dict[int, Places]]:
        places = {ratio: self.places(positions, ratio) for ratio in self.ratios}
        return *MixedStreams.start(embedded[:, None].repeat(1, self.config.hc_mult, 1)), places

    def end(self, result: Tensor, streams: MixedStreams) -> Tensor:
        values = streams.joined_by(self.ranks.sum(result))
        return values.flatten(1) if self.mtp else self.collapse(values)

    def hidden_states(self, tokens: Tensor, batch: Batch, caches: Sequence[AttentionCaches]) -> Tensor:
        result, streams, places = self.begin(self.embed(tokens), batch.positions)
        for layer, cache in zip(self.layers, caches):
            result, streams = layer(result, streams, tokens, places[layer.ratio], batch, cache)  # type: ignore[index]
        return self.end(result, streams)

    def collapse(self, streams: Tensor) -> Tensor:
        return self.norm(self.hc_head(streams.flatten(1)))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(self.collapse(hidden.unflatten(1, (self.config.hc_mult, -1))) if self.mtp else hidden)

    def forward(self, tokens: Tensor, batch: Batch, caches: Sequence[AttentionCaches]) -> Tensor:
        return self.logits(self.hidden_states(tokens, batch, caches))

    def draft(
        self, tokens: Tensor, hidden: Tensor, picks: Tensor | None, batch: Batch, caches: Sequence[AttentionCaches]
    ) -> tuple[Tensor, Tensor]:
        """The drafter has no indexer, so it picks nothing."""
        assert self.mtp is not None
        result, streams = self.mtp.join(self.embed(tokens), hidden, batch.positions)
        result, streams = self.mtp(result, streams, tokens, self.places(batch.positions, 0), batch, caches[-1])
        return self.end(result, streams), tokens.new_empty(len(tokens), 0)

    def draft_collapse(self, streams: Tensor) -> Tensor:
        assert self.mtp is not None
        return self.mtp.norm(self.mtp.hc_head(streams.flatten(1)))

    def draft_logits(self, hidden: Tensor) -> Tensor:
        return self.head(self.draft_collapse(hidden.unflatten(1, (self.config.hc_mult, -1))))
