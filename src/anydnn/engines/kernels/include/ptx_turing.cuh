// A warp's matrix instruction of compute capability 7.5, which takes only float16.
#pragma once

// As `multiply_add` of ptx_warp.cuh, for half of its terms: `a` is 16 x 8, and `b` is 8 x 8.
inline void multiply_add_eight(float (&sums)[4], unsigned a0, unsigned a1, unsigned b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(b));
}
