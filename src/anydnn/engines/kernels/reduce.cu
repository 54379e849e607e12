// y = factor * sum of x over the reduced axes.
//
// Teams as in teams.cuh. Where there are few items, the rows of the grid share the reduced axes
// and write partial sums, `part_stride` apart, for a second launch to add up.
#include "teams.cuh"

template <class In, class Out, Blend blend, bool Across, int V, int KeptRank, int ReducedRank,
          class Index>
__global__ void __launch_bounds__(kBlock)
    sum(const In* x, Out* y, Scale scale, Real factor, Walk<KeptRank, 2> kept,
        Walk<ReducedRank, 1> reduced, int64 part_stride, int64 pack_stride) {
  using A = Wide<In>;
  using Mine = Team<Across>;
  constexpr int kUnroll = 4;
  Index item = Mine::template item<Index>(), count = reduced.size;
  bool live = item < Index(kept.size);
  auto base = kept.offsets(live ? item : 0);
  Index step = Mine::lanes() * gridDim.y;
  Sum<A> sums[V];
  for (Index r = blockIdx.y * Mine::lanes() + Mine::lane(); live && r < count;
       r += kUnroll * step) {
    Pack<In, V> packs[kUnroll] = {};
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      Index position = r + u * step;
      if (position < count) packs[u] = load_pack<V>(x + (base[0] + reduced.offsets(position)[0]));
    }
    for (int v = 0; v < V; ++v) {
      A terms = 0;
      for (int u = 0; u < kUnroll; ++u) terms += widen(packs[u].at[v]);
      sums[v].add(terms);
    }
  }
  Values<A, V> totals;
  for (int v = 0; v < V; ++v) totals[v] = sums[v].total;
  totals = Mine::reduce_packs(totals, Add());
  if (!live || Mine::lane()) return;
  for (int v = 0; v < (Across ? V : 1); ++v) {
    Out* target = y + (base[1] + blockIdx.y * part_stride + v * pack_stride);
    scale.store<blend>(target, Values<A, 1>::all(totals[v] * factor.as<A>()));
  }
}
