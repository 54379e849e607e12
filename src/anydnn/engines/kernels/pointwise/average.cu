// A step of the moving averages of many tensors, with a block for each chunk.
#include "chunks.cuh"

template <int N, class Number>
__global__ void average(const __grid_constant__ Pointers<N> values,
                        const __grid_constant__ Pointers<N> masters,
                        const __grid_constant__ Pointers<N> averages, Number decay, const int* gate,
                        Scale, const __grid_constant__ Table<N> table) {
  if (gate && !*gate) return;
  int index = table.find();
  auto kept = number(decay), taken = 1 - kept;
  each_share(table.entry[index], [&]<class S>(S share) {
    using T = typename S::T;
    using A = Wide<T>;
    constexpr int V = S::width;
    auto master = sizeof(T) == 2 ? static_cast<const A*>(masters.at[index]) : nullptr;
    auto average = static_cast<A*>(averages.at[index]);
    Values<A, V> x[S::packs], exact[S::packs], old[S::packs];
#pragma unroll
    for (int k = 0; k < S::packs; ++k) {
      x[k] = load<V>(static_cast<const T*>(values.at[index]) + share[k]);
      old[k] = load<V>(average + share[k]);
      if (master) exact[k] = load<V>(master + share[k]);
    }
    A keep = kept, take = taken;
#pragma unroll
    for (int k = 0; k < S::packs; ++k) {
      for (int i = 0; i < V; ++i) {
        A from = old[k][i], to = master ? exact_value<T>(x[k][i], exact[k][i]) : x[k][i];
        // From the nearer end, which is then exact. An infinite constant stays as it is.
        A moved = keep > A(0.5) ? from + take * (to - from) : to - keep * (to - from);
        old[k][i] = to == from ? from : moved;
      }
      store(average + share[k], old[k]);
    }
  });
}
