"""Which rows of its tables stand for the n-grams that end at a token.

No checkpoint holds the hash's constants. They follow from config.json and the tokenizer, by the rules of training.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ....formats.errors import DsaError
from ....ops.batch import Batch
from ....ops.storage import PagedCache
from ...caches import Windowed
from .config import V41Config

SEED_STEP = 10007  # a layer's multipliers are drawn from this times its number
DIGITS = 8  # of an id in the cache, four bits each, which every float type holds exactly


@functools.lru_cache(maxsize=1)
def _spelling_classes(tokenizer_json: str) -> list[int]:
    """For each token a number, the same for those that differ only in case, accents or white space."""
    from tokenizers import Regex, Tokenizer, normalizers

    tokenizer, strip = Tokenizer.from_str(tokenizer_json), normalizers.Strip()
    steps = normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()
    simplify = normalizers.Sequence([*steps, normalizers.Replace(Regex("[ \t\r\n]+"), " ")])

    def spelling(token: int) -> str:
        text = tokenizer.decode([token], skip_special_tokens=False)
        if "\N{REPLACEMENT CHARACTER}" in text:  # only some of a character's bytes
            return str(tokenizer.id_to_token(token))
        simple = simplify.normalize_str(text)
        return simple if simple == " " else strip.normalize_str(simple) or text

    numbers: dict[str, int] = {}
    return [numbers.setdefault(spelling(token), len(numbers)) for token in range(tokenizer.get_vocab_size())]


def token_classes(config: V41Config) -> Tensor:
    """The id under which each token is hashed. A preset has no tokenizer, so its tokens take turns."""
    count, file = config.engram_compressed_vocab_size, Path(config._name_or_path, "tokenizer.json")
    if not config._name_or_path:
        return torch.arange(config.vocab_size) % count
    try:
        classes = _spelling_classes(file.read_text(encoding="utf-8"))
    except Exception as error:  # the tokenizers library raises no narrower class
        raise DsaError(f"the n-gram tables are addressed through the tokenizer, but {file} fails: {error}") from None
    if (found := len(set(classes))) != count:
        raise DsaError(f"{file} has {found} distinct spellings, but engram_compressed_vocab_size is {count}")
    return torch.tensor(classes + [0] * (config.vocab_size - len(classes)))


def _primes_from(start: int) -> Iterator[int]:
    return (n for n in itertools.count(max(start, 2)) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def _multipliers(config: V41Config, layer: int) -> list[int]:
    """Odd, and so small that a product with an id fits 63 bits."""
    bound = max(1, (2**63 - 1) // config.engram_compressed_vocab_size // 2)
    halves = np.random.default_rng(SEED_STEP * layer).integers(0, bound, config.engram_max_ngram_size, dtype=np.int64)
    return (2 * halves + 1).tolist()


class NgramHash(nn.Module):
    """Each size of n-gram has several heads. Each head has a prime number of rows, and takes the hash modulo that."""

    classes: Tensor
    multipliers: Tensor  # [tables, longest n-gram], for the token itself and for each step back
    primes: Tensor  # [tables, n-gram sizes, heads]
    first_rows: Tensor

    def __init__(self, config: V41Config) -> None:
        super().__init__()
        self.longest, self.pad_token = config.engram_max_ngram_size, config.engram_pad_token_id
        shape = len(config.engram_layer_ids), self.longest - 1, config.engram_n_heads
        primes = torch.tensor(list(itertools.islice(_primes_from(config.engram_vocab_size), math.prod(shape))))
        ends = primes.view(shape[0], -1).cumsum(1)
        if any(end > rows for end, rows in zip(ends[:, -1].tolist(), config.engram_num_embeddings)):
            raise DsaError(f"engram_num_embeddings must be at least {ends[:, -1].tolist()} for this engram_vocab_size")
        multipliers = torch.tensor([_multipliers(config, layer) for layer in config.engram_layer_ids])
        self.register_buffer("classes", token_classes(config), persistent=False)
        self.register_buffer("multipliers", multipliers, persistent=False)
        self.register_buffer("primes", primes.view(shape), persistent=False)
        self.register_buffer("first_rows", (ends.flatten() - primes).view(shape), persistent=False)
        # It shares the pages of attention's window, since an engine pays for each further block table in every step.
        self.cache = Windowed(DIGITS, max(config.sliding_window, self.longest), holds="exact")

    def forward(self, tokens: Tensor, batch: Batch, cache: PagedCache) -> Tensor:
        """Rows [tokens, tables, n-gram sizes * heads]. The padding token stands before a request's first."""
        shifts = 4 * torch.arange(DIGITS, device=tokens.device)
        cache.append(batch, (self.classes[tokens][:, None] >> shifts & 15).to(cache.data.dtype))
        earlier = batch.positions[:, None] - torch.arange(self.longest, device=tokens.device)
        digits = cache.read(cache.visible(batch, earlier.clamp_min(-1)), torch.float32).long()
        ids = torch.where(earlier < 0, self.classes[self.pad_token], (digits << shifts).sum(-1))
        _, *hashes = itertools.accumulate((ids[:, None] * self.multipliers).unbind(-1), torch.bitwise_xor)
        return (torch.stack(hashes, -1)[..., None] % self.primes + self.first_rows).flatten(2)
