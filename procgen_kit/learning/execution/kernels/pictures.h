// Pictures, and the simple steps on them. They are fp32 and channels-last, and the vectors run
// along the channels.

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

enum { SIDE = 16, LONGEST_ROW = 1 << 16 };  // As in steps.py. Channels come in multiples of SIDE.

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef struct { float *data; long count, height, width, channels; } Pictures;

#define AT(pointer) (*(vec *)(pointer))
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED(i, n) _Pragma("GCC unroll 16") for (int i = 0; i < (n); i++)

static float ZEROS[LONGEST_ROW + LANES];

INLINE int within(long place, long length) { return (unsigned long)place < (unsigned long)length; }
INLINE long floats(Pictures p) { return p.count * p.height * p.width * p.channels; }
INLINE float *pixel(Pictures p, long frame, long y, long x) {
  return p.data + ((frame * p.height + y) * p.width + x) * p.channels;
}

// Left to itself, gcc reads a vector again for each product, and the reads become the limit.
INLINE vec in_register(vec value) {
#ifdef __x86_64__
  __asm__("" : "+v"(value));
#endif
  return value;
}

// As in torch, a NaN passes.
INLINE vec gated(vec value, vec gate) { return (vec)(~(gate <= 0) & (ints)value); }
INLINE vec relu(vec value) { return gated(value, value); }

INLINE void finish(vec value, const float *gate, const float *skip, float *out, long n) {
  if (gate) value = gated(value, AT(gate + n));
  if (skip) value += AT(skip + n);
  AT(out + n) = value;
}

static void mix(Pictures in, const float *gate, const float *skip, float *out) {
  for (long n = 0; n < floats(in); n += LANES) finish(AT(in.data + n), gate, skip, out, n);
}

// Visits each vector of a 3×3 max-pool of stride 2, at `n` in the small picture. `WINDOW` then
// visits each `place` in its window, at `at` in the large one. `top` and `left` are the padding.
#define EACH_WINDOW                                                               \
  for (long frame = 0, n = 0; frame < small.count; frame++)                       \
    for (long y = -top; y < 2 * small.height - top; y += 2)                       \
      for (long x = -left; x < 2 * small.width - left; x += 2)                    \
        for (long c = 0; c < small.channels; c += LANES, n += LANES)
#define WINDOW(statement) UNROLLED(i, 3) UNROLLED(j, 3)                           \
  if (within(y + i, large.height) && within(x + j, large.width)) {                \
    float *at = pixel(large, frame, y, x) + c + (i * large.width + j) * large.channels; \
    int place = 3 * i + j;                                                        \
    statement;                                                                    \
  }

// As in torch, the first of equals wins, and a NaN always does.
static void pool(Pictures large, Pictures small, long top, long left, float *winners) {
  EACH_WINDOW {
    vec best = (vec){0} - INFINITY;
    ints winner = {0};
    WINDOW(vec value = AT(at); ints wins = (value > best) | (value != value);
           best = (vec)((wins & (ints)value) | (~wins & (ints)best));
           winner = (wins & place) | (~wins & winner));
    AT(small.data + n) = best;
    if (winners) AT(winners + n) = (vec)winner;
  }
}

static void unpool(Pictures large, Pictures small, long top, long left, const float *winners) {
  memset(large.data, 0, 4 * floats(large));
  EACH_WINDOW {
    ints winner = (ints)AT(winners + n), bits = (ints)AT(small.data + n);
    WINDOW(AT(at) += (vec)((winner == place) & bits));
  }
}
