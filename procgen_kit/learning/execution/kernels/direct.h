// Direct 3×3 convolution for inputs with very few channels, such as an RGB frame. Winograd's
// transforms would work on mostly empty vectors here, and at the network's largest image size.
// No kernel produces such an input, so there is no ReLU to fuse and no input gradient to compute.
// Filters and their gradient sums are [3][3][input][output]. A window's row is 3 × inputs floats.

#include "feature_maps.h"

enum { MAX_DIRECT = 4, PIXELS = 8 };  // Maximum input channels; output pixels computed at once.

INLINE long padded_row(FeatureMap p) { return (p.width + 2 + PIXELS) * p.channels; }

// Forces a new load. Otherwise gcc shuffles overlapping windows between registers, which is slower.
INLINE const float *reload(const float *window) {
  __asm__ volatile("" : "+r"(window));
  return window;
}

static void pad(FeatureMap p, long frame, float *padded) {
  long row = padded_row(p);
  memset(padded, 0, 4 * (p.height + 2) * row);
  for (long y = 0; y < p.height; y++)
    memcpy(padded + (y + 1) * row + p.channels, pixel(p, frame, y, 0), 4 * p.width * p.channels);
}

// Expands `statement` once for each channel count, so that `inputs` is a compile-time constant.
#define WITH_CONST_INPUTS(p, statement) UNROLLED(less, MAX_DIRECT) if (p.channels == less + 1) { \
    const int inputs = less + 1;                                                                 \
    statement;                                                                                   \
  }

// Converts filters between [3][3][input][output] and torch's [output][3][3][input], either way.
static void transpose(const float *from, long rows, long columns, float *to) {
  for (long i = 0; i < rows; i++)
    for (long j = 0; j < columns; j++) to[j * rows + i] = from[i * columns + j];
}

INLINE void direct_row(const float *padded, long row, const float *filters, const float *bias,
                       const float *skip, FeatureMap out, long start, const int inputs) {
  for (long k = 0; k < out.channels; k += LANES)
    for (long x = 0; x < out.width; x += PIXELS) {
      vec sums[PIXELS];
      UNROLLED(p, PIXELS) sums[p] = bias ? AT(bias + k) : (vec){0};
      const float *filter = filters + k, *window = padded + x * inputs;
      for (int i = 0; i < 3; i++, window += row)
        UNROLLED(j, 3 * inputs) {
          vec tap = in_register(AT(filter));
          window = reload(window), filter += out.channels;
          UNROLLED(p, PIXELS) sums[p] += window[p * inputs + j] * tap;
        }
      UNROLLED(p, PIXELS)
        if (x + p < out.width)
          store(sums[p], 0, skip, out.data, start + (x + p) * out.channels + k);
    }
}

static void convolve_directly(FeatureMap in, const float *filters, const float *bias,
                              const float *skip, FeatureMap out, float *padded) {
  for (long frame = 0, row = padded_row(in); frame < in.count; frame++) {
    pad(in, frame, padded);
    for (long y = 0; y < in.height; y++)
      WITH_CONST_INPUTS(in, direct_row(padded + y * row, row, filters, bias, skip, out,
                                    pixel(out, frame, y, 0) - out.data, inputs))
  }
}

// Adds the contribution of one row of the output gradient to one row of the weight gradient.
INLINE void add_row(const float *window, const float *gradient, long width, long outputs,
                    float *sums, const int inputs) {
  vec partial[3 * MAX_DIRECT] = {0};
  for (long x = 0; x < width; x++, window += inputs) {
    vec grad = in_register(AT(gradient + x * outputs));
    window = reload(window);
    UNROLLED(j, 3 * inputs) partial[j] += window[j] * grad;
  }
  UNROLLED(j, 3 * inputs) AT(sums + j * outputs) += partial[j];
}

static void accumulate_directly(FeatureMap in, FeatureMap gradient, float *sums,
                                float *bias_sums, float *padded) {
  long row = padded_row(in), outputs = gradient.channels;
  for (long frame = 0; frame < in.count; frame++) {
    pad(in, frame, padded);
    for (long y = 0; y < in.height; y++)
      for (long k = 0; k < outputs; k += LANES) {
        const float *grads = pixel(gradient, frame, y, 0) + k;
        for (long i = 0; i < 3; i++)
          WITH_CONST_INPUTS(in, add_row(padded + (y + i) * row, grads, in.width, outputs,
                                     sums + 3 * i * inputs * outputs + k, inputs))
        vec sum = {0};
        for (long x = 0; x < in.width; x++) sum += AT(grads + x * outputs);
        AT(bias_sums + k) += sum;
      }
  }
}
