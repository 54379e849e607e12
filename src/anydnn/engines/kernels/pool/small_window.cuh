// A small window whose geometry is known when compiling, and the tiles that threads take of it.
//
// Axes of size 1 in front bring the spatial axes to three. A tile is `Run` outputs along the last,
// by C channels, and its values are numbered in that order. Every loop unrolls, so rows stay in
// registers, a value that several windows share is loaded once, and all loads are in flight
// together.
#pragma once
#include "images.cuh"
#include "integers.cuh"

// Output o and tap k meet input o * stride + reach(k).
template <int Size, int Stride, int Dilation, int Before>
struct Axis {
  static constexpr int size = Size, stride = Stride, before = Before;

  static constexpr int reach(int tap) { return tap * Dilation - Before; }

  // The first tap that is not in the padding before the input.
  template <class Index>
  static int first_tap(Index output) {
    return unsigned(max(Before - output * Stride, Index(0)) + Dilation - 1) / Dilation;
  }
};

constexpr int floor_divide(int a, int b) { return (a - (a % b + b) % b) / b; }

// One instruction moves `Places` neighbours along the last axis, with C channels of each.
template <int Rank, int C, int Places>
struct Image {
  int64 size[3];
  Strides<3> strides;

  template <class Index>
  bool has(const Cell<3, Index>& start, int step) const {
    auto is_inside = [&](int a, Index i) {
      if (a < 3 - Rank) return true;
      return is_below(i, Index(size[a]));
    };
    return is_inside(0, start.at[0]) && is_inside(1, start.at[1]) &&
           is_inside(2, start.at[2] + step);
  }

  template <class T, class Index>
  T* address(T* data, const Cell<3, Index>& start, int step) const {
    return Places > 1 ? data + start.offset(strides) + step
                      : data + (start.offset(strides) + step * Index(strides.spatial[2]));
  }

  // The places from `First` to `Last` along the row, counted from `start`, where a pack starts.
  template <int First, int Last, class T, class Index>
  auto read(const T* data, const Cell<3, Index>& start, T outside) const {
    Values<T, (Last - First + 1) * C> row;
#pragma unroll
    for (int step = First; step <= Last; ++step) {
      int head = floor_divide(step, Places) * Places;
      const T* from = address(data, start, step);
      T* to = &row[(step - First) * C];
      if (head < First || head + Places - 1 > Last) {
        auto pack = load_pack_if<C>(has(start, step), from, outside);
        for (int i = 0; i < C; ++i) to[i] = pack.at[i];
      } else if (step == head) {
        auto pack = load_pack_if<C * Places>(has(start, step), from, outside);
        for (int i = 0; i < C * Places; ++i) to[i] = pack.at[i];
      }
    }
    return row;
  }

  template <Blend blend, class T, class Index, class A, int N>
  void write(T* data, const Cell<3, Index>& start, const Values<A, N>& row, Scale scale) const {
#pragma unroll
    for (int step = 0; step < N / C; step += Places) {
      Values<A, C * Places> pack;
      for (int i = 0; i < C * Places; ++i) pack[i] = row[step * C + i];
      if (has(start, step)) scale.store<blend>(address(data, start, step), pack);
    }
  }
};

template <class D, class H, class W, int Run, class Grid>
struct Tiles {
  using Index = typename Grid::index;
  using Place = Cell<3, Index>;
  static constexpr int C = Grid::width, width = Run * C;

  Grid grid;
  int64 starts[3], ends[3];  // of the cells that a mean counts

  // Calls visit(the first output of this thread's tile), if it has one.
  template <class Visit>
  void mine(Visit visit) const {
    grid.mine([&](auto cell) {
      Place tile = {cell.n, cell.c};
      for (int a = 0; a < Grid::rank; ++a) tile.at[3 - Grid::rank + a] = cell.at[a];
      tile.at[2] *= Run;
      visit(tile);
    });
  }

  static constexpr int number(int d, int h, int w) { return (d * H::size + h) * W::size + w; }

  static int first_tap(const Place& tile, int step) {
    return number(D::first_tap(tile.at[0]), H::first_tap(tile.at[1]),
                  W::first_tap(tile.at[2] + step));
  }

  // The row-major number of the input at this tap, or -1 if that is padding.
  template <class Input>
  static Index index(const Input& input, const Place& tile, int step, unsigned tap) {
    Place place =
        moved(scaled(tile), D::reach(tap / (H::size * W::size)), H::reach(tap / W::size % H::size));
    place.at[2] += step * W::stride + W::reach(tap % W::size);
    Index row = place.at[0] * Index(input.size[1]) + place.at[1];
    return input.has(place, 0) ? row * Index(input.size[2]) + place.at[2] : -1;
  }

  // What the mean multiplies its sum by. `IsEven` says that every window counts all its taps.
  template <class A, bool IsEven>
  A share(const Place& tile, int step) const {
    auto cells = [&](auto axis, int a, Index output) {
      if (a < 3 - Grid::rank) return 1;
      Index start = output * axis.stride - axis.before;
      return int(min(start + axis.size, Index(ends[a])) - max(start, Index(starts[a])));
    };
    int count =
        cells(D(), 0, tile.at[0]) * cells(H(), 1, tile.at[1]) * cells(W(), 2, tile.at[2] + step);
    if (IsEven) return A(1) / (D::size * H::size * W::size);
    // An exact division has a branch, which would hold up the loads that follow it.
    return same<A, float> ? __fdividef(1, max(count, 1)) : A(1) / max(count, 1);
  }

  // Calls visit(tap, the input that it gives each value of the tile), in row-major order.
  template <class T, class Input, class Visit>
  static void for_each_tap(const T* x, const Input& input, const Place& tile, T outside,
                           Visit visit) {
    constexpr int kFirst = W::reach(0), kLast = (Run - 1) * W::stride + W::reach(W::size - 1);
#pragma unroll
    for (int tap = 0; tap < D::size * H::size; ++tap) {
      int d = tap / H::size, h = tap % H::size;
      Place start = moved(scaled(tile), D::reach(d), H::reach(h));
      auto row = input.template read<kFirst, kLast>(x, start, outside);
#pragma unroll
      for (int w = 0; w < W::size; ++w) {
        Pack<T, width> values;
#pragma unroll
        for (int i = 0; i < width; ++i) {
          values.at[i] = row[(i / C * W::stride + W::reach(w) - kFirst) * C + i % C];
        }
        visit(number(d, h, w), values);
      }
    }
  }

  // For a gradient, a tile owns the `stride` inputs from each of its outputs times the stride.
  // These are the outputs of a row, counted from the tile's first, whose windows meet them.
  static constexpr int first_output = -floor_divide(W::reach(W::size - 1), W::stride);
  static constexpr int last_output = (Run * W::stride - 1 + W::before) / W::stride;

  // Writes the gradient of the tile's inputs. read(start) loads the row of outputs there, and
  // returns add(sum, tap, i), which adds what value i of that row hands to that tap.
  template <Blend blend, class T, class Input, class Read>
  static void gather(T* dx, const Input& input, const Place& tile, Scale scale, Read read) {
    constexpr int kOwned = Run * W::stride;
#pragma unroll
    for (int own = 0; own < D::stride * H::stride; ++own) {
      auto sums = Values<Wide<T>, kOwned * C>::all(0);
#pragma unroll
      for (int tap = 0; tap < D::size * H::size; ++tap) {
        int d = tap / H::size, h = tap % H::size;
        int deeper = own / H::stride - D::reach(d), lower = own % H::stride - H::reach(h);
        if (deeper % D::stride || lower % H::stride) continue;
        auto add = read(moved(tile, deeper / D::stride, lower / H::stride));
#pragma unroll
        for (int w = 0; w < W::size; ++w) {
#pragma unroll
          for (int i = 0; i < (last_output - first_output + 1) * C; ++i) {
            int place = (first_output + i / C) * W::stride + W::reach(w);
            if (place >= 0 && place < kOwned) add(sums[place * C + i % C], number(d, h, w), i);
          }
        }
      }
      Place start = moved(scaled(tile), own / H::stride, own % H::stride);
      input.template write<blend>(dx, start, sums, scale);
    }
  }

  static Place scaled(Place place) {
    place.at[0] *= D::stride, place.at[1] *= H::stride, place.at[2] *= W::stride;
    return place;
  }

  static Place moved(Place place, int d, int h) {
    place.at[0] += d, place.at[1] += h;
    return place;
  }
};
