// Reductions, bound by the cost of their input. A reducer adds runs to a State, merges States, and finishes one into a
// Result. Each sample is cut into `parts` by its own shape alone and merged in order, so a sum never depends on its
// batch, its tier or the number of threads.

// A sum in two floats, the second of which gathers what the first has rounded off. It is good for some 45 bits.
struct FloatPair {
  float high, low;

  BOTH void add(float x, float rest) {
    float sum = high + x, added = sum - high;
    low += (high - (sum - added)) + (x - added) + rest, high = sum;
  }
  BOTH double total() const { return (double)high + low; }
};

struct Moments {
  int nonzero;

  struct State { double count, sum, squares; float low, high; };
  struct Result { float mean, deviation, low, high; };

  // One worker's State. Where doubles are slow, the pairs stand in for them.
  struct Running {
    i64 count;
    double sum, squares;
    float low, high;
    FloatPair paired_sum, paired_squares;

    BOTH operator State() const {
      if (FAST_DOUBLES) return {(double)count, sum, squares, low, high};
      return {(double)count, sum + paired_sum.total(), squares + paired_squares.total(), low, high};
    }
  };

  static BOTH Running empty() { return {0, 0, 0, infinite(), -infinite(), {0, 0}, {0, 0}}; }

  // Doubles still serve where a square would leave a float's range, or a large mean would swamp the deviation.
  static BOTH void add_in_pairs(Running& state, const Line& line, const float* v) {
    float largest = most(-state.low, state.high);
    if (largest <= 0 || (largest > 0x1p-30f && largest < 0x1p48f && state.high - state.low > largest * 0x1p-7f)) {
      LANES(i, line) {
        float x = i < line.hi ? v[i] : 0, square = x * x;
        state.paired_sum.add(x, -0.f), state.paired_squares.add(square, madd(x, x, -square));
      }
    } else LIVE_LANES(i, line) state.sum += v[i], state.squares += (double)v[i] * v[i];
  }

  BOTH void add(Running& state, const Line& line, const float* v) const {
    double sum = state.sum, squares = state.squares;
    float low = state.low, high = state.high;
    int count = 0, all = !nonzero;
    Line visited = line;
    if (ON_GPU) visited.hi = RUN;  // to leave a lane out costs it a branch
    REDUCE_LANES(i, visited, reduction(+ : sum, squares, count) reduction(min : low) reduction(max : high)) {
      int live = !ON_GPU || i < line.hi;
      float x = live ? v[i] : 0;
      int counts = (live & all) | (x != 0);
      count += counts;
      if (FAST_DOUBLES) sum += x, squares = ON_GPU ? madd((double)x, (double)x, squares) : squares + (double)x * x;
#ifdef __CUDA_ARCH__
      float counted = counts ? x : from_bits(~0u);  // NaN, which these two ignore
      low = fminf(low, counted), high = fmaxf(high, counted);
#else
      float under = counts ? x : infinite(), over = counts ? x : -infinite();
      low = under < low ? under : low, high = over > high ? over : high;
#endif
    }
    state.count += count, state.sum = sum, state.squares = squares, state.low = low, state.high = high;
    if (!FAST_DOUBLES) add_in_pairs(state, line, v);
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

// What decides whether a volume is sound, and how narrowly it can be stored. No integer holds -0, so it is fractional.
struct Audit {
  struct State { double not_finite, fractional, low, high; };
  typedef State Result;

  static BOTH State empty() { return {0, 0, infinite(), -infinite()}; }

  template <class V> BOTH void add(State& state, const Line& line, const V* v) const {
    V low = (V)state.low, high = (V)state.high;
    int not_finite = 0, fractional = 0;
    REDUCE_LANES(i, line, reduction(+ : not_finite, fractional) reduction(min : low) reduction(max : high)) {
      V x = v[i];
      not_finite += !(absolute(x) < (V)infinite()), fractional += (x != rounded(x)) | (bits_of((float)x) == 1u << 31);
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

// The share of one of the `workers` that take turns on the runs of one part, which is so many `lines` of `shape`.
// It steps from run to run, because a division would cost more than reading one.
template <class Body> BOTH void for_each_run(const int* shape, u32 lines, int part, int worker, int workers, Body body) {
  u32 height = shape[1], length = shape[2], runs = (length + RUN - 1) / RUN;
  u32 first = part * lines, count = least(lines, shape[0] * height - first) * runs;
  u32 index = first + worker / runs, x = index / height, y = index % height, z = worker % runs;
  u32 step_x = workers / runs / height, step_y = workers / runs % height, step_z = workers % runs;
  for (u32 run = worker; run < count; run += workers) {
    body(line_at(0, x, y, z * RUN, length));
    x += step_x, y += step_y, z += step_z;
    if (z >= runs) z -= runs, y++;
    if (y >= height) y -= height, x++;
  }
}

// The first of a reduction's two kernels. A group is one channel, or all of them.
template <class V, class Reducer, class Out, class In> struct Reduce {
  int shape[3], channels_per_group, parts, lines_per_part;
  Reducer reducer;
  Out out;
  In in;

  typedef typename Reducer::State State;

  BOTH State add_up(Bases bases, int group, int part, int worker, int workers) const {
    auto state = Reducer::empty();
    Kept<In> input = in;
    const Reducer own = reducer;
    for (int c = group * channels_per_group; c < (group + 1) * channels_per_group; c++)
      for_each_run(shape, lines_per_part, part, worker, workers, [&](Line line) {
        V v[RUN];
        line.c = c;
        input.read(bases, line, v);
        own.add(state, line, v);
      });
    return state;
  }

  static BOTH State merge(const State& a, const State& b) { return Reducer::merge(a, b); }
  BOTH void keep(Bases bases, int group, int part, const State& state) const {
    out.template as<State>(bases)[group * parts + part] = state;
  }
};

// The second kernel. Each group has one part, whose workers merge the first kernel's `count` States.
template <class Reducer, class States, class Out> struct Finish {
  int count;
  States states;
  Out out;

  typedef typename Reducer::State State;
  static constexpr int parts = 1;

  BOTH State add_up(Bases bases, int group, int, int worker, int workers) const {
    const State* own = states.template as<const State>(bases) + group * count;
    State all = Reducer::empty();
    for (int part = worker; part < count; part += workers) all = merge(all, own[part]);
    return all;
  }

  static BOTH State merge(const State& a, const State& b) { return Reducer::merge(a, b); }
  BOTH void keep(Bases bases, int group, int, const State& state) const {
    out.template as<typename Reducer::Result>(bases)[group] = Reducer::finish(state);
  }
};

// How a later kernel finds a channel's result. `step` is 0 where one result serves all channels.
template <class Result, class Data> struct Found {
  Data data;
  int step;
  BOTH Result of(Bases bases, int c) const { return data.template as<const Result>(bases)[c * step]; }
};
