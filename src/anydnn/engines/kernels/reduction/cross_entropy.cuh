// How both passes of cross-entropy read the logits of an item, and the share of each class. The
// shares are those of problems/loss.py.
#pragma once
#include "integers.cuh"
#include "teams.cuh"

struct Weighting {
  int64 classes, ignores, ignored, class_stride, weight_stride;
  Real factor, unsmoothed, even_share;

  bool skips(int64 label) const { return ignores && label == ignored; }
};

// `Soft` labels are probabilities. Integer labels are `Smooth` if every class has a share.
template <class Label, class Weight, bool Soft, bool Smooth, bool Weighted>
struct Targets {
  static constexpr bool soft = Soft, spreads = Soft || Smooth;
  const Label* labels;
  const Weight* weights;

  template <class A>
  A weight_of(int64 label, const Weighting& weighting) const {
    if (!Weighted || !is_below(label, weighting.classes)) return 1;
    return widen(weights[label * weighting.weight_stride]);
  }

  // What an integer label adds to the share of its class.
  template <class A>
  A share_of(int64 label, const Weighting& weighting) const {
    return weight_of<A>(label, weighting) * (Smooth ? weighting.unsmoothed.as<A>() : 1);
  }

  // What the other shares of a pack of logits are made from.
  template <bool Across, int V>
  struct Spread {
    static constexpr int kClasses = Across ? 1 : V;
    bool exists;
    Pack<Label, V> probabilities;
    Pack<Weight, kClasses> weights;

    template <class Index>
    void load(bool is_inside, const Targets& all, const Weighting& weighting, Index r, Index at) {
      exists = is_inside;
      if constexpr (Soft) probabilities = load_pack_if<V>(exists, all.labels + at, Label());
      if constexpr (spreads && Weighted) {
        auto* first = all.weights + r * Index(kClasses * weighting.weight_stride);
        weights = load_pack_if<kClasses>(exists, first, Weight());
      }
    }

    template <class A>
    A share(int v, const Weighting& weighting) const {
      A share = exists ? weighting.even_share.as<A>() : 0;
      if constexpr (Soft) share += weighting.unsmoothed.as<A>() * A(widen(probabilities.at[v]));
      if constexpr (Weighted) share *= A(widen(weights.at[v % kClasses]));
      return share;
    }
  };
};

// The quick exponential is good to about 2^-20, which 16 bits cannot show.
template <class T>
inline Wide<T> exponential(Wide<T> x) {
  if constexpr (sizeof(T) == 2) return __expf(x);
  return exp(x);
}

// The class of element v of an item's pack r.
template <bool Across, int V, class Index>
inline Index class_at(Index r, int v) {
  return Across ? r : r * V + v;
}

// The offset, in tensor t of `kept`, of item v of a pack.
template <int V, class Kept, class Offsets>
inline auto offset_of(const Kept& kept, const Offsets& base, int t, int v) {
  constexpr int last = sizeof(kept.axis) / sizeof(kept.axis[0]) - 1;
  return base[t] + v * (kept.axis[last].stride[t] / V);
}

// Calls visit(first, packs, spreads) with the packs from `start` on that are `step` apart, `Unroll`
// at a time. Those past the end are -inf, and have no shares. Tensor 0 of `base` and `reduced` is
// the logits, and tensor 1 any probabilities.
template <int Unroll, bool Across, int V, class T, class Target, class Base, class Reduced,
          class Index, class Visit>
inline void for_each_batch(const T* logits, const Target& targets, const Weighting& weighting,
                           const Base& base, const Reduced& reduced, Index start, Index step,
                           Index count, Visit visit) {
  for (Index first = start; first < count; first += Unroll * step) {
    Pack<T, V> packs[Unroll];
    typename Target::template Spread<Across, V> spreads[Unroll];
#pragma unroll
    for (int u = 0; u < Unroll; ++u) {
      Index r = first + u * step;
      auto at = [&](int t) { return base[t] + r * Index(reduced.axis[0].stride[t]); };
      packs[u] = Pack<T, V>::of(Values<Wide<T>, V>::all(-infinity<Wide<T>>()));
      if (r < count) packs[u] = load_pack<V>(logits + at(0));
      spreads[u].load(r < count, targets, weighting, r, at(1));
    }
    visit(first, packs, spreads);
  }
}
