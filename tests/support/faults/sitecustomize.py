import sys

if "worker" in sys.orig_argv:
    from tests.support import faults

    faults.install()
