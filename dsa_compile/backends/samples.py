"""Random arguments for every op at a model's sizes, for checking and tuning kernels."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..formats.arrangements import traits_of, without
from ..formats.caches import CacheLayout, Pages, locate
from ..formats.fp8 import cdiv
from ..formats.weights import PLAIN, Weight, describe
from ..ops import attention, experts, indexer, linear, rows
from ..ops.formula import SWIGLU
from ..ops.op import Op, chunks
from ..ops.partial import Partial
from .table import DECODE_TOKENS
from .targets import fp8_layouts
from .tuning import column_splits

Case = tuple[Op, tuple[Any, ...]]


def fill(cache: Pages) -> None:
    """Unit normal rows in every slot."""
    for pages in chunks(len(cache.data), cache.layout.page_size * cache.layout.width):
        part = cache.data[pages]
        values = torch.randn(*part.shape[:2], cache.layout.width, device=part.device)
        for field, content in zip(cache.layout.fields(part), cache.layout.encode(values)):
            field.copy_(content.reshape(field.shape))


def random_weight(shape: Sequence[int], format: str, dtype: torch.dtype, device: torch.device) -> Weight:
    *lead, count, columns = shape
    if lead and device.type == "meta":
        one = random_weight(shape[-2:], format, dtype, device)
        return Weight(*(None if t is None else t.new_empty((*lead, *t.shape)) for t in one[:3]), format)  # type: ignore
    if lead:
        parts = zip(*(random_weight(shape[1:], format, dtype, device)[:3] for _ in range(lead[0])))
        return Weight(*(None if part[0] is None else torch.stack(part) for part in parts), format)  # type: ignore
    values = torch.randn(count, columns, dtype=dtype, device=device) * columns**-0.5
    if format != PLAIN:  # blocks of different size show up a misplaced scale
        spec = describe(format)
        gains = 0.5 + torch.rand(spec.scale_shape(count, columns), device=device)
        gains = gains.repeat_interleave(spec.block_rows, 0)[:count]
        values = values * gains.repeat_interleave(spec.block_columns, 1)[:, :columns]
    return Weight.encode(values, format)


def gate_and_up(both: Weight, up_first: bool) -> tuple[Weight, Weight]:
    """The halves of a weight [experts, 2, rows, columns]."""
    if "one_scale" in traits_of(both.format) and both.tensor_scale is not None:
        both.tensor_scale[:, 1] = both.tensor_scale[:, 0]
    a, b = (Weight._make([*(t if t is None else t[:, i] for t in both[:3]), both.format]) for i in (0, 1))
    return (b, a) if up_first else (a, b)


@dataclass
class Samples:
    """`sizes` is a model's config. The tokens are the last ones of `requests` contexts of `context` positions."""

    sizes: Any
    tokens: int
    context: int
    device: torch.device
    requests: int = 1
    format: str = "fp8_block"
    fp8_cache: bool = True
    page_size: int = 64
    dtype: torch.dtype = torch.bfloat16
    target: str = "sm90"  # for the layouts of FP8 caches

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=dtype or self.dtype)

    def weight(self, *shape: int, format: str | None = None) -> Weight:
        return random_weight(shape, without("up_first", format or self.format), self.dtype, self.device)

    @functools.cached_property
    def where(self) -> indexer.Context:
        pages, each = cdiv(self.context, self.page_size), cdiv(self.tokens, self.requests)
        table = torch.randperm(self.requests * pages, device=self.device).int().view(self.requests, pages)
        index = torch.arange(self.tokens, device=self.device)
        return indexer.Context(table, index // each, (self.context - each + index % each).clamp_min(0))

    def _cache(self, layout: CacheLayout) -> Pages:
        layout = layout if self.fp8_cache else layout.unquantized()
        dtype = torch.uint8 if self.fp8_cache else self.dtype
        shape = self.where.block_table.numel(), self.page_size, layout.row_size
        cache = Pages(torch.empty(shape, dtype=dtype, device=self.device), layout)
        fill(cache)
        return cache

    @property
    def _layouts(self) -> tuple[CacheLayout, CacheLayout]:
        return fp8_layouts(self.target, self.page_size).at(self.sizes, self.page_size)

    def latent_cache(self) -> Pages:
        return self._cache(self._layouts[0])

    def key_cache(self) -> Pages:
        return self._cache(self._layouts[1])

    def rotation(self, start: int, interleaved: bool) -> rows.Rotation:
        angles = self.normal(self.tokens, self.sizes.qk_rope_head_dim // 2, dtype=torch.float32) * 3
        return rows.Rotation(angles.cos(), angles.sin(), interleaved, start, self.sizes.qk_rope_head_dim)

    def norm(self, width: int, centered: bool = False) -> rows.Norm:
        return rows.Norm(1 + self.normal(width) / 4, self.normal(width) / 4 if centered else None, 1e-6, centered)

    def head_rows(self, values: bool) -> linear.HeadRows:
        heads, nope, value = self.sizes.num_attention_heads, self.sizes.qk_nope_head_dim, self.sizes.v_head_dim
        weight = self.weight(heads * (nope + value), self.sizes.kv_lora_rank)
        return linear.HeadRows(weight, heads, nope if values else 0, value if values else nope)

    def projection(self) -> linear.Projection:
        """It gives FP8 where the next GEMM would take that."""
        rows = self.head_rows(True)
        return linear.Projection(rows, rows.weight.base == "fp8_block" and rows.size % 128 == 0)

    def _row_jobs(self, splits: int) -> list[rows.Row]:
        s = self.sizes
        widths = [s.q_lora_rank, s.kv_lora_rank, s.qk_rope_head_dim, s.index_head_dim]
        source = (
            self.normal(splits, self.tokens, sum(widths), dtype=torch.float32)
            if splits
            else self.normal(self.tokens, sum(widths))
        )
        q, latent, tail, key = (Partial(x, self.dtype) if splits else x for x in source.split(widths, -1))
        slots = locate(*self.where[:2], self.where.positions[:, None], self.page_size)[:, 0].long()
        slots[2::3] = -1
        turns = self.rotation(widths[1], True), self.rotation(0, s.indexer_rope_interleave)
        latent_write: Any = {"tail": rows.Row(tail, self.dtype), "rotation": turns[0], "cache": self.latent_cache()}
        return [
            self.norm(widths[0]).row(q, self.dtype, emits=("fp8",)),
            self.norm(widths[1]).row(latent, self.dtype, slots=slots, **latent_write),
            self.norm(widths[3], True).row(key, self.dtype, slots=slots, rotation=turns[1], cache=self.key_cache()),
        ]

    def _silu_mul(self) -> Case:
        gate, up = self.normal(self.tokens, 2 * self.sizes.intermediate_size).chunk(2, 1)
        return rows.quantize_activations, (rows.Row(gate, self.dtype, (up,), SWIGLU, emits=("fp8",)),)

    def gemm(self, count: int, columns: int) -> Case:
        return linear.quantized_linear, (self.normal(self.tokens, columns), self.weight(count, columns), None)

    def _first_gemm(self) -> Case:
        s, x = self.sizes, self.normal(self.tokens, self.sizes.hidden_size)
        count = s.index_head_dim + s.q_lora_rank + s.kv_lora_rank + s.qk_rope_head_dim
        side = linear.Side(x, self.weight(s.index_n_heads, s.hidden_size, format=PLAIN).data)
        return linear.split_linear, (x, self.weight(count, s.hidden_size), side, column_splits(count, s.hidden_size))

    def _router_gemm(self) -> Case:
        shape = self.sizes.n_routed_experts, self.sizes.hidden_size
        splits = column_splits(*shape) if self.tokens <= DECODE_TOKENS else 1
        return linear.split_linear, (
            self.normal(self.tokens, shape[1]),
            self.weight(*shape, format=PLAIN),
            None,
            splits,
        )

    def _queries(self) -> indexer.Queries:
        s = self.sizes
        q, weights = (
            self.normal(self.tokens, s.index_n_heads, s.index_head_dim),
            self.normal(self.tokens, s.index_n_heads),
        )
        return indexer.Queries(q, weights, 0.01, self.rotation(0, s.indexer_rope_interleave))

    def _scores(self) -> Tensor:
        return self.normal(self.tokens, self.where.block_table.shape[1] * self.page_size, dtype=torch.float32)

    def _attention(self, project: bool) -> Case:
        s, cache = self.sizes, self.latent_cache()
        slots = indexer.topk.formula(self._scores(), self.where, self.page_size, s.index_topk)[1]
        q = self.normal(self.tokens, s.num_attention_heads, cache.layout.width)
        projection = self.projection() if project else None
        return attention.sparse_mla, (q, attention.Selected(cache, slots, s.kv_lora_rank), 0.1, projection)

    def _absorb(self) -> Case:
        s = self.sizes
        q = self.normal(self.tokens, s.num_attention_heads, s.qk_nope_head_dim + s.qk_rope_head_dim)
        nope, rope = q.split([s.qk_nope_head_dim, s.qk_rope_head_dim], -1)
        return linear.absorb_query, (nope, self.head_rows(False), rope, self.rotation(0, True), None)

    def _route(self) -> Case:
        s = self.sizes
        logits, bias = (
            self.normal(*shape, s.n_routed_experts, dtype=torch.float32) for shape in ((2, self.tokens), ())
        )
        return experts.route, (
            Partial(logits, torch.float32),
            bias / 10,
            experts.Routing(s.num_experts_per_tok, s.n_group, s.topk_group, 2.5, True, 1e-20),
        )

    def _moe(self, with_shared: bool) -> Case:
        s = self.sizes
        count, inner, width = s.n_routed_experts, s.moe_intermediate_size, s.hidden_size
        gate, up = gate_and_up(self.weight(count, 2, inner, width), "up_first" in traits_of(self.format))
        shared = experts.Mlp(self.weight(inner, width), self.weight(inner, width), self.weight(width, inner))
        weights, ids = torch.rand(self.tokens, count, device=self.device).topk(s.num_experts_per_tok)
        weights[2::3, 0] = 0
        routed = experts.Mlp(gate, up, self.weight(count, width, inner))
        return experts.moe, (self.normal(self.tokens, width), ids, weights, routed, shared if with_shared else None)

    def cases(self) -> dict[str, Callable[[], Case]]:
        """The op calls of one layer, each made on demand."""
        s, t, normal = self.sizes, self.tokens, self.normal
        width, heads = s.hidden_size, s.num_attention_heads
        queries = heads * (s.qk_nope_head_dim + s.qk_rope_head_dim) + s.index_n_heads * s.index_head_dim
        return {
            "add + norm": lambda: (
                rows.fused_norm,
                (self.norm(width).row(normal(t, width), self.dtype, normal(t, width), emits=("value", "fp8")),),
            ),
            "first GEMM": self._first_gemm,
            "row group": lambda: (rows.row_group, tuple(self._row_jobs(splits=3))),
            "latent write": lambda: (rows.cache_write, (self._row_jobs(splits=0)[1],)),
            "key write": lambda: (rows.cache_write, (self._row_jobs(splits=0)[2],)),
            "query GEMM": lambda: self.gemm(queries, s.q_lora_rank),
            "indexer": lambda: (
                indexer.indexer,
                (self._queries(), self.key_cache(), self.where, s.index_topk),
            ),
            "dense scores": lambda: (
                indexer.index_scores,
                (*(x[None] for x in self._queries()[:2]), normal(1, self.context, s.index_head_dim), 0.01),
            ),
            "top-k": lambda: (indexer.topk, (self._scores(), self.where, self.page_size, s.index_topk)),
            "absorb": self._absorb,
            "attention": lambda: self._attention(project=False),
            "attention + values": lambda: self._attention(project=True),
            "values": lambda: (linear.project_values, (normal(t, heads, s.kv_lora_rank), self.projection())),
            "output GEMM": lambda: self.gemm(width, heads * s.v_head_dim),
            "SiLU-mul": self._silu_mul,
            "router GEMM": self._router_gemm,
            "routing": self._route,
            "experts": lambda: self._moe(with_shared=True),
            "routed experts": lambda: self._moe(with_shared=False),
        }
