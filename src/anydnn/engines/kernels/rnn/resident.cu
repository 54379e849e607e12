// The steps of a recurrent layer and their gradients in float32 arithmetic, with the matrix held on
// the chip throughout.
//
// A team of C blocks takes N sequences in one direction through all of their steps, and then the
// next N that are left. A block has U units, and keeps their rows of the matrix in registers and
// shared memory. A step has two parts. In the product, each thread multiplies its piece of the
// matrix by all N vectors. In the cells, each thread has up to two units of one sequence each.
// Forward, every block then sends its units' state to all; backward, its term of each unit's
// gradient to that unit's block.
#include "cells.cuh"
#include "exchange.cuh"
#include "ptx_prefetch.cuh"

constexpr int up(int count, int grain) { return (count + grain - 1) / grain; }

// The fields of `Tiling` in resident_tiling.py.
template <Link link_, int... Values>
struct Tiling {
  static constexpr Link link = link_;
  static constexpr int kValues[] = {Values...};
  static constexpr int H = kValues[0], C = kValues[1], U = kValues[2], N = kValues[3];
  static constexpr int kThreads = kValues[4], kRows = kValues[5], kSlices = kValues[6];
  static constexpr int kTogether = kValues[7], kHeld = kValues[8], kBytes = kValues[9];
  static constexpr int kItems = up(N * U, kThreads);
};

// A block's matrix, in tiles of 4 x 4, and its products with N vectors. Thread p Q + q has every
// Q-th row of tiles from q, and every P-th column of tiles from p. Its first tiles are in
// registers.
template <class T, class Plan, int Rows, int Columns>
struct Matrix {
  static constexpr int R = Plan::kRows / 4, Q = up(Rows, 4 * R), P = Plan::kSlices;
  static constexpr int K = up(Columns, 4 * P), kHeld = Plan::kHeld;
  static constexpr int kWidth = 4 * K * P;  // of a vector, with the zeros at its end
  static constexpr int kStride = P * 4 * R * Q + Plan::U % 32;  // between sequences' sums
  struct Shared {
    alignas(16) float sums[Plan::N * kStride];
    alignas(16) Pack<T, 4> overflow[kHeld < R * K ? 4 * (R * K - kHeld) * P * Q : 2];
  };

  Shared& shared;
  const int p = threadIdx.x / Q, q = threadIdx.x % Q;
  Values<float, 4> held[4 * kHeld];

  // tile(row, column, values) reads the tile with that corner.
  template <class Tile>
  Matrix(Shared& shared, Tile tile) : shared(shared) {
    if (p >= P) return;
    // With weights that come straight from loads, the compiler's short steps are up to a quarter
    // slower. It cannot know that this factor is 1.
    const float one = gridDim.z;
#pragma unroll
    for (int index = 0; index < kHeld; ++index) {
      Values<float, 4> values[4];
      tile(4 * (index % R * Q + q), 4 * (index / R * P + p), values);
      for (int i = 0; i < 16; ++i) held[4 * index + i / 4][i % 4] = one * values[i / 4][i % 4];
    }
#pragma unroll 2
    for (int index = kHeld; index < R * K; ++index) {
      Values<float, 4> values[4];
      tile(4 * (index % R * Q + q), 4 * (index / R * P + p), values);
      for (int i = 0; i < 4; ++i) store(spilled(4 * index + i), values[i]);
    }
  }

  T* spilled(int line) { return shared.overflow[(line - 4 * kHeld) * P * Q + threadIdx.x].at; }

  // It ends in a barrier.
  void multiply(const float* vectors, int stride) {
    constexpr int M = Plan::kTogether;
#pragma unroll 1
    for (int first = 0; first < Plan::N && p < P; first += M) {
      Values<float, 4> sums[M][R] = {};
#pragma unroll
      for (int k = 0; k < K; ++k) {
        Values<float, 4> factors[M];
        for (int m = 0; m < M; ++m) {
          factors[m] = load<4>(vectors + (first + m) * stride + 4 * (k * P + p));
        }
#pragma unroll
        for (int i = 0; i < 4 * R; ++i) {
          const int line = 4 * k * R + i;
          const auto weights = line < 4 * kHeld ? held[line % (4 * kHeld)] : load<4>(spilled(line));
          for (int m = 0; m < M; ++m) {
            for (int j = 0; j < 4; ++j) sums[m][i / 4][i % 4] += weights[j] * factors[m][j];
          }
        }
      }
      for (int m = 0; m < M; ++m) {
        for (int r = 0; r < R; ++r) {
          store(shared.sums + (first + m) * kStride + 4 * ((p * R + r) * Q + q), sums[m][r]);
        }
      }
    }
    __syncthreads();
  }

  template <int V>
  Values<float, V> product(int n, int row) const {
    return total<V, P>(shared.sums + n * kStride + row, 4 * R * Q);
  }

  // The sum of Count packs, `stride` apart.
  template <int V, int Count>
  static Values<float, V> total(const float* terms, int stride) {
    constexpr int kChains = Count < 4 ? 1 : Count < 16 || V > 1 ? 2 : 4;
    Values<float, V> sums[kChains];
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const auto term = load<V>(terms + i * stride);
      for (int v = 0; v < V; ++v) {
        sums[i % kChains][v] = i < kChains ? term[v] : sums[i % kChains][v] + term[v];
      }
    }
    for (int i = 1; i < kChains; ++i) {
      for (int v = 0; v < V; ++v) sums[0][v] += sums[i][v];
    }
    return sums[0];
  }
};

// The elements from one direction's weights to the other's.
struct Apart {
  int64 matrix, input_bias, state_bias;
};

// How the matrix for the state lies in memory: (G H, H), or the transpose of that.
enum class Layout { aligned_rows, rows, columns };

// A block's part of that matrix: [G][U] by H, and then zeros.
template <class T, class Plan, int G, Layout layout>
struct Weights {
  const T* matrix;

  Values<float, 4> operator()(int row, int column) const {
    constexpr int H = Plan::H, U = Plan::U;
    const int unit = blockIdx.x % Plan::C * U + row % U;
    const bool is_real = row < G * U && unit < H;
    constexpr int kDown = layout == Layout::columns ? 1 : H;
    constexpr int kAcross = layout == Layout::columns ? G * H : 1;
    const T* first = matrix + (row / U * H + unit) * kDown + column * kAcross;
    Pack<T, 4> pack;
    if constexpr (layout == Layout::aligned_rows) {
      pack = load_pack_if<4>(is_real && column < H, first, T());
    } else {
      for (int j = 0; j < 4; ++j) pack.at[j] = is_real && column + j < H ? first[j * kAcross] : T();
    }
    return pack.widened();
  }
};

// A unit of a sequence.
template <class Plan>
struct Item {
  static constexpr int H = Plan::H, U = Plan::U;
  int n, local, unit;  // among the team's sequences, the block's units, and all units
  int length, start;   // `start` is the row of its first step in a tensor of shape (T, B)

  Item() = default;

  template <class Length>
  Item(int i, Sizes sizes, const Length* lengths, int first) {
    const int index = threadIdx.x + i * Plan::kThreads;
    n = index / U, local = index % U, unit = blockIdx.x % Plan::C * U + local;
    const Sweep own = sweep(sizes, lengths, first);
    length = is_real(sizes, first) ? own.length : 0;
    start = own.step(0) * sizes.batch + own.item;
  }

  template <class Length>
  Sweep sweep(Sizes sizes, const Length* lengths, int first) const {
    return Sweep(sizes, lengths, blockIdx.y, first + n);
  }

  bool exists() const { return Plan::N * U % Plan::kThreads == 0 || n < Plan::N; }
  bool is_real(Sizes sizes, int first) const {
    return exists() && unit < H && first + n < sizes.batch;
  }

  // After the last step. It writes both states, and calls clear(sweep, t) for the steps not taken.
  template <class Length, class T, class Clear>
  void close(Sizes sizes, const Length* lengths, int first, T* h_last, T* c_last, float h, float c,
             Clear clear) const {
    if (!is_real(sizes, first)) return;
    const Sweep own = sweep(sizes, lengths, first);
    own.set_last(h_last, H, unit, h);
    own.set_last(c_last, H, unit, c);
#pragma unroll 1
    for (int64 t = own.length; t < sizes.steps; ++t) clear(own, t);
  }

  int position(Sizes sizes, int taken) const {
    return start + taken * (blockIdx.y ? -int(sizes.batch) : int(sizes.batch));
  }

  // Its first element in a tensor of shape (D, T, B, count, H).
  template <class T>
  T* at(T* tensor, int count, Sizes sizes, int taken) const {
    const int row = blockIdx.y * int(sizes.steps * sizes.batch) + position(sizes, taken);
    return tensor + int64(row) * (count * H) + unit;
  }

  // In y or dy.
  template <class T>
  T* output(T* y, Sizes sizes, int taken) const {
    return y + int64(position(sizes, taken) * int(gridDim.y) + int(blockIdx.y)) * H + unit;
  }
};

template <int N, class Length>
inline int longest_of(Sizes sizes, const Length* lengths, int first) {
  int longest = 0;
  for (int n = 0; n < N; ++n)
    longest = max(longest, int(Sweep(sizes, lengths, 0, first + n).length));
  return longest;
}

// Zeros at first.
template <class Shared, class Plan>
inline Shared& shared_memory() {
  static_assert(sizeof(Shared) <= Plan::kBytes);
  extern __shared__ uint4 dynamic[];
  for (int i = threadIdx.x; i < sizeof(Shared) / 16; i += Plan::kThreads) dynamic[i] = {};
  __syncthreads();
  return *reinterpret_cast<Shared*>(dynamic);
}

// A step is shorter than a trip to device memory, so what it reads is called into L2 this early.
constexpr int kStepsAhead = 4;
template <Cell cell, class T, class Length, Layout layout, class Plan_>
struct Forward {
  using Plan = Plan_;
  const T *z, *weight_hh, *bias_ih, *bias_hh, *h0, *c0;
  const Length* lengths;
  T *y, *h_last, *c_last;
  float* notes;
  T* previous;
  uint64* mail;

  __forceinline__ void run(Sizes sizes, Apart apart) const {
    constexpr int G = kGates<cell>, H = Plan::H, C = Plan::C, U = Plan::U, N = Plan::N;
    constexpr int I = Plan::kItems;
    using Part = Matrix<T, Plan, G * U, H>;
    constexpr int kStride = Part::kWidth > C * U ? Part::kWidth : C * U;
    using Team = Exchange<Plan::link, Routes<C, U, N, kStride>, Plan::kThreads>;
    struct Shared {
      typename Part::Shared matrix;
      typename Team::Shared team;
      float input_bias[G * U], state_bias[G * U];
    };
    Shared& shared = shared_memory<Shared, Plan>();
    for (int i = threadIdx.x; i < G * U; i += Plan::kThreads) {
      const int unit = blockIdx.x % C * U + i % U, j = i / U * H + unit;
      if (bias_ih && unit < H)
        shared.input_bias[i] = widen(bias_ih[blockIdx.y * apart.input_bias + j]);
      if (bias_hh && unit < H)
        shared.state_bias[i] = widen(bias_hh[blockIdx.y * apart.state_bias + j]);
    }
    const Weights<T, Plan, G, layout> weights = {weight_hh + blockIdx.y * apart.matrix};
    Part matrix(shared.matrix, [&](int row, int column, Values<float, 4>(&tile)[4]) {
      for (int i = 0; i < 4; ++i) tile[i] = weights(row + i, column);
    });
    Team team(shared.team, mail);

    for (int first = blockIdx.x / C * N; first < sizes.batch; first += gridDim.x / C * N) {
      const int longest = longest_of<N>(sizes, lengths, first);
      Item<Plan> items[I];
      float h[I], c[I];
      T inputs[I][G] = {};
      const auto fetch = [&](int i, int taken) {
        const T* row = items[i].at(z, G, sizes, taken);
        for (int g = 0; g < G; ++g) {
          if (taken < items[i].length) inputs[i][g] = row[g * H];
        }
      };
      const auto foresee = [&](int i, int taken) {
        const T* row = items[i].at(z, G, sizes, taken);
        for (int g = 0; g < G; ++g) {
          if (taken < items[i].length) prefetch(row + g * H);
        }
      };
#pragma unroll
      for (int i = 0; i < I; ++i) {
        const auto& me = items[i] = Item<Plan>(i, sizes, lengths, first);
        const Sweep sweep = me.sweep(sizes, lengths, first);
        h[i] = me.is_real(sizes, first) ? sweep.first(h0, H, me.unit) : 0;
        c[i] = me.is_real(sizes, first) ? sweep.first(c0, H, me.unit) : 0;
        team.share(me.exists() && longest, me.n, me.local, h[i]);
        fetch(i, 0);
      }

      for (int taken = 0; taken < longest; ++taken) {
        matrix.multiply(team.receive(), kStride);
#pragma unroll
        for (int i = 0; i < I; ++i) {
          const auto& me = items[i];
          const float old = h[i];
          float note[kNotes<cell>];
          if (taken < me.length) {
            float a[G], s[G];
            for (int g = 0; g < G; ++g) {
              const int row = g * U + me.local;
              a[g] = widen(inputs[i][g]) + shared.input_bias[row];
              s[g] = matrix.template product<1>(me.n, row)[0] + shared.state_bias[row];
            }
            if (C == 1) fetch(i, taken + 1);  // there is no exchange to hide its latency
            h[i] = advance<cell>(a, s, old, c[i], note);
          }
          team.share(me.exists() && taken + 1 < longest, me.n, me.local, h[i]);
          if (taken >= me.length) continue;
          if (C > 1) fetch(i, taken + 1);
          foresee(i, taken + kStepsAhead);
          *me.output(y, sizes, taken) = narrow<T>(h[i]);
          if (previous) *me.at(previous, 1, sizes, taken) = narrow<T>(old);
          if (!notes) continue;
          float* row = me.at(notes, kNotes<cell>, sizes, taken);
          for (int n = 0; n < kNotes<cell>; ++n) row[n * H] = note[n];
        }
      }

#pragma unroll
      for (int i = 0; i < I; ++i) {
        const auto& me = items[i];
        me.close(sizes, lengths, first, h_last, c_last, h[i], c[i],
                 [&](const Sweep& sweep, int64 t) {
                   sweep.output(y, t)[me.unit] = T();
                   if (previous) sweep.at(previous, t, H)[me.unit] = T();
                 });
      }
    }
    team.close();
  }
};

template <Cell cell, class T, class Length, Layout layout, class Plan_>
struct Backward {
  using Plan = Plan_;
  const T* weight_hh;
  const Length* lengths;
  const float* notes;
  const T *dy, *dh_last, *dc_last;
  T *dz, *dh0, *dc0, *dr;
  uint64* mail;

  __forceinline__ void run(Sizes sizes, Apart apart) const {
    constexpr int G = kGates<cell>, H = Plan::H, C = Plan::C, U = Plan::U, N = Plan::N;
    constexpr int I = Plan::kItems;
    using Part = Matrix<T, Plan, C * U, G * U>;
    using Team = Exchange<Plan::link, Routes<C, U, N>, Plan::kThreads>;
    struct Shared {
      typename Part::Shared matrix;
      typename Team::Shared team;
      alignas(16) float slopes[N * Part::kWidth];
    };
    Shared& shared = shared_memory<Shared, Plan>();
    const Weights<T, Plan, G, layout> weights = {weight_hh + blockIdx.y * apart.matrix};
    Part matrix(shared.matrix, [&](int row, int column, Values<float, 4>(&tile)[4]) {
      for (int j = 0; j < 4; ++j) {
        const auto values = weights(column + j, row);
        for (int i = 0; i < 4; ++i) tile[i][j] = values[i];
      }
    });
    Team team(shared.team, mail);

    for (int first = blockIdx.x / C * N; first < sizes.batch; first += gridDim.x / C * N) {
      const int longest = longest_of<N>(sizes, lengths, first);
      Item<Plan> items[I];
      float dh[I], dc[I], note[I][kNotes<cell>] = {};
      T incoming[I] = {};
      const auto fetch = [&](int i, int taken) {
        const auto& me = items[i];
        if (taken < 0 || taken >= me.length) return;
        const float* row = me.at(notes, kNotes<cell>, sizes, taken);
        for (int n = 0; n < kNotes<cell>; ++n) note[i][n] = row[n * H];
        incoming[i] = *me.output(dy, sizes, taken);
        if (taken < kStepsAhead) return;
        row = me.at(notes, kNotes<cell>, sizes, taken - kStepsAhead);
        for (int n = 0; n < kNotes<cell>; ++n) prefetch(row + n * H);
        prefetch(me.output(dy, sizes, taken - kStepsAhead));
      };
#pragma unroll
      for (int i = 0; i < I; ++i) {
        const auto& me = items[i] = Item<Plan>(i, sizes, lengths, first);
        const Sweep sweep = me.sweep(sizes, lengths, first);
        dh[i] = me.is_real(sizes, first) ? sweep.first(dh_last, H, me.unit) : 0;
        dc[i] = me.is_real(sizes, first) ? sweep.first(dc_last, H, me.unit) : 0;
        fetch(i, longest - 1);
      }

      // The slopes of a sequence that has no such step are stale, and so is all that they give.
      for (int taken = longest - 1; taken >= 0; --taken) {
#pragma unroll
        for (int i = 0; i < I; ++i) {
          const auto& me = items[i];
          if (taken < me.length) {
            float da[G], ds[G];
            dh[i] = retreat<cell>(note[i], dh[i] + widen(incoming[i]), dc[i], da, ds);
            for (int g = 0; g < G; ++g) {
              shared.slopes[me.n * Part::kWidth + g * U + me.local] = ds[g];
              me.at(dz, G, sizes, taken)[g * H] = narrow<T>(da[g]);
              if (dr) me.at(dr, G, sizes, taken)[g * H] = narrow<T>(ds[g]);
            }
          }
          fetch(i, taken - 1);
        }
        __syncthreads();
        matrix.multiply(shared.slopes, Part::kWidth);
        const float* terms = nullptr;
        if constexpr (C > 1) {
          constexpr int V = Team::kSent;
#pragma unroll 2
          for (int i = V * threadIdx.x; i < N * C * U; i += V * Plan::kThreads) {
            const int n = i / U % N, rank = i / U / N, unit = i % U;
            team.send(rank, n, unit, matrix.template product<V>(n, rank * U + unit));
          }
          terms = team.receive();
        }
#pragma unroll
        for (int i = 0; i < I; ++i) {
          const auto& me = items[i];
          if (taken >= me.length) continue;
          dh[i] += C > 1 ? Part::template total<1, C>(terms + me.n * U + me.local, N * U)[0]
                         : matrix.template product<1>(me.n, me.local)[0];
        }
      }

#pragma unroll
      for (int i = 0; i < I; ++i) {
        const auto& me = items[i];
        me.close(sizes, lengths, first, dh0, dc0, dh[i], dc[i], [&](const Sweep& sweep, int64 t) {
          for (int g = 0; g < G; ++g) {
            sweep.at(dz, t, G * H)[g * H + me.unit] = T();
            if (dr) sweep.at(dr, t, G * H)[g * H + me.unit] = T();
          }
        });
      }
    }
    team.close();
  }
};

template <class Pass>
  requires(Pass::Plan::link != Link::cluster)
__global__ void __launch_bounds__(Pass::Plan::kThreads, 1)
    resident(Pass pass, Scale, Sizes sizes, Apart apart) {
  pass.run(sizes, apart);
}

#if __CUDA_ARCH__ == 900
template <class Pass>
  requires(Pass::Plan::link == Link::cluster)
__global__ void __cluster_dims__(Pass::Plan::C) __launch_bounds__(Pass::Plan::kThreads, 1)
    resident(Pass pass, Scale, Sizes sizes, Apart apart) {
  pass.run(sizes, apart);
}
#endif
