// From the blocks that were transformed back to the result, in two or three launches.
//
// `judge` finds the peaks that tell whether the blocks are accurate enough. A warp takes several
// runs of them, and the last warps each estimate one output's sum of absolute terms. In `finish` a
// warp takes a run of outputs. It adds the terms of the exceptions in their windows, in a fixed
// order. If those are too many, or the blocks were rejected, it sums all terms instead. Then it
// applies the epilogue. A filter's gradient has few and long sums, which would leave most of the
// GPU idle, so for that `sum_parts` comes in between, and several warps divide each run's terms.
#include "activations.cuh"
#include "direct.cuh"
#include "mending.cuh"

template <class T>
inline unsigned sampled_terms(const Operands<T>& in, const Geometry& g, int number, int planes) {
  using A = Wide<T>;
  int plane = scattered(4 * number + 3, planes);
  A scales[] = {power_of_two<A>(-in.exponent(g, 0)), power_of_two<A>(-in.exponent(g, 1))};
  A sum = 0, terms = g.channels();
  for (int a = 0; a < 3; ++a) terms *= g.kernel.axis[a].cells;
#pragma unroll 2
  for (int w = 0; w < kWords; ++w) {
    unsigned term = 4 * (number * kRun + 32 * w + lane());
    Place tap, at;
    for (int a = 0; a < 3; ++a) {
      const auto& outputs = g.outputs[a];
      int output = scattered(4 * number + a, outputs.stride.quotient(int(outputs.span) - 1) + 1);
      tap[a] = scattered(term + a, g.kernel.axis[a].cells) * g.kernel.axis[a].spread.value;
      at[a] = output * outputs.stride.value + tap[a];
    }
    int channel = scattered(term + 3, g.channels()), source = g.signal_plane(plane) + channel;
    A x = in.template row<0>(g, source, at[0], at[1]).at(at[2]);
    A weight = in.template row<1>(g, g.kernel_plane(plane) + channel, tap[0], tap[1]).at(tap[2]);
    A product = fabs(x * scales[0] * (weight * scales[1]));
    if (isfinite(product) && !in.template rule<0>(g, source).is_outlier(x)) sum += product;
  }
  for (int mask = 16; mask; mask /= 2) sum += __shfl_xor_sync(kAllLanes, sum, mask);
  return level(sum * (terms / kRun));
}

template <class T>
__global__ void __launch_bounds__(kBlock, 6)
    judge(Operands<T> in, const Wide<T>* sums, Scale, const __grid_constant__ Geometry g,
          Blocks blocks, int64 samples) {
  using A = Wide<T>;
  A all = 0, kept = 0;
  for (int64 number = warp_number(); number < blocks.runs; number += warp_count()) {
    Run run = blocks[number];
    // How many positions from the run's first lie among the outputs.
    auto reach = [&](int a) {
      return min(int(blocks.axis[a].step.value) - run.within[a],
                 int(g.outputs[a].span) - run.position[a]);
    };
    auto is_met = [&](int a, int position) { return g.outputs[a].stride.peel(position) == 0; };
    bool has_row =
        reach(0) > 0 && reach(1) > 0 && is_met(0, run.position[0]) && is_met(1, run.position[1]);
    int count = int(blocks.axis[2].size) - run.within[2], outputs = has_row ? reach(2) : 0;
    A values[kWords];
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      values[w] = 32 * w + lane() < count ? sums[run.offset + 32 * w + lane()] : 0;
    }
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      int x = 32 * w + lane();
      bool is_kept =
          x < outputs && (g.outputs[2].stride.value == 1 || is_met(2, run.position[2] + x));
      all = fmax(all, fabs(values[w])), kept = fmax(kept, is_kept ? fabs(values[w]) : 0);
    }
  }
  int64 sample = warp_count() - 1 - warp_number();
  unsigned terms = sample < samples ? sampled_terms(in, g, sample, g.result_planes) : 0;
  raise(in.findings->results, Values<unsigned, 3>{level(all), level(kept), terms});
}

// When the blocks are of no use, and how large their error may be.
struct Allowances {
  Real hidden, cancelled, noise;
  int64 parts;  // of `sum_parts`; 0 if that is not launched
  int64 most_nonfinite_runs;

  template <class A>
  bool rejects(const Findings& found) const {
    A peak = magnitude<A>(found.results[0]);
    return peak > hidden.as<A>() * magnitude<A>(found.results[1]) &&
           peak > cancelled.as<A>() * magnitude<A>(found.results[2]);
  }

  template <class T>
  bool sums_parts(const Geometry& g, const Findings& found) const {
    return parts && Direct<T>::applies(g, found) &&
           (rejects<Wide<T>>(found) || found.nonfinite_runs[0] > most_nonfinite_runs);
  }
};

// A run of outputs.
struct Outputs : Run {
  int count;
  Place origin;  // the position of the first in the signal

  Outputs(const Geometry& g, const Blocks& outputs, int number) : Run(outputs[number]) {
    count = min(int(outputs.axis[2].size) - position[2], kRun);
    for (int a = 0; a < 3; ++a) origin[a] = position[a] * int(g.outputs[a].stride.value);
  }
};

// The `parts` of each output lie side by side.
template <class T>
__global__ void __launch_bounds__(kBlock, 2)
    sum_parts(Operands<T> in, Wide<T>* parts, Scale, const __grid_constant__ Geometry g,
              Blocks outputs, Allowances allowed) {
  if (!allowed.sums_parts<T>(g, *in.findings) || warp_number() >= outputs.runs * allowed.parts)
    return;
  Part part = {int(warp_number() % allowed.parts), int(allowed.parts)};
  Outputs run(g, outputs, warp_number() / allowed.parts);
  Wide<T> values[kWords];
  constexpr int kTapWords = 32 / sizeof(Wide<T>);
  Direct<T, kTapWords>(in, g, run.plane, run.origin).sum(values, run.count, part);
#pragma unroll
  for (int w = 0; w < kWords; ++w) {
    int x = 32 * w + lane();
    if (x < run.count) parts[(run.offset + x) * part.count + part.index] = values[w];
  }
}

struct Layouts {
  struct {
    int64 plane[3], spatial[3];

    int64 offset(const Geometry& g, const Run& run) const {
      int number = run.plane;
      int64 offset = g.kernel.middle.peel(number) * plane[2];
      offset += g.signal.middle.peel(number) * plane[1];
      for (int a = 0; a < 3; ++a) offset += (run.position[a] + (a == 2 ? lane() : 0)) * spatial[a];
      return offset + number * plane[0];
    }
  } bias, residual, result;
};

template <class T, Blend blend, Kind kind>
__global__ void __launch_bounds__(kBlock, 4)
    finish(Operands<T> in, const Wide<T>* sums, const Wide<T>* parts, const T* bias,
           const T* residual, T* result, Scale scale, const __grid_constant__ Geometry g,
           Blocks blocks, Blocks outputs, Layouts layouts, Activation<kind> activation,
           Allowances allowed) {
  using A = Wide<T>;
  if (warp_number() >= outputs.runs) return;
  const Outputs run(g, outputs, warp_number());
  const int count = run.count, source = g.signal_plane(run.plane),
            filter = g.kernel_plane(run.plane);
  const Place origin = run.origin;

  A values[kWords];
  sums +=
      run.plane * blocks.plane_stride + blocks.offset(0, origin[0]) + blocks.offset(1, origin[1]);
#pragma unroll
  for (int w = 0; w < kWords; ++w) {
    int x = 32 * w + lane();
    values[w] =
        x < count ? sums[blocks.offset(2, origin[2] + x * int(g.outputs[2].stride.value))] : 0;
  }

  int signal_exponent = in.exponent(g, 0), exponent = signal_exponent + in.exponent(g, 1);
  A centers = 0;
  if (g.unit.as_float) {
    Sum<A> sum;
    for (int c = 0; c < g.channels(); ++c) {
      A center = in.template rule<0>(g, source + c).center * power_of_two<A>(-signal_exponent);
      sum.add(center * A(int64(in.kernel_sums[filter + c])));
    }
    centers = sum.total / g.unit.as<A>();
  }
  auto unscaled = [&](A value) {
    return value * power_of_two<A>(exponent / 2) * power_of_two<A>(exponent - exponent / 2);
  };
#pragma unroll
  for (A& value : values) value = unscaled(value + centers);

  // Where even the smallest term stands out from the noise, what does not is a sum of zeros.
  const Findings& found = *in.findings;
  A noise = unscaled(allowed.noise.as<A>() * (magnitude<A>(found.results[0]) + fabs(centers)));
  A least = found.least<A>(0) * found.least<A>(1);
  bool is_rejected = allowed.rejects<A>(found);
  if (is_rejected || least <= 2 * noise) noise = 0;

  bool mends_signal = !is_rejected && (found.nonfinite_runs[0] || in.excepted(g) != Excepted::none);
  bool mends_kernel = is_rejected || found.nonfinite_runs[1];
  if (allowed.sums_parts<T>(g, found)) {
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      int x = 32 * w + lane();
      Sum<A> sum;
      for (int p = 0; x < count && p < allowed.parts; ++p)
        sum.add(parts[(run.offset + x) * allowed.parts + p]);
      values[w] = sum.total;
    }
  } else if (mends_signal || mends_kernel) {
    const int64 patience = !Direct<T>::applies(g, found) ? 1ll << 62
                           : is_rejected                 ? -1
                                                         : Direct<T>::cost(g) / 2;
    Mending<T> mending = {in, g, origin, count, is_rejected, patience};
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      mending.sums[w].total = is_rejected ? 0 : values[w];
      mending.open |= (32 * w + lane() < count) << w;
    }
    for (int c = 0; c < g.channels(); ++c) {
      if (mends_signal) mending.template add_plane<0>(source + c, filter + c);
      if (mends_kernel) mending.template add_plane<1>(source + c, filter + c);
    }
#pragma unroll
    for (int w = 0; w < kWords; ++w) values[w] = mending.sums[w].total;
    if (mending.patience < 0 && __any_sync(kAllLanes, mending.open)) {
      Direct<T>(in, g, run.plane, origin).sum(values, count);
    }
  }

#pragma unroll
  for (A& value : values) value = fabs(value) < noise ? 0 : value;

  auto add = [&](const T* addend, const auto& layout) {
    if (!addend) return;
    addend += layout.offset(g, run);
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      if (32 * w + lane() < count) values[w] += widen(addend[32 * w * layout.spatial[2]]);
    }
  };
  add(bias, layouts.bias), add(residual, layouts.residual);
  result += layouts.result.offset(g, run);
#pragma unroll
  for (int w = 0; w < kWords; ++w) {
    if (32 * w + lane() >= count) break;
    auto value = Values<A, 1>::all(activation(values[w]));
    scale.store<blend>(result + 32 * w * layouts.result.spatial[2], value);
  }
}
