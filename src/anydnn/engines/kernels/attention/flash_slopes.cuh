// What the three kernels of the backward pass share: from a tile of scores to its gradient.
#pragma once
#include "flash_masks.cuh"
#include "flash_products.cuh"

// To divide by the total, 16-bit weights take its logarithm off the exponent, which is free. For
// float32 that would be too rough, so those are multiplied by its reciprocal.
template <class F>
constexpr bool kMultiplies = same<typename F::T, float>;

template <class F>
inline float prepared_total(float total) {
  return total == 0 ? 0 : kMultiplies<F> ? 1 / total : __log2f(total);
}

// Turns the scores of the tile at query i and key j into their softmax. `statistics(n)` gives those
// of element n's query.
template <class F, bool Transposed, class Of>
inline void redo_softmax(float (&scores)[F::kStep / 2], const Geometry& g, const TileSight& sight,
                         const MaskTile<F, Transposed>& tile, const typename F::M* mask, int i,
                         int j, Of statistics) {
#pragma unroll
  for (int n = 0; n < F::kStep / 2; ++n) {
    const Statistics of = statistics(n);
    float offset = 0;
    if constexpr (F::kAdds) offset = tile.at(mask, g, n) - of.peak;
    if constexpr (F::kScalesFirst) scores[n] = fmaf(scores[n], g.scale.as_float, offset);
    const float power = (scores[n] - of.largest) * sharpness<F>(g);
    scores[n] = kMultiplies<F> ? quick_exp2(power) * of.total : quick_exp2(power - of.total);
    if constexpr (F::kSelects) scores[n] = tile.at(mask, g, n) ? scores[n] : 0;
  }
  sight.hide<F, Transposed>(scores, 0, i, j);
}

// The gradient of a score, from its weight and the gradient of that after dropout.
template <class F>
inline float slope(float weight, float gradient, float sum, const Geometry& g) {
  return weight * (F::kDrops ? fmaf(gradient, g.rate.gain.as_float, -sum) : gradient - sum);
}
