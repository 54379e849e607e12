// Launches that overlap the end of the kernel before them, from compute capability 9.0 on.
// `STARTS_LATE` is set where such a kernel gets a plain launch after all.
#pragma once

// Until this returns, earlier kernels in the stream may still be reading and writing memory.
inline void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900 && !defined(STARTS_LATE)
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900 && !defined(STARTS_LATE)
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// For a kernel that starts early only to hide the time that a launch takes.
inline void wait_for_turn() { wait_for_earlier_kernels(), let_next_kernel_start(); }
