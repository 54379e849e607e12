// A warpgroup's matrix instruction for TF32, and what a kernel needs to feed it from a warpgroup
// that gathers. They need compute capability 9.0.
#pragma once
#include "ptx_hopper.cuh"

// Every thread of a warpgroup calls one of these. Registers that some give up, others may take.
template <int Count>
inline void keep_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
inline void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// Starts a TMA copy of consecutive bytes, and arrives at `barrier` to announce them.
inline void start_bulk_copy(void* shared, const void* global, int bytes, Barrier& barrier) {
  barrier.arrive_expecting(bytes);
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

#define TF32_PRODUCT(n, names, a0, a1, a2, a3, matrix, adds, ...)                            \
  if constexpr (N == n)                                                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k8.f32.tf32.tf32 {" names "}, {%" #a0 \
               ",%" #a1 ",%" #a2 ",%" #a3 "}, %" #matrix ", %" #adds ", 1, 1;"               \
               : __VA_ARGS__                                                                 \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(kAdds)))

// Starts sums = a (64, 8) times b (8, N), or += if `kAdds`. The rows of b in memory run along the
// sum. The low 13 bits of each operand are ignored.
//
// Warp w has rows 16 w to 16 w + 15. In it, a[i] of lane l is at row l / 4 + 8 * (i % 2) and column
// l % 4 + 4 * (i / 2). The sums lie as in the 16-bit form.
template <int N, bool kAdds>
inline void multiply_tf32(float (&sums)[N / 2], const unsigned (&a)[4], uint64 b) {
  static_assert(N == 32 || N == 64 || N == 96 || N == 128);
  TF32_PRODUCT(32, NAMES_16, 16, 17, 18, 19, 20, 21, SUMS_16(0));
  TF32_PRODUCT(64, NAMES_32, 32, 33, 34, 35, 36, 37, SUMS_32(0));
  TF32_PRODUCT(96, NAMES_48, 48, 49, 50, 51, 52, 53, SUMS_32(0), SUMS_16(32));
  TF32_PRODUCT(128, NAMES_64, 64, 65, 66, 67, 68, 69, SUMS_32(0), SUMS_32(32));
}
