// Local response normalisation and its gradient.
//
// A thread takes R neighbouring channels of W neighbouring pixels, and reads the channels around
// them too. With `Along`, channels follow each other in memory and R of them make a pack;
// otherwise W pixels do. A short window is a template argument, and its inputs stay in registers.
#include "indexing.cuh"

constexpr int kBlock = 256, kLong = -1;

struct Response {
  int64 channels, before, after;
  Real weight, beta, k;
  int64 stride[3];  // from channel to channel, in each tensor
};

inline double power(double base, double exponent) { return pow(base, exponent); }
inline float power(float base, float exponent) { return __powf(base, exponent); }

template <class Element, bool Along, int Channels, int Pixels, int Before, int After, class Index>
struct Tile {
  using T = Element;
  using A = Wide<T>;
  using Line = Values<A, Pixels>;
  using Position = Index;
  static constexpr int R = Channels, W = Pixels;
  static constexpr bool is_long = Before == kLong;

  // The channels from `Low` before a thread's first to `High` after its last; zeros outside.
  template <int Low, int High>
  struct Strip {
    static constexpr int kEach = Along ? R : 1;
    static constexpr int kFirst = is_long ? 0 : (Low + kEach - 1) / kEach;
    static constexpr int kCount = is_long ? 1 : kFirst + (R + High + kEach - 1) / kEach;

    Pack<T, kEach * W> packs[kCount];
    const T* start;
    Index stride, channel, channels;

    bool has(Index c) const { return channel + c >= 0 && channel + c < channels; }

    void read(const T* address, Index step, Index first, Index count) {
      start = address, stride = Along ? 1 : step, channel = first, channels = count;
#pragma unroll
      for (int i = 0; i < (is_long ? 0 : kCount); ++i) {
        int c = (i - kFirst) * kEach;
        packs[i] = has(c) ? load_pack<kEach * W>(start + c * stride) : Pack<T, kEach * W>{};
      }
    }

    Line operator[](Index c) const {
      if constexpr (is_long) return has(c) ? load<W>(start + c * stride) : Line::all(0);
      Line line;
      int place = c + kFirst * kEach;
      for (int w = 0; w < W; ++w) line[w] = widen(packs[place / kEach].at[place % kEach + w]);
      return line;
    }
  };
  using Near = Strip<Before, After>;
  using Mirrored = Strip<After, Before>;
  using Far = Strip<Before + After, Before + After>;

  static Index before(const Response& r) { return is_long ? r.before : Before; }
  static Index after(const Response& r) { return is_long ? r.after : After; }

  template <class X>
  static Line base(const X& x, Index c, const Response& r) {
    Line sum = Line::all(0);
#pragma unroll
    for (Index i = -before(r); i <= after(r); ++i) {
      Line line = x[c + i];
      for (int w = 0; w < W; ++w) sum[w] += line[w] * line[w];
    }
    for (int w = 0; w < W; ++w) sum[w] = r.k.as<A>() + r.weight.as<A>() * sum[w];
    return sum;
  }

  template <Blend blend, class X>
  static void write(Scale call, T* address, Index stride, const X& x, const Line (&lines)[R]) {
    if constexpr (Along) {
      Values<A, R> values;
      for (int c = 0; c < R; ++c) values[c] = lines[c][0];
      call.store<blend>(address, values);
    } else {
#pragma unroll
      for (int c = 0; c < R; ++c) {
        if (x.has(c)) call.store<blend>(address + c * stride, lines[c]);
      }
    }
  }
};

// The walk's columns are the tensors, then the first channel.
template <class Mine, Blend blend, int Rank>
__global__ void __launch_bounds__(kBlock) forward(const typename Mine::T* x, typename Mine::T* y,
                                                  Scale call, Response r, Walk<Rank, 3> tiles) {
  using Index = typename Mine::Position;
  Index tile = thread_number<Index>();
  if (tile >= Index(tiles.size)) return;
  auto at = tiles.offsets(tile);
  typename Mine::Near xs;
  xs.read(x + at[0], r.stride[0], at[2], r.channels);
  auto beta = r.beta.as<typename Mine::A>();
  typename Mine::Line lines[Mine::R];
#pragma unroll
  for (int c = 0; c < Mine::R; ++c) {
    auto base = Mine::base(xs, c, r);
    lines[c] = xs[c];
    for (int w = 0; w < Mine::W; ++w) lines[c][w] *= power(base[w], -beta);
  }
  Mine::template write<blend>(call, y + at[1], r.stride[1], xs, lines);
}

// dx = dy * gain - 2 * weight * beta * x * (the sum of dy * x * gain / base over the windows that
// hold this channel), where gain = base ^ -beta.
template <class Mine, Blend blend, int Rank>
__global__ void __launch_bounds__(kBlock)
    backward(const typename Mine::T* x, const typename Mine::T* dy, typename Mine::T* dx,
             Scale call, Response r, Walk<Rank, 4> tiles) {
  using Index = typename Mine::Position;
  using A = typename Mine::A;
  Index tile = thread_number<Index>();
  if (tile >= Index(tiles.size)) return;
  auto at = tiles.offsets(tile);
  typename Mine::Far xs;
  typename Mine::Mirrored dys;
  xs.read(x + at[0], r.stride[0], at[3], r.channels);
  dys.read(dy + at[1], r.stride[1], at[3], r.channels);
  A beta = r.beta.as<A>(), factor = -2 * r.weight.as<A>() * beta;
  typename Mine::Line lines[Mine::R] = {};
#pragma unroll
  for (Index j = -Mine::after(r); j < Mine::R + Mine::before(r); ++j) {
    auto base = Mine::base(xs, j, r), direct = dys[j], shared = xs[j];
    for (int w = 0; w < Mine::W; ++w) {
      direct[w] *= power(base[w], -beta);
      shared[w] = xs.has(j) ? factor * shared[w] * direct[w] * power(base[w], A(-1)) : 0;
    }
#pragma unroll
    for (int c = 0; c < Mine::R; ++c) {
      if (c < j - Mine::before(r) || c > j + Mine::after(r)) continue;
      auto own = xs[c];
      for (int w = 0; w < Mine::W; ++w)
        lines[c][w] += own[w] * shared[w] + (c == j ? direct[w] : 0);
    }
  }
  Mine::template write<blend>(call, dx + at[2], r.stride[2], xs, lines);
}
