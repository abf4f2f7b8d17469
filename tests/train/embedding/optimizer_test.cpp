// The sharded optimizer over a caller's buffers, against AdamW from the textbook.

#include "support/foreign.hpp"
#include "support/temp_folder.hpp"
#include "zeropar/train/checkpoints.hpp"

namespace test::optimizer_test {

TEST_SUITE_BEGIN("embedding");

namespace {

using Rank = zp::Rank<zp::Cpu>;
using Trainer = ForeignTrainer<zp::Cpu>;

void on_ranks(int dp, const std::function<void(Rank&)>& body) {
  zp::launch<zp::Cpu>({.dp = dp}, Layout{}.launch, body);
}

void check_on(int dp, const Foreign& how) {
  INFO("dp=", dp, " stage ", how.stage, " x", how.micro_batches, " ", to_string(how.dtype));
  on_ranks(dp, [&](Rank& rank) { check_is_plain_adamw(Trainer(rank, how).train(), how); });
}

}  // namespace

TEST_CASE("every stage gives plain AdamW, with uneven and empty micro-batches in any order") {
  for (int stage = 0; stage <= 3; ++stage) {
    for (const int dp : {1, 2, 5}) {
      for (const int micro_batches : {1, 3}) check_on(dp, {stage, micro_batches});
    }
    check_on(3, {stage, 2, zp::DType::bf16});
    check_on(2, {stage, 1, zp::DType::fp16});
  }
}

TEST_CASE("ZeRO's knobs and a loss scale leave a caller's results alone") {
  for (int stage = 1; stage <= 3; ++stage) {
    for (const zp::ZeroOptions& zero :
         {zp::ZeroOptions{.reduce_bucket = 0, .overlap = false},
          {.reduce_bucket = 1 << 20},
          {.shard_size = 2},
          {.reduce_scatter = false, .sub_group = 8, .persistence_threshold = 9}}) {
      check_on(4,
               {.stage = stage,
                .micro_batches = 2,
                .options = {.clip = 2.0F, .zero = zero, .loss_scale = zp::LossScale{.window = 1}}});
    }
  }
}

TEST_CASE(
    "an overflow on one rank skips the step on all, and halves the scale that the caller reads") {
  const Foreign how{.options = {.clip = 2.0F, .loss_scale = zp::LossScale{.hysteresis = 1}}};
  on_ranks(2, [&](Rank& rank) {
    Trainer trainer(rank, how);
    CHECK(trainer.step(0, rank.index() == 1 ? INFINITY : 1.0F).skipped());
    CHECK(trainer.optimizer.loss_scale() == 32768.0F);
    CHECK(*trainer.optimizer.loss_scale_on_device() == 32768.0F);
    check_is_plain_adamw(trainer.train(), how);
  });
}

TEST_CASE("what the caller writes to its weights between steps is kept, in every dtype") {
  for (const zp::DType dtype : {zp::DType::fp32, zp::DType::bf16, zp::DType::fp16})
    on_ranks(2, [&](Rank& rank) { check_writes_are_kept(rank, dtype); });
}

TEST_CASE("a run goes on from the moments and master weights that it brings") {
  for (const zp::DType dtype : {zp::DType::fp32, zp::DType::bf16}) {
    const PlainAdamW earlier({.dtype = dtype, .steps = {0, 2}});
    for (const int stage : {1, 3})
      check_on(3, {.stage = stage, .dtype = dtype, .steps = {2, 5}, .brought = &earlier});
  }
}

TEST_CASE("a caller's checkpoint resumes at another stage on other ranks") {
  for (const int stage : {1, 3}) {
    const TempFolder folder;
    on_ranks(3, [&](Rank& rank) {
      Trainer trainer(rank, {.stage = stage, .steps = {0, 2}});
      trainer.train();
      zp::CheckpointSaver(rank, folder.path()).save(trainer.optimizer, {.step = 2});
    });
    const Foreign rest{.stage = 4 - stage, .steps = {2, 4}};
    on_ranks(2, [&](Rank& rank) {
      Trainer trainer(rank, rest);
      trainer.step(9);
      trainer.working_weights();  // what this leaves gathered must not outlast the load
      CHECK(zp::load_checkpoint(trainer.optimizer, folder.path()).step == 2);
      check_is_plain_adamw(trainer.train(), rest);
    });
  }
}

TEST_CASE("two optimizers take turns on one rank, and beside another job") {
  const Foreign first{.stage = 3, .micro_batches = 2};
  const Foreign second{.stage = 2, .dtype = zp::DType::bf16};
  const std::jthread other_job([&] { check_on(2, first); });
  on_ranks(2, [&](Rank& rank) {
    Trainer a(rank, first);
    Trainer b(rank, second);
    for (Index step = 0; step < 4; ++step) {
      CHECK(a.step(step).grad_norm() ==
            doctest::Approx(PlainAdamW(first).run.norms[zp::detail::to_size(step)]));
      CHECK(b.step(step).grad_norm() ==
            doctest::Approx(PlainAdamW(second).run.norms[zp::detail::to_size(step)]));
    }
  });
}

TEST_CASE("what the optimizer holds beside the caller's memory follows the formulas") {
  constexpr Index blocks = 16;
  constexpr Index each = 1024;
  constexpr Index all = blocks * each;
  struct Expected {
    int stage, micro_batches;
    Index weights, gradients, optimizer;
  };
  for (const Expected e : {Expected{0, 1, 0, 4 * all, 8 * all},
                           {1, 1, 0, all, 2 * all},
                           {1, 2, 0, 4 * all, 2 * all},
                           {2, 2, 0, all, 2 * all},
                           {3, 2, all, all, 2 * all}}) {
    on_ranks(4, [&](Rank& rank) {
      std::vector<float> weights(all, 1.0F);
      const std::vector<float> gradient(all, 1.0F);
      std::vector<zp::BorrowedParameter> list;
      list.reserve(blocks);
      for (Index b = 0; b < blocks; ++b)
        list.push_back(
            {concat(b), weights.data() + (b * each), {}, {each}, gradient.data() + (b * each)});
      auto optimizer = zp::shard_optimizer<AnyLayout<>>(
          rank, zp::AdamW{}, list, Layout{{}, e.stage, e.micro_batches}.engine_options());
      optimizer.add_gradients();
      optimizer.step();
      const zp::MemoryUsage& peak = rank.memory().peak();
      CHECK(peak[zp::Use::parameters] == e.weights);
      CHECK(peak[zp::Use::gradients] == e.gradients);
      CHECK(peak[zp::Use::optimizer] == e.optimizer);
      CHECK(peak[zp::Use::buffers] < each * 4 * 3);
      CHECK(optimizer.weights("3")[0] == doctest::Approx(1.0F - 1e-3F));
    });
  }
}

TEST_CASE("a caller's tp shards count once in the norm, and come out whole") {
  zp::launch<zp::Cpu>({.dp = 2, .tp = 2}, [](Rank& rank) {
    const zp::Range mine = rank.share(zp::Axis::tp, 3);
    std::vector<float> split(zp::detail::to_size(2 * mine.size()),
                             static_cast<float>(rank.index(zp::Axis::tp)));
    float whole = static_cast<float>(rank.index());
    const std::vector<float> ones(4, 1.0F);
    const float three = 3.0F;
    auto optimizer = zp::shard_optimizer<zp::Policy<zp::Zero<2>>>(
        rank, zp::Sgd{.lr = 1.0F},
        {{.name = "split",
          .weights = split.data(),
          .shape = {2, 3},
          .gradient = ones.data(),
          .split_dim = 1},
         {.name = "whole", .weights = &whole, .gradient = &three}});
    optimizer.add_gradients();
    CHECK(optimizer.step().grad_norm() == doctest::Approx(std::sqrt(15.0)));
    CHECK(same_bits(optimizer.weights("split"), Floats({2, 3}, {-1, -1, 0, -1, -1, 0})));
    CHECK(whole == -3.0F);
  });
}

TEST_CASE("stage 3 starts from no weights, and fp32 weights follow what the caller writes") {
  on_ranks(2, [](Rank& rank) {
    auto unloaded = zp::shard_optimizer<zp::Policy<zp::Zero<3>>>(rank, zp::Sgd{},
                                                                 {{.name = "w", .shape = {2}}});
    CHECK(norm(unloaded.weights("w")) == 0.0);
    unloaded.assign("w", Floats({2}, {4, 5}));
    unloaded.acquire("w");
    CHECK(unloaded.data<float>("w")[1] == 5.0F);

    float weight = 1.0F;
    const zp::BFloat16 gradient = zp::from_float<zp::BFloat16>(2.0F);
    auto optimizer = zp::shard_optimizer<zp::Policy<zp::Zero<1>>>(
        rank, zp::Sgd{.lr = 1.0F},
        {{"w", &weight, zp::DType::fp32, {}, &gradient, zp::DType::bf16}});
    CHECK(optimizer.weights("w")[0] == 1.0F);
    weight = 10.0F;
    optimizer.add_gradients();
    optimizer.step();
    CHECK(weight == 8.0F);
  });
}

}  // namespace test::optimizer_test
