// The runtime's half of an entry point: checking a call's arguments against a signature table, and
// raising errors, on tvm-ffi's C ABI. Both C and C++. entry.h says what each function is for.
#ifndef KERNELCACHE_ARGUMENTS_H_
#define KERNELCACHE_ARGUMENTS_H_

#include <tvm/ffi/c_api.h>

#include <kernelcache/entry.h>
#if defined(__cplusplus) && __has_include(<bits/exception.h>) && !defined(__clang__)
#include <bits/c++config.h>
#include <bits/exception.h>  // std::exception alone, in a fifth of the time.
#elif defined(__cplusplus)
#include <exception>
#endif
#ifdef KERNELCACHE_CUDA
#include <cuda_runtime_api.h>
#include <tvm/ffi/extra/c_env_api.h>
#define KC_DEVICE kDLCUDA
#else
#define KC_DEVICE kDLCPU
#endif

// tvm-ffi's values cannot mark an array as read-only, or hold an integer of 2^63 and up. Such a call
// passes stand-ins, and adds this number and the address of one note for each argument.
#define KC_NOTES_FOLLOW 0x6b636e6f746573
enum { KC_NOTE_READ_ONLY = 'r', KC_NOTE_UNSIGNED = 'u', KC_NOTE_HUGE = 'h' };
enum { KC_BIG_INT = 78 };  // kTVMFFIBigInt, in the releases that have it.

KC_SHARED const char* kc_dtype_name(char* text, unsigned code, unsigned bits) {
  const char* family = code < 7 ? "int\0    uint\0   float\0  handle\0 bfloat\0 complex\0bool" + 8 * code
                       : code == 10 ? "float8_e4m3fn" : code == 12 ? "float8_e5m2"
                       : code == 14 ? "float8_e8m0fnu" : "narrow float";
  __builtin_snprintf(text, 24, code >= kDLBool && *family != 'n' ? "%s" : "%s%u", family, bits);
  return text;
}

// Raises a Python exception about parameter `index`, which is argument `position` (from 1).
KC_SHARED int kc_refuse(const KcCall* call, unsigned index, int position, const char* kind,
                      const char* format, const TVMFFIAny* given, const DLTensor* tensor) {
  char wanted[24], got[24], problem[200], message[512];
  const unsigned code = call->table[2 + index];
  const char* name = "";
  if ((unsigned char)call->names[0] == call->table[0]) {
    for (name = call->names + 1; index; --index) name += __builtin_strlen(name) + 1;
  }
  const int type = given->type_index;
  __builtin_snprintf(problem, sizeof problem, format, kc_dtype_name(wanted, code >> 8 & 255, code >> 16),
                     tensor ? kc_dtype_name(got, tensor->dtype.code, tensor->dtype.bits)
                     : type == kTVMFFINone ? "None"
                     : type == kTVMFFIFloat ? "a float"
                     : type <= kTVMFFIBool ? "an integer"
                     : type == kTVMFFITensor || type == kTVMFFIDLTensorPtr ? "a tensor" : "another type");
  __builtin_snprintf(message, sizeof message, *name ? "%s: argument %d (%s) %s" : "%s: argument %d %s%s",
                     call->function, position, name, problem);
  TVMFFIErrorSetRaisedFromCStr(kind, message);
  return -1;
}

KC_SHARED int kc_raise(const KcCall* call, const char* kind, const char* format, ...) {
  char message[2048];
  __builtin_va_list rest;
  __builtin_va_start(rest, format);
  const int used = __builtin_snprintf(message, 1024, "%.1000s: ", call->function);
  __builtin_vsnprintf(message + used, sizeof message - used, format, rest);
  __builtin_va_end(rest);
  TVMFFIErrorSetRaisedFromCStr(kind, message);
  return -1;
}

KC_SHARED const char* kc_notes(const TVMFFIAny* args, int count) {
  return count >= 2 && args[count - 1].type_index == kTVMFFIOpaquePtr &&
                 args[count - 2].v_int64 == KC_NOTES_FOLLOW
             ? args[count - 1].v_c_str : 0;
}

int kc_unpack(KcCall* call, const void* packed, int count, KcValue* values) {
  const TVMFFIAny* const args = (const TVMFFIAny*)packed;
  const unsigned params = call->table[0], *codes = call->table + 2;
  const char *notes = kc_notes(args, count), *kind, *format;
  const TVMFFIAny* arg = args;
  DLTensor* tensor;
  unsigned index;
  int wanted = (int)params;
#ifdef KERNELCACHE_CUDA
  for (index = 0; index < params; ++index) wanted -= codes[index] == KC_STREAM;
#endif
  if (notes) count -= 2;
  if (count != wanted) {
    return kc_raise(call, "TypeError", "takes %d argument%s, got %d", wanted, "s" + (wanted == 1), count);
  }
#define KC_REFUSE_IF(condition, error, text) \
  if (condition) { kind = error; format = text; goto refuse; }
  for (index = 0; index < params; ++index) {
    const unsigned code = codes[index], family = code >> 8 & 255, bits = code >> 16;
    if (code == KC_STREAM) continue;
    const int type = arg->type_index, note = notes ? notes[arg - args] : 0;
    tensor = 0;
    if ((code & KC_KIND) == KC_SCALAR) {
      const int64_t whole = arg->v_int64;
      KC_REFUSE_IF(type == KC_BIG_INT || (note == KC_NOTE_HUGE && family != kDLFloat),
                   "OverflowError", "is out of range for %s")
      KC_REFUSE_IF(type != kTVMFFIInt && type != kTVMFFIBool && (type != kTVMFFIFloat || family != kDLFloat),
                   "TypeError", "must be a number of type %s, got %s")
      if (family == kDLFloat) {
        values[index].real = type == kTVMFFIFloat ? arg->v_float64 : note ? (double)(uint64_t)whole : (double)whole;
      } else {
        const int64_t top = whole >> (family == kDLBool ? 0 : bits - 1);
        KC_REFUSE_IF(note ? family != kDLUInt || bits != 64 : (uint64_t)(top + (family == kDLInt)) > 1,
                     "OverflowError", "is out of range for %s")
        values[index].whole = whole;
      }
    } else if ((code & (KC_CHAR | KC_WRITABLE)) == KC_CHAR && (code & KC_KIND) == KC_POINTER &&
               (type == kTVMFFIRawStr || type == kTVMFFISmallStr || type == kTVMFFIStr)) {
      values[index].address = (void*)(type == kTVMFFIRawStr ? arg->v_c_str : type == kTVMFFISmallStr
                                      ? arg->v_bytes : ((TVMFFIByteArray*)(arg->v_obj + 1))->data);
    } else {
      KC_REFUSE_IF((code & KC_KIND) == KC_POINTER && (type == kTVMFFINone || type == kTVMFFIInt), "TypeError",
                   "must be a tensor%.0s, got %s; kc.ptr(x) passes None or an address")
      KC_REFUSE_IF(type != kTVMFFITensor && type != kTVMFFIDLTensorPtr, "TypeError",
                   "must be a tensor%.0s, got %s")
      tensor = (DLTensor*)(type == kTVMFFITensor ? (void*)(arg->v_obj + 1) : arg->v_ptr);
      KC_REFUSE_IF(note && code & KC_WRITABLE, "ValueError",
                   "is read-only, but the parameter is not const, so it needs a writable tensor")
      values[index].address = tensor;
      if ((code & KC_KIND) != KC_DLTENSOR) {
        const int place = tensor->device.device_type, given = tensor->dtype.code;
        const int takes_bytes = code & KC_CHAR || family >= KC_FIRST_FLOAT8;
        char* const first = (char*)tensor->data + tensor->byte_offset;
        KC_REFUSE_IF(bits && (tensor->dtype.bits != bits || tensor->dtype.lanes != 1 ||
                              (given != (int)family && (given > kDLUInt || !takes_bytes))),
                     "TypeError", "must have dtype %s, got %s")
#ifdef KERNELCACHE_CUDA
        KC_REFUSE_IF(place != kDLCUDA && place != kDLCUDAManaged, "ValueError",
                     "must be on a CUDA device, and is not; kc.ptr(x) passes pinned memory")
        KC_REFUSE_IF(call->device >= 0 && call->device != tensor->device.device_id, "ValueError",
                     "is on another device than the tensors before it")
        call->device = tensor->device.device_id;
#else
        KC_REFUSE_IF(place != kDLCPU && place != kDLCUDAHost && place != kDLCUDAManaged,
                     "ValueError", "must be on the CPU, and is on another device")
#endif
        KC_REFUSE_IF(bits && (size_t)first & (bits / 8 - 1), "ValueError", "is not aligned for %s")
        int64_t elements = 1, gaps = 0;
        for (int axis = tensor->ndim; axis--; elements *= tensor->shape[axis]) {
          if (tensor->strides && tensor->shape[axis] != 1) gaps |= tensor->strides[axis] ^ elements;
        }
        KC_REFUSE_IF(elements && !tensor->data, "ValueError", "has no data")
        if ((code & KC_KIND) == KC_VIEW) {
          KC_REFUSE_IF(tensor->ndim > KERNELCACHE_MAX_DIMS, "ValueError", "has over 8 dimensions")
        } else {
          KC_REFUSE_IF(gaps && elements, "ValueError",
                       "must be contiguous; copy it, take a kernelcache::View, or pass kc.ptr(x)")
          values[index].address = first;
        }
      }
    }
    ++arg;
  }
#ifdef KERNELCACHE_CUDA
  int current;
  if (cudaGetDevice(&current) == cudaSuccess) {
    if (call->device < 0) call->device = current;
    if (call->device != current && cudaSetDevice(call->device) == cudaSuccess) call->outer_device = current;
  }
  for (index = 0; index < params; ++index) {
    if (codes[index] == KC_STREAM) values[index].address = TVMFFIEnvGetStream(kDLCUDA, call->device);
  }
#endif
  return 0;
refuse:
  return kc_refuse(call, index, (int)(arg - args) + 1, kind, format, arg, tensor);
}

KC_SHARED int kc_give(void* result, int type, int64_t value) {
  TVMFFIAny* const given = (TVMFFIAny*)result;
  given->type_index = type, given->zero_padding = 0, given->v_int64 = value;
  return 0;
}

int kc_finish(const KcCall* call, int status, KcValue value, void* result) {
  const unsigned code = call->table[1];
#ifdef KERNELCACHE_CUDA
  const cudaError_t error = cudaGetLastError();
  if (call->outer_device >= 0) cudaSetDevice(call->outer_device);
  if (error != cudaSuccess && !status) {
    return kc_raise(call, "RuntimeError", "%s (%s)", cudaGetErrorString(error), cudaGetErrorName(error));
  }
#endif
  if (status || code == KC_VOID) return status;
  const unsigned family = code >> 8 & 255;
  if (family == kDLUInt && value.whole < 0) {  // Python returns the number in this message.
    return kc_raise(call, "OverflowError", "the result %llu does not fit in int64", value.whole);
  }
  return kc_give(result, family == kDLFloat ? kTVMFFIFloat : family == kDLBool ? kTVMFFIBool : kTVMFFIInt,
                 value.whole);
}

int kc_give_table(const unsigned* table, void* result) {
  return kc_give(result, kTVMFFIInt, (int64_t)(size_t)table);
}

#ifdef __cpp_exceptions
int kc_raise_current(const KcCall* call) {
  try {
    throw;
  } catch (const std::exception& error) {
    return kc_raise(call, "RuntimeError", "%s", error.what());
  } catch (const char* text) {
    return kc_raise(call, "RuntimeError", "%s", text);
  } catch (...) {
    return kc_raise(call, "RuntimeError", "threw a C++ exception that is no std::exception");
  }
}
#endif

int kc_call_full(const KcCall* call, KcEntry full, const void* args, int count, void* result) {
  const char* notes = kc_notes((const TVMFFIAny*)args, count);
  if (!notes) return full(0, args, count, result);
  int at = 0;
  while (!notes[at]) ++at;
  return notes[at] == KC_NOTE_READ_ONLY
             ? kc_raise(call, "ValueError", "argument %d is read-only, and tvm-ffi's tensor types need a writable tensor", at + 1)
             : kc_raise(call, "OverflowError", "argument %d is out of range for int64", at + 1);
}

#endif  // KERNELCACHE_ARGUMENTS_H_
