"""Let SGLang be imported with no GPU.

It imports compiled libraries at the top of its files, but for a model of ours on a CPU it calls only those in
`cpu_kernels`.
"""

import importlib.abc
import importlib.machinery
import sys
import types

from tests.sglang_engine import cpu_kernels

LIBRARIES = ("sgl_kernel", "torchvision")
CALLERS = ("sglang.srt.multimodal.exact_gpu_image_preprocess",)  # it calls torchvision as it is imported


class StandIn(types.ModuleType):
    """A module, or anything in one. It fails if it is called."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return StandIn(f"{self.__name__}.{name}")

    def __call__(self, *args, **kwargs):
        raise NotImplementedError(f"{self.__name__} is only a stand-in")


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in LIBRARIES or name in CALLERS:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return StandIn(spec.name)

    def exec_module(self, module):
        if module.__name__ == "sgl_kernel":
            vars(module).update({name: value for name, value in vars(cpu_kernels).items() if name.endswith("_cpu")})


def install():
    from transformers.utils import is_torchvision_available

    is_torchvision_available()  # transformers remembers the answer, and so does without
    sys.meta_path.insert(0, Finder())
