// The activation functions and their derivatives. Comparisons are written so that NaN passes.
#pragma once
#include "numbers.cuh"

enum class Kind {
  identity,
  relu,
  clipped_relu,
  leaky_relu,
  elu,
  sigmoid,
  tanh,
  swish,
  gelu,
  gelu_tanh,
  softplus,
  hardsigmoid,
  hardswish,
  mish
};

inline double reciprocal(double x) { return 1 / x; }
inline float reciprocal(float x) { return quick_reciprocal(x); }

inline double logistic(double x) { return 1 / (1 + exp(-x)); }
inline float logistic(float x) { return quick_reciprocal(1 + expf(-x)); }

inline double normal_density(double x) { return 0.3989422804014327 * exp(-0.5 * x * x); }
inline float normal_density(float x) { return 0.39894228f * exp2f(-0.72134752f * x * x); }

inline double normal_cdf(double x) { return 0.5 * erfc(x * -0.7071067811865476); }

// With erfc, a pass over 16-bit data would be bound by arithmetic. This is a minimax fit to the
// ratio of the tail to the density. It is off by 3e-7 of itself up to 2, and 2e-6 beyond.
inline float normal_cdf(float x) {
  constexpr float kFit[] = {0.0912994949, -0.400987531, 0.527443932, -0.142050108,
                            0.325041758,  0.250016666,  0.302677723, 0.299872222};
  float t = quick_reciprocal(1 + 0.3f * fabsf(x)), ratio = kFit[0];
  for (int i = 1; i < sizeof(kFit) / sizeof(float); ++i) ratio = ratio * t + kFit[i];
  float tail = ratio * t * normal_density(x);
  return x < 0 ? tail : 1 - tail;
}

template <Kind kind>
struct Activation {
  Real coef;

  template <class A>
  A operator()(A x) const {
    A c = coef.as<A>();
    if constexpr (kind == Kind::identity) return x;
    if constexpr (kind == Kind::relu) return x < 0 ? 0 : x;
    if constexpr (kind == Kind::clipped_relu) return x < 0 ? 0 : x > c ? c : x;
    if constexpr (kind == Kind::leaky_relu) return x <= 0 ? times(c, x) : x;
    if constexpr (kind == Kind::elu) return x > 0 ? x : c * expm1(x);
    if constexpr (kind == Kind::sigmoid) return logistic(x);
    if constexpr (kind == Kind::tanh) return tanh(x);
    if constexpr (kind == Kind::swish) return times(logistic(times(c, x)), x);
    if constexpr (kind == Kind::gelu) return normal_cdf(x) * fmax(x, A(-kFlat));
    if constexpr (kind == Kind::gelu_tanh)
      return logistic(x * (A(kLinear) + A(kCubic) * x * x)) * fmax(x, A(-kFlat));
    if constexpr (kind == Kind::softplus)
      return (c * x > 0 ? x : 0) + log1p(exp(-fabs(c * x))) * (1 / c);
    if constexpr (kind == Kind::hardsigmoid) return x <= -3 ? 0 : x >= 3 ? 1 : (x + 3) * A(kSixth);
    if constexpr (kind == Kind::hardswish)
      return x <= -3 ? 0 : x >= 3 ? x : (x + 3) * A(kSixth) * x;
    if constexpr (kind == Kind::mish) {
      // tanh(softplus(x)) is n / (n + 2).
      A power = exp(x), n = power * (power + 2);
      return x > A(kMishOpen) ? x : n * reciprocal(n + 2) * fmax(x, A(-kFlat));
    }
  }

  // `z` is the result for relu, sigmoid and tanh, and the input for the others.
  template <class A>
  A backward(A dy, A z) const {
    A c = coef.as<A>();
    if constexpr (kind == Kind::identity) return dy;
    if constexpr (kind == Kind::relu) return z <= 0 ? 0 : dy;
    if constexpr (kind == Kind::clipped_relu) return z <= 0 || z >= c ? 0 : dy;
    if constexpr (kind == Kind::leaky_relu) return z > 0 ? dy : c * dy;
    if constexpr (kind == Kind::elu) return z <= 0 ? dy * c * exp(z) : dy;
    if constexpr (kind == Kind::sigmoid) return dy * z * (1 - z);
    if constexpr (kind == Kind::tanh) return dy * (1 - z * z);
    if constexpr (kind == Kind::swish) return dy * gated_slope(times(c, z), times(c, z));
    if constexpr (kind == Kind::gelu) return dy * (normal_cdf(z) + clamped(z) * normal_density(z));
    if constexpr (kind == Kind::gelu_tanh) {
      A linear = A(kLinear) * z, cubic = A(kCubic) * z * z * z;
      return dy * gated_slope(linear + cubic, linear + 3 * cubic);
    }
    if constexpr (kind == Kind::softplus) return dy * logistic(c * z);
    if constexpr (kind == Kind::hardsigmoid) return fabs(z) < 3 ? dy * A(kSixth) : 0;
    if constexpr (kind == Kind::hardswish)
      return z <= -3 ? 0 : z >= 3 ? dy : dy * (z * A(2 * kSixth) + A(0.5));
    if constexpr (kind == Kind::mish) {
      A power = exp(z), share = reciprocal(power * (power + 2) + 2);
      A slope = power * share * (power + 2 + 4 * fmax(z, A(-kFlat)) * (power + 1) * share);
      return z > A(kMishOpen) ? dy : dy * slope;
    }
  }

 private:
  // (1 + tanh(u)) / 2 is logistic(2 u), so these are twice the usual sqrt(2 / pi) * (1, 0.044715).
  static constexpr double kLinear = 1.5957691216057308, kCubic = kLinear * 0.044715;
  // Beyond this every gate is exactly 0 or 1.
  static constexpr double kFlat = 1e4;
  // Beyond this mish is x even in double. Up to it, exp(2 x) fits in a float.
  static constexpr double kMishOpen = 21;
  static constexpr double kSixth = 1.0 / 6;

  // A factor of 0 gives 0, even with an infinite x.
  template <class A>
  static A times(A factor, A x) {
    return factor * (factor == 0 ? 0 : x);
  }

  // It drops NaN, which the gate beside it keeps.
  template <class A>
  static A clamped(A x) {
    return fmin(fmax(x, A(-kFlat)), A(kFlat));
  }

  // The derivative of x * logistic(g(x)), given g and x * g'.
  template <class A>
  static A gated_slope(A gate, A scaled_slope) {
    A s = logistic(gate);
    return s * (1 + clamped(scaled_slope) * (1 - s));
  }
};
