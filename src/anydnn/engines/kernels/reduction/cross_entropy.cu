// Cross-entropy of logits and either integer labels or probabilities, and its gradient.
//
// Teams as in teams.cuh: the lanes divide the classes of an item. The logits are read once in each
// pass, as every lane moves its sums to its new peak whenever that rises. Where there are few
// items, the rows of the grid divide the classes too. `forward` then writes the sums of each part,
// and `merge` has a warp for each item to finish them.
#include "cross_entropy.cuh"
#include "ptx_launch.cuh"

// Half of share * (peak - logit): the whole may overflow where its part of a mean fits. No share of
// an infinite distance is 0.
template <class A>
inline A half_distance(A share, A peak, A logit) {
  return share * (share == 0 ? 0 : peak / 2 - logit / 2);
}

// What is known of an item from some of its classes.
template <class T, class A = Wide<T>>
struct alignas(16) Sums {
  // A finite start keeps -inf logits from making NaN.
  A peak = lowest_finite<A>();
  // An integer label's own power is left out, so that a loss near 0 keeps its digits.
  A powers = 0;
  A mass = 0, distance = 0;

  template <bool Spreads>
  void raise(A next) {
    powers *= exponential<T>(peak - next);
    if (Spreads) distance += half_distance(mass, next, peak);
    peak = next;
  }

  // `other` has the same peak.
  void add(const Sums& other) {
    powers += other.powers, mass += other.mass, distance += other.distance;
  }
};

// Gives every lane the sums of its whole team.
template <class Mine, bool Spreads, class T, int N>
inline void join(Sums<T> (&sums)[N]) {
  using A = Wide<T>;
  if (Mine::lanes() == 1) return;
  auto reduced = [&](A Sums<T>::* field, auto combine) {
    Values<A, N> values;
    for (int i = 0; i < N; ++i) values[i] = sums[i].*field;
    return Mine::reduce_packs(values, combine);
  };
  auto add_up = [&](A Sums<T>::* field) {
    auto totals = reduced(field, Add());
    for (int i = 0; i < N; ++i) sums[i].*field = totals[i];
  };
  auto peaks = reduced(&Sums<T>::peak, [](A a, A b) { return fmax(a, b); });
  for (int i = 0; i < N; ++i) sums[i].template raise<Spreads>(peaks[i]);
  add_up(&Sums<T>::powers);
  if constexpr (Spreads) add_up(&Sums<T>::mass), add_up(&Sums<T>::distance);
}

// All but `losses` may be null. `counts` lie as the losses do.
template <class Out, class A>
struct Results {
  Out* losses;
  A *counts, *peaks, *log_sums, *masses;

  // offset(t) is the item's in tensor t of `kept`.
  template <class T, class Target, class Offset>
  void write(Sums<T> sums, int64 label, const T* logits, const Target& targets,
             const Weighting& weighting, Offset offset) const {
    A log_sum, factor = weighting.factor.as<A>();
    bool skips = weighting.skips(label);
    if constexpr (Target::soft) {
      log_sum = log(sums.powers);
    } else {
      bool is_valid = is_below(label, weighting.classes);
      A logit = widen(logits[offset(0) + (is_valid ? label * weighting.class_stride : 0)]);
      A share = targets.template share_of<A>(label, weighting);
      log_sum = log1p(sums.powers + (exponential<T>(logit - sums.peak) - 1));
      log_sum = is_valid ? log_sum : not_a_number<A>();
      sums.mass += share, sums.distance += half_distance(share, sums.peak, logit);
      A count = skips ? 0 : factor * targets.template weight_of<A>(label, weighting);
      if (counts) counts[offset(2)] = count;
    }
    A half = skips ? 0 : sums.mass * log_sum / 2 + sums.distance;
    losses[offset(2)] = narrow<Out>(2 * factor * half);
    if (peaks) {
      peaks[offset(4)] = sums.peak, log_sums[offset(4)] = log_sum;
      if (Target::spreads) masses[offset(4)] = sums.mass;
    }
  }
};

// `kept` walks the logits, the probabilities, the losses, the integer labels, and the other
// results. If there are `parts`, it writes only those: each item's follow each other.
template <class T, class Target, class Out, int Unroll, bool Across, int V, int KeptRank,
          class Index>
__global__ void __launch_bounds__(kBlock)
    forward(const T* logits, Target targets, Results<Out, Wide<T>> results, Sums<T>* parts, Scale,
            Weighting weighting, Walk<KeptRank, 5> kept, Walk<1, 2> reduced) {
  wait_for_turn();
  using A = Wide<T>;
  using Mine = Team<Across>;
  constexpr int kItems = Across ? V : 1;
  Index item = Mine::template item<Index>();
  bool live = item < Index(kept.size);
  auto base = kept.offsets(live ? item : 0);
  int64 labels[kItems];
  for (int i = 0; i < kItems; ++i) {
    labels[i] = -1;
    if constexpr (!Target::soft) labels[i] = targets.labels[offset_of<V>(kept, base, 3, i)];
  }
  Sums<T> sums[kItems];
  Index start = blockIdx.y * Mine::lanes() + Mine::lane(), step = gridDim.y * Mine::lanes();
  for_each_batch<Unroll, Across, V>(
      logits, targets, weighting, base, reduced, start, step, Index(live ? reduced.size : 0),
      [&](Index first, const Pack<T, V>* packs, const auto* spreads) {
        Sums<T> batch[kItems];
        for (int i = 0; i < kItems; ++i) batch[i].peak = sums[i].peak;
        for (int u = 0; u < Unroll; ++u) {
          for (int v = 0; v < V; ++v) {
            batch[v % kItems].peak = fmax(batch[v % kItems].peak, widen(packs[u].at[v]));
          }
        }
#pragma unroll
        for (int u = 0; u < Unroll; ++u) {
          for (int v = 0; v < V; ++v) {
            Sums<T>& own = batch[v % kItems];
            A logit = widen(packs[u].at[v]), power = exponential<T>(logit - own.peak);
            bool is_label = class_at<Across, V>(first + u * step, v) == Index(labels[v % kItems]);
            own.powers += !Target::soft && is_label ? 0 : power;
            if constexpr (Target::spreads) {
              A share = spreads[u].template share<A>(v, weighting);
              own.mass += share, own.distance += half_distance(share, own.peak, logit);
            }
          }
        }
        for (int i = 0; i < kItems; ++i) {
          sums[i].template raise<Target::spreads>(batch[i].peak);
          sums[i].add(batch[i]);
        }
      });
  join<Mine, Target::spreads>(sums);
  if (!live || Mine::lane()) return;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (parts) {
      parts[(item * kItems + i) * gridDim.y + blockIdx.y] = sums[i];
    } else {
      auto offset = [&](int t) { return offset_of<V>(kept, base, t, i); };
      results.write(sums[i], labels[i], logits, targets, weighting, offset);
    }
  }
}

// `kept` is as for `forward`, with single items.
template <class T, class Target, class Out, int KeptRank>
__global__ void __launch_bounds__(kBlock)
    merge(const T* logits, Target targets, Results<Out, Wide<T>> results, const Sums<T>* parts,
          Scale, Weighting weighting, Walk<KeptRank, 5> kept, int64 count) {
  wait_for_turn();
  using Mine = Team<false>;
  int64 item = Mine::item<int64>(), label = -1;
  bool live = item < kept.size;
  auto base = kept.offsets(live ? item : 0);
  if constexpr (!Target::soft) label = targets.labels[base[3]];
  Sums<T> sums[1];
#pragma unroll 4
  for (int p = Mine::lane(); p < (live ? count : 0); p += Mine::lanes()) {
    Sums<T> part = parts[item * count + p];
    auto peak = fmax(sums[0].peak, part.peak);
    sums[0].template raise<Target::spreads>(peak), part.template raise<Target::spreads>(peak);
    sums[0].add(part);
  }
  join<Mine, Target::spreads>(sums);
  if (!live || Mine::lane()) return;
  results.write(sums[0], label, logits, targets, weighting, [&](int t) { return base[t]; });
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
  A scale = weighting.factor.as<A>() / (count ? *count : 1);
  A slope[kItems], peak[kItems], log_sum[kItems], mass[kItems], share[kItems];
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
