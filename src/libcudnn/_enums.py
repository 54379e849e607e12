"""The enums, as plain dicts with the keys of every release of the original."""


def _numbered(prefix: str, suffixes: str) -> dict[str, int]:
    """Count from 0. Suffixes joined by "=" share a value."""
    return {
        f"CUDNN_{prefix}{suffix}": value
        for value, synonyms in enumerate(suffixes.split())
        for suffix in synonyms.split("=")
    }


_PREFERENCES = "NO_WORKSPACE PREFER_FASTEST SPECIFY_WORKSPACE_LIMIT"

cudnnTensorFormat = _numbered("TENSOR_", "NCHW NHWC NCHW_VECT_C")
cudnnDataType = _numbered("DATA_", "FLOAT DOUBLE HALF INT8 INT32 INT8x4")
cudnnAddMode = _numbered("ADD_", "IMAGE=SAME_HW FEATURE_MAP=SAME_CHW SAME_C FULL_TENSOR")
cudnnNanPropagation = _numbered("", "NOT_PROPAGATE_NAN PROPAGATE_NAN")
cudnnSoftmaxAlgorithm = _numbered("SOFTMAX_", "FAST ACCURATE LOG")
cudnnSoftmaxMode = _numbered("SOFTMAX_MODE_", "INSTANCE CHANNEL")
cudnnActivationMode = _numbered("ACTIVATION_", "SIGMOID RELU TANH CLIPPED_RELU ELU")
cudnnPoolingMode = _numbered(
    "POOLING_",
    "MAX AVERAGE=AVERAGE_COUNT_INCLUDE_PADDING AVERAGE_COUNT_EXCLUDE_PADDING MAX_DETERMINISTIC",
)
cudnnConvolutionMode = _numbered("", "CONVOLUTION CROSS_CORRELATION")
cudnnConvolutionFwdPreference = _numbered("CONVOLUTION_FWD_", _PREFERENCES)
cudnnConvolutionBwdDataPreference = _numbered("CONVOLUTION_BWD_DATA_", _PREFERENCES)
cudnnConvolutionBwdFilterPreference = _numbered("CONVOLUTION_BWD_FILTER_", _PREFERENCES)
cudnnConvolutionFwdAlgo = _numbered(
    "CONVOLUTION_FWD_ALGO_",
    "IMPLICIT_GEMM IMPLICIT_PRECOMP_GEMM GEMM DIRECT FFT FFT_TILING WINOGRAD WINOGRAD_NONFUSED "
    "COUNT",
)
cudnnConvolutionBwdDataAlgo = _numbered(
    "CONVOLUTION_BWD_DATA_ALGO_", "0 1 FFT FFT_TILING WINOGRAD WINOGRAD_NONFUSED COUNT"
)
cudnnConvolutionBwdFilterAlgo = _numbered(
    "CONVOLUTION_BWD_FILTER_ALGO_", "0 1 FFT 3 WINOGRAD WINOGRAD_NONFUSED FFT_TILING COUNT"
)
