"""anydnn against its peers, on the same device in the same run: ``python -m benchmarks``.

The workloads are in `benchmarks.rows`, one file per family. All times are in microseconds.
"""
