"""From a symbolic graph to the tasks of a replay: fuse, lower, simplify, and cut into stages."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from math import gcd

from anydnn.arrays.host import HostData, LiveData
from anydnn.arrays.operands import ALIGNMENT
from anydnn.arrays.view import row_major
from anydnn.cuda.device import Device
from anydnn.graph import epilogues, placement, simplify
from anydnn.graph.fuse import fuse
from anydnn.graph.lower import Lowering, image_order
from anydnn.graph.nodes import Call, Graph, Pullback, Value
from anydnn.graph.scope import Scope
from anydnn.graph.tasks import Tasks
from anydnn.problems.elementwise import Apply, Copy
from anydnn.problems.inspection import Inspect
from anydnn.problems.problem import Storage, Tensor
from anydnn.runtime.work import Task
from anydnn.settings import Options


@dataclass
class Compiled:
    """The stages are those of `replay.Stages`."""

    setup: list[Task]
    head: list[Task]
    body: list[Task]
    tail: list[Task]
    checks: list[Inspect]
    """Those that can be made before anything has run."""
    results: list[Tensor]
    hosts: dict[HostData, Tensor]


def compiled(
    scope: Scope,
    arguments: Mapping[Value, Tensor],
    reached: Mapping[Value, Tensor],
    results: Sequence[Value],
    device: Device,
    is_row_major: bool,
) -> Compiled:
    """`scope` is current. `reached` has the arrays that the function has come by itself."""
    graph = scope.graph
    differentiated = {node.call for node in graph.nodes if isinstance(node, Pullback)}
    epilogues.fuse(scope, 0, results, lambda node: node not in differentiated)
    # A CUDA graph keeps its addresses, so it works on copies of the arguments and results.
    own = {v: _buffer(graph, v) if device.is_gpu else t for v, t in arguments.items()}
    lowering = Lowering(graph, device, {**own, **reached})
    delivered, ends = [], []
    for value in results:
        tensor = lowering.tensor(value)
        order = row_major(tensor.ndim) if is_row_major else value.view.order
        delivered.append(Tensor.empty(tensor.shape, tensor.dtype, order))
        ends.append(lowering.copy(tensor, tensor.like() if device.is_gpu else delivered[-1]))
    outside = _regions(reached)
    members = Counter(outside.values())
    for storage, region in outside.items():
        storage.is_aliased = members[region] > 1
    outside |= {t.storage: t.storage for t in (*own.values(), *ends, *lowering.hosts.values())}
    numbers = {
        tensor.storage: data.values.item()
        for data, tensor in lowering.hosts.items()
        if not (isinstance(data, LiveData) or data.values.ndim or data.values.dtype.kind != "f")
    }

    tasks = Tasks(lowering.tasks, outside)
    simplify.prune(tasks)
    simplify.drop_copies(tasks)
    fuse(tasks, numbers)
    placement.accumulate(tasks, device.is_gpu)
    simplify.drop_copies(tasks)
    placement.write_parts(tasks, is_read_in_place=device.is_gpu)
    simplify.prune(tasks)

    steady = {t.storage for v, t in reached.items() if v in graph.watched and not tasks.writers(t)}
    steady |= numbers.keys()
    found = Compiled([], [], [], [], [], delivered, lowering.hosts)
    for task in tasks:
        problem = task.problem
        if isinstance(problem, Inspect) and not any(map(tasks.writers, problem.seen)):
            found.checks.append(problem)
        elif device.is_gpu and _is_steady(task, tasks, steady):
            steady.update(tensor.storage for tensor in problem.written.values())
            found.setup.append(task)
        else:
            found.body.append(task)
    if device.is_gpu:
        pairs = [(arguments[value], tensor) for value, tensor in own.items()]
        found.head = [_copy(given, copy) for given, copy in pairs if tasks.users(copy)]
        found.tail = [
            _copy(own[value], arguments[value]) for value in own if value in graph.written
        ]
        found.tail += map(_copy, ends, delivered)
    return found


def tensor_of(value: Value) -> Tensor:
    """For a value that is an array of the caller's."""
    view = value.view
    storage = Storage(view.nbytes, gcd(value.address, ALIGNMENT))
    return Tensor(view.shape, view.strides, view.dtype, storage=storage)


def _buffer(graph: Graph, argument: Value) -> Tensor:
    """The copy of an argument. Making it can put an image into a convolution's order for free."""
    order = argument.view.order
    for node in graph.nodes if argument not in graph.written else ():
        x = node.inputs.get("x")
        if isinstance(node, Call) and x and x.root is argument and x.view == argument.view:
            order = image_order(node) or order
    return Tensor.empty(argument.shape, argument.dtype, order)


def _regions(reached: Mapping[Value, Tensor]) -> dict[Storage, Hashable]:
    """Equal values for the arrays that may overlap."""
    found: dict[Storage, Hashable] = {}
    first, end = None, 0
    for value in sorted(reached, key=lambda value: value.address + value.view.extent[0]):
        low, high = (value.address + reach for reach in value.view.extent)
        first = first if low < end else reached[value].storage
        found[reached[value].storage], end = first, max(end, high)
    return found


def _is_steady(task: Task, tasks: Tasks, steady: set[Storage]) -> bool:
    """Whether it makes weights out of weights: no more than it reads, from what seldom changes."""
    problem = task.problem
    if not isinstance(problem, Apply | Copy):
        return False
    written = problem.written.values()
    read = [t for name, t in problem.tensors.items() if name not in problem.written]
    largest = max((tensor.storage.nbytes // tensor.dtype.itemsize for tensor in read), default=0)
    is_small = all(tasks.is_private(tensor) and tensor.size <= largest for tensor in written)
    return is_small and all(tensor.storage in steady for tensor in read)


def _copy(x: Tensor, y: Tensor) -> Task:
    return Task(Copy(x, y), Options(), False)
