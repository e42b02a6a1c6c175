"""The private parts of Dynamo and Inductor that the backend needs, in one place."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta

from ..formats.errors import DsaError
from ..patterns.nodes import attribute_path, leaves

TESTED = "2.11 to 2.16"

try:
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.source import ConstantSource
    from torch._guards import TracingContext
    from torch._inductor import list_mode_options
    from torch._logging import trace_structured
    from torch.utils._python_dispatch import _disable_current_modes
except ImportError as error:
    raise DsaError(f"torch {torch.__version__} lacks an API that we use ({error}); supported: {TESTED}") from error


@contextlib.contextmanager
def _private_api() -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise DsaError(
            f"torch {torch.__version__} changed an API that we use ({error}); supported: {TESTED}"
        ) from error


class _Retracing(Interpreter):
    """`make_fx` records entering an autocast block without entering it, so the values inside would get wrong dtypes."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.outer: list[tuple[str, bool, torch.dtype]] = []

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        state: Any = None
        if target is torch.amp._enter_autocast:
            given: Any = (*args, *(None, None, True)[len(args) :])
            device, dtype, enabled = given[:3]
            self.outer.append((device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)))
            state = device, enabled, dtype or torch.get_autocast_dtype(device)
        elif target is torch.amp._exit_autocast and self.outer:
            state = self.outer.pop()
        result = super().call_function(target, args, kwargs)
        if state:
            with torch._C.DisableTorchFunction():
                torch.set_autocast_enabled(state[0], state[1])
                torch.set_autocast_dtype(state[0], state[2])
        return result


def needs_gradients(dynamo_graph: GraphModule) -> bool:
    results = (node.meta.get("example_value") for node in dynamo_graph.graph.nodes if node.op != "placeholder")
    return any(tensor.grad_fn is not None for result in results for tensor in leaves(result, Tensor))


def to_aten(dynamo_graph: GraphModule, examples: Sequence[Any]) -> tuple[GraphModule, Any]:
    """Dynamo's graph as pre-dispatch ATen, where `linear`, `einsum` and attention are whole, and its fake mode."""
    with _private_api():
        tracing = TracingContext.get()
        fake_mode: Any = tracing.fake_mode
        contexts = [tracing.tensor_to_context.get(x) if isinstance(x, Tensor) else None for x in examples]
        sources = [context and context.tensor_source for context in contexts]
    fakes = [
        fake_mode.from_tensor(x, symbolic_context=context, source=source) if isinstance(x, Tensor) else x
        for x, context, source in zip(examples, contexts, sources)
    ]
    with fake_mode, enable_python_dispatcher(), preserve_node_meta():
        module = make_fx(lambda *args: _Retracing(dynamo_graph).run(*args), pre_dispatch=True)(*fakes)
    inputs = zip(*(m.graph.find_nodes(op="placeholder") for m in (module, dynamo_graph)), examples, fakes)
    for node, original, example, fake in inputs:
        marks = original.meta.get("tensor_dict", {})
        node.meta["static"] = isinstance(example, torch.nn.Parameter) or "_dynamo_static_input_type" in marks
        node.meta["origin"] = getattr(original, "_dynamo_source", None), marks
        node.meta["example"], node.meta["name"] = fake, _name(node.meta["origin"][0]) or original.name
        node.meta.setdefault("val", fake)
    return module, fake_mode


def _name(source: Any) -> str:
    """`L['self']._modules['wk']._parameters['weight']` as "wk.weight"."""
    name = source.name if source else ""
    return attribute_path(name() if callable(name) else name)


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """For running real kernels in the middle of a compile."""
    with _disable_current_modes(), torch._C._DisableAutocast():
        yield


def mode_patches(mode: str) -> dict[str, Any]:
    known = list_mode_options()
    if mode not in known:
        raise DsaError(f"unknown mode {mode!r}; known: {', '.join(known)}")
    return dict(known[mode])


def stock_inductor(module: GraphModule, examples: Sequence[Any], patches: dict[str, Any]) -> Callable[..., Any]:
    with _private_api():
        from torch._inductor.compile_fx import compile_fx

    return compile_fx(module, list(examples), config_patches=patches)


def inductor(module: GraphModule, dynamo_graph: GraphModule, patches: dict[str, Any]) -> Callable[..., Any]:
    """Compile a rewritten graph, restoring the marks by which CUDA graphs know not to copy weights and caches."""
    module.meta |= {key: dynamo_graph.meta[key] for key in ("dynamo_compile_id",) if key in dynamo_graph.meta}
    constants = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
    module._param_name_to_source = {name: ConstantSource(name) for name in constants}
    fakes = []
    for node in module.graph.find_nodes(op="placeholder"):
        source, marks = node.meta.pop("origin", (None, {"_dynamo_static_input_type": "unguarded"}))
        node._dynamo_source, node.meta["tensor_dict"] = source, marks
        fakes.append(node.meta.pop("example", node.meta["val"]))
    return stock_inductor(module, fakes, patches)


def log_graph(name: str, text: Callable[[], str]) -> None:
    """Show a graph in TORCH_TRACE."""
    trace_structured("artifact", metadata_fn=lambda: {"name": name, "encoding": "string"}, payload_fn=text)


def reset_cuda_graphs() -> None:
    if torch.cuda.is_initialized():
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


def mark_dynamic(tensor: Tensor, *dims: int) -> None:
    """Compile for any size of these dimensions. A size of 1 stays static, as Dynamo requires."""
    for dim in dims:
        if tensor.shape[dim] > 1:
            torch._dynamo.maybe_mark_dynamic(tensor, dim)


def allow_variants(count: int, dynamic: bool = False) -> Any:
    """Past its limit of variants of one function, Dynamo would run eagerly with only a warning.

    With `dynamic` sizes, the fake tensors' cache seldom hits, and filling it takes a third of the tracing time.
    """
    config = torch._dynamo.config
    limits = {key: max(count, getattr(config, key)) for key in ("recompile_limit", "accumulated_recompile_limit")}
    return config.patch(limits | ({"fake_tensor_cache_enabled": False} if dynamic else {}))


def run_once(
    function: Callable[..., Any], backend: Callable[..., Any], fullgraph: bool, *args: Any, **kwargs: Any
) -> Any:
    """Run under Dynamo through a fresh code object, so that the function's own compiled variants are not used up."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    entry.__code__ = entry.__code__.replace()
    try:
        with allow_variants(1 << 20):
            return torch.compile(entry, backend=backend, fullgraph=fullgraph, dynamic=False)(*args, **kwargs)
    except Exception as error:
        if (cause := root_cause(error)) is error:
            raise
        raise cause from cause.__cause__
    finally:
        torch._dynamo.reset_code(entry.__code__)


def is_dynamos(error: Exception) -> bool:
    """Dynamo steers itself with exceptions, such as the one that restarts a trace."""
    return isinstance(error, torch._dynamo.exc.TorchDynamoException)


def is_graph_break(error: Exception) -> bool:
    return isinstance(error, torch._dynamo.exc.Unsupported | torch._dynamo.exc.UserError)


def root_cause(error: BaseException) -> BaseException:
    """The backend's own error, if Dynamo wrapped one."""
    return getattr(error, "inner_exception", error)
