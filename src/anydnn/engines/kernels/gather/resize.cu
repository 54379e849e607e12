// Resizes images by their nearest cells or linearly, and the gradient of that.
//
// A thread has one cell of what is written, and sums the cells that bear on it: no atomics. It does
// so for `Planes` packs of channels, which share the work of finding those cells. Where a
// gradient's sums are long, a team as in teams.cuh shares each, with its lanes laid over the axes.
// Where they are short, a thread has a `Run` of cells in a row, and stores them in packs of `W`.
// Where most are empty, `scatter` has a thread for each cell of what is read.
#include "images.cuh"
#include "teams.cuh"

// A Divisor that takes numbers below 2^63 with a multiplication too.
struct LongDivisor {
  Divisor narrow;
  uint64 multiplier, shift;

  int quotient(int n) const { return narrow.quotient(n); }
  int64 quotient(int64 n) const { return (__umul64hi(n, multiplier) + n) >> int(shift); }
};

// Output o lies at (o * step + start) / unit in the input. Such numerators have the type `Long`.
template <class Index, class Long>
struct Stretch {
  int64 inputs, outputs, start;
  LongDivisor by_step, by_unit;  // a step of 0 is given as 1, with `is_still`
  int64 is_still;
  Real per_unit;
  int64 lanes, inner_lanes;  // a team's on this axis, and on all later ones: powers of two

  Long step() const { return by_step.narrow.value; }
  Long unit() const { return by_unit.narrow.value; }

  Long numerator(Index o) const {
    Long at = (is_still ? 0 : o * step()) + Long(start);
    return min(max(at, Long(0)), Long(inputs - 1) * unit());
  }

  Index nearest(Index o) const { return by_unit.quotient(o * step()); }

  // The input at or before an output, and the next one's weight: 0 just if it lies on the first.
  template <class A>
  Index below(Index o, A& weight) const {
    Long at = numerator(o), low = by_unit.quotient(at);
    weight = A(at - low * unit()) * per_unit.as<A>();
    return low;
  }

  // The first output that lies at or past input i.
  Index first(Index i) const {
    if (is_still) return i > 0 ? outputs : 0;
    Long reach = i * unit() - Long(start) + step() - 1;
    return min(by_step.quotient(max(reach, Long(0))), Long(outputs));
  }
};

template <int Rank, class Index, class Long>
struct Stretches {
  Stretch<Index, Long> axis[Rank];
};

// The sum that a cell takes over the axes from `Axis` on. read(offset) gives the values of a term.
template <bool Linear, int Axis, int Rank, class Index, class Long, class Read>
inline auto interpolate(const Stretches<Rank, Index, Long>& stretches,
                        const Values<Index, Rank>& at, const Strides<Rank>& strides, Index offset,
                        Read read) {
  if constexpr (Axis == Rank) {
    return read(offset);
  } else {
    const auto& s = stretches.axis[Axis];
    auto inner = [&](Index place) {
      Index moved = offset + place * Index(strides.spatial[Axis]);
      return interpolate<Linear, Axis + 1>(stretches, at, strides, moved, read);
    };
    if constexpr (Linear) {
      using A = decltype(+inner(0)[0]);
      A weight;
      Index low = s.below(at[Axis], weight);
      auto a = inner(low), b = inner(low + (weight > 0));
      // A weight of 0 must not meet an infinity.
      for (int i = 0; i < sizeof(a) / sizeof(A); ++i)
        a[i] = weight > 0 ? (1 - weight) * a[i] + weight * b[i] : a[i];
      return a;
    } else {
      return inner(s.nearest(at[Axis]));
    }
  }
}

// Likewise a lane's share of the gradient, for each cell of a run in turn. The terms may be many,
// and are added up in the type `Total`.
template <class Total, bool Linear, bool Shared, int Run, int Axis, int Rank, class Index,
          class Long, class Read>
inline auto collect(const Stretches<Rank, Index, Long>& stretches, const Values<Index, Rank>& at,
                    int lane, const Strides<Rank>& strides, Index offset, Read read) {
  if constexpr (Axis == Rank) {
    return read(offset);
  } else {
    const auto& s = stretches.axis[Axis];
    auto inner = [&](Index place) {
      Index moved = offset + place * Index(strides.spatial[Axis]);
      return collect<Total, Linear, Shared, Run, Axis + 1>(stretches, at, lane, strides, moved,
                                                           read);
    };
    using A = decltype(+inner(0)[0]);
    constexpr int kCount = sizeof(inner(0)) / sizeof(A), kCells = Axis == Rank - 1 ? Run : 1;
    Values<Total, kCells * kCount> sum = {};
    Long unit = s.unit();
    Index here = at[Axis], end = s.first(here + kCells);
    int lanes = Shared ? s.lanes : 1, mine = lane >> (__ffs(s.inner_lanes) - 1) & (lanes - 1);
    for (Index o = s.first(here - Linear) + mine; o < end; o += lanes) {
      Long gap = s.numerator(o) - here * unit;
      if (Linear && gap <= -unit) continue;
      auto term = inner(o);
#pragma unroll
      for (int cell = 0; cell < kCells; ++cell, gap -= unit) {
        Long near = unit - max(gap, -gap);
        // A weight of 0 must not meet an infinity.
        if (kCells > 1 && (near <= 0 || (!Linear && gap < 0))) continue;
        A weight = Linear ? A(near) * s.per_unit.template as<A>() : 1;
        for (int i = 0; i < kCount; ++i) sum[cell * kCount + i] += weight * term[i];
      }
    }
    Values<A, kCells * kCount> rounded;
    for (int i = 0; i < kCells * kCount; ++i) rounded[i] = sum[i];
    return rounded;
  }
}

// The planes of a thread. Those past the last channel read it again, and write nothing.
template <int Planes, int V, class Index>
struct Stack {
  Index last;

  template <class T>
  Values<Wide<T>, Planes * V> read(const T* source, Index offset, Index stride) const {
    Values<Wide<T>, Planes * V> terms;
    for (int p = 0; p < Planes; ++p) {
      auto pack = load<V>(source + (offset + min(Index(p), last) * stride));
      for (int v = 0; v < V; ++v) terms[p * V + v] = pack[v];
    }
    return terms;
  }

  // Stores `W` neighbouring cells, whose sums come one cell after another. V or W is 1.
  template <Blend blend, int W, class T>
  void write(T* target, Index stride, const Scale& scale, const Wide<T>* sums) const {
#pragma unroll
    for (int p = 0; p < Planes; ++p) {
      Values<Wide<T>, V * W> pack;
      for (int i = 0; i < V * W; ++i) pack[i] = sums[W > 1 ? i * Planes + p : p * V + i];
      if (p <= last) scale.store<blend>(target + p * stride, pack);
    }
  }
};

template <class T, bool Linear, Blend blend, int Planes, class Cells, class Long>
__global__ void forward(const T* __restrict__ x, T* __restrict__ y, Scale scale, Cells cells,
                        int64 channels,
                        Stretches<Cells::rank, typename Cells::index, Long> stretches,
                        Strides<Cells::rank> x_strides, Strides<Cells::rank> y_strides) {
  using Index = typename Cells::index;
  cells.mine([&](auto cell) {
    cell.c *= Planes;
    Stack<Planes, Cells::width, Index> stack = {Index(channels) - 1 - cell.c};
    auto read = [&](Index offset) { return stack.read(x, offset, x_strides.c); };
    auto sums = interpolate<Linear, 0>(stretches, cell.at, x_strides, cell.plane(x_strides), read);
    stack.template write<blend, 1>(y + cell.offset(y_strides), y_strides.c, scale, sums.at);
  });
}

template <class T, bool Linear, Blend blend, int Planes, class Cells, class Long, class Total,
          bool Shared, bool Across, int Run, int W>
__global__ void backward(const T* __restrict__ dy, T* __restrict__ dx, Scale scale, Cells cells,
                         int64 channels,
                         Stretches<Cells::rank, typename Cells::index, Long> stretches,
                         Strides<Cells::rank> dy_strides, Strides<Cells::rank> dx_strides) {
  using Index = typename Cells::index;
  constexpr int kRow = Cells::rank - 1, kCount = Planes * Cells::width;
  Index number = Team<Across>::template item<Index>();
  bool live = number < Index(cells.count);
  if (!Shared && !live) return;
  auto cell = cells[live ? number : 0];
  cell.c *= Planes, cell.at[kRow] *= Run;
  Stack<Planes, Cells::width, Index> stack = {Index(channels) - 1 - cell.c};
  auto read = [&](Index offset) { return stack.read(dy, offset, dy_strides.c); };
  auto sums = collect<Total, Linear, Shared, Run, 0>(stretches, cell.at, Team<Across>::lane(),
                                                     dy_strides, cell.plane(dy_strides), read);
  if constexpr (Shared) {
    sums = Team<Across>::reduce(sums, [](auto one, const auto& other) {
      for (int i = 0; i < Run * kCount; ++i) one[i] += other[i];
      return one;
    });
    if (!live || Team<Across>::lane()) return;
  }
  Index offset = cell.offset(dx_strides), left = Index(stretches.axis[kRow].inputs) - cell.at[kRow];
#pragma unroll
  for (int i = 0; i < Run; i += W) {
    T* target = dx + (offset + i * Index(dx_strides.spatial[kRow]));
    if (!i || i < left)
      stack.template write<blend, W>(target, dx_strides.c, scale, sums.at + i * kCount);
  }
}

// Calls put(offset, weight) for each input that an output takes from, over the axes from `Axis` on.
template <bool Linear, int Axis, int Rank, class Index, class Long, class A, class Put>
inline void for_each_input(const Stretches<Rank, Index, Long>& stretches,
                           const Values<Index, Rank>& at, const Strides<Rank>& strides,
                           Index offset, A weight, Put put) {
  if constexpr (Axis == Rank) {
    put(offset, weight);
  } else {
    const auto& s = stretches.axis[Axis];
    A next = 0;
    Index low = Linear ? s.below(at[Axis], next) : s.nearest(at[Axis]);
    for (int i = 0; i <= (next > 0); ++i) {
      Index moved = offset + (low + i) * Index(strides.spatial[Axis]);
      for_each_input<Linear, Axis + 1>(stretches, at, strides, moved,
                                       weight * (i ? next : 1 - next), put);
    }
  }
}

// dx starts as zeros, and no two outputs have an input in common.
template <class T, bool Linear, Blend blend, int Planes, class Cells, class Long>
__global__ void scatter(const T* __restrict__ dy, T* __restrict__ dx, Scale scale, Cells cells,
                        int64 channels,
                        Stretches<Cells::rank, typename Cells::index, Long> stretches,
                        Strides<Cells::rank> dy_strides, Strides<Cells::rank> dx_strides) {
  using Index = typename Cells::index;
  cells.mine([&](auto cell) {
    cell.c *= Planes;
    Stack<Planes, Cells::width, Index> stack = {Index(channels) - 1 - cell.c};
    auto slopes = stack.read(dy, cell.offset(dy_strides), dy_strides.c);
    auto put = [&](Index offset, Wide<T> weight) {
      auto terms = slopes;
      for (auto& term : terms.at) term *= weight;
      stack.template write<blend, 1>(dx + offset, dx_strides.c, scale, terms.at);
    };
    for_each_input<Linear, 0>(stretches, cell.at, dx_strides, cell.plane(dx_strides), Wide<T>(1),
                              put);
  });
}
