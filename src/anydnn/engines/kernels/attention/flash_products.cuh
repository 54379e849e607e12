// The two kinds of matrix product in attention, on each kind of tensor core.
//
// mma and wgmma leave their sums in the same lanes, so nothing else knows which one runs. wgmma is
// asynchronous: a product's sums and operands are its own until `await` has returned.
#pragma once
#include "flash_tile.cuh"
#include "ptx_tf32.cuh"
#include "ptx_turing.cuh"
#if __CUDA_ARCH__ == 900
#include "ptx_hopper_registers.cuh"
#endif

// A tile of weights as the left operand of `weigh`.
template <class F>
struct Weights {
  static constexpr int kSlices = F::kStep * sizeof(typename F::T) / 32;

  unsigned words[kSlices][4];

  // `weight(n)` gives this lane's element n.
  template <class Weight>
  void set(Weight weight) {
#pragma unroll
    for (int i = 0; i < 4 * kSlices; ++i) {
      if constexpr (same<typename F::T, float>) {
        // The instruction wants terms t and t + 4. It gets 2 t and 2 t + 1, from both operands.
        words[i / 4][i % 4] = __float_as_uint(weight(i / 4 * 4 + i % 2 * 2 + i / 2 % 2));
      } else if constexpr (same<typename F::T, float16>) {
        words[i / 4][i % 4] = floats_to_halves(weight(2 * i), weight(2 * i + 1));
      } else {
        words[i / 4][i % 4] = floats_to_bfloat16s(weight(2 * i), weight(2 * i + 1));
      }
    }
  }
};

// Each has these:
//   arrive()                        waits until the copies of the whole block can be multiplied
//   dots(sums, owned, tile)         sums = owned @ tile.T
//   weigh(sums, weights, tile)      sums += weights @ tile
//   await<Pending>(sums...)         waits for all but the latest `Pending` products
template <class F, Cores = F::kCores>
struct Products;

struct Synchronous {
  static void arrive() {
    if constexpr (__CUDA_ARCH__ >= 800) finish_copies();
    __syncthreads();
  }

  template <int Pending, class... Sums>
  static void await(Sums&...) {}

  // This warp's rows of the left operand, for the k-th instruction.
  template <class Owned>
  static void load_slice(unsigned (&words)[4], Owned& owned, int k) {
    load_blocks<false>(words,
                       owned.chunk(threadIdx.x / 32 * 16 + lane() % 16, 2 * k + lane() / 16));
  }

  static float (&four(float* sums))[4] { return *reinterpret_cast<float (*)[4]>(sums); }
};

template <class F, Cores kCores>
  requires(kCores == Cores::turing || kCores == Cores::warp)
struct Products<F, kCores> : Synchronous {
  static void add(float* sums, const unsigned (&a)[4], unsigned b0, unsigned b1) {
    if constexpr (kCores == Cores::turing) {
      multiply_add_eight(four(sums), a[0], a[1], b0);
      multiply_add_eight(four(sums), a[2], a[3], b1);
    } else {
      multiply_add<typename F::T>(four(sums), a, b0, b1);
    }
  }

  template <bool Transposed, int Width>
  static void dots(float (&sums)[F::kStep / 2], Tile<F, F::kRows, Width>& owned,
                   Tile<F, F::kStep, Width>& tile) {
#pragma unroll
    for (int n = 0; n < F::kStep / 2; ++n) sums[n] = 0;
#pragma unroll
    for (int k = 0; k < Width / 16; ++k) {
      unsigned a[4], b[4];
      load_slice(a, owned, k);
#pragma unroll
      for (int n = 0; n < F::kStep; n += 16) {
        char* row = tile.chunk(lane() % 8 + lane() / 16 * 8, 2 * k + lane() / 8 % 2);
        load_blocks<false>(b, row + n * 128);
        add(sums + n / 2, a, b[0], b[1]);
        add(sums + n / 2 + 4, a, b[2], b[3]);
      }
    }
  }

  template <int Width>
  static void weigh(float (&sums)[Width / 2], Weights<F>& weights, Tile<F, F::kStep, Width>& tile) {
#pragma unroll
    for (int k = 0; k < F::kStep / 16; ++k) {
#pragma unroll
      for (int n = 0; n < Width; n += 16) {
        unsigned b[4];
        load_blocks<true>(b, tile.chunk(lane() % 16, n / 8 + lane() / 16) + 16 * k * 128);
        add(sums + n / 2, weights.words[k], b[0], b[1]);
        add(sums + n / 2 + 4, weights.words[k], b[2], b[3]);
      }
    }
  }
};

// Four float32 as sums of two TF32 terms. The instruction ignores the low 13 bits of a word.
struct Terms {
  unsigned high[4], low[4];

  template <Cores kCores>
  static Terms of(const unsigned (&words)[4]) {
    Terms terms;
    for (int i = 0; i < 4; ++i) {
      const float value = __uint_as_float(words[i]);
      // This rounding can turn a NaN into 0, but then the low term is NaN.
      const unsigned quick = (words[i] + 0x1000) & ~0x1fff;
      terms.high[i] = kCores == Cores::split ? quick : __float_as_uint(round_to_tf32(value));
      terms.low[i] = __float_as_uint(value - __uint_as_float(quick));
    }
    return terms;
  }
};

template <class F, Cores kCores>
struct Products : Synchronous {
  // Adds 16 terms. Tensor cores truncate their sums, so a split product sums only these there, the
  // small ones first. `Transposed` keeps that order the same as for the transposed scores.
  template <bool Transposed>
  static void add(float* sums, const Terms (&a)[2], const unsigned (&words)[4]) {
    const Terms b = Terms::of<kCores>(words);
    float part[4] = {};
    if constexpr (kCores == Cores::split) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool is_left_low = i % 2 == Transposed;
        const unsigned* right = (is_left_low ? b.high : b.low) + i / 2 * 2;
        multiply_add<float>(part, is_left_low ? a[i / 2].low : a[i / 2].high, right[0], right[1]);
      }
    }
    float (&into)[4] = kCores == Cores::split ? part : four(sums);
    multiply_add<float>(into, a[0].high, b.high[0], b.high[1]);
    multiply_add<float>(into, a[1].high, b.high[2], b.high[3]);
    if constexpr (kCores == Cores::split) {
      for (int i = 0; i < 4; ++i) sums[i] += part[i];
    }
  }

  template <bool Transposed, int Width>
  static void dots(float (&sums)[F::kStep / 2], Tile<F, F::kRows, Width>& owned,
                   Tile<F, F::kStep, Width>& tile) {
#pragma unroll
    for (int n = 0; n < F::kStep / 2; ++n) sums[n] = 0;
#pragma unroll 2
    for (int k = 0; k < Width / 16; ++k) {
      Terms a[2];
      unsigned words[4];
      for (int half = 0; half < 2; ++half) {
        load_slice(words, owned, 2 * k + half);
        a[half] = Terms::of<kCores>(words);
      }
#pragma unroll
      for (int n = 0; n < F::kStep; n += 8) {
        load_blocks<false>(words, tile.chunk(lane() % 8, 4 * k + lane() / 8) + n * 128);
        add<Transposed>(sums + n / 2, a, words);
      }
    }
  }

  template <int Width>
  static void weigh(float (&sums)[Width / 2], Weights<F>& weights, Tile<F, F::kStep, Width>& tile) {
#pragma unroll
    for (int k = 0; k < F::kStep / 16; ++k) {
      const Terms a[2] = {Terms::of<kCores>(weights.words[2 * k]),
                          Terms::of<kCores>(weights.words[2 * k + 1])};
#pragma unroll
      for (int n = 0; n < Width; n += 8) {
        unsigned words[4];
        for (int i = 0; i < 4; ++i) {
          const float* place = tile.at(own_column() + i % 2, n % 32 + lane() / 4);
          words[i] = __float_as_uint(place[(n / 32 * F::kStep + 16 * k + i / 2 * 8) * 32]);
        }
        add<false>(sums + n / 2, a, words);
      }
    }
  }
};

#if __CUDA_ARCH__ == 900
template <class F>
struct Products<F, Cores::warpgroup> {
  using T = typename F::T;

  static void arrive() {
    finish_copies();
    show_to_copies();
    __syncthreads();
  }

  template <int Count>
  static void pin_all(float (&sums)[Count]) {
#pragma unroll
    for (int n = 0; n < Count; ++n) pin(sums[n]);
  }

  template <int Pending, class... Sums>
  static void await(Sums&... sums) {
    wait_for_products<Pending>();
    (pin_all(sums), ...);
  }

  // A descriptor counts addresses in units of 16 bytes, in its low bits.
  static uint64 moved(uint64 matrix, int bytes) {
    return matrix >> 32 << 32 | unsigned(matrix) + bytes / 16;
  }

  template <bool Transposed, int Width, int K = 0>
  static void dots(float (&sums)[F::kStep / 2], Tile<F, F::kRows, Width>& owned,
                   Tile<F, F::kStep, Width>& tile) {
    if constexpr (K == 0) begin_products();
    const uint64 b = moved(matrix_at(shared_address(&tile)), K / 4 * F::kStep * 128 + K % 4 * 32);
    // The shuffle tells the compiler that the warp agrees, so it can use uniform registers.
    const int warpgroup = F::kRows == 64 ? 0 : __shfl_sync(0xffffffff, threadIdx.x / 128, 0);
    const uint64 a = matrix_at(shared_address(&owned) + warpgroup * 64 * 128);
    multiply_add<T, F::kStep, false, K != 0>(sums, moved(a, K / 4 * F::kRows * 128 + K % 4 * 32),
                                             b);
    if constexpr (K + 1 < Width / 16) {
      dots<Transposed, Width, K + 1>(sums, owned, tile);
    } else {
      commit_products();
    }
  }

  // The columns from `First` on, in the widest pieces that there are instructions for.
  template <int Width, int First = 0>
  static void weigh_slice(float* sums, const unsigned* weights, uint64 b) {
    constexpr int kLeft = Width - First, kPiece = kLeft >= 128 ? 128 : kLeft >= 64 ? 64 : kLeft;
    multiply_held<T, kPiece>(sums + First / 2, weights, moved(b, First / 64 * F::kStep * 128));
    if constexpr (kPiece < kLeft) weigh_slice<Width, First + kPiece>(sums, weights, b);
  }

  template <int Width>
  static void weigh(float (&sums)[Width / 2], Weights<F>& weights, Tile<F, F::kStep, Width>& tile) {
#pragma unroll
    for (int i = 0; i < F::kStep / 4; ++i) pin(weights.words[i / 4][i % 4]);
    begin_products();
    const uint64 b = matrix_at<F::kStep>(shared_address(&tile));
#pragma unroll
    for (int k = 0; k < F::kStep / 16; ++k) {
      weigh_slice<Width>(sums, weights.words[k], moved(b, 16 * k * 128));
    }
    commit_products();
  }
};
#endif
