// A whole expression is evaluated in the type that its result needs. This node lets a part of it keep its own, so that
// a later change of type does not change what came before. It only moves data.
template <class Own, class In> struct EvaluatedIn {
  In in;

  BOTH i64 stride(int axis) const { return in.stride(axis); }

  template <class Where, class V> BOTH void read(Bases bases, const Where& where, V* v) const {
    Own own[RUN];
    in.read(bases, where, own);
    LANES(i, where) v[i] = (V)own[i];
  }
};
