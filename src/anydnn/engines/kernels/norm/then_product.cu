// Normalisation of a few rows, and then their product with a matrix.
//
// Every block normalises all the rows into shared memory, as in rows.cuh, which takes less than a
// launch. The first block also writes them out. Then each does its part as in few_rows.cuh.
#include "few_rows.cuh"
#include "ptx_launch.cuh"
#include "rows.cuh"

// `rows` has one axis, and each has `Lanes` threads.
template <class O, int V, int N, int Lanes, class Product>
__global__ void __launch_bounds__(kBlock, Product::kResident)
    then_product(O p, typename Product::Pointers pointers, Scale call, Constants k,
                 Walk<1, of::count> rows, ProductSizes n) {
  extern __shared__ uint4 room[];
  auto* normalized = reinterpret_cast<typename O::T*>(room);
  Product product(pointers, n);
  product.call_into_cache();
  each_pack<V, N>(blockIdx.x ? 0 : n.terms, [&](int, int column) {
    prefetch_if(p.scale, p.scale + column), prefetch_if(p.bias, p.bias + column);
  });
  int row = threadIdx.y;
  bool is_live = row < n.rows;
  auto at = rows.offsets(is_live ? row : 0);
  p.mean = p.spread = nullptr, p.variance = nullptr, p.running_mean = nullptr;  // for shorter code
  wait_for_turn();
  product.start();
  normalize_row<V, N, Lanes>(p, call, k, at, is_live, n.terms, [&](int column, auto values) {
    store(normalized + row * n.terms + column, values);
    if (blockIdx.x == 0) store(p.out + at[of::out] + column, values);
  });
  __syncthreads();
  product.multiply(normalized, n.terms, call);
}
