// Normalisation over any axes, and its gradients, by the traversal of traversal.cuh.
//
// Each pass needs sums over a group before it can write the group. One team may do both. Otherwise
// `partial_*` sums parts of the items, `finish_*` adds those up, and a last launch writes. Where
// the parts are few, each block that writes adds them up for itself, which saves a launch.
// Writing goes backwards, to meet what the cache still holds.
#include "activations.cuh"
#include "operands.cuh"
#include "ptx_launch.cuh"
#include "ptx_prefetch.cuh"
#include "traversal.cuh"

// What changes along an item's terms, and so is loaded with each pack.
enum class Varying { nothing, parameters, statistics };

// Where the sums of a group come from. Statistics that were constants need none.
enum class Summed { never, before, in_parts, here };

// What follows the scale and bias.
template <Kind kind_, bool Residual, bool Signs>
struct Ending {
  static constexpr Kind kind = kind_;
  static constexpr bool has_residual = Residual, has_signs = Signs;
};

template <class A, class T, class Index>
inline A fetch(const T* tensor, Index offset, A otherwise) {
  return tensor ? A(widen(tensor[offset])) : otherwise;
}

// The coefficients of each place in a thread's packs.
template <class A, int V, Varying varying>
struct Affine {
  Values<A, V> less_half_mean, twice_inverse, scale, bias;

  template <class O, class S>
  Affine(const O& p, const S& traversal, A own_mean, A own_inverse) {
    if constexpr (varying != Varying::statistics) {
      auto own = Standard<A>::of(own_mean, own_inverse);
      less_half_mean = traversal.spread(own.less_half_mean);
      twice_inverse = traversal.spread(own.twice_inverse);
    }
    if constexpr (varying != Varying::parameters) {
      auto own = traversal.own();
      A own_scale = fetch(p.scale, own[of::scale], A(1));
      A own_bias = fetch(p.bias, own[of::bias], A(0));
      scale = traversal.spread(own_scale);
      bias = traversal.spread(own_bias);
    }
  }

  template <class O, class S>
  void follow(const O& p, const S& traversal, const typename S::At& at, const Constants& k) {
    auto fetch_all = [&](auto* tensor, int column, A otherwise) {
      auto pitch = traversal.pitch(column);
      if (pitch == 1 && uint64(tensor + at[column]) % (V * sizeof(*tensor)) == 0) {
        return load<V>(tensor + at[column]);
      }
      auto values = Values<A, V>::all(fetch(tensor, at[column], otherwise));
      if (pitch) {
        for (int v = 1; v < V; ++v) values[v] = widen(tensor[at[column] + v * pitch]);
      }
      return values;
    };
    if constexpr (varying == Varying::parameters) {
      scale = fetch_all(p.scale, of::scale, 1);
      bias = fetch_all(p.bias, of::bias, 0);
    }
    if constexpr (varying == Varying::statistics) {
      auto mean = fetch_all(p.mean, of::mean, 0), spread = fetch_all(p.spread, of::spread, 0);
      for (int v = 0; v < V; ++v) {
        auto own = Standard<A>::of(mean[v], inverse_deviation(spread[v], k));
        less_half_mean[v] = own.less_half_mean, twice_inverse[v] = own.twice_inverse;
      }
    }
  }

  A normal(int v, A x) const { return Standard<A>{less_half_mean[v], twice_inverse[v]}(x); }

  // Both passes must find the same bits here, or they would disagree about relu.
  A operator()(int v, A normal) const { return fma(normal, scale[v], bias[v]); }
};

// The moments of this block's terms of the thread's item. Each round takes deviations from the
// mean of the rounds before it, as Welford's method does for each value.
template <class O, class S>
inline Moments<typename O::A> moments_at(const O& p, const Constants& k, const S& traversal,
                                         typename O::A gain) {
  using A = typename O::A;
  constexpr int V = S::V, K = S::kItems;
  A count = 0;
  Values<A, K> mean = {}, squares = {};
  traversal.run(false, [&](auto each) {
    Pack<typename O::T, V> x[S::U];
    each([&](int u, auto at) { x[u] = load_pack<V>(p.x + at[of::x]); });
    Values<A, K> sums = {}, added = {};
    each([&](int u, auto) {
      auto values = x[u].widened();
      if (k.centered && u == 0 && count == 0) {
        for (int i = 0; i < K; ++i) mean[i] = values[i] * gain;
      }
      for (int v = 0; v < V; ++v) {
        A deviation = fma(values[v], gain, -mean[v % K]);
        sums[v % K] += deviation;
        added[v % K] += deviation * deviation;
      }
      count += V / K;
    });
    A share = 1 / fmax(count, A(1));
    for (int i = 0; i < K; ++i) {
      if (!k.centered) sums[i] = 0;
      A move = sums[i] * share;
      mean[i] += move;
      squares[i] += added[i] - sums[i] * move;
    }
  });
  auto counts = traversal.collect(Values<A, K>::all(count));
  mean = traversal.collect(mean);
  squares = traversal.collect(squares);
  Moments<A> found = {counts[0], mean[0], squares[0]};
  for (int i = 1; i < K; ++i) found = found + Moments<A>{counts[i], mean[i], squares[i]};
  return traversal.total(found);
}

inline bool any_in_block(bool flag) { return __syncthreads_or(flag); }

// Calls use(partial result, scale) for each of this lane's. The scale is 1 unless `Weighted`.
template <class Partial, bool Weighted, class O, class S, class Use>
inline void each_partial(const O& p, const S& traversal, Use use) {
  using A = typename O::A;
  traversal.run(false, [&](auto each) {
    Partial partials[S::U];
    A weights[S::U];
    each([&](int u, auto at) {
      partials[u] = static_cast<const Partial*>(p.partials)[at[of::partials]];
      weights[u] = Weighted ? fetch(p.scale, at[of::scale], A(1)) : 1;
    });
    each([&](int u, auto) { use(partials[u], weights[u]); });
  });
}

template <class S>
inline auto part(const S& traversal, int row) {
  return traversal.own()[of::partials] + row * traversal.part_stride;
}

// The sum of change(partial result) over the thread's item, which has one for each row of the grid.
template <class Partial, class O, class S, class Change>
inline Partial sum_of_parts(const O& p, const S& traversal, Change change) {
  using Mine = Team<S::across>;
  Partial total = {};
  for (int first = Mine::lane(); first < gridDim.y; first += S::U * Mine::lanes()) {
    Partial parts[S::U];
#pragma unroll
    for (int u = 0; u < S::U; ++u) {
      int row = min(first + u * Mine::lanes(), gridDim.y - 1);
      parts[u] = static_cast<const Partial*>(p.partials)[part(traversal, row)];
    }
#pragma unroll
    for (int u = 0; u < S::U; ++u) {
      if (first + u * Mine::lanes() < gridDim.y) total = total + change(parts[u]);
    }
  }
  return traversal.total(total);
}

template <class O, class S, int Blocks>
__global__ void __launch_bounds__(kBlock, Blocks)
    partial_moments(O p, Scale, Constants k, S traversal) {
  wait_for_turn();
  auto find = [&](auto gain) { return moments_at(p, k, traversal, gain); };
  auto found = in_range<typename O::T>(k, find, any_in_block);
  auto* partials = static_cast<decltype(found)*>(p.partials);
  if (traversal.is_writer()) partials[part(traversal, blockIdx.y)] = found;
}

template <class O, class S>
__global__ void __launch_bounds__(kBlock)
    finish_moments(O p, Scale call, Constants k, S traversal) {
  wait_for_turn();
  using A = typename O::A;
  auto find = [&](A gain) {
    Moments<A> total = {};
    each_partial<Moments<A>, false>(p, traversal,
                                    [&](auto part, A) { total = total + part.with_gain(gain); });
    return traversal.total(total);
  };
  Statistics<A> found(in_range<typename O::T>(k, find, any_in_block), k);
  if (traversal.is_writer()) p.record(traversal.own(), found, call, k);
}

template <class O, class S, int Blocks, Varying varying, class End, Summed summed>
__global__ void __launch_bounds__(kBlock, Blocks)
    forward(O p, Scale call, Constants k, S traversal) {
  wait_for_turn();
  using A = typename O::A;
  constexpr int V = S::V;
  A mean, inverse;
  if constexpr (summed != Summed::before) {
    // They are wanted only after the sums, and should not be waited for then.
    if (p.scale) prefetch(p.scale + traversal.own()[of::scale]);
    if (p.bias) prefetch(p.bias + traversal.own()[of::bias]);
    auto find = [&](A gain) {
      if constexpr (summed == Summed::here)
        return moments_at(p, k, traversal, gain);
      else
        return sum_of_parts<Moments<A>>(p, traversal, [&](auto m) { return m.with_gain(gain); });
    };
    Statistics<A> found(in_range<typename O::T>(k, find, any_in_block), k);
    if (traversal.is_writer() && !blockIdx.y) p.record(traversal.own(), found, call, k);
    mean = found.mean, inverse = found.inverse;
  } else {
    mean = widen(p.mean[traversal.own()[of::mean]]);
    inverse = inverse_deviation<A>(widen(p.spread[traversal.own()[of::spread]]), k);
  }
  Affine<A, V, varying> affine(p, traversal, mean, inverse);
  traversal.run(true, [&](auto each) {
    [[maybe_unused]] Pack<typename O::T, V> x[S::U], residual[S::U];
    each([&](int u, auto at) {
      x[u] = load_pack<V>(p.x + at[of::x]);
      if constexpr (End::has_residual) residual[u] = load_pack<V>(p.residual + at[of::residual]);
    });
    each([&](int u, auto at) {
      affine.follow(p, traversal, at, k);
      auto values = x[u].widened();
      unsigned signs = 0;
      for (int v = 0; v < V; ++v) {
        A z = affine(v, affine.normal(v, values[v]));
        if constexpr (End::has_residual) z += widen(residual[u].at[v]);
        if (!(z <= 0)) signs |= 1 << v;
        values[v] = Activation<End::kind>{k.coef}(z);
      }
      store(p.out + at[of::out], values);
      if constexpr (End::has_signs) p.signs[uint64(at[of::signs]) / V] = signs;
    });
  });
}

// Calls use(offsets, normalised x, dz) for each of the thread's packs.
template <class End, class O, class S, class Coefficients, class Use>
inline void gradients(const O& p, const Constants& k, const S& traversal, bool reversed,
                      Coefficients& affine, Use use) {
  using A = typename O::A;
  constexpr int V = S::V;
  constexpr int kSpan = 16 / sizeof(typename O::T);
  constexpr Kind kind = End::kind;
  Activation<kind> activation{k.coef};
  traversal.run(reversed, [&](auto each) {
    [[maybe_unused]] Pack<typename O::T, V> x[S::U], dy[S::U], residual[S::U];
    [[maybe_unused]] unsigned signs[S::U];
    each([&](int u, auto at) {
      x[u] = load_pack<V>(p.x + at[of::x]);
      dy[u] = load_pack<V>(p.dy + at[of::dy]);
      if constexpr (End::has_residual) residual[u] = load_pack<V>(p.residual + at[of::residual]);
      if constexpr (End::has_signs) signs[u] = p.signs[uint64(at[of::signs]) / kSpan];
    });
    each([&](int u, auto at) {
      affine.follow(p, traversal, at, k);
      auto normal = x[u].widened(), dz = dy[u].widened();
      if constexpr (End::has_signs && V < kSpan) signs[u] >>= uint64(at[of::signs]) % kSpan;
      for (int v = 0; v < V; ++v) {
        normal[v] = affine.normal(v, normal[v]);
        A z = affine(v, normal[v]);
        if constexpr (End::has_residual) z += widen(residual[u].at[v]);
        if constexpr (kind == Kind::sigmoid || kind == Kind::tanh) z = activation(z);
        if constexpr (End::has_signs) {
          dz[v] = signs[u] >> v & 1 ? dz[v] : 0;
        } else {
          dz[v] = activation.backward(dz[v], z);
        }
      }
      use(at, normal, dz);
    });
  });
}

// Sends for the first packs, so that they come together with the coefficients and not after them.
template <class O, class S>
inline void prefetch_first_round(const O& p, const S& traversal) {
  auto both = [&](int, auto at) { prefetch(p.x + at[of::x]), prefetch(p.dy + at[of::dy]); };
  traversal.run(false, [&](auto each) { each(both); }, true);
}

// The sums over this block's terms of the thread's item; times the scale, if that varies.
template <class End, class O, class S, class A, int V, Varying varying>
inline Sums<A> sums(const O& p, const Constants& k, const S& traversal,
                    Affine<A, V, varying>& affine) {
  constexpr int K = S::kItems;
  Values<A, K> plain = {}, product = {};
  gradients<End>(p, k, traversal, false, affine, [&](auto, auto normal, auto dz) {
    for (int v = 0; v < V; ++v) {
      if constexpr (varying == Varying::parameters) dz[v] *= affine.scale[v];
      plain[v % K] += dz[v];
      product[v % K] += dz[v] * normal[v];
    }
  });
  plain = traversal.collect(plain);
  product = traversal.collect(product);
  Sums<A> found = {};
  for (int i = 0; i < K; ++i) found = found + Sums<A>{plain[i], product[i]};
  return traversal.total(found);
}

// With no place for partial sums, the items are the parameters, and these are their gradients.
template <class O, class S, int Blocks, Varying varying, class End>
__global__ void __launch_bounds__(kBlock, Blocks)
    partial_sums(O p, Scale call, Constants k, S traversal) {
  wait_for_turn();
  using A = typename O::A;
  prefetch_first_round(p, traversal);
  auto own = traversal.own();
  A inverse = inverse_deviation<A>(widen(p.spread[own[of::spread]]), k);
  Affine<A, S::V, varying> affine(p, traversal, widen(p.mean[own[of::mean]]), inverse);
  Sums<A> found = sums<End>(p, k, traversal, affine);
  if (!traversal.is_writer()) return;
  if (p.partials) {
    static_cast<Sums<A>*>(p.partials)[part(traversal, blockIdx.y)] = found;
  } else {
    p.record(traversal.own(), found, call, k);
  }
}

// Writes the gradients of the parameters, the sums of the groups, or both if those are the same.
template <class O, class S>
__global__ void __launch_bounds__(kBlock) finish_sums(O p, Scale call, Constants k, S traversal) {
  wait_for_turn();
  using Pair = Values<Sums<typename O::A>, 2>;
  auto add = [](Pair a, Pair b) { return Pair{a[0] + b[0], a[1] + b[1]}; };
  Pair totals = {};
  each_partial<Sums<typename O::A>, true>(
      p, traversal, [&](auto part, auto scale) { totals = add(totals, {part, part * scale}); });
  totals = traversal.total(totals, add);
  if (!traversal.is_writer()) return;
  p.record(traversal.own(), totals[0], call, k);
  if (p.sums) p.sums[traversal.own()[of::sums]] = totals[1];
}

template <class O, class S, int Blocks, Varying varying, class End, Summed summed>
__global__ void __launch_bounds__(kBlock, Blocks)
    backward(O p, Scale call, Constants k, S traversal) {
  wait_for_turn();
  using A = typename O::A;
  constexpr int V = S::V;
  if constexpr (summed == Summed::here) prefetch_first_round(p, traversal);
  auto own = traversal.own();
  Sums<A> found = summed == Summed::before ? p.sums[own[of::sums]] : Sums<A>{};
  A inverse = inverse_deviation<A>(widen(p.spread[own[of::spread]]), k);
  Affine<A, V, varying> affine(p, traversal, widen(p.mean[own[of::mean]]), inverse);
  if constexpr (summed == Summed::here) found = sums<End>(p, k, traversal, affine);
  if constexpr (summed == Summed::in_parts) {
    found = sum_of_parts<Sums<A>>(p, traversal, [](auto sums) { return sums; });
  }
  if constexpr (summed == Summed::here || summed == Summed::in_parts) {
    if (traversal.is_writer() && !blockIdx.y) p.record(own, found, call, k);
    if (summed == Summed::here && p.partials && traversal.is_writer()) {
      static_cast<Sums<A>*>(p.partials)[own[of::partials]] = found;
    }
    if constexpr (varying == Varying::nothing) found = found * fetch(p.scale, own[of::scale], A(1));
  }
  Pull<A> pull(found, k);
  auto offset = traversal.spread(pull.offset), slope = traversal.spread(pull.slope);
  gradients<End>(p, k, traversal, true, affine, [&](auto at, auto normal, auto dz) {
    if (p.dresidual) put(call, k.blend_dresidual, p.dresidual + at[of::dresidual], dz);
    for (int v = 0; v < V; ++v) {
      dz[v] *= affine.scale[v];
      if constexpr (summed != Summed::never) dz[v] += fma(slope[v], normal[v], offset[v]);
      dz[v] = dz[v] * A(0.5) * affine.twice_inverse[v];
    }
    if (p.out) put(call, k.blend_dx, p.out + at[of::out], dz);
  });
}
