#pragma once

// A truncated SVD by subspace iteration (Halko et al., 2011), with the large products on the
// device.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "zeropar/comm/rank.hpp"

namespace zeropar::detail {

/// A few long vectors.
class Basis {
 public:
  Basis(Index count, Index length) : length_(length), values_(to_size(count * length)) {}

  Index count() const { return std::ssize(values_) / length_; }
  std::vector<double>& values() { return values_; }
  std::span<double> operator[](Index i) {
    return {values_.data() + (i * length_), to_size(length_)};
  }

  double dot(Index i, Index j) {
    return std::inner_product((*this)[i].begin(), (*this)[i].end(), (*this)[j].begin(), 0.0);
  }

  /// Gram-Schmidt, twice over, which leaves only rounding. What has no new direction becomes zero.
  void orthonormalise() {
    for (Index i = 0; i < count(); ++i) {
      const double before = dot(i, i);
      for (Index j = 0; j < 2 * i; ++j) mix(i, 1.0, j % i, -dot(i, j % i));
      const double after = dot(i, i);
      mix(i, after > 1e-24 * before ? 1.0 / std::sqrt(after) : 0.0, i, 0.0);
    }
  }

  void rotate(Index i, Index j, double angle) {
    const double cosine = std::cos(angle);
    const double sine = std::sin(angle);
    const std::span<double> a = (*this)[i];
    const std::span<double> b = (*this)[j];
    for (std::size_t at = 0; at < a.size(); ++at) {
      const double first = a[at];
      a[at] = (cosine * first) + (sine * b[at]);
      b[at] = (cosine * b[at]) - (sine * first);
    }
  }

 private:
  void mix(Index i, double own, Index j, double other) {
    std::transform((*this)[i].begin(), (*this)[i].end(), (*this)[j].begin(), (*this)[i].begin(),
                   [=](double a, double b) { return (own * a) + (other * b); });
  }

  Index length_;
  std::vector<double> values_;
};

/// One-sided Jacobi: turns pairs of `right` until all are orthogonal, and `left` along with them.
inline void turn_until_orthogonal(Basis& right, Basis& left) {
  bool turned = true;
  for (int sweep = 0; turned && sweep < 40; ++sweep) {
    turned = false;
    for (Index i = 0; i < right.count(); ++i) {
      for (Index j = i + 1; j < right.count(); ++j) {
        const double a = right.dot(i, i);
        const double b = right.dot(j, j);
        const double overlap = right.dot(i, j);
        if (a >= b && overlap * overlap <= 1e-24 * a * b) continue;
        const double angle = std::atan2(2 * overlap, a - b) / 2;  // the longer one comes first
        right.rotate(i, j, angle);
        left.rotate(i, j, angle);
        turned = true;
      }
    }
  }
}

struct Factors {
  HostTensor<float> down, up;  // [count, in] and [out, count]
};

/// The factors whose product, times `scale`, is the nearest matrix of rank `count` to weight[out,
/// in]. They have equal norms, and the largest value in a row of `down` is positive. Not
/// collective.
template <Backend B>
Factors top_singular(Rank<B>& rank, const HostTensor<float>& weight, Index count, float scale) {
  constexpr int rounds = 32;
  const Index out = weight.shape()[0];
  const Index in = weight.shape()[1];
  const Index kept = std::min({count + 16, in, out});  // spare directions speed up the others
  typename B::Stream& stream = rank.stream();
  const auto floats = [&](Index size) {
    return rank.memory().template allocate<float>(size, Use::buffers);
  };
  const Buffer matrix = floats(weight.size());
  const Buffer factor = floats(kept * std::max(in, out));
  const Buffer product = floats(kept * std::max(in, out));
  stream.upload(matrix.data(), weight.data(), weight.size() * bytes_of<float>);
  const auto multiply = [&](Basis& from, Basis& to, bool transposed) {
    std::vector<float> narrow(from.values().begin(), from.values().end());
    stream.upload(factor.data(), narrow.data(), std::ssize(narrow) * bytes_of<float>);
    stream.run(kernels::Gemm<float, float>{product.data<float>(), factor.data<float>(),
                                           matrix.data<float>(), kept, transposed ? out : in,
                                           transposed ? in : out, false, transposed});
    narrow.resize(to.values().size());
    stream.download(narrow.data(), product.data(), std::ssize(narrow) * bytes_of<float>);
    stream.synchronize();
    std::copy(narrow.begin(), narrow.end(), to.values().begin());
  };

  Basis left(kept, out);
  Basis right(kept, in);
  std::uint64_t draws = 0;
  for (double& value : right.values()) value = unit_uniform(philox(0, 0, draws++).x) - 0.5F;
  for (int round = 0; round < rounds; ++round) {
    right.orthonormalise();
    multiply(right, left, true);
    left.orthonormalise();
    multiply(left, right, false);
  }
  turn_until_orthogonal(right, left);

  Factors factors{HostTensor<float>({count, in}), HostTensor<float>({out, count})};
  for (Index i = 0; i < count; ++i) {
    const double singular = std::sqrt(right.dot(i, i));
    if (singular == 0.0) continue;
    const double largest =
        *std::max_element(right[i].begin(), right[i].end(),
                          [](double a, double b) { return std::abs(a) < std::abs(b); });
    const double root = std::copysign(std::sqrt(singular / scale), largest);
    for (Index c = 0; c < in; ++c)
      factors.down[(i * in) + c] = static_cast<float>(right[i][to_size(c)] / singular * root);
    for (Index r = 0; r < out; ++r)
      factors.up[(r * count) + i] = static_cast<float>(left[i][to_size(r)] * root);
  }
  return factors;
}

}  // namespace zeropar::detail
