// terms = function(inputs), and partial sums of the terms over the reduced axes.
//
// Teams as in teams.cuh. Each row of the grid takes a share of the reduced axes, and writes its
// sums `part_stride` after those of the row before. They are sums of the terms as they are stored.
#include "expression.cuh"
#include "inputs.cuh"
#include "ptx_launch.cuh"
#include "ranges.cuh"
#include "teams.cuh"

template <class Function, class A, int Unroll, class Sources, class T, bool Across, int V,
          int KeptRank, int ReducedRank, class Index, int N = Sources::count>
__global__ void __launch_bounds__(kBlock)
    apply_and_sum(Sources inputs, T* terms, A* partials, Scale, Function function, Real factor,
                  Walk<KeptRank, N + 2> kept, Walk<ReducedRank, N + 1> reduced, int64 part_stride,
                  int64 pack_stride) {
  wait_for_turn();
  using Mine = Team<Across>;
  constexpr int kItems = Across ? V : 1;
  const Index item = Mine::template item<Index>();
  const bool live = item < Index(kept.size);
  const auto base = kept.offsets(live ? item : 0);
  const Index first = blockIdx.y * Mine::lanes() + Mine::lane(), step = Mine::lanes() * gridDim.y;
  const Index count = live ? Index(reduced.size) : 0;

  Sum<A> sums[kItems];
  for (Index r = first; r < count; r += Unroll * step) {
    Index targets[Unroll];
    Values<Values<A, N>, V> arguments[Unroll];
#pragma unroll
    for (int u = 0; u < Unroll; ++u) {
      // Past the end it reads a pack again, so that no branch holds the other loads up.
      auto offsets = reduced.offsets(r + u * step < count ? r + u * step : r);
      for (int i = 0; i <= N; ++i) offsets[i] += base[i];
      arguments[u] = inputs.template read<A, V>(offsets), targets[u] = offsets[N];
    }
    auto batch = Values<A, kItems>::all(0);
#pragma unroll
    for (int u = 0; u < Unroll; ++u) {
      Values<A, V> values;
#pragma unroll
      for (int v = 0; v < V; ++v) values[v] = function(arguments[u][v])[0];
      if (r + u * step >= count) break;
      auto pack = Pack<T, V>::of(values);
      store_pack(terms + targets[u], pack);
      auto stored = pack.widened();
      for (int v = 0; v < V; ++v) batch[v % kItems] += stored[v];
    }
    for (int i = 0; i < kItems; ++i) sums[i].add(batch[i]);
  }

  unsigned unwritten = live && !Mine::lane() ? (1 << kItems) - 1 : 0;
  Range<A>::search([&](A gain) {
    if (gain < 1) {
      for (int i = 0; i < kItems; ++i) sums[i] = {};
#pragma unroll 1
      for (Index r = first; r < count; r += step) {
        auto stored = load<V>(terms + (base[N] + reduced.offsets(r)[N]));
        for (int v = 0; v < V; ++v) sums[v % kItems].add(stored[v] * gain);
      }
    }
    Values<A, kItems> totals;
    for (int i = 0; i < kItems; ++i) totals[i] = sums[i].total;
    totals = Mine::reduce_packs(totals, Add());
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (!(unwritten >> i & 1) || (gain == 1 && !isfinite(totals[i]))) continue;
      unwritten ^= 1 << i;
      A result = totals[i] * factor.as<A>() * Range<A>::reciprocal(gain);
      partials[base[N + 1] + blockIdx.y * part_stride + i * pack_stride] = result;
    }
    return __syncthreads_or(unwritten);
  });
}
