// What the filters share: boundaries, weights, the reductions, and the way into the result's type.
#pragma once
#include "complex.cuh"
#include "indexing.cuh"
#include "ptx_extremes.cuh"

enum class Reduction { sum, mean, max, min };

template <class T>
constexpr bool is_integer = !same<Wide<T>, float> && !same<T, double> && !is_complex<T>;

// What leaves any other value as it is.
template <Reduction kind, class A>
inline A neutral() {
  if constexpr (kind == Reduction::sum || kind == Reduction::mean) {
    return 0;
  } else if constexpr (is_integer<A>) {
    constexpr A least = A(-1) > A(0) ? A(0) : A(uint64(1) << (8 * sizeof(A) - 1));
    return kind == Reduction::max ? least : ~least;
  } else {
    return kind == Reduction::max ? -infinity<A>() : infinity<A>();
  }
}

// Whether `value` takes the place of `best`. NaN does so, and then stays.
template <Reduction kind, class A>
inline bool beats(A value, A best) {
  return best == best && !(kind == Reduction::max ? value <= best : value >= best);
}

template <Reduction kind, class A>
inline A combine(A a, A b) {
  if constexpr (kind == Reduction::sum || kind == Reduction::mean) {
    return a + b;
  } else if constexpr (same<A, float> && __CUDA_ARCH__ >= 800) {
    return kind == Reduction::max ? max_or_nan(a, b) : min_or_nan(a, b);
  } else {
    return beats<kind>(b, a) ? b : a;
  }
}

// From the reduction of a window to an element. An integer is truncated, and wraps around.
struct Finish {
  Real taps, share, margin;  // the last two are a nudge away from zero

  template <class Y, Reduction kind, class A>
  Y element(A value) const {
    if constexpr (kind == Reduction::mean) value = value / taps.as<Part<A>>();
    if constexpr (!is_integer<Y> || is_integer<A>) {
      return narrow<Y>(value);
    } else {
      if constexpr (kind == Reduction::sum) {
        value += value * share.as<A>() + copysign(margin.as<A>(), value);
      }
      if constexpr (same<Y, uint64>) return value < 0 ? Y(int64(value)) : Y(value);
      return same<A, float> ? Y(int(value)) : Y(int64(value));
    }
  }
};

// One axis of a window. Output o and tap k meet input o + k - before.
struct Axis {
  int64 inputs, outputs, taps, before;
  int64 period;  // 0 if the outside holds a constant, and -1 if it repeats the nearest input
  int64 mirror;  // in the second half of a period, a place and its source add up to this
  int64 x_stride, y_stride;

  // The input that a place holds, or -1 for the constant.
  template <class Index>
  Index source(Index place) const {
    Index n = inputs, cycle = period;
    if (place >= 0 && place < n) return place;
    if (cycle <= 0) return cycle == 0 ? -1 : place < 0 ? 0 : n - 1;
    place += place < 0 ? cycle : place >= cycle ? -cycle : 0;
    if (place < 0 || place >= cycle) place = (place % cycle + cycle) % cycle;
    return place < n ? place : Index(mirror) - place;
  }

  // Calls visit(cell), where cell(k) is the value at place `first` + k, for k below `count`. Away
  // from the ends that takes no branch, so the loads are in flight together.
  template <class A, class X, class Index, class Visit>
  void with_cells(const X* line, Index first, Index count, A cval, Visit visit) const {
    auto input = [&](Index i) { return A(widen(line[i * Index(x_stride)])); };
    if (first >= 0 && first + count <= Index(inputs)) {
      visit([&](Index k) { return input(first + k); });
    } else {
      visit([&](Index k) {
        Index i = source(first + k);
        return i < 0 ? cval : input(i);
      });
    }
  }
};

// The kinds of weights. With these two, every tap counts alike, or there is no such pass.
struct Uniform {
  const void* unused;
  int operator[](int64) const { return 1; }
};
struct Absent : Uniform {};

template <class W>
struct InMemory {
  const W* data;
  auto operator[](int64 i) const { return widen(data[i]); }
};

// They come with the launch.
template <class W, int N>
struct ByValue {
  W data[N];
  W operator[](int64 i) const { return data[i]; }
};

// A weight in the precision of A. A real one stays real.
template <class A, class Weights>
inline auto weight_at(const Weights& w, int64 offset) {
  if constexpr (is_complex<decltype(w[0])>) {
    return A(w[offset]);
  } else {
    return Part<A>(w[offset]);
  }
}

// Takes one more tap into a window's result.
template <Reduction kind, class A, class W>
inline A add_tap(A result, W weight, A value) {
  if constexpr (kind == Reduction::sum) {
    return add_product(result, weight, value);
  } else {
    return combine<kind>(result, value);
  }
}

// Where the weight of each tap lies.
struct Taps {
  int64 first, stride[3];

  int64 offset(int64 z, int64 y, int64 x) const {
    return first + z * stride[0] + y * stride[1] + x * stride[2];
  }
};

// Windows of `length` >= R cells that start at each of the first R cells, at a cost that does not
// depend on `length`. All of them hold cells R - 1 to `length` - 1, which reduce to `core`. Each
// adds a suffix of the cells before those, and a prefix of the cells after. Nothing is subtracted,
// so a NaN or a huge value stays in its own windows.
template <Reduction kind, int R, class A, class Index, class Read>
inline void add_windows(Values<A, R>& results, A core, Index length, Read cell) {
#pragma unroll
  for (int i = R - 1; i >= 0; --i) {
    if (i < R - 1) core = combine<kind>(core, cell(i));
    results[i] = combine<kind>(results[i], core);
  }
  A prefix = cell(length);
#pragma unroll
  for (int i = 1; i < R; ++i) {
    if (i > 1) prefix = combine<kind>(prefix, cell(length + i - 1));
    results[i] = combine<kind>(results[i], prefix);
  }
}
