# One worker for each AMD or Intel card:
# docker compose -f docker/compose.yaml -f docker/compose.vulkan.yaml up

x-worker: &worker
  build:
    target: vulkan
  devices:
    - /dev/dri:/dev/dri
  group_add:
    - ${RENDER_GID:?set it to the host's render group, from getent group render}

services:
  worker0:
    <<: *worker
    environment:
      EVENER_DEVICE: vulkan:${GPU0:-0}

  worker1:
    <<: *worker
    environment:
      EVENER_DEVICE: vulkan:${GPU1:-1}
