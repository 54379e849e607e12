// From the blocks that were transformed back to the result, in two launches.
//
// `judge` finds the peaks that tell whether the blocks are accurate enough. A warp takes several
// runs of them, and the last warps each estimate one output's sum of absolute terms. In `finish` a
// warp takes a run of outputs. It adds the terms of the exceptions in their windows, in a fixed
// order. If those are too many, or the blocks were rejected, it sums all terms instead. Then it
// applies the epilogue.
#include "activations.cuh"
#include "direct.cuh"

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

constexpr int kFewBits = 4;

inline unsigned bits_from(int first) { return __funnelshift_lc(0, kAllLanes, max(first, 0)); }

// The outputs of one warp, as they get the terms that the transform has not given them.
template <class T, class A = Wide<T>>
struct Mending {
  const Operands<T>& in;
  const Geometry& g;
  Place origin;  // the position of the first output
  int count;
  bool takes_all;
  int64 patience;  // below 0 it has given up, since a direct sum is quicker
  Sum<A> sums[kWords];
  unsigned open;  // a bit for each of this lane's outputs that is no NaN, which would stay one

  int position(int w) const {
    return origin[2] + (32 * w + lane()) * int(g.outputs[2].stride.value);
  }

  // The sum of the lanes' `value`s that `bits` names, times the cells of `row` from `first` on.
  // `chosen` has the bits of all lanes. `skips` leaves out the cells that are not finite.
  static A terms(A value, unsigned chosen, unsigned bits, const Row<T>& row, int first,
                 bool skips) {
    const auto& axis = row.operand.axis[2];
    int64 stride = row.operand.strides[2];
    int lead = first - int(axis.before);
    unsigned inside = bits_from(-lead) & ~bits_from(int(axis.cells) - lead);
    bool is_plain =
        axis.spread.value == 1 && (row.operand.mode == Mode::zeros || !(bits & ~inside));
    A sum = 0;
    if (__popc(chosen) > kFewBits && __all_sync(kAllLanes, is_plain)) {
      const T* cell = row.start + lead * stride;
      bits &= inside;
#pragma unroll 8
      for (int bit = 0; bit < 32; ++bit, cell += stride) {
        A factor = __shfl_sync(kAllLanes, value, bit), partner = bits >> bit & 1 ? widen(*cell) : 0;
        if (bits >> bit & 1 && (!skips || isfinite(partner))) sum += factor * partner;
      }
      return sum;
    }
    for (; chosen; chosen &= chosen - 1) {
      int bit = __ffs(chosen) - 1, met = row.operand.cell(2, first + bit);
      A factor = __shfl_sync(kAllLanes, value, bit);
      if (!(bits >> bit & 1) || met < 0) continue;
      A partner = widen(row.start[met * stride]);
      if (!skips || isfinite(partner)) sum += factor * partner;
    }
    return sum;
  }

  // Adds the terms of an operand's exceptions in some `words` of the run that starts `at`.
  template <int Which>
  void add_run(int source, int filter, const Typical<A>& rule, Place at, unsigned words) {
    Place other;
    for (int a = 0; a < 2; ++a) other[a] = Which ? at[a] + origin[a] : at[a] - origin[a];
    Place cell = Which ? other : at, tap = Which ? at : other;
    auto signal = in.template row<0>(g, source, cell[0], cell[1]);
    auto kernel = in.template row<1>(g, filter, tap[0], tap[1]);
    if (!signal.has_cells || !kernel.has_cells) return;
    int extent = g.kernel.length(2);
    const Divisor& stride = g.outputs[2].stride;
    for (; words; words &= words - 1) {
      int start = at[2] + 32 * (__ffs(words) - 1), mine = start + lane();
      A value = Which ? kernel.at(mine) : signal.at(mine, rule.center);
      bool is_chosen =
          !isfinite(value) || (Which ? takes_all && kernel.holds(mine) : rule.is_outlier(value));
      unsigned chosen = __ballot_sync(kAllLanes, is_chosen);
      if (!chosen) continue;
      patience -= 1 + __popc(chosen) / 4;
      if (!Which) value -= in.shift(g, rule);
      // Only some of the outputs have a word of the signal in their windows.
      int w = Which ? 0 : stride.quotient(max(start - extent - origin[2], 0)) / 32;
      int last =
          Which ? count - 1 : min(stride.quotient(max(start + 31 - origin[2], 0)), count - 1);
#pragma unroll 1
      for (; 32 * w <= last; ++w) {
        int first = Which ? start + position(w) : start - position(w);
        unsigned bits = open >> w & 1 ? chosen : 0;
        if (!Which) bits &= bits_from(-first) & ~bits_from(extent - first);
        if (!__any_sync(kAllLanes, bits)) continue;
        // A weight that is not finite brings all its terms itself.
        A sum = terms(value, chosen, bits, Which ? signal : kernel, first, !Which);
        if (bits) sums[w].add(sum);
        if (isnan(sums[w].total)) open &= ~(1 << w);
      }
    }
  }

  // Visits the marked words of an operand's runs under the warp's windows, 32 runs at a time.
  template <int Which>
  void add_plane(int source, int filter) {
    const Blocks& whole = (Which ? g.kernel : g.signal).whole;
    int z = Which ? 0 : origin[0], y = Which ? 0 : origin[1], x = Which ? 0 : origin[2] / kRun;
    int reach = Which ? 0 : origin[2] + (count - 1) * int(g.outputs[2].stride.value);
    int across = (reach + g.kernel.length(2) - 1) / kRun - x + 1;
    const Divisor& rows = g.kernel.whole.axis[1].runs;
    int total = g.kernel.length(0) * int(rows.value) * across;
    int first_row =
        ((Which ? filter : source) * int(whole.axis[0].size) + z) * whole.axis[1].size + y;
    auto rule = in.template rule<0>(g, source);
    Excepted kind = Which ? Excepted::none : in.excepted(g);
    for (int start = 0; start < total && patience >= 0; start += 32) {
      int number = start + lane(), dz = number / across, dx = number % across, dy = rows.peel(dz);
      int run =
          (first_row + dz * int(whole.axis[1].size) + dy) * int(whole.axis[2].runs.value) + x + dx;
      unsigned marks = 0;
      if (number < total) {
        Marks found = in.marks[Which][run];
        bool is_filled = kind == Excepted::fill && found.top == in.findings->top >> 16;
        marks = found.nonfinite | (kind == Excepted::outliers ? found.outliers : 0);
        if (takes_all || is_filled) marks = (1 << kWords) - 1;
      }
      for (unsigned lanes = __ballot_sync(kAllLanes, marks); lanes; lanes &= lanes - 1) {
        auto theirs = [&](int value) { return __shfl_sync(kAllLanes, value, __ffs(lanes) - 1); };
        Place at = {z + theirs(dz), y + theirs(dy), (x + theirs(dx)) * kRun};
        add_run<Which>(source, filter, rule, at, theirs(marks));
        if (patience < 0 || !__any_sync(kAllLanes, open)) return;
      }
    }
  }
};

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

struct Allowances {
  Real hidden, cancelled;
};

template <class T, Blend blend, Kind kind>
__global__ void __launch_bounds__(kBlock, 4)
    finish(Operands<T> in, const Wide<T>* sums, const T* bias, const T* residual, T* result,
           Scale scale, const __grid_constant__ Geometry g, Blocks blocks, Blocks outputs,
           Layouts layouts, Activation<kind> activation, Allowances allowed) {
  using A = Wide<T>;
  if (warp_number() >= outputs.runs) return;
  Run run = outputs[warp_number()];
  int count = min(int(outputs.axis[2].size) - run.position[2], kRun);
  int source = g.signal_plane(run.plane), filter = g.kernel_plane(run.plane);
  Place origin;
  for (int a = 0; a < 3; ++a) origin[a] = run.position[a] * int(g.outputs[a].stride.value);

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
#pragma unroll
  for (A& value : values) {
    value = (value + centers) * power_of_two<A>(exponent / 2) *
            power_of_two<A>(exponent - exponent / 2);
  }

  const Findings& found = *in.findings;
  A peak = magnitude<A>(found.results[0]);
  bool is_rejected = peak > allowed.hidden.as<A>() * magnitude<A>(found.results[1]) &&
                     peak > allowed.cancelled.as<A>() * magnitude<A>(found.results[2]);
  bool mends_signal = !is_rejected && (found.has_nonfinite[0] || in.excepted(g) != Excepted::none);
  bool mends_kernel = is_rejected || found.has_nonfinite[1];
  if (mends_signal || mends_kernel) {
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
      Direct<T>::sum(values, in, g, source, filter, origin);
    }
  }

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
