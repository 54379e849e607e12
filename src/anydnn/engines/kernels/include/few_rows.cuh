// y = activation(x @ w + bias + residual), where x has so few rows that the time goes to reading w.
//
// A block has some columns of y. It is cut into teams of `Lanes` threads, which divide the terms of
// the same `Columns` columns. A thread loads `Unroll` packs of each before it uses any. The sums of
// a team meet within each warp, and then in shared memory.
#pragma once
#include "activations.cuh"
#include "ptx_prefetch.cuh"
#include "ptx_warp.cuh"
#include "teams.cuh"

enum class Way {
  along,   // a pack holds V terms of a column, and neighbouring threads are lanes of one team
  across,  // it holds one term of V columns, and neighbouring threads are in different teams
  tiles    // as `along`, on tensor cores: a warp has four lanes each of eight teams
};

struct ProductSizes {
  Real coef;
  int rows, terms, columns;
  int first_wave;  // the blocks that may start before the kernel ahead has ended
  int w_step;      // between the runs of w that are contiguous
  int x_row;       // the terms of x are contiguous
  struct {
    int row, column;
  } bias, residual, y;
};

// It is made before x is ready, so that little arithmetic is left between the loads.
// The last of the `Rows` may repeat a real row, and the last columns a real column.
template <class T, class Y, Way way, int V, int Rows, int Columns, int Lanes, int Unroll, Kind kind,
          Blend blend>
class FewRows {
  using A = Wide<T>;
  using Packed = Word<sizeof(T) * V>;  // which, unlike a `Pack`, stays whole in registers
  static constexpr bool kAcross = way == Way::across, kTiles = way == Way::tiles;
  static constexpr int kTeams = kBlock / Lanes, kWidth = kTeams * Columns;
  static constexpr int kTerms = kAcross ? 1 : V, kPacks = kAcross ? 1 : Columns;
  static constexpr int kStep = Lanes * kTerms, kResults = (Rows * kWidth + kBlock - 1) / kBlock;
  // The lanes of a team that are in one warp.
  static constexpr int kNear = kTiles ? 4 : kAcross ? 32 / kTeams : Lanes < 32 ? Lanes : 32;

 public:
  // The blocks that a multiprocessor is to hold. Told nothing, the compiler saves registers by
  // using each pack of x before it loads the next.
  static constexpr int kResident = Rows > 1 && !kTiles                 ? 1
                                   : Unroll * kPacks > 6 || Unroll > 4 ? 2
                                                                       : 3;

  struct Pointers {
    const T *w, *bias, *residual;
    Y* y;
  };

  __forceinline__ FewRows(const Pointers& p, const ProductSizes& n) : n(n) {
    unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
    lane = kTiles    ? thread / 32 % (Lanes / 4) * 4 + thread % 4
           : kAcross ? thread / kTeams
                     : thread % Lanes;
    team = kTiles    ? thread / (8 * Lanes) * 8 + thread % 32 / 4
           : kAcross ? thread % kTeams
                     : thread / Lanes;
    left = n.terms - lane * kTerms;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      int column = blockIdx.x * kWidth + (kAcross ? team * V : i * kTeams + team);
      column = min(column, n.columns - (kAcross ? V : 1));
      w[i] =
          p.w + (kAcross ? int64(lane) * n.w_step + column : int64(column) * n.w_step + lane * V);
    }
#pragma unroll
    for (int i = 0; i < kResults; ++i) {
      unsigned place = i * kBlock + thread;
      int row = place / kWidth, column = blockIdx.x * kWidth + place % kWidth;
      bool is_real = row < n.rows && column < n.columns;
      auto at = [&](auto* matrix, auto strides) {
        return is_real && matrix ? matrix + (row * strides.row + column * strides.column) : nullptr;
      };
      results[i] = {at(p.bias, n.bias), at(p.residual, n.residual), at(p.y, n.y), place};
    }
  }

  // A hint, which stays right whatever the kernels ahead still write.
  __forceinline__ void call_into_cache() const {
    if (blockIdx.x >= n.first_wave) return;
#pragma unroll
    for (int i = 0; i < Unroll * kPacks; ++i) {
      prefetch_if(i / kPacks * kStep < left, w[i % kPacks] + reach(i / kPacks));
    }
    prefetch_if(results[0].bias, results[0].bias);
  }

  // Starts the loads that do not need x.
  __forceinline__ void start() {
    fetch();
#pragma unroll
    for (auto& result : results) {
      result.addends[0] = load_pack_if<1>(result.bias, result.bias, T()).at[0];
      result.addends[1] = load_pack_if<1>(result.residual, result.residual, T()).at[0];
    }
  }

  // After `start`. Every thread of the block must call this.
  __forceinline__ void multiply(const T* x, int x_row, Scale scale) {
    __shared__ A parts[Lanes / kNear][Rows * kWidth];
    x += lane * kTerms;
    if constexpr (kTiles) {
      sum_tiles(x + min(team % 8, n.rows - 1) * x_row, parts[lane / kNear]);
    } else {
      sum_terms(x, x_row, parts[lane / kNear]);
    }
    __syncthreads();
#pragma unroll
    for (auto& result : results) {
      if (!result.y) continue;
      A sum = 0;
#pragma unroll
      for (int part = 0; part < Lanes / kNear; ++part) sum += parts[part][result.place];
      sum = Activation<kind>{n.coef}(sum + widen(result.addends[0]) + widen(result.addends[1]));
      scale.store<blend>(result.y, Values<A, 1>::all(sum));
    }
  }

 private:
  int64 reach(int steps) const { return kAcross ? int64(steps * kStep) * n.w_step : steps * kStep; }

  // The next packs of w.
  __forceinline__ void fetch() {
#pragma unroll
    for (int i = 0; i < Unroll * kPacks; ++i) {
      int u = i / kPacks, pack = i % kPacks;
      words[u][pack] = {};
      if (u * kStep < left) words[u][pack] = *reinterpret_cast<const Packed*>(w[pack] + reach(u));
    }
  }

  // Calls use(first) for each round of packs, which has the terms from `first` on.
  template <class Use>
  __forceinline__ void each_round(Use use) {
#pragma unroll 1
    for (int first = 0;; fetch()) {
      use(first);
      if ((first += Unroll * kStep) >= n.terms) return;
      left -= Unroll * kStep;
#pragma unroll
      for (int i = 0; i < kPacks; ++i) w[i] += reach(Unroll);
    }
  }

  __forceinline__ void sum_terms(const T* x, int x_row, A* part) {
    A sums[Rows][Columns] = {};
    each_round([&](int first) {
#pragma unroll
      for (int u = 0; u < Unroll; ++u) {
        Pack<T, V> packs[kPacks];
        memcpy(packs, words[u], sizeof(packs));
#pragma unroll
        for (int r = 0; r < Rows; ++r) {
          const T* row = x + min(r, n.rows - 1) * x_row;
          auto xs = load_pack_if<kTerms>(u * kStep < left, row + first + u * kStep, T()).widened();
#pragma unroll
          for (int i = 0; i < kTerms * Columns; ++i) {
            int t = i / Columns, c = i % Columns;
            sums[r][c] = fma(xs[t], widen(packs[kAcross ? 0 : c].at[kAcross ? c : t]), sums[r][c]);
          }
        }
      }
    });
#pragma unroll
    for (int i = 0; i < Rows * Columns; ++i) {
      int r = i / Columns, c = i % Columns;
      A sum = sums[r][c];
#pragma unroll
      for (int gap = 1; gap < kNear; gap *= 2)
        sum += shuffle_xor(sum, kAcross ? gap * kTeams : gap);
      if (lane % kNear == 0) part[r * kWidth + (kAcross ? team * V + c : c * kTeams + team)] = sum;
    }
  }

  // A sum may take its terms in any order, so a pack of w is the first factor as it lies. Its even
  // words then fall in the upper rows of the tile, and its odd ones in the lower. Each half gets a
  // product with its own words of x, of which the other half of the result is not used.
  __forceinline__ void sum_tiles(const T* row, A* part) {
    float even[Columns][4] = {}, odd[Columns][4] = {};
    each_round([&](int first) {
      uint4 xs[Unroll] = {};
#pragma unroll
      for (int u = 0; u < Unroll; ++u) {
        if (u * kStep < left) xs[u] = *reinterpret_cast<const uint4*>(row + first + u * kStep);
      }
      __syncwarp();  // no load may wait for a product
#pragma unroll
      for (int i = 0; i < Unroll * Columns; ++i) {
        int u = i / Columns, c = i % Columns;
        unsigned weights[4];
        memcpy(weights, &words[u][c], sizeof(weights));
        multiply_add<T>(even[c], weights, xs[u].x, xs[u].z);
        multiply_add<T>(odd[c], weights, xs[u].y, xs[u].w);
      }
    });
#pragma unroll
    for (int i = 0; i < 2 * Columns; ++i) {
      int r = lane % 4 * 2 + i % 2, c = i / 2;
      if (r < Rows) part[r * kWidth + c * kTeams + team] = even[c][i % 2] + odd[c][2 + i % 2];
    }
  }

  const ProductSizes& n;
  unsigned lane;
  int team, left;  // the terms from this lane's next one on
  const T* w[kPacks];
  Packed words[Unroll][kPacks];
  struct {
    const T *bias, *residual;
    Y* y;            // null where the thread has no result
    unsigned place;  // in the block's part of y, row by row
    T addends[2];
  } results[kResults];
};
