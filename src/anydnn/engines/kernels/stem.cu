// Convolution from few 16-bit channels to many, and its filter gradient, on tensor cores.
//
// Blocks stay resident and take tiles in turn, as in stem.cuh. The grid's second axis divides the
// filters, `Filters` to a block. In a warp, lane 4 g + t is as in ptx_warp.cuh.
#include "activations.cuh"
#include "ptx_warp.cuh"
#include "stem.cuh"

// The axis along which `y` may be moved in packs: 8 filters, or 4 pixels.
enum class Packs : int64 { none, filters, pixels };

// Two neighbouring taps. The mask drops those that only pad the product, whose place in the patch
// may hold an infinity from outside the window.
struct TapPair {
  int in_patch;
  unsigned mask;
};

// Where a filter goes among the product's columns, so that a lane gets 8 neighbouring filters.
inline int column_of(int filter) {
  return filter / 32 * 32 + filter % 8 / 2 * 8 + filter % 32 / 8 * 2 + filter % 2;
}

// The block keeps its filters in shared memory. Each warp takes 16 * M pixels of the tile at a
// time.
template <class T, int Rank, int C, int Pitch, int Filters, int Steps, Kind kind, int M,
          int Resident, int kThreads>
__global__ void __launch_bounds__(kThreads, Resident)
    stem(const T* x, const T* w, const T* bias, T* y, Scale, Tiling<Rank, C, Pitch> tiling,
         Activation<kind> activation, int64 bias_stride, Packs packs) {
  extern __shared__ uint4 memory[];
  constexpr int kPitch = 16 * Steps + 8;
  auto biases = reinterpret_cast<float*>(memory);
  auto pairs = reinterpret_cast<TapPair*>(biases + Filters);
  auto weights = reinterpret_cast<T*>(pairs + 8 * Steps);
  T* patch = weights + Filters * kPitch;

  int first_filter = blockIdx.y * Filters, filters = tiling.filters - first_filter;
  for (int i = threadIdx.x; i < 16 * Steps; i += kThreads) {
    Tap tap = tiling.tap(i);
    T values[Filters];
#pragma unroll
    for (int f = 0; f < Filters; ++f) {
      const T* source = w + (tap.in_w + (first_filter + f) * tiling.w_filter_stride);
      values[f] = load_pack_if<1>(tap.exists && f < filters, source, T{}).at[0];
    }
    if (i % 2 == 0) {  // a lane's two pairs lie together
      unsigned mask = tiling.tap(i + 1).exists ? ~0u : tap.exists ? 0xffff : 0;
      pairs[i / 16 * 8 + i % 8 + i % 16 / 8] = {tap.in_patch, mask};
    }
#pragma unroll
    for (int f = 0; f < Filters; ++f) weights[column_of(f) * kPitch + i] = values[f];
  }
  if (int f = kThreads - 1 - threadIdx.x; f < Filters) {
    biases[f] = bias && f < filters ? widen(bias[(first_filter + f) * bias_stride]) : 0;
  }

  int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const T* weight_row = weights + (lane / 16 * 8 + lane % 8) * kPitch + lane % 16 / 8 * 8;
  for (int tile = blockIdx.x; tile < tiling.tiles; tile += gridDim.x) {
    auto corner = tiling.corner(tile);
    tiling.template fill<32>(patch, x, corner);
    __syncthreads();
    for (int start = threadIdx.x / 32 * 16 * M; start < tiling.pixels; start += kThreads / 2 * M) {
      Pixel pixels[2 * M];
      float sums[M][Filters / 8][4];
#pragma unroll
      for (int p = 0; p < 2 * M; ++p) {
        int number = packs == Packs::pixels ? p / 4 * 32 + 4 * g + p % 4 : 8 * p + g;
        pixels[p] = tiling.pixel(corner, start + number);
      }
      // A lane's filter f, of Filters / 4, at its pixel p.
      auto filter = [&](int f) { return f / 8 * 32 + 8 * t + f % 8; };
      auto sum = [&](int p, int f) -> float& { return sums[p / 2][f / 2][p % 2 * 2 + f % 2]; };
#pragma unroll
      for (int f = 0; f < Filters / 4; f += 4) {
        auto four = load<4>(biases + filter(f));
        for (int i = 0; i < 8 * M; ++i) sum(i / 4, f + i % 4) = four[i % 4];
      }

#pragma unroll 16
      for (int step = 0; step < Steps; ++step) {
        auto mine = load_pack<2>(pairs + 8 * step + 2 * t);
        unsigned a[M][4], b[4];
#pragma unroll
        for (int i = 0; i < 4 * M; ++i) {
          TapPair pair = mine.at[i % 4 / 2];
          int offset = pixels[i / 4 * 2 + i % 2].in_patch + pair.in_patch;
          a[i / 4][i % 4] = pair_at(patch, offset) & pair.mask;
        }
#pragma unroll
        for (int n = 0; n < Filters / 8; n += 2) {
          load_blocks<false>(b, weight_row + 8 * n * kPitch + 16 * step);
          for (int m = 0; m < M; ++m) {
            multiply_add<T>(sums[m][n], a[m], b[0], b[1]);
            multiply_add<T>(sums[m][n + 1], a[m], b[2], b[3]);
          }
        }
      }

#pragma unroll
      for (int i = 0; i < M * Filters / 2; ++i) {
        float& z = sum(i % (2 * M), i / (2 * M));
        z = activation(z);
      }
      // Writes packs of P pixels or of F filters.
      auto write = [&]<int P, int F>() {
#pragma unroll
        for (int p = 0; p < 2 * M; p += P) {
#pragma unroll
          for (int f = 0; f < Filters / 4; f += F) {
            Values<float, P * F> values;
            for (int i = 0; i < P * F; ++i) values[i] = sum(p + i % P, f + i % F);
            int offset = (first_filter + filter(f)) * (F > 1 ? 1 : tiling.y_channel_stride);
            if (pixels[p].exists() && filter(f) < filters)
              store(y + (pixels[p].in_y + offset), values);
          }
        }
      };
      if (packs == Packs::filters) {
        write.template operator()<1, 8>();
      } else if (packs == Packs::pixels) {
        write.template operator()<4, 1>();
      } else {
        write.template operator()<1, 1>();
      }
    }
    __syncthreads();
  }
}

// Copies a tile of `dy`, with zeros for what does not exist, to rows that are Filters + 8 long.
template <int Filters, class T, class Tiles, class Corner>
inline void fill_rows(T* rows, int count, const T* dy, const Tiles& tiling, const Corner& corner,
                      Packs packs) {
  int first_filter = blockIdx.y * Filters, filters = tiling.filters - first_filter;
  if (packs == Packs::filters) {
    for (int i = threadIdx.x; i < count * Filters / 8; i += blockDim.x) {
      int row = i / (Filters / 8), f = i % (Filters / 8) * 8;
      Pixel pixel = tiling.pixel(corner, row);
      bool exists = pixel.exists() && f < filters;
      const T* source = exists ? dy + (pixel.in_y + first_filter + f) : dy;
      start_copy(rows + row * (Filters + 8) + f, source, exists);
    }
    return;
  }
  for (int row = threadIdx.x; row < count; row += blockDim.x) {
    Pixel pixel = tiling.pixel(corner, row);
#pragma unroll 1
    for (int start = 0; start < Filters; start += 32) {
      Pack<T, 32> values;
#pragma unroll
      for (int f = 0; f < 32; ++f) {
        const T* source = dy + (pixel.in_y + (first_filter + start + f) * tiling.y_channel_stride);
        values.at[f] = load_pack_if<1>(pixel.exists() && start + f < filters, source, T{}).at[0];
      }
      store_pack(rows + row * (Filters + 8) + start, values);
    }
  }
}

// Each block sums its tiles into a float32 filter of its own, and those lie `part_stride` apart.
//
// A team of `team` warps shares pixels, 16 at a time, and each of them has 32 taps. The block's
// teams divide the tile, and the grid's third axis divides the taps of a large filter.
template <class T, int Rank, int C, int Pitch, int Filters>
__global__ void __launch_bounds__(256, 2)
    stem_backward_filter(const T* dy, const T* x, float* parts, Scale,
                         Tiling<Rank, C, Pitch> tiling, int64 part_stride, int64 team,
                         Packs packs) {
  extern __shared__ uint4 memory[];
  int count = (tiling.pixels + 15) / 16 * 16;
  auto places = reinterpret_cast<int*>(memory);  // each pixel's in the patch, or -1
  auto rows = reinterpret_cast<T*>(places + count);
  T* patch = rows + count * (Filters + 8);

  int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4, warp = threadIdx.x / 32;
  int member = warp % int(team), my_team = warp / int(team), teams = blockDim.x / 32 / int(team);
  // Rows g and g + 8 of product m are the taps first_tap + 16 m and the next.
  int first_tap = (blockIdx.z * int(team) + member) * 32 + 2 * g;
  int taps[2] = {tiling.tap(first_tap).in_patch, tiling.tap(first_tap + 16).in_patch};
  const T* row = rows + lane % 16 * (Filters + 8) + lane / 16 * 8;
  float sums[2][Filters / 8][4] = {};

  for (int tile = blockIdx.x; tile < tiling.tiles; tile += gridDim.x) {
    auto corner = tiling.corner(tile);
    fill_rows<Filters>(rows, count, dy, tiling, corner, packs);
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      Pixel pixel = tiling.pixel(corner, i);
      places[i / 16 * 16 + i % 8 / 2 * 4 + i % 16 / 8 * 2 + i % 2] =
          pixel.exists() ? pixel.in_patch : -1;  // a lane's four lie together
    }
    tiling.template fill<27>(patch, x, corner);
    finish_copies();
    __syncthreads();
#pragma unroll 2
    for (int start = 16 * my_team; start < count; start += 16 * teams) {
      auto mine = load_pack<4>(places + start + 4 * t);
      unsigned a[2][4], b[4];
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        unsigned pairs[4];
        for (int p = 0; p < 4; ++p)
          pairs[p] = mine.at[p] < 0 ? 0 : pair_at(patch, taps[m] + mine.at[p]);
        for (int p = 0; p < 4; p += 2) {  // from two taps of a pixel to two pixels of a tap
          a[m][p] = __byte_perm(pairs[p], pairs[p + 1], 0x5410);
          a[m][p + 1] = __byte_perm(pairs[p], pairs[p + 1], 0x7632);
        }
      }
#pragma unroll
      for (int n = 0; n < Filters / 8; n += 2) {
        load_blocks<true>(b, row + start * (Filters + 8) + 8 * n);
        for (int m = 0; m < 2; ++m) {
          multiply_add<T>(sums[m][n], a[m], b[0], b[1]);
          multiply_add<T>(sums[m][n + 1], a[m], b[2], b[3]);
        }
      }
    }
    __syncthreads();
  }

  // The teams hand their sums down to the first, one after another.
  float* handed = reinterpret_cast<float*>(memory) + member * 32 * Filters + lane;
  auto sum = [&](int i) -> float& { return sums[i % 8 / 4][i / 8][i % 4]; };
  for (int giver = teams - 1; giver > 0; --giver) {
    if (my_team == giver) {
#pragma unroll
      for (int i = 0; i < Filters; ++i) handed[32 * i] = sum(i);
    }
    __syncthreads();
    if (my_team == giver - 1) {
#pragma unroll
      for (int i = 0; i < Filters; ++i) sum(i) += handed[32 * i];
    }
  }
  if (my_team) return;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    Tap tap = tiling.tap(first_tap + i / 2 * 16 + i % 2);
    float* target = parts + (blockIdx.x * part_stride + tap.in_w);
#pragma unroll
    for (int f = 0; f < Filters / 4; ++f) {
      int filter = blockIdx.y * Filters + f / 2 * 8 + 2 * t + f % 2;
      if (tap.exists && filter < tiling.filters) {
        target[filter * tiling.w_filter_stride] = sums[i / 2][f / 2][i % 2 * 2 + f % 2];
      }
    }
  }
}
