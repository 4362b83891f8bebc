// Picking and replacing values, mostly as functions for Map and Zip. All ride along with a read.

// Unrolled by the compiler whatever the count, so that a loop over lanes around it still vectorises.
template <int First, int Count, class Body> BOTH void for_each_index(Body body) {
  if constexpr (Count == 1) body(First);
  else for_each_index<First, Count / 2>(body), for_each_index<First + Count / 2, Count - Count / 2>(body);
}

// Each of `from` becomes its `to`, and the last match wins. Any other value stays, or becomes 0.
template <int N> struct Relabel {
  int keeps_others;
  double from[N], to[N];
  BOTH auto bind(Bases, int) const {
    return [this](auto x) {
      typedef decltype(x) V;
      V result = keeps_others ? x : 0;
      for_each_index<0, N>([&](int k) {
        V old = (V)from[k], fresh = (V)to[k];
        result = x == old ? fresh : result;
      });
      return result;
    };
  }
};

struct FillNotFinite {
  double replacement, largest;
  BOTH auto bind(Bases, int) const {
    return [*this](auto x) {
      typedef decltype(x) V;
      return x != x ? (V)replacement : clamped(x, (V)-largest, (V)largest);
    };
  }
};

// Values beyond `limit`, on the side that `sign` points to, stay. The others become `fill`.
struct KeepBeyond {
  double limit, sign, fill;
  BOTH auto bind(Bases, int) const {
    return [*this](auto x) {
      typedef decltype(x) V;
      return x * (V)sign > (V)(limit * sign) ? x : (V)fill;
    };
  }
};

// Zip function. Unlike a product, it leaves no NaN where the other is 0.
struct KeepWhere {
  double fill;
  BOTH auto bind(Bases, int) const {
    return [*this](auto x, auto kept) { return kept != 0 ? x : (decltype(x))fill; };
  }
};

// 1 where the value, less its fraction, is the channel's number.
struct OneHot {
  BOTH auto bind(Bases, int c) const {
    return [c](float x) { return (float)((int)x == c); };
  }
};

struct RoundToEven {
  BOTH auto bind(Bases, int) const {
    return [](auto x) { return rounded(x); };
  }
};

// Zip function.
struct Weighted {
  BOTH auto bind(Bases, int) const {
    return [](auto x, auto weight) { return x * weight; };
  }
};

// A node: channel c is the input's channel listed[c].
template <int N, class In> struct PickChannels {
  int listed[N];
  In in;

  template <class V> BOTH void read(Bases bases, const Line& line, V* v) const {
    Line inner = line;
    inner.c = listed[line.c];
    in.read(bases, inner, v);
  }
};
