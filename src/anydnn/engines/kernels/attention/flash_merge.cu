// Adds up the parts of a result whose sums several blocks have divided, in a fixed order.
//
// A thread along x takes four neighbours of a row, and those along y share out their parts. The
// parts of the forward pass are softmaxes over some of the keys, not yet divided by their totals.
#include "flash_tile.cuh"
#include "ptx_launch.cuh"

// The sum of some parts. Only a softmax uses the other fields, as in `Statistics`.
struct Total {
  Values<float, 4> sums;
  float largest, total, peak;

  template <bool IsSoftmax>
  void add(const Total& other, float sharpness) {
    float own = 1, others = 1;
    if constexpr (IsSoftmax) {
      const float higher = fmaxf(peak, other.peak);
      const float a = largest + (peak - higher), b = other.largest + (other.peak - higher);
      peak = higher, largest = fmaxf(fmaxf(a, b), kLowest);
      own = quick_exp2((a - largest) * sharpness), others = quick_exp2((b - largest) * sharpness);
      total = total * own + other.total * others;
    }
    for (int i = 0; i < 4; ++i) sums[i] = sums[i] * own + other.sums[i] * others;
  }
};

template <class T, bool IsSoftmax>
__global__ void merge(const float* parts, const Statistics* part_statistics, T* out,
                      Statistics* statistics, Scale, Extent extent, int64 column_stride,
                      int64 pitch, int64 count, Real sharpness) {
  __shared__ Total totals[256];
  const int64 quad = int64(blockIdx.x) * blockDim.x + threadIdx.x;
  const int64 row = quad / (pitch / 4), column = quad % (pitch / 4) * 4;
  const bool is_inside = row < extent.all_rows && column < extent.columns;
  const int64 head = row / extent.rows;
  out = extent.strides.at(out, head / extent.heads, head % extent.heads, row % extent.rows);
  wait_for_turn();
  Total sum = {{}, kLowest, 0, kLowest};
#pragma unroll 4
  for (int part = threadIdx.y; part < (is_inside ? count : 0); part += blockDim.y) {
    const int64 place = part * extent.all_rows + row;
    Total next = {load<4>(parts + place * pitch + column)};
    if constexpr (IsSoftmax) {
      const Statistics of = part_statistics[place];
      next.largest = of.largest, next.total = of.total, next.peak = of.peak;
    }
    sum.add<IsSoftmax>(next, sharpness.as_float);
  }
  for (int half = blockDim.y / 2; half; half /= 2) {
    if (threadIdx.y / half == 1) totals[threadIdx.y * blockDim.x + threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.y < half) {
      sum.add<IsSoftmax>(totals[(threadIdx.y + half) * blockDim.x + threadIdx.x],
                         sharpness.as_float);
    }
  }
  if (!is_inside || threadIdx.y) return;
  const float factor = !IsSoftmax ? 1 : sum.total == 0 ? 0 : 1 / sum.total;
  if (statistics && !column) statistics[row] = {sum.largest, sum.total, sum.peak, 0};
  for (int i = 0; i < 4 && column + i < extent.columns; ++i) {
    out[(column + i) * column_stride] = narrow<T>(sum.sums[i] * factor);
  }
}
