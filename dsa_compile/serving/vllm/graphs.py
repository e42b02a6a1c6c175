"""Which steps vLLM captures in CUDA graphs, unless its user says otherwise."""

from collections.abc import Iterable, Iterator

from vllm.config import CUDAGraphMode, VllmConfig
from vllm.config.utils import is_runtime_default

MOST_TOKENS = 8192  # a larger step keeps the GPU busy for longer than Python takes to launch it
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


def unsupported(config: VllmConfig) -> Iterator[str]:
    """A piecewise graph is captured on a dummy batch's own sizes, and expects attention to run outside it."""
    mode = config.compilation_config.cudagraph_mode
    if not is_runtime_default(mode) and mode.has_piecewise_cudagraphs():
        yield "piecewise CUDA graphs"


def set_defaults(config: VllmConfig) -> None:
    """Our layers take any mix of prefill and decode, so one FULL graph for each token count serves every step."""
    compilation, scheduler = config.compilation_config, config.scheduler_config
    if is_runtime_default(compilation.cudagraph_mode):
        compilation.cudagraph_mode = CUDAGraphMode.FULL if config.optimization_level > 0 else CUDAGraphMode.NONE
    if compilation.cudagraph_mode != CUDAGraphMode.FULL:
        return
    if any(getattr(compilation, name) is not None for name in SIZE_SETTINGS):
        return
    # In this mode vLLM has no graphs for decode alone, so request counts that were asked for become token counts.
    requests = [*(compilation.decode_cudagraph_capture_request_sizes or ()), scheduler.max_num_seqs]
    decode_sizes = [count * (1 + config.num_speculative_tokens) for count in requests]
    most = min(
        MOST_TOKENS, scheduler.max_num_batched_tokens, scheduler.max_num_seqs * config.model_config.max_model_len
    )
    compilation.prefill_cudagraph_capture_token_sizes = capture_sizes(most, decode_sizes)
