// Means and extremes along one axis, over windows too long for a tile.
//
// The padded axis is cut into segments of kSegment cells, and a thread takes one. `totals` reduces
// each segment. Another filter, on that shorter array, then reduces the whole segments that a
// segment's windows all hold. `ends` adds the cells on either side of them.
#include "windows.cuh"

constexpr int kSegment = 16;

// The walk gives offsets in x and in the totals, and the number of the segment.
template <class X, class A, Reduction kind, int Rank, class Index>
__global__ void totals(const X* x, A* totals, Scale, A cval, Axis axis, Walk<Rank, 3> walk) {
  Index number = thread_number<Index>();
  if (number >= Index(walk.size)) return;
  auto at = walk.offsets(number);
  Index first = at[2] * kSegment - Index(axis.before);
  A total = neutral<kind, A>();
  axis.with_cells(x + at[0], first, Index(kSegment), cval, [&](auto cell) {
#pragma unroll
    for (int k = 0; k < kSegment; ++k) total = combine<kind>(total, cell(k));
  });
  totals[at[1]] = total;
}

// The walk gives offsets in x, in the cores and in y, and the number of the segment.
template <class X, class Y, class A, Reduction kind, int Rank, class Index>
__global__ void ends(const X* x, const A* cores, Y* y, Scale, A cval, Axis axis, Finish finish,
                     Walk<Rank, 4> walk) {
  Index number = thread_number<Index>();
  if (number >= Index(walk.size)) return;
  auto at = walk.offsets(number);
  Index first = at[3] * kSegment, length = axis.taps;
  auto results = Values<A, kSegment>::all(neutral<kind, A>());
  axis.with_cells(x + at[0], first - Index(axis.before), length + kSegment - 1, cval,
                  [&](auto cell) {
                    A core = combine<kind>(cores[at[1]], cell(kSegment - 1));
                    for (Index k = length - length % kSegment; k < length; ++k)
                      core = combine<kind>(core, cell(k));
                    add_windows<kind>(results, core, length, cell);
                  });
#pragma unroll
  for (int i = 0; i < kSegment; ++i) {
    if (first + i < Index(axis.outputs)) {
      y[at[2] + (first + i) * Index(axis.y_stride)] = finish.element<Y, kind>(results[i]);
    }
  }
}
