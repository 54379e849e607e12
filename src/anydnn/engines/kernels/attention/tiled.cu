// Attention and its gradients, without ever holding more than a tile of the scores.
//
// A block owns 64 rows and `Width` columns of one head of a result. It walks over the tiles of
// scores that enter them, computing each anew, so there are no atomics and the bits repeat.
// It uses no tensor cores.
#include "philox.cuh"
#include "sight.cuh"
#include "tiles.cuh"

enum class MaskType : int64 { none, boolean, own, single };

struct Geometry {
  int64 batch, heads, group, queries, keys, width, value_width;
  Visibility visibility;
  MaskType mask_type;
  Real scale;
  Rate rate;
  Strides q, k, v, mask, dy;

  int64 query(int64 b, int64 h, int64 i) const { return (b * heads + h) * queries + i; }
};

// From a query's scores, ``weight = exp(score - largest) * inverse``.
template <class A>
struct Statistics {
  A largest, inverse;
  A peak;  // of the additive mask, which is taken off it so that no digit of a score is lost
  A unused;
};

template <class T>
struct Inputs {
  const T *q, *k, *v;
  const void* mask;
  const char* lengths;
  const Philox* key;
  const T* dy;
  Statistics<Wide<T>>* statistics;
  Wide<T>* sums;

  Sight<int64> sight(const Geometry& g, int64 b) const {
    return {g.visibility, g.queries, g.keys, lengths, b};
  }
};

// The sizes and strides of what a kernel writes.
struct Result {
  int64 batch, heads, rows, columns;
  Strides strides;
};

// A tile's batch, head, first row and first column.
struct Place {
  int64 b, h, i, j;
};

// The tile of `result` that this block owns. Causal queries have more work the later they are, so
// those start first.
template <int Width, bool Backwards>
inline Place own(const Result& result) {
  uint32 across = (result.columns + Width - 1) / Width, down = (result.rows + kTile - 1) / kTile;
  uint32 column = blockIdx.x % across, row = blockIdx.x / across % down;
  uint32 head = blockIdx.x / across / down, heads = result.heads;
  return {head / heads, head % heads, int64(Backwards ? down - 1 - row : row) * kTile,
          int64(column) * Width};
}

// Calls `visit(j)` for each tile of keys of which the tile of queries from i on sees any.
template <class Visit>
inline void for_keys(const Sight<int64>& sight, int64 i, Visit visit) {
  const int64 stop = sight.stop(min(i + kTile, sight.queries) - 1);
  for (int64 j = sight.start(i) / kTile * kTile; j < stop; j += kTile) visit(j);
}

template <class A>
inline A additive(uint8 sees) {
  return sees ? A(0) : -infinity<A>();
}
template <class A, class M>
inline A additive(M value) {
  return widen(value);
}

// A thread's part of one tile of the scores.
template <class T>
struct Scores {
  using A = Wide<T>;
  using Block = Tiles<A>;
  using Part = typename Block::template Part<>;
  using PerRow = Values<A, Block::kRows>;

  const Inputs<T>& in;
  const Geometry& g;
  const Sight<int64>& sight;
  Block& tiles;
  Place at;

  Rows<T> q() const { return {in.q, g.q, at.b, at.h, at.i, g.queries, g.width}; }
  Rows<T> dy() const { return {in.dy, g.dy, at.b, at.h, at.i, g.queries, g.value_width}; }
  Rows<T> k() const { return {in.k, g.k, at.b, key_head(), at.j, sight.length, g.width}; }
  Rows<T> v() const { return {in.v, g.v, at.b, key_head(), at.j, sight.length, g.value_width}; }
  int64 key_head() const { return uint32(at.h) / uint32(g.group); }

  // Past the end these repeat the last index, so that loads need no branch.
  int64 query(int r) const { return min(at.i + Block::row(r), g.queries - 1); }
  int64 key(int c) const { return min(at.j + Block::column(c), g.keys - 1); }

  // Calls `use(r, c, value)` with what the mask adds to each score.
  template <class Use>
  void read_mask(Use use) const {
    auto read = [&]<class M>(const M* mask) {
      mask += g.mask.start(at.b, at.h);
#pragma unroll
      for (int r = 0; r < Block::kRows; ++r) {
        for (int c = 0; c < 4; ++c) {
          use(r, c, additive<A>(mask[query(r) * g.mask.row + key(c) * g.mask.column]));
        }
      }
    };
    if (g.mask_type == MaskType::boolean) read(static_cast<const uint8*>(in.mask));
    if (g.mask_type == MaskType::own) read(static_cast<const T*>(in.mask));
    if (g.mask_type == MaskType::single) read(static_cast<const float*>(in.mask));
  }

  // Sets the elements to `value` that are not seen, or are outside the scores.
  void hide(Part& part, A value) const {
    const bool is_inside =
        sight.start(at.i + kTile - 1) <= at.j && at.j + kTile <= sight.stop(at.i);
    if (is_inside && q().count == kTile) return;
#pragma unroll
    for (int r = 0; r < Block::kRows; ++r) {
      const int64 i = at.i + Block::row(r), start = sight.start(i) - at.j;
      const int64 stop = i < g.queries ? sight.stop(i) - at.j : 0;
      for (int c = 0; c < 4; ++c) {
        if (Block::column(c) < start || Block::column(c) >= stop) part[r][c] = value;
      }
    }
  }

  // To the largest values of the mask that this thread's rows see in its columns.
  void raise(PerRow& peaks) const {
    Part part;
    read_mask([&](int r, int c, A value) { part[r][c] = value; });
    hide(part, -infinity<A>());
#pragma unroll
    for (int r = 0; r < Block::kRows; ++r) {
      for (int c = 0; c < 4; ++c) peaks[r] = fmax(peaks[r], part[r][c]);
    }
  }

  template <class Peak>
  Part masked(Peak peak) const {
    Part scores = tiles.dots(q(), k());
    for (int r = 0; r < Block::kRows; ++r) {
      for (int c = 0; c < 4; ++c) scores[r][c] *= g.scale.as<A>();
    }
    read_mask([&](int r, int c, A value) {
      const bool is_hidden = g.mask_type == MaskType::boolean && value < 0;  // even a NaN
      scores[r][c] = is_hidden ? value : scores[r][c] + (value - peak(r));
    });
    hide(scores, -infinity<A>());
    return scores;
  }

  void drop(Part& part) const {
    if (!in.key) return;
    Philox philox = *in.key;
    uint32 kept = 0;
#pragma unroll 1
    for (int r = 0; r < Block::kRows; ++r) {
      uint64 position = g.query(at.b, at.h, query(r)) * g.keys + key(0);
      kept |= (g.rate.kept<4>(philox, position) & 15) << 4 * r;
    }
#pragma unroll
    for (int r = 0; r < Block::kRows; ++r) {
      for (int c = 0; c < 4; ++c) part[r][c] *= g.rate.factor<A>(kept, 4 * r + c);
    }
  }

  // The softmax, from the statistics.
  Part weights() const {
    const auto* head = in.statistics + g.query(at.b, at.h, 0);
    Part part = masked([&](int r) { return head[query(r)].peak; });
#pragma unroll
    for (int r = 0; r < Block::kRows; ++r) {
      A largest = head[query(r)].largest, inverse = head[query(r)].inverse;
      for (int c = 0; c < 4; ++c) part[r][c] = exp(part[r][c] - largest) * inverse;
    }
    return part;
  }

  // The gradient of the scores. The weights wait in shared memory, to spare registers.
  Part slopes() const {
    tiles.template share<false>(weights());
    Part part = tiles.dots(dy(), v());
    drop(part);
#pragma unroll
    for (int r = 0; r < Block::kRows; ++r) {
      A sum = in.sums[g.query(at.b, at.h, query(r))];
      auto weight = load<4>(&tiles.weights[Block::row(r)][Block::column(0)]);
      for (int c = 0; c < 4; ++c) part[r][c] = (part[r][c] - sum) * weight[c];
    }
    hide(part, 0);
    return part;
  }
};

template <class T, class A, int N, int Height>
inline void write(T* out, const Result& result, Place at, const Values<Values<A, N>, Height>& part,
                  const Values<A, Height>& factors) {
  out += result.strides.start(at.b, at.h);
#pragma unroll
  for (int r = 0; r < Height; ++r) {
#pragma unroll
    for (int c = 0; c < N; ++c) {
      int64 i = at.i + Tiles<A>::row(r), j = at.j + Tiles<A>::column(c);
      if (i < result.rows && j < result.columns) {
        out[i * result.strides.row + j * result.strides.column] =
            narrow<T>(part[r][c] * factors[r]);
      }
    }
  }
}

// Three blocks of float arithmetic fit a multiprocessor's registers.
#define BOUNDS __launch_bounds__(Tiles<Wide<T>>::kThreads, (sizeof(T) < 8 ? 3 : 1))

template <class T, int Width>
__global__ void BOUNDS attend(Inputs<T> in, T* y, Scale, Geometry g, Result result) {
  using A = Wide<T>;
  using Block = Tiles<A>;
  __shared__ Block tiles;
  Place owned = own<Width, true>(result);
  typename Block::template Part<Width> sums = {};
  const auto sight = in.sight(g, owned.b);
  auto tile = [&](int64 j) {
    return Scores<T>{in, g, sight, tiles, {owned.b, owned.h, owned.i, j}};
  };
  auto larger = [](A a, A b) { return fmax(a, b); };
  auto largest = Values<A, Block::kRows>::all(lowest_finite<A>());
  auto weight = Values<A, Block::kRows>::all(0), peaks = weight;
  if (g.mask_type > MaskType::boolean) {
    peaks = largest;
    for_keys(sight, owned.i, [&](int64 j) { tile(j).raise(peaks); });
    for (int r = 0; r < Block::kRows; ++r) peaks[r] = across_row(peaks[r], larger);
  }
  for_keys(sight, owned.i, [&](int64 j) {
    const Scores<T> scores = tile(j);
    auto part = scores.masked([&](int r) { return peaks[r]; });
#pragma unroll
    for (int r = 0; r < Block::kRows; ++r) {
      A most = largest[r];
      for (int c = 0; c < 4; ++c) most = fmax(most, part[r][c]);
      most = across_row(most, larger);
      A decay = exp(largest[r] - most);
      largest[r] = most;
      weight[r] *= decay;
      for (int c = 0; c < Width / kLanes; ++c) sums[r][c] *= decay;
      for (int c = 0; c < 4; ++c) weight[r] += part[r][c] = exp(part[r][c] - most);
    }
    scores.drop(part);
    tiles.template share<false>(part);
    tiles.template accumulate<Width>(sums, scores.v(), owned.j);
  });
#pragma unroll
  for (int r = 0; r < Block::kRows; ++r) {
    A total = across_row(weight[r], [](A a, A b) { return a + b; }) + sight.poison;
    weight[r] = total == 0 ? 0 : 1 / total;
    int64 i = owned.i + Block::row(r);
    if (in.statistics && !owned.j && !threadIdx.x && i < g.queries) {
      in.statistics[g.query(owned.b, owned.h, i)] = {largest[r], weight[r], peaks[r], 0};
    }
  }
  write(y, result, owned, sums, weight);
}

// sum(dy * y) for each query, by 16 threads.
template <class T>
__global__ void sum_rows(Inputs<T> in, const T* y, Scale, Geometry g, Strides strides) {
  int64 query = int64(blockIdx.x) * blockDim.y + threadIdx.y, count = g.query(g.batch, 0, 0);
  int64 i = query % g.queries, h = query / g.queries % g.heads, b = query / g.queries / g.heads;
  Wide<T> sum = 0;
  for (int64 c = threadIdx.x; c < g.value_width && query < count; c += kLanes) {
    sum += widen(y[strides.start(b, h) + i * strides.row + c * strides.column]) *
           widen(in.dy[g.dy.start(b, h) + i * g.dy.row + c * g.dy.column]);
  }
  sum = across_row(sum, [](auto a, auto b) { return a + b; });
  if (query < count && !threadIdx.x) in.sums[query] = sum;
}

template <class T, int Width>
__global__ void BOUNDS query_gradient(Inputs<T> in, T* dq, Scale, Geometry g, Result result) {
  using A = Wide<T>;
  __shared__ Tiles<A> tiles;
  Place owned = own<Width, true>(result);
  typename Tiles<A>::template Part<Width> sums = {};
  const auto sight = in.sight(g, owned.b);
  for_keys(sight, owned.i, [&](int64 j) {
    Scores<T> scores{in, g, sight, tiles, {owned.b, owned.h, owned.i, j}};
    tiles.template share<false>(scores.slopes());
    tiles.template accumulate<Width>(sums, scores.k(), owned.j);
  });
  write(dq, result, owned, sums, Values<A, Tiles<A>::kRows>::all(g.scale.as<A>() + sight.poison));
}

// The gradient of the keys, or of the `OfValues`.
template <class T, int Width, bool OfValues>
__global__ void BOUNDS key_gradient(Inputs<T> in, T* out, Scale, Geometry g, Result result) {
  using A = Wide<T>;
  __shared__ Tiles<A> tiles;
  Place owned = own<Width, false>(result);
  typename Tiles<A>::template Part<Width> sums = {};
  const auto sight = in.sight(g, owned.b);
  const int64 last = min(owned.i + kTile, sight.length) - 1;
  const int64 stop = last < owned.i ? 0 : sight.stop_query(last);
  for (int64 h = owned.h * g.group; h < (owned.h + 1) * g.group; ++h) {
    for (int64 i = sight.first_query(owned.i) / kTile * kTile; i < stop; i += kTile) {
      Scores<T> scores{in, g, sight, tiles, {owned.b, h, i, owned.i}};
      auto part = OfValues ? scores.weights() : scores.slopes();
      if (OfValues) scores.drop(part);
      __syncthreads();  // `slopes` reads the shared weights
      tiles.template share<true>(part);
      tiles.template accumulate<Width>(sums, OfValues ? scores.dy() : scores.q(), owned.j);
    }
  }
#pragma unroll
  for (int r = 0; r < Tiles<A>::kRows; ++r) {  // later keys get 0, whatever the queries hold
    if (owned.i + Tiles<A>::row(r) > last) sums[r] = sums[r].all(sight.poison);
  }
  write(out, result, owned, sums, Values<A, Tiles<A>::kRows>::all(OfValues ? 1 : g.scale.as<A>()));
}

// The slopes, summed along the axes on which the mask has size 1.
template <class T, class M>
__global__ void BOUNDS mask_gradient(Inputs<T> in, M* dmask, Scale, Geometry g, Result result) {
  using A = Wide<T>;
  using Block = Tiles<A>;
  __shared__ Block tiles;
  Place owned = own<kTile, false>(result);
  typename Block::template Part<> sums = {};
  // Stepping by the mask's size visits one tile, or all of them where that size is 1.
  int64 down = max(result.rows, int64(kTile)), across = max(result.columns, int64(kTile));
  for (int64 b = owned.b; b < g.batch; b += result.batch) {
    const auto sight = in.sight(g, b);
    for (int r = 0; r < Block::kRows; ++r) {
      for (int c = 0; c < 4; ++c) sums[r][c] += sight.poison;
    }
    for (int64 h = owned.h; h < g.heads; h += result.heads) {
      for (int64 i = owned.i; i < g.queries; i += down) {
        for (int64 j = owned.j; j < sight.stop(i + kTile - 1); j += across) {
          auto slopes = Scores<T>{in, g, sight, tiles, {b, h, i, j}}.slopes();
          for (int r = 0; r < Block::kRows; ++r) {
            for (int c = 0; c < 4; ++c) sums[r][c] += slopes[r][c];
          }
        }
      }
    }
  }
  tiles.template share<false>(sums);
  __syncthreads();
  int rows = result.rows == 1 ? kTile : 1, columns = result.columns == 1 ? kTile : 1;
#pragma unroll
  for (int r = 0; r < Block::kRows; ++r) {
    for (int c = 0; c < 4; ++c) {
      int top = Block::row(r), left = Block::column(c);
      sums[r][c] = 0;
      if (top + rows > kTile || left + columns > kTile) continue;
#pragma unroll 1
      for (int n = 0; n < rows * columns; ++n) {
        sums[r][c] += tiles.weights[top + n / columns][left + n % columns];
      }
    }
  }
  write(dmask, result, owned, sums, Values<A, Block::kRows>::all(1));
}
