// A network's first layer: normalising uint8 frames, and a 3×3 convolution of fewer than BLOCK
// input channels. The transforms of winograd.h would work on mostly empty vectors here, and at the
// network's largest image size. No ReLU or pool yields so few channels, so there is no ReLU to fuse
// and no input gradient to compute.

#include "pooling.h"
#include "winograd.h"

enum { PIXELS = LANES == 16 ? 16 : 8 };  // Output pixels computed at once, each in a register.

// out = (frames - mean) × scale. `scale` has one value for each channel. `mean` is each frame's
// mean per channel if `centre`, or else 0.
static void normalise(const byte *frames, const float *scale, int centre, FeatureMap out) {
  long row = out.width * out.channels;
  float means[row], scales[row];
  for (long n = 0; n < row; n++) scales[n] = scale[n % out.channels];
  for (long frame = 0; frame < out.count; frame++, frames += out.height * row) {
    memset(means, 0, sizeof means);
    for (long y = 0; centre && y < out.height; y++)
#pragma omp simd
      for (long n = 0; n < row; n++) means[n] += frames[y * row + n];
    for (long c = 0; centre && c < out.channels; c++) {
      double sum = 0;
      for (long n = c; n < row; n += out.channels) sum += means[n];
      for (long n = c; n < row; n += out.channels) means[n] = sum / (out.height * out.width);
    }
    for (long y = 0; y < out.height; y++) {
      float *to = pixel(out, frame, y, 0);
#pragma omp simd
      for (long n = 0; n < row; n++) to[n] = (frames[y * row + n] - means[n]) * scales[n];
    }
  }
}

// The floats in a row of input with its zero padding, and room for a last vector or block of pixels.
INLINE long padded_row(long width, long channels) {
  return (blocks((width + 2 + PIXELS) * channels) + 1) * BLOCK;
}

// Copies `count` rows from row `y` on. The left and right padding must already be zero.
INLINE void copy_rows(FeatureMap p, long frame, long y, long count, float *padded) {
  for (long i = 0; i < count; i++, padded += padded_row(p.width, p.channels))
    memcpy(padded + p.channels, within(y + i, p.height) ? pixel(p, frame, y + i, 0) : ZEROS,
           4 * p.width * p.channels);
}

// The forward pass applies Winograd's F(4, 3) down the columns only, which halves the
// multiplications. That transform combines whole rows, so it fills vectors whatever the channel
// count. Along each transformed row, the convolution is direct.

// Computes G g from torch's [output][3][3][input], as [point][input][column][output].
static void column_filter_points(const float *weight, long inputs, long outputs, float *points) {
  for (long k = 0; k < outputs; k += LANES)
    for (long c = 0; c < inputs; c++)
      for (long j = 0; j < 3; j++) {
        vec g[3], r[6];
        UNROLLED(i, 3)
          for (int l = 0; l < LANES; l++) g[i][l] = weight[((k + l) * 9 + 3 * i + j) * inputs + c];
        times_g(g, r);
        UNROLLED(p, 6) AT(points + ((p * inputs + c) * 3 + j) * outputs + k) = r[p];
      }
}

// Convolves one transformed row, for PIXELS pixels and one vector of output channels.
INLINE void convolve_row(const float *row, const float *filter, long inputs, long outputs,
                         vec *products) {
  vec sums[PIXELS] = {0};
  for (long c = 0; c < inputs; c++, filter += 3 * outputs) {
    vec taps[3];
    const float *at = row + c;
    UNROLLED(j, 3) taps[j] = in_register(AT(filter + j * outputs));
    UNROLLED(x, PIXELS + 2) {
      UNROLLED(j, 3) if (within(x - j, PIXELS)) sums[x - j] += *at * taps[j];
      at += inputs;
      __asm__("" : "+r"(at));  // Otherwise gcc keeps an offset for each pixel, and spills them.
    }
  }
  UNROLLED(x, PIXELS) products[x] = sums[x];
}

// out = conv(in) + bias + skip. `rows` has room for six padded rows.
static void convolve_first_layer(FeatureMap in, const float *filters, const float *bias,
                                 const float *skip, FeatureMap out, float *rows) {
  long inputs = in.channels, outputs = out.channels, row = padded_row(in.width, inputs);
  memset(rows, 0, 4 * 6 * row);
  for (long frame = 0; frame < in.count; frame++)
    for (long y = 0; y < in.height; y += 4) {
      copy_rows(in, frame, y - 1, 6, rows);
      for (long n = 0; n < (in.width + 1) * inputs; n += LANES) {
        vec d[6], r[6];
        UNROLLED(i, 6) d[i] = AT(rows + i * row + n);
        times_bt(d, r);
        UNROLLED(p, 6) AT(rows + p * row + n) = r[p];
      }
      for (long x = 0; x < out.width; x += PIXELS)
        for (long k = 0; k < outputs; k += LANES) {
          vec products[6][PIXELS], m[6], r[4], shift = bias ? AT(bias + k) : (vec){0};
          for (long p = 0; p < 6; p++)
            convolve_row(rows + p * row + x * inputs, filters + p * 3 * inputs * outputs + k,
                         inputs, outputs, products[p]);
          for (long j = 0; j < PIXELS && x + j < out.width; j++) {
            long corner = pixel(out, frame, y, x + j) - out.data + k;
            UNROLLED(p, 6) m[p] = products[p][j];
            times_at(m, r);
            UNROLLED(i, 4) if (y + i < out.height)
              store(r[i] + shift, 0, skip, out.data, corner + i * out.width * outputs);
          }
        }
    }
}

// The weight gradient is a sum of input windows, each scaled by one element of the output gradient.
// After a max-pool only the maxima have a gradient, so it is summed over the pool's outputs: a
// quarter as many. The sums are [output][3][window_row]. Floats past a row's 3 × inputs are unused.
INLINE long window_row(long inputs) { return blocks(3 * inputs) * BLOCK; }

// For one output channel, adds `count` windows to `width` vectors of each of the filter's rows.
INLINE void add_windows(const float *rows, long row, const int *corners, const float *gradients,
                        long count, long outputs, float *sums, long sums_row, const int width) {
  vec partial[3][3];
  UNROLLED(i, 3) UNROLLED(v, width) partial[i][v] = AT(sums + i * sums_row + v * LANES);
  for (long n = 0; n < count * outputs; n += outputs)
    UNROLLED(i, 3) UNROLLED(v, width)
      partial[i][v] += gradients[n] * AT(rows + corners[n] + i * row + v * LANES);
  UNROLLED(i, 3) UNROLLED(v, width) AT(sums + i * sums_row + v * LANES) = partial[i][v];
}

// `gradient` is that of the pool's output, or of the convolution's own output if `argmax` is null.
static void accumulate_first_layer(FeatureMap in, FeatureMap gradient, const byte *argmax, long top,
                                   long left, float *sums, float *bias_sums, float *rows) {
  long inputs = in.channels, outputs = gradient.channels, row = padded_row(in.width, inputs);
  long stride = argmax ? 2 : 1, sums_row = window_row(inputs);
  int corners[gradient.width * outputs];  // Where each gradient's window starts in `rows`.
  memset(rows, 0, 4 * 6 * row);
  for (long frame = 0; frame < in.count; frame++)
    for (long y = 0; y < gradient.height; y++) {
      const float *gradients = pixel(gradient, frame, y, 0);
      copy_rows(in, frame, stride * y - top - 1, argmax ? 5 : 3, rows);
      for (long k = 0; k < outputs; k += LANES) {
        vec sum = {0};
        for (long x = 0, n = k; x < gradient.width; x++, n += outputs) {
          ints place = argmax ? load_places(argmax + (gradients - gradient.data) + n) : (ints){0};
          *(ints *)(corners + n) = (place >> PLACE_BITS) * (int)row +
              ((place & PLACE_COLUMN) + (int)(stride * x - left)) * (int)inputs;
          sum += AT(gradients + n);
        }
        AT(bias_sums + k) += sum;
      }
#define ADD_WINDOWS(vectors)                                                      \
  add_windows(rows + n, row, corners + k, gradients + k, gradient.width, outputs, \
              sums + 3 * k * sums_row + n, sums_row, vectors)
      for (long k = 0; k < outputs; k++)
        for (long n = 0; n < 3 * inputs; n += 3 * LANES)
          if (n + 2 * LANES < 3 * inputs) ADD_WINDOWS(3);
          else if (n + LANES < 3 * inputs) ADD_WINDOWS(2);
          else ADD_WINDOWS(1);
    }
}

// Writes the weight gradient in torch's layout.
static void first_layer_gradient(const float *sums, long inputs, long outputs, float *weight) {
  for (long i = 0; i < 3 * outputs; i++)
    memcpy(weight + i * 3 * inputs, sums + i * window_row(inputs), 4 * 3 * inputs);
}
