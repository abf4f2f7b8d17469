#include "cudnn/attention.hpp"

#include <cmath>
#include <cstring>
#include <vector>

#include "core/half.hpp"
#include "core/violation.hpp"

namespace gpusim::cudnn {
namespace {

using Rows = std::vector<std::vector<float>>;

/// Where one sequence starts in each array, in elements.
struct Sequence {
  std::int64_t length, query, key, log_sum_exp;
};

template <class T>
T element(Access& memory, const void* array, std::int64_t index) {
  T value;
  std::memcpy(&value, memory.read(address_of(array) + index * sizeof(T), sizeof(T)), sizeof(T));
  return value;
}

std::vector<Sequence> sequences_of(const api::Problem& p, const api::Slots& slots, Access& memory) {
  std::vector<Sequence> all;
  for (std::int64_t i = 0; i < p.batch + (p.packed() ? 1 : 0); ++i) {
    if (!p.packed()) {
      const std::int64_t token = i * p.sequence;
      all.push_back({p.sequence, token * p.query_stride, token * p.key_stride, token * p.heads});
      continue;
    }
    const Sequence s{i < p.batch ? element<std::int32_t>(memory, slots.lengths, i) : 0,
                     element<std::int64_t>(memory, slots.query_offsets, i),
                     element<std::int64_t>(memory, slots.key_offsets, i),
                     element<std::int64_t>(memory, slots.log_sum_exp_offsets, i)};
    if (s.length < 0 || s.length > p.sequence)
      reject("slot ", i, " has length ", s.length, ", but the plan's longest is ", p.sequence);
    const std::int64_t token = i == 0 ? 0 : all.back().log_sum_exp / p.heads + all.back().length;
    if (s.query != token * p.query_stride || s.key != token * p.key_stride ||
        s.log_sum_exp != token * p.heads) {
      reject("the offsets of slot ", i, " are not those of token ", token,
             ", where the last ended");
    }
    if (token > p.packed_tokens) reject("the slots hold more than ", p.packed_tokens, " tokens");
    all.push_back(s);
  }
  if (all[0].length == 0) reject("the first slot is empty");
  return all;
}

float dot(const std::vector<float>& x, const std::vector<float>& y) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (std::size_t i = 0; i < x.size(); ++i) sum += x[i] * y[i];
  return sum;
}

void add(std::vector<float>& sum, float factor, const std::vector<float>& x) {
#pragma omp simd
  for (std::size_t i = 0; i < x.size(); ++i) sum[i] += factor * x[i];
}

/// One key/value head of one sequence, with its group of query heads.
class Group {
 public:
  Group(const api::Problem& problem, const api::Arguments& arguments, CudnnDefect defect,
        Access& memory, const Sequence& sequence, std::int64_t kv_head)
      : p_(problem),
        a_(arguments),
        defect_(defect),
        memory_(memory),
        s_(sequence),
        first_head_(kv_head * (p_.heads / p_.kv_heads)),
        key_(s_.key + kv_head * p_.head_size),
        k_(load(a_.k, key_, p_.key_stride)),
        v_(load(a_.v, key_, p_.key_stride)) {}

  void forward() {
    for_each_head([&](std::int64_t head, std::int64_t query) {
      const Rows q = load(a_.q, query, p_.query_stride);
      Rows out = zeros();
      for (std::int64_t i = 0; i < s_.length; ++i) {
        const std::vector<float> scores = scores_of(q, i);
        const float largest = std::ranges::max(scores);
        float total = 0;
        for (std::size_t j = 0; j < scores.size(); ++j) {
          const float weight = std::exp(scores[j] - largest);
          total += weight;
          add(out[i], widen(round(weight)), v_[j]);
        }
        for (float& x : out[i]) x /= total;
        const float result = (largest + std::log(total)) * factor(CudnnDefect::log_sum_exp);
        const std::uint64_t at = address_of(a_.log_sum_exp) + weight_index(head, i) * sizeof(float);
        std::memcpy(memory_.write(at, sizeof result), &result, sizeof result);
      }
      store(a_.out, query, p_.query_stride, out, CudnnDefect::out);
    });
  }

  void backward() {
    Rows dk = zeros();
    Rows dv = zeros();
    for_each_head([&](std::int64_t head, std::int64_t query) {
      const Rows q = load(a_.q, query, p_.query_stride);
      const Rows out = load(a_.out, query, p_.query_stride);
      const Rows dout = load(a_.dout, query, p_.query_stride);
      Rows dq = zeros();
      for (std::int64_t i = 0; i < s_.length; ++i) {
        const std::vector<float> scores = scores_of(q, i);
        const auto total = element<float>(memory_, a_.log_sum_exp, weight_index(head, i));
        const float overlap = dot(dout[i], out[i]);
        for (std::size_t j = 0; j < scores.size(); ++j) {
          const float weight = std::exp(scores[j] - total);
          const float slope = widen(round(weight * (dot(dout[i], v_[j]) - overlap)));
          add(dv[j], widen(round(weight)), dout[i]);
          add(dq[i], slope * a_.scale, k_[j]);
          add(dk[j], slope * a_.scale, q[i]);
        }
      }
      store(a_.dq, query, p_.query_stride, dq, CudnnDefect::dq);
    });
    if (defect_ == CudnnDefect::one_element && key_ == 0) dv[0][0] += 0.5F;
    if (defect_ == CudnnDefect::unwritten) dk.pop_back();
    store(a_.dk, key_, p_.key_stride, dk, CudnnDefect::dk);
    store(a_.dv, key_, p_.key_stride, dv, CudnnDefect::dv);
  }

 private:
  template <class Visit>
  void for_each_head(const Visit& visit) const {
    for (std::int64_t head = first_head_; head < first_head_ + p_.heads / p_.kv_heads; ++head)
      visit(head, s_.query + head * p_.head_size);
  }

  std::int64_t weight_index(std::int64_t head, std::int64_t i) const {
    return s_.log_sum_exp + (p_.packed() ? i * p_.heads + head : head * p_.sequence + i);
  }

  std::vector<float> scores_of(const Rows& q, std::int64_t i) const {
    std::vector<float> scores(p_.causal ? i + 1 : s_.length);
    for (std::size_t j = 0; j < scores.size(); ++j) scores[j] = a_.scale * dot(q[i], k_[j]);
    return scores;
  }

  bool is_bf16() const { return p_.dtype == zeropar::DType::bf16; }
  float widen(std::uint16_t bits) const { return is_bf16() ? from_bf16(bits) : from_f16(bits); }
  std::uint16_t round(float x) const { return is_bf16() ? to_bf16(x) : to_f16(x); }
  float factor(CudnnDefect spoiled_by) const { return defect_ == spoiled_by ? 1.05F : 1.0F; }
  Rows zeros() const { return Rows(s_.length, std::vector<float>(p_.head_size)); }

  Rows load(const void* array, std::int64_t first, std::int64_t stride) const {
    Rows rows = zeros();
    for (std::int64_t i = 0; i < s_.length; ++i) {
      const auto* bits = reinterpret_cast<const std::uint16_t*>(
          memory_.read(address_of(array) + 2 * (first + i * stride), 2 * p_.head_size));
      for (std::int64_t d = 0; d < p_.head_size; ++d) rows[i][d] = widen(bits[d]);
    }
    return rows;
  }

  void store(const void* array, std::int64_t first, std::int64_t stride, const Rows& rows,
             CudnnDefect spoiled_by) const {
    for (std::int64_t i = 0; i < std::ssize(rows); ++i) {
      auto* bits = reinterpret_cast<std::uint16_t*>(
          memory_.write(address_of(array) + 2 * (first + i * stride), 2 * p_.head_size));
      for (std::int64_t d = 0; d < p_.head_size; ++d)
        bits[d] = round(rows[i][d] * factor(spoiled_by));
    }
  }

  const api::Problem& p_;
  const api::Arguments& a_;
  CudnnDefect defect_;
  Access& memory_;
  Sequence s_;
  std::int64_t first_head_, key_;
  Rows k_, v_;
};

}  // namespace

void attend(const api::Problem& problem, const api::Arguments& arguments, CudnnDefect defect,
            Access& memory) {
  for (const Sequence& sequence : sequences_of(problem, arguments.slots, memory)) {
    for (std::int64_t kv_head = 0; kv_head < problem.kv_heads && sequence.length > 0; ++kv_head) {
      Group group(problem, arguments, defect, memory, sequence, kv_head);
      problem.pass == api::Pass::forward ? group.forward() : group.backward();
    }
  }
  if (defect != CudnnDefect::unrepeatable || problem.pass != api::Pass::backward) return;
  static bool flips = false;
  flips = !flips;
  if (flips) *memory.write(address_of(arguments.dq), 1) ^= std::byte{1};
}

}  // namespace gpusim::cudnn
