// A matrix product with few rows, and its epilogue. few_rows.cuh says how threads divide it.
#include "few_rows.cuh"
#include "ptx_launch.cuh"

template <class T, class Product>
__global__ void __launch_bounds__(kBlock, Product::kResident)
    few_rows(const T* x, typename Product::Pointers pointers, Scale scale, ProductSizes n) {
  Product product(pointers, n);
  product.call_into_cache();
  wait_for_turn();
  product.start();
  product.multiply(x, n.x_row, scale);
}
