// The gradient of flash attention's queries, and each query's sum(dy * y) for the other kernels.
//
// A block owns some queries of one head, and streams the tiles of keys and values that they see
// past them. Each gradient has a kernel that computes the scores anew, so there are no atomics and
// the bits repeat. Several blocks may divide the keys.
#include "flash_slopes.cuh"

template <class F>
struct Memory {
  Tile<F, F::kRows, F::kWidth> q;
  Tile<F, F::kRows, F::kValueWidth> dy;
  Tile<F, F::kStep, F::kWidth> k[2];
  Tile<F, F::kStep, F::kValueWidth> v[2];
  MaskTile<F, false> mask[2];
};

// Query i's statistics, with its sum. The four lanes of a row call this together.
template <class F>
inline Statistics completed(const Arrays<F>& in, const Geometry& g, Place at, int i) {
  constexpr int kPack = 16 / sizeof(typename F::T);
  const int inside = min(i, int(g.queries) - 1);
  const auto *y = g.y.at(in.y, at.b, at.h, inside), *dy = g.dy.at(in.dy, at.b, at.h, inside);
  Statistics statistics = in.statistics[g.query(at.b, at.h, inside)];
  float sum = 0;
#pragma unroll
  for (int n = 0; n < F::kValueWidth; n += 4 * kPack) {
    const int column = n + threadIdx.x % 4 * kPack;
    const auto a = load_pack_if<kPack>(column < g.value_width, y + column, {}).widened();
    const auto b = load_pack_if<kPack>(column < g.value_width, dy + column, {}).widened();
    for (int e = 0; e < kPack; ++e) sum += a[e] * b[e];
  }
  statistics.sum = row_sum(sum);
  statistics.total = prepared_total<F>(statistics.total);
  if (i == inside && !own_column() && !at.part) in.sums[g.query(at.b, at.h, i)] = statistics;
  return statistics;
}

template <class F>
__global__ void __launch_bounds__(F::kThreads, F::kBlocks)
    query_gradient(Arrays<F> in, Result<typename F::T> dq, Scale, Geometry g, Extent extent,
                   Schedule schedule) {
  using P = Products<F>;
  constexpr int kStep = F::kStep;
  static_assert(sizeof(Memory<F>) <= F::kShared);
  extern __shared__ __align__(1024) char bytes[];
  auto& memory = *reinterpret_cast<Memory<F>*>(bytes);

  const Place at = schedule.own(F::kRows, true);
  const TileSight sight(g, in.lengths, at.b);
  const auto* k = g.k.at(in.k, at.b, g.group.quotient(at.h), 0);
  const auto* v = g.v.at(in.v, at.b, g.group.quotient(at.h), 0);
  const auto* mask = g.mask.at(in.mask, at.b, at.h, 0);
  auto fetch = [&](int tile) {
    const int j = tile * kStep;
    memory.k[tile & 1].fetch(k + j * g.k.row, g.k.row, sight.length - j, g.width);
    memory.v[tile & 1].fetch(v + j * g.v.row, g.v.row, sight.length - j, g.value_width);
    memory.mask[tile & 1].fetch(in.mask, mask, g, sight, at.row, j);
  };
  auto [first, stop] = schedule.share(sight.key_tiles(at.row, F::kRows, kStep), at);
  if (first < stop && dq.whole) {
    const int rows = g.queries - at.row;
    memory.q.fetch(g.q.at(in.q, at.b, at.h, at.row), g.q.row, rows, g.width);
    memory.dy.fetch(g.dy.at(in.dy, at.b, at.h, at.row), g.dy.row, rows, g.value_width);
    fetch(first);
    stop = tiles_of(shown_until<F>(mask, first * kStep, min(stop * kStep, sight.length)), kStep);
  }
  const Statistics statistics[2] = {completed(in, g, at, at.row + own_row(0)),
                                    completed(in, g, at, at.row + own_row(1))};
  if (!dq.whole) return;
  const Philox philox = F::kDrops ? *in.key : Philox{};

  Weights<F> slopes;
  float sums[F::kWidth / 2] = {};
  P::arrive();
  P::template await<0>(sums);
  for (int tile = first; tile < stop; ++tile) {
    const int j = tile * kStep;
    float weights[kStep / 2], gradients[kStep / 2];
    P::template dots<false>(weights, memory.q, memory.k[tile & 1]);
    P::template dots<false>(gradients, memory.dy, memory.v[tile & 1]);
    if (tile + 1 < stop) fetch(tile + 1);
    const Kept<F, false> kept(philox, g, at.b, at.h, at.row, j);
    P::template await<1>(weights);
    redo_softmax(weights, g, sight, memory.mask[tile & 1], mask, at.row, j,
                 [&](int n) { return statistics[row_of(n)]; });
    P::template await<0>(gradients);
    slopes.set([&](int n) {
      return slope<F>(weights[n], kept.only(n, gradients[n]), statistics[row_of(n)].sum, g);
    });
    P::weigh(sums, slopes, memory.k[tile & 1]);
    P::template await<0>(sums);
    P::arrive();
  }
#pragma unroll
  for (int n = 0; n < F::kWidth / 2; ++n) sums[n] = fmaf(sums[n], g.scale.as_float, sight.poison);
  deliver<F, F::kWidth>(sums, bytes, dq, extent, at);
}
