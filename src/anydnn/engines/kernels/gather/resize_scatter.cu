// The gradient of a resize in which no two outputs read the same input.
//
// dx starts as zeros. A thread has one pack of dy, and writes its share to each cell that it read.
#include "images.cuh"
#include "ptx_launch.cuh"
#include "stretch.cuh"

// `S` is a Stretch of the forward pass.
template <int Along, class S, int Rank, class Index, class T, class A, int V>
inline void spread(const Values<S, Rank>& stretches, const Values<Index, Rank>& at, T* dx,
                   const Strides<Rank>& strides, const Values<A, V>& values) {
  if constexpr (Along == Rank) {
    store(dx, values);
  } else {
    const S& s = stretches[Along];
    A factor = s.shared_factor(at[Along]);
#pragma unroll 1
    for (Index i = s.first(at[Along]), end = s.end(at[Along]); i < end; ++i) {
      Values<A, V> share = {};
      A weight = factor * s.weight(at[Along], i);
      if (weight != 0) add_weighted(share, weight, values);
      spread<Along + 1>(stretches, at, dx + i * Index(strides.spatial[Along]), strides, share);
    }
  }
}

template <class T, class Cells, class S>
__global__ void scatter(const T* dy, T* dx, Scale, Cells cells, Values<S, Cells::rank> stretches,
                        Strides<Cells::rank> dy_strides, Strides<Cells::rank> dx_strides) {
  wait_for_turn();
  cells.mine([&](auto cell) {
    auto values = load<Cells::width>(dy + cell.offset(dy_strides));
    spread<0>(stretches, cell.at, dx + cell.plane(dx_strides), dx_strides, values);
  });
}
