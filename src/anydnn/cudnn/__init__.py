"""cuDNN itself, for experts. This package knows pointers, not arrays.

Its three tiers can be mixed: `api` is the C API, `Descriptor` wraps any backend descriptor, and
`Graph` builds, plans and runs fused operations. Importing it loads no library.
"""

from anydnn.cudnn import api
from anydnn.cudnn._descriptor import Descriptor
from anydnn.cudnn._graph import Graph
from anydnn.cudnn._handles import handle
from anydnn.cudnn._loader import Library, library, version
from anydnn.cudnn._plan import Config, Plan
from anydnn.cudnn._tensor import Tensor, data_type

__all__ = [
    "Config",
    "Descriptor",
    "Graph",
    "Library",
    "Plan",
    "Tensor",
    "api",
    "data_type",
    "handle",
    "library",
    "version",
]
