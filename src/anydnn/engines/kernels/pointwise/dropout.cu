// y = x * kept * gain, on any strides.
//
// One Philox call serves four neighbours on the last axis, so a thread takes a run along that
// axis. Its packs of V elements lie `Along` the run if that axis is also the fastest in memory.
// Otherwise, as for channels-last data, they lie across V runs, and the thread takes them all.
#include "indexing.cuh"
#include "inputs.cuh"
#include "philox.cuh"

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
