// Asking for memory ahead of its use, with no register to hold it.
#pragma once

inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}
