// How blocks go over items and their terms, when each item has coefficients or sums of its own.
//
// A thread has two roles. In one it belongs to the team of a single item, as in teams.cuh: there
// it finds coefficients and finishes sums. In the other it moves packs, which hold V items if
// `Across` and V terms otherwise. `spread` and `collect` carry values between the roles. So a pack
// may straddle any axes of the small tensors, and nothing is computed V times.
//
// The terms are taken in rounds of U packs per lane. The rows of the grid share the rounds.
#pragma once
#include "teams.cuh"

template <bool Across, int Width, int ItemRank, int TermRank, int Count, class Index>
struct Traversal {
  static constexpr bool across = Across;
  static constexpr int V = Width, U = 4, kItems = Across ? V : 1;
  using At = Values<Index, Count>;

  Walk<ItemRank, Count> items;
  Walk<TermRank, Count> terms;  // in packs, unless Across
  Divisor columns;              // packs side by side in a block, if Across
  int64 lead, step, rounds;     // a row of the grid starts at row * lead, and takes `rounds`
  int64 backwards;              // whether the grid counts from its end
  int64 part_stride;            // between the partial results of two rows of the grid

  Index tile() const { return backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x; }
  Index item() const {
    return Across ? tile() * Index(blockDim.x) + Index(threadIdx.x)
                  : tile() * Index(blockDim.y) + Index(threadIdx.y);
  }
  bool is_live() const { return item() < Index(items.size); }
  bool is_writer() const { return is_live() && Team<Across>::lane() == 0; }
  At own() const { return items.offsets(is_live() ? item() : 0); }

  // From one place of a pack to the next, for a tensor whose last axis holds whole packs.
  Index pitch(int tensor) const {
    return Across ? items.axis[ItemRank - 1].stride[tensor]
                  : terms.axis[TermRank - 1].stride[tensor] / V;
  }

  // Calls round(each) for each round, in which each(visit) calls visit(u, offsets) for each pack.
  // A round goes over its packs once to load them all, and again to use them.
  template <class Round>
  void run(bool reversed, Round round, bool only_first = false) const {
    int lane = Across ? thread() : threadIdx.x, lanes = blockDim.x;
    Index first = item();
    if constexpr (Across) {
      first = tile() * Index(blockDim.x) + columns.peel(lane) * V;
      lanes = blockDim.y * V;
    }
    if (first >= Index(items.size)) return;
    At base = items.offsets(first);
    Index count = terms.size, total = (count + U * lanes - 1) / (U * lanes);
    Index index = Index(blockIdx.y) * Index(lead);
    Index end = min(total, index + Index(rounds) * Index(step));
    for (; index < end; index += Index(step)) {
      Index start = (reversed ? total - 1 - index : index) * (U * lanes) + lane;
      round([&](auto visit) {
#pragma unroll
        for (int u = 0; u < U; ++u) {
          if (start + u * lanes >= count) break;
          At at = terms.offsets(start + u * lanes);
#pragma unroll
          for (int t = 0; t < Count; ++t) at[t] += base[t];
          visit(u, at);
        }
      });
      if (only_first) break;
    }
  }

  // Each place of the thread's packs gets the value of its item's first lane.
  template <class A>
  Values<A, V> spread(A value) const {
    __shared__ Pack<A, V> shared[kBlock / V];
    A* flat = shared[0].at;
    __syncthreads();
    if (Team<Across>::lane() == 0) flat[Across ? threadIdx.x : threadIdx.y] = value;
    __syncthreads();
    int number = thread();
    return Across ? load<V>(flat + columns.peel(number) * V) : Values<A, V>::all(flat[threadIdx.y]);
  }

  // Trades a value for each item of the thread's packs for as many that belong to its own item.
  template <class A>
  Values<A, kItems> collect(Values<A, kItems> values) const {
    if constexpr (kItems > 1) {
      __shared__ Pack<A, V> shared[kBlock];
      A* flat = shared[0].at;
      __syncthreads();
      store(flat + thread() * V, values);
      __syncthreads();
      for (int v = 0; v < V; ++v) values[v] = flat[thread() + v * kBlock];
    }
    return values;
  }

  template <class T, class Combine = Add>
  static T total(T value, Combine combine = {}) {
    return Team<Across>::reduce(value, combine);
  }

 private:
  static int thread() { return threadIdx.y * blockDim.x + threadIdx.x; }
};
