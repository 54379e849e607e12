// y = activation(x w + bias + residual) in 16 bits, where w is so small that the time goes into
// moving the rows of x and y.
//
// A block keeps all of w in shared memory. Its warps take `Slabs` times 16 rows in turn, straight
// from global memory into the operands of `mma`. Inputs come in chunks of 32, and outputs in bands
// of 32. Of each, lane 4 g + t has the 8 neighbours from 8 t on, in rows g and g + 8. That is not
// the order of `mma`, so w is stored permuted to match.
#include "activations.cuh"
#include "ptx_launch.cuh"
#include "ptx_warp.cuh"

constexpr int kThreads = 256, kSpan = 32, kOwn = 8;

// A matrix whose rows hold whole packs of V elements.
template <int V>
struct Rows {
  int64 length, pitch;

  // Zeros lie beyond the end of a row.
  template <class T>
  Pack<T, kOwn> read(const T* data, int64 row, int first, bool is_live) const {
    Pack<T, V> parts[kOwn / V];
#pragma unroll
    for (int i = 0; i < kOwn; i += V) {
      bool is_inside = is_live && first + i < int(length);
      parts[i / V] = load_pack_if<V>(is_inside, data + row * pitch + first + i, T());
    }
    Pack<T, kOwn> pack;
    memcpy(&pack, parts, sizeof(pack));
    return pack;
  }

  template <class T>
  void write(T* data, int64 row, int first, bool is_live, Pack<T, kOwn> pack) const {
    Pack<T, V> parts[kOwn / V];
    memcpy(parts, &pack, sizeof(pack));
#pragma unroll
    for (int i = 0; i < kOwn; i += V) {
      if (is_live && first + i < int(length))
        store_pack(data + row * pitch + first + i, parts[i / V]);
    }
  }
};

struct Weights {
  int64 output_stride, input_stride, has_packs, bias_stride;

  template <class T>
  Pack<T, kOwn> read(const T* w, int output, int outputs, int first, int inputs) const {
    w += output * output_stride + first * input_stride;
    int count = output < outputs ? inputs - first : 0;
    if (has_packs) return load_pack_if<kOwn>(count > 0, w, T());
    Pack<T, kOwn> pack;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) pack.at[i] = i < count ? w[i * input_stride] : T();
    return pack;
  }
};

template <class T>
inline Values<unsigned, 4> pairs_of(Pack<T, kOwn> pack) {
  Values<unsigned, 4> pairs;
  memcpy(&pairs, &pack, sizeof(pack));
  return pairs;
}

template <class T, int Chunks, int Slabs, int InWidth, int OutWidth, bool kHasResidual, Kind kind,
          int Blocks>
__global__ void __launch_bounds__(kThreads, Blocks)
    thin(const T* x, const T* w, const T* bias, const T* residual, T* y, Scale,
         Activation<kind> activation, int64 rows, Rows<InWidth> in, Rows<OutWidth> added,
         Rows<OutWidth> out, Weights weights) {
  wait_for_turn();
  extern __shared__ uint4 memory[];
  const int inputs = in.length, outputs = out.length, bands = (outputs + kSpan - 1) / kSpan;
  const int lane = threadIdx.x % 32, g = lane / 4, own = lane % 4 * kOwn;
  float* biases = reinterpret_cast<float*>(memory);
  // By band, chunk, one of the band's four products, and lane.
  auto filters = reinterpret_cast<Pack<T, kOwn>*>(biases + bands * kSpan);

  int64 first = int64(blockIdx.x * (kThreads / 32) + threadIdx.x / 32) * (16 * Slabs);
  Values<unsigned, 4> held[2 * Slabs][Chunks];
  auto fetch = [&] {
#pragma unroll
    for (int i = 0; i < 2 * Slabs * Chunks; ++i) {
      int64 row = first + i / Chunks * 8 + g;
      held[i / Chunks][i % Chunks] =
          pairs_of(in.read(x, row, i % Chunks * kSpan + own, row < rows));
    }
  };
  fetch();
  for (int i = threadIdx.x; i < bands * kSpan; i += kThreads) {
    biases[i] = bias && i < outputs ? widen(bias[i * weights.bias_stride]) : 0;
  }
#pragma unroll 2
  for (int i = threadIdx.x / 32; i < bands * Chunks * 4; i += kThreads / 32) {
    int output = i / (4 * Chunks) * kSpan + g / 2 * kOwn + i % 4 * 2 + g % 2;
    auto pack = weights.read(w, output, outputs, i / 4 % Chunks * kSpan + own, inputs);
    store_pack(filters[i * 32 + lane].at, pack);
  }
  __syncthreads();

  for (; first < rows; first += int64(gridDim.x) * (kThreads / 2 * Slabs), fetch()) {
#pragma unroll 1
    for (int band = 0; band < bands; ++band) {
      int column = band * kSpan + own;
      [[maybe_unused]] Pack<T, kOwn> residuals[2 * Slabs];
#pragma unroll
      for (int r = 0; kHasResidual && r < 2 * Slabs; ++r) {
        residuals[r] = added.read(residual, first + 8 * r + g, column, first + 8 * r + g < rows);
      }
      float sums[Slabs][4][4] = {};
#pragma unroll
      for (int i = 0; i < 4 * Chunks; ++i) {
        auto b = pairs_of(load_pack<kOwn>(filters[(band * 4 * Chunks + i) * 32 + lane].at));
#pragma unroll
        for (int step = 0; step < 2 * Slabs; ++step) {
          int s = step / 2, k = step % 2 * 2;
          auto upper = held[2 * s][i / 4], lower = held[2 * s + 1][i / 4];
          unsigned a[] = {upper[k], lower[k], upper[k + 1], lower[k + 1]};
          multiply_add<T>(sums[s][i % 4], a, b[k], b[k + 1]);
        }
      }
      auto own_bias = load<kOwn>(biases + column);
#pragma unroll
      for (int r = 0; r < 2 * Slabs; ++r) {
        Values<float, kOwn> z;
#pragma unroll
        for (int i = 0; i < kOwn; ++i) {
          z[i] = sums[r / 2][i / 2][r % 2 * 2 + i % 2] + own_bias[i];
          if constexpr (kHasResidual) z[i] += widen(residuals[r].at[i]);
          z[i] = activation(z[i]);
        }
        int64 row = first + 8 * r + g;
        out.write(y, row, column, row < rows, Pack<T, kOwn>::of(z));
      }
    }
  }
}
