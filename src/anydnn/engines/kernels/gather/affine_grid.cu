// The grid of an affine map, and what each of its rows adds to the gradient of the map.
//
// A warp has one row of the grid, and its lanes divide the points.
#include "teams.cuh"

// The coordinate of cell i is (2 * i + 1 - size) * per_span.
struct Side {
  Divisor size;
  int64 stride;  // in the grid
  Real per_span;

  template <class A>
  A coordinate(int64 i) const {
    return A(2 * i + 1 - size.value) * per_span.as<A>();
  }
};

template <int Dims>
struct Rows {
  int64 count;
  Side side[Dims];  // x, y and then z
  int64 n, axis;    // the grid's other strides
};

template <class A, int Dims>
struct Row {
  int64 image, offset = 0;
  A shared[Dims];  // by all of its points: y, any z, and 1

  Row(const Rows<Dims>& rows, int64 number) : image(number) {
    for (int a = 1; a < Dims; ++a) {
      const Side& side = rows.side[a];
      int64 i = side.size.peel(image);
      shared[a - 1] = side.coordinate<A>(i), offset += i * side.stride;
    }
    shared[Dims - 1] = 1, offset += image * rows.n;
  }
};

// With V = 2, the two coordinates of a point are one pack.
template <class T, int Dims, int V>
__global__ void __launch_bounds__(kBlock)
    forward(const T* theta, T* grid, Scale, Rows<Dims> rows, Values<int64, 3> theta_strides) {
  using A = Wide<T>;
  int64 number = Team<false>::item<int64>();
  if (number >= rows.count) return;
  Row<A, Dims> row(rows, number);
  A slope[Dims], shift[Dims] = {};
  for (int a = 0; a < Dims; ++a) {
    const T* terms = theta + row.image * theta_strides[0] + a * theta_strides[1];
    slope[a] = widen(terms[0]);
    for (int b = 0; b < Dims; ++b)
      shift[a] += widen(terms[(b + 1) * theta_strides[2]]) * row.shared[b];
  }
  const Side& x = rows.side[0];
  for (int64 w = threadIdx.x; w < x.size.value; w += blockDim.x) {
    for (int a = 0; a < Dims; a += V) {
      Values<A, V> point;
      for (int v = 0; v < V; ++v) point[v] = slope[a + v] * x.coordinate<A>(w) + shift[a + v];
      store(grid + (row.offset + w * x.stride + a * rows.axis), point);
    }
  }
}

// `shares` is packed.
template <class T, int Dims, int V>
__global__ void __launch_bounds__(kBlock)
    backward(const T* dgrid, Wide<T>* shares, Scale, Rows<Dims> rows) {
  using A = Wide<T>;
  int64 number = Team<false>::item<int64>();
  Row<A, Dims> row(rows, number);
  const Side& x = rows.side[0];
  Sum<A> tilted[Dims], plain[Dims];
  int64 end = number < rows.count ? x.size.value : 0;
#pragma unroll 4
  for (int64 w = threadIdx.x; w < end; w += blockDim.x) {
    for (int a = 0; a < Dims; a += V) {
      auto slopes = load<V>(dgrid + (row.offset + w * x.stride + a * rows.axis));
      for (int v = 0; v < V; ++v) {
        tilted[a + v].add(slopes[v] * x.coordinate<A>(w));
        plain[a + v].add(slopes[v]);
      }
    }
  }
#pragma unroll
  for (int a = 0; a < Dims; ++a) {
    A by_x = Team<false>::reduce(tilted[a].total, Add());
    A by_one = Team<false>::reduce(plain[a].total, Add());
    if (number < rows.count && !threadIdx.x) {
      A* share = shares + (Dims + 1) * (Dims * number + a);
      share[0] = by_x;
      for (int b = 0; b < Dims; ++b) share[b + 1] = by_one * row.shared[b];
    }
  }
}
