// Reads and writes slices along an axis, at indices that may count from its end.
//
// Elements move as unsigned integers T, a pack of V to a thread. `walk` is over the slices that
// are read out or written in, their number, and the first slice of the indexed tensor. The other
// kernels have a thread for each index.
#include "indexing.cuh"
#include "integers.cuh"
#include "ptx_launch.cuh"

struct Axis {
  int64 size, count, index_stride;

  // Index i, counted from the start. It may be out of range.
  template <class Key>
  int64 index(const Key* indices, int64 i) const {
    int64 value = indices[i * index_stride];
    return value >= 0 ? value : same<Key, uint64> ? size : value + size;
  }

  int64 nearest(int64 index) const { return index < 0 ? 0 : index < size ? index : size - 1; }

  // The highest claim on a slice wins it. That of an index out of range is `count`.
  uint64 claim(int64 index, int64 i) const { return is_below(index, size) ? i : count; }
};

template <class T, int V>
inline Pack<T, V> repeated(int64 bits) {
  Pack<T, V> pack;
  for (int v = 0; v < V; ++v) pack.at[v] = T(bits);
  return pack;
}

template <class T, class Key, int V, int Rank, class Index>
__global__ void take(const T* x, const Key* indices, T* y, Scale, Axis axis, int64 stride,
                     int64 missing, Walk<Rank, 3> walk) {
  wait_for_turn();
  Index position = thread_number<Index>();
  if (position >= Index(walk.size)) return;
  auto at = walk.offsets(position);
  int64 index = axis.index(indices, at[1]);
  auto pack = repeated<T, V>(missing);
  if (is_below(index, axis.size)) pack = load_pack<V>(x + (at[2] + index * stride));
  store_pack(y + at[0], pack);
}

// `claims` has a place for each slice. Only those that an index names are used.
template <class Key>
__global__ void clear_claims(const Key* indices, uint64* claims, Scale, Axis axis) {
  int64 i = thread_number<int64>();
  if (i < axis.count) claims[axis.nearest(axis.index(indices, i))] = 0;
}

template <class Key>
__global__ void make_claims(const Key* indices, uint64* claims, Scale, Axis axis) {
  int64 i = thread_number<int64>();
  if (i >= axis.count) return;
  int64 index = axis.index(indices, i);
  atomicMax(claims + axis.nearest(index), axis.claim(index, i));
}

// If `claims` is null, each thread searches the indices for the highest.
template <class T, class Key, int V, int Rank, class Index>
__global__ void put(const T* values, const Key* indices, const uint64* claims, T* y, Scale,
                    Axis axis, int64 stride, int64 missing, Walk<Rank, 3> walk) {
  wait_for_turn();
  Index position = thread_number<Index>();
  if (position >= Index(walk.size)) return;
  auto at = walk.offsets(position);
  int64 index = axis.index(indices, at[1]), slice = axis.nearest(index);
  uint64 highest = claims ? claims[slice] : 0;
  for (int64 i = 0; !claims && i < axis.count; ++i) {
    int64 other = axis.index(indices, i);
    if (axis.nearest(other) == slice) highest = max(highest, axis.claim(other, i));
  }
  if (axis.claim(index, at[1]) != highest) return;
  auto pack = repeated<T, V>(missing);
  if (is_below(index, axis.size)) pack = load_pack<V>(values + at[0]);
  store_pack(y + (at[2] + slice * stride), pack);
}

template <class Key>
__global__ void wrap(const Key* indices, int64* y, Scale, Axis axis, int64 stride) {
  int64 i = thread_number<int64>();
  if (i < axis.count) y[i * stride] = axis.index(indices, i);
}
