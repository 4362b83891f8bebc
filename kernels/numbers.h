// Arithmetic and number formats. The logarithm, exponential and sine are spelled out so that the host can vectorise
// them and both targets round alike.
template <class T> BOTH T least(T a, T b) { return b < a ? b : a; }
template <class T> BOTH T most(T a, T b) { return b > a ? b : a; }
// A NaN in `x` stays one, as in torch.clamp.
template <class T> BOTH T clamped(T x, T low, T high) { return least(most(x, low), high); }

BOTH float floored(float x) { return MATH(floorf)(x); }
BOTH double floored(double x) { return MATH(floor)(x); }
BOTH float rounded(float x) { return MATH(rintf)(x); }
BOTH double rounded(double x) { return MATH(rint)(x); }
BOTH float absolute(float x) { return MATH(fabsf)(x); }
BOTH double absolute(double x) { return MATH(fabs)(x); }
BOTH float root(float x) { return MATH(sqrtf)(x); }
BOTH double root(double x) { return MATH(sqrt)(x); }
BOTH float madd(float a, float b, float c) { return MATH(fmaf)(a, b, c); }
BOTH double madd(double a, double b, double c) { return MATH(fma)(a, b, c); }
BOTH float infinite() { return from_bits(0x7f800000u); }

// For positive, normal x: the exponent, plus the series of atanh on a mantissa within a factor sqrt(2) of one.
BOTH float logarithm(float x) {
  int exponent = (int)(bits_of(x) - 0x3f3504f3u) >> 23;
  float mantissa = from_bits(bits_of(x) - ((u32)exponent << 23));
  float s = (mantissa - 1) / (mantissa + 1), q = s * s;
  float series = madd(q, madd(q, madd(q, madd(q, 2.f / 9, 2.f / 7), 2.f / 5), 2.f / 3), 2.f);
  return madd((float)exponent, 0.69314718f, s * series);
}

BOTH float exponential(float x) {
  x = clamped(x, -104.f, 89.f);
  float n = rounded(x * 1.44269504f), r = madd(n, 2.12194440e-4f, madd(n, -0.693359375f, x));
  float tail = madd(r, madd(r, madd(r, 1.f / 5040, 1.f / 720), 1.f / 120), 1.f / 24);
  float series = madd(r, madd(r, madd(r, madd(r, tail, 1.f / 6), 0.5f), 1.f), 1.f);
  int half = (int)n >> 1;  // two factors, so that overflow and underflow come out by themselves
  return series * from_bits((u32)(half + 127) << 23) * from_bits((u32)((int)n - half + 127) << 23);
}

// For |x| up to a quarter turn.
BOTH float sine(float x) {
  float q = x * x, tail = madd(q, madd(q, -1.f / 39916800, 1.f / 362880), -1.f / 5040);
  return x * madd(q, madd(q, madd(q, tail, 1.f / 120), -1.f / 6), 1.f);
}

BOTH u32 scrambled(u32 h) {
  h = (h ^ h >> 16) * 0x7feb352du;
  h = (h ^ h >> 15) * 0x846ca68bu;
  return h ^ h >> 16;
}

BOTH float unit_interval(u32 bits) { return (float)(int)(bits >> 8) * 0x1p-24f; }

// Box and Muller's method; the angle's bits are a hash of the radius's.
BOTH float gaussian(u32 bits) {
  float radius = root(-2 * logarithm(unit_interval(bits) + 0x1p-24f));
  return radius * sine((unit_interval(scrambled(bits + 0x9e3779b9u)) - 0.5f) * 3.14159265f);
}

// A format says how a value is stored: `Stored` in memory, `decode` on reading, `encode` on writing.
template <class T> struct Real {
  typedef T Stored;
  static BOTH T decode(T x) { return x; }
  template <class V> static BOTH T encode(V x) { return (T)x; }
};

// Truncates, then wraps around, as torch does.
template <class T, class Through> struct Whole {
  typedef T Stored;
  static BOTH T decode(T x) { return x; }
  template <class V> static BOTH T encode(V x) { return (T)(Through)x; }
};

struct Bool {
  typedef u8 Stored;
  static BOTH u8 decode(u8 x) { return x; }
  template <class V> static BOTH u8 encode(V x) { return x != 0; }
};

struct Float16 {
  typedef u16 Stored;
  static BOTH float decode(u16 x) {
    u32 size = x & 0x7fffu;
    u32 normal = (size << 13) + (size >= 0x7c00u ? 0x70000000u : 0x38000000u);
    return from_bits((size < 0x400u ? bits_of((float)(int)size * 0x1p-24f) : normal) | (u32)(x & 0x8000u) << 16);
  }
  template <class V> static BOTH u16 encode(V value) {
    u32 bits = bits_of((float)value), size = bits & 0x7fffffffu;
    u32 normal = (size - 0x38000000u + 0xfffu + (size >> 13 & 1)) >> 13;
    u32 tiny = bits_of(from_bits(size) + 0.5f) - 0x3f000000u;  // the addition rounds to a multiple of 2^-24
    u32 half = size > 0x7f800000u ? 0x7e00u : size < 0x38800000u ? tiny : least(normal, 0x7c00u);
    return (u16)(half | (bits >> 16 & 0x8000u));
  }
};

struct BFloat16 {
  typedef u16 Stored;
  static BOTH float decode(u16 x) { return from_bits((u32)x << 16); }
  template <class V> static BOTH u16 encode(V value) {
    u32 bits = bits_of((float)value);
    return (u16)(value != value ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16);
  }
};

typedef Real<float> Float32;
typedef Real<double> Float64;
typedef Whole<u8, int> UInt8;
typedef Whole<i8, int> Int8;
typedef Whole<u16, int> UInt16;
typedef Whole<short, int> Int16;
typedef Whole<u32, i64> UInt32;
typedef Whole<int, i64> Int32;
typedef Whole<u64, u64> UInt64;
typedef Whole<i64, i64> Int64;
