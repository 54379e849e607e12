// Max and average pooling, and their gradients.
//
// A thread makes one cell of the tensor that is written: V channels where they are innermost.
// The gradients gather from the windows that cover a cell, so they need no atomics.
#include "images.cuh"

template <class T, class Tap, bool Record, Blend blend, class Grid, class Slide, int R = Grid::rank>
__global__ void max_pool(const T* x, T* y, Tap* taps, Scale scale, Grid cells, Slide window,
                         Strides<R> xs, Strides<R> ys, Strides<R> ts) {
  constexpr int V = Grid::width;
  cells.mine([&](auto cell) {
    auto best = Values<Wide<T>, V>::all(-infinity<Wide<T>>());
    auto winner = Values<int, V>::all(0);
    const T* plane = x + cell.plane(xs);
    bool is_first = true;
    window.for_each_input(cell.at, [&](auto tap, auto input) {
      auto values = load<V>(plane + spatial_offset(input, xs));
      for (int v = 0; v < V; ++v) {
        if (values[v] > best[v] || values[v] != values[v] || (Record && is_first)) {
          best[v] = values[v], winner[v] = window.number(tap);
        }
      }
      is_first = false;
    });
    scale.store<blend>(y + cell.offset(ys), best);
    if (Record) store(taps + cell.offset(ts), winner);
  });
}

template <class T, class Tap, bool Dilated, Blend blend, class Grid, class Slide,
          int R = Grid::rank>
__global__ void max_pool_backward(const T* dy, const Tap* taps, T* dx, Scale scale, Grid cells,
                                  Slide window, Strides<R> dys, Strides<R> ts, Strides<R> dxs) {
  constexpr int V = Grid::width;
  cells.mine([&](auto cell) {
    auto sum = Values<Wide<T>, V>::all(0);
    window.template for_each_output<Dilated>(cell.at, [&](auto tap, auto output) {
      auto winner = load<V>(taps + (cell.plane(ts) + spatial_offset(output, ts)));
      auto values = load<V>(dy + (cell.plane(dys) + spatial_offset(output, dys)));
      for (int v = 0; v < V; ++v) {
        if (winner[v] == window.number(tap)) sum[v] += values[v];
      }
    });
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
    const T* plane = x + cell.plane(xs);
    window.for_each_input(cell.at, [&](auto, auto input) {
      auto values = load<V>(plane + spatial_offset(input, xs));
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
