// Cross-entropy of logits and either integer labels or probabilities, and its gradient. The shares,
// the peak and the mass are those of problems/loss.py.
//
// Teams as in teams.cuh: the lanes divide the classes of an item. The logits are read once in each
// pass, as every lane moves its sums to its new peak whenever that rises. In the backward pass the
// rows of the grid divide the classes too.
#include "integers.cuh"
#include "ptx_launch.cuh"
#include "teams.cuh"

struct Weighting {
  int64 classes, ignores, ignored, weight_stride;
  Real factor, unsmoothed, even_share;

  bool skips(int64 label) const { return ignores && label == ignored; }

  template <class A>
  A scale(const A* count) const {
    return count ? factor.as<A>() / *count : factor.as<A>();
  }
};

// `Soft` labels are probabilities. Integer labels are `Smooth` if every class has a share.
template <class Label, class Weight, bool Soft, bool Smooth, bool Weighted>
struct Targets {
  static constexpr bool soft = Soft, spreads = Soft || Smooth;
  const Label* labels;
  const Weight* weights;

  // What an integer label adds to the share of its class.
  template <class A>
  A share_of(int64 label, const Weighting& weighting) const {
    A share = Smooth ? weighting.unsmoothed.as<A>() : 1;
    if (!Weighted || !is_below(label, weighting.classes)) return share;
    return share * A(widen(weights[label * weighting.weight_stride]));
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

// Half of share * (peak - logit): the whole may overflow where its part of a mean fits. No share of
// an infinite distance is 0.
template <class A>
inline A half_distance(A share, A peak, A logit) {
  return share * (share == 0 ? 0 : peak / 2 - logit / 2);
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

// `kept` walks the logits, the probabilities, the losses, the integer labels, and `peaks`,
// `log_sums` and `masses`, which may be null.
template <class T, class Target, class Out, int Threads, int Unroll, bool Across, int V,
          int KeptRank, class Index>
__global__ void __launch_bounds__(Threads)
    forward(const T* logits, Target targets, const Wide<T>* count, Wide<T>* peaks,
            Wide<T>* log_sums, Wide<T>* masses, Out* losses, Scale, Weighting weighting,
            Walk<KeptRank, 5> kept, Walk<1, 2> reduced) {
  wait_for_turn();
  using A = Wide<T>;
  using Mine = Team<Across, Threads>;
  constexpr int kItems = Across ? V : 1;
  Index item = Mine::template item<Index>(), stride = reduced.axis[0].stride[0];
  bool live = item < Index(kept.size);
  auto base = kept.offsets(live ? item : 0);
  // A finite start keeps -inf logits from making NaN.
  A lowest = same<A, double> ? A(-1.7976931348623157e308) : A(-3.402823466e38f);
  auto peak = Values<A, kItems>::all(lowest), zeros = Values<A, kItems>::all(0);
  auto sum = zeros, mass = zeros, distance = zeros;
  // An integer label's own term stays out of the sum, so that a loss near 0 keeps its digits.
  int64 labels[kItems];
  for (int i = 0; i < kItems; ++i) {
    labels[i] = -1;
    if constexpr (!Target::soft) labels[i] = targets.labels[offset_of<V>(kept, base, 3, i)];
  }
  auto raise = [&](const Values<A, kItems>& next) {
    for (int i = 0; i < kItems; ++i) {
      sum[i] *= exponential<T>(peak[i] - next[i]);
      if (Target::spreads) distance[i] += half_distance(mass[i], next[i], peak[i]);
    }
    peak = next;
  };
  for_each_batch<Unroll, Across, V>(
      logits, targets, weighting, base, reduced, Index(Mine::lane()), Index(Mine::lanes()),
      Index(live ? reduced.size : 0),
      [&](Index first, const Pack<T, V>* packs, const auto* spreads) {
        auto next = peak, terms = zeros, shares = zeros, distances = zeros;
        for (int u = 0; u < Unroll; ++u) {
          for (int v = 0; v < V; ++v) {
            next[v % kItems] = fmax(next[v % kItems], widen(packs[u].at[v]));
          }
        }
#pragma unroll
        for (int u = 0; u < Unroll; ++u) {
          for (int v = 0; v < V; ++v) {
            int i = v % kItems;
            A logit = widen(packs[u].at[v]);
            A term = exponential<T>(logit - next[i]);
            Index place = class_at<Across, V>(first + u * Mine::lanes(), v);
            terms[i] += !Target::soft && place == Index(labels[i]) ? 0 : term;
            if constexpr (Target::spreads) {
              A share = spreads[u].template share<A>(v, weighting);
              shares[i] += share, distances[i] += half_distance(share, next[i], logit);
            }
          }
        }
        raise(next);
        for (int i = 0; i < kItems; ++i) {
          sum[i] += terms[i], mass[i] += shares[i], distance[i] += distances[i];
        }
      });
  raise(Mine::reduce_packs(peak, [](A a, A b) { return fmax(a, b); }));
  sum = Mine::reduce_packs(sum, Add());
  if constexpr (Target::spreads) {
    mass = Mine::reduce_packs(mass, Add()), distance = Mine::reduce_packs(distance, Add());
  }
  if (!live || Mine::lane()) return;
  A scale = weighting.scale(count);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    A log_sum;
    if constexpr (Target::soft) {
      log_sum = log(sum[i]);
    } else {
      bool is_valid = is_below(labels[i], weighting.classes);
      Index place = is_valid ? Index(labels[i]) * (Across ? stride : stride / V) : 0;
      A logit = widen(logits[base[0] + i + place]);
      A share = targets.template share_of<A>(labels[i], weighting);
      log_sum =
          is_valid ? log1p(sum[i] + (exponential<T>(logit - peak[i]) - 1)) : not_a_number<A>();
      mass[i] += share, distance[i] += half_distance(share, peak[i], logit);
    }
    A half = weighting.skips(labels[i]) ? 0 : mass[i] * log_sum / 2 + distance[i];
    losses[offset_of<V>(kept, base, 2, i)] = narrow<Out>(2 * scale * half);
    if (peaks) {
      auto at = offset_of<V>(kept, base, 4, i);
      peaks[at] = peak[i], log_sums[at] = log_sum;
      if (Target::spreads) masses[at] = mass[i];
    }
  }
}

// `kept` walks the logits, the probabilities, dx, dy, the integer labels, and `peaks`, `log_sums`
// and `masses`.
template <class T, class Target, class Out, Blend blend, int Unroll, bool Across, int V,
          int KeptRank, class Index>
__global__ void __launch_bounds__(kBlock)
    backward(const T* logits, Target targets, const Wide<T>* count, const Wide<T>* peaks,
             const Wide<T>* log_sums, const Wide<T>* masses, const Out* dy, T* dx, Scale blending,
             Weighting weighting, Walk<KeptRank, 6> kept, Walk<1, 3> reduced) {
  wait_for_turn();
  using A = Wide<T>;
  using Mine = Team<Across>;
  constexpr int kItems = Across ? V : 1;
  Index item = Mine::template item<Index>(), packs_of_item = reduced.size;
  if (item >= Index(kept.size)) return;
  auto base = kept.offsets(item);
  A scale = weighting.scale(count), slope[kItems], peak[kItems], log_sum[kItems];
  A mass[kItems], share[kItems];
  Index label[kItems];
  bool skips[kItems] = {};
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    auto at = offset_of<V>(kept, base, 5, i);
    slope[i] = scale * A(widen(dy[offset_of<V>(kept, base, 3, i)]));
    peak[i] = peaks[at], log_sum[i] = log_sums[at];
    if (Target::spreads) mass[i] = masses[at];
    if constexpr (!Target::soft) {
      int64 given = targets.labels[offset_of<V>(kept, base, 4, i)];
      label[i] = given, skips[i] = weighting.skips(given);
      share[i] = targets.template share_of<A>(given, weighting);
      if (!Target::spreads) slope[i] *= share[i], share[i] = 1;
    }
  }
  Index start = blockIdx.y * Mine::lanes() + Mine::lane(), step = gridDim.y * Mine::lanes();
  for_each_batch<Unroll, Across, V>(
      logits, targets, weighting, base, reduced, start, step, packs_of_item,
      [&](Index first, const Pack<T, V>* packs, const auto* spreads) {
#pragma unroll
        for (int u = 0; u < Unroll; ++u) {
          Index r = first + u * step;
          if (r >= packs_of_item) break;
          auto values = packs[u].widened();
          for (int v = 0; v < V; ++v) {
            int i = v % kItems;
            A p = exponential<T>(values[v] - peak[i] - log_sum[i]);
            if constexpr (Target::spreads) {
              p = mass[i] * p - spreads[u].template share<A>(v, weighting);
            }
            if constexpr (!Target::soft)
              p = class_at<Across, V>(r, v) == label[i] ? p - share[i] : p;
            values[v] = skips[i] ? 0 : slope[i] * p;
          }
          blending.store<blend>(dx + (base[2] + r * Index(reduced.axis[0].stride[2])), values);
        }
      });
}

// Each block writes what its part of the labels counts for.
template <class Target, class A, int Rank, class Index>
__global__ void __launch_bounds__(kBlock)
    count(Target targets, A* counts, Scale, Weighting weighting, Walk<Rank, 1> walk) {
  wait_for_turn();
  constexpr int kUnroll = 8;
  Index size = walk.size, step = gridDim.x * kBlock;
  Sum<A> found;
  for (Index first = thread_number<Index>(); first < size; first += kUnroll * step) {
    A batch = 0;
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      // Past the end it reads a label again, so that no branch holds the other loads up.
      bool is_inside = first + u * step < size;
      int64 label = targets.labels[walk.offsets(is_inside ? first + u * step : first)[0]];
      A share = targets.template share_of<A>(label, weighting);
      batch += is_inside && !weighting.skips(label) ? share : 0;
    }
    found.add(batch);
  }
  A total = Team<false>::reduce(found.total, Add());
  if (!threadIdx.x) counts[blockIdx.x] = total;
}
