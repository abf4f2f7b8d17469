// A LibTorch module at ZeRO stage 3. Its losses must be those of the same module left whole.

#include <torch/nn/module.h>
#include <torch/nn/modules/linear.h>

#include <zeropar/interop/torch.hpp>
#include <zeropar/training.hpp>
namespace zp = zeropar;

struct Layer : torch::nn::Module {
  torch::nn::Linear line = register_module("line", torch::nn::Linear(4, 4));

  torch::Tensor forward(const torch::Tensor& x) { return line(x); }
};

int main() {
  bool agrees = false;
  zp::launch<zp::Cpu>({}, [&](auto& rank) {
    torch::nn::Module model;
    const auto layer = model.register_module("layer", std::make_shared<zp::Gathered<Layer>>());
    const torch::Tensor x = torch::ones({2, 4});
    const auto whole = layer->Layer::forward(x).square().mean().template item<float>();

    auto optimizer = zp::shard_optimizer<zp::Policy<zp::Zero<3>>>(rank, zp::AdamW{}, model);
    optimizer.backward(layer->forward(x).square().mean());
    const float first = optimizer.step().loss();
    optimizer.backward(layer->with_weights([&] { return layer->line(x); }).square().mean());
    const float second = optimizer.step().loss();
    optimizer.gather_weights();
    agrees = first == whole && second < first && layer->line->weight.numel() == 16;
  });
  return agrees ? 0 : 1;
}
