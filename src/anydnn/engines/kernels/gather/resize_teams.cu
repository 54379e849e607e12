// Resizes images, or gives the gradient of that, where the cells are long sums.
//
// A team as in teams.cuh has one cell of what is written, and its lanes are laid over the axes of
// the sum. It takes `Planes` packs of channels, which share the work of finding the weights.
#include "images.cuh"
#include "ptx_launch.cuh"
#include "stretch.cuh"
#include "teams.cuh"

template <class S, int Rank>
struct Axes {
  struct {
    S stretch;
    int64 lanes, inner_lanes;  // a team's on this axis, and on all later ones: powers of two
  } axis[Rank];
};

// A lane's terms of one cell along an axis.
template <class A, class Index>
struct Share {
  Index cell, first, end;
  A factor;
};

// A lane's part of the sum over the axes from `Along` on. read(offset, is_wanted) gives the values
// of a term, or zeros so that a weight of 0 meets no infinity. The terms may be many, and are added
// up as `Total`.
template <class Total, int Along, class S, int Rank, class A, class Index, class Read>
inline auto collect(const Axes<S, Rank>& axes, const Share<A, Index> (&shares)[Rank],
                    const Strides<Rank>& strides, Index offset, bool is_wanted, Read read) {
  if constexpr (Along == Rank) {
    return read(offset, is_wanted);
  } else {
    constexpr int kCount = sizeof(read(offset, true)) / sizeof(A);
    constexpr int kUnrolled = Along == Rank - 1 ? 2 : 1;
    const auto& share = shares[Along];
    Values<Total, kCount> sum = {};
#pragma unroll kUnrolled
    for (Index term = share.first; term < share.end; term += Index(axes.axis[Along].lanes)) {
      Index moved = offset + term * Index(strides.spatial[Along]);
      A weight = share.factor * axes.axis[Along].stretch.weight(share.cell, term);
      bool counts = is_wanted & (weight != 0);
      add_weighted(sum, weight,
                   collect<Total, Along + 1>(axes, shares, strides, moved, counts, read));
    }
    Values<A, kCount> rounded;
    for (int i = 0; i < kCount; ++i) rounded[i] = sum[i];
    return rounded;
  }
}

// Planes past the last channel read it again, and write nothing.
template <class In, class Out, Blend blend, int Planes, class Cells, class S, class Total,
          bool Across>
__global__ void __launch_bounds__(kBlock)
    by_teams(const In* __restrict__ source, Out* __restrict__ target, Scale scale, Cells cells,
             int64 channels, Axes<S, Cells::rank> axes, Strides<Cells::rank> source_strides,
             Strides<Cells::rank> target_strides) {
  using Index = typename Cells::index;
  using A = typename S::Weight;
  constexpr int V = Cells::width;
  wait_for_turn();
  Index number = Team<Across>::template item<Index>();
  bool live = number < Index(cells.count);
  auto cell = cells[live ? number : 0];
  cell.c *= Planes;
  Index last = Index(channels) - 1 - cell.c;
  Share<A, Index> shares[Cells::rank];
#pragma unroll
  for (int a = 0; a < Cells::rank; ++a) {
    const auto& axis = axes.axis[a];
    int mine = Team<Across>::lane() >> (__ffs(axis.inner_lanes) - 1) & (int(axis.lanes) - 1);
    Index at = cell.at[a], first = axis.stretch.first(at), end = axis.stretch.end(at);
    shares[a] = {at, first + mine, live ? end : 0, axis.stretch.shared_factor(at)};
  }
  auto read = [&](Index offset, bool is_wanted) {
    Values<A, Planes * V> values;
    for (int p = 0; p < Planes; ++p) {
      const In* address = source + (offset + min(Index(p), last) * Index(source_strides.c));
      auto pack = load_pack_if<V>(is_wanted, address, In()).widened();
      for (int v = 0; v < V; ++v) values[p * V + v] = pack[v];
    }
    return values;
  };
  auto sums =
      collect<Total, 0>(axes, shares, source_strides, cell.plane(source_strides), true, read);
  sums = Team<Across>::reduce_each(sums, Add());
  if (!live || Team<Across>::lane()) return;
#pragma unroll
  for (int p = 0; p < Planes; ++p) {
    Values<A, V> pack;
    for (int v = 0; v < V; ++v) pack[v] = sums[p * V + v];
    Index offset = cell.offset(target_strides) + min(Index(p), last) * Index(target_strides.c);
    if (p <= last) scale.store<blend>(target + offset, pack);
  }
}
