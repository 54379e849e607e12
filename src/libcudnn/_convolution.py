"""The passes of a convolution."""

from anydnn import cudnn
from libcudnn import _routes
from libcudnn._dialects import compatible, or_in_r2
from libcudnn._geometry import settled
from libcudnn._handles import Handle, launch
from libcudnn._registry import Integer, Pointer, find, plain
from libcudnn._tensors import tensor


def _run(
    conv: cudnn.Convolution,
    name: _routes.Name,
    handle: Pointer,
    pointers: tuple[Pointer, Pointer, Pointer],
    alpha: float,
    beta: float,
    algo: Integer | None = None,
    workspace: Pointer = None,
    size: Integer = 0,
) -> None:
    owner = find(Handle, handle)
    route = _routes.chosen(conv, name, owner, plain(algo))
    # Old code was sized for the old algorithms, so a workspace that is too small is no error.
    workspace = plain(workspace) if plain(size) >= route.workspace_size else None
    _routes.run(route, conv, owner, list(map(plain, pointers)), workspace, alpha, beta)


@compatible
def cudnnConvolutionForward(
    handle: Pointer,
    alpha: float,
    srcDesc: Pointer,
    srcData: Pointer,
    wDesc: Pointer,
    w: Pointer,
    convDesc: Pointer,
    algo: Integer,
    workspace: Pointer,
    workSpaceSizeInBytes: Integer,
    beta: float,
    destDesc: Pointer,
    destData: Pointer,
) -> None:
    """``dest = alpha * conv(src, w) + beta * dest``. The workspace may be ``None``."""
    with settled(srcDesc, wDesc, convDesc, destDesc) as conv:
        choice = algo, workspace, workSpaceSizeInBytes
        _run(conv, "forward", handle, (srcData, w, destData), alpha, beta, *choice)


def _backward_data_unaided(
    handle: Pointer,
    alpha: float,
    filterDesc: Pointer,
    filterData: Pointer,
    diffDesc: Pointer,
    diffData: Pointer,
    convDesc: Pointer,
    beta: float,
    gradDesc: Pointer,
    gradData: Pointer,
) -> None:
    with settled(gradDesc, filterDesc, convDesc, diffDesc) as conv:
        _run(conv, "backward_data", handle, (diffData, filterData, gradData), alpha, beta)


@or_in_r2(_backward_data_unaided)
def cudnnConvolutionBackwardData(
    handle: Pointer,
    alpha: float,
    wDesc: Pointer,
    w: Pointer,
    dyDesc: Pointer,
    dy: Pointer,
    convDesc: Pointer,
    algo: Integer,
    workspace: Pointer,
    workSpaceSizeInBytes: Integer,
    beta: float,
    dxDesc: Pointer,
    dx: Pointer,
) -> None:
    """Blend the gradient of the convolution's input into `dx`."""
    with settled(dxDesc, wDesc, convDesc, dyDesc) as conv:
        choice = algo, workspace, workSpaceSizeInBytes
        _run(conv, "backward_data", handle, (dy, w, dx), alpha, beta, *choice)


def _backward_filter_unaided(
    handle: Pointer,
    alpha: float,
    srcDesc: Pointer,
    srcData: Pointer,
    diffDesc: Pointer,
    diffData: Pointer,
    convDesc: Pointer,
    beta: float,
    gradDesc: Pointer,
    gradData: Pointer,
) -> None:
    with settled(srcDesc, gradDesc, convDesc, diffDesc) as conv:
        _run(conv, "backward_filter", handle, (diffData, srcData, gradData), alpha, beta)


@or_in_r2(_backward_filter_unaided)
def cudnnConvolutionBackwardFilter(
    handle: Pointer,
    alpha: float,
    xDesc: Pointer,
    x: Pointer,
    dyDesc: Pointer,
    dy: Pointer,
    convDesc: Pointer,
    algo: Integer,
    workspace: Pointer,
    workSpaceSizeInBytes: Integer,
    beta: float,
    dwDesc: Pointer,
    dw: Pointer,
) -> None:
    """Blend the gradient of the convolution's filters into `dw`."""
    with settled(xDesc, dwDesc, convDesc, dyDesc) as conv:
        choice = algo, workspace, workSpaceSizeInBytes
        _run(conv, "backward_filter", handle, (dy, x, dw), alpha, beta, *choice)


@compatible
def cudnnConvolutionBackwardBias(
    handle: Pointer,
    alpha: float,
    srcDesc: Pointer,
    srcData: Pointer,
    beta: float,
    destDesc: Pointer,
    destData: Pointer,
) -> None:
    """Blend the sum of dy, in `src`, over all but its channels into `dest`."""
    dy, db = (tensor(srcDesc), srcData), (tensor(destDesc), destData)
    launch("cudnnConvolutionBackwardBias", handle, alpha, *dy, beta, *db)
