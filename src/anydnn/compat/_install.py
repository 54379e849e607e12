"""Give CuPy back its three cuDNN modules."""

import sys
from importlib import import_module
from importlib.util import find_spec

from anydnn.compat import cupy_cuda_cudnn, cupy_cudnn

_MODULES = {"cupy.cudnn": cupy_cudnn, "cupyx.cudnn": cupy_cudnn, "cupy.cuda.cudnn": cupy_cuda_cudnn}


def install_cupy() -> None:
    """Make ``cupy.cudnn``, ``cupyx.cudnn`` and ``cupy.cuda.cudnn`` importable in this process.

    Call it before importing a package that looks for them, such as SigPy. It writes no file, may
    be called again, and leaves alone a CuPy that has its own ``cupyx.cudnn``. Without CuPy it
    raises `ModuleNotFoundError`.
    """
    # The other two are wrappers, which CuPy 13 ships even where it was built without cuDNN.
    if find_spec("cupyx.cudnn"):
        return
    for name, module in _MODULES.items():
        parent, _, child = name.rpartition(".")
        setattr(import_module(parent), child, module)
        sys.modules[name] = module
