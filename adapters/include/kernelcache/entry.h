// What a kernel's tvm-ffi entry points are made of. Both C and C++. This comes after the source.
//
// Every line here is compiled with every kernel, so it includes no header of tvm-ffi's or the
// system's, and leaves the work to the runtime. The runtime (arguments.h and direct.h) is compiled
// once for each compiler, and linked into each library.
#ifndef KERNELCACHE_ENTRY_H_
#define KERNELCACHE_ENTRY_H_

#include <kernelcache/foreign.h>
#include <kernelcache/signature.h>

#define KC_RUNTIME KC_LINKAGE __attribute__((visibility("hidden")))

// tvm-ffi's TVMFFISafeCallType. `args` and `result` point to TVMFFIAny.
typedef int (*KcEntry)(void* self, const void* args, int count, void* result);

typedef struct {
  const char* function;
  const char* names;  // The number of parameters as one byte, then each one's name and a NUL.
  const unsigned* table;
  int device;         // Of the tensors, or -1.
  int outer_device;   // To go back to, or -1.
} KcCall;

// Each of these returns 0, or -1 with an exception raised.

// Checks the arguments, and fills `values` with one for each parameter.
KC_RUNTIME int kc_unpack(KcCall* call, const void* args, int count, KcValue* values);
// Ends a call that `kc_unpack` let through. `status` is -1 if the function threw.
KC_RUNTIME int kc_finish(const KcCall* call, int status, KcValue value, void* result);
// Raises the C++ exception that is being handled. Call it from a catch block.
KC_RUNTIME int kc_raise_current(const KcCall* call);
// Hands a call to an entry point that tvm-ffi's own binding made.
KC_RUNTIME int kc_call_full(const KcCall* call, KcEntry full, const void* args, int count, void* result);
// Gives tvm_calls.py the address of a function's signature table, or 0.
KC_RUNTIME int kc_give_table(const unsigned* table, void* result);
// Makes the Python function of direct.h, which keeps `method`. `entry` is null if tvm-ffi must call.
KC_RUNTIME int kc_offer(KcMethod* method, KcEntry entry, const void* args, int count);

#define KC_ENTRY_POINT(symbol)                                                        \
  KC_LINKAGE KC_EXPORT int __tvm_ffi_##symbol(__attribute__((unused)) void* kc_self,  \
      __attribute__((unused)) const void* kc_args, __attribute__((unused)) int kc_count, \
      __attribute__((unused)) void* kc_result)

#ifdef __ELF__
// Python leaves the `kernelcache_direct_` of binding version 1 alone, since it takes any torch tensor.
#define KC_DIRECT(symbol, label, borrows)                                             \
  KC_ENTRY_POINT(kernelcache_direct2_##symbol) {                                      \
    static KcMethod kc_method = {label, 0, 0, 0};                                     \
    return kc_offer(&kc_method, borrows ? __tvm_ffi_##symbol : 0, kc_args, kc_count); \
  }
#else
#define KC_DIRECT(symbol, label, borrows)
#endif

#ifndef __cplusplus
#define KC_VALUE_CASE(type, dtype, member) type: kc_value->member,
#define KC_VALUE(like, index)                                            \
  __extension__({ const KcValue* kc_value = &kc_values[index];           \
                  _Generic((like), KC_NUMBERS(KC_VALUE_CASE) default: kc_value->address); })
#define KC_RETURN(call)                                                 \
  __extension__ const __auto_type kc_returned = KC_OR_ZERO(call);       \
  if ((kc_table[1] >> 8 & 255) == KC_FLOAT) kc_values->real = (double)kc_returned; \
  else kc_values->whole = (int64_t)kc_returned;                         \
  return kc_finish(&kc_call, 0, *kc_values, kc_result)
#endif

#endif  // KERNELCACHE_ENTRY_H_
