// The gradient of flash attention's additive mask: that of the scores, summed over the axes along
// which the mask repeats.
//
// A block owns one tile of the mask, and visits each tile of the scores to which it was added.
// Several blocks may divide those. Where the mask has one row, each warp writes a part.
#include "flash_slopes.cuh"

template <class F>
struct Memory {
  Tile<F, F::kRows, F::kWidth> q;
  Tile<F, F::kRows, F::kValueWidth> dy;
  Tile<F, F::kStep, F::kWidth> k;
  Tile<F, F::kStep, F::kValueWidth> v;
  MaskTile<F, false> mask;
};

template <class F, bool HasRows>
inline void write(float (&sums)[F::kStep / 2], Result<typename F::M> dmask, const Extent& extent,
                  int64 column_stride, Place at, int j) {
  const int64 pitch = tiles_of(extent.columns, F::kStep) * F::kStep;
  const int part = HasRows ? at.part : (at.part * F::kThreads + threadIdx.x) / 32;
  const int64 first = part * extent.all_rows + (at.b * extent.heads + at.h) * extent.rows;
  auto put = [&](int i, int column, float sum) {
    if (dmask.parts) {
      dmask.parts[(first + i) * pitch + column] = sum;
    } else if (column < extent.columns) {
      extent.strides.at(dmask.whole, at.b, at.h, i)[column * column_stride] =
          narrow<typename F::M>(sum);
    }
  };
#pragma unroll
  for (int n = 0; n < F::kStep / 2; ++n) {
    const int i = at.row + own_row(row_of(n)), column = j + own_column() + column_of(n);
    if constexpr (HasRows) {
      if (i < extent.rows) put(i, column, sums[n]);
    } else if (!row_of(n)) {
      float sum = sums[n] + sums[n + 2];
      for (int other = 4; other < 32; other *= 2) sum += __shfl_xor_sync(0xffffffff, sum, other);
      if (lane() < 4) put(0, column, sum);
    }
  }
}

// How often the mask repeats along the tiles of queries, the heads and the batch.
struct Repeats {
  Divisor tiles, heads;
  int64 all;
};

// A mask that is a broadcast view may have one row in memory, and yet a gradient that `HasRows`.
template <class F, bool HasRows>
__global__ void __launch_bounds__(F::kThreads, F::kBlocks)
    mask_gradient(Arrays<F> in, Result<typename F::M> dmask, Scale, Geometry g, Extent extent,
                  int64 column_stride, Schedule schedule, Divisor across, Repeats repeats) {
  using P = Products<F>;
  constexpr int kStep = F::kStep;
  static_assert(sizeof(Memory<F>) <= F::kShared);
  extern __shared__ __align__(1024) char bytes[];
  auto& memory = *reinterpret_cast<Memory<F>*>(bytes);

  Place at = schedule.own(1, false);
  const int j = across.peel(at.row) * kStep;
  at.row *= F::kRows;
  const auto [first, stop] = schedule.share({0, int(repeats.all)}, at);
  const Philox philox = F::kDrops ? *in.key : Philox{};

  float sums[kStep / 2] = {};
  for (int step = first; step < stop; ++step) {
    int rest = step;
    const int i = at.row + repeats.tiles.peel(rest) * F::kRows, rows = g.queries - i;
    const int h = at.h + repeats.heads.peel(rest), b = at.b + rest;
    const TileSight sight(g, in.lengths, b);
#pragma unroll
    for (int n = 0; n < kStep / 2; ++n) sums[n] += sight.poison;
    const Span seen = sight.key_tiles(i, F::kRows, kStep);
    if (j < seen.first * kStep || j >= seen.stop * kStep) continue;
    const int key_head = g.group.quotient(h), keys = sight.length - j;
    const auto* mask = g.mask.at(in.mask, b, h, 0);
    __syncthreads();
    memory.q.fetch(g.q.at(in.q, b, h, i), g.q.row, rows, g.width);
    memory.dy.fetch(g.dy.at(in.dy, b, h, i), g.dy.row, rows, g.value_width);
    memory.k.fetch(g.k.at(in.k, b, key_head, j), g.k.row, keys, g.width);
    memory.v.fetch(g.v.at(in.v, b, key_head, j), g.v.row, keys, g.value_width);
    memory.mask.fetch(in.mask, mask, g, sight, i, j);
    Statistics statistics[2];
    for (int r = 0; r < 2; ++r)
      statistics[r] = in.sums[g.query(b, h, i + min(own_row(r), rows - 1))];
    const Kept<F, false> kept(philox, g, b, h, i, j);
    P::arrive();
    float weights[kStep / 2], gradients[kStep / 2];
    P::template dots<false>(weights, memory.q, memory.k);
    P::template dots<false>(gradients, memory.dy, memory.v);
    P::template await<0>(weights, gradients);
    redo_softmax(weights, g, sight, memory.mask, mask, i, j,
                 [&](int n) { return statistics[row_of(n)]; });
#pragma unroll
    for (int n = 0; n < kStep / 2; ++n) {
      weights[n] = slope<F>(weights[n], kept.only(n, gradients[n]), statistics[row_of(n)].sum, g);
    }
    sight.hide<F, false>(weights, 0, i, j);  // even where dy is NaN
#pragma unroll
    for (int n = 0; n < kStep / 2; ++n) sums[n] += own_row(row_of(n)) < rows ? weights[n] : 0;
  }
  write<F, HasRows>(sums, dmask, extent, column_stride, at, j);
}
