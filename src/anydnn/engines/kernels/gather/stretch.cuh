// One axis of a resize: the run of terms that a written cell sums, and their weights.
//
// It follows `Stretch` and `Weighting` in problems/resize.py. In a gradient the cells are inputs
// and the terms are outputs, with the same weights.
#pragma once
#include "indexing.cuh"

enum class Weighting { one, mean, tent, cubic, wide_tent, wide_cubic };

// As Divisor, for numbers below 2^63.
struct LongDivisor {
  int64 value;
  uint64 multiplier, shift;

  int64 quotient(int64 n) const { return (__umul64hi(n, multiplier) + n) >> int(shift); }
};

template <class Total, class A, int V>
inline void add_weighted(Values<Total, V>& sums, A weight, const Values<A, V>& terms) {
#pragma unroll
  for (int v = 0; v < V; ++v) sums[v] += weight * terms[v];
}

// `A` is the type of a weight, and `Long` that of a place, which `By` can divide.
template <Weighting kWeighting, bool IsGradient, class A, class Long, class By>
struct Stretch {
  int64 inputs, outputs, start, radius, width;
  By step, unit;
  Real per_width;

  using Weight = A;
  static constexpr bool is_gradient = IsGradient;
  static constexpr bool copies = kWeighting == Weighting::one && !IsGradient;

  int64 cells() const { return IsGradient ? inputs : outputs; }
  int64 terms() const { return IsGradient ? outputs : inputs; }

  // A cell's first term, and one past its last.
  Long first(Long cell) const { return past(cell, -Long(radius)); }
  Long end(Long cell) const { return past(cell, Long(radius) - 1); }

  // The factor that all the weights of a cell share.
  A shared_factor(Long cell) const { return IsGradient ? 1 : normalizer(cell); }

  // Without that factor. It is 0 for a term outside the cell's run.
  A weight(Long cell, Long term) const {
    return IsGradient ? unnormalized(term, cell) * normalizer(term) : unnormalized(cell, term);
  }

 private:
  static constexpr bool kIsBox = kWeighting == Weighting::one || kWeighting == Weighting::mean;
  static constexpr bool kIsWide = kWeighting >= Weighting::wide_tent;
  static constexpr bool kIsCubic =
      kWeighting == Weighting::cubic || kWeighting == Weighting::wide_cubic;
  static constexpr A kKeys = kIsWide ? -0.5 : -0.75;

  Long place(Long o) const { return o * Long(step.value) + Long(start); }

  // The first of `count` places, `by` apart, that lies past `at`.
  static Long first_past(Long at, const By& by, int64 count) {
    return min(by.quotient(max(at + Long(by.value), Long(0))), Long(count));
  }

  Long input_past(Long o, Long gap) const { return first_past(place(o) + gap, unit, inputs); }

  Long past(Long cell, Long gap) const {
    if (!IsGradient) return input_past(cell, gap);
    return first_past(cell * Long(unit.value) - Long(start) + gap, step, outputs);
  }

  // Differences are taken in integers, so it is exactly 1 or 0 at whole widths.
  A curve(Long gap) const {
    Long far = max(gap, -gap), w = width;
    if (kIsBox) return far < Long(radius);
    A per = per_width.as<A>(), t = A(far) * per, u = far ? A(w - far) * per : 1;
    if (!kIsCubic) return max(u, A(0));
    A rest = A(max(2 * w - far, Long(0))) * per;
    return u * (far < w ? 1 + t - (kKeys + 2) * t * t : -kKeys * rest * rest);
  }

  A unnormalized(Long o, Long i) const {
    Long one = unit.value, gap = place(o) - i * one, last = inputs - 1;
    A weight = curve(gap);
    if (kWeighting == Weighting::tent && ((i == 0 && gap < 0) || (i == last && gap > 0))) return 1;
    if (kWeighting == Weighting::cubic && (i == 0 || i == last)) {
      if (last == 0) return 1;
      Long inward = i ? -gap : gap;
      weight += curve(inward + one) + curve(inward + 2 * one);
    }
    return weight;
  }

  // The curve is a cubic at most between whole widths. So its mean over n places, h apart, is
  // f + f'' h^2 (n^2 - 1) / 24 at their middle, and a long run takes no longer than a short one.
  A normalizer(Long o) const {
    if (kWeighting == Weighting::mean)
      return 1 / A(input_past(o, Long(radius) - 1) - input_past(o, -Long(radius)));
    if (!kIsWide) return 1;
    constexpr int kWidths = kIsCubic ? 2 : 1;
    A per = per_width.as<A>(), h = A(Long(unit.value)) * per, total = 0;
    Long low = input_past(o, -kWidths * Long(width));
#pragma unroll
    for (int piece = 1 - kWidths; piece <= kWidths; ++piece) {
      Long high = input_past(o, piece * Long(width));
      A n = high - low, t = fabs(A(low * Long(unit.value) - place(o)) * per + h * (n - 1) / 2);
      A mean = 1 - t, spread = h * h * (n * n - 1) * A(1.0 / 24);
      if (kIsCubic && (piece == 0 || piece == 1)) {
        mean =
            mean * (1 + t - (kKeys + 2) * t * t) + (6 * t * (kKeys + 2) - 2 * (kKeys + 3)) * spread;
      } else if (kIsCubic) {
        mean = kKeys * ((t - 1) * (2 - t) * (2 - t) + (6 * t - 10) * spread);
      }
      total += n * mean, low = high;
    }
    return 1 / total;
  }
};
