// The cells that bear on a point of a sampling grid, and their weights.
//
// Axes are in the order of a point's coordinates: x, y and then z. Along each there are `Taps`
// neighbouring cells: 1 for the nearest, 2 for linear and 4 for cubic interpolation.
#pragma once
#include "indexing.cuh"
#include "integers.cuh"

enum class Edge { zeros, replicate, reflect };

// `G` is the type of the grid.
template <class G, int Dims, int Taps, Edge kEdge>
struct Sampler {
  // Coordinate g is at g * scale + centre.
  struct {
    int64 size, stride;
    Real scale, centre;
  } side[Dims];
  int64 grid_stride, is_aligned;

  using Coordinate = G;
  static constexpr int dims = Dims, taps = Taps, cells = Taps * Taps * (Dims == 3 ? Taps : 1);
  static constexpr Edge edge = kEdge;
};

// One cell of a stencil. They are numbered in row-major order.
template <class A, class Index>
struct Tap {
  int number;
  Index offset;
  bool is_inside;
  A weight;
};

// Where a point lies among the cells.
template <class A, class Index, int Dims>
struct Spot {
  Index low[Dims];  // the first tap
  A rest[Dims];     // how far past a cell the point is, or NaN
  bool is_lost;     // whether it has a NaN coordinate
};

template <class S, class Index, class A = Wide<typename S::Coordinate>>
struct Stencil : Spot<A, Index, S::dims> {
  using Base = Spot<A, Index, S::dims>;
  using Base::is_lost, Base::low, Base::rest;
  static constexpr int kDims = S::dims, kTaps = S::taps;
  // Past an edge, a cubic's taps are moved into the image one by one. Other points move whole.
  static constexpr bool kMovesTaps = kTaps == 4 && S::edge != Edge::zeros;
  static constexpr A kCubic = -0.75;

  const S& sampler;
  A gain[kDims];  // the slope of the point's place in its coordinate

  // Without `gain`.
  Stencil(const S& sampler, const Base& spot) : Base(spot), sampler(sampler) {}

  Stencil(const S& sampler, const typename S::Coordinate* point)
      : Stencil(sampler, point, sampler.grid_stride) {}

  Stencil(const S& sampler, const typename S::Coordinate* point, int64 stride) : sampler(sampler) {
    A given[kDims];
    is_lost = false;
    for (int a = 0; a < kDims; ++a) {
      given[a] = widen(point[a * stride]);
      gain[a] = sampler.side[a].scale.template as<A>();
      if (S::edge == Edge::reflect) {
        A near = fma(A(-4), rint(given[a] / 4), given[a]);  // this and the next are exact
        given[a] = fabs(near) > 1 ? copysign(A(2), near) - near : near;
        gain[a] = fabs(near) > 1 ? -gain[a] : gain[a];
      }
      is_lost |= given[a] != given[a];
    }
    for (int a = 0; a < kDims; ++a) locate(a, given[a]);
  }

  Index size(int a) const { return sampler.side[a].size; }

  Index place(int a, int k) const {
    Index i = low[a] + k;
    if (kMovesTaps && S::edge == Edge::reflect) {
      Index gap = !sampler.is_aligned, last = size(a) - 1;
      i = i < 0 ? -i - gap : i > last ? 2 * last + gap - i : i;
    }
    return kMovesTaps ? min(max(i, Index(0)), size(a) - 1) : i;
  }

  bool is_inside(int a, int k) const {
    if (kMovesTaps) return !is_lost;
    return is_below(place(a, k), size(a));
  }

  A weight(int a, int k) const {
    if (kTaps < 4) return k ? rest[a] : 1 - rest[a];
    A t = k < 2 ? rest[a] : 1 - rest[a], u = 1 - t;
    return k == 0 || k == 3 ? kCubic * t * u * u : u * (1 + t - (kCubic + 2) * t * t);
  }

  // That of `weight` in the point's place.
  A slope(int a, int k) const {
    if (kTaps < 4) return k ? 1 : -1;
    A t = k < 2 ? rest[a] : 1 - rest[a];
    A rise = k == 0 || k == 3 ? kCubic * (1 - t) * (1 - 3 * t)
                              : t * (3 * (kCubic + 2) * t - 2 * (kCubic + 3));
    return k < 2 ? rise : -rise;
  }

  // Calls visit(tap) for each cell.
  template <int Axis = kDims - 1, class Visit>
  void for_each(Visit visit, Tap<A, Index> tap = {0, 0, true, 1}) const {
    if constexpr (Axis < 0) {
      visit(tap);
    } else {
#pragma unroll unrolled(Axis)
      for (int k = 0; k < kTaps; ++k) for_each<Axis - 1>(visit, step(tap, Axis, k));
    }
  }

  // Interpolates the V values that read(tap) gives for each cell, one axis after another. With
  // `Slopes` there is one value, and its slope in each of the point's places follows it.
  template <int V, bool Slopes, int Axis = kDims - 1, class Read>
  auto mix(Read read, Tap<A, Index> tap = {0, 0, true, 1}) const {
    if constexpr (Axis < 0) {
      return read(tap);
    } else {
      constexpr int kInner = V + Slopes * Axis;
      Values<A, kInner + Slopes> sums = {};
#pragma unroll unrolled(Axis)
      for (int k = 0; k < kTaps; ++k) {
        auto inner = mix<V, Slopes, Axis - 1>(read, step(tap, Axis, k));
        for (int i = 0; i < kInner; ++i) sums[i] += weight(Axis, k) * inner[i];
        if constexpr (Slopes) sums[kInner] += slope(Axis, k) * inner[0];
      }
      return sums;
    }
  }

 private:
  // The 64 cells of a cubic in three dimensions would take too many registers at once.
  static constexpr int unrolled(int axis) { return axis == 2 && kTaps == 4 ? 1 : kTaps; }

  Tap<A, Index> step(const Tap<A, Index>& tap, int a, int k) const {
    return {tap.number * kTaps + k, tap.offset + place(a, k) * Index(sampler.side[a].stride),
            bool(tap.is_inside & is_inside(a, k)), tap.weight * weight(a, k)};
  }

  void locate(int a, A given) {
    const auto& side = sampler.side[a];
    A at = fma(given, side.scale.template as<A>(), side.centre.template as<A>());
    // Many usual grids lie next to halfway between cells, where rounding must not pick the side.
    if (kTaps == 1 && (same<A, double> || fabs(at - rint(at)) == A(0.5) || size(a) > 1 << 22)) {
      double scale = side.scale.as_double;
      settle(a, rint(__dmul_rn(given + 1.0, scale) + (side.centre.as_double - scale)));
    } else {
      settle(a, kTaps == 1 ? rint(at) : at);
    }
  }

  template <class R>
  void settle(int a, R at) {
    constexpr bool kIsHeld = S::edge != Edge::zeros && !kMovesTaps;
    // All that lies further out is alike, and what is left fits an integer.
    R least = kIsHeld ? 0 : -3, most = kIsHeld ? R(size(a) - 1) : floor(R(size(a)) * R(1.001)) + 2;
    if (at <= least || at >= most) gain[a] = 0;
    at = fmin(fmax(at, least), most);
    R cell = kTaps == 1 ? at : floor(at);
    Index whole = kIsHeld ? min(Index(cell), size(a) - 1) : Index(cell);
    low[a] = is_lost ? -kTaps : whole - (kTaps == 4);
    rest[a] = is_lost ? infinity<A>() * 0 : kTaps == 1 ? 0 : A(at - cell);
  }
};
