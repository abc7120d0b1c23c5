// A 3×3 max-pool of stride 2 from `large` to `small`, and its gradient. `top` and `left` are the
// padding. `argmax` has one byte for each element of `small`: the maximum's place in its window.

#pragma once
#include "feature_maps.h"

enum { PLACE_BITS = 2, PLACE_COLUMN = 3 };  // A place is row << PLACE_BITS | column.

INLINE ints load_places(const byte *argmax) {
  ints places;
  UNROLLED(l, LANES) places[l] = argmax[l];
  return places;
}

INLINE void store_places(byte *argmax, ints places) {
  typedef byte bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
  *(bytes *)argmax = __builtin_convertvector(places, bytes);
}

INLINE ints choose(ints condition, ints yes, ints no) {
  return (condition & yes) | (~condition & no);
}

// As in torch, a tie goes to the first place, and a window that holds a NaN gives NaN. Summing the
// window finds a NaN in fewer instructions than testing each value does.
INLINE void pool_window(FeatureMap large, long frame, long y, long x, float *out, byte *argmax,
                        const int whole) {
  for (long c = 0; c < large.channels; c += LANES) {
    const float *corner = pixel(large, frame, y, x) + c;
    vec best = (vec){0} - INFINITY, sum = {0};
    ints place = (ints){0} + (whole ? 0 : (y < 0) << PLACE_BITS | (x < 0));
    UNROLLED(i, 3) UNROLLED(j, 3)
      if (whole || (within(y + i, large.height) && within(x + j, large.width))) {
        vec value = AT(corner + (i * large.width + j) * large.channels);
        ints greater = value > best;
        best = (vec)choose(greater, (ints)value, (ints)best);
        place = choose(greater, (ints){0} + (i << PLACE_BITS | j), place);
        sum += value;
      }
    AT(out + c) = (vec)choose(sum != sum, (ints)sum, (ints)best);
    if (argmax) store_places(argmax + c, place);
  }
}

static void pool(FeatureMap large, FeatureMap small, long top, long left, byte *argmax) {
  for (long frame = 0, n = 0; frame < small.count; frame++)
    for (long y = -top; y < 2 * small.height - top; y += 2)
      for (long x = -left; x < 2 * small.width - left; x += 2, n += small.channels)
        // Each common case is inlined separately, so that its inner loop has no branches.
        if (y < 0 || x < 0 || y + 3 > large.height || x + 3 > large.width)
          pool_window(large, frame, y, x, small.data + n, argmax ? argmax + n : 0, 0);
        else if (argmax) pool_window(large, frame, y, x, small.data + n, argmax + n, 1);
        else pool_window(large, frame, y, x, small.data + n, 0, 1);
}

// Writes the gradient of the top-left 2×2 pixels of window (y, x). The windows above it and to its
// left overlap those pixels too.
INLINE void pool_grad_block(FeatureMap large, FeatureMap small, long frame, long y, long x,
                            long top, long left, const byte *argmax, const int whole) {
  for (long c = 0; c < small.channels; c += LANES) {
    vec sums[2][2] = {0};
    UNROLLED(up, 2) UNROLLED(back, 2)
      if (whole || (within(y - up, small.height) && within(x - back, small.width))) {
        long n = pixel(small, frame, y - up, x - back) - small.data + c;
        ints place = load_places(argmax + n), bits = (ints)AT(small.data + n);
        UNROLLED(i, 2 - up) UNROLLED(j, 2 - back)
          sums[i][j] += (vec)((place == ((i + 2 * up) << PLACE_BITS | (j + 2 * back))) & bits);
      }
    UNROLLED(i, 2) UNROLLED(j, 2) {
      long row = 2 * y - top + i, column = 2 * x - left + j;
      if (whole || (within(row, large.height) && within(column, large.width)))
        AT(pixel(large, frame, row, column) + c) = sums[i][j];
    }
  }
}

static void pool_grad(FeatureMap large, FeatureMap small, long top, long left, const byte *argmax) {
  for (long frame = 0; frame < small.count; frame++)
    for (long y = 0; 2 * y - top < large.height; y++)
      for (long x = 0; 2 * x - left < large.width; x++) {
        int has_all_windows = y && x && y < small.height && x < small.width;
        if (has_all_windows && 2 * y - top + 1 < large.height && 2 * x - left + 1 < large.width)
          pool_grad_block(large, small, frame, y, x, top, left, argmax, 1);
        else pool_grad_block(large, small, frame, y, x, top, left, argmax, 0);
      }
}
