// Groups the places 0, 1, ... of some integer keys by key, and within a key in rising order.
//
// A radix sort takes one byte of the keys in each pass, the lowest first. Every block owns a run of
// `share` places: `tally` counts its bytes, and `distribute` moves it, a thread for each place, to
// where the tallies of all the blocks say. Few keys are sorted by `rank` alone, which counts for
// each the ones that go before it. `find_starts` has a thread for each key.
#include "indexing.cuh"
#include "integers.cuh"
#include "ptx_launch.cuh"

constexpr int kBytes = 256, kWarps = kBytes / 32, kMostRanked = 4096;

struct Pass {
  int64 count, share, stride, groups, shift;

  // Keys out of range go last.
  template <class Index, class Key>
  Index key(const Key* keys, int64 place) const {
    int64 key = keys[place * stride];
    return is_below(key, groups) ? key : groups;
  }

  template <class Index>
  int byte(Index key) const {
    return key >> shift & (kBytes - 1);
  }

  int64 first() const { return blockIdx.x * share; }
  int64 end() const { return min(first() + share, count); }
};

template <class Key, class Index>
__global__ void __launch_bounds__(kBytes) tally(const Key* keys, Index* tallies, Scale, Pass pass) {
  wait_for_turn();
  __shared__ unsigned counts[kBytes];
  counts[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll 4
  for (int64 place = pass.first() + threadIdx.x; place < pass.end(); place += kBytes) {
    atomicAdd(&counts[pass.byte(pass.key<Index>(keys, place))], 1u);
  }
  __syncthreads();
  tallies[blockIdx.x * kBytes + threadIdx.x] = counts[threadIdx.x];
}

// Where this block's first key with this thread's byte goes.
template <class Index>
inline Index first_target(const Index* tallies) {
  __shared__ Index warp_totals[kWarps];
  Index all = 0, earlier = 0;
#pragma unroll 16
  for (int block = 0; block < gridDim.x; ++block) {
    Index count = tallies[block * kBytes + threadIdx.x];
    all += count, earlier += block < blockIdx.x ? count : 0;
  }
  Index through = all;
  for (int gap = 1; gap < 32; gap *= 2) {
    Index below = __shfl_up_sync(0xffffffff, through, gap);
    if (threadIdx.x % 32 >= gap) through += below;
  }
  if (threadIdx.x % 32 == 31) warp_totals[threadIdx.x / 32] = through;
  __syncthreads();
  for (int warp = 0; warp < threadIdx.x / 32; ++warp) through += warp_totals[warp];
  return through - all + earlier;
}

// `order` is null in the first pass.
template <class Key, class Index>
__global__ void __launch_bounds__(kBytes)
    distribute(const Key* keys, const Index* order, const Index* tallies, Index* moved_keys,
               Index* moved_order, Scale, Pass pass) {
  wait_for_turn();
  __shared__ Index targets[kWarps][kBytes];
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  Index next = first_target(tallies);
  for (int64 round = pass.first(); round < pass.end(); round += kBytes) {
    int64 place = round + threadIdx.x;
    bool live = place < pass.end();
    Index key = live ? pass.key<Index>(keys, place) : 0;
    Index origin = live && order ? order[place] : place;
    int byte = pass.byte(key);
    unsigned equals = __ballot_sync(0xffffffff, live);
    for (int bit = 0; bit < 8; ++bit) {
      unsigned set = __ballot_sync(0xffffffff, byte >> bit & 1);
      equals &= byte >> bit & 1 ? set : ~set;
    }
    int rank = __popc(equals & ((1u << lane) - 1));
    __syncwarp();
    for (int i = lane; i < kBytes; i += 32) targets[warp][i] = 0;
    __syncwarp();
    if (live && !rank) targets[warp][byte] = __popc(equals);
    __syncthreads();
    for (int w = 0; w < kWarps; ++w) {
      Index count = targets[w][threadIdx.x];
      targets[w][threadIdx.x] = next;
      next += count;
    }
    __syncthreads();
    if (live) {
      Index target = targets[warp][byte] + rank;
      moved_keys[target] = key, moved_order[target] = origin;
    }
  }
}

// A block has 32 places, one for each lane, and its warps share the keys to compare them with.
template <class Key, class Index>
__global__ void __launch_bounds__(kBytes)
    rank(const Key* keys, Index* moved_keys, Index* moved_order, Scale, Pass pass) {
  wait_for_turn();
  __shared__ Index all[kMostRanked];
  __shared__ int counts[kWarps][32];
  int count = pass.count, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll 8
  for (int i = threadIdx.x; i < count; i += kBytes) all[i] = pass.key<Index>(keys, i);
  __syncthreads();
  int place = blockIdx.x * 32 + lane, before = 0;
  Index key = all[min(place, count - 1)];
#pragma unroll 8
  for (int i = warp; i < count; i += kWarps) before += all[i] < key + (i < place);
  counts[warp][lane] = before;
  __syncthreads();
  if (warp || place >= count) return;
  for (int w = 1; w < kWarps; ++w) before += counts[w][lane];
  moved_keys[before] = key, moved_order[before] = place;
}

template <class Index>
__global__ void find_starts(const Index* sorted, Index* starts, Scale, int64 count, int64 groups) {
  wait_for_turn();
  Index key = thread_number<Index>(), low = 0, high = count;
  if (key > groups) return;
  while (low < high) {
    Index middle = low + (high - low) / 2;
    if (sorted[middle] < key) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  starts[key] = low;
}
