// Max and average pooling over windows of any size, and their gradients.
//
// A thread makes one cell of the tensor that is written: V channels where they are innermost.
// The gradients gather from the windows that cover a cell, so they need no atomics.
// `global_max_pool` has teams instead, as in teams.cuh.
#include "contender.cuh"
#include "images.cuh"
#include "teams.cuh"

// The taps that join a cell to another tensor. They form a box, so none needs a check of its own.
// Each has its offsets in `Tensors` tensors, and then its number.
template <int R, int Tensors, class Index>
struct Taps {
  using Offsets = Values<Index, Tensors + 1>;
  Index count[R];
  Offsets first, step[R];

  // Those of an output that fall inside the input.
  template <class Slide>
  static Taps of_output(const Slide& window, const Cell<R, Index>& cell, const Strides<R>& xs) {
    Taps taps = {{}, {cell.plane(xs), 0}};
    Index pitch = 1;
#pragma unroll
    for (int a = R - 1; a >= 0; --a) {
      Index size = window.axis[a].size, dilation = window.axis[a].dilation;
      Index start = window.input(a, cell.at[a], Index(0));
      Index low = max(-start, Index(0)), high = max(Index(window.axis[a].inputs) - start, Index(0));
      if (dilation > 1)
        low = (low + dilation - 1) / dilation, high = (high + dilation - 1) / dilation;
      taps.count[a] = min(high, size) - low;
      taps.first[0] += (start + low * dilation) * Index(xs.spatial[a]);
      taps.first[1] += low * pitch;
      taps.step[a] = {dilation * Index(xs.spatial[a]), pitch};
      pitch *= size;
    }
    return taps;
  }

  // Those that read an input, without dilation. A tap grows by the stride as its output steps back.
  template <class Slide>
  static Taps of_input(const Slide& window, const Cell<R, Index>& cell, const Strides<R>& dys,
                       const Strides<R>& ts) {
    Taps taps = {{}, {cell.plane(dys), cell.plane(ts), 0}};
    Index pitch = 1;
#pragma unroll
    for (int a = R - 1; a >= 0; --a) {
      const Divisor& by = window.axis[a].stride;
      Index size = window.axis[a].size, stride = by.value;
      Index place = cell.at[a] + Index(window.axis[a].before);
      Index last = min(by.quotient(place), Index(window.axis[a].outputs - 1));
      Index tap = place - last * stride;
      taps.count[a] = min(by.quotient(max(size - tap + stride - 1, Index(0))), last + 1);
      taps.first[0] += last * Index(dys.spatial[a]), taps.first[1] += last * Index(ts.spatial[a]);
      taps.first[2] += tap * pitch;
      taps.step[a] = {-Index(dys.spatial[a]), -Index(ts.spatial[a]), stride * pitch};
      pitch *= size;
    }
    return taps;
  }

  template <int A = 0, class Visit>
  void for_each(Visit visit, Offsets at) const {
    if constexpr (A == R) {
      visit(at);
    } else {
#pragma unroll(A == R - 1 ? 4 : 1)
      for (Index k = 0; k < count[A]; ++k) {
        for_each<A + 1>(visit, at);
        for (int t = 0; t <= Tensors; ++t) at[t] += step[A][t];
      }
    }
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for_each(visit, first);
  }
};

// The row-major number of the input at this tap of an output, or -1 if that is padding.
template <class Slide, class Index, int R>
inline int64 index_of(const Slide& window, const Values<Index, R>& output, unsigned tap) {
  int64 index = 0, pitch = 1;
  bool is_inside = true;
  for (int a = R - 1; a >= 0; --a) {
    unsigned size = window.axis[a].size;
    Index place = window.input(a, output[a], Index(a ? tap % size : tap));
    is_inside &= window.is_inside(a, place);
    index += place * pitch, pitch *= window.axis[a].inputs, tap /= size;
  }
  return is_inside ? index : -1;
}

template <class T, class Tap, bool Record, bool Locate, Blend blend, class Grid, class Slide,
          int R = Grid::rank>
__global__ void max_pool(const T* x, T* y, Tap* taps, int64* indices, Scale scale, Grid cells,
                         Slide window, Strides<R> xs, Strides<R> ys, Strides<R> ts, Strides<R> is) {
  constexpr int V = Grid::width;
  cells.mine([&](auto cell) {
    auto inside = Taps<R, 1, typename Grid::index>::of_output(window, cell, xs);
    auto best = Values<Wide<T>, V>::all(widen(lowest<T>()));
    auto winner = Values<int, V>::all(inside.first[1]);
    inside.for_each([&](auto at) {
      auto values = load<V>(x + at[0]);
      for (int v = 0; v < V; ++v) {
        if (beats(values[v], best[v])) best[v] = values[v], winner[v] = at[1];
      }
    });
    scale.store<blend>(y + cell.offset(ys), best);
    if (Record) store(taps + cell.offset(ts), winner);
    if constexpr (Locate) {
      Values<int64, V> places;
      for (int v = 0; v < V; ++v) places[v] = index_of(window, cell.at, winner[v]);
      store(indices + cell.offset(is), places);
    }
  });
}

// One window holds the whole image, whose cells `reduced` walks in row-major order. `taps` and
// `indices` may be null.
template <class T, class Tap, Blend blend, bool Across, int V, int KeptRank, int ReducedRank,
          class Index>
__global__ void __launch_bounds__(kBlock)
    global_max_pool(const T* x, T* y, Tap* taps, int64* indices, Scale scale,
                    Walk<KeptRank, 4> kept, Walk<ReducedRank, 1> reduced) {
  using Mine = Team<Across>;
  using Entry = Contender<Wide<T>, int>;
  constexpr int kItems = Across ? V : 1;
  Index item = Mine::template item<Index>();
  bool live = item < Index(kept.size);
  auto base = kept.offsets(live ? item : 0);
  auto best = Values<Entry, kItems>::all({widen(lowest<T>()), 0});
#pragma unroll 4
  for (Index r = Mine::lane(); r < Index(reduced.size); r += Mine::lanes()) {
    auto values = load<V>(x + (base[0] + reduced.offsets(r)[0]));
    for (int v = 0; v < V; ++v) {
      if (beats(values[v], best[v % kItems].value)) {
        best[v % kItems] = {values[v], int(Across ? r : r * V + v)};
      }
    }
  }
  best = Mine::reduce_packs(best, [](Entry a, Entry b) { return Entry::better(a, b); });
  if (!live || Mine::lane()) return;
  const auto& strides = kept.axis[KeptRank - 1].stride;
  for (int i = 0; i < kItems; ++i) {
    scale.store<blend>(y + (base[1] + i * strides[1] / V), Values<Wide<T>, 1>::all(best[i].value));
    if (taps) taps[base[2] + i * strides[2] / V] = best[i].place;
    if (indices) indices[base[3] + i * strides[3] / V] = best[i].place;
  }
}

template <class T, class Tap, bool Dilated, Blend blend, class Grid, class Slide,
          int R = Grid::rank>
__global__ void max_pool_backward(const T* dy, const Tap* taps, T* dx, Scale scale, Grid cells,
                                  Slide window, Strides<R> dys, Strides<R> ts, Strides<R> dxs) {
  constexpr int V = Grid::width;
  cells.mine([&](auto cell) {
    auto sum = Values<Wide<T>, V>::all(0);
    auto add = [&](auto at) {
      auto winner = load<V>(taps + at[1]);
      // A single tap seldom wins, and is better left unread.
      auto values = load_pack_if<V>(V > 1 || winner[0] == at[2], dy + at[0], T()).widened();
      for (int v = 0; v < V; ++v) {
        if (V == 1 || winner[v] == at[2]) sum[v] += values[v];
      }
    };
    using Index = typename Grid::index;
    if constexpr (Dilated) {
      window.template for_each_output<true>(cell.at, [&](auto tap, auto output) {
        add(Values<Index, 3>{cell.plane(dys) + spatial_offset(output, dys),
                             cell.plane(ts) + spatial_offset(output, ts), window.number(tap)});
      });
    } else {
      Taps<R, 2, Index>::of_input(window, cell, dys, ts).for_each(add);
    }
    scale.store<blend>(dx + cell.offset(dxs), sum);
  });
}

// The number of cells that the mean of this output is taken over.
template <bool CountPadding, class Slide, class Index, int R>
inline Index divisor(const Slide& window, const Values<Index, R>& output) {
  Index count = 1;
  for (int a = 0; a < R; ++a) {
    Index start = window.input(a, output[a], Index(0)), end = window.axis[a].inputs;
    if (CountPadding) end += Index(window.axis[a].after);
    count *= min(start + window.template size<Index>(a), end) -
             (CountPadding ? start : max(start, Index(0)));
  }
  return count;
}

template <class T, bool CountPadding, Blend blend, class Grid, class Slide, int R = Grid::rank>
__global__ void avg_pool(const T* x, T* y, Scale scale, Grid cells, Slide window, Strides<R> xs,
                         Strides<R> ys) {
  constexpr int V = Grid::width;
  cells.mine([&](auto cell) {
    auto sum = Values<Wide<T>, V>::all(0);
    Taps<R, 1, typename Grid::index>::of_output(window, cell, xs).for_each([&](auto at) {
      auto values = load<V>(x + at[0]);
      for (int v = 0; v < V; ++v) sum[v] += values[v];
    });
    Wide<T> share = Wide<T>(1) / divisor<CountPadding>(window, cell.at);
    for (int v = 0; v < V; ++v) sum[v] *= share;
    scale.store<blend>(y + cell.offset(ys), sum);
  });
}

template <class T, bool CountPadding, Blend blend, class Grid, class Slide, int R = Grid::rank>
__global__ void avg_pool_backward(const T* dy, T* dx, Scale scale, Grid cells, Slide window,
                                  Strides<R> dys, Strides<R> dxs) {
  constexpr int V = Grid::width;
  cells.mine([&](auto cell) {
    auto sum = Values<Wide<T>, V>::all(0);
    window.template for_each_output<false>(cell.at, [&](auto, auto output) {
      auto values = load<V>(dy + (cell.plane(dys) + spatial_offset(output, dys)));
      Wide<T> share = Wide<T>(1) / divisor<CountPadding>(window, output);
      for (int v = 0; v < V; ++v) sum[v] += values[v] * share;
    });
    scale.store<blend>(dx + cell.offset(dxs), sum);
  });
}
