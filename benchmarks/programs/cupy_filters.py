import cupy
import cupyx.scipy.ndimage
import numpy as np
import scipy.ndimage


def filtered(filters, image):
    smooth = filters.median_filter(filters.gaussian_filter(image, 2), 3)
    edges = abs(filters.sobel(smooth, 0)) + abs(filters.sobel(smooth, 1))
    return filters.maximum_filter(filters.uniform_filter(edges, 5), 3) / edges.mean()


image = np.random.default_rng(0).random((256, 256), np.float32)
result = filtered(cupyx.scipy.ndimage, cupy.asarray(image)).get()
assert np.allclose(result, filtered(scipy.ndimage, image), atol=1e-3)
print("right", flush=True)
