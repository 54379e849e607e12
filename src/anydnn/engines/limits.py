"""The geometry of the convolutions that a vendor's library is trusted with.

cuDNN and oneDNN accept more than they get right: cuDNN 9.19 can take a stride of 16 for one of 8. A
list of their faults would hold only those already met, so each is shown only geometry on which the
soak has checked every one of its engines. Any other convolution is padded first, or unfolded into a
matrix product, or runs on an engine of ours. Soak a limit before widening it.
"""

from dataclasses import dataclass, replace

from anydnn.arrays.view import Shape
from anydnn.errors import UnsupportedError
from anydnn.problems.window import Window


@dataclass(frozen=True)
class Limits:
    """The most along any one axis.

    Padding is narrower than the window, and no wider than the input.
    """

    stride: int
    extent: tuple[int, int, int]
    """The cells that a window covers, with its dilation, in a convolution over 1, 2 and 3 axes."""

    def breach(self, window: Window, spatial: Shape) -> str | None:
        """What takes a window, over an input of size `spatial`, outside the limits."""
        most_extent = self.extent[len(spatial) - 1]
        if max(window.stride) > self.stride:
            return f"a stride over {self.stride}"
        if max(window.extent) > most_extent:
            return f"a window of over {most_extent} cells"
        for n, extent, padding in zip(spatial, window.extent, window.padding, strict=True):
            if max(padding) > min(n, extent - 1):
                return "padding so wide"
        return None

    def check(self, window: Window, spatial: Shape) -> None:
        """Decline a window that is outside the limits."""
        if breach := self.breach(window, spatial):
            raise UnsupportedError(f"is not trusted with {breach}")


CUDNN = Limits(stride=8, extent=(1024, 128, 64))


@dataclass(frozen=True)
class OneDnnLimits(Limits):
    """Padding is narrower than the window, but may be wider than the input, as in atrous layers."""

    padding: int | None = None
    """If given, the most with a stride or over 3 taps. The window must then fit the input too."""

    def breach(self, window: Window, spatial: Shape) -> str | None:
        most = self.padding if max(window.stride) > 1 or max(window.size) > 3 else None
        for n, extent, padding in zip(spatial, window.extent, window.padding, strict=True):
            if max(padding) >= extent:
                return "padding as wide as the window"
            if most is not None and (max(padding) > most or extent > n):
                return f"padding over {most}, or a window longer than the input"
        return super().breach(window.unpadded(), spatial)


ONEDNN = OneDnnLimits(stride=1024, extent=(8192, 256, 64))
ONEDNN_FILTER = replace(ONEDNN, padding=2)
"""For a filter's gradient, where wider padding gives wrong sums, a hang or a corrupt heap."""
