"""A layer's matrices lie end to end on a card, so that those of one input run as one product.

In decode a quantised product is two kernel launches, however small it is. Each matrix also stays a
tensor of its own, so joining takes no memory and a prefill need not know of it.
"""

from collections.abc import Hashable, Mapping, Sequence

from evener.checkpoint.formats import F32, NVFP4
from evener.checkpoint.gguf_file import StoredTensor
from evener.ggml import Type
from evener.models.ops import Projection, Weight
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.graph import Node
from worker_svc.backends.ggml.tensor import PlacedTensor, TensorLayout, floats

Weights = Mapping[str, PlacedTensor]

# With several tokens, CUDA leaves a float matrix to cuBLAS unless its rows come in these.
_BATCHED_ROWS = 32
_FLOATS = Type.F32, Type.F16, Type.BF16


class JoinedTensor(PlacedTensor):
    """A joined tensor is some of the rows of `whole`."""

    def __init__(self, whole: PlacedTensor, first_row: int, shape: tuple[int, ...]) -> None:
        """Make a tensor of this shape over the memory of `whole`, from its row `first_row` on."""
        kind = whole.layout.type
        offset = TensorLayout(kind, (first_row, *shape[1:])).nbytes
        super().__init__(whole.buffer, TensorLayout(kind, shape), whole.offset + offset)
        self.whole = whole
        self.first_row = first_row


def allocate_joined(card: GgmlDevice, stored: Sequence[StoredTensor]) -> dict[str, PlacedTensor]:
    """Allocate the tensors by name. A layer's matrices of one format and width share one tensor."""
    groups: list[list[StoredTensor]] = []
    open_groups: dict[Hashable, list[StoredTensor]] = {}
    for each in stored:
        key = _join_key(each)
        if key not in open_groups:
            open_groups[key] = []
            groups.append(open_groups[key])
        open_groups[key].append(each)
        if each.nbytes % card.alignment:  # a card could not address a tensor that came next
            del open_groups[key]

    tensors: dict[str, PlacedTensor] = {}
    wholes = card.allocate_tensors([_joined_layout(group) for group in groups])
    for group, whole in zip(groups, wholes, strict=True):
        first_row = 0
        for each in group:
            tensors[each.name] = JoinedTensor(whole, first_row, each.shape)
            first_row += each.shape[0]
    return tensors


def runs(
    projections: Sequence[Projection], weights: Weights, tokens: int
) -> list[list[Projection]]:
    """Sort the projections into runs that lie end to end in memory, and so can be one product.

    `tokens` is the number of rows in their common input.
    """

    def follows(earlier: Weight | None, later: Weight | None) -> bool:
        """Return whether `later` starts where `earlier` ends in one tensor, or both are None."""
        if not (earlier and later):
            return earlier is later
        first = weights[earlier.name]
        second = weights[later.name]
        if not (isinstance(first, JoinedTensor) and isinstance(second, JoinedTensor)):
            return False
        return first.whole is second.whole and first.first_row + first.shape[0] == second.first_row

    def extends(run: list[Projection], each: Projection) -> bool:
        """Return whether `each` can join the end of the run without slowing its product."""
        is_float = weights[each.matrix.name].layout.type in _FLOATS
        is_ragged_float = is_float and each.matrix.shape[0] % _BATCHED_ROWS
        is_adjacent = follows(run[-1].matrix, each.matrix) and follows(run[-1].bias, each.bias)
        return is_adjacent and not (tokens > 1 and is_ragged_float)

    found: list[list[Projection]] = []
    for each in projections:
        if run := next((run for run in found if extends(run, each)), None):
            run.append(each)
        else:
            found.append([each])
    return found


def product(x: Node, run: Sequence[Projection], weights: Weights) -> Node:
    """Apply projections that lie end to end in memory to `x`, as one matrix product.

    Return their results side by side, as [tokens, all their outputs].
    """
    rows = sum(each.matrix.shape[0] for each in run)
    first = weights[run[0].matrix.name]
    assert isinstance(first, JoinedTensor)
    matrix = x.graph.lift(first.whole).narrow(0, first.first_row, rows)
    result = x.graph.op("mul_mat", matrix, x)
    if bias := run[0].bias:  # a view's node would keep cards from fusing the addition
        return result + x.graph.lift(weights[bias.name].alias(floats(rows)))
    return result


def _join_key(stored: StoredTensor) -> Hashable:
    """Return a key that is the same for tensors that may be joined."""
    layer = tuple(stored.name.split(".")[:2])
    if len(stored.shape) == 2 and stored.scale == 1 and stored.format != NVFP4:
        return layer, stored.format, stored.shape[1]
    if len(stored.shape) == 1 and stored.name.endswith(".bias") and stored.format == F32:
        return layer
    return stored.name


def _joined_layout(group: Sequence[StoredTensor]) -> TensorLayout:
    """Return the layout of one tensor that holds all these tensors' rows, end to end."""
    rows = sum(each.shape[0] for each in group)
    return TensorLayout(group[0].format.id, (rows, *group[0].shape[1:]))
