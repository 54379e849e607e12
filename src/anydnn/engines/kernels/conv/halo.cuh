// Patches of channels-last images in shared memory, from which `wgmma` reads at any shift.
#pragma once
#include "indexing.cuh"
#include "integers.cuh"
#include "ptx_hopper_blocks.cuh"
#include "ptx_warp.cuh"

// Axes are x, y, z and the batch.
using Cell = Values<int, 4>;

struct Image {
  int channels, size[4], stride[4], unused;

  bool has(int axis, int index) const { return is_below(index, int(size[axis])); }

  int offset(Cell at) const {
    unsigned sum = 0;  // it may wrap for a cell outside
    for (int a = 0; a < 4; ++a) sum += unsigned(at[a]) * stride[a];
    return sum;
  }
};

// Tiles that cover an image, and where the first tap lies from a result's cell.
struct Tiles {
  Divisor across[3];
  int origin[3], count;

  template <int X, int Y, int Z>
  Cell corner(int tile) const {
    Cell at = {across[0].peel(tile) * X, across[1].peel(tile) * Y, across[2].peel(tile) * Z};
    at[3] = tile;
    return at;
  }

  Cell source(Cell at) const {
    for (int a = 0; a < 3; ++a) at[a] += origin[a];
    return at;
  }
};

// `Depth` channels of X by Y by Z cells, in units of 8 channels, in the order (z, y, channel, x).
// So any 8 neighbours along x are a block of a matrix. Lines are padded to spread over the banks.
template <int Depth, int X, int Y, int Z>
struct Patch {
  static constexpr int kPacks = Depth / 8, kPeriod = 16 / kPacks;
  static constexpr int kLine = (X + kPeriod / 2 - 1) / kPeriod * kPeriod + kPeriod / 2;
  static constexpr int kRow = kPacks * kLine, kPlane = Y * kRow, kUnits = Z * kPlane;

  // So many neighbouring threads start the copies. What lies outside the image becomes zeros.
  template <int Threads, class T>
  static void fetch(uint4* room, const T* data, const Image& image, Cell corner, int channel) {
    const int thread = threadIdx.x % Threads, pack = thread % kPacks;
    const bool is_real = (channel += 8 * pack) < image.channels;
#pragma unroll
    for (int first = 0; first < X * Y; first += Threads / kPacks) {
      const int cell = first + thread / kPacks, x = cell % X, y = cell / X;
      if (first + Threads / kPacks > X * Y && cell >= X * Y) break;
      const Cell at = {corner[0] + x, corner[1] + y, corner[2], corner[3]};
      const bool is_inside = is_real & image.has(0, at[0]) & image.has(1, at[1]);
      const unsigned offset = unsigned(image.offset(at)) + channel;
#pragma unroll
      for (int z = 0; z < Z; ++z) {
        const bool is_wanted = is_inside & image.has(2, at[2] + z);
        const T* source = data + (is_wanted ? offset + z * unsigned(image.stride[2]) : 0);
        start_cached_copy(room + z * kPlane + y * kRow + pack * kLine + x, source, is_wanted);
      }
    }
  }
};
