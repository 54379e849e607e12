// Normalisation of contiguous rows that fit in registers, so that each is read once.
//
// The threads along x share a row, and each holds N packs of it. Parameters run along the row.
#include "operands.cuh"
#include "ptx_launch.cuh"

// The sum over the threads that share a row. Every thread of the block must call this.
template <class T>
inline T row_total(T value) {
#pragma unroll
  for (int mask = 1; mask < 32; mask *= 2) {
    if (mask < blockDim.x) value = value + shuffle_xor(value, mask);
  }
  if (blockDim.x <= 32) return value;
  __shared__ T shared[32];
  int warps = blockDim.x / 32, first = threadIdx.y * warps;
  __syncthreads();
  if (threadIdx.x % 32 == 0) shared[first + threadIdx.x / 32] = value;
  __syncthreads();
  value = shared[first];
#pragma unroll 1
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

template <class O, int V, int N, int Threads, int Rank, class Index>
__global__ void __launch_bounds__(Threads)
    forward(O p, Scale call, Constants k, Walk<Rank, of::count> rows, int64 length) {
  wait_for_turn();
  using A = typename O::A;
  Index row = Index(blockIdx.x) * Index(blockDim.y) + Index(threadIdx.y);
  bool is_live = row < Index(rows.size);
  auto at = rows.offsets(is_live ? row : 0);
  auto each = [&](auto visit) { each_pack<V, N>(is_live ? length : 0, visit); };
  Pack<typename O::T, V> x[N] = {};
  each([&](int n, int column) { x[n] = load_pack<V>(p.x + at[of::x] + column); });
  // Where there are registers to spare, the parameters come with the row and not after it.
  constexpr bool kIsEarly = N * V <= 16;
  Pack<typename O::P, V> scale[N], bias[N];
  auto fetch_parameters = [&](int n, int column) {
    scale[n] = load_pack_if<V>(p.scale, p.scale + column, narrow<typename O::P>(1.0f));
    bias[n] = load_pack_if<V>(p.bias, p.bias + column, typename O::P());
  };
  if (kIsEarly) each(fetch_parameters);

  auto moments = [&](A gain) {
    // Summed about a value of the row, the mean of a constant row is exact.
    auto total_about = [&](A origin, auto term) {
      A sum = 0;
      each([&](int n, int) {
        for (int v = 0; v < V; ++v) sum += term(fma(widen(x[n].at[v]), gain, -origin));
      });
      return row_total(sum);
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
    store(p.out + at[of::out] + column, values);
  });
}

// The blocks stay, and take rows in turn, last first. Each keeps its share of the parameters'
// gradients in registers, and at the end writes one row of partial sums.
template <class O, int V, int N, int Threads, int Rank, class Index>
__global__ void __launch_bounds__(Threads)
    backward(O p, Scale call, Constants k, Walk<Rank, of::count> rows, int64 length) {
  wait_for_turn();
  using A = typename O::A;
  struct Held {
    Pack<typename O::T, V> x[N], dy[N];
    A mean, spread;
  };
  auto fetch = [&](Index row) {
    Held held = {};
    if (row < 0) return held;
    auto at = rows.offsets(row);
    each_pack<V, N>(length, [&](int n, int column) {
      held.x[n] = load_pack<V>(p.x + at[of::x] + column);
      held.dy[n] = load_pack<V>(p.dy + at[of::dy] + column);
    });
    held.mean = p.mean[at[of::mean]];
    held.spread = p.spread[at[of::spread]];
    return held;
  };

  Index step = Index(gridDim.x) * Index(blockDim.y);
  Index top = Index(rows.size) - 1 - Index(blockIdx.x) * Index(blockDim.y);
  Held held = fetch(top - Index(threadIdx.y));
  // Loads return in order, so one of the scale inside the loop would wait for the next row.
  Values<A, V> scale[N] = {}, dscale[N] = {}, dbias[N] = {};
  each_pack<V, N>(length, [&](int n, int column) {
    scale[n] = p.scale ? load<V>(p.scale + column) : Values<A, V>::all(1);
  });
  for (; top >= 0; top -= step) {
    Index row = top - Index(threadIdx.y);
    A inverse = row >= 0 ? inverse_deviation(held.spread, k) : 0;
    auto standard = Standard<A>::of(held.mean, inverse);
    Values<A, V> normal[N], dy[N];
    for (int n = 0; n < N; ++n) {
      normal[n] = held.x[n].widened(), dy[n] = held.dy[n].widened();
      for (int v = 0; v < V; ++v) normal[n][v] = standard(normal[n][v]);
    }
    held = fetch(row - step);  // in flight while this row is summed and written
    Sums<A> sums = {};
    each_pack<V, N>(length, [&](int n, int) {
      for (int v = 0; v < V; ++v) {
        dbias[n][v] += dy[n][v];
        dscale[n][v] += dy[n][v] * normal[n][v];
        dy[n][v] *= scale[n][v];
        sums = sums + Sums<A>{dy[n][v], dy[n][v] * normal[n][v]};
      }
    });
    if (!p.out) continue;
    Pull<A> pull(row_total(sums), k);
    each_pack<V, N>(row >= 0 ? length : 0, [&](int n, int column) {
      for (int v = 0; v < V; ++v) {
        dy[n][v] = inverse * (dy[n][v] + fma(pull.slope, normal[n][v], pull.offset));
      }
      put(call, k.blend_dx, p.out + rows.offsets(row)[of::out] + column, dy[n]);
    });
  }
  if (!p.partials) return;

  __shared__ Sums<A> shared[V][Threads + 2];  // the slack spreads a pack over the banks
  auto* partials = static_cast<Sums<A>*>(p.partials) + blockIdx.x * length;
  int thread = threadIdx.y * blockDim.x + threadIdx.x, span = blockDim.x * V;
#pragma unroll
  for (int n = 0; n < N; ++n) {
    __syncthreads();
    for (int v = 0; v < V; ++v) shared[v][thread] = {dbias[n][v], dscale[n][v]};
    __syncthreads();
#pragma unroll 1
    for (int i = thread; i < min(span, int(length) - n * span); i += blockDim.x * blockDim.y) {
      Sums<A> total = {};
#pragma unroll 2
      for (int y = 0; y < blockDim.y; ++y) total = total + shared[i % V][y * blockDim.x + i / V];
      partials[n * span + i] = total;
    }
  }
}
