// Reductions, bound by the cost of their input. A reducer adds runs to a State, merges States, and finishes one into a
// Result. Each sample is cut into `parts` by its own shape alone and merged in order, so a sum never depends on its
// batch, its tier or the number of threads.

struct Moments {
  int nonzero;

  struct State { double count, sum, squares; float low, high; };
  struct Result { float mean, deviation, low, high; };

  static BOTH State empty() { return {0, 0, 0, infinite(), -infinite()}; }

  BOTH void add(State& state, const Line& line, const float* v) const {
    double sum = 0, squares = 0;
    float low = state.low, high = state.high;
    int count = 0, all = !nonzero;
    REDUCE_LANES(i, line, reduction(+ : sum, squares, count) reduction(min : low) reduction(max : high)) {
      float x = v[i];
      int counts = all | (x != 0);
      count += counts, sum += x, squares += (double)x * x;
      float under = counts ? x : infinite(), over = counts ? x : -infinite();
      low = under < low ? under : low, high = over > high ? over : high;
    }
    state = {state.count + count, state.sum + sum, state.squares + squares, low, high};
  }

  static BOTH State merge(const State& a, const State& b) {
    return {a.count + b.count, a.sum + b.sum, a.squares + b.squares, least(a.low, b.low), most(a.high, b.high)};
  }

  static BOTH Result finish(const State& s) {
    if (s.count == 0) return {0, 0, 0, 0};
    if (s.low == s.high) return {s.low, 0, s.low, s.high};
    double mean = s.sum / s.count;
    return {(float)mean, (float)root(most(s.squares / s.count - mean * mean, 0.0)), s.low, s.high};
  }
};

// What decides whether a volume is sound, and how narrowly it can be stored.
struct Audit {
  struct State { double not_finite, fractional, low, high; };
  typedef State Result;

  static BOTH State empty() { return {0, 0, infinite(), -infinite()}; }

  template <class V> BOTH void add(State& state, const Line& line, const V* v) const {
    V low = (V)state.low, high = (V)state.high;
    int not_finite = 0, fractional = 0;
    REDUCE_LANES(i, line, reduction(+ : not_finite, fractional) reduction(min : low) reduction(max : high)) {
      V x = v[i];
      not_finite += !(absolute(x) < (V)infinite()), fractional += x != rounded(x);
      low = x < low ? x : low, high = x > high ? x : high;
    }
    state = {state.not_finite + not_finite, state.fractional + fractional, low, high};
  }

  static BOTH State merge(const State& a, const State& b) {
    return {a.not_finite + b.not_finite, a.fractional + b.fractional, least(a.low, b.low), most(a.high, b.high)};
  }

  static BOTH Result finish(const State& s) { return s; }
};

// The first and last position of a value above zero, per axis.
struct Box {
  struct State { int first[3], last[3]; };
  typedef State Result;

  static BOTH State empty() { return {{0x7fffffff, 0x7fffffff, 0x7fffffff}, {-1, -1, -1}}; }

  template <class V> BOTH void add(State& state, const Line& line, const V* v) const {
    int first = RUN, last = -1;
    REDUCE_LANES(i, line, reduction(min : first) reduction(max : last)) {
      int early = v[i] > 0 ? i : RUN, late = v[i] > 0 ? i : -1;
      first = early < first ? early : first, last = late > last ? late : last;
    }
    const int* at = line.at;
    if (last >= 0) state = merge(state, {{at[0], at[1], at[2] + first}, {at[0], at[1], at[2] + last}});
  }

  static BOTH State merge(State a, const State& b) {
    UNROLL for (int d = 0; d < 3; d++) a.first[d] = least(a.first[d], b.first[d]), a.last[d] = most(a.last[d], b.last[d]);
    return a;
  }

  static BOTH Result finish(const State& s) { return s; }
};

// The first of a reduction's two kernels. A group is one channel, or all of them.
template <class V, class Reducer, class Out, class In> struct Reduce {
  int shape[3], groups, channels_per_group, parts;
  Reducer reducer;
  Out out;
  In in;

  typedef typename Reducer::State State;

  // The share of one of the `workers` that take turns on a part's runs.
  BOTH State add_up(Bases bases, int group, int part, int worker, int workers) const {
    i64 lines = (i64)shape[0] * shape[1];
    u32 runs = (shape[2] + RUN - 1) / RUN, first = (u32)(lines * part / parts), end = (u32)(lines * (part + 1) / parts);
    State state = Reducer::empty();
    for (int c = group * channels_per_group; c < (group + 1) * channels_per_group; c++)
      for (u32 run = worker; run < (end - first) * runs; run += workers) {
        u32 index = first + run / runs;
        Line line = line_at(c, index / shape[1], index % shape[1], run % runs * RUN, shape[2]);
        V v[RUN];
        in.read(bases, line, v);
        reducer.add(state, line, v);
      }
    return state;
  }

  static BOTH State merge(const State& a, const State& b) { return Reducer::merge(a, b); }
  BOTH void keep(Bases bases, int group, int part, const State& state) const {
    out.template as<State>(bases)[group * parts + part] = state;
  }
};

// The second kernel: a sink of shape (1, groups, 1).
template <class Reducer, class States, class Out> struct Finish {
  int shape[3], parts;
  States states;
  Out out;

  BOTH void run(Bases bases, int, int group, int) const {
    auto state = states.template as<const typename Reducer::State>(bases) + group * parts;
    auto all = Reducer::empty();
    for (int part = 0; part < parts; part++) all = Reducer::merge(all, state[part]);
    out.template as<typename Reducer::Result>(bases)[group] = Reducer::finish(all);
  }
};

// How a later kernel finds a channel's result. `step` is 0 where one result serves all channels.
template <class Result, class Data> struct Found {
  Data data;
  int step;
  BOTH Result of(Bases bases, int c) const { return data.template as<const Result>(bases)[c * step]; }
};
