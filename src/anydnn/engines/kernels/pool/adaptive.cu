// Max pooling over adaptive windows, and its gradient.
//
// A team, as in teams.cuh, makes one cell of the result: V channels where they are innermost. Its
// lanes share the cells of the window. The gradient needs no atomics. In `gather_gradient` a thread
// takes one input. In `scatter_gradient` it takes one output, and dx has been cleared: of the
// outputs that one input has won, the first writes the sum.
#include "contender.cuh"
#include "images.cuh"
#include "teams.cuh"

// The cells that meet one cell of another size, in a box.
template <int R, class Index>
struct Box {
  Values<Index, R> first, count;

  static Box under(const Values<Index, R>& at, const Values<Divisor, R>& own,
                   const Values<Divisor, R>& other) {
    Box box;
    for (int a = 0; a < R; ++a) {
      Index n = other[a].value, start = at[a] * n;
      box.first[a] = own[a].quotient(start);
      box.count[a] = own[a].quotient(start + n - 1) + 1 - box.first[a];
    }
    return box;
  }

  // Calls visit(place) in row-major order, for as long as that returns true.
  template <int A = 0, class Visit>
  bool all(Visit visit, Values<Index, R> place = {}) const {
    if constexpr (A == R) {
      return visit(place);
    } else {
      for (place[A] = first[A]; place[A] < first[A] + count[A]; ++place[A]) {
        if (!all<A + 1>(visit, place)) return false;
      }
      return true;
    }
  }
};

template <int R>
struct Sizes {
  Values<Divisor, R> inputs, outputs;

  // Of an input, in row-major order.
  template <class Index>
  Index number(const Values<Index, R>& at) const {
    Index flat = 0;
    for (int a = 0; a < R; ++a) flat = flat * Index(inputs[a].value) + at[a];
    return flat;
  }
};

// Every window fits in a frame of `taps` cells with the sizes `frame`, which the lanes walk.
template <class T, class Place, bool Record, bool Across, class Grid, int R = Grid::rank>
__global__ void __launch_bounds__(kBlock)
    adaptive_max_pool(const T* __restrict__ x, T* y, Place* indices, Scale, Grid cells,
                      Sizes<R> sizes, Values<Divisor, R> frame, int64 taps, Strides<R> xs,
                      Strides<R> ys, Strides<R> is) {
  using Index = typename Grid::index;
  using Mine = Team<Across>;
  using Entry = Contender<Wide<T>, Index>;
  constexpr int V = Grid::width;
  Index item = Mine::template item<Index>();
  bool live = item < Index(cells.count);
  auto cell = cells[live ? item : 0];
  auto box = Box<R, Index>::under(cell.at, sizes.outputs, sizes.inputs);
  x += cell.plane(xs) + spatial_offset(box.first, xs);
  auto best = Values<Entry, V>::all({widen(lowest<T>()), 0});
#pragma unroll 4
  for (Index tap = Mine::lane(); tap < Index(taps); tap += Mine::lanes()) {
    Values<Index, R> at;
    Index rest = tap;
    bool is_inside = true;
    for (int a = R - 1; a >= 0; --a) {
      at[a] = a ? frame[a].peel(rest) : rest;
      is_inside &= at[a] < box.count[a];
    }
    auto values = load_pack_if<V>(is_inside, x + spatial_offset(at, xs), lowest<T>()).widened();
    for (int v = 0; v < V; ++v) {
      if (beats(values[v], best[v].value)) best[v] = {values[v], Record ? sizes.number(at) : 0};
    }
  }
  best = Mine::reduce_packs(best, [](Entry a, Entry b) { return Entry::better(a, b); });
  if (!live || Mine::lane()) return;
  Values<Wide<T>, V> values;
  for (int v = 0; v < V; ++v) values[v] = best[v].value;
  store(y + cell.offset(ys), values);
  if constexpr (Record) {
    // An index is wider than a value, so these are packs of no more than 16 bytes.
    constexpr int kPack = V * sizeof(Place) > 16 ? 16 / sizeof(Place) : V;
    for (int v = 0; v < V; v += kPack) {
      Values<Index, kPack> places;
      for (int i = 0; i < kPack; ++i) places[i] = sizes.number(box.first) + best[v + i].place;
      store(indices + (cell.offset(is) + v), places);
    }
  }
}

template <class T, class Place, class Grid, int R = Grid::rank>
__global__ void gather_gradient(const T* __restrict__ dy, const Place* __restrict__ indices, T* dx,
                                Scale, Grid cells, Sizes<R> sizes, Strides<R> dys, Strides<R> is,
                                Strides<R> dxs) {
  using Index = typename Grid::index;
  cells.mine([&](auto cell) {
    Index own = sizes.number(cell.at);
    Wide<T> sum = 0;
    dy += cell.plane(dys), indices += cell.plane(is);
    Box<R, Index>::under(cell.at, sizes.inputs, sizes.outputs).all([&](auto output) {
      Wide<T> term = widen(dy[spatial_offset(output, dys)]);
      sum += Index(indices[spatial_offset(output, is)]) == own ? term : 0;
      return true;
    });
    dx[cell.offset(dxs)] = narrow<T>(sum);
  });
}

template <class T, class Place, class Grid, int R = Grid::rank>
__global__ void scatter_gradient(const T* __restrict__ dy, const Place* __restrict__ indices, T* dx,
                                 Scale, Grid cells, Sizes<R> sizes, Strides<R> dys, Strides<R> is,
                                 Strides<R> dxs) {
  using Index = typename Grid::index;
  cells.mine([&](auto cell) {
    Index own = cell.offset(is), winner = indices[own], rest = winner;
    Wide<T> sum = widen(dy[cell.offset(dys)]);
    auto input = cell;
    // The outermost coordinate is peeled too, so that no index can lead outside dx.
    rest = max(rest, Index(0));
    for (int a = R - 1; a >= 0; --a) input.at[a] = sizes.inputs[a].peel(rest);
    bool has_begun = false;
    auto add = [&](const Values<Index, R>& output) {
      Index other = cell.plane(is) + spatial_offset(output, is);
      if (other == own) return has_begun = true;
      if (Index(indices[other]) != winner) return true;
      sum += widen(dy[cell.plane(dys) + spatial_offset(output, dys)]);
      return has_begun;
    };
    if (Box<R, Index>::under(input.at, sizes.inputs, sizes.outputs).all(add)) {
      dx[input.offset(dxs)] = narrow<T>(sum);
    }
  });
}
