"""What `routing.py` starts in a compiler's place: `python -IS automatic.py COMPILER ARG...`.

It takes run's own module path, since the program may have set PYTHONPATH for another Python.
"""

import os
import sys

if __name__ == "__main__":
    sys.path[:] = os.environ["KERNELCACHE_COMPILERS"].split(os.pathsep)[1:]
    from kernelcache.launcher.main import automatic

    sys.exit(automatic())
