"""Our own Triton kernels run as nodes of ggml's graphs. Start with `launch.py`.

Triton is installed only for cards that can use it, so import a module that holds kernels only
where a device's `features` call for it.
"""
