// A function's signature as a table of codes, deduced by templates in C++ and by _Generic in C.
//
// A table holds the number of parameters, the result's code, then one code per parameter.
#ifndef KERNELCACHE_SIGNATURE_H_
#define KERNELCACHE_SIGNATURE_H_

#include <kernelcache/codes.h>

#define KC_EXPORT __attribute__((visibility("default")))

// Optimizing the binding would take longer than compiling a small kernel, to save 50 ns a call.
#if defined(__CUDACC__)
#define KC_PLAINLY
#elif defined(__clang__)
#define KC_PLAINLY __attribute__((optnone, noinline))
#else
#define KC_PLAINLY __attribute__((optimize("O0")))
#endif
#define KC_SHARED static __attribute__((unused))

typedef union {
  int64_t whole;
  double real;
  void* address;
} KcValue;

#ifndef __cplusplus

#define KC_CODE_CASES(type, dtype, member) \
  type: KC_SCALAR | dtype, type*: KC_POINTER | KC_WRITABLE | dtype, const type*: KC_POINTER | dtype,
#define KC_CODE(like)                                                                      \
  _Generic((like), KC_NUMBERS(KC_CODE_CASES) void*: KC_POINTER | KC_WRITABLE, const void*: \
           KC_POINTER, default: KC_OTHER)
#define KC_IS_VOID(call) __builtin_types_compatible_p(__typeof__(call), void)
#define KC_OR_ZERO(call) __builtin_choose_expr(KC_IS_VOID(call), ((call), 0), (call))
#define KC_RESULT_CODE(call) (KC_IS_VOID(call) ? KC_VOID : KC_CODE(KC_OR_ZERO(call)))

#else

namespace kernelcache {
namespace detail {

template <unsigned code_> struct Coded { enum : unsigned { code = code_ }; };

// How a parameter of one type is described, and made from a checked value.
template <class Type_, bool = __is_enum(Type_)> struct Param : Coded<KC_OTHER> {};
template <class Type_> struct Param<const Type_&, false> : Param<Type_> {};
template <> struct Param<void> : Coded<KC_VOID> {};
template <class Type_> struct Param<Type_, true> : Param<__underlying_type(Type_)> {
  static Type_ from(KcValue value) { return static_cast<Type_>(value.whole); }
};

template <class Pointer_, unsigned code_> struct Address : Coded<code_> {
  static Pointer_ from(KcValue value) { return static_cast<Pointer_>(value.address); }
};
template <class Element_, unsigned kind_> struct Elements
    : Coded<DType<Element_>::code != 0 ? kind_ | KC_WRITABLE | DType<Element_>::code : 0> {};
template <class Element_, unsigned kind_> struct Elements<const Element_, kind_>
    : Coded<Elements<Element_, kind_>::code & ~unsigned(KC_WRITABLE)> {};
template <unsigned kind_> struct Elements<void, kind_> : Coded<kind_ | KC_WRITABLE> {};
template <class Element_> struct Param<Element_*, false>
    : Address<Element_*, Elements<Element_, KC_POINTER>::code> {};
template <> struct Param<CUstream_st*> : Address<CUstream_st*, KC_STREAM> {};

template <class Function_> struct Signature {  // Not a function: a lambda, say.
  static const unsigned* table() { return nullptr; }
};
template <class Result_, class... Params_> struct Signature<Result_ (*)(Params_...)> {
  static const unsigned* table() {
    static const unsigned codes[] = {sizeof...(Params_), Param<Result_>::code,
                                     Param<Params_>::code...};
    return codes;
  }
};

// Drops noexcept, and leaves other callables as they are.
template <class Result_, class... Params_>
constexpr auto plain(Result_ (*function)(Params_...), int) -> decltype(function) {
  return function;
}
#ifdef __cpp_noexcept_function_type
template <class Result_, class... Params_>
constexpr auto plain(Result_ (*function)(Params_...) noexcept, int) -> Result_ (*)(Params_...) {
  return function;
}
#endif
template <class Other_> constexpr Other_ plain(Other_ other, long) { return other; }

#define KC_NUMBER(type, dtype, member)                             \
  template <> struct Param<type> : Coded<KC_SCALAR | dtype> {      \
    static type from(KcValue value) { return (type)value.member; } \
  };
KC_NUMBERS(KC_NUMBER)

}  // namespace detail
}  // namespace kernelcache

// For the ctypes backend: returns the function's address, and its table.
#define KC_DESCRIBE(symbol, ...)                                                            \
  extern "C" KC_EXPORT void* kernelcache_describe_##symbol(const unsigned** kc_table) {     \
    auto kc_function = ::kernelcache::detail::plain(__VA_ARGS__, 0);                        \
    *kc_table = ::kernelcache::detail::Signature<decltype(kc_function)>::table();           \
    return (void*)kc_function;                                                              \
  }

#endif  // __cplusplus
#endif  // KERNELCACHE_SIGNATURE_H_
