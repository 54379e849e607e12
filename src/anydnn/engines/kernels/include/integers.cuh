// Labels, indices and lengths, of any integer type.
#pragma once
#include "numbers.cuh"

// Whether 0 <= value < stop, in one comparison.
template <class Value, class Stop>
inline bool is_below(Value value, Stop stop) {
  if constexpr (same<Value, int> && same<Stop, int>) {
    return uint32(value) < uint32(stop);
  } else {
    return uint64(value) < uint64(stop);
  }
}
