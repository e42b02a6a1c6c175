"""Run Triton kernels on the CPU, with the interpreter's float conversions made exact.

Triton 3.6's interpreter truncates to bf16, mis-rounds to FP8 and multiplies bf16 as integers.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

NARROW = {tl.bfloat16: (torch.bfloat16, np.int16), tl.float8e4nv: (torch.float8_e4m3fn, np.int8)}
Builder = interpreter.InterpreterBuilder


def widened(handle):
    if handle.dtype.scalar not in NARROW:
        return handle.data
    dtype, bits = NARROW[handle.dtype.scalar]
    return torch.from_numpy(handle.data.copy().view(bits)).view(dtype).float().numpy()


def cast(self, source, wanted, rounding=None):
    values, wanted = widened(source), wanted.scalar
    if wanted not in NARROW:
        return interpreter.TensorHandle(values.astype(interpreter._get_np_dtype(wanted)), wanted)
    dtype, bits = NARROW[wanted]
    values = torch.from_numpy(values.astype(np.float32))
    values = (values.clamp(-448, 448) if bits is np.int8 else values).to(dtype)
    values = values.view(torch.int8 if bits is np.int8 else torch.int16).numpy()
    return interpreter.TensorHandle(values.view(interpreter._get_np_dtype(wanted)), wanted)


def dot(self, a, b, total, *_):
    product = np.matmul(widened(a).astype(np.float32), widened(b).astype(np.float32))
    return interpreter.TensorHandle(product + total.data, total.dtype.scalar)


def patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
    patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))  # numpy 2.4 wants the item()


def splat(self, shape, scalar, original=Builder.create_splat):
    """A comparison keeps its operands' type, so a broadcast condition would turn into numbers."""
    condition = scalar.data.dtype == bool
    return original(self, shape, interpreter.TensorHandle(scalar.data, tl.int1) if condition else scalar)


Builder.create_splat = splat
Builder.cast_impl = Builder.create_fp_to_fp = cast
Builder.create_dot = dot
interpreter._patch_lang_tensor = patch_tensor
np.seterr(all="ignore")
