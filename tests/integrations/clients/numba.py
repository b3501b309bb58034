# contract: {"needs": ["numba"]}
import numba
import numpy as np


@numba.njit
def square(x):
    return x * x


@numba.njit(cache=True)
def total(values):
    result = 0.0
    for value in values:
        result += square(value)
    return result


assert total(np.arange(4.0)) == 14
print(total(np.arange(4.0)))
