// What the kernels of split_tf32.cu share: the two terms of a number, and the workspace.
#pragma once
#include "indexing.cuh"

// A tile has `kRows` rows, and is summed in steps of `kDepth`. A launch has up to `kPhases`
// products.
constexpr int kRows = 128, kDepth = 32, kPhases = 4;

// A float is high + low / kLowScale. The scale keeps the low term of a tiny number from underflow.
constexpr float kLowScale = 1024;

// The nearest TF32 number, or the largest where that would overflow. It keeps inf and NaN.
inline unsigned high_term(float value) {
  constexpr unsigned kHalf = 0x1000, kOverflows = 0x7f7ff000;
  // The addition makes a NaN quiet, so that it has a bit among those that are kept.
  unsigned bits = __float_as_uint(__fadd_rn(value, 0));
  if (fabsf(value) < __uint_as_float(kOverflows)) bits = __float_as_uint(value) + kHalf;
  return bits & -(2 * kHalf);
}

// It has at most one bit more than TF32 holds. For inf it is NaN.
inline unsigned low_term(float value, unsigned high) {
  return __float_as_uint((value - __uint_as_float(high)) * kLowScale);
}

// An index's share of an operand's address. An element is at the sum of two offsets, and is zero
// if the two masks have a bit in common.
struct alignas(8) Place {
  int offset;
  unsigned mask;
};

// Likewise for the result.
struct alignas(8) Outlet {
  static constexpr int kNowhere = -0x7fffffff - 1;

  int offset;
  float bias;
};

// Each has one section for every product of every phase, padded to whole tiles and steps.
struct Tables {
  Place *rows, *depth;
  Outlet *row_outlets, *column_outlets;
  // For each tile of columns and each step, b's high terms and then its low ones, as they lie in
  // shared memory: in swizzled rows of `kDepth`, one for each column.
  float* terms;
};

struct Work {
  // The tiles are those of one section, and the parts those of one tile.
  Divisor batch, tiles, parts;
  int sections, row_tiles, column_tiles, most_steps, items;
  // Whether every four adjacent columns of y are an aligned pack.
  int has_packs;
  int steps[kPhases];
};
