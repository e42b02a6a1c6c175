"""Which steps vLLM captures in CUDA graphs, unless its user says otherwise."""

from collections.abc import Iterable

from vllm.config import CUDAGraphMode, VllmConfig

from ...model.config import DENSE

# Graphs of larger steps take more memory and save less. Dense attention gives the GPU half the work for a prompt's
# token, so Python holds it up for longer.
MOST_TOKENS, MOST_DENSE_TOKENS = 2048, 8192
SIZE_SETTINGS = (
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    "prefill_cudagraph_capture_token_sizes",
    "max_prefill_cudagraph_capture_tokens",
)


def capture_sizes(limit: int, exact: Iterable[int] = ()) -> list[int]:
    """Every token count up to 16, then eight in each doubling: at most a ninth of a padded step is padding."""
    sizes = [1]
    while sizes[-1] < limit:
        sizes.append(sizes[-1] + (1 << max(0, sizes[-1].bit_length() - 4)))
    return sorted({min(size, limit) for size in (*sizes, *exact)})


def set_defaults(config: VllmConfig) -> None:
    """Our layers take any mix of prefill and decode, so one FULL graph for each token count serves every step."""
    compilation, scheduler = config.compilation_config, config.scheduler_config
    if compilation.cudagraph_mode is None and config.optimization_level > 0:
        compilation.cudagraph_mode = CUDAGraphMode.FULL
    if compilation.cudagraph_mode != CUDAGraphMode.FULL:
        return
    if any(getattr(compilation, name, None) is not None for name in SIZE_SETTINGS):
        return
    # In this mode vLLM has no graphs for decode alone, so request counts that were asked for become token counts.
    requests = getattr(compilation, "decode_cudagraph_capture_request_sizes", None) or []
    each = 1 + (config.speculative_config.num_speculative_tokens if config.speculative_config else 0)
    most = min(scheduler.max_num_batched_tokens, scheduler.max_num_seqs * config.model_config.max_model_len)
    most = min(most, MOST_DENSE_TOKENS if config.model_config.hf_config.model_type in DENSE else MOST_TOKENS)
    sizes = capture_sizes(most, (count * each for count in (*requests, scheduler.max_num_seqs)))
    if hasattr(compilation, "prefill_cudagraph_capture_token_sizes"):  # vLLM 0.35 deprecates the other name
        compilation.prefill_cudagraph_capture_token_sizes = sizes
    else:
        compilation.cudagraph_capture_sizes = sizes
