// The mean and variance of values that come in parts.
#pragma once
#include "ranges.cuh"

inline double inverse_count(double count) { return 1 / count; }
inline float inverse_count(float count) { return quick_reciprocal(count); }

// A count of values, their mean, and the sum of their squared deviations from it. The values were
// first multiplied by `gain`, as in ranges.cuh.
template <class A>
struct alignas(16) Moments {
  A count, mean, squares, gain;

  // Chan's formula, in which nothing cancels. The gains are equal, and left to the caller.
  Moments operator+(const Moments& other) const {
    A total = count + other.count, gap = other.mean - mean;
    A move = gap * (count ? other.count * inverse_count(total) : 1);
    return {total, mean + move, squares + other.squares + gap * count * move};
  }

  Moments with_gain(A wanted) const {
    A ratio = wanted * Range<A>::reciprocal(gain);
    return {count, mean * ratio, squares * ratio * ratio, wanted};
  }
};
