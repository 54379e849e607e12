// y = activation(x * w + bias + residual) in 16 bits, as a matrix product on sm_90.
//
// A tile of y is a box of up to `Rows` cells by `Columns` channels. It is summed in steps, each
// over 64 input channels of one tap. TMA fetches a step's box of x, shifted by the tap,
// and the zeros that it reads outside the tensor are the padding.
//
// Block (part, i) takes tiles i, i + gridDim.y and so on. Its last two warps fetch x and w into a
// ring of stages. The one or two warpgroups before them take whole tiles in turn, so that one
// multiplies while the other applies its epilogue. Where tiles are few, the gridDim.x blocks of a
// cluster share the steps of a single tile, and the first adds up their parts in a fixed order.
//
// For a batch norm that follows, a warpgroup may also keep the moments of the channels of its
// tiles.
#include "activations.cuh"
#include "indexing.cuh"
#include "moments.cuh"
#include "ptx_exp.cuh"
#include "ptx_hopper.cuh"

constexpr int kDepth = 64, kRowBytes = 2 * kDepth, kMostStages = 16, kHeaderBytes = 2048;

using Corner = TensorMap::Corner;

// Axes are the innermost first: three spatial ones, then the batch.
struct Work {
  Divisor band, boxes[4];
  int box[4], shape[4], stride[3], dilation[3], origin[3], taps[3];
  int chunks, steps, tiles, stages, cells, channels;

  // In y. Tiles go across a band of channels first, whose filters stay in the L2 cache.
  template <int Columns>
  Corner corner(int tile) const {
    Corner at;
    int column = band.peel(tile);
    for (int a = 0; a < 4; ++a) at[a + 1] = boxes[a].peel(tile) * box[a];
    at[0] = (tile * int(band.value) + column) * Columns;
    return at;
  }

  // A step's first input channel, then its tap.
  Corner tap(int step) const {
    int rest = step / chunks;
    return {step % chunks * kDepth, rest % taps[0], rest / taps[0] % taps[1],
            rest / taps[0] / taps[1]};
  }

  void advance(Corner& tap) const {
    if ((tap[0] += kDepth) == chunks * kDepth) tap[0] = 0, ++tap[1];
    if (tap[1] == taps[0]) tap[1] = 0, ++tap[2];
    if (tap[2] == taps[1]) tap[2] = 0, ++tap[3];
  }

  // In x.
  Corner source(Corner corner, Corner tap) const {
    corner[0] = tap[0];
    for (int a = 0; a < 3; ++a) {
      corner[a + 1] = corner[a + 1] * stride[a] + origin[a] + tap[a + 1] * dilation[a];
    }
    return corner;
  }
};

// The start of shared memory. The stages follow, then each warpgroup's tile of y, then the parts.
struct Header {
  float bias[2][128];
  Barrier filled[kMostStages], emptied[kMostStages], turn[2], residual[2];
  ClusterBarrier parts;
};
static_assert(sizeof(Header) <= kHeaderBytes);

// A place in the ring of stages.
struct Cursor {
  int stage, lap;

  void advance(int stages) {
    if (++stage == stages) stage = 0, lap ^= 1;
  }
};

// With erfc, gelu would take longer than the products that hide it. This is a minimax fit to the
// logarithm of the normal tail. The tail is off by 1e-5 of itself up to 4, and 2e-4 beyond.
inline float quick_gelu(float x) {
  constexpr float kFit[] = {-1.37760354e-09, 1.0140106e-07, -3.25987834e-06, 6.06209665e-05,
                            -0.000731308163, 0.00612773505, -0.037733552,    -0.317553188,
                            -0.798045905,    -0.693141483};
  float exponent = kFit[0];
  for (int i = 1; i < sizeof(kFit) / sizeof(float); ++i) exponent = exponent * fabsf(x) + kFit[i];
  float tail = quick_exp(exponent);
  return fmaxf(x, -1000) * (x < 0 ? tail : 1 - tail);  // so that -inf gives 0
}

template <class T, int Rows, int Columns, bool kTransposed>
struct Tile {
  static constexpr int kSlabs = Rows / 64, kSums = Columns / 2;
  static constexpr int kInputBytes = Rows * kRowBytes, kFilterBytes = Columns * kRowBytes;
  static constexpr int kStageBytes = kInputBytes + kFilterBytes;
  static constexpr int kBytes = Rows * Columns * 2;
  // A swizzled box is at most 64 channels wide, so wider tiles lie in panels.
  static constexpr int kWidth = Columns < 64 ? Columns : 64, kPanelBytes = Rows * kWidth * 2;

  float sums[kSlabs][kSums] = {};

  // Calls `copy(corner, offset)` for each box of a step's filters.
  template <class Copy>
  static void filter_boxes(Corner corner, Corner tap, Copy copy) {
    if constexpr (kTransposed) {
      for (int c = 0; c < Columns; c += 64) {
        copy(Corner{corner[0] + c, tap[1], tap[2], tap[3], tap[0]}, c * kRowBytes);
      }
    } else {
      copy(Corner{tap[0], tap[1], tap[2], tap[3], corner[0]}, 0);
    }
  }

  // Likewise for the tile of y at `corner`.
  template <class Copy>
  static void panels(Corner corner, Copy copy) {
    for (int p = 0; p < Columns / kWidth; ++p, corner[0] += kWidth) copy(corner, p * kPanelBytes);
  }

  void pin_sums() {
#pragma unroll
    for (int i = 0; i < kSlabs * kSums; ++i) pin(sums[i / kSums][i % kSums]);
  }

  void start_step(unsigned stage) {
    uint64 inputs = matrix_at(stage), filters = matrix_at(stage + kInputBytes);
    begin_products();
#pragma unroll
    for (int k = 0; k < kDepth; k += 16) {
#pragma unroll
      for (int s = 0; s < kSlabs; ++s) {
        multiply_add<T, Columns, kTransposed>(sums[s], inputs + (s * 64 * kRowBytes + 2 * k) / 16,
                                              filters + k * (kTransposed ? kRowBytes : 2) / 16);
      }
    }
    commit_products();
  }

  void send(float* part, ClusterBarrier& barrier) const {
#pragma unroll
    for (int i = 0; i < kSlabs * kSums; i += 4) {
      uint4 words;
      memcpy(&words, &sums[i / kSums][i % kSums], sizeof(words));
      barrier.send(0, reinterpret_cast<uint4*>(part + i * 128) + threadIdx.x, words);
    }
  }

  void add(const float* part) {
#pragma unroll
    for (int i = 0; i < kSlabs * kSums; i += 4) {
      auto values = load<4>(part + i * 128 + threadIdx.x * 4);
      for (int j = 0; j < 4; ++j) sums[i / kSums][i % kSums + j] += values[j];
    }
  }

  // Leaves the results at `staged`, in the place of the residual.
  template <bool kHasResidual, Kind kind>
  void finish(unsigned staged, const float* bias, Activation<kind> activation) const {
    int lane = threadIdx.x % 32, row = threadIdx.x % 128 / 32 * 16 + lane % 16;
#pragma unroll
    for (int c = 0; c < Columns; c += 16) {
      Values<float, 2> biases[] = {load<2>(bias + c + lane % 4 * 2),
                                   load<2>(bias + c + lane % 4 * 2 + 8)};
      unsigned offset = (row * kWidth + c % kWidth + lane / 16 * 8) * 2;
      offset ^= offset / 128 % (kWidth / 8) * 16;
#pragma unroll
      for (int s = 0; s < kSlabs; ++s) {
        unsigned address = staged + c / kWidth * kPanelBytes + s * 64 * kWidth * 2 + offset;
        Values<float, 8> z;
        if constexpr (kHasResidual) z = load_matrices<T>(address).widened();
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          float sum = sums[s][c / 2 + i] + biases[i / 4][i % 2];
          if constexpr (kHasResidual) sum += z[i];
          z[i] = kind == Kind::gelu ? quick_gelu(sum) : activation(sum);
        }
        store_matrices(address, Pack<T, 8>::of(z));
      }
    }
  }
};

// The moments of y as it is stored, over all the tiles of a warpgroup, which have the same
// channels. A warp takes `kShare` rows of one panel of each tile, and a lane two channels of those.
template <class T, int Rows, int Columns>
struct TileMoments {
  static constexpr int kPanels = Columns / 64, kParts = 4 / kPanels, kShare = Rows / kParts;

  const int lane = threadIdx.x % 32, warp = threadIdx.x % 128 / 32;
  const int panel = warp % kPanels, part = warp / kPanels;
  Moments<float> found[2] = {{0, 0, 0, 1}, {0, 0, 0, 1}};
  unsigned places[kShare / 32] = {};  // of rows lane and lane + 32 in the box, a byte for each axis

  TileMoments(const Work& work) {
    for (int i = 0; i < kShare / 32; ++i) {
      int row = part * kShare + 32 * i + lane;
      for (int a = 0; a < 3; ++a) places[i] |= row % work.box[a] << 8 * a, row /= work.box[a];
      places[i] |= row << 24;
    }
  }

  void add(const Work& work, Corner corner, const char* staged) {
    unsigned inside[kShare / 32];
    int rows = 0;
    for (int i = 0; i < kShare / 32; ++i) {
      bool is_inside = true;
      for (int a = 0; a < 4; ++a) {
        is_inside &=
            int(places[i] >> 8 * a & 255) < min(work.box[a], work.shape[a] - corner[a + 1]);
      }
      rows += __popc(inside[i] = __ballot_sync(~0u, is_inside));
    }
    if (!rows) return;
    auto read = [&](int first, int row) {
      int offset = (panel * Rows + first + row) * 128 + (lane * 4 ^ row % 8 * 16);
      return load<2>(reinterpret_cast<const T*>(staged + offset));
    };
    // Deviations are from the mean so far, and at first from a cell that every tile has.
    for (int c = 0; c < 2 && !found[c].count; ++c) found[c].mean = read(0, 0)[c];
    Moments<float> next[2];
#pragma unroll 1
    for (bool overflows = true; overflows;) {
      Values<float, 2> sums = {}, squares = {};
#pragma unroll
      for (int row = 0; row < kShare; ++row) {
        auto values = read(part * kShare, row);
        for (int c = 0; c < 2; ++c) {
          float deviation = fma(values[c], found[c].gain, -found[c].mean);
          bool is_inside = inside[row / 32] >> row % 32 & 1;
          sums[c] = is_inside ? sums[c] + deviation : sums[c];
          squares[c] = is_inside ? fma(deviation, deviation, squares[c]) : squares[c];
        }
      }
      overflows = false;
      for (int c = 0; c < 2; ++c) {
        auto [count, mean, before, gain] = found[c];
        float move = sums[c] * inverse_count(count += rows);
        next[c] = {count, mean + move, before + (squares[c] - sums[c] * move), gain};
        if (same<T, bfloat16> && gain == 1 && !isfinite(before + squares[c])) {
          found[c] = found[c].with_gain(Range<float>::down), overflows = true;
        }
      }
    }
    found[0] = next[0], found[1] = next[1];
    __syncwarp();
  }

  // `partials` has a row for each channel, and this warpgroup is number `turn` of `turns`.
  void write(const Work& work, Moments<float>* partials, int turn, int turns) const {
    int channel = work.band.peel(turn) * Columns + panel * 64 + 2 * lane;
    int length = work.band.quotient(turns) * kParts;
    for (int c = 0; c < 2 && channel < work.channels; ++c) {
      partials[(channel + c) * length + turn * kParts + part] = found[c];
    }
  }
};

struct NoMoments {
  NoMoments(const Work&) {}
  void add(const Work&, Corner, const char*) {}
  void write(const Work&, Moments<float>*, int, int) const {}
};

template <class T, int Rows, int Columns, bool kTransposed, bool kHasResidual, Kind kind,
          class MomentsOfY>
__global__ void __launch_bounds__(320, 1)
    implicit_gemm(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w,
                  const __grid_constant__ TensorMap residual, const __grid_constant__ TensorMap y,
                  const T* bias, Moments<float>* partials, Scale, Activation<kind> activation,
                  Work work) {
  using Mine = Tile<T, Rows, Columns, kTransposed>;
  extern __shared__ __align__(1024) char memory[];
  Header& header = *reinterpret_cast<Header*>(memory);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), group = warp / 4;
  const int groups = blockDim.x / 128, part = blockIdx.x, parts = gridDim.x;
  const int first = work.steps * part / parts, last = work.steps * (part + 1) / parts;
  const unsigned ring = shared_address(memory) + kHeaderBytes;
  const int staged_at = kHeaderBytes + work.stages * Mine::kStageBytes;
  float* const gathered = reinterpret_cast<float*>(memory + staged_at + groups * Mine::kBytes);

  if (threadIdx.x == 0) {
    x.prefetch(), w.prefetch(), y.prefetch();
    if constexpr (kHasResidual) residual.prefetch();
#pragma unroll 1
    for (int s = 0; s < work.stages; ++s) header.filled[s].set_up(2), header.emptied[s].set_up(4);
    for (int g = 0; g < 2; ++g) header.turn[g].set_up(4), header.residual[g].set_up(1);
    header.parts.open();
    show_to_copies();
  }
  __syncthreads();
  if (parts > 1) sync_cluster();

  if (group == groups) {
    if (!is_elected()) return;
    const Corner first_tap = work.tap(first);
    Corner corner = work.corner<Columns>(blockIdx.y);
    auto fetch = [&](int bytes, auto load) {
      wait_for_earlier_kernels();
      Cursor cursor = {0, 1};
      for (int tile = blockIdx.y; tile < work.tiles;) {
        Corner tap = first_tap;
#pragma unroll 1
        for (int step = first; step < last; ++step) {
          header.emptied[cursor.stage].wait(cursor.lap);
          header.filled[cursor.stage].arrive_expecting(bytes);
          load(tap, ring + cursor.stage * Mine::kStageBytes, header.filled[cursor.stage]);
          work.advance(tap), cursor.advance(work.stages);
        }
        corner = work.corner<Columns>(tile += gridDim.y);
      }
    };
    if (warp % 2) {
      fetch(work.cells * kRowBytes, [&](Corner tap, unsigned stage, Barrier& filled) {
        x.load(work.source(corner, tap), stage, filled);
      });
      return;
    }
    // A short launch would otherwise spend much of its time waiting for cold filters.
    Corner tap = first_tap;
#pragma unroll 1
    for (int step = first; groups == 1 && step < min(last, first + 32); ++step, work.advance(tap)) {
      Mine::filter_boxes(corner, tap, [&](Corner at, int) { w.prefetch(at); });
    }
    fetch(Mine::kFilterBytes, [&](Corner tap, unsigned stage, Barrier& filled) {
      Mine::filter_boxes(corner, tap, [&](Corner at, int offset) {
        w.load(at, stage + Mine::kInputBytes + offset, filled);
      });
    });
    return;
  }

  const int thread = threadIdx.x % 128;
  const bool leads_warp = thread % 32 == 0;
  const unsigned staged = shared_address(memory) + staged_at + group * Mine::kBytes;
  MomentsOfY moments(work);
  wait_for_turn();
  Cursor cursor = {0, 0};
  for (int count = 0, tile = blockIdx.y + group * gridDim.y; tile < work.tiles;
       ++count, tile += groups * gridDim.y) {
    Corner corner = work.corner<Columns>(tile);
    T own_bias = {};
    if (bias && thread < min(Columns, work.channels - corner[0])) {
      own_bias = bias[corner[0] + thread];
    }
    if (kHasResidual && thread == 0 && part == 0) {
      wait_for_stores();
      header.residual[group].arrive_expecting(work.cells * Columns * 2);
      Mine::panels(corner, [&](Corner at, int offset) {
        residual.load(at, staged + offset, header.residual[group]);
      });
    }
    Mine mine;
    mine.pin_sums();

    // A barrier tells only two laps apart, so the other warpgroup must be through its steps.
    if (groups == 2 && (count || group)) {
      int ahead = cursor.stage + last - first;
      cursor = {ahead % work.stages, cursor.lap ^ ahead / work.stages % 2};
      header.turn[group].wait((count + group + 1) % 2);
    }
    int previous;
    for (int step = first; step < last; ++step, cursor.advance(work.stages)) {
      header.filled[cursor.stage].wait(cursor.lap);
      mine.start_step(ring + cursor.stage * Mine::kStageBytes);
      if (step == last - 1 && groups == 2 && leads_warp) header.turn[1 - group].arrive();
      wait_for_products<1>();
      if (step > first && leads_warp) header.emptied[previous].arrive();
      previous = cursor.stage;
    }
    wait_for_products<0>();
    mine.pin_sums();
    if (leads_warp) header.emptied[previous].arrive();

    if (part) {
      mine.send(gathered + (part - 1) * Rows * Columns, header.parts);
      return;
    }
    header.bias[group][thread] = widen(own_bias);
    if (thread == 0) wait_for_stores();
    sync_warpgroup(group);
    if (parts > 1) header.parts.receive(0, (parts - 1) * Rows * Columns * sizeof(float));
#pragma unroll 1
    for (int p = 0; p < parts - 1; ++p) mine.add(gathered + p * Rows * Columns);
    if constexpr (kHasResidual) header.residual[group].wait(count % 2);
    mine.template finish<kHasResidual>(staged, header.bias[group], activation);
    show_to_copies();
    sync_warpgroup(group);
    if (thread == 0) {
      Mine::panels(corner, [&](Corner at, int offset) { y.store(at, staged + offset); });
    }
    moments.add(work, corner, memory + staged_at + group * Mine::kBytes);
  }
  moments.write(work, partials, blockIdx.y + group * gridDim.y, groups * gridDim.y);
  if (thread == 0) wait_for_stores();
}
