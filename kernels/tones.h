// Functions for Map, and painters for Paint, that follow a volume's statistics or a smooth field. Those with a
// logarithm or an exponential are bound by arithmetic; the rest ride along with a read.

template <class Statistics> struct Lowest {
  Statistics statistics;
  BOTH float of(Bases bases, int c) const { return statistics.of(bases, c).low; }
};

template <class Statistics> struct Highest {
  Statistics statistics;
  BOTH float of(Bases bases, int c) const { return statistics.of(bases, c).high; }
};

// [low, high] becomes [to, to + to_span], then is clipped. Where low equals high, it only moves to `flat`.
template <class Low, class High> struct StretchBetween {
  float to, to_span, flat, floor, ceiling;
  Low low;
  High high;
  BOTH auto bind(Bases bases, int c) const {
    float from = low.of(bases, c), span = high.of(bases, c) - from;
    auto stretch = (span == 0 ? Stretch{from, 1, flat, 1} : Stretch{from, span, to, to_span}).bind(bases, c);
    return [stretch, a = span == 0 ? -infinite() : floor, b = span == 0 ? infinite() : ceiling](float x) {
      return clamped(stretch(x), a, b);
    };
  }
};

template <class Low, class High> struct ClipBetween {
  Low low;
  High high;
  BOTH auto bind(Bases bases, int c) const { return Clip{low.of(bases, c), high.of(bases, c)}.bind(bases, c); }
};

// log(1 + exp(-|x|)): what a softplus adds to max(x, 0). The quotient makes up for the rounding of the sum.
BOTH float soft_knee(float x) {
  float small = exponential(-absolute(x)), sum = 1 + small;
  return logarithm(sum) + (small - (sum - 1)) / sum;
}

template <class Low, class High> struct SoftClipBetween {
  float sharpness;
  Low low;
  High high;
  BOTH auto bind(Bases bases, int c) const {
    return [k = sharpness, a = low.of(bases, c), b = high.of(bases, c)](float x) {
      return clamped(x, a, b) + (soft_knee(k * (x - a)) - soft_knee(k * (x - b))) / k;
    };
  }
};

// A power of the value's place in the volume's range. With `sign` -1, the place is measured from the top.
template <class Statistics> struct GammaCurve {
  float gamma, sign;
  Statistics statistics;
  BOTH auto bind(Bases bases, int c) const {
    auto s = statistics.of(bases, c);
    return [g = gamma, sign = sign, from = sign > 0 ? s.low : -s.high, span = s.high - s.low](float x) {
      float place = (sign * x - from) / (span + 1e-7f), power = exponential(g * logarithm(most(place, 0x1p-126f)));
      return sign * ((place > 0 ? power : g == 0) * span + from);
    };
  }
};

// Gives back the mean and deviation that the volume had before.
template <class Now, class Before> struct RestoreMoments {
  Now now;
  Before before;
  BOTH auto bind(Bases bases, int c) const {
    auto from = now.of(bases, c), to = before.of(bases, c);
    return Stretch{from.mean, from.deviation + 1e-8f, to.mean, to.deviation}.bind(bases, c);
  }
};

template <class Gain, class Centre> struct ScaleAbout {
  Gain gain;
  Centre centre;
  BOTH auto bind(Bases bases, int c) const {
    return [g = gain.of(bases, c), m = centre.of(bases, c)](float x) { return (x - m) * g + m; };
  }
};

template <class Unit> struct ShiftByUnits {
  int nonzero;
  float count;
  Unit unit;
  BOTH auto bind(Bases bases, int c) const {
    return [skip_zeros = nonzero, by = count * unit.of(bases, c)](float x) {
      return (skip_zeros != 0) & (x == 0) ? x : x + by;
    };
  }
};

// The magnitude of the value with noise on its real and its imaginary part. The deviation is in `unit`s.
template <class Means, class Deviations, class Unit, class RealBits, class ImaginaryBits> struct RicianNoise {
  Means means;
  Deviations deviations;
  Unit unit;
  RealBits real_bits;
  ImaginaryBits imaginary_bits;
  template <class V> BOTH void paint(Bases bases, const Line& line, V* v) const {
    auto first = real_bits.along(line), second = imaginary_bits.along(line);
    float m = means.of(bases, line.c), d = deviations.of(bases, line.c) * unit.of(bases, line.c);
    LANES(i, line) {
      float real = (float)v[i] + madd(d, gaussian(first(i)), m), imaginary = madd(d, gaussian(second(i)), m);
      v[i] = (V)root(real * real + imaginary * imaginary);
    }
  }
};

// A Legendre series along one axis, which spans -1 to 1, by Clenshaw's recurrence. `coefficient(n, lanes)` is asked
// for the degrees from the highest down.
template <class Coefficient>
BOTH void legendre_series(const Line& line, int axis, int length, int degree, float* sum, Coefficient coefficient) {
  float t[RUN], previous[RUN], c[RUN], spacing = 2.f / most(length - 1, 1);
  LANES(i, line) t[i] = madd((float)line.position(axis, i), spacing, -1.f), sum[i] = previous[i] = 0;
  for (int n = degree; n >= 0; n--) {
    coefficient(n, c);
    float rise = (2 * n + 1.f) / (n + 1), fall = -(n + 1.f) / (n + 2);
    LANES(i, line) {
      float next = madd(rise * t[i], sum[i], madd(fall, previous[i], c[i]));
      previous[i] = sum[i], sum[i] = next;
    }
  }
}

// A bias field's series summed over its first two axes, which are the last two here. Channel k is the coefficient
// of degree k along the third. Its terms start at `first[k]`, in the order in which they are asked for.
template <int Rank, int Degree, int Terms> struct BiasPlanes {
  int size[2], first[Degree + 1];
  float terms[Terms];

  BOTH void read(Bases, const Line& line, float* v) const {
    const float* term = terms + first[line.c];
    int left = Degree - line.c;
    legendre_series(line, 1, size[0], Rank == 3 ? left : 0, v, [&](int n, float* inner) {
      legendre_series(line, 2, size[1], Rank == 3 ? left - n : Degree, inner, [&](int, float* lanes) {
        float c = *term++;
        LANES(i, line) lanes[i] = c;
      });
    });
  }
};

template <class Planes> struct BiasField {
  int size[3], degree;
  Planes planes;

  template <class V> BOTH void paint(Bases bases, const Line& line, V* v) const {
    const float* first = planes.template as<const float>(bases) + (i64)line.at[0] * size[1] + line.at[1];
    i64 step = (i64)line.step[0] * size[1] + line.step[1], plane = (i64)size[0] * size[1];
    float field[RUN];
    legendre_series(line, 2, size[2], degree, field, [&](int n, float* lanes) {
      const float* from = first + n * plane;
      if (step == 0) {
        float c = fetch(from);
        LANES(i, line) lanes[i] = c;
      } else LIVE_LANES(i, line) lanes[i] = fetch(from + i * step);
    });
    LIVE_LANES(i, line) v[i] = (V)((float)v[i] * exponential(field[i]));
  }
};
