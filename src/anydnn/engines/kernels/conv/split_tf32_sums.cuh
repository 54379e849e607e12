// The arithmetic of split_tf32.cu: three of the four products of two terms.
//
// Tensor cores truncate their sums. So those of the high terms run for 16 terms at most, and are
// then added in ordinary float32. The two small products have a sum of their own, in which
// truncation does no harm.
#pragma once
#include "ptx_hopper_tf32.cuh"
#include "ptx_tf32.cuh"
#include "split_tf32.cuh"

template <int Count>
inline void pin(float (&sums)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) pin(sums[i]);
}

// A warp's 16 rows of one step of a, as operands of the tensor cores.
struct Fragments {
  unsigned high[4][4], low[4][4];

  static Fragments of(const unsigned (&values)[4][4]) {
    Fragments terms;
    for (int k = 0; k < 4; ++k) {
      for (int i = 0; i < 4; ++i) {
        terms.high[k][i] = high_term(__uint_as_float(values[k][i]));
        terms.low[k][i] = low_term(__uint_as_float(values[k][i]), terms.high[k][i]);
      }
    }
    return terms;
  }

  void pin() {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      asm volatile("" : "+r"(high[i / 4][i % 4]), "+r"(low[i / 4][i % 4])::"memory");
    }
  }
};

// A thread's share of a tile.
template <int Columns>
struct Sums {
  using Terms = float[2][Columns * kDepth];

  float large[Columns / 2] = {}, small[Columns / 2] = {};

  // An A100 truncates twice as often and a bit sooner, so each instruction's sums are added.
  void add_by_warp(const Fragments& a, const Terms& b) {
    const int row = threadIdx.x % 8, chunk = threadIdx.x / 8 % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < Columns / 2; i += 4) {
        const int at = (2 * i + row) * kDepth + ((4 * half + chunk) ^ row) * 4;
        unsigned high[4], low[4];
        load_blocks<false>(high, b[0] + at), load_blocks<false>(low, b[1] + at);
        auto& sums = reinterpret_cast<float (&)[4]>(small[i]);
        for (int k = 0; k < 2; ++k) {
          float piece[4] = {};
          multiply_add<float>(sums, a.high[2 * half + k], low[2 * k], low[2 * k + 1]);
          multiply_add<float>(piece, a.high[2 * half + k], high[2 * k], high[2 * k + 1]);
          multiply_add<float>(sums, a.low[2 * half + k], high[2 * k], high[2 * k + 1]);
          for (int j = 0; j < 4; ++j) large[i + j] += piece[j];
        }
      }
    }
  }

  // The large product comes in pieces. While one is added, a share of the small products runs.
  void add_by_warpgroup(Fragments& a, const Terms& b) {
    // There are registers for a piece of only half of the widest tile.
    constexpr int kWidth = Columns == 128 ? 64 : Columns, kAcross = Columns / kWidth;
    constexpr int kRun = 2, kPieces = 4 / kRun * kAcross, kShare = 4 / kPieces;
    const uint64 high = matrix_at(shared_address(b)), low = high + sizeof(b[0]) / 16;
    a.pin();
#pragma unroll
    for (int p = 0; p < kPieces; ++p) {
      const int column = p % kAcross * kWidth, first = p / kAcross * kRun;
      const uint64 part = high + column * kDepth / 4;
      float piece[kWidth / 2];
      begin_products();
      multiply_tf32<kWidth, false>(piece, a.high[first], part + 2 * first);
#pragma unroll
      for (int k = 1; k < kRun; ++k) {
        multiply_tf32<kWidth, true>(piece, a.high[first + k], part + 2 * (first + k));
      }
      commit_products();
#pragma unroll
      for (int i = 0; i < kShare; ++i) {
        const int k = p * kShare + i;
        multiply_tf32<Columns, true>(small, a.high[k], low + 2 * k);
        multiply_tf32<Columns, true>(small, a.low[k], high + 2 * k);
      }
      commit_products();
      wait_for_products<1>();
      pin(piece);
      float* const sums = large + column / 2;
      for (int i = 0; i < kWidth / 2; ++i) sums[i] += piece[i], pin(sums[i]);
    }
    wait_for_products<0>();
    pin(small);
  }

  // Four adjacent columns of one row: see `Output`.
  Values<float, 4> quad(int q) const {
    Values<float, 4> values;
    for (int j = 0; j < 4; ++j) {
      const int i = q / 2 * 8 + j / 2 * 4 + q % 2 * 2 + j % 2;
      // The small sum is inf or NaN only where the large one is, which has the right one of them.
      values[j] = fabsf(small[i]) < infinity<float>() ? large[i] + small[i] / kLowScale : large[i];
    }
    return values;
  }
};
