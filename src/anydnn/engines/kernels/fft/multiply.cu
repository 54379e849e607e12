// The spectra of a correlation: sums of the signal's spectra times the conjugates of the kernel's.
//
// A sum runs over the channels, over the kernel's blocks, and over the taps of the axis that is not
// transformed. If there is such an axis, a lane takes one frequency and `Tile` outputs along it,
// for which it keeps a window of the signal in registers. The warps of a block share that window in
// the cache. Otherwise a lane takes `Tile` frequencies.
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

constexpr int kTaps = 8;  // in one step
constexpr int kPart =
    64;  // A long sum is made of parts of so many steps, so that it does not drift.

template <class A, int Tile, bool HasAxis, bool IsLong>
__global__ void __launch_bounds__(kBlock)
    multiply(const Complex<A>* signals, const Complex<A>* kernels, Complex<A>* sums, Scale,
             Spectra s, Real factor) {
  if (warp_number() >= s.warps) return;
  int number = warp_number(), fastest = s.fastest.peel(number), block = s.blocks.peel(number);
  int filter = s.filters.peel(number), slower = s.slower.peel(number), image = number;
  int group = s.groups.peel(number), f = s.frequencies;
  int frequency = 32 * (HasAxis ? slower : fastest * Tile) + lane(),
      start = HasAxis ? fastest * Tile : 0;
  if (frequency >= f) return;

  // Either the kernel or the result has one block, so the signal's come at equal steps.
  int64 apart = s.blocks.value;
  signals += (image * s.terms * apart + block) * s.depth * f + frequency;
  kernels += (group * s.filters.value + filter) * s.terms * s.taps * f + frequency;
  sums +=
      (((image * s.filters.value + filter) * apart + block) * s.outputs + start) * f + frequency;
  int count = HasAxis ? int(s.outputs) - start : (f - frequency + 31) / 32;

  Complex<A> total[Tile] = {}, part[Tile] = {};
  int steps = 0;
  auto end_step = [&] {
    if (!IsLong || ++steps % kPart) return;
#pragma unroll
    for (int o = 0; o < Tile; ++o) {
      total[o].real += part[o].real, total[o].imaginary += part[o].imaginary, part[o] = {};
    }
  };
  auto read = [](bool is_there, const Complex<A>* at) { return is_there ? *at : Complex<A>{}; };
#pragma unroll(IsLong && !HasAxis ? 4 : 1)
  for (int term = 0; term < int(s.terms); ++term) {
    if constexpr (HasAxis) {
      int origin = start - int(s.first), depth = s.depth;
      int tap = max(-origin - Tile + 1, 0), stop = min(int(s.taps), depth - origin),
          z = origin + tap;
      const Complex<A>*signal = signals + int64(z) * f, *kernel = kernels + int64(tap) * f;
      auto next = [&] { return signal += f, read(is_below(z++, depth), signal - f); };
      Complex<A> window[Tile + kTaps - 1], weights[kTaps];
#pragma unroll
      for (int i = 0; i < Tile - 1; ++i) window[i] = next();
      while (tap < stop) {
#pragma unroll
        for (int i = 0; i < kTaps; ++i, kernel += f) {
          window[Tile - 1 + i] = next(), weights[i] = read(tap++ < stop, kernel);
        }
#pragma unroll
        for (int i = 0; i < kTaps; ++i) {
#pragma unroll
          for (int o = 0; o < Tile; ++o) part[o].add_correlated(window[o + i], weights[i]);
        }
#pragma unroll
        for (int i = 0; i < Tile - 1; ++i) window[i] = window[kTaps + i];
        end_step();
      }
    } else {
      Complex<A> values[Tile], weights[Tile];
#pragma unroll
      for (int o = 0; o < Tile; ++o) {
        values[o] = read(o < count, signals + 32 * o),
        weights[o] = read(o < count, kernels + 32 * o);
      }
#pragma unroll
      for (int o = 0; o < Tile; ++o) part[o].add_correlated(values[o], weights[o]);
      end_step();
    }
    signals += apart * s.depth * f, kernels += s.taps * f;
  }
  A by = factor.as<A>();
#pragma unroll
  for (int o = 0; o < Tile; ++o, sums += HasAxis ? f : 32) {
    if (IsLong) part[o].real += total[o].real, part[o].imaginary += total[o].imaginary;
    if (o < count) *sums = {part[o].real * by, part[o].imaginary * by};
  }
}
