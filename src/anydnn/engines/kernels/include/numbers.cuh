// Element types, and moving several elements at a time between memory and arithmetic.
#pragma once
#include "ptx.cuh"

using int8 = signed char;
using int16 = short;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;

struct float16 {
  unsigned short bits;
};
struct bfloat16 {
  unsigned short bits;
};

template <class A, class B>
constexpr bool same = false;
template <class A>
constexpr bool same<A, A> = true;

// From memory to the type of arithmetic: 16-bit floats become float, and the rest stay.
template <class T>
inline T widen(T value) {
  return value;
}
inline float widen(float16 value) { return half_to_float(value.bits); }
inline float widen(bfloat16 value) { return __uint_as_float(unsigned(value.bits) << 16); }

template <class T>
using Wide = decltype(widen(T()));

// The step to float on the way to 16 bits. A double is rounded to odd, so that it makes no false
// tie, and the two steps round as one.
template <class A>
inline float single(A value) {
  if constexpr (same<A, double>) {
    float cut = __double2float_rz(value);
    return __uint_as_float(__float_as_uint(cut) | unsigned(cut != value));
  } else {
    return value;
  }
}

template <class T, class A>
inline T narrow(A value) {
  if constexpr (same<T, float16>) {
    return {float_to_half(single(value))};
  } else if constexpr (same<T, bfloat16>) {
    return {float_to_bfloat16(single(value))};
  } else {
    return T(value);
  }
}

template <class A>
inline A infinity() {
  return __uint_as_float(0x7f800000);
}

template <class A>
inline A not_a_number() {
  return __uint_as_float(0x7fffffff);
}

// It stands for -inf in a running peak, which could not be subtracted from itself.
template <class A>
inline A lowest_finite() {
  return same<A, double> ? -0x1.fffffffffffffp1023 : -0x1.fffffep127;
}

// A constant in both precisions, because most GPUs are slow to convert from double.
struct Real {
  double as_double;
  float as_float;

  template <class A>
  A as() const {
    return same<A, double> ? A(as_double) : A(as_float);
  }
};

// V values in registers.
template <class A, int V>
struct Values {
  A at[V];

  A& operator[](int i) { return at[i]; }
  const A& operator[](int i) const { return at[i]; }

  static Values all(A value) {
    Values values;
    for (int i = 0; i < V; ++i) values[i] = value;
    return values;
  }
};

// V neighbours in memory, aligned so that one instruction moves them.
template <class T, int V>
struct alignas(sizeof(T) * V < 16 ? sizeof(T) * V : 16) Pack {
  T at[V];

  Values<Wide<T>, V> widened() const {
    Values<Wide<T>, V> values;
    for (int i = 0; i < V; ++i) values[i] = widen(at[i]);
    return values;
  }

  template <class A>
  static Pack of(const Values<A, V>& values) {
    Pack pack;
    if constexpr (V > 1 && (same<T, float16> || same<T, bfloat16>)) {
      unsigned pairs[V / 2];
      for (int i = 0; i < V / 2; ++i) {
        float low = single(values[2 * i]), high = single(values[2 * i + 1]);
        pairs[i] = same<T, float16> ? floats_to_halves(low, high) : floats_to_bfloat16s(low, high);
      }
      memcpy(&pack, pairs, sizeof(pack));
    } else {
      for (int i = 0; i < V; ++i) pack.at[i] = narrow<T>(values[i]);
    }
    return pack;
  }
};

// The compiler splits a copy of a struct of small fields, but not one of these.
template <int Bytes>
struct Word {
  uint4 bits[Bytes / 16];
};
template <>
struct Word<8> {
  uint2 bits;
};
template <>
struct Word<4> {
  unsigned bits;
};
template <>
struct Word<2> {
  unsigned short bits;
};
template <>
struct Word<1> {
  uint8 bits;
};

template <int V, class T>
inline Pack<T, V> load_pack(const T* address) {
  auto word = *reinterpret_cast<const Word<sizeof(T) * V>*>(address);
  Pack<T, V> pack;
  memcpy(&pack, &word, sizeof(pack));
  return pack;
}

// A load with no branch around it, so that several are in flight together.
template <int V, class T>
inline Pack<T, V> load_pack_if(bool is_wanted, const T* address, T otherwise) {
  Pack<T, V> pack;
  for (int i = 0; i < V; ++i) pack.at[i] = otherwise;
  Word<sizeof(T) * V> word;
  memcpy(&word, &pack, sizeof(pack));
  if (is_wanted) word = *reinterpret_cast<const decltype(word)*>(address);
  memcpy(&pack, &word, sizeof(pack));
  return pack;
}

template <int V, class T>
inline void store_pack(T* address, const Pack<T, V>& pack) {
  Word<sizeof(T) * V> word;
  memcpy(&word, &pack, sizeof(pack));
  *reinterpret_cast<decltype(word)*>(address) = word;
}

template <int V, class T>
inline Values<Wide<T>, V> load(const T* address) {
  return load_pack<V>(address).widened();
}

template <int V, class T, class A>
inline void store(T* address, const Values<A, V>& values) {
  store_pack(address, Pack<T, V>::of(values));
}

enum class Blend { none, scale, accumulate };

// The call's alpha and beta. Every kernel gets them after its pointers.
struct Scale {
  double alpha, beta;

  template <Blend blend, int V, class T, class A>
  void store(T* address, Values<A, V> values) const {
    if constexpr (blend != Blend::none) {
      for (int i = 0; i < V; ++i) values[i] *= A(alpha);
    }
    if constexpr (blend == Blend::accumulate) {
      auto old = load<V>(address);
      for (int i = 0; i < V; ++i) values[i] += A(beta) * old[i];
    }
    ::store(address, values);
  }
};
