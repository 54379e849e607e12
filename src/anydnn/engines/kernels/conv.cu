// Convolution's three passes by their definitions, for any geometry, strides and size.
//
// They are the last resort, and need no workspace. A thread makes one element of y or dx, and a
// block one element of dw.
#include "images.cuh"
#include "teams.cuh"

// The input and output channels of one group.
struct Group {
  Divisor inputs, outputs;
};

template <class T, Blend blend, class Grid, class Slide, int R = Grid::rank>
__global__ void conv(const T* x, const T* w, T* y, Scale scale, Grid cells, Slide window,
                     Group group, Strides<R> xs, Strides<R> ws, Strides<R> ys) {
  using Index = typename Grid::index;
  cells.mine([&](auto cell) {
    Index count = group.inputs.value, first = group.outputs.quotient(cell.c) * count;
    const T* image = x + (cell.n * Index(xs.n) + first * Index(xs.c));
    const T* filter = w + cell.c * Index(ws.n);
    Sum<Wide<T>> sum;
    window.for_each_input(cell.at, [&](auto tap, auto input) {
      const T *a = image + spatial_offset(input, xs), *b = filter + spatial_offset(tap, ws);
      for (Index c = 0; c < count; ++c) sum.add(widen(a[c * xs.c]) * widen(b[c * ws.c]));
    });
    scale.store<blend>(y + cell.offset(ys), Values<Wide<T>, 1>::all(sum.total));
  });
}

template <class T, Blend blend, class Grid, class Slide, int R = Grid::rank>
__global__ void conv_backward_data(const T* dy, const T* w, T* dx, Scale scale, Grid cells,
                                   Slide window, Group group, Strides<R> dys, Strides<R> ws,
                                   Strides<R> dxs) {
  using Index = typename Grid::index;
  cells.mine([&](auto cell) {
    Index which = cell.c, c = group.inputs.peel(which);
    Index count = group.outputs.value, first = which * count;
    const T* image = dy + (cell.n * Index(dys.n) + first * Index(dys.c));
    const T* filter = w + (first * Index(ws.n) + c * Index(ws.c));
    Sum<Wide<T>> sum;
    window.template for_each_output<true>(cell.at, [&](auto tap, auto output) {
      const T *a = image + spatial_offset(output, dys), *b = filter + spatial_offset(tap, ws);
      for (Index k = 0; k < count; ++k) sum.add(widen(a[k * dys.c]) * widen(b[k * ws.n]));
    });
    scale.store<blend>(dx + cell.offset(dxs), Values<Wide<T>, 1>::all(sum.total));
  });
}

// `weights` numbers the elements of dw, and `outputs` those of one channel of dy.
template <class T, Blend blend, class Grid, class Slide, int R = Grid::rank>
__global__ void __launch_bounds__(kBlock)
    conv_backward_filter(const T* dy, const T* x, T* dw, Scale scale, Grid weights, Grid outputs,
                         Slide window, Group group, Strides<R> dys, Strides<R> xs, Strides<R> dws) {
  using Index = typename Grid::index;
  for (int64 number = blockIdx.x; number < weights.count; number += gridDim.x) {
    auto weight = weights[Index(number)];
    Index channel = group.outputs.quotient(weight.n) * Index(group.inputs.value) + weight.c;
    Sum<Wide<T>> sum;
    for (Index o = threadIdx.x; o < Index(outputs.count); o += kBlock) {
      auto output = outputs[o], input = output;
      output.c = weight.n, input.c = channel;
      bool is_inside = true;
      for (int a = 0; a < R; ++a) {
        input.at[a] = window.input(a, output.at[a], weight.at[a]);
        is_inside &= window.is_inside(a, input.at[a]);
      }
      if (is_inside) sum.add(widen(dy[output.offset(dys)]) * widen(x[input.offset(xs)]));
    }
    auto total = Values<Wide<T>, 1>::all(Team<false>::reduce(sum.total, Add()));
    if (threadIdx.x == 0) scale.store<blend>(dw + weight.offset(dws), total);
  }
}
