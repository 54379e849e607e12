// Asking for memory ahead of its use, with no register to hold it.
#pragma once

inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

inline void prefetch_if(bool is_wanted, const void* address) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p prefetch.global.L2 [%0]; }"
               :
               : "l"(__cvta_generic_to_global(address)), "r"(unsigned(is_wanted)));
}
