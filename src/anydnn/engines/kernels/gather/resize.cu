// Resizes images by their nearest cells or linearly, and the gradient of that.
//
// A thread has one cell of what is written, and sums the cells that bear on it: no atomics. It does
// so for `Planes` packs of channels, which share the work of finding those cells. Where a
// gradient's sums are long, a team as in teams.cuh shares each, with its lanes laid over the axes.
#include "images.cuh"
#include "teams.cuh"

// Output o lies at (o * step + start) / unit in the input.
template <class Index>
struct Stretch {
  int64 inputs, outputs, start;
  Divisor step, unit;  // a step of 0 is given as 1, with `is_still`
  int64 is_still;
  Real per_unit;
  int64 lanes, inner_lanes;  // a team's on this axis, and on all later ones: powers of two

  Index numerator(Index o) const {
    Index at = (is_still ? 0 : o * Index(step.value)) + Index(start);
    return min(max(at, Index(0)), Index(inputs - 1) * Index(unit.value));
  }

  Index nearest(Index o) const { return unit.quotient(o * Index(step.value)); }

  // The first output that lies at or past input i.
  Index first(Index i) const {
    if (is_still) return i > 0 ? outputs : 0;
    Index reach = i * Index(unit.value) - Index(start) + Index(step.value) - 1;
    return min(step.quotient(max(reach, Index(0))), Index(outputs));
  }
};

template <int Rank, class Index>
struct Stretches {
  Stretch<Index> axis[Rank];
};

// The sum that a cell takes over the axes from `Axis` on. read(offset) gives the values of a term.
// A gradient's terms may be many, and are added up in the type `Total`.
template <class Total, bool Linear, bool Backward, bool Shared, int Axis, int Rank, class Index,
          class Read>
inline auto mix(const Stretches<Rank, Index>& stretches, const Values<Index, Rank>& at, int lane,
                const Strides<Rank>& strides, Index offset, Read read) {
  using Terms = decltype(read(offset));
  using A = Wide<decltype(+Terms().at[0])>;
  constexpr int kCount = sizeof(Terms) / sizeof(A);
  if constexpr (Axis == Rank) {
    return read(offset);
  } else {
    const Stretch<Index>& s = stretches.axis[Axis];
    Index unit = s.unit.value, here = at[Axis];
    auto inner = [&](Index place) {
      Index moved = offset + place * Index(strides.spatial[Axis]);
      return mix<Total, Linear, Backward, Shared, Axis + 1>(stretches, at, lane, strides, moved,
                                                            read);
    };
    if constexpr (Backward) {
      Values<Total, kCount> sum = {};
      Index end = s.first(here + 1);
      int lanes = Shared ? s.lanes : 1, mine = lane >> (__ffs(s.inner_lanes) - 1) & (lanes - 1);
      for (Index o = s.first(here - Linear) + mine; o < end; o += lanes) {
        Index gap = s.numerator(o) - here * unit, near = unit - max(gap, -gap);
        if (Linear && near <= 0) continue;
        A weight = Linear ? A(near) * s.per_unit.template as<A>() : 1;
        Terms term = inner(o);
        for (int i = 0; i < kCount; ++i) sum[i] += weight * term[i];
      }
      Terms rounded;
      for (int i = 0; i < kCount; ++i) rounded[i] = sum[i];
      return rounded;
    } else if constexpr (Linear) {
      Index low = s.numerator(here), rest = s.unit.peel(low);
      A weight = A(rest) * s.per_unit.template as<A>();
      Terms a = inner(low), b = inner(low + (rest > 0));
      // A weight of 0 must not meet an infinity.
      for (int i = 0; i < kCount; ++i) a[i] = rest ? (1 - weight) * a[i] + weight * b[i] : a[i];
      return a;
    } else {
      return inner(s.nearest(here));
    }
  }
}

template <class T, class Total, bool Linear, bool Backward, bool Shared, bool Across, Blend blend,
          int Planes, class Cells>
__global__ void resize(const T* __restrict__ source, T* __restrict__ result, Scale scale,
                       Cells cells, int64 channels,
                       Stretches<Cells::rank, typename Cells::index> stretches,
                       Strides<Cells::rank> source_strides, Strides<Cells::rank> result_strides) {
  using Index = typename Cells::index;
  constexpr int V = Cells::width;
  Index number = Team<Across>::template item<Index>();
  bool live = number < Index(cells.count);
  if (!Shared && !live) return;
  auto cell = cells[live ? number : 0];
  cell.c *= Planes;
  Index last = Index(channels) - 1 - cell.c;
  auto read = [&](Index offset) {
    Values<Wide<T>, Planes * V> terms;
    for (int p = 0; p < Planes; ++p) {
      auto pack = load<V>(source + (offset + min(Index(p), last) * Index(source_strides.c)));
      for (int v = 0; v < V; ++v) terms[p * V + v] = pack[v];
    }
    return terms;
  };
  auto sums = mix<Total, Linear, Backward, Shared, 0>(
      stretches, cell.at, Team<Across>::lane(), source_strides, cell.plane(source_strides), read);
  if constexpr (Shared) {
    sums = Team<Across>::reduce(sums, [](auto one, const auto& other) {
      for (int i = 0; i < Planes * V; ++i) one[i] += other[i];
      return one;
    });
    if (!live || Team<Across>::lane()) return;
  }
  T* target = result + cell.offset(result_strides);
#pragma unroll
  for (int p = 0; p < Planes; ++p) {
    Values<Wide<T>, V> pack;
    for (int v = 0; v < V; ++v) pack[v] = sums[p * V + v];
    if (p <= last) scale.store<blend>(target + p * Index(result_strides.c), pack);
  }
}
