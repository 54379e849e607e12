// Flash attention's forward pass (Dao, 2023), on tensor cores.
//
// A block owns some queries of one head, and streams the tiles of keys that they see past them,
// keeping a running softmax. While it takes the exponentials of one tile, the tensor cores weigh
// the values of the tile before. Several blocks may divide the keys.
#include "flash_masks.cuh"
#include "flash_products.cuh"
#include "ptx_launch.cuh"

template <class F>
struct Memory {
  Tile<F, F::kRows, F::kWidth> q;
  Tile<F, F::kStep, F::kWidth> k[2];
  Tile<F, F::kStep, F::kValueWidth> v[2];
  MaskTile<F, false> mask[2];
};

// The running softmax of a lane's two rows. Each lane has the total of its own columns.
template <class F>
struct Softmax {
  float largest[2] = {kLowest, kLowest}, peak[2] = {kLowest, kLowest}, total[2] = {};
  float decay[2];  // of the earlier weights, by the latest tile

  template <int Count>
  static float max_of(const float (&values)[Count], int r, float least) {
#pragma unroll
    for (int n = 2 * r; n < Count; n += 4) least = fmaxf(least, fmaxf(values[n], values[n + 1]));
    return row_max(least);
  }

  void raise_peaks(const float (&mask)[F::kStep / 2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float higher = max_of(mask, r, peak[r]);
      largest[r] += peak[r] - higher;
      peak[r] = higher;
    }
  }

  // Turns the scores into weights that are not yet divided by the total.
  void take(float (&scores)[F::kStep / 2], float sharpness) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float larger = max_of(scores, r, fmaxf(largest[r], kLowest));
      decay[r] = quick_exp2((largest[r] - larger) * sharpness);
      largest[r] = larger;
    }
    float added[2] = {};  // summed apart, or small weights would vanish one by one in a large total
#pragma unroll
    for (int n = 0; n < F::kStep / 2; ++n) {
      scores[n] = quick_exp2((scores[n] - largest[row_of(n)]) * sharpness);
      added[row_of(n)] += scores[n];
    }
    for (int r = 0; r < 2; ++r) total[r] = fmaf(total[r], decay[r], added[r]);
  }
};

template <class F>
__global__ void __launch_bounds__(F::kThreads, F::kBlocks)
    attend(Arrays<F> in, Result<typename F::T> result, Scale, Geometry g, Extent extent,
           Schedule schedule) {
  using P = Products<F>;
  constexpr int kStep = F::kStep;
  static_assert(sizeof(Memory<F>) <= F::kShared);
  extern __shared__ __align__(1024) char bytes[];
  auto& memory = *reinterpret_cast<Memory<F>*>(bytes);

  const Place at = schedule.own(F::kRows, true);
  wait_for_turn();
  memory.q.fetch(g.q.at(in.q, at.b, at.h, at.row), g.q.row, g.queries - at.row, g.width);
  const TileSight sight(g, in.lengths, at.b);
  const auto* k = g.k.at(in.k, at.b, g.group.quotient(at.h), 0);
  const auto* v = g.v.at(in.v, at.b, g.group.quotient(at.h), 0);
  const auto* mask = g.mask.at(in.mask, at.b, at.h, 0);
  auto fetch_keys = [&](int tile) {
    const int j = tile * kStep;
    memory.k[tile & 1].fetch(k + j * g.k.row, g.k.row, sight.length - j, g.width);
    memory.mask[tile & 1].fetch(in.mask, mask, g, sight, at.row, j);
  };
  auto fetch_values = [&](int tile) {
    const int j = tile * kStep;
    memory.v[tile & 1].fetch(v + j * g.v.row, g.v.row, sight.length - j, g.value_width);
  };
  auto [first, stop] = schedule.share(sight.key_tiles(at.row, F::kRows, kStep), at);
  if (first < stop) {
    fetch_keys(first);
    fetch_values(first);
    stop = tiles_of(shown_until<F>(mask, first * kStep, min(stop * kStep, sight.length)), kStep);
  }
  const Philox philox = F::kDrops ? *in.key : Philox{};

  Softmax<F> softmax;
  Weights<F> weights;
  float sums[F::kValueWidth / 2] = {};
  auto take = [&]<bool kIsFirst>(int tile) {
    const int j = tile * kStep;
    if (tile + 1 < stop) fetch_keys(tile + 1);
    if (!kIsFirst) fetch_values(tile);
    float scores[kStep / 2];
    [[maybe_unused]] float added[kStep / 2];
    P::template dots<false>(scores, memory.q, memory.k[tile & 1]);
    if (!kIsFirst) P::weigh(sums, weights, memory.v[~tile & 1]);
    const Kept<F, false> kept(philox, g, at.b, at.h, at.row, j);
    if constexpr (F::kAdds) {
#pragma unroll
      for (int n = 0; n < kStep / 2; ++n) added[n] = memory.mask[tile & 1].at(mask, g, n);
      sight.hide<F, false>(added, -infinity<float>(), at.row, j);
      softmax.raise_peaks(added);
    }
    P::template await<!kIsFirst>(scores);
#pragma unroll
    for (int n = 0; n < kStep / 2; ++n) {
      if constexpr (F::kScalesFirst) {
        const float offset = F::kAdds ? added[n] - softmax.peak[row_of(n)] : 0;
        scores[n] = fmaf(scores[n], g.scale.as_float, offset);
      }
      if constexpr (F::kSelects) {
        if (!memory.mask[tile & 1].at(mask, g, n)) scores[n] = -infinity<float>();
      }
    }
    if (!F::kAdds) sight.hide<F, false>(scores, -infinity<float>(), at.row, j);
    softmax.take(scores, sharpness<F>(g));
    // The width is never 0. Without a branch, the compiler would wait before the exponentials.
    if (!kIsFirst && g.value_width) {
      P::template await<0>(sums);
      if (__any_sync(0xffffffff, softmax.decay[0] != 1 || softmax.decay[1] != 1)) {
#pragma unroll
        for (int n = 0; n < F::kValueWidth / 2; ++n) sums[n] *= softmax.decay[row_of(n)];
      }
    }
    P::template await<0>(sums);
    if constexpr (kIsFirst && sizeof(typename F::T) == 2) {
      // Over so few keys the weights' roundings do not average out, so their remainders count too.
      if (g.keys < 16) {
        weights.set([&](int n) {
          return kept.only(n, scores[n] - widen(narrow<typename F::T>(scores[n])));
        });
        P::weigh(sums, weights, memory.v[tile & 1]);
        P::template await<0>(sums);
      }
    }
    weights.set([&](int n) { return kept.only(n, scores[n]); });
  };
  P::arrive();
  if (first < stop) {
    take.template operator()<true>(first);
    for (int tile = first + 1; tile < stop; ++tile) {
      P::arrive();
      take.template operator()<false>(tile);
    }
    P::arrive();
    P::weigh(sums, weights, memory.v[~stop & 1]);
    P::template await<0>(sums);
  }

  float factor[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float total = row_sum(softmax.total[r]) + sight.poison;
    factor[r] = F::kDrops ? g.rate.gain.as_float : 1;
    if (!result.parts && total != 0) factor[r] *= quick_reciprocal(total);
    const int i = at.row + own_row(r);
    if (in.statistics && i < g.queries && !own_column()) {
      in.statistics[at.part * extent.all_rows + g.query(at.b, at.h, i)] = {
          softmax.largest[r], total, F::kAdds ? softmax.peak[r] : 0, 0};
    }
  }
#pragma unroll
  for (int n = 0; n < F::kValueWidth / 2; ++n) sums[n] *= factor[row_of(n)];
  deliver<F, F::kValueWidth>(sums, bytes, result, extent, at);
}
