// The instructions of compute capability 9.0: barriers in shared memory, TMA and
// warpgroup matrix products.
#pragma once
#include "numbers.cuh"
#include "ptx_cluster.cuh"
#include "ptx_launch.cuh"

// True in one lane of the warp. Under it, the compiler keeps values in uniform registers.
inline bool is_elected() {
  unsigned elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

inline void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(warpgroup + 1) : "memory");
}

// A phase ends when all arrivals have come, and all the bytes that they announced.
struct Barrier {
  uint64 state;

  void set_up(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                 : "memory");
  }

  void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  // For the end of the latest phase with this parity. Before phase 0, parity 1 counts as ended.
  void wait(int parity) {
    unsigned has_ended;
    do {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
          : "=r"(has_ended)
          : "r"(shared_address(this)), "r"(parity)
          : "memory");
    } while (!has_ended);
  }
};

// A tensor of five axes, the innermost first, that is copied a box at a time. Outside the tensor,
// a box reads zeros and writes nothing.
struct alignas(64) TensorMap {
  uint64 opaque[16];

  using Corner = Values<int, 5>;

  void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  // Into the L2 cache, which stays right whoever writes the tensor afterwards.
  void prefetch(Corner at) const {
    asm volatile(
        "cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(this),
        "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]));
  }

  void load(Corner at, unsigned to, Barrier& barrier) const {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%6], [%0, {%1, %2, %3, %4, %5}], [%7];" ::"l"(this),
        "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(to),
        "r"(shared_address(&barrier))
        : "memory");
  }

  void store(Corner at, unsigned from) const {
    asm volatile(
        "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];"
        "cp.async.bulk.commit_group;" ::"l"(this),
        "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(from)
        : "memory");
  }
};

// Puts this thread's writes to shared memory before later work of TMA.
inline void show_to_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Until this thread's stores of boxes have read their shared memory.
inline void wait_for_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Four 8x8 matrices of 16-bit values, in the layout of a product's sums. Each lane names one row.
template <class T>
inline Pack<T, 8> load_matrices(unsigned row) {
  unsigned r[4];
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(row));
  Pack<T, 8> pack;
  memcpy(&pack, r, sizeof(pack));
  return pack;
}

template <class T>
inline void store_matrices(unsigned row, const Pack<T, 8>& pack) {
  unsigned r[4];
  memcpy(r, &pack, sizeof(pack));
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(r[0]),
               "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(row));
}

// Describes a matrix in shared memory that has swizzled rows of 128 bytes. A transposed one that is
// wider than a row goes on in panels of `Height` rows.
template <int Height = 64>
inline uint64 matrix_at(unsigned address) {
  constexpr uint64 kPanel = Height * 128, kEightRows = 8 * 128, kSwizzled = 1;
  return (address & 0x3ffff) >> 4 | kPanel >> 4 << 16 | kEightRows >> 4 << 32 | kSwizzled << 62;
}

inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
inline void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving a use of `sum` into the time when a product owns it.
inline void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_32 NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_48 NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_64 NAMES_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define PRODUCT_OF(type, n, operands, ...)                                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " " operands ";" \
               : __VA_ARGS__                                                                    \
               : "l"(a), "l"(b), "n"(int(kAdds)), "n"(int(kTransposed)))
#define PRODUCT(n, names, a, b, adds, transposed, ...)                                       \
  if constexpr (N == n && same<T, float16>)                                                  \
    PRODUCT_OF("f16", n, "{" names "}," a "," b "," adds ",1,1,0," transposed, __VA_ARGS__); \
  if constexpr (N == n && same<T, bfloat16>)                                                 \
  PRODUCT_OF("bf16", n, "{" names "}," a "," b "," adds ",1,1,0," transposed, __VA_ARGS__)

// Starts sums += a (64, 16) times b (16, N), whose rows in memory run along N if `kTransposed`.
// Unless it `kAdds`, the old sums are ignored.
//
// Warp w has rows 16 w to 16 w + 15. In it, sums[i] of lane l is at row l / 4 + 8 * (i / 2 % 2)
// and column 8 * (i / 4) + 2 * (l % 4) + i % 2.
template <class T, int N, bool kTransposed, bool kAdds = true>
inline void multiply_add(float (&sums)[N / 2], uint64 a, uint64 b) {
  static_assert(N == 32 || N == 64 || N == 128);
  PRODUCT(32, NAMES_16, "%16", "%17", "%18", "%19", SUMS_16(0));
  PRODUCT(64, NAMES_32, "%32", "%33", "%34", "%35", SUMS_32(0));
  PRODUCT(128, NAMES_64, "%64", "%65", "%66", "%67", SUMS_32(0), SUMS_32(32));
}
