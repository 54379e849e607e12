// Samples images bilinearly at the points of a grid, and the two gradients of that.
//
// Teams as in teams.cuh: an item is a point, and the lanes divide the channels, in packs of V.
// `backward` gives either gradient or both, that of the images with atomics. Two others give that
// one with the same bits on every run: `gather` has a thread for each cell and needs the points
// grouped by the cell at their top left, and `scatter_in_order` has a thread for each plane.
#include "images.cuh"
#include "teams.cuh"

// Along one axis of the images, coordinate g is at g * scale + centre.
struct Side {
  int64 size, stride;
  Real scale, centre;
};

struct Sampler {
  Side side[2];  // x, then y
  int64 grid_stride;
};

// The four cells around a point, numbered in row-major order.
template <class A, class Index>
struct Corners {
  Index low[2];
  A rest[2];
  const Sampler& sampler;

  template <class T>
  Corners(const Sampler& sampler, const T* point) : sampler(sampler) {
    A given[] = {widen(point[0]), widen(point[sampler.grid_stride])};
    bool is_lost = given[0] != given[0] || given[1] != given[1];
    for (int a = 0; a < 2; ++a) {
      const Side& side = sampler.side[a];
      A at = fma(given[a], side.scale.as<A>(), side.centre.as<A>());
      // All that lies this far out is alike, and fits an integer.
      at = is_lost ? -2 : fmin(fmax(at, A(-2)), A(Index(side.size)) * A(1.001));
      low[a] = floor(at);
      rest[a] = is_lost ? given[0] + given[1] : at - floor(at);
    }
  }

  Index place(int corner, int a) const { return low[a] + (corner >> a & 1); }

  bool is_inside(int corner) const {
    auto fits = [&](int a) {
      Index i = place(corner, a), size = sampler.side[a].size;
      return sizeof(Index) == 4 ? uint32(i) < uint32(size) : uint64(i) < uint64(size);
    };
    return fits(0) & fits(1);
  }

  Index offset(int corner) const {
    return place(corner, 0) * Index(sampler.side[0].stride) +
           place(corner, 1) * Index(sampler.side[1].stride);
  }

  A weight(int corner, int a) const { return corner >> a & 1 ? rest[a] : 1 - rest[a]; }
  A weight(int corner) const { return weight(corner, 0) * weight(corner, 1); }

  template <int V, class T>
  Values<Pack<T, V>, 4> read(const T* images, Index plane) const {
    Values<Pack<T, V>, 4> packs;
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      const T* address = images + (plane + offset(corner));
      packs[corner] = load_pack_if<V>(is_inside(corner), address, T());
    }
    return packs;
  }

  template <int V, class Add>
  void spread(A* plane, const Values<A, V>& values, Add add) const {
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      auto terms = values;
      for (int v = 0; v < V; ++v) terms[v] *= weight(corner);
      if (is_inside(corner)) add(plane + offset(corner), terms);
    }
  }
};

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

template <class T, bool Across, int V, int Count, int Rank, class Index>
__global__ void __launch_bounds__(kBlock)
    forward(const T* __restrict__ x, const T* __restrict__ grid, T* __restrict__ y, Scale,
            Sampler sampler, Points<Rank> points, Channels channels) {
  using A = Wide<T>;
  Index point = Team<Across>::template item<Index>();
  if (point >= Index(points.size)) return;
  auto base = points.offsets(point);
  Corners<A, Index> corners(sampler, grid + base[2]);
  auto fetch = [&](auto at) { return corners.template read<V>(x, at[1]); };
  for_each_pack<Across, Count>(base, channels, fetch, [&](auto at, const auto& cells) {
    auto sum = Values<A, V>::all(0);
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      for (int v = 0; v < V; ++v) sum[v] += corners.weight(corner) * widen(cells[corner].at[v]);
    }
    store(y + at[0], sum);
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

// dx, if it is wanted, starts as zeros and has the strides of x.
template <class T, bool Across, int V, int Count, int Rank, class Index, bool WantsData,
          bool WantsGrid, Blend blend>
__global__ void __launch_bounds__(kBlock)
    backward(const T* dy, const T* x, const T* grid, Wide<T>* dx, T* dgrid, Scale scale,
             Sampler sampler, Points<Rank> points, Channels channels, int64 dgrid_stride) {
  using A = Wide<T>;
  Index point = Team<Across>::template item<Index>();
  bool live = point < Index(points.size);
  auto base = points.offsets(live ? point : 0);
  Corners<A, Index> corners(sampler, grid + base[2]);
  struct Fetched {
    Pack<T, V> dy;
    Values<Pack<T, V>, 4> cells;
  };
  auto fetch = [&](auto at) {
    Fetched fetched = {load_pack<V>(dy + at[0])};
    if constexpr (WantsGrid) fetched.cells = corners.template read<V>(x, at[1]);
    return fetched;
  };
  A products[4] = {};
  for_each_pack<Across, Count>(base, channels, fetch, [&](auto at, const Fetched& fetched) {
    auto slopes = fetched.dy.widened();
    if constexpr (WantsData) {
      if (live) corners.spread(dx + at[1], slopes, [](A* to, auto t) { add_atomically(to, t); });
    }
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      for (int v = 0; v < V; ++v)
        products[corner] += slopes[v] * widen(fetched.cells[corner].at[v]);
    }
  });
  if (!WantsGrid) return;
  Values<A, 2> sums = {};
  for (int a = 0; a < 2; ++a) {
    for (int corner = 0; corner < 4; ++corner) {
      A product = corner >> a & 1 ? products[corner] : -products[corner];
      sums[a] += product * corners.weight(corner, !a);
    }
  }
  if (!Count)
    sums = Team<Across>::reduce(
        sums, [](auto a, auto b) { return Values<A, 2>{a[0] + b[0], a[1] + b[1]}; });
  if (!live || Team<Across>::lane()) return;
  for (int a = 0; a < 2; ++a) {
    auto slope = Values<A, 1>::all(sums[a] * sampler.side[a].scale.as<A>());
    scale.store<blend>(dgrid + (base[3] + a * dgrid_stride), slope);
  }
}

template <class T, int Rank>
__global__ void scatter_in_order(const T* dy, const T* grid, Wide<T>* dx, Scale, Sampler sampler,
                                 Points<Rank> points, Channels channels, int64 per_image) {
  using A = Wide<T>;
  int64 n = thread_number<int64>();
  auto plane = channels.offsets(channels.axis[0].size.peel(n));
  for (int64 point = n * per_image; point < min((n + 1) * per_image, points.size); ++point) {
    auto base = points.offsets(point);
    Corners<A, int64>(sampler, grid + base[2])
        .spread(dx + base[1] + plane[1], load<1>(dy + base[0] + plane[0]),
                [](A* sum, auto terms) { *sum += terms[0]; });
  }
}

// The top left corners that have a cell of the image beside them start at (-1, -1).
template <class Index>
inline Index group_of(const Sampler& sampler, Index n, Index y, Index x) {
  return (n * Index(sampler.side[1].size + 1) + y + 1) * Index(sampler.side[0].size + 1) + x + 1;
}

template <class T, class Place, int Rank, class Index>
__global__ void find_groups(const T* grid, Place* groups, Scale, Sampler sampler,
                            Points<Rank> points, Divisor per_image) {
  Index point = thread_number<Index>();
  if (point >= Index(points.size)) return;
  Corners<Wide<T>, Index> corners(sampler, grid + points.offsets(point)[2]);
  bool is_near =
      corners.is_inside(0) || corners.is_inside(1) || corners.is_inside(2) || corners.is_inside(3);
  Index n = per_image.quotient(point);
  groups[point] = is_near ? group_of(sampler, n, corners.low[1], corners.low[0]) : -1;
}

// A thread takes `Planes` packs of channels, which share the work of finding the points.
template <class T, class Place, Blend blend, int Planes, int Rank, class Cells>
__global__ void gather(const T* dy, const T* grid, const Place* starts, const Place* order, T* dx,
                       Scale scale, Sampler sampler, Points<Rank> points, Cells cells,
                       int64 channels, int64 dy_stride, Strides<2> strides) {
  using A = Wide<T>;
  using Index = typename Cells::index;
  constexpr int V = Cells::width;
  cells.mine([&](auto cell) {
    cell.c *= Planes;
    Index last = Index(channels) - 1 - cell.c;
    Values<A, V> sums[Planes] = {};
    for (int row = 0; row < 2; ++row) {
      // Of two neighbouring groups, the first has this cell on its right.
      const Place* bounds = starts + group_of(sampler, cell.n, cell.at[0] - row, cell.at[1] - 1);
      for (Place i = bounds[0], middle = bounds[1], end = bounds[2]; i < end; ++i) {
        auto base = points.offsets(Index(order[i]));
        A weight = Corners<A, Index>(sampler, grid + base[2]).weight(2 * row + (i < middle));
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
