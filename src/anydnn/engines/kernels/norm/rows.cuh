// A contiguous row in registers. The threads along x share it, and each holds N packs of it.
#pragma once
#include "operands.cuh"

// The sum over the threads that share a row. Every thread of the block must call this.
// `Lanes` is their number, where the kernel is compiled for only one.
template <int Lanes = 0, class T>
inline T row_total(T value) {
  int lanes = Lanes ? Lanes : blockDim.x;
#pragma unroll
  for (int mask = 1; mask < 32; mask *= 2) {
    if (mask < lanes) value = value + shuffle_xor(value, mask);
  }
  if (lanes <= 32) return value;
  __shared__ T shared[32];
  int warps = lanes / 32, first = threadIdx.y * warps;
  __syncthreads();
  if (threadIdx.x % 32 == 0) shared[first + threadIdx.x / 32] = value;
  __syncthreads();
  value = shared[first];
#pragma unroll(Lanes ? Lanes / 32 : 1)
  for (int warp = 1; warp < warps; ++warp) value = value + shared[first + warp];
  return value;
}

// Calls visit(n, column) for those of the thread's packs that lie in a row of `length` elements.
template <int V, int N, class Visit>
inline void each_pack(int length, Visit visit) {
#pragma unroll
  for (int n = 0; n < N; ++n) {
    int column = (n * blockDim.x + threadIdx.x) * V;
    if (column < length) visit(n, column);
  }
}

// Calls emit(column, values) with each pack of the result for the row whose offsets are `at`.
// Every thread of the block must call this.
template <int V, int N, int Lanes = 0, class O, class At, class Emit>
__forceinline__ void normalize_row(const O& p, Scale call, const Constants& k, const At& at,
                                   bool is_live, int length, Emit emit) {
  using A = typename O::A;
  auto each = [&](auto visit) { each_pack<V, N>(is_live ? length : 0, visit); };
  // Where there are registers to spare, the parameters come with the row and not after it.
  constexpr bool kIsEarly = N * V <= 16 && N <= 4;
  Pack<typename O::P, V> scale[N], bias[N];
  auto fetch_parameters = [&](int n, int column) {
    scale[n] = load_pack_if<V>(p.scale, p.scale + column, narrow<typename O::P>(1.0f));
    bias[n] = load_pack_if<V>(p.bias, p.bias + column, typename O::P());
  };
  if (kIsEarly) each(fetch_parameters);
  Pack<typename O::T, V> x[N];
#pragma unroll
  for (int n = 0; n < N; ++n) {
    int column = (n * blockDim.x + threadIdx.x) * V;
    x[n] = load_pack_if<V>(is_live && column < length, p.x + at[of::x] + column, typename O::T());
  }

  auto moments = [&](A gain) {
    // Summed about a value of the row, the mean of a constant row is exact.
    auto total_about = [&](A origin, auto term) {
      A sum = 0;
      each([&](int n, int) {
        for (int v = 0; v < V; ++v) sum += term(fma(widen(x[n].at[v]), gain, -origin));
      });
      return row_total<Lanes>(sum);
    };
    A mean = 0;
    if (k.centered) {
      A origin = is_live ? widen(p.x[at[of::x]]) * gain : 0;
      mean = origin + total_about(origin, [](A a) { return a; }) * k.share.as<A>();
    }
    return Moments<A>{A(int(length)), mean, total_about(mean, [](A a) { return a * a; })};
  };
  auto any = [](bool flag) -> bool {
    return blockDim.x <= 32 ? __any_sync(0xffffffff, flag) : __syncthreads_or(flag);
  };
  Statistics<A> found(in_range<typename O::T>(k, moments, any), k);
  if (is_live && threadIdx.x == 0) p.record(at, found, call, k);

  auto standard = Standard<A>::of(found.mean, found.inverse);
  each([&](int n, int column) {
    if (!kIsEarly) fetch_parameters(n, column);
    auto values = x[n].widened();
    for (int v = 0; v < V; ++v) {
      values[v] = standard(values[v]) * widen(scale[n].at[v]) + widen(bias[n].at[v]);
    }
    emit(column, values);
  });
}
