// Blocks of a cluster that write into each other's shared memory. It needs compute capability 9.0.
#pragma once
#include "ptx.cuh"

// The same place in the shared memory of another block.
inline unsigned address_in_block(const void* pointer, int rank) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// Every thread of the cluster calls this.
inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive;\n barrier.cluster.wait;" ::: "memory");
}

// Counts the bytes that reach a block, a round at a time.
struct ClusterBarrier {
  unsigned long long state;

  // One thread calls this, before a `sync_cluster`.
  void open() {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(this)) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  // Writes to `place` in another block, and counts that in this barrier there.
  void send(int rank, uint4* place, uint4 words) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
        " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(address_in_block(place, rank)),
        "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(address_in_block(this, rank))
        : "memory");
  }

  // Every thread calls this once a round, and none starts a round before all have left the last.
  void receive(int round, unsigned bytes) {
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                   :
                   : "r"(shared_address(this)), "r"(bytes)
                   : "memory");
    }
    unsigned is_done;
    do {
      asm volatile(
          "{ .reg .pred p;\n"
          "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;\n"
          "selp.u32 %0, 1, 0, p; }"
          : "=r"(is_done)
          : "r"(shared_address(this)), "r"(round & 1)
          : "memory");
    } while (!is_done);
  }
};
