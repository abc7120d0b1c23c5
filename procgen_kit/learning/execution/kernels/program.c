// Runs a list of steps over a batch of pictures. Each thread takes a few frames at a time through
// all of the steps, so that what one step writes is still in the core's cache for the next.

#include <omp.h>

#include "direct.h"
#include "winograd.h"

enum { CONVOLVE, CONVOLVE_BACK, FILTER_GRADIENT, POOL, UNPOOL, MIX };  // As in steps.py.

// steps.py describes these fields. `joined` steps go on to the next one after each frame.
typedef struct {
  long kind, output, input, rectified, gate, skip, weight, bias, winners, top, left, joined;
} Step;

// With `frames` 0 a value is a whole tensor. Otherwise each thread holds that many frames of it, at
// `offset` in its own memory.
typedef struct { long frames, offset, height, width, channels; } Value;

typedef struct {
  const Step *steps;
  const Value *values;
  long step_count, value_count, frames_at_once;
} Program;

typedef struct { const Program *program; float **tensors, *own; long first, count; } Place;

static Pictures pictures(Place place, long index) {
  if (index < 0) return (Pictures){0};
  Value v = place.program->values[index];
  Pictures p = {v.frames ? place.own + v.offset : place.tensors[index], place.count, v.height,
                v.width, v.channels};
  p.data = pixel(p, v.frames ? place.first % v.frames : place.first, 0, 0);
  return p;
}

// A whole vector is read at each pixel. With few channels, that would pass the tensor's end.
static Pictures with_room(Pictures p, float *spare) {
  if (p.channels % SIDE) p.data = memcpy(spare, p.data, 4 * floats(p));
  return p;
}

static long inputs_of(const Program *p, const Step *s) { return p->values[s->input].channels; }
static long outputs_of(const Program *p, const Step *s) {
  return p->values[s->kind == FILTER_GRADIENT ? s->gate : s->output].channels;
}

// Where everything lies, in floats: each step's filters or sums, then the rest of a thread's own.
typedef struct { long shared, sums, scratch, spare, own; } Sizes;

static Sizes lay_out(const Program *p, long *offsets) {
  Sizes z = {0};
  long values = 0, scratch = 0, spare = 0;
  for (const Value *v = p->values; v < p->values + p->value_count; v++)
    values = fmax(values, v->offset + v->frames * v->height * v->width * v->channels);
  z.sums = z.scratch = values;
  for (long i = 0; i < p->step_count; i++) {
    const Step *s = p->steps + i;
    if (s->kind > FILTER_GRADIENT) continue;
    long inputs = inputs_of(p, s), outputs = outputs_of(p, s);
    long *end = s->kind == FILTER_GRADIENT ? &z.scratch : &z.shared;
    offsets[i] = *end;
    *end += POINTS * filters_gap(inputs, outputs) + outputs;
    scratch = fmax(scratch, (POINTS + 1) * (tiles_gap(inputs) + tiles_gap(outputs)));
    Value v = p->values[s->input];
    if (inputs % SIDE) spare = fmax(spare, p->frames_at_once * v.height * v.width * inputs);
    if (inputs <= FEW) spare = fmax(spare, (v.height + 2) * (v.width + 2 + PIXELS) * inputs);
  }
  z.spare = z.scratch + scratch;
  z.own = z.spare + (blocks(spare) + 1) * SIDE;
  return z;
}

long memory_size(const Program *p, long threads) {
  long offsets[p->step_count];
  Sizes z = lay_out(p, offsets);
  return z.shared + threads * z.own;
}

static void take(const Step *s, Place place, float *filters, Sizes z) {
  Pictures in = pictures(place, s->input), gate = pictures(place, s->gate);
  float *scratch = place.own + z.scratch, *spare = place.own + z.spare;
  if (s->kind == FILTER_GRADIENT && in.channels <= FEW)
    return accumulate_directly(in, gate, filters,
                               filters + POINTS * filters_gap(in.channels, gate.channels), spare);
  if (s->kind == FILTER_GRADIENT)
    return accumulate_filters(with_room(in, spare), s->rectified, gate, filters, scratch);
  Pictures out = pictures(place, s->output);
  float *skip = pictures(place, s->skip).data, *winners = pictures(place, s->winners).data;
  const float *bias = s->bias < 0 ? 0 : place.tensors[s->bias];
  if (s->kind == POOL) pool(in, out, s->top, s->left, winners);
  else if (s->kind == UNPOOL) unpool(out, in, s->top, s->left, winners);
  else if (s->kind == MIX) mix(in, gate.data, skip, out.data);
  else if (in.channels <= FEW) convolve_directly(in, filters, bias, skip, out, spare);
  else convolve(with_room(in, spare), s->rectified, filters, bias, gate.data, skip, out, scratch);
}

void run(const Program *p, float **tensors, long frames, float *memory, long threads) {
  long offsets[p->step_count];
  Sizes z = lay_out(p, offsets);
#pragma omp parallel num_threads(threads)
  {
    long team = omp_get_num_threads(), me = omp_get_thread_num();
    float *own = memory + z.shared + me * z.own;
    // The scratch space too: stray subnormal numbers in its unused rows would be slow.
    memset(own + z.sums, 0, 4 * (z.own - z.sums));
#pragma omp for schedule(dynamic)
    for (long i = 0; i < p->step_count; i++) {
      const Step *s = p->steps + i;
      if (s->kind >= FILTER_GRADIENT) continue;
      long inputs = inputs_of(p, s), outputs = outputs_of(p, s);
      float *weight = tensors[s->weight], *filters = memory + offsets[i];
      if (inputs <= FEW) transpose(weight, outputs, 9 * inputs, filters);
      else filter_points(weight, inputs, outputs, s->kind == CONVOLVE_BACK, filters);
    }

    // Each thread's share is fixed, so that the sums round the same way every time.
    for (long first = frames * me / team, end = frames * (me + 1) / team, last; first < end;
         first = last) {
      last = fmin(end, (first / p->frames_at_once + 1) * p->frames_at_once);
      for (long i = 0, j; i < p->step_count; i = j + 1) {
        for (j = i; p->steps[j].joined;) j++;
        Place place = {p, tensors, own, first, j > i ? 1 : last - first};
        for (; place.first < last; place.first += place.count)
          for (long k = i; k <= j; k++)
            take(p->steps + k, place,
                 (p->steps[k].kind == FILTER_GRADIENT ? own : memory) + offsets[k], z);
      }
    }

#pragma omp barrier
#pragma omp for schedule(dynamic) nowait
    for (long i = 0; i < p->step_count; i++) {
      const Step *s = p->steps + i;
      if (s->kind != FILTER_GRADIENT) continue;
      long inputs = inputs_of(p, s), outputs = outputs_of(p, s);
      long size = POINTS * filters_gap(inputs, outputs);
      float *sums = memory + z.shared + offsets[i];
      for (long other = 1; other < team; other++)
        for (long n = 0; n < size + outputs; n += LANES)
          AT(sums + n) += AT(sums + other * z.own + n);
      if (inputs <= FEW) transpose(sums, 9 * inputs, outputs, tensors[s->output]);
      else filter_gradient(sums, inputs, outputs, tensors[s->output]);
      if (s->bias >= 0) memcpy(tensors[s->bias], sums + size, 4 * outputs);
    }
  }
}
