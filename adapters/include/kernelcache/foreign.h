// The types of DLPack's and Python's that both the binding and the runtime need, without their headers.
#ifndef KERNELCACHE_FOREIGN_H_
#define KERNELCACHE_FOREIGN_H_

#ifdef __cplusplus
#define KC_LINKAGE extern "C"
#else
#define KC_LINKAGE extern
#endif

typedef struct {  // DLPack's DLTensor, for a source that has no dlpack.h.
  char* data;
  int32_t device_type, device, ndim;
  uint8_t family, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} KcTensor;

typedef struct { const char* name; void (*call)(void); int flags; const char* doc; } KcMethod;  // PyMethodDef

#endif  // KERNELCACHE_FOREIGN_H_
