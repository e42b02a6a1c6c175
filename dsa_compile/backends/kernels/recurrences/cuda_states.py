"""How the CUDA kernels of the recurrences take their arguments."""

import ctypes

from ....formats.errors import DsaError
from ....ops.recurrences import CarriedStates


def struct(*fields: int) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(fields))(*fields)


def states_argument(states: CarriedStates) -> ctypes.Array[ctypes.c_int64]:
    """The `States` of states.cuh."""
    if states.data.data_ptr() % 16 or states.data.stride(0) % 4:
        raise DsaError("each of the delta rule's states must start on a multiple of 16 bytes")
    pairs = ((tensor.data_ptr(), tensor.stride(0) * tensor.itemsize // 4) for tensor in states[1:])
    return struct(states.data.data_ptr(), states.data.stride(0), *(field for pair in pairs for field in pair))
