// A warpgroup's 16-bit matrix instruction with its left operand in registers. It needs compute
// capability 9.0.
#pragma once
#include "ptx_hopper.cuh"

inline void pin(unsigned& word) { asm volatile("" : "+r"(word)::"memory"); }

#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define NAMES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NAMES_24 NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define HELD_PRODUCT_OF(type, n, names, a0, a1, a2, a3, matrix, ...)                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" names \
               "}, {%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}, %" #matrix ", 1, 1, 1, 1;"      \
               : __VA_ARGS__                                                              \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define HELD_PRODUCT(n, ...)                                                        \
  if constexpr (N == n && same<T, float16>) HELD_PRODUCT_OF("f16", n, __VA_ARGS__); \
  if constexpr (N == n && same<T, bfloat16>) HELD_PRODUCT_OF("bf16", n, __VA_ARGS__)

// As `multiply_add` of ptx_hopper.cuh, with `b` transposed. Each warp holds its 16 rows of `a` as
// in ptx_warp.cuh.
//
// `a` must not be used again. Where it is kept across a loop, CUDA 13.0's compiler may give its
// registers to the operand of a later product.
template <class T, int N>
inline void multiply_held(float* sums, const unsigned* a, uint64 b) {
  static_assert(N % 16 == 0 && (N <= 64 || N == 128));
  HELD_PRODUCT(16, NAMES_8, 8, 9, 10, 11, 12, SUMS_8(0));
  HELD_PRODUCT(32, NAMES_16, 16, 17, 18, 19, 20, SUMS_16(0));
  HELD_PRODUCT(48, NAMES_24, 24, 25, 26, 27, 28, SUMS_16(0), SUMS_8(16));
  HELD_PRODUCT(64, NAMES_32, 32, 33, 34, 35, 36, SUMS_32(0));
  HELD_PRODUCT(128, NAMES_64, 64, 65, 66, 67, 68, SUMS_32(0), SUMS_32(32));
}
