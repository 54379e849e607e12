// A warpgroup's products of matrices that are not swizzled. They need compute capability 9.0.
#pragma once
#include "ptx_hopper.cuh"

// Describes a matrix in shared memory that lies in blocks of 8 x 8, each of 128 bytes. They are
// `outer` units of 16 bytes apart along M or N, and `inner` along K. Adding 1 moves it by a unit.
inline uint64 blocks_at(const uint4* first, uint64 outer, uint64 inner) {
  return (shared_address(first) & 0x3ffff) >> 4 | inner << 16 | outer << 32;
}

#define NAMES_80 NAMES_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define NAMES_96 NAMES_80 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define OUTER_PRODUCTS_OF(type, n, operands, ...)                                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" operands \
               ",1,1,1,1,1;"                                                                 \
               : __VA_ARGS__                                                                 \
               : "l"(a), "l"(b))
#define OUTER_PRODUCTS(n, ...)                                                        \
  if constexpr (N == n && same<T, float16>) OUTER_PRODUCTS_OF("f16", n, __VA_ARGS__); \
  if constexpr (N == n && same<T, bfloat16>) OUTER_PRODUCTS_OF("bf16", n, __VA_ARGS__)

// As `multiply_add`, where the rows in memory run along M in `a` and along N in `b`.
template <class T, int N>
inline void add_outer_products(float (&sums)[N / 2], uint64 a, uint64 b) {
  static_assert(N == 96 || N == 128 || N == 192);
  OUTER_PRODUCTS(96, NAMES_48 "},%48,%49", SUMS_32(0), SUMS_16(32));
  OUTER_PRODUCTS(128, NAMES_64 "},%64,%65", SUMS_32(0), SUMS_32(32));
  OUTER_PRODUCTS(192, NAMES_96 "},%96,%97", SUMS_32(0), SUMS_32(32), SUMS_32(64));
}

// Makes a group of the copies to shared memory that this thread has started.
inline void close_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest groups.
template <int Pending>
inline void finish_older_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// A numbered barrier opens when so many threads have arrived at it, or wait there.
template <int Threads>
inline void arrive_at(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(Threads) : "memory");
}

template <int Threads>
inline void wait_at(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(Threads) : "memory");
}
