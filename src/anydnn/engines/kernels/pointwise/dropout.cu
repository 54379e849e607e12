// y = x * kept * gain, on any strides.
//
// One Philox call serves four neighbours on the last axis, so a thread takes a run along that
// axis. Its packs of V elements lie `Along` the run if that axis is also the fastest in memory.
// Otherwise, as for channels-last data, they lie across V runs, and the thread takes them all.
//
// `dropout_tiles` is for packed channels-last images whose runs or packs are not whole. A thread
// draws the bits of one channel of a tile. Its warp transposes them into shared memory, and then
// the block goes over the tile in memory order.
#include "indexing.cuh"
#include "inputs.cuh"
#include "philox.cuh"
#include "ptx_launch.cuh"

// The last axis, and the step in row-major position from one element of a pack to the next.
struct Run {
  int64 size, x_stride, y_stride, across;
};

// The walk gives a thread's offsets in x and y, its row-major position, and its last index.
// `Key` is the `Inputs` for the key's two words. A `Ragged` axis does not end with a whole pack.
template <class T, class Key, Blend blend, int V, bool Along, bool Ragged, int Length, int Rank,
          class Index>
__global__ void dropout(const T* x, Key key, T* y, Scale scale, Rate rate, Run run,
                        Walk<Rank, 4> walk) {
  wait_for_turn();
  constexpr int kStep = Along ? V : 1, kPacks = Length / kStep, kRuns = Along ? 1 : V;
  Index thread = thread_number<Index>();
  if (thread >= Index(walk.size)) return;
  auto at = walk.offsets(thread);
  Index left = Index(run.size) - at[3];
  auto generator = [&] {
    auto words = key.template read<uint64, 1>(Values<int, 2>{0, 1})[0];
    return Philox{words[0], words[1]};
  };
  if constexpr (Ragged) {
    if (left < Length) {
      uint32 kept = rate.kept<Length>(generator(), at[2]);
#pragma unroll 1
      for (int i = 0; i < left; ++i) {
        auto value = load<1>(x + (at[0] + i));
        value[0] *= rate.factor<Wide<T>>(kept, i);
        scale.store<blend>(y + (at[1] + i), value);
      }
      return;
    }
  }
  Pack<T, V> packs[kPacks];
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    if (p * kStep < left) packs[p] = load_pack<V>(x + (at[0] + p * kStep * Index(run.x_stride)));
  }
  Philox philox = generator();
  uint32 kept[kRuns];
#pragma unroll
  for (int r = 0; r < kRuns; ++r) kept[r] = rate.kept<Length>(philox, at[2] + r * run.across);
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    if (p * kStep >= left) break;
    auto values = packs[p].widened();
#pragma unroll
    for (int v = 0; v < V; ++v) {
      values[v] *= rate.factor<Wide<T>>(kept[Along ? 0 : v], Along ? p * V + v : p);
    }
    scale.store<blend>(y + (at[1] + p * kStep * Index(run.y_stride)), values);
  }
}

// A tile has up to 32 `cells` of one image by `width` channels: all of them, or whole packs.
struct Tiles {
  Divisor width, across, down;
  int channels, plane, cells, lead;  // up to `lead` words of a channel's first call are not its own
};

// Lane i gets bit i of each lane's word.
inline uint32 transposed(uint32 bits, int lane) {
  uint32 low = 0xffff;
#pragma unroll
  for (int gap = 16; gap; gap /= 2, low ^= low << gap) {
    const uint32 other = __shfl_xor_sync(~0u, bits, gap), own = lane & gap ? ~low : low;
    bits = bits & own | __funnelshift_l(other, other, lane & gap ? -gap : gap) & ~own;
  }
  return bits;
}

template <class T, class Key, Blend blend>
__global__ void __launch_bounds__(1024)
    dropout_tiles(const T* x, Key key, T* y, Scale scale, Rate rate, Tiles tiles) {
  wait_for_turn();
  constexpr int V = 8, kPacks = 4;
  __shared__ uint32 flags[1024 + 2];
  const int thread = threadIdx.x, lane = thread % 32, width = tiles.width.value;
  int image = blockIdx.x;
  const int channel = tiles.across.peel(image) * width, cell = tiles.down.peel(image) * tiles.cells;
  const int cells = min(tiles.cells, tiles.plane - cell), size = cells * width;
  const int start = (image * tiles.plane + cell) * tiles.channels + channel, skew = start % V;
  for (int i = thread; i < blockDim.x + 2; i += blockDim.x) flags[i] = 0;

  Pack<T, V> packs[kPacks];
  int offsets[kPacks];
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    const int first = (p * int(blockDim.x) + thread) * V - skew;
    int row = max(first, 0), column = tiles.width.peel(row);
    const bool is_whole = (first >= 0) & (first + V <= size) & (channel + column < tiles.channels);
    offsets[p] = is_whole ? start + row * tiles.channels + column : -1;
    packs[p] = load_pack_if<V>(is_whole, x + offsets[p], T());
  }
  // The elements before the first whole pack and after the last have a thread each.
  const int head = min(-skew & (V - 1), size);
  const int loose = thread < head ? thread : thread + (size - head) / V * V;
  const T stray = loose < size ? x[start + loose] : T();

  auto words = key.template read<uint64, 1>(Values<int, 2>{0, 1})[0];
  const Philox philox = {words[0], words[1]};
  const uint32 position = uint32(image * tiles.channels + channel + thread) * tiles.plane + cell;
  uint32 bits = 0;
#pragma unroll 1
  for (int i = 0; i < cells + tiles.lead; i += 8) {
    bits |= rate.kept<8>(philox, position / 4 * 4 + i) << i;
  }
  bits = transposed(thread < width ? bits >> position % 4 : 0, lane);
  __syncthreads();
  if (lane < cells) {
    const int place = skew + lane * width + thread - lane;
    atomicOr(flags + place / 32, bits << place % 32);
    atomicOr(flags + place / 32 + 1, __funnelshift_l(bits, 0, place));
  }
  __syncthreads();

  const uint8* bytes = reinterpret_cast<const uint8*>(flags);
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    const uint32 kept = bytes[p * blockDim.x + thread];
    auto values = packs[p].widened();
    for (int v = 0; v < V; ++v) values[v] *= rate.factor<Wide<T>>(kept, v);
    if (offsets[p] >= 0) scale.store<blend>(y + offsets[p], values);
  }
  if (loose < size) {
    auto value = widen(stray) * rate.factor<Wide<T>>(bytes[(skew + loose) / V], (skew + loose) % V);
    scale.store<blend>(y + start + loose, Values<Wide<T>, 1>::all(value));
  }
}
