"""The API of CuPy 13's ``cupyx.cudnn``, but for its fused-ops helpers, on cuDNN 9.

The functions that take arrays run on anydnn's ops, so they take NumPy arrays as well as CuPy's.
The constants are in `anydnn.compat.cupy_cuda_cudnn`.
"""

from anydnn.compat.cupy_cudnn._activation import (
    activation_backward,
    activation_forward,
    softmax_backward,
    softmax_forward,
)
from anydnn.compat.cupy_cudnn._batch_norm import (
    batch_normalization_backward,
    batch_normalization_forward_inference,
    batch_normalization_forward_training,
    batch_normalization_forward_training_ex,
)
from anydnn.compat.cupy_cudnn._convolution import (
    convolution_backward_data,
    convolution_backward_filter,
    convolution_forward,
    get_max_workspace_size,
    set_max_workspace_size,
)
from anydnn.compat.cupy_cudnn._ctc import ctc_loss
from anydnn.compat.cupy_cudnn._descriptors import (
    Descriptor,
    create_activation_descriptor,
    create_convolution_descriptor,
    create_filter_descriptor,
    create_op_tensor_descriptor,
    create_pooling_descriptor,
    create_reduce_tensor_descriptor,
    create_spatial_transformer_descriptor,
    create_tensor_descriptor,
    create_tensor_nd_descriptor,
    create_uninitialized_tensor_descriptor,
    get_data_type,
)
from anydnn.compat.cupy_cudnn._dropout import (
    DropoutStates,
    create_dropout_descriptor,
    create_dropout_states,
    set_dropout_descriptor,
)
from anydnn.compat.cupy_cudnn._handles import (
    add_tensor,
    get_handle,
    is_tensor_core_available,
    reset_handles,
)
from anydnn.compat.cupy_cudnn._network import (
    create_rnn_descriptor,
    get_rnn_lin_layer_bias_params,
    get_rnn_lin_layer_matrix_params,
)
from anydnn.compat.cupy_cudnn._pooling import pooling_backward, pooling_forward
from anydnn.compat.cupy_cudnn._rnn import (
    rnn_backward_data,
    rnn_backward_data_ex,
    rnn_backward_weights,
    rnn_backward_weights_ex,
    rnn_forward_inference,
    rnn_forward_inference_ex,
    rnn_forward_training,
    rnn_forward_training_ex,
)

__all__ = [
    "Descriptor",
    "DropoutStates",
    "activation_backward",
    "activation_forward",
    "add_tensor",
    "batch_normalization_backward",
    "batch_normalization_forward_inference",
    "batch_normalization_forward_training",
    "batch_normalization_forward_training_ex",
    "convolution_backward_data",
    "convolution_backward_filter",
    "convolution_forward",
    "create_activation_descriptor",
    "create_convolution_descriptor",
    "create_dropout_descriptor",
    "create_dropout_states",
    "create_filter_descriptor",
    "create_op_tensor_descriptor",
    "create_pooling_descriptor",
    "create_reduce_tensor_descriptor",
    "create_rnn_descriptor",
    "create_spatial_transformer_descriptor",
    "create_tensor_descriptor",
    "create_tensor_nd_descriptor",
    "create_uninitialized_tensor_descriptor",
    "ctc_loss",
    "get_data_type",
    "get_handle",
    "get_max_workspace_size",
    "get_rnn_lin_layer_bias_params",
    "get_rnn_lin_layer_matrix_params",
    "is_tensor_core_available",
    "pooling_backward",
    "pooling_forward",
    "reset_handles",
    "rnn_backward_data",
    "rnn_backward_data_ex",
    "rnn_backward_weights",
    "rnn_backward_weights_ex",
    "rnn_forward_inference",
    "rnn_forward_inference_ex",
    "rnn_forward_training",
    "rnn_forward_training_ex",
    "set_dropout_descriptor",
    "set_max_workspace_size",
    "softmax_backward",
    "softmax_forward",
]
