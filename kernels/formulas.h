// Formulas: the user's own arithmetic on each voxel. They ride along with a read.
//
// A formula is a list of operations. Its values are numbered: first the voxels that it reads, then its numbers and
// statistics, then the result of each operation in turn. The last one is the formula's result.

template <int Index, class First, class... Rest> BOTH auto nth_value(First first, Rest... rest) {
  if constexpr (Index == 0) return first;
  else return nth_value<Index - 1>(rest...);
}

// `Operation` on the values with the numbers `Operands`, each taken as a T.
template <class Operation, class T, int... Operands> struct Do {
  template <class... Values> static BOTH auto on(Values... values) {
    return Operation::of((T)nth_value<Operands>(values...)...);
  }
};

// A function for Map, or for Evaluate.
template <class First, class... Rest> struct Formula {
  template <class... Values> static BOTH auto on(Values... values) {
    if constexpr (sizeof...(Rest) == 0) return First::on(values...);
    else return Formula<Rest...>::on(values..., First::on(values...));
  }
  BOTH auto bind(Bases, int) const {
    return [](auto... values) { return on(values...); };
  }
};

// Gives the function `next` one more value: a number for all channels (N = 1), or one for each.
template <class T, int N, class Next> struct WithNumber {
  T values[N];
  Next next;
  BOTH auto bind(Bases bases, int c) const {
    return [f = next.bind(bases, c), number = values[N == 1 ? 0 : c]](auto... x) { return f(x..., number); };
  }
};

// The same for a member of a Summary. `places` count doubles from `data`.
template <int N, class Data, class Next> struct WithStatistic {
  int places[N];
  Data data;
  Next next;
  BOTH auto bind(Bases bases, int c) const {
    double found = data.template as<const double>(bases)[places[N == 1 ? 0 : c]];
    return [f = next.bind(bases, c), found](auto... x) { return f(x..., found); };
  }
};

// A node for a formula over several channels or images. Each Operand reads one, and Evaluate ends the chain.
template <class T, int N, class In, class Next> struct Operand {
  int channels[N];
  In in;
  Next next;

  template <class V, class... Lanes> BOTH void read(Bases bases, const Line& line, V* v, const Lanes*... earlier) const {
    T own[RUN];
    Line inner = line;
    inner.c = channels[N == 1 ? 0 : line.c];
    in.read(bases, inner, own);
    next.read(bases, line, v, earlier..., own);
  }
};

template <class Function> struct Evaluate {
  Function function;

  template <class V, class... Lanes> BOTH void read(Bases bases, const Line& line, V* v, const Lanes*... lanes) const {
    auto f = function.bind(bases, line.c);
    LANES(i, line) v[i] = (V)f(lanes[i]...);
  }
};

// A reducer. `squares` is NaN exactly if a value is, which `low` and `high` do not show.
struct Summary {
  struct State { double sum, squares, low, high; };
  typedef State Result;

  static BOTH State empty() { return {0, 0, infinite(), -infinite()}; }

  template <class V> BOTH void add(State& state, const Line& line, const V* v) const {
    double sum = 0, squares = 0;
    V low = (V)state.low, high = (V)state.high;
    REDUCE_LANES(i, line, reduction(+ : sum, squares) reduction(min : low) reduction(max : high)) {
      V x = v[i];
      sum += x, squares += (double)x * x;
      low = x < low ? x : low, high = x > high ? x : high;
    }
    state = {state.sum + sum, state.squares + squares, low, high};
  }

  static BOTH State merge(const State& a, const State& b) {
    return {a.sum + b.sum, a.squares + b.squares, least(a.low, b.low), most(a.high, b.high)};
  }

  static BOTH Result finish(const State& s) { return s; }
};

// The operations, with torch's results for NaN and infinity. A truth value is an int.
namespace op {
#define OPERATION(Name, operands, ...) \
  struct Name { template <class T> static BOTH auto of operands { return __VA_ARGS__; } }
#define LIBRARY(Name, name) \
  struct Name { \
    template <class... T> static BOTH float of(float x, T... y) { return MATH(name##f)(x, y...); } \
    template <class... T> static BOTH double of(double x, T... y) { return MATH(name)(x, y...); } \
  }

template <class Format> struct To {
  template <class T> static BOTH auto of(T x) { return Format::decode(Format::encode(x)); }
};

OPERATION(Same, (T x), x);
OPERATION(Add, (T x, T y), x + y);
OPERATION(Subtract, (T x, T y), x - y);
OPERATION(Multiply, (T x, T y), x * y);
OPERATION(Divide, (T x, T y), x / y);
OPERATION(Negate, (T x), -x);
OPERATION(Least, (T x, T y), y != y ? y : least(x, y));
OPERATION(Most, (T x, T y), y != y ? y : most(x, y));
OPERATION(Equal, (T x, T y), (int)(x == y));
OPERATION(Unequal, (T x, T y), (int)(x != y));
OPERATION(Less, (T x, T y), (int)(x < y));
OPERATION(LessOrEqual, (T x, T y), (int)(x <= y));
OPERATION(And, (T x, T y), x & y);
OPERATION(Or, (T x, T y), x | y);
OPERATION(Xor, (T x, T y), x ^ y);
OPERATION(Where, (T holds, T x, T y), holds != 0 ? x : y);
OPERATION(Absolute, (T x), absolute(x));
OPERATION(Floor, (T x), floored(x));
OPERATION(Round, (T x), rounded(x));
OPERATION(Root, (T x), root(x));
// For whole numbers. Idle lanes may hold any divisor.
OPERATION(Quotient, (T x, T y), x / (y == 0 ? 1 : y));

LIBRARY(Remainder, fmod);
LIBRARY(Power, pow);
LIBRARY(Tanh, tanh);
LIBRARY(Sin, sin);
LIBRARY(Cos, cos);
LIBRARY(Log1p, log1p);
LIBRARY(Expm1, expm1);
LIBRARY(Log2, log2);
LIBRARY(Log10, log10);

// In float these two use gpuload's own series, which the host can vectorise.
struct Exp {
  static BOTH float of(float x) { return x != x ? x : exponential(x); }
  static BOTH double of(double x) { return MATH(exp)(x); }
};

struct Log {
  static BOTH float of(float x) {
    bool tiny = x < 0x1p-126f;
    float usual = logarithm(tiny ? x * 0x1p24f : x) - (tiny ? 24 * 0.69314718f : 0);
    return x == 0 ? -infinite() : x == infinite() ? x : x > 0 ? usual : from_bits(0x7fc00000u);
  }
  static BOTH double of(double x) { return MATH(log)(x); }
};
#undef OPERATION
#undef LIBRARY
}  // namespace op
