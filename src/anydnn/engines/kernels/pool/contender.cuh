// The rule by which a cell wins a window: the last NaN, or else the first of the largest.
#pragma once
#include "numbers.cuh"

// What no value is below.
template <class T>
inline T lowest() {
  using A = Wide<T>;
  if constexpr (same<A, float> || same<A, double>) {
    return narrow<T>(-infinity<A>());
  } else {
    return T(-1) < T(0) ? T(uint64(1) << (8 * sizeof(T) - 1)) : T(0);
  }
}

// For a value that comes after `best`.
template <class A>
inline bool beats(A value, A best) {
  return value > best || value != value;
}

template <class A, class Place>
struct Contender {
  A value;
  Place place;

  // For two in any order.
  static Contender better(Contender a, Contender b) {
    bool is_in_order = a.place < b.place;
    Contender early = is_in_order ? a : b, late = is_in_order ? b : a;
    return beats(late.value, early.value) ? late : early;
  }
};
