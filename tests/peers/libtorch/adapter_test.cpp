// The LibTorch adapter on ranks that are threads, against one process with torch's own optimizer.

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include "support/temp_folder.hpp"
#include "zeropar/backend/cpu/cpu.hpp"
#include "zeropar/comm/launch.hpp"
#include "zeropar/interop/torch.hpp"
#include "zeropar/train/checkpoints.hpp"

// torch has a CHECK of its own.
#undef CHECK
#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <doctest/doctest.h>

namespace test {
namespace {

namespace nn = torch::nn;
namespace zp = zeropar;
using Rank = zp::Rank<zp::Cpu>;
using Wrapped = zp::Gathered<nn::LinearImpl>;
using Tensors = std::vector<torch::Tensor>;

constexpr int width = 6, rows = 5;
constexpr float lr = 0.05F, momentum = 0.9F;

torch::Tensor wave(torch::IntArrayRef sizes, double phase) {
  return (torch::arange(c10::multiply_integers(sizes)) * 0.7 + phase).sin().view(sizes) * 0.5;
}

/// It has a wrapper within it, a parameter of its own, and two results.
struct Outer : nn::Module {
  torch::Tensor gain = register_parameter("gain", torch::empty({width}));
  std::shared_ptr<Wrapped> inner =
      register_module("inner", std::make_shared<Wrapped>(width, width));

  std::tuple<torch::Tensor, torch::Tensor> forward(const torch::Tensor& x) const {
    const torch::Tensor y = inner->forward(x * gain);
    return {y * gain, (x * gain).square().mean()};
  }
};

struct Model : nn::Module {
  std::shared_ptr<Wrapped> wrapped(const char* name) {
    return register_module(name, std::make_shared<Wrapped>(width, width));
  }

  nn::Linear first = register_module("first", nn::Linear(width, width));
  std::shared_ptr<Wrapped> twice = wrapped("twice"), frozen = wrapped("frozen"),
                           tied = wrapped("tied");
  std::shared_ptr<zp::Gathered<Outer>> outer =
      register_module("outer", std::make_shared<zp::Gathered<Outer>>());
  nn::BatchNorm1d statistics =
      register_module("statistics", nn::BatchNorm1d(nn::BatchNorm1dOptions(width).affine(false)));
  torch::Tensor large = register_buffer("large", torch::full({2}, (std::int64_t{1} << 40) + 1));

  explicit Model(torch::ScalarType dtype = torch::kFloat) {
    for (double phase = 0; const torch::Tensor& parameter : parameters())
      parameter.set_data(wave(parameter.sizes(), ++phase).to(dtype));
    for (const torch::Tensor& parameter : frozen->parameters()) parameter.requires_grad_(false);
    tied->register_parameter("shared", twice->bias);
  }

  /// x is [rows, 2, width], so each linear layer's result is a view.
  torch::Tensor loss(const torch::Tensor& x) {
    statistics(torch::cat({x, -x * x}).flatten(0, 1).to(torch::kFloat));
    torch::Tensor y = twice->forward(first(x)).tanh_();
    y = twice->forward(frozen->forward(y).tanh());
    y = tied->with_weights([&] { return tied->forward(y) * twice->bias; });
    const auto [z, penalty] = outer->forward(y);
    return (z.square().mean() + penalty).to(torch::kFloat);
  }
};

torch::Tensor batch(int step) { return wave({rows, 2, width}, 10.0 + step); }

/// The weights after so many steps, and the gradients of the first.
std::pair<Tensors, Tensors> by_torch(int steps) {
  Model model;
  torch::optim::SGD optimizer(model.parameters(), torch::optim::SGDOptions(lr).momentum(momentum));
  Tensors gradients;
  for (int step = 0; step < steps; ++step) {
    optimizer.zero_grad();
    model.loss(batch(step)).backward();
    for (const torch::Tensor& parameter : step == 0 ? model.parameters() : Tensors{})
      gradients.push_back(parameter.requires_grad() ? parameter.grad().clone() : torch::Tensor());
    // torch's optimizer would update a tied tensor once for each name.
    auto& listed = optimizer.param_groups().front().params();
    listed.clear();
    for (const auto& item : model.named_parameters()) {
      if (item.key() != "tied.shared") listed.push_back(item.value());
    }
    optimizer.step();
  }
  return {model.parameters(), gradients};
}

auto sharded(Rank& rank, Model& model, int stage, zp::EngineOptions options = {}) {
  options.zero_stage = stage;
  return zp::shard_optimizer<zp::Policy<zp::Zero<zp::dynamic>, zp::Accumulate<2>>>(
      rank, zp::Sgd{.lr = lr, .momentum = momentum}, model, options);
}

/// Two micro-batches: one position of each row, and then the other.
template <class Optimizer>
zp::StepReport step(Rank& rank, Model& model, Optimizer& optimizer, int number) {
  const zp::Range mine = rank.share(zp::Axis::dp, rows);
  const torch::Tensor x =
      batch(number).slice(0, mine.begin, mine.end).to(model.first->weight.dtype());
  for (const torch::Tensor& micro : x.split(1, 1))
    optimizer.backward(model.loss(micro), static_cast<float>(mine.size()));
  return optimizer.step();
}

double distance(const torch::Tensor& found, const torch::Tensor& wanted) {
  return ((found.to(torch::kFloat) - wanted).norm() / wanted.norm()).item<double>();
}

void check_weights(const Model& model, const Tensors& wanted, double tolerance) {
  for (std::size_t i = 0; const auto& item : model.named_parameters()) {
    INFO(item.key());
    CHECK(distance(item.value(), wanted[i++]) < tolerance);
  }
}

template <class Work>
std::string error_of(const Work& work) {
  try {
    work();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "";
}

}  // namespace

TEST_CASE("tied, frozen, nested and repeated modules have torch's gradients and weights") {
  const auto reference = by_torch(3);
  for (const int stage : {0, 2, 3}) {
    for (const bool overlap : {false, true}) {
      zp::launch<zp::Cpu>({.dp = 3}, [&](Rank& rank) {
        INFO("stage ", stage);
        Model model;
        auto optimizer = sharded(rank, model, stage, {.zero = {.overlap = overlap}});
        step(rank, model, optimizer, 0);
        for (std::size_t i = 0; const auto& item : model.named_parameters()) {
          const torch::Tensor& wanted = reference.second[i++];
          if (!wanted.defined() || item.key() == "tied.shared") continue;
          zp::HostTensor<float> found = optimizer.sharded().gradient(item.key());
          CHECK(distance(torch::from_blob(found.data(), wanted.sizes()), wanted) < 1e-5);
        }
        {
          const torch::NoGradGuard validating;
          model.loss(batch(7));
        }
        step(rank, model, optimizer, 1);
        optimizer.gather_weights();
        step(rank, model, optimizer, 2);
        CHECK((model.outer->gain.storage().nbytes() == 0) == (stage == 3));
        optimizer.gather_weights();
        check_weights(model, reference.first, 1e-5);
      });
    }
  }
}

TEST_CASE("bf16 at stage 3 has the bits of stage 2, near to fp32's numbers") {
  const Tensors wanted = by_torch(2).first;
  zp::launch<zp::Cpu>({.dp = 2}, [&](Rank& rank) {
    Model resident(torch::kBFloat16), gathered(torch::kBFloat16);
    for (const auto& [model, stage] : {std::pair{&resident, 2}, {&gathered, 3}}) {
      auto optimizer = sharded(rank, *model, stage);
      for (const int number : {0, 1}) step(rank, *model, optimizer, number);
      optimizer.gather_weights();
    }
    check_weights(gathered, wanted, 0.02);
    for (std::size_t i = 0; const torch::Tensor& parameter : gathered.parameters())
      CHECK(parameter.equal(resident.parameters()[i++]));
  });
}

TEST_CASE("a dynamic loss scale skips the steps that overflow in fp16, and then trains") {
  const Tensors wanted = by_torch(1).first;
  zp::launch<zp::Cpu>({.dp = 2}, [&](Rank& rank) {
    Model model(torch::kHalf);
    auto optimizer = sharded(rank, model, 3, {.loss_scale = zp::LossScale{.initial = 0x1p24F}});
    int skipped = 0;
    while (skipped < 40 && step(rank, model, optimizer, 0).skipped()) ++skipped;
    CHECK(skipped > 0);
    CHECK(optimizer.sharded().loss_scale() > 1.0F);
    optimizer.gather_weights();
    check_weights(model, wanted, 2e-3);
  });
}

TEST_CASE("a checkpoint has the buffers too, and resumes at another stage and size") {
  const TempFolder folder;
  const Tensors wanted = by_torch(3).first;
  Tensors buffers;
  zp::launch<zp::Cpu>({.dp = 2}, [&](Rank& rank) {
    Model model;
    auto optimizer = sharded(rank, model, 3);
    zp::CheckpointSaver saver(rank, folder.path());
    for (const int number : {0, 1}) {
      step(rank, model, optimizer, number);
      model.large += 2;
      saver.save(optimizer, {.step = number + 1});
    }
    if (rank.index() == 0) buffers = model.buffers();
  });
  for (const int stage : {1, 3}) {
    zp::launch<zp::Cpu>({.dp = 3}, [&](Rank& rank) {
      Model model;
      auto optimizer = sharded(rank, model, stage);
      const zp::RunPosition position =
          stage == 1 ? zp::load_checkpoint(optimizer, folder.path())
                     : zp::load_checkpoint(optimizer.sharded(), folder.path());
      CHECK(position.step == 2);
      for (std::size_t i = 0; const torch::Tensor& buffer : model.buffers())
        CHECK(buffer.equal(buffers[i++]));
      step(rank, model, optimizer, 2);
      optimizer.gather_weights();
      check_weights(model, wanted, 1e-5);
    });
  }
}

TEST_CASE("a checkpoint with other buffers still loads") {
  const TempFolder folder;
  zp::launch<zp::Cpu>({}, [&](Rank& rank) {
    nn::Linear earlier(2, 2), later(2, 2);
    const torch::Tensor count = later->register_buffer("count", torch::ones({1}));
    earlier->register_buffer("cache", torch::zeros({3}));
    const torch::Tensor cache = later->register_buffer("cache", torch::ones({4}));
    using Policy = zp::Policy<zp::Zero<2>>;
    auto first = zp::shard_optimizer<Policy>(rank, zp::Sgd{}, *earlier);
    zp::CheckpointSaver(rank, folder.path()).save(first, {});
    auto second = zp::shard_optimizer<Policy>(rank, zp::Sgd{}, *later);
    zp::load_checkpoint(second, folder.path());
    CHECK(later->weight.equal(earlier->weight));
    CHECK(count.item<float>() + cache.sum().item<float>() == 5.0F);
  });
}

TEST_CASE("what stage 3 cannot do is an error that names the parameter") {
  zp::launch<zp::Cpu>({}, [&](Rank& rank) {
    nn::Linear plain(2, 2);
    CHECK(error_of([&] {
            zp::shard_optimizer<zp::Policy<zp::Zero<3>>>(rank, zp::Sgd{}, *plain);
          }).find("wrapped in zeropar::Gathered") != std::string::npos);
    Model model;
    auto optimizer = sharded(rank, model, 3);
    CHECK(error_of([&] { model.outer->gain.sum(); }).find("outer.gain is sharded") !=
          std::string::npos);
    optimizer.sharded().assign("first.bias", zp::HostTensor<float>({width}));
    CHECK(model.first->bias.count_nonzero().item<int>() == 0);
    model.first->bias.detach().fill_(1.0);
    CHECK(error_of([&] { step(rank, model, optimizer, 0); }).find("first.bias was written") !=
          std::string::npos);
    CHECK(!optimizer.step().skipped());
    model.outer->gain.set_data(torch::ones({width}));
    CHECK(error_of([&] { model.loss(batch(0)); }).find("outer.gain was written") !=
          std::string::npos);
    model.loss(batch(0)).backward();
    CHECK(error_of([&] { step(rank, model, optimizer, 0); }).find("from elsewhere") !=
          std::string::npos);
    model.frozen->bias.requires_grad_(true);
    CHECK(error_of([&] { step(rank, model, optimizer, 0); }).find("frozen.bias was frozen") !=
          std::string::npos);
  });
}

TEST_CASE("a lone rank forgets a backward pass that throws") {
  const Tensors wanted = by_torch(1).first;
  for (const int stage : {2, 3}) {
    zp::launch<zp::Cpu>({}, [&](Rank& rank) {
      Model model;
      auto optimizer = sharded(rank, model, stage);
      const torch::Tensor x = batch(5).requires_grad_() * 1.0;
      x.register_hook([](const at::TensorBase&) { throw std::runtime_error("planted"); });
      CHECK(error_of([&] { optimizer.backward(model.loss(x)); }) == "planted");
      step(rank, model, optimizer, 0);
      optimizer.gather_weights();
      check_weights(model, wanted, 1e-5);
    });
  }
}

TEST_CASE("a rank may leave a parameter unused, and an input may pass through all blocks") {
  struct Routed : nn::Module {
    nn::Linear common = register_module("common", nn::Linear(width, width));
    nn::Linear rare = register_module("rare", nn::Linear(width, width));

    std::pair<torch::Tensor, torch::Tensor> forward(const torch::Tensor& x,
                                                    const torch::Tensor& bias, bool uses_rare) {
      return {(uses_rare ? common(x) + rare(x) : common(x)).tanh() + bias, bias};
    }
  };
  zp::launch<zp::Cpu>({.dp = 2}, [&](Rank& rank) {
    std::vector<Tensors> results;
    for (const int stage : {2, 3}) {
      nn::Module model;
      const torch::Tensor offset = model.register_parameter("offset", torch::empty({width}));
      std::vector<std::shared_ptr<zp::Gathered<Routed>>> blocks;
      for (const char* name : {"a", "b", "c"})
        blocks.push_back(model.register_module(name, std::make_shared<zp::Gathered<Routed>>()));
      for (double phase = 0; const torch::Tensor& parameter : model.parameters())
        parameter.set_data(wave(parameter.sizes(), ++phase));
      auto optimizer = zp::shard_optimizer<zp::Policy<zp::Zero<zp::dynamic>>>(
          rank, zp::Sgd{.lr = lr}, model, {.zero_stage = stage});
      std::pair both{batch(rank.index()), offset * 2.0};
      int most_gathered = 0;
      offset.register_hook([&](const at::TensorBase&) {
        for (const auto& block : blocks)
          most_gathered += block->rare->bias.storage().nbytes() > 0 ? 1 : 0;
      });
      for (const auto& block : blocks)
        both = block->forward(both.first, both.second, rank.index() == 0);
      optimizer.backward(both.first.square().mean());
      CHECK(most_gathered == (stage == 3 ? 1 : 3));
      optimizer.step();
      optimizer.gather_weights();
      results.push_back(model.parameters());
    }
    for (std::size_t i = 0; i < results[0].size(); ++i) CHECK(results[0][i].equal(results[1][i]));
  });
}

}  // namespace test
