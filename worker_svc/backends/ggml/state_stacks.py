"""Recurrent states of one shape lie side by side, so that drafts are accepted in a few launches.

A row with drafts leaves each state as it is, and stores what each token would feed it. Accepting
replays the tokens that were right. ggml's kernels take a batch of sequences, and here each layer
stands for one.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from evener.models.cache_spec import CacheKey, ConvState, RecurrentState
from worker_svc.backends.ggml.caches import GgmlCache
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.graph import Graph, Node
from worker_svc.backends.ggml.tensor import PlacedTensor, floats

# A stack's new states pass through scratch memory, which on the CPU should stay in its cache.
_MAX_CARD_STACK_BYTES = 32 * 2**20
_MAX_HOST_STACK_BYTES = 4 * 2**20


class StateStack:
    def __init__(
        self,
        device: GgmlDevice,
        spec: RecurrentState,
        keys: Sequence[CacheKey],
        slots: int,
        drafts: int,
    ) -> None:
        """Allocate the recurrent states named by `keys` as one [layers, ...] tensor a slot.

        With `drafts`, there is also room for the inputs of that many tokens and one more, which
        wait there until they are accepted.
        """
        self._spec = spec
        shapes = spec.update_shapes if drafts else ()
        layouts = [floats(len(keys), *spec.shape)]
        layouts += (floats(len(keys), _aligned_rows(device, drafts + 1, x), *x) for x in shapes)
        tensors = iter(device.allocate_tensors(layouts * slots))
        # By slot: the states, and then each kind of pending update.
        self._tensors = [[next(tensors) for _ in layouts] for _ in range(slots)]

        self.caches: dict[CacheKey, GgmlCache] = {}
        for index, key in enumerate(keys):
            states = [_layer(own[0], index, spec.shape[0]) for own in self._tensors]
            pending = [[_layer(x, index, drafts + 1) for x in own[1:]] for own in self._tensors]
            self.caches[key] = GgmlCache(device, states, rows=1, pending_updates=pending)

    def accept(self, graph: Graph, slot: int, drafts: range) -> None:
        """Record the update of the slot's recurrent states by the tokens that were accepted.

        `drafts` are those tokens' indices in the slot's last step with drafts, whose inputs were
        kept.
        """
        states, *pending = map(graph.lift, self._tensors[slot])
        updates = [x.narrow(1, drafts.start, len(drafts)) for x in pending]
        if isinstance(self._spec, ConvState):
            window = graph.concat([states, *updates], 1)
            graph.store(window.narrow(1, len(drafts), self._spec.tokens), states)
        else:
            _advance_delta_rule(states, *updates)


def stack_states(
    device: GgmlDevice, specs: Mapping[CacheKey, RecurrentState], slots: int, drafts: int
) -> list[StateStack]:
    """Allocate the recurrent states, with those of one shape side by side in a few tensors.

    `drafts` is the most draft tokens of one slot in a step.
    """
    keys_by_spec = defaultdict[RecurrentState, list[CacheKey]](list)
    for key, spec in specs.items():
        keys_by_spec[spec].append(key)
    max_bytes = _MAX_HOST_STACK_BYTES if device.is_host else _MAX_CARD_STACK_BYTES
    stacks = []
    for spec, keys in keys_by_spec.items():
        nbytes = floats(*spec.shape).nbytes
        size = 1 if nbytes % device.alignment else max(1, max_bytes // nbytes)
        for start in range(0, len(keys), size):
            stacks.append(StateStack(device, spec, keys[start : start + size], slots, drafts))
    return stacks


def _advance_delta_rule(states: Node, k: Node, v: Node, g: Node, beta: Node) -> None:
    """Apply these tokens' updates in place to the states of all layers, as one batch."""
    graph = states.graph
    # Only the states are wanted, so the keys stand in for the queries.
    packed = graph.op("gated_delta_net", k, k, v, g.contiguous(), beta.contiguous(), states, 1)
    # CUDA's kernel writes straight to a target that is a view with a row for each sequence.
    layers = states.shape[0]
    values = math.prod(states.shape[1:])
    target = graph.op("view_2d", states, values, layers, floats(values).nbytes, 0, rank=2)
    graph.store(packed.flat(math.prod(v.shape), layers * values), target)


def _aligned_rows(device: GgmlDevice, rows: int, shape: tuple[int, ...]) -> int:
    """Round up a count of f32 rows of this shape, so their bytes suit the device's alignment."""
    multiple = device.alignment // math.gcd(device.alignment, floats(*shape).nbytes)
    return rows + -rows % multiple


def _layer(stack: PlacedTensor, index: int, rows: int) -> PlacedTensor:
    """Return a view of `stack[index, :rows]`, where the first axis is the layer."""
    offset = index * floats(*stack.shape[1:]).nbytes
    return stack.alias(floats(rows, *stack.shape[2:]), offset)
