// A warp's run of outputs as direct sums, for where the transform is of no use.
//
// The outputs and the taps of a row are split into phases, within which strides and dilations are
// 1. A lane takes 8 neighbouring outputs of a phase, and slides a window of registers along the
// cells, which pass through shared memory with a chunk of the taps. If the outputs need fewer than
// 32 lanes, the warp has several teams, each with other rows of the kernel or other chunks.
#pragma once
#include "operands.cuh"

// Of some items, a warp takes each whose number is `index` modulo `count`.
struct Part {
  int index = 0, count = 1;
};

// A chunk has `kTapWords` taps for each lane of a team.
template <class T, int kTapWords = 2, class A = Wide<T>>
class Direct {
  static constexpr int kCellWords = kWords + kTapWords, kFewestLanes = 4, kMostPhases = 16;
  static constexpr int kNone = 1 << 31;

  // A gap after every 8 cells keeps the lanes of a team in different banks.
  struct Memory {
    A cells[32 * kCellWords / kWords * (kWords + 1)];
    alignas(16) A weights[32 * kTapWords / kWords][kWords];
  };

  // Where a row of the kernel starts, and the row of the signal under it; null if that is padding.
  struct Rows {
    const T *kernel, *signal;
  };

  // Where in their rows this lane's cells and weights of a chunk lie, or kNone. Its team has
  // `taps`.
  struct Chunk {
    int cells[kCellWords], weights[kTapWords], taps;
  };

  const Operands<T>& in;
  const Geometry& g;
  int source, filter;
  Place origin;  // the position of the first output
  Memory& memory;
  int lanes, team, member;

  static int place(int cell) { return cell + cell / kWords; }

  static Memory& own_memory() {
    __shared__ Memory of_warps[kBlock / 32];
    return of_warps[threadIdx.x / 32];
  }

  static int rows(const Geometry& g) {
    return g.channels() * int(g.kernel.axis[0].cells) * int(g.kernel.axis[1].cells);
  }

  Rows rows_at(int number) const {
    if (number >= rows(g)) return {};
    int at[2];
    for (int a = 1; a >= 0; --a) {
      int cells = g.kernel.axis[a].cells;
      at[a] = number % cells * int(g.kernel.axis[a].spread.value), number /= cells;
    }
    auto signal = in.template row<0>(g, source + number, origin[0] + at[0], origin[1] + at[1]);
    auto kernel = in.template row<1>(g, filter + number, at[0], at[1]);
    return {kernel.start, signal.has_cells ? signal.start : nullptr};
  }

  // The chunk that starts with `tap`, for the phase of outputs that starts at position `first`.
  Chunk chunk_at(int64 first, int64 tap) const {
    Chunk chunk;
    int64 left = g.kernel.axis[2].cells - tap;
    uint64 end = g.signal.length(2), step = g.phases.step;
    uint64 position = first + uint64(tap) * g.kernel.axis[2].spread.value + member * step;
    chunk.taps = left > 0 ? min(g.phases.taps.quotient(int(left) - 1) + 1, kTapWords * lanes) : 0;
#pragma unroll
    for (int w = 0; w < kTapWords; ++w) {
      int number = member + w * lanes;
      chunk.weights[w] = number < chunk.taps
                             ? int((tap + number * g.phases.taps.value) * g.kernel.strides[2])
                             : kNone;
    }
    const auto& axis = g.signal.axis[2];
    const int stride = g.signal.strides[2];
    uint64 cell = position - axis.before, last = cell + (kCellWords - 1) * lanes * step;
    if (axis.spread.value == 1 && max(cell, last) < uint64(axis.cells)) {
#pragma unroll
      for (int w = 0; w < kCellWords; ++w)
        chunk.cells[w] = (int(cell) + w * lanes * int(step)) * stride;
      return chunk;
    }
#pragma unroll
    for (int w = 0; w < kCellWords; ++w, position += lanes * step) {
      int met = position < end ? g.signal.cell(2, int(position)) : -1;
      chunk.cells[w] = met < 0 ? kNone : met * stride;
    }
    return chunk;
  }

  void stage(const Rows& rows, const Chunk& chunk) const {
    auto fetch = [&](const T* row, int offset) {
      return rows.signal && offset != kNone ? widen(row[offset]) : A(0);
    };
    A cells[kCellWords], weights[kTapWords];
#pragma unroll
    for (int w = 0; w < kCellWords; ++w) {
      cells[w] = fetch(rows.signal, chunk.cells[w]);
      if (w < kTapWords) weights[w] = fetch(rows.kernel, chunk.weights[w]);
    }
    __syncwarp();
#pragma unroll
    for (int w = 0; w < kCellWords; ++w) {
      memory.cells[place((team * kCellWords + w) * lanes + member)] = cells[w];
      if (w < kTapWords) {
        unsigned number = (team * kTapWords + w) * lanes + member;
        memory.weights[number / kWords][number % kWords] = weights[w];
      }
    }
    __syncwarp();
  }

  void add_staged(A (&sums)[kWords], int taps) const {
    const A* cells = memory.cells + place(team * kCellWords * lanes + kWords * member);
    const auto* weights = memory.weights + team * kTapWords * lanes / kWords;
    A window[2 * kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i) window[kWords + i] = cells[i];
#pragma unroll 2
    for (; taps > 0; taps -= kWords, ++weights) {
      cells += kWords + 1;
#pragma unroll
      for (int i = 0; i < kWords; ++i)
        window[i] = window[kWords + i], window[kWords + i] = cells[i];
#pragma unroll
      for (int t = 0; t < kWords; ++t) {
        if (t >= taps) break;  // a weight of 0 would spread a NaN
#pragma unroll
        for (int i = 0; i < kWords; ++i) sums[i] += (*weights)[t] * window[t + i];
      }
    }
  }

  // This team's share of the sums of one phase of outputs.
  void add_phase(Sum<A> (&sums)[kWords], int64 first, Part part) const {
    const int taps = g.kernel.axis[2].cells, teams = 32 / lanes;
    int first_phase = 0, phases = min(g.phases.taps.value, int64(taps));
    if (const auto& axis = g.signal.axis[2]; axis.spread.value > 1) {
      // All phases of the taps but one meet only the zeros between the cells.
      int64 met = first - axis.before;
      for (; first_phase < phases && met % axis.spread.value; ++first_phase)
        met += g.kernel.axis[2].spread.value;
      if (first_phase == phases) return;
      phases = 1;
    }
    const int chunks = phases * (g.phases.taps.quotient(taps - 1) / (kTapWords * lanes) + 1);
    const int down = rows(g) >= teams ? teams : 1, across = teams / down;
    const bool divides_rows = rows(g) > 32 * (part.count - 1);
    const Part by_rows = divides_rows ? part : Part{}, by_chunks = divides_rows ? Part{} : part;
    for (int batch = 32 * by_rows.index; batch < rows(g); batch += 32 * by_rows.count) {
      const Rows mine = rows_at(batch + lane());
      const unsigned present = __ballot_sync(kAllLanes, mine.signal != nullptr);
      if (!present) continue;
      for (int start = by_chunks.index * across; start < chunks;
           start += by_chunks.count * across) {
        int number = start + team % across;
        int64 skipped = number / phases * kTapWords * lanes * g.phases.taps.value;
        const Chunk chunk = chunk_at(first, first_phase + number % phases + skipped);
        for (unsigned rest = present; rest;) {
          int holder = -1;
#pragma unroll 1
          for (int other = 0; other < down; ++other, rest &= rest - 1)
            if (other == (across > 1 ? 0 : team)) holder = __ffs(rest) - 1;
          auto theirs = [&](const T* row) {
            auto start = __shfl_sync(kAllLanes, reinterpret_cast<uint64>(row), holder);
            return holder < 0 ? nullptr : reinterpret_cast<const T*>(start);
          };
          stage({theirs(mine.kernel), theirs(mine.signal)}, chunk);
          A partial[kWords] = {};
          add_staged(partial, chunk.taps);
#pragma unroll
          for (int i = 0; i < kWords; ++i) sums[i].add(partial[i]);
        }
      }
    }
  }

  // With a wide dilation, a phase has too few outputs for a team.
  void sum_tap_by_tap(A (&values)[kWords], int count, Part part) const {
    constexpr int kTaps = 32;
    const int taps = g.kernel.axis[2].cells, dilation = g.kernel.axis[2].spread.value;
    const int stride = g.outputs[2].stride.value;
    Sum<A> sums[kWords];
    for (int number = 0; number < rows(g); ++number) {
      const Rows row = rows_at(number);
      for (int first = part.index * kTaps; row.signal && first < taps;
           first += part.count * kTaps) {
#pragma unroll
        for (int w = 0; w < kWords; ++w) {
          if (32 * w + lane() >= count) break;
          A partial = 0;
#pragma unroll 4
          for (int tap = first; tap < min(first + kTaps, taps); ++tap) {
            int met = g.signal.cell(2, origin[2] + (32 * w + lane()) * stride + tap * dilation);
            A cell = met < 0 ? 0 : widen(row.signal[met * g.signal.strides[2]]);
            partial += cell * widen(row.kernel[tap * g.kernel.strides[2]]);
          }
          sums[w].add(partial);
        }
      }
    }
#pragma unroll
    for (int w = 0; w < kWords; ++w) values[w] = sums[w].total;
  }

 public:
  Direct(const Operands<T>& in, const Geometry& g, int plane, Place origin)
      : in(in),
        g(g),
        source(g.signal_plane(plane)),
        filter(g.kernel_plane(plane)),
        origin(origin),
        memory(own_memory()) {}

  // Padding counts as zeros here, so no weight may be NaN or infinite. Offsets have 32 bits.
  static bool applies(const Geometry& g, const Findings& found) {
    auto fits = [](const Operand& operand) {
      int64 reach = operand.strides[2] * (operand.axis[2].cells - 1);
      return kNone < reach && reach < -int64(kNone);
    };
    return fits(g.signal) && fits(g.kernel) && !found.nonfinite_runs[1];
  }

  // About the time of as many exceptions, each alone in its word.
  static int64 cost(const Geometry& g) {
    int64 terms = int64(rows(g)) * g.kernel.axis[2].cells;
    for (const auto& axis : g.signal.axis) terms = axis.spread.quotient(terms);
    return terms / 32 + 1;
  }

  // Of `count` outputs, lane l gets l, l + 32 and so on.
  void sum(A (&values)[kWords], int count, Part part = {}) {
    const Divisor& phases = g.phases.outputs;
    if (phases.value > kMostPhases && g.signal.axis[2].spread.value == 1)
      return sum_tap_by_tap(values, count, part);
    for (lanes = kFewestLanes; lanes * kWords <= phases.quotient(count - 1);) lanes *= 2;
    team = lane() / lanes, member = lane() % lanes;
    for (int phase = 0; phase < min(phases.value, int64(count)); ++phase) {
      Sum<A> sums[kWords];
      add_phase(sums, origin[2] + phase * g.outputs[2].stride.value, part);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        A total = sums[i].total;
        for (int mask = lanes; mask < 32; mask *= 2) total += shuffle_xor(total, mask);
        memory.cells[place(kWords * lane()) + i] = total;
      }
      __syncwarp();
#pragma unroll
      for (int w = 0; w < kWords; ++w) {
        int output = 32 * w + lane();
        if (phases.peel(output) == phase) values[w] = memory.cells[place(output)];
      }
    }
  }
};
