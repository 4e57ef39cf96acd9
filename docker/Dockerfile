# From the repository's root: docker build -f docker/Dockerfile --target cpu -t evener:cpu .
# The other targets are cuda and vulkan. Each adds only ggml's module and what that loads.

ARG BASE_IMAGE=docker.io/library/python:3.11-slim-trixie

FROM $BASE_IMAGE AS compiler
RUN apt-get update && apt-get install -y --no-install-recommends g++ make \
    && python -m venv /opt/evener
ENV PATH=/opt/evener/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source

# ggml is compiled again only when its own line changes.
FROM $BASE_IMAGE AS ggml-release
COPY constraints.txt /
RUN grep -i '^llama.cpp.python==' /constraints.txt > /ggml.txt && touch -d @0 /ggml.txt

FROM compiler AS ggml
COPY --from=ggml-release /ggml.txt .
# Not for the builder's CPU but for any with AVX2, FMA, F16C and BMI2, which ggml then turns on.
ARG CMAKE_ARGS=-DGGML_NATIVE=OFF
RUN echo 'set(LLAMA_BUILD_COMMON OFF)' > /tmp/libraries-only.cmake \
    && CMAKE_ARGS="-DCMAKE_PROJECT_llama.cpp_INCLUDE=/tmp/libraries-only.cmake $CMAKE_ARGS" \
    pip install --no-deps --no-binary llama-cpp-python -r ggml.txt

FROM ggml AS build
COPY constraints.txt .
# PyTorch's CPU build is enough for every target. Without this index, pip takes the CUDA build.
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu
RUN pip install -c constraints.txt ${TORCH_INDEX_URL:+--extra-index-url "$TORCH_INDEX_URL"} torch
COPY . .
RUN pip install -c constraints.txt .

# `--build-context prebuilt=FOLDER` replaces this with modules that `evener setup` has built.
FROM scratch AS prebuilt
WORKDIR /modules

# The cache mounts keep the modules when Evener's own source changes.
FROM build AS cuda-module
ARG CUDA_ARCHS
COPY docker/export-modules.sh /usr/local/bin/
RUN --mount=type=cache,id=evener-cuda,target=/built --mount=from=prebuilt,target=/prebuilt \
    export-modules.sh cuda "${CUDA_ARCHS:?name your cards, as in 86,120}"

FROM build AS vulkan-module
RUN apt-get update && apt-get install -y --no-install-recommends glslc libvulkan-dev spirv-headers
COPY docker/export-modules.sh /usr/local/bin/
RUN --mount=type=cache,id=evener-vulkan,target=/built --mount=from=prebuilt,target=/prebuilt \
    export-modules.sh vulkan

FROM $BASE_IMAGE AS runtime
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
