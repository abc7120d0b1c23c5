// 3×3 convolutions of very few channels, such as a frame's three colours, done the plain way.
// Winograd's transforms would work on vectors that are mostly empty, at the largest picture size.
// Such an input is never the kernels' own, so it has no ReLU to fuse and takes no gradient.
//
// Filters and their sums are [3][3][input][output]. A window's row is 3 × inputs floats.

#include "pictures.h"

enum { FEW = 4, PIXELS = 8 };  // PIXELS of output are made at once.

INLINE long padded_row(Pictures p) { return (p.width + 2 + PIXELS) * p.channels; }

// Windows overlap. Without this, gcc shuffles their floats between registers to save cheap reads.
INLINE const float *afresh(const float *window) {
  __asm__ volatile("" : "+r"(window));
  return window;
}

static void pad(Pictures p, long frame, float *padded) {
  long row = padded_row(p);
  memset(padded, 0, 4 * (p.height + 2) * row);
  for (long y = 0; y < p.height; y++)
    memcpy(padded + (y + 1) * row + p.channels, pixel(p, frame, y, 0), 4 * p.width * p.channels);
}

// Repeats `statement` for each number of `inputs`, so that the compiler knows it.
#define KNOWING_INPUTS(p, statement) UNROLLED(less, FEW) if (p.channels == less + 1) { \
    const int inputs = less + 1;                                                       \
    statement;                                                                         \
  }

// Between that layout and torch's [output][3][3][input], in either direction.
static void transpose(const float *from, long rows, long columns, float *to) {
  for (long i = 0; i < rows; i++)
    for (long j = 0; j < columns; j++) to[j * rows + i] = from[i * columns + j];
}

INLINE void direct_row(const float *padded, long row, const float *filters, const float *bias,
                       const float *skip, Pictures out, long start, const int inputs) {
  for (long k = 0; k < out.channels; k += LANES)
    for (long x = 0; x < out.width; x += PIXELS) {
      vec sums[PIXELS];
      UNROLLED(p, PIXELS) sums[p] = bias ? AT(bias + k) : (vec){0};
      const float *filter = filters + k, *window = padded + x * inputs;
      for (int i = 0; i < 3; i++, window += row)
        UNROLLED(j, 3 * inputs) {
          vec tap = in_register(AT(filter));
          window = afresh(window), filter += out.channels;
          UNROLLED(p, PIXELS) sums[p] += window[p * inputs + j] * tap;
        }
      UNROLLED(p, PIXELS)
        if (x + p < out.width)
          finish(sums[p], 0, skip, out.data, start + (x + p) * out.channels + k);
    }
}

static void convolve_directly(Pictures in, const float *filters, const float *bias,
                              const float *skip, Pictures out, float *padded) {
  for (long frame = 0, row = padded_row(in); frame < in.count; frame++) {
    pad(in, frame, padded);
    for (long y = 0; y < in.height; y++)
      KNOWING_INPUTS(in, direct_row(padded + y * row, row, filters, bias, skip, out,
                                    pixel(out, frame, y, 0) - out.data, inputs))
  }
}

// Adds one row of the gradient's share to one row of the filters' sums.
INLINE void add_row(const float *window, const float *gradient, long width, long outputs,
                    float *sums, const int inputs) {
  vec own[3 * FEW] = {0};
  for (long x = 0; x < width; x++, window += inputs) {
    vec slope = in_register(AT(gradient + x * outputs));
    window = afresh(window);
    UNROLLED(j, 3 * inputs) own[j] += window[j] * slope;
  }
  UNROLLED(j, 3 * inputs) AT(sums + j * outputs) += own[j];
}

static void accumulate_directly(Pictures in, Pictures gradient, float *sums,
                                float *bias_sums, float *padded) {
  long row = padded_row(in), outputs = gradient.channels;
  for (long frame = 0; frame < in.count; frame++) {
    pad(in, frame, padded);
    for (long y = 0; y < in.height; y++)
      for (long k = 0; k < outputs; k += LANES) {
        const float *slopes = pixel(gradient, frame, y, 0) + k;
        for (long i = 0; i < 3; i++)
          KNOWING_INPUTS(in, add_row(padded + (y + i) * row, slopes, in.width, outputs,
                                     sums + 3 * i * inputs * outputs + k, inputs))
        vec sum = {0};
        for (long x = 0; x < in.width; x++) sum += AT(slopes + x * outputs);
        AT(bias_sums + k) += sum;
      }
  }
}
