// Normalisation of contiguous rows that fit in registers, so that each is read once.
//
// The threads along x share a row, and each holds N packs of it. Parameters run along the row.
#include "ptx_launch.cuh"
#include "rows.cuh"

template <class O, int V, int N, int Threads, int Rank, class Index>
__global__ void __launch_bounds__(Threads)
    forward(O p, Scale call, Constants k, Walk<Rank, of::count> rows, int64 length) {
  wait_for_turn();
  Index row = Index(blockIdx.x) * Index(blockDim.y) + Index(threadIdx.y);
  bool is_live = row < Index(rows.size);
  auto at = rows.offsets(is_live ? row : 0);
  normalize_row<V, N>(p, call, k, at, is_live, length, [&](int column, auto values) {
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
