// The gradient of the images of grid_sample, where an image has few points.
//
// A block has a run of the packed dx, as float32 sums in shared memory. Its threads go through all
// the points of that image, and list those that may touch the run. They then divide the listed
// points and their channels, add with shared atomics, and at last write each cell once.
#include "ptx_launch.cuh"
#include "stencil.cuh"

constexpr int kThreads = 512, kListed = 4096;

struct alignas(16) List {
  int count;
  uint16 points[kListed];
};

// A tile has several whole planes, or some cells of one, or some cells with all their channels.
struct Tiles {
  int64 points, channels, cells;  // of an image
  int64 dy_stride, channel_stride, cell_stride;
  int64 tile_cells;
  Divisor tile_channels, along_cells, along_channels;
};

// Whether a point's outermost coordinate lets some tap have an offset from `low` up to `high`.
template <class S, class Index>
inline bool may_touch(const S& sampler, typename S::Coordinate outermost, Index low, Index high) {
  constexpr int a = S::dims - 1;
  typename S::Coordinate point[S::dims] = {};
  point[a] = outermost;
  Stencil<S, Index> stencil(sampler, point, 1);
  Index first = stencil.place(a, 0), last = first, stride = sampler.side[a].stride;
  for (int k = 1; k < S::taps; ++k)
    first = min(first, stencil.place(a, k)), last = max(last, stencil.place(a, k));
  first = max(first, Index(0)), last = min(last, stencil.size(a) - 1);
  return first <= last && first * stride < high && (last + 1) * stride > low;
}

// The walk is as in grid_sample.cu. dx starts on a pack of V. The kernel `Overlaps` one that shares
// none of its results, and has itself waited for all before it.
template <class T, class S, Blend blend, int V, int Rank, class Index, bool Overlaps>
__global__ void __launch_bounds__(kThreads)
    by_tiles(const T* dy, const typename S::Coordinate* grid, T* dx, Scale scale, S sampler,
             Walk<Rank, 4> points, Tiles tiles) {
  extern __shared__ float4 memory[];
  auto& list = *reinterpret_cast<List*>(memory);
  int n = blockIdx.x;
  Index first_cell = tiles.along_cells.peel(n) * Index(tiles.tile_cells);
  Index first_channel = tiles.along_channels.peel(n) * Index(tiles.tile_channels.value);
  int cells = min(Index(tiles.cells) - first_cell, Index(tiles.tile_cells));
  int channels = min(Index(tiles.channels) - first_channel, Index(tiles.tile_channels.value));
  Index low = first_cell * Index(tiles.cell_stride), high = low + cells * Index(tiles.cell_stride);
  Index start = n * Index(tiles.channels * tiles.cells) + low;
  start += first_channel * Index(tiles.channel_stride);

  // The sums lie as far into a pack as their cells do.
  float* packs = reinterpret_cast<float*>(&list + 1);
  int before = start & (V - 1), end = before + cells * channels;
  for (int i = threadIdx.x * V; i < end; i += kThreads * V) store(packs + i, Values<float, V>());
  if (!Overlaps) wait_for_turn();

  for (Index done = 0; done < Index(tiles.points); done += kListed) {
    int count = min(Index(tiles.points) - done, Index(kListed));
    auto offsets = [&](int i) { return points.offsets(n * Index(tiles.points) + done + i); };
    if (threadIdx.x == 0) list.count = 0;
    __syncthreads();
    // No test lies between the loads, so they are in flight together.
    typename S::Coordinate found[kListed / kThreads];
#pragma unroll
    for (int j = 0; j < kListed / kThreads; ++j) {
      int i = min(j * kThreads + int(threadIdx.x), count - 1);
      found[j] = grid[offsets(i)[2] + (S::dims - 1) * Index(sampler.grid_stride)];
    }
#pragma unroll
    for (int j = 0; j < kListed / kThreads; ++j) {
      int i = j * kThreads + threadIdx.x;
      if (i < count && may_touch(sampler, found[j], low, high))
        list.points[atomicAdd(&list.count, 1)] = i;
    }
    __syncthreads();
    int items = list.count * int(tiles.tile_channels.value);
    for (int item = threadIdx.x; item < items; item += kThreads) {
      int which = item, c = tiles.tile_channels.peel(which);
      if (c >= channels) continue;
      auto base = offsets(list.points[which]);
      float slope = widen(dy[base[0] + (first_channel + c) * Index(tiles.dy_stride)]);
      float* sums = packs + (before + c * int(tiles.channel_stride));
      Stencil<S, Index>(sampler, grid + base[2]).for_each([&](auto tap) {
        if (tap.is_inside && tap.offset >= low && tap.offset < high)
          atomicAdd(sums + int(tap.offset - low), tap.weight * slope);
      });
    }
    __syncthreads();
  }

  T* target = dx + (start - before);
  for (int i = threadIdx.x * V; i < end; i += kThreads * V) {
    if (i >= before && i + V <= end) {
      scale.store<blend>(target + i, load<V>(packs + i));
    } else {
      for (int j = max(i, before); j < min(i + V, end); ++j)
        scale.store<blend>(target + j, load<1>(packs + j));
    }
  }
  // Later kernels wait only for this one, so it must not end before the one that it overlaps.
  if (Overlaps && blockIdx.x == gridDim.x - 1) wait_for_earlier_kernels();
}
