// Functions for Map and Zip with TorchIO's arithmetic. The power is bound by its exponential; the rest ride along with a
// read.

// Drops the fraction, as ITK and SciPy do when an image of integers is blended. They blend in double, so a value that
// misses a whole number only by the rounding of a float counts as that number.
struct DropFraction {
  BOTH auto bind(Bases, int) const {
    return [](auto x) {
      auto nearest = rounded(x), size = absolute(x), whole = floored(size);
      return absolute(x - nearest) <= size * 5e-7f ? nearest : x < 0 ? -whole : whole;
    };
  }
};

// A power of the magnitude, with the sign kept.
template <class Exponent> struct SignedPower {
  Exponent exponent;
  BOTH auto bind(Bases bases, int c) const {
    return [g = exponent.of(bases, c)](float x) {
      float power = exponential(g * logarithm(most(absolute(x), 0x1p-126f)));
      return x == 0 ? 0 : x < 0 ? -power : x > 0 ? power : x;
    };
  }
};

// Zip function: 0 outside the mask and never 0 inside it, so that statistics which skip zeros are those of the mask.
struct NonzeroInside {
  BOTH auto bind(Bases, int) const {
    return [](float x, float mask) { return mask == 0 ? 0 : x == 0 ? 0x1p-126f : x; };
  }
};

// The z-score, by the deviation of a sample. The statistics were taken over this `share` of the `voxels`.
template <class Statistics, class Share> struct ZScore {
  float voxels;
  Statistics statistics;
  Share share;
  BOTH auto bind(Bases bases, int c) const {
    auto s = statistics.of(bases, c);
    float count = rounded(voxels * share.of(bases, c));
    return [mean = s.mean, by = s.deviation > 0 ? s.deviation * root(count / (count - 1)) : 1](float x) {
      return (x - mean) / by;
    };
  }
};

// Clips to [low, high], then takes that range, or else the `given` one, to [to, to + to_span]. Where the range is
// empty or was not found, values stay as they are.
template <class Low, class High> struct ClipAndStretch {
  int given;
  float given_from, given_span, to, to_span;
  Low low;
  High high;
  BOTH auto bind(Bases bases, int c) const {
    float a = low.of(bases, c), b = high.of(bases, c), from = given ? given_from : a, span = given ? given_span : b - a;
    return [a, b, from, span, stays = span == 0 || a != a, to = to, to_span = to_span](float x) {
      return stays ? x : (clamped(x, a, b) - from) / span * to_span + to;
    };
  }
};

// Zip function: `function` of the value where the mask is not 0.
template <class Function> struct OnlyInside {
  Function function;
  BOTH auto bind(Bases bases, int c) const {
    return [f = function.bind(bases, c)](auto x, auto mask) { return mask != 0 ? (decltype(x))f(x) : x; };
  }
};
