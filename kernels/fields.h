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

// A locator for Warp. Each axis is cut into cells of `cell` voxels, and cell k reads from `first[k]` on in even steps.
// The last of the N entries serves all that lies beyond.
template <int N> struct CellMap {
  typedef float Coordinate;
  int cell[3];
  float first[3][N], step[3][N];

  BOTH void locate(Bases, const Line& line, float (*x)[RUN]) const {
    UNROLL for (int d = 0; d < 3; d++) {
      int size = cell[d];
      float share = 1.f / size;
      auto read_at = [&](int position) {
        int k = least((int)(((float)position + 0.5f) * share), N - 1);
        return madd((float)(position - k * size), step[d][k], first[d][k]);
      };
      float same = read_at(line.at[d] + line.lo * line.step[d]);
      LANES(i, line) x[d][i] = same;
      if (line.step[d]) { LIVE_LANES(i, line) x[d][i] = read_at(line.position(d, i)); }
    }
  }
};

// Map function: stretches a field's range to that of the points that it was interpolated from.
template <class Now, class Before> struct RestoreRange {
  Now now;
  Before before;
  BOTH auto bind(Bases bases, int c) const {
    auto from = now.of(bases, c), to = before.of(bases, c);
    return Stretch{from.low, from.high > from.low ? from.high - from.low : 1, to.low, to.high - to.low}.bind(bases, c);
  }
};

// Zip function: the other value is the power of this one's place in the volume's range.
template <class Statistics> struct GammaField {
  Statistics statistics;
  BOTH auto bind(Bases bases, int c) const {
    auto s = statistics.of(bases, c);
    return [low = s.low, span = s.high - s.low](float x, float gamma) {
      float place = (x - low) / (span + 1e-10f), power = exponential(gamma * logarithm(most(place, 0x1p-126f)));
      return (place > 0 ? power : gamma == 0) * span + low;
    };
  }
};
