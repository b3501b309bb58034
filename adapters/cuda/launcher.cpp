// The usual launch of an nvrtc kernel, as a Python function with no Python in it.
//
// It words no error and handles no rare case: a call that it does not accept goes unchanged to the
// Python `Kernel` of kernels.py. It needs no header of CUDA's or Python's.
#include <kernelcache/python.h>

KC_PYTHON(KcObject, PyTuple_Type, )
KC_PYTHON(KcObject*, PyObject_CallMethod, (KcObject*, const char*, const char*, ...))
KC_PYTHON(KcObject*, PyErr_NoMemory, ())
KC_PYTHON(long, PyTuple_Size, (KcObject*))
KC_PYTHON(KcObject*, PyDict_New, ())
KC_PYTHON(int, PyDict_SetItem, (KcObject*, KcObject*, KcObject*))
KC_PYTHON(KcObject*, PyUnicode_InternFromString, (const char*))
KC_PYTHON(KcObject*, PyCapsule_New, (void*, const char*, void (*)(KcObject*)))

namespace {

enum { kMaxParameters = 64, kMaxDevices = 64 };
enum { kInt = 0, kUInt = 1, kFloat = 2, kBool = 6, kCuda = 2 };
enum { kGrid, kBlock, kShared, kStream, kKeywords };

struct DLTensor {
  char* data;
  int32_t device_type, device, ndim;
  uint8_t family, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct Kernel {
  KcMethod method;
  KcObject *python, *keywords[kKeywords];
  int (*launch)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*,
                void**, void**);
  int (*get_context)(void**), (*push_context)(void*), (*pop_context)(void**);
  long count;
  unsigned codes[kMaxParameters];
  struct { void *function, *context; long long shared_limit; } devices[kMaxDevices];
};

struct Launch {
  union { int64_t whole; float single; double real; void* address; } values[kMaxParameters];
  unsigned shape[6] = {0, 1, 1, 0, 1, 1};
  long long shared = 0;
  int device = -1;
  void* stream = nullptr;
  bool has_stream = false;
};

void* item(KcObject* tuple, long index) { return kc_PyLong_AsVoidPtr(kc_PyTuple_GetItem(tuple, index)); }

bool read_size(KcObject* value, long long* size) {
  *size = kc_PyLong_AsLongLong(value);
  return *size >= 0 && *size < 1LL << 31;
}

bool read_shape(KcObject* value, unsigned* shape) {
  const bool several = kc_type_of(value) == &kc_PyTuple_Type;
  const long rank = several ? kc_PyTuple_Size(value) : 1;
  for (long axis = 0; axis < rank; ++axis) {
    long long size;
    if (axis == 3 || !read_size(several ? kc_PyTuple_GetItem(value, axis) : value, &size)) return false;
    shape[axis] = static_cast<unsigned>(size);
  }
  return true;
}

bool read_keywords(Kernel* kernel, KcObject* const* values, KcObject* names, Launch* launch) {
  for (long index = kc_PyTuple_Size(names); index--;) {
    KcObject *name = kc_PyTuple_GetItem(names, index), *value = values[index];
    if (name == kernel->keywords[kGrid]) {
      if (!read_shape(value, launch->shape)) return false;
    } else if (name == kernel->keywords[kBlock]) {
      if (!read_shape(value, launch->shape + 3)) return false;
    } else if (name == kernel->keywords[kShared]) {
      if (!read_size(value, &launch->shared)) return false;
    } else if (name != kernel->keywords[kStream]) {
      return false;
    } else if (value != &kc__Py_NoneStruct) {
      KcObject* handle = kc_PyObject_CallMethod(kernel->python, "stream_handle", "(O)", value);
      if (!handle) return false;
      launch->stream = kc_PyLong_AsVoidPtr(handle);
      launch->has_stream = true;
      kc_Py_DecRef(handle);
    }
  }
  return launch->shape[0] && launch->shape[3];
}

bool read_pointer(Kernel* kernel, long index, KcObject* value, Launch* launch) {
  const unsigned code = kernel->codes[index];
  int device;
  if (const KcExchange* api = kc_learn(kc_type_of(value))->exchange) {
    DLTensor tensor;
    if (api->view(value, &tensor) || tensor.device_type != kCuda || !tensor.data) return false;
    if (code >> 16 && (code >> 8 != (tensor.bits << 8u | tensor.family) || tensor.lanes != 1)) return false;
    int64_t compact = 1;
    for (int axis = tensor.strides ? tensor.ndim : 0; axis--; compact *= tensor.shape[axis]) {
      if (tensor.shape[axis] != 1 && tensor.strides[axis] != compact) return false;
    }
    launch->values[index].address = tensor.data + tensor.byte_offset;
    device = tensor.device;
    if (!launch->has_stream && api->current_stream(kCuda, device, &launch->stream)) return false;
  } else {
    KcObject* found = kc_PyObject_CallMethod(kernel->python, "pointer", "lO", index, value);
    if (!found) return false;
    launch->values[index].address = item(found, 0);
    device = static_cast<int>(kc_PyLong_AsLongLong(kc_PyTuple_GetItem(found, 1)));
    if (!launch->has_stream) launch->stream = item(found, 2);
    kc_Py_DecRef(found);
  }
  launch->has_stream = true;
  if (launch->device < 0) launch->device = device;
  return device == launch->device && device >= 0 && device < kMaxDevices;
}

bool read_scalar(unsigned code, long index, KcObject* value, Launch* launch) {
  const unsigned family = code >> 8 & 255, bits = code >> 16;
  KcObject* type = kc_type_of(value);
  const bool builtin = type == &kc_PyLong_Type || type == &kc_PyFloat_Type || type == &kc_PyBool_Type;
  if (!builtin && kc_PyObject_HasAttrString(type, "__dlpack__")) return false;
  auto& slot = launch->values[index];
  if (family == kFloat && bits != 16) {
    const double real = kc_PyFloat_AsDouble(value);
    if (bits == 64) slot.real = real;
    else slot.single = static_cast<float>(real);
    return !(real == -1 && kc_PyErr_Occurred()) && (bits == 64 || __builtin_fabs(real) < 3.4e38);
  }
  if (family != kInt && family != kUInt && family != kBool) return false;
  slot.whole = kc_PyLong_AsLongLong(value);  // CUDA's hosts are little-endian: the low bytes lead.
  const int64_t top = slot.whole >> (family == kBool ? 0 : bits - 1);
  return !(slot.whole == -1 && kc_PyErr_Occurred()) && static_cast<uint64_t>(top + (family == kInt)) <= 1;
}

bool read_call(Kernel* kernel, KcObject* const* args, long count, KcObject* names, Launch* launch) {
  if (count != kernel->count || !names || !read_keywords(kernel, args + count, names, launch)) return false;
  for (long index = 0; index < count; ++index) {
    const unsigned code = kernel->codes[index], kind = code & KC_KIND;
    if (kind == KC_POINTER ? !read_pointer(kernel, index, args[index], launch)
                           : kind != KC_SCALAR || !read_scalar(code, index, args[index], launch)) {
      return false;
    }
  }
  return launch->device >= 0;
}

KcObject* call_python(Kernel* kernel, KcObject* const* args, long count, KcObject* names) {
  kc_PyErr_Clear();
  KcObject* keywords = kc_PyDict_New();
  bool whole = keywords;
  for (long index = 0; whole && names && index < kc_PyTuple_Size(names); ++index) {
    whole = !kc_PyDict_SetItem(keywords, kc_PyTuple_GetItem(names, index), args[count + index]);
  }
  KcObject* result = whole ? kc_forward(kernel->python, args, count, keywords) : nullptr;
  kc_Py_DecRef(keywords);
  return result;
}

KcObject* call(KcObject* self, KcObject* const* args, long count, KcObject* names) {
  auto* kernel = static_cast<Kernel*>(kc_PyCapsule_GetPointer(self, nullptr));
  Launch launch;
  if (!read_call(kernel, args, count, names, &launch)) return call_python(kernel, args, count, names);

  auto device = kernel->devices[launch.device];
  if (!device.function || launch.shared > device.shared_limit) {
    KcObject* ready = kc_PyObject_CallMethod(kernel->python, "prepare", "iL", launch.device, launch.shared);
    if (!ready) return nullptr;
    device = {item(ready, 0), item(ready, 1), kc_PyLong_AsLongLong(kc_PyTuple_GetItem(ready, 2))};
    kernel->devices[launch.device] = device;
    kc_Py_DecRef(ready);
  }
  void *parameters[kMaxParameters], *context = nullptr;
  for (long index = 0; index < count; ++index) parameters[index] = &launch.values[index];
  const unsigned* shape = launch.shape;

  void* thread = kc_PyEval_SaveThread();  // A launch blocks when the GPU's queue is full.
  kernel->get_context(&context);
  const bool switched = context != device.context && !kernel->push_context(device.context);
  const int status = kernel->launch(device.function, shape[0], shape[1], shape[2], shape[3], shape[4], shape[5],
                                    static_cast<unsigned>(launch.shared), launch.stream, parameters, nullptr);
  if (switched) kernel->pop_context(&context);
  kc_PyEval_RestoreThread(thread);

  if (status) {
    return kc_PyObject_CallMethod(kernel->python, "fail", "iIIIIII", status, shape[0], shape[1], shape[2],
                               shape[3], shape[4], shape[5]);
  }
  kc_Py_IncRef(&kc__Py_NoneStruct);
  return &kc__Py_NoneStruct;
}

void release(KcObject* capsule) {
  auto* kernel = static_cast<Kernel*>(kc_PyCapsule_GetPointer(capsule, nullptr));
  for (KcObject* keyword : kernel->keywords) kc_Py_DecRef(keyword);
  kc_Py_DecRef(kernel->python);
  __builtin_free(kernel);
}

}  // namespace

// `numbers` holds the addresses of four driver functions, then the parameters' codes.
extern "C" KcObject* kernelcache_wrap(KcObject* python, const char* name, KcObject* numbers) {
  const long count = kc_PyTuple_Size(numbers) - 4;
  kc_Py_IncRef(python);
  if (count > kMaxParameters) return python;
  auto* kernel = static_cast<Kernel*>(__builtin_calloc(1, sizeof(Kernel) + __builtin_strlen(name) + 1));
  if (!kernel) return kc_PyErr_NoMemory();
  kernel->method = {__builtin_strcpy(reinterpret_cast<char*>(kernel + 1), name),
                    reinterpret_cast<void (*)()>(call),
                    KC_METH_FASTCALL | KC_METH_KEYWORDS, "(*args, grid, block, shared=0, stream=None)"};
  kernel->python = python;
  const char* keywords[] = {"grid", "block", "shared", "stream"};
  for (int index = 0; index < kKeywords; ++index) kernel->keywords[index] = kc_PyUnicode_InternFromString(keywords[index]);
  kernel->launch = reinterpret_cast<decltype(kernel->launch)>(item(numbers, 0));
  kernel->get_context = reinterpret_cast<decltype(kernel->get_context)>(item(numbers, 1));
  kernel->push_context = reinterpret_cast<decltype(kernel->push_context)>(item(numbers, 2));
  kernel->pop_context = reinterpret_cast<decltype(kernel->pop_context)>(item(numbers, 3));
  kernel->count = count;
  for (long index = 0; index < count; ++index) {
    kernel->codes[index] = static_cast<unsigned>(kc_PyLong_AsLongLong(kc_PyTuple_GetItem(numbers, 4 + index)));
  }
  KcObject* capsule = kc_PyCapsule_New(kernel, nullptr, release);
  KcObject* function = capsule ? kc_PyCFunction_NewEx(&kernel->method, capsule, nullptr) : nullptr;
  kc_Py_DecRef(capsule);
  return function;
}
