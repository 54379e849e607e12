// The first pass of split_tf32.cu. It splits b into TF32 terms, and lists the addresses of a and y.
//
// Block (i, phase) takes 32 columns of one step of b, and transposes them through shared memory if
// it has to. The blocks after those take 128 rows each, and a thread lists one row.
#include "ptx_hopper.cuh"
#include "split_tf32.cuh"

enum Role { kA, kB, kY, kBias };

// The taps of the padded axes have a bit each in a mask. A tap sets its own, and a cell sets those
// of the taps at which it reads padding.
struct Axis {
  Divisor size;
  int strides[4];
  // Cell i and tap k meet i * step + k * dilation + origin, which is padding outside [0, limit).
  int first_bit, taps, step, dilation, origin, limit;

  unsigned mask(int i) const {
    if (!limit) return taps ? 1u << (first_bit + i) : 0;
    unsigned bits = 0;
#pragma unroll 1
    for (int k = 0; k < taps; ++k) {
      bits |= unsigned(unsigned(i * step + k * dilation + origin) >= limit) << (first_bit + k);
    }
    return bits;
  }
};

struct Position {
  int offsets[4];
  unsigned mask;

  bool exists() const { return mask != ~0u; }
};

// Axes that are counted as one, the innermost first.
struct Index {
  Axis axes[4];
  int rank, size;

  // Past the end the mask is full, so it meets the `own_bit` of every other index.
  Position at(int i, Position from, unsigned own_bit) const {
    from.mask = i < size ? own_bit : ~0u;
    if (i >= size) return from;
#pragma unroll 1
    for (int a = 0; a < rank; ++a) {
      int along = axes[a].size.peel(i);
      for (int role = 0; role < 4; ++role) from.offsets[role] += along * axes[a].strides[role];
      from.mask |= axes[a].mask(along);
    }
    return from;
  }
};

struct Product {
  Index rows, columns, depth;
  int origins[4];
};

struct Products {
  Index batch;
  Product phases[kPhases];
  Divisor steps, strips;
  int columns, is_along_depth;
};

constexpr int kStrip = 32;
constexpr unsigned kOuterBit = 1u << 30, kDepthBit = 1u << 31;

inline Outlet outlet(Position position, const float* bias) {
  if (!position.exists()) return {Outlet::kNowhere, 0};
  return {position.offsets[kY], bias ? bias[position.offsets[kBias]] : 0};
}

// A thread writes four adjacent entries of the column outlets. If it cannot write them as a pack,
// adjacent columns go to adjacent lanes instead.
inline int entry_of(int column, bool has_packs) {
  return has_packs ? column : column / 16 * 16 + column % 4 * 4 + column / 4 % 4;
}

// The row of `Tables::terms` whose sums the tensor cores give to the thread that has this entry.
inline int row_of_terms(int entry) {
  return entry / 16 * 16 + entry / 2 % 2 * 8 + entry / 4 % 4 * 2 + entry % 2;
}

// The bias goes with the rows or with the columns, and the other pointer is null.
template <bool kHopper>
__global__ void __launch_bounds__(kRows)
    prepare_split(Tables tables, const float* __restrict__ b, const float* row_bias,
                  const float* column_bias, Scale, const __grid_constant__ Work work,
                  const __grid_constant__ Products products) {
  __shared__ Place columns[kStrip], depth[kDepth];
  __shared__ float values[kStrip][kDepth + 1];
  if constexpr (kHopper) let_next_kernel_start();
  const Product& product = products.phases[blockIdx.y];
  const int thread = threadIdx.x, batch = work.batch.value, strips = products.strips.value;
  auto first_of = [&](int item) {
    Position origin;
    for (int role = 0; role < 4; ++role) origin.offsets[role] = product.origins[role];
    return products.batch.at(item, origin, 0);
  };

  if (int rest = blockIdx.x - batch * strips * work.most_steps; rest >= 0) {
    const int item = rest / work.row_tiles, row = rest % work.row_tiles * kRows + thread;
    const Position position = product.rows.at(row, first_of(item), kOuterBit);
    const int entry = (blockIdx.y * batch * work.row_tiles + rest) * kRows + thread;
    tables.rows[entry] = {position.offsets[kA], position.mask};
    tables.row_outlets[entry] = outlet(position, row_bias);
    return;
  }

  int item = blockIdx.x;
  const int step = products.steps.peel(item), strip = products.strips.peel(item);
  const int section = blockIdx.y * batch + item;
  if (step && step >= work.steps[blockIdx.y]) return;
  if (thread < kStrip) {
    Position first = first_of(item);
    first.offsets[kY] = 0;  // the rows have it
    const Position position = product.columns.at(strip * kStrip + thread, first, kOuterBit);
    columns[thread] = {position.offsets[kB], position.mask};
    const int entry = (section * strips + strip) * kStrip + entry_of(thread, work.has_packs);
    if (step == 0) tables.column_outlets[entry] = outlet(position, column_bias);
  } else if (const int k = thread - kStrip; k < kDepth) {
    const Position position = product.depth.at(step * kDepth + k, {}, kDepthBit);
    depth[k] = {position.offsets[kB], position.mask};
    const int entry = (section * work.most_steps + step) * kDepth + k;
    if (strip == 0) tables.depth[entry] = {position.offsets[kA], position.mask};
  }
  __syncthreads();

  constexpr int kEach = kStrip * kDepth / kRows;
  float loaded[kEach];
  auto each = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int fast = thread % 32, slow = thread / 32 * kEach + i;
      visit(i, products.is_along_depth ? slow : fast, products.is_along_depth ? fast : slow);
    }
  };
  each([&](int i, int column, int k) {
    const Place outer = columns[column], inner = depth[k];
    loaded[i] = outer.mask & inner.mask ? 0 : b[outer.offset + inner.offset];
  });
  each([&](int i, int column, int k) { values[column][k] = loaded[i]; });
  __syncthreads();

  const int width = products.columns, tile = strip * kStrip / width;
  const int64 panel = int64(section * work.column_tiles + tile) * work.most_steps + step;
  float* const terms = tables.terms + (panel * 2 * width + strip * kStrip % width) * kDepth;
#pragma unroll
  for (int i = 0; i < kEach / 4; ++i) {
    const int column = i * kRows / 8 + thread / 8, chunk = thread % 8;
    const int row = row_of_terms(entry_of(column, work.has_packs));
    Values<float, 4> high, low;
    for (int j = 0; j < 4; ++j) {
      const float value = values[column][chunk * 4 + j];
      high[j] = __uint_as_float(high_term(value));
      low[j] = __uint_as_float(low_term(value, high_term(value)));
    }
    float* const place = terms + row * kDepth + (chunk ^ row % 8) * 4;
    store(place, high), store(place + width * kDepth, low);
  }
}
