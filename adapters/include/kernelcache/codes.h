// A type as one number:  kind | flags | DLPack type code << 8 | bits << 16.  codes.py reads it.
#ifndef KERNELCACHE_CODES_H_
#define KERNELCACHE_CODES_H_

enum {
  KC_OTHER = 0,
  KC_VOID = 1,
  KC_SCALAR = 2,
  KC_POINTER = 3,  // With no bits, to elements of any type.
  KC_VIEW = 4,
  KC_STREAM = 5,
  KC_DLTENSOR = 6,
  KC_STRUCT = 7,  // In place of bits, it has its size in bytes.
  KC_KIND = 15,
  KC_WRITABLE = 16,
  KC_CHAR = 32  // Plain char: bytes of either sign or, if it is const, a string.
};
// Some of DLPack's type codes. A pointer to fp8 also takes bytes.
enum { KC_FLOAT = 2, KC_COMPLEX = 5, KC_FIRST_FLOAT8 = 7 };
#define KC_DTYPE(code, bytes) ((code) << 8 | (unsigned)(bytes) * 8 << 16)

// X(type, dtype, the member of KcValue that carries it)
#define KC_NUMBERS(X)                                                                       \
  X(char, KC_CHAR | KC_DTYPE((char)-1 > 0, 1), whole) X(signed char, KC_DTYPE(0, 1), whole) \
  X(unsigned char, KC_DTYPE(1, 1), whole) X(short, KC_DTYPE(0, 2), whole)                   \
  X(unsigned short, KC_DTYPE(1, 2), whole) X(int, KC_DTYPE(0, 4), whole)                    \
  X(unsigned, KC_DTYPE(1, 4), whole) X(long, KC_DTYPE(0, sizeof(long)), whole)              \
  X(unsigned long, KC_DTYPE(1, sizeof(long)), whole) X(long long, KC_DTYPE(0, 8), whole)    \
  X(unsigned long long, KC_DTYPE(1, 8), whole) X(float, KC_DTYPE(2, 4), real)               \
  X(double, KC_DTYPE(2, 8), real) X(KC_BOOL, KC_DTYPE(6, 1), whole) KC_FLOAT16(X)
// Off x86, GCC before 13 defines the macro in C++ too, but has the type only in C.
#if defined(__FLT16_MAX__) && !defined(__CUDACC__) && \
    (!defined(__cplusplus) || defined(__clang__) || defined(__x86_64__) || __GNUC__ >= 13)
#define KC_FLOAT16(X) X(_Float16, KC_DTYPE(2, 2), real)
#else
#define KC_FLOAT16(X)
#endif

#ifndef __cplusplus
#define KC_BOOL _Bool
#else
#define KC_BOOL bool
struct CUstream_st;
struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;
struct __nv_fp8_e8m0;

namespace kernelcache {

struct half;
struct bfloat16;

// The DLPack type of a tensor's elements. Specialize it to take pointers to a type of your own.
template <class Element_, class = void>
struct DType { enum : unsigned { code = 0 }; };
template <class Element_> struct DType<volatile Element_> : DType<Element_> {};
#define KC_ELEMENT(type, dtype) \
  template <> struct DType<type> { enum : unsigned { code = dtype }; };
KC_ELEMENT(half, KC_DTYPE(2, 2))
KC_ELEMENT(bfloat16, KC_DTYPE(4, 2))
KC_ELEMENT(::__half, KC_DTYPE(2, 2))
KC_ELEMENT(::__nv_bfloat16, KC_DTYPE(4, 2))
KC_ELEMENT(::__nv_fp8_e4m3, KC_DTYPE(10, 1))
KC_ELEMENT(::__nv_fp8_e5m2, KC_DTYPE(12, 1))
KC_ELEMENT(::__nv_fp8_e8m0, KC_DTYPE(14, 1))
#if (defined(__clang__) || defined(__aarch64__)) && !defined(__CUDACC__)
KC_ELEMENT(__fp16, KC_DTYPE(2, 2))
#endif
#if defined(__BFLT16_MAX__) && !defined(__CUDACC__)
KC_ELEMENT(__bf16, KC_DTYPE(4, 2))
#endif

#define KC_NUMBER_ELEMENT(type, dtype, member) KC_ELEMENT(type, dtype)
KC_NUMBERS(KC_NUMBER_ELEMENT)

}  // namespace kernelcache
#endif  // __cplusplus
#endif  // KERNELCACHE_CODES_H_
