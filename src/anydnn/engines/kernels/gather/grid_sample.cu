// Samples images or volumes at the points of a grid, and the two gradients of that.
//
// Teams as in teams.cuh: an item is a point, and the lanes divide the channels, in packs of V.
// `backward` gives either gradient or both, that of the images with atomics. Two others give that
// one with the same bits on every run: `gather` has a thread for each cell and needs the points
// grouped by their first tap, and `scatter_in_order` has a thread for each plane.
#include "images.cuh"
#include "ptx_launch.cuh"
#include "stencil.cuh"
#include "teams.cuh"

// What the cells of a stencil hold, for a pack of channels. If they are few, they are all fetched
// at once, so that the loads are in flight together. Otherwise each is fetched when it is used.
template <class T, int V, class S, class Index>
struct Neighbours {
  static constexpr bool kAreFew = S::cells <= 8;
  const T* images;
  Index plane;
  Pack<T, V> packs[kAreFew ? S::cells : 1];

  static Neighbours of(const Stencil<S, Index>& stencil, const T* images, Index plane) {
    Neighbours near = {images, plane};
    if constexpr (kAreFew)
      stencil.for_each([&](auto tap) { near.packs[tap.number] = near.fetch(tap); });
    return near;
  }

  Pack<T, V> fetch(const Tap<Wide<T>, Index>& tap) const {
    return load_pack_if<V>(tap.is_inside, images + (plane + tap.offset), T());
  }

  Values<Wide<T>, V> operator()(const Tap<Wide<T>, Index>& tap) const {
    return (kAreFew ? packs[tap.number] : fetch(tap)).widened();
  }
};

// Calls add(address, terms) with each cell's share of `values`.
template <class S, class Index, class A, int V, class Add>
inline void spread(const Stencil<S, Index>& stencil, A* plane, const Values<A, V>& values,
                   Add add) {
  stencil.for_each([&](auto tap) {
    auto terms = values;
    for (int v = 0; v < V; ++v) terms[v] *= tap.weight;
    if (tap.is_inside) add(plane + tap.offset, terms);
  });
}

// Both are over the result, the images, and then the grid and its gradient.
template <int Rank>
using Points = Walk<Rank, 4>;
using Channels = Walk<1, 2>;

// Goes over this lane's packs of a point. It calls fetch(offsets), and then use(offsets, what was
// fetched), with offsets in the result and the images. If `Count` is not 0, a single lane has that
// many packs, and fetches them all first.
template <bool Across, int Count, class Index, class Fetch, class Use>
inline void for_each_pack(const Values<Index, 4>& base, const Channels& channels, Fetch fetch,
                          Use use) {
  auto offsets = [&](Index c) {
    auto at = channels.offsets(c);
    return Values<Index, 2>{base[0] + at[0], base[1] + at[1]};
  };
  if constexpr (Count) {
    decltype(fetch(offsets(0))) fetched[Count];
#pragma unroll
    for (int c = 0; c < Count; ++c) fetched[c] = fetch(offsets(c));
#pragma unroll
    for (int c = 0; c < Count; ++c) use(offsets(c), fetched[c]);
  } else {
#pragma unroll 1
    for (Index c = Team<Across>::lane(); c < Index(channels.size); c += Team<Across>::lanes()) {
      use(offsets(c), fetch(offsets(c)));
    }
  }
}

template <class T, class S, bool Across, int V, int Count, int Rank, class Index>
__global__ void __launch_bounds__(kBlock)
    forward(const T* __restrict__ x, const typename S::Coordinate* __restrict__ grid,
            T* __restrict__ y, Scale, S sampler, Points<Rank> points, Channels channels) {
  Index point = Team<Across>::template item<Index>();
  if (point >= Index(points.size)) return;
  auto base = points.offsets(point);
  Stencil<S, Index> stencil(sampler, grid + base[2]);
  auto fetch = [&](auto at) { return Neighbours<T, V, S, Index>::of(stencil, x, at[1]); };
  for_each_pack<Across, Count>(base, channels, fetch, [&](auto at, const auto& near) {
    store(y + at[0], stencil.template mix<V, false>([&](auto tap) { return near(tap); }));
  });
}

template <class A>
inline void add_atomically(A* sum, const Values<A, 1>& term) {
  atomicAdd(sum, term[0]);
}

#if __CUDA_ARCH__ >= 900
inline void add_atomically(float* sums, const Values<float, 2>& terms) {
  atomicAdd(reinterpret_cast<float2*>(sums), float2{terms[0], terms[1]});
}

inline void add_atomically(float* sums, const Values<float, 4>& terms) {
  atomicAdd(reinterpret_cast<float4*>(sums), float4{terms[0], terms[1], terms[2], terms[3]});
}
#endif

// dx, if it is wanted, starts as zeros and has the strides of x. Atomics are slow unless
// neighbouring threads add to neighbouring addresses. So where a point's few channels lie together
// and it has one lane, the block `Regroups` to add them: a thread then takes one channel of a point
// at a time.
template <class T, class S, bool Across, int V, int Count, int Rank, class Index, bool WantsData,
          bool Regroups, bool WantsGrid, Blend blend>
__global__ void __launch_bounds__(kBlock)
    backward(const T* __restrict__ dy, const T* x, const typename S::Coordinate* grid, Wide<T>* dx,
             typename S::Coordinate* dgrid, Scale scale, S sampler, Points<Rank> points,
             Channels channels, int64 dgrid_stride) {
  using A = Wide<T>;
  using Near = Neighbours<T, V, S, Index>;
  wait_for_turn();
  auto add = [](A* to, auto terms) { add_atomically(to, terms); };
  Index point = Team<Across>::template item<Index>();
  bool live = point < Index(points.size);
  auto base = points.offsets(live ? point : 0);
  Stencil<S, Index> stencil(sampler, grid + base[2]);
  if constexpr (Regroups) {
    __shared__ struct {
      Spot<A, Index, S::dims> spot;
      Index dy, dx;
    } found[kBlock];
    constexpr int kUnrolled = S::taps == 1 ? 4 : 1;
    int thread = Across ? threadIdx.x : threadIdx.y;
    found[thread] = {stencil, base[0], base[1]};
    __syncthreads();
    int count = min(Index(points.size) - (point - thread), Index(kBlock)) * int(channels.size);
#pragma unroll kUnrolled
    for (int number = thread; number < count; number += kBlock) {
      int which = number, c = channels.axis[0].size.peel(which);
      auto at = channels.offsets(Index(c));
      const auto& other = found[which];
      spread(Stencil<S, Index>(sampler, other.spot), dx + (other.dx + at[1]),
             load<V>(dy + (other.dy + at[0])), add);
    }
    if (!WantsGrid) return;
  }
  struct Fetched {
    Pack<T, V> dy;
    Near near;
  };
  auto fetch = [&](auto at) {
    Fetched fetched = {load_pack<V>(dy + at[0])};
    if constexpr (WantsGrid) fetched.near = Near::of(stencil, x, at[1]);
    return fetched;
  };
  Values<A, S::dims> sums = {};
  for_each_pack<Across, Count>(base, channels, fetch, [&](auto at, const Fetched& fetched) {
    auto slopes = fetched.dy.widened();
    if constexpr (WantsGrid) {
      auto mixed = stencil.template mix<1, true>([&](auto tap) {
        auto cell = fetched.near(tap);
        Values<A, 1> product = {slopes[0] * cell[0]};
        for (int v = 1; v < V; ++v) product[0] += slopes[v] * cell[v];
        return product;
      });
      for (int a = 0; a < S::dims; ++a) sums[a] += mixed[1 + a];
    }
    if constexpr (WantsData && !Regroups) {
      if (live) spread(stencil, dx + at[1], slopes, add);
    }
  });
  if (!WantsGrid) return;
  if (!Count) sums = Team<Across>::reduce_each(sums, Add());
  if (!live || Team<Across>::lane()) return;
  for (int a = 0; a < S::dims; ++a) {
    auto slope = Values<A, 1>::all(sums[a] * stencil.gain[a]);
    scale.store<blend>(dgrid + (base[3] + a * dgrid_stride), slope);
  }
}

template <class T, class S, int Rank>
__global__ void scatter_in_order(const T* dy, const typename S::Coordinate* grid, Wide<T>* dx,
                                 Scale, S sampler, Points<Rank> points, Channels channels,
                                 int64 per_image) {
  int64 n = thread_number<int64>();
  auto plane = channels.offsets(channels.axis[0].size.peel(n));
  for (int64 point = n * per_image; point < min((n + 1) * per_image, points.size); ++point) {
    auto base = points.offsets(point);
    spread(Stencil<S, int64>(sampler, grid + base[2]), dx + base[1] + plane[1],
           load<1>(dy + base[0] + plane[0]), [](Wide<T>* sum, auto terms) { *sum += terms[0]; });
  }
}

// Along each axis, the first taps that have a cell of the image among theirs start at 1 - taps.
template <class S, class Index>
inline Index group_of(const S& sampler, Index n, const Values<Index, S::dims>& low) {
  for (int a = S::dims - 1; a >= 0; --a)
    n = n * Index(sampler.side[a].size + S::taps - 1) + low[a] + S::taps - 1;
  return n;
}

template <class S, class Place, int Rank, class Index>
__global__ void find_groups(const typename S::Coordinate* grid, Place* groups, Scale, S sampler,
                            Points<Rank> points, Divisor per_image) {
  Index point = thread_number<Index>();
  if (point >= Index(points.size)) return;
  Stencil<S, Index> stencil(sampler, grid + points.offsets(point)[2]);
  Values<Index, S::dims> low;
  bool is_near = !stencil.is_lost;
  for (int a = 0; a < S::dims; ++a) {
    low[a] = min(max(stencil.low[a], Index(1 - S::taps)), stencil.size(a) - 1);
    is_near &= S::edge != Edge::zeros || low[a] == stencil.low[a];
  }
  groups[point] = is_near ? group_of(sampler, per_image.quotient(point), low) : -1;
}

// A thread takes `Planes` packs of channels, which share the work of finding the points.
template <class T, class S, class Place, Blend blend, int Planes, int Rank, class Cells>
__global__ void gather(const T* dy, const typename S::Coordinate* grid, const Place* starts,
                       const Place* order, T* dx, Scale scale, S sampler, Points<Rank> points,
                       Cells cells, int64 channels, int64 dy_stride, Strides<S::dims> strides) {
  using A = Wide<T>;
  using Index = typename Cells::index;
  constexpr int V = Cells::width, kTaps = S::taps;
  cells.mine([&](auto cell) {
    cell.c *= Planes;
    Index last = Index(channels) - 1 - cell.c;
    auto here = [&](int a) { return cell.at[S::dims - 1 - a]; };
    Values<A, V> sums[Planes] = {};
#pragma unroll 1
    for (int row = 0; row < S::cells / kTaps; ++row) {
      // Groups that differ only along x are neighbours, so their points are one run.
      Values<Index, S::dims> low = {here(0) + 1 - kTaps, here(1) - row % kTaps};
      if constexpr (S::dims == 3) low[2] = here(2) - row / kTaps;
      const Place* bounds = starts + group_of(sampler, cell.n, low);
      for (Place i = bounds[0], end = bounds[kTaps]; i < end; ++i) {
        auto base = points.offsets(Index(order[i]));
        Stencil<S, Index> stencil(sampler, grid + base[2]);
        A weight = 1;
        for (int a = 0; a < S::dims; ++a) {
          A share = 0;
          for (int k = 0; k < kTaps; ++k) {
            if (stencil.place(a, k) == here(a)) share += stencil.weight(a, k);
          }
          weight *= share;
        }
#pragma unroll
        for (int p = 0; p < Planes; ++p) {
          auto slopes = load<V>(dy + (base[0] + (cell.c + min(Index(p), last)) * Index(dy_stride)));
          for (int v = 0; v < V; ++v) sums[p][v] += weight * slopes[v];
        }
      }
    }
#pragma unroll
    for (int p = 0; p < Planes; ++p) {
      if (p <= last)
        scale.store<blend>(dx + (cell.offset(strides) + p * Index(strides.c)), sums[p]);
    }
  });
}
