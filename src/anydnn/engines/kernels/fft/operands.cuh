// The signal and the kernel of a correlation, and what is found out about them on the way.
//
// Both are planes with three axes of positions: cells, with padding around them and zeros between
// them. A warp takes a run of up to 256 positions in one row, with its lanes side by side.
#pragma once
#include "integers.cuh"
#include "teams.cuh"

constexpr int kWords = 8, kRun = 32 * kWords;
constexpr unsigned kAllLanes = 0xffffffff;

using Place = Values<int, 3>;

enum class Mode : int64 { zeros, reflect, symmetric, replicate, circular };

inline int lane() { return threadIdx.x % 32; }
inline int64 warp_count() { return int64(gridDim.x) * (blockDim.x / 32); }
inline int64 warp_number() { return int64(blockIdx.x) * (blockDim.x / 32) + threadIdx.x / 32; }

// The high bits of a magnitude, which are in the same order as it. Integer atomics take them.
inline unsigned level(float x) { return __float_as_uint(fabsf(x)); }
inline unsigned level(double x) { return __double2hiint(fabs(x)); }

template <class A>
inline A magnitude(unsigned level) {
  return same<A, float> ? __uint_as_float(level) : A(__hiloint2double(level, 0));
}

template <class A>
inline A power_of_two(int exponent) {
  return magnitude<A>(same<A, float> ? exponent + 127 << 23 : exponent + 1023 << 20);
}

// Makes each peak at least every thread's level. Blocks are few, as they all write to one place.
template <int N>
inline void raise(unsigned* peaks, Values<unsigned, N> levels) {
  levels = Team<false>::reduce_each(levels, [](unsigned a, unsigned b) { return max(a, b); });
  for (int i = 0; i < N; ++i) {
    if (threadIdx.x == i && levels[i]) atomicMax(peaks + i, levels[i]);
  }
}

// Spreads the numbers from 0 on over [0, size), with no pattern that data would share.
inline int scattered(unsigned number, int64 size) {
  number = (number + 1) * 0x9e3779b1;
  number = (number ^ number >> 15) * 0x85ebca6b;
  return __umulhi(number ^ number >> 13, unsigned(size));
}

struct Run {
  int plane;
  Place within;    // its block
  Place position;  // in its plane
  int64 offset;    // in the memory of the blocks
};

// Planes that are cut into blocks. Along an axis, `count` blocks of `size` start `step` apart.
struct Blocks {
  int64 runs, plane_stride;
  struct {
    Divisor count, runs, step;
    int64 size, first, block_stride, stride;
  } axis[3];

  Run operator[](int number) const {
    Run run = {};
#pragma unroll
    for (int a = 2; a >= 0; --a) {
      run.within[a] = axis[a].runs.peel(number) * (a == 2 ? kRun : 1);
      int block = axis[a].count.peel(number);
      run.position[a] = int(axis[a].first) + block * int(axis[a].step.value) + run.within[a];
      run.offset += block * axis[a].block_stride + run.within[a] * axis[a].stride;
    }
    run.plane = number, run.offset += number * plane_stride;
    return run;
  }

  int64 offset(int a, int position) const {
    int within = axis[a].step.peel(position);
    return position * axis[a].block_stride + within * axis[a].stride;
  }
};

struct Operand {
  Divisor middle, inner;  // the sizes of the second and third of the axes that number the planes
  int64 plane_strides[3], strides[3];
  struct {
    int64 cells, before;
    int64 lead;  // (-before) modulo the period
    Divisor period, spread;
  } axis[3];
  Blocks whole;
  Mode mode;

  int length(int a) const { return whole.axis[a].size; }

  int64 plane_offset(int plane) const {
    int64 offset = inner.peel(plane) * plane_strides[2];
    offset += middle.peel(plane) * plane_strides[1];
    return offset + plane * plane_strides[0];
  }

  // The cell at a position, or -1.
  int cell(int a, int position) const {
    int i = position - int(axis[a].before), n = axis[a].cells;
    if (position >= length(a) || (i > 0 && axis[a].spread.peel(i))) return -1;
    if (is_below(i, n)) return i;
    if (mode == Mode::zeros) return -1;
    if (mode == Mode::replicate) return i < 0 ? 0 : n - 1;
    position += int(axis[a].lead);
    int phase = axis[a].period.peel(position);
    return phase < n ? phase : int(axis[a].period.value) - phase - (mode == Mode::symmetric);
  }
};

// One row of an operand.
template <class T>
struct Row {
  const Operand& operand;
  const T* start;
  bool has_cells;

  Row(const Operand& operand, const T* data, int plane, int z, int y) : operand(operand) {
    z = operand.cell(0, z), y = operand.cell(1, y);
    start = data + operand.plane_offset(plane) + z * operand.strides[0] + y * operand.strides[1];
    has_cells = z >= 0 && y >= 0;
  }

  // The value at a position; `otherwise` where it has no cell.
  Wide<T> at(int x, Wide<T> otherwise = 0) const {
    x = operand.cell(2, x);
    return has_cells && x >= 0 ? widen(start[x * operand.strides[2]]) : otherwise;
  }

  // This lane's values in a run of which `count` positions from `first` are wanted.
  Values<Wide<T>, kWords> run(int first, int count, Wide<T> otherwise) const {
    auto values = Values<Wide<T>, kWords>::all(otherwise);
    if (!has_cells) return values;
    const auto& axis = operand.axis[2];
    count = min(min(count, kRun), operand.length(2) - first);
    int low = int(axis.before) - first, high = low + int(axis.cells);
    if (axis.spread.value == 1 && (operand.mode == Mode::zeros || (low <= 0 && high >= count))) {
      const T* mine = start + (lane() - low) * operand.strides[2];
      high = min(high, count);
#pragma unroll
      for (int w = 0; w < kWords; ++w, mine += 32 * operand.strides[2]) {
        if (int x = 32 * w + lane(); x >= low && x < high) values[w] = widen(*mine);
      }
    } else {
#pragma unroll
      for (int w = 0; w < kWords; ++w) {
        if (int x = 32 * w + lane(); x < count) values[w] = at(first + x, otherwise);
      }
    }
    return values;
  }

  bool holds(int x) const { return has_cells && operand.cell(2, x) >= 0; }
};

struct Geometry {
  Operand signal, kernel;
  struct {
    Divisor stride;
    int64 span;
  } outputs[3];
  // Along a row, every so many outputs and every so many taps are the same `step` apart.
  struct {
    Divisor outputs, taps;
    int64 step;
  } phases;
  Real unit;  // of the kernel's sums in fixed point; 0 if the signal is not centered
  Real gap;   // how many times all other cells a fill value is at least; inf if none is sought
  int64 most_outliers, signal_planes, kernel_planes, result_planes;

  int channels() const { return signal.inner.value; }

  // The first of the planes of each operand that make a plane of the result.
  int signal_plane(int plane) const { return kernel.middle.quotient(plane) * channels(); }
  int kernel_plane(int plane) const {
    int filters = kernel.middle.value, k = kernel.middle.peel(plane);
    return (signal.middle.peel(plane) * filters + k) * channels();
  }
};

// Peaks are levels. The signal's entries come before the kernel's.
struct Findings {
  unsigned top, second;  // the signal's two largest finite magnitudes
  // Of the finite cells that are no outliers. Then minus the levels of the smallest positive cells,
  // and of the smallest negative ones.
  unsigned peaks[6];
  unsigned nonfinite_runs[2];
  uint64 outliers;
  unsigned has_near_outliers;  // with no gap between them and the other cells
  unsigned results[3];  // the peaks of all, of those that are kept, and of sums of absolute terms

  // An operand's smallest magnitude other than 0. It is 0 if both signs occur, as terms may cancel.
  template <class A>
  A least(int which) const {
    unsigned positive = peaks[2 + which], negative = peaks[4 + which];
    return positive && negative ? A(0) : magnitude<A>(-(positive | negative));
  }
};

// What a run holds. Each word of it has a bit.
struct alignas(4) Marks {
  uint8 nonfinite, outliers;
  uint16 top;  // the high half of a level
};

enum class Excepted { none, outliers, fill };

// A plane's typical value, and how far from it a cell is an outlier.
template <class A>
struct Typical {
  A center, limit;

  bool is_outlier(A value) const { return fabs(value - center) > limit; }
};

// An exception is a cell that the transform does not see, and whose terms are added one by one:
// a NaN, an infinity, and either a fill value or the outliers, if those are few or beyond a gap.
template <class T>
struct Operands {
  using A = Wide<T>;
  const T *signal, *kernel;
  Findings* findings;
  Typical<A>* typical;  // for each plane of the signal
  uint64* kernel_sums;  // for each plane of the kernel
  Marks* marks[2];

  template <int Which>
  Row<T> row(const Geometry& g, int plane, int z, int y) const {
    return {Which ? g.kernel : g.signal, Which ? kernel : signal, plane, z, y};
  }

  Excepted excepted(const Geometry& g) const {
    const Findings& found = *findings;
    bool are_apart =
        found.outliers && (found.outliers <= g.most_outliers || !found.has_near_outliers);
    if (are_apart && found.peaks[0] < found.top) return Excepted::outliers;
    if (found.second && magnitude<A>(found.second) * g.gap.as<A>() < magnitude<A>(found.top)) {
      return Excepted::fill;
    }
    return are_apart ? Excepted::outliers : Excepted::none;
  }

  // What tells the exceptions of a plane, and what is taken off its other cells.
  template <int Which>
  Typical<A> rule(const Geometry& g, int plane) const {
    if (Which) return {0, infinity<A>()};
    Excepted kind = excepted(g);
    if (kind == Excepted::fill) return {0, magnitude<A>(findings->top) / 2};
    return {typical[plane].center, kind == Excepted::none ? infinity<A>() : typical[plane].limit};
  }

  A shift(const Geometry& g, const Typical<A>& rule) const {
    return g.unit.as_float ? rule.center : 0;
  }

  // An operand is divided by 2 to this power, so that no spectrum overflows or underflows.
  int exponent(const Geometry& g, int which) const {
    Excepted kind = which ? Excepted::outliers : excepted(g);
    unsigned peak = kind == Excepted::outliers ? findings->peaks[which]
                    : kind == Excepted::fill   ? findings->second
                                               : findings->top;
    int bias = same<A, float> ? 127 : 1023;
    return min(max(int(peak >> (same<A, float> ? 23 : 20)) - bias, 1 - bias), bias - 1);
  }
};
