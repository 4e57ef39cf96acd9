hosts:
- name: rig
  ram_gib: 64
  devices:
  - id: gpu0
    name: NVIDIA GeForce RTX 3090
    kind: gpu
    uuid: GPU-1
    index: 0
    memory_gib: 24
    free_gib: 22.5
    sm_count: 82
    clock_ghz: 1.7
    memory_gbps: 936
    pcie_gen: 4
    pcie_width: 16
    h2d_gbps: 24.1
    prompt_gflops: 40000
    decode_gbps: 600
    runtime_gib: 1
    attention_gflops: 30000
    kv_gbps: 500
    step_ms: 0.4
    layer_ms: 0.05
    break_ms: 0.03
    prefill_layer_ms: 0.5
  - id: gpu1
    name: RTX 3060
    kind: gpu
    pcie_gen: 3
    pcie_width: 1
  - id: gpu2
    name: AMD Radeon 8060S
    kind: gpu
    memory_gib: 16
    unified: true
  cores: 16
  cpu: AMD Ryzen 9 7950X
  memory_gbps: 70
  network_gbps: 1.1
  disk_gbps: 2.5
  network_delay_ms: 0.2
- name: laptop
  ram_gib: 32
  devices:
  - id: cpu0
    name: A processor
    kind: cpu
    threads: 8
    prompt_gflops: 300
    decode_gbps: 40
  cores: 8
notes:
- gpu1 is on a riser.
version: 1
