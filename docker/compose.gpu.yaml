# One worker for each NVIDIA card:
# docker compose -f docker/compose.yaml -f docker/compose.gpu.yaml up

x-worker: &worker
  build:
    target: cuda
    args:
      CUDA_ARCHS: ${CUDA_ARCHS:?set it to your cards' compute_cap from nvidia-smi, as in 86,120}
  environment:
    EVENER_DEVICE: cuda:0 # each container sees only its own card

services:
  worker0:
    <<: *worker
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["${GPU0:-0}"], capabilities: [gpu] }

  worker1:
    <<: *worker
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["${GPU1:-1}"], capabilities: [gpu] }
