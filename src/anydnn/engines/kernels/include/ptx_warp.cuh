// A warp's matrix instructions, and copies that bypass registers. They need compute capability 8.0.
//
// Lane 4 g + t holds, of each 8 x 8 block of a matrix, columns 2 t and 2 t + 1 of row g.
#pragma once
#include "numbers.cuh"

// sums += a b', where `sums` is 16 x 8, `a` is 16 x 16 with its blocks in column order, and `b` is
// 8 x 16.
template <class T>
inline void multiply_add(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#define MMA(type)                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (same<T, float16>) {
    MMA("f16");
  } else {
    MMA("bf16");
  }
#undef MMA
}

// The column of a product that gives a lane 8 neighbouring channels of every 32 among its sums.
inline int permuted_column(int channel) {
  return channel / 32 * 32 + channel % 8 / 2 * 8 + channel % 32 / 8 * 2 + channel % 2;
}

// Four blocks from shared memory. Lane 8 i + r gives the address of row r of block i.
template <bool Transposed>
inline void load_blocks(unsigned (&blocks)[4], const void* row) {
#define LOAD(option)                                                                        \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])         \
               : "r"(shared_address(row))                                                   \
               : "memory")
  if constexpr (Transposed) {
    LOAD(".trans");
  } else {
    LOAD("");
  }
#undef LOAD
}

// Transposes one block.
inline unsigned transposed_block(unsigned pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Starts to copy 16 bytes to shared memory, or to write zeros there if they are not wanted.
inline void start_copy(void* shared, const void* global, bool is_wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(shared)), "l"(global), "r"(is_wanted ? 16 : 0)
               : "memory");
}

// Likewise through the L1 cache, so that a sector whose halves go apart is still fetched once.
inline void start_cached_copy(void* shared, const void* global, bool is_wanted) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(shared)), "l"(global), "r"(is_wanted ? 16 : 0)
               : "memory");
}

// Likewise for 4 or 8 bytes, which pass through the L1 cache.
template <int Bytes = 4>
inline void start_word_copy(void* shared, const void* global, bool is_wanted) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
               :
               : "r"(shared_address(shared)), "l"(global), "n"(Bytes), "r"(is_wanted ? Bytes : 0)
               : "memory");
}

// One of the arrivals that a barrier in shared memory waits for, once this thread's copies are in.
inline void arrive_after_copies(void* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];"
               :
               : "r"(shared_address(barrier))
               : "memory");
}

// For the end of a barrier's latest phase with this parity.
inline void poll_barrier(void* barrier, int parity) {
  for (unsigned has_ended;; __nanosleep(32)) {
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(has_ended)
        : "r"(shared_address(barrier)), "r"(parity)
        : "memory");
    if (has_ended) return;
  }
}

inline void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
