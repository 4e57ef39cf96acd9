"""The null device sees the races and bad ids that are planted here, and passes what is ordered."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bench.null_cuda.build import built_libraries
from bench.null_cuda.device import NullDevice
from evener import ggml
from evener.ggml import Type, lib

pytestmark = pytest.mark.counts

SLOTS = 16
WIDTH = 256
TOP_K = 2
SLOT_BYTES = WIDTH * lib.row_size(Type.Q8_0, WIDTH)


def bind(name, arguments):
    """Return a function of ggml that Evener itself has no use for. It takes only pointers."""
    library = ctypes.CDLL(str(ggml.LIBRARY_FOLDER / "libggml.so"))
    return ctypes.CFUNCTYPE(*[ctypes.c_void_p] * (1 + arguments))((f"ggml_{name}", library))


event_new = bind("backend_event_new", 1)
event_record = bind("backend_event_record", 2)
event_wait = bind("backend_event_wait", 2)
view_init = bind("backend_view_init", 1)


class Card:
    """It has a pool of experts, two streams and pinned memory, all through ggml's own calls."""

    def __init__(self, device):
        handle = device.cards[0]
        self.compute = lib.backend_dev_init(handle, None)
        self.copier = lib.backend_dev_init(handle, None)
        self.context = lib.init(ggml.InitParams(2**20, None, True))
        self._event = event_new(handle)
        self._buffer_type = lib.backend_dev_buffer_type(handle)
        pinned = lib.backend_buft_alloc_buffer(lib.backend_dev_host_buffer_type(handle), SLOT_BYTES)
        self._pinned_address = lib.backend_buffer_get_base(pinned)
        self.pinned = np.frombuffer(
            (ctypes.c_uint8 * SLOT_BYTES).from_address(self._pinned_address), np.uint8
        )
        self.pool = self.tensor(Type.Q8_0, WIDTH, WIDTH, SLOTS)

    def tensor(self, kind, *sizes, values=None):
        tensor = self.place(lib.new_tensor_4d(self.context, kind, *(*sizes, 1, 1, 1)[:4]))
        if values is not None:
            lib.backend_tensor_set(tensor, values.ctypes.data, 0, values.nbytes)
        return tensor

    def place(self, tensor):
        nbytes = lib.backend_buft_get_alloc_size(self._buffer_type, tensor)
        buffer = lib.backend_buft_alloc_buffer(self._buffer_type, nbytes)
        lib.backend_tensor_alloc(buffer, tensor, lib.backend_buffer_get_base(buffer))
        return tensor

    def ids(self, *values):
        return self.tensor(Type.I32, len(values), values=np.array(values, np.int32))

    def graph(self, root):
        graph = lib.new_graph_custom(self.context, 64, False)
        lib.build_forward_expand(graph, root)
        for index in range(lib.graph_n_nodes(graph)):
            node = lib.graph_node(graph, index)
            if ggml.TensorStruct.from_address(node).view_src:
                view_init(node)
            else:
                self.place(node)
        return graph

    def launch(self, graph):
        assert not lib.backend_graph_compute_async(self.compute, graph)

    def product(self, ids):
        x = self.tensor(Type.F32, WIDTH)
        return self.graph(lib.mul_mat_id(self.context, self.pool, x, ids))

    def gather(self, ids):
        """Copy whole slots out of the pool, as rows of I32."""
        rows = lib.new_tensor_4d(self.context, Type.I32, SLOT_BYTES // 4, SLOTS, 1, 1)
        pool = ggml.TensorStruct.from_address(self.pool)
        lib.backend_tensor_alloc(pool.buffer, rows, pool.data)
        return self.graph(lib.get_rows(self.context, rows, ids))

    def routed_ids(self, tokens):
        router = self.tensor(Type.F32, WIDTH, SLOTS)
        logits = lib.mul_mat(self.context, router, self.tensor(Type.F32, WIDTH, tokens))
        return lib.argsort_top_k(self.context, lib.soft_max(self.context, logits), TOP_K)

    def upload(self, slot):
        arguments = self.pool, self._pinned_address, slot * SLOT_BYTES, SLOT_BYTES
        lib.backend_tensor_set_async(self.copier, *arguments)

    def download(self, slot):
        arguments = self.pool, self._pinned_address, slot * SLOT_BYTES, SLOT_BYTES
        lib.backend_tensor_get_async(self.compute, *arguments)

    def read(self, tensor, count):
        values = np.empty(count, np.int32)
        lib.backend_tensor_get_async(self.compute, tensor, values.ctypes.data, 0, values.nbytes)
        return values

    def order(self, first, second):
        event_record(self._event, first)
        event_wait(second, self._event)


@pytest.fixture(scope="module")
def device():
    return NullDevice(built_libraries().device)


@pytest.fixture
def card(device):
    device.take_faults()
    return Card(device)


def faults(device):
    return [fault.partition(" on another stream")[0] for fault in device.take_faults()]


USERS = pytest.mark.parametrize(
    ("use", "name"), [(Card.product, "MUL_MAT_ID"), (Card.gather, "GET_ROWS")]
)


@USERS
def test_reading_a_slot_that_is_being_filled_is_a_race(device, card, use, name):
    graph = use(card, card.ids(3, 7))
    card.upload(7)
    card.launch(graph)
    assert faults(device) == [f"race: {name} reads what an upload writes"]


@USERS
def test_filling_a_slot_that_is_being_read_is_a_race(device, card, use, name):
    graph = use(card, card.ids(3, 7))
    for _ in range(3):  # the third launch replays a CUDA graph
        lib.backend_synchronize(card.compute)
        card.launch(graph)
    uploader = threading.Thread(target=card.upload, args=(3,))
    uploader.start()
    uploader.join()
    assert faults(device) == [f"race: an upload writes what {name} reads"]


@pytest.mark.parametrize("use", [Card.product, Card.gather])
def test_other_slots_may_be_filled_at_any_time(device, card, use):
    graph = use(card, card.ids(3, 7))
    card.upload(6)
    card.launch(graph)
    card.upload(8)
    assert not faults(device)


@pytest.mark.parametrize("by_event", [True, False], ids=["event", "host"])
def test_an_event_or_a_wait_orders_two_streams(device, card, by_event):
    order = card.order if by_event else lambda first, _: lib.backend_synchronize(first)
    graph = card.product(card.ids(3, 7))
    card.upload(7)
    order(card.copier, card.compute)
    card.launch(graph)
    order(card.compute, card.copier)
    card.upload(7)
    assert not faults(device)


@pytest.mark.parametrize("takes_result", [False, True])
def test_a_tasks_wait_counts_only_for_whoever_takes_its_result(device, card, takes_result):
    graph = card.product(card.ids(3, 7))

    def upload():
        card.upload(7)
        lib.backend_synchronize(card.copier)

    with device.following_thread_pools():
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(upload)
        if takes_result:
            future.result()
    card.launch(graph)
    assert faults(device) == (
        [] if takes_result else ["race: MUL_MAT_ID reads what an upload writes"]
    )


@pytest.mark.parametrize("waits_first", [False, True])
def test_a_task_knows_only_of_the_waits_before_its_submission(device, card, waits_first):
    card.launch(card.product(card.ids(3, 7)))
    may_start = threading.Event()
    if waits_first:
        lib.backend_synchronize(card.compute)
    with device.following_thread_pools(), ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: may_start.wait() and card.upload(7))
        lib.backend_synchronize(card.compute)
        may_start.set()
    assert faults(device) == (
        [] if waits_first else ["race: an upload writes what MUL_MAT_ID reads"]
    )


def test_an_event_does_not_cover_what_is_queued_after_it(device, card):
    graph = card.product(card.ids(3, 7))
    card.upload(3)
    card.order(card.copier, card.compute)
    card.upload(7)
    card.launch(graph)
    assert faults(device) == ["race: MUL_MAT_ID reads what an upload writes"]


def test_copies_race_on_pinned_memory_too(device, card):
    card.download(0)
    card.upload(1)
    assert faults(device) == ["race: an upload reads what a download writes"]


@pytest.mark.parametrize("waits_first", [False, True])
def test_the_host_must_wait_before_it_refills_pinned_memory(device, card, waits_first):
    card.upload(0)
    if waits_first:
        lib.backend_synchronize(card.copier)
    card.pinned[100] = 1
    lib.backend_synchronize(card.copier)
    assert ["the host changes pinned" in x for x in faults(device)] == (
        [] if waits_first else [True]
    )


@pytest.mark.parametrize("waits_first", [False, True])
def test_the_host_must_wait_before_it_reads_a_download(device, card, waits_first):
    card.pinned[:] = 1
    card.download(0)
    if waits_first:
        lib.backend_synchronize(card.compute)
    assert card.pinned[100] == 0
    lib.backend_synchronize(card.compute)
    found = ["the host uses pinned" in fault for fault in faults(device)]
    assert found == ([] if waits_first else [True])


@pytest.mark.parametrize(
    ("ids", "message"), [((3, -1), "outside its stack"), ((3, 3), "twice for one token")]
)
def test_ids_that_cuda_forbids_are_reported(device, card, ids, message):
    card.launch(card.product(card.ids(*ids)))
    (fault,) = faults(device)
    assert message in fault


@pytest.mark.parametrize("is_chosen", [True, False])
def test_routing_is_followed_through_a_table_to_its_slots(device, card, is_chosen):
    slot_of = np.random.default_rng(0).permutation(SLOTS).astype(np.float32)
    table = card.tensor(Type.F32, 1, SLOTS, values=slot_of)
    experts = lib.cont(card.context, card.routed_ids(tokens=1))
    slots = lib.cast(card.context, lib.get_rows(card.context, table, experts), Type.I32)
    graph = card.product(lib.reshape_4d(card.context, slots, TOP_K, 1, 1, 1))
    device.route(TOP_K)
    card.launch(graph)
    chosen = slot_of[card.read(experts, TOP_K)]
    assert card.read(slots, TOP_K).tolist() == chosen.tolist()

    card.upload(int(chosen[0] if is_chosen else np.setdiff1d(slot_of, chosen)[0]))
    device.route(TOP_K)
    card.launch(graph)
    assert len(faults(device)) == is_chosen


def test_routing_depends_on_the_position_and_not_on_the_tiles(device, card):
    experts = lib.cont(card.context, card.routed_ids(tokens=64))
    graph = card.graph(experts)

    def next_tile():
        card.launch(graph)
        return card.read(experts, 64 * TOP_K).tolist()

    device.route(TOP_K, position=0)
    first = next_tile()
    second = next_tile()
    device.route(TOP_K, position=64)
    assert next_tile() == second != first
    assert set(first) == set(range(SLOTS))


def test_a_wait_is_counted_only_if_something_was_queued(device, card):
    def step():
        card.upload(0)
        for stream in card.copier, card.copier, card.compute:
            lib.backend_synchronize(stream)

    figures = device.count(step).figures
    assert (figures["waits"], figures["upload_bytes_0"]) == (1, SLOT_BYTES)


def test_a_replayed_graph_counts_the_same_kernels(device, card):
    graph = card.product(card.ids(3, 7))
    eager, _, replayed = (device.count(lambda: card.launch(graph)) for _ in range(3))
    assert (eager.figures["graph_launches"], replayed.figures["graph_launches"]) == (0, 1)
    assert replayed.kernels == eager.kernels == {"quantize_q8_1": 1, "mul_mat_vec_q:Q8_0": 1}
