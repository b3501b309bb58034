import numpy as np

from saxpy import module, saxpy

x, y = np.arange(4, dtype=np.float32), np.ones(4, np.float32)
saxpy(2.0, x, y)
print(y, module().cache_info.origin)
