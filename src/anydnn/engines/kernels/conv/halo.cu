// 16-bit convolutions with a stride of 1 between a few dozen channels, on sm_90. An implicit matrix
// product would fetch each cell again for every tap, and be bound by that. Here a tile's patch is
// fetched once, with its halo, and each tap reads it at a shift.
//
// `halo`: y = activation(x * w + bias + residual). A block keeps the filters of `Columns` channels
// in shared memory. Each of its warpgroups takes tiles on its own, so that some multiply while the
// others wait for memory. A tile is slabs of 8 x 8 cells, stacked along y or z.
//
// `halo_backward_filter`, for 3 x 3 taps in a plane: a block sums over some tiles of 8 columns, for
// one tap along z and a panel of inputs and of outputs. Each of its warpgroups has one tap along x.
// The taps along y are rows of the patch, and so columns of one product.
#include "activations.cuh"
#include "halo.cuh"

// Strides. Either the inputs or the outputs are neighbours.
struct Filters {
  int input, tap[3], output, unused;
};

template <int Depth, int Columns, int TapsX, int TapsY, int TapsZ, int SlabsY, int SlabsZ>
struct Shape {
  using Input = Patch<Depth, 7 + TapsX, 8 * SlabsY + TapsY - 1, SlabsZ + TapsZ - 1>;
  static constexpr int kDepth = Depth, kColumns = Columns, kSlabs = SlabsY * SlabsZ;
  static constexpr int kTaps = TapsX * TapsY * TapsZ, kPacks = Depth / 8;
  static constexpr int kTapsY = TapsY, kTapsZ = TapsZ, kSteps = TapsX * kPacks;  // in a row of taps
  // The filters of `Depth` inputs, in the order (tap, input, column).
  static constexpr int kChunk = kTaps * kPacks * Columns;

  static Cell corner(const Tiles& tiles, int tile) {
    return tiles.corner<8, 8 * SlabsY, SlabsZ>(tile);
  }
  static constexpr Cell slab(int s) { return {0, s % SlabsY * 8, s / SlabsY}; }
  static constexpr Cell tap(int t) { return {t % TapsX, t / TapsX % TapsY, t / TapsX / TapsY}; }
  static constexpr int shift(Cell by) {
    return by.at[0] + by.at[1] * Input::kRow + by.at[2] * Input::kPlane;
  }

  // A thread takes 8 inputs of one output at a time, or 8 outputs of one input.
  template <class T>
  static void store_filters(uint4* room, const T* w, Filters filters, int inputs, int outputs,
                            int chunks) {
    const bool is_transposed = filters.input != 1;
#pragma unroll 4
    for (int i = threadIdx.x; i < chunks * kChunk; i += blockDim.x) {
      const int chunk = i / kChunk, t = i % kChunk / (kPacks * Columns), j = i % (kPacks * Columns);
      const int input = is_transposed ? j / 8 / (Columns / 8) * 8 + j % 8 : j / 8 % kPacks * 8;
      const int output = is_transposed ? j / 8 % (Columns / 8) * 8 : j / 8 / kPacks * 8 + j % 8;
      int offset = (chunk * Depth + input) * filters.input + output * filters.output;
      for (int a = 0; a < 3; ++a) offset += tap(t)[a] * filters.tap[a];
      auto pack =
          load_pack_if<8>(chunk * Depth + input < inputs && output < outputs, w + offset, T());
      T* target =
          reinterpret_cast<T*>(room + (i - j) + input / 8 * Columns + permuted_column(output));
      if (is_transposed) {
        for (int v = 0; v < 8; ++v) target[permuted_column(v) * 8 + input % 8] = pack.at[v];
      } else {
        store_pack(target, pack);
      }
    }
  }
};

template <class T, class S, int Groups, bool kHasResidual, Kind kind>
__global__ void __launch_bounds__(128 * Groups, 1)
    halo(const T* x, const T* w, const T* bias, const T* residual, T* y, Scale,
         Activation<kind> activation, Tiles tiles, Image in, Image added, Image out,
         Filters filters) {
  using Input = typename S::Input;
  constexpr int N = S::kColumns;
  extern __shared__ uint4 memory[];
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), group = warp / 4, lane = threadIdx.x % 32;
  const int chunks = (in.channels + S::kDepth - 1) / S::kDepth, first_output = blockIdx.x * N;
  const int outputs = out.channels - first_output;
  uint4 *patch = memory + group * Input::kUnits, *weights = memory + Groups * Input::kUnits;
  float* biases = reinterpret_cast<float*>(weights + chunks * S::kChunk);
  auto fetch = [&](int tile, int chunk) {
    if (tile >= tiles.count) return;
    Input::template fetch<128>(patch, x, in, tiles.source(S::corner(tiles, tile)),
                               chunk * S::kDepth);
  };

  wait_for_turn();
  int tile = blockIdx.y + group * gridDim.y;
  fetch(tile, 0);
  S::store_filters(weights, w + first_output * filters.output, filters, in.channels, outputs,
                   chunks);
  if (threadIdx.x < N) {
    biases[threadIdx.x] =
        bias && threadIdx.x < outputs ? widen(bias[first_output + threadIdx.x]) : 0;
  }
  show_to_copies();
  __syncthreads();

  // Left to share the tensor cores, the warpgroups would end together, and all wait for memory.
  auto pass_turn = [&] { arrive_at<256>(1 + Groups + (group + 1) % Groups); };
  if (group == Groups - 1) pass_turn();
  for (; tile - group * gridDim.y < tiles.count; tile += Groups * gridDim.y) {
    if (tile >= tiles.count) {
#pragma unroll 1
      for (int chunk = 0; chunk < chunks; ++chunk) wait_at<256>(1 + Groups + group), pass_turn();
      break;
    }
    float sums[S::kSlabs][N / 2] = {};
    auto pin_sums = [&] {
#pragma unroll
      for (int i = 0; i < S::kSlabs * N / 2; ++i) pin(sums[i / (N / 2)][i % (N / 2)]);
    };
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      finish_copies();
      show_to_copies();
      wait_at<256>(1 + Groups + group);
      pin_sums();
      begin_products();
      // Unrolled, these loops would have the compiler keep every descriptor in registers.
#pragma unroll 1
      for (int z = 0; z < S::kTapsZ; ++z) {
#pragma unroll 1
        for (int y = 0; y < S::kTapsY; ++y) {
          const uint64 a = blocks_at(patch + S::shift({0, y, z}), Input::kRow, Input::kLine);
          const uint64 b =
              blocks_at(weights + chunk * S::kChunk + (z * S::kTapsY + y) * S::kSteps * N, 8, N);
#pragma unroll
          for (int step = 0; step < S::kSteps; step += 2) {
            const int shift = step / S::kPacks + step % S::kPacks * Input::kLine;
#pragma unroll
            for (int s = 0; s < S::kSlabs; ++s) {
              multiply_add<T, N, false>(sums[s], a + (shift + S::shift(S::slab(s))), b + step * N);
            }
          }
        }
      }
      commit_products();
      pass_turn();
      wait_for_products<0>();
      pin_sums();
      sync_warpgroup(group);
      const bool is_last = chunk == chunks - 1;
      fetch(tile + is_last * Groups * gridDim.y, is_last ? 0 : chunk + 1);
    }

    const Cell corner = S::corner(tiles, tile);
#pragma unroll
    for (int i = 0; i < 2 * S::kSlabs; ++i) {
      const Cell slab = S::slab(i / 2);
      const Cell at = {corner[0] + lane / 4, corner[1] + slab[1] + warp % 4 * 2 + i % 2,
                       corner[2] + slab[2], corner[3]};
      const bool is_inside = out.has(0, at[0]) & out.has(1, at[1]) & out.has(2, at[2]);
#pragma unroll
      for (int band = 0; band < N; band += 32) {
        const int channel = band + lane % 4 * 8;
        const bool is_wanted = is_inside && channel < outputs;
        auto z = load<8>(biases + channel);
        for (int v = 0; v < 8; ++v) z[v] += sums[i / 2][band / 2 + v / 2 * 4 + i % 2 * 2 + v % 2];
        if constexpr (kHasResidual) {
          auto own =
              load_pack_if<8>(is_wanted, residual + added.offset(at) + first_output + channel, T());
          for (int v = 0; v < 8; ++v) z[v] += widen(own.at[v]);
        }
        for (int v = 0; v < 8; ++v) z[v] = activation(z[v]);
        if (is_wanted) store(y + out.offset(at) + first_output + channel, z);
      }
    }
  }
  if (group == 0) wait_at<256>(1 + Groups);
}

constexpr int kStages = 5;

// With 32 `Outputs`, the 64 rows of a product are two rows of dy, each with a partial sum of its
// own. `parts` has the axes (part, output, z, y, x, input). No tile has a step that is partly
// outside.
template <class T, int Inputs, int Outputs, int Height>
__global__ void __launch_bounds__(384, 1)
    halo_backward_filter(const T* dy, const T* x, float* parts, Scale, Tiles tiles, Image in,
                         Image out, Divisor input_panels, Divisor depth) {
  using Input = Patch<Inputs, 10, Height + 2, 1>;
  using Slope = Patch<Outputs, 8, Height, 1>;
  constexpr int kRows = 64 / Outputs, N = (kRows + 2) * Inputs;
  constexpr int kStage = Input::kUnits + Slope::kUnits;
  extern __shared__ uint4 memory[];
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), group = warp / 4, lane = threadIdx.x % 32;
  int panel = blockIdx.x;
  const int first_input = input_panels.peel(panel) * Inputs, tap_z = depth.peel(panel);
  const int first_output = panel * Outputs;
  const int count = (tiles.count - blockIdx.y + gridDim.y - 1) / gridDim.y;
  auto corner = [&](int i) { return tiles.corner<8, Height, 1>(blockIdx.y + i * gridDim.y); };
  auto fetch = [&](int i) {
    if (i < count) {
      Cell at = corner(i), source = tiles.source(at);
      source[2] += tap_z;
      uint4* stage = memory + i % kStages * kStage;
      Input::template fetch<384>(stage, x, in, source, first_input);
      Slope::template fetch<384>(stage + Input::kUnits, dy, out, at, first_output);
    }
    close_copies();
  };
  wait_for_turn();
#pragma unroll 1
  for (int i = 0; i < kStages - 2; ++i) fetch(i);

  float sums[N / 2] = {};
  for (float& sum : sums) pin(sum);
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const int rows = out.size[1] - corner(i)[1];
    const uint4* stage = memory + i % kStages * kStage;
    const uint64 a = blocks_at(stage + Input::kUnits, Slope::kLine, kRows * Slope::kRow);
    const uint64 b = blocks_at(stage + group, Input::kLine, kRows * Input::kRow);
    auto add = [&](int row) {
      add_outer_products<T, N>(sums, a + row * Slope::kRow, b + row * Input::kRow);
    };
    // After this, tile i has come, and the products of tile i - 2 have ended.
    finish_older_copies<kStages - 3>();
    __syncthreads();
    show_to_copies();
    if (rows >= Height) {
      begin_products();
#pragma unroll
      for (int row = 0; row < Height; row += 2 * kRows) {
        add(row);
        if (row == 2 * kRows) fetch(i + kStages - 2);
      }
      commit_products();
    } else {
      fetch(i + kStages - 2);
#pragma unroll 1
      for (int row = 0; row < rows; row += 2 * kRows) begin_products(), add(row), commit_products();
    }
    wait_for_products<1>();
  }
  wait_for_products<0>();
  for (float& sum : sums) pin(sum);

#pragma unroll
  for (int i = 0; i < N / 2; i += 2) {
    const int m = warp % 4 * 16 + lane / 4 + i / 2 % 2 * 8, n = i / 4 * 8 + lane % 4 * 2;
    const int output = first_output + m % Outputs, input = first_input + n % Inputs;
    const int part = blockIdx.y * kRows + m / Outputs, tap_y = n / Inputs - m / Outputs;
    if (output >= out.channels || input >= in.channels || tap_y < 0 || tap_y > 2) continue;
    const int tap =
        ((part * out.channels + output) * int(depth.value) + tap_z) * 9 + tap_y * 3 + group;
    store(parts + tap * in.channels + input, Values<float, 2>{sums[i], sums[i + 1]});
  }
}
