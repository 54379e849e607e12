// Attention of one query for each head, in one launch, and at the speed at which the keys are read.
//
// A cluster of `Parts` blocks has one head. Its threads form teams of `Lanes`, in which each has
// one pack of every row. The teams take the keys in turn, `kUnroll` at a time, and each keeps a
// running softmax. Those are merged within a warp, then within a block, and then through the shared
// memory of the cluster.
#include "flash.cuh"
#include "ptx_cluster.cuh"
#include "ptx_launch.cuh"
#include "ptx_prefetch.cuh"
#include "teams.cuh"

constexpr int kUnroll = 4, kWarps = kBlock / 32;

// A key's weight is exp(score + (mask - peak) - largest), with the peak of an additive mask.
struct Level {
  float largest, peak;

  float above(float other_peak) const { return largest + (peak - other_peak); }
};

// Of some keys: one column's sum of weighted values, and the total of the weights.
struct alignas(16) Partial {
  Level level;
  float sum, total;
};

template <int Count, class Get>
inline Partial merged(Get get) {
  Partial parts[Count], all = {{kLowest, kLowest}};
  for (int i = 0; i < Count; ++i) parts[i] = get(i);
  for (auto& one : parts) all.level.peak = fmaxf(all.level.peak, one.level.peak);
  for (auto& one : parts) {
    all.level.largest = fmaxf(all.level.largest, one.level.above(all.level.peak));
  }
  for (auto& one : parts) {
    const float weight = quick_exp(one.level.above(all.level.peak) - all.level.largest);
    all.sum += weight * one.sum, all.total += weight * one.total;
  }
  return all;
}

// `M` is the mask's element, and `MaskStep` 0 if all keys share one.
template <class T, class M, int MaskStep, int Lanes, int Parts>
__global__ void __launch_bounds__(kBlock, 2)
    one_query(const T* q, const T* k, const T* v, const M* mask, const char* lengths, T* y, Scale,
              Geometry g, Divisor heads) {
  constexpr int V = 16 / sizeof(T), kWidth = Lanes * V, kTeams = kBlock / Lanes;
  constexpr int kStep = Parts * kTeams;
  constexpr bool kSelects = same<M, uint8>, kAdds = !kSelects && !same<M, NoMask>;
  __shared__ struct {
    Level level;
    float sums[kWidth + 1];  // the last is the total
  } of_warps[kWarps];
  __shared__ Partial of_blocks[Parts][(kWidth + Parts - 1) / Parts];
  __shared__ ClusterBarrier barrier;
  if constexpr (Parts > 1) {
    if (threadIdx.x == 0) barrier.open();
    sync_cluster();
  }

  int b = blockIdx.x / Parts;
  const int h = heads.peel(b), part = blockIdx.x % Parts;
  const int column = threadIdx.x % Lanes * V, turn = part * kTeams + threadIdx.x / Lanes;
  const bool has_key = column < g.width, has_value = column < g.value_width;
  q = g.q.at(q, b, h, 0) + column, y = g.y.at(y, b, h, 0), mask = g.mask.at(mask, b, h, 0);
  k = g.k.at(k, b, g.group.quotient(h), 0) + column;
  v = g.v.at(v, b, g.group.quotient(h), 0) + column;
#pragma unroll
  for (int j = turn; j < turn + kUnroll * kStep; j += kStep) {
    const bool is_likely = j < g.keys && g.visibility.window >= g.keys;
    prefetch_if(is_likely && has_key, k + j * g.k.row);
    prefetch_if(is_likely && has_value, v + j * g.v.row);
  }
  const int64 key_step = kStep * g.k.row, value_step = kStep * g.v.row;
  wait_for_turn();

  const Sight<int> sight(g.visibility, 1, g.keys, lengths, b);
  const int stop = sight.stop(0);
  Level level = {kLowest, kAdds ? kLowest : 0};
  float sums[V + 1] = {};
  auto raise_to = [&](Level higher) {
    const float decay = quick_exp(level.above(higher.peak) - higher.largest);
    for (float& sum : sums) sum *= decay;
    level = higher;
  };

#pragma unroll 1
  for (int first = sight.start(0); first + part * kTeams < stop; first += kUnroll * kStep) {
    // Loaded before the loop, the query would hold up the first keys.
    Pack<T, V> query, keys[kUnroll], values[kUnroll];
    query = load_pack_if<V>(has_key, q, T());
    M shown[kUnroll];
    const int j = first + turn;
    const T *key = k + j * g.k.row, *value = v + j * g.v.row;
    auto is_there = [&](int u) { return j + u * kStep < stop; };
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      keys[u] = load_pack_if<V>(is_there(u) && has_key, key + u * key_step, T());
      values[u] = load_pack_if<V>(is_there(u) && has_value, value + u * value_step, T());
      if constexpr (kSelects || kAdds) {
        shown[u] = load_pack_if<1>(is_there(u), mask + (j + u * kStep) * MaskStep, M()).at[0];
      }
    }
    if constexpr (Parts == 8) {  // so few blocks cannot keep the memory busy with one round each
#pragma unroll
      for (int u = kUnroll; u < 2 * kUnroll; ++u) {
        prefetch_if(is_there(u) && has_key, key + u * key_step);
        prefetch_if(is_there(u) && has_value, value + u * value_step);
      }
    }
    Level higher = level;
    if constexpr (kAdds) {
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        if (is_there(u)) higher.peak = fmaxf(higher.peak, widen(shown[u]));
      }
      higher.largest = fmaxf(level.above(higher.peak), kLowest);
    }
    float scores[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      float dot = 0, added = 0;
      for (int n = 0; n < V; ++n) dot = fmaf(widen(query.at[n]), widen(keys[u].at[n]), dot);
      for (int gap = 1; gap < Lanes; gap *= 2) dot += shuffle_xor(dot, gap);
      bool is_seen = is_there(u);
      if constexpr (kSelects) is_seen = shown[u];
      if constexpr (kAdds) added = widen(shown[u]) - higher.peak;
      scores[u] = is_seen ? fmaf(dot, g.scale.as_float, added) : -infinity<float>();
      higher.largest = fmaxf(higher.largest, scores[u]);
    }
    raise_to(higher);
    float added[V + 1] = {};  // summed apart, or small weights would vanish one by one
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const float weight = quick_exp(scores[u] - level.largest);
      for (int n = 0; n < V; ++n) added[n] = fmaf(weight, widen(values[u].at[n]), added[n]);
      added[V] += weight;
    }
    for (int n = 0; n <= V; ++n) sums[n] += added[n];
  }

  auto among_teams = [](float value, auto combine) {
    for (int gap = Lanes; gap < 32; gap *= 2) value = combine(value, shuffle_xor(value, gap));
    return value;
  };
  auto larger = [](float a, float b) { return fmaxf(a, b); };
  const float peak = kAdds ? among_teams(level.peak, larger) : 0;
  raise_to({among_teams(fmaxf(level.above(peak), kLowest), larger), peak});
  auto& of_warp = of_warps[threadIdx.x / 32];
#pragma unroll
  for (int n = 0; n <= V; ++n) {
    const float sum = among_teams(sums[n], Add());
    if (lane() < (n < V ? Lanes : 1)) of_warp.sums[n < V ? column + n : kWidth] = sum;
  }
  if (lane() == 0) of_warp.level = level;
  __syncthreads();

  auto finish = [&](int n, Partial all) {
    const float mean = all.total == 0 ? 0 : all.sum / all.total;
    if (n < g.value_width) y[n] = narrow<T>(mean + sight.poison);
  };
  const unsigned n = threadIdx.x;
  if (n < kWidth) {
    const Partial own = merged<kWarps>([&](int warp) {
      const auto& of = of_warps[warp];
      return Partial{{of.level.largest, kAdds ? of.level.peak : 0}, of.sums[n], of.sums[kWidth]};
    });
    if constexpr (Parts == 1) {
      finish(n, own);
    } else {
      uint4 words;
      memcpy(&words, &own, sizeof(words));
      barrier.send(n % Parts, reinterpret_cast<uint4*>(&of_blocks[part][n / Parts]), words);
    }
  }
  if constexpr (Parts > 1) {  // each block finishes one column in `Parts`
    const int share = (kWidth - part + Parts - 1) / Parts;
    barrier.receive(0, share * Parts * sizeof(Partial));
    if (n < share) finish(n * Parts + part, merged<Parts>([&](int i) { return of_blocks[i][n]; }));
  }
}
