// A function's signature as a table of codes, deduced by templates in C++ and by _Generic in C.
//
// A code is  kind | KC_WRITABLE | DLPack type code << 8 | bits << 16.  A table holds the number of
// parameters, the result's code, then one code per parameter. ctypes_calls.py reads the same.
#ifndef KERNELCACHE_SIGNATURE_H_
#define KERNELCACHE_SIGNATURE_H_

enum {
  KC_OTHER = 0,
  KC_VOID = 1,
  KC_SCALAR = 2,
  KC_POINTER = 3,  // With no bits, to elements of any type.
  KC_VIEW = 4,
  KC_STREAM = 5,
  KC_DLTENSOR = 6,
  KC_KIND = 15,
  KC_WRITABLE = 16,
  KC_CHAR = 32  // Plain char: bytes of either sign or, if it is const, a string.
};
#define KC_DTYPE(code, bytes) ((code) << 8 | (unsigned)(bytes) * 8 << 16)
#define KC_EXPORT __attribute__((visibility("default")))

// X(type, dtype, the member of KcValue that carries it)
#define KC_NUMBERS(X)                                                                       \
  X(char, KC_CHAR | KC_DTYPE((char)-1 > 0, 1), whole) X(signed char, KC_DTYPE(0, 1), whole) \
  X(unsigned char, KC_DTYPE(1, 1), whole) X(short, KC_DTYPE(0, 2), whole)                   \
  X(unsigned short, KC_DTYPE(1, 2), whole) X(int, KC_DTYPE(0, 4), whole)                    \
  X(unsigned, KC_DTYPE(1, 4), whole) X(long, KC_DTYPE(0, sizeof(long)), whole)              \
  X(unsigned long, KC_DTYPE(1, sizeof(long)), whole) X(long long, KC_DTYPE(0, 8), whole)    \
  X(unsigned long long, KC_DTYPE(1, 8), whole) X(float, KC_DTYPE(2, 4), real)               \
  X(double, KC_DTYPE(2, 8), real) X(KC_BOOL, KC_DTYPE(6, 1), whole) KC_FLOAT16(X)
#if defined(__FLT16_MAX__) && !defined(__CUDACC__)
#define KC_FLOAT16(X) X(_Float16, KC_DTYPE(2, 2), real)
#else
#define KC_FLOAT16(X)
#endif

typedef union {
  __INT64_TYPE__ whole;
  double real;
  void* address;
} KcValue;

#ifndef __cplusplus

#define KC_BOOL _Bool
#define KC_CODE_CASES(type, dtype, member) \
  type: KC_SCALAR | dtype, type*: KC_POINTER | KC_WRITABLE | dtype, const type*: KC_POINTER | dtype,
#define KC_CODE(like)                                                                      \
  _Generic((like), KC_NUMBERS(KC_CODE_CASES) void*: KC_POINTER | KC_WRITABLE, const void*: \
           KC_POINTER, default: KC_OTHER)
#define KC_IS_VOID(call) __builtin_types_compatible_p(__typeof__(call), void)
#define KC_OR_ZERO(call) __builtin_choose_expr(KC_IS_VOID(call), ((call), 0), (call))
#define KC_RESULT_CODE(call) (KC_IS_VOID(call) ? KC_VOID : KC_CODE(KC_OR_ZERO(call)))

#else

#define KC_BOOL bool
struct CUstream_st;
struct __half;
struct __nv_bfloat16;

namespace kernelcache {

// The DLPack type of a tensor's elements. Specialize it to take pointers to a type of your own.
template <class Element_, class = void>
struct DType { enum : unsigned { code = 0 }; };
#define KC_ELEMENT(type, dtype) \
  template <> struct DType<type> { enum : unsigned { code = dtype }; };
KC_ELEMENT(half, KC_DTYPE(2, 2))
KC_ELEMENT(bfloat16, KC_DTYPE(4, 2))
KC_ELEMENT(::__half, KC_DTYPE(2, 2))
KC_ELEMENT(::__nv_bfloat16, KC_DTYPE(4, 2))
#if (defined(__clang__) || defined(__aarch64__)) && !defined(__CUDACC__)
KC_ELEMENT(__fp16, KC_DTYPE(2, 2))
#endif
#if defined(__BFLT16_MAX__) && !defined(__CUDACC__)
KC_ELEMENT(__bf16, KC_DTYPE(4, 2))
#endif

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
template <class Other_> constexpr Other_ plain(Other_ other, long) { return other; }

}  // namespace detail

#define KC_NUMBER(type, dtype, member)                                    \
  KC_ELEMENT(type, dtype)                                                 \
  namespace detail {                                                      \
  template <> struct Param<type> : Coded<KC_SCALAR | dtype> {             \
    static type from(KcValue value) { return (type)value.member; }        \
  };                                                                      \
  }
KC_NUMBERS(KC_NUMBER)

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
