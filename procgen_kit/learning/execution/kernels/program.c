// Runs a list of operations over a batch. Each thread takes a chunk of a few frames through all the
// operations, so that one operation's output is still in the core's cache when the next reads it.

#include <omp.h>

#include "first_layer.h"
#include "pooling.h"
#include "winograd.h"

enum { CONV, CONV_INPUT_GRAD, CONV_WEIGHT_GRAD, POOL, POOL_GRAD, ELEMENTWISE, NORMALISE };

// The enum above and these fields mirror operations.py. A `chained` operation passes each frame to
// the next operation before it starts on another frame.
typedef struct {
  long type, output, input, input_relu, relu_mask, skip, weight, bias, argmax, top, left, centre,
      chained;
} Operation;

// Where a tensor is stored. If `frames` is 0, it is a full-batch torch tensor. Otherwise each
// thread buffers that many frames of it, at `offset` in the thread's local memory.
typedef struct { long frames, offset, height, width, channels; } Layout;

typedef struct {
  const Operation *ops;
  const Layout *layouts;
  long op_count, tensor_count, chunk_frames;
} Program;

typedef struct { const Program *program; float **tensors, *local; long first, count; } Chunk;

static FeatureMap feature_map(Chunk chunk, long index) {
  if (index < 0) return (FeatureMap){0};
  Layout v = chunk.program->layouts[index];
  FeatureMap p = {v.frames ? chunk.local + v.offset : chunk.tensors[index], chunk.count, v.height,
                  v.width, v.channels};
  p.data = pixel(p, v.frames ? chunk.first % v.frames : chunk.first, 0, 0);
  return p;
}

// A uint8 tensor, frames or an argmax, is always a full-batch torch tensor.
static byte *bytes(Chunk chunk, long index) {
  if (index < 0) return 0;
  Layout v = chunk.program->layouts[index];
  return (byte *)chunk.tensors[index] + chunk.first * v.height * v.width * v.channels;
}

// Copies a feature map with a partial channel block to spare: vector loads could overrun its end.
static FeatureMap padded_copy(FeatureMap p, float *spare) {
  if (p.channels % BLOCK) p.data = memcpy(spare, p.data, 4 * floats(p));
  return p;
}

static long in_channels(const Program *p, const Operation *op) {
  return p->layouts[op->input].channels;
}
static long out_channels(const Program *p, const Operation *op) {
  return p->layouts[op->type == CONV_WEIGHT_GRAD ? op->relu_mask : op->output].channels;
}

// The floats in a convolution's transformed filters, or in its gradient's sums without the bias.
static long filters_size(long inputs, long outputs) {
  if (inputs < BLOCK) return 6 * window_row(inputs) * outputs;
  return POINTS * filters_gap(inputs, outputs);
}

// In floats: the size of the shared filters, three offsets into a thread's memory, and its size.
typedef struct { long shared, sums, scratch, spare, local; } Sizes;

static Sizes lay_out(const Program *p, long *offsets) {
  Sizes z = {0};
  long buffers = 0, scratch = 0, spare = 0;
  for (const Layout *v = p->layouts; v < p->layouts + p->tensor_count; v++)
    buffers = fmax(buffers, v->offset + v->frames * v->height * v->width * v->channels);
  z.sums = z.scratch = buffers;
  for (long i = 0; i < p->op_count; i++) {
    const Operation *op = p->ops + i;
    if (op->type > CONV_WEIGHT_GRAD) continue;
    long inputs = in_channels(p, op), outputs = out_channels(p, op);
    long *end = op->type == CONV_WEIGHT_GRAD ? &z.scratch : &z.shared;
    offsets[i] = *end;
    *end += filters_size(inputs, outputs) + outputs;
    scratch = fmax(scratch, (POINTS + 1) * (tiles_gap(inputs) + tiles_gap(outputs)));
    Layout v = p->layouts[op->input];
    if (inputs < BLOCK) spare = fmax(spare, 6 * padded_row(v.width, inputs));
    else if (inputs % BLOCK) spare = fmax(spare, p->chunk_frames * v.height * v.width * inputs);
  }
  z.spare = z.scratch + scratch;
  z.local = z.spare + (blocks(spare) + 1) * BLOCK;
  return z;
}

long memory_size(const Program *p, long threads) {
  long offsets[p->op_count];
  Sizes z = lay_out(p, offsets);
  return z.shared + threads * z.local;
}

static void run_op(const Operation *op, Chunk chunk, float *filters, Sizes z) {
  if (op->type == NORMALISE)
    return normalise(bytes(chunk, op->input), chunk.tensors[op->weight], op->centre,
                     feature_map(chunk, op->output));
  FeatureMap in = feature_map(chunk, op->input), mask = feature_map(chunk, op->relu_mask);
  float *scratch = chunk.local + z.scratch, *spare = chunk.local + z.spare;
  byte *argmax = bytes(chunk, op->argmax);
  if (op->type == CONV_WEIGHT_GRAD && in.channels < BLOCK)
    return accumulate_first_layer(in, mask, argmax, op->top, op->left, filters,
                                  filters + filters_size(in.channels, mask.channels), spare);
  if (op->type == CONV_WEIGHT_GRAD)
    return accumulate_filters(padded_copy(in, spare), op->input_relu, mask, filters, scratch);
  FeatureMap out = feature_map(chunk, op->output);
  float *skip = feature_map(chunk, op->skip).data;
  const float *bias = op->bias < 0 ? 0 : chunk.tensors[op->bias];
  if (op->type == POOL) pool(in, out, op->top, op->left, argmax);
  else if (op->type == POOL_GRAD) pool_grad(out, in, op->top, op->left, argmax);
  else if (op->type == ELEMENTWISE) elementwise(in, mask.data, skip, out.data);
  else if (in.channels < BLOCK) convolve_first_layer(in, filters, bias, skip, out, spare);
  else convolve(padded_copy(in, spare), op->input_relu, filters, bias, mask.data, skip, out,
                scratch);
}

void run(const Program *p, float **tensors, long frames, float *memory, long threads) {
  long offsets[p->op_count];
  Sizes z = lay_out(p, offsets);
#pragma omp parallel num_threads(threads)
  {
    long team = omp_get_num_threads(), thread = omp_get_thread_num();
    float *local = memory + z.shared + thread * z.local;
    // Zero the scratch space as well as the sums: subnormal floats in its unused rows are slow.
    memset(local + z.sums, 0, 4 * (z.local - z.sums));
#pragma omp for schedule(dynamic)
    for (long i = 0; i < p->op_count; i++) {
      const Operation *op = p->ops + i;
      if (op->type >= CONV_WEIGHT_GRAD) continue;
      long inputs = in_channels(p, op), outputs = out_channels(p, op);
      float *weight = tensors[op->weight], *filters = memory + offsets[i];
      if (inputs < BLOCK) column_filter_points(weight, inputs, outputs, filters);
      else filter_points(weight, inputs, outputs, op->type == CONV_INPUT_GRAD, filters);
    }

    // Frames are assigned to threads statically, so that the sums round identically on every run.
    for (long first = frames * thread / team, end = frames * (thread + 1) / team, last; first < end;
         first = last) {
      last = fmin(end, (first / p->chunk_frames + 1) * p->chunk_frames);
      for (long i = 0, j; i < p->op_count; i = j + 1) {
        for (j = i; p->ops[j].chained;) j++;
        Chunk chunk = {p, tensors, local, first, j > i ? 1 : last - first};
        for (; chunk.first < last; chunk.first += chunk.count)
          for (long k = i; k <= j; k++)
            run_op(p->ops + k, chunk,
                 (p->ops[k].type == CONV_WEIGHT_GRAD ? local : memory) + offsets[k], z);
      }
    }

#pragma omp barrier
#pragma omp for schedule(dynamic) nowait
    for (long i = 0; i < p->op_count; i++) {
      const Operation *op = p->ops + i;
      if (op->type != CONV_WEIGHT_GRAD) continue;
      long inputs = in_channels(p, op), outputs = out_channels(p, op);
      long size = filters_size(inputs, outputs);
      float *sums = memory + z.shared + offsets[i];
      for (long other = 1; other < team; other++)
        for (long n = 0; n < size + outputs; n += LANES)
          AT(sums + n) += AT(sums + other * z.local + n);
      if (inputs < BLOCK) first_layer_gradient(sums, inputs, outputs, tensors[op->output]);
      else filter_gradient(sums, inputs, outputs, tensors[op->output]);
      if (op->bias >= 0) memcpy(tensors[op->bias], sums + size, 4 * outputs);
    }
  }
}
