// Rows of a matrix in shared memory, laid out so that both mma and wgmma read them at full speed.
//
// The columns are cut into panels of 128 bytes. In each row of a panel, the chunks of 16 bytes are
// swizzled: chunk c lies at c ^ (row % 8).
#pragma once
#include "flash.cuh"
#include "ptx_warp.cuh"

// As `start_copy`, on any card.
template <class F>
inline void fetch_chunk(char* shared, const void* global, bool is_wanted) {
  if constexpr (F::kCores == Cores::turing) {
    store_pack(shared, load_pack_if<16>(is_wanted, static_cast<const char*>(global), char(0)));
  } else {
    start_copy(shared, global, is_wanted);
  }
}

template <class F, int Height, int Width>
struct Tile {
  using T = typename F::T;
  static constexpr int kPerChunk = 16 / sizeof(T), kChunks = Width / kPerChunk;
  static constexpr int kPanels = (kChunks + 7) / 8, kPanelBytes = Height * 128;

  alignas(1024) char bytes[kPanels * kPanelBytes];

  char* chunk(int row, int c) {
    return bytes + c / 8 * kPanelBytes + row * 128 + (c ^ row) % 8 * 16;
  }
  T* at(int row, int column) {
    return reinterpret_cast<T*>(chunk(row, column / kPerChunk)) + column % kPerChunk;
  }

  // The block starts to copy `rows` by `width` elements. The rest become zeros, and are not read.
  void fetch(const T* first, int64 stride, int rows, int width) {
    constexpr int kAcross = kChunks <= 2 ? 2 : kChunks <= 4 ? 4 : 8, kDown = F::kThreads / kAcross;
    const int row = threadIdx.x / kAcross, c = threadIdx.x % kAcross;
    const T* source = first + row * stride + c * kPerChunk;
#pragma unroll
    for (int r = 0; r < Height; r += kDown, source += kDown * stride) {
      if (Height % kDown && r + row >= Height) break;
      char* place = chunk(row + r % 8, c) + r / 8 * 8 * 128;
#pragma unroll
      for (int p = 0; p < kPanels; ++p) {
        const bool is_last = p == kPanels - 1;
        if (is_last && kChunks % kAcross && 8 * p + c >= kChunks) break;
        const bool is_inside = r + row < rows && (!is_last || (8 * p + c) * kPerChunk < width);
        fetch_chunk<F>(place + p * kPanelBytes, source + 8 * p * kPerChunk, is_inside);
      }
    }
  }

  // Each warp writes its sums, which pass through its own rows of the tile to leave in chunks.
  void write(const float (&sums)[Width / 2], T* first, int64 stride, int rows, int width) {
#pragma unroll
    for (int n = 0; n < Width / 2; n += 2) {
      store(at(own_row(row_of(n)), own_column() + column_of(n)),
            Values<float, 2>{sums[n], sums[n + 1]});
    }
    __syncwarp();
#pragma unroll
    for (int n = 0; n < 16 * kChunks; n += 32) {
      const int row = threadIdx.x / 32 * 16 + (n + lane()) / kChunks, c = (n + lane()) % kChunks;
      if (row < rows && c * kPerChunk < width) {
        store_pack(first + row * stride + c * kPerChunk,
                   load_pack<kPerChunk>(reinterpret_cast<T*>(chunk(row, c))));
      }
    }
  }
};

// Where a result goes. If blocks divide its sums, each writes float32 `parts` for flash_merge.cu.
template <class T>
struct Result {
  T* whole;
  float* parts;
};

struct Extent {
  int64 heads, rows, columns, all_rows;
  Strides strides;
};

// The whole block calls this, once it has no more use for its shared memory.
template <class F, int Width>
inline void deliver(const float (&sums)[Width / 2], void* memory, Result<typename F::T> result,
                    const Extent& extent, Place at) {
  static_assert(sizeof(Tile<F, F::kRows, Width>) <= F::kShared);
  const int rows = extent.rows - at.row;
  if (!result.parts) {
    __syncthreads();
    static_cast<Tile<F, F::kRows, Width>*>(memory)->write(
        sums, extent.strides.at(result.whole, at.b, at.h, at.row), extent.strides.row, rows,
        extent.columns);
    return;
  }
  int64 first = at.part * extent.all_rows + (at.b * extent.heads + at.h) * extent.rows + at.row;
#pragma unroll
  for (int n = 0; n < Width / 2; n += 2) {
    const int row = own_row(row_of(n));
    if (row < rows) {
      store(result.parts + (first + row) * Width + own_column() + column_of(n),
            Values<float, 2>{sums[n], sums[n + 1]});
    }
  }
}
