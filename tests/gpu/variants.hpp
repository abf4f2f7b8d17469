#pragma once

// GPT and its variants, compiled for the CPU by the C++ compiler and for the GPU as CUDA.

#include "../../examples/capabilities/squared_relu.hpp"
#include "support/scorer.hpp"
#include "support/speech.hpp"

namespace test {

/// A student with experts learns from a PanGu through all three losses, and then generates.
struct Lesson {
  Layout layout{};
  float capacity = 0.8F;
  bool captured = false;
};

/// The generated tokens follow the losses.
Run lesson_on_cpu(const Lesson& lesson);
Run lesson_on_gpu(const Lesson& lesson);
/// Frames into a frozen model, a class at each row's last token, and an operation from outside.
Run scorer_on_gpu(const Layout& layout);
Run other_inputs_on_cpu(const Layout& layout);
Run other_inputs_on_gpu(const Layout& layout);

inline const zp::GptConfig small_gpt{.vocabulary = 13,
                                     .hidden = 8,
                                     .intermediate = 6,
                                     .layers = 1,
                                     .heads = 2,
                                     .max_positions = 8,
                                     .init_deviation = 0.3F,
                                     .residual_dropout = 0.1F};

template <class B>
Run lesson_on(const Lesson& lesson) {
  using Gpt = zp::Gpt<zp::GptSequenceParallel>;
  zp::GptConfig student = small_gpt;
  student.experts = {.count = 4, .capacity = lesson.capacity, .balance_weight = 1.0F};
  const auto loss = [](auto& pair, auto& micro) {
    return pair.loss(micro.x, zp::ignore_where(micro.y, micro.x, 6));
  };
  const auto body = [&](auto& rank, auto& engine) {
    std::optional<decltype(engine.capture(loss))> graph;
    if (lesson.captured) graph.emplace(engine.capture(loss));
    Run run = train_by(rank, engine, text_batches({3, 4}, 13, 4), [&](const Text& mine) {
      return graph ? (*graph)(mine) : engine.step(mine, loss);
    });
    for (const zp::Continuation& row :
         zp::generate(engine, {{1, 2, 3}, {4}}, {.max_new_tokens = 3})) {
      run.losses.insert(run.losses.end(), row.tokens.begin(), row.tokens.end());
      run.norms.insert(run.norms.end(), row.tokens.size(), static_cast<float>(-row.score));
    }
    return run;
  };
  return run_on<zp::Distillation<Gpt, Gpt>, zp::Fp32, B>(
      lesson.layout, {.epsilon = 1e-5F}, body,
      zp::DistillationOptions{.hidden = 1.0F, .attention = 1.0F}, student, small_gpt.as_pangu());
}

template <class B>
Run other_inputs_on(const Layout& layout) {
  const Tokens mask({2, 4}, {1, 1, 1, 0, 0, 1, 1, 1});
  const Speech batch{random_floats({2, 4, 4}, 1), mask, Tokens({2, 4}, {-1, -1, 3, 0, 0, 5, -1, 2}),
                     mask, Tokens({2}, {3, 1})};
  const auto loss = [](const SpeechModel& model, auto& micro) {
    auto spoken = micro;
    spoken.labels = zp::label_last_tokens(micro.labels, micro.mask, 0);
    const auto frames = zp::linear(micro.frames, model.adaptor);
    return speech_loss(model, spoken) +
           zp::head_loss(model.language.head, frames, spoken.labels, {.chunk_rows = 3}) +
           zp::mean_loss(outside::squared_relu(zp::linear(micro.frames, model.encoder)));
  };
  const auto body = [&](auto& rank, auto& engine) {
    return train(rank, engine, std::vector{batch}, loss);
  };
  return run_on<SpeechModel, zp::Fp32, B>(layout, {}, body, small_gpt);
}

}  // namespace test
