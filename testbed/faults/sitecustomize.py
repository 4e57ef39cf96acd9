import sys

if "worker" in sys.orig_argv:
    from testbed import faults

    faults.install()
