// An optimizer's step on many parameters. `sum_gradients` accumulates, and sums squares. `advance`
// keeps the counts and the loss scale, and works out each parameter's rates. `update` applies them.
//
// `advance` is one block, with a thread for each parameter. The others have a block for each chunk.
#include "chunks.cuh"

// Times kShrink, no finite gradient has a square that overflows.
constexpr double kShrink = 0x1p-600;

template <int N>
struct Places {
  int at[N];
};

// The dtype in `table` is the gradient's, or the sum's if there is no gradient.
template <int N>
__global__ void sum_gradients(const __grid_constant__ Pointers<N> gradients,
                              const __grid_constant__ Pointers<N> sums, const int* summed,
                              double* squares, double* shrunk_squares, Scale,
                              const __grid_constant__ Table<N> table,
                              const __grid_constant__ Places<N> places) {
  int index = table.find();
  void *gradient = gradients.at[index], *sum = sums.at[index];
  bool has_begun = sum && summed[places.at[index]];
  double total = 0;
  each_share(table.entry[index], [&]<class S>(S share) {
    using T = typename S::T;
    using A = Wide<T>;
    constexpr int V = S::width;
    Values<A, V> g[S::packs] = {}, old[S::packs] = {};
#pragma unroll
    for (int k = 0; k < S::packs; ++k) {
      if (gradient) g[k] = load<V>(static_cast<const T*>(gradient) + share[k]);
      if (has_begun) old[k] = load<V>(static_cast<const A*>(sum) + share[k]);
    }
    A part = 0;
#pragma unroll
    for (int k = 0; k < S::packs; ++k) {
      for (int i = 0; i < V; ++i) {
        g[k][i] += old[k][i];
        part += g[k][i] * g[k][i];
      }
      if (sum && gradient) store(static_cast<A*>(sum) + share[k], g[k]);
    }
    total += part;
  });
  if (!squares) return;
  total = Team<false>::reduce(total, Add());
  double shrunk = total * kShrink * kShrink;
  if (total == infinity<double>()) {  // the same in every thread of the block
    total = shrunk = 0;
    each_share(table.entry[index], [&]<class S>(S share) {
      using T = typename S::T;
      for (int k = 0; k < S::packs; ++k) {
        auto g = sum ? load<S::width>(static_cast<const Wide<T>*>(sum) + share[k])
                     : load<S::width>(static_cast<const T*>(gradient) + share[k]);
        for (int i = 0; i < S::width; ++i) {
          double wide = g[i], small = wide * kShrink;
          total += wide * wide;
          shrunk += small * small;
        }
      }
    });
    total = Team<false>::reduce(total, Add());
    shrunk = Team<false>::reduce(shrunk, Add());
  }
  if (threadIdx.x == 0) {
    squares[blockIdx.x] = total;
    shrunk_squares[blockIdx.x] = shrunk;
  }
}

struct Setting {
  double share, weight_decay, momentum, beta2, eps;
  int place, is_given;
};

template <int N>
struct Settings {
  Setting at[N];
};

// Of several launches for one call, only the last changes what they all read.
struct Method {
  double clip_norm, least_scale, most_scale;
  int accumulate, patience, is_adam, is_decoupled, count, model_count, is_last, unused;
};

struct Counts {
  int accumulated, finite_steps, has_updated;
};

// The gradient is multiplied by both gains, whose product could underflow.
template <class A>
struct alignas(16) Rates {
  A gain, second_gain, decay, keep, momentum, first_share, beta2, second_share, root, eps, lr;
};

// In both precisions, because most GPUs are slow to convert from double.
struct Row {
  Rates<double> doubles;
  Rates<float> floats;
  int is_updated;

  template <class A>
  const Rates<A>& rates() const {
    if constexpr (same<A, double>) {
      return doubles;
    } else {
      return floats;
    }
  }
};
static_assert(sizeof(Row) == 160);

// The factors that multiply by `unit`, and then clip. A NaN passes into both.
inline double2 gains(double unit, double clip_norm, const double* squares) {
  if (clip_norm == 0) return {unit, 1};
  double plain = squares[0];
  if (plain < 1e30) return {unit * fmin(1.0, clip_norm / (unit * sqrt(plain) + 1e-6)), 1};
  bool fits = plain < infinity<double>();
  double root = sqrt(clip_norm / sqrt(fits ? plain : squares[1])) * (fits ? 1 : 0x1p-300);
  return root * root >= unit ? double2{unit, 1} : double2{root, root};
}

inline double power(double base, int exponent) {
  double result = 1;
  for (; exponent; exponent /= 2, base *= base) {
    if (exponent % 2) result *= base;
  }
  return result;
}

template <class A>
inline Rates<A> rates_of(const Method& method, const Setting& own, double2 gain, double lr, int t) {
  lr *= own.share;
  return {A(gain.x),
          A(gain.y),
          A(method.is_decoupled ? 0 : own.weight_decay),
          A(method.is_decoupled ? 1 - lr * own.weight_decay : 1),
          A(own.momentum),
          A(1 - own.momentum),
          A(own.beta2),
          A(1 - own.beta2),
          A(sqrt(1 - power(own.beta2, t))),
          A(own.eps),
          A(method.is_adam ? lr / (1 - power(own.momentum, t)) : lr)};
}

template <int N, class Number>
__global__ void __launch_bounds__(N)
    advance(Number lr, const double* squares, int* steps, int* summed, Counts* counts, float* scale,
            Row* rows, Scale, const __grid_constant__ Method method,
            const __grid_constant__ Settings<N> settings) {
  Counts old = *counts;
  double factor = scale ? *scale : 1;
  bool is_due = old.accumulated + 1 >= method.accumulate;
  bool is_finite = !scale || isfinite(squares[1]);
  if (threadIdx.x < method.count) {
    Setting own = settings.at[threadIdx.x];
    int terms = summed ? summed[own.place] += own.is_given : 1;
    Row& row = rows[threadIdx.x];
    row.is_updated = is_due && is_finite && terms;
    if (is_due && is_finite && terms) {
      int t = ++steps[own.place];
      double2 gain = gains(1 / (method.accumulate * factor), method.clip_norm, squares);
      row.doubles = rates_of<double>(method, own, gain, number(lr), t);
      row.floats = rates_of<float>(method, own, gain, number(lr), t);
    }
  }
  if (!method.is_last) return;
  __syncthreads();
  if (is_due && summed) {
    for (int place = threadIdx.x; place < method.model_count; place += N) summed[place] = 0;
  }
  if (threadIdx.x == 0) {
    int streak = old.finite_steps;
    if (is_due && scale) {
      streak = is_finite ? streak + 1 : 0;
      factor *= streak >= method.patience ? 2 : is_finite ? 1 : 0.5;
      *scale = fmin(fmax(factor, method.least_scale), method.most_scale);
    }
    *counts = {is_due ? 0 : old.accumulated + 1, streak % method.patience, is_due && is_finite};
  }
}

template <int Moments, class A>
inline void step(const Rates<A>& r, bool nesterov, A& p, A g, A& m, A& v) {
  g = g * r.gain * r.second_gain;
  if (r.decay != 0) g += r.decay * p;
  if constexpr (Moments == 2) {
    p *= r.keep;
    m += r.first_share * (g - m);
    v = r.beta2 * v + r.second_share * g * g;
    g = m / (sqrt(v) / r.root + r.eps);
  } else if constexpr (Moments == 1) {
    m = r.momentum * m + g;
    g = nesterov ? g + r.momentum * m : m;
  }
  p -= r.lr * g;
}

template <int N, int Moments>
__global__ void update(const __grid_constant__ Pointers<N> parameters,
                       const __grid_constant__ Pointers<N> gradients,
                       const __grid_constant__ Pointers<N> masters,
                       const __grid_constant__ Pointers<N> firsts,
                       const __grid_constant__ Pointers<N> seconds, const Row* rows, Scale,
                       int64 nesterov, int64 may_skip, const __grid_constant__ Table<N> table) {
  int index = table.find();
  if (may_skip && !rows[index].is_updated) return;
  each_share(table.entry[index], [&]<class S>(S share) {
    using T = typename S::T;
    using A = Wide<T>;
    constexpr int V = S::width;
    constexpr bool has_master = sizeof(T) == 2;
    auto parameter = static_cast<T*>(parameters.at[index]);
    auto master = static_cast<A*>(masters.at[index]);
    auto first = static_cast<A*>(firsts.at[index]), second = static_cast<A*>(seconds.at[index]);
    Values<A, V> p[S::packs], g[S::packs], exact[S::packs], m[S::packs], v[S::packs];
#pragma unroll
    for (int k = 0; k < S::packs; ++k) {
      p[k] = load<V>(parameter + share[k]);
      if constexpr (has_master) exact[k] = load<V>(master + share[k]);
      if constexpr (Moments > 0) m[k] = load<V>(first + share[k]);
      if constexpr (Moments > 1) v[k] = load<V>(second + share[k]);
    }
    auto load_gradients = [&]<class G>(const G* gradient) {
#pragma unroll
      for (int k = 0; k < S::packs; ++k) g[k] = load<V>(gradient + share[k]);
    };
    if (has_master && table.entry[index].is_mixed) {
      load_gradients(static_cast<const A*>(gradients.at[index]));
    } else {
      load_gradients(static_cast<const T*>(gradients.at[index]));
    }
    Rates<A> rates = rows[index].template rates<A>();
#pragma unroll
    for (int k = 0; k < S::packs; ++k) {
      for (int i = 0; i < V; ++i) {
        if constexpr (has_master) p[k][i] = exact_value<T>(p[k][i], exact[k][i]);
        step<Moments>(rates, nesterov, p[k][i], g[k][i], m[k][i], v[k][i]);
      }
      store(parameter + share[k], p[k]);
      if constexpr (has_master) store(master + share[k], p[k]);
      if constexpr (Moments > 0) store(first + share[k], m[k]);
      if constexpr (Moments > 1) store(second + share[k], v[k]);
    }
  });
}
