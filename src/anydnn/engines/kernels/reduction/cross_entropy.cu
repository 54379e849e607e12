// Cross-entropy of logits and integer labels, and its gradient.
//
// Teams as in teams.cuh: an item is a label, and the lanes divide its classes. The logits are read
// once in each pass, as every lane rescales its sum of exponentials whenever its peak rises.
#include "integers.cuh"
#include "ptx_launch.cuh"
#include "teams.cuh"

struct Weighting {
  int64 classes, ignores, ignored;
  Real factor;

  bool skips(int64 label) const { return ignores && label == ignored; }

  template <class A>
  A weight(const A* count) const {
    return count ? factor.as<A>() / *count : factor.as<A>();
  }
};

// The quick exponential is good to about 2^-20, which 16 bits cannot show.
template <class T>
inline Wide<T> exponential(Wide<T> x) {
  if constexpr (sizeof(T) == 2) return __expf(x);
  return exp(x);
}

// The offset, in tensor t of `kept`, of item v of a pack.
template <int V, class Kept, class Offsets>
inline auto offset_of(const Kept& kept, const Offsets& base, int t, int v) {
  constexpr int last = sizeof(kept.axis) / sizeof(kept.axis[0]) - 1;
  return base[t] + v * (kept.axis[last].stride[t] / V);
}

// Calls visit(first, packs) with this lane's packs, `Unroll` at a time. Those past the end are
// -inf.
template <int Unroll, bool Across, int V, class Index, class T, class Visit>
inline void for_each_batch(const T* row, Index count, Index stride, Visit visit) {
  Index lanes = Team<Across>::lanes();
  for (Index first = Team<Across>::lane(); first < count; first += Unroll * lanes) {
    Pack<T, V> packs[Unroll];
#pragma unroll
    for (int u = 0; u < Unroll; ++u) {
      Index r = first + u * lanes;
      packs[u] = Pack<T, V>::of(Values<Wide<T>, V>::all(-infinity<Wide<T>>()));
      if (r < count) packs[u] = load_pack<V>(row + r * stride);
    }
    visit(first, packs);
  }
}

// `kept` walks the logits, the labels, the losses, and `peaks` and `log_sums`, which may be null.
template <class T, class Label, class Out, bool Across, int V, int KeptRank, class Index>
__global__ void __launch_bounds__(kBlock)
    forward(const T* logits, const Label* labels, const Wide<T>* count, Out* losses, Wide<T>* peaks,
            Wide<T>* log_sums, Scale, Weighting weighting, Walk<KeptRank, 4> kept,
            Walk<1, 1> reduced) {
  wait_for_turn();
  using A = Wide<T>;
  using Mine = Team<Across>;
  constexpr int kItems = Across ? V : 1, kUnroll = V > 2 ? 4 : 8;
  Index item = Mine::template item<Index>(), stride = reduced.axis[0].stride[0];
  bool live = item < Index(kept.size);
  auto base = kept.offsets(live ? item : 0);
  // A finite start keeps -inf logits from making NaN.
  A lowest = same<A, double> ? A(-1.7976931348623157e308) : A(-3.402823466e38f);
  auto peak = Values<A, kItems>::all(lowest), sum = Values<A, kItems>::all(0);
  for_each_batch<kUnroll, Across, V, Index>(
      logits + base[0], live ? reduced.size : 0, stride, [&](Index, const Pack<T, V>* packs) {
        auto next = peak;
        auto terms = Values<A, kItems>::all(0);
        for (int u = 0; u < kUnroll; ++u) {
          for (int v = 0; v < V; ++v) {
            next[v % kItems] = fmax(next[v % kItems], widen(packs[u].at[v]));
          }
        }
        for (int u = 0; u < kUnroll; ++u) {
          for (int v = 0; v < V; ++v) {
            terms[v % kItems] += exponential<T>(widen(packs[u].at[v]) - next[v % kItems]);
          }
        }
        for (int i = 0; i < kItems; ++i) {
          sum[i] = sum[i] * exponential<T>(peak[i] - next[i]) + terms[i];
        }
        peak = next;
      });
  auto top = Mine::reduce_packs(peak, [](A a, A b) { return fmax(a, b); });
  for (int i = 0; i < kItems; ++i) sum[i] *= exponential<T>(peak[i] - top[i]);
  sum = Mine::reduce_packs(sum, Add());
  if (!live || Mine::lane()) return;
  A weight = weighting.weight(count);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    int64 label = labels[offset_of<V>(kept, base, 1, i)];
    bool is_valid = is_below(label, weighting.classes);
    Index place = is_valid ? Index(label) * (Across ? stride : stride / V) : 0;
    A log_sum = is_valid ? log(sum[i]) : not_a_number<A>();
    // The whole loss may overflow where its share of the mean fits.
    A half = log_sum / 2 - (widen(logits[base[0] + i + place]) / 2 - top[i] / 2);
    losses[offset_of<V>(kept, base, 2, i)] =
        narrow<Out>(2 * weight * (weighting.skips(label) ? 0 : half));
    if (peaks) {
      auto at = offset_of<V>(kept, base, 3, i);
      peaks[at] = top[i], log_sums[at] = log_sum;
    }
  }
}

// `kept` walks the logits, dx, dy, the labels, and `peaks` and `log_sums`.
template <class T, class Label, Blend blend, bool Across, int V, int KeptRank, class Index>
__global__ void __launch_bounds__(kBlock)
    backward(const T* dy, const T* logits, const Label* labels, const Wide<T>* count,
             const Wide<T>* peaks, const Wide<T>* log_sums, T* dx, Scale scale, Weighting weighting,
             Walk<KeptRank, 5> kept, Walk<1, 2> reduced) {
  wait_for_turn();
  using A = Wide<T>;
  constexpr int kItems = Across ? V : 1, kUnroll = V > 2 ? 4 : 8;
  Index item = Team<Across>::template item<Index>(), packs_of_item = reduced.size;
  if (item >= Index(kept.size)) return;
  auto base = kept.offsets(item);
  A weight = weighting.weight(count), slope[kItems], peak[kItems], log_sum[kItems];
  Index label[kItems];
  bool skips[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    int64 given = labels[offset_of<V>(kept, base, 3, i)];
    auto at = offset_of<V>(kept, base, 4, i);
    label[i] = given, skips[i] = weighting.skips(given);
    slope[i] = weight * widen(dy[offset_of<V>(kept, base, 2, i)]);
    peak[i] = peaks[at], log_sum[i] = log_sums[at];
  }
  for_each_batch<kUnroll, Across, V, Index>(
      logits + base[0], packs_of_item, reduced.axis[0].stride[0],
      [&](Index first, const Pack<T, V>* packs) {
#pragma unroll
        for (int u = 0; u < kUnroll; ++u) {
          Index r = first + u * Team<Across>::lanes();
          if (r >= packs_of_item) break;
          auto values = packs[u].widened();
          for (int v = 0; v < V; ++v) {
            int i = v % kItems;
            A p = exponential<T>(values[v] - peak[i] - log_sum[i]);
            bool is_label = (Across ? r : r * V + v) == label[i];
            values[v] = skips[i] ? 0 : slope[i] * (is_label ? p - 1 : p);
          }
          scale.store<blend>(dx + (base[1] + r * Index(reduced.axis[0].stride[1])), values);
        }
      });
}

// Each block writes how many of its share of the labels are not `ignored`.
template <class Label, class A, int Rank, class Index>
__global__ void __launch_bounds__(kBlock)
    count(const Label* labels, A* counts, Scale, int64 ignored, Walk<Rank, 1> walk) {
  wait_for_turn();
  Index found = 0, step = gridDim.x * kBlock;
#pragma unroll 8
  for (Index i = thread_number<Index>(); i < Index(walk.size); i += step) {
    found += int64(labels[walk.offsets(i)[0]]) != ignored;
  }
  found = Team<false>::reduce(found, Add());
  if (!threadIdx.x) counts[blockIdx.x] = found;
}
