// Softmax and its gradient on one item, by a team as in teams.cuh.
//
// A lane holds `Held` packs in registers, so an item that fits is read once. A `Long` one comes in
// chunks: they are read for the statistics, and then again, last first, while the cache has them.
//
// The lane has `count` packs. read(t, i) gives the address of its pack i of input t, and
// write(i, values) takes that pack of the result. `run` returns the result for the `Stray`.
#pragma once
#include "ptx_exp.cuh"
#include "teams.cuh"

// The quick exponential is good to far more digits than 16 bits hold.
template <class T, bool IsSummed = false, class A>
inline A exponential(A x) {
  if constexpr (sizeof(T) == 2 || (IsSummed && sizeof(T) == 4)) {
    return quick_exp(x);
  } else {
    return exp(x);
  }
}

// One more element of the item that a lane may have, outside its packs.
template <class T, int N>
struct Stray {
  bool exists = false;
  const T* inputs[N] = {};

  Wide<T> read(int t, Wide<T> otherwise) const { return exists ? widen(*inputs[t]) : otherwise; }
};

// The packs that a lane holds at a time.
template <class T, int V, int Held, bool Long, class Index>
struct Chunk {
  Index count, first = 0;

  bool has(int h) const { return h < count - first; }
  bool advance() { return Long && has(Held) && (first += Held, true); }
  bool retreat() { return Long && first && (first -= Held, true); }

  template <class Read>
  Values<Pack<T, V>, Held> fetch(Read read, int input, T outside) const {
    Values<Pack<T, V>, Held> packs;
#pragma unroll
    for (int h = 0; h < Held; ++h) {
      packs[h] = load_pack_if<V>(has(h), read(input, first + h), outside);
    }
    return packs;
  }

  // Writes result(h, v) for each element.
  template <class Write, class Result>
  void deliver(Write write, Result result) const {
#pragma unroll
    for (int h = 0; h < Held; ++h) {
      Values<Wide<T>, V> values;
#pragma unroll
      for (int v = 0; v < V; ++v) values[v] = result(h, v);
      if (has(h)) write(first + h, values);
    }
  }

  template <class Visit>
  static void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < Held * V; ++i) visit(i / V, i % V);
  }
};

template <bool Log, int Held, bool Long>
struct Forward {
  static constexpr int inputs = 1;

  template <class T, int V, class Mine, class Index, class Read, class Write>
  static Wide<T> run(Index count, Read read, Write write, Stray<T, inputs> stray = {}) {
    using A = Wide<T>;
    // A logarithm has its exponentials only in a sum, for which the quick ones are good enough.
    auto exponential = [](A x) { return ::exponential<T, Log>(x); };
    constexpr int I = Mine::across ? V : 1;
    Chunk<T, V, Held, Long, Index> chunk{count};
    auto fetch = [&] { return chunk.fetch(read, 0, narrow<T>(-infinity<float>())); };
    // The lane's own peak starts finite, so that a chunk of -inf adds 0 and not NaN.
    auto own = Values<A, I>::all(lowest_finite<A>());
    // The terms that are exactly 1 are counted apart, so that a logarithm near 0 keeps its digits.
    constexpr bool kOnesApart = Log && sizeof(T) > 2;
    auto ones = Values<A, I>::all(0);
    Sum<A> sums[I];
    A kept[Held][V], loose = stray.read(0, 0);
    do {
      auto x = fetch();
      auto old = own, terms = Values<A, I>::all(0);
      // fmax drops a NaN, which comes back through the sum.
      chunk.each([&](int h, int v) { own[v % I] = fmax(own[v % I], widen(x[h].at[v])); });
      for (int i = 0; i < I && kOnesApart && Long; ++i) {
        if (own[i] > old[i]) sums[i].add(ones[i]), ones[i] = 0;
      }
      chunk.each([&](int h, int v) {
        A value = widen(x[h].at[v]), power = exponential(value - own[v % I]);
        bool is_one = kOnesApart && power == 1;
        ones[v % I] += is_one, terms[v % I] += is_one ? 0 : power;
        kept[h][v] = Log ? value : power;
      });
      for (int i = 0; i < I; ++i) {
        if (Long) {
          A shrink = exponential(old[i] - own[i]);
          sums[i].total *= shrink, sums[i].lost *= shrink;
          sums[i].add(terms[i]);
        } else {
          sums[i].total = terms[i];
        }
      }
    } while (chunk.advance());

    auto peak = own;
    if (stray.exists) peak[0] = fmax(peak[0], loose);
    peak = Mine::reduce_packs(peak, [](A a, A b) { return fmax(a, b); });
    Values<A, I> shrink, norm;
    for (int i = 0; i < I; ++i) {
      if (kOnesApart && own[i] < peak[i]) sums[i].total += ones[i], ones[i] = 0;
      shrink[i] = exponential(own[i] - peak[i]), norm[i] = sums[i].total * shrink[i];
    }
    if (stray.exists) {
      A power = exponential(loose - peak[0]);
      bool is_one = kOnesApart && power == 1;
      ones[0] += is_one, norm[0] += is_one ? 0 : power;
    }
    norm = Mine::reduce_packs(norm, Add());
    if (kOnesApart) ones = Mine::reduce_packs(ones, Add());
    for (int i = 0; i < I; ++i) {
      norm[i] = kOnesApart ? log1p(norm[i] + (ones[i] - 1)) : Log ? log(norm[i]) : 1 / norm[i];
    }

    chunk.deliver(write, [&](int h, int v) {
      int i = v % I;
      return Log ? kept[h][v] - peak[i] - norm[i] : kept[h][v] * (shrink[i] * norm[i]);
    });
    auto result = [&](A value, int i) {
      return Log ? value - peak[i] - norm[i] : exponential(value - peak[i]) * norm[i];
    };
    while (chunk.retreat()) {
      auto x = fetch();
      chunk.deliver(write, [&](int h, int v) { return result(widen(x[h].at[v]), v % I); });
    }
    return result(loose, 0);
  }
};

// The inputs are dy and y.
template <bool Log, int Held, bool Long>
struct Backward {
  static constexpr int inputs = 2;

  template <class T, int V, class Mine, class Index, class Read, class Write>
  static Wide<T> run(Index count, Read read, Write write, Stray<T, inputs> stray = {}) {
    using A = Wide<T>;
    constexpr int I = Mine::across ? V : 1;
    Chunk<T, V, Held, Long, Index> chunk{count};
    Values<Pack<T, V>, Held> dy, y;
    auto fetch = [&] { dy = chunk.fetch(read, 0, T()), y = chunk.fetch(read, 1, T()); };
    Sum<A> sums[I];
    Values<A, I> total;
    A loose_dy = stray.read(0, 0), loose_y = stray.read(1, 0);
    do {
      fetch();
      auto terms = Values<A, I>::all(0);
      chunk.each([&](int h, int v) {
        terms[v % I] += widen(dy[h].at[v]) * (Log ? 1 : widen(y[h].at[v]));
      });
      for (int i = 0; i < I; ++i) sums[i].add(terms[i]), total[i] = sums[i].total;
    } while (chunk.advance());
    if (stray.exists) total[0] += loose_dy * (Log ? 1 : loose_y);
    total = Mine::reduce_packs(total, Add());
    auto result = [&](A g, A p, int i) {
      return Log ? g - exponential<T>(p) * total[i] : p * (g - total[i]);
    };
    do {
      chunk.deliver(write, [&](int h, int v) {
        return result(widen(dy[h].at[v]), widen(y[h].at[v]), v % I);
      });
    } while (chunk.retreat() && (fetch(), true));
    return result(loose_dy, loose_y, 0);
  }
};
