// 3×3 convolutions by Winograd's F(4×4, 3×3), as in Lavin and Gray (2016). A 4×4 tile of output is
//     Y = Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A
// for a filter g and the tile's 6×6 patch of input d: 36 multiplications in place of 144. Summed
// over the input channels, each of the 36 transformed positions ("points") is a matrix product.
//
// Those matrices are kept in square blocks, so that the inner loops have the same strides for any
// number of channels: tiles as [point][block of channels][tile][channel], and filters as
// [point][block of outputs][input][output].

#pragma once
#include "feature_maps.h"

enum { POINTS = 36, AREA = BLOCK * BLOCK, VECTORS = BLOCK / LANES };  // AREA: floats per block.

typedef struct { long frame, y, x; } Tile;

INLINE long blocks(long channels) { return (channels + BLOCK - 1) / BLOCK; }
INLINE long in_blocks(long channel) { return channel / BLOCK * AREA + channel % BLOCK; }
// The stride in floats between points. The extra BLOCK spreads the points over the cache's sets.
INLINE long tiles_gap(long channels) { return blocks(channels) * AREA + BLOCK; }
INLINE long filters_gap(long inputs, long outputs) { return inputs * outputs + BLOCK; }

// Writes the positions of the next BLOCK tiles (fewer at the end) to `tiles`; returns their count.
INLINE int next_tiles(FeatureMap p, Tile *next, Tile *tiles) {
  int count = 0;
  for (; count < BLOCK && next->frame < p.count; count++) {
    tiles[count] = *next;
    if ((next->x += 4) >= p.width) next->x = 0, next->y += 4;
    if (next->y >= p.height) next->y = 0, next->frame++;
  }
  return count;
}

// Prefetches one point's share of the BLOCK tiles from `first` on. `data` has the shape of `p`.
// Between matrix products, this hides the wait for the saved feature maps, which are not in cache.
INLINE void prefetch_tiles(const float *data, FeatureMap p, Tile first, int point) {
  enum { PIXELS_PER_POINT = 8 };  // 36 × 8 pixels cover 16 tiles and a row of their halo.
  if (!data) return;
  data += pixel(p, first.frame, first.y, 0) - p.data + point * PIXELS_PER_POINT * p.channels;
  for (long n = 0; n < PIXELS_PER_POINT * p.channels; n += BLOCK)
    __builtin_prefetch(data + n, 0, 2);
}

// The one-dimensional transforms: multiplication by Bᵀ, G, Gᵀ, Aᵀ and A.
INLINE void times_bt(const vec *d, vec *r) {
  vec a = d[4] - 4 * d[2], b = d[3] - 4 * d[1], c = d[4] - d[2], e = d[3] - d[1];
  r[0] = c + 4 * (d[0] - d[2]), r[1] = a + b, r[2] = a - b;
  r[3] = c + 2 * e, r[4] = c - 2 * e, r[5] = d[5] - d[3] - 4 * e;
}

INLINE void times_g(const vec *g, vec *r) {
  vec a = (g[0] + g[2]) / -6, b = g[1] / 6, c = g[0] / 24 + g[2] / 6;
  r[0] = g[0] / 4, r[1] = a - b, r[2] = a + b, r[3] = c + b / 2, r[4] = c - b / 2, r[5] = g[2];
}

INLINE void times_gt(const vec *u, vec *r) {
  vec a = (u[1] + u[2]) / -6, b = (u[3] + u[4]) / 6;
  r[0] = u[0] / 4 + a + b / 4, r[1] = (u[2] - u[1]) / 6 + (u[3] - u[4]) / 12, r[2] = a + b + u[5];
}

INLINE void times_at(const vec *m, vec *r) {
  vec a = m[1] + m[2], b = m[1] - m[2], c = m[3] + m[4], e = m[3] - m[4];
  r[0] = m[0] + a + c, r[1] = b + 2 * e, r[2] = a + 4 * c, r[3] = b + 8 * e + m[5];
}

INLINE void times_a(const vec *y, vec *r) {
  vec a = y[0] + y[2], b = y[1] + y[3], c = y[0] + 4 * y[2], e = y[1] + 4 * y[3];
  r[0] = y[0], r[1] = a + b, r[2] = a - b, r[3] = c + 2 * e, r[4] = c - 2 * e, r[5] = y[3];
}

// Applies `transform` along both axes, turning a square of side `from` into one of side `to`. The
// expression `read` gives the input at (i, j), and the statement `write` stores `result` at (i, j).
#define BOTH_AXES(transform, from, to, read, write) do { \
    vec half[to][from], before[from], after[to];         \
    UNROLLED(j, from) {                                  \
      UNROLLED(i, from) before[i] = (read);              \
      transform(before, after);                          \
      UNROLLED(i, to) half[i][j] = after[i];             \
    }                                                    \
    UNROLLED(i, to) {                                    \
      transform(half[i], after);                         \
      UNROLLED(j, to) { vec result = after[j]; write; }  \
    }                                                    \
  } while (0)

// Transforms each tile's square patch of `side` pixels. Pixels outside the image are read as zero.
#define EACH_SQUARE(transform, side, filter)                                                  \
  for (int t = 0; t < count; t++) {                                                           \
    long y = tiles[t].y - (side - 4) / 2, x = tiles[t].x - (side - 4) / 2;                    \
    const float *rows[side];                                                                  \
    UNROLLED(i, side) rows[i] = (within(y + i, p.height) ? pixel(p, tiles[t].frame, y + i, 0) \
                                                         : ZEROS) + x * p.channels;           \
    for (long c = 0; c < p.channels; c += LANES) {                                            \
      float *to = points + t * BLOCK + in_blocks(c);                                          \
      BOTH_AXES(transform, side, 6,                                                           \
                within(x + j, p.width) ? filter(AT(rows[i] + j * p.channels + c)) : (vec){0}, \
                (AT(to) = result, to += gap));                                                \
    }                                                                                         \
  }

static void input_points(FeatureMap p, int input_relu, const Tile *tiles, int count, float *points,
                         long gap) {
  if (input_relu) EACH_SQUARE(times_bt, 6, relu) else EACH_SQUARE(times_bt, 6, )
}

static void gradient_points(FeatureMap p, const Tile *tiles, int count, float *points, long gap) {
  EACH_SQUARE(times_a, 4, )
}

// The matrix-product micro-kernel: computes `rows` rows by `width` blocks, with all partial sums in
// registers. If `adding`, `a` is read transposed and the product is added to `out`. It also
// prefetches the next point's `b`, which is `b_next` floats further on.
INLINE void panel(const float *a, const float *b, long b_gap, float *out, long out_gap, long depth,
                  long b_next, const int rows, const int width, const int adding) {
  vec sums[BLOCK][4];
#define COLUMN(v, gap) ((v) / VECTORS * (gap) + (v) % VECTORS * LANES)
#define EACH_SUM UNROLLED(i, rows) UNROLLED(v, width * VECTORS)
  EACH_SUM sums[i][v] = adding ? AT(out + i * BLOCK + COLUMN(v, out_gap)) : (vec){0};
  for (; depth > 0; depth -= BLOCK, a += AREA, b += AREA)
    for (long k = 0, end = depth < BLOCK ? depth : BLOCK; k < end; k++) {
      vec row[4];
      UNROLLED(v, width * VECTORS) row[v] = in_register(AT(b + k * BLOCK + COLUMN(v, b_gap)));
      UNROLLED(v, width) __builtin_prefetch(b + b_next + k * BLOCK + v * b_gap);
      EACH_SUM sums[i][v] += a[adding ? k * BLOCK + i : i * BLOCK + k] * row[v];
    }
  EACH_SUM AT(out + i * BLOCK + COLUMN(v, out_gap)) = sums[i][v];
}

// A panel is as large as the vector registers allow: AVX-512 has 32 of them, AVX2 and SSE have 16.
enum { ROWS = LANES == 16 ? 16 : 8 / VECTORS, WIDE = LANES == 16 ? 2 : 1 };

// Multiplies one point's tiles by its filters. Rows beyond `count` are computed, but never read.
INLINE void multiply(const float *tiles, const float *filters, float *out, int count, long inputs,
                     long outputs) {
  long n = 0, gap = inputs * BLOCK, next = filters_gap(inputs, outputs);
  for (; n + WIDE <= outputs / BLOCK; n += WIDE)
    for (int t = 0; t < count; t += ROWS / WIDE)
      panel(tiles + t * BLOCK, filters + n * gap, gap, out + n * AREA + t * BLOCK, AREA, inputs,
            next, ROWS / WIDE, WIDE, 0);
  if (n < outputs / BLOCK)
    for (int t = 0; t < count; t += ROWS)
      panel(tiles + t * BLOCK, filters + n * gap, 0, out + n * AREA + t * BLOCK, 0, inputs, next,
            ROWS, 1, 0);
}

// For one point, adds tilesᵀ × gradients to the weight gradient's `sums`.
INLINE void accumulate(const float *tiles, const float *gradients, float *sums, int count,
                       long inputs, long outputs) {
#define PANELS(rows, width)                                                                  \
  for (; c + (rows) <= inputs; c += (rows))                                                  \
    panel(tiles + in_blocks(c), gradients + n * AREA, AREA, sums + (n * inputs + c) * BLOCK, \
          inputs * BLOCK, count, tiles_gap(outputs), rows, width, 1);
  long n = 0, c;
  for (; n + WIDE <= outputs / BLOCK; n += WIDE) {
    c = 0;
    PANELS(ROWS / WIDE, WIDE) PANELS(1, WIDE)
  }
  if (n < outputs / BLOCK) {
    c = 0;
    PANELS(ROWS, 1) PANELS(1, 1)
  }
}

// Computes G g Gᵀ from torch's channels-last [output][3][3][input]. With `backwards`, computes the
// flipped filters for the input gradient; `inputs` and `outputs` are then swapped by the caller.
static void filter_points(const float *weight, long inputs, long outputs, int backwards,
                          float *points) {
  long gap = filters_gap(inputs, outputs);
  for (long k = 0; k < outputs; k += LANES)
    for (long c = 0; c < inputs; c++) {
      vec g[9];
      UNROLLED(tap, 9)
        if (backwards) g[tap] = AT(weight + (c * 9 + 8 - tap) * outputs + k);
        else for (int l = 0; l < LANES; l++) g[tap][l] = weight[((k + l) * 9 + tap) * inputs + c];
      float *to = points + (k / BLOCK * inputs + c) * BLOCK + k % BLOCK;
      BOTH_AXES(times_g, 3, 6, g[3 * i + j], (AT(to) = result, to += gap));
    }
}

INLINE void store_tile(const float *points, long gap, const float *bias, const float *mask,
                        const float *skip, FeatureMap out, Tile at, const int whole) {
  long corner = pixel(out, at.frame, at.y, at.x) - out.data;
  for (long k = 0; k < out.channels; k += LANES) {
    const float *from = points + in_blocks(k);
    vec shift = bias ? AT(bias + k) : (vec){0};
    BOTH_AXES(times_at, 6, 4, AT(from + (6 * i + j) * gap),
              if (whole || (at.y + i < out.height && at.x + j < out.width))
                store(result + shift, mask, skip, out.data,
                       corner + (i * out.width + j) * out.channels + k));
  }
}

// out = conv(in) + bias, then zero where `mask` is not positive, then plus `skip`.
static void convolve(FeatureMap in, int input_relu, const float *filters, const float *bias,
                     const float *mask, const float *skip, FeatureMap out, float *scratch) {
  long inputs = in.channels, outputs = out.channels;
  long gap = tiles_gap(inputs > outputs ? inputs : outputs);
  Tile next = {0}, tiles[BLOCK];
  for (int count; (count = next_tiles(in, &next, tiles));) {
    // Each point's product overwrites the previous point's input, to reduce the cache footprint.
    input_points(in, input_relu, tiles, count, scratch + gap, gap);
    for (int p = 0; p < POINTS; p++) {
      prefetch_tiles(out.data, out, tiles[0], p);
      prefetch_tiles(mask, out, tiles[0], p);
      multiply(scratch + (p + 1) * gap, filters + p * filters_gap(inputs, outputs),
               scratch + p * gap, count, inputs, outputs);
    }
    for (int t = 0; t < count; t++) {
      const float *points = scratch + t * BLOCK;
      Tile at = tiles[t];
      // Each common case is inlined separately, so that its inner loop has no branches.
      if (at.y + 4 > out.height || at.x + 4 > out.width)
        store_tile(points, gap, bias, mask, skip, out, at, 0);
      else if (mask && skip) store_tile(points, gap, bias, mask, skip, out, at, 1);
      else if (mask) store_tile(points, gap, bias, mask, 0, out, at, 1);
      else if (skip) store_tile(points, gap, bias, 0, skip, out, at, 1);
      else store_tile(points, gap, bias, 0, 0, out, at, 1);
    }
  }
}

// Adds (Bᵀ d B) ⊙ (A Y Aᵀ) to `sums`, for each tile's gradient Y. The bias gradient is stored last.
static void accumulate_filters(FeatureMap in, int input_relu, FeatureMap gradient, float *sums,
                               float *scratch) {
  long inputs = in.channels, outputs = gradient.channels, sums_gap = filters_gap(inputs, outputs);
  long in_gap = tiles_gap(inputs), gap = tiles_gap(outputs);
  float *grad_points = scratch + POINTS * in_gap;
  Tile next = {0}, tiles[BLOCK];
  for (int count; (count = next_tiles(in, &next, tiles));) {
    input_points(in, input_relu, tiles, count, scratch, in_gap);
    gradient_points(gradient, tiles, count, grad_points, gap);
    for (int p = 0; p < POINTS; p++) {
      prefetch_tiles(in.data, in, next, p);
      accumulate(scratch + p * in_gap, grad_points + p * gap, sums + p * sums_gap, count, inputs,
                 outputs);
    }
    for (long k = 0; k < outputs; k += LANES) {  // Point (1, 1) is the sum of a tile's pixels.
      vec sum = {0};
      for (int t = 0; t < count; t++) sum += AT(grad_points + 7 * gap + t * BLOCK + in_blocks(k));
      AT(sums + POINTS * sums_gap + k) += sum;
    }
  }
}

// Writes the weight gradient, Gᵀ sums G, in torch's layout.
static void filter_gradient(const float *sums, long inputs, long outputs, float *weight) {
  long gap = filters_gap(inputs, outputs);
  for (long k = 0; k < outputs; k += LANES)
    for (long c = 0; c < inputs; c++) {
      const float *from = sums + (k / BLOCK * inputs + c) * BLOCK + k % BLOCK;
      BOTH_AXES(times_gt, 6, 3, AT(from + (6 * i + j) * gap),
                for (int l = 0; l < LANES; l++)
                  weight[((k + l) * 9 + 3 * i + j) * inputs + c] = result[l]);
    }
}
