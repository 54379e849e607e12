// Filters by their definition: a thread takes one cell, and reads its window from global memory.
//
// Each walk gives offsets in two or three tensors, and then the cell's three coordinates.
#include "windows.cuh"

struct Window {
  Axis axis[3];
  Taps taps;

  // Calls visit(number, weight, input) for each tap whose weight is not 0. It stops after a row of
  // taps if is_done().
  template <class X, class A, class Weights, class Index, class Visit, class Test>
  void for_each_tap(const X* x, const Weights& w, const Index* at, A cval, Visit visit,
                    Test is_done) const {
    auto place = [&](int a, int k) { return at[a] + k - Index(axis[a].before); };
    int width = axis[2].taps;
    for (int kz = 0, number = 0; kz < int(axis[0].taps); ++kz) {
      Index i = axis[0].source(place(0, kz));
      for (int ky = 0; ky < int(axis[1].taps); ++ky, number += width) {
        Index j = axis[1].source(place(1, ky));
        auto visit_row = [&](auto cell) {
#pragma unroll 4
          for (int kx = 0; kx < width; ++kx) {
            auto weight = weight_at<A>(w, taps.offset(kz, ky, kx));
            A value = cell(kx);
            if (weight != 0) visit(number + kx, weight, value);
          }
        };
        if (i < 0 || j < 0) {
          visit_row([&](Index) { return cval; });
        } else {
          const X* line = x + (i * Index(axis[0].x_stride) + j * Index(axis[1].x_stride));
          axis[2].with_cells(line, place(2, 0), Index(width), cval, visit_row);
        }
        if (is_done()) return;
      }
    }
  }

  // Whether a weight in this thread's share is 0. A block's threads together see them all.
  template <class A, class Weights>
  bool sees_zero(const Weights& w) const {
    int width = axis[2].taps, height = axis[1].taps;
    bool found = false;
    for (int tap = threadIdx.x; tap < width * height * int(axis[0].taps); tap += blockDim.x) {
      int row = tap / width;
      found |= weight_at<A>(w, taps.offset(row / height, row % height, tap % width)) == 0;
    }
    return found;
  }
};

// If there are `estimates`, they are taken as they are where they are finite, or if no weight is 0.
template <class X, class Y, class A, Reduction kind, class Weights, int Rank, class Index>
__global__ void cellwise(const X* x, const __grid_constant__ Weights w, const A* estimates, Y* y,
                         Scale, A cval, Window window, Finish finish, Walk<Rank, 6> walk) {
  Index number = thread_number<Index>();
  bool exists = number < Index(walk.size);
  auto at = walk.offsets(exists ? number : 0);
  A result = estimates ? estimates[at[1]] : A(0);
  bool is_doubtful = !estimates || result - result != 0;
  if (estimates && __syncthreads_or(is_doubtful)) {
    is_doubtful &= __syncthreads_or(window.sees_zero<A>(w)) != 0;
  }
  if (!exists) return;
  if (is_doubtful) {
    result = neutral<kind, A>();
    auto add = [&](int, auto weight, A value) { result = add_tap<kind>(result, weight, value); };
    auto stays_nan = [&] { return !is_complex<A> && result != result; };
    window.for_each_tap(x + at[0], w, &at[3], cval, add, stays_nan);
  }
  y[at[2]] = finish.element<Y, kind>(result);
}

// The number of the first tap that holds each window's extreme.
template <class X, Reduction kind, class Weights, int Rank, class Index>
__global__ void winners(const X* x, const __grid_constant__ Weights w, int* winners, Scale,
                        Wide<X> cval, Window window, Walk<Rank, 5> walk) {
  Index number = thread_number<Index>();
  if (number >= Index(walk.size)) return;
  auto at = walk.offsets(number);
  Wide<X> best = 0;
  int winner = -1;
  auto compare = [&](int tap, Wide<X>, Wide<X> value) {
    if (winner < 0 || beats<kind>(value, best)) best = value, winner = tap;
  };
  window.for_each_tap(x + at[0], w, &at[2], cval, compare, [&] { return best != best; });
  winners[at[1]] = winner;
}

// A thread takes a cell of the padded input, and sums the gradients of the windows that it won.
// The window's strides are those of `winners` and of `dy`.
template <class T, class A, int Rank, class Index>
__global__ void shares(const int* winners, const T* dy, A* dx, Scale, Window window,
                       Walk<Rank, 6> walk) {
  Index number = thread_number<Index>();
  if (number >= Index(walk.size)) return;
  auto at = walk.offsets(number);
  const Axis &z = window.axis[0], &y = window.axis[1], &x = window.axis[2];
  auto first = [&](int a) { return max(at[3 + a] - Index(window.axis[a].outputs) + 1, Index(0)); };
  auto stop = [&](int a) { return min(at[3 + a] + 1, Index(window.axis[a].taps)); };
  Wide<A> sum = 0;
  for (Index kz = first(0); kz < stop(0); ++kz) {
    for (Index ky = first(1); ky < stop(1); ++ky) {
      for (Index kx = first(2); kx < stop(2); ++kx) {
        Index i = at[3] - kz, j = at[4] - ky, k = at[5] - kx;
        Index won = at[0] + i * Index(z.x_stride) + j * Index(y.x_stride) + k * Index(x.x_stride);
        if (winners[won] != (kz * Index(y.taps) + ky) * Index(x.taps) + kx) continue;
        sum += widen(
            dy[at[1] + i * Index(z.y_stride) + j * Index(y.y_stride) + k * Index(x.y_stride)]);
      }
    }
  }
  dx[at[2]] = narrow<A>(sum);
}
