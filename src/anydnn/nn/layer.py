"""The base of every layer."""

from typing import Any, ClassVar

from anydnn import lazy
from anydnn.errors import DTypeError
from anydnn.graph.custom import Pass
from anydnn.nn import calling, derived
from anydnn.nn.state import Stateful


@lazy.lacks(
    {
        "train eval": (
            "The mode belongs to a call: model(x, training=True) trains, and model(x) evaluates. "
            "To keep a part in inference mode, call its freeze()"
        ),
        "requires_grad_": "Use freeze() and unfreeze()",
        "zero_grad": "Leave the call out, as gradients are not stored in the model",
        "cuda cpu": "Use to('cuda') or to('cpu')",
        "half bfloat16 float double": "Use to, as in to(dtype='bfloat16')",
        "named_parameters": "Use parameters().items()",
        "buffers named_buffers": "They are in state_dict(), with the parameters",
        "register_buffer": "Assign the array, and put its name in the class's tuple `constants`",
        "register_parameter add_module": "Assign it to an attribute",
        "children named_children modules named_modules": (
            "Reach a layer through its attribute, or iterate over a Sequential"
        ),
    }
)
class Layer(Stateful):
    """A function of arrays, with parameters. It keeps nothing from one call to the next.

    To write a layer, subclass this and define `forward`. Its state is found among its attributes:
    a floating-point array is a parameter, unless `constants` names it; a layer, or a list or dict
    of layers, gives its own under a prefix; and a `Generator` goes into checkpoints.

    Attributes
    ----------
    training : bool
    lengths : array or None
        Those of the call that is in progress. In a frozen layer `training` is always False.

    Examples
    --------
    >>> from anydnn import nn
    >>> class Gain(nn.Layer):
    ...     def __init__(self, size):
    ...         self.gain = np.full(size, 2, np.float32)
    ...
    ...     def forward(self, x):
    ...         return x * self.gain
    >>> model = nn.Sequential(Gain(2), nn.Activation("relu"))
    >>> dnn.grad(lambda model, x: model(x).sum())(model, np.float32([[3, 4]]))
    {'0.gain': array([3., 4.], dtype=float32)}
    """

    training: Any = calling.FromMode()
    lengths: Any = calling.FromMode()
    _takes_an_array: ClassVar[bool] = True
    """Whether a built-in layer's x is an array, rather than whatever the layer before it gives."""
    _caller: ClassVar[calling.Caller]

    def __init_subclass__(cls, **keywords: Any) -> None:
        """A class that defines one of `forward` and `vjp` gets the other."""
        super().__init_subclass__(**keywords)
        last = next(kind for kind in cls.__mro__ if vars(kind).keys() & {"forward", "vjp"})
        is_new = last is cls or not issubclass(last, Layer)
        has_vjp = "vjp" in vars(last)
        if is_new and has_vjp:
            cls.forward = derived.forward_from(cls)  # type: ignore[method-assign]
        cls._caller = calling.Caller(cls)
        if is_new and not has_vjp:
            cls.vjp = derived.vjp_from(cls._caller)  # type: ignore[method-assign]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What the layer computes, from any arguments to any results. Call the layer, not this.

        Its arrays, the layer's own among them, are traced values: write it with anydnn's
        functions, operators and other layers, and its gradient follows. It gets ``training`` and
        ``lengths`` if it has parameters of those names.
        """
        raise self._undefined()

    def vjp(self, x: Any, wrt: frozenset[str], **mode: Any) -> Pass:
        """The result, and a function from its gradient to a dict of gradients by name.

        Define this instead of `forward` to give a gradient of your own. Outside `capture` it gets
        real arrays, so it may call another library. By default it follows from `forward`.

        Parameters
        ----------
        x : array
        wrt : set of str
            The gradients that the dict must hold, out of "x" and the names of `parameters`. Others
            are ignored, so looking at it only saves work. It is empty in a plain call.
        **mode
            ``training`` and ``lengths``.
        """
        raise self._undefined()

    def __call__(
        self,
        /,
        *args: Any,
        training: bool | calling.Default = calling.INHERITED,
        lengths: object = calling.INHERITED,
        **kwargs: Any,
    ) -> Any:
        """The result of `forward`.

        `training` turns on dropout and the batch's own statistics. `lengths` is for recurrent
        layers and attention; see `anydnn.rnn` and `anydnn.attention`. Both reach every layer below,
        unless a call there gives its own. At first they are False and None.
        """
        return type(self)._caller(self, self.forward, args, kwargs, training, lengths)

    def _undefined(self) -> DTypeError:
        return DTypeError(f"{type(self).__name__}: a layer must define forward, or vjp")


Layer._caller = calling.Caller(Layer)
