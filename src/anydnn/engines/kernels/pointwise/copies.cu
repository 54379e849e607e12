// Several copies in one launch, each on its own strides.
//
// The blocks are divided between the copies. A thread takes `Unroll` words, a block apart, and
// loads them all before it stores any.
#include "indexing.cuh"

template <int Rank>
struct Part {
  int64 first_block;
  Walk<Rank, 2> walk;  // in words
};

// As grid constants, the arrays are indexed where they are, and not copied for each thread.
template <int Bytes, int Unroll, int Count, int Rank, class Index>
__global__ void copies(const __grid_constant__ Values<const Word<Bytes>*, Count> xs,
                       const __grid_constant__ Values<Word<Bytes>*, Count> ys, Scale,
                       const __grid_constant__ Values<Part<Rank>, Count> parts) {
  int mine = 0;
#pragma unroll
  for (int i = 1; i < Count; ++i) mine += blockIdx.x >= unsigned(parts[i].first_block);
  const auto& [first_block, walk] = parts[mine];
  Index first = Index(blockIdx.x - first_block) * Index(blockDim.x) * Unroll + Index(threadIdx.x);
  Index last = walk.size - 1, targets[Unroll];
  Word<Bytes> words[Unroll];
#pragma unroll
  for (int u = 0; u < Unroll; ++u) {
    // Past the end it reads the last word again, so that no branch holds the other loads up.
    auto offsets = walk.offsets(min(first + u * Index(blockDim.x), last));
    words[u] = xs[mine][offsets[0]], targets[u] = offsets[1];
  }
#pragma unroll
  for (int u = 0; u < Unroll; ++u) {
    if (first + u * Index(blockDim.x) <= last) ys[mine][targets[u]] = words[u];
  }
}
