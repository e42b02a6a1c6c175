"""The private parts of Dynamo and Inductor that the backend needs, in one place."""

import contextlib
import pickle
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.traceback import preserve_node_meta

from ..formats.errors import DsaError
from ..graph.nodes import attribute_path, leaves, require

TESTED = "2.11 to 2.16"

try:
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.source import ConstantSource
    from torch._guards import TracingContext
    from torch._inductor import list_mode_options
    from torch._logging import trace_structured
    from torch._subclasses import FakeTensor
    from torch.fx.experimental import proxy_tensor
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, is_nested_int
    from torch.utils._device import DeviceContext
    from torch.utils._python_dispatch import _disable_current_modes, is_traceable_wrapper_subclass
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


def needs_gradients(dynamo_graph: GraphModule) -> bool:
    results = (node.meta.get("example_value") for node in dynamo_graph.graph.nodes if node.op != "placeholder")
    tensors = (tensor for result in results for tensor in leaves(result, Tensor))
    # Inside `torch.func.grad` the gradients are the transform's own.
    return any(t.grad_fn is not None and not torch._C._functorch.is_functorch_wrapped_tensor(t) for t in tensors)


def fake_mode() -> Any:
    with _private_api():
        return TracingContext.get().fake_mode


def fake(example: Any) -> Any:
    """An input's fake tensor, with the dynamic sizes that Dynamo gave it."""
    if not isinstance(example, Tensor):
        return example
    with _private_api():
        context = TracingContext.get().tensor_to_context.get(example)
        source = context and context.tensor_source
    return fake_mode().from_tensor(example, symbolic_context=context, source=source)


def trace(function: Callable[..., Any], fakes: Sequence[Any]) -> GraphModule:
    mode = fake_mode()
    try:
        with mode, enable_python_dispatcher(), preserve_node_meta():
            return proxy_tensor.make_fx(lambda *args: function(*args), pre_dispatch=True)(*fakes)
    finally:
        mode.shape_env.pending_fresh_unbacked_symbols.clear()


def record_call(target: Callable[..., Any], args: Sequence[Any], results: Callable[[], Any]) -> Any:
    """Inside `trace`: add one call to the graph without running it."""
    tracer = proxy_tensor.get_proxy_mode().tracer
    proxy = tracer.create_proxy("call_function", target, tuple(map(tracer.unwrap_proxy, args)), {})
    with proxy_tensor.disable_proxy_modes_tracing():
        made = results()
    return proxy_tensor.track_tensor_tree(made, proxy, constant=None, tracer=tracer)


def input_marks(original: Node, example: Any) -> dict[str, Any]:
    """What Dynamo knows of an input: whether it keeps its address, and where it came from."""
    marks, source = original.meta.get("tensor_dict", {}), getattr(original, "_dynamo_source", None)
    static = isinstance(example, torch.nn.Parameter) or "_dynamo_static_input_type" in marks
    return {"static": static, "origin": (source, marks), "name": _name(source) or original.name}


def is_fake(item: Any) -> bool:
    return isinstance(item, FakeTensor)


def unusual_kind(item: Any) -> str | None:
    """What one of Dynamo's example values is, unless that is a plain strided tensor or a number."""
    if not isinstance(item, Tensor):
        return "a nested tensor" if is_nested_int(item) else None
    if torch._C._functorch.is_functorch_wrapped_tensor(item):
        return "a functorch transform"
    if item.is_nested:
        return "a nested tensor"
    kind = getattr(item, "pytype", None) or type(item)
    if kind not in (FakeTensor, Tensor, torch.nn.Parameter) and is_traceable_wrapper_subclass(item):
        return f"the tensor subclass {kind.__name__}"
    if item.is_quantized or item.layout != torch.strided:
        return "a quantized tensor" if item.is_quantized else f"a tensor in {item.layout} layout"
    return None


def storages_behind(tensor: Tensor) -> set[int]:
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return storages_behind(torch._C._functorch.get_unwrapped(tensor))
    if is_traceable_wrapper_subclass(tensor):
        parts = leaves([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]], Tensor)
        return set().union(*map(storages_behind, parts))
    return {tensor.untyped_storage()._cdata} if tensor.layout == torch.strided else set()


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """Plain tensors that together hold any tensor's values."""
    if is_traceable_wrapper_subclass(tensor):
        parts = leaves([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]], Tensor)
        return [dense for part in parts for dense in dense_parts(part)]
    if tensor.is_nested:
        return list(tensor.unbind())
    return [tensor.dequantize() if tensor.is_quantized else tensor.to_dense()]


def depends_on_data(item: Any) -> bool:
    return bool(free_unbacked_symbols(item.shape if isinstance(item, Tensor) else item))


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
        node.meta.pop("overlaps", None)
        node._dynamo_source, node.meta["tensor_dict"] = source, marks
        node.meta["val"] = node.meta.pop("example", node.meta["val"])
        fakes.append(node.meta["val"] if is_fake(node.meta["val"]) else node.meta.pop("val"))
    return stock_inductor(module, fakes, patches)


def log_graph(name: str, text: Callable[[], str]) -> None:
    """Show a graph in TORCH_TRACE."""
    trace_structured("artifact", metadata_fn=lambda: {"name": name, "encoding": "string"}, payload_fn=text)


def reset_cuda_graphs() -> None:
    if torch.cuda.is_initialized():
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


def allow_variants(count: int) -> Any:
    """Past its limit of variants of one function, Dynamo would run eagerly with only a warning."""
    config = torch._dynamo.config
    limits = "recompile_limit", "accumulated_recompile_limit"
    return config.patch({key: max(count, getattr(config, key)) for key in limits})


def trace_changes_python_objects() -> bool:
    """In a backend: whether the traced code changes an object that was there before the call."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    effects = InstructionTranslator.current_tx().output.side_effects
    return any(variable.source and effects.is_modified(variable) for variable in effects.id_to_variable.values())


def state_is_plain() -> bool:
    """Whether `global_state` tells all, and torch's caches are on."""
    modes = torch.overrides._get_current_function_mode_stack()
    unusual = torch.is_grad_enabled() or torch._C._len_torch_dispatch_stack() or torch._C._is_any_autocast_enabled()
    unusual = unusual or torch._C._are_functorch_transforms_active() or torch.compiler.config.force_disable_caches
    return not unusual and all(isinstance(mode, DeviceContext) for mode in modes)


def global_state() -> tuple[Any, ...]:
    """The settings of torch's that change what a graph compiles to."""
    from torch._inductor import config

    devices = [mode.device for mode in torch.overrides._get_current_function_mode_stack() if hasattr(mode, "device")]
    precisions = [torch._C._get_fp32_precision_getter(backend, "matmul") for backend in ("cuda", "mkldnn")]
    attention = torch._C._get_flash_sdp_enabled(), torch._C._get_mem_efficient_sdp_enabled()
    custom_passes = [getattr(config, name) for name in dir(config) if re.search(r"custom_(pre_|post_)?pass$", name)]
    numerics = torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled(), precisions, attention
    return numerics, devices, config.save_config_portable(), custom_passes, torch.compiler.config.cache_key_tag


def _overloads(target: Any) -> list[Any]:
    if isinstance(target, torch._ops.OpOverloadPacket):
        return [getattr(target, name) for name in target.overloads()]
    return [target] if isinstance(target, torch._ops.OpOverload) else []


def schemas_of(target: Any) -> list[str]:
    """Empty unless this is one of `torch.ops`."""
    return [str(op._schema) for op in _overloads(target)]


def _all_nodes(dynamo_graph: GraphModule) -> list[Node]:
    return [node for module in dynamo_graph.modules() if isinstance(module, GraphModule) for node in module.graph.nodes]


def inlined_ops(dynamo_graph: GraphModule) -> list[str]:
    """The user's ops whose bodies are compiled into a graph: composite ones, and Triton ones."""
    from torch._library.simple_registry import find_torch_dispatch_rule
    from torch._subclasses.functional_tensor import FunctionalTensorMode

    ops = [op for node in _all_nodes(dynamo_graph) for op in _overloads(node.target)]
    users_own = [op for op in ops if not re.fullmatch(r"aten|prims|_?c10d.*|dsa|vllm", op.namespace)]
    return sorted(
        {op.name() for op in users_own if op._can_decompose() or find_torch_dispatch_rule(op, FunctionalTensorMode)}
    )


def has_dynamic_floats(dynamo_graph: GraphModule) -> bool:
    """Whether Dynamo has made an input of a Python float, as it does once it has seen one change."""
    values = (node.meta.get("example_value") for node in _all_nodes(dynamo_graph) if node.target == "item")
    return any(isinstance(value, torch.SymFloat) and not free_unbacked_symbols(value) for value in values)


def autograd_cache_where_sound(dynamo_graph: GraphModule) -> Any:
    """AOTAutograd's cache knows an op by its name, so it would serve an edited one's old body. Nor does it know the
    value of a dynamic float that Inductor makes a constant of, such as an eps (torch 2.11 to 2.14).
    """
    if inlined_ops(dynamo_graph) or has_dynamic_floats(dynamo_graph):
        return torch._functorch.config.patch(enable_autograd_cache=False)
    return contextlib.nullcontext()


def serializable() -> Any:
    """Inside, Inductor gives functions that `serialized` takes."""
    names = "bundled_autograd_cache", "force_autograd_cache", "bypass_autograd_cache_key"
    return torch._functorch.config.patch(dict.fromkeys(names, True))


def serialized(compiled: Any) -> bytes:
    with serializable():
        entry: Any = getattr(compiled, "serialize", None) and compiled.serialize()
    require(entry, "torch cannot serialize its graph")
    # Such a graph holds only under guards on storages that Dynamo keeps to itself.
    merges = any(getattr(wrapper, "needs_post_compile", False) for wrapper in entry.dispatch_wrappers)
    require(not merges, "it writes to an input that shares memory with another")
    return pickle.dumps(entry)


def deserialized(data: bytes) -> Callable[..., Any]:
    from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry

    return deserialize_bundled_cache_entry(pickle.loads(data))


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
    return isinstance(root_cause(error), torch._dynamo.exc.RestartAnalysis | torch._dynamo.exc.SkipFrame)


def root_cause(error: BaseException) -> BaseException:
    """The backend's own error, if Dynamo wrapped one."""
    return getattr(error, "inner_exception", error)
