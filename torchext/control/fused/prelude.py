"""The start of every kernel's source. Only its first part differs between a CPU and CUDA."""

PRELUDE = r"""
typedef long long Int;
typedef unsigned long long Bits;
typedef signed char Char;
typedef unsigned char Byte;
union Word { Int integer; double real; void* pointer; };

#ifdef __CUDACC_RTC__
#define INLINE __device__ __forceinline__
#define SUMMING(total)
#define VECTORS
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
struct Watch {
  volatile Bits* failure;
  unsigned rounds;
  INLINE bool stops(Int e) { return !(++rounds & 0xfff) && *failure >> 16 < e; }
};
#define KERNEL(name, body, count) \
  struct name##_words { Word words[count]; }; \
  extern "C" __global__ void name(name##_words given, Int size, Bits* failure) { \
    const Int e = blockIdx.x * (Int)blockDim.x + threadIdx.x; \
    Watch watch{failure, 0}; \
    if (const int bad = e < size ? body(given.words, e, watch) : 0) \
      atomicMin(failure, (Bits)e << 16 | bad); \
  }
template <class T> INLINE T mad(T a, T b, T c) { return a * b + c; }
INLINE double mad(double a, double b, double c) { return fma(a, b, c); }
INLINE float mad(float a, float b, float c) { return fmaf(a, b, c); }
template <class T> INLINE T exp_of(T x) { return exp(x); }
template <class T> INLINE T tanh_of(T x) { return tanh(x); }
#else
#include <math.h>
#define INLINE static inline __attribute__((always_inline))
#define PRAGMA(text) _Pragma(#text)
#define SUMMING(total) PRAGMA(omp simd reduction(+ : total))
#define VECTORS PRAGMA(omp simd)
struct Watch {
  bool (*poll)(void*, Int);
  void* context;
  unsigned rounds;
  bool stops(Int e) { return !(++rounds & 0xfff) && poll(context, e); }
};
#define KERNEL(name, body, count) \
  extern "C" Int name(const Word* words, Int begin, Int end, bool (*poll)(void*, Int), void* at) { \
    Watch watch{poll, at, 0}; \
    for (Int e = begin; e < end; ++e) \
      if (const int bad = body(words, e, watch)) return e << 16 | bad; \
    return 0; \
  }
template <class T> INLINE T mad(T a, T b, T c) { return a * b + c; }
#ifdef FP_FAST_FMA
INLINE double mad(double a, double b, double c) { return fma(a, b, c); }
#endif

// With no call and no branch, so that a loop of them is vectorized. Adding ROUNDS leaves the
// nearest integer in the low bits.
#define ROUNDS 6755399441055744.0
INLINE double two_to(double n) {
  Word word;
  word.real = n + ROUNDS;
  word.integer = (Bits)(word.integer + 1023) << 52;
  return word.real;
}
// exp(x) is 2^n * (1 + the result).
INLINE double reduced_expm1(double x, double& n) {
  n = x * 1.4426950408889634 + ROUNDS - ROUNDS;
  const double r = mad(n, -1.9082149292705877e-10, mad(n, -0.6931471803691238, x));
  double even = 1. / 479001600, odd = 1. / 6227020800;
  const double s = r * r;
  even = mad(even, s, 1. / 3628800), odd = mad(odd, s, 1. / 39916800);
  even = mad(even, s, 1. / 40320), odd = mad(odd, s, 1. / 362880);
  even = mad(even, s, 1. / 720), odd = mad(odd, s, 1. / 5040);
  even = mad(even, s, 1. / 24), odd = mad(odd, s, 1. / 120);
  even = mad(even, s, 1. / 2), odd = mad(odd, s, 1. / 6);
  return mad(mad(odd, r, even), s, r);
}
template <class T> INLINE T exp_of(T x) {
  double n;
  const double rest = reduced_expm1(x < -746 ? -746. : x > 710 ? 710. : x, n);
  const double half = n / 2 + ROUNDS - ROUNDS;
  return (rest + 1) * two_to(half) * two_to(n - half);
}
template <class T> INLINE T tanh_of(T x) {
  double n;
  const double size = fabs(x), rest = reduced_expm1(size > 20 ? 40. : 2 * size, n);
  const double grown = mad(two_to(n), rest, two_to(n) - 1);
  return copysign(grown / (grown + 2), (double)x);
}
#endif

// A check notes the first failure in `bad`, and goes on with a value that is safe.
INLINE bool holds(bool condition, int code, int& bad) {
  bad = bad || condition ? bad : code;
  return condition;
}
INLINE Int checked(Int i, Int size, int& bad) {
  return holds(0 <= i && i < size, OUT_OF_RANGE, bad) ? i : 0;
}
INLINE Int wrapped(Int i, Int size, int& bad) { return checked(i < 0 ? i + size : i, size, bad); }
template <class T> INLINE T divisor(T x, int& bad) { return holds(x != 0, BY_ZERO, bad) ? x : 1; }
// Where Python might raise, or use a wider integer.
template <class T> INLINE T unless(bool is_unsure, T x, int& bad) {
  return holds(!is_unsure, UNSURE, bad) ? x : T(0);
}
INLINE double finite_only(double x, int& bad) { return unless(!(fabs(x) < INFINITY), x, bad); }
INLINE Int exact(Int x, double rough, int& bad) { return unless(!(fabs(rough) < 9e18), x, bad); }

template <class T> INLINE T larger(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T smaller(T a, T b) { return a < b || a != a ? a : b; }
template <class T> INLINE T magnitude(T x) { return x <= 0 ? T(0) - x : x; }
template <class T> INLINE T sign_of(T x) { return T((x > 0) - (x < 0)); }
template <class T> INLINE T sigmoid(T x) { return 1 / (1 + exp_of(-x)); }

// The reciprocal of a power of two is exact, and is computed outside the loops.
template <class T> INLINE T over_constant(T x, T constant) {
  Word word;
  word.real = constant;
  const bool is_exact = !(word.integer << 12) && 1e-9 < constant && constant < 1e9;
  return is_exact ? x * (1 / constant) : x / constant;
}

// The smallest integer over -1 would trap.
INLINE Int truncated(Int a, Int b, int& bad) { return b == -1 ? -a : a / divisor(b, bad); }
INLINE Int left_over(Int a, Int b, int& bad) { return b == -1 ? 0 : a % divisor(b, bad); }
INLINE Int modulo(Int a, Int b, int& bad) {
  const Int rest = left_over(a, b, bad);
  return rest && (rest < 0) != (b < 0) ? rest + b : rest;
}
INLINE Int floored(Int a, Int b, int& bad) {
  const Int rest = left_over(a, b, bad);
  return truncated(a, b, bad) - (rest && (rest < 0) != (b < 0));
}
template <class T> INLINE T real_modulo(T a, T b) {
  const T rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
template <class T> INLINE T real_floored(T a, T b) {
  const T rest = fmod(a, b);
  const T whole = rint((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
  return b == 0 ? a / b : whole == 0 ? copysign(T(0), a / b) : whole;
}
INLINE Int power(Int base, Int exponent, int& bad) {
  Int result = 1;
  for (Int n = unless(exponent < 0, exponent, bad); n; n >>= 1, base *= base)
    result *= n & 1 ? base : 1;
  return result;
}

// Philox4x32-10. Its key is the seed, and its counter the example and the draw.
struct Draws { Bits seed, example, count; };
INLINE Bits random_bits(Draws& draws) {
  unsigned a = draws.count, b = draws.count >> 32, c = draws.example, d = draws.example >> 32;
  unsigned low = draws.seed, high = draws.seed >> 32;
  ++draws.count;
  for (int round = 0; round < 10; ++round, low += 0x9E3779B9, high += 0xBB67AE85) {
    const Bits first = 0xD2511F53ull * a, second = 0xCD9E8D57ull * c;
    a = (unsigned)(second >> 32) ^ b ^ low, b = (unsigned)second;
    c = (unsigned)(first >> 32) ^ d ^ high, d = (unsigned)first;
  }
  return (Bits)a << 32 | b;
}
// In [0, 1), with as many bits as T has.
template <class T> INLINE T uniform(Draws& draws) {
  const int bits = sizeof(T) == 8 ? 53 : 24;
  return T(random_bits(draws) >> (64 - bits)) / T(1ull << bits);
}
INLINE double normal(Draws& draws) {
  const double radius = sqrt(-2 * log(1 - uniform<double>(draws)));
  return radius * cos(6.283185307179586 * uniform<double>(draws));
}
"""
