// One launch over many tensors of any dtypes, each of which comes with arrays of its shape.
//
// A block takes one chunk of one tensor, which it finds by bisection in a table among the kernel's
// parameters. All arrays of a tensor are packed in one order, so they are walked as flat arrays.
#pragma once
#include "inputs.cuh"
#include "teams.cuh"

constexpr int kChunk = 4096, kWidth = 4, kPacks = kChunk / kWidth / kBlock;

template <int N>
struct Pointers {
  void* at[N];
};

// `type` indexes float16, bfloat16, float, double. `is_mixed` says that the second array of a
// 16-bit tensor is float.
struct Entry {
  int64 size;
  int first_block;
  uint8 type, is_aligned, is_mixed;
};

template <int N>
struct Table {
  Entry entry[N];

  // Unused entries begin past the last block.
  int find() const {
    int index = 0;
    for (int step = N / 2; step; step /= 2) {
      if (entry[index + step].first_block <= int(blockIdx.x)) index += step;
    }
    return index;
  }
};

// A thread's share of a chunk: `Packs` packs of V elements, kBlock packs apart, from `start`.
template <class Type, int V, int Packs>
struct Share {
  using T = Type;
  static constexpr int width = V, packs = Packs;
  int64 start;

  int64 operator[](int pack) const { return start + pack * V * kBlock; }
};

template <class T, class Work>
inline void share_out(Entry entry, Work work) {
  int64 start = int64(blockIdx.x - entry.first_block) * kChunk;
  int count = entry.size - start < kChunk ? entry.size - start : kChunk;
  if (entry.is_aligned && count == kChunk) {
    constexpr int packs = sizeof(T) == 8 ? 1 : 2;  // as many as leave registers for a full SM
#pragma unroll 1
    for (int pack = 0; pack < kPacks; pack += packs) {
      work(Share<T, kWidth, packs>{start + (pack * kBlock + threadIdx.x) * kWidth});
    }
  } else {
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += kBlock) work(Share<T, 1, 1>{start + i});
  }
}

template <class Work>
inline void each_share(Entry entry, Work work) {
  if (entry.type == 0) share_out<float16>(entry, work);
  if (entry.type == 1) share_out<bfloat16>(entry, work);
  if (entry.type == 2) share_out<float>(entry, work);
  if (entry.type == 3) share_out<double>(entry, work);
}

// The one number of an `Inputs`, which lies in memory or has come with the launch.
template <class Source>
inline auto number(const Inputs<Source>& input) {
  return Source::template read<1>(input.data[0], 0)[0];
}

// The master, unless something has since written another value into the 16-bit parameter.
template <class T, class A>
inline A exact_value(A parameter, A master) {
  return widen(narrow<T>(master)) == parameter ? master : parameter;
}
