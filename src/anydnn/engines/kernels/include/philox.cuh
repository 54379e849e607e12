// Philox4x32-10 (Salmon et al., 2011), and the dropout masks that it gives.
#pragma once
#include "numbers.cuh"

// The random numbers of one call. `seed` is Philox's key, and `count` the high half of its counter.
struct Philox {
  uint64 seed, count;

  // Seven rounds are the fewest with which its authors found it to pass BigCrush.
  template <int Rounds = 10>
  Values<uint32, 4> words(uint64 counter) const {
    Values<uint32, 4> x = {uint32(counter), uint32(counter >> 32), uint32(count),
                           uint32(count >> 32)};
#pragma unroll
    for (uint32 step = 0; step < Rounds; ++step) {
      // As products of 64 bits, these would each take a needless addition.
      constexpr uint32 kA = 0xD2511F53u, kC = 0xCD9E8D57u;
      uint32 low = uint32(seed) + step * 0x9E3779B9u;
      uint32 high = uint32(seed >> 32) + step * 0xBB67AE85u;
      x = {__umulhi(x[2], kC) ^ x[1] ^ low, x[2] * kC, __umulhi(x[0], kA) ^ x[3] ^ high, x[0] * kA};
    }
    return x;
  }
};

// As `Rate` in problems/dropout.py.
struct Rate {
  int64 threshold;
  Real gain;

  // Bit i says whether element `position + i` is kept, for i below N, a multiple of 4.
  template <int N>
  uint32 kept(const Philox& philox, uint64 position) const {
    auto four = [&](int i) {
      auto words = philox.words(position / 4 + i / 4);
      uint32 bits = 0;
      for (int w = 0; w < 4; ++w) bits |= uint32(words[w] >= uint32(threshold)) << (i + w);
      return bits;
    };
    uint32 bits = 0;
#pragma unroll
    for (int i = 0; i < N; i += 4) bits |= four(i);
    return position % 4 ? (bits | four(N)) >> position % 4 : bits;
  }

  template <class A>
  A factor(uint32 kept, int i) const {
    return kept >> i & 1 ? gain.as<A>() : A(0);
  }
};
