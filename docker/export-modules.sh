#!/bin/bash
# Builds modules in the cache /built, and copies only what a server loads to /opt/backends.
#   export-modules.sh cuda 86,120
#   export-modules.sh vulkan
set -euo pipefail
backend=$1
archs=${2:-}
export EVENER_BACKEND_DIR=/built
cp -a /prebuilt/. /built
evener setup --backend "$backend" ${archs:+--arch "$archs"}

# The cache may also hold modules for architectures that earlier builds asked for.
folders=$(python - "$backend" "$archs" <<'PYTHON'
import sys
from worker_svc.hardware.modules import Module, triton_dir
from worker_svc.setup.choose import modules_for_archs

backend, archs = sys.argv[1:]
for module in modules_for_archs(backend, archs) if archs else [Module(backend)]:
    print(module.folder)
if triton_dir().is_dir():
    print(triton_dir())
PYTHON
)
# Of a toolkit, a module loads the runtime and cuBLAS.
libraries=$(find $folders -name 'libggml-*.so' -exec ldd {} + |
    sed -nE 's|.* => (/built/.*/libcu[^ ]*) .*|\1|p' | xargs -r realpath --no-symlinks | sort -u)
mkdir /opt/backends
cd /built
cp -r --dereference --parents $(realpath --no-symlinks --relative-to=. $folders $libraries) /opt/backends
