"""Descriptors for buffers, made as a user of libcudnn makes them."""

import libcudnn

TYPES = {"float32": 0, "float64": 1, "float16": 2}


def tensor(buffer):
    """Its descriptor and its address."""
    descriptor = libcudnn.cudnnCreateTensorDescriptor()
    dtype = TYPES[buffer.dtype.name]
    libcudnn.cudnnSetTensor4dDescriptor(descriptor, int(buffer.nhwc), dtype, *buffer.shape)
    return descriptor, buffer.address


def filters(buffer, dialect):
    descriptor = libcudnn.cudnnCreateFilterDescriptor()
    layout = [int(buffer.nhwc)] if dialect == "v6" else []
    libcudnn.cudnnSetFilter4dDescriptor(
        descriptor, TYPES[buffer.dtype.name], *layout, *buffer.shape
    )
    return descriptor, buffer.address


def convolution(*values):
    descriptor = libcudnn.cudnnCreateConvolutionDescriptor()
    libcudnn.cudnnSetConvolution2dDescriptor(descriptor, *values)
    return descriptor
