// outputs = function(inputs), on any strides, and a copy between two memory orders.
//
// `map`: the axes are in the first output's memory order. A thread takes `Unroll` packs of V
// elements, a block apart, and loads them all before it computes. So an output may be an input.
// `transpose`: a block moves one tile through shared memory, so that it reads along the input's
// fastest axis and writes along the output's.
#include "expression.cuh"
#include "indexing.cuh"
#include "inputs.cuh"
#include "ptx_launch.cuh"

struct Identity {
  int64 unused;

  template <class A>
  Values<A, 1> operator()(const Values<A, 1>& x) const {
    return x;
  }
};

template <class T, Blend blend>
struct Output {
  template <class Index, class A, int V>
  static void write(void* data, Index offset, Scale scale, const Values<A, V>& values) {
    scale.store<blend>(static_cast<T*>(data) + offset, values);
  }
};

template <class... Sink>
struct Outputs {
  static constexpr int count = sizeof...(Sink);
  void* data[count];

  // Pack i goes to offsets[i].
  template <class Offsets, class Packs>
  __forceinline__ void write(const Offsets& offsets, Scale scale, const Packs& packs) const {
    int i = 0;
    ((Sink::write(data[i], offsets[i], scale, packs[i]), ++i), ...);
  }
};

// Loads `Unroll` packs, and then computes and stores them. offsets(u) says where pack u is.
template <class A, int V, int Unroll, class Sources, class Sinks, class Function, class Offsets,
          class IsWanted>
__forceinline__ void apply(const Sources& inputs, const Sinks& outputs, Scale scale,
                           const Function& function, Offsets offsets, IsWanted is_wanted) {
  constexpr int N = Sources::count, M = Sinks::count;
  Values<Values<A, N>, V> arguments[Unroll];
  decltype(offsets(0)) at[Unroll];
#pragma unroll
  for (int u = 0; u < Unroll; ++u) {
    at[u] = offsets(u);
    arguments[u] = inputs.template read<A, V>(at[u]);
  }
#pragma unroll
  for (int u = 0; u < Unroll; ++u) {
    Values<Values<A, V>, M> packs;
#pragma unroll
    for (int v = 0; v < V; ++v) {
      auto results = function(arguments[u][v]);
#pragma unroll
      for (int m = 0; m < M; ++m) packs[m][v] = results[m];
    }
    if (is_wanted(u)) outputs.write(at[u].at + N, scale, packs);
  }
}

// If `Ragged`, the walk has one axis, and a last block takes the `rest` after its whole packs.
template <class Function, class A, class Sources, class Sinks, int V, int Unroll, bool Ragged,
          int Rank, class Index, int Count = Sources::count + Sinks::count>
__global__ void map(Sources inputs, Sinks outputs, Scale scale, Function function,
                    Walk<Rank, Count> walk, int64 rest) {
  wait_for_turn();
  Index size = walk.size;
  if constexpr (Ragged) {
    if (blockIdx.x == gridDim.x - 1) {
      if (threadIdx.x >= rest) return;
      auto at = walk.offsets(size);
#pragma unroll
      for (int t = 0; t < Count; ++t) at[t] += walk.axis[0].stride[t] ? threadIdx.x : 0;
      return apply<A, 1, 1>(
          inputs, outputs, scale, function, [&](int) { return at; }, [](int) { return true; });
    }
  }
  Index first = Index(blockIdx.x) * Index(blockDim.x) * Unroll + Index(threadIdx.x);
  // Past the end it reads the last pack again, so that no branch holds the other loads up.
  apply<A, V, Unroll>(
      inputs, outputs, scale, function,
      [&](int u) { return walk.offsets(min(first + u * Index(blockDim.x), size - 1)); },
      [&](int u) { return first + u * Index(blockDim.x) < size; });
}

template <class T, Blend blend, int V, int Rank, class Index>
__global__ void fill(T* out, Scale scale, Real value, Walk<Rank, 1> walk) {
  Index position = thread_number<Index>();
  if (position >= Index(walk.size)) return;
  auto values = Values<Wide<T>, V>::all(value.as<Wide<T>>());
  scale.store<blend>(out + walk.offsets(position)[0], values);
}

// Arithmetic is in double if either end is.
template <class In, class Out>
using Common = decltype(true ? Wide<In>() : Wide<Out>());

// An axis that is cut into tiles.
struct Side {
  int64 size, x_stride, y_stride;
  Divisor tiles;
};

constexpr int kTile = 64;

// `along` is the fastest axis of x, and `across` that of y. A block has `Rows` rows of threads.
template <class In, class Out, Blend blend, int Rows, int Rank, class Index>
__global__ void __launch_bounds__(kTile* Rows)
    transpose(const In* x, Out* y, Scale scale, Side along, Side across, Walk<Rank, 2> rest) {
  __shared__ In tile[kTile][kTile + (sizeof(In) < 4 ? 4 / sizeof(In) : 1)];
  Index block = blockIdx.x;
  Index a0 = along.tiles.peel(block) * kTile, b0 = across.tiles.peel(block) * kTile;
  auto base = rest.offsets(block);
  int lane = threadIdx.x;
#pragma unroll
  for (int i = 0; i < kTile; i += Rows) {
    int row = i + threadIdx.y;
    Index a = a0 + lane, b = b0 + row;
    if (a < Index(along.size) && b < Index(across.size)) {
      tile[row][lane] = x[base[0] + a * Index(along.x_stride) + b * Index(across.x_stride)];
    }
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kTile; i += Rows) {
    int row = i + threadIdx.y;
    Index a = a0 + row, b = b0 + lane;
    if (a < Index(along.size) && b < Index(across.size)) {
      Out* target = y + (base[1] + a * Index(along.y_stride) + b * Index(across.y_stride));
      scale.store<blend>(target, Values<Common<In, Out>, 1>::all(widen(tile[lane][row])));
    }
  }
}
