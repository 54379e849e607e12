"""Devices, streams, memory, run-time compilation and graph capture, over cuda-bindings.

Pointers and streams are plain integers here. Importing this package starts no CUDA.
"""
