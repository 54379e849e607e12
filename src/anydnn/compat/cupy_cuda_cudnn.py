"""What users of ``cupyx.cudnn`` took from ``cupy.cuda.cudnn``: constants, an error and versions.

Its raw C calls are in `anydnn.cudnn`, under their C names.
"""

from enum import IntEnum
from typing import TYPE_CHECKING

from anydnn.compat.cupy_cudnn._arguments import meaning
from anydnn.compat.cupy_cudnn._network import described
from anydnn.cudnn import api, data_type, version
from anydnn.errors import CudnnError as CuDNNError

available = True

_ITEM_SIZES = {data_type("float16"): 2, data_type("float32"): 4, data_type("float64"): 8}


def getVersion() -> int:
    """The loaded cuDNN's ``major * 10000 + minor * 100 + patch``."""
    return version()


def get_build_version() -> int:
    """The version that the bindings were written for."""
    return api.CUDNN_VERSION


def getRNNParamsSize(handle: int, rnnDesc: int, xDesc: int, dataType: int) -> int:
    """The bytes of a network's packed weights."""
    return described(rnnDesc, xDesc).size * meaning("dataType", dataType, _ITEM_SIZES)


_CONSTANTS = {name: value for name, value in vars(api).items() if name.startswith("CUDNN_")}
_CONSTANTS |= {
    name: member.value
    for enum in vars(api).values()
    if isinstance(enum, type) and issubclass(enum, IntEnum)
    for name, member in enum.__members__.items()
}
# cuDNN has dropped these enums, but old code still names their members.
_CONSTANTS |= {
    f"CUDNN_CONVOLUTION_{kind}_{preference}": value
    for kind in ("FWD", "BWD_DATA", "BWD_FILTER")
    for value, preference in enumerate(
        ("NO_WORKSPACE", "PREFER_FASTEST", "SPECIFY_WORKSPACE_LIMIT")
    )
}
_ADD_MODES = dict(IMAGE=0, SAME_HW=0, FEATURE_MAP=1, SAME_CHW=1, SAME_C=2, FULL_TENSOR=3)  # noqa: C408
_CONSTANTS |= {f"CUDNN_ADD_{mode}": value for mode, value in _ADD_MODES.items()}
globals().update(_CONSTANTS)

if TYPE_CHECKING:

    def __getattr__(name: str) -> int: ...


__all__ = ["CuDNNError", "available", "getRNNParamsSize", "getVersion", "get_build_version"]
__all__ += _CONSTANTS
