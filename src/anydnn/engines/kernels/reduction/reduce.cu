// y = factor * fold of function(inputs) over the reduced axes.
//
// Teams as in teams.cuh. Where there are few items, the rows of the grid share the reduced axes
// and write partial results, `part_stride` apart, for a second launch to fold.
#include "expression.cuh"
#include "inputs.cuh"
#include "ptx_launch.cuh"
#include "ranges.cuh"
#include "teams.cuh"

enum class Fold { sum, prod, min, max, norm2 };

template <class A>
constexpr bool is_whole = same<A, int64> || same<A, uint64>;

template <Fold fold, class A>
struct Folder {
  static constexpr bool adds = fold == Fold::sum || fold == Fold::norm2;

  static A nothing() {
    if constexpr (is_whole<A>) {
      constexpr A bottom = A(uint64(same<A, int64>) << 63);
      return adds ? 0 : fold == Fold::min ? ~bottom : bottom;
    } else {
      return adds ? 0 : fold == Fold::prod ? 1 : fold == Fold::min ? infinity<A>() : -infinity<A>();
    }
  }

  A operator()(A a, A b) const {
    if (adds) return a + b;
    return fold == Fold::prod ? a * b : fold == Fold::min ? least(a, b) : greatest(a, b);
  }
};

// The fold of the team's share of `count` packs, with the inputs or the terms multiplied by `gain`.
template <Fold fold, bool ScalesInputs, int Unroll, bool Across, int V, class A, class Function,
          class Sources, class Base, int Rank, int N, class Index>
__forceinline__ auto folded(const Function& function, const Sources& inputs, const Base& base,
                            const Walk<Rank, N>& reduced, Index count, A gain) {
  using Mine = Team<Across>;
  constexpr int kItems = Across ? V : 1;
  Folder<fold, A> combine;
  Index step = Mine::lanes() * gridDim.y;
  Sum<A> sums[kItems];
  auto totals = Values<A, kItems>::all(combine.nothing());
  for (Index r = blockIdx.y * Mine::lanes() + Mine::lane(); r < count; r += Unroll * step) {
    auto batch = Values<A, kItems>::all(combine.nothing());
#pragma unroll
    for (int u = 0; u < Unroll; ++u) {
      // Past the end it reads a pack again, so that no branch holds the other loads up.
      bool is_inside = r + u * step < count;
      auto offsets = reduced.offsets(is_inside ? r + u * step : r);
      for (int i = 0; i < N; ++i) offsets[i] += base[i];
      auto arguments = inputs.template read<A, V>(offsets);
#pragma unroll
      for (int v = 0; v < V; ++v) {
        for (int i = 0; i < N; ++i) arguments[v][i] *= ScalesInputs ? gain : 1;
        A term = function(arguments[v])[0] * (ScalesInputs ? 1 : gain);
        if (fold == Fold::norm2) term *= term;
        batch[v % kItems] = combine(batch[v % kItems], is_inside ? term : combine.nothing());
      }
    }
    for (int i = 0; i < kItems; ++i) {
      if constexpr (Folder<fold, A>::adds && !is_whole<A>) {
        sums[i].add(batch[i]);
        totals[i] = sums[i].total;
      } else {
        totals[i] = combine(totals[i], batch[i]);
      }
    }
  }
  return Mine::reduce_packs(totals, combine);
}

// The result scales with the gain to the power `Degree`. If that is 0, there is one attempt.
// Integers need no gain, and take no factor and no blend.
template <Fold fold, class Function, class A, int Degree, bool ScalesInputs, int Unroll,
          class Sources, class Out, Blend blend, bool Across, int V, int KeptRank, int ReducedRank,
          class Index, int N = Sources::count>
__global__ void __launch_bounds__(kBlock)
    reduce(Sources inputs, Out* y, Scale scale, Function function, Real factor,
           Walk<KeptRank, N + 1> kept, Walk<ReducedRank, N> reduced, int64 part_stride,
           int64 pack_stride) {
  wait_for_turn();
  using Mine = Team<Across>;
  constexpr int kItems = Across ? V : 1;
  Index item = Mine::template item<Index>();
  bool live = item < Index(kept.size);
  auto base = kept.offsets(live ? item : 0);
  Index count = live ? Index(reduced.size) : 0;
  unsigned unwritten = live && !Mine::lane() ? (1 << kItems) - 1 : 0;
  if constexpr (is_whole<A>) {
    auto totals =
        folded<fold, false, Unroll, Across, V>(function, inputs, base, reduced, count, A(1));
    if (!unwritten) return;
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      y[base[N] + blockIdx.y * part_stride + i * pack_stride] = Out(totals[i]);
    }
  } else {
    Range<A>::search([&](A gain) {
      auto totals = folded<fold, ScalesInputs, Unroll, Across, V>(function, inputs, base, reduced,
                                                                  count, gain);
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        bool is_tiny = fold == Fold::norm2 && totals[i] < Range<A>::tiny;
        bool must_wait = gain == 1 ? is_tiny || !isfinite(totals[i]) : gain < 1 && is_tiny;
        if (!(unwritten >> i & 1) || (Degree && must_wait)) continue;
        unwritten ^= 1 << i;
        A result = (fold == Fold::norm2 ? sqrt(totals[i]) : totals[i]) * factor.as<A>();
        for (int d = 0; d < Degree; ++d) result *= Range<A>::reciprocal(gain);
        Out* target = y + (base[N] + blockIdx.y * part_stride + i * pack_stride);
        scale.store<blend>(target, Values<A, 1>::all(result));
      }
      return Degree && __syncthreads_or(unwritten);
    });
  }
}
