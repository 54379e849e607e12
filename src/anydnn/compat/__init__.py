"""Stand-ins for the cuDNN modules that CuPy 14 removed."""

from anydnn.compat._install import install_cupy

__all__ = ["install_cupy"]
