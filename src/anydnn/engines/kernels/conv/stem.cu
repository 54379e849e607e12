// Convolution from few 16-bit channels to many, and its filter gradient, on tensor cores.
//
// Blocks stay resident and take tiles in turn, as in stem.cuh. The grid's second axis divides the
// filters, `Filters` to a block. In a warp, lane 4 g + t is as in ptx_warp.cuh.
#include "activations.cuh"
#include "ptx_warp.cuh"
#include "stem.cuh"

constexpr int kThreads = 256;

// What lies together in `y`, and whether it may be moved in packs of 8 filters or of 4 pixels.
enum class Order : int64 { filter_packs, pixel_packs, filters, any };

// Two neighbouring taps. The mask drops those that only pad the product, whose place in the patch
// may hold an infinity from outside the window.
struct TapPair {
  int in_patch;
  unsigned mask;
};

// Lane 4 g + t gets from each lane 4 g + i its word t, as word i.
inline void transpose(unsigned (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      bool is_high = threadIdx.x & bit;
      unsigned got = __shfl_xor_sync(~0u, is_high ? words[low] : words[low + bit], bit);
      words[low] = is_high ? got : words[low];
      words[low + bit] = is_high ? words[low + bit] : got;
    }
  }
}

// A lane's share of a warp's 32 pixels by `Filters`: 4 pixels by a quarter of the filters.
template <int Filters>
struct Share {
  static constexpr int kFilters = Filters / 4;
  float sums[2][Filters / 8][4];

  float& operator()(int p, int f) { return sums[p / 2][f / 2][p % 2 * 2 + f % 2]; }

  static int filter(int f, int t = threadIdx.x % 4) { return f / 8 * 32 + 8 * t + f % 8; }

  // Writes packs of P pixels or of F filters. Of the block's filters, `filters` exist.
  template <int P, int F, class T>
  void write(T* y, const Pixel (&pixels)[4], int stride, int filters) {
#pragma unroll
    for (int p = 0; p < 4; p += P) {
#pragma unroll
      for (int f = 0; f < kFilters; f += F) {
        Values<float, P * F> values;
        for (int i = 0; i < P * F; ++i) values[i] = (*this)(p + i % P, f + i % F);
        if (pixels[p].exists() && filter(f) < filters) {
          store(y + (pixels[p].in_y + filter(f) * stride), values);
        }
      }
    }
  }

  // Lane 4 g + t writes every filter of its pixel t, so that a store is of 32 neighbours.
  template <class T>
  void write_pixel(T* y, Pixel pixel, int stride, int filters) {
#pragma unroll
    for (int f = 0; f < kFilters; f += 2) {
      Pack<T, 2> pairs[4];
      unsigned words[4];
      for (int p = 0; p < 4; ++p) {
        pairs[p] = Pack<T, 2>::of(Values<float, 2>{(*this)(p, f), (*this)(p, f + 1)});
      }
      memcpy(words, pairs, sizeof(words));
      transpose(words);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        int number = filter(f + i % 2, i / 2);
        T value = {uint16(words[i / 2] >> i % 2 * 16)};
        if (pixel.exists() && number < filters) y[pixel.in_y + number * stride] = value;
      }
    }
  }
};

// The block keeps its filters in shared memory, with 16 taps for each of the `Steps`. A warp takes
// 32 pixels of the tile at a time.
template <class T, int Rank, int C, int Pitch, int Filters, int Steps, Kind kind>
__global__ void __launch_bounds__(kThreads, 2)
    stem(const T* x, const T* w, const T* bias, T* y, Scale, Tiling<Rank, C, Pitch> tiling,
         Activation<kind> activation, int64 bias_stride, Order order) {
  extern __shared__ uint4 memory[];
  constexpr int kPitch = 16 * Steps + 8;
  auto biases = reinterpret_cast<float*>(memory);
  auto pairs = reinterpret_cast<TapPair*>(biases + Filters);
  auto weights = reinterpret_cast<T*>(pairs + 8 * Steps);
  T* patch = weights + Filters * kPitch;

  int first_filter = blockIdx.y * Filters, filters = tiling.filters - first_filter;
  w += first_filter * tiling.w_filter_stride, y += first_filter * tiling.y_channel_stride;
  for (int i = threadIdx.x; i < 16 * Steps; i += kThreads) {
    Tap tap = tiling.tap(i);
    T values[Filters];
#pragma unroll
    for (int f = 0; f < Filters; ++f) {
      const T* source = w + (tap.in_w + f * tiling.w_filter_stride);
      values[f] = load_pack_if<1>(tap.exists && f < filters, source, T{}).at[0];
    }
    if (i % 2 == 0) {  // a lane's two pairs lie together
      unsigned mask = tiling.tap(i + 1).exists ? ~0u : tap.exists ? 0xffff : 0;
      pairs[i / 16 * 8 + i % 8 + i % 16 / 8] = {tap.in_patch, mask};
    }
#pragma unroll
    for (int f = 0; f < Filters; ++f) weights[permuted_column(f) * kPitch + i] = values[f];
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
    for (int start = threadIdx.x - lane; start < tiling.pixels; start += kThreads) {
      Pixel pixels[4];
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        int number = order == Order::pixel_packs ? 4 * g + p : 8 * p + g;
        pixels[p] = tiling.pixel(corner, start + number);
      }
      Share<Filters> z;
#pragma unroll
      for (int f = 0; f < z.kFilters; f += 4) {
        auto four = load<4>(biases + z.filter(f));
        for (int i = 0; i < 16; ++i) z(i / 4, f + i % 4) = four[i % 4];
      }
#pragma unroll 16
      for (int step = 0; step < Steps; ++step) {
        auto mine = load_pack<2>(pairs + 8 * step + 2 * t);
        unsigned a[2][4], b[4];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          TapPair pair = mine.at[i % 4 / 2];
          int offset = pixels[i / 4 * 2 + i % 2].in_patch + pair.in_patch;
          a[i / 4][i % 4] = pair_at(patch, offset) & pair.mask;
        }
#pragma unroll
        for (int n = 0; n < Filters / 8; n += 2) {
          load_blocks<false>(b, weight_row + 8 * n * kPitch + 16 * step);
          for (int m = 0; m < 2; ++m) {
            multiply_add<T>(z.sums[m][n], a[m], b[0], b[1]);
            multiply_add<T>(z.sums[m][n + 1], a[m], b[2], b[3]);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < Filters; ++i) z(i % 4, i / 4) = activation(z(i % 4, i / 4));

      int stride = tiling.y_channel_stride;
      if (order == Order::filter_packs) {
        z.template write<1, 8>(y, pixels, 1, filters);
      } else if (order == Order::pixel_packs) {
        z.template write<4, 1>(y, pixels, stride, filters);
      } else if (order == Order::filters) {
        z.template write<1, 1>(y, pixels, 1, filters);
      } else {
        z.write_pixel(y, tiling.pixel(corner, start + 8 * t + g), stride, filters);
      }
    }
    __syncthreads();
  }
}

// Copies a tile of `dy`, with zeros for what does not exist, to rows that are Filters + 8 long.
template <int Filters, class T, class Tiles, class Corner>
inline void fill_rows(T* rows, int count, const T* dy, const Tiles& tiling, const Corner& corner,
                      Order order) {
  int first_filter = blockIdx.y * Filters, filters = tiling.filters - first_filter;
  if (order == Order::filter_packs) {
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
__global__ void __launch_bounds__(kThreads, 2)
    stem_backward_filter(const T* dy, const T* x, float* parts, Scale,
                         Tiling<Rank, C, Pitch> tiling, int64 part_stride, int64 team,
                         Order order) {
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
    fill_rows<Filters>(rows, count, dy, tiling, corner, order);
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
