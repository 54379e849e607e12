// Keeping the compiler from taking an address apart.
#pragma once

// The same address in global memory. Each access from it then takes one instruction for its offset,
// where the compiler would otherwise add up all the terms again in 64 bits.
template <class T>
inline T* settled(T* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}
