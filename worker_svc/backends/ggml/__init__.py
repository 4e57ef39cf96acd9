"""The ggml back end runs models on the CPU, and on CUDA, HIP and Vulkan cards.

From the bottom up: `tensor` and `device` own memory and streams, `graph` records operations,
`executor` runs and keeps them, `ops` and its parts translate a model, and `backend` runs a step.
"""
