// The usual launch of an nvrtc kernel, as a Python function with no Python in it.
//
// It words no error and handles no rare case: a call that it does not accept goes unchanged to the
// Python `Kernel` of kernels.py. The little that it needs of Python's stable ABI, of DLPack and of
// the driver is declared here, so one build serves every Python and needs no header package.
#include <kernelcache/codes.h>

struct PyObject;
struct PyMethodDef {
  const char* name;
  PyObject* (*call)(PyObject*, PyObject* const*, long, PyObject*);
  int flags;
  const char* doc;
};

#define PYTHON extern "C" __attribute__((weak))  // The interpreter has these.
PYTHON PyObject PyLong_Type, PyFloat_Type, PyBool_Type, PyTuple_Type, _Py_NoneStruct;
PYTHON void Py_IncRef(PyObject*);
PYTHON void Py_DecRef(PyObject*);
PYTHON PyObject* PyObject_Type(PyObject*);
PYTHON PyObject* PyObject_GetAttrString(PyObject*, const char*);
PYTHON int PyObject_HasAttrString(PyObject*, const char*);
PYTHON PyObject* PyObject_Call(PyObject*, PyObject*, PyObject*);
PYTHON PyObject* PyObject_CallMethod(PyObject*, const char*, const char*, ...);
PYTHON PyObject* PyErr_Occurred();
PYTHON PyObject* PyErr_NoMemory();
PYTHON void PyErr_Clear();
PYTHON long long PyLong_AsLongLong(PyObject*);
PYTHON void* PyLong_AsVoidPtr(PyObject*);
PYTHON double PyFloat_AsDouble(PyObject*);
PYTHON PyObject* PyTuple_New(long);
PYTHON long PyTuple_Size(PyObject*);
PYTHON PyObject* PyTuple_GetItem(PyObject*, long);
PYTHON int PyTuple_SetItem(PyObject*, long, PyObject*);
PYTHON PyObject* PyDict_New();
PYTHON int PyDict_SetItem(PyObject*, PyObject*, PyObject*);
PYTHON PyObject* PyUnicode_InternFromString(const char*);
PYTHON PyObject* PyCapsule_New(void*, const char*, void (*)(PyObject*));
PYTHON void* PyCapsule_GetPointer(PyObject*, const char*);
PYTHON PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject*, PyObject*);
PYTHON void* PyEval_SaveThread();
PYTHON void PyEval_RestoreThread(void*);

namespace {

enum { kFastCallWithKeywords = 0x80 | 0x2, kMaxParameters = 64, kMaxDevices = 64, kMaxTypes = 16 };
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

struct DLPackExchangeAPI {
  uint32_t major, minor;
  void *previous, *allocate, *export_owned, *import_owned;
  int (*view)(PyObject*, DLTensor*);
  int (*current_stream)(int32_t device_type, int32_t device, void** stream);
};

struct Kernel {
  PyMethodDef method;
  PyObject *python, *keywords[kKeywords];
  int (*launch)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*,
                void**, void**);
  int (*get_context)(void**), (*push_context)(void*), (*pop_context)(void**);
  long count;
  unsigned codes[kMaxParameters];
  struct { void *function, *context; long long shared_limit; } devices[kMaxDevices];
  struct { PyObject* type; const DLPackExchangeAPI* api; } types[kMaxTypes];
};

struct Launch {
  union { int64_t whole; float single; double real; void* address; } values[kMaxParameters];
  unsigned shape[6] = {0, 1, 1, 0, 1, 1};
  long long shared = 0;
  int device = -1;
  void* stream = nullptr;
  bool has_stream = false;
};

PyObject* type_of(PyObject* value) {
  PyObject* type = PyObject_Type(value);
  Py_DecRef(type);  // The value keeps it alive.
  return type;
}

void* item(PyObject* tuple, long index) { return PyLong_AsVoidPtr(PyTuple_GetItem(tuple, index)); }

bool read_size(PyObject* value, long long* size) {
  *size = PyLong_AsLongLong(value);
  return *size >= 0 && *size < 1LL << 31;
}

bool read_shape(PyObject* value, unsigned* shape) {
  const bool several = type_of(value) == &PyTuple_Type;
  const long rank = several ? PyTuple_Size(value) : 1;
  for (long axis = 0; axis < rank; ++axis) {
    long long size;
    if (axis == 3 || !read_size(several ? PyTuple_GetItem(value, axis) : value, &size)) return false;
    shape[axis] = static_cast<unsigned>(size);
  }
  return true;
}

bool read_keywords(Kernel* kernel, PyObject* const* values, PyObject* names, Launch* launch) {
  for (long index = PyTuple_Size(names); index--;) {
    PyObject *name = PyTuple_GetItem(names, index), *value = values[index];
    if (name == kernel->keywords[kGrid]) {
      if (!read_shape(value, launch->shape)) return false;
    } else if (name == kernel->keywords[kBlock]) {
      if (!read_shape(value, launch->shape + 3)) return false;
    } else if (name == kernel->keywords[kShared]) {
      if (!read_size(value, &launch->shared)) return false;
    } else if (name != kernel->keywords[kStream]) {
      return false;
    } else if (value != &_Py_NoneStruct) {
      PyObject* handle = PyObject_CallMethod(kernel->python, "stream_handle", "(O)", value);
      if (!handle) return false;
      launch->stream = PyLong_AsVoidPtr(handle);
      launch->has_stream = true;
      Py_DecRef(handle);
    }
  }
  return launch->shape[0] && launch->shape[3];
}

const DLPackExchangeAPI* exchange_api(Kernel* kernel, PyObject* type) {
  for (auto& known : kernel->types) {
    if (known.type == type) return known.api;
    if (known.type) continue;
    PyObject* capsule = PyObject_GetAttrString(type, "__dlpack_c_exchange_api__");
    auto* api = static_cast<DLPackExchangeAPI*>(
        capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : nullptr);
    PyErr_Clear();
    Py_DecRef(capsule);
    Py_IncRef(type);
    known = {type, api && api->major == 1 && api->view && api->current_stream ? api : nullptr};
    return known.api;
  }
  return nullptr;
}

bool read_pointer(Kernel* kernel, long index, PyObject* value, Launch* launch) {
  const unsigned code = kernel->codes[index];
  int device;
  if (const DLPackExchangeAPI* api = exchange_api(kernel, type_of(value))) {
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
    PyObject* found = PyObject_CallMethod(kernel->python, "pointer", "lO", index, value);
    if (!found) return false;
    launch->values[index].address = item(found, 0);
    device = static_cast<int>(PyLong_AsLongLong(PyTuple_GetItem(found, 1)));
    if (!launch->has_stream) launch->stream = item(found, 2);
    Py_DecRef(found);
  }
  launch->has_stream = true;
  if (launch->device < 0) launch->device = device;
  return device == launch->device && device >= 0 && device < kMaxDevices;
}

bool read_scalar(unsigned code, long index, PyObject* value, Launch* launch) {
  const unsigned family = code >> 8 & 255, bits = code >> 16;
  PyObject* type = type_of(value);
  const bool builtin = type == &PyLong_Type || type == &PyFloat_Type || type == &PyBool_Type;
  if (!builtin && PyObject_HasAttrString(type, "__dlpack__")) return false;
  auto& slot = launch->values[index];
  if (family == kFloat && bits != 16) {
    const double real = PyFloat_AsDouble(value);
    if (bits == 64) slot.real = real;
    else slot.single = static_cast<float>(real);
    return !(real == -1 && PyErr_Occurred()) && (bits == 64 || __builtin_fabs(real) < 3.4e38);
  }
  if (family != kInt && family != kUInt && family != kBool) return false;
  slot.whole = PyLong_AsLongLong(value);  // CUDA's hosts are little-endian: the low bytes lead.
  const int64_t top = slot.whole >> (family == kBool ? 0 : bits - 1);
  return !(slot.whole == -1 && PyErr_Occurred()) && static_cast<uint64_t>(top + (family == kInt)) <= 1;
}

bool read_call(Kernel* kernel, PyObject* const* args, long count, PyObject* names, Launch* launch) {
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

PyObject* call_python(Kernel* kernel, PyObject* const* args, long count, PyObject* names) {
  PyErr_Clear();
  PyObject *positional = PyTuple_New(count), *keywords = PyDict_New(), *result = nullptr;
  bool whole = positional && keywords;
  for (long index = 0; whole && index < count; ++index) {
    Py_IncRef(args[index]);
    PyTuple_SetItem(positional, index, args[index]);
  }
  for (long index = 0; whole && names && index < PyTuple_Size(names); ++index) {
    whole = !PyDict_SetItem(keywords, PyTuple_GetItem(names, index), args[count + index]);
  }
  if (whole) result = PyObject_Call(kernel->python, positional, keywords);
  Py_DecRef(positional);
  Py_DecRef(keywords);
  return result;
}

PyObject* call(PyObject* self, PyObject* const* args, long count, PyObject* names) {
  auto* kernel = static_cast<Kernel*>(PyCapsule_GetPointer(self, nullptr));
  Launch launch;
  if (!read_call(kernel, args, count, names, &launch)) return call_python(kernel, args, count, names);

  auto device = kernel->devices[launch.device];
  if (!device.function || launch.shared > device.shared_limit) {
    PyObject* ready = PyObject_CallMethod(kernel->python, "prepare", "iL", launch.device, launch.shared);
    if (!ready) return nullptr;
    device = {item(ready, 0), item(ready, 1), PyLong_AsLongLong(PyTuple_GetItem(ready, 2))};
    kernel->devices[launch.device] = device;
    Py_DecRef(ready);
  }
  void *parameters[kMaxParameters], *context = nullptr;
  for (long index = 0; index < count; ++index) parameters[index] = &launch.values[index];
  const unsigned* shape = launch.shape;

  void* thread = PyEval_SaveThread();  // A launch blocks when the GPU's queue is full.
  kernel->get_context(&context);
  const bool switched = context != device.context && !kernel->push_context(device.context);
  const int status = kernel->launch(device.function, shape[0], shape[1], shape[2], shape[3], shape[4], shape[5],
                                    static_cast<unsigned>(launch.shared), launch.stream, parameters, nullptr);
  if (switched) kernel->pop_context(&context);
  PyEval_RestoreThread(thread);

  if (status) {
    return PyObject_CallMethod(kernel->python, "fail", "iIIIIII", status, shape[0], shape[1], shape[2],
                               shape[3], shape[4], shape[5]);
  }
  Py_IncRef(&_Py_NoneStruct);
  return &_Py_NoneStruct;
}

void release(PyObject* capsule) {
  auto* kernel = static_cast<Kernel*>(PyCapsule_GetPointer(capsule, nullptr));
  for (auto& known : kernel->types) Py_DecRef(known.type);
  for (PyObject* keyword : kernel->keywords) Py_DecRef(keyword);
  Py_DecRef(kernel->python);
  __builtin_free(kernel);
}

}  // namespace

// `numbers` holds the addresses of four driver functions, then the parameters' codes.
extern "C" PyObject* kernelcache_wrap(PyObject* python, const char* name, PyObject* numbers) {
  const long count = PyTuple_Size(numbers) - 4;
  Py_IncRef(python);
  if (count > kMaxParameters) return python;
  auto* kernel = static_cast<Kernel*>(__builtin_calloc(1, sizeof(Kernel) + __builtin_strlen(name) + 1));
  if (!kernel) return PyErr_NoMemory();
  kernel->method = {__builtin_strcpy(reinterpret_cast<char*>(kernel + 1), name), call,
                    kFastCallWithKeywords, "(*args, grid, block, shared=0, stream=None)"};
  kernel->python = python;
  const char* keywords[] = {"grid", "block", "shared", "stream"};
  for (int index = 0; index < kKeywords; ++index) kernel->keywords[index] = PyUnicode_InternFromString(keywords[index]);
  kernel->launch = reinterpret_cast<decltype(kernel->launch)>(item(numbers, 0));
  kernel->get_context = reinterpret_cast<decltype(kernel->get_context)>(item(numbers, 1));
  kernel->push_context = reinterpret_cast<decltype(kernel->push_context)>(item(numbers, 2));
  kernel->pop_context = reinterpret_cast<decltype(kernel->pop_context)>(item(numbers, 3));
  kernel->count = count;
  for (long index = 0; index < count; ++index) {
    kernel->codes[index] = static_cast<unsigned>(PyLong_AsLongLong(PyTuple_GetItem(numbers, 4 + index)));
  }
  PyObject* capsule = PyCapsule_New(kernel, nullptr, release);
  PyObject* function = capsule ? PyCFunction_NewEx(&kernel->method, capsule, nullptr) : nullptr;
  Py_DecRef(capsule);
  return function;
}
