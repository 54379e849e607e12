"""The ops that cuDNN runs near the hardware's limit, and the products that go to cuBLAS."""

from anydnn import cudnn


def version() -> str:
    return str(cudnn.version())
