// Feature maps, and the elementwise and pooling operations on them. A feature map is fp32 and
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
typedef struct { float *data; long count, height, width, channels; } FeatureMap;

#define AT(pointer) (*(vec *)(pointer))
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED(i, n) _Pragma("GCC unroll 16") for (int i = 0; i < (n); i++)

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

// EACH_WINDOW loops over the output vectors of a 3×3 max-pool of stride 2; `n` indexes `small`.
// WINDOW loops over one window; `at` points into `large`. `top` and `left` are the padding.
#define EACH_WINDOW                                            \
  for (long frame = 0, n = 0; frame < small.count; frame++)    \
    for (long y = -top; y < 2 * small.height - top; y += 2)    \
      for (long x = -left; x < 2 * small.width - left; x += 2) \
        for (long c = 0; c < small.channels; c += LANES, n += LANES)
#define WINDOW(statement) UNROLLED(i, 3) UNROLLED(j, 3)                                 \
  if (within(y + i, large.height) && within(x + j, large.width)) {                      \
    float *at = pixel(large, frame, y, x) + c + (i * large.width + j) * large.channels; \
    int place = 3 * i + j;                                                              \
    statement;                                                                          \
  }

// As in torch, a tie goes to the first position in the window, and a NaN counts as the maximum.
static void pool(FeatureMap large, FeatureMap small, long top, long left, float *argmax) {
  EACH_WINDOW {
    vec best = (vec){0} - INFINITY;
    ints best_place = {0};
    WINDOW(vec value = AT(at); ints is_max = (value > best) | (value != value);
           best = (vec)((is_max & (ints)value) | (~is_max & (ints)best));
           best_place = (is_max & place) | (~is_max & best_place));
    AT(small.data + n) = best;
    if (argmax) AT(argmax + n) = (vec)best_place;
  }
}

static void pool_grad(FeatureMap large, FeatureMap small, long top, long left,
                      const float *argmax) {
  memset(large.data, 0, 4 * floats(large));
  EACH_WINDOW {
    ints best_place = (ints)AT(argmax + n), bits = (ints)AT(small.data + n);
    WINDOW(AT(at) += (vec)((best_place == place) & bits));
  }
}
