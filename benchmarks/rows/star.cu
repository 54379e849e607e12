// A star-shaped stencil on a periodic cube, as a user would write it: a thread for each cell.
// `c` has the weight of the centre, and then of the cells at each distance from it.

struct Coefficients {
  float at[5];
};

template <int N>
__global__ void star(const float* __restrict__ u, float* __restrict__ v, Coefficients c) {
  int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  int z = blockIdx.z;
  auto at = [&](unsigned i, unsigned j, unsigned k) { return u[(i % N * N + j % N) * N + k % N]; };
  float sum = c.at[0] * at(z, y, x);
#pragma unroll
  for (int d = 1; d <= 4; ++d) {
    sum += c.at[d] * (at(z + d, y, x) + at(z + N - d, y, x) + at(z, y + d, x) +
                      at(z, y + N - d, x) + at(z, y, x + d) + at(z, y, x + N - d));
  }
  v[(z * N + y) * N + x] = sum;
}
