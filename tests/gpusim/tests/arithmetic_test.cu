// Compiled C++ gives the same answers interpreted as on the host.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstdint>
#include <limits>

#include "support.hpp"

namespace {

template <class F, class In, class Out>
__global__ void map_pairs(F function, const In* in, Out* out) {
  out[blockIdx.x * blockDim.x + threadIdx.x] = function(in[blockIdx.x], in[threadIdx.x]);
}

/// Applies `function` to every pair of `values` on the device, and hands each result to `check`.
template <class In, class F, class Check>
void for_all_pairs(const std::vector<In>& values, F function, Check check) {
  const auto count = static_cast<unsigned>(values.size());
  using Out = decltype(check(In{}, In{}));
  const Buffer<In> in(values);
  const Buffer<Out> out(std::size_t{count} * count);
  map_pairs<F, In, Out><<<count, count>>>(function, in, out);
  const std::vector<Out> results = out.read();
  for (unsigned i = 0; i < count * count; ++i) {
    const In a = values[i / count];
    const In b = values[i % count];
    const Out expected = check(a, b);
    bool agrees = results[i] == expected;
    if constexpr (std::is_floating_point_v<Out>) {
      const Out tolerance =
          8 * std::numeric_limits<Out>::epsilon() * (std::abs(expected) + Out(1e-30));
      agrees |= std::abs(results[i] - expected) <= tolerance ||
                (std::isnan(results[i]) && std::isnan(expected));
    }
    if (!agrees) FAIL("f(", a, ", ", b, ") = ", results[i], ", expected ", expected);
  }
  check_clean();
}

#define CHECK_AGAINST(values, on_device, on_host)                                       \
  do {                                                                                  \
    INFO(#on_device);                                                                   \
    using Value = typename decltype(values)::value_type;                                \
    for_all_pairs(                                                                      \
        values, [] __device__(Value a, Value b [[maybe_unused]]) { return on_device; }, \
        [](Value a, Value b [[maybe_unused]]) { return on_host; });                     \
  } while (false)
#define CHECK_LIKE_HOST(values, expression) CHECK_AGAINST(values, expression, expression)

template <class T>
void check_integers() {
  using U = std::make_unsigned_t<T>;
  constexpr T top = std::numeric_limits<T>::max();
  constexpr int bits = 8 * sizeof(T);
  const std::vector<T> values{0,     1,      2,   7,          31,      100,
                              T(-2), T(-77), top, T(top / 3), T(-top), T(0x9E3779B97F4A7C15)};
  CHECK_LIKE_HOST(values, T(1U * U(a) * U(b) + U(a) - 3U));
  CHECK_LIKE_HOST(values, T(b == 0 ? 0 : a / b));
  CHECK_LIKE_HOST(values, T(b == 0 ? a / 7 : a % b));
  CHECK_LIKE_HOST(values, T((a >> (b & (bits - 1))) ^ (U(b) << (a & (bits - 1)))));
  CHECK_LIKE_HOST(values, T((a < b ? a : b) ^ (a >= 7 && b != 2 ? ~a : b)));
  CHECK_LIKE_HOST(values, T((a >> 3 & 0x1F) | (U(b) >> 5 | U(b) << (bits - 5))));
  CHECK_LIKE_HOST(values, std::uint64_t(a) * std::uint64_t(b) + std::int8_t(a) + std::uint16_t(b));
  CHECK_LIKE_HOST(values, float(a) + double(b));
}

struct Polynomial {
  float coefficients[5];
  char degree;
  double shift;
};

__host__ __device__ __noinline__ double2 evaluate(Polynomial p, const float* x) {
  double sum = 0;
  for (int i = static_cast<unsigned char>(p.degree); i >= 0; --i)
    sum = sum * *x + p.coefficients[i];
  return {sum, p.shift};
}

__constant__ int primes[4] = {2, 3, 5, 7};

__global__ void evaluate_in_each_space(Polynomial p, const float* in, double* out) {
  __shared__ float staged[4];
  float local[4];
  for (int i = 0; i < 4; ++i) local[i] = in[i];
  const unsigned t = threadIdx.x;
  staged[t] = in[t];
  const double2 value = evaluate(p, t % 3 == 0 ? &in[t] : t % 3 == 1 ? &staged[t] : &local[t]);
  out[t] = value.x + value.y + double{p.coefficients[t]} * primes[t];
}

}  // namespace

TEST_SUITE_BEGIN("arithmetic");

TEST_CASE("integer arithmetic of every width and sign") {
  check_integers<std::int8_t>();
  check_integers<std::int16_t>();
  check_integers<std::uint16_t>();
  check_integers<std::int32_t>();
  check_integers<std::uint32_t>();
  check_integers<std::int64_t>();
  check_integers<std::uint64_t>();
}

TEST_CASE("bit intrinsics") {
  const std::vector<unsigned> values{1, 2, 0x80000000, 0xFFFFFFFF, 0x12345678, 0xCAFE0000};
  CHECK_AGAINST(values, __popc(a) + 64 * __clz(b), __builtin_popcount(a) + 64 * __builtin_clz(b));
  CHECK_AGAINST(values, __ffs(a) + __brev(b), __builtin_ffs(a) + __builtin_bitreverse32(b));
  CHECK_AGAINST(values, __umulhi(a, b), unsigned(std::uint64_t{a} * b >> 32));
  CHECK_AGAINST(values, __byte_perm(a, b, 0x7610), (a & 0xFFFF) | (b & 0xFFFF0000));
  CHECK_LIKE_HOST(values, std::uint64_t(((__uint128_t(a) << 60) * b + ~0ULL) >> 64));
}

TEST_CASE("libdevice mathematics") {
  const std::vector<float> values{0.F,  1e-3F, 0.3F, 1.F,  2.5F,     -0.7F,
                                  -3.F, 17.F,  80.F, 1e7F, INFINITY, NAN};
  CHECK_LIKE_HOST(values, expf(a));
  CHECK_LIKE_HOST(values, logf(a) * log1pf(b));
  CHECK_LIKE_HOST(values, sqrtf(a) / b);
  CHECK_LIKE_HOST(values, sinf(a) * cosf(b));
  CHECK_LIKE_HOST(values, tanhf(a) * erff(b));
  CHECK_LIKE_HOST(values, powf(a, b));
  CHECK_LIKE_HOST(values, fmaxf(a, b) * fminf(floorf(a), rintf(b)));
  CHECK_LIKE_HOST(values, pow(double(a), double(b)));
  CHECK_LIKE_HOST(values, sin(1e9 * a) * log(double(b)) * exp(double(-a)));
  CHECK_LIKE_HOST(values, (a < b) + 2 * !(a >= b) + 4 * (a != b) + 8 * (a == b));
  CHECK_AGAINST(values, rsqrtf(a) * __frcp_rn(b), 1 / std::sqrt(a) / b);
  CHECK_AGAINST(values, exp2f(a) * __log2f(b), std::exp2(a) * std::log2(b));
  CHECK_AGAINST(values, cospif(a), float(std::cos(M_PI * std::fmod(double(a), 2.0)) + 2.0 - 2.0));
}

TEST_CASE("conversions round and clamp as the vendor's host code does") {
  const std::vector<float> values{0.F,    -0.F,    1.00390625F, 1.01171875F, 1.00048828125F, -2.5F,
                                  3.5F,   65519.F, 65520.F,     6e-8F,       2.98e-8F,       3e-5F,
                                  1e-40F, 3.4e38F, -1e10F,      INFINITY};
  CHECK_LIKE_HOST(
      values, __half_as_ushort(__float2half_rn(a)) << 16 | __half_as_ushort(__float2half_rz(b)));
  CHECK_LIKE_HOST(
      values, __half_as_ushort(__float2half_ru(a)) << 16 | __half_as_ushort(__float2half_rd(b)));
  CHECK_LIKE_HOST(values, __bfloat16_as_ushort(__floats2bfloat162_rn(a, b).x) << 16 |
                              __bfloat16_as_ushort(__floats2bfloat162_rn(a, b).y));
  CHECK_LIKE_HOST(values, __high2float(__hmul2(__floats2half2_rn(b, a), __floats2half2_rn(a, b))));
  CHECK_LIKE_HOST(values, float(__nv_bfloat16(a) + __nv_bfloat16(b)));
  CHECK_LIKE_HOST(values, float(__hsub_sat(__half(a), __half(b))));
  CHECK_LIKE_HOST(values, float(__hmax(__half(a), __hneg(__half(b)))) + (__half(a) < __half(b)));
  CHECK_AGAINST(values, __float2int_rn(a),
                int(std::fmin(std::fmax(std::rint(double(a)), -0x1p31), 0x1p31 - 1)));
  CHECK_AGAINST(values, __float2uint_rd(a),
                unsigned(std::fmin(std::fmax(std::floor(double(a)), 0), 0x1p32 - 1)));
}

TEST_CASE("calls, by-value structs, constants and generic pointers") {
  const Polynomial p{{1, 2, 3, 4, 5}, 3, 0.5};
  const std::vector<float> x{1, 2, 3, 4};
  const Buffer<float> in(x);
  const Buffer<double> out(4);
  evaluate_in_each_space<<<1, 4>>>(p, in, out);
  CHECK(out.read() == std::vector<double>{10.5 + 2, 49.5 + 6, 142.5 + 15, 313.5 + 28});
  check_clean();
}

TEST_SUITE_END();
