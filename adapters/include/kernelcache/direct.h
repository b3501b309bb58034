// The runtime's Python function: the usual call of a kernel, straight to its tvm-ffi entry point.
//
// tvm-ffi makes an owning copy of each tensor's description, which is most of a call's cost. This
// borrows it instead: from torch by DLPack's exchange API, from NumPy by the buffer protocol, and
// from CuPy by cupy.h. It leaves types and shapes for the entry point to check. A call with any other
// argument, or with a tensor that python.h will not view, goes to tvm_library.py.
//
// A function that may keep a tensor, or that takes or returns another of tvm-ffi's objects, needs
// tvm-ffi to make its call. For those this only checks the tensors, which is much quicker here than
// in Python.
#ifndef KERNELCACHE_DIRECT_H_
#define KERNELCACHE_DIRECT_H_

#include <kernelcache/arguments.h>

#ifdef __ELF__
#include <kernelcache/python.h>
#include <tvm/ffi/extra/c_env_api.h>
#ifdef KERNELCACHE_CUDA
#include <kernelcache/cupy.h>
#endif

typedef struct {
  void* data;
  KcObject* owner;
  long size, item_size;
  int read_only, ndim;
  const char* format;
  int64_t *shape, *strides, *suboffsets;
  void* internal;
} KcBuffer;
enum { KC_MOST_DIRECT = 32, KC_STRIDED = 0x1c /* PyBUF_FORMAT | PyBUF_STRIDES */ };

KC_PYTHON(int, PyObject_GetBuffer, (KcObject*, KcBuffer*, int))
KC_PYTHON(void, PyBuffer_Release, (KcBuffer*))
KC_PYTHON(KcObject*, PyFloat_FromDouble, (double))
KC_PYTHON(KcObject*, PyBool_FromLong, (long))
KC_PYTHON(KcObject*, Py_BuildValue, (const char*, ...))
KC_PYTHON(int, PyList_Append, (KcObject*, KcObject*))

enum { KC_OTHER_CALL, KC_RAISE, KC_CHECKED_CALL };  // The Python functions that `kc_offer` is given.

// The DLPack type code of a buffer's elements, or -1 unless they are plain numbers.
KC_SHARED int kc_family(const KcBuffer* buffer) {
  const char *const formats = "bhilqBHILQefd", *const format = __builtin_strchr(formats, *buffer->format);
  if (!*buffer->format || buffer->format[1]) return -1;
  return format ? (int)(format - formats) / 5 : *buffer->format == '?' ? 6 : -1;
}

// Borrows an array, and puts its strides, in elements, in `strides`.
KC_SHARED int kc_borrow(KcObject* array, KcBuffer* buffer, int64_t* strides) {
  if (kc_PyObject_GetBuffer(array, buffer, KC_STRIDED)) return -1;
  int unfit = buffer->ndim > KERNELCACHE_MAX_DIMS || !buffer->item_size;
  for (int axis = 0; axis < buffer->ndim && !unfit; ++axis) {
    strides[axis] = buffer->strides[axis] / buffer->item_size;
    unfit = buffer->strides[axis] % buffer->item_size != 0;
  }
  if (unfit) kc_PyBuffer_Release(buffer);
  return -unfit;
}

// Reads a NumPy scalar, which is a buffer with no dimensions.
KC_SHARED int kc_read_scalar(KcObject* scalar, TVMFFIAny* value) {
  KcBuffer buffer;
  if (kc_PyObject_GetBuffer(scalar, &buffer, KC_STRIDED)) return -1;
  const int family = buffer.ndim ? -1 : kc_family(&buffer);
  value->type_index = family == kDLFloat ? kTVMFFIFloat : kTVMFFIInt;
  if (family == kDLFloat) value->v_float64 = kc_PyFloat_AsDouble(scalar);
  else if (family == kDLBool) value->v_int64 = *(char*)buffer.data != 0;
  else if (family >= 0) value->v_int64 = kc_PyLong_AsLongLong(scalar);
  kc_PyBuffer_Release(&buffer);
  return family < 0 || kc_PyErr_Occurred() ? -1 : 0;
}

// Calls an entry point as tvm-ffi does: without the GIL, and with the allocator of the tensors'
// framework and its current stream on `device` as this thread's. `framework` and `device` may be null.
KC_SHARED int kc_enter(KcEntry entry, const TVMFFIAny* values, int count, TVMFFIAny* result,
                       const KcExchange* framework, const DLDevice* device, void* stream) {
  const int allocates = framework && framework->allocate;
  DLPackManagedTensorAllocator outer_allocator = 0;
  void *const thread = kc_PyEval_SaveThread(), *outer_stream = stream;
  if (allocates) {
    TVMFFIEnvSetDLPackManagedTensorAllocator((DLPackManagedTensorAllocator)framework->allocate, 0, &outer_allocator);
  }
  int status = device ? TVMFFIEnvSetStream(device->device_type, device->device_id, stream, &outer_stream) : 0;
  if (!status) status = entry(0, values, count, result);
  if (outer_stream != stream) TVMFFIEnvSetStream(device->device_type, device->device_id, outer_stream, 0);
  if (allocates) TVMFFIEnvSetDLPackManagedTensorAllocator(outer_allocator, 0, 0);
  kc_PyEval_RestoreThread(thread);
  return status;
}

// `self` is the entry point's address or 0, then the tuple of those functions.
KC_SHARED KcObject* kc_call_directly(KcObject* self, KcObject* const* args, long count) {
  const KcEntry entry = (KcEntry)kc_PyLong_AsVoidPtr(kc_PyTuple_GetItem(self, 0));
  TVMFFIAny values[KC_MOST_DIRECT + 2], result;
  result.type_index = kTVMFFINone, result.v_int64 = 0;
  DLTensor tensors[KC_MOST_DIRECT];
  KcBuffer buffers[KC_MOST_DIRECT], *buffer = buffers;
  int64_t sizes[KC_MOST_DIRECT][2][KERNELCACHE_MAX_DIMS];  // Room for shapes and strides.
  char notes[KC_MOST_DIRECT] = {0};
  const KcExchange* framework = 0;
  const DLDevice* device = 0;  // Of the first tensor that is not on the CPU.
  void* stream = 0;
  long index;
  int status = 0, has_notes = 0;
  for (index = 0; index < count && index < KC_MOST_DIRECT; ++index) {
    KcObject *const arg = args[index], *const type = kc_type_of(arg);
    TVMFFIAny* const value = values + index;
    kc_give(value, kTVMFFINone, 0);
    if (arg == &kc__Py_NoneStruct) continue;
    if (type == &kc_PyFloat_Type) {
      value->type_index = kTVMFFIFloat;
      value->v_float64 = kc_PyFloat_AsDouble(arg);
      continue;
    }
    if (type == &kc_PyLong_Type || type == &kc_PyBool_Type) {
      value->type_index = type == &kc_PyLong_Type ? kTVMFFIInt : kTVMFFIBool;
      if ((value->v_int64 = kc_PyLong_AsLongLong(arg)) == -1 && kc_PyErr_Occurred()) break;
      continue;
    }
    const KcType* const known = kc_learn(type);
    DLTensor* const tensor = tensors + index;
    value->type_index = kTVMFFIDLTensorPtr;
    value->v_ptr = tensor;
    int64_t* const strides = sizes[index][1];
#ifdef KERNELCACHE_CUDA
    // CuPy's arrays would have to wait for torch's or tvm-ffi's stream, which Python arranges.
    if (known->cupy) {
      if (!entry || framework || kc_view_cupy(known->cupy, arg, (KcTensor*)tensor)) break;
      if (kc_measure_cupy(known->cupy, arg, (KcTensor*)tensor, sizes[index][0], strides)) break;
      const int number = tensor->device.device_id;
      if (device ? number != device->device_id
                 : TVMFFIEnvGetStream(kDLCUDA, number) || kc_cupy_stream(known->cupy, number, &stream)) break;
      device = &tensor->device;
      continue;
    }
    if (known->exchange && device && !framework) break;
#endif
    if (known->exchange) {
      if ((framework = known->exchange)->view(arg, tensor)) break;
      const DLDevice* const place = &tensor->device;
      if (KC_DEVICE != kDLCPU && (!known->torch.place || place->device_type != kDLCUDA)) break;
      if (device || place->device_type == kDLCPU) continue;
      if (entry && framework->current_stream(place->device_type, place->device_id, &stream)) break;
      device = place;
      continue;
    }
    if (!known->has_dlpack) {
      if (!known->type || kc_read_scalar(arg, value)) break;
      continue;
    }
    if (KC_DEVICE != kDLCPU || kc_borrow(arg, buffer, strides)) break;
    const int family = kc_family(buffer);
    const DLTensor described = {buffer->data, {kDLCPU, 0}, buffer->ndim,
                                {(uint8_t)family, (uint8_t)(buffer->item_size * 8), 1},
                                buffer->shape, strides, 0};
    *tensor = described;
    if (buffer++->read_only) notes[index] = KC_NOTE_READ_ONLY, has_notes = 1;
    if (family < 0 || (notes[index] && !known->is_numpy)) break;  // JAX's DLPack is writable.
  }
  const int usual = index == count && (device || KC_DEVICE == kDLCPU);  // Or Python chooses the stream.
  if (usual && entry) {
    if (has_notes) {
      kc_give(values + count, kTVMFFIInt, KC_NOTES_FOLLOW);
      kc_give(values + count + 1, kTVMFFIOpaquePtr, (int64_t)(size_t)notes);
    }
    status = kc_enter(entry, values, (int)count + 2 * has_notes, &result, framework, device, stream);
  }
  while (buffer != buffers) kc_PyBuffer_Release(--buffer);
  if (status && kc_PyErr_Occurred()) return 0;  // The kernel checked for signals, and one raised.
  if (!usual || !entry || status) {
    const int next = status ? KC_RAISE : usual ? KC_CHECKED_CALL : KC_OTHER_CALL;
    return kc_forward(kc_PyTuple_GetItem(kc_PyTuple_GetItem(self, 1), next), args, status ? 0 : count, 0);
  }
  if (result.type_index == kTVMFFIFloat) return kc_PyFloat_FromDouble(result.v_float64);
  if (result.type_index == kTVMFFIInt) return kc_PyLong_FromLongLong(result.v_int64);
  if (result.type_index == kTVMFFIBool) return kc_PyBool_FromLong(result.v_int64);
  kc_Py_IncRef(&kc__Py_NoneStruct);
  return &kc__Py_NoneStruct;
}

// Called with the GIL held and the addresses of a list and of a tuple of functions: one for other
// calls, one to raise the entry point's error, one for calls that are checked and need tvm-ffi.
// Appends the direct function to the list.
int kc_offer(KcMethod* method, KcEntry entry, const void* packed, int count) {
  const TVMFFIAny* const args = (const TVMFFIAny*)packed;
  if (count != 2) return -1;
  if (!kc_PyObject_GetBuffer) return 0;
  method->call = (void (*)(void))kc_call_directly, method->flags = KC_METH_FASTCALL;
  KcObject* self = kc_Py_BuildValue("KO", (unsigned long long)entry, args[1].v_ptr);
  KcObject* function = self ? kc_PyCFunction_NewEx(method, self, 0) : 0;
  if (function) kc_PyList_Append((KcObject*)args[0].v_ptr, function);
  kc_Py_DecRef(function);
  kc_Py_DecRef(self);
  kc_PyErr_Clear();
  return 0;
}
#endif

#endif  // KERNELCACHE_DIRECT_H_
