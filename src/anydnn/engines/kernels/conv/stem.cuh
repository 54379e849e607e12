// A convolution of few channels, seen as a matrix product: pixels by taps, times taps by filters.
//
// A block takes a tile of pixels, and copies the patch of input under it to shared memory with the
// channels innermost. The matrix of pixels by taps is never built: an entry lies in the patch at
// its pixel's offset plus its tap's. Both are even, so one load brings the two taps that a lane
// owes to the tensor cores. A tap here is one channel at one place in the filter.
#pragma once
#include "indexing.cuh"
#include "integers.cuh"

// The batch is the first of these, with a filter of size 1.
struct Axis {
  Divisor tiles, tile, patch, filter;
  int stride, dilation, before, inputs, outputs;
  int x_stride, y_stride, w_stride;
};

// Offsets in the patch are in bytes, and the others in elements.
struct Pixel {
  static constexpr int kNowhere = 1 << 31;
  int in_patch = 0, in_y = kNowhere;

  bool exists() const { return in_y != kNowhere; }
};

struct Tap {
  int in_patch, in_w;
  bool exists;
};

// The patch has room for `Pitch` channels in each cell, of which `C` exist.
template <int Rank, int C, int Pitch>
struct Tiling {
  using Corner = Values<int, Rank>;

  Axis axis[Rank];
  Divisor row;  // the taps of one row of the filter, made even
  int tiles, pixels, cells, taps, filters;
  int x_channel_stride, y_channel_stride, w_channel_stride, w_filter_stride;

  Corner corner(int tile) const {
    Corner first;
#pragma unroll
    for (int a = Rank - 1; a >= 0; --a) {
      first[a] = (a ? axis[a].tiles.peel(tile) : tile) * int(axis[a].tile.value);
    }
    return first;
  }

  Pixel pixel(const Corner& first, int number) const {
    Pixel found = {0, 0};
    bool exists = number < pixels;
    int pitch = 2 * Pitch;
#pragma unroll
    for (int a = Rank - 1; a >= 0; --a) {
      int i = a ? axis[a].tile.peel(number) : number;
      exists &= first[a] + i < axis[a].outputs;
      found.in_patch += i * axis[a].stride * pitch;
      found.in_y += (first[a] + i) * axis[a].y_stride;
      pitch *= int(axis[a].patch.value);
    }
    return exists ? found : Pixel{};
  }

  Tap tap(int number) const {
    bool exists = number < taps;
    int in_row = row.peel(number), channel = in_row % Pitch, pitch = 2 * Pitch;
    Tap found = {2 * channel, channel * w_channel_stride, exists && channel < C};
#pragma unroll
    for (int a = Rank - 1; a > 0; --a) {
      int i = a == Rank - 1 ? in_row / Pitch : axis[a].filter.peel(number);
      found.exists &= i < int(axis[a].filter.value);
      found.in_patch += i * axis[a].dilation * pitch;
      found.in_w += i * axis[a].w_stride;
      pitch *= int(axis[a].patch.value);
    }
    return found.exists ? found : Tap{};
  }

  // Each thread keeps about `Loads` loads in flight.
  template <int Loads, class T>
  void fill(T* patch, const T* x, const Corner& first) const {
    constexpr int kCells = (Loads + C - 1) / C;
    for (int start = threadIdx.x; start < cells; start += kCells * blockDim.x) {
      T values[kCells][C];
#pragma unroll
      for (int u = 0; u < kCells; ++u) {
        int number = start + u * blockDim.x, offset = 0;
        bool exists = number < cells;
#pragma unroll
        for (int a = Rank - 1; a >= 0; --a) {
          int i = a ? axis[a].patch.peel(number) : number;
          i += first[a] * axis[a].stride - axis[a].before;
          exists &= is_below(i, int(axis[a].inputs));
          offset += i * axis[a].x_stride;
        }
        for (int c = 0; c < C; ++c) {
          values[u][c] = load_pack_if<1>(exists, x + (offset + c * x_channel_stride), T{}).at[0];
        }
      }
#pragma unroll
      for (int u = 0; u < kCells; ++u) {
        int number = start + u * blockDim.x;
        if (number >= cells) break;
        for (int c = 0; c < C; ++c) patch[number * Pitch + c] = values[u][c];
      }
    }
  }
};

inline unsigned pair_at(const void* patch, int offset) {
  return *reinterpret_cast<const unsigned*>(static_cast<const char*>(patch) + offset);
}
