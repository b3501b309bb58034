// The usual launch of an nvrtc kernel, as a Python function with no Python in it.
//
// It words no error and handles no rare case: a call that it does not accept goes unchanged to the
// `DeviceKernel` of kernels.py. It needs no header of CUDA's or Python's.
#include <kernelcache/cupy.h>

KC_PYTHON(KcObject, PyTuple_Type, )
KC_PYTHON(KcObject, _Py_TrueStruct, )
KC_PYTHON(KcObject, _Py_FalseStruct, )
KC_PYTHON(KcObject*, PyErr_NoMemory, ())
KC_PYTHON(KcObject*, PyDict_New, ())
KC_PYTHON(int, PyDict_SetItem, (KcObject*, KcObject*, KcObject*))
KC_PYTHON(KcObject*, PyUnicode_InternFromString, (const char*))
KC_PYTHON(KcObject*, PyCapsule_New, (void*, const char*, void (*)(KcObject*)))

namespace {

enum { kMaxParameters = 64, kMaxDevices = 64 };
enum { kInt = 0, kFloat = 2, kBfloat = 4, kBool = 6 };
enum { kGrid, kBlock, kShared, kStream, kCluster, kCooperative, kPdl, kValue, kNames };
enum { kCooperativeId = 2, kClusterId = 4, kPdlId = 6 };  // CUlaunchAttributeID

struct Attribute { unsigned id, padding, value[16]; };  // CUlaunchAttribute
struct Config {                                         // CUlaunchConfig
  unsigned shape[6], shared;
  void* stream;
  Attribute* attributes;
  unsigned count;
};

struct Driver {
  int (*launch)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*,
                void**, void**);
  int (*get_context)(void**), (*push_context)(void*), (*pop_context)(void**), (*get_device)(int*);
  int (*launch_with)(const Config*, void*, void**, void**);  // Null before CUDA 11.8.
};

// A kernel in a device's primary context. Without a GIL, threads may fill one in together: they
// write the same function and context, and any limit that they write is allowed.
struct Ready { void *function, *context; long long shared_limit; };

struct Kernel {
  KcMethod method;
  KcObject *python, *fallback, *ptr_type, *names[kNames];
  Driver driver;
  long count;
  unsigned codes[kMaxParameters];
  Ready devices[kMaxDevices];
};

struct Launch {
  union { int64_t whole; float single; double real; void* address; } values[kMaxParameters];
  void* parameters[kMaxParameters];
  KcObject* packed[kMaxParameters];  // The bytes of structs.
  int packed_count = 0, device = -1;
  Attribute attributes[3];
  Config config = {{0, 1, 1, 0, 1, 1}, 0, nullptr, attributes, 0};
  bool has_stream = false;

  ~Launch() {
    while (packed_count) kc_Py_DecRef(packed[--packed_count]);
  }
  unsigned* add(unsigned id) {
    attributes[config.count] = {id, 0, {1, id == kClusterId, id == kClusterId}};
    return attributes[config.count++].value;
  }
};

void* item(KcObject* tuple, long index) { return kc_PyLong_AsVoidPtr(kc_PyTuple_GetItem(tuple, index)); }

// Owns a reference, or null after an error.
struct Owned {
  KcObject* const object;
  ~Owned() { kc_Py_DecRef(object); }
  operator KcObject*() const { return object; }
};

bool read_size(KcObject* value, unsigned* size) {
  const long long whole = kc_PyLong_AsLongLong(value);
  *size = static_cast<unsigned>(whole);
  return whole >= 0 && whole < 1LL << 31;
}

bool read_shape(KcObject* value, unsigned* shape) {
  const bool several = kc_type_of(value) == &kc_PyTuple_Type;
  const long rank = several ? kc_PyTuple_Size(value) : 1;
  for (long axis = 0; axis < rank; ++axis) {
    if (axis == 3 || !read_size(several ? kc_PyTuple_GetItem(value, axis) : value, shape + axis)) return false;
    if (!shape[axis]) return false;
  }
  return rank;
}

bool read_keywords(Kernel* kernel, KcObject* const* values, KcObject* names, Launch* launch) {
  Config& config = launch->config;
  unsigned* cluster = nullptr;
  for (long index = kc_PyTuple_Size(names); index--;) {
    KcObject *name = kc_PyTuple_GetItem(names, index), *value = values[index];
    if (name == kernel->names[kGrid]) {
      if (!read_shape(value, config.shape)) return false;
    } else if (name == kernel->names[kBlock]) {
      if (!read_shape(value, config.shape + 3)) return false;
    } else if (name == kernel->names[kShared]) {
      if (!read_size(value, &config.shared)) return false;
    } else if (name == kernel->names[kCluster]) {
      if (value != &kc__Py_NoneStruct && !read_shape(value, cluster = launch->add(kClusterId))) return false;
    } else if (name == kernel->names[kCooperative] || name == kernel->names[kPdl]) {
      if (value == &kc__Py_TrueStruct) launch->add(name == kernel->names[kPdl] ? kPdlId : kCooperativeId);
      else if (value != &kc__Py_FalseStruct) return false;
    } else if (name != kernel->names[kStream]) {
      return false;
    } else if (value != &kc__Py_NoneStruct) {
      const Owned handle = {kc_PyObject_CallMethod(kernel->python, "stream_handle", "(O)", value)};
      if (!handle) return false;
      config.stream = kc_PyLong_AsVoidPtr(handle);
      launch->has_stream = true;
    }
  }
  for (int axis = cluster ? 3 : 0; axis--;) {
    if (config.shape[axis] % cluster[axis]) return false;
  }
  return config.shape[0] && config.shape[3] && (!config.count || kernel->driver.launch_with);
}

bool has_dtype(const KcTensor& tensor, unsigned code) {
  return !(code >> 16) || (code >> 8 == (tensor.bits << 8u | tensor.family) && tensor.lanes == 1);
}

bool read_pointer(Kernel* kernel, long index, KcObject* given, Launch* launch) {
  const unsigned code = kernel->codes[index];
  KcObject *value = given, *type = kc_type_of(given);
  if (type == kernel->ptr_type) {
    if (!(value = kc_PyObject_GetAttr(given, kernel->names[kValue]))) return false;
    kc_Py_DecRef(value);  // The `ptr` keeps it alive.
    type = kc_type_of(value);
    if (value == &kc__Py_NoneStruct || type == &kc_PyLong_Type) {
      return (launch->values[index].whole = type == &kc_PyLong_Type ? kc_PyLong_AsLongLong(value) : 0) >= 0;
    }
  }
  int device;
  void** const stream = &launch->config.stream;
  const KcType* const known = kc_learn(type);
  KcTensor tensor;
  if (const KcExchange* api = known->exchange) {
    if (api->view(value, &tensor) || tensor.device_type != KC_CUDA || !tensor.data || !has_dtype(tensor, code)) return false;
    int64_t compact = 1;
    for (int axis = tensor.strides && value == given ? tensor.ndim : 0; axis--; compact *= tensor.shape[axis]) {
      if (tensor.shape[axis] != 1 && tensor.strides[axis] != compact) return false;
    }
    launch->values[index].address = tensor.data + tensor.byte_offset;
    device = tensor.device;
    if (!launch->has_stream && api->current_stream(KC_CUDA, device, stream)) return false;
  } else if (KcObject* cupy = known->cupy; cupy && !kc_view_cupy(cupy, value, &tensor) && has_dtype(tensor, code)) {
    if (value == given && kc_take_integer(kc_cupy_attribute(cupy, value, KC_CUPY_CONTIGUOUS)) != 1) return false;
    launch->values[index].address = tensor.data;
    device = tensor.device;
    if (!launch->has_stream && kc_cupy_stream(cupy, device, stream)) return false;
  } else {
    kc_PyErr_Clear();
    const Owned found = {kc_PyObject_CallMethod(kernel->python, "pointer", "lO", index, given)};
    if (!found) return false;
    launch->values[index].address = item(found, 0);
    device = static_cast<int>(kc_PyLong_AsLongLong(kc_PyTuple_GetItem(found, 1)));
    if (!launch->has_stream) *stream = item(found, 2);
  }
  launch->has_stream = true;
  if (launch->device < 0) launch->device = device;
  return device == launch->device && device >= 0;
}

bool read_scalar(unsigned code, long index, KcObject* value, Launch* launch) {
  const unsigned family = code >> 8 & 255, bits = code >> 16;
  KcObject* type = kc_type_of(value);
  const bool builtin = type == &kc_PyLong_Type || type == &kc_PyFloat_Type || type == &kc_PyBool_Type;
  if (!builtin && kc_PyObject_HasAttrString(type, "__dlpack__")) return false;
  auto& slot = launch->values[index];
  if (family == kFloat) {
    const double real = kc_PyFloat_AsDouble(value);
    if (bits == 64) slot.real = real;
    else slot.single = static_cast<float>(real);
    return !(real == -1 && kc_PyErr_Occurred()) && (bits == 64 || __builtin_fabs(real) < 3.4e38);
  }
  slot.whole = kc_PyLong_AsLongLong(value);  // CUDA's hosts are little-endian: the low bytes lead.
  const int64_t top = slot.whole >> (family == kBool ? 0 : bits - 1);
  return !(slot.whole == -1 && kc_PyErr_Occurred()) && static_cast<uint64_t>(top + (family == kInt)) <= 1;
}

// Python packs structs and 16-bit floats.
bool read_value(Kernel* kernel, long index, KcObject* value, Launch* launch) {
  const unsigned code = kernel->codes[index], family = code >> 8 & 255;
  const bool narrow = (family == kFloat || family == kBfloat) && code >> 16 == 16;
  if ((code & KC_KIND) == KC_SCALAR && !narrow) return read_scalar(code, index, value, launch);
  KcObject* bytes = kc_PyObject_CallMethod(kernel->python, "packed", "lO", index, value);
  if (!bytes) return false;
  launch->parameters[index] = kc_PyBytes_AsString(launch->packed[launch->packed_count++] = bytes);
  return true;
}

// Pointers come first. A tracer's fake tensor then ends the attempt before a symbolic size is read,
// which would fix its value.
bool read_call(Kernel* kernel, KcObject* const* args, long count, KcObject* names, Launch* launch) {
  if (count != kernel->count || !names) return false;
  for (long index = 0; index < count; ++index) {
    launch->parameters[index] = &launch->values[index];
    if ((kernel->codes[index] & KC_KIND) == KC_POINTER && !read_pointer(kernel, index, args[index], launch)) return false;
  }
  for (long index = 0; index < count; ++index) {
    if ((kernel->codes[index] & KC_KIND) != KC_POINTER && !read_value(kernel, index, args[index], launch)) return false;
  }
  if (!read_keywords(kernel, args + count, names, launch)) return false;
  if (launch->device < 0) {
    const Owned place = {kc_PyObject_CallMethod(kernel->python, "default_place", nullptr)};
    if (!place) return false;
    launch->device = static_cast<int>(kc_PyLong_AsLongLong(kc_PyTuple_GetItem(place, 0)));
    if (!launch->has_stream) launch->config.stream = item(place, 1);
  }
  return launch->device < kMaxDevices;
}

// Finds the function, and the context to launch it in: the caller's if that is on the device.
// Only the primary context is remembered, since any other may be destroyed.
bool prepare(Kernel* kernel, const Launch& launch, void* current, Ready* ready) {
  Ready* const known = kernel->devices + launch.device;
  int device = -1;
  if (__atomic_load_n(&known->function, __ATOMIC_ACQUIRE) && launch.config.shared <= known->shared_limit) {
    *ready = *known;
    if (!current || current == ready->context || (!kernel->driver.get_device(&device) && device != launch.device)) {
      return true;
    }
  }
  const Owned found = {kc_PyObject_CallMethod(kernel->python, "prepare", "iI", launch.device, launch.config.shared)};
  if (!found) return false;
  *ready = {item(found, 0), item(found, 1), kc_PyLong_AsLongLong(kc_PyTuple_GetItem(found, 2))};
  const Owned primary = {kc_PyObject_CallMethod(kernel->python, "primary_context", "i", launch.device)};
  if (!primary) return false;
  if (kc_PyLong_AsVoidPtr(primary) == ready->context) {
    known->context = ready->context;
    known->shared_limit = ready->shared_limit;
    __atomic_store_n(&known->function, ready->function, __ATOMIC_RELEASE);
  }
  return true;
}

KcObject* call_python(Kernel* kernel, KcObject* const* args, long count, KcObject* names) {
  kc_PyErr_Clear();
  const Owned keywords = {kc_PyDict_New()};
  bool whole = keywords;
  for (long index = 0; whole && names && index < kc_PyTuple_Size(names); ++index) {
    whole = !kc_PyDict_SetItem(keywords, kc_PyTuple_GetItem(names, index), args[count + index]);
  }
  return whole ? kc_forward(kernel->fallback, args, count, keywords) : nullptr;
}

KcObject* call(KcObject* self, KcObject* const* args, long count, KcObject* names) {
  auto* kernel = static_cast<Kernel*>(kc_PyCapsule_GetPointer(self, nullptr));
  Launch launch;
  if (!read_call(kernel, args, count, names, &launch)) return call_python(kernel, args, count, names);

  const Driver& driver = kernel->driver;
  void* context = nullptr;
  driver.get_context(&context);
  Ready ready;
  if (!prepare(kernel, launch, context, &ready)) return nullptr;
  const Config& config = launch.config;
  const unsigned* shape = config.shape;

  void* thread = kc_PyEval_SaveThread();  // A launch blocks when the GPU's queue is full.
  const bool switched = context != ready.context && !driver.push_context(ready.context);
  const int status = config.count ? driver.launch_with(&config, ready.function, launch.parameters, nullptr)
                                  : driver.launch(ready.function, shape[0], shape[1], shape[2], shape[3], shape[4],
                                                  shape[5], config.shared, config.stream, launch.parameters, nullptr);
  if (switched) driver.pop_context(&context);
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
  for (KcObject* name : kernel->names) kc_Py_DecRef(name);
  kc_Py_DecRef(kernel->python);
  kc_Py_DecRef(kernel->fallback);
  __builtin_free(kernel);
}

}  // namespace

// `python` is the DeviceKernel, `fallback` takes the calls that are not accepted here, and `calls`
// holds the addresses for `Driver`.
extern "C" KcObject* kernelcache_wrap2(const char* name, KcObject* python, KcObject* fallback,
                                       KcObject* ptr_type, KcObject* calls, KcObject* codes) {
  const long count = kc_PyTuple_Size(codes);
  kc_Py_IncRef(fallback);
  if (count > kMaxParameters) return fallback;
  auto* kernel = static_cast<Kernel*>(__builtin_calloc(1, sizeof(Kernel) + __builtin_strlen(name) + 1));
  if (!kernel) return kc_PyErr_NoMemory();
  kernel->method = {__builtin_strcpy(reinterpret_cast<char*>(kernel + 1), name),
                    reinterpret_cast<void (*)()>(call), KC_METH_FASTCALL | KC_METH_KEYWORDS, nullptr};
  kc_Py_IncRef(kernel->python = python);
  kernel->fallback = fallback;
  kernel->ptr_type = ptr_type;
  const char* names[] = {"grid", "block", "shared", "stream", "cluster", "cooperative", "pdl", "value"};
  for (int index = 0; index < kNames; ++index) kernel->names[index] = kc_PyUnicode_InternFromString(names[index]);
  void* addresses[sizeof(Driver) / sizeof(void*)];
  for (void*& address : addresses) address = item(calls, &address - addresses);
  __builtin_memcpy(&kernel->driver, addresses, sizeof addresses);
  kernel->count = count;
  for (long index = 0; index < count; ++index) {
    kernel->codes[index] = static_cast<unsigned>(kc_PyLong_AsLongLong(kc_PyTuple_GetItem(codes, index)));
  }
  const Owned capsule = {kc_PyCapsule_New(kernel, nullptr, release)};
  return capsule ? kc_PyCFunction_NewEx(&kernel->method, capsule, nullptr) : nullptr;
}
