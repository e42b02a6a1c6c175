"""What ranks exchange, as mixins around a module's own `forward`. They are traced with it, so the passes see them."""

from typing import Any

from torch import Tensor, nn

from ..layers.feed_forward import ExpertShare
from ..ranks import Ranks


def _side_by_side(ranks: Ranks, share: Tensor, width: int) -> Tensor:
    """Every rank's columns, without those past the end."""
    return ranks.gather(share[None]).movedim(0, -2).flatten(-2)[..., :width]


class SummedOverRanks(nn.Module):
    """Of several results, the first is summed."""

    tp_sum_ranks: Ranks

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        result = super().forward(*args, **kwargs)
        if isinstance(result, tuple):
            return self.tp_sum_ranks.sum(result[0]), *result[1:]
        return self.tp_sum_ranks.sum(result)


class HeldBySeveral(nn.Module):
    """Several ranks hold the same piece, and each adds it to the sum."""

    tp_copies: int

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return super().forward(*args, **kwargs) / self.tp_copies


class EmbeddingShare(nn.Module):
    tp_ranks: Ranks
    num_embeddings: int

    def forward(self, tokens: Tensor, *more: Any) -> Tensor:
        rows = self.num_embeddings
        elsewhere = tokens[..., None] // rows != self.tp_ranks.rank
        return self.tp_ranks.sum(super().forward(tokens % rows, *more).masked_fill(elsewhere, 0))


class GatheredColumns(nn.Module):
    tp_ranks: Ranks
    tp_width: int

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return _side_by_side(self.tp_ranks, super().forward(*args, **kwargs), self.tp_width)


class WholeLogits(nn.Module):
    """For a model whose `logits` may multiply by the share of a weight itself, and call no module that gathers."""

    tp_vocabulary_shares: tuple[int, ...]
    ranks: Ranks
    config: Any

    def logits(self, hidden: Tensor) -> Tensor:
        logits = super().logits(hidden)  # type: ignore[misc]
        if logits.shape[-1] not in self.tp_vocabulary_shares:
            return logits
        return _side_by_side(self.ranks, logits, self.config.vocab_size)


def _picks_and_weights(module: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> tuple[Tensor, ...]:
    """The arguments of a module of experts, all by position: the tokens, then picks and weights in either order."""
    return *args, *(kwargs[name] for name in module.tp_argument_names[len(args) :])


class DealtExperts(ExpertShare):
    """The module's own `forward` sees only picks among the experts that this rank holds."""

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        x, second, third = _picks_and_weights(self, args, kwargs)
        if second.is_floating_point():
            return super().forward(x, *self.own_picks(second, third))
        weights, experts = self.own_picks(third, second)
        return super().forward(x, experts, weights)


class SentToPeers(nn.Module):
    """Tokens go to the ranks that hold their experts, and the results come back."""

    tp_peers: Ranks
    held: range

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        x, second, third = _picks_and_weights(self, args, kwargs)
        weights_first = second.is_floating_point()
        weights, experts = (second, third) if weights_first else (third, second)
        x, weights, experts = self.tp_peers.dispatch(x, weights, experts, len(self.held))
        results = super().forward(x, weights, experts) if weights_first else super().forward(x, experts, weights)
        return self.tp_peers.combine(results, experts, len(self.held))
