// Softmax, its logarithm, and their gradients, over any axes.
//
// Teams as in teams.cuh. A team goes over its item once for each statistic and once to write;
// all but the first of these passes usually hit the cache.
#include "teams.cuh"

struct Larger {
  template <class A>
  A operator()(A a, A b) const {
    return fmax(a, b);  // a NaN comes back through the sum
  }
};

// Calls visit(offsets) for this lane's packs of its team's item.
template <bool Across, class Index, int KeptRank, int ReducedRank, int Count, class Visit>
inline void for_each_pack(const Walk<KeptRank, Count>& kept,
                          const Walk<ReducedRank, Count>& reduced, Visit visit) {
  Index item = Team<Across>::template item<Index>();
  if (item >= Index(kept.size)) return;
  auto base = kept.offsets(item);
#pragma unroll 4
  for (Index r = Team<Across>::lane(); r < Index(reduced.size); r += Team<Across>::lanes()) {
    auto offsets = reduced.offsets(r);
    for (int t = 0; t < Count; ++t) offsets[t] += base[t];
    visit(offsets);
  }
}

template <class T, bool Log, Blend blend, bool Across, int V, int KeptRank, int ReducedRank,
          class Index>
__global__ void __launch_bounds__(kBlock)
    softmax(const T* x, T* y, Scale scale, Walk<KeptRank, 2> kept, Walk<ReducedRank, 2> reduced) {
  using A = Wide<T>;
  auto each = [&](auto visit) { for_each_pack<Across, Index>(kept, reduced, visit); };
  auto peak = Values<A, V>::all(-infinity<A>());
  each([&](auto at) {
    auto values = load<V>(x + at[0]);
    for (int v = 0; v < V; ++v) peak[v] = Larger()(peak[v], values[v]);
  });
  peak = Team<Across>::reduce_packs(peak, Larger());
  Sum<A> sums[V];
  each([&](auto at) {
    auto values = load<V>(x + at[0]);
    for (int v = 0; v < V; ++v) sums[v].add(exp(values[v] - peak[v]));
  });
  Values<A, V> norm;
  for (int v = 0; v < V; ++v) norm[v] = sums[v].total;
  norm = Team<Across>::reduce_packs(norm, Add());
  for (int v = 0; v < V; ++v) norm[v] = Log ? log(norm[v]) : 1 / norm[v];
  each([&](auto at) {
    auto values = load<V>(x + at[0]);
    for (int v = 0; v < V; ++v) {
      values[v] = Log ? values[v] - peak[v] - norm[v] : exp(values[v] - peak[v]) * norm[v];
    }
    scale.store<blend>(y + at[1], values);
  });
}

template <class T, bool Log, Blend blend, bool Across, int V, int KeptRank, int ReducedRank,
          class Index>
__global__ void __launch_bounds__(kBlock)
    softmax_backward(const T* dy, const T* y, T* dx, Scale scale, Walk<KeptRank, 3> kept,
                     Walk<ReducedRank, 3> reduced) {
  using A = Wide<T>;
  auto each = [&](auto visit) { for_each_pack<Across, Index>(kept, reduced, visit); };
  Sum<A> sums[V];
  each([&](auto at) {
    auto g = load<V>(dy + at[0]), p = Log ? Values<A, V>::all(1) : load<V>(y + at[1]);
    for (int v = 0; v < V; ++v) sums[v].add(g[v] * p[v]);
  });
  Values<A, V> total;
  for (int v = 0; v < V; ++v) total[v] = sums[v].total;
  total = Team<Across>::reduce_packs(total, Add());
  each([&](auto at) {
    auto g = load<V>(dy + at[0]), p = load<V>(y + at[1]);
    for (int v = 0; v < V; ++v) g[v] = Log ? g[v] - exp(p[v]) * total[v] : p[v] * (g[v] - total[v]);
    scale.store<blend>(dx + at[2], g);
  });
}
