"""The private parts of Dynamo and Inductor that the backend needs, in one place."""

import contextlib
import pickle
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.traceback import preserve_node_meta

from ..formats.errors import DsaError
from ..patterns.nodes import attribute_path, leaves, require

TESTED = "2.11 to 2.16"

try:
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.source import ConstantSource
    from torch._guards import TracingContext
    from torch._inductor import list_mode_options
    from torch._logging import trace_structured
    from torch._subclasses import FakeTensor
    from torch.fx.experimental import proxy_tensor
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, free_unbacked_symbols, is_nested_int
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


def mark_dynamic(tensor: Tensor, *dims: int) -> None:
    """Compile for any size of these dimensions. A size of 1 stays static, as Dynamo requires."""
    for dim in dims:
        if tensor.shape[dim] > 1:
            torch._dynamo.maybe_mark_dynamic(tensor, dim)


def mark_rows(tensor: Tensor) -> None:
    """Any number of rows of this one shape, whatever other shapes Dynamo has seen in the same place."""
    for dim in range(tensor.ndim):
        (torch._dynamo.mark_static if dim else mark_dynamic)(tensor, dim)


def allow_variants(count: int, dynamic: bool = False) -> Any:
    """Past its limit of variants of one function, Dynamo would run eagerly with only a warning.

    With `dynamic` sizes, the fake tensors' cache seldom hits, and filling it takes a third of the tracing time.
    """
    config = torch._dynamo.config
    limits = {key: max(count, getattr(config, key)) for key in ("recompile_limit", "accumulated_recompile_limit")}
    return config.patch(limits | ({"fake_tensor_cache_enabled": False} if dynamic else {}))


def guard_strictly() -> Any:
    """Dynamo would not notice a module's new hook, and would make a tensor of a float that it has seen change."""
    return torch._dynamo.config.patch(skip_nnmodule_hook_guards=False, specialize_float=True)


def forget(function: Callable[..., Any]) -> None:
    torch._dynamo.reset_code(function.__code__)


def keeps_address(tensor: Tensor) -> bool:
    return hasattr(tensor, "_dynamo_static_input_type")


def state_is_plain() -> bool:
    """Whether `global_state` tells all, and torch's caches are on."""
    modes = torch.overrides._get_current_function_mode_stack()
    unusual = torch.is_grad_enabled() or torch._C._len_torch_dispatch_stack() or torch._C._is_any_autocast_enabled()
    unusual = unusual or torch._C._are_functorch_transforms_active() or torch.compiler.config.force_disable_caches
    return not unusual and all(isinstance(mode, DeviceContext) for mode in modes)


def global_state() -> tuple[Any, ...]:
    devices = [mode.device for mode in torch.overrides._get_current_function_mode_stack() if hasattr(mode, "device")]
    precision = torch._C._get_fp32_precision_getter("cuda", "matmul")
    return torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled(), precision, *devices


def ambient_code() -> tuple[Any, ...]:
    """What any trace may run, though no code names it."""
    module = torch.nn.modules.module
    return Tensor, module._global_forward_hooks, module._global_forward_pre_hooks


def inductor_config() -> dict[str, Any]:
    from torch._inductor import config

    return config.save_config_portable()


def size_guards(dynamo_graph: GraphModule, tensors: Mapping[str, Tensor]) -> tuple[str, dict[int, str]]:
    """At the end of a compile: the condition on these tensors' sizes under which the graph holds, and each of its
    inputs that is a size. Both are expressions in the tensors' names.
    """
    seen = TracingContext.get().tensor_to_context
    fakes = {name: fake(tensor) for name, tensor in tensors.items() if tensor in seen}
    conditions: list[str] = []
    homes: dict[Any, str] = {}  # a place to read each symbol from
    for name, tensor in fakes.items():
        sizes = {f"{name}.size({dim})": size for dim, size in enumerate(tensor.shape)}
        sizes |= {f"{name}.stride({dim})": size for dim, size in enumerate(tensor.stride())}
        unused = {f"{name}.stride({dim})" for dim, size in enumerate(tensors[name].shape) if size == 1}
        for text, size in sizes.items():
            if text not in unused and (isinstance(size, int) or size.node.expr.is_number):
                conditions.append(f"{text} == {int(size)}")
        for text, size in (sizes | {f"{name}.storage_offset()": tensor.storage_offset()}).items():
            if not isinstance(size, int):
                homes.setdefault(size.node.expr, text)
    names, dynamic = list(fakes), fake_mode().shape_env.produce_guards_expression(list(fakes.values()))
    conditions.append(re.sub(r"L\['t(\d+)'\]", lambda found: names[int(found[1])], dynamic or "True"))
    values = (node.meta["example_value"] for node in dynamo_graph.graph.find_nodes(op="placeholder"))
    inputs = {i: value.node.expr for i, value in enumerate(values) if isinstance(value, torch.SymInt)}
    require(all(size in homes for size in inputs.values() if not size.is_number), "an integer in it is dynamic")
    return f"bool({' and '.join(conditions)})", {i: homes.get(size, str(size)) for i, size in inputs.items()}


def size_function(expression: str) -> Callable[[Sequence[Tensor]], Any]:
    """For the expressions of `size_guards`, where the tensors are items of `t`."""
    return eval(f"lambda t: {expression}", dict(SYMPY_INTERP))


def inlined_ops(dynamo_graph: GraphModule) -> list[str]:
    """The ops from outside torch whose bodies are compiled into a graph: composite ones, and Triton ones."""
    from torch._library.simple_registry import find_torch_dispatch_rule
    from torch._subclasses.functional_tensor import FunctionalTensorMode

    graphs = [module.graph for module in dynamo_graph.modules() if isinstance(module, GraphModule)]
    ops: list[Any] = [node.target for graph in graphs for node in graph.nodes]
    ops += [getattr(op, name) for op in ops if isinstance(op, torch._ops.OpOverloadPacket) for name in op.overloads()]
    return [
        op.name()
        for op in ops
        if isinstance(op, torch._ops.OpOverload) and not re.fullmatch(r"aten|prims|_?c10d.*", op.namespace)
        if op._can_decompose() or find_torch_dispatch_rule(op, FunctionalTensorMode)
    ]


def decomposing_afresh() -> Any:
    """AOTAutograd's cache knows an op by its name, so it would serve an edited one's old body."""
    return torch._functorch.config.patch(enable_autograd_cache=False)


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
