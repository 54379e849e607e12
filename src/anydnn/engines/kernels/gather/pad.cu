// Padding and its gradient.
//
// Threads follow the memory order of the tensor that is written, V neighbours to a cell. A thread
// takes `Count` cells that differ only along the first axis, so that they share the work on the
// other axes and their loads are in flight together. The gradient gathers from a cell's own place
// and from its copies in the padding.
#include "indexing.cuh"
#include "inputs.cuh"

enum class Mode { zeros, reflect, symmetric, replicate, circular };

// An axis of `size` cells, which are `padded` in all with their borders.
struct Axis {
  int64 size, before, padded;
  Divisor period;
  int64 lead;  // (-before) modulo the period
  Divisor threads;
  int64 read_stride, write_stride;

  // The input that a padded place holds. For a zero it is outside the input.
  template <Mode mode, class Index>
  Index source(Index place) const {
    Index n = size, i = place - Index(before);
    if (mode == Mode::zeros) return i;
    if (mode == Mode::replicate) return min(max(i, Index(0)), n - 1);
    place += Index(lead);
    Index phase = period.peel(place);
    if (mode == Mode::circular || phase < n) return phase;
    return Index(period.value) - phase - (mode == Mode::symmetric);
  }

  template <class Index>
  bool holds(Index i) const {
    return i >= 0 && i < Index(size);
  }

  // Calls visit(place) for each padded place that holds input i.
  template <Mode mode, class Index, class Visit>
  void for_each_copy(Index i, Visit visit) const {
    Index n = size, own = i + Index(before), end = padded;
    if constexpr (mode == Mode::zeros) {
      visit(own);
    } else if constexpr (mode == Mode::replicate) {
#pragma unroll 1
      for (Index place = i ? own : 0; place < (i < n - 1 ? own + 1 : end); ++place) visit(place);
    } else {
      // The places of the input's phase, and then those of its mirror image, are a period apart.
      Index step = period.value, mirror = step - i - (mode == Mode::symmetric);
      auto first = [&](Index phase) { return phase - Index(lead) + (phase < Index(lead)) * step; };
      Index next = mode != Mode::circular && mirror >= n && mirror < step ? first(mirror) : end;
#pragma unroll 1
      for (Index place = first(i); place < end;) {
        visit(place);
        place += step;
        if (place >= end) place = next, next = end;
      }
    }
  }
};

// The first axis is padded in the mode `outer`.
template <Mode outer, Mode mode, int Count, int Rank, class Index>
struct Borders {
  int64 threads;
  Axis axis[Rank];

  // Finds the thread's first cell, and returns its offset along all axes but the first.
  Index locate(Values<Index, Rank>& at) const {
    Index number = thread_number<Index>(), offset = 0;
#pragma unroll
    for (int a = Rank - 1; a; --a) {
      at[a] = axis[a].threads.peel(number);
      offset += at[a] * Index(axis[a].write_stride);
    }
    at[0] = number;
    return offset;
  }

  // The place of the thread's cell c along the first axis.
  Index place(const Values<Index, Rank>& at, int c) const {
    return at[0] + c * Index(axis[0].threads.value);
  }

  // Calls visit(offset) for each copy of a cell along all axes but the first.
  template <int A = 1, class Visit>
  void for_each_copy(const Values<Index, Rank>& at, Visit visit, Index offset = 0) const {
    if constexpr (A == Rank) {
      visit(offset);
    } else {
      axis[A].template for_each_copy<mode>(at[A], [&](Index place) {
        for_each_copy<A + 1>(at, visit, offset + place * Index(axis[A].read_stride));
      });
    }
  }
};

// `Filler` reads the constant of the padding from `value`, as in inputs.cuh, or is this.
struct Zero;

template <class Filler, class T, Blend blend, int V, Mode outer, Mode mode, int Count, int Rank,
          class Index>
__global__ void pad(const T* x, T* y, const void* value, Scale scale,
                    Borders<outer, mode, Count, Rank, Index> b) {
  if (thread_number<Index>() >= Index(b.threads)) return;
  const Axis& first = b.axis[0];
  Values<Index, Rank> at;
  y += b.locate(at);
  bool is_inside = true;
#pragma unroll
  for (int a = 1; a < Rank; ++a) {
    Index i = b.axis[a].template source<mode>(at[a]);
    is_inside &= mode != Mode::zeros || b.axis[a].holds(i);
    x += i * Index(b.axis[a].read_stride);
  }
  T fill = T();
  if constexpr (!same<Filler, Zero>) fill = narrow<T>(Filler::template read<1>(value, 0)[0]);
  Pack<T, V> packs[Count];
#pragma unroll
  for (int c = 0; c < Count; ++c) {
    Index i = first.source<outer>(b.place(at, c));
    packs[c] = load_pack_if<V>(is_inside && first.holds(i), x + i * Index(first.read_stride), fill);
  }
#pragma unroll
  for (int c = 0; c < Count; ++c) {
    Index place = b.place(at, c);
    T* target = y + place * Index(first.write_stride);
    if (place < Index(first.padded)) scale.store<blend>(target, packs[c].widened());
  }
}

template <class T, Blend blend, int V, Mode outer, Mode mode, int Count, int Rank, class Index>
__global__ void pad_backward(const T* dy, T* dx, Scale scale,
                             Borders<outer, mode, Count, Rank, Index> b) {
  if (thread_number<Index>() >= Index(b.threads)) return;
  const Axis& first = b.axis[0];
  Values<Index, Rank> at;
  dx += b.locate(at);
  Values<Wide<T>, V> sums[Count] = {};
  b.for_each_copy(at, [&](Index offset) {
    auto address = [&](Index place) { return dy + (offset + place * Index(first.read_stride)); };
    auto add = [&](int c, const Pack<T, V>& pack) {
      for (int v = 0; v < V; ++v) sums[c][v] += widen(pack.at[v]);
    };
    Pack<T, V> packs[Count];
#pragma unroll
    for (int c = 0; c < Count; ++c) {
      Index i = b.place(at, c);
      packs[c] = load_pack_if<V>(i < Index(first.size), address(i + Index(first.before)), T());
    }
#pragma unroll
    for (int c = 0; c < Count; ++c) {
      add(c, packs[c]);
      Index i = b.place(at, c);
      if (outer == Mode::zeros || i >= Index(first.size)) continue;
      first.for_each_copy<outer>(i, [&](Index place) {
        if (place != i + Index(first.before)) add(c, load_pack<V>(address(place)));
      });
    }
  });
#pragma unroll
  for (int c = 0; c < Count; ++c) {
    Index i = b.place(at, c);
    if (i < Index(first.size)) scale.store<blend>(dx + i * Index(first.write_stride), sums[c]);
  }
}
