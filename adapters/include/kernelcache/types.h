// What a kernel's source may use without including anything.
//
// This comes before the source, so it includes no header itself: the C library must still see a
// feature macro (_GNU_SOURCE, _FILE_OFFSET_BITS) that the source defines.
#ifndef KERNELCACHE_TYPES_H_
#define KERNELCACHE_TYPES_H_

typedef __INT8_TYPE__ int8_t;
typedef __INT16_TYPE__ int16_t;
typedef __INT32_TYPE__ int32_t;
typedef __INT64_TYPE__ int64_t;
typedef __UINT8_TYPE__ uint8_t;
typedef __UINT16_TYPE__ uint16_t;
typedef __UINT32_TYPE__ uint32_t;
typedef __UINT64_TYPE__ uint64_t;
typedef __SIZE_TYPE__ size_t;

#define KERNELCACHE_MAX_DIMS 8

#ifdef __cplusplus
#ifdef __CUDACC__
#define KERNELCACHE_ANYWHERE __host__ __device__
#else
#define KERNELCACHE_ANYWHERE
#endif

namespace kernelcache {

// A tensor with its shape and strides. It need not be contiguous, and a CUDA kernel can take it.
template <class Element_>
struct View {
  Element_* data;
  int ndim;
  int64_t shape[KERNELCACHE_MAX_DIMS];
  int64_t strides[KERNELCACHE_MAX_DIMS];  // In elements.

  KERNELCACHE_ANYWHERE int64_t size(int axis) const { return shape[axis < 0 ? axis + ndim : axis]; }
  KERNELCACHE_ANYWHERE int64_t stride(int axis) const {
    return strides[axis < 0 ? axis + ndim : axis];
  }
  KERNELCACHE_ANYWHERE int64_t numel() const {
    int64_t product = 1;
    for (int axis = 0; axis < ndim; ++axis) product *= shape[axis];
    return product;
  }
  template <class... Index_>
  KERNELCACHE_ANYWHERE Element_& operator()(Index_... indices) const {
    const int64_t at[] = {static_cast<int64_t>(indices)..., 0};
    int64_t offset = 0;
    for (size_t axis = 0; axis < sizeof...(Index_); ++axis) offset += at[axis] * strides[axis];
    return data[offset];
  }
};

namespace detail {
union FloatBits {
  float number;
  uint32_t bits;
  KERNELCACHE_ANYWHERE explicit FloatBits(float from) : number(from) {}
  KERNELCACHE_ANYWHERE explicit FloatBits(uint32_t from) : bits(from) {}
};
}  // namespace detail

// Storage types for compilers that lack them. Both compute as float, and round to nearest even.
struct bfloat16 {
  uint16_t bits;
  bfloat16() = default;
  KERNELCACHE_ANYWHERE bfloat16(float number) {
    const uint32_t wide = detail::FloatBits(number).bits;
    const bool is_nan = (wide & 0x7fffffffu) > 0x7f800000u;
    bits = static_cast<uint16_t>(is_nan ? 0x7fc0u : (wide + 0x7fffu + (wide >> 16 & 1u)) >> 16);
  }
  KERNELCACHE_ANYWHERE operator float() const {
    return detail::FloatBits(static_cast<uint32_t>(bits) << 16).number;
  }
};

struct half {
  uint16_t bits;
  half() = default;
  KERNELCACHE_ANYWHERE half(float number) {
    const uint32_t wide = detail::FloatBits(number).bits, magnitude = wide & 0x7fffffffu;
    uint32_t narrow;
    if (magnitude >= 0x47800000u) {
      narrow = magnitude > 0x7f800000u ? 0x7e00u : 0x7c00u;
    } else if (magnitude < 0x38800000u) {  // Subnormal: adding 0.5 leaves units of 2^-24.
      narrow = detail::FloatBits(detail::FloatBits(magnitude).number + 0.5f).bits - 0x3f000000u;
    } else {
      narrow = (magnitude - 0x38000000u + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
    }
    bits = static_cast<uint16_t>(narrow | (wide >> 16 & 0x8000u));
  }
  KERNELCACHE_ANYWHERE operator float() const {
    const uint32_t magnitude = bits & 0x7fffu;
    const uint32_t wide = magnitude < 0x400u
                              ? detail::FloatBits(static_cast<float>(magnitude) / 16777216.0f).bits
                              : (magnitude << 13) + (magnitude >= 0x7c00u ? 0x70000000u : 0x38000000u);
    return detail::FloatBits(wide | static_cast<uint32_t>(bits & 0x8000u) << 16).number;
  }
};

}  // namespace kernelcache
#endif  // __cplusplus
#endif  // KERNELCACHE_TYPES_H_
