// The index along one axis of the first NaN, or else of the first largest element.
//
// Teams as in teams.cuh. Where there are few items, the rows of the grid share the axis and each
// writes a row of candidates, among which `choose` decides.
#include "ptx_launch.cuh"
#include "teams.cuh"

template <class A, class Index>
struct Best {
  A value;
  Index index;  // -1 before the first element

  // For an element that comes after all that it has seen.
  void meet(A other, Index place) {
    if (index < 0 || (!(other <= value) && value == value)) value = other, index = place;
  }
};

struct Better {
  template <class Found>
  Found operator()(Found a, Found b) const {
    if (a.index < 0 || b.index < 0) return a.index < 0 ? b : a;
    bool is_nan = a.value != a.value;
    bool is_tie = a.value == b.value || (is_nan && b.value != b.value);
    return (is_tie ? a.index < b.index : is_nan || a.value > b.value) ? a : b;
  }
};

// `kept` is over x and y. A lane loads `Unroll` packs at a time.
template <class T, int Unroll, bool Across, int V, int Rank, class Index>
__global__ void __launch_bounds__(kBlock)
    argmax(const T* x, int64* y, Scale, Walk<Rank, 2> kept, Walk<1, 1> reduced) {
  wait_for_turn();
  using Mine = Team<Across>;
  constexpr int kItems = Across ? V : 1;
  Index item = Mine::template item<Index>();
  bool live = item < Index(kept.size);
  auto base = kept.offsets(live ? item : 0);
  auto best = Values<Best<Wide<T>, Index>, kItems>::all({0, -1});
  Index step = Mine::lanes() * gridDim.y, end = live ? reduced.size : 0;
  for (Index r = blockIdx.y * Mine::lanes() + Mine::lane(); r < end; r += Unroll * step) {
    // Past the end it meets a pack again, so that no branch holds the other loads up.
    auto place = [&](int u) { return r + u * step < end ? r + u * step : r; };
    Pack<T, V> packs[Unroll];
#pragma unroll
    for (int u = 0; u < Unroll; ++u) {
      packs[u] = load_pack<V>(x + (base[0] + reduced.offsets(place(u))[0]));
    }
#pragma unroll
    for (int u = 0; u < Unroll; ++u) {
#pragma unroll
      for (int v = 0; v < V; ++v) {
        best[v % kItems].meet(widen(packs[u].at[v]), Across ? place(u) : place(u) * V + v);
      }
    }
  }
  best = Mine::reduce_packs(best, Better());
  if (!live || Mine::lane()) return;
  int64 pitch = gridDim.y > 1 ? 1 : kept.axis[Rank - 1].stride[1] / kItems;
  y += gridDim.y > 1 ? (blockIdx.y * kept.size + item) * kItems : base[1];
#pragma unroll
  for (int i = 0; i < kItems; ++i) y[i * pitch] = best[i].index;
}

// Each item has `count` candidates. `stride` is that of x along the axis.
template <class T, int Rank, class Index>
__global__ void __launch_bounds__(kBlock)
    choose(const T* x, const int64* candidates, int64* y, Scale, Walk<Rank, 2> kept, int64 count,
           int64 stride) {
  wait_for_turn();
  using Mine = Team<false>;
  using Found = Best<Wide<T>, Index>;
  Index item = Mine::template item<Index>();
  bool live = item < Index(kept.size);
  auto base = kept.offsets(live ? item : 0);
  Found best{0, -1};
#pragma unroll 2
  for (int64 r = Mine::lane(); r < (live ? count : 0); r += Mine::lanes()) {
    Index index = candidates[r * kept.size + item];
    best = Better()(best, Found{widen(x[base[0] + index * stride]), index});
  }
  best = Mine::reduce(best, Better());
  if (live && !Mine::lane()) y[base[1]] = best.index;
}
