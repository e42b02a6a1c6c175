"""DeepSeek-V4.1's last layers leave tokens out, and every row of a window that is not written holds NaN."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

import dsa_compile
from dsa_compile.model.families.deepseek_v41.model import DeepseekV41
from dsa_compile.serving import pruning
from tests.model import whole_v41
from tests.model.oracles import generated
from tests.serving.test_pruning import poison

SIZES = whole_v41.SIZES | whole_v41.TWO_LAYERS | {"num_hidden_layers": 3, "compress_ratios": [2, 2, 2, 0]}
SIZES |= {"dspark_target_layer_ids": [0, 2], "sliding_window": 8}
TEXT, OTHER = torch.randint(2, 200, (2, 150), generator=torch.Generator().manual_seed(5)).tolist()
NEW, STEP, PAGE = 2, 48, 4


@pytest.fixture
def serve(start, tmp_path, monkeypatch):
    """Starts an engine. Its `check(*prompts)` holds the answers to `generate`, and gives each one's cached tokens."""
    from vllm import SamplingParams
    from vllm.platforms.cpu import CpuPlatform

    def keep_page_size(config, update=CpuPlatform.check_and_update_config):
        update(config)
        config.cache_config.block_size = PAGE

    monkeypatch.setattr(CpuPlatform, "check_and_update_config", staticmethod(keep_page_size))
    monkeypatch.setattr("dsa_compile.serving.runner.compiled", lambda function, *_: function)
    folder = whole_v41.write(tmp_path, whole_v41.random_tensors(SIZES), SIZES)
    model, sizes = dsa_compile.load_model(folder), poison(monkeypatch, DeepseekV41)

    def serve(**settings):
        llm = start(folder, block_size=PAGE, enable_prefix_caching=True, **settings)

        def check(*prompts, **more):
            want, sizes[:] = generated(model, prompts, max_new_tokens=NEW), []
            sampling = SamplingParams(max_tokens=NEW, temperature=0, ignore_eos=True, logprobs=0, **more)
            done = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
            for i, (prompt, output) in enumerate(zip(prompts, done)):
                answer = output.outputs[0]
                assert list(answer.token_ids) == want.tokens[i]
                assert scores(answer.token_ids, answer.logprobs) == pytest.approx(want.logprobs[i], abs=1e-4)
                if more:
                    got = scores(prompt[1:], output.prompt_logprobs[1:])
                    assert got == pytest.approx(want.prompt_logprobs[i][-len(got) :], abs=1e-4)
            return [output.num_cached_tokens for output in done]

        return SimpleNamespace(llm=llm, check=check, sizes=sizes)

    return serve


def scores(tokens, logprobs):
    return [found[token].logprob for token, found in zip(tokens, logprobs)]


def test_prefix_hits_preemption_and_prompt_logprobs_beside_a_block_drafter(serve, monkeypatch):
    engine = serve(speculative_config={"method": "dspark", "num_speculative_tokens": 3})
    assert engine.check(TEXT) == [0] and engine.sizes[0] == [STEP, 1]
    assert engine.check(TEXT, TEXT[:70] + OTHER[:60]) == [144, 0]  # the second shows where prompts part
    assert engine.check(TEXT[:70] + OTHER[100:103]) == [64]

    engine.check(OTHER[:60], prompt_logprobs=0)
    assert all(first == last for first, last in engine.sizes)

    core, steps = engine.llm.llm_engine, []

    def step_and_preempt(step=core.step):
        steps.append(outputs := step())
        if len(steps) == 2:
            assert core.engine_core.engine_core.scheduler.running
            assert core.reset_prefix_cache(reset_running_requests=True)
        return outputs

    monkeypatch.setattr(core, "step", step_and_preempt)
    engine.check(OTHER[60:], OTHER[20:90], OTHER[5:9])
    assert len(steps) > 2


@contextlib.contextmanager
def replayable_graphs(monkeypatch, runner):
    """A stand-in for a CUDA graph calls the model again, on the tensors and with the counts of its capture."""
    from vllm.forward_context import get_forward_context, override_forward_context
    from vllm.v1.worker.gpu import cudagraph_utils

    forward, calls = runner.model.forward, []

    class Graph:
        def replay(self):
            context, inputs = self.call
            with override_forward_context(context):
                runner.cudagraph_manager.hidden_states[: len(inputs["positions"])] = forward(**inputs)

    @contextlib.contextmanager
    def capturing(graph, *_, **__):
        yield
        graph.call = calls[-1]

    def noting(**inputs):
        calls.append((get_forward_context(), inputs))
        return forward(**inputs)

    with monkeypatch.context() as patch:
        patch.setattr(runner.model, "forward", noting)
        patch.setattr(torch.cuda, "CUDAGraph", Graph)
        patch.setattr(torch.cuda, "graph", capturing)
        patch.setattr(cudagraph_utils.current_platform, "get_global_graph_pool", lambda: (0, 1))
        patch.setattr(cudagraph_utils, "current_stream", lambda: None)
        patch.setattr(cudagraph_utils, "graph_capture", lambda *_: contextlib.nullcontext(SimpleNamespace(stream=None)))
        yield


def test_a_step_replays_the_smallest_graph_that_it_fits(serve, monkeypatch):
    from vllm.config import CUDAGraphMode
    from vllm.v1.worker.gpu import model_runner

    monkeypatch.setattr(pruning, "GRAIN", 4)
    engine = serve(prefix_cache_retention_interval=128)
    (runner,) = engine.llm.collective_rpc(lambda worker: worker.model_runner)
    runner.compilation_config.prefill_cudagraph_capture_token_sizes = [2, 40, STEP]
    with replayable_graphs(monkeypatch, runner):
        runner.cudagraph_manager = model_runner.ModelCudaGraphManager(
            runner.vllm_config, runner.device, CUDAGraphMode.FULL, {1: 4}
        )
        runner.capture_model(profile_only=True)

    engine.check(OTHER[:85])
    assert engine.sizes == [[STEP, 4], [40, 24], [2, 2]]
    engine.check(TEXT)  # the third step has the retention interval's end, and the start of the prompt's
    assert engine.sizes[:3] == [[STEP, 4], [STEP, 4], [STEP, 24]]
    assert engine.check(TEXT[:130] + OTHER[:3]) == [128]
    engine.check(*(OTHER[start : start + 12] for start in (10, 30, 50, 70)))
    assert engine.sizes[0] == [STEP, 44]
    engine.check(OTHER[:STEP], prompt_logprobs=0)
    assert engine.sizes[0] == [STEP, STEP]
