"""Settings of the experts' kernels, and which of them takes a step."""

from ...formats.fp8 import GROUP, cdiv
from .. import tuning
from ..table import DECODE_TOKENS, NARROW_EXPERTS
from ..targets import current
from . import Settings, bucket, is_invariant, one_size, power_of_two, processors

SORTED_AT_ONCE = 2048  # picks of experts; more take a launch that counts them first
UNSORTED_PICKS = 128  # as many as a block of fp4_experts.cu can search for those of its expert
FP4_PREFILL_PICKS = 64  # of each expert, from which the kernels of `fp4_prefill` are the faster ones
LONG_STEP = 8192  # tokens, as an engine usually cuts a long prompt


def fuses_down_and_sum(tokens: int, k: int, inner: int) -> bool:
    """Whether ordered_down.cu finishes an invariant launch of FP8 experts."""
    return tokens == 1 and inner <= NARROW_EXPERTS and k < 32 and (k + 1) * inner <= 40 * GROUP


def few_experts(tokens: int, k: int, count: int, width: int, pieces: tuple[int, int]) -> Settings | None:
    """For few_experts.cu, which reads an expert once for each pick. None where the grouped kernels are faster.

    `pieces` are the columns in 16 bytes of the routed and of the shared weights. A block of its first kernel makes
    VALUES hidden values in each of ROUNDS. A lane of its second loads LOADS such pieces.
    """
    if tokens > 8 or bucket(tokens) * k > max(k, count // 4) or is_invariant():
        return None
    default = {"VALUES": 1, "SHARED_VALUES": max(1, pieces[1] // 16), "most_down_warps": 12}
    if pieces[0] == 8:
        default |= {"ROUNDS": 2 if tokens == 1 else 4, "resident_warps": 21, "LOADS": 16}
    else:
        default |= {"ROUNDS": 4 if tokens == 1 else 8, "resident_warps": 28, "LOADS": 8}
    return tuning.tuned(default, "few_experts", tokens, k, count, width, *pieces)


def cuda_experts(tokens: int, inner: int, width: int) -> Settings:
    """GROUPED sends the step to the Triton kernels, which read an expert once for all of its tokens.

    AT_ONCE chooses `experts_up_at_once`, which starts and ends sooner, over `experts_up`, which streams faster.
    A block of it makes UP_VALUES values, and has the weights of UP_RING on their way.
    """
    default = {
        "GROUPED": int(tokens > 16),
        "AT_ONCE": int(tokens <= 4),
        "UP_DEPTH": 2,
        "UP_VALUES": 4,
        "UP_RING": 4,
        "DOWN_DEPTH": 2,
        "DOWN_TILES": 2,
    }
    return tuning.tuned(default, "cuda_experts", tokens, inner, width)


def prefill_experts(tokens: int, share: float, inner: int, width: int) -> Settings | None:
    """None where the Triton kernels serve: for other sizes, or if an expert's `share` of the tokens is small."""
    is_suited = inner <= NARROW_EXPERTS and width % (4 * GROUP) == 0 and not is_invariant()
    if not is_suited or tokens <= DECODE_TOKENS or bucket(tokens) * share < 128:
        return None
    span = max(n for n in range(1, 15) if width // GROUP % n == 0)
    default = {"blocks": processors(), "up_STAGES": 4, "down_STAGES": 8, "SPAN": span}
    return tuning.tuned(default, "prefill_experts", tokens, inner, width)


def fp4_experts(tokens: int, k: int, count: int, inner: int, width: int) -> tuple[Settings, Settings]:
    """For both stages of fp4_experts.cu, where each token picks `k` of `count` experts.

    A tile holds nearly every expert's picks, since a second tile would unpack the weights again. SCALES_AT_ONCE is
    the bytes of a row's scales that one copy should take.
    """
    picks = bucket(tokens) * k
    each = picks / count
    tile = next((size for size in (8, 16, 32, 64, 96) if each + 2 * each**0.5 <= size), 160)
    if picks <= UNSORTED_PICKS:
        tile = min(bucket(tokens), tile, 4 if each <= 1 else 16)
    default = {"TILE": tile, "SORTED": int(picks > UNSORTED_PICKS), "WGMMA": int(tile > 16), "M_TILES": 2}
    default |= {"GRAIN": 8 if tile <= 16 else 16 if tile <= 64 else 32, "SCALES_AT_ONCE": 32}
    narrow = inner <= NARROW_EXPERTS
    if default["WGMMA"]:
        up = {"WARPS_M": 4 if tile <= 96 else 8, "WARPS_K": 1, "STEPS": 1, "STAGES": 3}
        down = up | {"PASSES": 7 if narrow else 1}
    else:
        up = {"WARPS_M": 4, "WARPS_K": 1, "STEPS": 2, "STAGES": 2}
        down = up | {"PASSES": 1 if not narrow else 2 if tokens <= 8 else 4}
        # Fewer experts are cut into more blocks, to fill the GPU.
        if tile <= 8:
            up |= {"WARPS_M": 2, "WARPS_K": 2} if tokens > 1 else {"WARPS_M": 1, "WARPS_K": 4}
        if narrow and tokens <= 2:
            up |= {"M_TILES": 1, "STAGES": 3 if tokens == 1 else 2}
        if not narrow and tokens == 1:
            down |= {"WARPS_M": 1, "WARPS_K": 2}
        for stage in (up, down):
            if is_invariant() and stage["WARPS_K"] > 1:  # warps that share the columns sum in another order
                stage |= {"WARPS_M": 2, "WARPS_K": 1, "STAGES": 2 * stage["WARPS_K"]}
    default |= {f"up_{name}": value for name, value in (up | {"PASSES": 1}).items()}
    default |= {f"down_{name}": value for name, value in down.items()}
    return _by_stage(tuning.tuned(default, "fp4_experts", tokens, k, count, inner, width))


def fp4_prefill(
    tokens: int, share: float, inner: int, width: int, scale_bytes: int
) -> tuple[Settings, Settings] | None:
    """For fp4_prefill_up.cu and fp4_prefill_down.cu. None for other sizes, or if an expert's `share` is too small.

    32 columns have `scale_bytes`. A tile should hold all of an expert's picks, but the largest costs a stage.
    """
    if width % (4 * GROUP) or bucket(tokens) * share < FP4_PREFILL_PICKS or is_invariant():
        return None

    def down_bytes(tile: int, warpgroups: int) -> int:
        """The size of `Shared`, which holds a tile's whole hidden rows."""
        weights = 16 * 16 * (inner // 32 | 1) + 16 * inner // 32 * scale_bytes
        return tile * (128 * cdiv(inner, 64) + 4) + warpgroups * (8192 + 8 * weights) + 16

    ways = [(192, 3)] * (LONG_STEP * share > 144) + [(160, 4), (160, 3)]
    fitting = [way for way in ways if down_bytes(*way) <= current().shared_kb * 1024]
    if not fitting:
        return None
    tile, warpgroups = fitting[0]
    default = {"TILE": tile, "up_WARPGROUPS": 3, "up_STAGES": 4 if tile < 192 else 3}
    default |= {"down_WARPGROUPS": warpgroups, "down_PARTS": 2}
    return _by_stage(tuning.tuned(default, "fp4_prefill", tokens, inner, width))


def _by_stage(settings: Settings) -> tuple[Settings, Settings]:
    """Those for up and those for down. A name without either prefix holds for both."""
    up = {name.removeprefix("up_"): value for name, value in settings.items() if not name.startswith("down_")}
    down = {name.removeprefix("down_"): value for name, value in settings.items() if not name.startswith("up_")}
    return up, down


def placed_picks(picks: int) -> int:
    """For each program of the sort by expert, which must first count all the picks before its own."""
    return 256 if picks > 16384 and current().hopper else 64


def _expert_tile(tokens: int, share: float) -> int:
    return power_of_two(int(bucket(tokens) * share * 1.4), 16, 64)


@one_size(64, unless_hopper=True)
def experts(tokens: int, stage: str, share: float, format: str, in_rows: bool = False) -> Settings:
    """`stage` is "up" (gate and up together) or "down", and an expert gets `share` of the tokens.

    Both stages must agree on BLOCK_T, so it is not tuned. Unquantized weights that lie `in_rows` may take fewer
    columns at a time, which leaves room for larger tiles.
    """
    if in_rows and current().hopper and not is_invariant() and _expert_tile(tokens, share) > 16:
        tile = power_of_two(int(bucket(tokens) * share * 1.25), 32, 128)
        rows = 64 if tile < 128 else 128
        default = {
            "BLOCK_N": rows if stage == "up" else 2 * rows,
            "BLOCK_K": 64,
            "num_warps": rows // 16,
            "num_stages": 4,
        }
        return tuning.tuned(default, f"experts_{stage}", tokens, format) | {"BLOCK_T": tile}
    default = {"BLOCK_N": 128 if stage == "down" or format == "fp8_block" else 32, "num_stages": 3}
    default |= {"num_warps": 8 if default["BLOCK_N"] == 128 else 4}
    return tuning.tuned(default, f"experts_{stage}", tokens, format) | {"BLOCK_T": _expert_tile(tokens, share)}


@one_size(64, unless_hopper=True)
def narrow_experts(
    tokens: int, share: float, inner: int, width: int, format: str, hopper: bool
) -> tuple[Settings, Settings]:
    """For both stages, where a program of the second holds its hidden rows and takes STEPS tiles of the weight."""
    default = {"BLOCK_T": _expert_tile(tokens, share), "up_BLOCK_N": 64 if format == "fp8_block" else 32}
    default |= {"up_num_warps": 4, "up_num_stages": 4}
    default |= {"down_BLOCK_N": 64, "down_num_warps": 4, "down_num_stages": 3, "down_STEPS": 8}
    if hopper and format == "fp8_block" and default["BLOCK_T"] == 64:
        default |= {"up_BLOCK_N": 128, "up_num_warps": 8, "up_num_stages": 5, "down_STEPS": 14, "down_num_stages": 4}
    if hopper and format == "fp8_block" and is_invariant() and tokens <= 2 and inner % 32 == width % GROUP == 0:
        # By default fp8_experts.cu has these sizes. So few experts fill the GPU only in thin tiles.
        default |= {"up_PAIRED": 1, "up_BLOCK_N": 32, "up_num_stages": 9}
        default |= {"down_STEPS": 4, "down_num_stages": 5}
    return _by_stage(tuning.tuned(default, "narrow_experts", tokens, inner, width, format))
