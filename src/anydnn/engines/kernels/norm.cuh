// What the normalisation kernels share: their operands, and the statistics of a group.
#pragma once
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
  variance,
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

// A count of values, their mean, and the sum of their squared deviations from it.
template <class A>
struct alignas(16) Moments {
  A count, mean, squares;

  // Chan's formula, in which nothing cancels.
  Moments operator+(const Moments& other) const {
    A total = count + other.count, gap = other.mean - mean;
    A move = gap * (other.count / fmax(total, A(1)));
    return {total, mean + move, squares + other.squares + gap * count * move};
  }
};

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
  int64 centered;
  int64 blend_dx, blend_dresidual, blend_dscale, blend_dbias;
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
  using A = Wide<T>;

  const T *x, *residual, *dy;
  T *out, *dresidual;
  uint8* signs;
  Statistic *mean, *variance;
  const Parameter *scale, *bias;
  Parameter *dscale, *dbias;
  Running *running_mean, *running_var;
  const Momentum* momentum;  // if null, the call's alpha
  void* partials;
  Sums<A>* sums;

  // Stores a group's statistics, and moves the running ones.
  template <class At>
  void record(const At& at, A new_mean, A new_variance, Scale call, const Constants& k) const {
    if (mean) {
      mean[at[of::mean]] = narrow<Statistic>(new_mean);
      variance[at[of::variance]] = narrow<Statistic>(new_variance);
    }
    if (!running_mean) return;
    A weight = momentum ? A(widen(*momentum)) : A(call.alpha);
    auto move = [&](Running& old, A value) {
      old = narrow<Running>((1 - weight) * widen(old) + weight * value);
    };
    move(running_mean[at[of::running_mean]], new_mean);
    move(running_var[at[of::running_var]], new_variance * k.unbiased.as<A>());
  }

  template <class At>
  void record(const At& at, Sums<A> totals, Scale call, const Constants& k) const {
    using One = Values<A, 1>;
    if (dscale) put(call, k.blend_dscale, dscale + at[of::dscale], One::all(totals.product));
    if (dbias) put(call, k.blend_dbias, dbias + at[of::dbias], One::all(totals.plain));
  }
};

template <class A>
inline A inverse_deviation(A variance, const Constants& k) {
  return rsqrt(variance + k.eps.as<A>());
}

// What a group's statistics add to dx: offset + slope * normalised x. `sums` are of dz * scale.
template <class A>
struct Pull {
  A offset, slope;

  Pull(Sums<A> sums, A inverse, const Constants& k) {
    A factor = -inverse * k.share.as<A>();
    offset = k.centered ? sums.plain * factor : 0;
    slope = sums.product * factor;
  }
};
