// What the normalisation kernels share: their operands, and the statistics of a group.
#pragma once
#include "moments.cuh"
#include "teams.cuh"

// The columns of every walk, in the order of `Operands`. A tensor that is absent is null.
namespace of {
enum {
  x,
  residual,
  dy,
  out,  // y or dx
  dresidual,
  signs,
  mean,
  variance,  // only written
  spread,    // 1 / sqrt(variance + eps) if `is_inverted`, and otherwise the variance
  scale,
  bias,
  dscale,
  dbias,
  running_mean,
  running_var,
  momentum,
  partials,
  sums,
  count
};
}

// Sums of a gradient, and of its product with the normalised input.
template <class A>
struct alignas(2 * sizeof(A)) Sums {
  A plain, product;

  Sums operator+(const Sums& other) const { return {plain + other.plain, product + other.product}; }
  Sums operator*(A weight) const { return {plain * weight, product * weight}; }
};

struct Constants {
  Real eps, coef;
  Real share, unbiased;  // 1 / n and n / (n - 1), for groups of n
  int64 centered, is_inverted;
  int64 blend_dx, blend_dresidual, blend_dscale, blend_dbias;
};

template <class A>
inline A inverse_deviation(A spread, const Constants& k) {
  return k.is_inverted ? spread : rsqrt(spread + k.eps.as<A>());
}

// find(gain), at a gain that keeps the moments of data of type T in range. any(flag) is a vote of
// all the threads that wait for each other in `find`.
template <class T, class Find, class Any>
inline Moments<Wide<T>> in_range(const Constants& k, Find find, Any any) {
  using A = Wide<T>;
  Moments<A> kept;
  Range<A>::search([&](A gain) {
    Moments<A> found = find(gain);
    found.gain = gain;
    if (gain == 1 || gain == kept.gain) kept = found;
    if constexpr (same<T, float16>) return false;
    if (gain != 1) return any(kept.gain > 1);
    // Beside a larger mean, so small a variance is exactly 0.
    bool is_tiny = found.squares < (Range<A>::tiny - k.eps.as<A>()) * found.count &&
                   fabs(found.mean) < A(0x1p-6);
    kept.gain = !isfinite(found.squares) ? Range<A>::down : is_tiny ? Range<A>::up : 1;
    return any(kept.gain != 1);
  });
  return kept;
}

template <class A>
struct Statistics {
  A mean, inverse;
  A gained_variance, unit;  // the variance need not fit, so it stays in this unit, squared

  Statistics(Moments<A> moments, const Constants& k) {
    unit = Range<A>::reciprocal(moments.gain);
    mean = moments.mean * unit;
    gained_variance = moments.squares * k.share.as<A>();
    A eps = k.eps.as<A>();
    if (moments.gain != 1) {
      // A constant group is left with eps alone, which a small gain would wipe out.
      if (gained_variance == 0 && moments.gain < 1) moments.gain = 1;
      eps = k.eps.as_double * moments.gain * moments.gain;
    }
    inverse = rsqrt(gained_variance + eps) * moments.gain;
    // The deviation is subnormal, or nearly so. Making that right would slow every element.
    if (isinf(4 * inverse)) inverse = infinity<A>() - infinity<A>();
  }

  template <class B>
  B variance_times(B factor) const {
    return gained_variance * factor * unit * unit;
  }
};

// (x - mean) * inverse. It takes half the difference, which cannot overflow.
template <class A>
struct Standard {
  A less_half_mean, twice_inverse;

  static Standard of(A mean, A inverse) { return {mean * A(-0.5), 2 * inverse}; }
  A operator()(A x) const { return fma(x, A(0.5), less_half_mean) * twice_inverse; }
};

// Blending is rare and costs one uniform branch, so it is not worth kernels of its own.
template <class T, class A, int V>
inline void put(Scale call, int64 blend, T* address, const Values<A, V>& values) {
  if (Blend(blend) == Blend::none) {
    store(address, values);
  } else if (Blend(blend) == Blend::scale) {
    call.store<Blend::scale>(address, values);
  } else {
    call.store<Blend::accumulate>(address, values);
  }
}

template <class Data, class Parameter, class Statistic, class Running, class Momentum>
struct Operands {
  using T = Data;
  using P = Parameter;
  using A = Wide<T>;

  const T *x, *residual, *dy;
  T *out, *dresidual;
  uint8* signs;
  Statistic* mean;
  double* variance;
  Statistic* spread;
  const Parameter *scale, *bias;
  Parameter *dscale, *dbias;
  Running *running_mean, *running_var;
  const Momentum* momentum;  // if null, the call's alpha
  void* partials;
  Sums<A>* sums;

  // Stores a group's statistics, and moves the running ones.
  template <class At>
  void record(const At& at, const Statistics<A>& found, Scale call, const Constants& k) const {
    if (mean) mean[at[of::mean]] = narrow<Statistic>(found.mean);
    if (variance) variance[at[of::variance]] = found.variance_times(1.0);
    if (spread) spread[at[of::spread]] = narrow<Statistic>(found.inverse);
    if (!running_mean) return;
    A weight = momentum ? A(widen(*momentum)) : A(call.alpha);
    auto move = [&](Running& old, A share) {
      old = narrow<Running>((1 - weight) * widen(old) + share);
    };
    move(running_mean[at[of::running_mean]], weight * found.mean);
    move(running_var[at[of::running_var]], found.variance_times(weight * k.unbiased.as<A>()));
  }

  template <class At>
  void record(const At& at, Sums<A> totals, Scale call, const Constants& k) const {
    using One = Values<A, 1>;
    if (dscale) put(call, k.blend_dscale, dscale + at[of::dscale], One::all(totals.product));
    if (dbias) put(call, k.blend_dbias, dbias + at[of::dbias], One::all(totals.plain));
  }
};

// dx = inverse * (dz * scale + offset + slope * normalised x). `sums` are of dz * scale.
template <class A>
struct Pull {
  A offset, slope;

  Pull(Sums<A> sums, const Constants& k) {
    offset = k.centered ? sums.plain * -k.share.as<A>() : 0;
    slope = sums.product * -k.share.as<A>();
  }
};
