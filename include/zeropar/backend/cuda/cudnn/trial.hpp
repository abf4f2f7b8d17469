#pragma once

// Compares cuDNN with the builtin kernels on a small random problem of one kind.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "zeropar/backend/cuda/cudnn/calls.hpp"
#include "zeropar/core/philox.hpp"

namespace zeropar::detail::cudnn {

/// How an array of cuDNN's departs from the builtin kernels', or nothing if rounding explains it.
/// The norm finds a small error in many elements, and the largest difference a gross one in a few.
inline std::string departure(const char* name, std::span<const float> theirs,
                             std::span<const float> ours, double of_norm, double of_largest) {
  double squares = 0;
  double squared_errors = 0;
  double largest = 0;
  double largest_error = 0;
  for (std::size_t i = 0; i < ours.size(); ++i) {
    if (!std::isfinite(theirs[i])) return concat(name, " is not finite");
    const double value = ours[i];
    const double error = std::fabs(theirs[i] - value);
    squares += value * value;
    squared_errors += error * error;
    largest = std::max(largest, std::fabs(value));
    largest_error = std::max(largest_error, error);
  }
  const auto percent = [](double share) { return std::round(share * 1e4) / 100; };
  const auto says = [&](double share, const char* measure, double allowed) {
    return share <= allowed ? ""
                            : concat(name, " differs by ", percent(share), "% of its ", measure,
                                     ", where rounding explains ", percent(allowed), "%");
  };
  const std::string overall = says(std::sqrt(squared_errors / squares), "norm", of_norm);
  return overall.empty() ? says(largest_error / largest, "largest element", of_largest) : overall;
}

/// `Builtin` runs a kernel struct on the builtin kernels. A trial waits for the stream, always
/// through the device, so that a failed collective ahead of it ends the wait. It frees nothing.
template <Real T, class Builtin>
class Trial {
 public:
  /// With `by_heads`, each call of the backward pass takes one key/value head of one sequence.
  Trial(cuda::Queue& queue, const Kind& kind, bool by_heads, const Builtin& builtin)
      : queue_(queue), builtin_(builtin), by_heads_(by_heads) {
    const Index partial_tile = by_heads ? 28 : 27;  // Parts must start at aligned addresses.
    const Index kv_heads = std::min<Index>(kind.kv_heads, 2);
    shape_ = kernels::AttentionShape{2,
                                     kind.whole_tiles ? 2 * tile : tile + partial_tile,
                                     kv_heads * (kind.heads / kind.kv_heads),
                                     kv_heads,
                                     kind.head_size,
                                     1.0F / std::sqrt(static_cast<float>(kind.head_size)),
                                     kind.causal};
    pitch_ = round_up(queries() * bytes_of<T>, 256);
    memory_ = static_cast<std::byte*>(queue.cudnn().memory_for_trials().at_least(arrays * pitch_));
    for (const Array input : {q, dout}) upload(input, random_values(input, queries()));
    for (const Array input : {k, v}) upload(input, random_values(input, keys()));
    if (!kind.packed) return;
    upload(spans, document_spans());
    documents_.table = kernels::DocumentTable{at<kernels::Span>(spans), shape_.sequence};
  }

  Verdict verdict() {
    Verdict verdict;
    // The second pass starts from the builtin forward results, which the first leaves behind.
    const std::string in_forward = compare(forward(), verdict.obstacle(Pass::forward));
    const std::string in_backward = compare(backward(), verdict.obstacle(Pass::backward));
    if (in_forward.empty() && in_backward.empty()) return verdict;
    verdict.obstacles.fill(concat(installation().describe(),
                                  " disagrees with the builtin kernels on a test input: ",
                                  in_forward.empty() ? in_backward : in_forward));
    verdict.disagreement = true;
    return verdict;
  }

 private:
  enum Array : std::uint8_t { q, k, v, dout, spans, out, log_sum_exp, dq, dk, dv, arrays };

  struct Result {
    const char* name;
    std::vector<float> values;
    double tolerance;

    bool operator==(const Result&) const = default;
  };

  /// Each side rounds the weights, their gradients and the result to `T`. This is four times the
  /// largest error of one rounding to bf16, and eight times that of fp16.
  static constexpr double tolerance = by_dtype(dtype_of<T>, 0.0, 0x1p-6, 0x1p-8);

  Index weights() const { return shape_.batch * shape_.sequence * shape_.heads; }
  Index queries() const { return weights() * shape_.head_size; }
  Index keys() const { return queries() / shape_.heads * shape_.kv_heads; }

  template <class Element = T>
  Element* at(Array array) const {
    return reinterpret_cast<Element*>(memory_ + (array * pitch_));
  }

  kernels::AttentionForward<T> forward() const {
    return {at(out), at<float>(log_sum_exp), at(q), at(k), at(v), shape_, {}, documents_};
  }
  kernels::AttentionBackward<T> backward() const {
    return {
        at(dq), at(dk), at(dv),    at(dout), at(q), at(k), at(v), at(out), at<float>(log_sum_exp),
        shape_, {},     documents_};
  }

  std::vector<Result> results(const kernels::AttentionForward<T>&) const {
    return {{"the output", download<T>(out, queries()), tolerance},
            {"the log-sum-exp", download<float>(log_sum_exp, weights()), 0x1p-10}};
  }
  std::vector<Result> results(const kernels::AttentionBackward<T>&) const {
    return {{"the gradient of q", download<T>(dq, queries()), tolerance},
            {"the gradient of k", download<T>(dk, keys()), tolerance},
            {"the gradient of v", download<T>(dv, keys()), tolerance}};
  }

  /// Returns the disagreement, if any. Sets `obstacle` if cuDNN does not run the pass at all.
  template <class Kernel>
  std::string compare(const Kernel& kernel, std::string& obstacle) {
    Session& session = queue_.cudnn();
    std::vector<Result> theirs;
    bool repeats = true;
    try {
      Problem problem = session.problem_of(request_of(kernel));
      if (by_heads_ && pass_of<Kernel> == Pass::backward) {
        problem.heads /= problem.kv_heads;
        problem.batch = problem.kv_heads = 1;
      }
      const Route route = session.route_to(problem);
      theirs = on_cudnn(route, kernel);
      repeats = on_cudnn(route, kernel) == theirs;
    } catch (const Failure& failure) {
      obstacle = failure.what();
      if (pass_of<Kernel> == Pass::backward) return "";
    }
    builtin_(queue_, kernel);
    const std::vector<Result> ours = results(kernel);
    for (std::size_t i = 0; i < theirs.size(); ++i) {
      const auto& [name, values, allowed] = ours[i];
      std::string found = departure(name, theirs[i].values, values, allowed, 2 * allowed);
      if (!found.empty()) return found;
    }
    return repeats ? "" : "its results change from one run to the next";
  }

  template <class Kernel>
  std::vector<Result> on_cudnn(const Route& route, const Kernel& kernel) {
    // An element that cuDNN leaves unwritten must read as NaN.
    const Array first = pass_of<Kernel> == Pass::forward ? out : dq;
    cuda::check(
        cudaMemsetAsync(at(first), 0xff, to_size((arrays - first) * pitch_), queue_.stream()),
        "cudaMemsetAsync");
    run(queue_, route, kernel);
    return results(kernel);
  }

  static std::vector<T> random_values(Array array, Index count) {
    std::vector<T> values(to_size(count));
    for (std::size_t i = 0; i < values.size(); ++i)
      values[i] = from_float<T>((4 * unit_uniform(philox(0, array, i).x)) - 2);
    return values;
  }

  /// The first row has documents of one token, of a few and of more than a tile. The second is
  /// whole.
  std::vector<kernels::Span> document_spans() const {
    const auto length = static_cast<std::int32_t>(shape_.sequence);
    std::vector<kernels::Span> all;
    for (const kernels::Span span : std::array<kernels::Span, 6>{
             {{0, 1}, {1, 18}, {18, 19}, {19, length - 6}, {length - 6, length}, {0, length}}}) {
      all.insert(all.end(), to_size(span.end - span.begin), span);
    }
    return all;
  }

  template <class Element>
  void upload(Array array, const std::vector<Element>& values) const {
    transfer(at(array), values.data(), values.size() * sizeof(Element), cudaMemcpyHostToDevice);
  }

  template <class Element>
  std::vector<float> download(Array array, Index count) const {
    std::vector<Element> stored(to_size(count));
    transfer(stored.data(), at(array), stored.size() * sizeof(Element), cudaMemcpyDeviceToHost);
    std::vector<float> values(stored.size());
    for (std::size_t i = 0; i < stored.size(); ++i) values[i] = to_float(stored[i]);
    return values;
  }

  /// A pageable copy may block the host, so it must never be queued behind other work.
  void transfer(void* to, const void* from, std::size_t bytes, cudaMemcpyKind direction) const {
    const auto wait = [&] {
      queue_.device().wait([&] { return cudaStreamQuery(queue_.stream()); },
                           "comparing cuDNN's attention with the builtin kernels");
    };
    wait();
    cuda::check(cudaMemcpyAsync(to, from, bytes, direction, queue_.stream()), "cudaMemcpyAsync");
    wait();
  }

  cuda::Queue& queue_;
  const Builtin& builtin_;
  bool by_heads_;
  kernels::AttentionShape shape_{};
  kernels::AttentionDocuments documents_{};
  std::byte* memory_ = nullptr;
  Index pitch_ = 0;  // from one array to the next, in bytes
};

}  // namespace zeropar::detail::cudnn
