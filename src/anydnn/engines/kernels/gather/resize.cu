// Resizes images by their nearest cells or linearly, and the gradient of that.
//
// A thread has one cell of what is written, and sums the cells that bear on it: no atomics. It does
// so for `Planes` packs of channels, which share the work of finding those cells. Where a
// gradient's sums are long, a team as in teams.cuh shares each, with its lanes laid over the axes.
// Where they are short, their loops unroll, and a thread may have a `Run` of cells of one row.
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

  // The linear weight of input i in output o, in units. It is not positive where it has none.
  Long nearness(Index o, Index i) const {
    Long gap = numerator(o) - i * unit();
    return unit() - max(gap, -gap);
  }

  Index nearest(Index o) const { return by_unit.quotient(o * step()); }

  // The input at or before an output, and the next one's weight: 0 just if it lies on the first.
  template <class A>
  Index below(Index o, A& weight) const {
    Long at = numerator(o), low = by_unit.quotient(at);
    weight = A(at - low * unit()) * per_unit.as<A>();
    return low;
  }

  // The first output that lies at or past input i, or `strictly` past it.
  Index first(Index i, bool strictly = false) const {
    if (is_still) return i > 0 ? outputs : 0;
    Long reach = i * unit() - Long(start) + step() - !strictly;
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

// Likewise a lane's share of the gradient. The terms may be many, and are added up as `Total`.
template <class Total, bool Linear, bool Shared, int Axis, int Rank, class Index, class Long,
          class Read>
inline auto collect(const Stretches<Rank, Index, Long>& stretches, const Values<Index, Rank>& at,
                    int lane, const Strides<Rank>& strides, Index offset, Read read) {
  if constexpr (Axis == Rank) {
    return read(offset);
  } else {
    const auto& s = stretches.axis[Axis];
    using A = decltype(+read(offset)[0]);
    constexpr int kCount = sizeof(read(offset)) / sizeof(A);
    Values<Total, kCount> sum = {};
    Index here = at[Axis], end = s.first(here + 1);
    int lanes = Shared ? s.lanes : 1, mine = lane >> (__ffs(s.inner_lanes) - 1) & (lanes - 1);
    for (Index o = s.first(here - Linear, Linear) + mine; o < end; o += lanes) {
      Long near = s.nearness(o, here);
      if (Linear && near <= 0) continue;
      Index moved = offset + o * Index(strides.spatial[Axis]);
      auto term =
          collect<Total, Linear, Shared, Axis + 1>(stretches, at, lane, strides, moved, read);
      A weight = Linear ? A(near) * s.per_unit.template as<A>() : 1;
      for (int i = 0; i < kCount; ++i) sum[i] += weight * term[i];
    }
    Values<A, kCount> rounded;
    for (int i = 0; i < kCount; ++i) rounded[i] = sum[i];
    return rounded;
  }
}

// The planes of a thread. Those past the last channel read it again, and write nothing.
template <int Planes, int V, class Index>
struct Stack {
  Index last;

  template <class T>
  Values<Wide<T>, Planes * V> read(const T* source, Index offset, Index stride,
                                   bool is_wanted = true) const {
    Values<Wide<T>, Planes * V> terms;
    for (int p = 0; p < Planes; ++p) {
      auto pack = load_pack_if<V>(is_wanted, source + (offset + min(Index(p), last) * stride), T())
                      .widened();
      for (int v = 0; v < V; ++v) terms[p * V + v] = pack[v];
    }
    return terms;
  }

  // Stores `W` neighbouring cells. V or W is 1.
  template <Blend blend, int W, class T>
  void write(T* target, Index stride, const Scale& scale,
             const Values<Wide<T>, Planes * V>* sums) const {
#pragma unroll
    for (int p = 0; p < Planes; ++p) {
      Values<Wide<T>, V * W> pack;
      for (int i = 0; i < V * W; ++i) pack[i] = sums[i % W][p * V + i % V];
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
    stack.template write<blend, 1>(y + cell.offset(y_strides), y_strides.c, scale, &sums);
  });
}

template <class T, bool Linear, Blend blend, int Planes, class Cells, class Long, class Total,
          bool Shared, bool Across>
__global__ void backward(const T* __restrict__ dy, T* __restrict__ dx, Scale scale, Cells cells,
                         int64 channels,
                         Stretches<Cells::rank, typename Cells::index, Long> stretches,
                         Strides<Cells::rank> dy_strides, Strides<Cells::rank> dx_strides) {
  using Index = typename Cells::index;
  Index number = Team<Across>::template item<Index>();
  bool live = number < Index(cells.count);
  if (!Shared && !live) return;
  auto cell = cells[live ? number : 0];
  cell.c *= Planes;
  Stack<Planes, Cells::width, Index> stack = {Index(channels) - 1 - cell.c};
  auto read = [&](Index offset) { return stack.read(dy, offset, dy_strides.c); };
  auto sums = collect<Total, Linear, Shared, 0>(stretches, cell.at, Team<Across>::lane(),
                                                dy_strides, cell.plane(dy_strides), read);
  if constexpr (Shared) {
    sums = Team<Across>::reduce(sums, [](auto one, const auto& other) {
      for (int i = 0; i < Planes * Cells::width; ++i) one[i] += other[i];
      return one;
    });
    if (!live || Team<Across>::lane()) return;
  }
  stack.template write<blend, 1>(dx + cell.offset(dx_strides), dx_strides.c, scale, &sums);
}

// Along one axis, the outputs that a cell bears on. Those past the last have a weight of 0.
template <class A, class Index, int Count>
struct Terms {
  Index first;
  A weight[Count];

  template <bool Linear, class Long>
  static Terms of(const Stretch<Index, Long>& s, Index here) {
    Terms terms = {s.first(here - Linear, Linear)};
    for (int k = 0; k < Count; ++k) {
      Index o = min(terms.first + k, Index(s.outputs - 1));
      Long near = s.nearness(o, here);
      A weight = Linear ? A(near) * s.per_unit.template as<A>() : 1;
      terms.weight[k] = terms.first + k < Index(s.outputs) && near > 0 ? weight : 0;
    }
    return terms;
  }
};

// As `collect`. No load has a branch around it, so they are in flight together.
template <int Axis, int Rank, class A, class Index, int Count, class Read>
inline auto add_up(const Terms<A, Index, Count> (&terms)[Rank], const Strides<Rank>& strides,
                   Index offset, bool is_wanted, Read read) {
  if constexpr (Axis == Rank) {
    return read(offset, is_wanted);
  } else {
    decltype(read(offset, is_wanted)) sum = {};
#pragma unroll
    for (int k = 0; k < Count; ++k) {
      A weight = terms[Axis].weight[k];
      Index moved = offset + (terms[Axis].first + k) * Index(strides.spatial[Axis]);
      auto term = add_up<Axis + 1>(terms, strides, moved, is_wanted & (weight > 0), read);
      for (int i = 0; i < sizeof(sum) / sizeof(A); ++i) sum[i] += weight * term[i];
    }
    return sum;
  }
}

// For at most `Count` terms along each axis. A row's threads take its packs of `W` cells in turn.
template <class T, bool Linear, Blend blend, int Planes, class Cells, class Long, int Count,
          int Run, int W>
__global__ void __launch_bounds__(kBlock)
    backward_unrolled(const T* __restrict__ dy, T* __restrict__ dx, Scale scale, Cells cells,
                      int64 channels, Stretches<Cells::rank, typename Cells::index, Long> stretches,
                      Strides<Cells::rank> dy_strides, Strides<Cells::rank> dx_strides) {
  using Index = typename Cells::index;
  using Line = Terms<Wide<T>, Index, Count>;
  constexpr int kRow = Cells::rank - 1;
  cells.mine([&](auto cell) {
    cell.c *= Planes;
    Stack<Planes, Cells::width, Index> stack = {Index(channels) - 1 - cell.c};
    auto read = [&](Index offset, bool is_wanted) {
      return stack.read(dy, offset, dy_strides.c, is_wanted);
    };
    Line terms[Cells::rank];
    bool has_terms = true;
    for (int a = 0; a < kRow; ++a) {
      terms[a] = Line::template of<Linear>(stretches.axis[a], cell.at[a]);
      has_terms &= terms[a].weight[0] > 0;
    }
    Index size = stretches.axis[kRow].inputs, mine = cell.at[kRow];
    auto place = [&](int i) {
      return (mine + i / W * Index(cells.spatial[kRow].value)) * W + i % W;
    };
    Values<Wide<T>, Planes * Cells::width> sums[Run] = {};
    if (has_terms) {
#pragma unroll
      for (int i = 0; i < Run; ++i) {
        terms[kRow] = Line::template of<Linear>(stretches.axis[kRow], min(place(i), size - 1));
        sums[i] = add_up<0>(terms, dy_strides, cell.plane(dy_strides), true, read);
      }
    }
#pragma unroll
    for (int i = 0; i < Run; i += W) {
      cell.at[kRow] = place(i);
      if (place(i) < size)
        stack.template write<blend, W>(dx + cell.offset(dx_strides), dx_strides.c, scale, sums + i);
    }
  });
}
