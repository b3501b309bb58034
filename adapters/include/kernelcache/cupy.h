// Reading a CuPy array from its attributes, since it has no exchange API. Both C and C++.
//
// `cupy` is the tuple from `cupy_probes` in cuda/streams.py. A function that fails returns nonzero,
// and may leave a Python error set.
#ifndef KERNELCACHE_CUPY_H_
#define KERNELCACHE_CUPY_H_

#include <kernelcache/python.h>

KC_PYTHON(long, PyLong_AsLong, (KcObject*))  // Quicker than PyLong_AsLongLong for an address.
KC_PYTHON(KcObject*, PyObject_GetItem, (KcObject*, KcObject*))
KC_PYTHON(KcObject*, PyObject_CallFunctionObjArgs, (KcObject*, ...))

enum {
  KC_CUPY_CODES, KC_CUPY_CURRENT_STREAM, KC_CUPY_DTYPE, KC_CUPY_DATA, KC_CUPY_PTR, KC_CUPY_DEVICE_ID,
  KC_CUPY_CONTIGUOUS, KC_CUPY_SHAPE, KC_CUPY_STRIDES
};

// Null if `owner` is.
KC_SHARED KcObject* kc_cupy_attribute(KcObject* cupy, KcObject* owner, int name) {
  return owner ? kc_PyObject_GetAttr(owner, kc_PyTuple_GetItem(cupy, name)) : 0;
}

// Reads an integer and releases it. Gives -1 for null.
KC_SHARED int64_t kc_take_integer(KcObject* number) {
  const int64_t whole = number ? kc_PyLong_AsLong(number) : -1;
  kc_Py_DecRef(number);
  return whole;
}

// Fills in the address, the device and the dtype. Managed memory counts as its device's.
KC_SHARED int kc_view_cupy(KcObject* cupy, KcObject* array, KcTensor* tensor) {
  KcObject* const dtype = kc_cupy_attribute(cupy, array, KC_CUPY_DTYPE);
  const int64_t code = kc_take_integer(dtype ? kc_PyObject_GetItem(kc_PyTuple_GetItem(cupy, KC_CUPY_CODES), dtype) : 0);
  KcObject* const data = kc_cupy_attribute(cupy, code < 0 ? 0 : array, KC_CUPY_DATA);
  const int64_t address = kc_take_integer(kc_cupy_attribute(cupy, data, KC_CUPY_PTR));
  const int64_t device = kc_take_integer(kc_cupy_attribute(cupy, address < 0 ? 0 : data, KC_CUPY_DEVICE_ID));
  const KcTensor described = {(char*)address, KC_CUDA, (int32_t)device, 0, (uint8_t)(code >> 8), (uint8_t)(code >> 16), 1, 0, 0, 0};
  *tensor = described;
  kc_Py_DecRef(data);
  kc_Py_DecRef(dtype);
  return device < 0;
}

// Fills in the rest. `shape` and `strides` have room for KERNELCACHE_MAX_DIMS.
KC_SHARED int kc_measure_cupy(KcObject* cupy, KcObject* array, KcTensor* tensor, int64_t* shape, int64_t* strides) {
  KcObject* const sizes = kc_cupy_attribute(cupy, array, KC_CUPY_SHAPE);
  KcObject* const steps = kc_cupy_attribute(cupy, sizes ? array : 0, KC_CUPY_STRIDES);
  tensor->ndim = steps ? (int32_t)kc_PyTuple_Size(steps) : -1;
  tensor->shape = shape, tensor->strides = strides;
  int unfit = tensor->ndim < 0 || tensor->ndim > KERNELCACHE_MAX_DIMS;
  for (int axis = 0; axis < tensor->ndim && !unfit; ++axis) {
    const int64_t step = kc_PyLong_AsLongLong(kc_PyTuple_GetItem(steps, axis));
    shape[axis] = kc_PyLong_AsLongLong(kc_PyTuple_GetItem(sizes, axis));
    strides[axis] = step / (tensor->bits / 8);
    unfit = step % (tensor->bits / 8) != 0;
  }
  kc_Py_DecRef(steps);
  kc_Py_DecRef(sizes);
  return unfit;
}

KC_SHARED int kc_cupy_stream(KcObject* cupy, int device, void** stream) {
  KcObject* const number = kc_PyLong_FromLongLong(device);
  KcObject* const current = kc_PyObject_CallFunctionObjArgs(kc_PyTuple_GetItem(cupy, KC_CUPY_CURRENT_STREAM), number, (KcObject*)0);
  const int64_t handle = kc_take_integer(kc_cupy_attribute(cupy, current, KC_CUPY_PTR));
  *stream = (void*)handle;
  kc_Py_DecRef(current);
  kc_Py_DecRef(number);
  return handle < 0;
}

#endif  // KERNELCACHE_CUPY_H_
