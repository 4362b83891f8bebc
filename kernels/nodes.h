// The expression that a kernel evaluates is a tree of nodes. Each is a struct of one sample's parameters, filled in by
// Python, with `read(bases, where, v)`, which puts the voxels at `where` into the lanes of `v`. The nodes here only
// move data, so they are bound by memory bandwidth.

// The buffers of one launch. They change with every batch, while the table of parameters is planned far ahead.
typedef char* const* Bases;

// An offset into buffer `Slot`, or a plain address where `relative` is 0.
template <int Slot> struct Pointer {
  i64 offset, relative;
  template <class T> BOTH T* as(Bases bases) const {
    if constexpr (Slot < 0) return (T*)offset;
    else return (T*)(((int)relative ? (i64)bases[Slot] : 0) + offset);
  }
};

// Lane i, for lo <= i < hi, is the voxel at + i * step of channel c. `step` is one voxel along one axis.
struct Line {
  int c, lo, hi, at[3], step[3];
  BOTH int position(int axis, int i) const { return at[axis] + i * step[axis]; }
};

BOTH Line line_at(int c, int x, int y, int z, int end) { return {c, 0, least(RUN, end - z), {x, y, z}, {0, 0, 1}}; }

// Lane i is `at[i]` elements into channel c of the source. Only a Source, and Maps of one, can be read this way.
template <class Index> struct Scattered {
  int c, lo, hi;
  const Index* at;
};

// Samples of one batch may be stored in different formats; `kind` picks one.
template <class First, class... Rest> struct Formats {
  template <class Body> static BOTH void pick(int kind, Body body) {
    if constexpr (sizeof...(Rest) == 0) body(First());
    else if (kind == 0) body(First());
    else Formats<Rest...>::pick(kind - 1, body);
  }
};

// Crops, flips and turns of a source are folded into `data` and `strides` (channel first, in elements).
template <class Kinds, class Data> struct Source {
  Data data;
  i64 strides[4];
  int kind;

  BOTH i64 stride(int axis) const { return strides[axis + 1]; }

  template <class V> BOTH void read(Bases bases, const Line& line, V* v) const {
    i64 first = 0, step = 0;
    UNROLL for (int d = 0; d < 3; d++) first += line.at[d] * stride(d), step += line.step[d] * stride(d);
    Kinds::pick(kind, [&](auto format) {
      auto from = opaque(data.template as<const typename decltype(format)::Stored>(bases) + first) + line.c * strides[0];
      if (!ON_GPU && step == 1) { LIVE_LANES(i, line) v[i] = (V)format.decode(fetch(from + i)); }
      else if (!ON_GPU && step == -1) { LIVE_LANES(i, line) v[i] = (V)format.decode(fetch(from - i)); }
      else { LIVE_LANES(i, line) v[i] = (V)format.decode(fetch(opaque(from) + i * step)); }
    });
  }

  template <class Index, class V> BOTH void read(Bases bases, const Scattered<Index>& taps, V* v) const {
    Kinds::pick(kind, [&](auto format) {
      auto from = opaque(data.template as<const typename decltype(format)::Stored>(bases) + taps.c * strides[0]);
      LANES(i, taps) v[i] = (V)format.decode(fetch(from + taps.at[i]));
    });
  }
};

// A function of the value alone. `bind` gives that function for one channel.
template <class Function, class In> struct Map {
  int on;
  Function function;
  In in;

  BOTH i64 stride(int axis) const { return in.stride(axis); }

  template <class Where, class V> BOTH void read(Bases bases, const Where& where, V* v) const {
    in.read(bases, where, v);
    if (!on) return;
    auto f = function.bind(bases, where.c);
    LANES(i, where) v[i] = (V)f(v[i]);
  }
};

// A GPU would fetch an input's parameters again at each turn of a loop. `Kept` is a copy in registers where that is
// wanted and they are few, and else a reference.
template <class In> constexpr bool IS_PLAIN = false;
template <class Kinds, class Data> constexpr bool IS_PLAIN<Source<Kinds, Data>> = true;
template <class Function, class In> constexpr bool IS_PLAIN<Map<Function, In>> = IS_PLAIN<In>;
template <class In, bool Copies> struct Keeping { typedef const In& Type; };
template <class In> struct Keeping<In, true> { typedef const In Type; };
template <class In, bool Wanted = true>
using Kept = typename Keeping<In, ON_GPU && Wanted && IS_PLAIN<In> && sizeof(In) <= 160>::Type;

// A function of the value and its position.
template <class Painter, class In> struct Paint {
  int on;
  Painter painter;
  In in;

  template <class V> BOTH void read(Bases bases, const Line& line, V* v) const {
    in.read(bases, line, v);
    if (on) painter.paint(bases, line, v);
  }
};

// A function of two volumes' values. `other_step` is 0 where the other's only channel serves all.
template <class Function, class In, class Other> struct Zip {
  int on, other_step;
  Function function;
  In in;
  Other other;

  template <class V> BOTH void read(Bases bases, const Line& line, V* v) const {
    in.read(bases, line, v);
    if (!on) return;
    V w[RUN];
    Line beside = line;
    beside.c *= other_step;
    other.read(bases, beside, w);
    auto f = function.bind(bases, line.c);
    LIVE_LANES(i, line) v[i] = (V)f(v[i], w[i]);
  }
};

// A crop, flip or turn of something computed: reads origin + matrix * position.
template <class In> struct Remap {
  int origin[3], matrix[3][3];
  In in;

  template <class V> BOTH void read(Bases bases, const Line& line, V* v) const {
    Line inner = line;
    UNROLL for (int d = 0; d < 3; d++) {
      const int* m = matrix[d];
      inner.at[d] = origin[d] + m[0] * line.at[0] + m[1] * line.at[1] + m[2] * line.at[2];
      inner.step[d] = m[0] * line.step[0] + m[1] * line.step[1] + m[2] * line.step[2];
    }
    in.read(bases, inner, v);
  }
};

// A crop whose start an earlier kernel chose.
template <class Start, class In> struct Shift {
  Start start;
  In in;

  template <class V> BOTH void read(Bases bases, const Line& line, V* v) const {
    Line inner = line;
    UNROLL for (int d = 0; d < 3; d++) inner.at[d] += start.template as<const int>(bases)[d];
    in.read(bases, inner, v);
  }
};

// `in` within a box of `size` at `before`, and `fill` around it.
template <class In> struct Window {
  int before[3], size[3];
  double fill;
  In in;

  template <class V> BOTH void read(Bases bases, const Line& line, V* v) const {
    Line inner = line;
    UNROLL for (int d = 0; d < 3; d++) {
      int p = inner.at[d] -= before[d];
      if (line.step[d] > 0) inner.lo = most(inner.lo, -p), inner.hi = least(inner.hi, size[d] - p);
      else if (line.step[d] < 0) inner.lo = most(inner.lo, p - size[d] + 1), inner.hi = least(inner.hi, p + 1);
      else if (p < 0 || p >= size[d]) inner.hi = 0;
    }
    if (inner.lo < inner.hi) in.read(bases, inner, v);
    if (inner.lo == line.lo && inner.hi == line.hi) return;
    V outside = (V)fill;
    LANES(i, line) v[i] = (i >= inner.lo) & (i < inner.hi) ? v[i] : outside;
  }
};

// How a step costs nothing for the samples that did not draw it.
template <class Chosen, class Otherwise> struct Choice {
  int on;
  Chosen chosen;
  Otherwise otherwise;

  template <class V> BOTH void read(Bases bases, const Line& line, V* v) const {
    if (on) chosen.read(bases, line, v);
    else otherwise.read(bases, line, v);
  }
};

// Channel c is the input's channel first + c / repeats.
template <class In> struct Channels {
  int first, repeats;
  In in;

  BOTH i64 stride(int axis) const { return in.stride(axis); }

  template <class Where, class V> BOTH void read(Bases bases, const Where& where, V* v) const {
    Where inner = where;
    inner.c = first + where.c / repeats;
    in.read(bases, inner, v);
  }
};

// The channels of `in`, then those of `other`.
template <class In, class Other> struct Concat {
  int channels;
  In in;
  Other other;

  template <class V> BOTH void read(Bases bases, const Line& line, V* v) const {
    Line beyond = line;
    beyond.c -= channels;
    if (beyond.c < 0) in.read(bases, line, v);
    else other.read(bases, beyond, v);
  }
};

// One channel: the largest value over the input's channels, or the first channel that has it.
template <bool Position, class In> struct ChannelMax {
  int channels;
  In in;

  template <class V> BOTH void read(Bases bases, const Line& line, V* v) const {
    V best[RUN], w[RUN];
    Line inner = line;
    for (inner.c = 0; inner.c < channels; inner.c++) {
      in.read(bases, inner, w);
      if (inner.c == 0) { LIVE_LANES(i, line) best[i] = w[i], v[i] = Position ? 0 : w[i]; }
      else LIVE_LANES(i, line) {
        v[i] = w[i] > best[i] ? (Position ? (V)inner.c : w[i]) : v[i];
        best[i] = most(best[i], w[i]);
      }
    }
  }
};
