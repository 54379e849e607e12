// What the kernels of flash attention are told: a `Flash` at compile time, and the rest at launch.
//
// A block owns 16 rows of one head for each of its warps, and streams past them tiles of `kStep`
// rows of the other side. Of a tile of scores, lane 4 g + t of a warp holds elements n = 0, 1, ...
// in row g + 8 * row_of(n) and column 2 t + column_of(n).
#pragma once
#include "indexing.cuh"
#include "philox.cuh"
#include "ptx_exp.cuh"
#include "sight.cuh"

enum class Cores {
  turing,     // the shorter mma of compute capability 7.5, on float16, and no asynchronous copies
  warp,       // mma on 16-bit data
  warpgroup,  // wgmma on 16-bit data
  tf32,       // mma on float32 that is rounded to TF32
  split,      // three such products, for float32's accuracy
};

struct NoMask {
  uint8 unused;
};

// `Width` is that of the queries and keys. Both widths are rounded up to multiples of 16.
template <class Element, Cores TheCores, int Width, int ValueWidth, bool Drops, bool ScalesFirst,
          class MaskElement, bool MaskHasRows, bool MaskHasColumns, bool MaskIsAligned, int Warps,
          int Step, int Blocks, int Shared>
struct Flash {
  using T = Element;
  using M = MaskElement;
  static constexpr Cores kCores = TheCores;
  static constexpr int kWidth = Width, kValueWidth = ValueWidth;
  static constexpr bool kDrops = Drops;
  // Otherwise the scale is positive, and is applied in the exponent.
  static constexpr bool kScalesFirst = ScalesFirst;
  static constexpr bool kMasks = !same<M, NoMask>, kSelects = same<M, uint8>;
  static constexpr bool kAdds = kMasks && !kSelects;
  static constexpr bool kMaskHasRows = MaskHasRows, kMaskHasColumns = MaskHasColumns;
  static constexpr bool kMaskIsAligned = MaskIsAligned;
  static constexpr int kRows = 16 * Warps, kThreads = 32 * Warps, kStep = Step;
  static constexpr int kBlocks = Blocks, kShared = Shared;
};

// From a query's scores, ``weight = exp2((score - largest) * sharpness) / total``.
struct alignas(16) Statistics {
  float largest;
  float total;  // the backward pass replaces it by what `redo_softmax` wants
  float peak;   // of the additive mask, which is taken off it so that no digit of a score is lost
  float sum;    // of dy * y, in the backward pass
};

template <class F>
struct Arrays {
  using T = typename F::T;
  const T *q, *k, *v;
  const typename F::M* mask;
  const char* lengths;
  const Philox* key;
  T* y;
  Statistics* statistics;
  const T* dy;
  Statistics* sums;
};

// Of a (batch, heads, length, width) tensor whose rows are packed.
struct Strides {
  int64 batch, head, row;

  template <class T>
  T* at(T* tensor, int b, int h, int i) const {
    return tensor + b * batch + h * head + i * row;
  }
};

struct Geometry {
  int64 batch, heads, queries, keys, width, value_width;
  Divisor group;
  Visibility visibility;
  Real scale;
  Rate rate;
  Strides q, k, v, mask, y, dy;

  int64 query(int b, int h, int i) const { return (b * heads + h) * queries + i; }
};

constexpr float kLowest = -3.40282347e38f;  // stands for -inf where that is subtracted from itself

constexpr int row_of(int n) { return n / 2 % 2; }
constexpr int column_of(int n) { return n / 4 * 8 + n % 2; }
inline int lane() { return threadIdx.x % 32; }
inline int own_row(int r) { return threadIdx.x / 32 * 16 + lane() / 4 + 8 * r; }
inline int own_column() { return threadIdx.x % 4 * 2; }
inline int tiles_of(int count, int size) { return unsigned(count + size - 1) / size; }

template <class F>
inline float sharpness(const Geometry& g) {
  return F::kScalesFirst ? kLog2E : g.scale.as_float * kLog2E;
}

// Combines the values of the four lanes that share a row, and gives each of them the result.
template <class Combine>
inline float across_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(0xffffffff, value, 1));
  return combine(value, __shfl_xor_sync(0xffffffff, value, 2));
}
inline float row_max(float x) {
  return across_row(x, [](float a, float b) { return fmaxf(a, b); });
}
inline float row_sum(float x) {
  return across_row(x, [](float a, float b) { return a + b; });
}

// The tiles from `first` to before `stop`.
struct Span {
  int first, stop;
};

// What a block owns: some rows of one head, and one part of their sums.
struct Place {
  int b, h, row, part;
};

// The order of the blocks. Causal tiles differ in their work, so within a `section` of heads, whose
// other operands fit the L2 cache together, all the long ones start first.
struct Schedule {
  Divisor parts, section, tiles, heads;

  Place own(int rows, bool backwards) const {
    int n = blockIdx.x;
    const int part = parts.peel(n), member = section.peel(n), tile = tiles.peel(n);
    n = n * int(section.value) + member;
    const int h = heads.peel(n);
    return {n, h, (backwards ? int(tiles.value) - 1 - tile : tile) * rows, part};
  }

  Span share(Span span, Place at) const {
    const int each = parts.quotient(max(span.stop - span.first, 0) + int(parts.value) - 1);
    const int first = span.first + at.part * each;
    return {first, min(first + each, span.stop)};
  }
};
