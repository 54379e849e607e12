// Resizes images, or gives the gradient of that, where each cell is a sum of few terms.
//
// What is written is seen as a matrix. Its columns are the innermost resized axis with the axes
// that lie inside it, and its rows are all the others. A block has a tile of it, and first lists
// in shared memory the weights of each resized axis and the offsets of each row. A thread then
// keeps `Run` columns and goes down the rows. Each cell is written once, so there are no atomics.
#include "ptx_launch.cuh"
#include "stretch.cuh"

// A resized axis. Every cell reads `count` terms, moved to lie within the source, and those that
// are not its own have a weight of 0. The tile's cells have the slots of a table, in turn.
template <class S>
struct Axis {
  S stretch;
  Divisor cells, count;
  int64 source_stride, target_stride;
  int64 slots, pitch, table;  // the last two are in weights

  template <class Index>
  Index first(Index cell) const {
    return min(Index(stretch.first(cell)), Index(stretch.terms() - count.value));
  }

  template <class Index>
  int weights_of(Index cell, Index first_cell) const {
    Index slot = cell - first_cell + (cell < first_cell ? Index(cells.value) : 0);
    return int(table) + int(slot) * int(pitch);
  }

  template <class Index>
  auto weight(Index cell, int k) const {
    return stretch.shared_factor(cell) * stretch.weight(cell, first(cell) + k);
  }

  template <class Index, class A>
  void list(A* tables, Index first_cell, int thread, int threads) const {
#pragma unroll 1
    for (int entry = thread; entry < int(slots) * int(count.value); entry += threads) {
      int slot = entry, k = count.peel(slot);
      Index cell = first_cell + slot;
      if (cell >= Index(cells.value)) cell -= Index(cells.value);
      tables[int(table) + slot * int(pitch) + k] = weight(cell, k);
    }
  }
};

// The weights of a cell, in registers. mix(term) gives the weighted sum of term(k).
template <class A, int Count>
struct Held {
  Values<A, Count> weights;

  static Held at(const A* listed) {
    constexpr int kPack = Count % 4 == 0 ? 4 : Count % 2 == 0 ? 2 : 1;
    Held held;
#pragma unroll
    for (int k = 0; k < Count; k += kPack) {
      auto pack = load<kPack>(listed + k);
      for (int i = 0; i < kPack; ++i) held.weights[k + i] = pack[i];
    }
    return held;
  }

  template <class Term>
  auto mix(Term term) const {
    decltype(term(0)) sums = {};
#pragma unroll
    for (int k = 0; k < Count; ++k) add_weighted(sums, weights[k], term(k));
    return sums;
  }
};

// The same in a loop, which asks for weight(k). If it `Skips`, a weight of 0 does not meet its
// term.
template <int Unrolled, bool Skips, class Weight, class Term>
inline auto mix_in_loop(int count, Weight weight, Term term) {
  decltype(term(0)) sums = {};
#pragma unroll Unrolled
  for (int k = 0; k < count; ++k) {
    auto factor = weight(k);
    if (!Skips || factor != 0) add_weighted(sums, factor, term(k));
  }
  return sums;
}

template <class Index>
struct alignas(16) Row {
  Index source, target;
  int weights[2];  // the first is negative if the row has no terms
};

// The resized axes, outermost first, and the number of terms along each if it is to be unrolled.
template <class S, int... Count>
struct Axes {
  static constexpr int last = sizeof...(Count) - 1;
  Axis<S> axis[last + 1];

  static constexpr int unrolled(int a) {
    constexpr int counts[] = {Count...};
    return counts[a];
  }

  // Sums over the axes of the rows, from `Along` on. read(offset) gives the sums along a row.
  template <bool Skips, int Along = 0, class A, class Index, class Read>
  auto mix(const A* tables, const Row<Index>& row, Index offset, Read read) const {
    if constexpr (Along == last || S::copies) {
      return read(offset);
    } else {
      const A* listed = tables + row.weights[Along];
      auto term = [&](int k) {
        Index moved = offset + k * Index(axis[Along].source_stride);
        return mix<Skips, Along + 1>(tables, row, moved, read);
      };
      if constexpr (unrolled(Along) && !Skips) {
        return Held<A, unrolled(Along)>::at(listed).mix(term);
      } else {
        auto weight = [&](int k) { return listed[k]; };
        return mix_in_loop<1, Skips>(axis[Along].count.value, weight, term);
      }
    }
  }
};

struct Tiles {
  int64 rows, columns, tile_rows, rows_start;  // the last is in weights
  Divisor across, inner;                       // the tiles of a row, and the columns of a cell
};

// A column is a pack of V elements. Or else V is 1, and a thread stores W columns as a pack.
// The terms along a row are `Adjacent` if their stride is 1. Unless a block `Shares` their weights
// among its threads, each finds its own, and they have no table.
template <class In, class Out, Blend blend, int V, int Run, int W, bool Adjacent, bool Shares,
          class Index, int Outer, int Inner, class S, int... Count>
__global__ void __launch_bounds__(256)
    by_tables(const In* __restrict__ source, Out* __restrict__ target, Scale scale,
              Axes<S, Count...> axes, Walk<Outer, 2> outer, Walk<Inner, 2> inner, Tiles tiles) {
  using A = typename S::Weight;
  constexpr int kLast = axes.last;
  extern __shared__ uint4 memory[];
  A* tables = reinterpret_cast<A*>(memory);
  auto* rows = reinterpret_cast<Row<Index>*>(tables + int(tiles.rows_start));
  const auto& along = axes.axis[kLast];
  int thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
  int down = blockIdx.x, across = tiles.across.peel(down);
  Index first_row = down * Index(tiles.tile_rows), first_column = Index(across) * blockDim.x * Run;
  int row_count = min(Index(tiles.rows) - first_row, Index(tiles.tile_rows));

  Index first_cell[kLast + 1], rest = first_row;
  first_cell[kLast] = tiles.inner.quotient(first_column);
  for (int a = kLast - 1; a >= 0; --a) first_cell[a] = axes.axis[a].cells.peel(rest);
  if constexpr (!S::copies) {
#pragma unroll
    for (int a = 0; a < kLast + Shares; ++a)
      axes.axis[a].list(tables, first_cell[a], thread, threads);
  }
  // The last threads go first here, since the first have more weights to list.
#pragma unroll 1
  for (int r = threads - 1 - thread; r < row_count; r += threads) {
    Row<Index> row = {};
    Index number = first_row + r;
    bool is_empty = false;
#pragma unroll
    for (int a = kLast - 1; a >= 0; --a) {
      const auto& axis = axes.axis[a];
      Index cell = axis.cells.peel(number);
      row.source += axis.first(cell) * Index(axis.source_stride);
      row.target += cell * Index(axis.target_stride);
      row.weights[a] = axis.weights_of(cell, first_cell[a]);
      is_empty |= S::is_gradient && axis.stretch.first(cell) == axis.stretch.end(cell);
    }
    auto plane = outer.offsets(number);
    row.source += plane[0], row.target += plane[1];
    if (is_empty) row.weights[0] = -1;
    rows[r] = row;
  }

  // Columns past the end read the last one again, and write nothing.
  auto column = [&](int j) {
    return first_column + int((j / W * blockDim.x + threadIdx.x) * W + j % W);
  };
  Index cells[Run], from[Run], to[Run];
#pragma unroll
  for (int j = 0; j < Run; ++j) {
    cells[j] = min(column(j), Index(tiles.columns) - 1);
    auto within = inner.offsets(tiles.inner.peel(cells[j]));
    from[j] = within[0] + along.first(cells[j]) * Index(along.source_stride);
    to[j] = within[1] + cells[j] * Index(along.target_stride);
  }
  wait_for_turn();
  __syncthreads();
  if (column(0) >= Index(tiles.columns)) return;

  using Sums = Values<Wide<In>, Run * V>;
  auto listed = [&](int j) { return tables + along.weights_of(cells[j], first_cell[kLast]); };
  constexpr int kHeld = S::copies ? 0 : axes.unrolled(kLast);
  Held<A, kHeld ? kHeld : 1> held[Run];
  if constexpr (kHeld) {
#pragma unroll
    for (int j = 0; j < Run; ++j) {
      if (Shares) held[j] = held[j].at(listed(j));
#pragma unroll
      for (int k = 0; k < kHeld && !Shares; ++k) held[j].weights[k] = along.weight(cells[j], k);
    }
  }
  auto read = [&](Index offset, bool skips) {
    Sums sums;
#pragma unroll
    for (int j = 0; j < Run; ++j) {
      const In* start = source + (offset + from[j]);
      auto term = [&](int k) {
        return load<V>(start + k * (Adjacent ? 1 : Index(along.source_stride)));
      };
      Values<Wide<In>, V> sum;
      if constexpr (S::copies) {
        sum = term(0);
      } else if (skips) {
        auto weight = [&](int k) { return Shares ? listed(j)[k] : along.weight(cells[j], k); };
        sum = mix_in_loop<1, true>(along.count.value, weight, term);
      } else if (kHeld) {
        sum = held[j].mix(term);
      } else {
        sum = mix_in_loop<4, false>(along.count.value, [&](int k) { return listed(j)[k]; }, term);
      }
      for (int v = 0; v < V; ++v) sums[j * V + v] = sum[v];
    }
    return sums;
  };
#pragma unroll 1
  for (int r = threadIdx.y; r < row_count; r += blockDim.y) {
    Row<Index> row = rows[r];
    Sums sums = {};
    if (!S::is_gradient || row.weights[0] >= 0) {
      sums = axes.template mix<false>(tables, row, row.source,
                                      [&](Index offset) { return read(offset, false); });
      // With no test among them the loads are in flight together. A NaN may then have come from a
      // weight of 0, so those rare sums are taken again.
      bool has_nan = false;
      for (int i = 0; i < Run * V; ++i) has_nan |= sums[i] != sums[i];
      if (!S::copies && has_nan) {
        sums = axes.template mix<true>(tables, row, row.source,
                                       [&](Index offset) { return read(offset, true); });
      }
    }
#pragma unroll
    for (int j = 0; j < Run; j += W) {
      Values<Wide<In>, V * W> pack;
      for (int i = 0; i < V * W; ++i) pack[i] = sums[j * V + i];
      if (j == 0 || column(j) < Index(tiles.columns))
        scale.store<blend>(target + (row.target + to[j]), pack);
    }
  }
}
