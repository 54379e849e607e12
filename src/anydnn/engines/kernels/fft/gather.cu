// From the signal and the kernel to the blocks that are transformed, in three launches.
//
// `sample` estimates each plane's typical value from 32 cells, with a warp for each plane. `survey`
// finds the peaks and marks the exceptions. `gather` writes the blocks: padded, scaled, centered,
// and without the exceptions. In those two a warp takes a run, of the signal or else of the kernel.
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

template <class T, class Operands>
__global__ void sample(Operands in, Scale, const __grid_constant__ Geometry g, Real outlier) {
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
  A center = ranked(value, 16), spread = ranked(fabs(value - center), 29);
  if (lane() == 0) in.typical[plane] = {center, spread * outlier.as<A>()};
}

template <int Which, class Operands>
inline void survey_run(const Operands& in, const Geometry& g, int number) {
  using A = typename Operands::A;
  Run run = (Which ? g.kernel : g.signal).whole[number];
  auto row = in.template row<Which>(g, run.plane, run.position[0], run.position[1]);
  Typical<A> typical = Which ? Typical<A>{0, infinity<A>()} : in.typical[run.plane];
  A values[kWords], finite = 0, ordinary = 0;
  unsigned marks = 0, outliers = 0;
#pragma unroll
  for (int w = 0; w < kWords; ++w)
    values[w] = row.at(run.position[2] + 32 * w + lane(), typical.center);
#pragma unroll
  for (int w = 0; w < kWords; ++w) {
    if (!isfinite(values[w])) {
      marks |= 1 << w;
    } else {
      finite = fmax(finite, fabs(values[w]));
      if (typical.is_outlier(values[w])) {
        marks |= 1 << kWords + w, ++outliers;
      } else {
        ordinary = fmax(ordinary, fabs(values[w]));
      }
    }
  }
  raise(in.findings->finite_peak + Which, level(finite));
  raise(in.findings->ordinary_peak + Which, level(ordinary));
  if (__any_sync(kAllLanes, marks)) {
    for (int mask = 16; mask; mask /= 2) {
      marks |= __shfl_xor_sync(kAllLanes, marks, mask);
      outliers += __shfl_xor_sync(kAllLanes, outliers, mask);
    }
    if (lane() == 0 && marks % (1 << kWords)) in.findings->has_nonfinite[Which] = 1;
    if (lane() == 0 && outliers && __ldcg(&in.findings->outliers) <= g.most_outliers) {
      atomicAdd(&in.findings->outliers, outliers);
    }
  }
  if (lane() == 0) in.marks[Which][number] = marks;
}

template <class T, class Operands>
__global__ void survey(Operands in, Scale, const __grid_constant__ Geometry g) {
  int64 number = warp_number(), rest = number - g.signal.whole.runs;
  if (rest < 0) {
    survey_run<0>(in, g, number);
  } else if (rest < g.kernel.whole.runs) {
    survey_run<1>(in, g, rest);
  }
}

template <int Which, class Operands, class A>
inline void gather_run(const Operands& in, const Geometry& g, const Blocks& blocks, int number,
                       A* out) {
  Run run = blocks[number];
  auto row = in.template row<Which>(g, run.plane, run.position[0], run.position[1]);
  // The signal's blocks overlap, and the kernel's end in zeros.
  auto filled = [&](int a) { return int(Which ? blocks.axis[a].step.value : blocks.axis[a].size); };
  row.has_cells &= run.within[0] < filled(0) && run.within[1] < filled(1);
  auto rule = in.template rule<Which>(g, run.plane);
  A scale = power_of_two<A>(-in.exponent(g, Which)), shift = in.shift(g, rule), values[kWords];
#pragma unroll
  for (int w = 0; w < kWords; ++w) {
    int x = 32 * w + lane();
    values[w] =
        run.within[2] + x < filled(2) ? row.at(run.position[2] + x, infinity<A>()) : infinity<A>();
  }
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

template <class T, class Operands>
__global__ void gather(Operands in, Wide<T>* signals, Wide<T>* kernels, Scale,
                       const __grid_constant__ Geometry g, Blocks signal, Blocks kernel) {
  int64 number = warp_number(), rest = number - signal.runs;
  if (rest < 0) {
    gather_run<0>(in, g, signal, number, signals);
  } else if (rest < kernel.runs) {
    gather_run<1>(in, g, kernel, rest, kernels);
  }
}
