// A tile of a convolution's outputs, a chunk of its filter, and the inputs where the two meet.
//
// Their sizes are constants, so all three stay in registers. Every tensor has three spatial axes.
#pragma once
#include "images.cuh"
#include "integers.cuh"

// Output o and tap k meet input (o * Stride + k * Dilation + Phase) / Spread, if that is whole.
// A `Spread` is the stride of a transposed convolution. `Phase` is what is left of the padding once
// the tile's first input has moved back to the start of a pack.
template <int Taps, int Stride, int Dilation, int Spread, int Phase, int Tile, int Chunk>
struct Axis {
  static constexpr int taps = Taps, tile = Tile, chunk = Chunk;
  static constexpr int tile_step = Tile * Stride / Spread, chunk_step = Chunk * Dilation / Spread;
  static constexpr int span = ((Tile - 1) * Stride + (Chunk - 1) * Dilation + Phase) / Spread + 1;

  // The last chunk, which is shorter.
  using Rest = Axis<Taps, Stride, Dilation, Spread, Phase, Tile, Taps % Chunk>;

  // Both of these give -1 where there is none.
  static constexpr int input(int output, int tap) {
    int place = output * Stride + tap * Dilation + Phase;
    return place % Spread ? -1 : place / Spread;
  }

  static constexpr int tap(int output, int input) {
    int reach = input * Spread - output * Stride - Phase;
    return reach < 0 || reach % Dilation || reach / Dilation >= Chunk ? -1 : reach / Dilation;
  }
};

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls visit(Constant<i>()) for i from `First` up to `Stop`.
template <int Stop, int First = 0, class Visit>
__forceinline__ void unrolled(Visit visit) {
  if constexpr (Stop - First == 1) {
    visit(Constant<First>());
  } else {
    unrolled<(First + Stop) / 2, First>(visit);
    unrolled<Stop, (First + Stop) / 2>(visit);
  }
}

// Calls visit(axis, first tap, how far its inputs lie from the first chunk's) for each chunk.
template <class Axis, class Visit>
__forceinline__ void for_each_chunk(Visit visit) {
  constexpr int whole = Axis::taps / Axis::chunk;
#pragma unroll 1
  for (int i = 0; i < whole; ++i) visit(Axis(), i * Axis::chunk, i * Axis::chunk_step);
  if constexpr (Axis::taps % Axis::chunk != 0) {
    visit(typename Axis::Rest(), whole * Axis::chunk, whole * Axis::chunk_step);
  }
}

// One access moves `Channels` channels or `Columns` columns. `Columns` is 0 if they have gaps.
template <int Channels, int Columns>
struct Image {
  int64 size[3];
  Strides<3> strides;

  static constexpr int channels = Channels, columns = Columns ? Columns : 1;

  template <class Index>
  Index offset(Index c, Index z, Index y, Index x) const {
    return c * Index(strides.c) + z * Index(strides.spatial[0]) + y * Index(strides.spatial[1]) +
           across(x);
  }

  template <class Index>
  Index across(Index x) const {
    return Columns ? x : x * Index(strides.spatial[2]);
  }

  // A row outside the image counts as empty, so that each of its cells takes one comparison.
  template <class Index>
  bool contains(const Cell<3, Index>& corner, int z, int y, int x) const {
    bool has_row =
        is_below(corner.at[0] + z, Index(size[0])) & is_below(corner.at[1] + y, Index(size[1]));
    return is_below(corner.at[2] + x, has_row ? Index(size[2]) : 0);
  }
};

// As `Pack::widened`, in one instruction for the upper of two bfloat16 values where that takes two.
template <class T, int V>
__forceinline__ Values<Wide<T>, V> widened(const Pack<T, V>& pack) {
  auto values = pack.widened();
  if constexpr (same<T, bfloat16> && V > 1) {
    unsigned pairs[V / 2];
    memcpy(pairs, &pack, sizeof(pack));
    for (int i = 0; i < V; ++i) {
      values[i] = __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
    }
  }
  return values;
}

// V channels of a box of cells.
template <class A, int Depth, int Height, int Width, int V>
struct Box {
  A at[Depth][Height][Width][V];

  // Calls visit(z, y, x, v) for the first element of each of an image's packs.
  template <int Channels = 1, int Columns = 1, class Visit>
  static __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int row = 0; row < Depth * Height; ++row) {
#pragma unroll
      for (int x = 0; x < Width; x += Columns) {
#pragma unroll
        for (int v = 0; v < V; v += Channels) visit(row / Height, row % Height, x, v);
      }
    }
  }

  // Element i of the pack that starts here.
  template <int Channels>
  A& in_pack(int z, int y, int x, int v, int i) {
    return Channels > 1 ? at[z][y][x][v + i] : at[z][y][x + i][v];
  }

  // With zeros outside the image. `first` is the box's corner.
  template <class T, class Image, class Index>
  __forceinline__ void read(const T* data, const Image& image, const Cell<3, Index>& first) {
    constexpr int width = Image::channels * Image::columns;
    data += first.offset(image.strides);
    for_each<Image::channels, Image::columns>([&](int z, int y, int x, int v) {
      bool is_inside = image.contains(first, z, y, x);
      const T* row = data + image.template offset<Index>(v, z, y, 0);
      auto values = widened(load_pack_if<width>(is_inside, row + image.across(Index(x)), T()));
#pragma unroll
      for (int i = 0; i < width; ++i) in_pack<Image::channels>(z, y, x, v, i) = values[i];
    });
  }
};

// Calls visit(output, tap, input) with the coordinates of each output of a tile and each tap of a
// chunk that meet, and the `Image::channels` values of their input. Each input is read once.
template <class Z, class Y, class X, class T, class Image, class Index, class Visit>
__forceinline__ void for_each_meeting(const T* data, const Image& image, Cell<3, Index> first,
                                      Visit visit) {
  constexpr int width = (X::span + Image::columns - 1) / Image::columns * Image::columns;
  unrolled<Z::span * Y::span>([&](auto number) {
    constexpr int z = number.value / Y::span, y = number.value % Y::span;
    Cell<3, Index> corner = first;
    corner.at[0] += z, corner.at[1] += y;
    Box<Wide<T>, 1, 1, width, Image::channels> row;
    row.read(data, image, corner);
#pragma unroll
    for (int line = 0; line < Z::tile * Y::tile; ++line) {
      int oz = line / Y::tile, oy = line % Y::tile, kz = Z::tap(oz, z), ky = Y::tap(oy, y);
      if (kz < 0 || ky < 0) continue;
#pragma unroll
      for (int pair = 0; pair < X::chunk * X::tile; ++pair) {
        int kx = pair / X::tile, ox = pair % X::tile, x = X::input(ox, kx);
        if (x >= 0) visit(int3{ox, oy, oz}, int3{kx, ky, kz}, row.at[0][0][x]);
      }
    }
  });
}

// Numbers the tiles, which have V output channels. These share their inputs, unless the convolution
// is depthwise.
template <class Z_, class Y_, class X_, int V, bool HasOneInput, class Grid>
struct Tiles {
  Grid grid;
  int64 start[3];  // the first input of the first tile
  int64 inputs;    // of a group
  Divisor outputs;

  using Z = Z_;
  using Y = Y_;
  using X = X_;
  using Index = typename Grid::index;
  static constexpr int width = V;

  int input_count() const { return HasOneInput ? 1 : inputs; }

  Cell<3, Index> first_output(Cell<3, Index> tile) const {
    return {tile.n, tile.c * V, {tile.at[0] * Z::tile, tile.at[1] * Y::tile, tile.at[2] * X::tile}};
  }

  Cell<3, Index> first_input(Cell<3, Index> tile) const {
    return {
        tile.n,
        outputs.quotient(tile.c * V) * input_count(),
        {tile.at[0] * Z::tile_step + Index(start[0]), tile.at[1] * Y::tile_step + Index(start[1]),
         tile.at[2] * X::tile_step + Index(start[2])}};
  }
};
