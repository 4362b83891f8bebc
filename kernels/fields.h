// What the displacement fields of elastic deformations are made of. They read no memory, so arithmetic bounds them.

// A node: independent numbers times `gain`, either standard normal or uniform between -1 and 1.
template <bool Normal, class Bits> struct RandomField {
  float gain;
  Bits bits;

  template <class V> BOTH void read(Bases, const Line& line, V* v) const {
    auto random = bits.along(line);
    float by = gain;
    LANES(i, line) v[i] = (V)(by * (Normal ? gaussian(random(i)) : 2 * unit_interval(random(i)) - 1));
  }
};

// A painter: adds gain * position + offset along the axis that the channel stands for, one of the last Rank.
template <int Rank> struct AddPosition {
  float gain[Rank], offset[Rank];

  template <class V> BOTH void paint(Bases, const Line& line, V* v) const {
    UNROLL for (int c = 0; c < Rank; c++) {
      float by = gain[c], more = offset[c];
      if (c == line.c) { LANES(i, line) v[i] += madd(by, (float)line.position(3 - Rank + c, i), more); }
    }
  }
};
