"""SGLang's kernels for drafts on a CPU, which its published `sgl_kernel` lacks. These take only chains of drafts."""

import torch


def assign_draft_cache_locs_contiguous_cpu(requests, req_to_token, lengths, slots, _width, topk, count):
    assert topk == 1
    slots.copy_(req_to_token[requests[:, None], lengths[:, None] + torch.arange(count)].flatten())


def assign_extend_cache_locs_cpu(requests, req_to_token, starts, ends, slots, _width):
    slots.copy_(torch.cat([req_to_token[row, start:end] for row, start, end in zip(requests, starts, ends)]))


def build_tree_kernel_efficient_cpu(_parents, _picked, lengths, _mask, positions, rows, children, _siblings, *_):
    """A chain has no siblings, which SGLang has already filled with -1."""
    depths = torch.arange(rows.shape[1])
    positions.copy_((lengths[:, None] + depths).flatten())
    rows.copy_(torch.arange(rows.numel()).view_as(rows))
    children[:, :-1] = depths[1:]


def verify_tree_greedy_cpu(predicts, accept_index, accept_token_num, candidates, retrive_index, target_predict, **_):
    target_predict = target_predict.view_as(candidates)
    held = (candidates[:, 1:] == target_predict[:, :-1]).cumprod(1).sum(1)
    is_accepted = torch.arange(candidates.shape[1]) <= held[:, None]
    accept_token_num.copy_(held)
    accept_index.copy_(torch.where(is_accepted, retrive_index, -1))
    predicts[retrive_index[is_accepted]] = target_predict[is_accepted].to(predicts.dtype)


def fill_bonus_tokens_cpu(accepted, counts, bonus, width):
    bonus.copy_(accepted.view(-1, width)[torch.arange(len(counts)), counts - 1])


def assign_req_to_token_pool_cpu(requests, req_to_token, starts, ends, slots, _width):
    for row, start, end, own in zip(requests, starts, ends, slots.split((ends - starts).tolist())):
        req_to_token[row, start:end] = own
