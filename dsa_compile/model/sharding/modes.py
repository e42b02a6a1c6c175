"""The three ways in which ranks share a model.

| mode | what the plan cuts | what it calls `experts` | tokens |
|---|---|---|---|
| `tensor` | cut | each one is cut | the same on every rank |
| `expert` | cut | dealt out whole | the same on every rank |
| `data` | whole | dealt out whole | each rank has its own |

`tensor` and `data` may follow each other, with two groups that cross. Where a cut would split a block of scales,
`tensor` deals the experts out too.
"""

import collections
import copy
from typing import Any

from torch import Tensor, nn

from ...formats.errors import DsaError
from ..caches import declares
from ..layers.feed_forward import ExpertShare
from ..layers.matrices import LookupTable
from ..parameters import COLUMNS, ROWS, add_mixin, cuts_of, data_name, is_linear, shape_of, weight_names
from ..ranks import Ranks
from .collectives import EmbeddingShare, GatheredColumns, HeldBySeveral, SummedOverRanks, WholeLogits
from .cuts import cut_cache, cut_linear, cut_vocabulary, cut_weight
from .feed_forward import cut_experts, cut_mlp, deal_experts, linears_of, send_tokens, stacks_of
from .plan import SUMS, Plan, Step, joined_path, read_plan, word_around

MODES = ("tensor", "expert", "data")
AXES = {"colwise": ROWS, "rowwise": COLUMNS}  # the words speak of the transposed matrix, as in x @ W
# Where a cut model keeps its whole self, without weights, until a runner has checked it.
WHOLE_MODEL = "_tp_whole_model"
Holder = tuple[str, nn.Module, str]  # of a parameter: its path, its module, and its name there


def _cut_attribute(step: Step, name: str, plan: Plan, ranks: Ranks) -> None:
    module = step.module
    value = getattr(module, data_name(module, name))
    if isinstance(value, Tensor) and step.word in AXES:
        if step.word == "rowwise" and not word_around(plan, step.path, *SUMS):
            raise DsaError(f"nothing would sum what {step.path} gives: name its module 'all_reduce' in tp_plan")
        cut_weight(module, name, AXES[step.word], ranks, step.path, step.parts)
    elif declares(value) and step.word == "colwise":
        setattr(module, name, cut_cache(value, ranks, step.path))
    elif type(value) is int and step.word == "colwise":
        if value % ranks.size:
            raise DsaError(f"{step.path} is {value}, which does not divide among {ranks.size} ranks")
        setattr(module, name, value // ranks.size)
    else:
        raise DsaError(f"tp_plan cannot apply {step.word!r} to {step.path}, which is a {type(value).__name__}")


def _has_own_words(step: Step, matrices: Any, plan: Plan) -> bool:
    """Whether the plan cuts the matrices of an `mlp` or of `experts` one by one, so that only the sum is left."""
    steps = (plan.get(joined_path(step.path, name)) for name in matrices)
    return any(own and own.word != "whole" for own in steps)


def _cut_module(step: Step, plan: Plan, mode: str, ranks: Ranks) -> None:
    module, word, where = step.module, step.word, step.where
    if word in AXES and is_linear(module):
        cut_linear(module, AXES[word], ranks, where, step.parts)
    elif word == "embedding_rowwise" and isinstance(module, nn.Embedding | LookupTable):
        cut_vocabulary(module, ranks, where)
        add_mixin(module, EmbeddingShare, tp_ranks=ranks)
    elif word == "colwise_gather_output" and is_linear(module):
        add_mixin(module, GatheredColumns, tp_ranks=ranks, tp_width=shape_of(module, "weight")[ROWS])
        cut_vocabulary(module, ranks, where)
    elif word == "experts" and mode == "expert":
        deal_experts(module, ranks, where)
    elif word == "experts" and not _has_own_words(step, stacks_of(module), plan):
        cut_experts(module, ranks, where)
    elif word == "mlp" and not _has_own_words(step, linears_of(module), plan):
        cut_mlp(module, ranks, where)
    elif word == "manual":
        module.ranks = ranks  # type: ignore[assignment]
    elif word not in SUMS:
        wanted = "an nn.Embedding" if word == "embedding_rowwise" else "a linear layer"
        raise DsaError(f"tp_plan has {word!r} for {where}, which is a {type(module).__name__} and not {wanted}")
    if word in ("rowwise", "experts", "mlp", "all_reduce") and not word_around(plan, step.path, *SUMS):
        add_mixin(module, SummedOverRanks, tp_sum_ranks=ranks)


def _is_dealt(module: nn.Module) -> bool:
    return isinstance(module, ExpertShare) and len(module.held) < module.expert_count


def _refuse_unnamed_matrices(model: nn.Module, plan: Plan) -> None:
    """Inside a sum over the ranks, a matrix that was forgotten would count once for each."""
    for prefix, module in model.named_modules():
        parent = model.get_submodule(prefix.rpartition(".")[0])
        if _is_dealt(module) or (is_linear(module) and isinstance(parent, HeldBySeveral)):
            continue
        for name in weight_names(module):
            path = joined_path(prefix, name)
            if name in module._buffers or len(shape_of(module, name)) < 2 or name in cuts_of(module):
                continue
            summed = word_around(plan, path, *SUMS)
            if summed and path not in plan and not word_around(plan, path, "whole"):
                raise DsaError(
                    f"{summed.where} is summed over the ranks, but tp_plan does not name {path} in it. Cut it, or "
                    "name it 'whole' if it adds no term of its own to that sum, as a router does not"
                )


def _ties(model: nn.Module) -> list[list[Holder]]:
    holders = collections.defaultdict(list)
    for prefix, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            holders[parameter].append((joined_path(prefix, name), module, name))
    return [group for group in holders.values() if len(group) > 1]


def _tie_again(holders: list[Holder]) -> None:
    (first_path, first, first_name), *others = holders
    for path, module, name in others:
        if cuts_of(module).get(name) != cuts_of(first).get(first_name):
            raise DsaError(
                f"{path} is tied to {first_path}, but tp_plan does not cut them alike. An embedding and its head take "
                "'embedding_rowwise' and 'colwise_gather_output'"
            )
        module._parameters[name] = first._parameters[first_name]


def _cut_model(model: Any, mode: str, ranks: Ranks) -> None:
    if not getattr(model, "tp_plan", None):
        raise DsaError(
            f"{type(model).__name__} has no tp_plan, so it cannot be cut among {ranks.size} ranks. Give it one, such "
            """as {"layers.*.mlp.up_proj": "colwise", "layers.*.mlp.down_proj": "rowwise"}, or use the mode data"""
        )
    plan, ties = read_plan(model), _ties(model)
    vars(model)[WHOLE_MODEL] = copy.deepcopy(model)
    for step in (step for step in plan.values() if step.word != "whole"):
        if step.attribute is None:
            _cut_module(step, plan, mode, ranks)
        elif not _is_dealt(step.module):
            _cut_attribute(step, step.attribute, plan, ranks)
    _refuse_unnamed_matrices(model, plan)
    for holders in ties:
        _tie_again(holders)
    model.ranks = ranks
    vocabularies = (
        step.module for step in plan.values() if step.word in ("embedding_rowwise", "colwise_gather_output")
    )
    if shares := tuple(shape_of(module, "weight")[ROWS] for module in vocabularies):
        add_mixin(model, WholeLogits, tp_vocabulary_shares=shares)


def _deal_among_peers(model: Any, peers: Ranks) -> None:
    """A model whose plan names no experts is simply repeated."""
    for step in read_plan(model).values():
        if step.word == "experts" and step.attribute is None:
            send_tokens(step.module, model.get_submodule(step.path.rpartition(".")[0]), peers, step.where)
    model.peers = peers


def shard(model: Any, mode: str, ranks: Ranks) -> Any:
    """Change a model on the meta device in place. What does not divide is refused here, before any weight is read."""
    if mode not in MODES:
        raise DsaError(f"unknown parallel mode {mode!r}; known: {', '.join(MODES)}")
    if ranks.size > 1 and mode == "data":
        _deal_among_peers(model, ranks)
    elif ranks.size > 1:
        _cut_model(model, mode, ranks)
    return model
