"""Calls of the op behind `anydnn.ndimage`. It is not public, so it has no record."""

from anydnn.ops.filter import Recipe, ndimage


def kernels(floats):
    """With their gradients they reach each of its kernels. ``floats(*shape)`` gives float32."""
    x = floats(37, 141)

    def call(*stages, w=None):
        terms = (
            tuple((kind, size, (size[0] // 2, size[1] // 3), mode) for kind, size, mode in stages),
        )
        return (
            ndimage,
            [x, Recipe(terms, (0.0, 0.0), "float32", "float32", False, None, True)],
            {"w": w},
        )

    yield call(("sum", (5, 4), "symmetric"), w=floats(5, 4))
    yield call(("sum", (33, 35), "circular"), w=floats(33, 35))
    yield call(("mean", (531, 1), "replicate"))
    yield call(("max", (17, 1), "zeros"), ("max", (1, 3), "reflect"))
