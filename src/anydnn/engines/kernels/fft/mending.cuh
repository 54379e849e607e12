// Adds the terms of the exceptions, which the transform did not see, to a warp's run of outputs.
//
// The warp visits the marked words under its windows in a fixed order. The lanes load a word side
// by side, and each then adds the terms of its own outputs.
#pragma once
#include "operands.cuh"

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
