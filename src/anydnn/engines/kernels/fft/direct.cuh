// A warp's run of outputs as direct sums, for where the transform is of no use.
//
// Each row of the kernel passes through shared memory 64 taps at a time, with the cells under it.
// There a lane takes 8 neighbouring outputs, and slides a window of registers along the cells.
#pragma once
#include "operands.cuh"

template <class T, class A = Wide<T>>
struct Direct {
  static constexpr int kTaps = 64, kTapWords = kTaps / 32;

  // A gap after every 8 cells keeps the lanes in different banks.
  struct Memory {
    A cells[(kRun + kTaps) / kWords * (kWords + 1)];
    alignas(16) A weights[kTaps];
  };

  static int place(int cell) { return cell + cell / kWords; }

  // Padding counts as zeros here, so no weight may be NaN or infinite.
  static bool applies(const Geometry& g, const Findings& found) {
    return g.outputs[2].stride.value == 1 && g.kernel.axis[2].spread.value == 1 &&
           !found.has_nonfinite[1];
  }

  // About the time of as many exceptions, each alone in its word.
  static int64 cost(const Geometry& g) {
    return int64(g.channels()) * g.kernel.axis[0].cells * g.kernel.axis[1].cells *
           ((g.kernel.length(2) + 31) / 32);
  }

  static void add_taps(Sum<A> (&sums)[kWords], const Memory& memory, int taps) {
    const A* cells = memory.cells + place(kWords * lane());
    A window[2 * kWords], parts[kWords] = {};
#pragma unroll
    for (int i = 0; i < kWords; ++i) window[kWords + i] = cells[i];
#pragma unroll 1
    for (int first = 0; first < taps; first += kWords) {
      cells += kWords + 1;
#pragma unroll
      for (int i = 0; i < kWords; ++i)
        window[i] = window[kWords + i], window[kWords + i] = cells[i];
#pragma unroll
      for (int t = 0; t < kWords; ++t) {
        if (first + t >= taps) break;  // a weight of 0 would spread a NaN
        const A weight = memory.weights[first + t];
#pragma unroll
        for (int i = 0; i < kWords; ++i) parts[i] += weight * window[t + i];
      }
    }
#pragma unroll
    for (int i = 0; i < kWords; ++i) sums[i].add(parts[i]);
  }

  // `origin` is the position of the first output. Lane l gets outputs l, l + 32 and so on.
  static void sum(A (&values)[kWords], const Operands<T>& in, const Geometry& g, int source,
                  int filter, Place origin) {
    __shared__ Memory of_warps[kBlock / 32];
    Memory& memory = of_warps[threadIdx.x / 32];
    Sum<A> sums[kWords];
    for (int c = 0; c < g.channels(); ++c) {
      for (int z = 0; z < g.kernel.length(0); ++z) {
        for (int y = 0; y < g.kernel.length(1); ++y) {
          auto kernel = in.template row<1>(g, filter + c, z, y);
          auto signal = in.template row<0>(g, source + c, origin[0] + z, origin[1] + y);
          const int length = kernel.has_cells && signal.has_cells ? g.kernel.length(2) : 0;
          for (int x = 0; x < length; x += kTaps) {
            auto near = signal.run(origin[2] + x, kRun, 0);
            auto far = signal.run(origin[2] + x + kRun, kTaps, 0),
                 weights = kernel.run(x, kTaps, 0);
            __syncwarp();
#pragma unroll
            for (int w = 0; w < kWords + kTapWords; ++w) {
              memory.cells[place(32 * w + lane())] = w < kWords ? near[w] : far[w % kWords];
              if (w < kTapWords) memory.weights[32 * w + lane()] = weights[w];
            }
            __syncwarp();
            add_taps(sums, memory, min(length - x, kTaps));
          }
        }
      }
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kWords; ++i) memory.cells[place(kWords * lane()) + i] = sums[i].total;
    __syncwarp();
#pragma unroll
    for (int w = 0; w < kWords; ++w) values[w] = memory.cells[place(32 * w + lane())];
  }
};
