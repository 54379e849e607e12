// The spectra of a correlation: sums of the signal's spectra times the conjugates of the kernel's.
//
// A sum runs over the channels, over the kernel's blocks, and over the taps of the axis that is not
// transformed. A lane takes one frequency, and `Tile` outputs along that axis, for which it keeps a
// window of the signal in registers. The warps of a block share that window in the cache.
#include "operands.cuh"

template <class A>
struct alignas(2 * sizeof(A)) Complex {
  A real, imaginary;

  void add_correlated(Complex a, Complex b) {
    real = fma(a.imaginary, b.imaginary, fma(a.real, b.real, real));
    imaginary = fma(-a.real, b.imaginary, fma(a.imaginary, b.real, imaginary));
  }
};

struct Spectra {
  int64 warps, frequencies;
  int64 depth, taps, outputs, first;  // along the summed axis
  int64 terms;
  Divisor fastest, blocks, filters, slower, groups;
};

// A longer sum is made of parts of so many steps, so that it does not drift.
constexpr int kPart = 64;

template <class A, int Tile>
__global__ void __launch_bounds__(256)
    multiply(const Complex<A>* signals, const Complex<A>* kernels, Complex<A>* sums, Scale,
             Spectra s, Real factor) {
  if (warp_number() >= s.warps) return;
  int number = warp_number(), fastest = s.fastest.peel(number), block = s.blocks.peel(number);
  int filter = s.filters.peel(number), slower = s.slower.peel(number), image = number;
  int group = s.groups.peel(number);
  int frequency = 32 * (Tile > 1 ? slower : fastest) + lane(),
      start = Tile > 1 ? fastest * Tile : 0;
  if (frequency >= s.frequencies) return;

  // Either the kernel or the result has one block, so the signal's come at equal steps.
  int64 apart = s.blocks.value, f = s.frequencies;
  signals += (image * s.terms * apart + block) * s.depth * f + frequency;
  kernels += (group * s.filters.value + filter) * s.terms * s.taps * f + frequency;
  sums += ((image * s.filters.value + filter) * apart + block) * s.outputs * f + frequency;

  Complex<A> total[Tile] = {}, part[Tile] = {};
  int steps = 0;
  auto count_step = [&](bool is_last) {
    if (!is_last && ++steps % kPart) return;
#pragma unroll
    for (int o = 0; o < Tile; ++o) {
      total[o].real += part[o].real, total[o].imaginary += part[o].imaginary, part[o] = {};
    }
  };
  if constexpr (Tile == 1) {
#pragma unroll 4
    for (int64 term = 0; term < s.terms; ++term) {
      part[0].add_correlated(signals[term * apart * f], kernels[term * f]);
      count_step(false);
    }
  } else {
    int origin = start - int(s.first), depth = s.depth, taps = s.taps;
    int first = max(-origin - Tile + 1, 0), stop = min(taps, depth - origin);
    for (int64 term = 0; term < s.terms; ++term) {
      const Complex<A>*signal = signals + term * apart * depth * f,
            *kernel = kernels + term * taps * f;
      auto read = [&](int z) {
        return unsigned(z) < unsigned(depth) ? signal[z * f] : Complex<A>{};
      };
      Complex<A> window[2 * Tile - 1], weights[Tile];
#pragma unroll
      for (int i = 0; i < Tile - 1; ++i) window[Tile + i] = read(origin + first + i);
      for (int tap = first; tap < stop; tap += Tile) {
#pragma unroll
        for (int i = 0; i < Tile - 1; ++i) window[i] = window[Tile + i];
#pragma unroll
        for (int i = 0; i < Tile; ++i) {
          window[Tile - 1 + i] = read(origin + tap + Tile - 1 + i);
          weights[i] = tap + i < stop ? kernel[(tap + i) * f] : Complex<A>{};
        }
#pragma unroll
        for (int i = 0; i < Tile; ++i) {
#pragma unroll
          for (int o = 0; o < Tile; ++o) part[o].add_correlated(window[o + i], weights[i]);
        }
        count_step(false);
      }
    }
  }
  count_step(true);
  A by = factor.as<A>();
#pragma unroll
  for (int o = 0; o < Tile; ++o) {
    if (start + o < s.outputs)
      sums[(start + o) * f] = {total[o].real * by, total[o].imaginary * by};
  }
}
