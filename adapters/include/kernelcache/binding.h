// Exports a C++ function to tvm-ffi. This comes after the source.
//
// A function that takes a pointer to data, a View or a stream gets the light binding. So does any
// other with plain parameters, unless the source has included tvm-ffi's C++ headers.
#ifndef KERNELCACHE_BINDING_H_
#define KERNELCACHE_BINDING_H_

#include <kernelcache/entry.h>

namespace kernelcache {
namespace detail {

#ifdef DLPACK_DLPACK_H_
template <> struct Param<DLTensor*> : Address<DLTensor*, KC_DLTENSOR | KC_WRITABLE> {};
template <> struct Param<const DLTensor*> : Address<const DLTensor*, KC_DLTENSOR> {};
#endif
template <class Element_> struct Param<View<Element_>, false> : Elements<Element_, KC_VIEW> {
  static View<Element_> from(KcValue value) {
    const KcTensor* tensor = static_cast<const KcTensor*>(value.address);
    View<Element_> view = {(Element_*)(tensor->data + tensor->byte_offset), tensor->ndim, {}, {}};
    int64_t compact = 1;
    for (int axis = view.ndim; axis--; compact *= view.shape[axis]) {
      view.shape[axis] = tensor->shape[axis];
      view.strides[axis] = tensor->strides ? tensor->strides[axis] : compact;
    }
    return view;
  }
};

constexpr unsigned kinds() { return 0; }
template <class... Rest_> constexpr unsigned kinds(unsigned code, Rest_... rest) {
  return 1u << (code & KC_KIND) | kinds(rest...);
}

template <class Function_> struct Choice { enum { possible = false, needed = false }; };
template <class Result_, class... Params_> struct Choice<Result_ (*)(Params_...)> {
  enum : unsigned {
    taken = kinds(unsigned(Param<Params_>::code)...),
    returned = Param<Result_>::code & KC_KIND,
    possible = !(taken & 1u << KC_OTHER) && (returned == KC_VOID || returned == KC_SCALAR),
    needed = possible && (taken & (1u << KC_POINTER | 1u << KC_VIEW | 1u << KC_STREAM))
  };
};

// Whether direct.h can call a function that tvm-ffi binds: it keeps no argument and returns no object.
template <class Type_> struct Borrows : Coded<(Param<Type_>::code & KC_KIND) != KC_OTHER> {};
template <class Type_> struct Borrows<const Type_&> : Borrows<Type_> {};
#ifdef TVM_FFI_CONTAINER_TENSOR_H_
template <> struct Borrows<::tvm::ffi::TensorView> : Coded<true> {};
#endif
#ifdef TVM_FFI_OPTIONAL_H_
template <class Type_> struct Borrows<::tvm::ffi::Optional<Type_>> : Borrows<Type_> {};
#endif
template <class Result_, class... Params_> struct Borrows<Result_ (*)(Params_...)>
    : Coded<Choice<Result_ (*)()>::possible && unsigned(Param<Result_>::code) != Param<uint64_t>::code &&
            !(kinds(unsigned(Borrows<Params_>::code)...) & 1)> {};

template <unsigned... index_> struct Indices {};
template <unsigned count_, unsigned... index_> struct Count : Count<count_ - 1, count_ - 1, index_...> {};
template <unsigned... index_> struct Count<0, index_...> { typedef Indices<index_...> type; };

template <class Result_> struct Invoke {
  template <class... Params_, unsigned... index_>
  static void with(Result_ (*function)(Params_...), const KcValue* values, KcValue* out, Indices<index_...>) {
    const Result_ result = function(Param<Params_>::from(values[index_])...);
    if ((Param<Result_>::code >> 8 & 255) == KC_FLOAT) out->real = (double)result;
    else out->whole = (int64_t)result;
  }
};
template <> struct Invoke<void> {
  template <class... Params_, unsigned... index_>
  static void with(void (*function)(Params_...), const KcValue* values, KcValue*, Indices<index_...>) {
    function(Param<Params_>::from(values[index_])...);
  }
};

#ifdef __cpp_exceptions
// Call from a catch block. Known_ is tvm::ffi::Error where the source has it, and otherwise void.
inline int raise_current(const KcCall* call, void*) { return kc_raise_current(call); }
#ifdef TVM_FFI_INLINE
template <class Known_> int raise_current(const KcCall* call, Known_*) {
  try {
    throw;
  } catch (const Known_& error) {
    TVMFFIErrorSetRaisedFromCStr(error.kind().c_str(), error.message().c_str());
    return -1;
  } catch (...) {
    return kc_raise_current(call);
  }
}
#endif
#endif

template <bool light_> struct Bind {
  template <class Known_, class Result_, class... Params_>
  KC_PLAINLY static int call(Result_ (*function)(Params_...), KcEntry, KcCall call,
                             const void* args, int count, void* result) {
    KcValue values[sizeof...(Params_) + 1], out = {0};
    call.table = Signature<decltype(function)>::table();
    int status = kc_unpack(&call, args, count, values);
    if (status) return status;
#ifdef __cpp_exceptions
    try {
#endif
      // Through a pointer that the optimizer cannot see into, or the kernel is compiled twice.
      decltype(function) volatile opaque = function;
      Invoke<Result_>::with(opaque, values, &out, typename Count<sizeof...(Params_)>::type());
#ifdef __cpp_exceptions
    } catch (...) {
      status = raise_current(&call, static_cast<Known_*>(nullptr));
    }
#endif
    return kc_finish(&call, status, out, result);
  }
  template <class Function_> static constexpr auto for_full(Function_) -> void (*)() { return nullptr; }
};

template <> struct Bind<false> {
  template <class Known_, class Function_>
  static int call(Function_, KcEntry full, KcCall call, const void* args, int count, void* result) {
    return kc_call_full(&call, full, args, count, result);
  }
  template <class Function_> static constexpr Function_ for_full(Function_ function) { return function; }
};

}  // namespace detail
}  // namespace kernelcache

#define KC_FUNCTION(...) ::kernelcache::detail::plain(__VA_ARGS__, 0)
#define KC_CHOICE(...) ::kernelcache::detail::Choice<decltype(KC_FUNCTION(__VA_ARGS__))>
#define KC_ENTRY(symbol, label, names, light, known, full, ...)                                     \
  KC_ENTRY_POINT(symbol) {                                                                          \
    return ::kernelcache::detail::Bind<light>::call<known>(                                         \
        KC_FUNCTION(__VA_ARGS__), full, KcCall{label, names, nullptr, -1, -1}, kc_args, kc_count,   \
        kc_result);                                                                                 \
  }                                                                                                 \
  KC_ENTRY_POINT(kernelcache_signature_##symbol) {                                                  \
    return kc_give_table(                                                                           \
        ::kernelcache::detail::Signature<decltype(KC_FUNCTION(__VA_ARGS__))>::table(), kc_result);  \
  }                                                                                                 \
  KC_DIRECT(symbol, label, (light || ::kernelcache::detail::Borrows<decltype(KC_FUNCTION(__VA_ARGS__))>::code))

#define KC_BIND_LIGHT(symbol, label, names, ...)                                                    \
  static_assert(KC_CHOICE(__VA_ARGS__)::possible,                                                   \
                "kernelcache cannot bind " label ": parameters must be numbers, bool, pointers to " \
                "them, void* or kernelcache::View, and the result a number or void. For other "     \
                "types, cast a void*, or include tvm-ffi's C++ headers and use theirs");            \
  KC_ENTRY(symbol, label, names, bool(KC_CHOICE(__VA_ARGS__)::possible), void, nullptr, __VA_ARGS__)

// tvm-ffi's own export macro comes first, on KC_FOR_FULL, with its entry point renamed.
#define KC_FOR_FULL(...) \
  (::kernelcache::detail::Bind<bool(KC_CHOICE(__VA_ARGS__)::needed)>::for_full(KC_FUNCTION(__VA_ARGS__)))
#define KC_BIND_EITHER(symbol, label, names, ...)                                          \
  KC_ENTRY(symbol, label, names, bool(KC_CHOICE(__VA_ARGS__)::needed), ::tvm::ffi::Error,  \
           (KcEntry)(void (*)())kernelcache_full_##symbol, __VA_ARGS__)

#endif  // KERNELCACHE_BINDING_H_

// Every one of tvm-ffi's C++ headers defines this.
#ifdef TVM_FFI_INLINE
#include <tvm/ffi/function.h>
#endif
