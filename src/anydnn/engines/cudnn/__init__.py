"""The ops that cuDNN runs near the hardware's limit, through its graph API."""

from anydnn import cudnn


def version() -> str:
    return str(cudnn.version())
