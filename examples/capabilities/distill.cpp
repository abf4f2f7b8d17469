// distill TEXT: a teacher reads all of a text. Two students, which start alike, then see only 64
// samples of it: one learns from their labels, and the other from the teacher too.

#include "text.hpp"

using Gpt = zp::Gpt<>;

int main(int argc, char** argv) {
  const ByteText text(argc, argv);
  const zp::GptConfig large{
      .vocabulary = 256, .hidden = 64, .layers = 2, .heads = 4, .max_positions = 32};
  const zp::GptConfig small{
      .vocabulary = 256, .hidden = 48, .layers = 1, .heads = 4, .max_positions = 32};
  constexpr zp::Index batch = 16, held_out = 128, seen = 64;
  const zp::AdamW optimizer{.lr = 4e-3F};

  zp::launch<zp::Cpu>({}, [&](auto& rank) {
    zp::DataLoader data(rank, text.samples, {.global_batch = batch, .shuffle_seed = 1});
    const auto train = [&](auto& engine, zp::Index steps, zp::Index samples) {
      for (zp::Index step = 0; step < steps; ++step) {
        data.seek(held_out + (step % (samples / batch) * batch));
        engine.step(data.next(), own_loss);
      }
      zp::Averages averages;
      data.seek(0);
      for (zp::Index done = 0; done < held_out; done += batch) {
        averages += engine.evaluate(data.next(), [](auto& model, auto& micro) {
          return zp::cross_entropy(model(micro.x), micro.y);
        });
      }
      return averages.loss();
    };

    auto teacher = zp::parallelize<zp::Policy<>, Gpt>(rank, optimizer, large);
    std::printf("the teacher's held-out loss: %.3f\n",
                train(teacher, 600, text.samples.size() - held_out));

    const auto student_after = [&](const zp::DistillationOptions& losses) {
      auto pair = zp::parallelize<zp::Policy<>, zp::Distillation<Gpt, Gpt>>(rank, optimizer, losses,
                                                                            small, large);
      for (const zp::ParameterRecord& record : teacher.parameters())
        pair.assign("teacher." + record.name, teacher.weights(record.name));
      return train(pair, 200, seen);
    };
    const float alone = student_after({.kl = 0.0F});
    const float taught =
        student_after({.labels = 0.1F, .hidden = 0.1F, .attention = 0.01F, .temperature = 2.0F});
    std::printf("the student's, without and with it; loss: from %.3f to %.3f\n", alone, taught);
  });
}
