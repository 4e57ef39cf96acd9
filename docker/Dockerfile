# From the repository's root: docker build -f docker/Dockerfile --target cpu -t evener:cpu .
# The other targets are cuda and vulkan. Each adds only ggml's module and what that loads.

FROM python:3.11-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends build-essential
RUN python -m venv /opt/evener
ENV PATH=/opt/evener/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY constraints.txt .
# pip's own index has the CUDA build of torch. PyTorch's small CPU build is enough for every target.
ARG TORCH_INDEX_URL=
RUN pip install -c constraints.txt ${TORCH_INDEX_URL:+--extra-index-url "$TORCH_INDEX_URL"} torch
# Not for the builder's CPU but for any with AVX2, FMA, F16C and BMI2, which ggml then turns on.
ARG CMAKE_ARGS=-DGGML_NATIVE=OFF
RUN echo 'set(LLAMA_BUILD_COMMON OFF)' > /tmp/libraries-only.cmake \
    && CMAKE_ARGS="-DCMAKE_PROJECT_llama.cpp_INCLUDE=/tmp/libraries-only.cmake $CMAKE_ARGS" \
    pip install -c constraints.txt --no-binary llama-cpp-python llama-cpp-python
COPY . .
RUN pip install -c constraints.txt .

# The cache mounts keep the modules when Evener's own source changes.
FROM build AS cuda-module
ARG CUDA_ARCHS=75,86,89,120
RUN --mount=type=cache,id=evener-cuda,target=/built \
    EVENER_BACKEND_DIR=/built evener setup --backend cuda --arch "$CUDA_ARCHS" \
    && cp -r /built /opt/backends \
    && find /opt/backends/*/cuda-toolkit-*/ ! -type d \
        ! -name 'libcudart.so.*' ! -name 'libcublas*.so.*' -delete

# Debian 12's Vulkan headers are too old for ggml, and its Mesa for recent cards.
FROM python:3.11-slim-trixie AS vulkan-module
RUN apt-get update && apt-get install -y --no-install-recommends \
    build-essential glslc libvulkan-dev spirv-headers
COPY --from=build /opt/evener /opt/evener
RUN --mount=type=cache,id=evener-vulkan,target=/built \
    EVENER_BACKEND_DIR=/built /opt/evener/bin/evener setup --backend vulkan \
    && cp -r /built /opt/backends

FROM python:3.11-slim-trixie AS runtime
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 evener \
    && install -d -o evener -g evener /cache /models
COPY --from=build /opt/evener /opt/evener
# Downloads, quantised weights and profiles all follow XDG_CACHE_HOME.
ENV PATH=/opt/evener/bin:$PATH XDG_CACHE_HOME=/cache EVENER_BACKEND_DIR=/opt/backends
ENTRYPOINT ["evener"]

# NVIDIA's container toolkit mounts the driver.
FROM runtime AS cuda
COPY --from=cuda-module /opt/backends /opt/backends
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000:1000

# Mesa drives AMD's and Intel's cards. NVIDIA's mounted Vulkan driver needs EGL and Xext.
FROM runtime AS vulkan
RUN apt-get update && apt-get install -y --no-install-recommends \
    libvulkan1 mesa-vulkan-drivers libegl1 libxext6 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=vulkan-module /opt/backends /opt/backends
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics
USER 1000:1000

FROM runtime AS cpu
USER 1000:1000
