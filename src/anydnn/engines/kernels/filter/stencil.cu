// A filter on tiles that lie in shared memory with their halos. Only loading meets the boundaries.
//
// A tile has the axes z, y and x, and x is the nearest in global memory. A block makes one pass
// over it, or both in turn:
// - `down` has a window of any shape. A thread makes kDown outputs along y, and lanes follow x.
// - `across` has a window along x. A thread makes kAcross outputs along x, and lanes follow y.
// For either, shared memory has the thread's own axis innermost and an odd pitch, so no banks
// conflict. The block first lists the runs of taps along that axis whose weights are not 0. A
// thread slides over each run with its inputs in registers. So no size or weight is compiled in.
#include "ptx_pointers.cuh"
#include "ptx_warp.cuh"
#include "windows.cuh"

constexpr int kDown = 16, kWarp = 32;

// A pass's window. Its taps are numbered with the sliding axis innermost, and z outermost.
struct Pass {
  int64 count;
  Divisor length, width;
  Taps taps;
  int64 skips_zeros;
  int64 steps[2];                // in shared memory, to the next tap along z and along x
  int64 weights, runs, numbers;  // where these lie in shared memory, in bytes
  Finish finish;

  // Each warp takes 32 taps at a time, and packs the runs among them to the front of their slots.
  template <Reduction kind, class A, class Weights>
  void list_runs(char* shared, const Weights& w, int64 origin) const {
    if constexpr (!same<Weights, Uniform> && !same<Weights, Absent>) {
      int lane = threadIdx.x % kWarp;
      for (int tap = threadIdx.x; tap - lane < int(count); tap += blockDim.x) {
        int z = tap, along = length.peel(z), x = width.peel(z);
        using W = decltype(weight_at<A>(w, 0));
        W weight = tap < int(count) ? weight_at<A>(w, origin + taps.offset(z, along, x)) : W(0);
        if constexpr (kind == Reduction::sum) reinterpret_cast<W*>(shared + weights)[tap] = weight;
        bool is_used = skips_zeros ? weight != 0 : tap < int(count);
        unsigned used = __ballot_sync(~0u, is_used);
        bool is_first = is_used && (along == 0 || !(used << 1 >> lane & 1));
        unsigned firsts = __ballot_sync(~0u, is_first);
        if (is_first) {
          int size = min(__clz(__brev(~(used >> lane))), int(length.value) - along);
          int slot = tap - lane + __popc(firsts & ((1u << lane) - 1));
          int start = z * int(steps[0]) + x * int(steps[1]) + along;
          reinterpret_cast<unsigned*>(shared + runs)[slot] = start << 11 | size << 5 | lane;
        }
        if (lane == 0) reinterpret_cast<int*>(shared + numbers)[tap / kWarp] = __popc(firsts);
      }
    }
  }

  // The windows that start at R neighbouring cells.
  template <Reduction kind, int R, class Weights, class A>
  Values<A, R> reduce(const char* shared, const A* cells) const {
    auto results = Values<A, R>::all(neutral<kind, A>());
    auto all_weights =
        reinterpret_cast<const decltype(weight_at<A>(Weights(), 0))*>(shared + weights);
    if constexpr (same<Weights, Uniform>) {
      add_run<kind>(results, cells, all_weights, int(count));
    } else {
#pragma unroll 1
      for (int first = 0; first < int(count); first += kWarp) {
        int number = reinterpret_cast<const int*>(shared + numbers)[first / kWarp];
#pragma unroll 1
        for (int i = 0; i < number; ++i) {
          unsigned run = reinterpret_cast<const unsigned*>(shared + runs)[first + i];
          add_run<kind>(results, cells + (run >> 11), all_weights + first + run % 32,
                        run / 32 % 64);
        }
      }
    }
    return results;
  }

 private:
  template <Reduction kind, int R, class A, class W>
  static void add_run(Values<A, R>& results, const A* cells, const W* weights, int size) {
    if (kind != Reduction::sum && size >= R) {
      A core = cells[R - 1];
#pragma unroll 4
      for (int k = R; k < size; ++k) core = combine<kind>(core, cells[k]);
      return add_windows<kind>(results, core, size, [&](int k) { return cells[k]; });
    }
    A seen[R];
#pragma unroll
    for (int i = 0; i < R - 1; ++i) seen[i] = cells[i];
#pragma unroll 1
    do {
#pragma unroll
      for (int k = 0; k < R; ++k) {
        W weight = kind == Reduction::sum ? weights[k] : W(0);
        seen[(k + R - 1) % R] = cells[k + R - 1];
#pragma unroll
        for (int i = 0; i < R; ++i) {
          results[i] = add_tap<kind>(results[i], weight, seen[(i + k) % R]);
        }
        if (size == k + 1) return;
      }
      cells += R, weights += R, size -= R;
    } while (kind == Reduction::sum);
  }
};

template <int Rank>
struct Tiling {
  Axis axis[3];
  Divisor counts[3];      // of tiles
  Walk<Rank, 3> rest;     // the other axes: in x, y and the weights
  Divisor size[3];        // of a tile
  Divisor height, width;  // with the halo
  Divisor rows;           // of all planes, without the halo
  Divisor slides;         // of `down`, along y
  int64 loaded_rows;
  int64 pitch, across_pitch, out_pitch;
  int64 cells, across_cells, out_cells;  // where these lie in shared memory, in bytes
};

// Shared memory starts with the offset of each row in x, and then of each in y.
template <class X, class Y, class A, Reduction kind, class Down, class Across, int kAcross,
          bool IsAsync, int Rank, class Index>
__global__ void __launch_bounds__(sizeof(A) > 8 ? 256 : 512, sizeof(A) > 4 ? 1 : 2)
    stencil(const X* __restrict__ x, const __grid_constant__ Down down_weights,
            const __grid_constant__ Across across_weights, Y* __restrict__ y, Scale, A cval,
            Tiling<Rank> t, Pass down, Pass across) {
  constexpr bool has_down = !same<Down, Absent>, has_across = !same<Across, Absent>;
  constexpr Index kNone = Index(uint64(1) << (8 * sizeof(Index) - 1));
  extern __shared__ __align__(16) char shared[];
  const Axis &az = t.axis[0], &ay = t.axis[1], &ax = t.axis[2];
  int thread = threadIdx.x, threads = blockDim.x, block = blockIdx.x;
  int pitch = t.pitch, loaded_rows = t.loaded_rows, rows = t.rows.value;
  Index corner[3];
  for (int a = 2; a >= 0; --a) corner[a] = Index(t.counts[a].peel(block)) * Index(t.size[a].value);
  auto offsets = t.rest.offsets(Index(block));
  x = settled(x + offsets[0]), y = settled(y + (offsets[1] + corner[2] * Index(ax.y_stride)));
  Index first_column = corner[2] - Index(ax.before);
  int columns = min(Index(t.size[2].value), Index(ax.outputs) - corner[2]);

  Index *sources = reinterpret_cast<Index*>(shared), *targets = sources + loaded_rows;
  for (int row = thread; row < loaded_rows; row += threads) {
    int plane = row, line = t.height.peel(plane);
    Index i = az.source(corner[0] + plane - Index(az.before));
    Index j = ay.source(corner[1] + line - Index(ay.before));
    sources[row] = i < 0 || j < 0 ? kNone : i * Index(az.x_stride) + j * Index(ay.x_stride);
    if (has_across && row < rows) {
      plane = row, line = t.size[1].peel(plane);
      i = corner[0] + plane, j = corner[1] + line;
      bool exists = i < Index(az.outputs) && j < Index(ay.outputs);
      targets[row] = exists ? i * Index(az.y_stride) + j * Index(ay.y_stride) : kNone;
    }
  }
  __syncthreads();

  // A thread loads `kRows` cells of a column at a time, and has `kBatch` such groups in flight.
  constexpr int kRows = has_down ? 8 : 1, kBatch = IsAsync ? 1 : has_down ? 2 : 8;
  A* cells = reinterpret_cast<A*>(shared + t.cells);
  int groups = loaded_rows / kRows * int(t.width.value);
#pragma unroll 1
  for (int first = thread; first < groups; first += kBatch * threads) {
    A values[kBatch][kRows];
    A* places[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      int group = min(first + b * threads, groups - 1), column = t.width.peel(group);
      Index i = ax.source(first_column + column);
      const X* line = settled(x + i * Index(ax.x_stride));
      auto starts = load_pack<kRows>(sources + group * kRows);
      places[b] = cells + (has_down ? column * pitch + group * kRows : group * pitch + column);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        bool exists = i >= 0 && starts.at[r] != kNone;
        if constexpr (IsAsync) {
          start_word_copy<sizeof(A)>(places[b] + r, line + starts.at[r], exists);
        } else {
          X value = exists ? line[starts.at[r]] : X();
          values[b][r] = exists ? A(widen(value)) : cval;
        }
      }
    }
    if constexpr (!IsAsync) {
#pragma unroll
      for (int i = 0; i < kBatch * kRows; ++i) {
        if (first + i / kRows * threads < groups) {
          places[i / kRows][i % kRows] = values[i / kRows][i % kRows];
        }
      }
    }
  }
  down.list_runs<kind, A>(shared, down_weights, offsets[2]);
  across.list_runs<kind, A>(shared, across_weights, offsets[2]);
  if constexpr (IsAsync) finish_copies();
  __syncthreads();

  A* across_cells = reinterpret_cast<A*>(shared + t.across_cells);
  int across_pitch = t.across_pitch;
  if constexpr (has_down) {
    const Divisor& width = has_across ? t.width : t.size[2];
    int count = int(width.value) * int(t.slides.value) * int(t.size[0].value);
#pragma unroll 1
    for (int number = thread; number < count; number += threads) {
      int plane = number, column = width.peel(plane), line = t.slides.peel(plane) * kDown;
      Index i = corner[0] + plane, j = corner[1] + line;
      if (i >= Index(az.outputs) || j >= Index(ay.outputs)) continue;
      if (!has_across && column >= columns) continue;
      const A* start = cells + column * pitch + plane * int(t.height.value) + line;
      auto results = down.reduce<kind, kDown, Down>(shared, start);
      if constexpr (has_across) {
        // The second pass meets the constant itself, and not what the first made of it.
        bool exists = ax.source(first_column + column) >= 0;
        A* target = across_cells + (plane * int(t.size[1].value) + line) * across_pitch + column;
#pragma unroll
        for (int r = 0; r < kDown; ++r) {
          A value = down.finish.element<A, kind>(results[r]);
          if constexpr (is_integer<Y>) value = down.finish.element<Y, kind>(results[r]);
          target[r * across_pitch] = exists ? value : cval;
        }
      } else {
        Y* target =
            y + (i * Index(az.y_stride) + j * Index(ay.y_stride) + column * Index(ax.y_stride));
        int left = min(Index(ay.outputs) - j, Index(kDown));
#pragma unroll
        for (int r = 0; r < kDown; ++r) {
          if (r < left) *target = down.finish.element<Y, kind>(results[r]);
          target = settled(target + Index(ay.y_stride));
        }
      }
    }
  }

  if constexpr (has_across) {
    if constexpr (has_down) __syncthreads();
    A* out_cells = reinterpret_cast<A*>(shared + t.out_cells);
    int out_pitch = t.out_pitch, count = (columns + kAcross - 1) / kAcross * rows;
#pragma unroll 1
    for (int number = thread; number < count; number += threads) {
      int slide = number, row = t.rows.peel(slide);
      const A* start = across_cells + row * across_pitch + slide * kAcross;
      auto results = across.reduce<kind, kAcross, Across>(shared, start);
#pragma unroll
      for (int r = 0; r < kAcross; ++r)
        out_cells[row * out_pitch + slide * kAcross + r] = results[r];
    }
    __syncthreads();
#pragma unroll 4
    for (int number = thread; number < rows * int(t.size[2].value); number += threads) {
      int row = number, column = t.size[2].peel(row);
      Index target = targets[row];
      if (column < columns && target != kNone) {
        A value = out_cells[row * out_pitch + column];
        y[target + column * Index(ax.y_stride)] = across.finish.element<Y, kind>(value);
      }
    }
  }
}
