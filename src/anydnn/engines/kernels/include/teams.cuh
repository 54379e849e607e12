// Reductions within a block. A team of threads shares one item, which is a place on the axes that
// are kept, and its lanes divide the reduced axes between them.
#pragma once
#include "indexing.cuh"

constexpr int kBlock = 256;

template <class T>
inline T shuffle_xor(T value, int mask) {
  unsigned words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
  for (unsigned& word : words) word = __shfl_xor_sync(0xffffffff, word, mask);
  memcpy(&value, words, sizeof(T));
  return value;
}

// Blocks have `Threads` threads, and threadIdx.x always follows the fastest axis in memory.
// Across: that axis is kept, so a pack holds V items. Otherwise it holds V terms of one item.
template <bool Across, int Threads = kBlock>
struct Team {
  static constexpr bool across = Across;

  static int lane() { return Across ? threadIdx.y : threadIdx.x; }
  static int lanes() { return Across ? blockDim.y : blockDim.x; }

  template <class Index>
  static Index item() {
    return Across ? thread_number<Index>()
                  : Index(blockIdx.x) * Index(blockDim.y) + Index(threadIdx.y);
  }

  // Every thread of the block must call this. `combine` commutes, so all lanes get the same bits.
  template <class T, class Combine>
  static T reduce(T value, Combine combine) {
    // The lanes of a team differ in the bits of their thread number from `low` up to `high`.
    int low = Across ? blockDim.x : 1, high = Across ? Threads : blockDim.x;
    if constexpr (!Across && sizeof(T) <= 8) {
#pragma unroll
      for (int mask = 1; mask < 32; mask *= 2) {
        T both = combine(value, shuffle_xor(value, mask));
        value = mask < high ? both : value;
      }
    } else {
      for (int mask = low; mask < high && mask < 32; mask *= 2) {
        value = combine(value, shuffle_xor(value, mask));
      }
    }
    int step = low < 32 ? 32 : low;
    if (step < high) {
      __shared__ T shared[Threads];
      int thread = threadIdx.y * blockDim.x + threadIdx.x, first = thread & ~(high - step);
      __syncthreads();
      shared[thread] = value;
      __syncthreads();
      value = shared[first];
      for (int other = step; other < high; other += step) {
        value = combine(value, shared[first + other]);
      }
    }
    return value;
  }

  // As `reduce`, for each of several values by itself.
  template <class T, int N, class Combine>
  static Values<T, N> reduce_each(Values<T, N> values, Combine combine) {
    return reduce(values, [&](Values<T, N> a, const Values<T, N>& b) {
      for (int i = 0; i < N; ++i) a[i] = combine(a[i], b[i]);
      return a;
    });
  }

  // As `reduce`, for a value in each place of a pack. Each place gets the total of its item.
  template <class T, int V, class Combine>
  static Values<T, V> reduce_packs(Values<T, V> values, Combine combine) {
    if constexpr (Across) {
      return reduce_each(values, combine);
    } else {
      for (int v = 1; v < V; ++v) values[0] = combine(values[0], values[v]);
      return Values<T, V>::all(reduce(values[0], combine));
    }
  }
};

struct Add {
  template <class A>
  A operator()(A a, A b) const {
    return a + b;
  }
};

// A sum whose error does not grow with the number of terms, by Kahan's method.
template <class A>
struct Sum {
  A total = 0, lost = 0;

  void add(A term) {
    A corrected = term - lost, next = total + corrected;
    lost = isfinite(next) ? (next - total) - corrected : 0;
    total = next;
  }
};
