// Max and average pooling over small windows, and their gradients.
//
// A thread takes one tile, as in small_window.cuh. The gradients gather, so they need no atomics.
#include "contender.cuh"
#include "ptx_pairs.cuh"
#include "small_window.cuh"

// For each of N values, the best so far and its tap.
template <class T, int N, bool InPairs = kHasPairs<T> && N % 2 == 0>
struct Contest {
  Values<Wide<T>, N> best = Values<Wide<T>, N>::all(widen(lowest<T>()));
  Values<int, N> winner;

  explicit Contest(const Values<int, N>& first) : winner(first) {}

  void enter(int tap, const Pack<T, N>& pack) {
    for (int i = 0; i < N; ++i) {
      Wide<T> value = widen(pack.at[i]);
      if (beats(value, best[i])) best[i] = value, winner[i] = tap;
    }
  }

  auto values() const { return best; }
  auto taps() const { return winner; }
};

template <class T, int N>
struct Contest<T, N, true> {
  unsigned best[N / 2], winner[N / 2];

  explicit Contest(const Values<int, N>& first) {
    for (int i = 0; i < N / 2; ++i) {
      best[i] = lowest<T>().bits * 0x10001u;
      winner[i] = first[2 * i] | first[2 * i + 1] << 16;
    }
  }

  void enter(int tap, const Pack<T, N>& pack) {
    unsigned pairs[N / 2];
    memcpy(pairs, &pack, sizeof(pairs));
    for (int i = 0; i < N / 2; ++i) {
      unsigned wins = pair_beats<T>(pairs[i], best[i]);
      winner[i] = (winner[i] & ~wins) | (tap * 0x10001u & wins);
      best[i] = pair_max<T>(pairs[i], best[i]);
    }
  }

  auto values() const { return unpaired<T>(best); }
  auto taps() const { return unpaired<uint16>(winner); }

  template <class Half>
  static auto unpaired(const unsigned (&pairs)[N / 2]) {
    Pack<Half, N> pack;
    memcpy(&pack, pairs, sizeof(pairs));
    return pack.widened();
  }
};

template <class T, bool Record, bool Locate, Blend blend, class Tiling, class Input, class Output>
__global__ void max_pool(const T* __restrict__ x, T* y, uint8* taps, int64* indices, Scale scale,
                         Tiling tiles, Input xs, Output ys, Output ts, Output is) {
  constexpr int N = Tiling::width;
  tiles.mine([&](auto tile) {
    Values<int, N> first;
#pragma unroll
    for (int i = 0; i < N; ++i) first[i] = tiles.first_tap(tile, i / Tiling::C);
    Contest<T, N> contest(first);
    tiles.for_each_tap(x, xs, tile, lowest<T>(),
                       [&](int tap, const Pack<T, N>& pack) { contest.enter(tap, pack); });
    ys.template write<blend>(y, tile, contest.values(), scale);
    if (Record) ts.template write<Blend::none>(taps, tile, contest.taps(), scale);
    if constexpr (Locate) {
      auto winners = contest.taps();
      Values<int64, N> places;
#pragma unroll
      for (int i = 0; i < N; ++i) places[i] = tiles.index(xs, tile, i / Tiling::C, winners[i]);
      is.template write<Blend::none>(indices, tile, places, scale);
    }
  });
}

template <class T, Blend blend, class Tiling, class Input, class Output>
__global__ void max_pool_backward(const T* __restrict__ dy, const uint8* __restrict__ taps,
                                  T* __restrict__ dx, Scale scale, Tiling tiles, Output dys,
                                  Output ts, Input dxs) {
  constexpr int kFirst = Tiling::first_output, kLast = Tiling::last_output;
  tiles.mine([&](auto tile) {
    tiles.template gather<blend>(dx, dxs, tile, scale, [&](auto start) {
      auto values = dys.template read<kFirst, kLast>(dy, start, T());
      auto winners = ts.template read<kFirst, kLast>(taps, start, uint8());
      return [=](Wide<T>& sum, int tap, int i) {
        if (winners[i] == tap) sum += widen(values[i]);
      };
    });
  });
}

template <class T, bool IsEven, Blend blend, class Tiling, class Input, class Output>
__global__ void avg_pool(const T* __restrict__ x, T* y, Scale scale, Tiling tiles, Input xs,
                         Output ys) {
  constexpr int N = Tiling::width;
  tiles.mine([&](auto tile) {
    auto sums = Values<Wide<T>, N>::all(0);
    tiles.for_each_tap(x, xs, tile, T(), [&](int, const Pack<T, N>& pack) {
      for (int i = 0; i < N; ++i) sums[i] += widen(pack.at[i]);
    });
#pragma unroll
    for (int i = 0; i < N; ++i)
      sums[i] *= tiles.template share<Wide<T>, IsEven>(tile, i / Tiling::C);
    ys.template write<blend>(y, tile, sums, scale);
  });
}

template <class T, bool IsEven, Blend blend, class Tiling, class Input, class Output>
__global__ void avg_pool_backward(const T* __restrict__ dy, T* __restrict__ dx, Scale scale,
                                  Tiling tiles, Output dys, Input dxs) {
  constexpr int kFirst = Tiling::first_output, kLast = Tiling::last_output;
  tiles.mine([&](auto tile) {
    tiles.template gather<blend>(dx, dxs, tile, scale, [&](auto start) {
      auto values = dys.template read<kFirst, kLast>(dy, start, T());
      Values<Wide<T>, kLast - kFirst + 1> shares;
#pragma unroll
      for (int step = kFirst; step <= kLast; ++step) {
        shares[step - kFirst] = tiles.template share<Wide<T>, IsEven>(start, step);
      }
      return [=](Wide<T>& sum, int, int i) { sum += widen(values[i]) * shares[i / Tiling::C]; };
    });
  });
}
