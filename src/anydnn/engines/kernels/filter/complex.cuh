// Complex numbers, with the arithmetic that a weighted sum needs.
#pragma once
#include "numbers.cuh"

template <class R>
struct alignas(8) Complex {
  R re, im;

  Complex() = default;
  Complex(R re, R im = 0) : re(re), im(im) {}
  template <class S>
  explicit Complex(Complex<S> z) : re(z.re), im(z.im) {}

  Complex operator+(Complex z) const { return {re + z.re, im + z.im}; }
  Complex operator-(Complex z) const { return {re - z.re, im - z.im}; }
  Complex operator/(R divisor) const { return {re / divisor, im / divisor}; }
  bool operator==(Complex z) const { return re == z.re && im == z.im; }
};

using complex64 = Complex<float>;
using complex128 = Complex<double>;

template <class T>
constexpr bool is_complex = same<T, complex64> || same<T, complex128>;

template <class A>
A real_part(A);
template <class R>
R real_part(Complex<R>);

// That of a complex number's parts. Any other type stays.
template <class A>
using Part = decltype(real_part(A()));

template <class A>
inline A add_product(A sum, A weight, A value) {
  return sum + weight * value;
}

template <class R>
inline Complex<R> add_product(Complex<R> sum, R weight, Complex<R> value) {
  return {sum.re + weight * value.re, sum.im + weight * value.im};
}

template <class R>
inline Complex<R> add_product(Complex<R> sum, Complex<R> weight, Complex<R> value) {
  return add_product(add_product(sum, weight.re, value), weight.im, {-value.im, value.re});
}
