// From the signal and the kernel to the blocks that are transformed, in three launches.
//
// `sample` estimates each plane's typical value from 32 cells, with a warp for each plane. `survey`
// finds the peaks and marks the exceptions. `gather` writes the blocks: padded, scaled, centered,
// and without the exceptions. In `gather` a warp takes one run, and in `survey` several in turn.
#include "operands.cuh"

// The value of the lane that has this rank in ascending order.
template <class A>
inline A ranked(A value, int rank) {
  int mine = 0;
  for (int other = 0; other < 32; ++other) {
    A theirs = __shfl_sync(kAllLanes, value, other);
    mine += theirs < value || (theirs == value && other < lane());
  }
  return __shfl_sync(kAllLanes, value, __ffs(__ballot_sync(kAllLanes, mine == rank)) - 1);
}

template <class T>
__global__ void sample(Operands<T> in, Scale, const __grid_constant__ Geometry g, Real outlier) {
  using A = Wide<T>;
  int64 plane = warp_number();
  if (plane == 0 && lane() == 0) *in.findings = {};
  if (plane < g.kernel_planes && lane() == 0) in.kernel_sums[plane] = 0;
  if (plane >= g.signal_planes) return;
  Place at;
  for (int a = 0; a < 3; ++a) {
    const auto& axis = g.signal.axis[a];
    // Only cells are drawn, where it can be helped: padding may be most of a plane.
    int64 position = axis.before + scattered(3 * lane() + a, axis.cells) * axis.spread.value;
    at[a] = min(max(position, int64(0)), int64(g.signal.length(a) - 1));
  }
  A value = in.template row<0>(g, plane, at[0], at[1]).at(at[2]);
  if (!isfinite(value)) value = 0;
  A center = ranked(value, 16), distance = fabs(value - center), factor = outlier.as<A>();
  // Outliers may be many of the samples. The other cells then end where a wide gap begins.
  A next = infinity<A>();
  for (int other = 0; other < 32; ++other) {
    A theirs = __shfl_sync(kAllLanes, distance, other);
    if (theirs > distance) next = fmin(next, theirs);
  }
  bool is_last =
      distance >= ranked(distance, 8) && distance > 0 && next > distance * factor * factor;
  A spread = fmin(ranked(distance, 29), ranked(is_last ? distance : infinity<A>(), 0));
  if (lane() == 0) in.typical[plane] = {center, spread * factor};
}

// The two largest distinct levels.
struct Ranking {
  unsigned top, second;

  Ranking with(Ranking other) const {
    unsigned lower = top == other.top ? 0 : min(top, other.top);
    return {max(top, other.top), max(max(second, other.second), lower)};
  }
};

// Returns this thread's share of the operand's three `peaks`.
template <int Which, class T>
inline Values<unsigned, 3> survey_runs(const Operands<T>& in, const Geometry& g, Ranking& ranking) {
  using A = Wide<T>;
  const Blocks& whole = (Which ? g.kernel : g.signal).whole;
  unsigned ordinary = 0, positive = 0, negative = 0, nonfinite = 0, outliers = 0, has_near = 0;
  // The kernel's runs are dealt from the last warp on, which has had fewer of the signal's.
  int64 number = Which ? warp_count() - 1 - warp_number() : warp_number();
  for (; number < whole.runs; number += warp_count()) {
    Run run = whole[number];
    auto row = in.template row<Which>(g, run.plane, run.position[0], run.position[1]);
    Typical<A> typical = Which ? Typical<A>{0, infinity<A>()} : in.typical[run.plane];
    auto values = row.run(run.position[2], kRun, typical.center);
    unsigned marks = 0, top = 0;
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      bool is_finite = isfinite(values[w]), is_outlier = is_finite && typical.is_outlier(values[w]);
      unsigned size = is_finite ? level(values[w]) : 0;
      if (!Which) ranking = ranking.with({size, 0}), top = max(top, size);
      ordinary = max(ordinary, is_outlier ? 0 : size);
      positive = max(positive, values[w] > 0 ? -size : 0);
      negative = max(negative, values[w] < 0 ? -size : 0);
      marks |= !is_finite << w | is_outlier << kWords + w;
    }
    if (__any_sync(kAllLanes, marks)) {
      A far = typical.limit * g.gap.as<A>();
#pragma unroll
      for (int w = 0; w < kWords; ++w) {
        bool is_far = far > 0 && fabs(values[w] - typical.center) > far;
        has_near |= marks >> kWords + w & !is_far;
      }
      outliers += __popc(marks >> kWords);
      for (int mask = 16; mask; mask /= 2) marks |= __shfl_xor_sync(kAllLanes, marks, mask);
      nonfinite += uint8(marks) != 0;
    }
    for (int mask = Which ? 0 : 16; mask; mask /= 2)
      top = max(top, __shfl_xor_sync(kAllLanes, top, mask));
    if (lane() == 0)
      in.marks[Which][number] = {uint8(marks), uint8(marks >> kWords), uint16(top >> 16)};
  }
  if (has_near) in.findings->has_near_outliers = 1;
  if (lane() == 0 && nonfinite) atomicAdd(in.findings->nonfinite_runs + Which, nonfinite);
  for (int mask = 16; mask; mask /= 2) outliers += __shfl_xor_sync(kAllLanes, outliers, mask);
  if (lane() == 0 && outliers) atomicAdd(&in.findings->outliers, uint64(outliers));
  return {ordinary, positive, negative};
}

template <class T>
__global__ void __launch_bounds__(kBlock, 6)
    survey(Operands<T> in, Scale, const __grid_constant__ Geometry g) {
  Ranking ranking = {};
  auto signal = survey_runs<0>(in, g, ranking), kernel = survey_runs<1>(in, g, ranking);
  Values<unsigned, 6> peaks = {signal[0], kernel[0], signal[1], kernel[1], signal[2], kernel[2]};
  raise(in.findings->peaks, peaks);
  ranking = Team<false>::reduce(ranking, [](Ranking a, Ranking b) { return a.with(b); });
  if (threadIdx.x == 0) {
    Ranking before = {atomicMax(&in.findings->top, ranking.top), 0};
    atomicMax(&in.findings->second, ranking.with(before).second);
  }
}

template <int Which, class T, class A>
inline void gather_run(const Operands<T>& in, const Geometry& g, const Blocks& blocks, int number,
                       A* out) {
  Run run = blocks[number];
  auto row = in.template row<Which>(g, run.plane, run.position[0], run.position[1]);
  // The signal's blocks overlap, and the kernel's end in zeros.
  auto filled = [&](int a) { return int(Which ? blocks.axis[a].step.value : blocks.axis[a].size); };
  row.has_cells &= run.within[0] < filled(0) && run.within[1] < filled(1);
  auto rule = in.template rule<Which>(g, run.plane);
  A scale = power_of_two<A>(-in.exponent(g, Which)), shift = in.shift(g, rule);
  auto values = row.run(run.position[2], filled(2) - run.within[2], infinity<A>());
  int64 sum = 0;
#pragma unroll
  for (int w = 0; w < kWords; ++w) {
    int x = 32 * w + lane();
    bool is_seen = isfinite(values[w]) && !rule.is_outlier(values[w]);
    A value = is_seen ? values[w] * scale - shift * scale : 0;
    if (run.within[2] + x < int(blocks.axis[2].size)) out[run.offset + x] = value;
    if (Which && g.unit.as_float) sum += __float2ll_rn(value * g.unit.as_float);
  }
  if (Which && __any_sync(kAllLanes, sum != 0)) {
    for (int mask = 16; mask; mask /= 2) sum += __shfl_xor_sync(kAllLanes, sum, mask);
    if (lane() == 0) atomicAdd(in.kernel_sums + run.plane, uint64(sum));
  }
}

template <class T>
__global__ void gather(Operands<T> in, Wide<T>* signals, Wide<T>* kernels, Scale,
                       const __grid_constant__ Geometry g, Blocks signal, Blocks kernel) {
  int64 number = warp_number(), rest = number - signal.runs;
  if (rest < 0) {
    gather_run<0>(in, g, signal, number, signals);
  } else if (rest < kernel.runs) {
    gather_run<1>(in, g, kernel, rest, kernels);
  }
}
