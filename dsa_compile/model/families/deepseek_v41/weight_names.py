"""What checkpoints call DeepSeek-V4.1's tensors. Each table holds regular expressions and their replacements."""

ALIASES = {r"(\.w\w+|_proj|\.embed)\.scale$": r"\1.weight_scale"}  # the published name of a matrix's scales
IGNORED = (r"^(vision|aligner)\.", r"^image_(start|end|newline)$", r"\.gate\.bias_vl$")  # only images need these


def published_names(drafter_layers: int) -> dict[str, str]:
    """From our names. The drafter's input is stored with its first layer, and its heads with its last."""
    return {
        r"^mtp\.layers\.": "mtp.",
        r"^mtp\.main_": "mtp.0.main_",
        r"^mtp\.markov_": f"mtp.{drafter_layers - 1}.markov_head.",
        r"^mtp\.norm\.": f"mtp.{drafter_layers - 1}.norm.",
        r"(hc_attn|hc_ffn)\.": r"\1_",
        r"\.gate_proj\b": ".w1",
        r"\.down_proj\b": ".w2",
        r"\.up_proj\b": ".w3",
    }
