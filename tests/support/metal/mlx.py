"""A double of `mlx.core`: lazy arrays that export their Metal buffer."""

import numpy as np

from tests.support.metal.gpu import Memory, Queue
from tests.support.metal.pyobjc import module


def modules(gpu):
    queue = Queue()

    class array:
        """Has its values only after `eval` and then `synchronize`."""

        def __init__(self, values):
            self._values = np.array(values)
            self._data = np.zeros_like(self._values)

        def __dlpack__(self):
            memory = Memory(self._data.ctypes.data, self._data.nbytes, self._data)
            return gpu.export(self._data.__dlpack__(), memory, 0)

        def __array__(self, dtype=None, copy=None):
            evaluate(self)
            queue.drain()
            return self._data.copy()

    def evaluate(*arrays):
        for lazy in arrays:
            if (values := lazy._values) is not None:
                queue.pending.append(lambda data=lazy._data, values=values: np.copyto(data, values))
                lazy._values = None

    core = module("mlx.core", array=array, eval=evaluate, synchronize=queue.drain)
    return {"mlx": module("mlx", core=core), "mlx.core": core}
