// Looks rows up in a table, and sums the gradient of each row, always in the same order.
//
// A thread has one pack of V features. The sums read dy in the order of the sorted indices. So that
// no thread adds up a long run of equal ones, a tree has the sum of every `kFan` neighbours that
// lie within one run, then of every `kFan` of those, and so on.
#include "integers.cuh"
#include "ptx_launch.cuh"
#include "teams.cuh"

constexpr int kFan = 16, kFanBits = 4;

// `walk` is over y, the indices and a row of w. A thread takes `Unroll` packs, a block apart.
template <class T, class Key, int V, int Unroll, int Rank, class Index>
__global__ void look_up(const Key* __restrict__ indices, const T* __restrict__ w, T* __restrict__ y,
                        Scale, int64 rows, int64 row_stride, Walk<Rank, 3> walk) {
  Index first = Index(blockIdx.x) * Index(blockDim.x) * Unroll + Index(threadIdx.x);
  Pack<T, V> packs[Unroll];
  Index targets[Unroll];
#pragma unroll
  for (int u = 0; u < Unroll; ++u) {
    auto at = walk.offsets(min(first + u * Index(blockDim.x), Index(walk.size) - 1));
    int64 row = indices[at[1]];
    bool is_valid = is_below(row, rows);
    targets[u] = at[0];
    packs[u] = load_pack<V>(w + (at[2] + (is_valid ? Index(row) * Index(row_stride) : 0)));
    if (!is_valid) packs[u] = Pack<T, V>::of(Values<float, V>::all(not_a_number<float>()));
  }
#pragma unroll
  for (int u = 0; u < Unroll; ++u) {
    if (first + u * Index(blockDim.x) < Index(walk.size)) store_pack(y + targets[u], packs[u]);
  }
}

struct Table {
  int64 count;  // of indices
  Divisor packs;
  int64 dy_row, dw_row;
  Walk<2, 2> places;  // of the packs in a row of dy and of dw
};

// Level 0 of the tree is dy, in sorted order. The others follow each other in `nodes`.
template <class T, int V, class Place, class Index>
struct Tree {
  using A = Wide<T>;
  const T* dy;
  const Place* order;
  A* nodes;
  Table table;
  Index pack;

  A* node(int level, Index i) const {
    for (int below = 1; below < level; ++below) i += Index(table.count >> below * kFanBits);
    return nodes + (i * Index(table.packs.value) + pack) * V;
  }

  void add(Values<A, V>& sum, int level, Index first, Index end) const {
    auto add_each = [&](auto address) {
#pragma unroll 4
      for (Index i = first; i < end; ++i) {
        auto term = load<V>(address(i));
        for (int v = 0; v < V; ++v) sum[v] += term[v];
      }
    };
    if (level) {
      const A* start = node(level, 0);
      add_each([&](Index i) { return start + i * Index(table.packs.value) * V; });
    } else {
      const T* start = dy + table.places.offsets(pack)[0];
      add_each([&](Index i) { return start + Index(order[i]) * Index(table.dy_row); });
    }
  }

  // Of a run. At each level, it adds the ends that fill no node of the next.
  Values<A, V> total(Index first, Index end, int levels) const {
    auto sum = Values<A, V>::all(0);
    for (int level = 0; first < end; ++level) {
      Index up = (first + kFan - 1) / kFan, up_end = end / kFan;
      bool climbs = level < levels && up < up_end;
      add(sum, level, first, climbs ? up * kFan : end);
      if (!climbs) break;
      add(sum, level, up_end * kFan, end);
      first = up, end = up_end;
    }
    return sum;
  }
};

template <class T, int V, class Place, class Index>
__global__ void grow(const T* dy, const Place* keys, const Place* order, Wide<T>* nodes, Scale,
                     Table table, int64 level) {
  wait_for_turn();
  Index i = thread_number<Index>(), pack = table.packs.peel(i);
  int bits = level * kFanBits;
  if (i >= Index(table.count >> bits) || keys[i << bits] != keys[((i + 1) << bits) - 1]) return;
  Tree<T, V, Place, Index> tree{dy, order, nodes, table, pack};
  auto sum = Values<Wide<T>, V>::all(0);
  tree.add(sum, level - 1, i * kFan, (i + 1) * kFan);
  store(tree.node(level, i), sum);
}

template <class T, int V, class Place, class Index, Blend blend>
__global__ void sum_runs(const T* dy, const Place* starts, const Place* order, Wide<T>* nodes,
                         T* dw, Scale scale, Table table, int64 levels, int64 rows) {
  wait_for_turn();
  Index row = thread_number<Index>(), pack = table.packs.peel(row);
  if (row >= Index(rows)) return;
  Tree<T, V, Place, Index> tree{dy, order, nodes, table, pack};
  auto sum = tree.total(starts[row], starts[row + 1], levels);
  scale.store<blend>(dw + (row * Index(table.dw_row) + table.places.offsets(pack)[1]), sum);
}

// Where most rows have no index, they are cleared first. Then the first place of each run sums it.
template <class T, int V, class Place, class Index, Blend blend>
__global__ void sum_few_runs(const T* dy, const Place* keys, const Place* order, Wide<T>* nodes,
                             T* dw, Scale scale, Table table, int64 levels, int64 rows) {
  wait_for_turn();
  Index first = thread_number<Index>(), pack = table.packs.peel(first), count = table.count;
  if (first >= count) return;
  Index row = keys[first], end = first + 1, step = 1;
  if (row == Index(rows) || (first && keys[first - 1] == row)) return;
  auto extends = [&] { return step <= count - end && keys[end + step - 1] == row; };
  for (; extends(); step *= 2) end += step;
  while (step /= 2) end += extends() ? step : 0;
  Tree<T, V, Place, Index> tree{dy, order, nodes, table, pack};
  auto sum = tree.total(first, end, levels);
  scale.store<blend>(dw + (row * Index(table.dw_row) + table.places.offsets(pack)[1]), sum);
}

// With no scratch: a warp has 32 packs of one row, and searches all the indices for that row.
template <class T, int V, class Key, class Index, Blend blend>
__global__ void search(const T* dy, const Key* indices, T* dw, Scale scale, Table table,
                       int64 index_stride, Divisor warps, int64 rows) {
  wait_for_turn();
  constexpr int kBatch = 4;  // of loads that are in flight together
  int lane = threadIdx.x % 32;
  Index row = Index(blockIdx.x) * Index(blockDim.x / 32) + Index(threadIdx.x / 32);
  Index pack = warps.peel(row) * 32 + lane;
  if (row >= Index(rows)) return;
  bool live = pack < Index(table.packs.value);
  Sum<Wide<T>> sums[V];
  for (Index first = 0; first < Index(table.count); first += 32 * kBatch) {
    bool is_mine[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      Index i = first + 32 * b + lane;
      is_mine[b] = i < Index(table.count) && int64(indices[i * Index(index_stride)]) == row;
    }
    for (int b = 0; b < kBatch; ++b) {
      for (unsigned found = __ballot_sync(0xffffffff, is_mine[b]); found && live;) {
        Pack<T, V> terms[kBatch];
#pragma unroll
        for (auto& term : terms) {
          Index source = first + 32 * b + __ffs(found) - 1;
          term = load_pack_if<V>(
              found, dy + (source * Index(table.dy_row) + table.places.offsets(pack)[0]), T());
          found &= found - 1;
        }
        for (int v = 0; v < V; ++v) {
          Wide<T> batch = 0;
          for (auto& term : terms) batch += widen(term.at[v]);
          sums[v].add(batch);
        }
      }
    }
  }
  Values<Wide<T>, V> sum;
  for (int v = 0; v < V; ++v) sum[v] = sums[v].total;
  if (live)
    scale.store<blend>(dw + (row * Index(table.dw_row) + table.places.offsets(pack)[1]), sum);
}
