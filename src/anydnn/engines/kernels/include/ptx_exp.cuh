// The exponential of a softmax.
#pragma once

constexpr float kLog2E = 1.44269504f;

// Results below 2^-126 are 0.
inline float quick_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// As __expf, less the three instructions that keep results below 2^-126.
inline float quick_exp(float x) { return quick_exp2(x * kLog2E); }
