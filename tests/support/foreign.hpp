#pragma once

// A trainer that is not zeropar's: one flat buffer with odd offsets, and gradients from the host.

#include <algorithm>
#include <functional>
#include <limits>
#include <numeric>

#include "support/runs.hpp"

namespace test {

struct Foreign {
  int stage = 1;
  int micro_batches = 1;
  zp::DType dtype = zp::DType::fp32;  // of the weights
  zp::EngineOptions options{.clip = 2.0F};
  zp::Range steps{0, 4};
  /// The weights and moments of an earlier run, which has taken `steps.begin` steps.
  const struct PlainAdamW* brought = nullptr;
  std::optional<bool> overlap = true;  // unless `options` say
};

struct Slice {
  const char *name, *block;
  zp::Shape shape;
  Index weights, gradient;  // offsets into the two flat buffers
};

/// "head" is "table" with a gradient of its own, and "echo" is "bias" with the same one.
inline const std::vector<Slice> slices{
    {"table", "", {7, 5}, 1, 3},      {"scalar", "middle", {}, 36, 38},
    {"bias", "middle", {33}, 37, 39}, {"frozen", "middle", {4}, 70, 72},
    {"rare", "last", {3, 3}, 74, 76}, {"echo", "last", {33}, 37, 39},
    {"head", "last", {7, 5}, 1, 85}};
inline constexpr Index flat_size = 120, foreign_samples = 7;
inline constexpr float foreign_lr = 0.05F, foreign_decay = 0.1F;

/// The mean gradient of some samples, laid out as `slices` say. Only sample 0 uses "rare".
inline std::vector<float> foreign_gradients(const std::vector<float>& weights, Index step,
                                            zp::Range samples) {
  std::vector<float> flat(flat_size, samples.empty() ? std::numeric_limits<float>::quiet_NaN() : 0);
  for (Index s = samples.begin; s < samples.end; ++s) {
    const Floats x = random_floats({2, flat_size}, static_cast<unsigned>((step * 100) + s));
    for (const Slice& slice : slices) {
      const std::string_view name = slice.name;
      if (name == "echo" || (name == "rare" && s > 0)) continue;
      for (Index i = 0; i < slice.shape.elements(); ++i) {
        const Index at = slice.gradient + i;
        flat[zp::detail::to_size(at)] +=
            ((weights[zp::detail::to_size(slice.weights + i)] * x[at]) + x[flat_size + at]) /
            static_cast<float>(samples.size());
      }
    }
  }
  return flat;
}

inline float rounded_to(zp::DType dtype, float x) {
  zp::detail::visit_dtype(dtype, [&]<class T>(T) { x = zp::to_float(zp::from_float<T>(x)); });
  return x;
}

inline std::vector<float> first_weights(zp::DType dtype, int rank = 0) {
  const Floats drawn = random_floats({flat_size}, 5000U + static_cast<unsigned>(rank));
  std::vector<float> flat;
  for (const float x : drawn) flat.push_back(rounded_to(dtype, x));
  return flat;
}

inline Named by_name(const std::vector<float>& flat, bool with_frozen) {
  Named named;
  for (std::size_t s = 0; s < 5; ++s) {
    const auto first = flat.begin() + slices[s].weights;
    named[slices[s].name] = Floats(slices[s].shape, {first, first + slices[s].shape.elements()});
  }
  if (!with_frozen) named.erase("frozen");
  return named;
}

/// The reference: AdamW with clipping on one flat buffer, from the textbook.
struct PlainAdamW {
  explicit PlainAdamW(const Foreign& how) : weights(first_weights(how.dtype)) {
    run.initial = by_name(weights, true);
    for (Index step = 0; step < how.steps.end; ++step) update(how, step);
    run.final = by_name(weights, true);
  }

  std::vector<float> weights, m = std::vector<float>(flat_size), v = m;
  Run run;

 private:
  void update(const Foreign& how, Index step) {
    std::vector<float> working = weights;
    for (float& x : working) x = rounded_to(how.dtype, x);
    const std::vector<float> parts = foreign_gradients(working, step, {0, foreign_samples});
    std::vector<float> g(flat_size);
    for (const Slice& slice : slices) {
      if (std::string_view(slice.name) == "echo" || std::string_view(slice.name) == "frozen")
        continue;
      std::transform(g.begin() + slice.weights, g.begin() + slice.weights + slice.shape.elements(),
                     parts.begin() + slice.gradient, g.begin() + slice.weights, std::plus());
    }
    const double size = std::sqrt(std::inner_product(g.begin(), g.end(), g.begin(), 0.0));
    if (step == how.steps.begin) run.gradients = by_name(g, false);
    if (step >= how.steps.begin) {
      run.norms.push_back(static_cast<float>(size));
      run.losses.push_back((foreign_samples - 1) / 2.0F);  // a sample's loss is its number
    }
    const auto t = static_cast<double>(step + 1);
    for (std::size_t i = 1; i < 83; ++i) {
      if (i >= 70 && i < 74) continue;
      const double clipped = g[i] * std::min(1.0, how.options.clip / (size + 1e-6));
      m[i] = static_cast<float>((0.9 * m[i]) + (0.1 * clipped));
      v[i] = static_cast<float>((0.999 * v[i]) + (0.001 * clipped * clipped));
      const double direction =
          m[i] / (1 - std::pow(0.9, t)) / (std::sqrt(v[i] / (1 - std::pow(0.999, t))) + 1e-8);
      weights[i] -= static_cast<float>(foreign_lr * (direction + (foreign_decay * weights[i])));
    }
  }
};

/// An array of the caller's on a rank's device.
template <class B>
class Owned {
 public:
  Owned(zp::Rank<B>& rank, const std::vector<float>& values, zp::DType dtype = zp::DType::fp32)
      : rank_(rank),
        dtype_(dtype),
        bytes_(std::ssize(values) * size_of(dtype)),
        data_(static_cast<std::byte*>(rank.device().allocate(bytes_))) {
    write(values);
  }
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() { rank_.device().release(data_, bytes_); }

  template <class T = float>
  T* at(Index element = 0) const {
    return reinterpret_cast<T*>(data_ + (element * size_of(dtype_)));
  }
  std::span<float> span() const { return {at(), zp::detail::to_size(bytes_ / 4)}; }

  void write(const std::vector<float>& values) {
    zp::detail::visit_dtype(dtype_, [&]<class T>(T) {
      std::vector<T> narrow(values.size());
      std::transform(values.begin(), values.end(), narrow.begin(), zp::from_float<T>);
      rank_.stream().upload(data_, narrow.data(), bytes_);
    });
  }

  std::vector<float> read() const { return read(data_, bytes_ / size_of(dtype_)); }

  /// Of another array of this dtype.
  std::vector<float> read(const void* data, Index count) const {
    std::vector<float> values;
    zp::detail::visit_dtype(dtype_, [&]<class T>(T) {
      std::vector<T> narrow(zp::detail::to_size(count));
      rank_.stream().download(narrow.data(), data, count * zp::bytes_of<T>);
      rank_.stream().synchronize();
      for (const T x : narrow) values.push_back(zp::to_float(x));
    });
    return values;
  }

 private:
  zp::Rank<B>& rank_;
  zp::DType dtype_;
  Index bytes_;
  std::byte* data_;
};

/// Each step subtracts 2^-10, which only a master copy can add up. Between two of them the caller
/// writes to every second weight.
template <class B>
void check_writes_are_kept(zp::Rank<B>& rank, zp::DType dtype, const zp::ZeroOptions& zero = {}) {
  constexpr Index count = 6;
  Owned<B> weights(rank, std::vector<float>(count, 1.0F), dtype);
  const Owned<B> gradient(rank, std::vector<float>(count, 1.0F), dtype);
  auto optimizer = zp::shard_optimizer<AnyLayout<>>(
      rank, zp::Sgd{.lr = 0x1p-10F},
      {{"w", weights.template at<void>(), dtype, {count}, gradient.template at<void>()}},
      Layout{{}, 1, 1, {.zero = zero}}.engine_options());
  for (const float written : {3.0F, 5.0F}) {
    std::vector<float> values = weights.read();
    for (std::size_t i = 0; i < values.size(); i += 2) values[i] = written;
    weights.write(values);
    optimizer.add_gradients();
    optimizer.step();
  }
  const Floats masters = optimizer.weights("w");
  for (Index i = 0; i < count; ++i) CHECK(masters[i] == (i % 2 == 0 ? 5 - 0x1p-10F : 1 - 0x1p-9F));
}

template <class B>
class ForeignTrainer {
 public:
  /// Every rank starts from other weights, of which the first one's must win.
  ForeignTrainer(zp::Rank<B>& rank, const Foreign& how)
      : rank_(rank),
        how_(how),
        weights_(rank, first_weights(how.dtype, rank.index()), how.dtype),
        gradients_(rank, std::vector<float>(flat_size)),
        optimizer(make_optimizer()) {
    optimizer.set_updates(how.steps.begin);
    if (how.stage == 3) weights_.write(std::vector<float>(flat_size, 1e9F));
  }

  /// As the forward pass sees them.
  std::vector<float> working_weights() {
    if (how_.stage < 3) return weights_.read();
    std::vector<float> flat(flat_size);
    for (const char* block : {"table", "middle", "last"}) {
      optimizer.acquire(block);
      for (const Slice& slice : slices) {
        if (std::string_view(*slice.block != '\0' ? slice.block : slice.name) != block) continue;
        zp::detail::visit_dtype(how_.dtype, [&]<class T>(T) {
          const auto part =
              weights_.read(optimizer.template data<T>(slice.name), slice.shape.elements());
          std::copy(part.begin(), part.end(), flat.begin() + slice.weights);
        });
      }
      optimizer.release(block);
    }
    return flat;
  }

  zp::StepReport step(Index step, float poison = 1.0F) {
    const zp::Range mine = rank_.share(zp::Axis::dp, foreign_samples);
    for (int micro = 0; micro < how_.micro_batches; ++micro) {
      const zp::Range part = zp::share_of(mine.size(), how_.micro_batches, micro);
      const zp::Range samples{mine.begin + part.begin, mine.begin + part.end};
      std::vector<float> flat = foreign_gradients(working_weights(), step, samples);
      const float scale = optimizer.loss_scale() * poison;
      for (float& g : flat) g *= scale;
      gradients_.write(flat);
      hand_in(samples, static_cast<unsigned>(step + rank_.index()));
    }
    return optimizer.step();
  }

  Run train() {
    Run run;
    for (Index s = how_.steps.begin; s < how_.steps.end; ++s) {
      const zp::StepReport report = step(s);
      run.losses.push_back(report.loss());
      run.norms.push_back(report.grad_norm());
      for (const char* name : {"table", "scalar", "bias", "rare"}) {
        if (s == how_.steps.begin) run.gradients[name] = optimizer.gradient(name);
      }
    }
    for (auto& [name, working] : by_name(working_weights(), true)) {
      Floats best = run.final[name] = optimizer.weights(name);
      for (float& x : best) x = rounded_to(how_.dtype, x);
      CHECK(same_bits(working, best));
    }
    return run;
  }

 private:
  /// Below stage 3 each rank has an order of its own, and leaves out what it has not used.
  void hand_in(zp::Range samples, unsigned seed) {
    const auto weight = static_cast<float>(samples.size());
    const float loss = static_cast<float>(samples.begin + samples.end - 1) / 2;
    if (seed % 3 == 0) return optimizer.add_gradients(weight, loss);
    std::vector<std::string> order{"head", "echo", "rare", "bias", "scalar", "table"};
    if (how_.stage < 3) std::shuffle(order.begin(), order.end(), std::mt19937(seed));
    optimizer.begin_backward(weight, loss);
    for (const std::string& name : order) {
      if (name != "rare" || samples.begin == 0) {
        optimizer.ready(name);
      } else if (how_.stage == 3) {
        optimizer.ready(name, nullptr);
      }
    }
  }

  zp::ShardedOptimizer<B> make_optimizer() {
    std::deque<Owned<B>> brought;
    if (const PlainAdamW* old = how_.brought) {
      for (const auto* array : {&old->weights, &old->m, &old->v})
        brought.emplace_back(rank_, *array);
    }
    std::vector<zp::BorrowedParameter> list;
    for (const Slice& s : slices) {
      list.push_back({s.name, weights_.at(s.weights), how_.dtype, s.shape,
                      gradients_.at(s.gradient), zp::DType::fp32, s.block,
                      std::string_view(s.name) != "frozen"});
      if (brought.empty()) continue;
      list.back().master = brought[0].at(s.weights);
      list.back().moments = {brought[1].at(s.weights), brought[2].at(s.weights)};
    }
    const zp::AdamW rule{.lr = foreign_lr, .weight_decay = foreign_decay, .decay_filter = nullptr};
    zp::EngineOptions options =
        Layout{{}, how_.stage, how_.micro_batches, how_.options}.engine_options();
    if (!how_.options.zero.overlap) options.zero.overlap = how_.overlap;
    return zp::shard_optimizer<AnyLayout<>>(rank_, rule, list, options);
  }

  zp::Rank<B>& rank_;
  Foreign how_;
  Owned<B> weights_, gradients_;

 public:
  zp::ShardedOptimizer<B> optimizer;
};

inline void check_is_plain_adamw(Run run, const Foreign& how) {
  const Run reference = PlainAdamW(how).run;
  run.initial = reference.initial;
  check_agrees(run, reference);
  check_updates(run, reference);
  CHECK(same_bits(run.final["frozen"], reference.final.at("frozen")));
}

}  // namespace test
