#pragma once

// Training runs under any layout, and what it means for two of them to agree.

#include <string>
#include <vector>

#include "support/checks.hpp"
#include "zeropar/training.hpp"

namespace test {

template <class Precision = zp::Fp32>
using AnyLayout = zp::Policy<zp::Zero<zp::dynamic>, Precision, zp::Accumulate<zp::dynamic>>;

struct Layout {
  zp::Mesh mesh{};
  int stage = 0;
  int micro_batches = 1;
  zp::EngineOptions options{};
  zp::LaunchOptions launch{.threads = 1, .deadline = std::chrono::seconds(60)};

  zp::EngineOptions engine_options() const {
    zp::EngineOptions all = options;
    all.zero_stage = stage;
    all.micro_batches = micro_batches;
    all.zero.overlap = all.zero.overlap.value_or(true);  // as on a GPU, where more can go wrong
    return all;
  }
  std::string name() const { return concat(mesh, " ZeRO-", stage, " x", micro_batches); }
};

/// The bits of `kinds` choose among the optimizer, the gradients and the parameters.
inline Layout on_disk(Layout layout, const std::string& folder, unsigned kinds = 7) {
  zp::ZeroOptions& zero = layout.options.zero;
  zero.offload_optimizer = (kinds & 1U) != 0 && layout.stage >= 1;
  zero.offload_gradients = (kinds & 2U) != 0 && layout.stage >= 2;
  zero.offload_parameters = (kinds & 4U) != 0 && layout.stage == 3;
  zero.offload_paths = {zero.offload_optimizer ? folder : "", zero.offload_parameters ? folder : "",
                        zero.offload_gradients ? folder : ""};
  return layout;
}

inline constexpr std::array all_schedules{zp::ScheduleKind::gpipe, zp::ScheduleKind::one_f_one_b,
                                          zp::ScheduleKind::interleaved,
                                          zp::ScheduleKind::zero_bubble};

/// Calls `body(rank, engine)` on every rank of the layout.
template <class Model, class Precision = zp::Fp32, class B = zp::Cpu, class Optimizer = zp::AdamW,
          class Body, class... Arguments>
void with_engine(const Layout& layout, const Optimizer& optimizer, const Body& body,
                 const Arguments&... arguments) {
  zp::launch<B>(layout.mesh, layout.launch, [&](zp::Rank<B>& rank) {
    auto engine = zp::parallelize<AnyLayout<Precision>, Model>(
        rank, optimizer, layout.engine_options(), arguments...);
    body(rank, engine);
  });
}

template <class Batch, class Rank>
Batch my_share(const Batch& all, const Rank& rank) {
  return zp::own_rows(rank, all);
}

template <class Engine>
Named all_weights(Engine& engine) {
  Named all;
  for (const auto& record : engine.parameters()) all[record.name] = engine.weights(record.name);
  return all;
}

template <class Engine>
Named all_gradients(Engine& engine) {
  Named all;
  for (const auto& record : engine.parameters()) {
    if (record.trainable) all[record.name] = engine.gradient(record.name);
  }
  return all;
}

struct Run {
  std::vector<float> losses, norms;
  Named gradients;  // of the first step, when weights are still equal
  Named initial, final;

  bool same_bits_as(const Run& other) const {
    const auto same = [](const std::vector<float>& a, const std::vector<float>& b) {
      return same_bits(Floats({std::ssize(a)}, a), Floats({std::ssize(b)}, b));
    };
    return same(losses, other.losses) && same(norms, other.norms) &&
           same_bits(gradients, other.gradients) && same_bits(final, other.final);
  }
};

/// Calls `step(share)` for each global batch. Reports are read last, so that a GPU runs ahead.
template <class Rank, class Engine, class Batch, class Step>
Run train_by(Rank& rank, Engine& engine, const std::vector<Batch>& batches, const Step& step) {
  Run run;
  run.initial = all_weights(engine);
  std::vector<zp::StepReport> reports;
  for (const Batch& batch : batches) {
    reports.push_back(step(my_share(batch, rank)));
    if (reports.size() == 1) run.gradients = all_gradients(engine);
  }
  for (const zp::StepReport& report : reports) {
    run.losses.push_back(report.loss());
    run.norms.push_back(report.grad_norm());
  }
  run.final = all_weights(engine);
  return run;
}

template <class Rank, class Engine, class Batch, class LossFunction>
Run train(Rank& rank, Engine& engine, const std::vector<Batch>& batches, const LossFunction& loss) {
  return train_by(rank, engine, batches,
                  [&](const Batch& mine) { return engine.step(mine, loss); });
}

/// Returns what `body(rank, engine)` returns, after checking that all ranks got the same bits.
/// A rank that is a process has only its own.
template <class Model, class Precision = zp::Fp32, class B = zp::Cpu, class Optimizer = zp::AdamW,
          class Body, class... Arguments>
Run run_on(const Layout& layout, const Optimizer& optimizer, const Body& body,
           const Arguments&... arguments) {
  std::vector<Run> runs(zp::detail::to_size(layout.mesh.size()));
  with_engine<Model, Precision, B>(
      layout, optimizer,
      [&](auto& rank, auto& engine) {
        runs[zp::detail::to_size(rank.index())] = body(rank, engine);
      },
      arguments...);
  if (const auto place = zp::detail::process_place())
    return runs[zp::detail::to_size(place->process)];
  for (const Run& run : runs) CHECK(run.same_bits_as(runs.front()));
  return runs.front();
}

inline void check_curves(const Run& run, const Run& reference, double tolerance) {
  REQUIRE(run.losses.size() == reference.losses.size());
  REQUIRE(!run.losses.empty());
  for (std::size_t step = 0; step < run.losses.size(); ++step) {
    CAPTURE(step);
    CHECK(std::abs(run.losses[step] - reference.losses[step]) <=
          tolerance * std::abs(reference.losses[step]));
    CHECK(std::abs(run.norms[step] - reference.norms[step]) <= tolerance * reference.norms[step]);
  }
}

inline double total_norm(const Named& tensors) {
  double squares = 0.0;
  for (const auto& [name, values] : tensors) squares += std::pow(norm(values), 2);
  return std::sqrt(squares);
}

inline void check_gradients(const Named& gradients, const Named& reference, double own = 1e-5,
                            double shared = 1e-7) {
  REQUIRE(gradients.size() == reference.size());
  const double all = total_norm(reference);
  REQUIRE(all > 0.0);
  for (const auto& entry : reference) {
    CAPTURE(entry.first);
    CHECK(distance(gradients.at(entry.first), entry.second) <=
          (own * norm(entry.second)) + (shared * all));
  }
}

/// The promise in fp32: every gradient within 1e-5 of its own norm plus 1e-7 of the norm of all,
/// and losses and gradient norms within 1e-4.
inline void check_agrees(const Run& run, const Run& reference) {
  check_gradients(run.gradients, reference.gradients);
  check_curves(run, reference, 1e-4);
}

/// Each parameter moved as in the reference, to a thousandth of how far it moved. Adam turns the
/// rounding noise of a gradient that is truly zero into full steps, so those are left out.
inline void check_updates(const Run& run, const Run& reference) {
  for (const auto& entry : reference.gradients) {
    const std::string& name = entry.first;
    if (norm(entry.second) < 1e-6 * total_norm(reference.gradients)) continue;
    CAPTURE(name);
    CHECK(distance(run.final.at(name), reference.final.at(name)) <=
          1e-3 * distance(reference.final.at(name), run.initial.at(name)));
  }
}

/// One launch of collectives, as an observer saw it.
struct Launch {
  zp::Axis axis;
  std::vector<int> members;
  std::vector<zp::Collective> calls;
  bool on_side_stream;
};

/// The launches that `action` makes on this rank.
template <class Rank, class Action>
std::vector<Launch> launches_of(Rank& rank, const Action& action) {
  std::vector<Launch> launches;
  rank.observe_collectives([&](const zp::Group& group, auto calls, auto& stream) {
    launches.push_back(
        {group.axis, group.members, {calls.begin(), calls.end()}, &stream != &rank.stream()});
  });
  action();
  rank.observe_collectives(nullptr);
  return launches;
}

struct Traffic {
  Index launches = 0, calls = 0, elements = 0;
};

/// Those of one kind on one axis whose subject starts with `subject`.
inline Traffic traffic(const std::vector<Launch>& launches, zp::Axis axis,
                       zp::Collective::Kind kind, std::string_view subject = "") {
  Traffic total;
  for (const Launch& launch : launches) {
    const Index before = total.calls;
    for (const zp::Collective& call : launch.calls) {
      if (launch.axis != axis || call.kind != kind) continue;
      if (!std::string_view(call.subject).starts_with(subject)) continue;
      ++total.calls;
      total.elements += call.count;
    }
    total.launches += total.calls > before ? 1 : 0;
  }
  return total;
}

/// A model that is only parameters, all in one unit, for losses made of free operations.
struct Bag {
  struct Item {
    std::string name;
    zp::Shape shape;
    zp::Init init = zp::Init::normal(1.0F);
  };
  using Items = std::vector<Item>;

  Bag(const zp::Scope& scope, const Items& items) {
    for (const Item& item : items) {
      parameters[item.name] = scope.parameter(item.name, item.shape, item.init);
    }
  }
  zp::Parameter operator[](const std::string& name) const { return parameters.at(name); }

  std::map<std::string, zp::Parameter> parameters;
};

using Regression = zp::Batch<Floats, Floats>;

inline std::vector<Regression> regression_batches(const zp::Shape& x, const zp::Shape& y,
                                                  unsigned steps = 5) {
  std::vector<Regression> batches;
  batches.reserve(steps);
  for (unsigned step = 0; step < steps; ++step) {
    batches.push_back({random_floats(x, 2 * step), random_floats(y, (2 * step) + 1)});
  }
  return batches;
}

inline constexpr auto regression_loss = [](auto& model, auto& micro) {
  return zp::mse(model(micro.x), micro.y);
};

using Text = zp::MaskedBatch<Tokens, Tokens, Floats>;

/// Every seventh label is ignored, and the mask has zeros and fractions.
inline std::vector<Text> text_batches(const zp::Shape& shape, Index vocabulary,
                                      unsigned steps = 5) {
  std::vector<Text> batches;
  for (unsigned step = 0; step < steps; ++step) {
    Text batch{random_tokens(shape, vocabulary, 2 * step),
               random_tokens(shape, vocabulary, (2 * step) + 1), Floats(shape)};
    for (Index i = 0; i < batch.y.size(); ++i) {
      batch.mask[i] = static_cast<float>((batch.x[i] + i) % 4) / 2;
      if (i % 7 == 3) batch.y[i] = zp::ignored_label;
    }
    batches.push_back(batch);
  }
  return batches;
}

/// The same batches with about every fourth token turned into `end`.
inline std::vector<Text> with_short_documents(std::vector<Text> batches, zp::Token end) {
  for (Text& batch : batches) {
    for (zp::Token& token : batch.x) token = token % 4 == 0 ? end : token;
  }
  return batches;
}

inline constexpr auto text_loss = [](auto& model, auto& micro) {
  return zp::cross_entropy(model(micro.x), micro.y, micro.mask);
};

}  // namespace test
