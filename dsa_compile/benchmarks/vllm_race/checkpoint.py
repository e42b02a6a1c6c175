"""A checkpoint of random weights, on which rounding does not change the routing, and seldom a greedy token.

The first hidden dimensions, one for each expert, hold a code of the token that no layer writes to, and the routers read
little else. So each token has its own experts, evenly spread and chosen by a wide margin. The head favours the token
after the current one, and the drafter passes its embedding through, so all engines accept most drafts.

Each matrix is one of a few that were drawn for its role, so that tens of gigabytes take seconds to write.
"""

import collections
import json
import math
import re
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...formats.weights import PLAIN, Weight, describe
from ...model.checkpoints import tensor_names
from ...model.checkpoints.entries import WeightEntry
from ...model.checkpoints.load_model import Source
from ...model.checkpoints.safetensors_file import DTYPES
from ...model.registry import PRESETS
from . import published

VERSION = 2
INDEX = "model.safetensors.index.json"  # it is written last, so a folder that has one is whole
EMBEDDING, CODE = 2.0, 8.0  # the spread of an embedding's values, and the height of its code
SUCCESSOR = 12.0  # the next token's logit if the layers added nothing; other logits have a spread of 1
LOUD_LAYERS = 8  # the layers of a deeper model together add as much to the embedding as so many
VARIANTS = 8
THREADS = 4
ADDS_TO_THE_STREAM = re.compile(r"\.(o_proj|down_proj|wo_b|w2|eh_proj|e_proj|h_proj)\.weight$")
ZERO_CODES = {"int4": 0x88}  # in other formats, a byte of zeros


def usual_format(config: Any) -> str:
    """That of the family's first preset."""
    return next(preset.format for preset in PRESETS.values() if preset.config.model_type == config.model_type)


def config_json(config: Any, format: str | None = None) -> dict[str, Any]:
    return published.config_json(config, format or usual_format(config)) | {"race_checkpoint_version": VERSION}


def plan(config: Any, format: str, drafter: bool = True) -> torch.nn.Module:
    has_drafter = config.num_nextn_predict_layers > 0 and config.model_type != "hy_v4"
    return Source("race", config, None, format).plan(mtp=drafter and has_drafter)


class Draw(NamedTuple):
    """What decides a weight's values."""

    role: str  # its name without the numbers of layers and experts
    shape: tuple[int, ...]
    dtype: torch.dtype
    format: str
    variant: int

    @staticmethod
    def of(entry: WeightEntry) -> "Draw":
        role, weight = re.sub(r"\.\d+\.", ".", entry.name), entry.weight
        variant = zlib.crc32(entry.name.encode()) % (VARIANTS if math.prod(entry.shape) > 1 << 14 else 1 << 30)
        return Draw(role, entry.shape, weight.data.dtype, weight.format, variant)


class Values:
    def __init__(self, config: Any) -> None:
        self.config, self.groups = config, getattr(config, "n_group", 1)
        generator = torch.Generator().manual_seed(0)
        self.embedding = torch.randn(config.vocab_size, config.hidden_size, generator=generator) * EMBEDDING
        self.embedding[:, : config.n_routed_experts] = 0
        self.embedding.scatter_(1, self._experts_of_tokens(generator), CODE)
        self.bigrams = torch.randn(config.vocab_size, getattr(config, "dspark_markov_rank", 0), generator=generator)

    def _experts_of_tokens(self, generator: torch.Generator) -> Tensor:
        """As the router may pick them: equally many in each of a few groups."""
        config, kept = self.config, getattr(self.config, "topk_group", 1)
        size = config.n_routed_experts // self.groups
        groups = torch.rand(config.vocab_size, self.groups, generator=generator).topk(kept).indices
        members = torch.rand(config.vocab_size, kept, size, generator=generator).topk(
            config.num_experts_per_tok // kept
        )
        return (groups[..., None] * size + members.indices).flatten(1)

    def _router(self, noise: Tensor, generator: torch.Generator) -> Tensor:
        """Each layer reads the code in another order, which keeps the groups whole."""
        inner = torch.rand(self.groups, len(noise) // self.groups, generator=generator).argsort(1)
        order = (torch.randperm(self.groups, generator=generator)[:, None] * inner.shape[1] + inner).flatten()
        return noise / 8 + torch.eye(*noise.shape)[order]

    def _floats(self, role: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        if role.endswith("markov_head.embed.weight"):
            return self.bigrams
        if role.endswith("markov_head.head.weight"):  # it outweighs the head, which sees no token but the first
            return self.bigrams.roll(1, 0) * (3 * SUCCESSOR / shape[1])
        if role.endswith("embed_tokens.weight") or role == "embed.weight":
            return self.embedding
        noise = torch.randn(shape, generator=generator)
        if role.endswith(("correction_bias", "gate.bias")):
            return noise * 0.01
        if len(shape) == 1 or role.endswith(("q_weight", "k_weight")):
            return noise * 0.1 + role.endswith(("weight", "scale"))
        if role.endswith("engram.embed.weight"):
            return noise
        noise *= noise[0].numel() ** -0.5
        if role.endswith("head.weight"):
            return noise.add_(self.embedding.roll(1, 0), alpha=SUCCESSOR / EMBEDDING / shape[1])
        if role.endswith(".gate.weight"):
            return self._router(noise, generator)
        if ADDS_TO_THE_STREAM.search(role):
            noise *= min(1, LOUD_LAYERS / self.config.num_hidden_layers) ** 0.5
        if role.endswith((".eh_proj.weight", ".e_proj.weight", ".h_proj.weight")):
            noise[: self.config.n_routed_experts] = 0
            return noise / 2 if ".h_proj." in role else noise / 2 + torch.eye(*shape) * EMBEDDING
        return noise

    def _silent_rows(self, role: str) -> slice:
        """Those that would write to the code. An n-gram layer's last rows are what it adds to the streams."""
        experts, width = self.config.n_routed_experts, self.config.hidden_size
        if role.endswith("engram.wkv.weight"):
            return slice(-width, experts - width)
        is_projection_of_drafter = role.endswith((".eh_proj.weight", ".e_proj.weight"))
        return slice(experts if ADDS_TO_THE_STREAM.search(role) and not is_projection_of_drafter else 0)

    def weight(self, draw: Draw) -> Weight:
        generator = torch.Generator().manual_seed(zlib.crc32(draw.role.encode(), draw.variant))
        if draw.role.endswith("tid2eid"):
            return Weight(self._experts_of_tokens(generator))
        values = self._floats(draw.role, draw.shape, generator)
        weight = Weight(values.to(draw.dtype)) if draw.format == PLAIN else _encoded(values, draw.format, generator)
        weight.data[self._silent_rows(draw.role)].view(torch.uint8).fill_(ZERO_CODES.get(draw.format, 0))
        return weight


def _encoded(values: Tensor, format: str, generator: torch.Generator) -> Weight:
    """FP8 blocks get unlike scales, so that a scale read from the wrong place shows. No library rounds a power of 2."""
    spec = describe(format)
    if spec.values_per_byte == 2:
        return Weight.encode(values, format)
    rows, columns = values.shape
    least = math.ceil(math.log2(float(values.abs().max()) / 448))
    exponents = least + torch.randint(3, spec.scale_shape(rows, columns), generator=generator)
    steps = (2.0**exponents).repeat_interleave(spec.block_rows, 0).repeat_interleave(spec.block_columns, 1)
    scales = (exponents + 127).to(torch.uint8) if spec.scale_dtype == torch.uint8 else 2.0**exponents
    return Weight((values / steps[:rows, :columns]).to(spec.data_dtype), scales, None, format)


def _save(path: Path, tensors: dict[str, Tensor]) -> None:
    """The safetensors library refuses tensors that share memory. The widest dtypes come first, so all are aligned."""
    dtype_names = {dtype: name for name, dtype in DTYPES.items()}
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, tensor in tensors.items():
        offsets = start, (start := start + tensor.nbytes)
        header[name] = {"dtype": dtype_names[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (unfinished := path.with_suffix(".new")).open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            file.write(tensor.flatten().view(torch.uint8).numpy().data)
    unfinished.rename(path)


def is_written(folder: Path, config: Any, format: str) -> bool:
    path = folder / "config.json"
    if path.exists() and json.loads(path.read_text()) != config_json(config, format):
        raise ValueError(f"{folder} holds another checkpoint, or one of another version of this benchmark: remove it")
    return (folder / INDEX).exists()


def write_config(folder: Path, config: Any, format: str) -> None:
    """All that an engine needs before it loads weights."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in ({"config.json": config_json(config, format)} | published.tokenizer_files(config)).items():
        (folder / name).write_text(json.dumps(content, indent=1))


def write_weights(folder: Path, config: Any, format: str) -> None:
    """A file for each layer."""
    by_file: dict[str, dict[str, Draw]] = collections.defaultdict(dict)
    for entry in tensor_names.entries(plan(config, format)):
        layer = re.search(r"(layers|mtp)\.(\d+)\.", entry.name)
        file = f"model-{layer[1]}-{layer[2]}.safetensors" if layer else "model-ends.safetensors"
        by_file[file][entry.name] = Draw.of(entry)
    draws = list({draw: None for names in by_file.values() for draw in names.values()})

    def write_file(file: str) -> dict[str, str]:
        tensors: dict[str, Tensor] = {}
        for name, draw in by_file[file].items():
            tensors |= published.tensors(config.model_type, name, weights[draw])
        _save(folder / file, tensors)
        return dict.fromkeys(tensors, file)

    with ThreadPoolExecutor(THREADS) as pool:
        weights = dict(zip(draws, pool.map(Values(config).weight, draws)))
        files = {name: file for names in pool.map(write_file, by_file) for name, file in names.items()}
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))


def write(folder: Path, config: Any, format: str | None = None) -> None:
    format = format or usual_format(config)
    write_config(folder, config, format)
    write_weights(folder, config, format)
