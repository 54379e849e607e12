// Which keys a query sees, by the lengths, causality and the window.
#pragma once
#include "integers.cuh"

enum class Causal : int64 { none, start, end };

// As `sight` in sight.py.
struct Visibility {
  Causal causal;
  int64 window, length_size, length_stride;
};

// Of one batch item, query i sees the keys from `start(i)` to before `stop(i)`.
template <class Index>
struct Sight {
  Index queries, length, window;
  Index reach;  // where the keys of query 0 would stop
  bool is_causal;
  float poison;  // 0, or NaN if the length is out of range

  Sight(const Visibility& rules, int64 all_queries, int64 keys, const char* lengths, Index b) {
    int64 given = keys;
    if (lengths) {
      const void* place = lengths + b * rules.length_stride;
      given = rules.length_size == 8 ? *static_cast<const int64*>(place)
                                     : *static_cast<const int*>(place);
    }
    const bool is_valid = is_below(given, keys + 1);
    queries = all_queries, length = is_valid ? given : 0;
    window = min(rules.window, keys + all_queries);
    is_causal = rules.causal != Causal::none;
    reach = rules.causal == Causal::start ? 1 : is_causal ? length - queries + 1 : length;
    poison = is_valid ? 0 : not_a_number<float>();
  }

  Index start(Index i) const { return max(reach + (is_causal ? i : 0) - window, Index(0)); }
  Index stop(Index i) const { return max(min(reach + (is_causal ? i : 0), length), Index(0)); }

  // Key j, if it is below the length, is seen from `first_query(j)` to before `stop_query(j)`.
  Index first_query(Index j) const { return is_causal ? max(j + 1 - reach, Index(0)) : 0; }
  Index stop_query(Index j) const {
    const Index stop = j + 1 - reach + window;
    return is_causal ? max(min(stop, queries), Index(0)) : stop > 0 ? queries : 0;
  }
};
