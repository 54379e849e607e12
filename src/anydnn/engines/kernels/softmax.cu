// Softmax, its logarithm, and their gradients, over any axes. A `Pass` is from softmax.cuh.
//
// `direct`: teams read and write global memory, on any strides.
// `staged`: for short rows that follow each other but do not start on 16 bytes, as 21 classes in
// channels-last order do. A block moves many rows through shared memory in whole packs, and its
// teams take them in turns from there.
#include "softmax.cuh"

template <class T, class Pass, Blend blend, int Threads, int Resident, bool Across, int V,
          int KeptRank, int ReducedRank, class Index, int N = Pass::inputs>
__global__ void __launch_bounds__(Threads, Resident)
    direct(Values<const T*, N> inputs, T* out, Scale scale, Walk<KeptRank, N + 1> kept,
           Walk<ReducedRank, N + 1> reduced) {
  using Mine = Team<Across, Threads>;
  Index item = Mine::template item<Index>();
  bool live = item < Index(kept.size);
  auto base = kept.offsets(live ? item : 0);
  Index lane = Mine::lane(), lanes = Mine::lanes();
  auto address = [&](auto* data, int t, Index i) {
    if constexpr (ReducedRank == 1) {
      Index stride = reduced.axis[0].stride[t];
      return data + (base[t] + lane * stride) + i * int64(lanes * stride);
    } else {
      return data + (base[t] + reduced.offsets(lane + i * lanes)[t]);
    }
  };
  Index count = (Index(reduced.size) - lane + lanes - 1) >> (__ffs(int(lanes)) - 1);
  Pass::template run<T, V, Mine>(
      live ? count : 0, [&](int t, Index i) { return address(inputs[t], t, i); },
      [&](Index i, auto values) { scale.store<blend>(address(out, N, i), values); });
}

// The tensors hold `size` elements, in rows of `length`, and a block takes `rows` of those.
// They fill at most `Packs` packs for each thread. A lane takes `share` neighbours of a row.
template <class T, class Pass, int Packs, int N = Pass::inputs>
__global__ void __launch_bounds__(kBlock)
    staged(Values<const T*, N> inputs, T* out, Scale, int64 size, int64 length, int64 rows,
           int64 share) {
  constexpr int V = 16 / sizeof(T);
  __shared__ Pack<T, V> slabs[N][Packs * kBlock];
  auto slab = [&](int t) { return reinterpret_cast<T*>(slabs[t]); };
  int64 start = blockIdx.x * rows * length;
  int count = min(rows * length, size - start), thread = threadIdx.y * blockDim.x + threadIdx.x;
  int tail = count / V * V + thread;

  Pack<T, V> packs[N][Packs];
#pragma unroll
  for (int i = 0; i < N * Packs; ++i) {
    int t = i / Packs, at = (i % Packs * kBlock + thread) * V;
    packs[t][i % Packs] = load_pack_if<V>(at + V <= count, inputs[t] + start + at, T());
  }
#pragma unroll
  for (int i = 0; i < N * Packs; ++i) {
    int t = i / Packs, at = (i % Packs * kBlock + thread) * V;
    if (at + V <= count) store_pack(slab(t) + at, packs[t][i % Packs]);
  }
  for (int t = 0; t < N && tail < count; ++t) slab(t)[tail] = inputs[t][start + tail];
  __syncthreads();

  int skipped = threadIdx.x * int(share), mine = min(int(length) - skipped, int(share));
#pragma unroll 1
  for (int turn = 0; turn < count; turn += blockDim.y * int(length)) {
    int row = turn + threadIdx.y * int(length);
    Pass::template run<T, 1, Team<false>>(
        row < count ? mine : 0, [&](int t, int i) { return slab(t) + row + skipped + i; },
        [&](int i, auto values) { store(slab(0) + row + skipped + i, values); });
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < Packs; ++i) {
    int at = (i * kBlock + thread) * V;
    if (at + V <= count) store_pack(out + start + at, load_pack<V>(slab(0) + at));
  }
  if (tail < count) out[start + tail] = slab(0)[tail];
}
