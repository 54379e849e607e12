// The gradients of flash attention's keys and values.
//
// A block owns some keys of one key head, and streams past them the tiles of queries that see them,
// from each head of the group. Its tiles of scores are transposed, so that they can weigh the
// queries straight from registers. Several blocks may divide the tiles.
#include "flash_slopes.cuh"

template <class F, bool OfKeys>
struct Memory {
  Tile<F, F::kRows, F::kWidth> k;
  Tile<F, OfKeys ? F::kRows : 8, F::kValueWidth> v;  // the values' own gradient does not read them
  Tile<F, F::kStep, F::kWidth> q[2];
  Tile<F, F::kStep, F::kValueWidth> dy[2];
  MaskTile<F, true> mask[2];
  alignas(16) float statistics[2][4][F::kStep];
};

// A tile of queries and its head.
struct Cursor {
  int tile, h;

  Cursor next(Span span) const {
    return tile + 1 < span.stop ? Cursor{tile + 1, h} : Cursor{span.first, h + 1};
  }
};

// Scales the sums of the keys that count. Later ones get 0, whatever the queries hold.
template <int Count>
inline void finish(float (&sums)[Count], float factor, const TileSight& sight, int j) {
#pragma unroll
  for (int n = 0; n < Count; ++n) {
    sums[n] = j + own_row(row_of(n)) < sight.length ? sums[n] * factor : sight.poison;
  }
}

template <class F, bool OfKeys, bool OfValues>
__global__ void __launch_bounds__(F::kThreads, F::kBlocks)
    key_gradients(Arrays<F> in, Result<typename F::T> dk, Result<typename F::T> dv, Scale,
                  Geometry g, Extent dk_extent, Extent dv_extent, Schedule schedule) {
  using P = Products<F>;
  constexpr int kStep = F::kStep;
  static_assert(sizeof(Memory<F, OfKeys>) <= F::kShared);
  extern __shared__ __align__(1024) char bytes[];
  auto& memory = *reinterpret_cast<Memory<F, OfKeys>*>(bytes);

  const Place at = schedule.own(F::kRows, false);
  const TileSight sight(g, in.lengths, at.b);
  auto fetch = [&](int step, Cursor to) {
    const int i = to.tile * kStep, rows = sight.queries - i, stage = step & 1;
    memory.q[stage].fetch(g.q.at(in.q, at.b, to.h, i), g.q.row, rows, g.width);
    memory.dy[stage].fetch(g.dy.at(in.dy, at.b, to.h, i), g.dy.row, rows, g.value_width);
    memory.mask[stage].fetch(in.mask, g.mask.at(in.mask, at.b, to.h, 0), g, sight, i, at.row);
    const float* numbers = &in.sums[g.query(at.b, to.h, i)].largest;
#pragma unroll
    for (int n = 0; n < 4 * kStep; n += F::kThreads) {
      const int word = n + threadIdx.x;
      if (4 * kStep % F::kThreads && word >= 4 * kStep) break;
      float* place = &memory.statistics[stage][word % 4][word / 4];
      if constexpr (F::kCores == Cores::turing) {
        *place = word / 4 < rows ? numbers[word] : 0;
      } else {
        start_word_copy(place, numbers + word, word / 4 < rows);
      }
    }
  };
  const Span span = sight.query_tiles(at.row, F::kRows, kStep);
  const int tiles = max(span.stop - span.first, 0), first_head = at.h * g.group.value;
  auto [first, stop] = schedule.share({0, tiles * int(g.group.value)}, at);
  Cursor now = {};
  if (first < stop) {
    const int rows = sight.length - at.row;
    now = {span.first, first_head};
    if (first) now = {span.first + first % tiles, first_head + first / tiles};
    memory.k.fetch(g.k.at(in.k, at.b, at.h, at.row), g.k.row, rows, g.width);
    if (OfKeys) memory.v.fetch(g.v.at(in.v, at.b, at.h, at.row), g.v.row, rows, g.value_width);
    fetch(first, now);
    if (g.group.value == 1 || !g.mask.head) {
      const auto* mask = g.mask.at(in.mask, at.b, first_head, 0);
      if (shown_until<F>(mask, at.row, at.row + min(rows, F::kRows)) == at.row) stop = first;
    }
  }
  const Philox philox = F::kDrops ? *in.key : Philox{};

  Weights<F> dropped, slopes;
  float key_sums[F::kWidth / 2] = {}, value_sums[F::kValueWidth / 2] = {};
  auto await_sums = [&] {
    if (OfKeys) P::template await<0>(key_sums);
    if (OfValues) P::template await<0>(value_sums);
  };
  P::arrive();
  await_sums();
  for (int step = first; step < stop; ++step, now = now.next(span)) {
    const int i = now.tile * kStep, stage = step & 1;
    float weights[kStep / 2], gradients[kStep / 2];
    P::template dots<true>(weights, memory.k, memory.q[stage]);
    if constexpr (OfKeys) P::template dots<true>(gradients, memory.v, memory.dy[stage]);
    if (step + 1 < stop) fetch(step + 1, now.next(span));
    const Kept<F, true> kept(philox, g, at.b, now.h, i, at.row);
    auto number = [&](int field, int n) {
      return load<2>(&memory.statistics[stage][field][own_column() + n / 4 * 8])[n % 2];
    };
    P::template await<OfKeys>(weights);
    redo_softmax(weights, g, sight, memory.mask[stage], g.mask.at(in.mask, at.b, now.h, 0), i,
                 at.row,
                 [&](int n) { return Statistics{number(0, n), number(1, n), number(2, n)}; });
    if constexpr (OfValues) {
      dropped.set([&](int n) { return kept.only(n, weights[n]); });
      P::weigh(value_sums, dropped, memory.dy[stage]);
    }
    if constexpr (OfKeys) {
      P::template await<OfValues>(gradients);
      slopes.set(
          [&](int n) { return slope<F>(weights[n], kept.only(n, gradients[n]), number(3, n), g); });
      P::weigh(key_sums, slopes, memory.q[stage]);
    }
    await_sums();
    P::arrive();
  }
  if constexpr (OfKeys) {
    finish(key_sums, g.scale.as_float, sight, at.row);
    deliver<F, F::kWidth>(key_sums, bytes, dk, dk_extent, at);
  }
  if constexpr (OfValues) {
    finish(value_sums, F::kDrops ? g.rate.gain.as_float : 1, sight, at.row);
    deliver<F, F::kValueWidth>(value_sums, bytes, dv, dv_extent, at);
  }
}
