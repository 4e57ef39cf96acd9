from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Inventory(_message.Message):
    __slots__ = ("hosts", "notes", "version")
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    hosts: _containers.RepeatedCompositeFieldContainer[Host]
    notes: _containers.RepeatedScalarFieldContainer[str]
    version: int
    def __init__(self, hosts: _Optional[_Iterable[_Union[Host, _Mapping]]] = ..., notes: _Optional[_Iterable[str]] = ..., version: _Optional[int] = ...) -> None: ...

class Host(_message.Message):
    __slots__ = ("name", "ram_gib", "devices", "cores", "cpu", "memory_gbps", "network_gbps", "disk_gbps", "network_delay_ms")
    NAME_FIELD_NUMBER: _ClassVar[int]
    RAM_GIB_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    CORES_FIELD_NUMBER: _ClassVar[int]
    CPU_FIELD_NUMBER: _ClassVar[int]
    MEMORY_GBPS_FIELD_NUMBER: _ClassVar[int]
    NETWORK_GBPS_FIELD_NUMBER: _ClassVar[int]
    DISK_GBPS_FIELD_NUMBER: _ClassVar[int]
    NETWORK_DELAY_MS_FIELD_NUMBER: _ClassVar[int]
    name: str
    ram_gib: float
    devices: _containers.RepeatedCompositeFieldContainer[Device]
    cores: int
    cpu: str
    memory_gbps: float
    network_gbps: float
    disk_gbps: float
    network_delay_ms: float
    def __init__(self, name: _Optional[str] = ..., ram_gib: _Optional[float] = ..., devices: _Optional[_Iterable[_Union[Device, _Mapping]]] = ..., cores: _Optional[int] = ..., cpu: _Optional[str] = ..., memory_gbps: _Optional[float] = ..., network_gbps: _Optional[float] = ..., disk_gbps: _Optional[float] = ..., network_delay_ms: _Optional[float] = ...) -> None: ...

class Device(_message.Message):
    __slots__ = ("id", "name", "kind", "threads", "uuid", "index", "memory_gib", "free_gib", "unified", "sm_count", "clock_ghz", "memory_gbps", "pcie_gen", "pcie_width", "h2d_gbps", "prompt_gflops", "decode_gbps", "runtime_gib", "attention_gflops", "kv_gbps", "layer_ms", "break_ms", "prefill_layer_ms", "step_ms", "fast_paths")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    UUID_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    MEMORY_GIB_FIELD_NUMBER: _ClassVar[int]
    FREE_GIB_FIELD_NUMBER: _ClassVar[int]
    UNIFIED_FIELD_NUMBER: _ClassVar[int]
    SM_COUNT_FIELD_NUMBER: _ClassVar[int]
    CLOCK_GHZ_FIELD_NUMBER: _ClassVar[int]
    MEMORY_GBPS_FIELD_NUMBER: _ClassVar[int]
    PCIE_GEN_FIELD_NUMBER: _ClassVar[int]
    PCIE_WIDTH_FIELD_NUMBER: _ClassVar[int]
    H2D_GBPS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_GFLOPS_FIELD_NUMBER: _ClassVar[int]
    DECODE_GBPS_FIELD_NUMBER: _ClassVar[int]
    RUNTIME_GIB_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_GFLOPS_FIELD_NUMBER: _ClassVar[int]
    KV_GBPS_FIELD_NUMBER: _ClassVar[int]
    LAYER_MS_FIELD_NUMBER: _ClassVar[int]
    BREAK_MS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_LAYER_MS_FIELD_NUMBER: _ClassVar[int]
    STEP_MS_FIELD_NUMBER: _ClassVar[int]
    FAST_PATHS_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    kind: str
    threads: int
    uuid: str
    index: int
    memory_gib: float
    free_gib: float
    unified: bool
    sm_count: int
    clock_ghz: float
    memory_gbps: float
    pcie_gen: int
    pcie_width: int
    h2d_gbps: float
    prompt_gflops: float
    decode_gbps: float
    runtime_gib: float
    attention_gflops: float
    kv_gbps: float
    layer_ms: float
    break_ms: float
    prefill_layer_ms: float
    step_ms: float
    fast_paths: str
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., kind: _Optional[str] = ..., threads: _Optional[int] = ..., uuid: _Optional[str] = ..., index: _Optional[int] = ..., memory_gib: _Optional[float] = ..., free_gib: _Optional[float] = ..., unified: bool = ..., sm_count: _Optional[int] = ..., clock_ghz: _Optional[float] = ..., memory_gbps: _Optional[float] = ..., pcie_gen: _Optional[int] = ..., pcie_width: _Optional[int] = ..., h2d_gbps: _Optional[float] = ..., prompt_gflops: _Optional[float] = ..., decode_gbps: _Optional[float] = ..., runtime_gib: _Optional[float] = ..., attention_gflops: _Optional[float] = ..., kv_gbps: _Optional[float] = ..., layer_ms: _Optional[float] = ..., break_ms: _Optional[float] = ..., prefill_layer_ms: _Optional[float] = ..., step_ms: _Optional[float] = ..., fast_paths: _Optional[str] = ...) -> None: ...
