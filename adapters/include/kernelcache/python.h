// The little of Python's stable ABI (3.11 up) and of DLPack's exchange API that a direct call needs.
//
// It is declared here, and weakly, so one build serves every Python, needs no header package, and
// still loads into a program that is not Python. ELF only. Both C and C++.
#ifndef KERNELCACHE_PYTHON_H_
#define KERNELCACHE_PYTHON_H_

#include <kernelcache/foreign.h>
#include <kernelcache/signature.h>

// Under names of our own, since the source may have included Python.h.
#define KC_PYTHON(result, name, params) \
  KC_LINKAGE result kc_##name params __asm__(#name) __attribute__((weak, visibility("default")));

typedef struct KcObject { char opaque; } KcObject;
enum { KC_METH_KEYWORDS = 0x2, KC_METH_FASTCALL = 0x80 };
enum { KC_CUDA = 2 };  // kDLCUDA

KC_PYTHON(KcObject, PyLong_Type, )
KC_PYTHON(KcObject, PyFloat_Type, )
KC_PYTHON(KcObject, PyBool_Type, )
KC_PYTHON(KcObject, _Py_NoneStruct, )
KC_PYTHON(void, Py_IncRef, (KcObject*))
KC_PYTHON(void, Py_DecRef, (KcObject*))
KC_PYTHON(KcObject*, PyObject_Type, (KcObject*))
KC_PYTHON(KcObject*, PyObject_GetAttr, (KcObject*, KcObject*))
KC_PYTHON(KcObject*, PyObject_GetAttrString, (KcObject*, const char*))
KC_PYTHON(int, PyObject_HasAttrString, (KcObject*, const char*))
KC_PYTHON(KcObject*, PyObject_Call, (KcObject*, KcObject*, KcObject*))
KC_PYTHON(KcObject*, PyObject_CallMethod, (KcObject*, const char*, const char*, ...))
KC_PYTHON(KcObject*, PyImport_ImportModule, (const char*))
KC_PYTHON(char*, PyBytes_AsString, (KcObject*))
KC_PYTHON(long, PyBytes_Size, (KcObject*))
KC_PYTHON(KcObject*, PyErr_Occurred, (void))
KC_PYTHON(void, PyErr_Clear, (void))
KC_PYTHON(KcObject*, PyLong_FromLongLong, (long long))
KC_PYTHON(long long, PyLong_AsLongLong, (KcObject*))
KC_PYTHON(void*, PyLong_AsVoidPtr, (KcObject*))
KC_PYTHON(double, PyFloat_AsDouble, (KcObject*))
KC_PYTHON(KcObject*, PyTuple_New, (long))
KC_PYTHON(long, PyTuple_Size, (KcObject*))
KC_PYTHON(KcObject*, PyTuple_GetItem, (KcObject*, long))
KC_PYTHON(int, PyTuple_SetItem, (KcObject*, long, KcObject*))
KC_PYTHON(void*, PyCapsule_GetPointer, (KcObject*, const char*))
KC_PYTHON(KcObject*, PyCFunction_NewEx, (KcMethod*, KcObject*, KcObject*))
KC_PYTHON(void*, PyEval_SaveThread, (void))
KC_PYTHON(void, PyEval_RestoreThread, (void*))

typedef struct {
  uint32_t major, minor;
  void* previous;
  void (*allocate)(void), (*export_owned)(void), (*import_owned)(void);
  int (*view)(KcObject*, void* dltensor);
  int (*current_stream)(int32_t device_type, int32_t device, void** stream);
} KcExchange;

// libtorch's own functions, from `torch_probes` in tensors.py. Each takes an at::Tensor's address.
typedef struct {
  long place;  // Of the at::Tensor in the Python object, or 0 if this torch cannot be asked.
  KC_BOOL (*is_neg)(void*), (*is_conj)(void*);
  int32_t (*storage_offset)(void*, int64_t*), (*storage_size)(void*, int64_t*);
  KC_BOOL (*is_active)(uint16_t dispatch_key);  // In this thread. An older kernelcache gives none.
  uint16_t tracers[3];
} KcProbes;

// Tells kernel.py that a call under one of torch's tracers is handed to Python.
__attribute__((weak, visibility("default"))) char kernelcache_sees_tracers = 1;

typedef struct {
  KcObject* type;
  const KcExchange* exchange;  // For a torch type, `checked`.
  int has_dlpack, is_numpy;
  KcExchange checked;          // torch's, with `kc_view_torch` as its view.
  int (*unchecked_view)(KcObject*, void* dltensor);
  KcProbes torch;
  KcObject* cupy;              // For a CuPy type, what cupy.h needs.
} KcType;

KC_SHARED KcObject* kc_type_of(KcObject* value) {
  KcObject* type = kc_PyObject_Type(value);
  kc_Py_DecRef(type);  // The value keeps it alive.
  return type;
}

KC_SHARED const KcType* kc_learn(KcObject* type);

// torch's view, failing also under a tracer, and for a tensor whose memory is not its value.
KC_SHARED int kc_view_torch(KcObject* value, void* out) {
  const KcType* const known = kc_learn(kc_type_of(value));
  const KcTensor* const tensor = (KcTensor*)out;
  void* const handle = (char*)value + known->torch.place;
  for (int index = known->torch.is_active ? 3 : 0; index--;) {
    if (known->torch.is_active(known->torch.tracers[index])) return -1;
  }
  if (known->unchecked_view(value, out) || known->torch.is_neg(handle) ||
      (tensor->family == KC_COMPLEX && known->torch.is_conj(handle))) {
    return -1;
  }
  int64_t first, size, span = 1, compact = 1;
  for (int axis = tensor->ndim; axis--; compact *= tensor->shape[axis]) {
    span += (tensor->shape[axis] - 1) * (tensor->strides ? tensor->strides[axis] : compact);
  }
  if (!compact) return 0;
  if (!tensor->data || known->torch.storage_offset(handle, &first)) return -1;
  const int64_t item = (tensor->bits * tensor->lanes + 7) / 8;
  // With no storage, torch adds a slice's offset to a null address.
  return (int64_t)tensor->data == first * item || known->torch.storage_size(handle, &size) ||
                 size < (first + span) * item ? -1 : 0;
}

// Calls a function of ours in Python with a type. Gives null if there is none, as in an older kernelcache.
KC_SHARED KcObject* kc_ask(const char* module_name, const char* function, KcObject* type) {
  KcObject* const found = kc_PyImport_ImportModule(module_name);
  KcObject* const answer = found ? kc_PyObject_CallMethod(found, function, "(O)", type) : 0;
  kc_PyErr_Clear();
  kc_Py_DecRef(found);
  return answer;
}

// What a type offers. The first few that a library meets are remembered; the rest offer nothing.
//
// Threads may be here together, with or without a GIL. Each fills a slot that it alone has claimed,
// and sets `type` last. Two of them may learn the same type, which only wastes a slot.
KC_SHARED const KcType* kc_learn(KcObject* type) {
  enum { KC_SLOTS = 32 };
  static KcType known[KC_SLOTS + 1];
  static unsigned claims;
  for (KcType* slot = known; slot != known + KC_SLOTS; ++slot) {
    if (__atomic_load_n(&slot->type, __ATOMIC_ACQUIRE) == type) return slot;
  }
  if (__atomic_load_n(&claims, __ATOMIC_RELAXED) >= KC_SLOTS) return known + KC_SLOTS;

  KcObject* capsule = kc_PyObject_GetAttrString(type, "__dlpack_c_exchange_api__");
  const KcExchange* api = capsule ? (KcExchange*)kc_PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : 0;
  kc_PyErr_Clear();
  KcObject* probes = api ? kc_ask("kernelcache.adapters.calls.tensors", "torch_probes", type) : 0;
  KcObject* cupy = kc_PyObject_HasAttrString(type, "_c_contiguous")
                       ? kc_ask("kernelcache.adapters.cuda.streams", "cupy_probes", type) : 0;
  const int has_dlpack = kc_PyObject_HasAttrString(type, "__dlpack__");
  const int is_numpy = kc_PyObject_HasAttrString(type, "__array_interface__");
  KcType* slot = known;  // Python ran, so another thread may have learnt the type meanwhile.
  while (slot != known + KC_SLOTS && __atomic_load_n(&slot->type, __ATOMIC_ACQUIRE) != type) ++slot;
  const unsigned claim = slot == known + KC_SLOTS ? __atomic_fetch_add(&claims, 1, __ATOMIC_RELAXED) : ~0u;
  if (claim < KC_SLOTS) {
    slot = known + claim;
    slot->has_dlpack = has_dlpack, slot->is_numpy = is_numpy;
    slot->exchange = probes && api->major == 1 && api->view && api->current_stream ? api : 0;
    if (slot->exchange && probes != &kc__Py_NoneStruct) {
      const unsigned long given = (unsigned long)kc_PyBytes_Size(probes), most = sizeof slot->torch;
      __builtin_memcpy(&slot->torch, kc_PyBytes_AsString(probes), given < most ? given : most);
      slot->checked = *api;
      slot->checked.view = kc_view_torch;
      slot->unchecked_view = api->view;
      slot->exchange = slot->torch.place ? &slot->checked : 0;
    }
    if (cupy != &kc__Py_NoneStruct) kc_Py_IncRef(slot->cupy = cupy);
    kc_Py_IncRef(type);
    __atomic_store_n(&slot->type, type, __ATOMIC_RELEASE);
  }
  kc_Py_DecRef(probes);
  kc_Py_DecRef(cupy);
  kc_Py_DecRef(capsule);
  return slot;
}

// Hands a call on to a Python function, dropping any error from the attempt to read it.
KC_SHARED KcObject* kc_forward(KcObject* function, KcObject* const* args, long count, KcObject* keywords) {
  kc_PyErr_Clear();
  KcObject* tuple = kc_PyTuple_New(count);
  if (!tuple) return 0;
  while (count--) {
    kc_Py_IncRef(args[count]);
    kc_PyTuple_SetItem(tuple, count, args[count]);
  }
  KcObject* result = kc_PyObject_Call(function, tuple, keywords);
  kc_Py_DecRef(tuple);
  return result;
}

#endif  // KERNELCACHE_PYTHON_H_
