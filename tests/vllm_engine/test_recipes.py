"""The launch commands that vLLM's recipes give for our families, each resolved or refused for one named flag.

The flags are those of github.com/vllm-project/recipes at commit 8959cf6, for NVIDIA cards. Left out are addresses,
chat template files, `--reasoning-parser`, which needs the real tokenizer, and `--disable-log-requests`, which vLLM no
longer has.
"""

import json
import shlex

import pytest

from tests.vllm_engine import drafters
from tests.vllm_engine.resolving import resolved

pytestmark = pytest.mark.usefixtures("as_on_a_gpu")
TOOLS = "--trust-remote-code --enable-auto-tool-choice --tool-call-parser"
V3 = f"{TOOLS} deepseek_v31 --enable-expert-parallel"
V32 = f"{TOOLS} deepseek_v32 --tokenizer-mode deepseek_v32"
V32 += " --kernel-config.enable_flashinfer_autotune=False"
GLM = f"{TOOLS} glm47 --chat-template-content-format=string"
KIMI = f"{TOOLS} kimi_k2"


def flag(name, **value):
    return f"--{name} {shlex.quote(json.dumps(value))}"


def mtp(drafts):
    return flag("speculative-config", method="mtp", num_speculative_tokens=drafts)


def connector(name, role="kv_both", **extra):
    return flag("kv-transfer-config", kv_connector=name, kv_role=role, kv_connector_extra_config=extra)


def nixl(role):
    return flag("kv-transfer-config", kv_connector="NixlConnector", kv_role=role, kv_load_failure_policy="fail")


DECODE_GRAPHS = flag("compilation-config", cudagraph_mode="FULL_DECODE_ONLY")
EAGLE3 = flag("speculative-config", method="eagle3", model="DRAFTER", num_speculative_tokens=3)
GLM52 = f"{GLM} --kv-cache-dtype fp8_e4m3 -tp 8"
KIMI_POOL = f"{KIMI} -dp 4 --enable-expert-parallel --block-size 64"

# By name: the preset that stands for the checkpoint, the flags, and what they are refused for, if they are.
RECIPES = {
    "v3-tensor": ("deepseek-v3", f"{V3} -tp 8", None),
    "v3-data": ("deepseek-v3", f"{V3} -dp 8", None),
    "v3-fp8-cache": ("deepseek-v3", f"{V3} -tp 4 --kv-cache-dtype fp8", None),
    "v3.2-tensor": ("deepseek-v3.2", f"{V32} -tp 8", None),
    "v3.2-mtp": ("deepseek-v3.2", f"{V32} -tp 8 {mtp(3)}", None),
    "v3.2-data": ("deepseek-v3.2", f"{V32} -dp 8 --enable-expert-parallel", None),
    "v3.2-pipeline": ("deepseek-v3.2", f"{V32} -tp 8 -pp 2", None),
    "v3.2-prefill": ("deepseek-v3.2", f"{V32} -tp 8 {nixl('kv_producer')}", None),
    "v3.2-decode": ("deepseek-v3.2", f"{V32} -tp 8 {nixl('kv_consumer')} {DECODE_GRAPHS}", None),
    "glm-mtp": ("glm-5.2", f"{GLM52} {mtp(5)}", None),
    "glm-offloading": ("glm-5.2", f"{GLM52} {connector('OffloadingConnector', cpu_bytes_to_use=1 << 39)}", None),
    "glm-simple-offloading": ("glm-5.2", f"{GLM52} {connector('SimpleCPUOffloadConnector')}", None),
    "glm-lmcache": ("glm-5.2", f"{GLM52} {connector('LMCacheMPConnector')}", "the KV connector LMCacheMPConnector"),
    "kimi-tensor": ("kimi-k2.5", f"{KIMI} -tp 8 --mm-encoder-tp-mode data", None),
    "kimi-eagle3": ("kimi-k2.5", f"{KIMI} -tp 8 --language-model-only {EAGLE3}", None),
    "kimi-prefill": ("kimi-k2.5", f"{KIMI_POOL} --max-num-batched-tokens 16384 {nixl('kv_producer')}", None),
    "kimi-decode": (
        "kimi-k2.5",
        f"{KIMI_POOL} {DECODE_GRAPHS} --all2all-backend flashinfer_nvlink_one_sided {nixl('kv_consumer')}",
        None,
    ),
    "kimi-blackwell": (
        "kimi-k2.5",
        f"{KIMI} -tp 8 {flag('attention-config', use_prefill_query_quantization=True)}",
        "a change of attention_config.use_prefill_query_quantization",
    ),
    "kimi-k2-context-parallel": (
        "deepseek-v3",
        f"{KIMI} -tp 8 -pp 2 -dcp 8 --dtype bfloat16 --quantization fp8 --kv-cache-dtype fp8 --max-num-seqs 1",
        "context parallelism in decode",
    ),
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_resolves_or_is_refused_for_one_flag(folder_of, tmp_path, name):
    preset, flags, refused_for = RECIPES[name]
    folder = folder_of(preset)
    if "DRAFTER" in flags:
        flags = flags.replace("DRAFTER", str(drafters.write_config(tmp_path / "drafter", folder)))
    flags = [*shlex.split(flags), "--additional-config", '{"dsa": {}}']
    if refused_for:
        with pytest.raises(ValueError, match=rf"the dsa plugin does not support {refused_for}(?! or )"):
            resolved(folder, flags)
        return
    config = resolved(folder, flags)
    graphs = config.compilation_config.cudagraph_mode
    assert config.load_config.load_format == "dsa"
    assert graphs.has_full_cudagraphs() and not graphs.has_piecewise_cudagraphs()
