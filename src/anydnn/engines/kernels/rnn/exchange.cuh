// How the C blocks of a team pass floats to each other, in rounds.
//
// In a round each block gets U floats from every block for each of N sequences, and `receive` gives
// them in its shared memory. It cannot send the next round before it has got this one, so no block
// is more than one round ahead of another, and two buffers are enough. The block must pass a
// barrier between `receive` and its next round.
#pragma once
#include "numbers.cuh"
#include "ptx_cluster.cuh"

enum class Link { none, cluster, memory };

// With a Stride, all blocks get the same floats, as [N][Stride]. They are passed to `share` by
// whole warps, with a sequence's units in neighbouring lanes. Without one, each block gets floats
// of its own from `send`, as [C][N][U].
template <int C_, int U_, int N_, int Stride = 0>
struct Routes {
  static constexpr int C = C_, U = U_, N = N_, kCount = C * N * U;
  static constexpr bool kIsCommon = Stride > 0;
  static constexpr int kRoom = kIsCommon ? N * Stride : kCount;

  // The index of one of this block's floats among all that a block gets.
  static int index(int n, int unit) {
    const int rank = blockIdx.x % C;
    return (kIsCommon ? n * C + rank : rank * N + n) * U + unit;
  }

  static int place(int index) {
    return kIsCommon && Stride > C * U ? index + index / (C * U) * (Stride - C * U) : index;
  }
};

template <Link link, class Routes, int Threads>
struct Exchange;

// A team of one block.
template <class Routes, int Threads>
struct Exchange<Link::none, Routes, Threads> {
  struct Shared {
    alignas(16) float inbox[Routes::kRoom];
  };
  Shared& shared;

  Exchange(Shared& shared, uint64*) : shared(shared) { __syncthreads(); }

  void share(bool is_wanted, int n, int unit, float value) {
    if (is_wanted) shared.inbox[Routes::place(Routes::index(n, unit))] = value;
  }

  const float* receive() {
    __syncthreads();
    return shared.inbox;
  }

  void close() {}
};

#if __CUDA_ARCH__ == 900
// The team is a cluster, whose blocks write into each other's shared memory.
template <class Routes, int Threads>
struct Exchange<Link::cluster, Routes, Threads> {
  static constexpr int kSent = 4;
  struct Shared {
    alignas(16) float inbox[2][Routes::kRoom];
    ClusterBarrier barriers[2];
  };
  Shared& shared;
  unsigned round = 0;

  Exchange(Shared& shared, uint64*) : shared(shared) {
    if (threadIdx.x < 2) shared.barriers[threadIdx.x].open();
    sync_cluster();
  }

  void send(int rank, int n, int unit, Values<float, kSent> values) {
    float* place = shared.inbox[round & 1] + Routes::place(Routes::index(n, unit));
    uint4 words;
    memcpy(&words, &values, sizeof(words));
    shared.barriers[round & 1].send(rank, reinterpret_cast<uint4*>(place), words);
  }

  void share(bool is_wanted, int n, int unit, float value) {
    Values<float, 4> values;
    for (int i = 0; i < 4; ++i) values[i] = __shfl_sync(0xffffffff, value, i, 4);
#pragma unroll
    for (int first = 0; first < Routes::C; first += 4) {
      if (is_wanted && first + unit % 4 < Routes::C) send(first + unit % 4, n, unit & ~3, values);
    }
  }

  const float* receive() {
    shared.barriers[round & 1].receive(round / 2, Routes::kCount * sizeof(float));
    return shared.inbox[round++ & 1];
  }

  void close() { sync_cluster(); }
};
#endif

// The team meets in global memory, so all of its blocks must be running. A float travels with the
// number of its round in one 64-bit word, which needs no fence. The mail starts as zeros.
template <class Routes, int Threads>
struct Exchange<Link::memory, Routes, Threads> {
  static constexpr int kSent = 2, kCount = Routes::kCount;
  static constexpr int kBoxes = Routes::kIsCommon ? 1 : Routes::C;
  struct Shared {
    alignas(16) float inbox[Routes::kRoom];
  };
  Shared& shared;
  uint64* mail;  // the team's: [kBoxes][2][kCount]
  unsigned round = 1;

  Exchange(Shared& shared, uint64* all) : shared(shared) {
    mail = all + (blockIdx.y * gridDim.x + blockIdx.x) / Routes::C * (kBoxes * 2 * kCount);
    __syncthreads();
  }

  uint64* box(int rank) const { return mail + (rank % kBoxes * 2 + round % 2) * kCount; }
  uint64 stamped(float value) const { return uint64(round) << 32 | __float_as_uint(value); }

  void send(int rank, int n, int unit, Values<float, kSent> values) {
    asm volatile("st.relaxed.gpu.global.v2.b64 [%0], {%1, %2};"
                 :
                 : "l"(box(rank) + Routes::index(n, unit)), "l"(stamped(values[0])),
                   "l"(stamped(values[1]))
                 : "memory");
  }

  void share(bool is_wanted, int n, int unit, float value) {
    if (!is_wanted) return;
    asm volatile("st.relaxed.gpu.global.b64 [%0], %1;"
                 :
                 : "l"(box(0) + Routes::index(n, unit)), "l"(stamped(value))
                 : "memory");
  }

  // A thread reads up to 8 pairs of words at once, again and again until all are of this round.
  const float* receive() {
    constexpr int kPairs = (kCount / 2 + Threads - 1) / Threads, kTurns = (kPairs + 7) / 8;
    constexpr int kAtOnce = (kPairs + kTurns - 1) / kTurns;
    const uint64* own = box(blockIdx.x % Routes::C);
#pragma unroll 1
    for (int first = 2 * threadIdx.x; first < kCount; first += 2 * kAtOnce * Threads) {
      uint64 words[kAtOnce][2];
      bool is_done;
      do {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];"
                       : "=l"(words[i][0]), "=l"(words[i][1])
                       : "l"(own + min(first + 2 * i * Threads, kCount - 2))
                       : "memory");
        }
        is_done = true;
        for (auto& pair : words) is_done &= (pair[0] >> 32 == round) & (pair[1] >> 32 == round);
      } while (!is_done);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int index = first + 2 * i * Threads;
        const Values<float, 2> pair = {__uint_as_float(words[i][0]), __uint_as_float(words[i][1])};
        if (index < kCount) store(shared.inbox + Routes::place(index), pair);
      }
    }
    ++round;
    __syncthreads();
    return shared.inbox;
  }

  void close() {}
};
