// The little of Python's stable ABI (3.11 up) and of DLPack's exchange API that a direct call needs.
//
// It is declared here, and weakly, so one build serves every Python, needs no header package, and
// still loads into a program that is not Python. ELF only. Both C and C++.
#ifndef KERNELCACHE_PYTHON_H_
#define KERNELCACHE_PYTHON_H_

#include <kernelcache/signature.h>

#ifdef __cplusplus
#define KC_LINKAGE extern "C"
#else
#define KC_LINKAGE extern
#endif
// Under names of our own, since the source may have included Python.h.
#define KC_PYTHON(result, name, params) \
  KC_LINKAGE result kc_##name params __asm__(#name) __attribute__((weak, visibility("default")));

typedef struct KcObject { char opaque; } KcObject;
typedef struct { const char* name; void (*call)(void); int flags; const char* doc; } KcMethod;
enum { KC_METH_KEYWORDS = 0x2, KC_METH_FASTCALL = 0x80 };

KC_PYTHON(KcObject, PyLong_Type, )
KC_PYTHON(KcObject, PyFloat_Type, )
KC_PYTHON(KcObject, PyBool_Type, )
KC_PYTHON(KcObject, _Py_NoneStruct, )
KC_PYTHON(void, Py_IncRef, (KcObject*))
KC_PYTHON(void, Py_DecRef, (KcObject*))
KC_PYTHON(KcObject*, PyObject_Type, (KcObject*))
KC_PYTHON(KcObject*, PyObject_GetAttrString, (KcObject*, const char*))
KC_PYTHON(int, PyObject_HasAttrString, (KcObject*, const char*))
KC_PYTHON(KcObject*, PyObject_Call, (KcObject*, KcObject*, KcObject*))
KC_PYTHON(KcObject*, PyErr_Occurred, (void))
KC_PYTHON(void, PyErr_Clear, (void))
KC_PYTHON(long long, PyLong_AsLongLong, (KcObject*))
KC_PYTHON(void*, PyLong_AsVoidPtr, (KcObject*))
KC_PYTHON(double, PyFloat_AsDouble, (KcObject*))
KC_PYTHON(KcObject*, PyTuple_New, (long))
KC_PYTHON(KcObject*, PyTuple_GetItem, (KcObject*, long))
KC_PYTHON(int, PyTuple_SetItem, (KcObject*, long, KcObject*))
KC_PYTHON(void*, PyCapsule_GetPointer, (KcObject*, const char*))
KC_PYTHON(KcObject*, PyCFunction_NewEx, (KcMethod*, KcObject*, KcObject*))
KC_PYTHON(void*, PyEval_SaveThread, (void))
KC_PYTHON(void, PyEval_RestoreThread, (void*))

typedef struct {
  uint32_t major, minor;
  void *previous, *allocate, *export_owned, *import_owned;
  int (*view)(KcObject*, void* dltensor);
  int (*current_stream)(int32_t device_type, int32_t device, void** stream);
} KcExchange;

typedef struct {
  KcObject* type;
  const KcExchange* exchange;
  int has_dlpack;
} KcType;

KC_SHARED KcObject* kc_type_of(KcObject* value) {
  KcObject* type = kc_PyObject_Type(value);
  kc_Py_DecRef(type);  // The value keeps it alive.
  return type;
}

// What a type offers. The first few that a library meets are remembered; the rest offer nothing.
KC_SHARED const KcType* kc_learn(KcObject* type) {
  static KcType known[17];
  KcType* slot = known;
  while (slot->type && slot->type != type) ++slot;
  if (!slot->type && slot != known + 16) {
    KcObject* capsule = kc_PyObject_GetAttrString(type, "__dlpack_c_exchange_api__");
    const KcExchange* api = capsule ? (KcExchange*)kc_PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : 0;
    kc_PyErr_Clear();
    slot->has_dlpack = kc_PyObject_HasAttrString(type, "__dlpack__");
    slot->exchange = api && api->major == 1 && api->view && api->current_stream ? api : 0;
    kc_Py_IncRef(slot->type = type);
    kc_Py_DecRef(capsule);
  }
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
