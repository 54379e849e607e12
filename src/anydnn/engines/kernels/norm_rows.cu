// Normalisation of contiguous rows that fit in registers, so that each is read once.
//
// The threads along x share a row, and each holds N packs of it. Parameters run along the row.
#include "norm.cuh"

// The sum over the threads that share a row. Every thread of the block must call this.
template <class T>
inline T row_total(T value) {
  for (int mask = 1; mask < blockDim.x && mask < 32; mask *= 2) {
    value = value + shuffle_xor(value, mask);
  }
  if (blockDim.x <= 32) return value;
  __shared__ T shared[32];
  int warps = blockDim.x / 32, first = threadIdx.y * warps;
  __syncthreads();
  if (threadIdx.x % 32 == 0) shared[first + threadIdx.x / 32] = value;
  __syncthreads();
  value = shared[first];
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
  using A = typename O::A;
  Index row = Index(blockIdx.x) * Index(blockDim.y) + Index(threadIdx.y);
  bool is_live = row < Index(rows.size);
  auto at = rows.offsets(is_live ? row : 0);
  auto each = [&](auto visit) { each_pack<V, N>(is_live ? length : 0, visit); };
  Pack<typename O::T, V> x[N] = {};
  each([&](int n, int column) { x[n] = load_pack<V>(p.x + at[of::x] + column); });

  A mean = 0, squares = 0;
  if (k.centered) {
    // Summing about a value of the row makes the mean of a constant row exact.
    A origin = is_live ? widen(p.x[at[of::x]]) : 0, sum = 0;
    each([&](int n, int) {
      for (int v = 0; v < V; ++v) sum += widen(x[n].at[v]) - origin;
    });
    mean = origin + row_total(sum) * k.share.as<A>();
  }
  each([&](int n, int) {
    for (int v = 0; v < V; ++v) squares += (widen(x[n].at[v]) - mean) * (widen(x[n].at[v]) - mean);
  });
  A variance = row_total(squares) * k.share.as<A>(), inverse = inverse_deviation(variance, k);
  if (is_live && threadIdx.x == 0) p.record(at, mean, variance, call, k);

  each([&](int n, int column) {
    auto values = x[n].widened();
    auto scale = p.scale ? load<V>(p.scale + column) : Values<A, V>::all(1);
    auto bias = p.bias ? load<V>(p.bias + column) : Values<A, V>::all(0);
    for (int v = 0; v < V; ++v) values[v] = (values[v] - mean) * inverse * scale[v] + bias[v];
    store(p.out + at[of::out] + column, values);
  });
}

// The blocks stay, and take rows in turn, last first. Each keeps its share of the parameters'
// gradients in registers, and at the end writes one row of partial sums.
template <class O, int V, int N, int Threads, int Rank, class Index>
__global__ void __launch_bounds__(Threads)
    backward(O p, Scale call, Constants k, Walk<Rank, of::count> rows, int64 length) {
  using A = typename O::A;
  struct Held {
    Pack<typename O::T, V> x[N], dy[N];
    A mean, variance;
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
    held.variance = p.variance[at[of::variance]];
    return held;
  };
  auto scale_at = [&](int column) {
    return p.scale ? load<V>(p.scale + column) : Values<A, V>::all(1);
  };

  Values<A, V> dscale[N] = {}, dbias[N] = {};
  Index step = Index(gridDim.x) * Index(blockDim.y);
  Index top = Index(rows.size) - 1 - Index(blockIdx.x) * Index(blockDim.y);
  Held next = fetch(top - Index(threadIdx.y));
  for (; top >= 0; top -= step) {
    Index row = top - Index(threadIdx.y);
    Held held = next;
    next = fetch(row - step);  // in flight while this row is summed
    auto each = [&](auto visit) { each_pack<V, N>(row >= 0 ? length : 0, visit); };
    A inverse = inverse_deviation(held.variance, k);
    Sums<A> sums = {};
    each([&](int n, int column) {
      auto x = held.x[n].widened(), dy = held.dy[n].widened();
      auto scale = scale_at(column);
      for (int v = 0; v < V; ++v) {
        A product = dy[v] * ((x[v] - held.mean) * inverse);
        dbias[n][v] += dy[v];
        dscale[n][v] += product;
        sums = sums + Sums<A>{dy[v], product} * scale[v];
      }
    });
    if (!p.out) continue;
    Pull<A> pull(row_total(sums), inverse, k);
    each([&](int n, int column) {
      auto x = held.x[n].widened(), dx = held.dy[n].widened();
      auto scale = scale_at(column);
      for (int v = 0; v < V; ++v) {
        dx[v] = dx[v] * scale[v] * inverse + (pull.offset + pull.slope * (x[v] - held.mean));
      }
      put(call, k.blend_dx, p.out + rows.offsets(row)[of::out] + column, dx);
    });
  }
  if (!p.partials) return;

  __shared__ Sums<A> shared[V][Threads];
  auto* partials = static_cast<Sums<A>*>(p.partials) + blockIdx.x * length;
#pragma unroll
  for (int n = 0; n < N; ++n) {
    __syncthreads();
    for (int v = 0; v < V; ++v) {
      shared[v][threadIdx.y * blockDim.x + threadIdx.x] = {dbias[n][v], dscale[n][v]};
    }
    __syncthreads();
    int column = (n * blockDim.x + threadIdx.x) * V;
    for (int v = threadIdx.y; v < V && column < length; v += blockDim.y) {
      Sums<A> total = {};
      for (int y = 0; y < blockDim.y; ++y) total = total + shared[v][y * blockDim.x + threadIdx.x];
      partials[column + v] = total;
    }
  }
}
