"""k-means. No function asks for Numba's own cache."""

import numba
import numpy as np


@numba.njit
def distances(point, centers):
    return ((centers - point) ** 2).sum(axis=1)


@numba.njit(parallel=True)
def assign(points, centers):
    labels = np.empty(len(points), np.int64)
    for i in numba.prange(len(points)):
        labels[i] = np.argmin(distances(points[i], centers))
    return labels


@numba.njit
def k_means(points, count):
    centers = points[:count].copy()
    for _ in range(5):
        labels = assign(points, centers)
        for label in range(count):
            members = points[labels == label]
            centers[label] = members.sum(axis=0) / len(members)
    return centers[np.argsort(centers[:, 0])]


means = np.array([[0.0, 0.0], [10.0, 5.0], [20.0, -5.0]])
points = np.tile(means, (1000, 1)) + np.random.default_rng(0).normal(size=(3000, 2))
assert np.allclose(k_means(points, 3), means, atol=0.2)
print("right", flush=True)
