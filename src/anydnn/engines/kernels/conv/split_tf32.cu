// y = activation(a b' + bias + residual) in float32, on the TF32 tensor cores.
//
// Each operand is split into a high and a low TF32 term, which split_tf32_sums.cuh multiplies.
// split_tf32_prepare.cu has split b, and has listed where the rows and the columns of a and y lie.
// So these kernels know nothing of convolutions or of memory orders.
//
// Block (0, i) takes items i, i + gridDim.y and so on. An item is a tile of y, or a part of its
// steps. The last warpgroup gathers a and fetches b into a ring of stages. The two before it take
// 64 rows each, which they split in registers. `add_parts` adds up the parts in a fixed order.
//
// `kHopper` picks the instructions of compute capability 9.0 over those of 8.0.
#include "activations.cuh"
#include "split_tf32_sums.cuh"

constexpr int kMultipliers = 2 * kRows, kBand = 16;

// Walks a grid down a band of its rows, then across, and then takes the next band.
inline int2 row_and_column(int index, int rows, int columns, int band) {
  const int top = index / (band * columns) * band;
  const int height = min(band, rows - top), rest = index - top * columns;
  return {top + rest % height, rest / height};
}

struct Item {
  // In the tables, in tiles.
  int row_tile, column_tile;
  int section, first, last;
  // Of its sums among all parts.
  int slot;

  // In bands, so that the tiles in flight share much of a and b.
  Item(const Work& work, int section, int part, int tile) : section(section) {
    const auto [row, column] = row_and_column(tile, work.row_tiles, work.column_tiles, kBand);
    row_tile = section * work.row_tiles + row, column_tile = section * work.column_tiles + column;
    const int steps = work.steps[work.batch.quotient(section)];
    first = work.parts.quotient(steps * part), last = work.parts.quotient(steps * (part + 1));
    slot = (section * int(work.parts.value) + part) * int(work.tiles.value) + tile;
  }

  // Sections take turns, since phases write to the same cache lines.
  static Item at(const Work& work, int index) {
    const int count = int(work.tiles.value) * int(work.parts.value);
    auto [part, section] = row_and_column(index, count, work.sections, gridDim.y);
    const int tile = work.tiles.peel(part);
    return Item(work, section, part, tile);
  }
};

// Brings a step of a to shared memory, in packs of `V` along the depth or along the rows.
template <bool kAlongDepth, int V>
struct Gather {
  // The padding spreads a fragment over all banks.
  static constexpr int kRowStride = kAlongDepth ? kDepth + 4 : 1;
  static constexpr int kDepthStride = kAlongDepth ? 1 : kRows + 8;
  static constexpr int kLanes = V == 4 ? 8 : 16;
  static constexpr int kOwnRows = kAlongDepth ? kLanes : 4 / V, kOwnDepth = 32 / V / kOwnRows;

  Place rows[kOwnRows];

  static int row(int j) {
    const int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
    if constexpr (!kAlongDepth) return (lane + 32 * j) * V;
    return warp * 32 + lane / kLanes * 4 + j / 4 * (128 / kLanes) + j % 4;
  }

  static int depth(int i) {
    return kAlongDepth ? (threadIdx.x % kLanes + kLanes * i) * V : threadIdx.x / 32 % 4 * 8 + i;
  }

  explicit Gather(const Place* tile) {
#pragma unroll
    for (int j = 0; j < kOwnRows; ++j) rows[j] = tile[row(j)];
  }

  // Lane k has the step's place k.
  void start(float* stage, const float* a, Place place) const {
    stage += row(0) * kRowStride + depth(0) * kDepthStride;
#pragma unroll
    for (int i = 0; i < kOwnDepth; ++i) {
      const float* source = a + __shfl_sync(~0u, place.offset, depth(i));
      const unsigned mask = __shfl_sync(~0u, place.mask, depth(i));
#pragma unroll
      for (int j = 0; j < kOwnRows; ++j) {
        float* to = stage + (row(j) - row(0)) * kRowStride + (depth(i) - depth(0)) * kDepthStride;
        if constexpr (V == 4) start_copy(to, source + rows[j].offset, !(mask & rows[j].mask));
        if constexpr (V == 1) start_word_copy(to, source + rows[j].offset, !(mask & rows[j].mask));
      }
    }
  }

  static Fragments read(const float* stage) {
    unsigned values[4][4];
    const int top = threadIdx.x / 32 * 16, lane = threadIdx.x % 32;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if constexpr (kAlongDepth) {
        load_blocks<false>(values[k],
                           stage + (top + lane % 16) * kRowStride + lane / 16 * 4 + 8 * k);
      } else {
        const float* first = stage + top + lane / 4 + (8 * k + lane % 4) * kDepthStride;
        for (int i = 0; i < 4; ++i) {
          values[k][i] = __float_as_uint(first[i % 2 * 8 + i / 2 * 4 * kDepthStride]);
        }
      }
    }
    return Fragments::of(values);
  }
};

template <int Columns>
struct alignas(1024) Stage {
  float b[2][Columns * kDepth], a[kRows * (kDepth + 4)];
};

template <int Columns, int Stages>
struct Ring {
  Stage<Columns> stages[Stages];
  Barrier filled[Stages], emptied[Stages];
};

struct Epilogue {
  // Whether alpha and beta apply.
  int scales, adds;
};

// Quad q of a thread is in the first or second of its rows, by q % 2, and in group q / 2 of 16
// columns.
template <int Columns>
struct Output {
  Outlet rows[2];
  const Outlet* columns;
  bool has_packs;
  float alpha, beta;

  Output(const Tables& tables, const Work& work, const Item& item, Epilogue epilogue, Scale scale) {
    const int top = item.row_tile * kRows + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    rows[0] = tables.row_outlets[top], rows[1] = tables.row_outlets[top + 8];
    columns = tables.column_outlets + item.column_tile * Columns + threadIdx.x % 4 * 4;
    has_packs = work.has_packs;
    alpha = epilogue.scales ? scale.alpha : 1, beta = epilogue.adds ? scale.beta : 1;
  }

  // All loads come before the first store, which the compiler could not move them past.
  template <int Quads, Kind kind>
  void write(Values<float, 4> (&quads)[Quads], int first, const float* residual, float* y,
             Activation<kind> activation) const {
    int offsets[Quads / 2][4];
#pragma unroll
    for (int q = 0; q < Quads; q += 2) {
      const auto four = load_pack<4>(columns + (first + q) * 8);
      for (int j = 0; j < 4; ++j) {
        offsets[q / 2][j] = four.at[j].offset;
        for (int r = 0; r < 2; ++r) {
          quads[q + r][j] = alpha * quads[q + r][j] + (rows[r].bias + four.at[j].bias);
        }
      }
    }
    auto each = [&]<int V>(auto visit) {
#pragma unroll
      for (int i = 0; i < Quads * 4; i += V) {
        const int row = rows[i / 4 % 2].offset, column = offsets[i / 8][i % 4];
        visit(*reinterpret_cast<Values<float, V>*>(&quads[i / 4][i % 4]), row + column,
              row != Outlet::kNowhere && column != Outlet::kNowhere);
      }
    };
    auto everywhere = [&](auto visit) {
      has_packs ? each.template operator()<4>(visit) : each.template operator()<1>(visit);
    };
    if (residual) {
      everywhere([&]<int V>(Values<float, V>& values, int offset, bool exists) {
        const auto added = load_pack_if<V>(exists, residual + offset, 0.f);
        for (int j = 0; j < V; ++j) values[j] += beta * added.at[j];
      });
    }
#pragma unroll
    for (int i = 0; i < Quads * 4; ++i) quads[i / 4][i % 4] = activation(quads[i / 4][i % 4]);
    everywhere([&](auto& values, int offset, bool exists) {
      if (exists) store(y + offset, values);
    });
  }
};

// Where a thread leaves a quad of an item that is only a part.
template <int Columns>
inline float* part_at(float* parts, int slot, int quad) {
  return parts + ((int64(slot) * (Columns / 8) + quad) * kMultipliers + threadIdx.x) * 4;
}

template <bool kHopper, int Stages, int Columns, bool kAlongDepth, int V, Kind kind>
__global__ void __launch_bounds__(kMultipliers + 128, 1)
    split_product(Tables tables, const float* a, const float* residual, float* y, float* parts,
                  Scale scale, const __grid_constant__ Work work, Epilogue epilogue,
                  Activation<kind> activation) {
  using Mine = Gather<kAlongDepth, V>;
  constexpr int kTerms = 2 * Columns * kDepth;
  extern __shared__ __align__(1024) char memory[];
  auto& ring = *reinterpret_cast<Ring<Columns, Stages>*>(memory);
  if (threadIdx.x == 0) {
    for (int s = 0; s < Stages; ++s) {
      ring.filled[s].set_up(128 + kHopper), ring.emptied[s].set_up(kMultipliers / 32);
    }
    if constexpr (kHopper) show_to_copies();
  }
  __syncthreads();
  if constexpr (kHopper) wait_for_turn();
  auto wait = [](Barrier& barrier, int parity) {
    if constexpr (kHopper) barrier.wait(parity);
    if constexpr (!kHopper) poll_barrier(&barrier, parity);
  };

  unsigned count = 0;
  if (__shfl_sync(~0u, threadIdx.x, 0) >= kMultipliers) {
    if constexpr (kHopper) keep_registers<72>();
    for (int index = blockIdx.y; index < work.items; index += gridDim.y) {
      const Item item = Item::at(work, index);
      const Mine gather(tables.rows + item.row_tile * kRows);
      const Place* depth =
          tables.depth + item.section * work.most_steps * kDepth + threadIdx.x % 32;
      const float* terms = tables.terms + int64(item.column_tile) * work.most_steps * kTerms;
      Place next = depth[item.first * kDepth];
#pragma unroll 1
      for (int step = item.first; step < item.last; ++step, ++count) {
        const int s = count % Stages;
        const Place place = next;
        if (step + 1 < item.last) next = depth[(step + 1) * kDepth];
        wait(ring.emptied[s], count / Stages % 2 ^ 1);
        float* const to = ring.stages[s].b[0];
        const float* const from = terms + int64(step) * kTerms;
        if constexpr (kHopper) {
          if (threadIdx.x == kMultipliers) start_bulk_copy(to, from, 4 * kTerms, ring.filled[s]);
        } else {
          const int own = threadIdx.x % 128 * 4;
          for (int i = 0; i < kTerms; i += 128 * 4) start_copy(to + own + i, from + own + i, true);
        }
        gather.start(ring.stages[s].a, a, place);
        arrive_after_copies(&ring.filled[s]);
      }
    }
    finish_copies();
  } else {
    if constexpr (kHopper) take_registers<216>();
    for (int index = blockIdx.y; index < work.items; index += gridDim.y) {
      const Item item = Item::at(work, index);
      Sums<Columns> sums;
      pin(sums.small);
#pragma unroll 1
      for (const unsigned end = count + item.last - item.first; count != end; ++count) {
        const int s = count % Stages;
        wait(ring.filled[s], count / Stages % 2);
        Fragments fragments = Mine::read(ring.stages[s].a);
        if constexpr (kHopper) sums.add_by_warpgroup(fragments, ring.stages[s].b);
        if constexpr (!kHopper) sums.add_by_warp(fragments, ring.stages[s].b), __syncwarp();
        if (threadIdx.x % 32 == 0) ring.emptied[s].arrive();
      }
      Values<float, 4> quads[Columns / 8];
#pragma unroll
      for (int q = 0; q < Columns / 8; ++q) quads[q] = sums.quad(q);
      if (parts) {
#pragma unroll
        for (int q = 0; q < Columns / 8; ++q)
          store(part_at<Columns>(parts, item.slot, q), quads[q]);
      } else {
        Output<Columns>(tables, work, item, epilogue, scale)
            .write(quads, 0, residual, y, activation);
      }
    }
  }
}

// Block (0, group, tile) takes 16 columns of a tile, and its threads are those of `split_product`.
template <bool kHopper, int Columns, Kind kind>
__global__ void __launch_bounds__(kMultipliers)
    add_parts(Tables tables, const float* residual, float* y, float* parts, Scale scale,
              const __grid_constant__ Work work, Epilogue epilogue, Activation<kind> activation) {
  const int tiles = work.tiles.value, count = work.parts.value, first = 2 * blockIdx.y;
  int section = blockIdx.z;
  const int tile = work.tiles.peel(section);
  const Item item(work, section, 0, tile);
  if constexpr (kHopper) wait_for_earlier_kernels();
  const Output<Columns> output(tables, work, item, epilogue, scale);
  Values<float, 4> quads[2] = {};
#pragma unroll 8
  for (int part = 0; part < count; ++part) {
    for (int q = 0; q < 2; ++q) {
      const auto values = load<4>(part_at<Columns>(parts, item.slot + part * tiles, first + q));
      for (int j = 0; j < 4; ++j) quads[q][j] += values[j];
    }
  }
  output.write(quads, first, residual, y, activation);
}
