// Feature maps, and the elementwise operations on them. A feature map is fp32 and
// channels-last, with `count` frames. Each SIMD vector holds LANES channels of one pixel.

#pragma once
#include <math.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

// Channels come in multiples of BLOCK. MAX_ROW_FLOATS is the limit on width × channels.
enum { BLOCK = 16, MAX_ROW_FLOATS = 1 << 16 };  // Must match operations.py.

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef unsigned char byte;
typedef struct { float *data; long count, height, width, channels; } FeatureMap;

#define AT(pointer) (*(vec *)(pointer))
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED(i, n) _Pragma("GCC unroll 32") for (int i = 0; i < (n); i++)

static float ZEROS[MAX_ROW_FLOATS + LANES];

INLINE int within(long place, long length) { return (unsigned long)place < (unsigned long)length; }
INLINE long floats(FeatureMap p) { return p.count * p.height * p.width * p.channels; }
INLINE float *pixel(FeatureMap p, long frame, long y, long x) {
  return p.data + ((frame * p.height + y) * p.width + x) * p.channels;
}

// Pins a vector in a register. Otherwise gcc reloads it for each product, and loads limit speed.
INLINE vec in_register(vec value) {
#ifdef __x86_64__
  __asm__("" : "+v"(value));
#endif
  return value;
}

// Zeroes `value` where `mask` <= 0. As in torch's ReLU, a NaN is propagated.
INLINE vec masked(vec value, vec mask) { return (vec)(~(mask <= 0) & (ints)value); }
INLINE vec relu(vec value) { return masked(value, value); }

INLINE void store(vec value, const float *mask, const float *skip, float *out, long n) {
  if (mask) value = masked(value, AT(mask + n));
  if (skip) value += AT(skip + n);
  AT(out + n) = value;
}

static void elementwise(FeatureMap in, const float *mask, const float *skip, float *out) {
  for (long n = 0; n < floats(in); n += LANES) store(AT(in.data + n), mask, skip, out, n);
}
