"""cuDNN itself, for experts. This package knows pointers, not arrays.

Its tiers can be mixed. `api` is the C API, and `call` runs any function of it on Python values.
There is a class for each classic descriptor, and `Descriptor` for all backend ones. `Convolution`
lists, times and runs the classic algorithms, and `Graph` builds, plans and runs fused operations.
Importing the package loads no library.
"""

from typing import TYPE_CHECKING

from anydnn import lazy

if TYPE_CHECKING:
    from anydnn.cudnn import api
    from anydnn.cudnn._convolution import Algorithm, Convolution, Pass, TransposedConvolution
    from anydnn.cudnn._descriptor import Descriptor
    from anydnn.cudnn._graph import Graph
    from anydnn.cudnn._handles import handle
    from anydnn.cudnn._invoke import call
    from anydnn.cudnn._kinds import (
        ActivationDescriptor,
        ConvolutionDescriptor,
        CTCLossDescriptor,
        DropoutDescriptor,
        FilterDescriptor,
        LRNDescriptor,
        OpTensorDescriptor,
        PoolingDescriptor,
        ReduceTensorDescriptor,
        RNNDataDescriptor,
        RNNDescriptor,
        SpatialTransformerDescriptor,
        TensorDescriptor,
    )
    from anydnn.cudnn._loader import Library, library, version
    from anydnn.cudnn._log import set_log_level
    from anydnn.cudnn._plan import Config, Plan
    from anydnn.cudnn._tensor import Tensor, data_type
else:
    _HOMES = {
        "api": "api",
        "_convolution": "Algorithm Convolution Pass TransposedConvolution",
        "_descriptor": "Descriptor",
        "_graph": "Graph",
        "_handles": "handle",
        "_invoke": "call",
        "_kinds": (
            "ActivationDescriptor ConvolutionDescriptor CTCLossDescriptor DropoutDescriptor "
            "FilterDescriptor LRNDescriptor OpTensorDescriptor PoolingDescriptor "
            "ReduceTensorDescriptor RNNDataDescriptor RNNDescriptor SpatialTransformerDescriptor "
            "TensorDescriptor"
        ),
        "_loader": "Library library version",
        "_log": "set_log_level",
        "_plan": "Config Plan",
        "_tensor": "Tensor data_type",
    }
    __getattr__, __dir__ = lazy.exports(globals(), _HOMES)

__all__ = [
    "ActivationDescriptor",
    "Algorithm",
    "CTCLossDescriptor",
    "Config",
    "Convolution",
    "ConvolutionDescriptor",
    "Descriptor",
    "DropoutDescriptor",
    "FilterDescriptor",
    "Graph",
    "LRNDescriptor",
    "Library",
    "OpTensorDescriptor",
    "Pass",
    "Plan",
    "PoolingDescriptor",
    "RNNDataDescriptor",
    "RNNDescriptor",
    "ReduceTensorDescriptor",
    "SpatialTransformerDescriptor",
    "Tensor",
    "TensorDescriptor",
    "TransposedConvolution",
    "api",
    "call",
    "data_type",
    "handle",
    "library",
    "set_log_level",
    "version",
]
