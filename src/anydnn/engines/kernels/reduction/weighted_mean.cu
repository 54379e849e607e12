// The sum of one row of terms over that of the next, by the threads of one block.
#include "ptx_launch.cuh"
#include "teams.cuh"

template <class A, class Out>
__global__ void __launch_bounds__(kBlock)
    weighted_mean(const A* terms, Out* y, A* count, Scale, int64 length) {
  wait_for_turn();
  auto sums = Values<A, 2>::all(0);
#pragma unroll 4
  for (int i = threadIdx.x; i < length; i += kBlock) {
    sums[0] += terms[i], sums[1] += terms[length + i];
  }
  sums = Team<false>::reduce_each(sums, Add());
  if (threadIdx.x) return;
  *y = narrow<Out>(sums[0] / sums[1]);
  if (count) *count = sums[1];
}
